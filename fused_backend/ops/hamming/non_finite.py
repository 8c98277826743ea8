"""Launches csrc/hamming/non_finite.cu, which gives packed operands the NaNs of `cdist`."""

import functools
from typing import Any

import torch

from fused_backend.build import Kernel
from fused_backend.ops.hamming.packing import Packer


@functools.cache
def kernel(element: torch.dtype, out: torch.dtype) -> Kernel:
    return Kernel.of("hamming/non_finite.cu", T=element, OUT=out)


def redo(result: str, packer: Packer, out: torch.dtype, **arguments: Any) -> None:
    """`result` is "matrix", "search" or "count". A search then has -1 for a distance of NaN."""
    made = kernel(packer.queries.dtype, out)
    packer.plan.launch(made, f"redo_{result}", operands=packer.operands, **arguments)
