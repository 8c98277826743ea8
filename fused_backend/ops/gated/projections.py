"""The forward pass of a gate of two projections: its reference, and csrc/gated/linear.cu."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_backend.build import Kernel
from fused_backend.ops._checks import arithmetic_dtype
from fused_backend.ops._library import define_gathered
from fused_backend.ops.gated import reference, stream
from fused_backend.ops.gated.signature import Gate, generated
from fused_backend.ops.plan import Plan, Struct, matrix

# Without the Hopper kernel, cuBLAS computes this many elements of each side at a time.
_BLOCK_ELEMENTS = 2**25
_ALIGNMENT = 8  # in elements, because TMA needs rows that are multiples of 16 bytes


def accepts(dtype: torch.dtype, rows: int, width: int, depth: int) -> bool:
    """Whether linear.cu and down.cu apply, on Hopper."""
    is_aligned = all(size % _ALIGNMENT == 0 < size for size in (width, depth))
    return is_aligned and dtype.itemsize == 2 and rows < 2**31


class Projection(NamedTuple):
    """`F.linear(x, weight, bias) + F.linear(reduced, expansion)`.

    The second term is a low-rank adapter: `reduced` is its input after its first matrix, and
    `expansion` is its second matrix.
    """

    weight: Tensor
    bias: Tensor | None
    reduced: Tensor | None
    expansion: Tensor | None


class Layer(NamedTuple):
    """With no `second`, the first projection is packed: its halves are the two sides."""

    x: Tensor
    first: Tensor
    second: Tensor | None
    formula: str
    first_bias: Tensor | None = None
    second_bias: Tensor | None = None
    constants: Tensor | None = None
    first_reduced: Tensor | None = None
    first_expansion: Tensor | None = None
    second_reduced: Tensor | None = None
    second_expansion: Tensor | None = None

    @property
    def projections(self) -> list[Projection]:
        first = Projection(self.first, self.first_bias, self.first_reduced, self.first_expansion)
        if self.second is None:
            return [first]
        adapter = self.second_reduced, self.second_expansion
        return [first, Projection(self.second, self.second_bias, *adapter)]

    @property
    def width(self) -> int:
        return self.first.shape[0] // (2 if self.second is None else 1)

    def gate_of(self, sides: Tensor) -> Gate:
        return Gate([sides], self.constants, self.formula, -1)

    def empty_result(self, copies: int = 1) -> Tensor:
        return self.x.new_empty((*self.x.shape[:-1], copies * self.width))


def _reference(layer: Layer) -> tuple[Tensor, Tensor]:
    dtype, wide = layer.x.dtype, arithmetic_dtype(layer.x.dtype)

    def projected(weight: Tensor, bias: Any, reduced: Any, expansion: Any) -> Tensor:
        base = F.linear(layer.x.to(wide), weight.to(wide), bias if bias is None else bias.to(wide))
        return base if reduced is None else base + F.linear(reduced.to(wide), expansion.to(wide))

    sides = torch.cat([projected(*one) for one in layer.projections], -1).to(dtype)
    return reference.forward(layer.gate_of(sides), dtype).contiguous(), sides.contiguous()


def _steps(plan: Plan, result: Tensor, layer: Layer, sides: Tensor | None = None) -> None:
    if result.numel() == 0:
        return
    out, depth = result.view(-1, layer.width), layer.x.shape[-1]
    layer = layer._replace(x=layer.x.reshape(len(out), depth))
    has_adapter = any(one.reduced is not None for one in layer.projections)
    if plan.is_for_hopper and accepts(out.dtype, len(out), layer.width, depth) and not has_adapter:
        _in_the_epilogue(plan, out, layer, sides)
    else:
        _in_blocks(plan, out, layer, sides)


def _in_the_epilogue(plan: Plan, out: Tensor, layer: Layer, sides: Tensor | None) -> None:
    x, width = layer.x, layer.width
    weights, biases = (layer.first, layer.second), (layer.first_bias, layer.second_bias)
    if layer.second is None:
        weights = layer.first[:width], layer.first[width:]
        if (bias := layer.first_bias) is not None:
            biases = bias[:width], bias[width:]
    is_transposed = layer.first.stride(0) == 1
    first, second = (w.mT if is_transposed else w for w in weights if w is not None)
    biased = any(bias is not None for bias in biases)
    macros: dict[str, Any] = dict(
        TRANSPOSED=is_transposed, BIASED=biased, SAVES_SIDES=sides is not None
    )
    header = generated(layer.formula)
    first_bias, second_bias, constants = (
        None if vector is None else vector.contiguous() for vector in (*biases, layer.constants)
    )
    planes = None if sides is None else matrix(sides[None, :, :width]) | dict(plane_stride=width)
    plan.launch(
        Kernel.of("gated/linear.cu", generated=header, hopper=True, T=x.dtype, **macros),
        "linear",
        out=matrix(out[None]),
        x=aligned(plan, x),
        first=aligned(plan, first),
        second=aligned(plan, second),
        sides=planes or matrix(None),
        first_bias=first_bias,
        second_bias=second_bias,
        constants=constants,
    )


def aligned(plan: Plan, rows: Tensor) -> Struct:
    """`rows` as a C++ `Matrix` that TMA can read, after a copy if its layout needs one."""
    (height, width), (row_stride, step) = rows.shape, rows.stride()
    rows_fit = (height == 1 or row_stride >= width) and row_stride % _ALIGNMENT == 0
    if not (rows_fit and step == 1 and plan.is_aligned(rows)):
        rows = rows.clone(memory_format=torch.contiguous_format)
    return matrix(rows[None]) | dict(stride=max(rows.stride(0), width))


def _in_blocks(plan: Plan, out: Tensor, layer: Layer, saved_sides: Tensor | None) -> None:
    """Runs cuBLAS and then the gate kernel, on one block of rows at a time.

    If the sides are saved for backward, all rows form one block. Only such a layer has adapters.
    """
    step = len(out) if saved_sides is not None else max(_BLOCK_ELEMENTS // layer.width, 1024)
    sides = (
        out.new_empty((min(step, len(out)), 2 * layer.width))
        if saved_sides is None
        else saved_sides
    )
    for first in range(0, len(out), step):
        target, block = out[first : first + step], layer.x[first : first + step]
        own = sides[: len(block)]
        for number, one in enumerate(layer.projections):
            columns = own.narrow(1, number * layer.width, len(one.weight))
            plan.call(_project, columns, block, *one)
        stream.forward(plan, target, layer.gate_of(own), out.dtype)


def _project(
    out: Tensor, x: Tensor, weight: Tensor, bias: Any, reduced: Any, expansion: Any
) -> None:
    """Runs the adapter's GEMM first, so that the large GEMM hides the time to read its result."""
    rows, factor = (x, weight) if reduced is None else (reduced, expansion)
    if bias is None:
        torch.mm(rows, factor.mT, out=out)
    else:
        torch.addmm(bias, rows, factor.mT, out=out)
    if reduced is not None:
        out.addmm_(x, weight.mT)


def _steps_with_sides(plan: Plan, out: tuple[Tensor, Tensor], layer: Layer) -> None:
    gates, sides = out
    _steps(plan, gates, layer, sides=sides)


_PLAIN_SCHEMA = (
    "Tensor x, Tensor first, Tensor? second, str formula, Tensor? first_bias, Tensor? second_bias,"
    " Tensor? constants"
)
SCHEMA = (
    f"{_PLAIN_SCHEMA}, Tensor? first_reduced, Tensor? first_expansion, Tensor? second_reduced,"
    " Tensor? second_expansion"
)
forward = define_gathered(
    f"_gated_linear({_PLAIN_SCHEMA}) -> Tensor",
    lambda *fields: (Layer(*fields),),
    cpu=lambda layer: _reference(layer)[0],
    results=Layer.empty_result,
    steps=_steps,
)
# `x` must be 2-D. This op also returns the two sides, as the halves of each row.
forward_saving_sides = define_gathered(
    f"_gated_linear_keeping({SCHEMA}) -> (Tensor, Tensor)",
    lambda *fields: (Layer(*fields),),
    cpu=_reference,
    results=lambda layer: (layer.empty_result(), layer.empty_result(2)),
    steps=_steps_with_sides,
)
