"""Saves and restores tensors and modules, so that the trial run of `explain` can be undone."""

from collections.abc import Hashable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fused_backend._torch import storage_identity, tree_leaves

_MEMORY_MAPS = Path("/proc/self/maps")


class _Region(NamedTuple):
    """The bytes of a storage that a tensor covers."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    start: int
    end: int

    @staticmethod
    def of(tensor: Tensor) -> "_Region":
        """Returns the region, leaving out the repeats of an expanded tensor and a slice's gaps."""
        itemsize = tensor.element_size()
        dims = [
            (size, stride * itemsize)
            for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
            if size > 1 and stride
        ]
        start = int(tensor.storage_offset()) * itemsize
        end = start + sum((size - 1) * stride for size, stride in dims) + itemsize
        reach = itemsize
        for size, stride in sorted(dims, key=lambda dim: dim[1]):
            if stride < reach:  # elements may overlap, as in the windows of `unfold`
                return _Region((end - start,), (1,), start, end)
            reach += (size - 1) * stride
        shape, strides = zip(*dims, (itemsize, 1), strict=True)
        return _Region(shape, strides, start, end)

    def view(self, storage: torch.UntypedStorage) -> Tensor:
        """Returns the region as a uint8 tensor. Writing to it bumps no other tensor's version."""
        empty = torch.empty(0, dtype=torch.uint8, device=storage.device)
        return empty.set_(storage, self.start, self.shape, self.strides)


class SavedState:
    def __init__(self) -> None:
        self._contents: dict[Hashable, tuple[torch.UntypedStorage, _Region, Tensor]] = {}
        self._grads: dict[int, tuple[Tensor, Tensor | None]] = {}
        self._buffers: list[tuple[nn.Module, str, Tensor]] = []

    def save(self, tree: Any) -> None:
        """Saves each tensor and module in `tree` that has not been saved before."""
        for leaf in tree_leaves(tree):
            if isinstance(leaf, nn.Module):
                self.save([*leaf.parameters(), *leaf.buffers()])
                for part in leaf.modules():
                    self._buffers += [(part, *named) for named in part.named_buffers(recurse=False)]
            elif type(leaf) in (Tensor, nn.Parameter) and leaf.layout == torch.strided:
                self._save_tensor(leaf)

    def restore(self) -> None:
        """Writes back only what has changed: the rest may be read-only, shared or file-backed."""
        # Where regions overlap, the earliest copy has the original contents, so it is written last.
        for storage, region, copy in reversed(self._contents.values()):
            if region.end <= storage.nbytes() and not torch.equal(region.view(storage).cpu(), copy):
                region.view(storage).copy_(copy)
        for tensor, grad in self._grads.values():
            tensor.grad = grad
        for module, name, buffer in self._buffers:
            setattr(module, name, buffer)

    def _save_tensor(self, tensor: Tensor) -> None:
        if tensor.numel() and not tensor.is_meta and not tensor.is_nested:
            storage, region = tensor.untyped_storage(), _Region.of(tensor)
            key = storage_identity(tensor), region
            is_new = key not in self._contents and region.end <= storage.nbytes()
            if is_new and not _is_read_only(storage):
                self._contents[key] = storage, region, region.view(storage).to("cpu", copy=True)
        if tensor.requires_grad and tensor.is_leaf and id(tensor) not in self._grads:
            self._grads[id(tensor)] = tensor, tensor.grad
            self.save(tensor.grad)


def _is_read_only(storage: torch.UntypedStorage) -> bool:
    """Whether the storage is a read-only memory map, which needs no copy and may exceed the RAM.

    torch does not record that, so this asks Linux. A resizable storage was allocated by torch
    itself, and is not such a map.
    """
    if storage.device.type != "cpu" or storage.resizable() or not _MEMORY_MAPS.exists():
        return False
    address = storage.data_ptr()
    for line in _MEMORY_MAPS.read_bytes().splitlines():
        addresses, permissions, *_ = line.split()
        low, high = (int(bound, 16) for bound in addresses.split(b"-"))
        if low <= address < high:
            return b"w" not in permissions
    return False
