"""What the tests of deferred logits share: a tiny language model, and ways to see what is computed."""

import copy
from contextlib import contextmanager
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fused_backend.deferred import logits as deferred_logits
from fused_backend.deferred.tensor import Deferred

from support import QUICK, assert_near

VOCABULARY, WIDTH = 67, 8


class Output(NamedTuple):
    loss: Tensor | None
    logits: Tensor


def next_token_loss(logits, tokens):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())


class LanguageModel(nn.Module):
    def __init__(self, tied=False, bias=True):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.body = nn.Linear(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=bias)
        if tied:
            self.head.weight = self.embedding.weight

    def hidden(self, tokens):
        return self.body(self.embedding(tokens)).tanh()

    def forward(self, tokens, with_loss=True):
        logits = self.head(self.hidden(tokens))
        return Output(next_token_loss(logits, tokens) if with_loss else None, logits)


def batch(device="cpu", seed=0, length=5):
    random = torch.Generator().manual_seed(seed)
    return torch.randint(VOCABULARY, (3, length), generator=random).to(device)


def compiled(model, options=QUICK, **arguments):
    torch.compiler.reset()
    return torch.compile(model, backend="fused", options=options, **arguments)


def is_unread(tensor):
    return isinstance(tensor, Deferred) and not tensor.cell.is_read


@contextmanager
def never_read():
    """Fails where the elements of any deferred tensor, or of its gradient, are computed."""

    def refuse(*_):
        raise AssertionError("the logits were computed")

    compute, deferred_logits.logits_of = deferred_logits.logits_of, refuse
    try:
        yield
    finally:
        deferred_logits.logits_of = compute


def assert_trains_alike(loop, model, compiler=compiled):
    """`loop(call, model)` gives tensors. They and the gradients must be as good as eager's."""

    def results(model, compiler=lambda x: x):
        found = loop(compiler(model), model) or []
        grads = [torch.empty(0) if x.grad is None else x.grad for x in model.parameters()]
        return [x.detach() for x in (*found, *grads)]

    got = results(copy.deepcopy(model), compiler)
    assert_near(got, results(copy.deepcopy(model)), results(copy.deepcopy(model).double()))
