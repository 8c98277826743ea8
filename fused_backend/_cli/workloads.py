"""What `fused-backend bench` times."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_backend._cli import programs

BF16, FP32 = torch.bfloat16, torch.float32


@dataclass(frozen=True)
class Workload:
    """One benchmark. It includes backward if an input requires grad.

    `flops` counts the FLOPs of its GEMMs and convolutions, for the roofline.
    """

    name: str
    family: str
    program: Callable[..., object]
    inputs: Callable[[], list[Tensor]]
    flops: float = 0


def _randn(dtype: torch.dtype, trained: int, *shapes: tuple[int, ...]) -> list[Tensor]:
    """Returns random tensors, of which the first `trained` require grad.

    Those after the first are divided by the square root of their last size, so that multiplying by
    them preserves the first one's scale.
    """
    scales = [1.0] + [shape[-1] ** -0.5 for shape in shapes[1:]]
    tensors = [
        torch.randn(s, device="cuda").mul_(k).to(dtype) for s, k in zip(shapes, scales, strict=True)
    ]
    return [tensor.requires_grad_(number < trained) for number, tensor in enumerate(tensors)]


def _clip(images: Tensor, texts: Tensor) -> Tensor:
    logits = (50 * F.normalize(images) @ F.normalize(texts).T).float()
    pairs = torch.arange(len(logits), device=logits.device)
    return F.cross_entropy(logits, pairs) + F.cross_entropy(logits.T, pairs)


def _ranking(queries: Tensor, passages: Tensor) -> Tensor:
    scores = 20 * F.normalize(queries) @ F.normalize(passages).T
    return F.cross_entropy(scores, torch.arange(len(scores), device=scores.device))


def _head(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy((hidden @ weight.T).float(), labels)


def _head_inputs(tokens: int, width: int, words: int) -> list[Tensor]:
    return [
        *_randn(BF16, 2, (tokens, width), (words, width)),
        torch.randint(words, (tokens,), device="cuda"),
    ]


def _token_log_probabilities(hidden: Tensor, weight: Tensor, tokens: Tensor) -> Tensor:
    return ((hidden @ weight.T).float() / 0.7).log_softmax(1).gather(1, tokens[:, None])


def _distillation(hidden: Tensor, weight: Tensor, *teacher: Tensor) -> Tensor:
    student, target = (F.linear(*x).float().log_softmax(1) for x in ((hidden, weight), teacher))
    return F.kl_div(student, target, reduction="batchmean", log_target=True)


def _distillation_inputs(tokens: int, words: int) -> list[Tensor]:
    student = _randn(BF16, 2, (tokens, 768), (words, 768))
    return [*student, *_randn(BF16, 0, (tokens, 2048), (words, 2048))]


def _geglu(x: Tensor) -> Tensor:
    value, gate = x.chunk(2, dim=-1)
    return value * F.gelu(gate)


def _swiglu_layer(x: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(x @ gate.T) * (x @ up.T)


def _iou_matrix(a: Tensor, b: Tensor) -> Tensor:
    return programs.iou(a[:, None], b)


def _best_boxes(a: Tensor, b: Tensor) -> tuple[Tensor, ...]:
    return tuple(_iou_matrix(a, b).max(0))


def _boxes(first: int, second: int, trained: bool = False) -> list[Tensor]:
    return [
        programs.random_boxes(first, "cuda").requires_grad_(trained),
        programs.random_boxes(second, "cuda"),
    ]


def _hamming_matrix(a: Tensor, b: Tensor) -> Tensor:
    return (a[:, None] != b).sum(-1)


def _nearest_code(a: Tensor, b: Tensor) -> tuple[Tensor, ...]:
    return tuple(_hamming_matrix(a, b).min(1))


def _bits(first: int, second: int, length: int) -> list[Tensor]:
    return [torch.rand(rows, length, device="cuda") < 0.5 for rows in (first, second)]


def _conv(images: Tensor, weight: Tensor, stride: int = 1) -> Tensor:
    padding, groups = weight.shape[-1] // 2, images.shape[1] // weight.shape[1]
    return F.conv2d(images, weight, None, stride, padding, groups=groups)


def _channels_last(trained: int, *shapes: tuple[int, ...]) -> list[Tensor]:
    tensors = (t.contiguous(memory_format=torch.channels_last) for t in _randn(BF16, 0, *shapes))
    return [tensor.requires_grad_(number < trained) for number, tensor in enumerate(tensors)]


def _swiglu_mlp(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return _swiglu_layer(x, gate, up) @ down.T


def _pooled_stem(weight: Tensor, images: Tensor) -> Tensor:
    normalised = F.batch_norm(_conv(images, weight, stride=2), None, None, training=True)
    return F.max_pool2d(normalised.relu(), 3, 2, 1)


def _ssim(x: Tensor, y: Tensor) -> Tensor:
    taps = torch.linspace(-2.4, 2.4, 11, device=x.device).square().neg().softmax(0)
    window = torch.outer(taps, taps).expand(x.shape[1], 1, -1, -1)
    mx, my, xx, yy, xy = (_conv(t, window) for t in (x, y, x * x, y * y, x * y))
    means, product = mx * mx + my * my, mx * my
    return (
        (2 * product + 1e-4)
        * (2 * (xy - product) + 9e-4)
        / ((means + 1e-4) * (xx + yy - means + 9e-4))
    ).mean()


WORKLOADS = [
    Workload(
        "InfoNCE float32, training",
        "contrastive",
        programs.infonce,
        partial(_randn, FP32, 2, (4096, 128), (4096, 128), (49152, 128)),
        4 * 4096 * 49152 * 128,
    ),
    Workload(
        "ranking float32, training",
        "contrastive",
        _ranking,
        partial(_randn, FP32, 2, (8192, 384), (24576, 384)),
        6 * 8192 * 24576 * 384,
    ),
    Workload(
        "CLIP bfloat16, training",
        "contrastive",
        _clip,
        partial(_randn, BF16, 2, (24576, 640), (24576, 640)),
        6 * 24576**2 * 640,
    ),
    Workload(
        "language head, training",
        "contrastive",
        _head,
        partial(_head_inputs, 16384, 1024, 32000),
        6 * 16384 * 1024 * 32000,
    ),
    Workload(
        "token log-probabilities, training",
        "contrastive",
        _token_log_probabilities,
        partial(_head_inputs, 12288, 1024, 65536),
        6 * 12288 * 1024 * 65536,
    ),
    Workload(
        "distillation, training",
        "contrastive",
        _distillation,
        partial(_distillation_inputs, 8192, 65536),
        2 * 8192 * 65536 * (3 * 768 + 2048),
    ),
    Workload(
        "SigLIP, training",
        "contrastive",
        programs.siglip,
        partial(_randn, BF16, 2, (24576, 256), (24576, 256)),
        6 * 24576**2 * 256,
    ),
    Workload(
        "top 10 of a corpus",
        "contrastive",
        programs.top_ten,
        partial(_randn, BF16, 0, (1024, 256), (2_000_000, 256)),
        2 * 1024 * 2_000_000 * 256,
    ),
    Workload("GEGLU, training", "gated", _geglu, partial(_randn, BF16, 1, (49152, 10240))),
    Workload(
        "SwiGLU layer",
        "gated",
        _swiglu_layer,
        partial(_randn, BF16, 0, (32768, 1024), (2816, 1024), (2816, 1024)),
        4 * 32768 * 1024 * 2816,
    ),
    Workload(
        "SwiGLU layer, training",
        "gated",
        _swiglu_layer,
        partial(_randn, BF16, 3, (32768, 1024), (2816, 1024), (2816, 1024)),
        12 * 32768 * 1024 * 2816,
    ),
    Workload(
        "SwiGLU MLP, training",
        "gated",
        _swiglu_mlp,
        partial(_randn, BF16, 4, (24576, 768), (3072, 768), (3072, 768), (768, 3072)),
        18 * 24576 * 768 * 3072,
    ),
    Workload(
        "IoU loss, training",
        "boxes",
        programs.iou_loss,
        partial(_boxes, 30_000_000, 30_000_000, True),
    ),
    Workload("IoU matrix", "boxes", _iou_matrix, partial(_boxes, 10_000, 10_000)),
    Workload("best box for each anchor", "boxes", _best_boxes, partial(_boxes, 500, 200_000)),
    Workload("Hamming matrix", "hamming", _hamming_matrix, partial(_bits, 4096, 16384, 128)),
    Workload("nearest binary code", "hamming", _nearest_code, partial(_bits, 1024, 100_000, 128)),
    Workload(
        "7x7 stem",
        "conv",
        partial(_conv, stride=2),
        partial(_channels_last, 0, (192, 3, 256, 256), (64, 3, 7, 7)),
        2 * 192 * 128**2 * 64 * 147,
    ),
    Workload("9x9 blur", "conv", _conv, partial(_randn, FP32, 0, (8, 3, 1080, 1920), (3, 1, 9, 9))),
    Workload(
        "depthwise 7x7, training",
        "conv",
        _conv,
        partial(_channels_last, 2, (128, 128, 56, 56), (128, 1, 7, 7)),
    ),
    Workload(
        "pooled stem, training",
        "conv",
        _pooled_stem,
        partial(_channels_last, 1, (64, 3, 7, 7), (128, 3, 256, 256)),
        4 * 128**3 * 64 * 147,
    ),
    Workload(
        "causal filter, training",
        "conv",
        programs.causal_filter,
        partial(_randn, BF16, 2, (16, 2048, 3072), (3072, 1, 4)),
    ),
    Workload(
        "SSIM, training",
        "conv",
        _ssim,
        partial(_randn, FP32, 1, (16, 3, 512, 512), (16, 3, 512, 512)),
    ),
]
