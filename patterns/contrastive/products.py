"""Finds the all-pairs products in a graph, and the values that have an entry for each pair."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import nn

from fused_backend._torch import size_hint
from fused_backend.formula.aten import RULES
from fused_backend.graph.call import Call
from fused_backend.graph.contraction import Contraction, Operand, contraction
from fused_backend.graph.fates import is_layer
from fused_backend.graph.lift import lacking_function
from fused_backend.graph.record import example
from fused_backend.graph.sizes import Size, is_one, product, without_ones
from fused_backend.graph.trace import Trace, Value
from fused_backend.graph.values import converts_its_terms, is_cast, reduced_dims, selecting_mask
from fused_backend.graph.views import INNER, RESHAPES, Axis, Load, is_rearrangement
from fused_backend.ops._checks import FLOATS
from fused_backend.patterns.contrastive.elementwise import ELEMENTWISE_LOSSES, is_unreduced_loss
from fused_backend.patterns.contrastive.frames import Frame
from fused_backend.patterns.contrastive.terms import Refused, Score

_LOG_SOFTMAXES = ("cross_entropy", "_log_softmax", "logsumexp")
_EXTREMES = ("max", "amax", "min", "amin", "logsumexp")
_RANKINGS = ("topk", "sort")
# Ops that are neither pointwise nor views, but whose result still has an entry for each pair.
_CARRIERS = (
    *("cat", "stack", "_log_softmax", "_softmax", "fill_diagonal", "index_put", "scatter"),
    *("triu", "tril", "roll"),
)
_SELECTIONS = (
    "select",
    "slice",
    "diagonal",
    "diagonal_copy",
    "index",
    "index_select",
    "masked_select",
)
# How many values derived from the reductions a `Reach` follows, beyond the reductions themselves.
_MOST_STATISTICS = 256
# The least ratio of outputs to input features at which a linear layer counts as a head. The
# projections inside a transformer, whose outputs are always read, widen by up to 7 times. A
# vocabulary of 32,000 over 4096 features widens by 7.8.
_LEAST_WIDENING = 7.5


@dataclass(eq=False)
class Reach:
    """Products whose results are combined, and the values computed from them up to the next layer.

    `matrices` are the values that have an entry for each pair. `statistics` are the reductions of
    those matrices, and values computed from the reductions.
    """

    products: dict[Value, Contraction] = field(default_factory=dict)
    matrices: set[Value] = field(default_factory=set)
    statistics: set[Value] = field(default_factory=set)
    in_order: list[Value] = field(default_factory=list)  # both sets, in topological order
    # Maps a product that repeats an earlier one to that one, and to whether it is its transpose.
    twins: dict[Value, tuple[Value, bool]] = field(default_factory=dict)

    def __contains__(self, value: Value) -> bool:
        return value in self.matrices or value in self.statistics

    @property
    def first(self) -> Value:
        return next(iter(self.products))

    @property
    def device(self) -> torch.device:
        return self.first.device

    @property
    def dtypes(self) -> set[torch.dtype]:
        return {found.dtype for found in self.products.values()}

    @cached_property
    def _names(self) -> set[str]:
        return {user.name for value in self.matrices for user in value.users}

    @property
    def has_softmax(self) -> bool:
        return not self._names.isdisjoint((*_LOG_SOFTMAXES, "_softmax", "exp"))

    @property
    def looks_like_scores(self) -> bool:
        is_ranked = not self._names.isdisjoint(_RANKINGS)
        return any(is_scores(x, found.length, is_ranked) for x, found in self.products.items())

    @property
    def is_part_of_a_network(self) -> bool:
        """Whether the matrices are activations or attention weights, which need no analysis."""
        users = (
            user for value in self.matrices for user in value.users if user not in self.products
        )
        return self._names.isdisjoint(_LOG_SOFTMAXES) and any(map(is_layer, users))

    def follows_extreme(self, value: Value) -> bool:
        """Whether `value` is a statistic that derives from a maximum, a minimum or a logsumexp.

        Some of the scores would have to cancel exactly against such a statistic.
        """
        waiting = [value] if value in self.statistics else []
        for statistic in waiting:
            waiting += [x for x in statistic.inputs if x in self.statistics and x not in waiting]
        return any(x.name in _EXTREMES for x in waiting)

    def whole_score(self, value: Value) -> Score:
        """The `Score` of the whole product `value`.

        Its columns run along the last axis that only one of the operands has.
        """
        axes = reversed(Load.whole(value).axes)
        dim = next(axis for axis in axes if _sides(value, self.products[value], axis)).number
        return self.score(value, Frame.whole(value, dim))

    def score(self, value: Value, frame: Frame) -> Score:
        """The `Score` of the product `value`, for the rows and columns that `frame` selects.

        The frame's columns must run along an axis that only one of the operands has.
        """
        if value in self.twins:
            value, is_transposed = self.twins[value]
            frame = Frame(frame.rows, frame.columns, frame.dim ^ is_transposed)
        found, rows, columns = self.products[value], frame.rows, frame.columns
        if not (rows and columns and (sides := _sides(value, found, Axis(frame.dim)))):
            raise Refused("they can only be reduced over the rows of one of their operands")
        columns.refuse_if_cut()
        (a, b), per_query = sides, len(sides[1].axes) > 1
        axes: list[Axis | None] = [x for x in Load.whole(value).axes if x != Axis(frame.dim)] or [
            None
        ]
        left, right = (
            a.arranged([*axes, INNER]),
            b.arranged([*axes * per_query, Axis(frame.dim), INNER]),
        )
        if len(axes) > 1:
            left, right = left.flatten(0, -2), right.flatten(0, -3) if per_query else right
        if found.cosine_eps is not None:
            left, right = (_unit(x, found.cosine_eps).to(found.dtype) for x in (left, right))
        if per_query and not columns.is_whole:
            right = columns.of(right.transpose(0, 1)).transpose(0, 1)
        right = rows.of(right) if per_query else columns.of(right)
        trains = _is_trained(a), _is_trained(b)
        sizes = rows.length, columns.length, found.length
        return Score(
            rows.of(left, product(frame.row_shape(value)), 2),
            right,
            *sizes,
            found.dtype,
            value,
            trains,
            per_query,
        )


def reaches(trace: Trace) -> tuple[list[Reach], dict[Value, str]]:
    """The trace's `Reach`es, and the reason why each rejected product is in none of them."""
    owners: dict[Value, Reach] = {}
    refusals: dict[Value, str] = {}
    earlier: dict[Hashable, Value] = {}
    for value in trace.values:
        sources = [owners[x] for x in value.inputs if x in owners]
        if sources and _carries(value):
            _join(owners, sources, value)
        elif len(sources) > 1 and value.name in ("cross_entropy", *ELEMENTWISE_LOSSES):
            _merged(owners, sources)
        elif (found := _product(value)) and not (value.name == "sum" and sources):
            if reason := _why_no_scores(value, found):
                refusals[value] = reason
                continue
            own = Reach({value: found})
            if twin := _twin(value, found, earlier):
                own.twins[value] = twin
            others = [x for x in (twin and twin[0], found.bias and value["self"]) if x in owners]
            _join(owners, [*(owners[x] for x in others), own], value)
    found_reaches = [*dict.fromkeys(owners.values())]
    for reach in found_reaches:
        reach.products = dict(sorted(reach.products.items(), key=lambda x: x[0].step.position))
    return found_reaches, refusals


def _product(value: Value) -> Contraction | None:
    """The value as a contraction, if it is one.

    A matrix-vector product counts only if it feeds `topk` or `sort`, as one query's scores do.
    """
    last = value
    while value.name == "mv" and last.only_user and _is_pointwise(last.only_user):
        last = last.only_user
    return contraction(value, takes_mv=any(x.name in _RANKINGS for x in last.users))


def add_statistics(reach: Reach, reductions: list[Value]) -> None:
    """Adds the reductions to `reach.statistics`, and then, breadth first and up to a limit, the
    values that pointwise ops, views, `cat`, sums and means compute from them.
    """
    waiting = list(reductions)
    for value in waiting:
        if value not in reach and len(reach.statistics) < _MOST_STATISTICS + len(reductions):
            reach.statistics.add(value)
            waiting += [
                x
                for x in value.users
                if _is_pointwise(x) or is_rearrangement(x) or x.name in ("cat", "sum", "mean")
            ]


def is_scores(value: Value, width: Size, is_ranked: bool = False) -> bool:
    """Whether a product looks like a matrix of scores, and not like a hidden layer's output.

    `width` is its inner dimension. A product with a single vector counts only if it `is_ranked`,
    that is, if it feeds `topk` or `sort`.
    """
    sizes = [size for size in map(size_hint, value.shape) if size != 1]
    if len(sizes) < 2:
        return is_ranked and bool(sizes) and widens_like_a_head(sizes[0], width)
    if any(map(_is_parameter, value.inputs)):
        return widens_like_a_head(sizes[-1], width)
    return sizes[-1] > size_hint(width) or sizes[-1] == sizes[-2]


def widens_like_a_head(classes: Size, features: Size) -> bool:
    return size_hint(classes) >= _LEAST_WIDENING * size_hint(features)


def _is_parameter(operand: Value) -> bool:
    while is_cast(operand) or is_rearrangement(operand):
        operand = operand.args[0]
    return isinstance(example(operand.step.node), nn.Parameter)


def is_over_a_stack(value: Value) -> bool:
    """Whether the op combines a few tensors elementwise, as `stack([x, y]).logsumexp(0)` does."""
    if value.name not in ("sum", "mean", "logsumexp") or value.args[0].name != "stack":
        return False
    stack = value.args[0]
    is_along_it = reduced_dims(value) == [stack["dim"] % stack.ndim] and not value.get("keepdim")
    return is_along_it and not converts_its_terms(value)


def _is_pointwise(value: Value) -> bool:
    is_known = value.name in RULES or is_cast(value) or is_unreduced_loss(value)
    return is_known or lacking_function(value) is not None


def _carries(value: Value) -> bool:
    """Whether the op's result still has an entry for each pair, or for many of the pairs."""
    if value.name in _SELECTIONS:
        is_masked = value.name in ("index", "masked_select") and selecting_mask(value)
        regains_rows = any(
            x.name in RESHAPES and len(without_ones(x.shape)) > 1 for x in value.users
        )
        return (
            bool(is_masked and regains_rows)
            or len(without_ones(value.shape)) > 1
            or _keeps_shape(value)
        )
    return (
        _is_pointwise(value)
        or is_rearrangement(value)
        or value.name in _CARRIERS
        or is_over_a_stack(value)
    )


def _keeps_shape(value: Value) -> bool:
    return len(without_ones(value.shape)) == len(without_ones(value.args[0].shape))


def _join(owners: dict[Value, Reach], reaches: list[Reach], value: Value) -> None:
    owners[value] = _merged(owners, reaches)
    owners[value].matrices.add(value)


def _merged(owners: dict[Value, Reach], reaches: list[Reach]) -> Reach:
    """Merges the smaller reaches into the largest, so a deep network takes nearly linear time."""
    largest = max(reaches, key=lambda x: len(x.matrices))
    for other in {*reaches} - {largest}:
        largest.products |= other.products
        largest.twins |= other.twins
        largest.matrices |= other.matrices
        owners |= dict.fromkeys(other.matrices, largest)
    return largest


def _why_no_scores(value: Value, found: Contraction) -> str | None:
    if other := next((x for x in (found.dtype, value.dtype) if x not in FLOATS), None):
        return f"the kernels do not compute in {other}"
    if not any(_sides(value, found, axis) for axis in Load.whole(value).axes):
        return "both operands have a batch dimension, and the fused losses take none"
    return None


def _sides(value: Value, found: Contraction, columns: Axis) -> tuple[Operand, Operand] | None:
    """The operand that gives the rows and the one that gives the columns, or None if the columns
    cannot run along that axis. The second operand may have separate vectors for each row.
    """
    axes = Load.whole(value).axes
    for a, b in ((found.left, found.right), (found.right, found.left)):
        has_own_axis = [axis for axis in b.axes if axis not in a.axes] == [columns]
        if has_own_axis and {*a.axes, columns} == set(axes) and len(b.axes) in (1, len(axes)):
            return a, b
    return None


def _twin(
    value: Value, found: Contraction, earlier: dict[Hashable, Value]
) -> tuple[Value, bool] | None:
    """The earlier product that `value` repeats, and whether `value` is its transpose.

    For example, `(s * b) @ a.T` after `(s * a) @ b.T` is read as the transpose of the earlier
    product. That assumes `s * a` is finite wherever `s * b` is. Otherwise eager's first product is
    not finite either.
    """
    whole = found.factored()
    if (
        value.ndim != 2
        or any(map(is_one, value.shape))
        or not (sides := _sides(value, whole, Axis(1)))
    ):
        return None
    if len(sides[1].axes) > 1 or found.scalar.number != 1:
        return None
    a, b = (x.arranged([*x.axes, INNER]) for x in sides)
    others = whole.scalar, whole.cosine_eps, whole.is_distance, whole.dtype
    for is_transposed, operands in enumerate([(a, b), (b, a)]):
        if (key := (*operands, *others)) in earlier:
            return earlier[key], bool(is_transposed)
    earlier[(a, b, *others)] = value
    return None


def _is_trained(operand: Operand) -> bool:
    return operand.load.value.requires_grad and not operand.load.detached


def _unit(vectors: Call, eps: float) -> Call:
    """Normalises as `F.cosine_similarity` does, whose gradient ignores the clamp to `eps`."""
    vectors = vectors.float()
    norm = Call(torch.linalg.vector_norm, vectors, dim=-1, keepdim=True)
    return vectors / (norm - norm.detach() + eps).where(norm.lt(eps), norm)
