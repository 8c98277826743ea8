"""A tensor whose elements are computed when an op first needs them.

Autograd treats it like any other tensor, and handles its views, hooks and in-place writes. Below
autograd, in `__torch_dispatch__`, a view or a copy of it gives another deferred tensor, and any
other op runs on the real elements.
"""

import copy
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from fused_backend._torch import (
    OpOverload,
    decomposed,
    is_tracing_between_nodes,
    named_arguments,
    new_wrapper,
    return_and_correct_aliasing,
    tree_map_only,
    without_subclass_overrides,
    written_parameters,
)
from fused_backend.deferred.cell import Cell, without_modes

aten = torch.ops.aten

COPIES = (aten.clone.default, aten._to_copy.default)
# Views that change what the bits mean. They read a deferred tensor, and give a plain one.
_REINTERPRETATIONS = (
    aten.view.dtype, aten._neg_view.default, aten._conj.default, aten.view_as_complex.default,
    aten.view_as_real.default,
)  # fmt: skip

# Methods that access the memory without dispatching an op. The exporters also look at
# `requires_grad`, so they get a tensor on which it is set correctly.
_RAW_ACCESSORS = (
    "data_ptr", "const_data_ptr", "untyped_storage", "storage", "_typed_storage", "tolist",
    "__float__", "__int__", "__index__", "__bool__",  # for `torch.tensor([x[0], x[1]])`
)  # fmt: skip
_EXPORTERS = ("numpy", "__array__", "__dlpack__", "__reduce_ex__", "__repr__", "__format__")


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @staticmethod
    def of(x: Tensor) -> "Layout":
        with without_subclass_overrides():
            return Layout(tuple(x.shape), x.stride(), int(x.storage_offset()), x.dtype)

    def within(self, storage: Tensor) -> Tensor:
        return storage.as_strided(self.shape, self.strides, self.offset)

    def on_meta(self) -> Tensor:
        span = sum(max(n - 1, 0) * step for n, step in zip(self.shape, self.strides, strict=True))
        return self.within(torch.empty(self.offset + span + 1, dtype=self.dtype, device="meta"))


class Copy(NamedTuple):
    """The `Cell.origin` of a copy or a cast of another deferred tensor.

    `origin` and `before` are the source's origin and layout, and `after` is the copy's layout.
    """

    origin: Any
    before: Layout
    after: Layout


def _on_plain_tensor(name: str) -> Callable[..., Any]:
    def method(self: "Deferred", *args: Any, **kwargs: Any) -> Any:
        plain = self.plain if name in _RAW_ACCESSORS else self.as_plain_tensor()
        return getattr(plain, name)(*args, **kwargs)

    return method


class Deferred(Tensor):
    """The abstract base of deferred tensors. Each subclass defines its own `__torch_function__`."""

    deferred_copies: ClassVar[tuple[OpOverload, ...]] = COPIES
    cell: Cell
    _plain: Tensor | None

    @staticmethod
    def __new__(cls: Any, cell: Cell, layout: Layout, plain: Tensor | None = None) -> "Deferred":
        self: Deferred = new_wrapper(cls, *layout, cell.device)
        self.cell, self._plain = cell, plain
        return self

    def __init__(self, *_: Any) -> None:
        """`__new__` does it all."""

    @classmethod
    def holding(cls, plain: Tensor) -> "Deferred":
        layout = Layout(plain.shape, plain.stride(), plain.storage_offset(), plain.dtype)  # type: ignore[arg-type]
        return cls(Cell.holding(plain), layout, plain)

    @property
    def plain(self) -> Tensor:
        """The real elements, outside autograd, in memory that the tensor shares with its views."""
        if self._plain is None:
            with without_modes(self.cell.device):
                self._plain = Layout.of(self).within(self.cell.read())
        return self._plain

    def as_plain_tensor(self) -> Tensor:
        """Returns `plain` with the same `requires_grad` and `is_leaf` as this tensor."""
        with without_subclass_overrides(), torch.enable_grad():
            if self.is_leaf:
                return self.plain.detach().requires_grad_(self.requires_grad)
            return _Read.apply(self)

    def recomputation(self) -> Callable[[], Tensor]:
        """Returns a function that computes this unread tensor's elements, ignoring later writes."""
        compute, layout = self.cell.compute, Layout.of(self)
        assert compute is not None
        return lambda: layout.within(compute())

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        # `memo` knows tensors by their ids. `copy.deepcopy` keeps the temporary one alive in it.
        return copy.deepcopy(self.as_plain_tensor(), memo)

    def __coerce_same_metadata_as_tangent__(self, _: Any, kind: Any = None) -> Tensor | None:
        """For a compiled backward pass that expects a plain upstream gradient."""
        return self.plain if kind in (None, Tensor) else None

    @property
    def data(self) -> Tensor:
        """A plain tensor, because `other.data = self.data` takes over its memory in C++."""
        return self.plain.data

    @data.setter
    def data(self, value: Tensor) -> None:
        plain = _read(value).detach()
        Tensor.data.__set__(self, self.holding(plain))  # type: ignore[attr-defined]
        self.cell, self._plain = Cell.holding(plain), plain

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(
        cls, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        is_unread = bool(args) and isinstance(args[0], Deferred) and not args[0].cell.is_read
        if is_unread and (deferred := args[0]._without_reading(op, args[1:], kwargs)) is not None:
            return deferred
        result = op(*tree_map_only(Deferred, _read, args), **tree_map_only(Deferred, _read, kwargs))
        if torch.Tag.inplace_view in op.tags and isinstance(args[0], Deferred):
            # This updates the wrapper's layout too.
            return_and_correct_aliasing(op, args, kwargs, args[0])
        if written := written_parameters(op):
            named = named_arguments(op, args, kwargs)
            targets = (named[name] for name in written)
            given = {id(x._plain): x for x in targets if isinstance(x, Deferred)}
            return tree_map_only(Tensor, lambda x: given.get(id(x), x), result)
        if _is_view(op) and isinstance(args[0], Deferred):
            return args[0]._views(args[0].holding, result)
        if op is aten.clone.default and type(result) is not Tensor and is_tracing_between_nodes():
            return args[0].holding(result)  # AOTAutograd clones an input that the graph mutates
        return result

    def _views(self, wrap: Callable[[Tensor], "Deferred"], views: Any) -> Any:
        """Applies `wrap` to each view, making an inference tensor only if `self` is one."""
        with without_subclass_overrides(), torch.inference_mode(self.is_inference()):
            return tree_map_only(Tensor, wrap, views)

    def _without_reading(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        """Returns the deferred result of a view or a copy of this tensor. None for other ops."""
        cell, before = self.cell, Layout.of(self)
        # In inference mode, `reshape`, `to` and the like arrive whole. Their schemas call them
        # views, although they may copy.
        if op.is_view and (result := decomposed(op, self, *args, **kwargs)) is not NotImplemented:
            return result
        if _is_view(op):
            views = op(before.on_meta(), *args, **kwargs)
            return self._views(lambda view: type(self)(cell, Layout.of(view)), views)
        stays = kwargs.get("device") in (None, cell.device) and not kwargs.get("pin_memory")
        if op not in self.deferred_copies or not stays:
            return None
        on_meta = {name: x for name, x in kwargs.items() if name != "device"}
        after, source = Layout.of(op(before.on_meta(), *args, **on_meta)), self.recomputation()

        def compute() -> Tensor:
            made = op(source(), *args, **kwargs)
            if made.stride() == after.strides:
                return made
            return made.new_empty_strided(after.shape, after.strides).copy_(made)

        origin = Copy(cell.origin, before, after)
        return type(self)(Cell(compute, cell.device, cell.on_read, origin), after)


for _name in (*_RAW_ACCESSORS, *_EXPORTERS):
    if hasattr(Tensor, _name):
        setattr(Deferred, _name, _on_plain_tensor(_name))


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, deferred: Deferred) -> Tensor:
        return deferred.plain.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def _read(tensor: Tensor) -> Tensor:
    return tensor.plain if isinstance(tensor, Deferred) else tensor


def _is_view(op: OpOverload) -> bool:
    """Whether the op's result is its argument's memory under another shape and other strides."""
    return (op.is_view and op not in _REINTERPRETATIONS) or op is aten._unsafe_view.default
