"""The demo's programs, in plain PyTorch. `fused-backend bench` times most of them too."""

import torch
import torch.nn.functional as F
from torch import Tensor


def infonce(
    query: Tensor, positive: Tensor, negatives: Tensor, temperature: float = 0.07
) -> Tensor:
    own = F.cosine_similarity(query, positive) / temperature
    others = F.normalize(query) @ F.normalize(negatives).T / temperature
    return (torch.cat([own[:, None], others], dim=1).logsumexp(dim=1) - own).mean()


def siglip(images: Tensor, texts: Tensor) -> Tensor:
    logits = (F.normalize(images) @ F.normalize(texts).T).float() * 10 - 10
    is_pair = torch.eye(len(logits), dtype=torch.bool, device=logits.device)
    return -F.logsigmoid(logits.where(is_pair, -logits)).sum(1).mean()


def top_ten(queries: Tensor, corpus: Tensor) -> Tensor:
    return (queries @ corpus.T).topk(10).values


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


def causal_filter(tokens: Tensor, taps: Tensor) -> Tensor:
    filtered = F.conv1d(tokens.mT, taps, padding=taps.shape[2] - 1, groups=len(taps))
    return F.silu(filtered[..., : tokens.shape[1]]).mT.contiguous()


def random_boxes(count: int, device: str) -> Tensor:
    low = 200 * torch.rand(count, 2, device=device)
    return torch.cat([low, low + 10 + 200 * torch.rand(count, 2, device=device)], dim=1)
