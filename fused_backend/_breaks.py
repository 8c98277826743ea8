"""Reports the graph breaks that cut through a computation which could otherwise be fused."""

from collections.abc import Iterable
from pathlib import Path

from fused_backend._torch import graph_break
from fused_backend.graph.match import Family, Match
from fused_backend.graph.trace import Trace

_CURES = {
    "Dynamic shape operator": "A boolean mask is captured under fullgraph=True, or with"
    " torch._dynamo.config.capture_dynamic_output_shape_ops = True.",
    "Tensor.item": "A tensor's value is captured with"
    " torch._dynamo.config.capture_scalar_outputs = True.",
    "Data-dependent branching": "A branch or an assert on a tensor's value can be moved out of the"
    " compiled function.",
}


def break_notes(trace: Trace, families: Iterable[Family], replaced: Iterable[Match]) -> list[str]:
    """Returns one note if Dynamo ended the graph in the middle of a family's computation."""
    if (found := graph_break(trace.module)) is None:
        return []
    done = {value for match in replaced for value in match.covers}
    unfinished = ((family, x) for family in families for x in family.unfinished(trace))
    if (cut := next((pair for pair in unfinished if pair[1] not in done), None)) is None:
        return []
    (reason, file, line), (family, value) = found, cut
    if "generic_jump" in reason:  # Dynamo's name for such a branch, if it can resume after it
        reason = "Data-dependent branching"
    cure = next((f" {cure}" for clue, cure in _CURES.items() if clue in reason), "")
    summary = reason.strip().splitlines()[0].rstrip(".")
    return [
        f"The graph breaks at {Path(file).name}:{line} ({summary}). No {family.name} match reaches"
        f" across it from {value.origin}.{cure}"
    ]
