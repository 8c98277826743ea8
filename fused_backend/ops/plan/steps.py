"""The steps of a pass, and the `Plan` in which an op records them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from fused_backend.build import Kernel
from fused_backend.ops._layout import Ints
from fused_backend.ops._target import multiprocessors, use_hopper
from fused_backend.ops.plan.buffer import Buffer, Storage

# A C++ struct, as a dict of its fields in their declared order. A tensor is passed as its address,
# which is null if it is empty or None. A float is passed as a double or a `Real`, and a sequence as
# an array.
Struct = dict[str, Any]
Answer = TypeVar("Answer")

VECTOR_BYTES = 16


def matrix(planes: Tensor | None) -> Struct:
    """Describes a [planes, rows, columns] tensor as the `Matrix` of csrc/common/tile.cuh.

    A 16-bit matrix has one plane. A float32 matrix is split into two: a high and a low part.
    """
    if planes is None:
        return dict(data=None, rows=0, columns=0, stride=0, plane_stride=0)
    (_, rows, columns), (plane_stride, stride, _) = planes.shape, planes.stride()
    return dict(data=planes, rows=rows, columns=columns, stride=stride, plane_stride=plane_stride)


class Launch(NamedTuple):
    kernel: Kernel
    entry: str
    arguments: Struct


class TorchCall(NamedTuple):
    function: Callable[..., object]
    arguments: tuple[Any, ...]


class Plan:
    """Records the launches and torch calls of one pass, for one layout of its arguments.

    Although they are annotated as tensors, its methods take and return `Buffer`s.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self.multiprocessors = device, multiprocessors(device)
        self.steps: list[Launch | TorchCall] = []
        self.kernels: set[Kernel] = set()
        # Each setting that `asks` read, and its value.
        self.settings: dict[Callable[[], Any], Any] = {}
        # For each tensor argument: its address modulo 16 (the skew), and the index of the first
        # tensor argument with the same address (its twin).
        self.arguments: dict[Storage, tuple[int, int]] = {}

    def argument(
        self, dtype: torch.dtype, shape: Ints, strides: Ints, index: int, skew: int, twin: int
    ) -> Buffer:
        """Adds the pass's next tensor argument. It is on GPU `index`, or on the CPU if negative."""
        device = torch.device("cpu") if index < 0 else torch.device("cuda", index)
        storage = Storage(0, device, functools.partial(self.call, Tensor.copy_))
        self.arguments[storage] = skew, twin
        return Buffer(storage, 0, tuple(shape), strides, dtype)

    def launch(self, kernel: Kernel, entry: str, /, **arguments: Any) -> None:
        """Records a call of the kernel's entry point.

        `arguments` are its parameters after the stream, in order, and are encoded as in a `Struct`.
        """
        self.kernels.add(kernel)
        self.steps.append(Launch(kernel, entry, arguments))

    def may_launch(self, kernel: Kernel) -> None:
        """Lists a kernel to build, which the pass launches only for other sizes or addresses."""
        self.kernels.add(kernel)

    def call(self, function: Callable[..., object], *arguments: Any) -> None:
        """Records a call on real tensors, whose function writes its result into one of them."""
        self.steps.append(TorchCall(function, arguments))

    def compute(self, into: Sequence[Tensor | None], function: Any, *arguments: Any) -> None:
        """Records a call of a function that returns new tensors, which are copied to `into`."""

        def run(*given: Any) -> None:
            for target, made in zip(given, function(*given[len(into) :]), strict=False):
                if target is not None:
                    target.copy_(made)

        self.call(run, *into, *arguments)

    def move(self, made: Any, into: Any) -> None:
        """Puts the elements of the temporary `made` into `into`, which is not yet written.

        If their layouts allow it, `made` is placed in the memory of `into`. Otherwise it is copied.
        """
        if (made.dtype, made.numel()) == (into.dtype, into.numel()) and (
            made.fills_its_storage and into.fills_its_storage
        ):
            made.storage.final.moved_to = into.storage
        else:
            self.call(Tensor.copy_, into, made.reshape(into.shape))

    def add_up(self, parts: Tensor, into: Tensor) -> Tensor:
        """Sums a temporary over the dimensions along which `into` would be broadcast to it."""
        shape = (1,) * (parts.ndim - into.ndim) + tuple(into.shape)
        if dims := [dim for dim, size in enumerate(shape) if size != parts.shape[dim]]:
            self.call(_sum_into, total := parts.new_empty(shape), parts, dims)
            parts = total
        self.move(parts, into)
        return into

    def dense(
        self, tensor: Tensor, layout: torch.memory_format = torch.contiguous_format
    ) -> Tensor:
        """Returns the tensor, or a copy if needed, contiguous in `layout` and 16-byte aligned."""
        tensor = tensor.contiguous(memory_format=layout)
        return tensor if self.is_aligned(tensor) else tensor.clone(memory_format=layout)

    def borrow(self, memory: Any, like: Tensor) -> Any:
        """Returns a contiguous temporary shaped as `like`, which reuses the memory of `memory`.

        `memory` must be at least as large, and must not be written while the temporary is in use.
        """
        made = memory.new_empty(like.shape, dtype=like.dtype)
        assert memory.fills_its_storage and made.storage.nbytes <= memory.storage.nbytes
        made.storage.moved_to = memory.storage
        return made

    def is_aligned(self, tensor: Any) -> bool:
        """Whether the tensor's address is a multiple of 16 bytes."""
        skew, _ = self.arguments.get(tensor.storage, (0, 0))
        return bool((skew + tensor.offset) % VECTOR_BYTES == 0)

    def are_one(self, first: Any, second: Any) -> bool:
        """Whether two arguments are the same view of the same memory."""
        one, other = (
            (self.arguments.get(x.storage, x.storage), x.offset, x.shape, x.stride(), x.dtype)
            for x in (first, second)
        )
        return one == other

    def asks(self, setting: Callable[[], Answer]) -> Answer:
        """Reads a setting that may change between calls. If it does, the pass is planned again."""
        self.settings[setting] = answer = setting()
        return answer

    @functools.cached_property
    def is_for_hopper(self) -> bool:
        return self.asks(functools.partial(use_hopper, self.device))


def _sum_into(total: Tensor, parts: Tensor, dims: list[int]) -> None:
    torch.sum(parts, dims, keepdim=True, out=total)
