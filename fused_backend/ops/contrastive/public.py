"""The three public ops: their schemas, and what each is composed of."""

from torch import Tensor

from fused_backend.ops._library import define_public, needs_grad
from fused_backend.ops.contrastive import raw, reference
from fused_backend.ops.contrastive.autograd import CrossEntropy, LogSumExp, counted
from fused_backend.ops.contrastive.logits import (
    Logits,
    Needs,
    Wanted,
    check_logits,
    check_triples,
)


def _needs(z: Logits) -> Needs:
    return Needs(*map(needs_grad, z.trainable))


def _logsumexp(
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
) -> tuple[Tensor, ...]:
    z = Logits(a, b, labels, scale, bias, excluded, factor, softcap, ignore_index)
    wanted = Wanted(columns=columns, argmax=argmax)
    check_logits(z, wanted)
    return LogSumExp.apply(wanted, _needs(z), *z)


def _cross_entropy(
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
    z = Logits(a, b, labels, scale, bias, excluded, factor, softcap, ignore_index)
    wanted = Wanted(smoothing=label_smoothing, argmax=argmax)
    check_logits(z, wanted)
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    losses, best = CrossEntropy.apply(wanted, _needs(z), *z)
    if reduction == "none":
        return losses, best
    return losses.sum() / counted(z).sum() if reduction == "mean" else losses.sum(), best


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
    kernels=lambda *args, **kwargs: [],
)

similarity_cross_entropy = define_public(
    "similarity_cross_entropy(Tensor a, Tensor b, Tensor labels, Tensor? scale=None,"
    " Tensor? bias=None, Tensor? excluded=None, *, float factor=1.0, float? softcap=None,"
    ' int ignore_index=-100, float label_smoothing=0.0, str reduction="mean", bool argmax=False)'
    " -> (Tensor, Tensor)",
    _cross_entropy,
    kernels=lambda *args, **kwargs: [],
)

infonce = define_public(
    "infonce(Tensor query, Tensor positive, Tensor negatives, float temperature, *,"
    " float eps=1e-12, float positive_eps=1e-8) -> Tensor",
    _infonce,
    kernels=lambda *args, **kwargs: [],
)
