"""Recognises `labels[torch.where(mask)[1]] = ...`, with which detectors mark matched anchors.

That assignment only needs to know whether each column of the mask holds a True. It does not need
the list of those pairs.
"""

from fused_backend.graph.aliasing import is_only_alias
from fused_backend.graph.call import Call
from fused_backend.graph.sizes import same_shape
from fused_backend.graph.trace import Value


def only_marks(indices: Value) -> bool:
    """Whether these are a matrix's nonzero rows or columns, used only to assign to vectors."""
    if indices.name != "nonzero_indices" or indices.escapes_at or indices["self"].ndim != 2:
        return False
    writes = [x for x in indices.users if x.name == "index_put"]
    sources = [_source(write, indices) for write in writes]
    reads = {x["values"] for x in writes if x["values"].only_user is x}
    return all(sources) and {*indices.users} <= {*writes, *reads}


def as_selections(indices: Value, is_marked: Call) -> dict[Value, Call]:
    """Rewrites each assignment at `indices` as a `where`, given a bool for each target element."""
    sources = {x: _source(x, indices) for x in indices.users if x.name == "index_put"}
    return {
        write: Call.of(source).where(is_marked.bool(), Call.of(write["self"]))
        for write, source in sources.items()
        if source
    }


def _source(write: Value, indices: Value) -> Value | None:
    """What `write` assigns: a scalar, or a vector that it reads at the same indices.

    In both cases a repeated index changes nothing. Any other assignment gives None.
    """
    target, source = write["self"], write["values"]
    shape = [indices["self"].shape[indices.output or 0]]
    if write["accumulate"] or write.requires_grad or [*write["indices"]] != [indices]:
        return None
    if write.in_place and not is_only_alias(write):
        return None
    if source.name == "index" and [*source["indices"]] == [indices]:
        source = source["self"]
        fits = same_shape(source.shape, shape)
    else:
        fits = source.ndim == 0
    return source if fits and same_shape(target.shape, shape) else None
