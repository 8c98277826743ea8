"""Softmax losses over the products of two sets of vectors, without storing the logits.

The logits are `z[i, j] = factor * scale * <a[i], b[j]> + bias[j]`, then `c * tanh(z / c)` for a
`softcap` c, then -inf at `z[i, excluded[i]]` (an entry out of range excludes nothing). `a` is
[M, D]. `b` is [N, D], or [M, N, D] where each row has candidates of its own. Both are float32,
float16 or bfloat16, and the results are float32. `scale` is a 0-d tensor. A label out of range is
an error.
"""

from torch import Tensor

from fused_backend.ops.contrastive import public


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
    return public.similarity_logsumexp(
        a,
        b,
        labels,
        scale,
        bias,
        excluded,
        factor=factor,
        softcap=softcap,
        ignore_index=ignore_index,
        columns=columns,
        argmax=argmax,
    )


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
    return public.similarity_cross_entropy(
        a,
        b,
        labels,
        scale,
        bias,
        excluded,
        factor=factor,
        softcap=softcap,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        reduction=reduction,
        argmax=argmax,
    )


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
    return public.symmetric_cross_entropy(
        a, b, scale, factor=factor, reduction=reduction, argmax=argmax
    )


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
    return public.infonce(
        query, positive, negatives, temperature, eps=eps, positive_eps=positive_eps
    )
