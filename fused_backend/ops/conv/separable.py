"""A depthwise filter along the rows and one down the columns, in one pass and with no gradient."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fused_backend._torch import size_hint
from fused_backend.build import Kernel
from fused_backend.ops._library import arithmetic_dtype, define_raw
from fused_backend.ops.conv import launch, reference
from fused_backend.ops.conv.problem import Problem, addresses
from fused_backend.ops.conv.stage import Stage
from fused_backend.ops.conv.window import Window, empty_result, is_channels_last


def _arranged(
    input: Tensor,
    row: Tensor,
    column: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    border: str,
    *stage: Any,
) -> tuple[Window, bool, Tensor]:
    """The window, whether the result is channels-last, and a tensor of the whole filter's shape."""
    window = Window.of(stride, padding, (1, 1), int(row.shape[0]), border)
    return window, is_channels_last(input), row.expand(-1, -1, column.shape[2], -1)


def _problem(input: Tensor, *others: Any) -> Problem:
    window, last, whole = _arranged(input, *others)
    images, filters = (tuple(map(size_hint, x.shape)) for x in (input, whole))
    return Problem(input.dtype, images, filters, window, last, None, others[-1], is_separable=True)


def _fake(input: Tensor, *others: Any) -> Tensor:
    window, last, whole = _arranged(input, *others)
    return empty_result(input, whole, window, last)


def _cpu(input: Tensor, row: Tensor, column: Tensor, bias: Tensor | None, *others: Any) -> Tensor:
    window, last, _ = _arranged(input, row, column, bias, *others)
    whole = row.to(arithmetic_dtype(row.dtype)) * column
    return reference.forward(input, whole, bias, window, last, Stage(), Stage(*others[-3:]))


def _cuda(input: Tensor, row: Tensor, column: Tensor, bias: Tensor | None, *others: Any) -> Tensor:
    problem = _problem(input, row, column, bias, *others)
    shape, strides, convolve = launch.prepared(problem, False, False, input.get_device())
    result = input.new_empty_strided(shape, strides)
    if convolve:
        _held, lines = addresses(None, None, None, bias, *others[-3:-1])
        convolve(result, input, row, lines, column)
    return result


def _kernels(*arguments: Any) -> list[Kernel]:
    return [launch.forward_kernel(_problem(*arguments))]


SEPARABLE = define_raw(
    "_separable_conv2d(Tensor input, Tensor row, Tensor column, Tensor? bias, int[2] stride,"
    " int[4] padding, str border, Tensor? scale, Tensor? shift, str activation) -> Tensor",
    cpu=_cpu,
    cuda=_cuda,
    fake=_fake,
    kernels=_kernels,
)
