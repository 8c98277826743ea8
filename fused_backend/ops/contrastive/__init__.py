"""Softmax losses over the products of two sets of vectors, without storing the logits.

The logits are `z[i, j] = factor * scale * <a[i], b[j]> + bias[j]`, then `c * tanh(z / c)` for a
`softcap` c, then -inf at `z[i, excluded[i]]` (an entry out of range excludes nothing). `a` is
[M, D]. `b` is [N, D], or [M, N, D] where each row has candidates of its own. Both are float32,
float16 or bfloat16, and the results are float32. `scale` is a 0-d tensor. A label out of range is
an error.
"""

from fused_backend.ops.contrastive.public import (
    infonce,
    similarity_cross_entropy,
    similarity_logsumexp,
    symmetric_cross_entropy,
)

__all__ = ["infonce", "similarity_cross_entropy", "similarity_logsumexp", "symmetric_cross_entropy"]
