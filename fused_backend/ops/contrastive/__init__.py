"""Softmax losses over the dot products of two sets of vectors, without storing the logits.

The logits are `z[i, j] = factor * scale * <a[i], b[j]> + bias[j]`. With a `softcap` c, they then
become `c * tanh(z / c)`. Finally `z[i, excluded[i]]` is set to -inf; an entry of `excluded` that is
out of range excludes nothing. A label out of range is an error.

`a` is [M, D]. `b` is [N, D], or [M, N, D] where each row has candidates of its own. Both are
float32, float16 or bfloat16, and the results are float32. `scale` is a 0-d tensor.

Throughout this package, dz is the gradient with respect to the logits, and a row's "picked" logit
is the one at its label. docs/contrastive-kernels.md describes the kernels.
"""

from fused_backend.ops.contrastive.public import (
    infonce,
    similarity_cross_entropy,
    similarity_logsumexp,
    symmetric_cross_entropy,
)

__all__ = ["infonce", "similarity_cross_entropy", "similarity_logsumexp", "symmetric_cross_entropy"]
