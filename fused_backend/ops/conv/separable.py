"""A depthwise filter along the rows and one down the columns, in one pass and with no gradient."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fused_backend.ops._checks import arithmetic_dtype
from fused_backend.ops._library import define_gathered
from fused_backend.ops.conv import depthwise, reference
from fused_backend.ops.conv.geometry import Arguments, Convolving
from fused_backend.ops.conv.stage import Stage, stage_schema
from fused_backend.ops.conv.window import Window, is_channels_last
from fused_backend.ops.plan import Plan


def _gather(
    input: Tensor,
    row: Tensor,
    column: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    border: str,
    *stage: Any,
) -> tuple[Arguments, Tensor, Tensor]:
    """Returns the arguments and the filter's two factors. Only the shape of the weight is valid."""
    window = Window.of(stride, padding, (1, 1), int(row.shape[0]), border)
    whole = row.expand(-1, -1, column.shape[2], -1)
    given = Arguments(input, whole, bias, window, is_channels_last(input), after=Stage(*stage))
    return given, row, column


def _cpu(given: Arguments, row: Tensor, column: Tensor) -> Tensor:
    return reference.forward(given._replace(weight=row.to(arithmetic_dtype(row.dtype)) * column))


def _steps(plan: Plan, out: Tensor, given: Arguments, row: Tensor, column: Tensor) -> None:
    if out.numel():
        after = given.after.affine(given.bias)
        work = Convolving(out, given.input, row, after=after, column=column)
        depthwise.convolve(plan, given.geometry._replace(is_separable=True), work)


SEPARABLE = define_gathered(
    "_separable_conv2d(Tensor input, Tensor row, Tensor column, Tensor? bias, int[2] stride,"
    f" int[4] padding, str border, {stage_schema()}) -> Tensor",
    _gather,
    cpu=_cpu,
    results=lambda given, row, column: given.empty_result(),
    steps=_steps,
    is_public=True,
)
