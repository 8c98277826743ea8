"""A copy that Inductor cannot optimise away.

It drops the `clone` of an input that is saved for backward. If the input is then overwritten, as
MoCo's queue is, the gradient comes from the new contents.
"""

import torch
from torch import Tensor

from fused_backend.ops._library import define_raw
from fused_backend.ops.plan import Pass

snapshot = define_raw(
    "_snapshot(Tensor tensor) -> Tensor",
    cpu=Tensor.clone,
    cuda=Pass(torch.empty_like, lambda plan, out, tensor: plan.call(Tensor.copy_, out, tensor)),
)
torch.library.register_autograd(snapshot, lambda context, grad: grad)
