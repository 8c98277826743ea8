"""The streamed schedule, for a job with one score and a small D: csrc/pairs/streamed.cu."""

import functools

import torch
from torch import Tensor

from fused_backend.formula.expr import const
from fused_backend.ops.contrastive import kernels, partition
from fused_backend.ops.contrastive.arguments import LogitsPass, strided
from fused_backend.ops.contrastive.logits import Logits, Wanted
from fused_backend.ops.contrastive.products import Unscaled, finish
from fused_backend.ops.pairs import arguments
from fused_backend.ops.pairs.emit import header
from fused_backend.ops.pairs.job import TIMES_A, TIMES_B, Job, Operands
from fused_backend.ops.pairs.online import with_online_product
from fused_backend.ops.pairs.sweeps import State, Sweep, sweeps_of
from fused_backend.ops.plan import Plan, Struct

LARGEST_TILE = 128


def takes(job: Job, d: int, dtype: torch.dtype, hopper: bool) -> bool:
    """Whether this schedule can run the job.

    A job and its backward get the same answer, since backward must recompute the same bits of the
    scores.
    """
    return (
        job.has_one_score and not job.named("stored") and kernels.stream_width(d, dtype, hopper) > 0
    )


@functools.lru_cache(maxsize=1024)
def sweeps(job: Job) -> tuple[Sweep, ...]:
    """The sweeps along the rows, then a transposed one if a per-column gradient is wanted."""
    times_b, times_a = (tuple(x.args[0] for x in job.named(*ops)) for ops in (TIMES_B, TIMES_A))
    summed = [x.args[0] for x in job.named("column_sum")]
    states = tuple(State("Sum", (x, const(1))) for x in summed)
    along_columns = Sweep(states, matrices=times_a, is_transposed=True)
    # The last two sweeps run in one pass, so both wait for the reductions that either needs.
    if job.named("times_both"):
        *others, last = sweeps_of(job, [*times_a, *summed])
        return *others, last._replace(matrices=times_b), along_columns
    along_rows = [*sweeps_of(job, times_b)]
    if len(along_rows) > 1:
        along_rows[-2] = with_online_product(job, *along_rows[-2:])
    return (*along_rows, along_columns) if states or times_a else (*along_rows,)


def passes(job: Job) -> list[tuple[Sweep, ...]]:
    """Groups the sweeps into passes, each of which computes `a @ b.T` once.

    It leaves out the fallback sweep of online.py, which runs only if a gradient is not finite.
    """
    own = sweeps(job)
    if job.named("times_both"):
        return [*zip(own[:-2]), own[-2:]]
    return [(x,) for before, x in zip((Sweep(), *own), own, strict=False) if not before.correction]


def sweep(plan: Plan, out: list[Tensor], given: Operands) -> None:
    job, own_sweeps, is_symmetric = (
        given.job,
        sweeps(given.job),
        bool(given.job.named("times_both")),
    )
    a, b = given.tensors[job.scores[0]]
    z = Logits(a, a if is_symmetric else b)
    problem = LogitsPass(plan, z, Wanted())
    generated = header(job, own_sweeps, arguments.source_dtypes(given))
    sides: list[Struct] = []
    for transposed, (rows, others) in enumerate([(z.m, z.n), (z.n, z.m)]):
        own = [x for x in own_sweeps if x.is_transposed == transposed]
        parts = partition.stream_parts(problem.variant, rows, others, plan.multiprocessors)
        states = z.new(parts, max((len(x.states) for x in own), default=0), rows, 2)
        has_sums = job.named("times_a") if transposed else job.named(*TIMES_B)
        sums = z.new(parts, rows, problem.width) if has_sums else None
        records = arguments.records(given, generated)
        sides.append(dict(records=records, parts=parts, states=states, sums=sums))
    results = z.new(*sides[0]["records"]["rows"].shape, dtype=torch.uint8)
    flag = z.new(dtype=torch.int32) if any(x.correction for x in own_sweeps) else None
    plan.launch(
        kernels.streaming(
            "pairs/streamed", problem.variant, is_symmetric, generated=generated.text
        ),
        "sweep_streamed",
        **problem.operands,
        plain_b=strided(z.b),
        x=arguments.sources(given),
        room=dict(results=results, needs_last_sweep=flag, sides=sides),
        out=arguments.targets(given, out),
    )
    column_sums = job.named("column_sum")
    for result, target in zip(job.results, out, strict=True):
        if result.op in TIMES_B:
            finish(
                problem,
                Unscaled(sides[0]["sums"], None, problem.b.dequant_scale),
                z.a,
                target,
                None,
            )
        elif result.op == "times_a":
            finish(
                problem,
                Unscaled(sides[1]["sums"], None, problem.a.dequant_scale),
                z.b,
                target,
                None,
            )
        elif result.op == "column_sum":
            plan.add_up(sides[1]["states"][:, column_sums.index(result), :, 0], into=target)
