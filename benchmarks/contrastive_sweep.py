"""Times the contrastive ops against Inductor over sizes and dtypes, and judges the `auto` policy.

    python benchmarks/contrastive_sweep.py sweep.json            # measures on a GPU, then judges
    python benchmarks/contrastive_sweep.py sweep.json --reuse    # judges an earlier run

`gpu` is the time of a call whose launches are already queued, and `wall` that of a call in a loop.
It fails if `auto` accepts a case that is more than 5% slower than Inductor by either. The one
exception is `wall` in a training step that the host bounds: timed twice, that differs by a third.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_backend.patterns.contrastive import cost

Step = Callable[[], object]
Row = dict[str, Any]

DTYPES = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
    "tf32": torch.float32,
}
BACKENDS: dict[str, dict[str, Any]] = {
    "inductor": {},
    "fused": {"backend": "fused", "options": {"fused.policy": "always"}},
}
SIDES = [(256, 4096), (2048, 2048), (8192, 4096), (256, 65536), (65536, 256), (8192, 32768)]
SQUARES = [(1024, 1024), (4096, 4096), (16384, 16384)]
WIDTHS = [32, 128, 384, 1024, 4096]
TOLERANCE = 1.05


def one_sided(a: Tensor, b: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy((a @ b.T).float(), labels)


def symmetric(a: Tensor, b: Tensor, labels: Tensor) -> Tensor:
    logits, diagonal = (a @ b.T).float(), torch.arange(len(a), device=a.device)
    return F.cross_entropy(logits, diagonal) + F.cross_entropy(logits.T, diagonal)


class Case(NamedTuple):
    columns: bool
    precision: str
    training: bool
    m: int
    n: int
    d: int

    def allow_its_precision(self) -> None:
        torch.set_float32_matmul_precision("high" if self.precision == "tf32" else "highest")

    def step(self, program: Callable[..., Tensor]) -> Step:
        self.allow_its_precision()
        a, b = (
            torch.randn(rows, self.d, device="cuda", dtype=DTYPES[self.precision])
            .mul_(self.d**-0.25)
            .requires_grad_(self.training)
            for rows in (self.m, self.n)
        )
        labels = torch.randint(self.n, (self.m,), device="cuda")
        if self.training:
            return lambda: torch.autograd.grad(program(a, b, labels), [a, b])
        return lambda: program(a, b, labels)

    def is_accepted(self) -> bool:
        self.allow_its_precision()
        options = {"training": self.training, "columns": self.columns, "reduced": not self.columns}
        sizes, device = (self.m, self.n, self.d), torch.device("cuda", 0)
        dtype = DTYPES[self.precision]
        return not cost.objection(*sizes, dtype, **options, per_query=False, device=device)


def groups() -> Iterator[list[Case]]:
    """Cases that differ in width alone, and so share Inductor's own kernels."""
    kinds = [(False, precision, True) for precision in DTYPES]
    kinds += [(False, precision, False) for precision in ("bf16", "fp32", "tf32")]
    kinds += [(True, "bf16", True), (True, "bf16", False), (True, "fp32", True)]
    for kind in kinds:
        for sides in SQUARES if kind[0] else SIDES:
            yield [Case(*kind, *sides, d) for d in WIDTHS]


def wall_us(step: Step, calls: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / calls * 1e6


def gpu_us(step: Step) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(6_000_000)  # 3 ms, in which the host gets ahead
    start.record()
    step()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3


def measure(step: Step) -> dict[str, float]:
    once = min(wall_us(step, 1) for _ in range(2))
    if once > 5000:  # the host plays no part
        return {"gpu": once, "wall": once}
    calls = max(2, int(5000 / once))
    return {
        "gpu": min(gpu_us(step) for _ in range(2)),
        "wall": statistics.median(wall_us(step, calls) for _ in range(5)),
    }


def work(cases: list[Case], compiled: Any, card: Any, results: Any) -> None:
    """Compiles beside the other workers, then waits to have the host and the GPU to itself."""
    torch._dynamo.config.recompile_limit = 2 * len(cases)
    torch._dynamo.config.accumulated_recompile_limit = 2 * len(cases)
    programs = {
        (columns, name): torch.compile(symmetric if columns else one_sided, dynamic=False, **how)
        for columns, (name, how) in itertools.product((False, True), BACKENDS.items())
    }
    try:
        for case, name in itertools.product(cases, BACKENDS):
            case.step(programs[case.columns, name])()
            torch.cuda.empty_cache()
    finally:
        compiled.wait()
    with card:
        for case in cases:
            times = {name: measure(case.step(programs[case.columns, name])) for name in BACKENDS}
            results.append(case._asdict() | times)
        torch.cuda.empty_cache()


def sweep(workers: int) -> list[Row]:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    context = multiprocessing.get_context("spawn")
    shares = [list(itertools.chain(*list(groups())[i::workers])) for i in range(workers)]
    with context.Manager() as manager, context.Pool(workers) as pool:
        shared = manager.Barrier(workers), manager.Lock(), (results := manager.list())
        pool.starmap(work, [(share, *shared) for share in shares], chunksize=1)
        return list(results)


def speed(row: Row) -> float:
    theirs, ours = row["inductor"], row["fused"]
    is_noise = row["training"] and theirs["wall"] > 1.2 * theirs["gpu"]
    return min(theirs[time] / ours[time] for time in (["gpu"] if is_noise else ["gpu", "wall"]))


def judge(rows: list[Row]) -> bool:
    """Prints Inductor's time over ours. A star marks what `auto` accepts."""
    cases = {Case(*(row[field] for field in Case._fields)): row for row in rows}
    speeds = {case: speed(row) for case, row in cases.items()}
    accepted = {case for case in cases if case.is_accepted()}
    print(f"{'gpu/wall, by width':40}" + "".join(f"{d:>11} " for d in WIDTHS))
    for (columns, precision, training, m, n), group in itertools.groupby(
        sorted(cases), lambda case: case[:-1]
    ):
        kind = "symmetric" if columns else "one-sided"
        line = f"{kind} {precision} {'train' if training else 'infer'} {m:>8} x {n:<8}"
        for case in group:
            theirs, ours = cases[case]["inductor"], cases[case]["fused"]
            ratios = "/".join(f"{theirs[time] / ours[time]:.2f}" for time in ("gpu", "wall"))
            line += f"{ratios:>11}{'*' if case in accepted else ' '}"
        print(line)
    worst = min((speeds[case] for case in accepted), default=1)
    missed = sum(ratio > 1.25 for case, ratio in speeds.items() if case not in accepted)
    print(f"auto accepts {len(accepted)} of {len(cases)} cases, the slowest at {worst:.2f}x,")
    print(f"and declines {missed} that would run at 1.25x or more")
    return worst * TOLERANCE >= 1


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("results", type=Path)
    parser.add_argument("--reuse", action="store_true")
    parser.add_argument("--workers", type=int, default=min(16, os.cpu_count() or 1))
    args = parser.parse_args()
    if not args.reuse:
        args.results.write_text(json.dumps(sweep(args.workers)))
    return 0 if judge(json.loads(args.results.read_text())) else 1


if __name__ == "__main__":
    sys.exit(main())
