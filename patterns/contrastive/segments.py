"""Reads entries whose columns the program has split into segments, as MaxSim and SPLADE do.

The tensor that is searched has several axes on each side of its product, such as passages and their
tokens. Going back to the product, a reshape merges them, and from there on a `Frame` will do.
"""

import functools
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

from fused_backend.formula.expr import Expr, FormulaError
from fused_backend.graph.call import Call
from fused_backend.graph.sizes import Size, is_broadcast, is_one, product, same, without_ones
from fused_backend.graph.trace import Value
from fused_backend.graph.views import RESHAPES, Along, is_rearrangement, view_map
from fused_backend.patterns.contrastive.constants import constant
from fused_backend.patterns.contrastive.entries import Entries
from fused_backend.patterns.contrastive.frames import Frame, Side
from fused_backend.patterns.contrastive.products import Reach
from fused_backend.patterns.contrastive.terms import Refused, detached, is_trained

Axes = tuple[int, ...]  # dimensions of the searched tensor, the outermost first

_MOST_STEPS = 80
_CUT = "a view cuts their segments, or takes only some of them"


@dataclass(frozen=True)
class Grid:
    """Which axes each dimension of a value holds. The last of `columns` runs along a segment."""

    dims: tuple[Axes, ...]
    sizes: tuple[Size, ...] = field(compare=False)
    rows: Axes = ()
    columns: Axes = ()

    @staticmethod
    def of(reach: Reach, searched: Value, dim: int) -> "Grid | None":
        """None, unless that dimension is the inner part of a product's rows or columns."""
        dims = tuple((d,) * (not is_one(size)) for d, size in enumerate(searched.shape))
        value, grid = searched, (whole := Grid(dims, searched.shape))
        while value not in reach.products:
            matrices = (x for x in value.inputs if x in reach.matrices)
            source = next((x for x in matrices if x.numel_hint == value.numel_hint), None)
            if not source or not (is_rearrangement(value) or source.ndim <= value.ndim):
                return None
            try:
                is_view = is_rearrangement(value)
                grid = grid.behind_view(value) if is_view else grid.behind_broadcast(value, source)
            except Refused:
                return None
            value = source
        columns = next((axes for axes in grid.dims if axes[-1:] == (dim,)), ())
        rows = tuple(axis for axis in chain(*grid.dims) if axis not in columns)
        return replace(whole, rows=rows, columns=columns) if columns[1:] else None

    def size(self, axes: Axes) -> Size:
        return product(self.sizes[axis] for axis in axes)

    def behind_broadcast(self, value: Value, argument: Value) -> "Grid":
        skipped = value.ndim - argument.ndim
        dims = zip(argument.shape, value.shape[skipped:], self.dims[skipped:], strict=True)
        return replace(self, dims=tuple(() if is_broadcast(x, to) else y for x, to, y in dims))

    def behind_view(self, view: Value) -> "Grid":
        source = view.args[0]
        if view.name in RESHAPES:
            return replace(self, dims=self._regrouped(source.shape))
        runs = view_map(view) or []
        dims = [self.dims[x.dim] if isinstance(x, Along) and x.whole else () for x in runs]
        if len(dims) != source.ndim or not all(map(same, map(self.size, dims), source.shape)):
            raise Refused(_CUT)
        kept = [*chain(*dims)]
        if len({*kept}) < len(kept):
            raise Refused("the view takes a diagonal")
        return replace(self, dims=tuple(dims))

    def _regrouped(self, shape: tuple[Size, ...]) -> tuple[Axes, ...]:
        """The last dimension takes the rest, since `n // 8 * 8` is not known to be a symbolic n."""
        waiting, dims = [*chain(*self.dims)], list[Axes]()
        for dim, size in enumerate(shape):
            is_last, own = not without_ones(shape[dim + 1 :]), list[int]()
            while waiting and (is_last or not same(self.size((*own,)), size)):
                own.append(waiting.pop(0))
            if not (is_last or same(self.size((*own,)), size)):
                raise Refused(_CUT)
            dims.append((*own,))
        return (*dims,)

    def as_frame(self) -> Frame | None:
        """Once the columns lie along one dimension, and the rows along the others."""
        others = chain(*(axes for axes in self.dims if axes != self.columns))
        if self.columns not in self.dims or tuple(others) != self.rows:
            return None
        sides = Side(self.size(self.rows)), Side(self.size(self.columns))
        return Frame(*sides, self.dims.index(self.columns))

    def spread(self, side: Axes, vector: Call) -> Call:
        """The flattened value, with an element for each of that side's rows or columns."""
        own = [*chain(*self.dims)]
        ordered = vector.reshape([self.sizes[x] for x in own])
        ordered = ordered.permute([own.index(x) for x in side if x in own])
        spaced = ordered.reshape([self.sizes[x] if x in own else 1 for x in side])
        return spaced.expand([self.sizes[x] for x in side]).flatten()

    def arranged(self, bests: Call) -> Call:
        """From [rows, segments] to the order of the searched tensor's dimensions."""
        axes = [*self.rows, *self.columns[:-1]]
        bests = bests.reshape([self.sizes[x] for x in axes])
        return bests.permute([*map(axes.index, sorted(axes))])


class SegmentEntries(Entries):
    """It also takes a `Grid` for a frame."""

    def __init__(self, entries: Entries) -> None:
        super().__init__(entries.reach, entries.reducer)
        self.entered, self._in_grids = entries.entered, dict[Hashable, Expr]()
        self._steps = 0

    def term(self, value: Value, frame: Any) -> Expr:
        if not isinstance(frame, Grid):
            return super().term(value, frame)
        if plain := frame.as_frame():
            return super().term(value, plain)
        if (term := self._in_grids.get((value, frame))) is None:
            self._steps += 1
            if self._steps > _MOST_STEPS:
                raise Refused("their formula has too many steps")
            term = self._in_grids[value, frame] = self._in_grid(value, frame)
        return detached(term) if not value.tracked and is_trained(term) else term

    def _in_grid(self, value: Value, grid: Grid) -> Expr:
        own = {*chain(*grid.dims)}
        if not own or constant(value) is not None:
            return super().term(value, Frame(None))
        for axes in (x for x in (grid.rows, grid.columns) if own <= {*x}):
            side = Side(grid.size(axes)).after(functools.partial(grid.spread, axes))
            return self._leaf(value, Frame(side) if axes == grid.rows else Frame(None, side, 0))
        if not value.name:
            raise Refused("beside segments, a tensor may vary along the rows or along the columns")
        self.entered.add(value)
        if is_rearrangement(value):
            return self.argument(value, value.args[0], grid.behind_view(value))  # type: ignore[arg-type]
        try:
            return self._pointwise(value, grid)  # type: ignore[arg-type]
        except FormulaError as error:
            raise Refused(str(error)) from None
