"""Training loops around a model whose logits are deferred."""

import pytest
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fused_backend._observers import listening

from heads import (
    VOCABULARY,
    WIDTH,
    LanguageModel,
    assert_trains_alike,
    batch,
    compiled,
    is_unread,
    never_read,
    next_token_loss,
)
from support import ALWAYS, new_graphs

either_loss = pytest.mark.parametrize("inside", [True, False], ids=["loss inside", "loss outside"])


def training(device, inside, lengths=(5, 5, 5, 5)):
    """A loop that accumulates the gradients of two batches for each step of the optimizer."""

    def loop(call, model):
        optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
        for weight in model.parameters():  # a CUDA graph overwrites a gradient that it allocated
            weight.grad = torch.zeros_like(weight) if weight.requires_grad else None
        for seed, length in enumerate(lengths):
            if seed % 2 == 0:
                optimizer.step()
                optimizer.zero_grad(set_to_none=False)
            tokens = batch(device, seed, length)
            loss, logits = call(tokens, with_loss=inside)
            assert call is model or is_unread(logits)
            losses.append(loss if inside else next_token_loss(logits, tokens))
            (losses[-1] / 2).backward()
            losses[-1] = losses[-1].detach().clone()
        return [*losses, *model.parameters()]

    return loop


class LowRank(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, 2, bias=False)
        self.up = nn.Linear(2, base.out_features, bias=False)

    def forward(self, x):
        return self.base(x) + 0.5 * self.up(self.down(x))


def with_lora(layer):
    model = LanguageModel().requires_grad_(False)
    setattr(model, layer, LowRank(getattr(model, layer)))
    return model


MODELS = {
    "plain": LanguageModel,
    "tied": lambda: LanguageModel(tied=True, bias=False),
    "LoRA": lambda: with_lora("body"),
}


@either_loss
@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
def test_gradient_accumulation(make, inside, device):
    with never_read():
        assert_trains_alike(training(device, inside), make().to(device))


@either_loss
def test_lora_on_the_head_itself(inside, device):
    def loop(call, _):
        loss, logits = call(tokens := batch(device), with_loss=inside)
        (loss if inside else next_token_loss(logits, tokens)).backward()
        return [logits]

    assert_trains_alike(loop, with_lora("head").to(device))


@either_loss
def test_lengths_that_change(inside, device):
    with never_read(), new_graphs() as count:
        assert_trains_alike(training(device, inside, (5, 6, 7, 9)), LanguageModel().to(device))
    assert count() == 2


@either_loss
def test_reduce_overhead(inside, device, monkeypatch):
    monkeypatch.setenv("FUSED_BACKEND_POLICY", "always")
    with never_read():
        assert_trains_alike(
            training(device, inside, [5] * 6),
            LanguageModel().to(device),
            lambda model: compiled(model, None, mode="reduce-overhead"),
        )


def test_two_calls_before_one_backward(device):
    def loop(call, _):
        batches = [batch(device, seed) for seed in range(2)]
        logits = [call(tokens, with_loss=False).logits for tokens in batches]
        sum(map(next_token_loss, logits, batches)).backward()

    with never_read():
        assert_trains_alike(loop, LanguageModel().to(device), lambda x: compiled(x, ALWAYS))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_the_compiled_model(reentrant, device):
    def loop(call, model):
        for seed in range(3):
            tokens = batch(device, seed)
            logits = checkpoint(call, model.weight[tokens], use_reentrant=reentrant)
            (next_token_loss(logits, tokens) + logits.mean()).backward()
        return [logits]

    assert_trains_alike(
        loop, nn.Linear(WIDTH, VOCABULARY).to(device), lambda x: compiled(lambda h: x(h))
    )


def kinds_of_logits(reads, device):
    """Whether each step's logits were deferred, in a run that reads them at the steps `reads`."""
    kinds = []

    def loop(call, model):
        found = []
        for step in range(6):
            loss, logits = call(batch(device, step))
            loss.backward()
            kinds.extend([] if call is model else [is_unread(logits)])
            found += [logits.mean(), logits.max()] if step in reads else []
        return found

    with listening() as report:
        assert_trains_alike(loop, LanguageModel().to(device))
    return kinds, [match.deferred for match in report.matches]


def test_a_program_that_reads_at_every_step_goes_back_to_storing(device):
    assert kinds_of_logits(range(6), device) == ([True] * 2 + [False] * 4, [True, False])


def test_a_program_that_reads_now_and_then_goes_on_deferring(device):
    assert kinds_of_logits((0, 2, 4), device) == ([True] * 6, [True])


def test_evaluation_gets_plain_logits_and_training_stays_deferred(device):
    call, tokens = compiled(LanguageModel().to(device)), batch(device)
    for _ in range(3):
        assert is_unread(call(tokens).logits)
        with torch.no_grad():
            assert type(call(tokens).logits) is Tensor
