"""The forward pass of a gate of two projections: its reference, and csrc/gated/linear.cu."""

import functools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_backend._torch import size_hint
from fused_backend.build import Kernel
from fused_backend.ops._launch import entry, pointer, use_hopper
from fused_backend.ops._library import arithmetic_dtype, define_raw
from fused_backend.ops.gated import reference, stream
from fused_backend.ops.gated.signature import generated

# Two warpgroups either take tiles in turn, which hides the gates behind the products, or share a
# larger one, which loads less. On an H100 the first wins by 7% at 576 inputs, and loses at 2048.
_IN_TURN = {"HEIGHT": 128, "WIDTH": 128, "ALTERNATE": 1, "CLUSTER": 2}
_SHARED = {"HEIGHT": 64, "WIDTH": 256, "ALTERNATE": 0, "CLUSTER": 2}
_LONG_INPUT = 1536

# Without the Hopper kernel, cuBLAS projects this many elements at a time.
_BLOCK_ELEMENTS = 2**25
_ALIGNMENT = 8  # elements: the copy engine moves rows of whole 16 bytes


def accepts(dtype: torch.dtype, device: torch.device, width: int, depth: int) -> bool:
    """Whether linear.cu applies."""
    aligned = all(size % _ALIGNMENT == 0 < size for size in (width, depth))
    return aligned and dtype.itemsize == 2 and use_hopper(device)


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

    def kernel(self, keeps: bool) -> Kernel | None:
        """The product with the gate as its epilogue, if these sizes and this GPU allow it."""
        if not accepts(self.x.dtype, self.x.device, *map(size_hint, self.first.shape)):
            return None
        biased = self.first_bias is not None or self.second_bias is not None
        tile = _SHARED if size_hint(self.x.shape[-1]) >= _LONG_INPUT else _IN_TURN
        return _kernel(self.formula, self.x.dtype, self.is_transposed(), biased, keeps, **tile)

    def is_transposed(self) -> bool:
        return size_hint(self.first.stride(0)) == 1


@functools.lru_cache(maxsize=1024)
def _kernel(
    formula: str, dtype: torch.dtype, transposed: bool, biased: bool, keeps: bool, **tile: int
) -> Kernel:
    macros: dict[str, Any] = {
        "T": dtype,
        "TRANSPOSED": transposed,
        "BIASED": biased,
        "KEEPS": keeps,
    }
    return Kernel.of("gated/linear.cu", generated=generated(formula), hopper=True, **macros, **tile)


def _reference(*args: Any) -> tuple[Tensor, Tensor]:
    layer = Layer(*args)
    dtype, wide = layer.x.dtype, arithmetic_dtype(layer.x.dtype)
    sides = [
        F.linear(layer.x.to(wide), w.to(wide), b if b is None else b.to(wide))
        for w, b in layer.weights
    ]
    result = reference.forward(sides, layer.constants, layer.formula, None, dtype)
    return result.contiguous(), torch.stack(sides).to(dtype).contiguous()


def _cuda(layer: Layer, sides: Tensor | None = None) -> Tensor:
    result = layer.empty_result()
    if result.numel() == 0:
        return result
    out = result.view(-1, result.shape[-1])
    x = layer.x.reshape(len(out), layer.x.shape[-1])
    if (made := layer.kernel(keeps=sides is not None)) is None or len(out) >= 2**31:
        _in_blocks(out, x, layer, None if sides is None else sides.view(2, *out.shape))
        return result
    weights = (w.T if layer.is_transposed() else w for w in (layer.first, layer.second))
    matrices = [_aligned(matrix) for matrix in (out, x, *weights)]
    vectors = [
        None if v is None else v.contiguous()
        for v in (layer.first_bias, layer.second_bias, layer.constants)
    ]
    described = (
        number
        for m in matrices
        for number in (m.data_ptr(), *m.shape, max(m.stride(0), m.shape[1]), 0)
    )
    planes = pointer(sides), *out.shape, out.shape[1], out.numel()
    entry(made, "linear", x.get_device())(*described, *planes, *map(pointer, vectors))
    return result


def _cuda_keeping(*args: Any) -> tuple[Tensor, Tensor]:
    layer = Layer(*args)
    sides = layer.empty_result(2)
    return _cuda(layer, sides), sides


def _aligned(matrix: Tensor) -> Tensor:
    rows_fit = len(matrix) == 1 or matrix.stride(0) >= matrix.shape[1]
    if (
        rows_fit
        and matrix.stride(1) == 1
        and matrix.stride(0) % _ALIGNMENT == matrix.data_ptr() % 16 == 0
    ):
        return matrix
    return matrix.new_empty(matrix.shape).copy_(matrix)


def _in_blocks(out: Tensor, x: Tensor, layer: Layer, kept: Tensor | None) -> None:
    step = len(out) if kept is not None else max(_BLOCK_ELEMENTS // out.shape[1], 1024)
    sides = out.new_empty(2, min(step, len(out)), out.shape[1]) if kept is None else kept
    made = stream.kernel(layer.formula, x.dtype, x.dtype, x.dtype)
    for target, block in zip(out.split(step), x.split(step), strict=True):
        own = sides[:, : len(block)].unbind()
        for side, (weight, bias) in zip(own, layer.weights, strict=True):
            if bias is None:
                torch.mm(block, weight.T, out=side)
            else:
                torch.addmm(bias, block, weight.T, out=side)
        stream.launch("forward", made, [target], own, layer.constants)


_ARGUMENTS = (
    "Tensor x, Tensor first, Tensor second, str formula, Tensor? first_bias, Tensor? second_bias,"
    " Tensor? constants"
)
forward = define_raw(
    f"_gated_linear({_ARGUMENTS}) -> Tensor",
    cpu=lambda *args: _reference(*args)[0],
    cuda=lambda *args: _cuda(Layer(*args)),
    fake=lambda *args: Layer(*args).empty_result(),
)
# Also gives the two projections, stacked.
forward_keeping = define_raw(
    f"_gated_linear_keeping({_ARGUMENTS}) -> (Tensor, Tensor)",
    cpu=_reference,
    cuda=_cuda_keeping,
    fake=lambda *args: (Layer(*args).empty_result(), Layer(*args).empty_result(2)),
)
