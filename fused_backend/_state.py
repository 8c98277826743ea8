"""Copies of tensors and modules, from which a trial run is undone."""

from typing import Any

import torch
from torch import Tensor, nn

from fused_backend._torch import storage_identity, tree_leaves


class SavedState:
    def __init__(self) -> None:
        self._contents: dict[int, tuple[torch.UntypedStorage, Tensor]] = {}
        self._grads: dict[int, tuple[Tensor, Tensor | None]] = {}
        self._buffers: list[tuple[nn.Module, str, Tensor]] = []

    def save(self, tree: Any) -> None:
        """Each tensor and module in `tree`, unless it was saved before."""
        for leaf in tree_leaves(tree):
            if isinstance(leaf, nn.Module):
                self.save([*leaf.parameters(), *leaf.buffers()])
                for part in leaf.modules():
                    self._buffers += [(part, *named) for named in part.named_buffers(recurse=False)]
            elif type(leaf) in (Tensor, nn.Parameter) and leaf.layout == torch.strided:
                self._save_tensor(leaf)

    def restore(self) -> None:
        for storage, copy in self._contents.values():
            if storage.nbytes() == copy.numel():
                _bytes(storage).copy_(copy)
        for tensor, grad in self._grads.values():
            tensor.grad = grad
        for module, name, buffer in self._buffers:
            setattr(module, name, buffer)

    def _save_tensor(self, tensor: Tensor) -> None:
        if not tensor.is_meta and storage_identity(tensor) not in self._contents:
            storage = tensor.untyped_storage()
            self._contents[storage_identity(tensor)] = storage, _bytes(storage).to("cpu", copy=True)
        if tensor.requires_grad and tensor.is_leaf and id(tensor) not in self._grads:
            self._grads[id(tensor)] = tensor, tensor.grad
            self.save(tensor.grad)


def _bytes(storage: torch.UntypedStorage) -> Tensor:
    """A write through this tensor leaves autograd's version counters alone."""
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
