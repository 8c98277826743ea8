"""Recognises a matrix that is indexed out of a smaller table, so a search need not store it."""

from typing import NamedTuple

import torch

from fused_backend.graph.call import Call, checked_index
from fused_backend.graph.sizes import Size, same_shape
from fused_backend.graph.views import INNER, Axis, Load
from fused_backend.ops._checks import FLOATS


class Lookup(NamedTuple):
    """An element that an index picks along INNER, such as the score for a box's class."""

    table: Load
    at: Load  # the index
    size: Size
    wraps: bool  # a negative index counts from the end

    @staticmethod
    def of(load: Load) -> "Lookup | None":
        """The lookup behind `load`. None unless the index varies along fewer axes than `load`."""
        value, pair = load.value, load.index
        if value.name not in ("gather", "index", "index_select") or value.dtype not in FLOATS:
            return None
        source, indices = value.args[0], value.get("indices") or [value["index"]]
        dim = len(indices) - 1 if value.name == "index" else value["dim"] % max(source.ndim, 1)
        index, others = indices[-1], [*source.shape[:dim], *source.shape[dim + 1 :]]
        if any(indices[:-1]) or index.dtype not in (torch.int32, torch.int64) or not source.ndim:
            return None
        end = dim + (1 if value.name != "index" else index.ndim)
        if not same_shape(others, [*value.shape[:dim], *value.shape[end:]]) or not index.ndim:
            return None
        found = Lookup(
            load.into(source, (*pair[:dim], INNER, *pair[end:])),
            load.into(index, pair if value.name == "gather" else pair[dim:end]).resolved(),
            source.shape[dim],
            value.name == "index",
        )
        is_plain = INNER in found.table.index and index.device == value.device
        return found if is_plain and {*found.at.axes} < {*load.axes} else None

    def lanes(self, axes: list[Axis]) -> Call:
        """The index, range-checked and converted to float32, since all operands are floats."""
        index = self.at.arranged(axes).long()
        index = index.where(index.ge(0), index + self.size) if self.wraps else index
        return checked_index(index, self.size).float()
