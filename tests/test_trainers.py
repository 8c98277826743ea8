"""The one line that each trainer needs replaces what the guide says, and trains as eager does."""

import os
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fused_backend._observers import listening

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

SENTENCES = [" ".join(str((7 * row + 3 * k) % 97) for k in range(6)) for row in range(16)]
NETWORK = dict(
    vocab_size=99, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
)


@pytest.fixture(autouse=True)
def without_inductor():
    """Trainers pass no options, and accelerate keeps its settings in the environment."""
    with (
        mock.patch.dict(os.environ, FUSED_BACKEND_POLICY="always"),
        mock.patch.object(
            torch._TorchCompileInductorWrapper, "__call__", lambda _, graph, x: graph
        ),
    ):
        yield


@pytest.fixture
def arguments(tmp_path):
    quiet = dict(report_to=[], save_strategy="no", disable_tqdm=True, output_dir=str(tmp_path))
    steps = dict(max_steps=2, per_device_train_batch_size=4, optim="sgd", learning_rate=0.5)
    return dict(**quiet, **steps, use_cpu=True, bf16=False)


@pytest.fixture
def tokenizer():
    tokenizers, transformers = map(pytest.importorskip, ("tokenizers", "transformers"))
    words = {word: n for n, word in enumerate(["<pad>", "<eos>", *map(str, range(97))])}
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<pad>"))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=splitter, pad_token="<pad>", eos_token="<eos>"
    )


def replaced_in(train):
    """`train` takes whether to compile, and gives the trained model."""
    torch.manual_seed(0)
    eager = train(False)
    torch.manual_seed(0)
    with listening() as report:
        compiled = train(True)
    torch.testing.assert_close([*compiled.parameters()], [*eager.parameters()])
    return {match.family for match in report.matches if match.replaced}


def llama():
    transformers = pytest.importorskip("transformers")
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**NETWORK))


def dataset(**columns):
    return pytest.importorskip("datasets").Dataset.from_dict(columns)


@pytest.mark.parametrize("method", ["SFT", "DPO", "GRPO"])
def test_trl(method, arguments, tokenizer):
    trl = pytest.importorskip("trl")
    answers = dict(chosen=[" 1 2 3"] * 16, rejected=[" 4 5 6"] * 16)
    columns, settings = {
        "SFT": (dict(text=SENTENCES), {}),
        "DPO": (dict(prompt=SENTENCES, **answers), {}),
        "GRPO": (dict(prompt=SENTENCES), dict(num_generations=2, max_completion_length=5)),
    }[method]

    def reward(completion_ids, **_):
        return [float(sum(ids)) for ids in completion_ids]

    def train(compiles):
        backend = "fused" if compiles else None
        config = getattr(trl, f"{method}Config")(
            torch_compile_backend=backend, **arguments, **settings
        )
        model, judge = llama(), {"DPO": dict(ref_model=llama()), "GRPO": dict(reward_funcs=reward)}
        getattr(trl, f"{method}Trainer")(
            model,
            args=config,
            train_dataset=dataset(**columns),
            processing_class=tokenizer,
            **judge.get(method, {}),
        ).train()
        return model

    # TRL checkpoints by default, and Dynamo skips a checkpointed layer that has side effects.
    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True):
        assert "gated" in replaced_in(train)


def test_sentence_transformers(arguments, tokenizer, tmp_path):
    library, transformers = map(pytest.importorskip, ("sentence_transformers", "transformers"))
    losses = pytest.importorskip("sentence_transformers.sentence_transformer.losses")
    no_dropout = dict(hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    transformers.BertModel(transformers.BertConfig(**NETWORK, **no_dropout)).save_pretrained(
        tmp_path
    )
    tokenizer.save_pretrained(tmp_path)

    def train(compiles):
        model = library.SentenceTransformer(str(tmp_path), device="cpu")
        loss = losses.MultipleNegativesRankingLoss(model)
        if compiles:
            loss.compile(backend="fused")
        config = library.SentenceTransformerTrainingArguments(**arguments)
        pairs = dataset(anchor=SENTENCES, positive=SENTENCES[::-1])
        library.SentenceTransformerTrainer(model, config, train_dataset=pairs, loss=loss).train()
        return model

    assert replaced_in(train) == {"contrastive"}


def test_lightning():
    lightning = pytest.importorskip("lightning")

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.body, self.head = nn.Sequential(nn.Linear(8, 32), nn.GLU()), nn.Linear(16, 200)

        def forward(self, features):
            return self.head(self.body(features))

        def training_step(self, batch):
            loss = F.cross_entropy(self(batch[0]), batch[1])
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.5)

    def train(compiles):
        module = Classifier()
        batches = [(torch.randn(6, 8), torch.randint(200, (6,))) for _ in range(3)]
        trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", barebones=True)
        loader = torch.utils.data.DataLoader(batches, batch_size=None)
        trainer.fit(torch.compile(module, backend="fused") if compiles else module, loader)
        return module

    assert replaced_in(train) == {"gated", "contrastive"}
