"""A copy that Inductor cannot optimise away.

Inductor drops the `clone` of an input that is saved for backward. If the program then overwrites
the input, as MoCo does with its queue, the gradient is computed from the new contents.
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
