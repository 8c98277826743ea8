"""When logits are deferred, what is reported, and how a policy is chosen."""

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor

import fused_backend
from fused_backend._options import split_options

from heads import VOCABULARY, LanguageModel, batch, compiled, is_unread
from support import ALWAYS, QUICK, assert_agrees, explain, on_fake_gpu, randn


@pytest.mark.parametrize("with_loss", [True, False])
def test_explain_reports_what_is_deferred(with_loss):
    report = explain(LanguageModel(), batch(), with_loss)
    (match,) = report.matches
    assert match.deferred and match.saved_bytes == batch().numel() * VOCABULARY * 4
    assert "with the logits deferred" in str(report)


@pytest.mark.parametrize("with_loss", [True, False])
def test_deferring_can_be_turned_off(with_loss, device):
    model, tokens, off = LanguageModel().to(device), batch(device), {"fused.defer": False}
    assert type(compiled(model, QUICK | off)(tokens, with_loss).logits) is Tensor
    report = fused_backend.explain(model, tokens, with_loss, options=ALWAYS | off)
    assert not any(match.deferred for match in report.matches)


def test_auto_defers_nothing_on_the_cpu():
    call = compiled(LanguageModel(), {"fused.downstream": "aot_eager"})
    assert type(call(batch()).logits) is Tensor


def test_a_projection_inside_a_network_is_not_deferred():
    assert not explain(lambda x, w: x @ w.T, randn(5, 8), randn(32, 8)).matches


def test_logits_that_are_returned_twice_stay_one_tensor():
    first, second = compiled(lambda x, w: (z := x @ w.T, z))(randn(5, 8), randn(99, 8))
    assert first is second and is_unread(first)


@pytest.mark.parametrize(
    "outputs",
    [
        lambda z: (z, z[0]),
        lambda z: z.T,
        lambda z: (z, z.detach()),
        lambda z: (z, z.clone()),
        lambda z: (z, z.topk(2)[0]),
        lambda z: z.masked_fill(torch.eye(5, 99, dtype=torch.bool), -9),
        lambda z: z.mul_(2),
    ],
    ids=["view", "transposed", "detached", "clone", "used", "masked", "written"],
)
def test_near_misses_keep_their_meaning(outputs):
    def program(hidden, weight):
        logits = hidden @ weight.T
        return F.cross_entropy(logits, torch.arange(5)), outputs(logits)

    assert_agrees(program, randn(5, 8), randn(99, 8))


def head_on_a_gpu(tokens=8192, width=1024, with_loss=True, trained=True, **options):
    def head(hidden, weight, labels):
        logits = hidden @ weight.T
        return F.cross_entropy(logits.float(), labels) if with_loss else None, logits

    def inputs():
        like = {"dtype": torch.bfloat16, "requires_grad": trained}
        operands = [torch.empty(rows, width, **like) for rows in (tokens, 128000)]
        return *operands, torch.empty(tokens, dtype=torch.long)

    (match,) = on_fake_gpu(head, inputs, options).matches
    return match


@pytest.mark.parametrize("with_loss", [True, False])
@pytest.mark.parametrize("policy", ["auto", "memory"])
def test_a_large_head_is_deferred_and_a_small_one_is_not(policy, with_loss):
    assert head_on_a_gpu(with_loss=with_loss, policy=policy).deferred
    assert not head_on_a_gpu(tokens=16, with_loss=with_loss, policy=policy).replaced


@pytest.mark.parametrize(
    ("case", "reason"),
    [({"defer": False}, "fused.defer is off"), ({"trained": False}, "without a gradient")],
)
def test_a_decline_says_why_and_what_it_costs(case, reason):
    match = head_on_a_gpu(**case)
    assert reason in match.reason and "(2.1 GB at stake)" in match.reason


def test_the_environment_sets_the_default_policy(monkeypatch):
    monkeypatch.setenv("FUSED_BACKEND_POLICY", "always")
    assert is_unread(compiled(LanguageModel(), {"fused.downstream": "aot_eager"})(batch()).logits)
    assert split_options({"fused.policy": "memory"})[0].policy == "memory"
    monkeypatch.setenv("FUSED_BACKEND_POLICY", "")
    assert split_options(None)[0].policy == "auto"


def test_a_bad_policy_in_the_environment_is_an_error_that_lists_the_good_ones(monkeypatch):
    monkeypatch.setenv("FUSED_BACKEND_POLICY", "fast")
    message = "FUSED_BACKEND_POLICY cannot be 'fast'.*'auto', 'always', 'memory'"
    with pytest.raises(Exception, match=message):
        compiled(LanguageModel(), None)(batch())
