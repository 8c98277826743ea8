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
    if number is None or not value.dtype.is_floating_point:
        return number and (bool(number) if value.dtype == torch.bool else int(number))
    return rounded(number, value.dtype)


def rounded(number: float, dtype: torch.dtype) -> float:
    if not dtype.is_floating_point:
        return number
    return float(torch.tensor(number, dtype=dtype, device="cpu"))


def is_cast(value: Value) -> bool:
    return value.name == "_to_copy" and value.device == value.args[0].device


def selecting_mask(value: Value) -> Value | None:
    """The mask of `x[mask]`, `x[mask] = ...` or `x.masked_select(mask)`."""
    given = [value["mask"]] if value.name == "masked_select" else value["indices"]
    return given[0] if len(given) == 1 and given[0] and given[0].dtype == torch.bool else None


def reduced_dims(value: Value) -> list[int]:
    """The dimensions of its first argument that a reduction removes."""
    ndim, dims = value.args[0].ndim, value.get("dim")
    if isinstance(dims, int):
        dims = [dims]
    return sorted(dim % ndim for dim in dims) if dims and ndim else list(range(ndim))
