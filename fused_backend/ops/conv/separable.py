"""A depthwise filter along the rows and one down the columns, in one pass and with no gradient."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fused_backend._torch import size_hint
from fused_backend.build import Kernel
from fused_backend.ops._library import arithmetic_dtype, define_raw
from fused_backend.ops.conv import depthwise, launch, reference
from fused_backend.ops.conv.problem import Problem
from fused_backend.ops.conv.stage import NO_AFFINE, STAGE_FIELDS, Stage, stage_schema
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


def _stage(arguments: Sequence[Any]) -> Stage:
    return Stage(*arguments[-STAGE_FIELDS:])


def _problem(input: Tensor, *others: Any) -> Problem:
    window, last, whole = _arranged(input, *others)
    images, filters = (tuple(map(size_hint, x.shape)) for x in (input, whole))
    return Problem(
        input.dtype,
        images,
        filters,
        window,
        last,
        None,
        _stage(others).activation,
        is_separable=True,
    )


def _fake(input: Tensor, *others: Any) -> Tensor:
    window, last, whole = _arranged(input, *others)
    return empty_result(input, whole, window, last)


def _cpu(input: Tensor, row: Tensor, column: Tensor, bias: Tensor | None, *others: Any) -> Tensor:
    window, last, _ = _arranged(input, row, column, bias, *others)
    whole = row.to(arithmetic_dtype(row.dtype)) * column
    return reference.forward(input, whole, bias, window, last, Stage(), _stage(others))


def _cuda(input: Tensor, row: Tensor, column: Tensor, bias: Tensor | None, *others: Any) -> Tensor:
    problem = _problem(input, row, column, bias, *others)
    shape, strides, convolve = launch.prepared(problem, False, False, input.get_device())
    result = input.new_empty_strided(shape, strides)
    if convolve:
        held: list[Tensor] = []
        convolve = depthwise.with_column(convolve, problem, column, held)
        convolve(result, input, row, NO_AFFINE, _stage(others).affine(bias, held))
    return result


def _kernels(*arguments: Any) -> list[Kernel]:
    return [launch.forward_kernel(_problem(*arguments))]


SEPARABLE = define_raw(
    "_separable_conv2d(Tensor input, Tensor row, Tensor column, Tensor? bias, int[2] stride,"
    f" int[4] padding, str border, {stage_schema()}) -> Tensor",
    cpu=_cpu,
    cuda=_cuda,
    fake=_fake,
    kernels=_kernels,
)
