"""Decides whether a graph's logits may be deferred, and makes it return their operands instead."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from fused_backend._downstream import is_saving
from fused_backend._options import Options
from fused_backend._torch import (
    graph_break,
    guard_attribute,
    has_saved_tensor_hooks,
    users_in_whole_graph,
)
from fused_backend.deferred.outputs import DeferredOutput, Site, Slot, with_deferred_outputs
from fused_backend.graph.insert import Insertion
from fused_backend.graph.trace import Value

# The key is the program's stack trace at the op that makes the logits. `torch.compiler.reset`
# empties this dict.
SITES: dict[str, Site] = {}


class Deferring:
    """The deferred outputs of one graph.

    Construct it in the compiling thread, because it reads thread-local state of the caller and of
    Dynamo.
    """

    def __init__(self, module: fx.GraphModule, options: Options) -> None:
        self._module, self._outputs, self._count = module, list[DeferredOutput](), 0
        self._users = users_in_whole_graph(module)
        self._at_graph_break = graph_break(module) is not None and not self._users
        self._obstacle = None
        if not options.defer:
            self._obstacle = "fused.defer is off"
        elif is_saving():
            self._obstacle = "a graph that is saved cannot defer them"
        elif has_saved_tensor_hooks():
            self._obstacle = "they are not deferred under saved-tensor hooks or a checkpoint"

    def obstacle(self, logits: Value) -> str | None:
        """Returns why this output of the graph cannot be deferred, or None if it can."""
        if self._obstacle:
            return self._obstacle
        if _site(logits).stores:
            return "the program has read them at successive steps"
        own = {node.name for node in self._module.graph.nodes}
        if any(not own.issuperset(self._users.get(x.name, ())) for x in logits.holders):
            return "a later part of the graph that DDP has split needs them"
        return None

    def apply(self, insertions: Sequence[Insertion]) -> None:
        """Makes the graph return the head's operands in place of the logits.

        Call it before dead nodes are erased. The logits are removed from the outputs and not
        replaced by None, because AOTAutograd cannot handle a None output in a graph that DDP has
        split.
        """
        deferred = [pair for insertion in insertions for pair in insertion.deferred.items()]
        if not deferred:
            return
        output = self._module.graph.output_node()
        before: list[Any] = list(output.args[0])  # type: ignore[arg-type]
        results = [x for x in before if not any(x in one.value.holders for one, _ in deferred)]
        self._count = len(results)

        def position(node: fx.Node) -> int:
            if node not in results[self._count :]:
                results.append(node)
            return results.index(node, self._count)

        def among_results(slot: Slot[fx.Node] | None) -> Slot[int] | None:
            if slot is None:
                return None
            return Slot(position(slot.value), position(slot.source), slot.is_exposed)

        for (logits, _, formula), nodes in deferred:
            positions = tuple(i for i, x in enumerate(before) if x in logits.holders)
            slots = [among_results(slot) for slot in nodes]
            guard_attribute(site := _site(logits), "stores")
            self._outputs.append(DeferredOutput(positions, slots, formula, site))
        output.args = (tuple(results),)

    def around(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        if not self._outputs:
            return compiled
        return with_deferred_outputs(compiled, self._outputs, self._count, self._at_graph_break)


def _site(logits: Value) -> Site:
    return SITES.setdefault(logits.step.node.meta.get("stack_trace") or "", Site())
