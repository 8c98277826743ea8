"""Defers logits that the graph only returns, so that they are computed when they are first read."""

import math
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch

from fused_backend._torch import size_hint
from fused_backend.deferred.head import Formula
from fused_backend.graph.call import Call
from fused_backend.graph.match import Deferral
from fused_backend.graph.sizes import is_one, same
from fused_backend.graph.trace import Step, Trace, Value
from fused_backend.patterns.contrastive.evaluate import Evaluator
from fused_backend.patterns.contrastive.forms import Form, form_of
from fused_backend.patterns.contrastive.frames import Frame, Retry
from fused_backend.patterns.contrastive.losses import Loss
from fused_backend.patterns.contrastive.products import widens_like_a_head
from fused_backend.patterns.contrastive.terms import Refused, Score


def is_only_returned(loss: Loss) -> bool:
    """Whether nothing but the graph's caller needs any of the logits in memory."""
    return bool(loss.escapes) and all(is_output(user) for _, user in loss.escapes)


def is_output(user: Value | Step) -> bool:
    return isinstance(user, Step) and user.node.op == "output"


def obstacle(trace: Trace, loss: Loss) -> str | None:
    """Why logits that are only returned cannot be deferred, if they cannot."""
    returned = [value for value, _ in loss.escapes]
    for value in returned:
        assert value.escapes_at
        if not value.requires_grad:
            return "logits without a gradient are not deferred"
        if any(x.storage is value.storage and x is not value for x in value.escapes_at.reads):
            return "a view of them is returned too"
        if not head_of(loss, value) or not _is_contiguous(value):
            return "only a scaled, biased or capped product is deferred, with its classes last"
    return next(filter(None, map(trace.why_not_deferred, returned)), None)


def deferrals(loss: Loss) -> list[Deferral]:
    found = []
    for value, _ in loss.escapes:
        form = head_of(loss, value)
        assert form
        z, formula = form.score, Formula(form.scalar.number, form.softcap, value.dtype)
        hidden, bias = z.a.reshape(*value.shape[:-1], z.d), form.bias and form.bias.expand(z.n)
        found.append(Deferral(value, (hidden, z.b, form.scalar.tensor, bias), formula))
    return found


def is_like_a_head(z: Score) -> bool:
    """Whether a product is shaped like a model's head, whose logits the program may never read."""
    return not z.per_query and widens_like_a_head(z.n, z.d)


def head_of(loss: Loss, logits: Value) -> Form | None:
    """The logits' `Form`, if it is one that can be deferred."""
    with suppress(Refused, Retry):
        if logits.ndim and not is_one(logits.shape[-1]):
            term = loss.reducer.entries.term(logits, Frame.whole(logits, logits.ndim - 1))
            form = form_of(term, Evaluator(logits.device), partial(_joined, logits.dtype))
            if form and not (form.score.per_query or form.softcap_scale or form.needs_finite_scale):
                return form
    return None


def _joined(dtype: torch.dtype, *forms: Form) -> Form | None:
    """Merges a head and its low-rank adapter into one product of concatenated operands.

    `dtype` is the logits' dtype. The adapter's factor is multiplied into its operand, which must
    then stay within the range of the head's dtype.
    """
    adapter, head = sorted(forms, key=lambda x: size_hint(x.score.d))
    y, z = adapter.score, head.score
    if not adapter.is_plain or head.softcap or z.per_query or any(x.scalar.tensor for x in forms):
        return None
    if z.dtype not in (y.dtype, dtype):
        return None
    scaled = y.a * (adapter.scalar.number / head.scalar.number)
    a, b = (Call(torch.cat, [x, own.to(z.dtype)], 1) for x, own in ((z.a, scaled), (z.b, y.b)))
    return replace(head, score=replace(z, a=a, b=b, d=z.d + y.d))


def _is_contiguous(value: Value) -> bool:
    dims = (dim for dim, size in enumerate(value.shape) if not is_one(size))
    return all(same(value.strides[dim], math.prod(value.shape[dim + 1 :])) for dim in dims)
