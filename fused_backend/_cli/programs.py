"""A reference program for each family, in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor


def infonce(
    query: Tensor, positive: Tensor, negatives: Tensor, temperature: float = 0.07
) -> Tensor:
    own = F.cosine_similarity(query, positive) / temperature
    others = F.normalize(query) @ F.normalize(negatives).T / temperature
    return (torch.cat([own[:, None], others], dim=1).logsumexp(dim=1) - own).mean()


def reglu(x: Tensor) -> Tensor:
    gate, value = x.chunk(2, dim=-1)
    return gate.relu() * value


def iou(a: Tensor, b: Tensor) -> Tensor:
    (a_low, a_high), (b_low, b_high) = a.chunk(2, dim=-1), b.chunk(2, dim=-1)
    shared = (a_high.minimum(b_high) - a_low.maximum(b_low)).clamp(min=0).prod(-1)
    return shared / ((a_high - a_low).prod(-1) + (b_high - b_low).prod(-1) - shared + 1e-7)


def iou_loss(predicted: Tensor, truth: Tensor) -> Tensor:
    return (1 - iou(predicted, truth)).mean()


def hamming(a: Tensor, b: Tensor) -> Tensor:
    return (a != b).sum(-1).float()


def conv(images: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.conv2d(images, weight, bias)


def random_boxes(count: int, device: str) -> Tensor:
    low = 200 * torch.rand(count, 2, device=device)
    return torch.cat([low, low + 10 + 200 * torch.rand(count, 2, device=device)], dim=1)
