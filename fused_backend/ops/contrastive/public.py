"""The public ops: their schemas, and what each is composed of."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_backend._torch import OpOverload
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


class _Call(NamedTuple):
    """A checked call, and the way it goes."""

    z: Logits
    wanted: Wanted
    needs: Needs
    early: bool

    @staticmethod
    def of(z: Logits, wanted: Wanted) -> "_Call":
        check_logits(z, wanted)
        z = z._replace(tf32=matmul_allows_tf32())
        needs = Needs(*map(needs_grad, z.trainable))
        early = kernels.forms_gradients_early(z, wanted, needs)
        if kernels.keeps_expected(z, wanted, needs):
            wanted = wanted._replace(expected=True)
        return _Call(z, wanted, needs, early)

    def through(self, function: type[torch.autograd.Function]) -> Any:
        """The rows' results first, and the argmax last."""
        if any(self.needs):
            return function.apply(self.wanted, self.needs, *self.z)
        return raw.forward(*self.z, *self.wanted)[:4]

    def or_empty(self, result: Tensor | None, dtype: torch.dtype | None = None) -> Tensor:
        return self.z.new(0, dtype=dtype) if result is None else result


def _logsumexp_call(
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
) -> _Call:
    z = Logits(a, b, labels, scale, bias, excluded, None, None, factor, softcap, ignore_index)
    return _Call.of(z, Wanted(columns=columns, argmax=argmax))


def _logsumexp(*args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    call = _logsumexp_call(*args, **kwargs)
    rows, columns, picked, best = call.through(LogSumExp)
    return rows, call.or_empty(columns), call.or_empty(picked), call.or_empty(best, torch.int64)


def _exp_sums_call(*fields: Any, columns: bool, argmax: bool) -> _Call:
    return _Call.of(Logits(*fields), Wanted(columns=columns, argmax=argmax, maxima=True))


def _exp_sums(*args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    call = _exp_sums_call(*args, **kwargs)
    if any(call.needs):
        *floats, best = call.through(ExpSums)
    else:
        *floats, best = exp_sums(Forward(*raw.forward(*call.z, *call.wanted)))
    return *map(call.or_empty, floats), call.or_empty(best, torch.int64)


def _cross_entropy_call(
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
    softcap_scale: Tensor | None = None,
) -> _Call:
    tensors = a, b, labels, scale, bias, excluded, None, softcap_scale
    z = Logits(*tensors, factor, softcap, ignore_index)
    return _Call.of(z, Wanted(label_smoothing, reduction, argmax=argmax))


def _symmetric_call(
    a: Tensor,
    b: Tensor,
    scale: Tensor | None = None,
    *,
    factor: float = 1.0,
    reduction: str = "mean",
    argmax: bool = False,
) -> _Call:
    if reduction not in ("mean", "sum"):
        raise ValueError(f"reduction must be 'mean' or 'sum', not {reduction!r}")
    diagonal = torch.arange(a.shape[0] if a.ndim else 0, device=a.device)
    z = Logits(a, b, diagonal, scale, factor=factor, ignore_index=-1)
    return _Call.of(z, Wanted(0.0, reduction, columns=True, argmax=argmax))


def _define_loss(schema: str, checked: Callable[..., _Call]) -> OpOverload:
    """An op that gives a cross-entropy and an argmax."""

    def composite(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        call = checked(*args, **kwargs)
        loss, *_, best = call.through(EarlyCrossEntropy if call.early else CrossEntropy)
        return loss, call.or_empty(best, torch.int64)

    return define_public(f"{schema} -> (Tensor, Tensor)", composite)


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
similarity_cross_entropy = _define_loss(
    f"similarity_cross_entropy({_CROSS_ENTROPY})", _cross_entropy_call
)

# These two serve the backend alone. `ExpSums` and `Logits` describe them.
similarity_exp_sums = define_public(
    f"_similarity_exp_sums({LOGITS_SCHEMA}, *, bool columns, bool argmax)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    _exp_sums,
)
cross_entropy_with_changing_cap = _define_loss(
    f"_cross_entropy_with_changing_cap({_CROSS_ENTROPY}, Tensor? softcap_scale=None)",
    _cross_entropy_call,
)

symmetric_cross_entropy = _define_loss(
    "symmetric_cross_entropy(Tensor a, Tensor b, Tensor? scale=None, *, float factor=1.0,"
    ' str reduction="mean", bool argmax=False)',
    _symmetric_call,
)

infonce = define_public(
    "infonce(Tensor query, Tensor positive, Tensor negatives, float temperature, *,"
    " float eps=1e-12, float positive_eps=1e-8) -> Tensor",
    _infonce,
)
