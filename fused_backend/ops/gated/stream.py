"""Launches csrc/gated/gate.cu."""

from typing import NamedTuple

import torch
from torch import Tensor

from fused_backend.build import Kernel
from fused_backend.ops._layout import layout
from fused_backend.ops.gated.signature import Gate, generated
from fused_backend.ops.plan import Plan, Struct


def kernel(formula: str, first: torch.dtype, second: torch.dtype, out: torch.dtype) -> Kernel:
    return Kernel.of(
        "gated/gate.cu", generated=generated(formula), FIRST=first, SECOND=second, OUT=out
    )


def forward(plan: Plan, out: Tensor, gate: Gate, dtype: torch.dtype) -> None:
    first, second = gate.sides(gate.tensors)
    made = kernel(gate.formula, first.dtype, second.dtype, dtype)
    _launch(plan, made, "forward", dict(out=out), dict(first=first, second=second), gate.constants)


class Projected(NamedTuple):
    """The struct in csrc/gated/formula.cuh. Its matrices are dense, like the gates' gradient."""

    gates: Tensor | None = None
    keep_mask: Tensor | None = None
    scale: float = 1.0
    bypass: Tensor | None = None


_NOT_PROJECTED = Projected()


def backward(
    plan: Plan, out: list[Tensor], gate: Gate, grad: Tensor, projected: Projected = _NOT_PROJECTED
) -> None:
    (first, second), (first_grad, second_grad) = gate.sides(gate.tensors), gate.sides(out)
    made = kernel(gate.formula, first.dtype, second.dtype, grad.dtype)
    outputs = dict(first_grad=first_grad, second_grad=second_grad)
    inputs = dict(upstream=grad, first=first, second=second)
    _launch(plan, made, "backward", outputs, inputs, gate.constants, projected=projected._asdict())


def _launch(
    plan: Plan,
    made: Kernel,
    entry: str,
    outputs: dict[str, Tensor],
    inputs: dict[str, Tensor],
    constants: Tensor | None,
    **structs: Struct,
) -> None:
    """Walks the tensors in the order of the first output's memory."""
    lead, *others = (tensors := outputs | inputs).values()
    if lead.numel() == 0:
        return
    order = sorted(range(lead.ndim), key=lambda dim: -lead.stride()[dim])
    described = lead.shape, *(tensor.stride() for tensor in (lead, *others))
    if merged := layout(*(tuple(sizes[dim] for dim in order) for sizes in described)):
        constants = None if constants is None else constants.contiguous()
        plan.launch(made, entry, **tensors, constants=constants, layout=merged, **structs)
        return
    dense = {name: tensor.new_empty(tensor.shape) for name, tensor in outputs.items()}
    inputs = {name: tensor.contiguous() for name, tensor in inputs.items()}
    _launch(plan, made, entry, dense, inputs, constants, **structs)
    for name, target in outputs.items():
        plan.move(dense[name], into=target)
