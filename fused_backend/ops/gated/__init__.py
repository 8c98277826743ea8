"""Gated activations: a formula of two tensors, such as `relu(x0) * x1`.

A formula may also use `x2[i]`, an element of `constants`: a float32 vector that has no gradient.
"""

import torch
from torch import Tensor

from fused_backend.ops.gated.linear import GATED_LINEAR
from fused_backend.ops.gated.public import GATE, SPLIT_GATE


def gate(
    first: Tensor,
    second: Tensor,
    formula: str,
    dtype: torch.dtype | None = None,
    constants: Tensor | None = None,
) -> Tensor:
    """`formula` of `x0 = first` and `x1 = second`, which have one shape, computed in float32."""
    return GATE(first, second, formula, dtype, constants)


def split_gate(
    x: Tensor,
    formula: str,
    dim: int = -1,
    dtype: torch.dtype | None = None,
    constants: Tensor | None = None,
) -> Tensor:
    """`gate(*x.chunk(2, dim), formula)`, with a backward that writes `x`'s gradient in one pass."""
    return SPLIT_GATE(x, formula, dim, dtype, constants)


def gated_linear(
    x: Tensor,
    first: Tensor,
    second: Tensor,
    formula: str,
    first_bias: Tensor | None = None,
    second_bias: Tensor | None = None,
    constants: Tensor | None = None,
) -> Tensor:
    """`gate(F.linear(x, first, first_bias), F.linear(x, second, second_bias), formula)`.

    Unless a gradient is needed, the two projections are never stored whole.
    """
    return GATED_LINEAR(x, first, second, formula, first_bias, second_bias, constants)
