"""Distinguishes a matrix of scores, which ends in a reduction, from a network's activations."""

from fused_backend.graph.trace import Trace, Value
from fused_backend.graph.views import is_rearrangement

PRODUCTS = ("mm", "addmm", "bmm", "baddbmm")


def final_reductions(trace: Trace) -> dict[Value, Value]:
    """Maps each value that no later layer reads at full size to an op that finally reduces it.

    The statistics of a norm or a softmax do not count, since they are broadcast back. If several
    ops qualify, a cross-entropy is preferred, and then the earliest one.
    """
    largest_after: dict[Value, int] = {}
    feeds_a_layer: set[Value] = set()
    found: dict[Value, Value] = {}
    for value in reversed(trace.values):
        size, ends = value.numel_hint, list[Value]()
        sizes = (max(user.numel_hint, largest_after[user]) for user in value.users)
        largest_after[value] = max(sizes, default=0)
        for user in value.users:
            carries = user.name != "sort" and (is_rearrangement(user) or user.numel_hint >= size)
            if is_layer(user) or (carries and user in feeds_a_layer):
                feeds_a_layer.add(value)
            elif carries and user in found:
                ends.append(found[user])
            elif user.name == "sort" or (not carries and largest_after[user] < size):
                ends.append(user)
        if ends and value not in feeds_a_layer:
            found[value] = min(ends, key=lambda x: (x.name != "cross_entropy", x.step.position))
    return found


def is_layer(value: Value) -> bool:
    return value.name in (*PRODUCTS, "convolution", "_grouped_mm") or "attention" in value.name
