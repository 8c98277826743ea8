"""The private ops, one pass each, that the public ones are made of."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from fused_backend._torch import OpOverload
from fused_backend.ops._checks import arithmetic_dtype
from fused_backend.ops._library import define_raw
from fused_backend.ops.contrastive import (
    launch_backward,
    launch_forward,
    launch_infonce,
    launch_with_gradients,
    reference,
)
from fused_backend.ops.contrastive.arguments import LogitsPass
from fused_backend.ops.contrastive.logits import (
    LOGITS_SCHEMA,
    Logits,
    Needs,
    Results,
    Saved,
    Upstream,
    Wanted,
    empty_forward,
    stored_gradient_dtype,
)
from fused_backend.ops.plan import Pass, Plan

_FIELDS, _SAVED = len(Logits._fields), len(Saved._fields)
_LOGITS = f"{LOGITS_SCHEMA}, bool tf32"
_WANTED = "float? smoothing, str reduction, bool columns"


def _define(
    schema: str,
    gathered: Callable[..., tuple[Any, ...]],
    *,
    cpu: Callable[..., Results],
    results: Callable[..., Results],
    steps: Callable[..., Results],
) -> OpOverload:
    """Defines a raw op whose first arguments are the fields of `Logits`.

    `gathered` groups the remaining arguments into records, starting with a `Wanted`. `cpu` and
    `results` take the `Logits` and those records. `steps` takes a `LogitsPass` in place of the
    `Logits`, and returns temporaries, which are then moved into the op's results.
    """

    def flat(function: Callable[..., Results]) -> Callable[..., Results]:
        return lambda *args: tuple(function(Logits(*args[:_FIELDS]), *gathered(*args[_FIELDS:])))

    def planned(plan: Plan, out: Results, *args: Any) -> None:
        z, (wanted, *others) = Logits(*args[:_FIELDS]), gathered(*args[_FIELDS:])
        if z.m == 0 or z.n == 0:
            plan.compute(out, flat(cpu), *args)
            return
        for made, result in zip(
            steps(LogitsPass(plan, z, wanted), wanted, *others), out, strict=True
        ):
            if result is not None:
                plan.move(made, into=result)

    return define_raw(schema, cpu=flat(cpu), cuda=Pass(flat(results), planned))


forward = _define(
    f"_similarity_forward({_LOGITS}, {_WANTED}, bool argmax, bool expected, bool maxima)"
    " -> (Tensor, Tensor?, Tensor?, Tensor?, Tensor, Tensor?, Tensor?, Tensor?)",
    lambda *fields: (Wanted(*fields),),
    cpu=reference.forward,
    results=empty_forward,
    steps=launch_forward.forward,
)


def _of_backward(*args: Any) -> tuple[Wanted, Saved, Upstream, Needs]:
    smoothing, reduction, columns, *tensors, needs = args
    wanted = Wanted(smoothing, reduction, columns)
    return wanted, Saved(*tensors[:_SAVED]), Upstream(*tensors[_SAVED:]), Needs(*needs)


def _rounded_backward(z: Logits, *others: Any) -> Results:
    pairs = zip(reference.backward(z, *others), z.trainable, strict=True)
    return [g if g is None or like is None else g.to(like.dtype) for g, like in pairs]


def _empty_gradients(z: Logits, wanted: Wanted, saved: Saved, _: Upstream, needs: Needs) -> Results:
    pairs = zip(z.trainable, needs, strict=True)
    return [t.new_empty(t.shape) if needed and t is not None else None for t, needed in pairs]


backward = _define(
    f"_similarity_backward({_LOGITS}, {_WANTED}, Tensor row_state, Tensor? column_state,"
    " Tensor? expected, Tensor? mean_factor, Tensor? grad_rows, Tensor? grad_columns,"
    " Tensor? grad_picked, bool[] needs) -> (Tensor?, Tensor?, Tensor?, Tensor?)",
    _of_backward,
    cpu=_rounded_backward,
    results=_empty_gradients,
    steps=launch_backward.backward,
)


def _empty_loss_and_gradients(
    z: Logits, wanted: Wanted, needs: Needs, b_scale: Tensor | None
) -> Results:
    out = empty_forward(z, wanted)
    stored = stored_gradient_dtype(z)
    dtypes = stored, stored if b_scale is None else z.b.dtype, None, None
    gradients = (
        z.new(*t.shape, dtype=dtype) if needed and t is not None else None
        for t, needed, dtype in zip(z.trainable, needs, dtypes, strict=True)
    )
    return out.rows, out.argmax, out.mean_factor, *gradients


loss_and_gradients = _define(
    f"_cross_entropy_with_gradients({_LOGITS}, str reduction, bool columns, bool argmax,"
    " bool[] needs, Tensor? b_scale)"
    " -> (Tensor, Tensor?, Tensor, Tensor?, Tensor?, Tensor?, Tensor?)",
    lambda *fields: (Wanted(0.0, *fields[:-2]), Needs(*fields[-2]), fields[-1]),
    cpu=reference.loss_and_gradients,
    results=_empty_loss_and_gradients,
    steps=launch_with_gradients.loss_and_gradients,
)

rescale = define_raw(
    "_rescale_gradient(Tensor gradient, Tensor upstream, Tensor mean_factor, ScalarType dtype)"
    " -> Tensor",
    cpu=reference.rescale,
    cuda=Pass(
        lambda gradient, upstream, mean_factor, dtype: gradient.new_empty(
            gradient.shape, dtype=dtype
        ),
        lambda plan, out, *args: launch_with_gradients.rescale(plan, out, *args[:-1]),
    ),
)
# This is not registered as an op, because it overwrites its argument, a contiguous gradient on a
# GPU. It takes the same three tensors as `rescale`.
rescale_in_place = Pass(
    lambda *_: (),
    lambda plan, _, gradient, *others: launch_with_gradients.rescale(
        plan, gradient, gradient, *others
    ),
)


def _empty_loss(query: Tensor, *_: Any) -> Tensor:
    return query.new_empty((), dtype=arithmetic_dtype(query.dtype))


infonce = define_raw(
    "_infonce(Tensor query, Tensor positive, Tensor negatives, float temperature, float eps,"
    " float positive_eps) -> Tensor",
    cpu=reference.infonce,
    cuda=Pass(_empty_loss, launch_infonce.infonce),
)
