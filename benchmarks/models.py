"""Whole, unchanged models beside Inductor: agreement with eager, step time and memory.

    python benchmarks/models.py [--only REGEX] [--json models.json] [--cpu]

Needs torchvision, timm, transformers and sentence-transformers. Weights are random, so nothing is
downloaded. `--cpu` checks small batches against eager through the references, untimed.

Where a model is CPU-bound, the same graph timed twice can differ by more than the 3% allowed. So
one that comes out slower is compiled and timed once more, by itself.
"""

import argparse
import functools
import json
import os
import re
import sys
from pathlib import Path
from typing import Any

import torch
from model_zoo import MODELS
from torch import Tensor
from tqdm import tqdm
from turns import Job, alone, results_of, wall_us

from fused_backend._cli.measuring import peak_bytes
from fused_backend._observers import listening
from fused_backend._report import table

Row = dict[str, Any]

# Both are taken from eager in float32; the compiled models run under bfloat16 autocast.
_ERROR_OVER_EAGERS, _ERROR_FLOOR = 3, 2e-3
_SLOWEST = 1.03
_SAMPLE_SECONDS = 0.02


def _error(got: list[Tensor], exact: list[Tensor]) -> float:
    """The greater of the result's and of all gradients' together."""
    gaps = torch.stack(
        [(a.float().cpu() - b.float()).norm() for a, b in zip(got, exact, strict=True)]
    )
    norms = torch.stack([b.float().norm() for b in exact])
    return max(
        float(gaps[0] / norms[0]), float(gaps[1:].norm() / norms[1:].norm().clamp(min=1e-30))
    )


def _measure(name: str, mode: str, on_gpu: bool) -> Row:
    row: Row = {"model": name, "mode": mode}
    trains, steps = mode == "training", {}
    torch.manual_seed(0)
    model = MODELS[name]("cuda" if on_gpu else "cpu", trains)
    exact = [x.cpu() for x in model.step(model.call, trains, narrow=False)()]
    row["eager_error"] = _error(model.step(model.call, trains)(), exact)
    quick: Any = None if on_gpu else {"fused.policy": "always", "fused.downstream": "aot_eager"}
    for backend in ("inductor", "fused") if on_gpu else ("fused",):
        torch.cuda.empty_cache()
        program = torch.compile(model.call, backend=backend, options=quick)
        steps[backend] = model.step(program, trains)
        with listening() as report:
            results = steps[backend]()
        row[f"{backend}_error"] = _error(results, exact)
    row["replaced"] = sorted(match.family for match in report.matches if match.replaced)
    if on_gpu:
        with alone():
            for backend, microseconds in wall_us(steps, _SAMPLE_SECONDS).items():
                row[f"{backend}_ms"] = microseconds / 1e3
                row[f"{backend}_bytes"] = peak_bytes(steps[backend])
    return row


def jobs(only: str, on_gpu: bool = True) -> list[Job]:
    cases = [(name, mode) for mode in ("training", "inference") for name in MODELS]
    chosen = (case for case in cases if re.search(only, " ".join(case)))
    return [functools.partial(_measure, *case, on_gpu) for case in chosen]


def _faults(row: Row) -> str:
    agrees = row["fused_error"] <= _ERROR_OVER_EAGERS * row["eager_error"] + _ERROR_FLOOR
    slower = row.get("fused_ms", 0) > _SLOWEST * row.get("inductor_ms", 0)
    return " ".join(["DIFFERS"] * (not agrees) + ["SLOWER"] * slower)


def _cells(row: Row) -> list[str]:
    def pair(key: str, form: str, unit: float = 1) -> str:
        return " / ".join(
            format(row[k] / unit, form) for b in ("inductor", "fused") if (k := f"{b}_{key}") in row
        )

    families = row.get("replaced", [])
    replaced = ", ".join(f"{families.count(family)} {family}" for family in dict.fromkeys(families))
    figures = (
        pair("ms", ".2f"),
        pair("bytes", ".0f", 1e6),
        pair("error", ".0e"),
    )
    return [row["model"], row["mode"], replaced, *figures, _faults(row)]


def main() -> int:
    parser = argparse.ArgumentParser(description="Whole models beside Inductor.")
    parser.add_argument("--only", default="", metavar="REGEX", help="on 'name mode'")
    parser.add_argument("--workers", type=int, default=min(8, os.cpu_count() or 1))
    parser.add_argument("--json", type=Path)
    parser.add_argument("--cpu", action="store_true")
    arguments = parser.parse_args()
    found: dict[tuple[str, str], Row] = {}

    def run(chosen: list[Job], workers: int) -> None:
        for row in tqdm(results_of(chosen, workers), total=len(chosen)):
            found[row["model"], row["mode"]] = row
            if arguments.json:
                arguments.json.write_text(json.dumps([*found.values()], indent=1))

    run(jobs(arguments.only, not arguments.cpu), arguments.workers)
    if slower := [case for case, row in found.items() if _faults(row) == "SLOWER"]:
        run([functools.partial(_measure, *case, True) for case in slower], 1)
    rows = found.values()
    heads = ["model", "mode", "replaced", "ms", "MB", "error", ""]
    print("Inductor / fused", *table([heads, *sorted(map(_cells, rows))]), sep="\n")
    return int(any(map(_faults, rows)))


if __name__ == "__main__":
    sys.exit(main())
