"""A gate that directly follows its projections, and in training the projection that follows it."""

from dataclasses import replace

import torch

from fused_backend._torch import is_checkpointed_selectively
from fused_backend.graph.call import Call
from fused_backend.graph.match import Match
from fused_backend.graph.sizes import describe
from fused_backend.graph.trace import Trace, Value
from fused_backend.ops.gated import GATED_MLP
from fused_backend.patterns.gated import cost
from fused_backend.patterns.gated.product import Gate
from fused_backend.patterns.gated.projections import (
    NO_DOWN,
    Linear,
    down_projection,
    is_same_input,
    projection,
)

_OTHER_DTYPE = "the gate has another dtype than they have"


def layer_match(trace: Trace, gate: Gate, layers: int) -> Match | str:
    """A match for the gate with its projections, or the reason why they cannot be included.

    The reason is empty if the sides are not projections. Replacing the gate alone may still pay.
    `layers` counts the graph's layers whose gates have this size.
    """
    if gate.obstacle or gate.dim not in (None, gate.root.ndim - 1):
        return ""
    found = [p for operand in gate.operands if (p := projection(operand)) is not None]
    if len(found) != len(gate.operands) or not is_same_input(found[0].x, found[-1].x):
        return ""
    x = found[0].x
    covers = gate.covers.union(*(p.covers for p in found))
    uses = [use for v in covers - {gate.root} if (use := v.use_outside(covers))]
    if first := min(uses, key=lambda step: step.position, default=None):
        where = "returned" if first.node.op == "output" else f"needed at {first.source}"
        return f"a step of the layer is also {where}"
    shapes = describe(x.shape, (2 * gate.root.shape[-1], x.shape[1]))
    match = Match(gate.product, covers, shapes, assumptions=gate.assumptions)
    if gate.root.requires_grad:
        return _in_training(trace, gate, found, match, layers)
    return _in_inference(gate, found, match)


def _in_inference(gate: Gate, found: list[Linear], match: Match) -> Match | str:
    x, width = found[0].x, gate.root.shape[-1]
    if x.dtype != gate.root.dtype:
        return _OTHER_DTYPE
    if any(p.adapter for p in found):
        return "an adapter is only taken in training: merge it into the weight"
    if objection := cost.objection_in_inference(x, gate.root):
        return objection
    weights, biases = [p.weight for p in found], [p.bias for p in found]
    if gate.dim is not None:
        weights = [weights[0].narrow(0, start, width) for start in (0, width)]
        biases = [biases[0] and biases[0].narrow(0, start, width) for start in (0, width)]
    op = torch.ops.fused.gated_linear.default
    call = Call(op, Call.of(x), *weights, gate.formula, *biases, gate.constants)
    return replace(match, replacements={gate.root: call}, saved_bytes=2 * gate.root.bytes_hint)


def _in_training(
    trace: Trace, gate: Gate, found: list[Linear], match: Match, layers: int
) -> Match | str:
    if is_checkpointed_selectively(trace.module):
        return "the policy of the selective checkpoint may want their products saved"
    if gate.frozen or not all(_passes_gradients(p.covers) for p in found):
        return "a detach or no_grad keeps the gradient from a part of them"
    first, second = found if gate.dim is None else (found[0], None)
    down = down_projection(gate.root, first.x.dtype)
    # The next projection may be the output layer of a loss, whose match has already claimed it.
    if not down or not _passes_gradients(down.covers) or down.covers & trace.claimed:
        down = NO_DOWN
    # The down projection rounds float32 gates to its dtype anyway. In bfloat16, which loses no
    # range, the op may round them earlier, before a dropout.
    is_rounded = down.layers and (first.x.dtype, gate.root.dtype) == (torch.bfloat16, torch.float32)
    if first.x.dtype != gate.root.dtype and not is_rounded:
        return _OTHER_DTYPE
    if objection := cost.objection_in_training(trace, gate.root, found, down, layers):
        return objection
    last, adapter, *_ = *down.layers, None, None
    call = Call(
        GATED_MLP,
        *(Call.of(first.x), first.weight, second and second.weight, gate.formula),
        *(first.bias, second and second.bias, gate.constants, *_adapter(first), *_adapter(second)),
        *_parameters(last),
        _parameters(adapter)[0],
        *(down.dropout, down.adapters_dropout),
    )
    results = [x.product for x in down.layers] or [gate.root]
    return replace(
        match,
        covers=match.covers | down.covers,
        replacements={value: call.item_at(i) for i, value in enumerate(results)},
        replaced_random_steps={x.step for x in down.covers if x.name == "native_dropout"},
        saved_bytes=gate.root.numel_hint * first.x.dtype.itemsize * down.is_trained,
        remainder="both projections are stored for backward",
    )


def _parameters(layer: Linear | None) -> list[Call | None]:
    """The weight and the bias. They are detached if no gradient reaches the layer's result."""
    if layer is None:
        return [None, None]
    return [x if layer.product.trained else x and x.detach() for x in (layer.weight, layer.bias)]


def _adapter(layer: Linear | None) -> tuple[Call | None, Call | None]:
    adapter = layer and layer.adapter
    return (Call.of(adapter.x), adapter.weight) if adapter else (None, None)


def _passes_gradients(region: set[Value]) -> bool:
    """Whether no `detach` or `no_grad` lies in it."""
    return not any(value.cuts(x) for value in region for x in value.inputs)
