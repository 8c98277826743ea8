"""Has a graph return the operands of deferred logits in their place."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import fx

from fused_backend.deferred.head import Formula
from fused_backend.deferred.outputs import Slot
from fused_backend.graph.trace import Value


class OperandNodes(NamedTuple):
    """`Slot`, while it is in the graph."""

    value: fx.Node
    source: fx.Node
    is_exposed: bool


class DeferredValue(NamedTuple):
    value: Value
    operands: tuple[OperandNodes | None, ...]
    formula: Formula


def return_operands(
    graph: fx.Graph, deferred: Sequence[DeferredValue]
) -> tuple[int, list[tuple[tuple[int, ...], tuple[Slot | None, ...]]]]:
    """How many results the graph keeps; and each value's old positions, and its slots.

    The logits leave no None behind, which AOTAutograd cannot take in a graph that DDP has split.
    """
    output = graph.output_node()
    before: list[Any] = list(output.args[0])  # type: ignore[arg-type]
    results = [x for x in before if not any(x in one.value.holders for one in deferred)]
    count, found = len(results), []

    def position(node: fx.Node) -> int:
        if node not in results[count:]:
            results.append(node)
        return results.index(node, count)

    for one in deferred:
        positions = tuple(i for i, x in enumerate(before) if x in one.value.holders)
        slots = (
            x and Slot(position(x.value), position(x.source), x.is_exposed) for x in one.operands
        )
        found.append((positions, tuple(slots)))
    output.args = (tuple(results),)
    return count, found
