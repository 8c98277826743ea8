"""Time the project's workloads against eager, Inductor and the hardware's roofline."""

import argparse
import json
import re
import sys
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from fused_backend._cli.chart import chart
from fused_backend._cli.measuring import distance, peak_bytes, seconds, step_of
from fused_backend._cli.workloads import WORKLOADS, Workload
from fused_backend._observers import listening
from fused_backend._report import format_bytes, table

_BACKENDS = ("inductor", "fused", "eager")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--only", default="", metavar="REGEX", help="on names and families")
    for flag, default in (("--json", "bench.json"), ("--chart", "bench.svg")):
        parser.add_argument(flag, type=Path, default=Path(default), help=f"(default: {default})")


def main(arguments: argparse.Namespace) -> int:
    if problem := _problem(arguments):
        print(f"fused-backend bench: {problem}", file=sys.stderr)
        return 1
    torch.backends.cudnn.benchmark = True
    run: dict[str, Any] = {
        "card": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        **_ceilings(),
        "workloads": [],
    }
    for workload in (progress := tqdm(_selected(arguments.only), unit="workload")):
        progress.set_description(workload.name)
        run["workloads"].append(_measure(workload, run))
        # Write the files after each workload, so that an interrupted run keeps its results.
        arguments.json.write_text(json.dumps(run, indent=1) + "\n")
        arguments.chart.write_text(chart(run))
    print(summary(run), f"Wrote {arguments.json} and {arguments.chart}.", sep="\n")
    return 0


def summary(run: dict[str, Any]) -> str:
    rows = [
        ["workload", "floor", "eager", "Inductor", "fused", "speed", "Inductor's memory", "fused"]
    ]
    for row in run["workloads"]:
        theirs, ours = row["inductor"], row["fused"]
        times = [row["floor_us"], *(row[b].get("us") for b in ("eager", "inductor", "fused"))]
        speed = f"{theirs['us'] / ours['us']:.2f}x" if all(times[2:]) else "-"
        memory = [format_bytes(result.get("peak_bytes", 0)) for result in (theirs, ours)]
        rows.append(
            [row["name"], *(f"{t:.0f} us" if t else "no memory" for t in times), speed, *memory]
        )
    return "\n".join([f"{run['card']}, torch {run['torch']}", *table(rows)])


def _selected(only: str) -> list[Workload]:
    return [w for w in WORKLOADS if re.search(only, f"{w.family} {w.name}", re.IGNORECASE)]


def _problem(arguments: argparse.Namespace) -> str | None:
    try:
        if not _selected(arguments.only):
            return f"--only matches none of: {'; '.join(w.name for w in WORKLOADS)}"
    except re.error as error:
        return f"--only is not a regular expression: {error}"
    for path in (arguments.json, arguments.chart):
        if path.is_dir() or not path.parent.is_dir():
            return f"{path} cannot be written: it must be a file in an existing folder"
    return None if torch.cuda.is_available() else "it needs a GPU, and torch sees none"


def _ceilings() -> dict[str, float]:
    source = torch.randn(2**27, device="cuda")
    matrix = torch.randn(8192, 8192, device="cuda").bfloat16()
    return {
        "bytes_per_second": 2 * source.nbytes / seconds(source.clone),
        "flops": 2 * len(matrix) ** 3 / seconds(lambda: matrix @ matrix),
    }


def _measure(workload: Workload, run: dict[str, Any]) -> dict[str, Any]:
    torch.manual_seed(0)
    inputs, first = workload.inputs(), None
    row: dict[str, Any] = {
        "name": workload.name,
        "family": workload.family,
        "shapes": [[*x.shape] for x in inputs],
    }
    for backend in _BACKENDS:
        torch.compiler.reset()
        program = workload.program
        if backend != "eager":
            program = torch.compile(program, backend=backend)
        try:
            with listening() as report:
                step = step_of(program, inputs)
                results = step()
            first = first or results
            row[backend] = {
                "us": seconds(step) * 1e6,
                "peak_bytes": peak_bytes(step),
                "distance": distance(results, first),  # from Inductor's results
                "replaced": sum(match.replaced for match in report.matches),
            }
        except torch.OutOfMemoryError:
            row[backend] = {}
        torch.cuda.empty_cache()
    traffic = sum(x.nbytes for x in (*inputs, *(first or ())))
    if first and any(x.requires_grad for x in inputs):  # backward reads the inputs and a gradient
        traffic += sum(x.nbytes for x in (*inputs, first[0]))
    floor = max(traffic / run["bytes_per_second"], workload.flops / run["flops"])
    return row | {"floor_us": 1e6 * floor}
