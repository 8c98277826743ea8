"""Tensors as the flat arguments of the kernels. Each function names its struct in csrc."""

import functools
import struct
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_backend.build import Kernel
from fused_backend.ops._launch import entry, pointer
from fused_backend.ops.contrastive import kernels
from fused_backend.ops.contrastive.kernels import Variant, round_up
from fused_backend.ops.contrastive.logits import Logits

Flat = tuple[int, ...]

WIDEST_TILE = 256
_MOST_ROWS = 2**31 - 2 * WIDEST_TILE  # coordinates are 32 bits wide; addresses are 64
_PACK_BLOCKS = 512


def real(number: float) -> int:
    """`Real`."""
    return struct.unpack("q", struct.pack("d", number))[0]


def sequence(vector: Tensor | None) -> Flat:
    """`Sequence`."""
    return (0, 0) if vector is None else (vector.data_ptr(), vector.stride(0))


def strided(rows: Tensor) -> Flat:
    """`Strided`."""
    return rows.data_ptr(), *rows.stride()[-2:]


def matrix(planes: Tensor | None) -> Flat:
    """`Matrix`, of a tensor of shape [planes, rows, columns]."""
    if planes is None:
        return 0, 0, 0, 0, 0
    return planes.data_ptr(), *planes.shape[1:], planes.stride(1), planes.stride(0)


def check_rows(m: int, n: int) -> None:
    if max(m, n) > _MOST_ROWS:
        raise ValueError(f"an operand may have {_MOST_ROWS} rows at most, not {max(m, n)}")


class Operand(NamedTuple):
    """What the tensor cores read: the sum of the planes, times `unit` if there is one."""

    planes: Tensor
    unit: Tensor | None = None

    @property
    def flat(self) -> Flat:
        """`Operand`."""
        return *matrix(self.planes), pointer(self.unit)


class Problem:
    """One pass over logits on a GPU. It owns the tensors that its flat arguments point to."""

    def __init__(self, z: Logits, variant: Variant) -> None:
        check_rows(z.m, z.n)
        self.z, self.variant, self.device = z, variant, z.a.get_device()
        self.width = round_up(max(z.d, 1), 8)
        self._scale = None if z.scale is None else z.scale.float()
        self._bias = None if z.bias is None else F.pad(z.bias.float(), (0, WIDEST_TILE))
        self.flat: Flat = (
            *(z.m, z.n, z.d),
            *sequence(z.labels),
            *sequence(z.excluded),
            *(z.ignore_index is not None, z.ignore_index or 0),
            *(pointer(self._scale), pointer(self._bias)),
            *(real(z.factor), real(z.softcap or 0)),
        )

    def entry(self, kernel: Kernel | str, name: str) -> Callable[..., None]:
        """An entry point of a library, or of the plain one of that name."""
        if isinstance(kernel, str):
            kernel = kernels.plain(kernel, self.variant.dtype)
        return entry(kernel, name, self.device)

    @functools.cached_property
    def a(self) -> Operand:
        return self._operand(self.z.a)

    @functools.cached_property
    def b(self) -> Operand:
        a, b = self.z.a, self.z.b
        return self.a if (strided(a), a.shape) == (strided(b), b.shape) else self._operand(b)

    @property
    def operands(self) -> Flat:
        """`Problem`, and an `Operand` each of a and b."""
        return *self.flat, *self.a.flat, *self.b.flat

    @property
    def candidates(self) -> Flat:
        """`Candidates`."""
        return *strided(self.z.a), *strided(self.z.b), self.z.b.stride(0)

    def new_planes(self, rows: int, columns: int) -> Tensor:
        if self.variant.split:
            return self.z.new(2, rows, columns, dtype=torch.float16)
        return self.z.new(1, rows, columns, dtype=self.variant.dtype)

    def new_block(self, rows: int) -> Tensor:
        """Room for that many rows of dz, each on a cache line."""
        return self.new_planes(rows, round_up(self.z.n, 64))[..., : self.z.n]

    def _operand(self, rows: Tensor) -> Operand:
        address, row_stride, column_stride = strided(rows)
        aligned = address % 16 == 0 and row_stride % 8 == 0 and self.z.d == self.width
        if not self.variant.split and aligned and column_stride == 1 and row_stride >= self.width:
            return Operand(rows[None])
        unit = self.z.new(1 + _PACK_BLOCKS) if self.variant.split else None
        packed = Operand(self.new_planes(len(rows), self.width), unit)
        self.entry("operand", "pack")(*strided(rows), self.z.d, *packed.flat)
        return packed
