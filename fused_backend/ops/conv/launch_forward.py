"""The forward pass on a GPU. A network calls it for each layer, so it looks up all that it can.

In a network that the host bounds, its time is held against cuDNN's launch and one of Inductor's.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_backend._torch import allocator
from fused_backend.ops._launch import real
from fused_backend.ops._layout import Ints
from fused_backend.ops.conv.launch import prepared
from fused_backend.ops.conv.problem import Launcher, Problem, allows_tf32
from fused_backend.ops.conv.stage import IDENTITY
from fused_backend.ops.conv.window import Window

_Layout = tuple[Ints, Ints]  # a shape and its strides


class _Call(NamedTuple):
    allocate: Callable[[], Tensor]
    launcher: Launcher | None  # None if the result is empty
    layouts: tuple[Ints, ...] | None  # of result, input and weight; None if one needs a copy
    epsilons: Ints


def forward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    border: str,
    channels_last: bool,
    *stages: Any,
) -> Tensor:
    """Takes the arguments of the raw op."""
    scale0, shift0, first, mean0, variance0, eps0, scale, shift, last, mean, variance, eps = stages
    is_staged = first != IDENTITY or not (scale0 is shift0 is mean0 is variance0 is None)
    dtype = input.dtype
    allocate, launcher, layouts, epsilons = _call(
        dtype,
        input.get_device(),
        (input.shape, input.stride()),
        (weight.shape, weight.stride()),
        (tuple(stride), tuple(padding), tuple(dilation), groups, border),
        (channels_last, first if is_staged else None, last),
        (eps0, eps),
        dtype is torch.float32 and allows_tf32(),
    )
    result = allocate()
    if launcher is None:
        return result
    vectors = scale0, shift0, mean0, variance0, bias, scale, shift, mean, variance
    held = [v if v is None else v.contiguous() for v in vectors]
    addresses = [0 if v is None else v.data_ptr() for v in held]
    before, after = (0, *addresses[:4], epsilons[0]), (*addresses[4:], epsilons[1])
    source, filters = input.data_ptr(), weight.data_ptr()
    if layouts is None or (source | filters) % 16:
        launcher(result, input, weight, before, after)
    else:
        tensors = result.data_ptr(), *layouts[0], source, *layouts[1], filters, *layouts[2]
        launcher.launch(*tensors, *before * launcher.has_input_stage, *after, *launcher.numbers)
    return result


@functools.lru_cache(maxsize=4096)
def _call(
    dtype: torch.dtype,
    device: int,
    images: _Layout,
    filters: _Layout,
    window: tuple[Any, ...],
    others: tuple[Any, ...],
    epsilons: tuple[float, float],
    tf32: bool,
) -> _Call:
    problem = Problem(dtype, images[0], filters[0], Window.of(*window), *others)
    shape, strides, launcher = prepared(problem, False, tf32, device)
    given = [torch.empty_strided(*x, dtype=dtype, device="meta") for x in (images, filters)]
    readable = launcher.readable(*given) if launcher else given
    is_readable = all(x is y for x, y in zip(given, readable, strict=True))
    layouts = tuple((*sizes, *steps) for sizes, steps in ((shape, strides), images, filters))
    return _Call(
        allocator(shape, dtype, device, strides),
        launcher,
        layouts if is_readable else None,
        tuple(map(real, epsilons)),
    )
