"""The differences from eager that docs/numerics.md states, and that the fuzzer's programs can reach.

Each takes a program's source, one of our results, eager's, and float64's. It says in which entries
ours differs as stated. The fuzzer counts a program that needs one of them apart from the others.
"""

import re

import torch


def eager_overflows(source, ours, theirs, truth):
    """Whether float32 overflows depends on the order of the steps. Ours may too, or may be right."""
    is_right = torch.isclose(ours.double(), truth.double(), rtol=1e-4, atol=0)
    return ~theirs.isfinite() & truth.isfinite() & (~ours.isfinite() | is_right)


def a_sum_of_exponentials_overflows(source, ours, theirs, truth):
    """Where eager has NaNs too, the hand-written kernels may have them in further places."""
    return ours.isnan() & theirs.isnan().any() & ("exp(" in source)


def entries_that_are_not_selected(source, ours, theirs, truth):
    """Their zero gradient is not multiplied by a slope that is not finite."""
    selects = re.search(
        r"\bz(\[(labels|torch\.arange|:, 1)|\.(gather|diagonal|sort|reshape|T\.reshape))", source
    )
    return theirs.isnan() & (ours == 0) & bool(selects)


LIMITS = [eager_overflows, a_sum_of_exponentials_overflows, entries_that_are_not_selected]


def without_stated_differences(source, ours, theirs, truth, nudged):
    """Ours, with eager's entries wherever it differs as stated.

    `nudged` are eager's results for inputs that differ in their last bits. An index that changes with
    those is a near tie.
    """
    if not ours.shape == theirs.shape == truth.shape:
        return ours
    if ours.is_floating_point():
        stated = [limit(source, ours, theirs, truth) for limit in LIMITS]
    else:
        stated = [x != theirs for x in nudged if x.shape == theirs.shape]
    return theirs.where(torch.stack(stated).any(0), ours) if stated else ours
