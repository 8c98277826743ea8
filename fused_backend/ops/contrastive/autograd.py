"""How gradients flow through the raw ops."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_backend._torch import backward_keeps_graph
from fused_backend.ops._autograd import first_order_only
from fused_backend.ops.contrastive import kernels, raw
from fused_backend.ops.contrastive.logits import (
    TENSOR_FIELDS,
    Forward,
    Logits,
    Needs,
    Results,
    Saved,
    Upstream,
    Wanted,
)
from fused_backend.ops.contrastive.padding import with_rounded_rows
from fused_backend.ops.contrastive.reference import scaled_gradient


class LogSumExp(torch.autograd.Function):
    """The logsumexp of the logits, or their cross-entropy if `Wanted.smoothing` is set.

    `apply` takes a `Wanted`, a `Needs`, and then the fields of `Logits`.
    """

    @staticmethod
    def forward(ctx: Any, wanted: Wanted, needs: Needs, *fields: Any) -> Results:
        out = _forward(ctx, Logits(*fields), wanted, needs)
        return out.rows, out.columns, out.picked, out.argmax

    @staticmethod
    @first_order_only
    def backward(ctx: Any, *grads: Tensor | None) -> Results:
        if all(grad is None for grad in grads):
            return _in_order([None] * 4)
        return _backward(ctx, *_unpacked(ctx), Upstream(*grads[:3]))


class ExpSums(torch.autograd.Function):
    """`LogSumExp` before its log is taken, so that blocks can be merged and logits cancel exactly.

    It returns the row maxima, the rows' sums of `exp(z - maximum)`, the same two for the columns,
    the picked logits, and the argmax. The maxima are not differentiable. A row that is all -inf has
    a sum of 0 and a gradient of 0.
    """

    @staticmethod
    def forward(ctx: Any, wanted: Wanted, needs: Needs, *fields: Any) -> Results:
        out = _forward(ctx, Logits(*fields), wanted, needs)
        ctx.mark_non_differentiable(*(x for x in (out.rows, out.columns) if x is not None))
        return exp_sums(out)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, *grads: Tensor | None) -> Results:
        z, saved = _unpacked(ctx)
        rows, for_rows = _as_logsumexp(saved.rows, grads[1])
        columns, for_columns = _as_logsumexp(saved.columns, grads[3])
        if (expected := saved.expected) is not None:
            expected = expected.masked_fill(saved.rows[:, 1:2] == 0, 0)
        upstream = Upstream(for_rows, for_columns, grads[4])
        return _backward(ctx, z, Saved(rows, columns, expected, None), upstream)


def exp_sums(out: Forward) -> Results:
    """The results of `ExpSums`, from a forward pass that was asked for maxima."""
    row_sums, column_sums = (
        None if state is None else state[:, 1].clone()
        for state in (out.row_state, out.column_state)
    )
    return out.rows, row_sums, out.columns, column_sums, out.picked, out.argmax


def _as_logsumexp(state: Any, grad: Tensor | None) -> tuple[Any, Tensor | None]:
    """Converts the gradient of a sum of exponentials for the backward pass of a logsumexp.

    Returns a saved state and an upstream gradient for which dz is `grad * exp(z - maximum)`. That
    backward pass divides by the sum, so this multiplies by it. A sum of 0 or infinity would not
    cancel, and is replaced by 1.
    """
    if grad is None:
        return state, None
    sums = state[:, 1:2]
    sums = sums.masked_fill((sums == 0) | sums.isinf(), 1)
    return torch.cat([state[:, :1], sums, state[:, 2:]], 1), grad * sums[:, 0]


class CrossEntropyWithGradients(torch.autograd.Function):
    """A cross-entropy, reduced to a mean or sum, whose gradients are formed during forward.

    Forward assumes an upstream gradient of 1, and backward multiplies by the real one. The
    gradients cannot overflow before that, so any loss scale is safe.

    It returns the loss, `mean_factor` and the argmax. `mean_factor` is an output because
    `first_order_only` requires that an output be among the saved tensors.
    """

    @staticmethod
    def forward(ctx: Any, wanted: Wanted, needs: Needs, *fields: Any) -> Results:
        z = Logits(*fields)
        padded = z if wanted.columns else with_rounded_rows(z)
        b_scale = safe_scale(z) if kernels.scales_b(z, wanted, needs) else None
        options = wanted.reduction, wanted.columns, wanted.argmax, needs, b_scale
        loss, best, mean_factor, da, *others = raw.loss_and_gradients(*padded, *options)
        if padded is not z:
            best, da = (None if x is None else x.narrow(0, 0, z.m) for x in (best, da))
        ctx.save_for_backward(mean_factor, b_scale, da, *others)
        ctx.dtypes = [None if t is None else t.dtype for t in z.trainable]
        ctx.set_materialize_grads(False)
        return loss, mean_factor, best

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor | None, *_: None) -> Results:
        if grad is None:
            return _in_order([None] * 4)
        mean_factor, b_scale, *gradients = ctx.saved_tensors
        factors = (
            mean_factor,
            mean_factor if b_scale is None else mean_factor / b_scale,
            mean_factor,
            mean_factor,
        )
        each = zip(gradients, factors, ctx.dtypes, strict=True)
        return _in_order([None if g is None else rescaled(g, grad, x, to) for g, x, to in each])


def safe_scale(z: Logits) -> Tensor:
    """The largest power of two that can scale the gradient of b without overflowing float16.

    No entry of dz exceeds 1 in magnitude, so the sum of magnitudes in a column of `a` bounds that
    column of the gradient, and its partial sums. Entries down to 2^-28 of the largest bound keep
    all their bits. Infinities and NaNs in `a` are left out, since they make the gradients that they
    reach non-finite anyway.
    """
    sums = z.a.abs().nan_to_num(0, 0).sum(0, dtype=torch.float32)
    bound = F.pad(sums, (0, 1)).amax() * (
        z.factor if z.scale is None else z.factor * z.scale.float()
    )
    return (15 - bound.abs().log2().ceil()).nan_to_num().clamp(-64, 64).exp2()


def rescaled(gradient: Tensor, upstream: Tensor, mean_factor: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns the `scaled_gradient` for the factor `upstream * mean_factor`, in `dtype`.

    While tracing, this uses torch ops, which a compiler fuses with what follows. Run eagerly, those
    would allocate a float32 copy, so a matrix goes to rescale.cu instead.
    """
    is_traced = type(gradient) is not Tensor
    if is_traced or gradient.ndim < 2:
        return scaled_gradient(gradient, upstream * mean_factor).to(dtype)
    fits_in_place = gradient.is_cuda and gradient.dtype == dtype and gradient.is_contiguous()
    if fits_in_place and not backward_keeps_graph():
        raw.rescale_in_place(gradient, upstream, mean_factor)
        return gradient.detach()
    return raw.rescale(gradient, upstream, mean_factor, dtype)


def _forward(ctx: Any, z: Logits, wanted: Wanted, needs: Needs) -> Forward:
    out = Forward(*raw.forward(*z, *wanted))
    ctx.save_for_backward(*z[:TENSOR_FIELDS], *out.saved)
    ctx.set_materialize_grads(False)
    ctx.numbers, ctx.wanted, ctx.needs = z[TENSOR_FIELDS:], wanted, needs
    return out


def _unpacked(ctx: Any) -> tuple[Logits, Saved]:
    tensors = ctx.saved_tensors
    return Logits(*tensors[:TENSOR_FIELDS], *ctx.numbers), Saved(*tensors[TENSOR_FIELDS:])


def _backward(ctx: Any, z: Logits, saved: Saved, upstream: Upstream) -> Results:
    wanted = ctx.wanted
    # If only `a` requires grad and there are no labels, use torch ops, which a compiler can fuse.
    is_plain = z.labels is None and not any(ctx.needs[1:])
    if is_plain and saved.expected is not None and upstream.rows is not None:
        weights = upstream.rows * (z.factor if z.scale is None else z.factor * z.scale.float())
        return _in_order([(saved.expected * weights[:, None]).to(z.a.dtype), None, None, None])
    options = wanted.smoothing, wanted.reduction, wanted.columns
    return _in_order(raw.backward(*z, *options, *saved, *upstream, ctx.needs))


def _in_order(gradients: Results) -> Results:
    """Orders the gradients of (a, b, scale, bias) as one entry for each argument of `apply`."""
    a, b, scale, bias = gradients
    by_name = {"a": a, "b": b, "scale": scale, "bias": bias}
    return None, None, *map(by_name.get, Logits._fields)
