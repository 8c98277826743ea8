"""Gates: a product of two tensors of one shape, at least one of them through an activation."""

from collections import Counter
from collections.abc import Iterator

import torch

from fused_backend.graph.call import Call
from fused_backend.graph.fates import PRODUCTS
from fused_backend.graph.match import Family, Match
from fused_backend.graph.sizes import describe
from fused_backend.graph.trace import Trace, Value
from fused_backend.graph.values import is_cast
from fused_backend.graph.views import is_rearrangement
from fused_backend.ops._checks import FLOATS
from fused_backend.patterns.gated.layer import layer_match
from fused_backend.patterns.gated.product import ACTIVATIONS, Gate, gate_of, glu_of, origins_in
from fused_backend.patterns.neighbours import streaming_cost


def find(trace: Trace) -> Iterator[Match]:
    gates = list(_gates_in(trace))
    layers = Counter(gate.root.bytes_hint for gate in gates if gate.root.requires_grad)
    for gate in gates:
        whole = layer_match(trace, gate, layers[gate.root.bytes_hint])
        yield _streaming_match(trace, gate, whole) if isinstance(whole, str) else whole


def _gates_in(trace: Trace) -> Iterator[Gate]:
    origins = origins_in(trace)
    seen: set[Value] = set()
    for value in reversed(trace.named("mul", "glu")):
        if value not in seen and value.dtype in FLOATS:
            gate = glu_of(value) if value.name == "glu" else gate_of(value, origins)
            if gate:
                seen |= gate.covers
                yield gate


def _streaming_match(trace: Trace, gate: Gate, why_alone: str) -> Match:
    tensors = [
        Call.of(x).detach() if x.requires_grad and x in gate.frozen else Call.of(x)
        for x in gate.operands
    ]
    op = (torch.ops.fused.gate if gate.dim is None else torch.ops.fused.split_gate).default
    dim = [] if gate.dim is None else [gate.dim]
    constants = [gate.constants] if gate.constants else []
    call = Call(op, *tensors, gate.formula, *dim, gate.root.dtype, *constants)
    match = Match(gate.product, gate.covers, describe(gate.root.shape), {gate.root: call})
    match.obstacle, match.assumptions = gate.obstacle, gate.assumptions
    match.is_incidental = all(map(_is_a_length, gate.operands))
    match.cost = streaming_cost(trace, gate.covers, gate.operands, gate.root)
    if gate.root.requires_grad and any(
        x.needs_copy_for_backward(gate.covers) for x in gate.operands
    ):
        match.cost = "it would need a copy of an input that eager does not keep for backward"
    match.note = why_alone and f"its projections stay with Inductor, as {why_alone}"
    return match


def _is_a_length(side: Value) -> bool:
    """Whether `side` is a difference, as the width and the height of a box are."""
    return (side.args[0] if is_cast(side) else side).name in ("sub", "rsub")


def unfinished(trace: Trace) -> Iterator[Value]:
    """An activated projection that leaves the graph beside another projection of its size."""
    returned = [x for x in trace.values if x.is_returned]
    projections = Counter(x.numel_hint for x in returned if _is_projection(x))
    for value in (x for x in returned if x.name in ACTIVATIONS and _is_projection(x.inputs[0])):
        if projections[value.numel_hint] > value.inputs[0].is_returned:
            yield value


def _is_projection(value: Value) -> bool:
    while is_rearrangement(value):
        value = value.args[0]
    return value.name in PRODUCTS


FAMILY = Family("gated", find, unfinished=unfinished)
