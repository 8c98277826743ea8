"""Fill the kernel cache ahead of time. Needs no GPU.

With a script, runs it and builds every kernel that it may need on a GPU: give it the real model and
dtypes, and small batches. Without a script, builds the kernels of the demo's programs and of the
contrastive losses, in each float dtype.
"""

import argparse
import re
import sys
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from fused_backend._cli import autocast, demo, script
from fused_backend._downstream import is_saving
from fused_backend._options import FAMILIES, split_options
from fused_backend.build import BuildError, architecture, cache, load


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--arch",
        type=_architecture,
        help="sm_80, sm_86, sm_89, sm_90a, ... (default: this GPU's, or sm_90a)",
    )
    script.add_arguments(parser, required=False)


def main(arguments: argparse.Namespace) -> int:
    from fused_backend.ops._library import collecting_kernels
    from fused_backend.ops._target import assuming, use_hopper
    from fused_backend.patterns.probe import own_product

    has_gpu = torch.cuda.is_available()
    try:
        arch = arguments.arch or (architecture(0) if has_gpu else "sm_90a")
        with assuming(arch), collecting_kernels() as kernels:
            if not arguments.command_line:
                _call_common_ops()
            else:
                with nullcontext() if has_gpu else autocast.as_on_cuda():
                    status = script.run(arguments.command_line, _for_listing)
                if status:
                    return status
            has_losses = any("contrastive" in kernel.source for kernel in kernels)
            if has_losses and not use_hopper(torch.device("cuda")):
                # Collects the GEMM kernel that the policy times for losses.
                own_product(torch.ones(8, 2048, dtype=torch.bfloat16))
        load(kernels, arch)
    except BuildError as error:
        print(f"fused-backend: {error}", file=sys.stderr)
        return 1
    print(f"{len(kernels)} kernels for {arch} are in {cache.location()}")
    return 0


def _architecture(name: str) -> str:
    if not re.fullmatch(r"sm_([89]\d|1\d\d)a?", name):
        raise argparse.ArgumentTypeError(f"{name!r} is not sm_80 or a later architecture")
    return "sm_90a" if name == "sm_90" else name


def _for_listing(kwargs: dict[str, Any]) -> dict[str, Any]:
    options = {"fused.policy": "always", "fused.downstream": "aot_eager"}
    return kwargs | {
        "backend": _list_kernels,
        "mode": None,
        "options": (kwargs.get("options") or {}) | options,
    }


def _list_kernels(
    module: fx.GraphModule, inputs: list[Any], *, options: dict[str, Any], **others: Any
) -> Callable[..., Any]:
    """A backend that tries each replacement that a GPU may make, so that its kernels are listed."""
    from fused_backend._backend import backend
    from fused_backend._rewrite import Rewrite
    from fused_backend.ops._target import assumed, assuming, possible_runs

    for device in {x.device for x in inputs if isinstance(x, Tensor) and x.is_cuda}:
        if architecture(device) != assumed().arch:
            raise BuildError(
                f"the script runs on an {architecture(device)} GPU, and --arch is {assumed().arch}."
                " Hide the GPU with CUDA_VISIBLE_DEVICES="
            )
    ours, _ = split_options(options)
    # Try each family separately: if the policy declines a match on the GPU, another family may
    # match the same ops.
    for family in sorted({*FAMILIES} - ours.disable):
        alone = replace(ours, disable=frozenset(FAMILIES) - {family})
        for run in possible_runs():
            with assuming(*run), Rewrite(alone) as rewrite:
                rewrite.stage(module)
    if is_saving():
        return backend(module, inputs, options=options, **others)
    with Rewrite(ours) as rewrite:
        rewrite.stage(module)
        rewrite.apply()
    # The rewritten graph runs uncompiled, so that the ops see the sizes of every call, not just the
    # first.
    return rewrite.around(module.forward)


def _call_common_ops() -> None:
    from fused_backend import ops

    for program, inputs in demo.programs_and_inputs(on_gpu=False):
        torch.compile(program, **_for_listing({}))(*inputs)
    labels = torch.arange(8)
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        for width in (64, 128, 1024):
            for trained in (False, True):
                x = torch.ones(8, width, dtype=dtype, requires_grad=trained)
                ops.similarity_cross_entropy(x, x, labels)
                ops.symmetric_cross_entropy(x, x)
                ops.similarity_logsumexp(x, x, labels, columns=True)
