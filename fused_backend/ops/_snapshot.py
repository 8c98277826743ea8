"""A copy that Inductor cannot optimise away.

It drops the `clone` of an input that is saved for backward. If the input is then overwritten, as
MoCo's queue is, the gradient comes from the new contents.
"""

import torch
from torch import Tensor

from fused_backend.ops._library import define_raw


def _copy(tensor: Tensor) -> Tensor:
    return tensor.clone()


snapshot = define_raw("_snapshot(Tensor tensor) -> Tensor", cpu=_copy, cuda=_copy, fake=_copy)
torch.library.register_autograd(snapshot, lambda context, grad: grad)
