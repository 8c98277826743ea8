"""Deferred logits: the tensors that a compiled graph's caller gets, and their autograd."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_backend._torch import (
    fix_sizes,
    inline_but_never_compile,
    is_in_compiler,
    without_subclass_overrides,
)
from fused_backend.deferred import cross_entropy
from fused_backend.deferred.cell import Cell
from fused_backend.deferred.head import Formula, Head, Operands, logits_of
from fused_backend.deferred.tensor import Deferred, Layout
from fused_backend.ops._autograd import first_order_only


class LogitsAtGraphBreak(Deferred):
    """Deferred logits that leave a graph at a graph break.

    Dynamo cannot trace this class, so the loss after the break runs eagerly, where
    `__torch_function__` replaces it with the fused op.
    """

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _run_eagerly(func, args, kwargs or {})


class DeferredLogits(Deferred):
    """Deferred logits that Dynamo can trace.

    They may be passed to another compiled function, even under `fullgraph`. That computes them.
    """

    @classmethod
    @inline_but_never_compile
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = {} if kwargs is None else kwargs
        if torch.compiler.is_compiling():
            with without_subclass_overrides():
                return func(*args, **kwargs)
        return _run_eagerly(func, args, kwargs)

    # With symbolic sizes, Dynamo fails on an input that it knows to be a view of a subclass.
    _base = None

    def _is_view(self) -> bool:
        return False

    def untyped_storage(self) -> torch.UntypedStorage:
        """Returns the storage of the real elements, except while Dynamo makes a fake of this.

        torch 2.11 cannot make a fake of a subclass that has the storage of its inner tensor.
        """
        is_being_faked = is_in_compiler() and type(self.plain) is Tensor
        with without_subclass_overrides():
            return Tensor.untyped_storage(self if is_being_faked else self.plain)

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        # Under symbolic sizes torch 2.11 gets views of a subclass wrong. Fixed sizes cost little,
        # since a program that reads its logits at every step soon gets plain tensors.
        if type(self.plain) is Tensor:
            fix_sizes(self, self.plain)
        return ["plain"], None

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor], _: None, shape: tuple[int, ...], strides: tuple[int, ...]
    ) -> Deferred:
        plain = inner["plain"]
        layout = Layout(shape, strides, plain.storage_offset(), plain.dtype)  # type: ignore[arg-type]
        return DeferredLogits(Cell.holding(plain), layout, plain)


@torch.compiler.disable
def _run_eagerly(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    with without_subclass_overrides():
        loss = cross_entropy.without_logits(*args, **kwargs) if func is F.cross_entropy else None
        return func(*args, **kwargs) if loss is None else loss


class Defer(torch.autograd.Function):
    """Returns the deferred logits of `operands`.

    The operands are detached aliases, copies or casts of `sources`, which receive the gradients.
    """

    @staticmethod
    def forward(
        ctx: Any,
        kind: type[Deferred],
        operands: Operands,
        formula: Formula,
        on_read: Callable[[], None],
        *sources: Tensor | None,
    ) -> Deferred:
        head = Head(operands, formula, ctx.needs_input_grad[4:], object())
        ctx.save_for_backward(*operands)
        ctx.formula, ctx.head, ctx.on_read = formula, head.identity, on_read
        ctx.set_materialize_grads(False)
        hidden, weight, *_ = operands
        dense = torch.empty(*hidden.shape[:-1], len(weight), dtype=formula.dtype, device="meta")
        cell = Cell(lambda: logits_of(operands, formula), hidden.device, on_read, head)
        return kind(cell, Layout.of(dense))

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 8
        leaves = Operands(*ctx.saved_tensors).as_leaves(ctx.needs_input_grad[4:])
        if (gradients := cross_entropy.gradients_inside(grad, ctx.head)) is None:
            ctx.on_read()
            with (
                torch.inference_mode(False),
                torch.enable_grad(),
                torch.autocast(grad.device.type, enabled=False),
            ):
                gradients = leaves.gradients(logits_of(leaves, ctx.formula), grad)
        return None, None, None, None, *gradients
