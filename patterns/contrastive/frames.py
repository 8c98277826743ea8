"""Frames: how a value's elements map to the rows and columns that a reduction sees.

A reduction runs along one dimension of its argument, the columns. The other dimensions, flattened
in order, are the rows. Following the argument back through a view may move the column dimension,
and may select some of the rows or columns. Those selections are finally applied to the operands of
the product, and to the vectors that are combined with it.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

import torch

from fused_backend._torch import depends_on_data
from fused_backend.formula import Expr
from fused_backend.graph.call import Call
from fused_backend.graph.sizes import Size, is_broadcast, is_one, known, product, same, without_ones
from fused_backend.graph.trace import Value
from fused_backend.graph.views import RESHAPES, Along, At, ViewMap, view_map
from fused_backend.patterns.contrastive.terms import Refused

_ALL = Call("all rows")  # stands for the tensor that a selection is applied to


@dataclass(frozen=True, eq=False)
class Side:
    """One side of a frame: the `length` rows, or columns, of a value that are read.

    They are found by narrowing to `window`, and then applying the selection `chosen`.
    """

    length: Size
    window: tuple[Size, Size] | None = None  # (start, size), or None for all
    chosen: Call = _ALL
    skipped: Expr | None = None  # the index of a column that the program removes from each row

    @property
    def key(self) -> Hashable:
        return self.of(_ALL), self.skipped

    @property
    def start(self) -> Size | None:
        """The start of the window, or None if there is a further selection."""
        return None if self.chosen is not _ALL else self.window[0] if self.window else 0

    @property
    def offset(self) -> Size:
        """Where this piece starts in the concatenated row.

        The test is for None, because a data-dependent size has no truth value.
        """
        return 0 if self.start is None else self.start

    @property
    def is_whole(self) -> bool:
        return self.of(_ALL) is _ALL

    def refuse_if_cut(self) -> None:
        if self.skipped:
            raise Refused("once a column is cut out of each row, they can meet no other columns")

    def of(self, tensor: Call, size: Size | None = None, ndim: int = 1) -> Call:
        """Applies this side's selection to a tensor's first dimension, whose length is `size`.

        Two selections by the same mask get different symbols for their data-dependent size. Such a
        tensor is expanded to `length`, so that all use this side's symbol.
        """
        is_all = self.window is None and self.chosen is _ALL
        if is_all and size is not None and depends_on_data(size) and not same(size, self.length):
            return tensor.expand(self.length, *[-1] * (ndim - 1))
        tensor = tensor.narrow(0, *self.window) if self.window else tensor

        def applied(call: Call) -> Call:
            is_other = call.value is not None or _ALL not in call.parts()
            return tensor if call is _ALL else call if is_other else call.rebuilt(applied)

        return applied(self.chosen)

    def within(self, start: Size, size: Size, whole: Size) -> "Side":
        """This side in a source of `whole` rows or columns, of which the value is the slice of
        length `size` that begins at `start`.
        """
        own_start, own_size = self.window or (0, size)
        is_all = same(start + own_start, 0) and same(own_size, whole)
        return replace(self, window=None if is_all else (start + own_start, own_size))

    def after(self, selection: Callable[[Call], Call]) -> "Side":
        """This side in a source from which the value is made by `selection`."""
        selected = selection(_ALL)
        return self if selected is _ALL else replace(self, window=None, chosen=self.of(selected))

    def piece_of(self, joined: Value, step: Size, along_rows: bool) -> tuple[Value, "Side"]:
        """The input of the `cat` that holds all of this side, and the side within that input.

        Each index of the concatenated dimension covers `step` rows or columns. Raises `Split` if a
        whole side spans several inputs.
        """
        pieces = joined["tensors"]
        if any(piece.numel_hint == 0 for piece in pieces):
            raise Refused("one of the pieces is empty")
        sizes = [piece.shape[joined["dim"]] * step for piece in pieces]
        first, count = self.window or (0, sum(sizes))
        starts = [sum(sizes[:number]) for number in range(len(sizes))]
        for piece, start, size in zip(pieces, starts, sizes, strict=True):
            if known(start <= first) and known(first + count <= start + size):
                return piece, self.within(-start, count, size)
        if not self.is_whole or self.skipped:
            raise Refused("they are selected across the pieces that cat has joined")
        raise Split(sizes, along_rows)


class Retry(Exception):
    """Tells a reduction how its rows or columns are really laid out, so it can read them again."""


class Cut(Retry):
    """The program has removed column `skipped` from each row, which had `width` columns before."""

    def __init__(self, skipped: Expr, width: Size) -> None:
        self.skipped, self.width = skipped, width


class Split(Retry):
    """The rows or the columns are concatenated from several pieces, of these sizes."""

    def __init__(self, sizes: Sequence[Size], along_rows: bool) -> None:
        self.sizes, self.along_rows = sizes, along_rows


@dataclass(frozen=True, eq=False)
class Frame:
    """The rows and the columns of a value that are read.

    A side is None if the value is the same in all rows, or in all columns. The `behind_` methods
    give the frame of an op's input from the frame of its result.
    """

    rows: Side | None
    columns: Side | None = None
    dim: int = -1  # the value's dimension along which the columns run, if it has any

    @staticmethod
    def whole(value: Value, dim: int) -> "Frame":
        rows = product(size for d, size in enumerate(value.shape) if d != dim)
        return Frame(Side(rows), Side(value.shape[dim]), dim)

    @property
    def key(self) -> Hashable:
        return self.rows and self.rows.key, self.columns and self.columns.key, self.dim

    def row_shape(self, value: Value) -> list[Size]:
        return [size for dim, size in enumerate(value.shape) if dim != self.dim]

    def behind_view(self, view: Value) -> "Frame":
        source = view.args[0]
        if view.name in RESHAPES and self.columns is None:
            return self
        if view.name in RESHAPES:
            before, width = product(view.shape[: self.dim]), view.shape[self.dim]
            for dim, size in enumerate(source.shape):
                if same(size, width) and same(product(source.shape[:dim]), before):
                    return replace(self, dim=dim)
        if (dims := view_map(view)) is None:
            raise Refused("the view splits their columns, or merges them with the rows")
        return self._behind(view, source, dims)

    def behind_broadcast(self, value: Value, argument: Value) -> "Frame":
        pairs = enumerate(argument.shape, start=value.ndim - argument.ndim)
        dims = [At(0) if is_broadcast(size, value.shape[d]) else Along(d) for d, size in pairs]
        return self._behind(value, argument, dims)

    def piece_of(self, joined: Value) -> tuple[Value, "Frame"]:
        """The input of a `cat` that holds all of this frame's entries, and the frame within it."""
        dim = joined["dim"] % joined.ndim
        along_rows = dim != self.dim
        side = self.rows if along_rows else self.columns
        row_shape, position = self.row_shape(joined), dim - (0 <= self.dim < dim)
        if side is None or (along_rows and without_ones(row_shape[:position])):
            raise Refused("the pieces lie neither side by side nor one above the other")
        step = product(row_shape[position + 1 :]) if along_rows else 1
        piece, own = side.piece_of(joined, step, along_rows)
        return piece, replace(self, rows=own) if along_rows else replace(self, columns=own)

    def _behind(self, value: Value, source: Value, dims: ViewMap) -> "Frame":
        runs = [(n, x) for n, x in enumerate(dims) if isinstance(x, Along)]
        if len({x.dim for _, x in runs}) < len(runs):
            raise Refused("the view takes a diagonal")
        columns, dim = None, -1
        for number, along in runs:
            if self.columns and along.dim == self.dim and not is_one(source.shape[number]):
                columns, dim = _sliced(self.columns, along, value, source.shape[number], 1), number
        others = [
            (x, size)
            for n, (x, size) in enumerate(zip(dims, source.shape, strict=True))
            if n != dim
        ]
        return Frame(self.rows and self._rows_behind(value, others), columns, dim)

    def _rows_behind(self, value: Value, dims: list[tuple[Along | At, Size]]) -> Side:
        """The source's rows. `dims` has the view map and the size of each of its row dimensions."""
        assert self.rows
        dims = [(x, size) for x, size in dims if not is_one(size)]
        own = [d for d, size in enumerate(value.shape) if d != self.dim and not is_one(size)]
        runs = [x for x, _ in dims if isinstance(x, Along)]
        is_in_order = len(runs) == len(dims) and [x.dim for x in runs] == own
        if is_in_order and all(x.whole for x in runs):
            return self.rows
        if is_in_order and runs[0].step == 1 and all(x.whole for x in runs[1:]):
            sizes = [size for _, size in dims]
            return _sliced(self.rows, runs[0], value, sizes[0], product(sizes[1:]))
        if dims and isinstance(at := dims[0][0], At) and len(runs) == len(dims) - 1:
            inner = product(size for _, size in dims[1:])
            if [x.dim for x in runs if x.whole] == own and len(own) == len(runs):
                return self.rows.within(at.position * inner, inner, dims[0][1] * inner)

        def selection(rows: Call) -> Call:
            rows = rows.unflatten(0, [1, *(size for _, size in dims)])
            for number, (x, _) in reversed(list(enumerate(dims, start=1))):
                if isinstance(x, At) or x.dim not in own:
                    rows = rows.select(number, x.position if isinstance(x, At) else x.start)
                elif not x.whole:
                    rows = _slice(rows, number, x, value.shape[x.dim])
            kept = [x.dim for x in runs if x.dim in own]
            if kept != sorted(kept):
                rows = rows.movedim(
                    [*range(1, len(kept) + 1)], [sorted(kept).index(d) + 1 for d in kept]
                )
            for number, d in enumerate(own, start=1):
                if d not in kept:
                    rows = rows.unsqueeze(number).repeat_interleave(value.shape[d], number)
            return rows.flatten(0, len(own))

        return self.rows.after(selection)


def _sliced(side: Side, along: Along, value: Value, whole: Size, inner: Size) -> Side:
    """The side in the source of a slice. Each index of the sliced dimension, whose size is `whole`,
    covers `inner` rows or columns.
    """
    size = value.shape[along.dim]
    if along.whole:
        return side
    if along.step == 1:
        return side.within(along.start * inner, size * inner, whole * inner)
    return side.after(lambda x: _slice(x, 0, along, size))


def _slice(tensor: Call, dim: int, along: Along, size: Size) -> Call:
    end = along.start + (size - 1) * along.step + 1
    return Call(torch.ops.aten.slice.Tensor, tensor, dim, along.start, end, along.step)
