"""Check torch, the GPU, the compiler and the cache, and say how to fix what is missing."""

import argparse
import functools
import tempfile
from collections.abc import Callable
from importlib.metadata import entry_points

import torch

from fused_backend._report import format_bytes, table
from fused_backend.build import BuildError, architecture, cache, load
from fused_backend.build.toolchain import find_host_compiler, find_ninja, find_nvcc


def main(arguments: argparse.Namespace) -> int:
    checks: dict[str, Callable[[], str]] = {
        "torch": _torch,
        "backend": _backend,
        "GPU": _gpus,
        "nvcc": lambda: f"{find_nvcc().version} at {find_nvcc().path}",
        "C++": lambda: str(find_host_compiler()),
        "ninja": lambda: str(find_ninja()),
        "cache": _cache,
        "kernel": _kernel,
    }
    for device in range(torch.cuda.device_count()):
        checks[f"cuda:{device}"] = functools.partial(_rates, device)
    rows = []
    for name, check in checks.items():
        try:
            rows.append(("ok", name, check()))
        except BuildError as problem:
            rows.append(("MISSING", name, str(problem)))
    print("\n".join(table(rows)))
    healthy = all(verdict == "ok" for verdict, _, _ in rows)
    print(
        "All is well." if healthy else "Programs still run: what has no kernel is left to Inductor."
    )
    return 0 if healthy else 1


def _torch() -> str:
    if not torch.version.cuda:
        raise BuildError(
            f"{torch.__version__} is built without CUDA. Install a CUDA build, as"
            " https://pytorch.org/get-started describes"
        )
    return f"{torch.__version__}, CUDA {torch.version.cuda}"


def _backend() -> str:
    if not entry_points(group="torch_dynamo_backends", name="fused"):
        raise BuildError("torch cannot find it. Install the package with pip, not on PYTHONPATH")
    return 'torch.compile(backend="fused") finds it'


def _gpus() -> str:
    if not torch.cuda.is_available():
        raise BuildError(
            "torch sees no GPU. Check nvidia-smi, and that CUDA_VISIBLE_DEVICES hides none"
        )
    devices = range(torch.cuda.device_count())
    return ", ".join(f"{torch.cuda.get_device_name(d)} ({architecture(d)})" for d in devices)


def _cache() -> str:
    cache.check_private()
    with cache.writing() as folder, tempfile.TemporaryFile(dir=folder):
        sizes = [library.stat().st_size for library in folder.glob("*.so")]
    return f"{folder} holds {len(sizes)} kernels" + f" in {format_bytes(sum(sizes))}" * bool(sizes)


def _kernel() -> str:
    """Builds a test kernel, and runs it if there is a GPU."""
    from fused_backend.ops import hamming_distance
    from fused_backend.ops.hamming.operands import Rule
    from fused_backend.ops.hamming.rows import kernel

    codes = torch.tensor([[1, 2, 3], [1, 0, 0]])
    if not torch.cuda.is_available():
        load([kernel(codes.dtype, torch.int64, Rule())], "sm_80")
        return "one builds; none can run without a GPU"
    if (found := hamming_distance(*codes.cuda()).item()) != 2:
        raise BuildError(f"a test kernel gave {found} in place of 2. Delete {cache.location()}")
    return "one builds and runs"


def _rates(device: int) -> str:
    """Describes the memory bandwidth and GEMM throughput that the policy assumes for this GPU."""
    from fused_backend.patterns.probe import card_of

    architecture(device)  # raises BuildError if the GPU is too old
    card = card_of(torch.device("cuda", device))
    cublas, portable = (2 * (rate or 0) / 1e6 for rate in (card.cublas_rate, card.portable_rate))
    ours = f", and {portable:.0f} in the portable kernels" if portable else " and in our kernels"
    return f"{card.bandwidth / 1e6:.2f} TB/s; bfloat16 at {cublas:.0f} TFLOP/s in cuBLAS{ours}"
