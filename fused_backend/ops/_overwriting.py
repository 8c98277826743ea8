"""Lets an op in backward write a gradient over a tensor that forward has saved for it."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.profiler import record_function

from fused_backend._torch import OpOverload, backward_keeps_graph, is_profiling, shares_storage
from fused_backend.ops.plan import Pass
from fused_backend.ops.plan.steps import VECTOR_BYTES


def overwriting(op: OpOverload, cuda: Pass) -> Callable[..., list[Tensor]]:
    """Returns a form of `op` that writes its first result over its first argument.

    Use it only where nothing else in this backward pass reads that argument. Under `retain_graph` a
    later pass may read it. That is checked in every call, because Inductor's cache does not key on
    `retain_graph`. So is that no other tensor views the argument's memory: Inductor computes the
    pieces of a `cat` inside its result, which AOTAutograd still takes for a tensor of its own.
    """
    in_place = cuda.over_first_argument()

    def run(stored: Tensor, *others: Any) -> list[Tensor]:
        is_dense = stored.is_contiguous() or stored.is_contiguous(memory_format=torch.channels_last)
        is_like_result = is_dense and stored.data_ptr() % VECTOR_BYTES == 0
        if backward_keeps_graph() or shares_storage(stored) or not is_like_result:
            return list(op(stored, *others))
        # This saves no memory, but lets a run on the CPU reveal an unsafe overwrite.
        if stored.is_cpu:
            first, *rest = op(stored, *others)
            return [stored.copy_(first), *rest]
        with record_function(op.name()) if is_profiling() else nullcontext():
            return [stored, *in_place(stored, *others)]

    return run
