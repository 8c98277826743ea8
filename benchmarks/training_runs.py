"""Whole training runs with their optimizer, beside eager, Inductor and Liger.

    python benchmarks/training_runs.py [--only REGEX] [--steps 30] [--largest] [--cpu]

Each variant of a job trains twice, in processes of its own. The first starts from empty caches, and
gives the cold time to the first step. The second gives the warm one, the losses, and the throughput
and the peak of all memory in its last two thirds. With `--steps 300` those show whether a variant
follows eager, and whether memory grows. Rows that `--json` holds are kept, so a run can be resumed.
A variant that raises, or whose loss is not finite, is reported at the end and gets no row.

Needs transformers, accelerate, peft, sentence-transformers, timm and liger-kernel. Nothing is
downloaded. `--cpu` trains tiny networks without Liger, which only checks the scripts.
"""

import argparse
import gc
import json
import multiprocessing
import os
import re
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm
from training_jobs import JOBS, VARIANTS, Settings

from fused_backend._observers import listening
from fused_backend._report import table

Row = dict[str, Any]

_CACHES = "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "FUSED_BACKEND_CACHE"
_STEPS_TO_FIT = 3  # The optimizer's state exists from the second on.


def _train(name: str, variant: str, batch: int, steps: int, device: str) -> Row:
    counts, losses = list[Tensor](), list[Tensor]()
    resident, times = list[int](), dict[int, float]()
    first_timed = steps // 3

    def after_step(count: Tensor, loss: Tensor) -> None:
        if len(losses) in (0, first_timed, steps - 1):
            loss.item()  # waits for the GPU, which has the optimizer's step before it
            times[len(losses)] = time.perf_counter()
            resident.append(torch.cuda.memory_allocated())
        if len(losses) == first_timed and device == "cuda":  # Compiling and autotuning are over.
            torch.cuda.reset_peak_memory_stats()
        counts.append(count)
        losses.append(loss)

    torch.manual_seed(0)
    start = time.perf_counter()
    with listening() as report:
        JOBS[name].train(Settings(variant, batch, steps, device, after_step))
    if spoiled := [step for step, loss in enumerate(losses, 1) if not loss.isfinite()]:
        raise FloatingPointError(f"the loss is not finite in step {spoiled[0]}")
    seconds = times[steps - 1] - times[first_timed]
    return {
        "first_step_seconds": times[0] - start,
        "throughput": int(sum(counts[first_timed + 1 :])) / seconds if seconds else None,
        "peak_bytes": torch.cuda.max_memory_allocated(),
        "growth_bytes": resident[-1] - resident[len(resident) // 2],
        "losses": [x.item() for x in losses],
        "replaced": sum(match.replaced for match in report.matches),
    }


def _largest_batch(name: str, variant: str) -> int:
    """To within a sixteenth."""

    def fits(batch: int) -> bool:
        gc.collect()
        torch.cuda.empty_cache()
        try:
            _train(name, variant, batch, _STEPS_TO_FIT, "cuda")
        except torch.OutOfMemoryError:
            return False
        return True

    low = JOBS[name].batch
    while fits(high := 2 * low):
        low = high
    while high - low > max(1, low // 16):
        low, high = (middle, high) if fits(middle := (low + high) // 2) else (low, middle)
    return low


def _in_a_process(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def _measure(name: str, variant: str, arguments: argparse.Namespace) -> Row:
    device, batch = ("cpu", 2) if arguments.cpu else ("cuda", JOBS[name].batch)
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update({cache: f"{folder}/{cache}" for cache in _CACHES})
        cold = _in_a_process(_train, name, variant, batch, _STEPS_TO_FIT, device)
        row = _in_a_process(_train, name, variant, batch, arguments.steps, device)
        if arguments.largest:
            row["largest_batch"] = _in_a_process(_largest_batch, name, variant)
    return row | {"cold_first_step_seconds": cold["first_step_seconds"]}


def _cells(name: str, variant: str, rows: dict[str, Row]) -> list[str]:
    row, eager = rows[variant], rows.get("eager", {}).get("losses", [])
    gaps = [abs(a - b) for a, b in zip(row["losses"], eager, strict=False)]
    return [
        name,
        variant,
        f"{row['throughput']:,.0f} {JOBS[name].unit}",
        f"{row['peak_bytes'] / 1e9:.1f}",
        f"{row['growth_bytes'] / 1e6:.0f}",
        str(row.get("largest_batch", "")),
        f"{row['cold_first_step_seconds']:.0f} / {row['first_step_seconds']:.0f}",
        f"{max(gaps):.0e}" if gaps else "",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description="Whole training runs.")
    parser.add_argument("--only", default="", metavar="REGEX", help="on 'job variant'")
    parser.add_argument("--steps", type=int, default=30, help=f"at least {_STEPS_TO_FIT}")
    parser.add_argument("--json", type=Path, default=Path("training_runs.json"))
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--largest", action="store_true", help="find the largest batch that fits")
    where.add_argument("--cpu", action="store_true")
    arguments = parser.parse_args()
    if arguments.steps < _STEPS_TO_FIT:
        parser.error(f"--steps must be at least {_STEPS_TO_FIT}")
    if not (arguments.cpu or torch.cuda.is_available()):
        parser.error("it needs a GPU, and torch sees none")
    found = json.loads(arguments.json.read_text()) if arguments.json.exists() else {}
    wanted = [
        (name, variant)
        for name, job in JOBS.items()
        for variant in job.variants
        if re.search(arguments.only, f"{name} {variant}")
        and not (arguments.cpu and VARIANTS[variant][1])
    ]
    failures = {}
    for name, variant in tqdm([x for x in wanted if x[1] not in found.get(x[0], {})]):
        try:
            found.setdefault(name, {})[variant] = _measure(name, variant, arguments)
        except Exception:  # One variant's failure must not cost the others their measurements.
            failures[name, variant] = traceback.format_exc()
        arguments.json.write_text(json.dumps(found))
    heads = ["job", "variant", "a second", "peak, GB", "growth, MB", "largest batch"]
    heads += ["first step, cold / warm, s", "loss off eager's by"]
    measured = (_cells(*x, found[x[0]]) for x in wanted if x not in failures)
    print(*table([heads, *measured]), sep="\n")
    if failures:
        sys.exit("".join(f"\n{', '.join(x)} failed:\n{text}" for x, text in failures.items()))


if __name__ == "__main__":
    main()
