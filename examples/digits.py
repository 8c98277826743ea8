"""All five families in one training run, on scikit-learn's handwritten digits.

An encoder of a convolution and a ReGLU layer learns from randomly shifted digits. InfoNCE draws
its codes for digits of one class together, an IoU loss teaches it each digit's bounding box, and
test digits are classified by the nearest binarised code in Hamming distance. The same run is made
eagerly and compiled, and the two are printed side by side.

    python examples/digits.py [--steps 300]

The model is far too small for the fused kernels to pay, so it asks for them with
`fused.policy="always"`. The data is UCI's Optical Recognition of Handwritten Digits, by
E. Alpaydin and C. Kaynak.
"""

import argparse
import logging
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DIGIT, CANVAS, BITS = 8, 12, 64
BATCH, NEGATIVES, TEMPERATURE = 128, 512, 0.1


class Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv2d(1, 16, 3)
        self.hidden = nn.Linear(16 * (CANVAS - 2) ** 2, 2 * 256)
        self.code = nn.Sequential(nn.Linear(256, BITS), nn.BatchNorm1d(BITS, affine=False))
        self.box = nn.Linear(256, 4)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        gate, value = self.hidden(self.conv(images).tanh().flatten(1)).chunk(2, dim=-1)
        features = F.relu(gate) * value
        centre, size = self.box(features).sigmoid().mul(CANVAS).chunk(2, dim=-1)
        return self.code(features), torch.cat([centre - size / 2, centre + size / 2], dim=-1)


def infonce(query: Tensor, positive: Tensor, negatives: Tensor) -> Tensor:
    own = F.cosine_similarity(query, positive) / TEMPERATURE
    others = F.normalize(query) @ F.normalize(negatives).T / TEMPERATURE
    return (torch.cat([own[:, None], others], dim=1).logsumexp(dim=1) - own).mean()


def iou_loss(a: Tensor, b: Tensor) -> Tensor:
    sides = (torch.min(a[:, 2:], b[:, 2:]) - torch.max(a[:, :2], b[:, :2])).clamp(min=0)
    shared = sides[:, 0] * sides[:, 1]
    areas = (a[:, 2:] - a[:, :2]).prod(1) + (b[:, 2:] - b[:, :2]).prod(1)
    return (1 - shared / (areas - shared + 1e-6)).mean()


def losses(model: Encoder, images: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
    codes, predicted = model(images)
    return infonce(*codes.split([BATCH, BATCH, NEGATIVES])), iou_loss(predicted, boxes)


def nearest(model: Encoder, queries: Tensor, known: Tensor) -> Tensor:
    bits, table = (model(images)[0] > 0 for images in (queries, known))
    return (bits[:, None] != table[None]).sum(-1).float().argmin(1)


def shifted(digits: Tensor, random: torch.Generator) -> tuple[Tensor, Tensor]:
    """Each digit at a random place on a larger canvas, and the box around its ink."""
    corners = torch.randint(CANVAS - DIGIT + 1, (len(digits), 2), generator=random)
    rows, columns = (corners[:, None] + torch.arange(DIGIT)[:, None]).unbind(-1)
    images = torch.zeros(len(digits), CANVAS, CANVAS)
    images[torch.arange(len(digits))[:, None, None], rows[:, :, None], columns[:, None]] = digits
    ink = torch.stack([images.amax(1), images.amax(2)], dim=1).gt(0).float()
    boxes = torch.cat([ink.argmax(-1), CANVAS - ink.flip(-1).argmax(-1)], dim=1)
    return images[:, None].to(DEVICE), boxes.float().to(DEVICE)


class Run(NamedTuple):
    curve: Tensor  # the two losses at each step
    accuracy: float


def train(steps: int, prepare: Callable[[Callable[..., Any]], Callable[..., Any]]) -> Run:
    data = load_digits()
    digits, labels = torch.tensor(data.images).float() / 16, torch.tensor(data.target)
    torch.manual_seed(0)
    random = torch.Generator().manual_seed(0)
    known, unseen = torch.randperm(len(digits), generator=random).split(1400)
    same_class = labels[known, None] == labels[known]
    model = Encoder().to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    step_losses, curve = prepare(losses), []
    for _ in range(steps):
        queries, negatives = torch.randint(
            len(known), (BATCH + NEGATIVES,), generator=random
        ).split([BATCH, NEGATIVES])
        positives = torch.multinomial(same_class[queries].float(), 1, generator=random)[:, 0]
        batch = known[torch.cat([queries, positives, negatives])]
        both = torch.stack(step_losses(model, *shifted(digits[batch], random)))
        optimizer.zero_grad()
        both.sum().backward()
        optimizer.step()
        schedule.step()
        curve.append(both.detach())
    model.eval()
    with torch.no_grad():
        images = (shifted(digits[part], random)[0] for part in (unseen, known))
        guesses = labels[known][prepare(nearest)(model, *images).cpu()]
    return Run(torch.stack(curve).cpu(), (guesses == labels[unseen]).float().mean().item())


def main() -> int:
    parser = argparse.ArgumentParser(description="Trains on digits, eagerly and compiled.")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--downstream", default="inductor", choices=["inductor", "aot_eager"])
    arguments = parser.parse_args()
    logging.basicConfig(format="%(message)s", stream=sys.stdout)
    logging.getLogger("fused_backend").setLevel(logging.INFO)  # tells what is replaced
    torch.backends.cudnn.allow_tf32 = False  # so that the two runs start out alike
    options = {"fused.policy": "always", "fused.downstream": arguments.downstream}
    eager = train(arguments.steps, lambda f: f)
    fused = train(arguments.steps, lambda f: torch.compile(f, backend="fused", options=options))

    print(f"\nOn {DEVICE}, means over each tenth of the steps:")
    print("InfoNCE: eager   fused    IoU loss: eager   fused")
    tenths = [torch.stack([part.mean(0) for part in run.curve.chunk(10)]) for run in (eager, fused)]
    for theirs, ours in zip(*tenths, strict=True):
        print(f"{theirs[0]:14.4f} {ours[0]:7.4f} {theirs[1]:18.4f} {ours[1]:7.4f}")
    print(f"accuracy: eager {eager.accuracy:.3f}, fused {fused.accuracy:.3f}")
    # Training amplifies rounding, so the curves stay near each other but do not coincide.
    follows = (
        tenths[0].allclose(tenths[1], atol=0.03) and abs(eager.accuracy - fused.accuracy) < 0.03
    )
    print("The compiled run follows eager." if follows else "The runs DIFFER.")
    return 0 if follows else 1


if __name__ == "__main__":
    sys.exit(main())
