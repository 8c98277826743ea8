"""The op that the backend calls for blurred maps that feed one formula, and its autograd.

Forward saves a "slope" for each map that requires grad: the derivative of the formula with respect
to that map. Backward is another pass of the same kernel. It multiplies the slopes by the upstream
gradient, blurs them with the flipped taps, and backpropagates through the signals. blur.py defines
the terms.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_backend._torch import check_value
from fused_backend.formula import UPSTREAM, Expr, FormulaError, Input, gradients, unparse
from fused_backend.formula.expr import const, leaf, leaves, substituted
from fused_backend.formula.simplify import simplified
from fused_backend.ops._autograd import first_order_only, needs_grad
from fused_backend.ops._checks import arithmetic_dtype, check_floats, check_shape
from fused_backend.ops._library import define_gathered, define_public
from fused_backend.ops.conv import blur, blur_launch
from fused_backend.ops.conv.blur import FILTERED, SCHEMA, Blur, blurred, formulas_of
from fused_backend.ops.conv.blur_launch import MOST_TAPS

MOST_MAPS = 8  # the limit on blurred maps, and also on input images
_NAME = "_blurred_formula"

_blur = define_gathered(
    f"_blur(Tensor[] sources, Tensor[] centres, int[] wide, {SCHEMA}) -> Tensor[]",
    # A result that is `wide` has the taps' dtype. The others have the dtype of the first centre, or
    # of the first source if there is no centre.
    lambda sources, centres, wide, row, *others: (
        Blur(
            sources,
            centres,
            [(row if x else (centres or sources)[0]).dtype for x in wide],
            row,
            *others,
        ),
    ),
    cpu=blur.reference,
    results=Blur.empty_results,
    steps=blur_launch.steps,
)


class Passes(NamedTuple):
    forward: str  # the formula that gives the result, followed by `slopes` slopes
    slopes: int
    # Backward's sources are the upstream gradient and the slopes, and its centres are the inputs.
    backward: str
    needs_inputs: bool


@functools.lru_cache(maxsize=1024)
def passes_of(formula: str, trained: tuple[int, ...]) -> Passes:
    """Derives the formulas of both passes. `trained` numbers the inputs that require grad.

    A constant slope is not saved, so that a plain blur saves no images.
    """
    signals, (result,) = formulas_of(formula)
    by_map, stored = gradients(result, (FILTERED,)), list[Expr]()
    contributions: dict[int, list[Expr]] = {number: [] for number in trained}
    for lane, signal in enumerate(signals):
        by_input, slope = gradients(signal, trained), by_map.get(Input(FILTERED, lane))
        if slope is None or not by_input:
            continue
        slope = simplified(slope, {leaf(UPSTREAM): const(1)})
        if leaves(slope):
            stored += [slope] * (slope not in stored)
            slope = leaf(Input(1 + stored.index(slope)))
        upstream = {leaf(UPSTREAM): blurred(simplified(leaf(Input(0)) * slope))}
        for name, contribution in by_input.items():
            contributions[name.operand] += substituted([contribution], upstream)
    maps = {leaf(Input(FILTERED, lane)): blurred(x) for lane, x in enumerate(signals)}
    forward = unparse(Expr("results", (*substituted([result, *stored], maps),)))
    totals = (functools.reduce(Expr.__add__, own or [const(0)]) for own in contributions.values())
    backward = unparse(Expr("results", (*totals,)))
    needs_inputs = any(x.lane is None for x in leaves(*formulas_of(backward).results))
    return Passes(forward, len(stored), backward, needs_inputs)


class _Blurred(torch.autograd.Function):
    """Takes whether the result is wide, the fields of `Blur` from `row` on, and then the inputs."""

    @staticmethod
    def forward(ctx: Any, is_wide: bool, *args: Any) -> tuple[Tensor, ...]:
        (row, column, padding, formula, constants, sums), inputs = args[:6], args[6:]
        ctx.trained = tuple(i for i, x in enumerate(ctx.needs_input_grad[7:]) if x)
        ctx.passes, ctx.padding = passes_of(formula, ctx.trained), padding
        wide, settings = (
            [is_wide, *[True] * ctx.passes.slopes],
            (padding, ctx.passes.forward, constants, sums),
        )
        result, *slopes = _blur([*inputs], [], [*map(int, wide)], row, column, *settings)
        ctx.shape = Blur(inputs, (), (), *args[:6]).shape
        # `first_order_only` needs a saved output, and the empty `link` serves as one.
        ctx.dtype, link = inputs[0].dtype, row.new_empty(0)
        ctx.save_for_backward(
            link, row, column, *slopes, *inputs[: len(inputs) * ctx.passes.needs_inputs]
        )
        return result, link

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        _, row, column, *others = ctx.saved_tensors
        slopes, inputs = others[: ctx.passes.slopes], others[ctx.passes.slopes :]
        sides = zip(ctx.padding, [row.shape[1]] * 2 + [column.shape[1]] * 2, strict=True)
        window = row.flip(1), column.flip(1), [int(taps) - 1 - pad for pad, taps in sides]
        grad = grad[..., None, None].expand(ctx.shape) if grad.ndim == 2 else grad
        made = _blur(
            [grad, *slopes],
            inputs,
            [0] * len(ctx.trained),
            *window,
            ctx.passes.backward,
            None,
            False,
        )
        found = {7 + number: x.to(ctx.dtype) for number, x in zip(ctx.trained, made, strict=True)}
        return tuple(map(found.get, range(len(ctx.needs_input_grad))))


def _check(given: Blur) -> None:
    inputs, first = given.sources, given.sources[0]
    check_floats(_NAME, None, **{f"input {number}": x for number, x in enumerate(inputs)})
    if first.ndim != 4 or len(inputs) > MOST_MAPS or len({x.dtype for x in inputs}) > 1:
        raise ValueError(f"{_NAME}: it takes up to {MOST_MAPS} batches of images, of one dtype")
    for x in inputs:
        check_shape(f"{_NAME}: an input", x, first.shape)
    vectors = dict(row=given.row, column=given.column, constants=given.constants)
    for name, x in ((name, x) for name, x in vectors.items() if x is not None):
        if (x.dtype, x.device) != (arithmetic_dtype(first.dtype), first.device) or needs_grad(x):
            raise TypeError(
                f"{_NAME}: {name} must be float32, untrained, and on the inputs' device"
            )
        if name != "constants":
            check_shape(f"{_NAME}: {name}", x, (first.shape[1], *x.shape[-1:]))
            if not 0 < x.shape[1] <= MOST_TAPS:
                raise ValueError(f"{_NAME}: {name} must have 1 to {MOST_TAPS} taps")
    for size in (*first.shape[2:], *given.shape[2:]):
        check_value(size > 0, lambda: f"{_NAME}: the images are empty, or smaller than the window")
    signals, results = formulas_of(given.formula)
    lanes = range(0 if given.constants is None else given.constants.numel())
    known = {*(Input(0, x) for x in lanes), *(Input(FILTERED, x) for x in range(MOST_MAPS))}
    are_known = {*leaves(*results)} <= known and {*leaves(*signals)} <= {
        *map(Input, range(len(inputs)))
    }
    if not (signals and len(results) == 1 and are_known):
        raise FormulaError(
            f"{_NAME}: {given.formula!r} is no formula of up to {MOST_MAPS} blurred maps"
        )


def _blurred_formula(inputs: Sequence[Tensor], is_wide: bool, *others: Any) -> Tensor:
    _check(given := Blur(inputs, (), (), *others))
    is_wide |= given.sums
    if needs_grad(*inputs):
        return _Blurred.apply(is_wide, *others, *inputs)[0]
    return _blur([*inputs], [], [int(is_wide)], *others)[0]


# The formula must have one result, and reads the constants as x0[0], x0[1] and so on. With
# `is_wide` or `sums`, the result is in float32, and otherwise in the inputs' dtype.
BLURRED_FORMULA = define_public(
    f"{_NAME}(Tensor[] inputs, bool is_wide, {SCHEMA}) -> Tensor", _blurred_formula
)
