"""Canonical forms of searches, for all families: max, min, `topk`, and one end of a `sort`."""

from typing import NamedTuple

from fused_backend.graph.call import Call
from fused_backend.graph.sizes import Size, same, same_shape, size_hint
from fused_backend.graph.trace import Value
from fused_backend.graph.values import reduced_dims
from fused_backend.graph.views import Along, At, view_map

EXTREMES = ("max", "amax", "argmax", "min", "amin", "argmin")


class Extreme(NamedTuple):
    """The maximum or minimum along `dims`, or its index. NaN wins in both."""

    dims: list[int]
    largest: bool
    is_index: bool
    splits_gradient: bool  # tied entries split the gradient evenly, as in `amax`


class Selection(NamedTuple):
    """The best `k` entries along `dim` of the input of `ranking`, a result of `topk` or `sort`."""

    ranking: Value
    dim: int
    k: Size
    largest: bool
    taken: Along | At | None = None  # the part of those k that a view of a sort takes
    is_reversed: bool = False  # they are the sort's last entries, so the best one comes last

    @property
    def source(self) -> Value:
        return self.ranking.args[0]

    @property
    def is_index(self) -> bool:
        return self.ranking.output == 1

    def of(self, best: Call) -> Call:
        """Returns the program's result, given the best k entries along `dim`, best first."""
        if self.is_reversed:
            best = best.flip(self.dim)
        elif isinstance(self.taken, Along):
            best = best.narrow(self.dim, self.taken.start, self.k - self.taken.start)
        elif self.taken:
            best = best.select(self.dim, self.taken.position)
        return best.contiguous()


def extreme(value: Value) -> Extreme | None:
    if value.name not in EXTREMES or len(value.inputs) != 1:
        return None
    is_index = value.output == 1 or value.name.startswith("arg")
    splits_gradient = value.output is None and not is_index
    return Extreme(reduced_dims(value), value.name.endswith("max"), is_index, splits_gradient)


def searches_in(user: Value) -> list[Value]:
    """Returns the searches that the op `user` performs.

    That is the op itself for a max, min or `topk`. For a sort it is the views of its result,
    provided that each takes only the first entries.
    """
    if user.name == "sort":
        return _heads_of(user)
    return [user] if extreme(user) or (user.name == "topk" and user.ndim) else []


def selection(value: Value) -> Selection | None:
    """Returns `value` as a `Selection`, or None if it is not one.

    The last entries of a sort are searched for from the other end, which orders ties differently.
    So they qualify only if the sort need not be stable, and nothing else reads its order, even
    through another sort of the same tensor.
    """
    found = _selection(value)
    if not (found and found.is_reversed):
        return found
    sort = found.ranking
    results = (x for x in sort.args[0].users if x.name == "sort")
    is_free = not sort.get("stable") and all(map(_is_read_only_at_the_end, results))
    return found if is_free else None


def _selection(value: Value) -> Selection | None:
    if value.name == "topk" and value.ndim:
        return Selection(value, value["dim"] % value.ndim, value["k"], value["largest"])
    if value.name not in ("slice", "select") or _changes_nothing(value):
        return None
    sort = value.args[0]
    while _changes_nothing(sort):
        sort = sort.args[0]
    dims = view_map(value)
    if sort.name != "sort" or not dims or (value["dim"] - sort["dim"]) % sort.ndim:
        return None
    dim, descending = sort["dim"] % sort.ndim, sort["descending"]
    if isinstance(taken := dims[dim], At):
        return Selection(sort, dim, taken.position + 1, descending, taken)
    if taken.step != 1 or size_hint(value.shape[dim]) == 0:
        return None
    if not same(end := taken.start + value.shape[dim], sort.shape[dim]):
        return Selection(sort, dim, end, descending, taken)
    return Selection(sort, dim, value.shape[dim], not descending, is_reversed=True)


def _is_read_only_at_the_end(sort: Value) -> bool:
    views = _selecting_views(sort)
    return views is not None and all(x.is_reversed for x in views.values())


def _heads_of(sort: Value) -> list[Value]:
    views = _selecting_views(sort) or {}
    return [*views] if all(x.taken for x in views.values()) else []


def _selecting_views(sort: Value) -> dict[Value, Selection] | None:
    """The views that read a result of a sort, or None if anything but a selection reads it."""
    views, whole = {}, [sort]
    for value in whole:
        whole += filter(_changes_nothing, value.users)
        for view in (x for x in value.users if not _changes_nothing(x)):
            if not ((found := _selection(view)) and found.ranking is sort):
                return None
            views[view] = found
    return None if any(x.escapes_at for x in whole) else views


def _changes_nothing(value: Value) -> bool:
    return value.name in ("slice", "alias") and same_shape(value.shape, value.args[0].shape)
