"""The private ops, one pass each, that the public ones are made of."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from fused_backend.ops._library import define_raw
from fused_backend.ops.contrastive import (
    launch_backward,
    launch_early,
    launch_forward,
    launch_infonce,
    reference,
)
from fused_backend.ops.contrastive.logits import (
    LOGITS_SCHEMA,
    Forward,
    Logits,
    Needs,
    Saved,
    Upstream,
    Wanted,
    empty_forward,
    result_dtype,
)

_FIELDS = len(Logits._fields)
Flat = Callable[..., tuple[Tensor, ...]]


def _flat_forward(forward: Callable[[Logits, Wanted], Forward]) -> Flat:
    return lambda *args: tuple(forward(Logits(*args[:_FIELDS]), Wanted(*args[_FIELDS:])))


def _flat_backward(backward: Callable[[Logits, Saved, Upstream, Needs], list[Tensor]]) -> Flat:
    def run(*args: Any) -> tuple[Tensor, ...]:
        z = Logits(*args[:_FIELDS])
        row_state, column_state, expected, *upstream, needs = args[_FIELDS:]
        saved = Saved(row_state, column_state, expected)
        gradients = backward(z, saved, Upstream(*upstream), Needs(*needs))
        return tuple(
            gradient.to(like.dtype) if needed else gradient
            for gradient, like, needed in zip(gradients, z.trainable, needs, strict=True)
        )

    return run


def _flat_early(early: Callable[[Logits, Wanted, Needs], list[Tensor]]) -> Flat:
    def run(*args: Any) -> tuple[Tensor, ...]:
        argmax, needs = args[_FIELDS:]
        return tuple(early(Logits(*args[:_FIELDS]), Wanted(0.0, argmax=argmax), Needs(*needs)))

    return run


def _empty_early(z: Logits, wanted: Wanted, needs: Needs) -> list[Tensor]:
    out = empty_forward(z, wanted)
    return [out.rows, out.argmax, *_empty_gradients(z, needs)]


def _empty_gradients(z: Logits, needs: Needs) -> list[Tensor]:
    pairs = zip(z.trainable, needs, strict=True)
    return [z.new(*t.shape) if needed and t is not None else z.new(0) for t, needed in pairs]


forward = define_raw(
    f"_similarity_forward({LOGITS_SCHEMA}, float? smoothing, bool columns, bool argmax,"
    " bool expected) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    cpu=_flat_forward(reference.forward),
    cuda=_flat_forward(launch_forward.forward),
    fake=_flat_forward(empty_forward),
)

backward = define_raw(
    f"_similarity_backward({LOGITS_SCHEMA}, Tensor row_state, Tensor column_state,"
    " Tensor expected, Tensor? grad_rows, Tensor? grad_columns, Tensor? grad_picked,"
    " Tensor? grad_totals, bool[] needs) -> (Tensor, Tensor, Tensor, Tensor)",
    cpu=_flat_backward(reference.backward),
    cuda=_flat_backward(launch_backward.backward),
    fake=_flat_backward(lambda z, saved, upstream, needs: _empty_gradients(z, needs)),
)

early = define_raw(
    f"_cross_entropy_with_gradients({LOGITS_SCHEMA}, bool argmax, bool[] needs)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    cpu=_flat_early(reference.early),
    cuda=_flat_early(launch_early.early),
    fake=_flat_early(_empty_early),
)

infonce = define_raw(
    "_infonce(Tensor query, Tensor positive, Tensor negatives, float temperature, float eps,"
    " float positive_eps) -> Tensor",
    cpu=reference.infonce,
    cuda=launch_infonce.infonce,
    fake=lambda query, *rest: query.new_empty((), dtype=result_dtype(query)),
)
