"""Launches csrc/conv/depthwise.cu and depthwise_gradient.cu."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_backend.ops._launch import entry
from fused_backend.ops.conv.problem import Ints, Plan, Problem, ceil_div, flat, multiprocessors
from fused_backend.ops.conv.window import memory_format

_THREADS = 128
_MAX_TAPS, _MAX_STRIDE = 33, 2  # in each direction
_MAX_MULTIPLIER = 4
_RESIDENT_WEIGHTS = 128  # registers of a thread
_MAX_SIDE = 2**30  # positions in a column, and offsets in a row, are 32-bit


class Tuning(NamedTuple):
    channels: int
    width: int
    ahead: int
    blocks: int
    prefetch: int
    rows: int = 0


@functools.lru_cache(maxsize=1024)
def accepts(problem: Problem, backward: bool = False) -> bool:
    window, (outputs, depth, rows, columns) = problem.window, problem.filters
    multiplier = 1 if backward or _is_last(problem) else _MAX_MULTIPLIER
    return (
        depth == 1
        and outputs <= multiplier * window.groups
        and max(rows, columns) <= _MAX_TAPS
        and max(window.padding) <= _MAX_TAPS
        and max(window.stride) <= _MAX_STRIDE
        and max(window.dilation) == 1
        and max(problem.images[2], problem.images[3] * outputs) < _MAX_SIDE
    )


def _is_last(problem: Problem) -> bool:
    return problem.channels_last and problem.filters[0] > 1


def _tuning(problem: Problem, part: str) -> Tuning:
    taps, strided = problem.taps, max(problem.window.stride) > 1
    if not _is_last(problem):
        width = 16 // problem.dtype.itemsize if taps <= 25 and not strided else 4
        return Tuning(1, width, 1, 4 if taps <= 49 else 2, 4)
    if part == "weight" and 25 < taps <= 49 and not strided:
        return Tuning(1, 7 if problem.result[3] % 7 == 0 else 8, 1, 3, 4)
    channels = math.gcd(problem.filters[0], 4 if taps <= 9 else 2 if taps <= 49 else 1)
    if taps <= 9:
        return Tuning(channels, 2, 1 if strided else 2, 3 if strided else 4, 0)
    return Tuning(channels, 2 if strided else 4, 1, 3 if taps <= 25 else 2, 4)


def _strip_macros(problem: Problem, tuning: Tuning, step: int) -> dict[str, Any]:
    """For a kernel that reads its strips `step` pixels apart."""
    last, widest = _is_last(problem), 16 // problem.dtype.itemsize
    is_aligned = (
        math.gcd(problem.images[3], problem.result[3]) % math.gcd(max(step, tuning.width), widest)
        == 0
    )
    in_vectors = is_aligned and not last and problem.window.border == "zeros"
    return {
        "CHANNELS_LAST": last,
        "CHANNELS": tuning.channels,
        "WIDTH": tuning.width,
        "LEFT": problem.window.padding[0],
        "VECTOR": math.gcd(step, widest) if in_vectors else 1,
        # Only where instructions are the bound is a constant worth a build for each layer.
        "PITCH": problem.filters[0] if last and problem.taps > 25 else 0,
        "PREFETCH": tuning.prefetch,
        "BLOCKS": tuning.blocks,
    }


def _segment_rows(problem: Problem, tuning: Tuning, shape: Ints, sms: int) -> int:
    """Short segments fill the last wave of blocks, but each reads the rows around it again."""
    images, channels, height, width = shape
    strips = images * channels // tuning.channels * ceil_div(width, tuning.width)
    overhead = ceil_div(problem.filters[2], problem.window.stride[0]) + 1

    def steps(rows: int) -> int:
        waves = ceil_div(strips * ceil_div(height, rows), sms * tuning.blocks * _THREADS)
        return waves * (rows + (overhead if rows < height else 2))

    counts = (*range(1, 17), 24, 32, 48, 64, 96, 128, 192, 256)
    return tuning.rows or min((ceil_div(height, count) for count in counts), key=steps)


@functools.lru_cache(maxsize=1024)
def plan(problem: Problem, transposed: bool, device: int = -1) -> Plan:
    tuning, stride = _tuning(problem, "input" if transposed else "result"), problem.window.stride[1]
    result = problem.images if transposed else problem.result
    step = tuning.width // stride if transposed else tuning.width * stride
    kernel = problem.kernel(
        "depthwise",
        TRANSPOSED=transposed,
        AHEAD=tuning.ahead,
        RESIDENT=problem.taps * tuning.channels <= _RESIDENT_WEIGHTS,
        **_strip_macros(problem, tuning, step),
    )
    rows = _segment_rows(problem, tuning, result, multiprocessors(device))
    return Plan(kernel, (problem.window.padding[2], rows))


@functools.lru_cache(maxsize=1024)
def gradient_plan(problem: Problem, device: int = -1) -> Plan:
    tuning, (channels, _, height, width) = _tuning(problem, "weight"), problem.filters
    bands = ceil_div(height, max(_RESIDENT_WEIGHTS // (width * tuning.channels), 1))
    vectors, lanes = channels // tuning.channels, 1
    if _is_last(problem):  # as many as leave at most an eighth of them idle
        lanes = next(n for n in (32, 16, 8, 4, 2, 1) if -vectors % n <= vectors // 7)
    kernel = problem.kernel(
        "depthwise_gradient",
        BAND=ceil_div(height, bands),
        LANES=lanes,
        RAGGED=problem.result[3] % tuning.width != 0,
        **_strip_macros(problem, tuning, tuning.width),
    )
    sms, (images, _, result_height, result_width) = multiprocessors(device), problem.result
    rows = _segment_rows(problem, tuning, problem.result, sms)
    strips = images * ceil_div(result_height, rows) * ceil_div(result_width, tuning.width)
    # A thread takes several strips if they are short, or the final sums would outweigh them.
    slices = ceil_div(strips, _THREADS // lanes * ceil_div(4 * height, rows))
    filling = max(sms * tuning.blocks // (bands * ceil_div(vectors, lanes)), 1)
    slices = min(max(slices, filling), 8 * filling, ceil_div(strips, _THREADS // lanes))
    return Plan(kernel, (problem.window.padding[2], rows, slices))


def _dense(images: Tensor, problem: Problem) -> Tensor:
    images = images.contiguous(memory_format=memory_format(_is_last(problem)))
    return images.clone() if images.data_ptr() % 16 else images


def _dense_filters(weight: Tensor, problem: Problem) -> Tensor:
    """Neighbouring threads read neighbouring elements."""
    (channels, _, rows, columns), (outer, _, down, across) = problem.filters, weight.stride()
    last = _is_last(problem)
    step = channels if last else 1
    is_dense = (rows == 1 or down == columns * step) and (columns == 1 or across == step)
    if is_dense and (not last or (outer == 1 and weight.data_ptr() % 16 == 0)):
        return weight
    strides = (1 if last else rows * columns, 1, columns * step, step)
    return weight.new_empty_strided(problem.filters, strides).copy_(weight)


def convolve(
    problem: Problem, transposed: bool, result: Tensor, source: Tensor, weight: Tensor, lines: Ints
) -> None:
    device = result.get_device()
    kernel, numbers = plan(problem, transposed, device)
    source, weight = _dense(source, problem), _dense_filters(weight, problem)
    entry(kernel, "convolve", device)(*flat(result, source, weight), *lines, *numbers)


def filter_gradients(
    problem: Problem, for_weight: Tensor, for_bias: Tensor, grad: Tensor, input: Tensor
) -> None:
    device = grad.get_device()
    kernel, numbers = gradient_plan(problem, device)
    grad, input = _dense(grad, problem), _dense(input, problem)
    partials = grad.new_empty((numbers[-1], problem.taps + 1, len(for_bias)), dtype=torch.float32)
    launch = entry(kernel, "filter_gradient", device)
    launch(*flat(for_weight, grad, input), for_bias.data_ptr(), partials.data_ptr(), *numbers)
