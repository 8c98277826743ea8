"""Launches csrc/hamming/rows.cu."""

import torch
from torch import Tensor

from fused_backend.build import Kernel
from fused_backend.ops._grid import ceil_div
from fused_backend.ops._layout import broadcast_strides, layout
from fused_backend.ops.hamming.operands import Rule
from fused_backend.ops.plan import Plan, by_size

# A warp takes at most this many elements of a row, so that a few long rows still fill the GPU.
SEGMENT = 16384


def kernel(element: torch.dtype, out: torch.dtype, rule: Rule) -> Kernel:
    element = torch.uint8 if element == torch.bool else element
    return Kernel.of(
        "hamming/rows.cu", T=element, OUT=out, BY_DIFFERENCE=rule.by_difference, PACKED=rule.packed
    )


def count(plan: Plan, out: Tensor, a: Tensor, b: Tensor, rule: Rule) -> None:
    if a.numel() == 0 or b.numel() == 0:
        plan.call(Tensor.zero_, out)
        return
    element, length = torch.promote_types(a.dtype, b.dtype), a.shape[-1]
    a, b = a.to(element), b.to(element)
    strides = (broadcast_strides(x.shape[:-1], x.stride()[:-1], out.ndim) for x in (a, b))
    if not (merged := layout(out.shape, *strides)):
        a, b = (x.expand(*out.shape, -1).contiguous() for x in (a, b))
        count(plan, out, a, b, rule)
        return
    counts = out
    if is_cut := by_size("segments", length > SEGMENT):
        wide = torch.float64 if rule.by_difference else torch.int64
        counts = out.new_empty((*out.shape, ceil_div(length, SEGMENT)), dtype=wide)
    steps = dict(a_step=a.stride(-1), b_step=b.stride(-1))
    rows = dict(a=a, b=b, length=length, **steps, segment=min(length, SEGMENT))
    made = kernel(element, counts.dtype, rule)
    plan.launch(made, "count", out=counts, rows=rows, layout=merged)
    if is_cut:
        plan.add_up(counts, into=out[..., None])
