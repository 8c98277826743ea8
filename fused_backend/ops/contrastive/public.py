"""The public ops: their schemas, and what each is composed of.

The arguments that a composite does not name are fields of `Logits`. The dispatcher leaves out those
that have their defaults, so the schemas and `Logits` must agree on them.
"""

from typing import Any

import torch
from torch import Tensor

from fused_backend.ops._library import define_public, needs_grad
from fused_backend.ops._target import matmul_allows_tf32
from fused_backend.ops.contrastive import kernels, raw, reference
from fused_backend.ops.contrastive.autograd import (
    CrossEntropy,
    EarlyCrossEntropy,
    ExpSums,
    LogSumExp,
    exp_sums,
)
from fused_backend.ops.contrastive.checks import check_logits, check_triples
from fused_backend.ops.contrastive.logits import LOGITS_SCHEMA, Forward, Logits, Needs, Wanted


def _prepared(z: Logits, wanted: Wanted) -> tuple[Logits, Wanted, Needs]:
    """Checks a call, and adds what follows from the settings and from the gradients it needs."""
    check_logits(z, wanted)
    z = z._replace(tf32=matmul_allows_tf32())
    needs = Needs(*map(needs_grad, z.trainable))
    if kernels.keeps_expected(z, wanted, needs):
        wanted = wanted._replace(expected=True)
    return z, wanted, needs


def _or_empty(z: Logits, result: Tensor | None, dtype: torch.dtype | None = None) -> Tensor:
    return z.new(0, dtype=dtype) if result is None else result


def _logsumexp(
    *tensors: Any, columns: bool = False, argmax: bool = False, **numbers: Any
) -> tuple[Tensor, ...]:
    wanted = Wanted(columns=columns, argmax=argmax)
    z, wanted, needs = _prepared(Logits(*tensors, **numbers), wanted)
    out = LogSumExp.apply(wanted, needs, *z) if any(needs) else raw.forward(*z, *wanted)
    rows, of_columns, picked, best = out[:4]
    return rows, _or_empty(z, of_columns), _or_empty(z, picked), _or_empty(z, best, torch.int64)


def _exp_sums(*fields: Any, columns: bool, argmax: bool) -> tuple[Tensor, ...]:
    wanted = Wanted(columns=columns, argmax=argmax, maxima=True)
    z, wanted, needs = _prepared(Logits(*fields), wanted)
    if any(needs):
        *floats, best = ExpSums.apply(wanted, needs, *z)
    else:
        *floats, best = exp_sums(Forward(*raw.forward(*z, *wanted)))
    return *(_or_empty(z, x) for x in floats), _or_empty(z, best, torch.int64)


def _loss(z: Logits, wanted: Wanted) -> tuple[Tensor, Tensor]:
    """A cross-entropy, and the argmax."""
    z, wanted, needs = _prepared(z, wanted)
    if not any(needs):
        loss, _, _, best = raw.forward(*z, *wanted)[:4]
    elif kernels.forms_gradients_early(z, wanted, needs):
        loss, _, best = EarlyCrossEntropy.apply(wanted, needs, *z)
    else:
        loss, best = CrossEntropy.apply(wanted, needs, *z)
    return loss, _or_empty(z, best, torch.int64)


def _cross_entropy(
    *tensors: Any,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
    argmax: bool = False,
    **others: Any,
) -> tuple[Tensor, Tensor]:
    others.setdefault("ignore_index", -100)
    return _loss(Logits(*tensors, **others), Wanted(label_smoothing, reduction, argmax=argmax))


def _symmetric(
    a: Tensor,
    b: Tensor,
    scale: Tensor | None = None,
    *,
    factor: float = 1.0,
    reduction: str = "mean",
    argmax: bool = False,
) -> tuple[Tensor, Tensor]:
    if reduction not in ("mean", "sum"):
        raise ValueError(f"reduction must be 'mean' or 'sum', not {reduction!r}")
    diagonal = torch.arange(a.shape[0] if a.ndim else 0, device=a.device)
    z = Logits(a, b, diagonal, scale, factor=factor, ignore_index=-1)
    return _loss(z, Wanted(0.0, reduction, columns=True, argmax=argmax))


def _infonce(
    query: Tensor,
    positive: Tensor,
    negatives: Tensor,
    temperature: float,
    *,
    eps: float = 1e-12,
    positive_eps: float = 1e-8,
) -> Tensor:
    check_triples(query, positive, negatives)
    if temperature == 0:
        raise ValueError("temperature must not be zero")
    if not needs_grad(query, positive, negatives):
        return raw.infonce(query, positive, negatives, temperature, eps, positive_eps)
    own, a, b = reference.cosines(query, positive, negatives, eps, positive_eps)
    return reference.infonce_from(own / temperature, _logsumexp(a, b, factor=1 / temperature)[0])


similarity_logsumexp = define_public(
    "similarity_logsumexp(Tensor a, Tensor b, Tensor? labels=None, Tensor? scale=None,"
    " Tensor? bias=None, Tensor? excluded=None, *, float factor=1.0, float? softcap=None,"
    " int? ignore_index=None, bool columns=False, bool argmax=False)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    _logsumexp,
)

_CROSS_ENTROPY = (
    "Tensor a, Tensor b, Tensor labels, Tensor? scale=None, Tensor? bias=None,"
    " Tensor? excluded=None, *, float factor=1.0, float? softcap=None, int ignore_index=-100,"
    ' float label_smoothing=0.0, str reduction="mean", bool argmax=False'
)
similarity_cross_entropy = define_public(
    f"similarity_cross_entropy({_CROSS_ENTROPY}) -> (Tensor, Tensor)", _cross_entropy
)

# These two serve the backend alone. `ExpSums` and `Logits` describe them.
similarity_exp_sums = define_public(
    f"_similarity_exp_sums({LOGITS_SCHEMA}, *, bool columns, bool argmax)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    _exp_sums,
)
cross_entropy_with_changing_cap = define_public(
    f"_cross_entropy_with_changing_cap({_CROSS_ENTROPY}, Tensor? softcap_scale=None)"
    " -> (Tensor, Tensor)",
    _cross_entropy,
)

symmetric_cross_entropy = define_public(
    "symmetric_cross_entropy(Tensor a, Tensor b, Tensor? scale=None, *, float factor=1.0,"
    ' str reduction="mean", bool argmax=False) -> (Tensor, Tensor)',
    _symmetric,
)

infonce = define_public(
    "infonce(Tensor query, Tensor positive, Tensor negatives, float temperature, *,"
    " float eps=1e-12, float positive_eps=1e-8) -> Tensor",
    _infonce,
)
