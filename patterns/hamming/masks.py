"""Recognises a counted `&` of bools: a comparison, and validity masks for its two sides."""

from typing import NamedTuple

import torch

from fused_backend.graph.trace import Value
from fused_backend.graph.views import Load

_CONJUNCTIONS = ("bitwise_and", "__and__", "logical_and")
_TESTS = ("ne", "eq", "bitwise_xor", "logical_xor")
_MOST_TERMS = 16


class MaskedBits(NamedTuple):
    """True where all masks are true and the two sides differ (or are equal, if not `differ`)."""

    sides: tuple[Load, Load]
    masks: tuple[tuple[Load, ...], tuple[Load, ...]]
    differ: bool
    covers: set[Value]


def masked_bits(whole: Load) -> MaskedBits | None:
    """Splits an `&` over all pairs into its comparison and each side's masks.

    A plain intersection, `a & b`, has no comparison. Its sides then serve as their own masks.
    """
    waiting, terms, covers = [whole], list[Load](), set[Value]()
    for load in map(Load.resolved, waiting):
        if _joins_bits(load.value, _CONJUNCTIONS) and _is_of_pairs(load, whole):
            waiting += map(load.broadcast, load.value.inputs)
            covers.add(load.value)
        else:
            terms.append(load)
        if len(waiting) > _MOST_TERMS:
            return None
    tests = [x for x in terms if _is_of_pairs(x, whole)]
    if not covers or len(tests) > 1 or not all(_joins_bits(x.value, _TESTS) for x in tests):
        return None
    masks = [x for x in terms if x not in tests]
    candidates = [x.broadcast(y).resolved() for x in tests for y in x.value.inputs] or masks
    a = max(candidates, key=lambda x: len(x.axes))
    others = (x for x in candidates if not {*x.axes} <= {*a.axes})
    b = max(others, key=lambda x: len(x.axes), default=None)
    of_a = tuple(x for x in masks if {*x.axes} <= {*a.axes})
    of_b = tuple(x for x in masks if x not in of_a)
    if not b or not all({*x.axes} <= {*b.axes} for x in of_b):
        return None
    differ = any(x.value.name != "eq" for x in tests)
    return MaskedBits((a, b), (of_a, of_b), differ, covers | {x.value for x in tests})


def _joins_bits(value: Value, names: tuple[str, ...]) -> bool:
    dtypes = [x.dtype for x in value.inputs]
    return value.name in names and dtypes == [torch.bool] * 2 and not value.in_place


def _is_of_pairs(load: Load, whole: Load) -> bool:
    return {*load.axes} == {*whole.axes}
