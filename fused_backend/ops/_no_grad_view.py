"""A stand-in for a view that the program takes under `no_grad`, of a tensor that requires grad.

Such a view has `requires_grad` set, and so has whatever is computed from it in grad mode, although
it passes no gradient on.
"""

from typing import Any

import torch
from torch import Tensor

from fused_backend.ops._library import define_public


class _NoGradView(torch.autograd.Function):
    """A copy of `tensor` that requires grad if `trained` does. Neither gets a gradient from it."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, trained: Tensor) -> Tensor:
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None]:
        return None, None


no_grad_view = define_public(
    "_no_grad_view(Tensor tensor, Tensor trained) -> Tensor", _NoGradView.apply
)
