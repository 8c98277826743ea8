"""Recognises CLIP's sum of two cross-entropies as a single loss.

Both terms get the same upstream gradient, so one op can form the gradients during forward. Their
common weight is applied after the sum. That needs a finite weight, which `scaling` guarantees for a
constant.
"""

from typing import NamedTuple

from fused_backend.graph.contraction import Scalar, scaling
from fused_backend.graph.trace import Value
from fused_backend.patterns.contrastive.forms import Form
from fused_backend.patterns.contrastive.losses import Loss


class Symmetric(NamedTuple):
    """`total` is `weight` times the row-wise plus the column-wise cross-entropy of `form`.

    The labels of both are the diagonal.
    """

    total: Value
    weight: Scalar
    form: Form
    reduction: str


def symmetric_sum(loss: Loss, entropies: dict[Value, Form]) -> Symmetric | None:
    """The combined loss, if `entropies` are its two directions and only their sum is used."""
    terms = [_term(loss, value, form) for value, form in entropies.items()]
    if len(terms) != 2 or not (terms[0] and terms[1]):
        return None
    first, second = terms[0], terms[1]
    total = first.total.only_user
    if (
        not total
        or total is not second.total.only_user
        or total.name != "add"
        or total["alpha"] != 1
    ):
        return None
    if first[1:] != second._replace(form=second.form.transposed())[1:]:  # type: ignore[arg-type]
        return None
    values = (*entropies, first.total, second.total)
    return (
        first._replace(total=total)
        if all(x.requires_grad == total.requires_grad for x in values)
        else None
    )


def _term(loss: Loss, value: Value, form: Form) -> Symmetric | None:
    """One direction of the loss with its constant weight, or None if it does not qualify."""
    entropy = loss.cross_entropy(value)
    assert entropy
    takes_diagonal = entropy.labels is form.diagonal and entropy.ignore_index < 0
    if not (form.is_plain and takes_diagonal) or entropy.smoothing or entropy.reduction == "none":
        return None
    user = value.only_user
    if user and (scaled := scaling(user)) and scaled[0] is value and not scaled[1].tensor:
        return Symmetric(user, scaled[1], form, entropy.reduction)
    return Symmetric(value, Scalar(), form, entropy.reduction)
