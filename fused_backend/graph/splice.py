"""Points the users of replaced values at their replacements, and erases what has become dead."""

from collections.abc import Sequence

from torch import fx

from fused_backend.graph.insert import Insertion
from fused_backend.graph.trace import Trace, Value


def splice(trace: Trace, insertions: Sequence[Insertion]) -> None:
    positions: dict[fx.Node, float] = {node: step.position for node, step in trace.steps.items()}
    reads = {node: step.reads for node, step in trace.steps.items()}
    for insertion in insertions:
        positions |= {node: step.position - 0.5 for node, step in insertion.nodes.items()}
        reads |= insertion.reads
    results = {v: node for insertion in insertions for v, node in insertion.results.items()}
    # A tensor that is written twice goes to its later replacement first.
    for value in sorted(results, key=lambda value: -value.step.position):
        for holder in value.holders:
            for user in list(holder.users):
                if positions[user] > value.step.position:
                    user.replace_input_with(holder, results[value])
    _erase_dead(trace, reads, set(results))
    trace.module.graph.lint()
    trace.module.recompile()


def _erase_dead(trace: Trace, reads: dict[fx.Node, list[Value]], replaced: set[Value]) -> None:
    """A node that writes in place has effects that the graph's edges do not show."""
    needed: set[Value] = set()

    def need(value: Value) -> None:
        if value not in needed and value not in replaced:
            needed.add(value)
            if not value.name:  # what an alias holds is made by the writes to its storage
                for write in value.inputs:
                    need(write)

    for node in reversed(trace.module.graph.nodes):
        step = trace.steps.get(node)
        if step and step.pure and not node.users and not _writes_any(step.makes, needed):
            trace.module.graph.erase_node(node)
        else:
            for value in reads.get(node, ()):
                need(value)


def _writes_any(made: list[Value], needed: set[Value]) -> bool:
    return any(value.in_place and value in needed for value in made)
