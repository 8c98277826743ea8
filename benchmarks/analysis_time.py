"""How the time to record, match and splice grows with the size of the graph. Needs no GPU.

python benchmarks/analysis_time.py [NODES ...]
"""

import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from fused_backend._cli import programs
from fused_backend._options import Options
from fused_backend._rewrite import Rewrite


def every_family(x: Tensor, w: Tensor, boxes: Tensor) -> Tensor:
    """Five matches in 40 nodes, far denser than in any model."""
    x = x + programs.reglu(x @ w).repeat(1, 2)
    loss = F.cross_entropy(x @ w.T, programs.hamming(x, w).long() % 8)
    image = F.conv2d(x[None], w[None, None, :3, :3], padding=1)[0]
    return image * loss * programs.iou_loss(x[:, :4], boxes)


def one_long_formula(x: Tensor, w: Tensor, boxes: Tensor) -> Tensor:
    """Every ratio's formula reaches back through all that came before."""
    return x * programs.iou(x[:, :4], boxes)[:, None].sigmoid()


def written_in_place(x: Tensor, w: Tensor, boxes: Tensor) -> Tensor:
    """One storage, with ever more aliases and writes."""
    x[0] += x[1].relu() * w[0]
    return x


def analyse(block: Callable[..., Tensor], repeats: int) -> tuple[int, int, float]:
    """The graph's nodes, its matches, and the seconds."""
    found = []

    def backend(module: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        nodes, start = len(module.graph.nodes), time.process_time()
        with Rewrite(Options("always")) as rewrite:
            rewrite.stage(module)
            rewrite.apply()
            found.append((nodes, len(rewrite.report().matches), time.process_time() - start))
        return lambda *args: (args[0],)

    def program(x: Tensor, w: Tensor, boxes: Tensor) -> Tensor:
        x = x.clone()
        for _ in range(repeats):
            x = block(x, w, boxes)
        return x

    torch.compiler.reset()
    torch.compile(program, backend=backend, fullgraph=True)(
        torch.ones(8, 8), torch.ones(8, 8), torch.ones(8, 4)
    )
    return found[0]


def main() -> None:
    for block in (every_family, one_long_formula, written_in_place):
        each = analyse(block, 3)[0] - analyse(block, 2)[0]
        for size in map(int, sys.argv[1:] or (2000, 20000)):
            nodes, matches, seconds = analyse(block, size // each)
            rate = f"{seconds / nodes * 1e3:.2f} ms a node"
            print(
                f"{block.__name__:17} {nodes:6} nodes {matches:5} matches {seconds:6.1f} s  {rate}",
                flush=True,
            )


if __name__ == "__main__":
    main()
