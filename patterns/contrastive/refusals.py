"""Why a matrix of logits cannot be followed through an op. These reasons are given more than once.

A reason follows "the logits go through <op> at <line>: ".
"""


class Refused(Exception):
    """The program does something with the logits that needs them in memory."""


NO_SUCH_MASK = (
    "a matrix that meets them must mark one column in each row, as an identity or a one-hot does"
)
ONE_MASK = "only one column in each row can be masked"
AFTER_EXP = "their exponentials can only be summed, normalised, or masked with zeros"
AFTER_ONE_HOT = "after a product with a one-hot mask, they can only be scaled and summed"
WITHOUT_ROWS = "after a boolean mask, they must be reshaped to their rows at once"
NO_SUCH_INDEX = "an index must choose one entry in each row, or pairs of a row and a column"
TOO_MANY_ROWS = "they have more rows than columns, so the diagonal misses some rows"
