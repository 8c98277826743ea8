"""Times the contrastive ops against Inductor over sizes and dtypes, and judges the `auto` policy.

    python benchmarks/contrastive_sweep.py sweep.json [--only REGEX]   # measures, then judges
    python benchmarks/contrastive_sweep.py sweep.json --reuse          # judges an earlier run

`gpu` is the time of a call whose launches are already queued, and `wall` that of a call in a loop.
It fails if `auto` accepts a case that is more than 5% slower than Inductor by either.
"""

import argparse
import functools
import itertools
import json
import os
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from turns import BACKENDS, Job, Step, alone, gpu_us, results_of, wall_us

from fused_backend.patterns.contrastive import cost
from fused_backend.patterns.policy import decide
from fused_backend.patterns.probe import card_of

Row = dict[str, Any]

DTYPES = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
    "tf32": torch.float32,
}
SIDES = {
    "one-sided": [
        (256, 4096), (2048, 2048), (8192, 4096), (256, 65536), (65536, 256), (8192, 32768),
    ],
    "symmetric": [(1024, 1024), (4096, 4096), (8192, 8192), (16384, 16384)],
    "infonce": [(32, 256), (8, 65536), (512, 4096), (16384, 32)],
}  # fmt: skip
WIDTHS = [32, 128, 384, 1024, 4096]
TOLERANCE = 1.05


def one_sided(a: Tensor, b: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy((a @ b.T).float(), labels)


def symmetric(a: Tensor, b: Tensor, _: Tensor) -> Tensor:
    logits, diagonal = (a @ b.T).float(), torch.arange(len(a), device=a.device)
    return F.cross_entropy(logits, diagonal) + F.cross_entropy(logits.T, diagonal)


def infonce(query: Tensor, negatives: Tensor, positive: Tensor) -> Tensor:
    own = F.cosine_similarity(query, positive) / 0.2
    others = F.normalize(query) @ F.normalize(negatives).T / 0.2
    return (torch.cat([own[:, None], others], 1).logsumexp(1) - own).mean()


PROGRAMS: dict[str, Callable[..., Tensor]] = {
    "one-sided": one_sided,
    "symmetric": symmetric,
    "infonce": infonce,
}


class Case(NamedTuple):
    loss: str
    precision: str
    training: bool
    m: int
    n: int
    d: int

    @property
    def group(self) -> str:
        mode = "train" if self.training else "infer"
        return f"{self.loss:9} {self.precision} {mode} {self.m:>8} x {self.n:<8}"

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
        third = torch.randn_like(a) if self.loss == "infonce" else labels
        if self.training:
            return lambda: torch.autograd.grad(program(a, b, third), [a, b])
        return lambda: program(a, b, third)

    def is_accepted(self) -> bool:
        self.allow_its_precision()
        sizes, card = (self.m, self.n, self.d), card_of(torch.device("cuda", 0))
        if self.loss == "infonce" and cost.is_bound_by_launches(*sizes):
            return True
        problem = cost.LossShape(
            *sizes,
            DTYPES[self.precision],
            training=self.training,
            columns=self.loss == "symmetric",
            reduced=self.loss != "infonce",
        )
        return not decide(cost.estimate(problem, card), card)


def groups() -> Iterator[list[Case]]:
    """Cases that differ in width alone, and so share Inductor's own kernels."""
    kinds = [("one-sided", precision, True) for precision in DTYPES]
    kinds += [("one-sided", precision, False) for precision in ("bf16", "fp32", "tf32")]
    kinds += [("symmetric", precision, True) for precision in ("bf16", "fp16", "fp32")]
    kinds += [("symmetric", "bf16", False), ("infonce", "bf16", False), ("infonce", "tf32", False)]
    for kind in kinds:
        for sides in SIDES[kind[0]]:
            yield [Case(*kind, *sides, d) for d in WIDTHS]


def measure(case: Case, programs: dict[str, Callable[..., Tensor]]) -> Row:
    steps = {name: case.step(program) for name, program in programs.items()}
    gpu = {name: gpu_us(step) for name, step in steps.items()}
    wall = gpu if min(gpu.values()) > 3000 else wall_us(steps)  # then the host plays no part
    return case._asdict() | {name: {"gpu": gpu[name], "wall": wall[name]} for name in steps}


def work(cases: list[Case]) -> list[Row]:
    torch._dynamo.config.recompile_limit = 2 * len(cases)
    program = PROGRAMS[cases[0].loss]
    programs = {
        name: torch.compile(program, dynamic=False, **how) for name, how in BACKENDS.items()
    }
    for case, compiled in itertools.product(cases, programs.values()):
        case.step(compiled)()
        torch.cuda.empty_cache()
    with alone():
        return [measure(case, programs) for case in cases]


def jobs(only: str) -> list[Job]:
    return [functools.partial(work, cases) for cases in groups() if re.search(only, cases[0].group)]


def speeds(row: Row) -> list[float]:
    return [row["inductor"][time] / row["fused"][time] for time in ("gpu", "wall")]


def judge(rows: list[Row]) -> bool:
    """Prints Inductor's time over ours. A star marks what `auto` accepts."""
    cases = {Case(*(row[field] for field in Case._fields)): speeds(row) for row in rows}
    accepted = {case for case in cases if case.is_accepted()}
    print(f"{'gpu/wall, by width':40}" + "".join(f"{d:>11} " for d in WIDTHS))
    for line, group in itertools.groupby(sorted(cases), lambda case: case.group):
        for case in group:
            ratios = "/".join(f"{ratio:.2f}" for ratio in cases[case])
            line += f"{ratios:>11}{'*' if case in accepted else ' '}"
        print(line)
    worst = min((min(cases[case]) for case in accepted), default=1)
    missed = sum(min(ratios) > 1.25 for case, ratios in cases.items() if case not in accepted)
    print(f"auto accepts {len(accepted)} of {len(cases)} cases, the slowest at {worst:.2f}x,")
    print(f"and declines {missed} that would run at 1.25x or more")
    return worst * TOLERANCE >= 1


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("results", type=Path)
    parser.add_argument("--only", default="", help="a regex on the start of a row")
    parser.add_argument("--reuse", action="store_true")
    parser.add_argument("--workers", type=int, default=min(16, os.cpu_count() or 1))
    args = parser.parse_args()
    if not args.reuse:
        rows = [row for rows in results_of(jobs(args.only), args.workers) for row in rows]
        args.results.write_text(json.dumps(rows))
    return 0 if judge(json.loads(args.results.read_text())) else 1


if __name__ == "__main__":
    sys.exit(main())
