"""Gives a script on the CPU the dtypes that autocast would give it on a GPU.

Kernels are specialised on dtypes. Without a GPU, torch turns `autocast("cuda")` off, and
`autocast("cpu")` has another default dtype and other rules.
"""

import functools
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from fused_backend._torch import OpOverload, has_autocast_rule, overriding_aten, tree_map_only

# The ops that autocast runs in float32 on CUDA, but not on the CPU (see ATen/autocast_mode.h).
_FLOAT32_ON_CUDA = """
    acos asin cosh sinh tan erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt pow softplus
    layer_norm native_layer_norm rms_norm group_norm softmax log_softmax logsumexp sum cumsum
    cumprod norm frobenius_norm nuclear_norm linalg_vector_norm linalg_matrix_norm renorm dist
    pdist cosine_similarity upsample_nearest1d upsample_nearest2d upsample_nearest3d
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d upsample_linear1d
    upsample_bilinear2d _upsample_bilinear2d_aa upsample_trilinear3d upsample_bicubic2d
    _upsample_bicubic2d_aa
"""
# The ops that autocast runs in float32 only on the CPU, although they have 16-bit CPU kernels. FFTs
# and solvers are not listed, because they have no such kernels.
_FLOAT32_ON_CPU = """
    reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d replication_pad3d
    cross_entropy_loss
"""


@contextmanager
def as_on_cuda() -> Iterator[None]:
    """Inside the block, autocast for either device applies CUDA's rules to CPU tensors."""
    original = torch.autocast.__init__

    @functools.wraps(original)
    def on_cpu(self: torch.autocast, device_type: str, *args: Any, **kwargs: Any) -> None:
        original(self, "cpu" if device_type == "cuda" else device_type, *args, **kwargs)

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(torch.autocast, "__init__", on_cpu))
        stack.callback(torch.set_autocast_dtype, "cpu", torch.get_autocast_dtype("cpu"))
        torch.set_autocast_dtype("cpu", torch.get_autocast_dtype("cuda"))
        library = stack.enter_context(overriding_aten())
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns that a kernel is overridden
            for op in _with_rule_only_for("cuda", _FLOAT32_ON_CUDA):
                library.impl(op, _in_float32(op), "AutocastCPU")
            for op in _with_rule_only_for("cpu", _FLOAT32_ON_CPU):
                library.impl(op, torch.library.fallthrough_kernel, "AutocastCPU")
        yield


def _with_rule_only_for(device_type: str, names: str) -> list[OpOverload]:
    packets = [getattr(torch.ops.aten, name) for name in names.split()]
    return [
        op
        for op in (getattr(packet, name) for packet in packets for name in packet.overloads())
        if [d for d in ("cpu", "cuda") if has_autocast_rule(op, d)] == [device_type]
    ]


def _in_float32(op: OpOverload) -> Any:
    def widened(tensor: Tensor) -> Tensor:
        return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor

    @torch.compiler.disable
    def run(*args: Any, **kwargs: Any) -> Any:
        with torch.autocast("cpu", enabled=False):
            if not any(isinstance(x, torch.dtype) for x in (*args, *kwargs.values())):
                args, kwargs = tree_map_only(Tensor, widened, (args, kwargs))
            return op(*args, **kwargs)

    return run
