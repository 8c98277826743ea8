"""Turns tensors into kernel arguments, as dicts that mirror the structs in csrc/contrastive.

The tensor cores read an operand as "planes", which are matrices of 16-bit elements. A 16-bit
operand is one plane, and a float32 one is split into two.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_backend.build import Kernel, constant
from fused_backend.ops._grid import round_up
from fused_backend.ops.contrastive import kernels
from fused_backend.ops.contrastive.kernels import Variant
from fused_backend.ops.contrastive.logits import Logits, Wanted
from fused_backend.ops.plan import Plan, Struct, matrix

WIDEST_TILE = kernels.WIDE_TILE.width
_MOST_ROWS = 2**31 - 2 * WIDEST_TILE  # coordinates are 32 bits wide; addresses are 64
_SURVEY_BLOCKS = constant("contrastive/survey.cu", "kMostBlocks")
_SURVEY_RESULT_BYTES = constant("contrastive/survey.cu", "kResultBytes")


def smoothing(wanted: Wanted) -> float:
    """The kernels' `smoothing` argument: the label smoothing, or -1 to ask for a logsumexp."""
    return -1.0 if wanted.smoothing is None else float(wanted.smoothing)


def sequence(vector: Tensor | None) -> Struct:
    """The `Sequence` struct. A 0-d tensor is broadcast with a stride of 0."""
    return dict(data=vector, stride=0 if vector is None or vector.ndim == 0 else vector.stride(0))


def strided(rows: Tensor) -> Struct:
    """The `Strided` struct."""
    return dict(data=rows, row_stride=rows.stride(-2), column_stride=rows.stride(-1))


def check_rows(m: int, n: int) -> None:
    if max(m, n) > _MOST_ROWS:
        raise ValueError(f"an operand may have {_MOST_ROWS} rows at most, not {max(m, n)}")


def new_planes(like: Tensor, rows: int, columns: int) -> Tensor:
    """Allocates the planes of a `rows` x `columns` matrix that has the dtype of `like`."""
    if like.dtype == torch.float32:
        return like.new_empty((2, rows, columns), dtype=torch.float16)
    return like.new_empty((1, rows, columns))


def is_read_in_place(plan: Plan, rows: Tensor) -> bool:
    """Whether the tensor cores can take an operand without a copy."""
    (row_stride, column_stride), d = rows.stride(), rows.shape[1]
    is_aligned = plan.is_aligned(rows) and row_stride % 8 == 0 and d % 8 == 0
    return rows.itemsize == 2 and is_aligned and column_stride == 1 and row_stride >= d > 0


class Operand(NamedTuple):
    """An operand in planes. Its value is their sum, times `dequant_scale` if there is one."""

    planes: Tensor
    dequant_scale: Tensor | None = None

    def struct(self) -> Struct:
        """The `Operand` struct."""
        return dict(matrix=matrix(self.planes), dequant_scale=self.dequant_scale)


class LogitsPass:
    """The state of one GPU pass over the logits, while its launches are being planned.

    `struct` is the kernels' `LogitsArguments`.
    """

    def __init__(self, plan: Plan, z: Logits, wanted: Wanted) -> None:
        check_rows(z.m, z.n)
        self.plan, self.z, self.variant = plan, z, Variant.of(z, wanted, plan.is_for_hopper)
        self.width = round_up(max(z.d, 1), 8)
        self._same = plan.are_one(z.a, z.b)
        self.scale, bias = None if z.scale is None else z.scale.to(torch.float32), None
        if z.bias is not None:
            plan.call(Tensor.copy_, bias := z.new(z.n + WIDEST_TILE)[: z.n], z.bias)
        # float32 has two flags on the device. `wide_range` says that all planes are in the format
        # of wide_range.cuh. `lopsided_upstream` forces that format when a few upstream gradients
        # are far larger than the rest.
        self.wide_range = z.new(dtype=torch.int32) if self.variant.split else None
        self.lopsided_upstream: Tensor | None = None
        self.struct = dict(
            m=z.m,
            n=z.n,
            d=z.d,
            labels=sequence(z.labels),
            excluded=sequence(z.excluded),
            ignores=z.ignore_index is not None,
            ignore_index=z.ignore_index or 0,
            scale=self.scale,
            bias=bias,
            factor=float(z.factor),
            softcap=float(z.softcap or 0),
            softcap_scale=z.softcap_scale,
            wide_range=self.wide_range,
        )

    def launch(self, kernel: Kernel | str, entry: str, /, **arguments: Any) -> None:
        """Plans a launch of `entry`. A string for `kernel` names a `kernels.plain` library."""
        if isinstance(kernel, str):
            kernel = kernels.plain(kernel, self.variant)
        self.plan.launch(kernel, entry, **arguments)

    @functools.cached_property
    def a(self) -> Operand:
        return self._operand(self.z.a, self._dequant_scales[0])

    @functools.cached_property
    def b(self) -> Operand:
        return self.a if self._same else self._operand(self.z.b, self._dequant_scales[1])

    @functools.cached_property
    def operands(self) -> Struct:
        """The first arguments of the kernels that multiply a and b."""
        return dict(problem=self.struct, a=self.a.struct(), b=self.b.struct())

    @property
    def candidates(self) -> Struct:
        """The `Candidates` struct of per_query.cu."""
        return dict(a=strided(self.z.a), b=strided(self.z.b), query_stride=self.z.b.stride(0))

    def new_planes(self, rows: int, columns: int) -> Tensor:
        return new_planes(self.z.a, rows, columns)

    def new_block(self, rows: int) -> Tensor:
        """Allocates a block of `rows` rows of dz. Each row starts on a cache line."""
        return self.new_planes(rows, round_up(self.z.n, 64))[..., : self.z.n]

    @functools.cached_property
    def _dequant_scales(self) -> tuple[Tensor | None, Tensor | None]:
        """The dequantisation scales of a and b, or None for 16-bit operands.

        The first use plans survey.cu, which finds them and also chooses the format of the planes.
        """
        z = self.z
        if not self.variant.split:
            return None, None

        def surveyed(rows: Tensor, count: int, dequant_scale: Tensor) -> Struct:
            blocks = z.new(_SURVEY_BLOCKS, _SURVEY_RESULT_BYTES, dtype=torch.uint8)
            return dict(
                source=strided(rows), rows=count, blocks=blocks, dequant_scale=dequant_scale
            )

        dequant_scales, counts = (z.new(), z.new()), (z.m, 0 if self._same else z.n)
        pair = dict(operands=[*map(surveyed, (z.a, z.b), counts, dequant_scales)])
        self.launch(
            "survey", "survey", problem=self.struct, pair=pair, forced=self.lopsided_upstream
        )
        return dequant_scales

    def _operand(self, rows: Tensor, dequant_scale: Tensor | None) -> Operand:
        return as_operand(self.plan, self.variant, rows, dequant_scale, self.wide_range)


def as_operand(
    plan: Plan,
    variant: Variant,
    rows: Tensor,
    dequant_scale: Tensor | None,
    wide_range: Tensor | None,
) -> Operand:
    if is_read_in_place(plan, rows):
        plan.may_launch(kernels.plain("operand", variant))
        return Operand(rows[None])
    (count, d), kernel = rows.shape, kernels.plain("operand", variant)
    packed = Operand(new_planes(rows, count, round_up(max(d, 1), 8)), dequant_scale)
    plan.launch(
        kernel, "pack", source=strided(rows), d=d, out=packed.struct(), wide_range=wide_range
    )
    return packed
