"""Language models of transformers, compiled as they are."""

import copy
import os

import pytest
import torch

from fused_backend._observers import listening

from heads import assert_trains_alike, compiled, is_unread, never_read

TEXT = """A compiler reads a program and writes another one that does the same in less time.
The head of a language model gives a score to every word of the vocabulary, at every position.
Training needs only the loss, and so the scores are thrown away as soon as they are made.
Evaluation is different, because a metric such as accuracy has to look at the scores."""


@pytest.mark.parametrize("checkpointing", [False, True], ids=["plain", "gradient checkpointing"])
def test_llama_computes_no_logits(checkpointing, device):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=199, num_hidden_layers=1, use_cache=False, **sizes)
    )
    tokens = torch.randint(199, (2, 9), device=device)

    def loop(call, model):
        if checkpointing:
            model.gradient_checkpointing_enable()
        with never_read():
            output = call(input_ids=tokens, labels=tokens.masked_fill(tokens < 40, -100))
            output.loss.backward()
        assert call is model or is_unread(output.logits)
        return [output.loss, output.logits]

    assert_trains_alike(loop, model.to(device).train(), compiled)


def test_the_trainer_fine_tunes_a_pretrained_model_as_eager_does(tmp_path, monkeypatch):
    transformers, name = pytest.importorskip("transformers"), "distilbert/distilgpt2"
    pytest.importorskip("accelerate")
    no_dropout = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, **no_dropout)
        tokens = transformers.AutoTokenizer.from_pretrained(name)(TEXT).input_ids
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    data = [{"input_ids": x, "labels": x} for x in torch.tensor(tokens[:64]).view(8, 8)]
    monkeypatch.setenv("FUSED_BACKEND_POLICY", "always")
    monkeypatch.setattr(os, "environ", os.environ.copy())  # the Trainer leaves its backend there
    monkeypatch.setattr(  # for speed
        torch._TorchCompileInductorWrapper, "__call__", lambda self, module, inputs: module
    )

    def accuracy(result):
        guesses = result.predictions[:, :-1].argmax(-1)
        return {"accuracy": float((guesses == result.label_ids[:, 1:]).mean())}

    def history(**compiling):
        arguments = transformers.TrainingArguments(
            tmp_path,
            use_cpu=True,
            max_steps=4,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            logging_steps=1,
            eval_strategy="steps",
            eval_steps=2,
            save_strategy="no",
            report_to=[],
            **compiling,
        )
        trainer = transformers.Trainer(
            copy.deepcopy(model),
            arguments,
            train_dataset=data,
            eval_dataset=data,
            compute_metrics=accuracy,
        )
        trainer.train()
        keys, log = ("loss", "grad_norm", "eval_loss", "eval_accuracy"), trainer.state.log_history
        trainer.accelerator.state._reset_state(reset_partial_state=True)
        return {key: [line[key] for line in log if key in line] for key in keys}

    eager = history()
    torch.compiler.reset()
    with listening() as report, never_read():
        fused = history(torch_compile_backend="fused")
    assert any(match.deferred for match in report.matches), report
    assert len(eager["loss"]) == 4 and eager["eval_loss"][1] < eager["eval_loss"][0]
    for key, values in eager.items():
        assert fused[key] == pytest.approx(values, rel=1e-3), key
