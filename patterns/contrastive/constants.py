"""Recognises tensors whose contents are known at compile time, such as `arange` labels."""

import torch

from fused_backend.graph.sizes import is_one, same, same_shape
from fused_backend.graph.trace import Value
from fused_backend.graph.values import fill_of, plain_number
from fused_backend.graph.views import RESHAPES

_COPIES = (*RESHAPES, "_to_copy", "lift_fresh", "clone", "alias", "detach")
_WHOLE_NUMBERS = (torch.int64, torch.int32)


def _before_copies(value: Value) -> Value:
    """Looks back through copies, reshapes and casts that keep the elements and their order."""
    while value.name in _COPIES or (
        value.name == "slice" and same_shape(value.shape, value.args[0].shape)
    ):
        keeps_values = value.name == "_to_copy" and value.dtype in _WHOLE_NUMBERS
        if value.dtype != value.args[0].dtype and not keeps_values:
            break
        value = value.args[0]
    return value


def constant(value: Value) -> float | None:
    """The number that fills the tensor, or None if it is not known to be constant."""
    fill = fill_of(_before_copies(value))
    if fill is None or value.dtype not in _WHOLE_NUMBERS:
        return fill
    return int(fill) if abs(fill) < 2**31 else fill_of(value)  # A cast on the way may have wrapped.


def counts_up(value: Value) -> bool:
    """Whether the elements are 0, 1, 2 and so on."""
    source = _before_copies(value)
    if source.name == "add" and plain_number(source["other"]) == 0:  # the offset of rank 0
        return counts_up(source["self"])
    if source.name == "literal" and source.dtype in _WHOLE_NUMBERS:
        return bool(source.args[0] == [*range(source.numel_hint)])
    if source.name != "arange" or source.dtype not in _WHOLE_NUMBERS:
        return False
    start, step = (source.get(name) for name in ("start", "step"))
    return (start is None or same(start, 0)) and (step is None or is_one(step))
