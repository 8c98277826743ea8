"""Whole training runs with their optimizer, beside eager, Inductor and Liger.

    python benchmarks/training_runs.py [--only REGEX] [--steps 30] [--largest GB] [--cpu]

Each variant of a job trains twice, in processes of its own. The first starts from empty caches, and
gives the cold time to the first step. The second gives the warm one, the losses, and the throughput
and the peak of all memory in its last two thirds. With `--steps 300` those show whether a variant
follows eager, and whether memory grows. Rows that `--json` holds are kept, so a run can be resumed.
A variant that raises, or whose loss is not finite, is reported at the end and gets no row.

Needs transformers, accelerate, peft, sentence-transformers, timm and liger-kernel. Nothing is
downloaded. `--cpu` trains tiny networks without Liger, which only checks the scripts.
"""

import argparse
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
from contextlib import suppress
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
_FEWEST_STEPS = 3  # so that one is timed
_MOST_SIZES = 20  # that the search for the largest batch tries


def _train(name: str, variant: str, batch: int, steps: int, device: str) -> Row:
    counts, losses = list[Tensor](), list[Tensor]()
    resident, times = list[int](), dict[int, float]()  # the latter by the number of steps done
    untimed = steps // 3 + 1

    def before_step(x: Tensor) -> Tensor:
        times.setdefault(0, time.perf_counter())
        return x

    def after_step(count: Tensor, loss: Tensor) -> None:
        counts.append(count)
        losses.append(loss)
        if len(losses) in (1, untimed, steps):
            loss.item()  # waits for the GPU, which has the optimizer's step before it
            times[len(losses)] = time.perf_counter()
            resident.append(torch.cuda.memory_allocated())
        if len(losses) == untimed and device == "cuda":  # Compiling and autotuning are over.
            torch.cuda.reset_peak_memory_stats()

    torch.manual_seed(0)
    with listening() as report:
        JOBS[name].train(Settings(variant, batch, steps, device, before_step, after_step))
    if spoiled := [step for step, loss in enumerate(losses, 1) if not loss.isfinite()]:
        raise FloatingPointError(f"the loss is not finite in step {spoiled[0]}")
    seconds = times[steps] - times[untimed]
    return {
        "first_step_seconds": times[1] - times[0],
        "throughput": int(sum(counts[untimed:])) / seconds if seconds else None,
        "peak_bytes": torch.cuda.max_memory_allocated(),
        "growth_bytes": resident[-1] - resident[len(resident) // 2],
        "losses": [x.item() for x in losses],
        "replaced": sum(match.replaced for match in report.matches),
    }


def _largest_batch(name: str, variant: str, limit: float) -> int:
    """Trains on ever larger batches until one needs more than `limit` bytes.

    The first is small, since Inductor's autotuning may take more memory than a step. Each later one
    goes most of the way to the limit, and is at least a twentieth larger than the last.
    """
    batch = JOBS[name].batch
    sizes = [batch // 2]

    def before_step(x: Tensor) -> Tensor:
        repeated = x[torch.arange(sizes[-1], device=x.device) % batch]
        torch._dynamo.maybe_mark_dynamic(repeated, 0)
        return repeated

    def after_step(*_: Tensor) -> None:
        size, peak = sizes[-1], torch.cuda.max_memory_allocated()
        resident = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        # The first step's peak says too little, since the optimizer has no state until its end.
        room = 0 if len(sizes) == 1 else size * (limit - peak) / (peak - resident)
        sizes.append(size + max(1, size // 20, int(0.8 * room)))

    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    with suppress(torch.OutOfMemoryError):
        JOBS[name].train(
            Settings(variant, batch, _MOST_SIZES, "cuda", before_step, after_step, True)
        )
    if not 2 < len(sizes) <= _MOST_SIZES:
        raise RuntimeError(f"the batch sizes {sizes} did not find the largest")
    return sizes[-2]


def _in_a_process(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def _measure(name: str, variant: str, arguments: argparse.Namespace) -> Row:
    device, batch = ("cpu", 2) if arguments.cpu else ("cuda", JOBS[name].batch)
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update({cache: f"{folder}/{cache}" for cache in _CACHES})
        cold = _in_a_process(_train, name, variant, batch, 1, device)
        row = _in_a_process(_train, name, variant, batch, arguments.steps, device)
        if arguments.largest:
            limit = arguments.largest * 1e9
            row["largest_batch"] = _in_a_process(_largest_batch, name, variant, limit)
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
    parser.add_argument("--steps", type=int, default=30, help=f"at least {_FEWEST_STEPS}")
    parser.add_argument("--json", type=Path, default=Path("training_runs.json"))
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--largest", type=float, metavar="GB", help="find the largest batch in GB")
    where.add_argument("--cpu", action="store_true")
    arguments = parser.parse_args()
    if arguments.steps < _FEWEST_STEPS:
        parser.error(f"--steps must be at least {_FEWEST_STEPS}")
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
