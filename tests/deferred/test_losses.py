"""Losses that are taken from deferred logits, outside the graph that made them."""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from heads import (
    VOCABULARY,
    LanguageModel,
    Output,
    assert_trains_alike,
    batch,
    compiled,
    is_unread,
    never_read,
    next_token_loss,
)
from support import ALWAYS, QUICK, ops_that_run

FUSED = {
    "flat": lambda x, y: F.cross_entropy(x.view(-1, x.size(-1)), y.view(-1), ignore_index=-1),
    "shifted": next_token_loss,
    "shifted and contiguous": lambda x, y: nn.CrossEntropyLoss()(
        x[..., :-1, :].contiguous().view(-1, VOCABULARY), y[..., 1:].reshape(-1)
    ),
    "transposed": lambda x, y: F.cross_entropy(x.transpose(1, 2), y, reduction="sum"),
    "time first": lambda x, y: F.cross_entropy(x.transpose(0, 1).flatten(0, 1), y.T.flatten()),
    "last position": lambda x, y: F.cross_entropy(x[:, -1], y[:, -1], label_smoothing=0.1),
    "weighted rows": lambda x, y: (F.cross_entropy(x.mT, y, reduction="none") * (y % 3)).mean(),
    "ignored": lambda x, y: F.cross_entropy(x.mT, y.masked_fill(y < 30, -100)),
}
READING = {
    "class weights": lambda x, y: F.cross_entropy(x.mT, y, torch.arange(VOCABULARY).to(x)),
    "soft labels": lambda x, y: F.cross_entropy(x.mT, F.one_hot(y, VOCABULARY).mT.to(x)),
    "some classes": lambda x, y: F.cross_entropy(x[..., 1:].mT, y // 2),
    "one row": lambda x, y: F.cross_entropy(x[0, 0], y[0, 0]),
    "two losses": lambda x, y: next_token_loss(x, y) + F.cross_entropy(x.mT, y),
    "with a z-loss": lambda x, y: next_token_loss(x, y) + x.logsumexp(-1).square().mean(),
    "chunks": lambda x, y: sum(map(F.cross_entropy, x.unbind(), y.unbind())),
    "expanded": lambda x, y: F.cross_entropy(x[:1].expand(3, -1, -1).mT, y),
}


def step_with(criterion, device):
    def loop(call, _):
        tokens = batch(device)
        loss = criterion(call(tokens, with_loss=False).logits, tokens)
        (loss / 4).backward()
        return [loss]

    return loop


@pytest.mark.parametrize("criterion", FUSED.values(), ids=FUSED)
def test_cross_entropy_runs_the_fused_op(criterion, device):
    with never_read():
        assert_trains_alike(step_with(criterion, device), LanguageModel().to(device))


@pytest.mark.parametrize("criterion", READING.values(), ids=READING)
def test_other_losses_get_the_elements(criterion, device):
    assert_trains_alike(step_with(criterion, device), LanguageModel().to(device))


@pytest.mark.parametrize("options", [QUICK, ALWAYS], ids=["aot_eager", "inductor"])
@pytest.mark.parametrize("inside", [False, True], ids=["cast after it", "loss in it"])
def test_autocast(options, inside, device):
    def loop(call, model):
        tokens, is_exact = batch(device), model.head.weight.dtype == torch.float64
        with torch.autocast(device, torch.bfloat16):
            logits = call(tokens, with_loss=False).logits
            if inside:
                loss = next_token_loss(logits, tokens)
        if not inside:
            loss = next_token_loss(logits if is_exact else logits.float(), tokens)
        loss.backward()
        return [loss]

    with never_read():
        assert_trains_alike(loop, LanguageModel().to(device), lambda x: compiled(x, options))


def test_backward_twice_with_retain_graph(device):
    def loop(call, _):
        loss = next_token_loss(call(tokens := batch(device), with_loss=False).logits, tokens)
        loss.backward(retain_graph=True)
        (3 * loss).backward()
        with pytest.raises(RuntimeError, match="second time"):
            loss.backward()

    with never_read():
        assert_trains_alike(loop, LanguageModel().to(device))


def test_the_gradient_of_the_logits_can_be_read(device):
    def loop(call, _):
        logits = call(tokens := batch(device), with_loss=False).logits
        logits.retain_grad()
        logits.register_hook(seen.append)
        loss = next_token_loss(logits, tokens)
        (asked,) = torch.autograd.grad(loss, logits, retain_graph=True)
        logits.backward(asked, retain_graph=True)
        loss.backward()
        return [asked, logits.grad, seen[-1]]

    seen = []
    assert_trains_alike(loop, LanguageModel().to(device))


def test_a_late_read_of_the_gradient_outlives_the_labels_and_the_upstream_gradient(device):
    def loop(call, _):
        logits = call(labels := batch(device), with_loss=False).logits
        losses = F.cross_entropy(logits.mT, labels, reduction="none")
        (gradient,) = torch.autograd.grad(losses, logits, upstream := torch.ones_like(losses))
        labels.zero_(), upstream.zero_()
        return [gradient]

    assert_trains_alike(loop, LanguageModel().to(device))


def test_the_gradient_of_the_logits_may_enter_a_compiled_backward(device):
    def loop(call, _):
        logits = call(tokens := batch(device), with_loss=False).logits
        (gradient,) = torch.autograd.grad(next_token_loss(logits, tokens), logits)
        other = torch.ones(logits.shape, device=device, requires_grad=True)
        torch.compile(torch.sin, backend="aot_eager")(other).backward(gradient)
        return [other.grad]

    assert_trains_alike(loop, LanguageModel().to(device))


def test_a_checkpointed_loss_whose_logits_are_read_before_backward(device):
    def loop(call, _):
        logits = call(tokens := batch(device), with_loss=False).logits
        loss = checkpoint(next_token_loss, logits, tokens, use_reentrant=False)
        best = logits.amax(-1)
        loss.backward()
        return [loss, best]

    assert_trains_alike(loop, LanguageModel().to(device))


def test_a_loss_under_vmap(device):
    def loop(call, _):
        logits = call(batch(device), with_loss=False).logits.detach()
        labels = torch.stack([batch(device, seed) for seed in range(2)])
        return [torch.vmap(lambda x: F.cross_entropy(logits.mT, x))(labels)]

    assert_trains_alike(loop, LanguageModel().to(device))


def test_backward_in_inference_mode(device):
    def loop(call, _):
        loss = call(batch(device), with_loss=False).logits.square().mean()
        with torch.inference_mode():
            loss.backward()

    assert_trains_alike(loop, LanguageModel().to(device))


def test_a_second_function_of_this_backend_may_write_to_the_logits(device):
    def criterion(logits):
        return logits.div_(2).logsumexp(-1).mean()

    def loop(call, model):
        second = criterion if call is model else torch.compile(criterion, backend="fused")
        for seed in range(4):
            second(call(batch(device, seed), with_loss=False).logits).backward()

    assert_trains_alike(loop, LanguageModel().to(device))


def test_a_hook_may_write_to_the_gradient(device):
    def halve(grad):
        grad[0].mul_(0.5)

    def loop(call, _):
        logits = call(tokens := batch(device), with_loss=False).logits
        logits.register_hook(halve)
        next_token_loss(logits, tokens).backward()

    assert_trains_alike(loop, LanguageModel().to(device))


def test_a_loss_without_gradients_computes_no_logits(device):
    model, tokens = LanguageModel().to(device), batch(device)
    expected, logits = model(tokens).loss, compiled(model)(tokens).logits
    with never_read(), torch.no_grad():
        assert ops_that_run(lambda: next_token_loss(logits, tokens))
        torch.testing.assert_close(next_token_loss(logits, tokens), expected)


def test_bad_labels_are_errors():
    logits, tokens = compiled(LanguageModel())(batch()).logits, batch()
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        F.cross_entropy(logits.mT, tokens + VOCABULARY)
    with pytest.raises(ValueError, match="batch_size"):
        F.cross_entropy(logits[0], tokens[0, 1:])


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("backend", ["fused", "aot_eager"])
def test_a_loss_in_a_second_compiled_function(backend, fullgraph, device):
    def loop(call, model):
        criterion, losses = next_token_loss, []
        if call is not model:
            criterion = torch.compile(criterion, backend=backend, fullgraph=fullgraph)
        for seed in range(4):
            tokens = batch(device, seed)
            losses.append(criterion(call(tokens, with_loss=False).logits, tokens))
            losses[-1].backward()
        return losses

    assert_trains_alike(loop, LanguageModel().to(device))


AFTERWARDS = {
    "of a view": (lambda x: x[:, 1:], lambda x: x.logsumexp(-1)),
    "of a cast": (lambda x: x.double(), lambda x: x.sin().float()),
    "gives a view": (lambda x: x, lambda x: x.flatten(0, 1)[1:]),
    "gives a copy": (lambda x: x, lambda x: x.mT.contiguous()),
    "gives a clone": (lambda x: x, lambda x: x.clone()),
    "writes to a view": (lambda x: x[:, :-1], lambda x: x.div_(2).logsumexp(-1)),
    "writes": (lambda x: x, lambda x: x.mul_(2).sin()),
}


@pytest.mark.parametrize(("before", "function"), AFTERWARDS.values(), ids=AFTERWARDS)
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_other_compiled_functions_take_the_logits(before, function, dynamic, device):
    def loop(call, model):
        second = function
        if call is not model:
            second = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=dynamic)
        logits = call(batch(device), with_loss=False).logits
        result = second(before(logits))
        result.square().mean().backward()
        return [result, logits]

    assert_trains_alike(loop, LanguageModel().to(device))


class BrokenBeforeTheLoss(LanguageModel):
    def forward(self, tokens):
        logits = self.head(self.hidden(tokens))
        torch._dynamo.graph_break()
        return Output(next_token_loss(logits, tokens), logits)


@pytest.mark.parametrize("options", [QUICK, ALWAYS], ids=["aot_eager", "inductor"])
def test_a_loss_after_a_graph_break_is_fused(options, device):
    def loop(call, model):
        for seed in range(3):
            with nullcontext() if call is model else never_read():
                loss, logits = call(batch(device, seed))
                loss.backward()
            assert call is model or is_unread(logits)
        return [loss, logits]

    assert_trains_alike(loop, BrokenBeforeTheLoss().to(device), lambda x: compiled(x, options))
