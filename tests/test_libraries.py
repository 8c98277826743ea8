"""Other people's code, unchanged, on small models with random weights."""

import subprocess
import sys

import pytest
import torch
from torch import nn

from support import assert_agrees, explain, on_fake_gpu, randn, replaced, rewritten

TEXT = {
    "vocab_size": 99,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
DECODER = TEXT | {"num_key_value_heads": 2, "head_dim": 16}
DELTA_NET = {
    "layer_types": ["linear_attention"],
    "mlp_only_layers": [0],
    **{f"linear_{side}_head_dim": 8 for side in ("key", "value")},
    **{f"linear_num_{side}_heads": 2 for side in ("key", "value")},
}
CONFORMER = {"conv_dim": [8] * 7, "conformer_conv_dropout": 0.0}
T5 = {
    "vocab_size": 99,
    "d_model": 32,
    "d_ff": 48,
    "d_kv": 16,
    "num_layers": 1,
    "num_heads": 2,
    "decoder_start_token_id": 0,
}


class InMixedPrecision(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            return self.layer(x)


class LossOf(nn.Module):
    def __init__(self, model, call):
        super().__init__()
        self.model, self.call = model.eval(), call

    def forward(self, *args):
        return self.call(self.model, *args).loss


@pytest.mark.parametrize(
    ("name", "head", "config", "families"),
    [
        ("Llama", "ForCausalLM", DECODER, {"gated", "contrastive"}),
        ("Gemma2", "ForCausalLM", DECODER, {"gated", "contrastive"}),
        (
            "T5",
            "ForConditionalGeneration",
            T5 | {"feed_forward_proj": "gated-gelu"},
            {"gated", "contrastive"},
        ),
        ("Bert", "ForMaskedLM", TEXT, {"contrastive"}),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_transformers_language_models(name, head, config, families, device):
    transformers = pytest.importorskip("transformers")
    model = getattr(transformers, name + head)(getattr(transformers, f"{name}Config")(**config))
    tokens = torch.randint(1, 99, (2, 9), device=device)
    program = LossOf(model, lambda m, x, y: m(input_ids=x, labels=y, use_cache=False)).to(device)
    report = assert_agrees(program, tokens, tokens.masked_fill(tokens < 20, -100))
    assert set(replaced(report)) == families
    assert report.matches[-1].saved_bytes


@pytest.mark.parametrize("adapters", [None, 0.0, 0.1], ids=["plain", "LoRA", "LoRA with dropout"])
@pytest.mark.parametrize(
    ("name", "config"),
    [
        *((name, DECODER) for name in ("Llama", "Qwen3", "Gemma2", "Phi3")),
        ("ModernBert", TEXT),
        ("T5", T5 | {"feed_forward_proj": "gated-gelu"}),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_the_mlps_of_transformers_in_mixed_precision(name, config, adapters):
    transformers, peft = (pytest.importorskip(x) for x in ("transformers", "peft"))
    settings = getattr(transformers, f"{name}Config")(**config, pad_token_id=0)
    parts = getattr(transformers, f"{name}Model")(settings).modules()
    layer = next(x for x in parts if type(x).__name__.endswith(("MLP", "GatedActDense")))
    if adapters is not None:
        names = [name for name, x in layer.named_children() if isinstance(x, nn.Linear)]
        lora = dict(target_modules=names, lora_dropout=adapters, init_lora_weights=False)
        layer = peft.inject_adapter_in_model(peft.LoraConfig(r=8, lora_alpha=16, **lora), layer)
    run = InMixedPrecision(layer)
    (match,) = explain(run.train(), randn(2, 9, 32)).matches
    assert match.replaced and match.remainder == "both projections are stored for backward"
    assert match.saved_bytes == 2 * 9 * 48 * 2
    assert replaced(assert_agrees(run.eval(), randn(2, 9, 32))) == ["gated"]


@pytest.mark.parametrize(
    ("name", "config", "part", "neighbours"),
    [
        ("Mamba", dict(state_size=4, time_step_rank=2), "Mixer", "'x0', 'silu(x0)'"),
        (
            "Lfm2",
            dict(num_key_value_heads=2, layer_types=["conv"]),
            "ShortConv",
            "'x0 * x1', 'x1 * x0'",
        ),
        ("Qwen3Next", DELTA_NET, "GatedDeltaNet", "'x0', 'silu(x0)'"),
        ("Wav2Vec2Conformer", CONFORMER, "ConvolutionModule", "'sigmoid_gate(x0, x1)', 'x0'"),
    ],
    ids=lambda x: x if isinstance(x, str) and x.isalnum() else "",
)
def test_the_filters_over_time_of_transformers(name, config, part, neighbours):
    transformers = pytest.importorskip("transformers")
    settings = getattr(transformers, f"{name}Config")(**TEXT | config)
    parts = getattr(transformers, f"{name}Model")(settings).modules()
    layer = next(x for x in parts if type(x).__name__ == name + part)
    assert neighbours in rewritten(layer, randn(2, 5, 32))
    assert "conv" in replaced(assert_agrees(layer, randn(2, 5, 32)))


def vision_block(library, name):
    if library == "timm":
        blocks = pytest.importorskip("timm.models._efficientnet_blocks")
        return getattr(blocks, name)(
            8, 8, exp_ratio=2, act_layer=nn.SiLU, se_layer=blocks.SqueezeExcite
        )
    models = pytest.importorskip("torchvision.models")
    if name == "MBConv":
        settings = models.efficientnet.MBConvConfig(2, 3, 1, 8, 8, 1)
        return models.efficientnet.MBConv(settings, 0.0, nn.BatchNorm2d)
    return models.mobilenetv2.InvertedResidual(8, 8, 1, 2)


@pytest.mark.parametrize(
    ("library", "name"),
    [("timm", "InvertedResidual"), ("torchvision", "MBConv"), ("torchvision", "InvertedResidual")],
)
def test_the_norms_of_an_inverted_residual_block(library, name):
    block, x = vision_block(library, name), randn(3, 8, 9, 9)
    code = rewritten(block, x)
    assert code.count("fused._normed_layer(") == 1 and "functional.batch_norm" not in code
    assert "conv" in replaced(assert_agrees(block, x))


@pytest.mark.parametrize("library", ["timm.models", "torchvision.models"])
def test_the_stem_of_a_resnet(library):
    stem = nn.Sequential(*[*pytest.importorskip(library).resnet18().children()][:4])
    assert "'relu(x0)', [3, 3, 2, 2, 1, 1])" in rewritten(stem, randn(2, 3, 20, 20))
    assert replaced(assert_agrees(stem, randn(2, 3, 20, 20))) == ["conv"] * 2
    in_16_bits = stem.bfloat16(), randn(2, 3, 20, 20, dtype=torch.bfloat16)
    assert "_batch_statistics" not in rewritten(*in_16_bits)  # The layer's kernel takes them.
    assert replaced(assert_agrees(*in_16_bits)) == ["conv"]


@pytest.mark.parametrize("library", ["torchmetrics", "kornia"])
def test_ssim(library, device):
    def loss(x, y):
        if library == "kornia":
            return found.losses.ssim_loss(x, y, 11)
        return found.functional.image.structural_similarity_index_measure(x, y, data_range=1.0)

    found = pytest.importorskip(library)
    x, y = (torch.rand(2, 3, 30, 40, device=device) for _ in range(2))
    assert replaced(assert_agrees(loss, x.requires_grad_(), y)) == ["conv"]


def test_the_geglu_of_diffusers(device):
    layer = pytest.importorskip("diffusers.models.attention").FeedForward(16).to(device)
    (match,) = assert_agrees(layer, randn(2, 9, 16, device=device)).matches
    assert match.replaced and match.saved_bytes == 2 * 9 * 64 * 4


def test_open_clip(device):
    loss = pytest.importorskip("open_clip.loss").ClipLoss()
    (match,) = assert_agrees(
        loss, randn(9, 16, device=device), randn(9, 16, device=device), randn(device=device)
    ).matches
    assert match.replaced and match.saved_bytes


@pytest.mark.parametrize("directions", [("query_to_doc",), ("query_to_doc", "doc_to_query")])
def test_sentence_transformers(directions, device):
    losses = pytest.importorskip("sentence_transformers.sentence_transformer.losses")
    loss = losses.MultipleNegativesRankingLoss(nn.Sequential(nn.Identity()), directions=directions)
    report = assert_agrees(
        lambda *xs: loss.compute_loss_from_embeddings(list(xs), None),
        *(randn(9, 16, device=device) for _ in range(3)),
    )
    assert report.matches and all(match.replaced and match.saved_bytes for match in report.matches)


@pytest.mark.parametrize(("name", "teacher"), [("SigLipLoss", False), ("DistillClipLoss", True)])
def test_the_other_losses_of_open_clip(name, teacher, device):
    loss = getattr(pytest.importorskip("open_clip.loss"), name)()
    towers = [randn(9, 16, device=device), randn(9, 16, device=device), randn(device=device)]
    others = [x.detach().sin() for x in towers] if teacher else [randn(device=device)]
    (match,) = assert_agrees(loss, *towers, *others).matches
    assert match.replaced and match.saved_bytes


def test_hard_negatives_in_sentence_transformers(device):
    losses = pytest.importorskip("sentence_transformers.sentence_transformer.losses")
    hardness = {"hardness_mode": "in_batch_negatives", "hardness_strength": 2.0}
    loss = losses.MultipleNegativesRankingLoss(nn.Sequential(nn.Identity()), **hardness)
    (match,) = assert_agrees(
        lambda *xs: loss.compute_loss_from_embeddings(list(xs), None),
        *(randn(9, 16, device=device) for _ in range(3)),
    ).matches
    assert match.replaced and match.saved_bytes


@pytest.mark.filterwarnings("ignore::UserWarning")  # Dynamo's, about a cached function of TRL's
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_loops_of_trl_become_one_op(dtype):
    utils = pytest.importorskip("trl.trainer.utils")

    def program(hidden, weight, tokens):
        logits = (hidden @ weight.T)[:, :-1] / 0.9
        entropies = utils.entropy_from_logits(logits.detach())
        return utils.selective_log_softmax(logits, tokens[:, 1:]), entropies

    args = randn(4, 70, 8, dtype=dtype), randn(90, 8, dtype=dtype), torch.randint(90, (4, 70))
    (match,) = assert_agrees(program, *args).matches
    assert match.replaced and match.saved_bytes and not match.remainder


def test_a_peft_adapter_on_the_head(device):
    peft, transformers = map(pytest.importorskip, ("peft", "transformers"))
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**DECODER))
    config = peft.LoraConfig(target_modules=["lm_head"], r=4, init_lora_weights=False)
    program = LossOf(
        peft.get_peft_model(model, config), lambda m, x: m(input_ids=x, labels=x, use_cache=False)
    )
    match = assert_agrees(program.to(device), torch.randint(99, (2, 9), device=device)).matches[-1]
    assert match.family == "contrastive" and match.replaced and match.saved_bytes


def test_logits_that_a_model_returns_are_reported():
    loss = pytest.importorskip("transformers.loss.loss_utils").ForCausalLMLoss

    def head(hidden, weight, labels):
        logits = hidden @ weight.T
        return loss(logits, labels, len(weight)), logits

    report = on_fake_gpu(
        head,
        lambda: [
            torch.empty(4, 2048, 512),
            torch.empty(32000, 512),
            torch.empty(4, 2048, dtype=torch.long),
        ],
    )
    assert "are not deferred (1.0 GB at stake)" in report.matches[0].reason


TRAINER = f"""
import logging, sys, torch, transformers
assert "fused_backend._backend" not in sys.modules
logging.basicConfig(stream=sys.stdout)
logging.getLogger("fused_backend").setLevel(logging.INFO)
torch._TorchCompileInductorWrapper.__call__ = lambda self, module, inputs: module  # for speed
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**{DECODER}))
data = [{{"input_ids": x, "labels": x}} for x in torch.randint(99, (16, 9))]
arguments = transformers.TrainingArguments(sys.argv[1], torch_compile_backend="fused", max_steps=2, report_to=[], save_strategy="no")
print("loss", transformers.Trainer(model, arguments, train_dataset=data).train().training_loss)
"""


def test_the_trainer_takes_the_backend_by_name(tmp_path):
    pytest.importorskip("accelerate")
    run = subprocess.run(
        [sys.executable, "-c", TRAINER, tmp_path], capture_output=True, text=True, cwd=tmp_path
    )
    assert run.returncode == 0, run.stderr
    assert "gated at modeling_llama.py" in run.stdout and "loss 4." in run.stdout


def test_accelerate_still_rejects_other_names():
    with pytest.raises(ValueError, match="NONSENSE"):
        pytest.importorskip("accelerate.utils").TorchDynamoPlugin(backend="nonsense")
