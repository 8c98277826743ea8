"""How gradients flow through the raw ops."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fused_backend.ops.contrastive import raw
from fused_backend.ops.contrastive.logits import (
    TENSOR_FIELDS,
    Forward,
    Logits,
    Needs,
    Upstream,
    Wanted,
)

Gradients = tuple[Tensor | None, ...]


class LogSumExp(torch.autograd.Function):
    """Takes `Wanted`, `Needs`, then the fields of `Logits`."""

    @staticmethod
    def forward(ctx: Any, wanted: Wanted, needs: Needs, *fields: Any) -> tuple[Tensor, ...]:
        z = Logits(*fields)
        out = _forward(ctx, z, wanted, needs)
        absent = [out.columns] * (not wanted.columns) + [out.picked] * (z.labels is None)
        ctx.mark_non_differentiable(out.argmax, *absent)
        return out.rows, out.columns, out.picked, out.argmax

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> Gradients:
        return _backward(ctx, Upstream(*grads[:3]))


class CrossEntropy(torch.autograd.Function):
    """Takes what `LogSumExp` does, and gives the loss and the argmax."""

    @staticmethod
    def forward(ctx: Any, wanted: Wanted, needs: Needs, *fields: Any) -> tuple[Tensor, Tensor]:
        out = _forward(ctx, Logits(*fields), wanted, needs)
        ctx.mark_non_differentiable(out.argmax)
        return out.rows, out.argmax

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor | None, _: None) -> Gradients:
        return _backward(ctx, Upstream(grad))


class EarlyCrossEntropy(torch.autograd.Function):
    """A reduced `CrossEntropy`, whose gradients forward forms as if the upstream one were 1.

    They stay in float32 until that one arrives, so they are rounded once, under any loss scale.
    """

    @staticmethod
    def forward(ctx: Any, wanted: Wanted, needs: Needs, *fields: Any) -> tuple[Tensor, Tensor]:
        z = Logits(*fields)
        loss, best, *saved = raw.early(*z, wanted.reduction, wanted.argmax, needs)
        ctx.save_for_backward(*saved)
        ctx.mark_non_differentiable(best)
        ctx.needs, ctx.dtypes = needs, [z.a.dtype if t is None else t.dtype for t in z.trainable]
        return loss, best

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> Gradients:
        share, *gradients = ctx.saved_tensors
        triples = zip(gradients, ctx.dtypes, ctx.needs, strict=True)
        scaled = (_rescale(g, grad, share, to) if needed else None for g, to, needed in triples)
        return _in_order(tuple(scaled), ctx.needs)


def _rescale(gradient: Tensor, upstream: Tensor, share: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype == torch.bfloat16:  # with no float32 product in between, which may take gigabytes
        return raw.rescale(gradient, upstream, share)
    return (gradient * (upstream * share)).to(dtype)


def _forward(ctx: Any, z: Logits, wanted: Wanted, needs: Needs) -> Forward:
    out = Forward(*raw.forward(*z, *wanted))
    ctx.save_for_backward(*z[:TENSOR_FIELDS], *out.saved)
    ctx.set_materialize_grads(False)
    ctx.numbers, ctx.wanted, ctx.needs = z[TENSOR_FIELDS:], wanted, needs
    return out


def _backward(ctx: Any, upstream: Upstream) -> Gradients:
    tensors, wanted = ctx.saved_tensors, ctx.wanted
    z, saved = Logits(*tensors[:TENSOR_FIELDS], *ctx.numbers), tensors[TENSOR_FIELDS:]
    columns = upstream.columns if wanted.columns else None
    picked = None if z.labels is None else upstream.picked
    options = wanted.smoothing, wanted.reduction, wanted.columns
    gradients = raw.backward(*z, *options, *saved, upstream.rows, columns, picked, ctx.needs)
    return _in_order(gradients, ctx.needs)


def _in_order(gradients: Gradients, needs: Needs) -> Gradients:
    """One entry for each argument of `apply`."""
    a, b, scale, bias = (g if needed else None for g, needed in zip(gradients, needs, strict=True))
    return None, None, a, b, None, scale, bias, None, None, None, None
