"""A tensor of logits that is described, and never computed."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch

from fused_backend.graph.call import Call
from fused_backend.graph.contraction import Contraction, Scalar
from fused_backend.graph.sizes import Size, is_one, known, product, without_ones
from fused_backend.graph.trace import Value
from fused_backend.graph.views import INNER, Axis, Load
from fused_backend.ops._library import FLOATS
from fused_backend.patterns.contrastive.blocks import (
    NO_LABEL,
    Product,
    Request,
    Stored,
    diagonal,
    greater_entry,
)
from fused_backend.patterns.contrastive.exp_sums import ExpSum, finite, nan_unless_finite
from fused_backend.patterns.contrastive.refusals import AFTER_EXP, Refused

Labels = Call | int  # a column for each row, or the same one for all

# Adding a constant up to this size moves a logit by at most 2^-8, which counts as rounding.
_LARGEST_HARMLESS_SHIFT = 2**16
_NEARLY_INFINITE = 2.0**64


@dataclass(frozen=True)
class _Saturated:
    """What `blocks` and their shifts become if `_NEARLY_INFINITE` stands in for an infinite factor.

    Unlike an infinity, it can be distributed over a sum. The entries then have eager's signs, which
    needs them to be between 2^-50 and 2^60 in magnitude before the factor.
    """

    blocks: tuple["Block", ...]
    matrix: "Matrix"
    rest: Call  # infinite where the factor is, and otherwise 1


@dataclass(frozen=True, eq=False)
class Matrix:
    """`blocks` side by side along `dim`, plus `shifts`, times `factor`, and then perhaps exp.

    Each shift has a number for each row. They are added in the program's order, and never to each
    other, so that what cancels in eager cancels here.

    The other dimensions of `shape`, flattened in order, number the rows.
    """

    blocks: tuple["Block", ...]
    shape: tuple[Size, ...]
    dim: int
    sources: frozenset[Value]
    shifts: tuple[Call, ...] = ()
    normalised: bool = False  # the last two shifts make log-probabilities of the rows
    uniform: Scalar | None = None  # the only shift is this one number
    # That of log-probabilities. Any other factor goes into the blocks.
    factor: Scalar = field(default_factory=Scalar)
    exponential: bool = False
    chosen: Call | None = None  # all entries but those in these columns are multiplied by zero
    detached: bool = False  # some gradient does not come through
    saturated: _Saturated | None = None
    is_turned: bool = False  # its bias holds what were shifts before `along`
    cancels: bool = False  # a shift was made from the logits, as their maximum is

    @staticmethod
    def of(value: Value, found: Contraction) -> "Matrix":
        """The columns are the last axis that only one of the operands has."""
        if other := next((x for x in (found.dtype, value.dtype) if x not in FLOATS), None):
            raise Refused(f"the kernels do not compute in {other}")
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
            raise Refused("both operands have a batch dimension, and the fused losses take none")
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
                raise Refused("its bias is not one number for each column")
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
    def width(self) -> Size:
        return self.shape[self.dim]

    @property
    def diagonal(self) -> Call:
        return diagonal(self.rows, self.device)

    @property
    def products(self) -> list[Product]:
        inner = (block.parts if isinstance(block, Stacked) else () for block in self.blocks)
        own = [block for block in self.blocks if isinstance(block, Product)]
        return own + [logits for parts in inner for part in parts for logits in part.products]

    @property
    def only(self) -> Product:
        """The one block."""
        if len(self.blocks) > 1 or not isinstance(self.blocks[0], Product):
            raise Refused("that must come before they are joined by cat")
        return self.blocks[0]

    @property
    def plain(self) -> "Matrix":
        """Itself, if it is no more than its blocks."""
        if self.shifts or self.exponential or self.chosen:
            raise Refused("that cannot follow an exponential, a softmax or a shift of whole rows")
        return self

    @property
    def distributed(self) -> "Matrix":
        """The same entries, with the factor moved into the blocks and the shifts."""
        if self.factor == Scalar():
            return self
        return replace(self, factor=Scalar())._each_part_times(self.factor)

    @property
    def unnormalised(self) -> "Matrix":
        """For a use other than a softmax, which could tell an infinity from NaN."""
        matrix = self.distributed
        if self.normalised or not matrix.needs_finite_scale:
            return matrix
        if not (twin := matrix._twin):
            raise Refused(
                "they were scaled by a tensor after a bias or a cap, and it may be infinite"
            )
        blocks, shifts = twin.matrix.blocks, twin.matrix.shifts
        shifts += matrix.shifts[len(shifts) :]
        return replace(matrix, blocks=blocks, shifts=shifts, uniform=None, saturated=None)

    @property
    def _twin(self) -> _Saturated | None:
        """`saturated`, unless the blocks have changed since it was made."""
        return self.saturated if self.saturated and self.saturated.blocks is self.blocks else None

    @property
    def needs_finite_scale(self) -> bool:
        return any(logits.needs_finite_scale for logits in self.products)

    def with_only(self, change: Callable[[Product], Product]) -> "Matrix":
        matrix = self.distributed
        return replace(matrix, blocks=(change(matrix.only),), normalised=False)

    def along(self, dim: int) -> "Matrix":
        """The same tensor, with its columns along `dim`. A bias and the shifts change places."""
        dim %= len(self.shape)
        if dim == self.dim:
            return self
        if self.chosen or is_one(self.shape[dim]) or len(without_ones(self.row_shape)) != 1:
            raise Refused("they can only be read along their rows or their columns")
        matrix = self.distributed
        logits = matrix.only
        if logits.bias and logits.softcap:
            raise Refused("with a bias and a cap, they can only be read along their rows")
        if matrix.is_turned and matrix.shifts and not matrix.uniform:
            raise Refused("the shifts of their rows and columns would be added in the other order")
        turned = replace(logits, bias=None, offset=None, uniform_offset=False).transposed()
        if matrix.shifts and not matrix.uniform:
            turned = turned.plus(functools.reduce(Call.__add__, matrix.shifts))
        unshifted = replace(matrix, shifts=(), normalised=False, uniform=None)
        result = replace(unshifted, blocks=(turned,), dim=dim, is_turned=bool(turned.bias))
        if logits.bias:
            result = result.shifted(logits.bias.float(), may_absorb=True)
        if matrix.uniform:
            return result.raised(matrix.uniform, bool(logits.offset))
        if twin := matrix._twin:
            turned_twin = self.unnormalised.along(dim)
            return replace(result, saturated=_Saturated(result.blocks, turned_twin, twin.rest))
        return result

    def reduced_along(self, dim: int) -> "Matrix":
        """`along`, for a softmax or a sum.

        The transposed product may round a logit differently, and then a huge one would no longer
        cancel against its row's maximum.
        """
        if dim % len(self.shape) != self.dim and self.cancels and self.shifts and not self.uniform:
            raise Refused("once their rows are normalised, their columns cannot be reduced")
        return self.along(dim)

    def times(self, scalar: Scalar) -> "Matrix":
        if self.exponential:
            raise Refused(AFTER_EXP)
        if self.normalised or self.factor != Scalar():
            return replace(self, factor=self.factor * scalar, normalised=False)
        scaled = self._each_part_times(scalar)
        if (earlier := self._twin) and not scalar.tensor:
            twin = self.unnormalised._each_part_times(scalar)
            return replace(scaled, saturated=_Saturated(scaled.blocks, twin, earlier.rest))
        if self.needs_finite_scale or not (scaled.needs_finite_scale and scalar.tensor):
            return scaled
        is_infinite = scalar.tensor.isinf()
        stand_in = (scalar.tensor.sign() * _NEARLY_INFINITE).where(is_infinite, scalar.tensor)
        twin = self._each_part_times(replace(scalar, tensor=stand_in, may_be_infinite=False))
        rest = scalar.tensor.detach().abs().where(is_infinite, 1)
        return replace(scaled, saturated=_Saturated(scaled.blocks, twin, rest))

    def _each_part_times(self, scalar: Scalar) -> "Matrix":
        return replace(
            self,
            blocks=tuple(block.times(scalar) for block in self.blocks),
            shifts=tuple(map(scalar.times, self.shifts)),
            uniform=self.uniform and self.uniform * scalar,
        )

    def tanh(self) -> "Matrix":
        matrix = self.plain.unnormalised
        return replace(matrix, blocks=tuple(block.tanh() for block in matrix.blocks))

    def shifted(self, by: Call, may_absorb: bool) -> "Matrix":
        """With `may_absorb`, the shift may be so large that float32 loses the logits beside it."""
        matrix = self.distributed
        if may_absorb:
            matrix = matrix.rounded_by(finite(by), uniform=False)
        matrix = replace(matrix, cancels=matrix.cancels or not may_absorb)
        return replace(matrix, shifts=(*matrix.shifts, by), normalised=False, uniform=None)

    def raised(self, by: Scalar, may_absorb: bool) -> "Matrix":
        """`shifted`, by one number."""
        matrix, number = self.distributed, by.as_tensor(self.device)
        if may_absorb and (by.tensor or not abs(by.number) <= _LARGEST_HARMLESS_SHIFT):
            matrix = matrix.rounded_by(finite(number), uniform=True)
        raised = matrix.shifted(number.expand(self.rows), may_absorb=False)
        return replace(raised, uniform=None if self.shifts else by, cancels=self.cancels)

    def rounded_by(self, offset: Call, uniform: bool) -> "Matrix":
        return replace(self, blocks=tuple(x.rounded_by(offset, uniform) for x in self.blocks))

    def log_softmax(self) -> "Matrix":
        if self.exponential:
            raise Refused(AFTER_EXP)
        if self.normalised:
            return self
        matrix = self.distributed
        if self.uniform and not self.uniform.tensor and not any(x.offset for x in self.products):
            matrix = replace(matrix, shifts=())  # a small constant, which cancels
        exp_sum = matrix.exp_sum()
        shifts = (*matrix.shifts, -exp_sum.top, -exp_sum.log_total_for_softmax())
        return replace(matrix, shifts=shifts, normalised=True, uniform=None, cancels=True)

    def total(self) -> Call:
        """The sum of each row.

        One of exponentials that overflows is infinite, as in eager. Its whole row of the gradient
        is then NaN, where eager has NaN only at the entries that overflow.
        """
        if self.chosen:
            picked = self.pick(self.chosen).where(self.chosen.ne(NO_LABEL), 0)
            return picked + self.nan_unless_finite() + nan_unless_finite(self.shifts[-1])
        if self.exponential:
            exp_sum = self.exp_sum()
            return exp_sum.total * exp_sum.top.exp()
        if len(self.shifts) > 1 and any(logits.offset for logits in self.products):
            raise Refused(
                "their shifts may cancel and leave their rounding, which the sum would show"
            )
        total = functools.reduce(Call.__add__, (block.total() for block in self.blocks))
        return self.entry(total / self.width) * self.width if self.shifts else total

    def nan_unless_finite(self) -> Call:
        """What a product of each row with zeros adds up to, as far as the blocks go."""
        return functools.reduce(Call.__add__, (x.nan_unless_finite() for x in self.blocks))

    def exp_sum(self) -> ExpSum:
        """Of the entries before exp."""
        matrix = self.distributed
        merged = ExpSum.merged([block.exp_sum() for block in matrix.blocks])
        return merged.moved_to(matrix.before_exp(merged.top)) if matrix.shifts else merged

    def logsumexp(self) -> Call:
        logits, *others = (matrix := self.unnormalised).blocks
        if self.saturated or any(x.bias or x.offset for x in matrix.products):
            found = matrix.exp_sum().logsumexp_of_masked_rows()
            return found * self.saturated.rest if self.saturated else found
        if isinstance(logits, Product) and not (others or self.shifts or logits.fill):
            return Request("logsumexp", logits).answer()
        return matrix.exp_sum().logsumexp()

    def pick(self, labels: Labels) -> Call:
        first = self.blocks[0]
        is_in_first = isinstance(labels, int) and labels >= 0 and known(labels < first.width)
        if is_in_first and isinstance(first, Stored):
            return self.entry(first.entries.select(1, labels))
        return self.entry(self._pick(self.for_each_row(labels)))

    def maximum(self) -> tuple[Call, Call]:
        matrix = self.distributed
        if any(
            x.offset and (x.bias or x.excluded or x.scalar.may_be_infinite) for x in matrix.products
        ):
            raise Refused("a shift of +inf would make NaN of entries that are -inf, and those win")
        best, start = matrix.blocks[0].maximum(), matrix.blocks[0].width
        for block in matrix.blocks[1:]:
            other, column = block.maximum()
            best = greater_entry(best, (other, column + start))
            start += block.width
        value, column = best
        for shift in matrix.shifts:  # a row of NaNs or of infinities has its maximum at its start
            is_flat = shift.isinf().logical_and((value + shift).isinf()).logical_or(shift.isnan())
            column = column.masked_fill(is_flat, 0)
        return matrix.entry(value), column

    def before_exp(self, logits: Call, rows: Call | None = None) -> Call:
        """What the shifts and the factor make of one logit in each row, or in each of `rows`."""
        for shift in self.shifts:
            logits = logits + (shift.index_select(0, rows) if rows else shift)
        return self.factor.times(logits)

    def entry(self, logits: Call, rows: Call | None = None) -> Call:
        entries = self.before_exp(logits, rows)
        return entries.exp() if self.exponential else entries

    def for_each_row(self, labels: Labels) -> Call:
        if isinstance(labels, int):
            return Call(torch.full, (self.rows,), labels, dtype=torch.int64, device=self.device)
        return labels

    def _pick(self, labels: Call) -> Call:
        """The outer blocks also take the labels beyond them, which they reject as eager does."""
        if len(self.blocks) == 1:
            return self.blocks[0].pick(labels)
        parts: list[Call] = []
        start: Size = 0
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
        return self.parts[0].width

    def times(self, scalar: Scalar) -> "Stacked":
        return Stacked(tuple(part.times(scalar) for part in self.parts))

    def tanh(self) -> "Stacked":
        return Stacked(tuple(part.tanh() for part in self.parts))

    def rounded_by(self, offset: Call, uniform: bool) -> "Stacked":
        own = [offset] * len(self.parts) if uniform else self._split(offset)
        return Stacked(
            tuple(x.rounded_by(y, uniform) for x, y in zip(self.parts, own, strict=True))
        )

    def exp_sum(self) -> ExpSum:
        tops, totals = zip(*(part.exp_sum() for part in self.parts), strict=True)
        return ExpSum(Call(torch.cat, tops), Call(torch.cat, totals))

    def nan_unless_finite(self) -> Call:
        if any(part.shifts for part in self.parts):
            raise Refused("stacked pieces that are shifted cannot meet a one-hot mask")
        return Call(torch.cat, [part.nan_unless_finite().expand(part.rows) for part in self.parts])

    def total(self) -> Call:
        return Call(torch.cat, [part.total() for part in self.parts])

    def pick(self, labels: Call) -> Call:
        picked = [x.pick(own) for x, own in zip(self.parts, self._split(labels), strict=True)]
        return Call(torch.cat, picked).where(labels.ne(NO_LABEL), 0)

    def _split(self, numbers: Call) -> list[Call]:
        """One for each row, by parts."""
        pieces = numbers.split([part.rows for part in self.parts])
        return [pieces.item_at(n) for n in range(len(self.parts))]

    def maximum(self) -> tuple[Call, Call]:
        values, columns = zip(*(part.maximum() for part in self.parts), strict=True)
        return Call(torch.cat, values), Call(torch.cat, columns)


Block = Product | Stored | Stacked


def _unit(vectors: Call, eps: float) -> Call:
    """As in `F.cosine_similarity`, whose gradient does not see the floor under the norm."""
    vectors = vectors.float()
    norm = Call(torch.linalg.vector_norm, vectors, dim=-1, keepdim=True)
    return vectors / (norm - norm.detach() + eps).where(norm.lt(eps), norm)
