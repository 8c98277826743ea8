"""Classifies a single value as a number, a constant fill, a cast, a masking or a reduction."""

from typing import Any

import torch

from fused_backend._torch import symbolic_expression, tree_leaves
from fused_backend.graph.trace import Value

_FILLS = {"zeros": 0, "ones": 1, "full": "fill_value", "scalar_tensor": "s"}


def plain_number(x: Any) -> float | None:
    """`x` if it is a Python number, or a symbolic one that can take only one value."""
    if isinstance(x, torch.SymInt | torch.SymFloat) and symbolic_expression(x).is_number:
        return float(symbolic_expression(x))
    return x if isinstance(x, int | float) else None


def fill_of(value: Value) -> float | None:
    """The number that a factory such as `zeros_like` fills its result with."""
    while value.name in ("detach", "alias", "lift_fresh"):
        value = value.args[0]
    if value.name == "literal":
        return tree_leaves(value.args)[0] if value.numel_hint == 1 else None
    fill = _FILLS.get(value.name.removeprefix("new_").removesuffix("_like"))
    number = plain_number(value[fill] if isinstance(fill, str) else fill)
    if number is None or value.dtype == torch.bool:
        return number and bool(number)
    return rounded(number if value.dtype.is_floating_point else int(number), value.dtype)


def rounded(number: float, dtype: torch.dtype) -> float:
    """The number as an element of that dtype. An integer that is out of range wraps around."""
    if dtype.is_floating_point:
        return float(torch.tensor(number, dtype=dtype, device="cpu"))
    if dtype == torch.bool or dtype.is_complex or not isinstance(number, int):
        return number
    lowest = torch.iinfo(dtype).min
    return (number - lowest) % 2 ** (8 * dtype.itemsize) + lowest


def is_cast(value: Value) -> bool:
    return value.name == "_to_copy" and value.device == value.args[0].device


def selecting_mask(value: Value) -> Value | None:
    """The mask of `x[mask]`, `x[mask] = ...` or `x.masked_select(mask)`."""
    given = [value["mask"]] if value.name == "masked_select" else value["indices"]
    return given[0] if len(given) == 1 and given[0] and given[0].dtype == torch.bool else None


def reduced_dims(value: Value) -> list[int]:
    """The dimensions of its first argument that a reduction removes."""
    ndim, dims = value.args[0].ndim, value.get("dim")
    if dims == [] and value.name in ("any", "all"):  # To the other reductions, that means all.
        return []
    if isinstance(dims, int):
        dims = [dims]
    return sorted(dim % ndim for dim in dims) if dims and ndim else list(range(ndim))


def is_count(total: Value) -> bool:
    """Whether a sum counts the elements of a mask, in a dtype that does not wrap around."""
    return total.args[0].dtype == torch.bool and total.dtype in (torch.int32, torch.int64)


def converts_its_terms(reduction: Value) -> bool:
    """Whether the `dtype` argument of a sum or a product may change its terms or its result."""
    dtype, own = reduction.get("dtype"), reduction.args[0].dtype
    is_harmless = dtype in (None, torch.float32) or (dtype == own and own.is_floating_point)
    return not (is_harmless or is_count(reduction))
