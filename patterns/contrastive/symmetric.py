"""CLIP's sum of two cross-entropies, as one loss.

Its terms get the same upstream gradient, so that one op can form the gradients during forward.
Their common weight moves behind the sum, which needs it to be finite, as `scaling` has a constant.
"""

from dataclasses import replace
from typing import NamedTuple

from fused_backend.graph.call import Call
from fused_backend.graph.contraction import Scalar, scaling
from fused_backend.graph.trace import Value
from fused_backend.patterns.contrastive.blocks import Product, Request, unplanned
from fused_backend.patterns.contrastive.plan import requests_in


class _Term(NamedTuple):
    """`weight` times the cross-entropy of square logits with their diagonal."""

    value: Value
    weight: Scalar
    logits: Product
    reduction: str


def with_symmetric_sum(results: dict[Value, Call]) -> dict[Value, Call]:
    """`results`, with the sum in the place of two such losses if nothing else needs a softmax."""
    terms = {value: term for value, call in results.items() if (term := _term(value, call))}
    others = {value: call for value, call in results.items() if value not in terms}
    if len(terms) != 2 or {r.kind for r in requests_in(others.values())} - {"argmax", "maximum"}:
        return results
    first, second = terms.values()
    total = first.value.only_user
    if not total or total is not second.value.only_user or total.name != "add":
        return results
    mirrored = replace(second.logits, a=second.logits.b, b=second.logits.a)
    is_even = total["alpha"] == 1 and first.weight == second.weight
    if not is_even or (first.logits, first.reduction) != (mirrored, second.reduction):
        return results
    if any(value.tracked != total.tracked for value in (*terms, first.value, second.value)):
        return results
    loss = Request("symmetric", first.logits, reduction=first.reduction)
    return others | {total: first.weight.times(loss.answer())}


def _term(value: Value, call: Call) -> _Term | None:
    if call.target is not unplanned or (loss := call.args[0]).kind != "cross_entropy":
        return None
    z = loss.logits
    is_plain = not (z.per_query or z.bias or z.softcap or z.excluded)
    if not (is_plain and loss.takes_diagonal_of(z)) or loss.reduction == "none":
        return None
    user = value.only_user
    if user and (scaled := scaling(user)) and scaled[0] is value and not scaled[1].tensor:
        return _Term(user, scaled[1], z, loss.reduction)
    return _Term(value, Scalar(), z, loss.reduction)
