"""The stand-in for a tensor while a pass is planned.

Meta tensors would work, but torch creates each one in Python, which takes tens of microseconds.
That matters because a program whose batches vary in length makes a new plan at every step.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fused_backend.ops._layout import Ints

Copier = Callable[["Buffer", "Buffer"], None]  # adds a copy to the plan: (destination, source)


class Storage:
    """The memory of an argument, of a result, or of a temporary."""

    __slots__ = ("copy", "device", "moved_to", "nbytes")

    def __init__(self, nbytes: int, device: torch.device, copy: Copier) -> None:
        self.nbytes, self.device, self.copy = nbytes, device, copy
        self.moved_to: Storage | None = None

    @property
    def final(self) -> "Storage":
        return self if self.moved_to is None else self.moved_to.final


class Buffer:
    """A strided view of a `Storage`, with those methods of a tensor that read no element.

    A method that would copy the tensor adds that copy to the plan.
    """

    __slots__ = ("_strides", "dtype", "offset", "shape", "storage")
    layout = torch.strided

    def __init__(
        self, storage: Storage, offset: int, shape: Ints, strides: Ints, dtype: torch.dtype
    ) -> None:
        self.storage, self.shape, self._strides, self.dtype = storage, shape, strides, dtype
        self.offset = offset  # in bytes

    @property
    def device(self) -> torch.device:
        return self.storage.device

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def fills_its_storage(self) -> bool:
        return self.is_contiguous() and self.numel() * self.itemsize == self.storage.nbytes

    def __len__(self) -> int:
        return self.shape[0]

    def numel(self) -> int:
        return math.prod(self.shape)

    def stride(self, dim: int | None = None) -> Any:
        return self._strides if dim is None else self._strides[dim]

    def is_contiguous(self) -> bool:
        dims = zip(self.shape, self._strides, _dense_strides(self.shape), strict=True)
        return 0 in self.shape or all(size == 1 or own == dense for size, own, dense in dims)

    def new_empty(self, shape: int | Sequence[int], dtype: torch.dtype | None = None) -> "Buffer":
        shape = (shape,) if isinstance(shape, int) else tuple(shape)
        return self.new_empty_strided(shape, _dense_strides(shape), dtype)

    def new_empty_strided(
        self, shape: Sequence[int], strides: Ints, dtype: torch.dtype | None = None
    ) -> "Buffer":
        """Returns a new temporary. The strides must leave no gaps between its elements."""
        dtype = dtype or self.dtype
        storage = Storage(math.prod(shape) * dtype.itemsize, self.device, self.storage.copy)
        return Buffer(storage, 0, tuple(shape), strides, dtype)

    def __getitem__(self, index: Any) -> "Buffer":
        """Takes integers, slices without a step, None and an ellipsis."""
        parts = index if isinstance(index, tuple) else (index,)
        shape, strides, first, dim = list[int](), list[int](), 0, 0
        for part in parts:
            if part is ...:
                end = dim + self.ndim - sum(x is not None and x is not ... for x in parts)
                shape += self.shape[dim:end]
                strides += self._strides[dim:end]
                dim = end
            elif part is None:
                shape.append(1)
                strides.append(self.shape[dim] * self._strides[dim] if dim < self.ndim else 1)
            elif isinstance(part, slice):
                start, stop, _ = part.indices(self.shape[dim])
                shape.append(max(stop - start, 0))
                strides.append(self._strides[dim])
                first, dim = first + start * self._strides[dim], dim + 1
            else:
                first, dim = first + range(self.shape[dim])[part] * self._strides[dim], dim + 1
        return self._view((*shape, *self.shape[dim:]), (*strides, *self._strides[dim:]), first)

    @property
    def mT(self) -> "Buffer":
        shape, strides = ((*x[:-2], x[-1], x[-2]) for x in (self.shape, self._strides))
        return self._view(shape, strides, 0)

    def narrow(self, dim: int, start: int, length: int) -> "Buffer":
        return self[(slice(None),) * (dim % self.ndim) + (slice(start, start + length),)]

    def unsqueeze(self, dim: int) -> "Buffer":
        return self[(slice(None),) * (dim % (self.ndim + 1)) + (None,)]

    def expand(self, *shape: Any) -> "Buffer":
        return self._as_torch_would(lambda x: x.expand(*shape))

    def reshape(self, *shape: Any) -> "Buffer":
        if not (self.numel() and self.is_contiguous()):
            return self._as_torch_would(lambda x: x.reshape(*shape))
        sizes = shape[0] if shape and isinstance(shape[0], tuple) else shape
        sizes = tuple(self.numel() // -math.prod(sizes) if x == -1 else x for x in sizes)
        return self._view(sizes, _dense_strides(sizes), 0)

    def view(self, *shape: Any) -> "Buffer":
        """Like `Tensor.view`, but only for a contiguous buffer."""
        assert self.is_contiguous()
        return self.reshape(*shape)

    def contiguous(self, memory_format: torch.memory_format = torch.contiguous_format) -> "Buffer":
        if memory_format == torch.contiguous_format and self.is_contiguous():
            return self
        return self._as_torch_would(lambda x: x.contiguous(memory_format=memory_format))

    def clone(self, memory_format: torch.memory_format = torch.preserve_format) -> "Buffer":
        return self._as_torch_would(lambda x: x.clone(memory_format=memory_format))

    def to(self, dtype: torch.dtype) -> "Buffer":
        return self if dtype == self.dtype else self._as_torch_would(lambda x: x.to(dtype))

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any, kwargs: Any = None) -> Any:
        if function is not torch.empty_like:
            return NotImplemented
        like, kwargs = args[0], kwargs or {}
        if like.stride() == _dense_strides(like.shape):
            return like.new_empty(like.shape, **kwargs)
        made = function(like._meta(), **kwargs)
        return like.new_empty_strided(made.shape, made.stride(), made.dtype)

    def _view(self, shape: Ints, strides: Ints, first: int) -> "Buffer":
        return Buffer(self.storage, self.offset + first * self.itemsize, shape, strides, self.dtype)

    def _meta(self) -> Tensor:
        return torch.empty_strided(self.shape, self._strides, dtype=self.dtype, device="meta")

    def _as_torch_would(self, method: Callable[[Tensor], Tensor]) -> "Buffer":
        """Runs `method` on a meta tensor, and returns the same view or copy of this buffer.

        The method must preserve the logical order of the elements.
        """
        made = method(meta := self._meta())
        if made.untyped_storage() is meta.untyped_storage():
            return self._view(tuple(made.shape), made.stride(), 0)
        copy = self.new_empty_strided(made.shape, made.stride(), made.dtype)
        self.storage.copy(copy if copy.shape == self.shape else copy.view(self.shape), self)
        return copy


def _dense_strides(shape: Ints) -> Ints:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= size or 1
    return tuple(reversed(strides))
