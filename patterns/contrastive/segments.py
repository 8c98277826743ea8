"""Reads entries whose columns the program has split into segments, as MaxSim and SPLADE do.

In the searched tensor, the product's rows and its columns may each be spread over several axes,
such as passages and their tokens. A `Grid` tracks those axes back to the reshape that split them.
From there to the product, a plain `Frame` is enough.
"""

import functools
from collections.abc import Hashable
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import torch

from fused_backend.formula.expr import Expr, FormulaError, as_bool, leaf
from fused_backend.graph.call import Call
from fused_backend.graph.sizes import Size, is_broadcast, is_one, product, same, without_ones
from fused_backend.graph.trace import Value
from fused_backend.graph.views import RESHAPES, Along, is_rearrangement, view_map
from fused_backend.patterns.contrastive.constants import constant
from fused_backend.patterns.contrastive.entries import Entries
from fused_backend.patterns.contrastive.frames import Frame, Retry, Side
from fused_backend.patterns.contrastive.products import Reach
from fused_backend.patterns.contrastive.terms import Given, Refused, detached, is_trained

Axes = tuple[int, ...]  # dimensions of the searched tensor, the outermost first

_MOST_STEPS = 80
_CUT = "a view cuts their segments, or takes only some of them"
_JOINED = "cat must join whole segments, along the outermost dimension of the rows or the columns"


@dataclass(frozen=True, eq=False)
class Grid:
    """Maps each dimension of a value to the axes of the searched tensor that it contains.

    `sizes` are the sizes of those axes. `rows` and `columns` are the axes that make up the
    product's rows and columns, and the last of `columns` runs along a segment.
    """

    dims: tuple[Axes, ...]
    sizes: tuple[Size, ...]
    rows: Axes = ()
    columns: Axes = ()
    sides: tuple[Side, ...] = ()  # the rows and the columns that are read

    @staticmethod
    def of(reach: Reach, searched: Value, dim: int) -> "Grid | None":
        """The searched tensor's grid, or None unless `dim` is the innermost of several axes into
        which a product's rows or columns were split.
        """
        dims = tuple((d,) * (not is_one(size)) for d, size in enumerate(searched.shape))
        value, grid = searched, (whole := Grid(dims, searched.shape))
        while value not in reach.products:
            matrices = (x for x in value.inputs if x in reach.matrices)
            is_joined = value.name == "cat"
            source = next(
                (x for x in matrices if is_joined or x.numel_hint == value.numel_hint), None
            )
            if not source or not (is_rearrangement(value) or source.ndim <= value.ndim):
                return None
            try:
                if is_joined:
                    grid = grid.behind_cat(value, source)
                elif is_rearrangement(value):
                    grid = grid.behind_view(value)
                else:
                    grid = grid.behind_broadcast(value, source)
            except Refused:
                return None
            value = source
        columns = next((axes for axes in grid.dims if axes[-1:] == (dim,)), ())
        rows = tuple(axis for axis in chain(*grid.dims) if axis not in columns)
        return replace(whole, rows=rows, columns=columns) if columns[1:] else None

    @property
    def key(self) -> Hashable:
        return self.dims, repr(self.sizes), *(side.key for side in self.sides)

    def within(self, rows: Side, columns: Side) -> "Grid":
        return replace(self, sides=(rows, columns))

    def size(self, axes: Axes) -> Size:
        return product(self.sizes[axis] for axis in axes)

    def behind_broadcast(self, value: Value, argument: Value) -> "Grid":
        skipped = value.ndim - argument.ndim
        dims = zip(argument.shape, value.shape[skipped:], self.dims[skipped:], strict=True)
        return replace(self, dims=tuple(() if is_broadcast(x, to) else y for x, to, y in dims))

    def behind_cat(self, joined: Value, piece: Value) -> "Grid":
        """The grid of one input of a `cat`, where the joined dimension's outer axis is shorter."""
        if not (axes := self.dims[joined["dim"]]):
            raise Refused(_JOINED)
        size = piece.shape[joined["dim"]] // self.size(axes[1:])
        return replace(self, sizes=(*self.sizes[: axes[0]], size, *self.sizes[axes[0] + 1 :]))

    def piece_of(self, joined: Value) -> tuple[Value, "Grid"]:
        """The input of a `cat` that holds all of this grid's entries, and the grid within it."""
        axes = self.dims[joined["dim"]]
        along_rows = axes[:1] == self.rows[:1]
        own = self.rows if along_rows else self.columns
        inner, pieces = self.size(axes[1:]), joined["tensors"]
        are_whole = all(x.numel_hint and same(x.shape[joined["dim"]] % inner, 0) for x in pieces)
        if not axes or own[: len(axes)] != axes or not are_whole:
            raise Refused(_JOINED)
        rows, columns = self.sides
        step = self.size(own[len(axes) :])
        piece, side = (rows if along_rows else columns).piece_of(joined, step, along_rows)
        grid = self.behind_cat(joined, piece)
        return piece, grid.within(side, columns) if along_rows else grid.within(rows, side)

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
        """Distributes the axes over the dimensions of `shape`, for a reshape.

        The last dimension takes all that remain, since for a symbolic n, `n // 8 * 8` is not known
        to equal n.
        """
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
        """The equivalent `Frame`, if the columns are one dimension and the rows are the others."""
        others = chain(*(axes for axes in self.dims if axes != self.columns))
        if self.columns not in self.dims or tuple(others) != self.rows:
            return None
        return Frame(self.sides[0], self.sides[1], self.dims.index(self.columns))

    def spread(self, side: Axes, vector: Call) -> Call:
        """Broadcasts a flattened value to one element for each row, or column, of `side`."""
        own = [*chain(*self.dims)]
        ordered = vector.reshape([self.sizes[x] for x in own])
        ordered = ordered.permute([own.index(x) for x in side if x in own])
        spaced = ordered.reshape([self.sizes[x] if x in own else 1 for x in side])
        return spaced.expand([self.sizes[x] for x in side]).flatten()

    def arranged(self, bests: Call) -> Call:
        """Reshapes [rows, segments] results to the searched tensor's order of dimensions."""
        axes = [*self.rows, *self.columns[:-1]]
        bests = bests.reshape([self.sizes[x] for x in axes])
        return bests.permute([*map(axes.index, sorted(axes))])


class SegmentEntries(Entries):
    """An `Entries` that also accepts a `Grid` in place of a frame."""

    def __init__(self, entries: Entries) -> None:
        super().__init__(entries.reach, entries.reducer)
        self.entered, self._in_grids = entries.entered, dict[Hashable, Expr]()
        self._steps = 0

    def term(self, value: Value, frame: Any) -> Expr:
        if not isinstance(frame, Grid):
            return super().term(value, frame)
        if plain := frame.as_frame():
            return super().term(value, plain)
        if (term := self._in_grids.get((value, frame.key))) is None:
            self._steps += 1
            if self._steps > _MOST_STEPS:
                raise Refused("their formula has too many steps")
            term = self._in_grids[value, frame.key] = self._in_grid(value, frame)
        return detached(term) if not value.requires_grad and is_trained(term) else term

    def _in_grid(self, value: Value, grid: Grid) -> Expr:
        own = {*chain(*grid.dims)}
        if not own or constant(value) is not None:
            return super().term(value, Frame(None))
        for axes, side in zip((grid.rows, grid.columns), grid.sides, strict=True):
            if own <= {*axes}:
                side = side.after(functools.partial(grid.spread, axes))
                return self._leaf(value, Frame(side) if axes == grid.rows else Frame(None, side, 0))
        try:
            term = self._expand_in_grid(value, grid)
        except (Refused, Retry):
            if value in self.reach or value.dtype != torch.bool:
                raise
            return self._mask(value, grid)
        self.entered.add(value)
        return term

    def _expand_in_grid(self, value: Value, grid: Any) -> Expr:
        if not value.name:
            raise Refused("beside segments, only a mask may vary along both rows and columns")
        if is_rearrangement(value):
            return self.argument(value, value.args[0], grid.behind_view(value))
        if value.name == "cat":
            return self.argument(value, *grid.piece_of(value))
        try:
            return self._pointwise(value, grid)
        except FormulaError as error:
            raise Refused(str(error)) from None

    def _mask(self, value: Value, grid: Grid) -> Expr:
        """The leaf for a bool mask, which is copied into the product's [M, N] layout.

        Only masks are copied, since a copy of floats would take as much memory as the scores.
        """
        (rows, columns), shape = grid.sides, (grid.size(grid.rows), grid.size(grid.columns))
        matrix = grid.spread((*grid.rows, *grid.columns), Call.of(value)).reshape(shape)
        return as_bool(leaf(Given("t", columns.of(rows.of(matrix).t()).t(), torch.bool)))
