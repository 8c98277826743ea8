"""Checks of the ops' arguments, and the dtypes that the ops take and compute in."""

from collections.abc import Sequence

import torch

from fused_backend._torch import check_value

FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def arithmetic_dtype(*dtypes: torch.dtype) -> torch.dtype:
    """Returns the dtype in which sums and the reference implementations are computed."""
    return torch.float64 if torch.float64 in dtypes else torch.float32


def check_floats(op: str, dtype: torch.dtype | None, **tensors: torch.Tensor) -> None:
    """Checks that the tensors share a device, and that they and `dtype` are supported floats."""
    check_devices(op, **tensors)
    on_cpu = next(iter(tensors.values())).is_cpu  # the references also take float64
    for name, given in (("dtype", dtype), *((name, t.dtype) for name, t in tensors.items())):
        if given and given not in FLOATS and not (given == torch.float64 and on_cpu):
            raise TypeError(f"{op}: {name} must be float32, float16 or bfloat16, not {given}")


def check_shape(name: str, tensor: torch.Tensor, shape: Sequence[int]) -> None:
    def message() -> str:
        return f"{name} must have shape {list(shape)}, not {list(tensor.shape)}"

    check_value(tensor.ndim == len(shape), message)
    for size, wanted in zip(tensor.shape, shape, strict=True):
        check_value(size == wanted, message)


def check_devices(op: str, **tensors: torch.Tensor) -> None:
    (first, device), *others = ((name, tensor.device) for name, tensor in tensors.items())
    for name, other in others:
        if other != device:
            raise ValueError(f"{op}: {name} is on {other}, but {first} is on {device}")
