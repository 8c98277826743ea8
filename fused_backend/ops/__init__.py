"""Typed wrappers of `torch.ops.fused.*`, for use without `torch.compile`.

Each op runs a CUDA kernel, built on first use, or on the CPU a plain PyTorch reference.
"""

from fused_backend.ops import _no_grad_view, _snapshot, pairs  # noqa: F401  (for saved graphs)
from fused_backend.ops.boxes import box_best, box_overlap
from fused_backend.ops.contrastive import (
    infonce,
    similarity_cross_entropy,
    similarity_logsumexp,
    symmetric_cross_entropy,
)
from fused_backend.ops.conv import conv2d, separable  # noqa: F401
from fused_backend.ops.gated import gate, gated_linear, split_gate
from fused_backend.ops.hamming import (
    hamming_distance,
    hamming_nearest,
    hamming_topk,
    hamming_within,
)
from fused_backend.ops.search import similarity_topk

__all__ = [
    "box_best",
    "box_overlap",
    "conv2d",
    "gate",
    "gated_linear",
    "hamming_distance",
    "hamming_nearest",
    "hamming_topk",
    "hamming_within",
    "infonce",
    "similarity_cross_entropy",
    "similarity_logsumexp",
    "similarity_topk",
    "split_gate",
    "symmetric_cross_entropy",
]
