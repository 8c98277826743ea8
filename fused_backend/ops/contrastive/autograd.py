"""How gradients flow through the raw ops."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fused_backend.ops.contrastive import raw
from fused_backend.ops.contrastive.logits import Forward, Logits, Needs, Saved, Upstream, Wanted

Gradients = tuple[Tensor | None, ...]
_TENSORS = 6  # the leading fields of Logits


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
        z, saved = _restore(ctx)
        rows, columns, picked, _ = grads
        upstream = Upstream(
            rows, columns if ctx.wanted.columns else None, None if z.labels is None else picked
        )
        return _in_order(raw.backward(*z, *saved, *upstream, ctx.needs), ctx.needs)


class CrossEntropy(torch.autograd.Function):
    """Takes what `LogSumExp` does, and gives the loss of each row."""

    @staticmethod
    def forward(ctx: Any, wanted: Wanted, needs: Needs, *fields: Any) -> tuple[Tensor, Tensor]:
        out = _forward(ctx, Logits(*fields), wanted, needs)
        ctx.mark_non_differentiable(out.argmax)
        return out.rows, out.argmax

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor | None, _: None) -> Gradients:
        z, saved = _restore(ctx)
        upstream = Upstream()
        if grad is not None:
            smoothing = ctx.wanted.smoothing
            grad = grad.where(z.counted, 0)
            totals = grad * -smoothing / z.n if smoothing else None
            upstream = Upstream(rows=grad, picked=grad * (smoothing - 1), totals=totals)
        return _in_order(raw.backward(*z, *saved, *upstream, ctx.needs), ctx.needs)


class EarlyCrossEntropy(torch.autograd.Function):
    """The sum of `CrossEntropy`, whose gradients forward forms as if the upstream one were 1.

    They stay in float32 until that one arrives, so they are rounded once, under any loss scale.
    """

    @staticmethod
    def forward(ctx: Any, wanted: Wanted, needs: Needs, *fields: Any) -> tuple[Tensor, Tensor]:
        z = Logits(*fields)
        losses, best, *gradients = raw.early(*z, wanted.argmax, needs)
        ctx.save_for_backward(*gradients)
        ctx.mark_non_differentiable(best)
        ctx.needs, ctx.dtypes = needs, [z.a.dtype if t is None else t.dtype for t in z.trainable]
        return losses.sum(), best

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> Gradients:
        pairs = zip(ctx.saved_tensors, ctx.dtypes, strict=True)
        return _in_order(tuple((g * grad).to(dtype) for g, dtype in pairs), ctx.needs)


def _forward(ctx: Any, z: Logits, wanted: Wanted, needs: Needs) -> Forward:
    out = Forward(*raw.forward(*z, *wanted))
    ctx.save_for_backward(*z[:_TENSORS], *out.saved)
    ctx.set_materialize_grads(False)
    ctx.numbers, ctx.wanted, ctx.needs = z[_TENSORS:], wanted, needs
    return out


def _restore(ctx: Any) -> tuple[Logits, Saved]:
    tensors = ctx.saved_tensors
    return Logits(*tensors[:_TENSORS], *ctx.numbers), Saved(*tensors[_TENSORS:])


def _in_order(gradients: Gradients, needs: Needs) -> Gradients:
    """One entry for each argument of `apply`."""
    a, b, scale, bias = (g if needed else None for g, needed in zip(gradients, needs, strict=True))
    return None, None, a, b, None, scale, bias, None, None, None, None
