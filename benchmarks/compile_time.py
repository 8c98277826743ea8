"""The time until a model's first step ends, beside Inductor's. Needs a GPU.

    python benchmarks/compile_time.py

Each compilation has a process of its own, with empty caches. `all` is in CPU seconds, and is the
time with a warm kernel cache; `analysis` is the backend's own part of it. `build` is what a cold
kernel cache adds, on the clock.
"""

import functools
import os
import tempfile
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from model_zoo import MODELS
from torch._inductor.utils import fresh_cache
from turns import Job, alone, results_of

from fused_backend import _backend
from fused_backend._report import table
from fused_backend.build import builder

CASES = [
    ("mobilenet_v2 batch 256", "inference"),
    ("vgg11", "training"),
    ("llama", "inference"),
    ("llama", "training"),
]


def cpu_seconds() -> float:
    """With those of the compilers that this process has run."""
    return sum(os.times()[:4])


def measure(name: str, mode: str, backend: str) -> list[str]:
    model, spent = MODELS[name]("cuda", mode == "training"), dict[str, float]()

    def counted(part: str, function: Callable[..., Any], clock: Callable[[], float]) -> Any:
        def run(*args: Any) -> Any:
            start, result = clock(), function(*args)
            spent[part] = spent.get(part, 0) + clock() - start
            return result

        return run

    compile_kernels = counted("nvcc", builder._compile, cpu_seconds)

    def build(*args: Any) -> None:
        with alone():
            counted("build", compile_kernels, time.perf_counter)(*args)

    with (
        fresh_cache(),
        tempfile.TemporaryDirectory() as kernels,
        mock.patch.dict(os.environ, FUSED_BACKEND_CACHE=kernels),
        mock.patch.object(builder, "_compile", build),
        mock.patch.object(
            _backend, "_rewrite", counted("ours", _backend._rewrite, time.process_time)
        ),
    ):
        step = model.step(torch.compile(model.call, backend=backend), mode == "training")
        counted("all", step, cpu_seconds)()
    times = spent["all"] - spent.get("nvcc", 0), spent.get("ours", 0), spent.get("build", 0)
    return [name, mode, backend, *(f"{seconds:.1f}" for seconds in times)]


def jobs() -> list[Job]:
    return [functools.partial(measure, *case, b) for case in CASES for b in ("inductor", "fused")]


def main() -> None:
    rows = sorted(results_of(jobs(), min(8, os.cpu_count() or 1)))
    print(*table([["model", "mode", "backend", "all", "analysis", "build"], *rows]), sep="\n")


if __name__ == "__main__":
    main()
