"""CLIP on several GPUs: each rank scores its own rows against the features of all ranks.

    torchrun --standalone --nproc-per-node 2 examples/distributed_clip.py [--sharded]

The towers are wrapped in DistributedDataParallel, or with --sharded in FSDP2. Without a GPU the
ranks talk through gloo. The same run is made eagerly and compiled, on random pairs.
"""

import argparse
import logging
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed._functional_collectives import all_gather_tensor_autograd
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FEATURES = 128


class Towers(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.image, self.text = (
            nn.Sequential(nn.Linear(FEATURES, 2048), nn.GLU(), nn.Linear(1024, 64))
            for _ in range(2)
        )

    def forward(self, images: Tensor, texts: Tensor) -> tuple[Tensor, Tensor]:
        return F.normalize(self.image(images)), F.normalize(self.text(texts))


def gathered(features: Tensor) -> Tensor:
    """torch.compile can capture the functional collectives, and their gradients."""
    assert dist.group.WORLD is not None
    return all_gather_tensor_autograd(features, 0, dist.group.WORLD)


def clip_loss(images: Tensor, texts: Tensor) -> Tensor:
    all_images, all_texts = gathered(images), gathered(texts)
    own = torch.arange(len(images), device=images.device) + dist.get_rank() * len(images)
    return (
        F.cross_entropy(20 * images @ all_texts.T, own)
        + F.cross_entropy(20 * texts @ all_images.T, own)
    ) / 2


def train(arguments: argparse.Namespace, prepare: Callable[[Any], Any]) -> Tensor:
    torch.manual_seed(0)
    model: nn.Module = Towers().to(DEVICE)
    pairing = torch.randn(FEATURES, FEATURES, device=DEVICE) / FEATURES**0.5
    if arguments.sharded:
        fully_shard(model, mesh=init_device_mesh(DEVICE, (dist.get_world_size(),)))
    else:  # with buckets so small that Dynamo splits the graph at them
        model = DistributedDataParallel(model, bucket_cap_mb=1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    towers, loss, curve = prepare(model), prepare(clip_loss), []
    torch.manual_seed(1 + dist.get_rank())
    for _ in range(arguments.steps):
        images = torch.randn(arguments.batch, FEATURES, device=DEVICE)
        value = loss(*towers(images, images @ pairing))
        optimizer.zero_grad()
        value.backward()
        optimizer.step()
        curve.append(value.detach())
    return torch.stack(curve)


def main() -> int:
    parser = argparse.ArgumentParser(description="Trains CLIP on each rank, eagerly and compiled.")
    parser.add_argument("--sharded", action="store_true")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch", type=int, default=256, help="for each rank")
    parser.add_argument("--downstream", default="inductor", choices=["inductor", "aot_eager"])
    arguments = parser.parse_args()
    if DEVICE == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo")
    logging.basicConfig(format=f"rank {dist.get_rank()}: %(message)s", stream=sys.stdout)
    logging.getLogger("fused_backend").setLevel(logging.INFO)  # tells what is replaced
    # The model is too small for the fused kernels to pay, so it asks for them.
    options = {"fused.policy": "always", "fused.downstream": arguments.downstream}
    eager = train(arguments, lambda f: f)
    fused = train(arguments, lambda f: torch.compile(f, backend="fused", options=options))
    follows = fused.allclose(eager, atol=1e-3)
    verdict = "follows eager" if follows else "DIFFERS from eager"
    logging.warning("the loss goes from %.4f to %.4f, and %s", fused[0], fused[-1], verdict)
    dist.destroy_process_group()
    return 0 if follows else 1


if __name__ == "__main__":
    sys.exit(main())
