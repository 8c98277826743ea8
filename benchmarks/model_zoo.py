"""Whole models, as their libraries define them. Dropout is off, so that runs compare."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fused_backend._cli.measuring import Step

_DROPOUTS = ("Dropout", "DropPath", "StochasticDepth")


class Model(NamedTuple):
    module: nn.Module
    inputs: list[Any]
    call: Callable[..., Tensor] = lambda module, *inputs: module(*inputs)

    def step(self, program: Callable[..., Tensor], trains: bool, narrow: bool = True) -> Step:
        """Gives the result and the gradients. `narrow` is for bfloat16 autocast."""
        trained = [p for p in self.module.parameters() if p.requires_grad]
        device = trained[0].device.type

        def step() -> list[Tensor]:
            with torch.set_grad_enabled(trains), torch.autocast(device, torch.bfloat16, narrow):
                result = program(self.module, *self.inputs)
            if not trains:
                return [result]
            loss = result.float().square().mean()
            return [result.detach(), *torch.autograd.grad(loss, trained, materialize_grads=True)]

        return step


def _ready(module: nn.Module, device: str, trains: bool) -> nn.Module:
    module.to(device).train(trains)
    for part in module.modules():
        if type(part).__name__ in _DROPOUTS:
            part.eval()
    return module


def _batch(size: int, device: str) -> int:
    return size if device == "cuda" else 2


def _images(size: int, side: int, device: str) -> Tensor:
    side = side if device == "cuda" else 64
    images = torch.randn(_batch(size, device), 3, side, side, device=device)
    return images.contiguous(memory_format=torch.channels_last)


def _tokens(size: int, length: int, device: str) -> Tensor:
    return torch.randint(
        5, 30000, (_batch(size, device), length if device == "cuda" else 16), device=device
    )


def _torchvision(name: str, device: str, trains: bool, batch: int = 64) -> Model:
    import torchvision

    module = torchvision.models.get_model(name).to(memory_format=torch.channels_last)
    return Model(_ready(module, device, trains), [_images(batch, 224, device)])


def _timm(name: str, device: str, trains: bool, **options: Any) -> Model:
    import timm

    images = _images(64, 224, device)
    sized: dict[str, Any] = (
        {"img_size": images.shape[-1]} if name.startswith(("vit", "gmixer")) else {}
    )
    return Model(
        _ready(timm.create_model(name, **sized, **options), device, trains), [images.contiguous()]
    )


def _detector(device: str, trains: bool) -> Model:
    """SSDlite's network with a frozen backbone, and the overlaps of its boxes with the truth."""
    import torchvision

    from fused_backend._cli.programs import random_boxes

    def call(module: Any, images: Tensor, truth: Tensor) -> Tensor:
        found = (
            module.head([*module.backbone(images).values()])["bbox_regression"]
            .flatten(0, 1)
            .float()
        )
        boxes = torchvision.ops.box_convert(found.sigmoid() * 320, "cxcywh", "xyxy")
        return torchvision.ops.generalized_box_iou(truth, boxes).amax(0)

    module = torchvision.models.detection.ssdlite320_mobilenet_v3_large(weights_backbone=None)
    module.backbone.requires_grad_(False)
    inputs = [_images(32, 320, device), random_boxes(100, device)]
    return Model(_ready(module, device, trains).eval(), inputs, call)


def _language(model: str, config: str, device: str, trains: bool, **options: Any) -> Model:
    import transformers

    def call(module: nn.Module, tokens: Tensor) -> Tensor:
        return module(input_ids=tokens, labels=tokens, use_cache=False).loss

    module = getattr(transformers, model)(getattr(transformers, config)(**options))
    return Model(_ready(module, device, trains).eval(), [_tokens(16, 512, device)], call)


def _clip(device: str, trains: bool) -> Model:
    import transformers

    def call(module: nn.Module, tokens: Tensor, images: Tensor) -> Tensor:
        return module(input_ids=tokens, pixel_values=images, return_loss=True).loss

    images, depth = _images(256, 224, device).contiguous(), {"num_hidden_layers": 3}
    config = transformers.CLIPConfig(
        text_config=depth, vision_config=depth | {"image_size": images.shape[-1]}
    )
    return Model(
        _ready(transformers.CLIPModel(config), device, trains),
        [_tokens(256, 77, device), images],
        call,
    )


def _sentence_encoder(device: str, trains: bool) -> Model:
    import transformers
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    loss: Any = MultipleNegativesRankingLoss
    # Under torch 2.11, Inductor loses the gradient in the default similarity's `to_dense`.
    ranking = loss(
        nn.Sequential(nn.Identity()), 20, lambda a, b: F.normalize(a) @ F.normalize(b).T
    ).compute_loss_from_embeddings

    def call(module: nn.Module, tokens: Tensor) -> Tensor:
        return ranking([*module(input_ids=tokens).last_hidden_state.mean(1).chunk(2)], None)

    config = transformers.BertConfig(hidden_size=384, intermediate_size=1536, num_hidden_layers=2)
    tokens = torch.cat([_tokens(1024, 16, device) for _ in range(2)])
    return Model(_ready(transformers.BertModel(config), device, trains).eval(), [tokens], call)


_DECODER: dict[str, Any] = {
    "hidden_size": 1024,
    "intermediate_size": 2816,
    "num_hidden_layers": 3,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 64,
    "vocab_size": 32000,
}
_T5: dict[str, Any] = {
    "num_layers": 2,
    "feed_forward_proj": "gated-gelu",
    "decoder_start_token_id": 0,
}

MODELS: dict[str, Callable[[str, bool], Model]] = {
    **{
        name: partial(_torchvision, name)
        for name in ("efficientnet_b0", "mobilenet_v2", "resnet18", "squeezenet1_1", "vgg11")
    },
    "mobilenet_v2 batch 256": partial(_torchvision, "mobilenet_v2", batch=256),
    "efficientnet_b0 batch 128": partial(_torchvision, "efficientnet_b0", batch=128),
    "mobilenet_v3 batch 256": partial(_torchvision, "mobilenet_v3_small", batch=256),
    "resnet50 batch 128": partial(_torchvision, "resnet50", batch=128),
    "convnext_tiny batch 128": partial(_torchvision, "convnext_tiny", batch=128),
    "ssdlite": _detector,
    "timm convnext": partial(_timm, "convnext_atto"),
    "timm mobilenet": partial(_timm, "mobilenetv1_100"),
    "timm vit": partial(_timm, "vit_small_patch16_224", depth=4),
    "timm gmixer": partial(_timm, "gmixer_12_224", num_classes=0),  # its head starts as zeros
    "llama": partial(_language, "LlamaForCausalLM", "LlamaConfig", **_DECODER),
    "gemma2": partial(_language, "Gemma2ForCausalLM", "Gemma2Config", **_DECODER),
    "t5": partial(_language, "T5ForConditionalGeneration", "T5Config", **_T5),
    "bert": partial(_language, "BertForMaskedLM", "BertConfig", num_hidden_layers=3),
    "clip": _clip,
    "sentence encoder": _sentence_encoder,
}
