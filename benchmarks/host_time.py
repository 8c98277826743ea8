"""What the host pays for an op, beside Inductor's kernels, and for a size that it has not met.

    python benchmarks/host_time.py

The layers are so small that the GPU waits for each, and the policy is "always".
"""

import functools
import itertools
import os
import random
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from turns import BACKENDS, Job, alone, results_of, wall_us

from fused_backend._cli.measuring import seconds_in_loop, step_of

_LAYERS = 16
_IMAGES = 2, 16, 28, 28
# A layer, and the shapes of its input and of its weight.
_KINDS: dict[str, tuple[Callable[..., Tensor], tuple[int, ...], tuple[int, ...]]] = {
    "conv": (lambda x, w: F.conv2d(x, w, padding=1), _IMAGES, (16, 16, 3, 3)),
    "conv, ReLU": (lambda x, w: F.conv2d(x, w, padding=1).relu(), _IMAGES, (16, 16, 3, 3)),
    "depthwise": (lambda x, w: F.conv2d(x, w, padding=1, groups=16), _IMAGES, (16, 1, 3, 3)),
    "product, gate": (lambda x, w: F.glu(x @ w), (64, 64), (64, 128)),
}


def _randn(shape: tuple[int, ...], trains: bool) -> Tensor:
    layout = torch.channels_last if len(shape) == 4 else torch.contiguous_format
    made = torch.empty(shape, dtype=torch.bfloat16, device="cuda", memory_format=layout)
    return made.normal_(std=0.1).requires_grad_(trains)


def layers(kind: str, trains: bool) -> str:
    layer, input_shape, weight_shape = _KINDS[kind]
    inputs = [_randn(shape, trains) for shape in (input_shape, *[weight_shape] * _LAYERS)]

    def network(x: Tensor, *weights: Tensor) -> Tensor:
        for weight in weights:
            x = layer(x, weight)
        return x + 1

    steps = {name: step_of(torch.compile(network, **how), inputs) for name, how in BACKENDS.items()}
    for step in steps.values():
        step()
    with alone():
        times = wall_us(steps, sample_seconds=0.01)
    figures = (f"{name} {time / _LAYERS:.1f}" for name, time in times.items())
    return f"{kind}, {'training' if trains else 'inference'}: {', '.join(figures)} us a layer"


def head() -> str:
    def loss(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(F.linear(hidden, weight).float(), labels)

    hidden, weight = _randn((4096, 768), False), _randn((50257, 768), True)
    labels = torch.randint(len(weight), (len(hidden),), device="cuda")

    def step(program: Callable[..., Tensor], counts: Any) -> None:
        count = next(counts)
        own = hidden[:count].detach().requires_grad_()
        torch.autograd.grad(program(own, weight, labels[:count]), (own, weight))

    programs = {"eager": loss} | {x: torch.compile(loss, **how) for x, how in BACKENDS.items()}
    for program, count in itertools.product(programs.values(), (2500, 2400, 2300)):
        step(program, iter([count]))
    figures = []
    with alone():
        for number, (name, program) in enumerate(programs.items()):
            # cuBLAS remembers a size for the whole process, so each program has sizes of its own.
            counts = random.Random(0).sample(range(1700 + number, 2300, len(programs)), 200)
            run = functools.partial(step, program, itertools.cycle(counts))
            new, known = (1e3 * seconds_in_loop(run, len(counts)) for _ in range(2))
            figures.append(f"{name} {new:.2f} / {known:.2f}")
    return f"a head of about 2,000 tokens, new / known sizes: {', '.join(figures)} ms"


def jobs() -> list[Job]:
    return [
        head,
        *(functools.partial(layers, *x) for x in itertools.product(_KINDS, (False, True))),
    ]


if __name__ == "__main__":
    print(*sorted(results_of(jobs(), min(16, os.cpu_count() or 1))), sep="\n")
