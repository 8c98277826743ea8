"""Fill the kernel cache ahead of time. Needs no GPU.

With a script, runs it on the CPU and builds the kernels that its matches would need on a GPU: give
it the real model and dtypes, and small batches. Without one, builds those of the demo's programs
and of the contrastive losses, in each float dtype.
"""

import argparse
import re
import sys
from typing import Any

import torch

from fused_backend._cli import demo, script
from fused_backend.build import BuildError, architecture, build, cache


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--arch",
        type=_architecture,
        help="sm_80, sm_86, sm_89, sm_90a, ... (default: this GPU's, or sm_90a)",
    )
    script.add_arguments(parser, required=False)


def main(arguments: argparse.Namespace) -> int:
    from fused_backend.ops._launch import assuming
    from fused_backend.ops._library import collecting_kernels

    try:
        arch = arguments.arch or (architecture(0) if torch.cuda.is_available() else "sm_90a")
        with assuming(arch), collecting_kernels() as kernels:
            if arguments.script is None:
                _call_common_ops()
            elif status := script.run(arguments.script, arguments.arguments, _everywhere):
                return status
        build(kernels, arch)
    except BuildError as error:
        print(f"fused-backend: {error}", file=sys.stderr)
        return 1
    print(f"{len(kernels)} kernels for {arch} are in {cache.location()}")
    return 0


def _architecture(name: str) -> str:
    if not re.fullmatch(r"sm_([89]\d|1\d\d)a?", name):
        raise argparse.ArgumentTypeError(f"{name!r} is not sm_80 or a later architecture")
    return "sm_90a" if name == "sm_90" else name


def _everywhere(kwargs: dict[str, Any]) -> dict[str, Any]:
    options = {"fused.policy": "always", "fused.downstream": "aot_eager"}
    return kwargs | {"mode": None, "options": (kwargs.get("options") or {}) | options}


def _call_common_ops() -> None:
    from fused_backend import ops

    for program, inputs in demo.programs_and_inputs(on_gpu=False):
        torch.compile(program, **_everywhere({"backend": "fused"}))(*inputs)
    labels = torch.arange(8)
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        for width in (64, 128, 1024):
            x = torch.ones(8, width, dtype=dtype, requires_grad=True)
            ops.similarity_cross_entropy(x, x, labels)
            ops.similarity_logsumexp(x, x, labels, columns=True)
