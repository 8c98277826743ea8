"""Points the users of replaced values at their replacements, and erases what has become dead."""

import itertools
import operator
from collections.abc import Sequence

import torch
from torch import fx

from fused_backend._torch import set_grad_enabled
from fused_backend.graph.insert import Insertion
from fused_backend.graph.ledger import tensors_in
from fused_backend.graph.modes import GRAD_SWITCHES
from fused_backend.graph.nodes import target_name
from fused_backend.graph.record import example
from fused_backend.graph.trace import Trace, Value

_SIZE_ASSERTIONS = ("_assert_scalar", "sym_constrain_range_for_size", "_check_is_size")


def splice(trace: Trace, insertions: Sequence[Insertion]) -> None:
    graph = trace.module.graph
    try:
        _redirect(trace, insertions)
        for insertion in insertions:
            for value in insertion.match.writes:
                _withdraw_write(value)
            # A later match may have added a copy of the old contents, which must come first.
            for write in insertion.writes:
                insertion.nodes[write].node.prepend(write)
        graph.lint()
        dead = _dead_nodes(trace, insertions)
        if _count_in_masks(trace, set(dead)):
            dead = _dead_nodes(trace, insertions)
    finally:  # the new nodes may have users now, so `Insertion.remove` must not erase them
        for insertion in insertions:
            insertion.keep()
    for node in dead:
        graph.erase_node(node)
    trace.module.recompile()


def turn_inference_mode_into_no_grad(trace: Trace) -> None:
    """Replaces the graph's inference-mode blocks with `no_grad` blocks.

    AOTAutograd can neither trace a new view under inference mode nor enable gradients within it.
    The results are the same as under Inductor, whose graphs return no inference tensors.
    """
    steps = list(trace.steps.values())
    names = [target_name(step.node) for step in steps]
    if "_enter_inference_mode" not in names:
        return
    for name, (step, following) in zip(names, itertools.pairwise(steps), strict=False):
        if name in GRAD_SWITCHES and step.node.args[:1] != (None,):
            step.node.target, step.node.args = set_grad_enabled, (following.modes.grad,)
            step.node.meta.pop("example_value", None)
    trace.module.recompile()


def _redirect(trace: Trace, insertions: Sequence[Insertion]) -> None:
    positions: dict[fx.Node, float] = {node: step.position for node, step in trace.steps.items()}
    for insertion in insertions:
        positions |= {node: step.position - 0.5 for node, step in insertion.nodes.items()}
    results = {v: node for insertion in insertions for v, node in insertion.results.items()}
    # Latest first, so that each user of a tensor that is written twice gets the last replacement
    # before it.
    for value in sorted(results, key=lambda value: -value.step.position):
        for holder in value.holders:
            for user in list(holder.users):
                if positions[user] > value.step.position:
                    user.replace_input_with(holder, results[value])


def _withdraw_write(value: Value) -> None:
    """Passes None to the original op for a tensor that the replacement now writes.

    The op may stay in the graph because its result's size is used, and must not write again.
    """
    node, holders = value.step.node, value.args[0].holders
    node.args, node.kwargs = fx.map_arg(
        (node.args, node.kwargs), lambda x: None if x in holders else x
    )
    value.step.pure, value.in_place = True, False


def _count_in_masks(trace: Trace, dead: set[fx.Node]) -> bool:
    """Turns each `x[mask]` of which only the length is used into `mask[mask]`.

    Then `x` need not be computed. Returns whether any node was changed.
    """
    selections = [x for x in trace.steps if x.target is operator.getitem and x not in dead]
    selections = [x for x in selections if _is_mask(x.args[1]) and x.args[0] is not x.args[1]]
    counted = [x for x in selections if all(map(_is_length, x.users.keys() - dead))]
    for node in counted:
        source, mask = node.all_input_nodes
        node.replace_input_with(source, mask)
        step = trace.steps[node]
        step.reads = [value for value in step.reads if source not in value.holders]
    return bool(counted)


def _is_mask(index: object) -> bool:
    return isinstance(index, fx.Node) and getattr(example(index), "dtype", None) == torch.bool


def _is_length(node: fx.Node) -> bool:
    return node.target in ("size", torch.ops.aten.sym_size.int) and node.args[1:] == (0,)


def _dead_nodes(trace: Trace, insertions: Sequence[Insertion]) -> list[fx.Node]:
    """Returns the nodes that can be erased, with users before their inputs.

    This follows values as well as edges, because the edges do not show in-place writes.
    """
    reads = {node: step.reads for node, step in trace.steps.items()}
    replaced: set[Value] = set()
    for insertion in insertions:
        reads |= insertion.reads
        replaced |= {*insertion.results, *(x.value for x in insertion.deferred)}
    needed: set[Value] = set()

    def need(values: Sequence[Value]) -> None:
        pending = list(values)
        while pending:
            if (value := pending.pop()) not in needed and value not in replaced:
                needed.add(value)
                if not value.name:  # an alias's contents depend on the writes to its storage
                    pending += value.inputs

    need([value for insertion in insertions if insertion.deferred for value in insertion.operands])
    checks = _size_checks(trace.module.graph)
    replaced_random_steps = {
        step for insertion in insertions for step in insertion.match.replaced_random_steps
    }
    dead: set[fx.Node] = set()
    for node in reversed(trace.module.graph.nodes):
        if node in checks:
            continue
        step = trace.steps.get(node)
        unused = all(user in dead or user in checks for user in node.users)
        writes_needed = step and any(v.in_place and v in needed for v in step.makes)
        if step and (step.pure or step in replaced_random_steps) and unused and not writes_needed:
            dead.add(node)
        else:
            need(reads.get(node, ()))
    for node in trace.module.graph.nodes:
        if node in checks and not dead.isdisjoint(node.all_input_nodes):
            dead.add(node)
    return [node for node in reversed(trace.module.graph.nodes) if node in dead]


def _size_checks(graph: fx.Graph) -> set[fx.Node]:
    """Returns the nodes that serve only Dynamo's assertions about data-dependent sizes.

    They do not keep a selection by a boolean mask alive, and are erased together with it.
    """
    checks: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        if node.op != "call_function" or tensors_in(example(node)):
            continue
        only_checked = node.users and checks.issuperset(node.users)
        binds_size = node.meta.get("unbacked_bindings")
        if target_name(node) in _SIZE_ASSERTIONS or (only_checked and not binds_size):
            checks.add(node)
    return checks
