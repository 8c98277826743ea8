"""A copy that Inductor cannot optimise away.

Inductor 2.11 drops the `clone` of an input that is saved for backward and then overwritten, as
MoCo's queue is, and computes the gradient from the new contents.
"""

import torch
from torch import Tensor

from fused_backend.ops._library import define_raw


def _copy(tensor: Tensor) -> Tensor:
    return tensor.clone()


snapshot = define_raw("_snapshot(Tensor tensor) -> Tensor", cpu=_copy, cuda=_copy, fake=_copy)
torch.library.register_autograd(snapshot, lambda context, grad: grad)
