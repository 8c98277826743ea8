"""Whole, unchanged models beside Inductor: agreement with eager, step time and compile time.

    python benchmarks/models.py [--only REGEX] [--jobs 12] [--json models.json]

Needs torchvision, timm, transformers and sentence-transformers. Weights are random, so nothing is
downloaded. Each model and mode has a process of its own: they compile side by side, and then take
turns at the GPU. `--cpu` checks small batches against eager through the references, untimed.
"""

import argparse
import json
import multiprocessing
import re
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from model_zoo import MODELS, Model
from torch import Tensor

from fused_backend._cli.measuring import Step, peak_bytes, seconds
from fused_backend._observers import listening
from fused_backend._report import table

# Both are taken from eager in float32; the compiled models run under bfloat16 autocast.
_ERROR_OVER_EAGERS, _ERROR_FLOOR = 3, 2e-3
_SLOWEST = 1.03


def _step(program: Callable[..., Tensor], model: Model, trains: bool, narrow: bool = True) -> Step:
    trained = [p for p in model.module.parameters() if p.requires_grad]

    def step() -> list[Tensor]:
        with (
            torch.set_grad_enabled(trains),
            torch.autocast(trained[0].device.type, torch.bfloat16, narrow),
        ):
            result = program(model.module, *model.inputs)
        grads = (
            torch.autograd.grad(result.float().square().mean(), trained, materialize_grads=True)
            if trains
            else ()
        )
        return [result.detach(), *grads]

    return step


def _error(got: list[Tensor], exact: list[Tensor]) -> float:
    """The greater of the result's and of all gradients' together."""
    gaps = torch.stack(
        [(a.float().cpu() - b.float()).norm() for a, b in zip(got, exact, strict=True)]
    )
    norms = torch.stack([b.float().norm() for b in exact])
    return max(
        float(gaps[0] / norms[0]), float(gaps[1:].norm() / norms[1:].norm().clamp(min=1e-30))
    )


def _measure(name: str, trains: bool, on_gpu: bool, turn: Any, all_compiled: Any) -> dict[str, Any]:
    row: dict[str, Any] = {"model": name, "mode": "training" if trains else "inference"}
    steps = {}
    try:
        torch.manual_seed(0)
        model = MODELS[name]("cuda" if on_gpu else "cpu", trains)
        with turn:
            exact = [x.cpu() for x in _step(model.call, model, trains, narrow=False)()]
            row["eager_error"] = _error(_step(model.call, model, trains)(), exact)
            torch.cuda.empty_cache()
        quick: Any = None if on_gpu else {"fused.policy": "always", "fused.downstream": "aot_eager"}
        for backend in ("inductor", "fused") if on_gpu else ("fused",):
            steps[backend] = _step(
                torch.compile(model.call, backend=backend, options=quick), model, trains
            )
            start = time.process_time()
            with listening() as report:
                row[f"{backend}_error"] = _error(steps[backend](), exact)
            row[f"{backend}_compile_s"] = time.process_time() - start
            torch.cuda.empty_cache()
        row["replaced"] = sorted(match.family for match in report.matches if match.replaced)
    except Exception as error:  # one model must not cost the others' results
        return row | {"failure": f"{type(error).__name__}: {error}"[:300]}
    finally:
        all_compiled.wait()
    with turn:
        for backend in [*steps] * 2 if on_gpu else ():
            row[f"{backend}_ms"] = min(seconds(steps[backend]) * 1e3, row.get(f"{backend}_ms", 1e9))
            row[f"{backend}_bytes"] = peak_bytes(steps[backend])
        torch.cuda.empty_cache()
    return row


def _faults(row: dict[str, Any]) -> str:
    if "failure" in row:
        return str(row["failure"])
    agrees = row["fused_error"] <= _ERROR_OVER_EAGERS * row["eager_error"] + _ERROR_FLOOR
    slower = row.get("fused_ms", 0) > _SLOWEST * row.get("inductor_ms", 0)
    return " ".join(["DIFFERS"] * (not agrees) + ["SLOWER"] * slower)


def _cells(row: dict[str, Any]) -> list[str]:
    def pair(key: str, form: str, unit: float = 1) -> str:
        return " / ".join(
            format(row[k] / unit, form) for b in ("inductor", "fused") if (k := f"{b}_{key}") in row
        )

    families = row.get("replaced", [])
    replaced = ", ".join(f"{families.count(family)} {family}" for family in dict.fromkeys(families))
    figures = (
        pair("ms", ".2f"),
        pair("bytes", ".0f", 1e6),
        pair("compile_s", ".0f"),
        pair("error", ".0e"),
    )
    return [row["model"], row["mode"], replaced, *figures, _faults(row)]


def main() -> int:
    parser = argparse.ArgumentParser(description="Whole models beside Inductor.")
    parser.add_argument("--only", default="", metavar="REGEX", help="on 'name mode'")
    parser.add_argument("--jobs", type=int, default=12)
    parser.add_argument("--json")
    parser.add_argument("--cpu", action="store_true")
    arguments = parser.parse_args()
    modes = {"inference": False, "training": True}
    cases = [
        (name, modes[mode])
        for name in MODELS
        for mode in modes
        if re.search(arguments.only, f"{name} {mode}")
    ]
    context, rows = multiprocessing.get_context("spawn"), []
    with context.Manager() as manager:
        for first in range(0, len(cases), arguments.jobs):
            wave = cases[first : first + arguments.jobs]
            shared = not arguments.cpu, manager.Lock(), manager.Barrier(len(wave))
            with context.Pool(len(wave)) as pool:
                rows += pool.starmap(_measure, [(*case, *shared) for case in wave], chunksize=1)
            print(f"{len(rows)} of {len(cases)} done", file=sys.stderr)
            if arguments.json:
                with open(arguments.json, "w") as file:
                    json.dump(rows, file, indent=1)
    heads = ["model", "mode", "replaced", "ms", "MB", "compile, s", "error", ""]
    print("Inductor / fused", *table([heads, *map(_cells, rows)]), sep="\n")
    return int(any(map(_faults, rows)))


if __name__ == "__main__":
    sys.exit(main())
