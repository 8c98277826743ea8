"""A depthwise filter along the rows and one down the columns, in one pass and with no gradient."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fused_backend.ops._library import arithmetic_dtype, define_raw
from fused_backend.ops.conv import depthwise, reference
from fused_backend.ops.conv.problem import Convolving, Problem
from fused_backend.ops.conv.stage import STAGE_FIELDS, Stage, stage_schema
from fused_backend.ops.conv.window import Window, empty_result, is_channels_last
from fused_backend.ops.plan import Pass, Plan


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


def _empty_result(input: Tensor, *others: Any) -> Tensor:
    window, last, whole = _arranged(input, *others)
    return empty_result(input, whole, window, last)


def _cpu(input: Tensor, row: Tensor, column: Tensor, bias: Tensor | None, *others: Any) -> Tensor:
    window, last, _ = _arranged(input, row, column, bias, *others)
    whole = row.to(arithmetic_dtype(row.dtype)) * column
    return reference.forward(input, whole, bias, window, last, Stage(), _stage(others))


def _steps(
    plan: Plan,
    out: Tensor,
    input: Tensor,
    row: Tensor,
    column: Tensor,
    bias: Tensor | None,
    *others: Any,
) -> None:
    if out.numel() == 0:
        return
    (window, last, whole), stage = _arranged(input, row, column, bias, *others), _stage(others)
    problem = Problem(input.dtype, input.shape, whole.shape, window, last, is_separable=True)
    work = Convolving(out, input, row, after=stage.affine(bias), column=column)
    depthwise.convolve(plan, problem._replace(after=stage.activation), work)


SEPARABLE = define_raw(
    "_separable_conv2d(Tensor input, Tensor row, Tensor column, Tensor? bias, int[2] stride,"
    f" int[4] padding, str border, {stage_schema()}) -> Tensor",
    cpu=_cpu,
    cuda=Pass(_empty_result, _steps),
    is_public=True,
)
