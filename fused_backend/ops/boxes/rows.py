"""Launches csrc/boxes/rows.cu."""

import torch
from torch import Tensor

from fused_backend.ops._layout import layout
from fused_backend.ops.boxes.operands import Operands
from fused_backend.ops.plan import Plan

# Up to this many rows, a single block finishes the sum before a second launch could start.
_ONE_BLOCK_ROWS = 4096
_MAX_BLOCKS = 4096


def forward(plan: Plan, out: Tensor, operands: Operands, reduction: str) -> None:
    if not (rows := operands.shape.numel()):
        plan.call(Tensor.fill_, out, torch.nan if reduction == "mean" else 0)
        return
    if not (merged := layout(operands.shape, *operands.strides())):
        forward(plan, out, operands.expanded(), reduction)
        return
    kernel, sources = operands.kernel("rows", out.dtype), operands.sources()
    if reduction == "none":
        plan.launch(kernel, "values", out=out, sources=sources, layout=merged)
        return
    blocks = 1 if rows <= _ONE_BLOCK_ROWS else _MAX_BLOCKS
    plan.launch(
        kernel,
        "sum",
        out=out,
        partials=None if blocks == 1 else out.new_empty(blocks, dtype=torch.float32),
        sources=sources,
        layout=merged,
        max_blocks=blocks,
        divisor=rows if reduction == "mean" else 1,
    )


def backward(
    plan: Plan, out: dict[int, Tensor], operands: Operands, grad: Tensor, divisor: int
) -> None:
    """`out` maps an operand's index to the tensor that receives its gradient."""
    merged = layout(operands.shape, *operands.strides(), operands.strides_of_upstream(grad))
    if not merged and operands.shape.numel():
        backward(plan, out, operands.expanded(), grad.contiguous(), divisor)
        return
    by_row = {n: t.new_empty(operands.with_lanes(n, operands.shape)) for n, t in out.items()}
    if operands.shape.numel():
        plan.launch(
            operands.kernel("rows", grad.dtype, trained=out),
            "backward",
            gradients=operands.gradients(by_row),
            upstream=grad,
            sources=operands.sources(),
            layout=merged,
            divisor=divisor,
        )
    for number, result in out.items():
        plan.add_up(by_row[number], into=result)
