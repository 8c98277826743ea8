"""The private ops, one pass each, that the public ones are made of."""

from collections.abc import Callable
from typing import Any

import torch

from fused_backend.ops._library import arithmetic_dtype, define_raw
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
    Results,
    Saved,
    Upstream,
    Wanted,
    early_dtype,
    empty_forward,
)

_FIELDS, _SAVED = len(Logits._fields), len(Saved._fields)
_LOGITS = f"{LOGITS_SCHEMA}, bool tf32"
_WANTED = "float? smoothing, str reduction, bool columns"
Flat = Callable[..., Results]


def _flat_forward(forward: Callable[[Logits, Wanted], Forward]) -> Flat:
    return lambda *args: tuple(forward(Logits(*args[:_FIELDS]), Wanted(*args[_FIELDS:])))


def _flat_backward(backward: Callable[..., Results]) -> Flat:
    def run(*args: Any) -> Results:
        z = Logits(*args[:_FIELDS])
        smoothing, reduction, columns, *tensors, needs = args[_FIELDS:]
        wanted = Wanted(smoothing, reduction, columns)
        saved, upstream = Saved(*tensors[:_SAVED]), Upstream(*tensors[_SAVED:])
        gradients = backward(z, wanted, saved, upstream, Needs(*needs))
        return tuple(
            g if g is None or like is None or g.dtype == like.dtype else g.to(like.dtype)
            for g, like in zip(gradients, z.trainable, strict=True)
        )

    return run


def _flat_early(early: Callable[[Logits, Wanted, Needs], Results]) -> Flat:
    def run(*args: Any) -> Results:
        reduction, columns, argmax, needs = args[_FIELDS:]
        wanted = Wanted(0.0, reduction, columns, argmax)
        return tuple(early(Logits(*args[:_FIELDS]), wanted, Needs(*needs)))

    return run


def _empty_early(z: Logits, wanted: Wanted, needs: Needs) -> Results:
    out = empty_forward(z, wanted)
    return [out.rows, out.argmax, out.share, *_empty_gradients(z, needs, early_dtype(z))]


def _empty_gradients(z: Logits, needs: Needs, of_operands: torch.dtype | None = None) -> Results:
    dtypes = of_operands, of_operands, None, None
    return [
        z.new(*t.shape, dtype=dtype) if needed and t is not None else None
        for t, needed, dtype in zip(z.trainable, needs, dtypes, strict=True)
    ]


forward = define_raw(
    f"_similarity_forward({_LOGITS}, {_WANTED}, bool argmax, bool expected, bool maxima)"
    " -> (Tensor, Tensor?, Tensor?, Tensor?, Tensor, Tensor?, Tensor?, Tensor?)",
    cpu=_flat_forward(reference.forward),
    cuda=_flat_forward(launch_forward.forward),
    fake=_flat_forward(empty_forward),
)

backward = define_raw(
    f"_similarity_backward({_LOGITS}, {_WANTED}, Tensor row_state, Tensor? column_state,"
    " Tensor? expected, Tensor? share, Tensor? grad_rows, Tensor? grad_columns,"
    " Tensor? grad_picked, bool[] needs) -> (Tensor?, Tensor?, Tensor?, Tensor?)",
    cpu=_flat_backward(reference.backward),
    cuda=_flat_backward(launch_backward.backward),
    fake=_flat_backward(lambda z, wanted, saved, upstream, needs: _empty_gradients(z, needs)),
)

early = define_raw(
    f"_cross_entropy_with_gradients({_LOGITS}, str reduction, bool columns, bool argmax,"
    " bool[] needs) -> (Tensor, Tensor?, Tensor, Tensor?, Tensor?, Tensor?, Tensor?)",
    cpu=_flat_early(reference.early),
    cuda=_flat_early(launch_early.early),
    fake=_flat_early(_empty_early),
)

rescale = define_raw(
    "_rescale_gradient(Tensor gradient, Tensor upstream, Tensor share, ScalarType dtype) -> Tensor",
    cpu=reference.rescale,
    cuda=launch_early.rescale,
    fake=lambda gradient, upstream, share, dtype: gradient.new_empty(gradient.shape, dtype=dtype),
)

infonce = define_raw(
    "_infonce(Tensor query, Tensor positive, Tensor negatives, float temperature, float eps,"
    " float positive_eps) -> Tensor",
    cpu=reference.infonce,
    cuda=launch_infonce.infonce,
    fake=lambda query, *rest: query.new_empty((), dtype=arithmetic_dtype(query.dtype)),
)
