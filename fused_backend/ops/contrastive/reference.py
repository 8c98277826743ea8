"""The passes in plain PyTorch. They are the CPU kernels, and a GPU uses them in a few edge
cases.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_backend.ops._checks import arithmetic_dtype
from fused_backend.ops.contrastive.logits import (
    Forward,
    Logits,
    Needs,
    Results,
    Saved,
    Upstream,
    Wanted,
    empty_forward,
    stored_gradient_dtype,
)

_BLOCK_LOGITS = 2**24
_INF = float("inf")


def forward(z: Logits, wanted: Wanted) -> Forward:
    _check_labels(z)
    out = empty_forward(z, wanted)
    if wanted.expected:
        out = out._replace(expected=expected(z))
    unreduced = z.new(z.m) if wanted.reduced else out.rows
    column_state = _softmax_state(z.new(0, z.n), 0)
    for rows, block in _blocks(z):
        logits = _exclude(block, _capped(block), -_INF)
        finite_max, total = _softmax_state(logits, 1)
        picked = logits.where(_one_hot(block, block.labels, z.ignore_index), 0).sum(1)
        if wanted.smoothing is None:
            unreduced[rows] = finite_max if wanted.maxima else finite_max + total.log()
        else:
            total = total.where(total < _INF, torch.nan)  # log_softmax, unlike logsumexp
            loss = finite_max - picked + total.log()
            if wanted.smoothing:
                uniform = (finite_max[:, None] - logits).mean(1) + total.log()
                loss = (1 - wanted.smoothing) * loss + wanted.smoothing * uniform
            unreduced[rows] = loss.where(block.counted, 0)
        out.row_state[rows] = torch.stack([finite_max, total, picked], 1)
        if out.picked is not None:
            out.picked[rows] = picked
        if out.argmax is not None:
            out.argmax[rows] = logits.argmax(1)
        if wanted.columns:
            column_state = _merge(column_state, _softmax_state(logits, 0))
    if wanted.symmetric:
        finite_max, total = (
            column_state[0],
            column_state[1].where(column_state[1] < _INF, torch.nan),
        )
        unreduced += finite_max - out.row_state[:, 2] + total.log()
        column_state = finite_max, total
    if out.columns is not None and out.column_state is not None:
        finite_max, total = column_state
        out.columns.copy_(finite_max if wanted.maxima else finite_max + total.log())
        out.column_state.copy_(torch.stack(column_state, 1))
    if (
        out.mean_factor is not None
    ):  # as in eager, a mean over no rows is NaN, and its gradients are zero
        count = (
            z.counted.sum().to(out.rows.dtype) if wanted.reduction == "mean" else z.new().fill_(1)
        )
        out.rows.copy_(unreduced.sum() / count)
        out.mean_factor.copy_(1 / count.clamp(min=1))
    return out


def expected(z: Logits) -> Tensor:
    """softmax(z) @ b without the label's term, which is `Saved.expected`."""
    out = z.new(z.m, z.d)
    with torch.autocast(z.a.device.type, enabled=False):
        for rows, block in _blocks(z):
            weights = _exclude(block, _capped(block), -_INF).softmax(1)
            is_label = _one_hot(block, block.labels, z.ignore_index)
            out[rows] = weights.masked_fill(is_label, 0) @ block.b
    return out


def backward(z: Logits, wanted: Wanted, saved: Saved, upstream: Upstream, needs: Needs) -> Results:
    """The gradients of `z.trainable` in the results' dtype; None where none is needed."""
    totals = None
    if wanted.smoothing is not None and upstream.rows is not None:
        losses = (upstream.rows * (1 if saved.mean_factor is None else saved.mean_factor)).where(
            z.counted, 0
        )
        upstream = Upstream(losses, picked=losses * (wanted.smoothing - 1))
        if wanted.symmetric:
            upstream = Upstream(losses, losses, -2 * losses)
        totals = losses * -wanted.smoothing / z.n if wanted.smoothing else None
    da, db = z.new(*z.a.shape).zero_(), z.new(*z.b.shape if needs.b else (0,)).zero_()
    dscale, dbias = z.new().zero_(), z.new(z.n).zero_()
    for rows, block in _blocks(z):
        capped = _capped(block)
        dz = torch.zeros_like(capped)
        if upstream.rows is not None:
            finite_max, total = saved.rows[rows, :1], saved.rows[rows, 1:2]
            dz += (capped - finite_max).exp() / total * upstream.rows[rows, None]
        if upstream.columns is not None and saved.columns is not None:
            finite_max, total = saved.columns.unbind(1)
            dz += (capped - finite_max).exp() / total * upstream.columns
        if upstream.picked is not None:
            dz += upstream.picked[rows, None].where(
                _one_hot(block, block.labels, z.ignore_index), 0
            )
        if totals is not None:
            dz += totals[rows, None]
        dz = _exclude(block, dz, 0)
        if z.softcap is not None:
            dz *= 1 - (capped / _cap(z)) ** 2
        dbias += dz.sum(0)
        da[rows] = (dz[:, None] @ block.b)[:, 0] if z.per_query else dz @ block.b
        dscale += z.factor * (da[rows] * block.a).sum()
        if needs.b and z.per_query:
            db[rows] = dz[:, :, None] * block.a[:, None]
        elif needs.b:
            db += dz.T @ block.a
    gradients = _scaled(z, da), _scaled(z, db), dscale, dbias
    return [g if needed else None for g, needed in zip(gradients, needs, strict=True)]


def loss_and_gradients(z: Logits, wanted: Wanted, needs: Needs, b_scale: Tensor | None) -> Results:
    """Returns the loss, the argmax, `mean_factor`, and the gradients of the sum of the losses.

    With a `b_scale`, the gradient of b is multiplied by it, and has the dtype of b.
    """
    out, ones = forward(z, wanted), Upstream(z.new(z.m).fill_(1))
    da, db, *others = backward(z, wanted, out.saved._replace(mean_factor=None), ones, needs)
    da, db = (None if g is None else g.to(stored_gradient_dtype(z)) for g in (da, db))
    if db is not None and b_scale is not None:
        db = (db * b_scale).to(z.b.dtype)
    return [out.rows, out.argmax, out.mean_factor, da, db, *others]


def rescale(gradient: Tensor, upstream: Tensor, mean_factor: Tensor, dtype: torch.dtype) -> Tensor:
    return scaled_gradient(gradient.contiguous(), upstream * mean_factor).to(dtype)


def scaled_gradient(gradient: Tensor, factor: Tensor) -> Tensor:
    """`gradient * factor`, in which a zero stays zero even if the factor is not finite.

    A sum of losses that is divided by a count of zero has such a factor. Eager's gradients are then
    zero, since its masks, such as those of ignored labels, block the factor before it is used.
    """
    stays_zero = (gradient == 0) & ~factor.isfinite()
    return (gradient.to(factor.dtype) * factor).masked_fill(stays_zero, 0)


def cosines(
    query: Tensor, positive: Tensor, negatives: Tensor, eps: float, positive_eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """InfoNCE's positive similarities, and the normalised queries and negatives."""
    wide = arithmetic_dtype(query.dtype)
    own = F.cosine_similarity(query.to(wide), positive.to(wide), dim=1, eps=positive_eps)
    a, b = (F.normalize(t.to(wide), dim=1, eps=eps).to(t.dtype) for t in (query, negatives))
    return own, a, b


def infonce_from(own: Tensor, others: Tensor) -> Tensor:
    """The loss, given the positive logits and the logsumexp of the negative ones."""
    return (torch.logaddexp(own, others) - own).mean()


def infonce(
    query: Tensor,
    positive: Tensor,
    negatives: Tensor,
    temperature: float,
    eps: float,
    positive_eps: float,
) -> Tensor:
    own, a, b = cosines(query, positive, negatives, eps, positive_eps)
    others = forward(Logits(a, b, factor=1 / temperature), Wanted()).rows
    return infonce_from(own / temperature, others)


def _blocks(z: Logits) -> Iterator[tuple[slice, Logits]]:
    """Yields blocks of rows, with the operands converted to float32 (float64 is left as it is)."""
    wide = arithmetic_dtype(z.a.dtype)
    # The copies are contiguous, so that backward computes the same bits as forward even if a
    # saved-tensor hook has changed the operands' layout.
    a, b = (x.to(wide, copy=True, memory_format=torch.contiguous_format) for x in (z.a, z.b))
    step = max(1, _BLOCK_LOGITS // max(z.n, 1))
    for start in range(0, z.m, step):
        rows = slice(start, start + step)
        labels, excluded = (None if t is None else t[rows] for t in (z.labels, z.excluded))
        own_b = b[rows] if z.per_query else b
        yield rows, z._replace(a=a[rows], b=own_b, labels=labels, excluded=excluded)


def _scaled(z: Logits, values: Tensor) -> Tensor:
    """As in the kernels, `factor * scale` is formed in float64, where it cannot overflow."""
    if z.scale is None:
        return values * z.factor
    return (values.double() * (z.factor * z.scale.double())).to(values.dtype)


def _capped(z: Logits) -> Tensor:
    logits = _scaled(z, (z.b @ z.a[:, :, None])[..., 0] if z.per_query else z.a @ z.b.T)
    if z.bias is not None:
        logits += z.bias.to(logits.dtype)
    return logits if z.softcap is None else _cap(z) * (logits / _cap(z)).tanh()


def _cap(z: Logits) -> Tensor | float:
    assert z.softcap is not None
    return z.softcap if z.softcap_scale is None else z.softcap * z.softcap_scale


def _one_hot(z: Logits, index: Tensor | None, ignored: int | None = None) -> Tensor:
    if index is None:
        return z.new(z.m, z.n, dtype=torch.bool).zero_()
    if ignored is not None:
        index = index.masked_fill(index == ignored, -1)
    return index[:, None] == torch.arange(z.n, device=index.device)


def _exclude(z: Logits, values: Tensor, fill: float) -> Tensor:
    return values if z.excluded is None else values.masked_fill(_one_hot(z, z.excluded), fill)


def _softmax_state(logits: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """The maximum along `dim`, and the sum of exp(logits - maximum).

    The maximum is clamped to a finite value, so that -inf minus -inf cannot arise.
    """
    limits = torch.finfo(logits.dtype)
    if logits.shape[dim]:
        finite_max = logits.amax(dim).clamp(limits.min, limits.max)
    else:
        finite_max = logits.new_full((logits.shape[1 - dim],), limits.min)
    return finite_max, (logits - finite_max.unsqueeze(dim)).exp().sum(dim)


def _merge(*states: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    maxima, totals = (torch.stack(parts) for parts in zip(*states, strict=True))
    finite_max = maxima.amax(0)
    return finite_max, (totals * (maxima - finite_max).exp()).sum(0)


def _check_labels(z: Logits) -> None:
    if z.labels is None:
        return
    wrong = (z.labels < 0) | (z.labels >= z.n)
    if z.ignore_index is not None:
        wrong &= z.labels != z.ignore_index
    if z.labels.is_cuda:
        z.new(1).index_select(0, wrong.long())  # a device-side assertion, with no synchronisation
    elif wrong.any():
        raise IndexError(f"Target {int(z.labels[wrong][0])} in labels is out of bounds.")
