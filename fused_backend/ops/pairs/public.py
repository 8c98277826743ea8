"""The op that the backend calls, its autograd, and the one raw op that runs either pass."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from fused_backend.formula import Expr
from fused_backend.ops._autograd import first_order_only, needs_grad
from fused_backend.ops._library import define_gathered, define_public, define_raw
from fused_backend.ops._target import matmul_allows_tf32
from fused_backend.ops.contrastive.autograd import rescaled
from fused_backend.ops.pairs import blocks, reference, streamed, tiled
from fused_backend.ops.pairs.checks import check_tensors
from fused_backend.ops.pairs.derive import (
    NOMINAL_UPSTREAM,
    StoringJob,
    Trained,
    in_one_pass,
    in_two_passes,
    reaching,
    with_stored_score_gradients,
)
from fused_backend.ops.pairs.job import OUTPUTS, TENSORS, Job, Operands
from fused_backend.ops.plan import Pass, Plan


def _steps(plan: Plan, out: list[Tensor], given: Operands, tf32: bool, is_alone: bool) -> None:
    job, operands = given.job, (given.a.shape[1], given.a.dtype, plan.is_for_hopper)
    if 0 in given.shape:
        tensors = chain(*given.tensors.values())
        plan.compute(out, lambda *x: reference.sweep(job.bind(x)), *tensors)
    elif streamed.takes(job, *operands):
        streamed.sweep(plan, out, given)
    elif is_alone and tiled.takes(job, *operands):
        tiled.Tiles(plan, out, given).sweep()
    else:
        blocks.Blocks(plan, out, given, tf32).sweep()


# `is_alone` says that no other pass must reproduce this pass's scores bit for bit.
_sweep = define_gathered(
    "_sweep_pairs(Tensor[] tensors, str roles, str formula, bool tf32, bool is_alone) -> Tensor[]",
    lambda tensors, roles, formula, *flags: (Job.parse(roles, formula).bind(tensors), *flags),
    cpu=lambda given, *_: reference.sweep(given),
    results=lambda given, *_: given.empty_results(),
    steps=_steps,
)


# Computes `stored[:, :N] @ other`, or with `transposed`
# `stored[:, :N].T @ other / NOMINAL_UPSTREAM`, in the dtype and the shape of `like`.
_multiply_stored = define_raw(
    "_multiply_stored(Tensor stored, Tensor other, Tensor like, bool transposed) -> Tensor",
    cpu=reference.multiply_stored,
    cuda=Pass(lambda stored, other, like, _: like.new_empty(like.shape), blocks.multiply_stored),
)


def _run(job: Job, tensors: Sequence[Tensor], tf32: bool, is_alone: bool = False) -> list[Tensor]:
    return _sweep([*tensors], job.roles, job.formula, tf32, is_alone) if job.results else []


def _slots(job: Job) -> list[Trained]:
    """For each of the op's tensors, its input and its index among that input's tensors."""
    return [(x, number) for x, role in job.inputs.items() for number in range(TENSORS[role])]


def _in_order(job: Job, found: dict[Trained, Tensor]) -> tuple[Tensor | None, ...]:
    """The gradients as `backward` must return them, with one entry per argument of `apply`."""
    return None, None, None, *map(found.get, _slots(job))


def _finished(job: Job, trained: list[Trained], gradients: list[Tensor]) -> list[Tensor]:
    pairs = zip(trained, gradients, strict=True)
    return [gradient.sum() if job.inputs[x] == "s" else gradient for (x, _), gradient in pairs]


class _InTwoPasses(torch.autograd.Function):
    """The general case: forward runs one job, and backward runs a second one for the gradients."""

    @staticmethod
    def forward(
        ctx: Any, job: Job, trained: tuple[Trained, ...], saves_scores: bool, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.job, ctx.passes, ctx.tf32 = (
            job,
            in_two_passes(job, trained, saves_scores),
            matmul_allows_tf32(),
        )
        made, count = _run(ctx.passes.forward, tensors, ctx.tf32), len(job.results)
        reached = reaching(job.results, {x for x, _ in trained})
        ctx.has_gradient = [x in reached for x in job.results]
        pairs = zip(made[:count], ctx.has_gradient, strict=True)
        ctx.mark_non_differentiable(*(x for x, has_gradient in pairs if not has_gradient))
        tops = (made[job.results.index(x)] for x in job.named("top", "tied_best"))
        ctx.save_for_backward(*tensors, *made[count:], *tops)
        ctx.saves_scores = saves_scores
        return tuple(made[:count])

    @staticmethod
    @first_order_only
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        job, backward, trained = ctx.job, ctx.passes.backward, ctx.passes.trained
        everything = list(ctx.saved_tensors)
        given, saved = job.bind(everything).tensors, everything[len(_slots(job)) :]
        tops = {x: (saved.pop(),) for x in reversed(job.named("top", "tied_best"))}
        for score in reversed(job.scores) if ctx.saves_scores else ():
            given[score] += (saved.pop(),)
        tensors, given = [*chain(*given.values())], given | tops
        for result, grad, has_gradient in zip(job.results, grads, ctx.has_gradient, strict=True):
            if has_gradient and result.op == "tied_best":
                best, count = given[result][0].unbind(2)
                tensors += [grad[..., 0] / count, best]
            elif has_gradient:
                tensors += [*given[result.args[1]], grad] if result.op == "gathered" else [grad]
        gradients = _finished(job, trained, _run(backward, [*tensors, *saved], ctx.tf32))
        return _in_order(job, dict(zip(trained, gradients, strict=True)))


class _InOnePass(torch.autograd.Function):
    """Used when only the sum of result `number` has a gradient. That result is returned summed.

    Forward also computes the inputs' gradients for an upstream gradient of 1, and backward scales
    them. The last output is a dummy, which `first_order_only` needs to detect a double backward.
    """

    @staticmethod
    def forward(
        ctx: Any, job: Job, one_pass: tuple[Job, list[Trained]], number: int, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        whole, ctx.trained = one_pass
        made, count = _run(whole, tensors, matmul_allows_tf32(), is_alone=True), len(job.results)
        results, one = made[:count], made[number].new_ones(())
        ctx.mark_non_differentiable(*results[:number], *results[number + 1 :])
        ctx.save_for_backward(one, *_finished(job, ctx.trained, made[count:]))
        ctx.job, ctx.number = job, number
        return *results[:number], results[number].sum(), *results[number + 1 :], one

    @staticmethod
    @first_order_only
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        one, *gradients = ctx.saved_tensors
        scaled = (rescaled(x, grads[ctx.number], one, x.dtype) for x in gradients)
        return _in_order(ctx.job, dict(zip(ctx.trained, scaled, strict=True)))


class _WithStoredGradients(torch.autograd.Function):
    """Used when only result `number` has a gradient, and it has one number per row.

    A row's upstream gradient is then a factor of every contribution from that row. So forward saves
    the scores' gradient for `NOMINAL_UPSTREAM` instead of the scores, and backward only scales the
    rows and runs the GEMMs.
    """

    @staticmethod
    def forward(
        ctx: Any, job: Job, storing: StoringJob, number: int, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        whole, ctx.places = storing
        made, count = _run(whole, tensors, matmul_allows_tf32()), len(job.results)
        ctx.mark_non_differentiable(*made[:number], *made[number + 1 : count])
        ctx.save_for_backward(*tensors, *made[count:])
        ctx.job, ctx.number = job, number
        return tuple(made[:count])

    @staticmethod
    @first_order_only
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        job, saved = ctx.job, ctx.saved_tensors
        given, made = job.bind(saved).tensors, saved[len(_slots(job)) :]

        def gradient(x: Expr, side: int, stored: Tensor, counts: Tensor) -> Tensor:
            # A row that is masked, such as an ignored label's, drops even a NaN, as in eager.
            upstream = grads[ctx.number].where(counts != 0, 0)
            if x not in job.scores:
                return stored * upstream / NOMINAL_UPSTREAM
            a, b = given[x]
            if side:
                return _multiply_stored(stored, (a * upstream[:, None]).to(a.dtype), b, True)
            rows = _multiply_stored(stored, b, a, False)
            return (rows * upstream[:, None] / NOMINAL_UPSTREAM).to(a.dtype)

        found = [gradient(x, side, made[i], made[j]) for (x, side), (i, j) in ctx.places.items()]
        trained = [*ctx.places]
        return _in_order(job, dict(zip(trained, _finished(job, trained, found), strict=True)))


def sole_result_with_gradient(
    job: Job, trained: tuple[Trained, ...], dtypes: set[torch.dtype], saves_scores: bool
) -> int | None:
    """The index of the only result with a gradient, if forward can compute the scores' gradient.

    Otherwise None. That includes float16 inputs and casts to float16, in which the gradient could
    underflow before the loss scale is known.
    """
    reached = reaching(job.results, {x for x, _ in trained})
    numbers = [number for number, result in enumerate(job.results) if result in reached]
    is_half = torch.float16 in dtypes or any(x.op == "round_float16" for x in reached)
    if len(numbers) != 1 or is_half:
        return None
    result, is_by_rows = job.results[numbers[0]], all(job.inputs[x] in "zrs" for x, _ in trained)
    if result.op == "total":
        return numbers[0]
    may_store = saves_scores and is_by_rows and result.op not in OUTPUTS
    return (
        numbers[0]
        if may_store and with_stored_score_gradients(job.by_rows, trained, result)
        else None
    )


def _reduce_pairs(
    tensors: list[Tensor], roles: str, formula: str, saves_scores: bool, a_is_b: bool = False
) -> list[Tensor]:
    asked = Job.parse(roles, formula)
    check_tensors("_reduce_pairs", job := asked.by_rows, tensors, a_is_b)
    trained = tuple(x for x, y in zip(_slots(job), tensors, strict=True) if needs_grad(y))
    number = sole_result_with_gradient(
        asked, trained, {x.dtype for x in tensors if needs_grad(x)}, saves_scores
    )
    if number is not None and asked.results[number].op == "total":
        one_pass = in_one_pass(job, trained, job.results[number], a_is_b)
        made = _InOnePass.apply(job, one_pass, number, *tensors)[:-1]
    elif number is not None:
        storing = with_stored_score_gradients(job, trained, job.results[number])
        made = _WithStoredGradients.apply(job, storing, number, *tensors)
    elif reaching(job.results, {x for x, _ in trained}):
        made = _InTwoPasses.apply(job, trained, saves_scores, *tensors)
    else:
        made = _run(job, [x.detach() for x in tensors], matmul_allows_tf32(), is_alone=True)
    pairs = zip(asked.results, made, strict=True)
    return [y.sum() if x.op == "total" and y.ndim else y for x, y in pairs]


# With `saves_scores`, forward saves the scores or their gradient, if backward needs them. With
# `a_is_b`, the first score's operands are the same tensor, so that either may receive the sum of
# both gradients.
REDUCE_PAIRS = define_public(
    "_reduce_pairs(Tensor[] tensors, str roles, str formula, bool saves_scores, bool a_is_b=False)"
    " -> Tensor[]",
    _reduce_pairs,
)
