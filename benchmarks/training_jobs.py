"""Training runs as users write them: real configurations, random weights and random tokens."""

import tempfile
from collections.abc import Callable
from functools import partial
from itertools import cycle, islice
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Each is a backend of `torch.compile` or None, and whether Liger patches the model.
VARIANTS = {
    "eager": (None, False),
    "inductor": ("inductor", False),
    "fused": ("fused", False),
    "liger": (None, True),
    "liger, compiled": ("inductor", True),
}
_WITHOUT_LIGER = ("eager", "inductor", "fused")


class Settings(NamedTuple):
    variant: str
    batch: int
    steps: int
    device: str  # On the CPU the networks are tiny, which only checks that the code runs.
    before_step: Callable[[Tensor], Tensor]  # takes each input, and may change its batch size
    after_step: Callable[[Tensor, Tensor], None]  # takes the tokens, pairs or images, and the loss
    pads_to_longest: bool = False  # so that each batch takes as much memory as any can

    def compiled(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        backend = VARIANTS[self.variant][0]
        return torch.compile(function, backend=backend) if backend else function


class Job(NamedTuple):
    train: Callable[[Settings], None]
    unit: str
    batch: int
    variants: tuple[str, ...] = _WITHOUT_LIGER


def _decoder(width: int, gates: int, layers: int, heads: int, groups: int, words: int) -> Any:
    return dict(
        hidden_size=width,
        intermediate_size=gates,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=groups,
        vocab_size=words,
        tie_word_embeddings=True,
        use_cache=False,
    )


_QWEN_05B = "Qwen2ForCausalLM", _decoder(896, 4864, 24, 14, 2, 151936)
_QWEN_15B = "Qwen2ForCausalLM", _decoder(1536, 8960, 28, 12, 2, 151936)
_LLAMA_1B = "LlamaForCausalLM", _decoder(2048, 8192, 16, 32, 8, 128256)
_MODERNBERT = "ModernBertForMaskedLM", {"vocab_size": 50368}  # the defaults are the base model's
_MINILM = "BertModel", dict(hidden_size=384, intermediate_size=1536, num_hidden_layers=6)
_TINY = _decoder(32, 64, 1, 2, 2, 300) | {"pad_token_id": 0}
_LONGEST, _LENGTH_STEP = 1024, 64  # tokens; a batch is padded to a multiple of the latter
# This many batches (in the Trainer, their lengths) take turns, so no timed step has a new shape.
_DISTINCT_BATCHES = 4


def _network(description: tuple[str, dict[str, Any]], device: str) -> Any:
    import transformers

    kind = getattr(transformers, description[0])
    config = kind.config_class(**description[1] | (_TINY if device == "cpu" else {}))
    with torch.device(device):
        return kind(config)


def _random_tokens(model: Any, *shape: int) -> Tensor:
    """Frequent words are far more so than rare ones, so there is something to learn."""
    return (model.config.vocab_size ** torch.rand(shape)).long()


def _examples(model: Any, settings: Settings, is_masked: bool) -> list[dict[str, Tensor]]:
    """A third of each is a prompt without labels. A masked model has labels for 15% of it."""
    longest = _LONGEST if settings.device == "cuda" else _LENGTH_STEP
    found = []
    lengths = torch.randint(longest // 4, longest + 1, (_DISTINCT_BATCHES * settings.batch,))
    for length in islice(cycle(lengths), settings.steps * settings.batch):
        tokens = _random_tokens(model, length)
        is_labelled = torch.rand(length) < 0.15 if is_masked else torch.arange(length) > length // 3
        inputs = tokens.masked_fill(is_labelled, 0) if is_masked else tokens
        found.append({"input_ids": inputs, "labels": tokens.where(is_labelled, -100)})
    return found


def _padded(multiple: int, examples: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    length = -(-max(len(x["labels"]) for x in examples) // multiple) * multiple
    rows = [x | {"attention_mask": torch.ones_like(x["labels"])} for x in examples]
    return {
        name: torch.stack([F.pad(x[name], (0, length - len(x[name])), value=filler) for x in rows])
        for name, filler in (("input_ids", 0), ("attention_mask", 0), ("labels", -100))
    }


def _in_the_trainer(
    description: Any, settings: Settings, lora: bool = False, checkpoints: bool = False
) -> None:
    import transformers

    model = _network(description, settings.device)
    is_masked = "MaskedLM" in description[0]
    examples = _examples(model, settings, is_masked)
    # cuDNN's attention can give NaN gradients at a length of 64 modulo 128, in a row whose scores
    # are all very low (pytorch/pytorch#196678). A sliding window over padding makes such rows.
    torch.backends.cuda.enable_cudnn_sdp(not is_masked)
    if lora:
        import peft

        config = peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
        model = peft.get_peft_model(model.bfloat16(), config)
    if checkpoints:  # Dynamo would otherwise skip the layers, under either backend.
        model.gradient_checkpointing_enable()
        torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True

    class Trainer(transformers.Trainer):
        def training_step(self, model: Any, inputs: Any, *others: Any, **named: Any) -> Tensor:
            inputs = {name: settings.before_step(x) for name, x in inputs.items()}
            for x in inputs.values():  # Otherwise the first new size would compile the model again.
                torch._dynamo.maybe_mark_dynamic(x, (0, 1))
            self.tokens = inputs["attention_mask"].sum()
            self.last_loss = super().training_step(model, inputs, *others, **named)
            return self.last_loss

    class AfterStep(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            settings.after_step(trainer.tokens, trainer.last_loss)

    backend, uses_liger = VARIANTS[settings.variant]
    if backend and uses_liger:  # Dynamo in torch 2.11 fails inside the loss of Liger 0.8.7.
        from liger_kernel.transformers import functional

        loss = torch.compiler.disable(functional.liger_fused_linear_cross_entropy)
        functional.liger_fused_linear_cross_entropy = loss
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=settings.batch,
            max_steps=settings.steps,
            train_sampling_strategy="sequential",
            bf16=True,
            use_cpu=settings.device == "cpu",
            torch_compile_backend=backend,
            use_liger_kernel=uses_liger,
            remove_unused_columns=False,
            report_to=[],
            save_strategy="no",
            disable_tqdm=True,
        )
        collate = partial(_padded, _LONGEST if settings.pads_to_longest else _LENGTH_STEP)
        trainer = Trainer(model, arguments, collate, examples, callbacks=[AfterStep()])
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()


def _loop(
    settings: Settings,
    model: nn.Module,
    loss_of: Callable[..., Tensor],
    draw: Callable[[], list[Tensor]],
    count: int,
) -> None:
    batches = [[x.to(settings.device) for x in draw()] for _ in range(_DISTINCT_BATCHES)]
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    loss_of = settings.compiled(loss_of)
    for step in range(settings.steps):
        with torch.autocast(settings.device, torch.bfloat16):
            loss = loss_of(*map(settings.before_step, batches[step % len(batches)]))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        settings.after_step(torch.tensor(count), loss.detach())


def _grpo(settings: Settings) -> None:
    """The clipped objective of given completions, with an entropy bonus."""
    model, length = _network(_QWEN_05B, settings.device), 1024 if settings.device == "cuda" else 16
    prompt = length // 4

    def loss_of(tokens: Tensor, old_log_p: Tensor, advantages: Tensor) -> Tensor:
        logits = model(input_ids=tokens).logits[:, prompt - 1 : -1]
        log_p = (logits.float() / 0.9).log_softmax(-1)
        ratio = (log_p.gather(-1, tokens[:, prompt:, None])[..., 0] - old_log_p).exp()
        gain = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
        return -gain.mean() + 0.01 * (log_p.exp() * log_p).sum(-1).mean()

    def draw() -> list[Tensor]:
        uniform = -torch.tensor(model.config.vocab_size).log()
        old_log_p = uniform + 0.1 * torch.randn(settings.batch, length - prompt)
        advantages = torch.randn(settings.batch, 1)
        return [_random_tokens(model, settings.batch, length), old_log_p, advantages]

    _loop(settings, model, loss_of, draw, settings.batch * length)


def _distillation(settings: Settings) -> None:
    student, length = (
        _network(_QWEN_05B, settings.device),
        1024 if settings.device == "cuda" else 16,
    )
    teacher = _network(_QWEN_15B, settings.device).bfloat16().requires_grad_(False)

    def loss_of(tokens: Tensor) -> Tensor:
        ours, theirs = (
            (x(input_ids=tokens).logits.float() / 2).log_softmax(-1).flatten(0, 1)
            for x in (student, teacher)
        )
        return F.kl_div(ours, theirs, reduction="batchmean", log_target=True)

    def draw() -> list[Tensor]:
        return [_random_tokens(student, settings.batch, length)]

    _loop(settings, student, loss_of, draw, settings.batch * length)


def _ranking(settings: Settings) -> None:
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    model = _network(_MINILM, settings.device).eval()  # Dropout would differ between the variants.
    no_encoder: Any = nn.Sequential(nn.Identity())
    # The default cosine calls `to_dense`, where Inductor loses the gradient under torch 2.11.
    ranking: Any = MultipleNegativesRankingLoss(
        no_encoder, similarity_fct=lambda a, b: F.normalize(a) @ F.normalize(b).T
    )

    def loss_of(*columns: Tensor) -> Tensor:
        embeddings = [model(input_ids=x).last_hidden_state.mean(1) for x in columns]
        return ranking.compute_loss_from_embeddings(embeddings, None)

    def draw() -> list[Tensor]:
        return [_random_tokens(model, settings.batch, 16) for _ in range(2)]

    _loop(settings, model, loss_of, draw, settings.batch)


def _classifier(settings: Settings) -> None:
    import timm

    name, side = (
        ("efficientnet_b0", 224) if settings.device == "cuda" else ("test_efficientnet", 32)
    )
    model: Any = timm.create_model(name)
    model.to(settings.device, memory_format=torch.channels_last)

    def draw() -> list[Tensor]:
        images = torch.randn(settings.batch, side, side, 3).permute(0, 3, 1, 2)
        return [images, torch.randint(1000, (settings.batch,))]

    _loop(settings, model, lambda x, y: F.cross_entropy(model(x), y), draw, settings.batch)


_llama = partial(_in_the_trainer, _LLAMA_1B)
JOBS = {
    "Qwen2.5-0.5B": Job(partial(_in_the_trainer, _QWEN_05B), "tokens", 16, (*VARIANTS,)),
    "Llama-3.2-1B": Job(_llama, "tokens", 8, (*VARIANTS,)),
    "Llama-3.2-1B, LoRA": Job(partial(_llama, lora=True), "tokens", 8, (*VARIANTS,)),
    "Llama-3.2-1B, checkpoints": Job(partial(_llama, checkpoints=True), "tokens", 16, (*VARIANTS,)),
    "ModernBERT": Job(partial(_in_the_trainer, _MODERNBERT), "tokens", 32),
    "GRPO, Qwen2.5-0.5B": Job(_grpo, "tokens", 8),
    "distillation, Qwen2.5 1.5B to 0.5B": Job(_distillation, "tokens", 8),
    "ranking loss, MiniLM": Job(_ranking, "pairs", 8192),
    "EfficientNet-B0": Job(_classifier, "images", 256),
}
