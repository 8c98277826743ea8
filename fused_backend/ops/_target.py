"""The GPU that kernels are chosen for, and the user's settings that they follow."""

import functools
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Assumed(NamedTuple):
    """What `fused-backend build` assumes about the future GPU run whose kernels it lists.

    The defaults assume nothing, so the real device and settings apply.
    """

    arch: str = ""
    large_batch: bool = False  # treat the batch as above every size threshold
    tf32: bool = True  # False if that run turns TF32 off
    # Whether `cdist` with p=0 propagates NaN, which depends on torch's version.
    cdist_gives_nan: bool = True


_SETTINGS_LOCK = threading.Lock()
_assumed = [Assumed()]
# The real device of a call that is being run on meta tensors to list its kernels.
meta_stands_for: ContextVar[torch.device] = ContextVar("meta_stands_for")


def is_forced_portable() -> bool:
    return os.environ.get("FUSED_BACKEND_PORTABLE") == "1"


def use_hopper(device: torch.device) -> bool:
    """Whether to take the sm_90a path."""
    if is_forced_portable():
        return False
    return arch == "sm_90a" if (arch := _assumed[-1].arch) else _is_hopper(_real(device))


@functools.cache
def multiprocessors(device: torch.device) -> int:
    """Returns the GPU's number of SMs, or an H100's 132 if there is no GPU to query."""
    return torch.cuda.get_device_properties(device).multi_processor_count if exists(device) else 132


def _tf32_is_overridden() -> bool:
    """NVIDIA_TF32_OVERRIDE=0 turns TF32 off in cuDNN and cuBLAS, whatever torch's flags say."""
    return os.environ.get("NVIDIA_TF32_OVERRIDE") == "0" or not _assumed[-1].tf32


def matmul_allows_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32" and not _tf32_is_overridden()


def convolution_allows_tf32() -> bool:
    cudnn: Any = torch.backends.cudnn  # reading `allow_tf32` raises if `fp32_precision` was set
    return cudnn.enabled and cudnn.conv.fp32_precision == "tf32" and not _tf32_is_overridden()


@contextmanager
def setting(owner: Any, name: str, value: object) -> Iterator[None]:
    """Changes one of torch's settings inside the block. It takes a lock, since they are global."""
    with _SETTINGS_LOCK:
        before = getattr(owner, name)
        setattr(owner, name, value)
        try:
            yield
        finally:
            setattr(owner, name, before)


def stands_for_gpu(tensor: Tensor) -> bool:
    """Whether the tensor is on a GPU, or kernels are being listed as if it were."""
    return _real(tensor.device).type == "cuda" or bool(_assumed[-1].arch)


def assumed() -> Assumed:
    return _assumed[-1]


def possible_runs() -> list[Assumed]:
    """Returns assumptions that together cover every choice that a run on the CPU cannot foresee.

    No family depends on both TF32 and `cdist`, so those two are varied together.
    """
    return [
        assumed()._replace(large_batch=large_batch, tf32=usual, cdist_gives_nan=usual)
        for large_batch in (False, True)
        for usual in (True, False)
    ]


@contextmanager
def assuming(arch: str, *others: bool) -> Iterator[None]:
    """Inside the block, kernels are chosen under the given fields of `Assumed`."""
    _assumed.append(Assumed(arch, *others))
    try:
        yield
    finally:
        _assumed.pop()


def _real(device: torch.device) -> torch.device:
    return meta_stands_for.get(device) if device.type == "meta" else device


def exists(device: torch.device) -> bool:
    """Whether `device` is a GPU that can be queried. A fake tensor may name one that is absent."""
    return device.type == "cuda" and torch.cuda.is_available()


@functools.cache
def _is_hopper(device: torch.device) -> bool:
    return exists(device) and torch.cuda.get_device_capability(device) == (9, 0)
