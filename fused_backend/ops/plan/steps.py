"""The steps of a pass, as its op writes them down."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from fused_backend.build import Kernel
from fused_backend.ops._layout import Ints
from fused_backend.ops._target import multiprocessors, use_hopper
from fused_backend.ops.plan.buffer import Buffer, Storage

# A struct of C++, by the names of its fields and in their order. A tensor gives its address, which
# is null if it is empty or None; a float gives a double or a `Real`; a sequence gives an array.
Struct = dict[str, Any]
Answer = TypeVar("Answer")

VECTOR_BYTES = 16


def matrix(planes: Tensor | None) -> Struct:
    """The `Matrix` of csrc/common, of a tensor of shape [planes, rows, columns]."""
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
    """The tensors that its methods take and give are `Buffer`s, which pass for tensors."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.multiprocessors = device, multiprocessors(device)
        self.steps: list[Launch | TorchCall] = []
        self.kernels: set[Kernel] = set()
        self.settings: dict[Callable[[], Any], Any] = {}  # what was asked, and the answer
        # Each argument's bytes past a multiple of 16, and the first argument with its address.
        self.arguments: dict[Storage, tuple[int, int]] = {}

    def argument(
        self, dtype: torch.dtype, shape: Ints, strides: Ints, index: int, skew: int, twin: int
    ) -> Buffer:
        """The next tensor among the pass's arguments, on the GPU of that index or on the CPU."""
        device = torch.device("cpu") if index < 0 else torch.device("cuda", index)
        storage = Storage(0, device, functools.partial(self.call, Tensor.copy_))
        self.arguments[storage] = skew, twin
        return Buffer(storage, 0, tuple(shape), strides, dtype)

    def launch(self, kernel: Kernel, entry: str, /, **arguments: Any) -> None:
        """Calls the kernel's entry point. The arguments follow its stream, as in a `Struct`."""
        self.kernels.add(kernel)
        self.steps.append(Launch(kernel, entry, arguments))

    def may_launch(self, kernel: Kernel) -> None:
        """Has a kernel built that only other sizes or addresses launch."""
        self.kernels.add(kernel)

    def call(self, function: Callable[..., object], *arguments: Any) -> None:
        """A function of real tensors, which writes its result into one of them."""
        self.steps.append(TorchCall(function, arguments))

    def compute(self, into: Sequence[Tensor | None], function: Any, *arguments: Any) -> None:
        """A function of real tensors that returns its results, at the price of copying them."""

        def run(*given: Any) -> None:
            for target, made in zip(given, function(*given[len(into) :]), strict=False):
                if target is not None:
                    target.copy_(made)

        self.call(run, *into, *arguments)

    def move(self, made: Any, into: Any) -> None:
        """Gives an unwritten tensor the elements of a temporary: its memory, or else a copy."""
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
        """The tensor, or a copy of it, without gaps and at a multiple of 16 bytes."""
        tensor = tensor.contiguous(memory_format=layout)
        return tensor if self.is_aligned(tensor) else tensor.clone(memory_format=layout)

    def borrow(self, memory: Any, like: Tensor) -> Any:
        """A contiguous temporary in a larger tensor, which must not be written while it is used."""
        made = memory.new_empty(like.shape, dtype=like.dtype)
        assert memory.fills_its_storage and made.storage.nbytes <= memory.storage.nbytes
        made.storage.moved_to = memory.storage
        return made

    def is_aligned(self, tensor: Any) -> bool:
        """Whether it starts at a multiple of 16 bytes."""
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
        """Reads a setting that may change between calls. The plan holds only while it does not."""
        self.settings[setting] = answer = setting()
        return answer

    @functools.cached_property
    def is_for_hopper(self) -> bool:
        return self.asks(functools.partial(use_hopper, self.device))


def _sum_into(total: Tensor, parts: Tensor, dims: list[int]) -> None:
    torch.sum(parts, dims, keepdim=True, out=total)
