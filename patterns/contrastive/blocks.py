"""The column blocks of a matrix of logits, and what a loss may ask of each.

What is asked of a product is written down as a `Request`, and planned into ops later, when all
requests are known. Each answer has an entry for each row, in float32.
"""

from dataclasses import dataclass, field, replace

import torch

from fused_backend.graph.call import Call
from fused_backend.graph.contraction import Scalar
from fused_backend.graph.sizes import Size, same

# The label of a row that has none. Its picked logit is 0.
NO_LABEL = -(2**62)


class Refused(Exception):
    """The program does something with the logits that needs them in memory."""


def diagonal(rows: Size, device: torch.device) -> Call:
    """The labels `0, 1, 2, ...`. However the program spelled them, they are this one call."""
    return Call(torch.arange, rows, device=device)


@dataclass(frozen=True)
class Request:
    kind: str  # "logsumexp", "pick", "argmax", "cross_entropy" or "symmetric"
    logits: "Product"
    labels: Call | None = None
    # Of a cross-entropy: the op's options, and the same loss in terms of the other requests.
    options: tuple[tuple[str, float | str], ...] = ()
    by_parts: Call | None = None

    def answer(self) -> Call:
        return Call(unplanned, self)


def unplanned(request: Request) -> None:
    raise AssertionError(f"{request.kind} was not planned")


@dataclass(frozen=True)
class Product:
    """`cap(scalar * <a[i], b[j]> + bias[j])`, with `fill[i]` (or -inf) in column `excluded[i]`."""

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

    @property
    def width(self) -> Size:
        return self.n - 1 if self.dropped else self.n

    @property
    def diagonal(self) -> Call:
        return diagonal(self.m, self.device)

    def times(self, scalar: Scalar) -> "Product":
        infinite = self.excluded and not self.dropped and not self.fill
        if scalar.number == 0 or (infinite and (scalar.tensor or scalar.number < 0)):
            raise Refused
        if self.softcap and scalar.tensor:
            raise Refused
        return replace(
            self,
            scalar=self.scalar * scalar,
            bias=self.bias and scalar.times(self.bias.float()),
            softcap=self.softcap and self.softcap * abs(scalar.number),
            fill=self.fill and scalar.times(self.fill),
        )

    def plus(self, bias: Call) -> "Product":
        if self.softcap or self.excluded:
            raise Refused
        return replace(self, bias=self.bias.float() + bias if self.bias else bias)

    def tanh(self) -> "Product":
        if self.softcap or self.excluded:
            raise Refused
        return replace(self, softcap=1.0)

    def without(self, columns: Call, fill: Call | None) -> "Product":
        if self.excluded and (self.dropped or self.excluded is not columns):
            raise Refused
        return replace(self, excluded=columns, fill=fill)

    def transposed(self) -> "Product":
        symmetric = self.excluded is self.diagonal and same(self.m, self.n) and not self.dropped
        if self.per_query or self.bias or (self.excluded and not symmetric):
            raise Refused
        return replace(self, a=self.b, b=self.a, m=self.n, n=self.m)

    def logsumexp(self) -> Call:
        total = Request("logsumexp", self).answer()
        return Call(torch.logaddexp, total, self.fill) if self.fill else total

    def pick(self, labels: Call) -> Call:
        if self.dropped:
            labels = labels + labels.ge(self.excluded)
        picked = Request("pick", self, labels).answer()
        return self.fill.where(labels.eq(self.excluded), picked) if self.fill else picked

    def total(self) -> Call:
        """The sum of each row, which is a product with the sum of `b`."""
        if self.softcap or self.excluded:
            raise Refused
        total = self.scalar.times((self.a.float() * self.b.float().sum(-2)).sum(1))
        return total + self.bias.float().sum() if self.bias else total

    def maximum(self) -> tuple[Call, Call]:
        """The greatest entry of each row, and its column."""
        if self.fill:
            raise Refused
        best = Request("argmax", self).answer()
        return self.computed_at(best), best - best.gt(
            self.excluded
        ).long() if self.dropped else best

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
            z = (z / self.softcap).tanh() * self.softcap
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

    def logsumexp(self) -> Call:
        return self.entries.squeeze(1) if same(self.width, 1) else self.entries.logsumexp(1)

    def pick(self, labels: Call) -> Call:
        given = labels.ne(NO_LABEL)
        return (
            self.entries.gather(1, labels.where(given, 0).unsqueeze(1)).squeeze(1).where(given, 0)
        )

    def total(self) -> Call:
        return self.entries.sum(1)

    def maximum(self) -> tuple[Call, Call]:
        both = self.entries.max(1)
        return both.item_at(0), both.item_at(1)
