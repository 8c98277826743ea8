"""`F.cross_entropy` of deferred logits, through the fused op.

The fused op computes the gradients of the head's operands directly, without a gradient of the
logits. Autograd still expects one, to pass back through the program's views, casts and hooks. So
backward returns a `DeferredGradient` that carries the operands' gradients, and the head's backward
unpacks them. If anything reads that tensor on the way, the true gradient of the logits is computed,
and the head uses it instead.
"""

import inspect
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_backend._torch import (
    OpOverload,
    backward_keeps_graph,
    backward_pass_identity,
    has_saved_tensor_hooks,
    is_in_transform,
    tree_map_only,
)
from fused_backend._warn import warn_once
from fused_backend.build import BuildError
from fused_backend.deferred.cell import Cell, without_modes
from fused_backend.deferred.head import Gradients, Head
from fused_backend.deferred.tensor import COPIES, Copy, Deferred, Layout, aten
from fused_backend.ops.contrastive.public import similarity_cross_entropy

_SIGNATURE = inspect.signature(F.cross_entropy)


class _CarriedGradients(NamedTuple):
    """What a deferred gradient carries: the gradients of a head's operands in one backward pass."""

    gradients: Gradients
    head: object
    backward_pass: int


class DeferredGradient(Deferred):
    """The gradient of deferred logits.

    It stays deferred only through autograd's own backward formulas for views and copies of the
    logits. Any use from Python computes it.
    """

    deferred_copies: ClassVar[tuple[OpOverload, ...]] = (
        *COPIES,
        aten.slice_backward.default,
        aten.select_backward.default,
    )

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(DeferredGradient, lambda x: x.plain, (args, kwargs or {}))
        return func(*args, **kwargs)


def gradients_inside(grad: Tensor, head: object) -> Gradients | None:
    """Returns the operands' gradients that `grad` carries for `head` in this pass, or None."""
    origin = grad.cell.origin if isinstance(grad, DeferredGradient) else None
    while isinstance(origin, Copy):
        origin = origin.origin
    is_ours = origin and origin.head is head and origin.backward_pass == backward_pass_identity()
    return origin.gradients if origin and is_ours else None


def without_logits(*args: Any, **kwargs: Any) -> Tensor | None:
    """Computes `F.cross_entropy(*args, **kwargs)` by the fused op.

    Returns None if the call needs the real logits or is invalid, so that torch's own version runs.
    """
    # A checkpoint must save the same tensors when it recomputes, by which time the logits may have
    # been read.
    if has_saved_tensor_hooks() or is_in_transform():
        return None
    bound = _SIGNATURE.bind(*args, **kwargs)
    bound.apply_defaults()
    options = bound.arguments
    logits, labels = options.pop("input"), options.pop("target")
    others = [options.pop(name) for name in ("weight", "size_average", "reduce")]
    if not isinstance(logits, Deferred) or logits.ndim < 2 or any(x is not None for x in others):
        return None
    per_row = torch.int64, logits.device, (logits.shape[0], *logits.shape[2:])
    if type(labels) is not Tensor or (labels.dtype, labels.device, labels.shape) != per_row:
        return None
    reduction, smoothing = options["reduction"], options["label_smoothing"]
    if reduction not in ("mean", "sum", "none") or not 0 <= smoothing <= 1:
        return None
    if (found := _rows_of(logits.cell.origin, Layout.of(logits), classes=1)) is None:
        return None
    try:
        loss = _CrossEntropy.apply(logits, labels, *found, options, torch.is_grad_enabled())
    except BuildError as error:
        warn_once("build", f"computing the logits after all, because {error}")
        return None
    return loss if torch.is_autocast_enabled(logits.device.type) else loss.to(logits.dtype)


Select = Callable[[Tensor], Tensor]


def _rows_of(origin: Any, view: Layout, classes: int) -> tuple[Head, Select] | None:
    """Returns the head behind a view of logits, and a function that selects the view's rows.

    The function takes the head's hidden states, and returns those that belong to the view's rows,
    arranged like the view. The result is None unless the view holds whole rows along the dimension
    `classes`, and has been rounded to no lower precision than the head's own dtype.
    """
    if isinstance(origin, Head):
        head, in_storage = origin, lambda hidden: hidden
    elif isinstance(origin, Copy):
        dims = list(zip(origin.after.shape, origin.after.strides, strict=True))
        if (row := (view.shape[classes], 1)) not in dims:
            return None
        dim = dims.index(row)
        if not (found := _rows_of(origin.origin, origin.before, dim)):
            return None
        strides = origin.after.strides[:dim] + origin.after.strides[dim + 1 :]
        order = sorted(range(len(strides)), key=lambda d: -strides[d])
        head, select = found

        def in_storage(hidden: Tensor) -> Tensor:
            return select(hidden).permute(*order, -1)

    else:
        return None
    width, depth = head.operands.weight.shape
    others = [d for d in range(len(view.shape)) if d != classes]
    steps = [view.strides[d] * (view.shape[d] > 1) for d in others]
    has_whole_rows = (view.shape[classes], view.strides[classes]) == (width, 1)
    if not has_whole_rows or any(n % width for n in (*steps, view.offset)):
        return None
    if view.dtype not in (torch.float32, head.operands.weight.dtype):
        return None

    def select_rows(hidden: Tensor) -> Tensor:
        stored, shape = in_storage(hidden).contiguous(), (*(view.shape[d] for d in others), depth)
        start = stored.storage_offset() + view.offset // width * depth
        return stored.as_strided(shape, (*(n // width * depth for n in steps), 1), start)

    return head, select_rows


class _CrossEntropy(torch.autograd.Function):
    """Runs the fused op in a separate autograd graph, which `backward` differentiates."""

    @staticmethod
    def forward(
        ctx: Any,
        logits: Deferred,
        labels: Tensor,
        head: Head,
        select: Select,
        options: dict[str, Any],
        grad_mode: bool,
    ) -> Tensor:
        is_trained = grad_mode and ctx.needs_input_grad[0]
        leaves = head.operands.as_leaves([is_trained and x for x in head.trained])
        factor, softcap, _ = head.formula
        with torch.enable_grad():
            hidden = select(leaves.hidden).reshape(-1, leaves.hidden.shape[-1])
            tensors = hidden, leaves.weight, labels.reshape(-1), leaves.scale, leaves.bias
            loss, _ = similarity_cross_entropy(*tensors, factor=factor, softcap=softcap, **options)
            loss = loss.view(labels.shape) if options["reduction"] == "none" else loss
        ctx.save_for_backward(labels)
        ctx.inner = leaves, loss, logits.recomputation()
        ctx.head, ctx.on_read, ctx.options = head.identity, logits.cell.on_read, options
        dense = torch.empty(logits.shape, dtype=logits.dtype, device="meta")
        ctx.layout = Layout.of(dense)
        return loss.detach().clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("the fused ops do not support double backward")
        (labels,), (leaves, loss, recompute), options = ctx.saved_tensors, ctx.inner, ctx.options
        keeps_graph = backward_keeps_graph()
        ctx.inner = ctx.inner if keeps_graph else None
        gradients = leaves.gradients(loss, upstream, retain_graph=keeps_graph)
        with without_modes(upstream.device):  # The caller may overwrite both before `compute` runs.
            labels, upstream = labels.clone(), upstream.clone()

        def compute() -> Tensor:
            logits = recompute().requires_grad_()
            with torch.enable_grad():
                again = F.cross_entropy(logits.float(), labels, **options)
            return torch.autograd.grad(again, logits, upstream)[0].contiguous()

        origin = _CarriedGradients(gradients, ctx.head, backward_pass_identity())
        cell = Cell(compute, upstream.device, ctx.on_read, origin)
        return DeferredGradient(cell, ctx.layout), *[None] * 5
