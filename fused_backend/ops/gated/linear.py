"""A gate of two projections: the op, its reference, and the launch of csrc/gated/linear.cu."""

import functools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_backend._torch import check_value, size_hint
from fused_backend.build import Kernel
from fused_backend.ops._launch import entry, pointer, use_hopper
from fused_backend.ops._library import (
    arithmetic_dtype,
    check_floats,
    define_public,
    define_raw,
    needs_grad,
)
from fused_backend.ops.gated import reference, stream
from fused_backend.ops.gated.public import GATE
from fused_backend.ops.gated.signature import check_constants, generated

# Two warpgroups either take tiles in turn, which hides the gates behind the products, or share a
# larger one, which loads less. On an H100 the first wins by 7% at 576 inputs, and loses at 2048.
_IN_TURN = {"HEIGHT": 128, "WIDTH": 128, "ALTERNATE": 1, "CLUSTER": 2}
_SHARED = {"HEIGHT": 64, "WIDTH": 256, "ALTERNATE": 0, "CLUSTER": 2}
_LONG_INPUT = 1536

# Without the Hopper kernel, cuBLAS projects this many elements at a time.
_BLOCK_ELEMENTS = 2**25
_ALIGNMENT = 8  # elements: the copy engine moves rows of whole 16 bytes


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

    def empty_result(self) -> Tensor:
        return self.x.new_empty((*self.x.shape[:-1], self.first.shape[0]))

    def kernel(self) -> Kernel | None:
        """The product with the gate as its epilogue, if these sizes and this GPU allow it."""
        aligned = all(
            size_hint(size) % _ALIGNMENT == 0 < size_hint(size) for size in self.first.shape
        )
        if self.x.dtype.itemsize != 2 or not aligned or not use_hopper(self.x.device):
            return None
        biased = self.first_bias is not None or self.second_bias is not None
        tile = _SHARED if size_hint(self.x.shape[-1]) >= _LONG_INPUT else _IN_TURN
        return _kernel(self.formula, self.x.dtype, self.is_transposed(), biased, **tile)

    def is_transposed(self) -> bool:
        return size_hint(self.first.stride(0)) == 1


@functools.lru_cache(maxsize=1024)
def _kernel(
    formula: str, dtype: torch.dtype, transposed: bool, biased: bool, **tile: int
) -> Kernel:
    macros: dict[str, Any] = {"T": dtype, "TRANSPOSED": transposed, "BIASED": biased, **tile}
    return Kernel.of("gated/linear.cu", generated=generated(formula), hopper=True, **macros)


def _reference(*args: Any) -> Tensor:
    layer = Layer(*args)
    wide = arithmetic_dtype(layer.x.dtype)
    sides = [
        F.linear(layer.x.to(wide), w.to(wide), b if b is None else b.to(wide))
        for w, b in layer.weights
    ]
    return reference.forward(
        sides, layer.constants, layer.formula, None, layer.x.dtype
    ).contiguous()


def _cuda(*args: Any) -> Tensor:
    layer = Layer(*args)
    result = layer.empty_result()
    if result.numel() == 0:
        return result
    out = result.view(-1, result.shape[-1])
    x = layer.x.reshape(len(out), layer.x.shape[-1])
    if (made := layer.kernel()) is None or len(out) >= 2**31:
        _in_blocks(out, x, layer)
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
    entry(made, "linear", x.get_device())(*described, *map(pointer, vectors))
    return result


def _aligned(matrix: Tensor) -> Tensor:
    rows_fit = len(matrix) == 1 or matrix.stride(0) >= matrix.shape[1]
    if (
        rows_fit
        and matrix.stride(1) == 1
        and matrix.stride(0) % _ALIGNMENT == matrix.data_ptr() % 16 == 0
    ):
        return matrix
    return matrix.new_empty(matrix.shape).copy_(matrix)


def _in_blocks(out: Tensor, x: Tensor, layer: Layer) -> None:
    rows = max(_BLOCK_ELEMENTS // out.shape[1], 1024)
    made = stream.kernel(layer.formula, x.dtype, x.dtype, x.dtype)
    with torch.autocast("cuda", enabled=False):
        for target, block in zip(out.split(rows), x.split(rows), strict=True):
            sides = [F.linear(block, weight, bias) for weight, bias in layer.weights]
            stream.launch("forward", made, [target], sides, layer.constants)


_forward = define_raw(
    "_gated_linear(Tensor x, Tensor first, Tensor second, str formula, Tensor? first_bias,"
    " Tensor? second_bias, Tensor? constants) -> Tensor",
    cpu=_reference,
    cuda=_cuda,
    fake=lambda *args: Layer(*args).empty_result(),
)


def _check(layer: Layer) -> None:
    tensors = {
        name: t
        for name, t in layer._asdict().items()
        if isinstance(t, Tensor) and name != "constants"
    }
    check_floats("gated_linear", None, **tensors)
    check_constants("gated_linear", layer.formula, layer.constants, layer.x.device)
    if layer.x.ndim == 0 or layer.first.ndim != 2:
        raise ValueError("gated_linear: x must have a dimension, and first must be a matrix")
    shape = (layer.first.shape[0], layer.x.shape[-1])
    for name, tensor in tensors.items():
        if tensor.dtype != layer.x.dtype:
            raise TypeError(f"gated_linear: {name} is {tensor.dtype}, but x is {layer.x.dtype}")
        if name != "x":
            _check_shape(name, tensor, shape[:1] if name.endswith("bias") else shape)


def _check_shape(name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    for holds in (
        tensor.ndim == len(shape),
        *(a == b for a, b in zip(tensor.shape, shape, strict=False)),
    ):
        check_value(
            holds,
            lambda: f"gated_linear: {name} must have shape {list(shape)}, not {list(tensor.shape)}",
        )


def _is_trained(layer: Layer) -> bool:
    return needs_grad(layer.x, layer.first, layer.second, layer.first_bias, layer.second_bias)


def _gated_linear(*args: Any) -> Tensor:
    _check(layer := Layer(*args))
    if not _is_trained(layer):
        return _forward(*layer)
    with torch.autocast(layer.x.device.type, enabled=False):
        sides = [F.linear(layer.x, weight, bias) for weight, bias in layer.weights]
    return GATE(*sides, layer.formula, None, layer.constants)


def _kernels(*args: Any) -> list[Kernel]:
    layer = Layer(*args)
    fused = None if _is_trained(layer) else layer.kernel()
    return [fused or stream.kernel(layer.formula, *[layer.x.dtype] * 3)]


GATED_LINEAR = define_public(
    "gated_linear(Tensor x, Tensor first, Tensor second, str formula, Tensor? first_bias=None,"
    " Tensor? second_bias=None, Tensor? constants=None) -> Tensor",
    _gated_linear,
    kernels=_kernels,
)
