"""Launches csrc/hamming/non_finite.cu, which gives packed operands the NaNs of `cdist`."""

import functools

import torch

from fused_backend.build import Kernel
from fused_backend.ops._launch import entry
from fused_backend.ops.hamming.packing import Packer


@functools.cache
def kernel(element: torch.dtype, out: torch.dtype) -> Kernel:
    return Kernel.of("hamming/non_finite.cu", T=element, OUT=out)


def redo(result: str, packer: Packer, out: torch.dtype, *arguments: int) -> None:
    """`result` is "matrix", "search" or "count". A search then has -1 for a distance of NaN."""
    launch = entry(kernel(packer.queries.dtype, out), f"redo_{result}", packer.device)
    launch(*packer.operands, *arguments)
