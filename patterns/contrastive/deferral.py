"""Logits that the graph only returns, and that can be computed when they are read."""

import math

from fused_backend._torch import size_hint
from fused_backend.deferred.head import Formula
from fused_backend.graph.match import Deferral
from fused_backend.graph.sizes import Size, is_one, same
from fused_backend.graph.trace import Step, Trace, Value
from fused_backend.patterns.contrastive.blocks import Product
from fused_backend.patterns.contrastive.follow import Loss
from fused_backend.patterns.contrastive.matrix import Matrix

# Classes for each feature. The projections inside a transformer, which are always read, widen up to
# 7 times. A vocabulary of 32,000 over 4096 features is 7.8 times wider.
_LEAST_WIDENING = 7.5


def is_only_returned(loss: Loss) -> bool:
    """Whether nothing but the graph's caller needs any of the logits in memory."""
    return bool(loss.escapes) and all(is_output(user) for _, user in loss.escapes)


def is_output(user: Value | Step) -> bool:
    return isinstance(user, Step) and user.node.op == "output"


def obstacle(trace: Trace, loss: Loss) -> str | None:
    """Why logits that are only returned cannot be deferred, if they cannot."""
    returned = [value for value, _ in loss.escapes]
    for value in returned:
        assert value.kept_by
        if not value.tracked:
            return "logits without a gradient are not deferred"
        if any(x.storage is value.storage and x is not value for x in value.kept_by.reads):
            return "a view of them is returned too"
        if not _is_head(loss.matrices[value]) or not _is_contiguous(value):
            return "only a scaled, biased or capped product is deferred, with its classes last"
    return next(filter(None, map(trace.why_not_deferred, returned)), None)


def deferrals(loss: Loss) -> list[Deferral]:
    found = []
    for value, _ in loss.escapes:
        matrix = loss.matrices[value]
        z = matrix.only
        operands = z.a.reshape(*matrix.row_shape, z.d), z.b, z.scalar.tensor, z.bias
        found.append(Deferral(value, operands, Formula(z.scalar.number, z.softcap, value.dtype)))
    return found


def is_like_a_head(z: Product) -> bool:
    """Whether a product with no loss in the graph may be one that the program never reads."""
    return not z.per_query and widens_like_a_head(z.n, z.d)


def widens_like_a_head(classes: Size, features: Size) -> bool:
    return size_hint(classes) >= _LEAST_WIDENING * size_hint(features)


def _is_head(matrix: Matrix) -> bool:
    z, *others = matrix.blocks
    if others or matrix.shifts or matrix.exponential or not isinstance(z, Product):
        return False
    is_plain = not (z.per_query or z.excluded or z.softcap_scale or z.needs_finite_scale)
    return is_plain and matrix.dim == len(matrix.shape) - 1


def _is_contiguous(value: Value) -> bool:
    dims = (dim for dim, size in enumerate(value.shape) if not is_one(size))
    return all(same(value.strides[dim], math.prod(value.shape[dim + 1 :])) for dim in dims)
