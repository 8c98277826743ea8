"""The state of a softmax in each row, from which logsumexp and log-probabilities both follow.

Holding the maximum apart from the sum is what lets a logit cancel against it exactly, whatever its
size, and what gives a row of -inf a gradient of zero when it is merged with others.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from fused_backend.graph.call import Call

LARGEST = torch.finfo(torch.float32).max


class ExpSum(NamedTuple):
    """The sum of a row's exponentials, as `total * exp(top)`. `top` is finite, and has no gradient.

    Infinities and NaNs travel in `total`.
    """

    top: Call
    total: Call

    @staticmethod
    def of_one(entries: Call) -> "ExpSum":
        """Of one entry in each row."""
        return ExpSum(top := finite(entries), (entries - top).exp())

    @staticmethod
    def of_rows(entries: Call) -> "ExpSum":
        top = finite(entries.detach().amax(1))
        return ExpSum(top, (entries - top.unsqueeze(1)).exp().sum(1))

    @staticmethod
    def merged(parts: Sequence["ExpSum"]) -> "ExpSum":
        if len(parts) == 1:
            return parts[0]
        top = functools.reduce(lambda a, b: a.maximum(b), (part.top for part in parts))
        totals = (part.total * (part.top - top).exp() for part in parts)
        return ExpSum(top, functools.reduce(Call.__add__, totals))

    def moved_to(self, top: Call) -> "ExpSum":
        """After a shift of each row that has moved its `top` there."""
        moved = ExpSum.of_one(top)
        return ExpSum(moved.top, self.total * moved.total)

    def logsumexp(self) -> Call:
        return self.top + self.total.log()

    def logsumexp_of_masked_rows(self) -> Call:
        """With eager's gradient, `exp(z - result)`, also where `top` absorbs the sum's log.

        In a row of -1e30 that is 1 for each entry, and not the softmax.
        """
        result, log_total = self.logsumexp(), self.total.log()
        excess = ((self.top - result).exp() * self.total - 1.0).detach().nan_to_num(0, 0, 0)
        return result + ((log_total - log_total.detach()) * excess).where(result.isfinite(), 0)

    def log_total_for_softmax(self) -> Call:
        """An infinite logit makes its whole row of a softmax NaN, and that row's gradient too."""
        return (self.total * (nan_unless_finite(self.total) + 1.0)).log()


def finite(numbers: Call) -> Call:
    """Without a gradient, and with the largest float32 for an infinity or a NaN."""
    return numbers.detach().nan_to_num(LARGEST)


def nan_unless_finite(numbers: Call) -> Call:
    """Zero, or NaN. Not a product with zero, which Inductor takes to be zero."""
    return numbers.detach() - numbers.detach()
