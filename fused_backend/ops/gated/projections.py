"""The forward pass of a gate of two projections: its reference, and csrc/gated/linear.cu."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_backend.build import Kernel
from fused_backend.ops._library import arithmetic_dtype, define_gathered
from fused_backend.ops.gated import reference, stream
from fused_backend.ops.gated.signature import Gate, generated
from fused_backend.ops.plan import Plan, Struct, matrix

# Two warpgroups either take tiles in turn, which hides the gates behind the products, or share a
# larger one, which loads less. On an H100 the first wins by 7% at 576 inputs, and loses at 2048.
_IN_TURN = {"HEIGHT": 128, "WIDTH": 128, "ALTERNATE": 1, "CLUSTER": 2}
_SHARED = {"HEIGHT": 64, "WIDTH": 256, "ALTERNATE": 0, "CLUSTER": 2}
_LONG_INPUT = 1536

# Without the Hopper kernel, cuBLAS projects this many elements at a time.
_BLOCK_ELEMENTS = 2**25
_ALIGNMENT = 8  # elements: the copy engine moves rows of whole 16 bytes


def accepts(dtype: torch.dtype, width: int, depth: int) -> bool:
    """Whether linear.cu applies, on Hopper."""
    aligned = all(size % _ALIGNMENT == 0 < size for size in (width, depth))
    return aligned and dtype.itemsize == 2


class Layer(NamedTuple):
    x: Tensor
    first: Tensor
    second: Tensor
    formula: str
    first_bias: Tensor | None = None
    second_bias: Tensor | None = None
    constants: Tensor | None = None

    @property
    def weights(self) -> list[tuple[Tensor, Tensor | None]]:
        return [(self.first, self.first_bias), (self.second, self.second_bias)]

    def empty_result(self, *copies: int) -> Tensor:
        return self.x.new_empty((*copies, *self.x.shape[:-1], self.first.shape[0]))


def _reference(layer: Layer) -> tuple[Tensor, Tensor]:
    dtype, wide = layer.x.dtype, arithmetic_dtype(layer.x.dtype)
    sides = [
        F.linear(layer.x.to(wide), w.to(wide), b if b is None else b.to(wide))
        for w, b in layer.weights
    ]
    result = reference.forward(Gate(sides, layer.constants, layer.formula, None), dtype)
    return result.contiguous(), torch.stack(sides).to(dtype).contiguous()


def _steps(plan: Plan, result: Tensor, layer: Layer, sides: Tensor | None = None) -> None:
    if result.numel() == 0:
        return
    (width, depth), out = layer.first.shape, result.view(-1, result.shape[-1])
    x = layer.x.reshape(len(out), depth)
    sides = None if sides is None else sides.view(2, *out.shape)
    if not (accepts(x.dtype, width, depth) and plan.is_for_hopper and len(out) < 2**31):
        _in_blocks(plan, out, x, layer, sides)
        return
    is_transposed = layer.first.stride(0) == 1
    first, second = (w.mT if is_transposed else w for w in (layer.first, layer.second))
    biased = layer.first_bias is not None or layer.second_bias is not None
    macros: dict[str, Any] = dict(TRANSPOSED=is_transposed, BIASED=biased, KEEPS=sides is not None)
    macros |= _SHARED if depth >= _LONG_INPUT else _IN_TURN
    header = generated(layer.formula)
    first_bias, second_bias, constants = (
        None if vector is None else vector.contiguous()
        for vector in (layer.first_bias, layer.second_bias, layer.constants)
    )
    plan.launch(
        Kernel.of("gated/linear.cu", generated=header, hopper=True, T=x.dtype, **macros),
        "linear",
        out=matrix(out[None]),
        x=_aligned(plan, x),
        first=_aligned(plan, first),
        second=_aligned(plan, second),
        sides=matrix(sides),
        first_bias=first_bias,
        second_bias=second_bias,
        constants=constants,
    )


def _aligned(plan: Plan, rows: Tensor) -> Struct:
    """A `Matrix` that the copy engine can read."""
    (height, width), (row_stride, step) = rows.shape, rows.stride()
    rows_fit = (height == 1 or row_stride >= width) and row_stride % _ALIGNMENT == 0
    if not (rows_fit and step == 1 and plan.is_aligned(rows)):
        rows = rows.clone(memory_format=torch.contiguous_format)
    return matrix(rows[None]) | dict(stride=max(rows.stride(0), width))


def _in_blocks(plan: Plan, out: Tensor, x: Tensor, layer: Layer, kept: Tensor | None) -> None:
    step = len(out) if kept is not None else max(_BLOCK_ELEMENTS // out.shape[1], 1024)
    sides = out.new_empty((2, min(step, len(out)), out.shape[1])) if kept is None else kept
    for first in range(0, len(out), step):
        target, block = out[first : first + step], x[first : first + step]
        own = [sides[side, : len(block)] for side in (0, 1)]
        for side, (weight, bias) in zip(own, layer.weights, strict=True):
            plan.call(_project, side, block, weight.mT, bias)
        stream.forward(plan, target, Gate(own, layer.constants, layer.formula, None), x.dtype)


def _project(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    if bias is None:
        torch.mm(x, weight, out=out)
    else:
        torch.addmm(bias, x, weight, out=out)


_ARGUMENTS = (
    "Tensor x, Tensor first, Tensor second, str formula, Tensor? first_bias, Tensor? second_bias,"
    " Tensor? constants"
)
forward = define_gathered(
    f"_gated_linear({_ARGUMENTS}) -> Tensor",
    lambda *fields: (Layer(*fields),),
    cpu=lambda layer: _reference(layer)[0],
    results=Layer.empty_result,
    steps=_steps,
)
# Also gives the two projections, stacked.
forward_keeping = define_gathered(
    f"_gated_linear_keeping({_ARGUMENTS}) -> (Tensor, Tensor)",
    lambda *fields: (Layer(*fields),),
    cpu=_reference,
    results=lambda layer: (layer.empty_result(), layer.empty_result(2)),
    steps=lambda plan, out, layer: _steps(plan, out[0], layer, sides=out[1]),
)
