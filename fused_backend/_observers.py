"""Tells the log, and whoever is listening, what became of each compiled graph."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torch import fx

from fused_backend._report import Report
from fused_backend._torch import graph_break

log = logging.getLogger("fused_backend")

_listeners: list[Report] = []
_CURES = {
    "Dynamic shape operator": "A boolean mask is captured under fullgraph=True, or with"
    " torch._dynamo.config.capture_dynamic_output_shape_ops = True.",
    "Tensor.item": "A tensor's value is captured with"
    " torch._dynamo.config.capture_scalar_outputs = True.",
    "Data-dependent branching": "A branch or an assert on a tensor's value can be moved out of the"
    " compiled function.",
}


def with_graph_break(report: Report, module: fx.GraphModule) -> Report:
    """`report`, and a note if the graph ends before the user's function does."""
    if (found := graph_break(module)) is None:
        return report
    reason, file, line = found
    cure = next((f" {cure}" for clue, cure in _CURES.items() if clue in reason), "")
    summary = reason.strip().splitlines()[0].rstrip(".")
    note = f"The graph breaks at {Path(file).name}:{line}, and no match reaches across ({summary})."
    return Report(report.matches, [*report.notes, note + cure])


def publish(report: Report) -> None:
    for line in (*report.matches, *report.notes):
        log.info("%s", line)
    for listener in _listeners:
        listener.extend(report)


@contextmanager
def listening() -> Iterator[Report]:
    """A report that grows with each graph that is compiled meanwhile."""
    _listeners.append(report := Report())
    try:
        yield report
    finally:
        _listeners[:] = [other for other in _listeners if other is not report]
