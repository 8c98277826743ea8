"""The column blocks of a matrix of logits, and what a loss may ask of each.

What is asked of a product is written down as a `Request`, and planned into ops later, when all
requests are known. Each answer has an entry for each row, in float32.
"""

from dataclasses import dataclass, field, replace

import torch

from fused_backend.graph.call import Call
from fused_backend.graph.contraction import Scalar
from fused_backend.graph.sizes import Size, same
from fused_backend.patterns.contrastive.exp_sums import ExpSum, finite, nan_unless_finite
from fused_backend.patterns.contrastive.refusals import ONE_MASK, Refused

# The label of a row that has none. Its picked logit is 0.
NO_LABEL = -(2**62)
_SMALLEST = torch.finfo(torch.float32).tiny
_BOUND_FOR_ZERO = 2.0**-100


def diagonal(rows: Size, device: torch.device) -> Call:
    """The labels `0, 1, 2, ...`. However the program spelled them, they are this one call."""
    return Call(torch.arange, rows, device=device)


@dataclass(frozen=True)
class Request:
    # "logsumexp", "top" and "exp_sum" (see ExpSum), "pick", "argmax", "maximum", "cross_entropy"
    # or "symmetric".
    kind: str
    logits: "Product"
    labels: Call | None = None
    by_parts: Call | None = None  # a cross-entropy or a maximum, in terms of the other requests
    # The options of a cross-entropy.
    ignore_index: int = NO_LABEL
    label_smoothing: float = 0.0
    reduction: str = "none"

    def answer(self) -> Call:
        return Call(unplanned, self)

    def takes_diagonal_of(self, z: "Product") -> bool:
        """Whether `z` is square and the labels are its diagonal, with none ignored or smoothed."""
        is_plain = self.ignore_index < 0 and not self.label_smoothing
        return is_plain and self.labels is z.diagonal and same(z.m, z.n)


def unplanned(request: Request) -> None:
    raise AssertionError(f"{request.kind} was not planned")


@dataclass(frozen=True)
class Product:
    """`cap(scalar * <a[i], b[j]> + bias[j])`, with `fill[i]` (or -inf) in column `excluded[i]`.

    The cap's bound is `softcap * softcap_scale`. An `offset` is a shift that the program will add
    to each row, or with `uniform_offset` to all. The product holds what that addition leaves of
    its entries, which is nothing under a mask of -1e30. The `Matrix` adds the shift itself.
    """

    a: Call
    b: Call
    m: Size = field(compare=False)
    n: Size = field(compare=False)
    d: Size = field(compare=False)
    dtype: torch.dtype
    device: torch.device
    per_query: bool = False  # b is [M, N, D]
    scalar: Scalar = field(default_factory=Scalar)
    bias: Call | None = None
    softcap: float | None = None
    excluded: Call | None = None
    fill: Call | None = None
    dropped: bool = False  # the excluded entries are cut out, and later columns move left
    softcap_scale: Call | None = None
    offset: Call | None = None
    uniform_offset: bool = False
    needs_finite_scale: bool = field(default=False, compare=False)  # see `times`

    @property
    def width(self) -> Size:
        return self.n - 1 if self.dropped else self.n

    @property
    def diagonal(self) -> Call:
        return diagonal(self.m, self.device)

    def times(self, scalar: Scalar) -> "Product":
        """`(p + bias) * s` becomes `p * s + bias * s`, and `tanh(p) * s` a cap with the bound s.

        Both give NaN for an infinite s, where eager has an infinity. A softmax makes NaN of either,
        and `Matrix.unnormalised` serves all else.
        """
        if not _SMALLEST <= abs(self.scalar.number * scalar.number) <= 1 / _SMALLEST:
            raise Refused("the product of their constant factors leaves the range of float32")
        if self.softcap and scalar.trained:
            raise Refused("a trained factor cannot follow a tanh or a sigmoid")
        cap_scale, fill = self.softcap_scale, self.fill
        if self.softcap and scalar.tensor:  # the kernels divide by the bound
            bound = scalar.tensor.masked_fill(scalar.tensor.eq(0), _BOUND_FOR_ZERO)
            scalar = replace(scalar, tensor=bound)
            cap_scale = cap_scale * bound if cap_scale else bound
        if self.excluded and not (self.dropped or fill) and (scalar.tensor or scalar.number < 0):
            fill = self.full(-torch.inf)  # which the factor may turn into +inf or NaN
        is_distributed = bool(self.bias or self.offset or self.softcap)
        return replace(
            self,
            scalar=self.scalar * scalar,
            bias=self.bias and scalar.times(self.bias.float()),
            softcap=self.softcap and self.softcap * abs(scalar.number),
            softcap_scale=cap_scale,
            fill=fill and scalar.times(fill),
            offset=self.offset and finite(scalar.times(self.offset)),
            needs_finite_scale=self.needs_finite_scale
            or (is_distributed and scalar.may_be_infinite),
        )

    def full(self, number: float) -> Call:
        """One entry for each row."""
        return Call(torch.full, (self.m,), number, dtype=torch.float32, device=self.device)

    def rounded_by(self, offset: Call, uniform: bool) -> "Product":
        """Of several offsets the largest counts, since it leaves the least."""
        if self.softcap:  # whose slope the kernels take from the logit
            raise Refused("a tensor that shifts their rows cannot follow a tanh or a sigmoid")
        fill = self.fill and _rounded(self.fill, offset)
        if self.offset:
            offset = offset.where(offset.abs().gt(self.offset.abs()), self.offset)
            uniform &= self.uniform_offset
        return replace(self, offset=offset, uniform_offset=uniform, fill=fill)

    def plus(self, bias: Call) -> "Product":
        if self.softcap or self.excluded:
            raise Refused("a bias must come before any tanh, sigmoid or mask")
        return replace(self, bias=self.bias.float() + bias if self.bias else bias)

    def tanh(self) -> "Product":
        if self.softcap or self.excluded or self.needs_finite_scale:
            raise Refused("a cap cannot follow another, a mask, or a bias that a tensor has scaled")
        return replace(self, softcap=1.0)

    def without(self, columns: Call, fill: Call | None) -> "Product":
        if self.excluded and (self.dropped or self.excluded is not columns):
            raise Refused(ONE_MASK)
        return replace(self, excluded=columns, fill=fill)

    def transposed(self) -> "Product":
        symmetric = self.excluded is self.diagonal and same(self.m, self.n) and not self.dropped
        if self.per_query or self.bias or (self.excluded and not symmetric):
            raise Refused("their bias, mask or candidates for each query only let rows be read")
        if self.offset and not self.uniform_offset:
            raise Refused("rows that are shifted by a tensor cannot be read by columns")
        return replace(self, a=self.b, b=self.a, m=self.n, n=self.m)

    def exp_sum(self) -> ExpSum:
        own = ExpSum(Request("top", self).answer(), Request("exp_sum", self).answer())
        return ExpSum.merged([own, ExpSum.of_one(self.fill)]) if self.fill else own

    def pick(self, labels: Call) -> Call:
        if self.dropped:
            labels = labels + labels.ge(self.excluded)
        picked = Request("pick", self, labels).answer()
        return self.fill.where(labels.eq(self.excluded), picked) if self.fill else picked

    def total(self) -> Call:
        """The sum of each row, which is a product with the sum of `b`.

        That needs the sum of `b` to fit into float32. A row with an infinite entry stays
        non-finite, but may have an infinity where eager has NaN.
        """
        if self.softcap or self.excluded:
            raise Refused("a plain sum cannot follow a tanh, a sigmoid or a mask")
        total = self.scalar.times((self.a.float() * self.b.float().sum(-2)).sum(1))
        return total + self.bias.float().sum() if self.bias else total

    def maximum(self) -> tuple[Call, Call]:
        """The greatest entry of each row, and its column."""
        column = Request("argmax", self).answer()
        again = _rounded(self.computed_at(column), self.offset)
        best = Request("maximum", self, by_parts=again).answer()
        if self.dropped:
            return best, column - column.gt(self.excluded).long()
        if self.fill and self.excluded:
            return greater_entry((best, column), (self.fill, self.excluded))
        return best, column

    def nan_unless_finite(self) -> Call:
        """For each row or for all: whether `b` and the bias are. An infinity in `a` is not seen."""
        if self.excluded and not self.dropped:
            raise Refused("a masked column cannot meet a one-hot mask")
        if self.softcap:
            return self.full(0)
        found = nan_unless_finite(self.b).sum((-2, -1)).float()
        return found + nan_unless_finite(self.bias).sum() if self.bias else found

    def computed_at(self, columns: Call) -> Call:
        """One entry of each row, in plain torch ops. `columns` must be in range."""
        if self.per_query:
            rows = self.b.gather(1, columns.reshape(-1, 1, 1).expand(-1, 1, self.d)).squeeze(1)
        elif columns is self.diagonal:
            rows = self.b.narrow(0, 0, self.m)
        else:
            rows = self.b.index_select(0, columns)
        z = self.scalar.times((self.a.float() * rows.float()).sum(1))
        if self.bias:
            z = z + self.bias.index_select(0, columns)
        if self.softcap:
            bound = self.softcap_scale * self.softcap if self.softcap_scale else self.softcap
            z = (z / bound).tanh() * bound
        return z.masked_fill(columns.eq(self.excluded), -torch.inf) if self.excluded else z


@dataclass(frozen=True)
class Stored:
    """Columns that the program computes some other way, such as InfoNCE's positive one."""

    entries: Call  # [M, width]
    width: Size = field(compare=False)

    def times(self, scalar: Scalar) -> "Stored":
        return Stored(scalar.times(self.entries), self.width)

    def tanh(self) -> "Stored":
        return Stored(self.entries.tanh(), self.width)

    def rounded_by(self, offset: Call, uniform: bool) -> "Stored":
        return Stored(_rounded(self.entries, offset.unsqueeze(-1)), self.width)

    def exp_sum(self) -> ExpSum:
        if same(self.width, 1):
            return ExpSum.of_one(self.entries.squeeze(1))
        return ExpSum.of_rows(self.entries)

    def nan_unless_finite(self) -> Call:
        return nan_unless_finite(self.entries).sum(1)

    def pick(self, labels: Call) -> Call:
        given = labels.ne(NO_LABEL)
        columns = labels.where(given, 0).unsqueeze(1)
        return self.entries.gather(1, columns).squeeze(1).where(given, 0)

    def total(self) -> Call:
        return self.entries.sum(1)

    def maximum(self) -> tuple[Call, Call]:
        both = self.entries.max(1)
        return both.item_at(0), both.item_at(1)


def greater_entry(first: tuple[Call, Call], second: tuple[Call, Call]) -> tuple[Call, Call]:
    """Of two entries in each row with their columns, the one that `max` takes."""
    (x, i), (y, j) = first, second
    ties = y.eq(x).logical_or(x.isnan().logical_and(y.isnan()))
    wins = j.lt(i).where(ties, y.gt(x).logical_or(y.isnan()))
    return y.where(wins, x), j.where(wins, i)


def _rounded(entries: Call, offset: Call | None) -> Call:
    return (entries + offset) - offset if offset else entries
