"""The op that the backend calls for a depthwise filter over time, and its autograd."""

from typing import Any

import torch
from torch import Tensor

from fused_backend._torch import check_value
from fused_backend.formula import FormulaError, parse
from fused_backend.formula.expr import leaves
from fused_backend.ops._autograd import first_order_only, needs_grad
from fused_backend.ops._checks import check_floats, check_shape
from fused_backend.ops._library import define_gathered, define_public
from fused_backend.ops.conv import sequence, sequence_launch
from fused_backend.ops.conv.sequence import OPERANDS, SCHEMA, Filter
from fused_backend.ops.conv.sequence_launch import MOST_TAPS, TAPS_AT_ONCE
from fused_backend.ops.conv.stage import IDENTITY

_NAME = "_filter_sequences"

_forward = define_gathered(
    f"_sequence_filter({SCHEMA}) -> Tensor",
    lambda *fields: (Filter(*fields),),
    cpu=sequence.reference,
    results=Filter.empty_result,
    steps=sequence_launch.forward,
)
_backward = define_gathered(
    f"_sequence_gradients(Tensor grad, {SCHEMA}) -> Tensor[]",
    lambda grad, *fields: (Filter(*fields), grad),
    cpu=sequence.reference_gradients,
    results=lambda given, _: given.empty_gradients(),
    steps=sequence_launch.backward,
)


class _Filtered(torch.autograd.Function):
    """Takes the last six fields of a `Filter`, its taps, bias and gate, and its inputs."""

    @staticmethod
    def forward(ctx: Any, settings: tuple[Any, ...], *tensors: Tensor | None) -> Tensor:
        ctx.save_for_backward(*tensors)
        ctx.settings = settings
        return _forward([*tensors[3:]], *tensors[:3], *settings)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        taps, bias, gate, *inputs = ctx.saved_tensors
        given = Filter(inputs, taps, bias, gate, *ctx.settings)
        # With this, Inductor produces the gradient in the kernel's layout, and the op need not
        # copy.
        grad = grad.mT.contiguous().mT if given.channels_last else grad.contiguous()
        *streams, sums = _backward(grad, *given)
        of_gate, sums = None if gate is None else streams.pop(), sums.to(taps.dtype)
        found = sums[:-1].T.contiguous(), sums[-1], of_gate, *streams
        wanted = zip(found, ctx.needs_input_grad[1:], strict=True)
        return None, *(x if is_wanted else None for x, is_wanted in wanted)


def _check(given: Filter) -> None:
    vectors = dict(taps=given.taps, bias=given.bias)
    streams = {f"stream {number}": x for number, x in enumerate(given.streams)}
    tensors = {name: x for name, x in (vectors | streams).items() if x is not None}
    check_floats(_NAME, None, **tensors)
    if len({x.dtype for x in tensors.values()}) > 1:
        raise TypeError(f"{_NAME}: all tensors must have one dtype")
    if given.taps.ndim != 2 or not (given.taps.shape[0] and 0 < given.taps.shape[1] <= MOST_TAPS):
        raise ValueError(f"{_NAME}: taps must be [channels, 1 to {MOST_TAPS}]")
    if given.taps.shape[1] > TAPS_AT_ONCE and given.after != IDENTITY:
        raise ValueError(f"{_NAME}: no formula may follow more than {TAPS_AT_ONCE} taps")
    if len(given.inputs) not in (1, 2) or given.inputs[0].ndim != 3:
        raise ValueError(f"{_NAME}: it takes one or two inputs of [batch, channels, time]")
    (batch, channels, length), steps = given.shape, given.inputs[0].shape[2]
    count, has_gate = len(given.parts), given.gate is not None
    if count and (
        sorted(given.parts) not in ([0, 1], [0, 1, 2])[: 2 - has_gate] or given.inputs[1:]
    ):
        raise ValueError(f"{_NAME}: parts must name each half or third of a single input once")
    for x in given.inputs:
        check_shape(f"{_NAME}: an input", x, (batch, max(count, 1) * channels, steps))
    inputs, gate = given.operands(given.streams)
    for name, tensor, shape in (("bias", given.bias, [channels]), ("gate", gate, given.shape)):
        if tensor is not None:
            check_shape(f"{_NAME}: {name}", tensor, shape)
    for size in (steps, length):
        check_value(size > 0, lambda: f"{_NAME}: the sequences are empty")
    counts = len(inputs), 1 + (gate is not None)
    for formula, count in zip((given.before, given.after), counts, strict=True):
        if {*leaves(parse(formula))} != {*OPERANDS[:count]}:
            raise FormulaError(f"{_NAME}: {formula!r} must be a formula of {count} operands")


def _filter_sequences(*fields: Any) -> Tensor:
    _check(given := Filter(*fields))
    tensors = given.taps, given.bias, given.gate, *given.inputs
    return _Filtered.apply(fields[4:], *tensors) if needs_grad(*tensors) else _forward(*given)


FILTER_SEQUENCES = define_public(f"{_NAME}({SCHEMA}) -> Tensor", _filter_sequences)
