"""Whether the outputs of one graph may be deferred, and what its caller then needs."""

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
from fused_backend.deferred.outputs import DeferredOutput, Site, with_deferred_outputs
from fused_backend.graph.insert import Insertion
from fused_backend.graph.outputs import return_operands
from fused_backend.graph.trace import Trace, Value

# By the stack of the program's calls at the logits. `torch.compiler.reset` empties it.
SITES: dict[str, Site] = {}


class Deferring:
    """Make it in the thread that compiles: it asks about the caller's state, and about Dynamo's."""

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
        """Why this output of the graph must be a plain tensor, if it must."""
        if self._obstacle:
            return self._obstacle
        if _site(logits).stores:
            return "the program has read them at successive steps"
        own = {node.name for node in self._module.graph.nodes}
        if any(not own.issuperset(self._users.get(x.name, ())) for x in logits.holders):
            return "a later part of the graph that DDP has split needs them"
        return None

    def apply(self, trace: Trace, insertions: Sequence[Insertion]) -> None:
        """Before the graph's dead nodes are erased."""
        deferred = [x for insertion in insertions for x in insertion.deferred]
        if not deferred:
            return
        self._count, slots = return_operands(trace.module.graph, deferred)
        for one, (positions, operands) in zip(deferred, slots, strict=True):
            guard_attribute(site := _site(one.value), "stores")
            self._outputs.append(DeferredOutput(positions, operands, one.formula, site))

    def around(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        if not self._outputs:
            return compiled
        return with_deferred_outputs(compiled, self._outputs, self._count, self._at_graph_break)


def _site(logits: Value) -> Site:
    return SITES.setdefault(logits.step.node.meta.get("stack_trace") or "", Site())
