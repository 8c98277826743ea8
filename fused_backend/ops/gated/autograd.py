"""Autograd for a gated layer, with or without its down projection.

The two sides are saved for backward. The gates are not: backward recomputes them.
"""

from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_backend._torch import size_hint
from fused_backend.ops._autograd import first_order_only
from fused_backend.ops._library import define_gathered
from fused_backend.ops.gated import layer_gradient, projections
from fused_backend.ops.gated.projections import Layer

_Gradients = dict[str, Tensor]  # keyed by the field names of `Layer` and `Down`
# The fields grad, weight, keep_mask, scale and bypass of `Upstream`.
_GatesGradient = tuple[Any, ...]


class Down(NamedTuple):
    """The down projection, and the first matrix of its low-rank adapter (`down_reduction`)."""

    down: Tensor | None = None
    down_bias: Tensor | None = None
    down_reduction: Tensor | None = None
    dropout: float = 0  # the rate of a dropout on the gates before both; less than one
    reduction_dropout: float = 0  # the rate of one more before the adapter; `down` must be frozen


_FIELDS = (*Layer._fields, *Down._fields)
_SIDES, _DOWN_WEIGHTS = ("first", "second"), ("down", "down_reduction")
# The two operands of each GEMM. Each is saved for backward only if the other requires grad.
_FACTORS = [("x", side) for side in _SIDES] + [(f"{s}_reduced", f"{s}_expansion") for s in _SIDES]


# This is `torch.cat`, with an unused `grad` argument that ties it to backward. Without that,
# AOTAutograd might move it into forward, and save the copy for backward.
_join_weights = define_gathered(
    "_join_weights(Tensor[] weights, Tensor grad) -> Tensor",
    lambda weights, _: (weights,),
    cpu=lambda weights: torch.cat(weights).contiguous(),
    results=lambda ws: ws[0].new_empty((sum(w.shape[0] for w in ws), ws[0].shape[1])),
    steps=lambda plan, out, ws: plan.call(lambda to, *parts: torch.cat(parts, out=to), out, *ws),
)


def train(layer: Layer, down: Down) -> list[Tensor]:
    """The gates' product with each weight in `down`, or the gates if it has none. `x` is 2-D."""
    return list(_TrainedLayer.apply(*layer, *down)[:-1])


class _TrainedLayer(torch.autograd.Function):
    """Takes the fields of `Layer` and of `Down`. Returns the results of `train`, then the sides."""

    @staticmethod
    def forward(ctx: Any, *fields: Any) -> tuple[Tensor, ...]:
        given = {name: x for name, x in zip(_FIELDS, fields, strict=True) if x is not None}
        ctx.trained = set(compress(_FIELDS, ctx.needs_input_grad))
        ctx.formula, ctx.projections = given["formula"], [x for x in _SIDES if x in given]
        weights = (name for name in (*_SIDES, *_DOWN_WEIGHTS) if name in given)
        ctx.transposed = {name for name in weights if size_hint(given[name].stride(0)) == 1}
        read = {"constants", "keep_mask", "reduction_keep_mask", *_DOWN_WEIGHTS}
        read |= {a for pair in _FACTORS for a, b in (pair, pair[::-1]) if b in ctx.trained}

        gates, sides = projections.forward_saving_sides(*fields[: len(Layer._fields)])
        if given["dropout"]:
            gates, given["keep_mask"] = torch.native_dropout(gates, given["dropout"], True)
        inputs = dict.fromkeys((name for name in _DOWN_WEIGHTS if name in given), gates)
        if rate := given["reduction_dropout"]:
            dropped = torch.native_dropout(gates, rate, True)
            inputs["down_reduction"], given["reduction_keep_mask"] = dropped
        ctx.scale, ctx.reduction_scale = 1 / (1 - given["dropout"]), 1 / (1 - rate)
        ctx.saved_names = [name for name in given if name in read]
        ctx.save_for_backward(sides, *(given[name] for name in ctx.saved_names))
        ctx.set_materialize_grads(False)
        with _without_autocast(gates):
            products = [F.linear(x, given[w], given.get(f"{w}_bias")) for w, x in inputs.items()]
        return *(products or [gates]), sides

    @staticmethod
    @first_order_only
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        upstream = {x: g for x, g in zip(_DOWN_WEIGHTS, grads[:-1], strict=False) if g is not None}
        found: _Gradients = {}
        if upstream:
            sides, *others = ctx.saved_tensors
            saved = dict(zip(ctx.saved_names, others, strict=True))
            with _without_autocast(sides):
                to_sides, found = _through_the_gates(ctx, saved, sides, upstream)
                found |= _through_the_projections(ctx, saved, to_sides)
        return tuple(found.get(name) for name in _FIELDS)


def _through_the_gates(
    ctx: Any, saved: dict[str, Tensor], sides: Tensor, upstream: _Gradients
) -> tuple[Tensor, _Gradients]:
    """Returns the gradient of the sides, and the gradients of the parameters in `Down`.

    `upstream` maps the name of each weight in `Down` to the gradient of the product with it.
    """
    trained = [name for name in upstream if name in ctx.trained]
    find = (
        _with_its_own_dropout
        if "reduction_keep_mask" in saved and "down_reduction" in upstream
        else _as_one_product
    )
    grad, weight, *dropout = find(ctx, saved, upstream)
    gate = ctx.formula, saved.get("constants")
    to_sides, *gates = layer_gradient.backward(sides, grad, weight, *gate, bool(trained), *dropout)
    found = {x: _weight_gradient(upstream[x], gates[0], x in ctx.transposed) for x in trained}
    if "down_bias" in ctx.trained and "down" in upstream:
        found["down_bias"] = upstream["down"].sum(0)
    return to_sides, found


def _as_one_product(ctx: Any, saved: dict[str, Tensor], upstream: _Gradients) -> _GatesGradient:
    grads = [*upstream.values()]
    grad = torch.cat(grads, 1) if len(grads) > 1 else grads[0]
    weight = _joined([saved[name] for name in upstream], grad) if "down" in saved else None
    return grad, weight, saved.get("keep_mask"), ctx.scale, None


def _with_its_own_dropout(
    ctx: Any, saved: dict[str, Tensor], upstream: _Gradients
) -> _GatesGradient:
    """Only the adapter's contribution goes through its dropout, so the GEMMs cannot be merged."""
    keep_mask, bypass = saved["reduction_keep_mask"], None
    if "down" in upstream:
        bypass = upstream["down"] @ saved["down"]
    if "keep_mask" in saved:
        keep_mask = keep_mask & saved["keep_mask"]
        bypass = None if bypass is None else bypass * saved["keep_mask"] * ctx.scale
    scale = ctx.scale * ctx.reduction_scale
    return upstream["down_reduction"], saved["down_reduction"], keep_mask, scale, bypass


def _through_the_projections(ctx: Any, saved: dict[str, Tensor], to_sides: Tensor) -> _Gradients:
    names, found = ctx.projections, _Gradients()
    grads = dict(zip(names, _split(to_sides, len(names), 1), strict=True))
    if "x" in ctx.trained:
        # One GEMM avoids writing two results and adding them, but costs a copy of the weights.
        if 2 * size_hint(to_sides.shape[0]) >= size_hint(to_sides.shape[1]) or len(names) == 1:
            found["x"] = to_sides @ _joined([saved[name] for name in names], to_sides)
        else:
            found["x"] = grads["first"] @ saved["first"] + grads["second"] @ saved["second"]
    # One GEMM for both weights' gradients has more tiles to fill the GPU with. Its halves are dense
    # only if the weights are not transposed.
    if ctx.trained.issuperset(names) and ctx.transposed.isdisjoint(names):
        found |= zip(names, _split(to_sides.T @ saved["x"], len(names), 0), strict=True)
    for name, grad in grads.items():
        bias, reduced, expansion = (f"{name}_{x}" for x in ("bias", "reduced", "expansion"))
        if name in ctx.trained and name not in found:
            found[name] = _weight_gradient(grad, saved["x"], name in ctx.transposed)
        if bias in ctx.trained:
            found[bias] = grad.sum(0)
        if reduced in ctx.trained:
            found[reduced] = grad @ saved[expansion]
        if expansion in ctx.trained:
            found[expansion] = grad.T @ saved[reduced]
    return found


def _weight_gradient(grad: Tensor, x: Tensor, is_transposed: bool) -> Tensor:
    """A weight's gradient, in the same memory layout as that weight."""
    return (x.T @ grad).T if is_transposed else grad.T @ x


def _without_autocast(tensor: Tensor) -> torch.autocast:
    return torch.autocast("cuda" if tensor.is_cuda else "cpu", enabled=False)


def _joined(weights: list[Tensor], grad: Tensor) -> Tensor:
    return weights[0] if len(weights) == 1 else _join_weights(weights, grad)


def _split(whole: Tensor, count: int, dim: int) -> Sequence[Tensor]:
    size = whole.shape[dim] // count
    return [whole.narrow(dim, i * size, size) for i in range(count)]
