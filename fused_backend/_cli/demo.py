"""Compile programs of every family, check them against eager and, on a GPU, time them."""

import argparse
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from fused_backend._cli import programs
from fused_backend._cli.measuring import distance, seconds, step_of
from fused_backend._observers import listening
from fused_backend._report import table

_TOLERANCE = 1e-4


def main(arguments: argparse.Namespace) -> int:
    on_gpu = torch.cuda.is_available()
    if on_gpu:
        print(f"On {torch.cuda.get_device_name()}. Kernels are built on first use.")
    else:
        print("There is no GPU, so the ops run their PyTorch references, and nothing is timed.")
    options: Any = None if on_gpu else {"fused.policy": "always", "fused.downstream": "aot_eager"}
    rows = [
        ["program", "shapes", "outcome", "off eager by"] + ["eager", "Inductor", "fused"] * on_gpu
    ]
    agrees = True
    for program, inputs in programs_and_inputs(on_gpu):
        print(f"compiling {program.__name__}", flush=True)
        with listening() as report:
            fused = step_of(torch.compile(program, backend="fused", options=options), inputs)
            results = fused()
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            error = distance(results, step_of(program, inputs)())
        agrees &= error < (30 if on_gpu and program is programs.conv else 1) * _TOLERANCE  # TF32
        (match,) = report.matches
        passes = " with backward" * any(x.requires_grad for x in inputs)
        rows.append([program.__name__ + passes, match.shapes, match.outcome, f"{error:.0e}"])
        if on_gpu:
            steps = step_of(program, inputs), step_of(torch.compile(program), inputs), fused
            rows[-1] += [f"{seconds(step) * 1e6:.0f} us" for step in steps]
    print("", *table(rows), sep="\n")
    print("All agree with eager." if agrees else "A result DIFFERS from eager's.")
    return 0 if agrees else 1


def programs_and_inputs(on_gpu: bool) -> Iterator[tuple[Callable[..., Tensor], list[Tensor]]]:
    device, scale = ("cuda", 64) if on_gpu else ("cpu", 1)
    torch.manual_seed(0)

    def randn(*shape: int, trained: bool = False) -> Tensor:
        return torch.randn(shape, device=device, requires_grad=trained)

    pairs = [randn(64 * scale, 128, trained=True) for _ in range(2)]
    yield programs.infonce, [*pairs, randn(512 * scale, 128)]
    yield programs.siglip, [randn(256 * scale, 128, trained=True) for _ in range(2)]
    yield programs.top_ten, [randn(16 * scale, 128), randn(8192 * scale, 128)]
    yield programs.reglu, [randn(256 * scale, 4096, trained=True)]
    boxes = [programs.random_boxes(1024 * scale**2, device) for _ in range(2)]
    yield programs.iou_loss, [boxes[0].requires_grad_(), boxes[1]]
    yield programs.hamming, [torch.randint(2, (4096 * scale, 64), device=device) for _ in range(2)]
    yield programs.conv, [randn(max(scale // 2, 1), 3, 224, 224), randn(32, 3, 3, 3), randn(32)]
    tokens = randn(8, 32 * scale, 32 * scale, trained=True)
    yield programs.causal_filter, [tokens, randn(32 * scale, 1, 4, trained=True)]
