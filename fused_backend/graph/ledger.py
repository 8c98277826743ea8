"""Keeps track of the value that each fake tensor holds, as ops read and write them."""

from bisect import bisect_left
from typing import Any

import torch
from torch import Tensor

from fused_backend._torch import (
    OpOverload,
    TorchDispatchMode,
    functional_twin,
    literal_of,
    named_arguments,
    op_name,
    storage_identity,
    tree_leaves,
    tree_map_only,
    written_parameters,
)
from fused_backend.graph.sizes import simplified
from fused_backend.graph.trace import Step, Storage, Value

_SHAPE_QUERIES = ("prim", "profiler")


def tensors_in(tree: Any) -> list[Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor)]


class Ledger(TorchDispatchMode):
    """A dispatch mode that records each ATen op's results as `Value`s of the current `step`."""

    def __init__(self) -> None:
        super().__init__()
        self.step: Step
        self.values: list[Value] = []
        self.misleads_autograd = False
        self._held: dict[int, tuple[Tensor, Value]] = {}
        self._storages: dict[int, Storage] = {}
        self._unsettled: list[tuple[Tensor, Value]] = []

    def read(self, tensor: Tensor) -> Value:
        """Returns the value that `tensor` holds now."""
        if id(tensor) not in self._held:
            return self.make(tensor)
        value = self._held[id(tensor)][1]
        if value.overwritten_by is None:
            return value
        writes = value.storage.writes
        first = bisect_left(writes, value.overwritten_by.position, key=lambda w: w.step.position)
        return self.make(tensor, args=(value, *writes[first:]), step=writes[-1].step)

    def make(self, tensor: Tensor, step: Step | None = None, **how: Any) -> Value:
        """Gives `tensor` a new value with the fields in `how`. Without a `name`, it is opaque."""
        step = step or self.step
        local = bool(how.get("name"))
        shape, strides = (tuple(map(simplified, x)) for x in (tensor.shape, tensor.stride()))
        new = Storage(local, not local, shape=shape)
        storage = self._storages.setdefault(storage_identity(tensor), new)
        value = Value(shape, strides, tensor.dtype, tensor.device, storage, step, **how)
        value.requires_grad = tensor.requires_grad
        if id(tensor) in self._held:
            value.holders = list(self._held[id(tensor)][1].holders)
        self._held[id(tensor)] = tensor, value
        storage.current.append(value)
        step.makes.append(value)
        self.values.append(value)
        return value

    def make_pending(self, tensor: Tensor, **how: Any) -> Value:
        """Like `make`, for a result on which autograd has not yet set `requires_grad`.

        `settle` corrects the value's `requires_grad` afterwards.
        """
        value = self.make(tensor, **how)
        value.requires_grad = torch.is_grad_enabled()
        self._unsettled.append((tensor, value))
        return value

    def write(self, tensor: Tensor, **how: Any) -> Value:
        """Like `make_pending`, for an op that overwrites `tensor`, and so all of its storage."""
        storage = self.read(tensor).storage
        for value in storage.current:
            value.overwritten_by = value.overwritten_by or self.step
        storage.current = []
        value = self.make_pending(tensor, in_place=True, **how)
        storage.writes.append(value)
        if not storage.local or storage.saved:
            self.step.pure = False
            value.escapes_at = self.step
        return value

    def relabel(self, tensor: Tensor, **how: Any) -> Value:
        """Like `make_pending`, for an in-place view op such as `t_`, which changes no alias."""
        self.read(tensor).overwritten_by, self.step.pure = self.step, False
        return self.make_pending(tensor, **how)

    def move(self, tensor: Tensor, to: Tensor) -> None:
        """Transfers the value of `tensor`, which an op has just made, to the tensor `to`."""
        value = self.read(tensor)
        value.shape, value.strides = tuple(to.shape), to.stride()
        self._held[id(to)] = to, value
        self._storages[storage_identity(to)] = value.storage

    def share_storage(self, tensor: Tensor, other: Tensor) -> None:
        self._storages[storage_identity(tensor)] = self._storages[storage_identity(other)]

    def note_saved(self, tensor: Tensor) -> None:
        """The pack hook for saved tensors. It returns nothing, because backward will not run."""
        if (storage := self._storages.get(storage_identity(tensor))) is not None:
            self.step.saves.add(storage)
            storage.saved = True

    def note_effect(self, operands: list[Tensor]) -> None:
        """Marks the current step as having a side effect, so it runs even if it is unused."""
        self.step.pure = False
        for tensor in operands:
            self.read(tensor).escapes_at = self.step

    def fence(self, tensors: list[Tensor], step: Step) -> None:
        """Gives the live `tensors` new opaque values at `step`, so that no match spans it."""
        for tensor in tensors:
            (before := self.read(tensor)).escapes_at = step
            self.make(tensor, step, args=(before,))

    def settle(self) -> None:
        """Updates `requires_grad` of the new values. Autograd sets the tensors' after this mode."""
        for tensor, value in self._unsettled:
            is_tracked_after_all = tensor.requires_grad and not value.requires_grad
            if is_tracked_after_all and (value.in_place or _has_history(tensor)):
                # It was written under no_grad or inside a custom Function. Its gradient is then not
                # that of the recorded op, so it becomes opaque.
                value.name, value.requires_grad = "", True
            else:
                value.requires_grad &= tensor.requires_grad
                value.claims_gradient = is_tracked_after_all
        self._unsettled.clear()

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if op.namespace in _SHAPE_QUERIES or op_name(op).startswith(("sym_", "is_")):
            return op(*args, **kwargs)
        read_args, read_kwargs = tree_map_only(Tensor, self.read, (args, kwargs))
        how: dict[str, Any] = {"args": read_args, "kwargs": read_kwargs}
        result = op(*args, **kwargs)
        results, written = tensors_in(result), _written(op, args, kwargs)
        if not results or not is_pure(op):
            self.note_effect(tensors_in((args, kwargs)))
        if torch.Tag.inplace_view in op.tags and not torch.is_grad_enabled():
            # Autograd goes on summing the tensor's gradients to its old shape.
            self.misleads_autograd |= any(tensor.requires_grad for tensor in written)
        if twin := functional_twin(op) if len(written) == 1 and op.namespace == "aten" else None:
            change = self.relabel if torch.Tag.inplace_view in op.tags else self.write
            change(written[0], name=op_name(twin), op=twin, **how)
            return result
        for tensor in written:
            self.write(tensor, **how)
        if op_name(op) == "lift_fresh" and (elements := literal_of(args[0])) is not None:
            # torch.tensor([0.5]), or the right side of x[mask] = 0
            self.make_pending(result, name="literal", args=(elements,))
            return result
        name = op_name(op) if op.namespace == "aten" else str(op)
        for number, tensor in enumerate(tree_leaves(result)):
            if isinstance(tensor, Tensor) and not any(tensor is t for t in written):
                output = None if tensor is result else number
                self.make_pending(tensor, name=name, op=op, output=output, **how)
        return result


def is_pure(op: OpOverload) -> bool:
    """Whether the op only computes its results, so that it may be dropped, moved or run again."""
    random = torch.Tag.nondeterministic_seeded in op.tags
    return op.namespace == "aten" and not random and "batch_norm" not in op_name(op)


def _written(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    names, normalises = written_parameters(op), "batch_norm" in op_name(op)
    if not names and not normalises:
        return []
    arguments = named_arguments(op, args, kwargs)
    if normalises and arguments.get("training"):  # most batch norm schemas omit these writes
        names = ["running_mean", "running_var"]
    return tensors_in([arguments.get(name) for name in names])


def _has_history(tensor: Tensor) -> bool:
    try:
        return tensor.grad_fn is not None
    except RuntimeError:  # autograd refuses to say for a view made under no_grad and then written
        return True
