"""Matches a whole small InfoNCE without gradients, where launch overhead outweighs the GEMMs."""

import math

import torch

from fused_backend._torch import size_hint
from fused_backend.graph.call import Call
from fused_backend.graph.contraction import Operand, contraction, scaling
from fused_backend.graph.sizes import is_one, same_shape
from fused_backend.graph.trace import Value
from fused_backend.graph.values import is_cast, plain_number, reduced_dims
from fused_backend.graph.views import INNER, Axis, Load
from fused_backend.patterns.contrastive.constants import constant
from fused_backend.patterns.contrastive.cost import is_bound_by_launches
from fused_backend.patterns.contrastive.evaluate import Evaluator
from fused_backend.patterns.contrastive.forms import Form, form_of
from fused_backend.patterns.contrastive.frames import Frame, Retry, Side
from fused_backend.patterns.contrastive.losses import Loss
from fused_backend.patterns.contrastive.terms import Refused


def whole_infonce(loss: Loss) -> tuple[Value, Call] | None:
    """The mean loss and the one call that computes it, if the program uses no other result."""
    joins, end = [value for value in loss.matrices if value.name == "cat"], loss.root
    if (
        not end
        or end.requires_grad
        or end.name not in ("cross_entropy", "logsumexp")
        or loss.escapes
    ):
        return None
    if len(joins) != 1 or len(joins[0]["tensors"]) != 2 or end.inputs[0].ndim != 2:
        return None
    own, others = joins[0]["tensors"]
    if own.ndim != 2 or not is_one(own.shape[1]) or joins[0]["dim"] % 2 != 1:
        return None
    if _before_scaling(end.inputs[0]) is not joins[0]:
        return None  # The positives' column may have been treated unlike the others.
    if not (forms := _negatives(loss, end.inputs[0], others)):
        return None
    (logits, joined), z = forms, forms[0].score
    if not (z.a.value and z.b.value and is_bound_by_launches(*map(size_hint, (z.m, z.n, z.d)))):
        return None
    # Constant factors on unit vectors may be applied after their product, which cannot overflow.
    (a, a_factor), (b, b_factor) = map(_factored, (z.a.value, z.b.value))
    (positive, factor), whole_factor = _unscaled(own), logits.scalar.number * a_factor * b_factor
    rescaled = logits.scalar.number / joined.scalar.number
    root = _mean_loss(loss, end, positive, whole_factor) if whole_factor else None
    is_even = math.isclose(factor * rescaled, whole_factor, rel_tol=1e-12)
    if not root or root.requires_grad or not is_even:
        return None
    call = _infonce_call(a, b, positive, 1 / whole_factor)
    return (root, call) if call else None


def _negatives(loss: Loss, logits: Value, others: Value) -> tuple[Form, Form] | None:
    """The forms of the negatives' scores, in the final `logits` and before the `cat` (`others`).

    Returns None unless both are the same product, scaled only by constants.
    """
    whole = Frame.whole(others, 1)
    behind_the_first = Frame(whole.rows, Side(others.shape[1], (1, others.shape[1])), 1)
    if not same_shape(logits.shape, (others.shape[0], others.shape[1] + 1)):
        return None
    try:
        terms = map(loss.reducer.entries.term, (logits, others), (behind_the_first, whole))
        final, joined = (form_of(x, Evaluator(logits.device)) for x in terms)
    except (Refused, Retry):
        return None
    is_plain = final and final.is_plain and not final.scalar.tensor
    return (final, joined) if final and joined and is_plain and final.over(joined) else None


def _infonce_call(a: Value, b: Value, cosines: Value, temperature: float) -> Call | None:
    """The call of the op, if `a` and `b` are normalised, and `cosines` compares the queries from
    which `a` was made with their positives.
    """
    unit_a, unit_b, pair = _normalised(a), _normalised(b), _cosines(cosines)
    if not (unit_a and unit_b and pair):
        return None
    (query, eps), (negatives, negatives_eps), (first, second, positive_eps) = unit_a, unit_b, pair
    tensors = query, second if first is query else first, negatives
    if query not in (first, second) or eps != negatives_eps or len({x.dtype for x in tensors}) > 1:
        return None
    floors = dict(eps=eps, positive_eps=positive_eps)
    return Call(torch.ops.fused.infonce.default, *map(Call.of, tensors), temperature, **floors)


def _factored(value: Value) -> tuple[Value, float]:
    """Splits `value` into a tensor and a constant factor, which is 1 if there is none."""
    scaled = scaling(value)
    return (scaled[0], scaled[1].number) if scaled and not scaled[1].tensor else (value, 1.0)


def _before_scaling(value: Value) -> Value:
    source, _ = _unscaled(value)
    return _before_scaling(source.args[0]) if is_cast(source) else source


def _unscaled(value: Value) -> tuple[Value, float]:
    """Looks back through constant factors, and views that have each element once."""
    factor = 1.0
    while True:
        load = Load.whole(value).resolved()
        repeats = len(load.axes) < sum(not is_one(size) for size in value.shape)
        value = load.value if load.value.numel_hint == value.numel_hint and not repeats else value
        if not (scaled := scaling(value)) or scaled[1].tensor:
            return value, factor
        value, factor = scaled[0], factor * scaled[1].number


def _mean_loss(loss: Loss, end: Value, positive: Value, factor: float) -> Value | None:
    """The value of `cross_entropy(logits, zeros)` or `(logsumexp(logits) - positive).mean()`."""
    if end.name == "cross_entropy":
        target, is_smoothed = end["target"], plain_number(end["label_smoothing"]) != 0
        is_mean = end["reduction"] == 1 and not end["weight"] and end["ignore_index"] != 0
        picks_positives = not target.dtype.is_floating_point and constant(target) == 0
        is_plain = is_mean and picks_positives and not is_smoothed
        return end if is_plain and [*loss.results] == [end] else None
    if end.ndim != 1 or reduced_dims(end) != [1]:
        return None
    gap = end.only_user
    mean = gap.only_user if gap else None
    if not (gap and mean and gap.name == "sub" and mean.name == "mean" and gap.args[0] is end):
        return None
    own = gap.args[1]
    if not isinstance(own, Value) or own.ndim != 1 or gap["alpha"] != 1:
        return None
    if set(loss.results) - {end, own}:
        return None
    if own.name == "select" and own.args[0] is end.args[0]:
        return mean if (own["dim"] % 2, own["index"]) == (1, 0) else None
    source, own_factor = _unscaled(own)
    return mean if source is positive and math.isclose(own_factor, factor, rel_tol=1e-12) else None


def _cosines(value: Value) -> tuple[Value, Value, float] | None:
    """The two matrices and the `eps` of their norms, if `value` is their row-wise cosine."""
    found = contraction(value)
    if not found or found.is_distance:
        return None
    if found.scalar.tensor or found.scalar.number != 1 or found.bias:
        return None
    first, second = _matrix(found.left), _matrix(found.right)
    if not (first and second):
        return None
    if found.cosine_eps is not None:
        return first, second, found.cosine_eps
    left, right = _normalised(first), _normalised(second)
    return (left[0], right[0], left[1]) if left and right and left[1] == right[1] else None


def _matrix(operand: Operand) -> Value | None:
    is_as_stored = operand.load.index == (Axis(0), INNER) and not operand.casts
    return operand.load.value if is_as_stored else None


def _normalised(value: Value) -> tuple[Value, float] | None:
    """`x` and `eps`, if `value` is `F.normalize(x, dim=1, eps=eps)` or `x / x.norm(...)`."""
    is_quotient = value.name == "div" and not value.get("rounding_mode")
    if not is_quotient or value.ndim != 2 or len(value.inputs) != 2:
        return None
    load, eps = Load.whole(value).broadcast(value.args[1]).resolved(), 0.0
    if load.value.name in ("clamp_min", "clamp") and load.value.get("max") is None:
        if (floor := plain_number(load.value["min"])) is None:
            return None
        load, eps = load.broadcast(load.value["self"]).resolved(), floor
    norm = load.value
    if norm.name != "linalg_vector_norm" or norm["self"] is not value.args[0]:
        return None
    is_of_rows = load.axes == [Axis(0)] and reduced_dims(norm) == [1]
    return (norm["self"], eps) if is_of_rows and norm["ord"] == 2 else None
