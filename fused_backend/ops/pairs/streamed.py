"""A job of one narrow product, by csrc/pairs/streamed.cu."""

import torch
from torch import Tensor

from fused_backend.formula.expr import const
from fused_backend.ops._grid import round_up
from fused_backend.ops.contrastive import kernels
from fused_backend.ops.contrastive.arguments import Problem
from fused_backend.ops.contrastive.logits import Logits, Wanted
from fused_backend.ops.contrastive.products import Unscaled, finish
from fused_backend.ops.pairs import arguments
from fused_backend.ops.pairs.emit import State, Sweep, header, sweeps_of
from fused_backend.ops.pairs.job import Job, Operands
from fused_backend.ops.plan import Plan, Struct

LARGEST_TILE = 128


def takes(roles: str, d: int, dtype: torch.dtype, hopper: bool) -> bool:
    """The same answer for a job and for its backward, which must get the scores' bits again."""
    is_one_product = roles.count("z") == 1 and set(roles) <= set("zrcs")
    return is_one_product and kernels.stream_width(d, dtype, hopper) > 0


def accepts(given: Operands, hopper: bool) -> bool:
    job = given.job
    return takes(job.roles, given.a.shape[1], given.a.dtype, hopper) and not job.named("kept")


def sweeps(job: Job) -> tuple[Sweep, ...]:
    """Those along the rows, and one along the columns if any of their gradients is wanted."""
    along_rows = sweeps_of(job, [x.args[0] for x in job.named("times_b")])
    states = tuple(State("Sum", (x.args[0], const(1))) for x in job.named("column_sum"))
    matrices = tuple(x.args[0] for x in job.named("times_a"))
    along_columns = Sweep(states, matrices=matrices, is_transposed=True)
    return (*along_rows, along_columns) if states or matrices else along_rows


def sweep(plan: Plan, out: list[Tensor], given: Operands) -> None:
    job, own_sweeps = given.job, sweeps(given.job)
    a, b = given.tensors[job.scores[0]]
    z = Logits(a, b)
    problem = Problem(plan, z, Wanted())
    generated = header(job, own_sweeps, arguments.source_dtypes(given))
    sides: list[Struct] = []
    for transposed, (rows, others) in enumerate([(z.m, z.n), (z.n, z.m)]):
        own = [x for x in own_sweeps if x.is_transposed == transposed]
        parts = kernels.stream_parts(problem.variant, rows, others, plan.multiprocessors)
        states = z.new(parts, max((len(x.states) for x in own), default=0), rows, 2)
        sums = z.new(parts, rows, problem.width) if any(x.matrices for x in own) else None
        sides.append(dict(parts=parts, states=states, sums=sums))
    m, n = (round_up(size, LARGEST_TILE) for size in (z.m, z.n))
    records = (z.new(size, generated.record_bytes, dtype=torch.uint8) for size in (m, m, n))
    room = dict(
        padded_m=m, padded_n=n, **dict(zip(("results", "rows", "columns"), records, strict=True))
    )
    plan.launch(
        kernels.streaming("pairs/streamed", problem.variant, generated=generated.text),
        "sweep_streamed",
        **problem.operands,
        x=arguments.sources(given),
        room=room | dict(sides=sides),
        out=arguments.targets(given, out),
    )
    column_sums = job.named("column_sum")
    for result, target in zip(job.results, out, strict=True):
        if result.op == "times_b":
            finish(problem, Unscaled(sides[0]["sums"], None, problem.b.unit), z.a, target, None)
        elif result.op == "times_a":
            finish(problem, Unscaled(sides[1]["sums"], None, problem.a.unit), z.b, target, None)
        elif result.op == "column_sum":
            plan.add_up(sides[1]["states"][:, column_sums.index(result), :, 0], into=target)
