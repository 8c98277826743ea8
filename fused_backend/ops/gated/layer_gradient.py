"""The gradient of a layer's two sides: the reference, and the launch of csrc/gated/down.cu."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_backend.build import Kernel
from fused_backend.ops._checks import arithmetic_dtype
from fused_backend.ops._library import define_gathered
from fused_backend.ops.gated import reference, stream
from fused_backend.ops.gated.projections import accepts, aligned
from fused_backend.ops.gated.signature import Gate, generated
from fused_backend.ops.plan import Plan

# If the down projection has at least this many output features, tiles have 192 columns, not 128. On
# an H100, the wider tiles are 8% slower at 640 features and 3% slower at 896, within 2% from 1024
# to 1792, and 3 to 5% faster at 2048 and 3072. They leave no registers for a dropout's mask.
_MANY_OUTPUTS = 1536


class Upstream(NamedTuple):
    """The arguments of the backward op.

    The gates' gradient is `grad @ weight`, or `grad` itself if there is no weight. The last four
    fields are used only with a weight.
    """

    sides: Tensor  # [rows, 2 * width]
    grad: Tensor
    weight: Tensor | None
    formula: str
    constants: Tensor | None
    gives_gates: bool  # also return the recomputed gates, for the weight's gradient
    keep_mask: Tensor | None  # the mask of a dropout before the weight
    scale: float  # what that dropout multiplies the kept gates by
    bypass: Tensor | None  # an additional gradient of the gates that bypasses the dropout

    @property
    def gate(self) -> Gate:
        return Gate([self.sides], self.constants, self.formula, 1)

    def empty_gates(self) -> Tensor:
        return self.sides.new_empty((self.sides.shape[0], self.sides.shape[1] // 2))


def _results(given: Upstream) -> list[Tensor]:
    gates = [given.empty_gates()] if given.gives_gates else []
    return [given.sides.new_empty(given.sides.shape), *gates]


def _reference(given: Upstream) -> list[Tensor]:
    gate, wide = given.gate, arithmetic_dtype(given.sides.dtype)
    factors = 1 if given.keep_mask is None else given.keep_mask.to(wide) * given.scale
    grad = given.grad if given.weight is None else given.grad @ given.weight * factors
    grad = grad if given.bypass is None else grad + given.bypass
    gates = [reference.forward(gate, wide) * factors] if given.gives_gates else []
    return [x.to(given.grad.dtype).contiguous() for x in reference.backward(gate, grad) + gates]


def _steps(plan: Plan, out: list[Tensor], given: Upstream) -> None:
    sides, grad, weight = given.sides, given.grad, given.weight
    if sides.numel() == 0:
        return
    side_grads, *if_asked = out
    gates = next(iter(if_asked), None)
    keep_mask, bypass = (
        None if x is None else plan.dense(x) for x in (given.keep_mask, given.bypass)
    )
    projected = stream.Projected(gates, keep_mask, float(given.scale), bypass)
    may_fuse = plan.is_for_hopper and bypass is None
    if weight is not None and may_fuse and accepts(sides.dtype, len(grad), *weight.shape):
        _in_the_epilogue(plan, side_grads, given, weight, projected)
        return
    if weight is not None:
        grad = given.empty_gates() if gates is None else gates
        plan.call(_multiply, grad, given.grad, weight)
    stream.backward(plan, [side_grads], given.gate, grad, projected)


def _in_the_epilogue(
    plan: Plan, out: Tensor, given: Upstream, weight: Tensor, projected: stream.Projected
) -> None:
    dtype, is_transposed = weight.dtype, weight.stride(0) != 1
    plan.may_launch(stream.kernel(given.formula, dtype, dtype, dtype))
    macros: dict[str, Any] = dict(
        T=dtype, TRANSPOSED=is_transposed, DROPS=given.keep_mask is not None
    )
    macros["WIDTH"] = 192 if len(weight) >= _MANY_OUTPUTS and given.keep_mask is None else 128
    plan.launch(
        Kernel.of("gated/down.cu", generated=generated(given.formula), hopper=True, **macros),
        "down",
        side_grads=out,
        sides=plan.dense(given.sides),
        grad=aligned(plan, given.grad),
        weight=aligned(plan, weight if is_transposed else weight.mT),
        constants=None if given.constants is None else given.constants.contiguous(),
        projected=projected._asdict(),
    )


def _multiply(out: Tensor, grad: Tensor, weight: Tensor) -> None:
    torch.mm(grad, weight, out=out)


# Gives the gradient of `sides`, and then the gates if they are asked for.
backward = define_gathered(
    "_gated_layer_backward(Tensor sides, Tensor grad, Tensor? weight, str formula,"
    " Tensor? constants, bool gives_gates, Tensor? keep_mask, float scale, Tensor? bypass)"
    " -> Tensor[]",
    lambda *fields: (Upstream(*fields),),
    cpu=_reference,
    results=_results,
    steps=_steps,
    may_overwrite=True,
)
