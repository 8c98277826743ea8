"""Tensors as the flat arguments of the kernels. Each function names its struct in csrc."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_backend.build import Kernel
from fused_backend.ops._grid import round_up
from fused_backend.ops._launch import real, use_hopper
from fused_backend.ops.contrastive import kernels
from fused_backend.ops.contrastive.kernels import Variant
from fused_backend.ops.contrastive.logits import TENSOR_FIELDS, Logits, Needs, Results, Wanted
from fused_backend.ops.contrastive.replay import Argument, Plan, Script, is_aligned, replay

Flat = tuple[Argument, ...]

WIDEST_TILE = 256
_MOST_ROWS = 2**31 - 2 * WIDEST_TILE  # coordinates are 32 bits wide; addresses are 64
_SURVEY_WORDS = 512 * 3  # of 64 bits, for the `Exponents` of each block of survey.cu


def smoothing(wanted: Wanted) -> int:
    """The `Real` that tells a cross-entropy from a logsumexp."""
    return real(-1 if wanted.smoothing is None else wanted.smoothing)


def sequence(vector: Tensor | None) -> Flat:
    """`Sequence`. A single number is repeated."""
    return vector, 0 if vector is None or vector.ndim == 0 else vector.stride(0)


def strided(rows: Tensor) -> Flat:
    """`Strided`."""
    return rows, *rows.stride()[-2:]


def matrix(planes: Tensor | None) -> Flat:
    """`Matrix`, of a tensor of shape [planes, rows, columns]."""
    if planes is None:
        return None, 0, 0, 0, 0
    return planes, *planes.shape[1:], planes.stride(1), planes.stride(0)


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
        return *matrix(self.planes), self.unit


class Problem:
    """One pass over logits on a GPU, while it is planned. Its tensors are stand-ins."""

    def __init__(self, script: Script, z: Logits, variant: Variant, same_start: bool) -> None:
        check_rows(z.m, z.n)
        self.script, self.z, self.variant = script, z, variant
        self.width = round_up(max(z.d, 1), 8)
        self._same = same_start and (z.a.shape, z.a.stride()) == (z.b.shape, z.b.stride())
        scale, bias = z.scale, None
        if z.scale is not None and z.scale.dtype != torch.float32:
            script.call(Tensor.copy_, scale := z.new(), z.scale)
        if z.bias is not None:
            script.call(Tensor.copy_, bias := z.new(z.n + WIDEST_TILE)[: z.n], z.bias)
        self.scale = scale
        # Flags on the device, for float32: the format of all planes, and a reason for the wide one.
        self.wide_range = z.new(dtype=torch.int32) if variant.split else None
        self.lopsided_upstream: Tensor | None = None
        self.flat: Flat = (
            *(z.m, z.n, z.d),
            *sequence(z.labels),
            *sequence(z.excluded),
            *(z.ignore_index is not None, z.ignore_index or 0),
            *(scale, bias, real(z.factor), real(z.softcap or 0), z.softcap_scale),
            *(*sequence(z.offset), self.wide_range),
        )

    def launch(self, kernel: Kernel | str, name: str, *arguments: Argument) -> None:
        """An entry point of a library, or of the plain one of that name."""
        if isinstance(kernel, str):
            kernel = kernels.plain(kernel, self.variant)
        self.script.launch(kernel, name, *arguments)

    @functools.cached_property
    def a(self) -> Operand:
        return self._operand(self.z.a, self._units[0])

    @functools.cached_property
    def b(self) -> Operand:
        return self.a if self._same else self._operand(self.z.b, self._units[1])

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

    @functools.cached_property
    def _units(self) -> tuple[Tensor | None, Tensor | None]:
        """Those of a and b, from a look at both that also chooses their format."""
        z = self.z
        if not self.variant.split:
            return None, None
        units, pair = (z.new(), z.new()), list[Argument]()
        for rows, count, unit in zip(
            (z.a, z.b), (z.m, 0 if self._same else z.n), units, strict=True
        ):
            pair += *strided(rows), count, z.new(_SURVEY_WORDS, dtype=torch.int64), unit
        self.launch("survey", "survey", *self.flat, *pair, self.lopsided_upstream)
        return units

    def _operand(self, rows: Tensor, unit: Tensor | None) -> Operand:
        row_stride, column_stride = rows.stride()
        aligned = is_aligned(rows) and row_stride % 8 == 0 and self.z.d == self.width
        if not self.variant.split and aligned and column_stride == 1 and row_stride >= self.width:
            return Operand(rows[None])
        packed = Operand(self.new_planes(len(rows), self.width), unit)
        self.launch("operand", "pack", *strided(rows), self.z.d, *packed.flat, self.wide_range)
        return packed


def run_pass(
    plan: Plan, z: Logits, wanted: Wanted, needs: Needs | None, *more: Tensor | None
) -> list[Any]:
    """The results of `plan(problem, wanted, needs, *more)`."""
    hopper, same_start = use_hopper(z.a.get_device()), z.a.data_ptr() == z.b.data_ptr()
    tensors: Any = (*z[:TENSOR_FIELDS], *more)
    return replay(_plan_pass, tensors, plan, z[TENSOR_FIELDS:], wanted, needs, hopper, same_start)


def _plan_pass(
    script: Script,
    tensors: list[Any],
    plan: Plan,
    numbers: tuple[Any, ...],
    wanted: Wanted,
    needs: Needs | None,
    hopper: bool,
    same_start: bool,
) -> Results:
    z = Logits(*tensors[:TENSOR_FIELDS], *numbers)
    problem = Problem(script, z, Variant.of(z, wanted, hopper), same_start)
    return plan(problem, wanted, needs, *tensors[TENSOR_FIELDS:])
