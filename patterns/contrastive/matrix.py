"""A tensor of logits that is described, and never computed."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from fused_backend.graph.call import Call
from fused_backend.graph.contraction import Contraction, Scalar
from fused_backend.graph.sizes import Size, is_one, known, product, without_ones
from fused_backend.graph.trace import Value
from fused_backend.graph.views import INNER, Axis, Load
from fused_backend.ops._library import FLOATS
from fused_backend.patterns.contrastive.blocks import NO_LABEL, Product, Refused, Stored

Labels = Call | int  # a column for each row, or the same one for all


@dataclass(frozen=True, eq=False)
class Matrix:
    """`blocks` side by side along `dim`, plus a `shift` for each row, and then perhaps exp.

    The other dimensions of `shape`, flattened in order, number the rows.
    """

    blocks: tuple["Block", ...]
    shape: tuple[Size, ...]
    dim: int
    sources: frozenset[Value]
    shift: Call | None = None
    normalised: bool = False  # the shift is minus the rows' logsumexp
    uniform: Scalar | None = None  # the shift is this one number
    exponential: bool = False
    chosen: Call | None = None  # all entries but those in these columns are multiplied by zero
    detached: bool = False  # some gradient does not come through

    @staticmethod
    def of(value: Value, found: Contraction) -> "Matrix":
        """The columns are the last axis that only one of the operands has."""
        if found.dtype not in FLOATS:
            raise Refused
        axes = Load.whole(value).axes
        for a, b in ((found.left, found.right), (found.right, found.left)):
            own = [axis for axis in b.axes if axis not in a.axes]
            per_query = len(b.axes) > 1
            if (
                len(own) == 1
                and {*a.axes, *own} == set(axes)
                and (not per_query or len(b.axes) == len(axes))
            ):
                break
        else:
            raise Refused
        rows: list[Axis | None] = [axis for axis in axes if axis != own[0]] or [None]
        left, right = a.arranged([*rows, INNER]), b.arranged([*rows * per_query, own[0], INNER])
        if len(rows) > 1:
            left, right = left.flatten(0, -2), right.flatten(0, -3) if per_query else right
        if found.cosine_eps is not None:
            left, right = (_unit(x, found.cosine_eps).to(found.dtype) for x in (left, right))
        dim = own[0].number
        m, n = product(value.shape[:dim] + value.shape[dim + 1 :]), value.shape[dim]
        logits = Product(
            left, right, m, n, found.length, found.dtype, value.device, per_query, found.scalar
        )
        if found.bias:
            if found.bias.axes != own:
                raise Refused
            bias = found.bias.arranged([own[0]])
            logits = logits.plus(bias if found.beta == 1 else bias.float() * found.beta)
        return Matrix((logits,), value.shape, dim, frozenset([value]))

    @property
    def row_shape(self) -> tuple[Size, ...]:
        return self.shape[: self.dim] + self.shape[self.dim + 1 :]

    @property
    def rows(self) -> Size:
        return product(self.row_shape)

    @property
    def device(self) -> torch.device:
        return next(iter(self.sources)).device

    @property
    def products(self) -> list[Product]:
        inner = (block.parts if isinstance(block, Stacked) else () for block in self.blocks)
        own = [block for block in self.blocks if isinstance(block, Product)]
        return own + [logits for parts in inner for part in parts for logits in part.products]

    @property
    def only(self) -> Product:
        """The one block."""
        if len(self.blocks) > 1 or not isinstance(self.blocks[0], Product):
            raise Refused
        return self.blocks[0]

    @property
    def plain(self) -> "Matrix":
        """Itself, if it is no more than its blocks."""
        if self.shift or self.exponential or self.chosen:
            raise Refused
        return self

    def with_only(self, change: Callable[[Product], Product]) -> "Matrix":
        return replace(self, blocks=(change(self.only),), normalised=False)

    def along(self, dim: int) -> "Matrix":
        """The same tensor, with its columns along `dim`. A bias and a shift change places."""
        dim %= len(self.shape)
        if dim == self.dim:
            return self
        if self.chosen or is_one(self.shape[dim]) or len(without_ones(self.row_shape)) != 1:
            raise Refused
        logits = self.only
        if logits.bias and logits.softcap:
            raise Refused
        turned = replace(logits, bias=None).transposed()
        if self.shift and not self.uniform:
            turned = turned.plus(self.shift)
        shift = logits.bias and logits.bias.float()
        result = replace(
            self, blocks=(turned,), dim=dim, shift=shift, normalised=False, uniform=None
        )
        return result.raised(self.uniform) if self.uniform else result

    def times(self, scalar: Scalar) -> "Matrix":
        if self.exponential:
            raise Refused
        return replace(
            self,
            blocks=tuple(block.times(scalar) for block in self.blocks),
            shift=self.shift and scalar.times(self.shift),
            normalised=False,
            uniform=self.uniform and self.uniform * scalar,
        )

    def tanh(self) -> "Matrix":
        return replace(self, blocks=tuple(block.tanh() for block in self.plain.blocks))

    def shifted(self, by: Call) -> "Matrix":
        shift = self.shift + by if self.shift else by
        return replace(self, shift=shift, normalised=False, uniform=None)

    def raised(self, by: Scalar) -> "Matrix":
        ones = Call(torch.ones, (self.rows,), dtype=torch.float32, device=self.device)
        return replace(self.shifted(by.times(ones)), uniform=None if self.shift else by)

    def log_softmax(self) -> "Matrix":
        if self.exponential:
            raise Refused
        is_constant = (
            self.uniform and not self.uniform.tensor and math.isfinite(self.uniform.number)
        )
        if self.shift and not (self.normalised or is_constant):
            return self.shifted(-self.logsumexp())  # it cancels, but its NaNs and gradient stay
        shift = -replace(self, shift=None).logsumexp()
        return replace(self, shift=shift, normalised=True, uniform=None)

    def total(self) -> Call:
        """The sum of each row."""
        if self.chosen:
            return self.pick(self.chosen).where(self.chosen.ne(NO_LABEL), 0)
        if self.exponential:
            if any(logits.bias for logits in self.products):
                raise Refused  # a row of -inf has a sum with a gradient, and a logsumexp without
            return self.logsumexp().exp()
        total = functools.reduce(Call.__add__, (block.total() for block in self.blocks))
        return total + self.shift * self.shape[self.dim] if self.shift else total

    def logsumexp(self) -> Call:
        """Of the entries before exp."""
        parts = [block.logsumexp() for block in self.blocks]
        total = functools.reduce(lambda a, b: Call(torch.logaddexp, a, b), parts)
        return total + self.shift if self.shift else total

    def pick(self, labels: Labels) -> Call:
        return self._entry(
            self._pick_constant(labels) if isinstance(labels, int) else self._pick(labels)
        )

    def maximum(self) -> tuple[Call, Call]:
        (best, column), start = self.blocks[0].maximum(), self.blocks[0].width
        for block in self.blocks[1:]:
            other, at = block.maximum()
            wins = other.gt(best).logical_or(other.isnan()).logical_and(best.isnan().logical_not())
            best, column = other.where(wins, best), (at + start).where(wins, column)
            start += block.width
        return self._entry(best), column

    def _entry(self, logit: Call) -> Call:
        logit = logit + self.shift if self.shift else logit
        return logit.exp() if self.exponential else logit

    def _pick_constant(self, column: int) -> Call:
        first = self.blocks[0]
        if isinstance(first, Stored) and column >= 0 and known(column < first.width):
            return first.entries.select(1, column)
        return self._pick(
            Call(torch.full, (self.rows,), column, dtype=torch.int64, device=self.device)
        )

    def _pick(self, labels: Call) -> Call:
        """The outer blocks also take the labels beyond them, which they reject as eager does."""
        if len(self.blocks) == 1:
            return self.blocks[0].pick(labels)
        parts, start = [], product([0])
        for number, block in enumerate(self.blocks):
            local = labels - start
            if number > 0:
                local = local.where(labels.ge(start), NO_LABEL)
            start += block.width
            if number < len(self.blocks) - 1:
                local = local.where(labels.lt(start), NO_LABEL)
            parts.append(block.pick(local))
        return functools.reduce(Call.__add__, parts)


@dataclass(frozen=True)
class Stacked:
    """A block of matrices that lie above one another."""

    parts: tuple[Matrix, ...]

    @property
    def width(self) -> Size:
        return self.parts[0].shape[self.parts[0].dim]

    def times(self, scalar: Scalar) -> "Stacked":
        return Stacked(tuple(part.times(scalar) for part in self.parts))

    def tanh(self) -> "Stacked":
        return Stacked(tuple(part.tanh() for part in self.parts))

    def logsumexp(self) -> Call:
        return Call(torch.cat, [part.logsumexp() for part in self.parts])

    def total(self) -> Call:
        return Call(torch.cat, [part.total() for part in self.parts])

    def pick(self, labels: Call) -> Call:
        shares = labels.split([part.rows for part in self.parts])
        return Call(torch.cat, [part.pick(shares.item_at(n)) for n, part in enumerate(self.parts)])

    def maximum(self) -> tuple[Call, Call]:
        values, columns = zip(*(part.maximum() for part in self.parts), strict=True)
        return Call(torch.cat, values), Call(torch.cat, columns)


Block = Product | Stored | Stacked


def _unit(vectors: Call, eps: float) -> Call:
    """As in `F.cosine_similarity`, whose gradient does not see the floor under the norm."""
    vectors = vectors.float()
    norm = Call(torch.linalg.vector_norm, vectors, dim=-1, keepdim=True)
    return vectors / (norm + (norm.clamp_min(eps) - norm).detach())
