"""Our convolutions beside cuDNN's: the measurements behind the rules in patterns/conv/cost.py.

    python benchmarks/conv_sweep.py [--only REGEX] [--batches 1,32,256] [--compiled] [--autotune]

Takes every distinct convolution of four torchvision models, and a grid of narrow layers and image
filters. By default it times, on the GPU alone, what Inductor would launch: cuDNN's kernel, and one
more pass for a bias or an activation. With --compiled it takes the layers that the default policy
replaces, bare and with a bias and a ReLU, and times them on the clock beside plain `torch.compile`.
It then fails if one is more than 5% slower.
"""

import argparse
import functools
import os
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn
from turns import Job, alone, gpu_us, results_of, wall_us

from fused_backend import ops
from fused_backend._options import Options
from fused_backend._rewrite import Rewrite
from fused_backend.ops.conv import depthwise, narrow
from fused_backend.ops.conv.geometry import ConvGeometry
from fused_backend.ops.conv.window import Window, memory_format

MODELS = ("resnet50", "mobilenet_v2", "efficientnet_b0", "convnext_tiny")
BF16, FP32 = torch.bfloat16, torch.float32
BACKENDS = ("inductor", "fused")
CALLS = 4
TOLERANCE = 1.05
CASES_IN_A_JOB = 16


class Case(NamedTuple):
    source: str
    geometry: ConvGeometry
    train: bool = False

    def __str__(self) -> str:
        geometry = self.geometry
        images, filters = ("x".join(map(str, s)) for s in (geometry.images, geometry.filters))
        layout = "last" if geometry.channels_last else "planar"
        return (
            f"{self.source:15} {images:16} {filters:13} /{geometry.window.stride[0]}"
            f" {str(geometry.dtype)[6:]:8} {layout:6} {'train' if self.train else 'infer'}"
        )


def layer(
    images: tuple[int, ...], filters: tuple[int, ...], stride: int, dtype: torch.dtype, last: bool
) -> ConvGeometry:
    padding = [0 if taps == stride else taps // 2 for taps in filters[2:]]
    window = Window.of((stride, stride), padding, (1, 1), images[1] // filters[1])
    return ConvGeometry(dtype, images, filters, window, last)


def layers_of(name: str) -> list[tuple[tuple[int, ...], tuple[int, ...], int]]:
    """The shapes of one image and of the filters, and the stride."""
    import torchvision

    found = []
    with torch.device("meta"):
        model = torchvision.models.get_model(name).eval()
        for module in model.modules():
            if isinstance(module, nn.Conv2d):
                module.register_forward_pre_hook(
                    lambda conv, x: found.append(
                        (x[0].shape[1:], conv.weight.shape, conv.stride[0])
                    )
                )
        model(torch.empty(1, 3, 224, 224))
    return found


def cases(batches: list[int]) -> Iterator[Case]:
    for name in MODELS:
        for image, filters, stride in layers_of(name):
            for batch in batches:
                for dtype, last in ((BF16, True), (FP32, False)):
                    geometry = layer((batch, *image), filters, stride, dtype, last)
                    yield from (Case(name, geometry, train) for train in (False, True))
    for dtype, last in ((BF16, True), (FP32, False)):
        for inputs, outputs in ((4, 16), (8, 8), (16, 16), (16, 64), (32, 32), (32, 3)):
            yield Case(
                "narrow", layer((32, inputs, 160, 160), (outputs, inputs, 3, 3), 1, dtype, last)
            )
        for taps in (13, 31):
            for train in (False, True):
                yield Case(
                    "large", layer((32, 256, 28, 28), (256, 1, taps, taps), 1, dtype, last), train
                )
    for width in (1024, 1023):
        for rows, columns in ((3, 3), (1, 11), (11, 1), (21, 21)):
            yield Case("filter", layer((8, 3, 768, width), (3, 1, rows, columns), 1, FP32, False))
    for dtype, last in ((FP32, True), (BF16, False)):
        for train in (False, True):
            yield Case("depthwise", layer((64, 128, 56, 56), (128, 1, 3, 3), 1, dtype, last), train)
    for taps, stride in ((3, 2), (5, 1), (7, 1)):
        yield Case(
            "depthwise", layer((64, 128, 56, 56), (128, 1, taps, taps), stride, FP32, True), True
        )
    for dtype in (FP32, BF16):
        for taps in (3, 5):
            yield Case("filter", layer((8, 3, 768, 1024), (3, 1, taps, taps), 1, dtype, True))
    yield Case("filter", layer((8, 1, 768, 1024), (2, 1, 3, 3), 1, FP32, False))
    yield Case("filter", layer((8, 3, 768, 1024), (3, 1, 3, 3), 1, FP32, False), train=True)
    yield Case("narrow", layer((32, 3, 256, 256), (3, 3, 3, 3), 1, FP32, False))
    yield Case("narrow", layer((32, 16, 160, 160), (16, 16, 3, 3), 1, BF16, False))


def tuned_cases(batches: list[int]) -> list[Case]:
    """One of each. The default policy never takes a layer that has no tuned kernel."""
    distinct = {case[1:]: case for case in reversed([*cases(batches)])}.values()
    return [
        c for c in reversed(distinct) if depthwise.accepts(c.geometry) or narrow.accepts(c.geometry)
    ]


def tensors_of(case: Case) -> list[Tensor]:
    """The images, the filters, a bias and an upstream gradient."""
    geometry, layout = case.geometry, memory_format(case.geometry.channels_last)
    images, filters, upstream = (
        torch.empty(shape, dtype=geometry.dtype, device="cuda", memory_format=layout).normal_()
        for shape in (geometry.images, geometry.filters, geometry.result)
    )
    bias = torch.randn(geometry.filters[0], dtype=geometry.dtype, device="cuda")
    return [images.requires_grad_(case.train), filters.requires_grad_(case.train), bias, upstream]


def step_of(
    case: Case, convolve: Callable[..., Tensor], tensors: list[Any]
) -> Callable[[], object]:
    *operands, upstream = tensors
    arguments = *operands, *case.geometry.window.plain()
    if not case.train:
        return lambda: convolve(*arguments)
    return lambda: torch.autograd.grad(convolve(*arguments), operands[:2], upstream)


def kernels_row(case: Case) -> str:
    images, filters, _, upstream = tensors_of(case)
    steps = (step_of(case, f, [images, filters, None, upstream]) for f in (F.conv2d, ops.conv2d))
    cudnn, ours = (gpu_us(step, CALLS) for step in steps)
    one_pass = gpu_us(
        torch.randn(case.geometry.result, dtype=case.geometry.dtype, device="cuda").relu_, CALLS
    )
    return (
        f"{case} cuDNN {cudnn:7.1f} pass {one_pass:6.1f} ours {ours:7.1f}"
        f" ratio {cudnn / ours:5.2f} with pass {(cudnn + one_pass) / ours:5.2f}"
    )


def bare(images: Tensor, filters: Tensor, _: Tensor, *window: Any) -> Tensor:
    return F.conv2d(images, filters, None, *window)


def staged(images: Tensor, filters: Tensor, bias: Tensor, *window: Any) -> Tensor:
    return F.conv2d(images, filters, bias, *window).relu()


def is_replaced(program: Callable[..., Tensor], *arguments: Any) -> bool:
    verdicts = []

    def judge(module: fx.GraphModule, _: Any) -> Callable[..., Any]:
        with Rewrite(Options()) as rewrite:
            rewrite.stage(module)
            verdicts.append(rewrite.report().matches[0].replaced)
        return lambda *_: (None,)

    torch.compile(program, backend=judge, dynamic=False)(*arguments)
    return verdicts[0]


def compiled_rows(cases: list[Case]) -> list[tuple[str, float]]:
    """A line for each replaced layer, and Inductor's time over ours."""
    torch._dynamo.config.recompile_limit = 3 * len(cases)
    taken = []
    for case in cases:
        tensors = tensors_of(case)
        for program in (bare, staged):
            if is_replaced(program, *tensors[:3], *case.geometry.window.plain()):
                both = {b: torch.compile(program, backend=b, dynamic=False) for b in BACKENDS}
                for compiled in both.values():
                    step_of(case, compiled, tensors)()
                taken.append((case, program.__name__, both))
        del tensors
        torch.cuda.empty_cache()
    rows = []
    with alone():
        for case, name, both in taken:
            tensors = tensors_of(case)
            steps = {backend: step_of(case, both[backend], tensors) for backend in both}
            inductor, fused = wall_us(steps).values()
            figures = f"Inductor {inductor:7.1f} fused {fused:7.1f} ratio {inductor / fused:5.2f}"
            rows.append((f"{case} {name:6} {figures}", inductor / fused))
    return rows


def jobs(chosen: list[Case]) -> list[Job]:
    starts = range(0, len(chosen), CASES_IN_A_JOB)
    return [functools.partial(compiled_rows, chosen[i : i + CASES_IN_A_JOB]) for i in starts]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regex on the start of a row")
    parser.add_argument("--batches", default="1,32,256")
    how = parser.add_mutually_exclusive_group()
    how.add_argument("--compiled", action="store_true")
    how.add_argument("--autotune", action="store_true", help="set cudnn.benchmark")
    parser.add_argument("--workers", type=int, default=min(16, os.cpu_count() or 1))
    args = parser.parse_args()
    torch.backends.cudnn.benchmark = args.autotune
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; times in us")
    batches = [int(batch) for batch in args.batches.split(",")]
    chosen = [case for case in tuned_cases(batches) if re.search(args.only, str(case))]
    if not args.compiled:
        for case in chosen:
            print(kernels_row(case), flush=True)
        return 0
    rows = sorted(row for rows in results_of(jobs(chosen), args.workers) for row in rows)
    worst = min((ratio for _, ratio in rows), default=1)
    print(*(line for line, _ in rows), f"the slowest of {len(rows)} is at {worst:.2f}x", sep="\n")
    return int(worst * TOLERANCE < 1)


if __name__ == "__main__":
    sys.exit(main())
