"""Launches csrc/conv/sequence.cu and sequence_gradient.cu."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fused_backend.build import Kernel, constant
from fused_backend.formula import functor, gradients, parse
from fused_backend.formula.expr import leaves
from fused_backend.ops._grid import ceil_div, even_piece_size, even_slices, round_up
from fused_backend.ops.conv.sequence import OPERANDS, Filter
from fused_backend.ops.plan import Plan, Struct

TAPS_AT_ONCE = 33  # taps per launch; backward needs four registers for each
# A filter of more than `TAPS_AT_ONCE` taps takes several launches, and its sums are rounded after
# each one.
MOST_TAPS = 8 * TAPS_AT_ONCE
MOST_STEPS = 2**28  # time indices, and byte strides within a sequence, must fit in 32 bits
_THREADS, _WARP = constant("conv/sequence_chunks.cuh", "kThreads"), 32
_NO_SEQUENCES = dict(data=None, batch_stride=0, stride=0, length=0)


class _Tuning(NamedTuple):
    channels: int  # channels per thread
    steps: int  # time steps in a chunk, which a thread loads at once
    blocks: int  # blocks per SM, which limits the registers of a thread


def _thread_channels(given: Filter) -> int:
    channels, taps = given.taps.shape
    most = 8 // given.taps.itemsize if taps <= 4 else 2 if taps <= 17 else 1
    return math.gcd(channels, most) if given.channels_last else 1


def _tuning(given: Filter, backward: bool) -> _Tuning:
    """Planar chunks are as long as registers allow: on an H100, chunks of 8 are up to 5x slower."""
    taps = given.taps.shape[1]
    if given.channels_last:
        blocks = 4 if not backward else 3 if taps <= 9 else 2
        return _Tuning(_thread_channels(given), 4 if taps <= 17 else 8, blocks)
    return _Tuning(1, 16 if backward and taps > 9 else 32, 2 if backward else 3)


@functools.lru_cache(maxsize=1024)
def _generated(before: str, after: str, inputs: int, is_gated: bool) -> str:
    slots = {name: name.operand for name in OPERANDS}
    functors = (
        f"namespace {name} {{\n{functor(parse(formula), slots, (0, 1))}}}\n"
        for name, formula in (("before", before), ("after", after))
    )
    flags = f"kGated = {int(is_gated)}, kBackwardNeedsSums = {int(_backward_needs_sums(after))}"
    return f"{''.join(functors)}constexpr int kInputs = {inputs};\nconstexpr bool {flags};\n"


def _backward_needs_sums(after: str) -> bool:
    return OPERANDS[0] in leaves(*gradients(parse(after), (0, 1)).values())


def _kernel(source: str, given: Filter, tuning: _Tuning, adds: bool) -> Kernel:
    inputs, gate = given.operands(given.streams)
    return Kernel.of(
        f"conv/{source}.cu",
        generated=_generated(given.before, given.after, len(inputs), gate is not None),
        T=given.taps.dtype,
        ROWS=1,
        COLUMNS=given.taps.shape[1],
        **dict.fromkeys(("STRIDE_Y", "STRIDE_X", "DILATION_Y", "DILATION_X"), 1),
        BORDER="zeros",
        ADDS=adds,
        CHANNELS_LAST=given.channels_last,
        RAGGED=not given.channels_last and given.taps.shape[0] % _WARP != 0,
        **{name.upper(): value for name, value in tuning._asdict().items()},
    )


def _readable(plan: Plan, given: Filter, tensor: Tensor) -> Tensor:
    """The tensor, or a copy of it in the kernel's layout."""
    width, strides = _thread_channels(given), tensor.stride()
    inner, outer = (1, 2) if given.channels_last else (2, 1)
    is_dense = strides[inner] == 1 or tensor.shape[inner] == 1
    in_vectors = width == 1 or (
        plan.is_aligned(tensor) and not any(x % width for x in strides[::2])
    )
    if is_dense and in_vectors and strides[outer] <= MOST_STEPS:
        return tensor
    plan.call(Tensor.copy_, copy := given.empty(tensor.shape), tensor)
    return copy


def _sequences(given: Filter, tensor: Tensor | None) -> Struct:
    """The `Sequences` of sequence_chunks.cuh."""
    if tensor is None:
        return _NO_SEQUENCES
    stride = tensor.stride(2 if given.channels_last else 1)
    return dict(data=tensor, batch_stride=tensor.stride(0), stride=stride, length=tensor.shape[2])


def _streams(given: Filter, tensors: Sequence[Tensor]) -> Struct:
    """The `inputs` and `gate` fields of `Filter` or, given their gradients, of `Gradients`."""
    inputs, gate = given.operands(tensors)
    both = [_sequences(given, x) for x in (*inputs, None)[:2]]
    return dict(inputs=both, gate=_sequences(given, gate))


def _filter(plan: Plan, given: Filter) -> Struct:
    """The `Filter` of sequence_walk.cuh."""
    if (steps := max(given.length, given.inputs[0].shape[2]) + abs(given.left)) > MOST_STEPS:
        raise ValueError(f"a sequence may have {MOST_STEPS} steps at most, not {steps}")
    bias, (batch, channels, _) = (
        None if given.bias is None else given.bias.contiguous(),
        given.shape,
    )
    streams = _streams(given, [_readable(plan, given, x) for x in given.streams])
    sizes = dict(batch=batch, channels=channels, left=given.left)
    return streams | dict(taps=given.taps.contiguous(), bias=bias) | sizes


def _segments(plan: Plan, given: Filter, tuning: _Tuning, steps: range, loops: bool) -> Struct:
    """Chooses the `Segments` of sequence_walk.cuh.

    Short segments fill the last wave of blocks better, but each rereads the steps before it. With
    `loops`, a thread takes several sequences of a large batch, so there are fewer partial sums.
    """
    (batch, channels, _), taps = given.shape, given.taps.shape[1]
    threads = channels // tuning.channels if given.channels_last else round_up(channels, _WARP)
    wave, overhead = plan.multiprocessors * tuning.blocks * _THREADS, 2 * taps + 3 * tuning.steps
    sequences = even_piece_size(batch, 4 * wave // threads) if loops else batch

    def time(size: int) -> int:
        return ceil_div(sequences * threads * ceil_div(len(steps), size), wave) * (size + overhead)

    filling = (max(waves * wave // (sequences * threads), 1) for waves in range(1, 9))
    size = min((round_up(ceil_div(len(steps), x), tuning.steps) for x in filling), key=time)
    count = ceil_div(len(steps), size)
    return dict(first=steps.start, steps=size, count=count, sequences=sequences)


def _steps_of_results(given: Filter) -> range:
    first = given.taps.shape[1] - 1 - given.left
    return range(first, first + given.length)


def _parts(given: Filter) -> Iterator[tuple[int, Filter]]:
    """Yields the part of the filter for each launch, with the index of its first tap."""
    for own in even_slices(given.taps.shape[1], TAPS_AT_ONCE):
        bias = None if own.start else given.bias
        yield (
            own.start,
            given._replace(taps=given.taps[:, own], bias=bias, left=given.left - own.start),
        )


def forward(plan: Plan, out: Tensor, whole: Filter) -> None:
    for first, given in _parts(whole) if out.numel() else ():
        tuning = _tuning(given, backward=False)
        plan.launch(
            _kernel("sequence", given, tuning, adds=first > 0),
            "filter_sequences",
            filter=_filter(plan, given),
            segments=_segments(plan, given, tuning, _steps_of_results(given), loops=False),
            out=_sequences(given, out),
        )


def backward(plan: Plan, out: list[Tensor], whole: Filter, grad: Tensor) -> None:
    """Launches the gradient kernel for each part of the filter.

    Every part writes the bias's gradient in the row after its taps. The next part overwrites that
    row with its first tap's gradient, so only the last copy remains.
    """
    *for_streams, for_filter = out
    if not grad.numel():
        plan.call(Tensor.zero_, for_filter)
        return
    for first, given in _parts(whole):
        sums = for_filter[first : first + given.taps.shape[1] + 1]
        _gradients(plan, for_streams, sums, given, grad, adds=first > 0)


def _gradients(
    plan: Plan,
    for_streams: list[Tensor],
    for_filter: Tensor,
    given: Filter,
    grad: Tensor,
    adds: bool,
) -> None:
    results, lag = _steps_of_results(given), given.taps.shape[1] - 1
    tuning, end = _tuning(given, backward=True), max(results.stop, lag + given.inputs[0].shape[2])
    # Align the chunks with the inputs' first step, so that gradients are written in whole sectors.
    first = lag - round_up(max(lag - results.start, 0), tuning.steps)
    segments = _segments(plan, given, tuning, range(first, end), loops=True)
    parts = segments["sequences"] * segments["count"]
    partials = grad.new_empty((parts, *for_filter.shape), dtype=torch.float32)
    plan.launch(
        _kernel("sequence_gradient", given, tuning, adds),
        "sequence_gradients",
        filter=_filter(plan, given),
        segments=segments,
        upstream=_sequences(given, _readable(plan, given, grad)),
        out=_streams(given, for_streams) | dict(partials=partials),
    )
    plan.add_up(partials, into=for_filter)
