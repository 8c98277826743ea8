"""Gated activations: a formula of two tensors, such as `relu(x0) * x1`.

The two tensors are called the sides, and the elements of the result the gates. A formula may also
use `x2[i]`, an element of `constants`: a float32 vector that has no gradient.
"""

from fused_backend.ops.gated.linear import GATED_MLP, gated_linear
from fused_backend.ops.gated.public import gate, split_gate

__all__ = ["GATED_MLP", "gate", "gated_linear", "split_gate"]
