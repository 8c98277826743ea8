"""The public ops, and what each is composed of."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fused_backend.ops._autograd import needs_grad
from fused_backend.ops._library import define_public, public_op
from fused_backend.ops._target import matmul_allows_tf32
from fused_backend.ops.contrastive import kernels, raw, reference
from fused_backend.ops.contrastive.autograd import (
    CrossEntropyWithGradients,
    ExpSums,
    LogSumExp,
    exp_sums,
)
from fused_backend.ops.contrastive.checks import check_logits, check_triples
from fused_backend.ops.contrastive.logits import LOGITS_SCHEMA, Forward, Logits, Needs, Wanted


def _prepared(z: Logits, wanted: Wanted) -> tuple[Logits, Wanted, Needs]:
    """Checks a call, reads the TF32 setting, and finds which inputs require grad.

    It also decides whether forward saves softmax(z) @ b for backward.
    """
    check_logits(z, wanted)
    z = z._replace(tf32=matmul_allows_tf32())
    needs = Needs(*map(needs_grad, z.trainable))
    if kernels.saves_expected(z, wanted, needs):
        wanted = wanted._replace(expected=True)
    return z, wanted, needs


def _softmax(z: Logits, wanted: Wanted, needs: Needs) -> Sequence[Any]:
    return LogSumExp.apply(wanted, needs, *z) if any(needs) else raw.forward(*z, *wanted)[:4]


def _or_empty(z: Logits, result: Tensor | None, dtype: torch.dtype | None = None) -> Tensor:
    return z.new(0, dtype=dtype) if result is None else result


@public_op
def similarity_logsumexp(
    a: Tensor,
    b: Tensor,
    labels: Tensor | None = None,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    excluded: Tensor | None = None,
    *,
    factor: float = 1.0,
    softcap: float | None = None,
    ignore_index: int | None = None,
    columns: bool = False,
    argmax: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`z.logsumexp(1)`, `z.logsumexp(0)`, `z[i, labels[i]]` and `z.argmax(1)`.

    The last three are empty without `columns`, `labels` and `argmax`. The picked logit of a label
    that equals `ignore_index` is 0.
    """
    z = Logits(a, b, labels, scale, bias, excluded, None, factor, softcap, ignore_index)
    wanted = Wanted(columns=columns, argmax=argmax)
    rows, of_columns, picked, best = _softmax(*_prepared(z, wanted))
    return rows, _or_empty(z, of_columns), _or_empty(z, picked), _or_empty(z, best, torch.int64)


def _exp_sums(z: Logits, columns: bool, argmax: bool) -> tuple[Tensor, ...]:
    z, wanted, needs = _prepared(z, Wanted(columns=columns, argmax=argmax, maxima=True))
    if any(needs):
        *floats, best = ExpSums.apply(wanted, needs, *z)
    else:
        *floats, best = exp_sums(Forward(*raw.forward(*z, *wanted)))
    return *(_or_empty(z, x) for x in floats), _or_empty(z, best, torch.int64)


def _loss(z: Logits, wanted: Wanted) -> tuple[Tensor, Tensor]:
    """A cross-entropy, and the argmax."""
    z, wanted, needs = _prepared(z, wanted)
    if any(needs) and kernels.forms_gradients_in_forward(z, wanted, needs):
        loss, _, best = CrossEntropyWithGradients.apply(wanted, needs, *z)
    else:
        loss, _, _, best = _softmax(z, wanted, needs)
    return loss, _or_empty(z, best, torch.int64)


@public_op
def similarity_cross_entropy(
    a: Tensor,
    b: Tensor,
    labels: Tensor,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    excluded: Tensor | None = None,
    *,
    factor: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
    argmax: bool = False,
) -> tuple[Tensor, Tensor]:
    """`F.cross_entropy(z, labels, ...)`, and `z.argmax(1)` (empty without `argmax`)."""
    z = Logits(a, b, labels, scale, bias, excluded, None, factor, softcap, ignore_index)
    return _loss(z, Wanted(label_smoothing, reduction, argmax=argmax))


@public_op
def symmetric_cross_entropy(
    a: Tensor,
    b: Tensor,
    scale: Tensor | None = None,
    *,
    factor: float = 1.0,
    reduction: str = "mean",
    argmax: bool = False,
) -> tuple[Tensor, Tensor]:
    """CLIP's `F.cross_entropy(z, arange) + F.cross_entropy(z.T, arange)`, and `z.argmax(1)`.

    `b` has the shape of `a`. `reduction` is "mean" or "sum". The argmax is empty without `argmax`.
    """
    if reduction not in ("mean", "sum"):
        raise ValueError(f"reduction must be 'mean' or 'sum', not {reduction!r}")
    diagonal = torch.arange(a.shape[0] if a.ndim else 0, device=a.device)
    z = Logits(a, b, diagonal, scale, factor=factor, ignore_index=-1)
    return _loss(z, Wanted(0.0, reduction, columns=True, argmax=argmax))


@public_op
def infonce(
    query: Tensor,
    positive: Tensor,
    negatives: Tensor,
    temperature: float,
    *,
    eps: float = 1e-12,
    positive_eps: float = 1e-8,
) -> Tensor:
    """The mean InfoNCE loss of [B, D] queries and positives against [N, D] shared negatives.

    Similarities are cosines: the positive one as `F.cosine_similarity` has it with `positive_eps`,
    the others as products of `F.normalize` with `eps`.
    """
    check_triples(query, positive, negatives)
    if temperature == 0:
        raise ValueError("temperature must not be zero")
    if not needs_grad(query, positive, negatives):
        return raw.infonce(query, positive, negatives, temperature, eps, positive_eps)
    own, a, b = reference.cosines(query, positive, negatives, eps, positive_eps)
    others = similarity_logsumexp(a, b, factor=1 / temperature)[0]
    return reference.infonce_from(own / temperature, others)


# Only the backend calls these two ops. Their first arguments are the fields of `Logits`.
define_public(
    f"_similarity_exp_sums({LOGITS_SCHEMA}, bool columns, bool argmax)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    lambda *args: _exp_sums(Logits(*args[:-2]), *args[-2:]),
)
define_public(
    f"_cross_entropy_with_changing_cap({LOGITS_SCHEMA}, float smoothing, str reduction,"
    " bool argmax) -> (Tensor, Tensor)",
    lambda *args: _loss(Logits(*args[:-3]), Wanted(args[-3], args[-2], argmax=args[-1])),
)
