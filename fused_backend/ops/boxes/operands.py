"""The operands of a box formula, in the form that csrc/boxes/operands.cuh expects."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from fused_backend.build import Kernel
from fused_backend.ops._layout import Ints, broadcast_strides
from fused_backend.ops.boxes.signature import generated, signature
from fused_backend.ops.plan import Struct


class Operands:
    """A formula and its tensors. `shape` is their broadcast shape, without the lanes' dimension.

    signature.py defines lanes, rows and tables.
    """

    def __init__(self, tensors: list[Tensor], formula: str, tables: Iterable[int] = ()) -> None:
        self.tensors, self.formula, self.used = tensors, formula, signature(formula, (*tables,))
        self.shape, self.lanes = self.used.row_shape(tensors), self.used.lanes
        self.row_shapes = self.used.rows([t.shape for t in tensors])

    def strides(self) -> list[Ints]:
        """Each operand's strides along the dimensions of `shape`."""
        row_strides = self.used.rows([t.stride() for t in self.tensors])
        pairs = zip(self.row_shapes, row_strides, strict=True)
        return [broadcast_strides(*pair, len(self.shape)) for pair in pairs]

    def strides_of_upstream(self, grad: Tensor | None) -> Ints:
        """The upstream gradient's strides, which are zeros if it is missing or a scalar."""
        return (0,) * len(self.shape) if grad is None or grad.ndim == 0 else grad.stride()

    def with_lanes(self, number: int, rows: Iterable[int]) -> Ints:
        """The shape `rows`, followed by the lanes' dimension of operand `number` if it has one."""
        return (*rows, *self.tensors[number].shape[-1:] * bool(self.lanes[number]))

    def expanded(self) -> "Operands":
        """Contiguous copies of the operands, each broadcast to `shape`."""
        tensors = (t.expand(self.with_lanes(n, self.shape)) for n, t in enumerate(self.tensors))
        return Operands([t.contiguous() for t in tensors], self.formula)

    def narrow(self, dim: int, start: int, length: int) -> "Operands":
        """The operands of a slice of `shape`. `dim` is negative."""
        tensors = [
            t.narrow(len(own) + dim, start, length) if len(own) >= -dim and own[dim] != 1 else t
            for t, own in zip(self.tensors, self.row_shapes, strict=True)
        ]
        return Operands(tensors, self.formula, self.used.tables)

    def looked_up(self) -> "Operands":
        """Replaces each table by the elements that its index picks. The tensors must hold data."""
        own = self.tensors[: len(self.tensors) - len(self.used.tables)]
        for table, index in self.used.lookups.items():
            lanes = self.tensors[index].expand(self.shape).long().unsqueeze(-1)
            own[table] = own[table].expand(*self.shape, -1).gather(-1, lanes).squeeze(-1)
        return Operands(own, self.formula)

    def sources(self) -> Struct:
        """The fields of the C++ struct `Sources`."""
        steps = [t.stride(-1) if n else 1 for t, n in zip(self.tensors, self.lanes, strict=True)]
        lanes = [t.shape[-1] if n else 1 for t, n in zip(self.tensors, self.lanes, strict=True)]
        return dict(data=self.tensors, lane_stride=steps, lanes=lanes)

    def gradients(self, by_operand: dict[int, Tensor]) -> Struct:
        """The fields of the C++ struct `Gradients`."""
        return dict(data=[by_operand.get(n) for n in range(len(self.tensors))])

    def kernel(
        self,
        source: str,
        out: torch.dtype,
        trained: Iterable[int] = (),
        sides: tuple[int, ...] = (),
        **macros: Any,
    ) -> Kernel:
        widths = tuple(
            t.shape[-1] if self.lanes[n] and n not in self.used.tables else 1
            for n, t in enumerate(self.tensors)
        )
        dtypes = tuple(t.dtype for t in self.tensors)
        header = generated(self.used, dtypes, widths, (*trained,), sides)
        return Kernel.of(f"boxes/{source}.cu", generated=header, OUT=out, **macros)
