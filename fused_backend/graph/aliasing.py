"""Finds where a program could tell a replacement, a new dense tensor, from the original."""

from collections.abc import Iterable

from fused_backend.graph.nodes import target_name
from fused_backend.graph.trace import Step, Value


def is_only_alias(written: Value) -> bool:
    """Whether an in-place write is visible only through the tensor that was written."""
    is_whole = written.storage.local and written.fills_storage
    return is_whole and all(user.name for user in written.users if not user.in_place)


def write_to_an_implicit_copy(view: Value) -> Step | None:
    """A write to a copy that `reshape` or `contiguous` has made of the view, if there is one.

    If the view has gaps, those ops may not copy its dense replacement. The write would then change
    that too.
    """
    if view.fills_storage:
        return None
    copies = (x for value in _with_its_views(view) for x in value.users if x.name == "clone")
    implicit = (x for x in copies if target_name(x.step.node) != "clone")
    return next((write.step for x in implicit for write in x.storage.writes), None)


def may_escape_overlapping(view: Value, others: Iterable[Value]) -> bool:
    """Whether the view and one of the `others` may share elements, and both leave the graph."""
    pairs = ((view, x) for x in others if x.storage is view.storage)
    return any(any(x.name == "slice" for x in pair) and all(map(_escapes, pair)) for pair in pairs)


def _escapes(value: Value) -> bool:
    return any(x.escapes_at for x in _with_its_views(value))


def _with_its_views(value: Value) -> list[Value]:
    found = [value]
    for view in found:  # grows during the loop
        found += [x for x in view.users if x.storage is value.storage and x not in found]
    return found
