"""The distances of all pairs of bools, where a position matches only if it is valid in both codes.

The backend alone calls this op.
"""

import torch
from torch import Tensor

from fused_backend.ops._checks import check_devices, check_shape
from fused_backend.ops._library import define_raw
from fused_backend.ops.hamming import matrix
from fused_backend.ops.hamming.operands import Rule, checked_shape
from fused_backend.ops.hamming.pairing import Pairing
from fused_backend.ops.plan import Pass, Plan


def _empty(a: Tensor, b: Tensor, a_valid: Tensor, b_valid: Tensor, dtype: torch.dtype) -> Tensor:
    check_devices("hamming", a=a, a_valid=a_valid, b_valid=b_valid)
    if any(x.dtype != torch.bool for x in (a, b, a_valid, b_valid)):
        raise TypeError("hamming: masked codes and their masks must be bools")
    check_shape("hamming: a_valid", a_valid, a.shape)
    check_shape("hamming: b_valid", b_valid, b.shape)
    return a.new_empty(checked_shape(a, b, dtype, Rule()), dtype=dtype)


def _reference(a: Tensor, b: Tensor, a_valid: Tensor, b_valid: Tensor) -> list[Tensor]:
    return [((a != b) | ~a_valid | ~b_valid).sum(-1)]


def _steps(plan: Plan, out: Tensor, *arguments: Tensor) -> None:
    a, b, a_valid, b_valid, _ = arguments
    if (pairing := Pairing.of_broadcast(a.shape, b.shape)).can_be_packed:
        sides, masks = pairing.arranged(a, b), pairing.arranged(a_valid, b_valid)
        matrix.count_packed(plan, out, pairing, Rule(), sides, masks)
    else:
        plan.compute([out], _reference, a, b, a_valid, b_valid)


MASKED_DISTANCE = define_raw(
    "_masked_distance(Tensor a, Tensor b, Tensor a_valid, Tensor b_valid, ScalarType dtype)"
    " -> Tensor",
    cpu=lambda *arguments: _empty(*arguments).copy_(_reference(*arguments[:4])[0]),
    cuda=Pass(_empty, _steps),
    is_public=True,
)
