"""What a report says about work that is left alone, or that is only partly saved."""

import ast
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fused_backend
from fused_backend import _rewrite, patterns
from fused_backend._cli import programs
from fused_backend._rewrite import OVERLOOKED

from support import ALWAYS, assert_left_alone, boxes, explain, on_fake_gpu, randn, rewritten


def operands():
    return randn(12, 4), randn(30, 4)


def labels(logits):
    return torch.arange(len(logits))


class Opaque(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits):
        return logits.sum()

    @staticmethod
    def backward(ctx, grad):
        return grad.expand(12, 30)


@pytest.mark.parametrize(
    ("reason", "program"),
    [
        ("go through median", lambda a, b: (a @ b.T).median(1).values),
        ("merges them with the rows", lambda a, b: (a @ b.T).flatten().topk(3).values),
        ("go through sort", lambda a, b: (a @ b.T).argsort(1)[:, ::2]),
        ("go through erfc", lambda a, b: (a @ b.T).erfc().sum()),
        ("from differences", lambda a, b: torch.cdist(a, b, p=3).amin(1)),
        ("batch dimension", lambda a, b: (a.view(2, 6, 4) @ b.view(2, 15, 4).mT).logsumexp(2)),
        ("splits their columns", lambda a, b: (a @ b.T).view(12, 5, 6).logsumexp(2).sum(1)),
        ("cannot read", lambda a, b: Opaque.apply(a @ b.T)),
    ],
)
def test_scores_that_end_in_another_reduction(reason, program):
    assert_left_alone("contrastive", reason, program, *operands())


def test_a_row_names_the_line_and_the_memory_at_stake():
    def program(a, b):
        scores = a @ b.T
        return scores.median(1).values

    (match,) = explain(program, *operands()).matches
    assert match.source == f"test_reasons.py:{program.__code__.co_firstlineno + 2}"
    assert match.reason.endswith("(1.4 kB at stake)") and match.saved_bytes == 0


@pytest.mark.parametrize(
    ("reason", "loss"),
    [
        ("go through erfc", lambda z, soft: (z.argmax(1), F.cross_entropy(z.erfc(), soft))),
        ("go through cumsum", lambda z, soft: (soft * z.log_softmax(1)).cumsum(1).sum()),
    ],
)
def test_a_softmax_loss_gets_a_row_at_any_width(reason, loss):
    args = randn(8, 16), randn(5, 16), torch.rand(8, 5)
    assert_left_alone("contrastive", reason, lambda a, b, soft: loss(a @ b.T, soft), *args)


@pytest.mark.parametrize("end", [lambda x: x.relu().amax(1), lambda x: x.square().mean()])
def test_a_layer_that_is_pooled_gets_no_row(end):
    layer = nn.Linear(8, 32)
    assert not explain(lambda x: end(layer(x)), randn(2, 16, 8)).matches


def test_the_layers_of_a_network_get_no_row():
    def program(x):
        hidden = layer(x)
        normed = hidden * hidden.square().mean(-1, keepdim=True).rsqrt()
        return normed.mean(1), (x @ x.mT).softmax(-1) @ x

    layer = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 8))
    assert not explain(program, randn(2, 16, 8)).matches


@pytest.mark.parametrize(
    "program",
    [
        lambda a, b: (a == b).sum(),
        lambda a, b: (a != b).float().mean(),
        lambda a, b: (a == b).sum(-1),
        lambda a, b: (a[0, :, :, None] == b[0, :, None]).any(-1),
        lambda a, b: (a.minimum(b) - a) * (a.minimum(b) - b) / a,
        lambda a, b: (a.argmax(-1) != b[..., 0]).sum(-1),
        lambda a, b: ((a[0, :, :1] == b[0, :, 0]) * 2.0).sum(1),
        lambda a, b: (a[0] - b[0]).float().relu() * (a[1] - b[1]).float().relu(),
        lambda a, b: (a[0] - b[0].float()).clamp(min=0) * (a[1] - b[1].float()).clamp(min=0),
    ],
)
def test_what_is_no_match_gets_no_row(program):
    assert not fused_backend.explain(program, *torch.randint(9, (2, 3, 50, 4))).matches


@pytest.mark.parametrize(
    ("reason", "weight", "options", "dtype"),
    [
        ("grouped layers", (64, 8, 3, 3), {"groups": 8}, torch.bfloat16),
        (
            "dilated depthwise",
            (64, 1, 3, 3),
            {"groups": 64, "dilation": 2, "stride": 2},
            torch.bfloat16,
        ),
        ("outputs of each channel", (2048, 1, 3, 3), {"groups": 64}, torch.bfloat16),
        ("3x3 filter over 512 channels", (64, 512, 3, 3), {}, torch.bfloat16),
        ("needs TF32", (64, 16, 3, 3), {}, torch.float32),
        ("skips too much", (64, 16, 1, 1), {"stride": 2}, torch.bfloat16),
        ("cuDNN is as fast", (64, 32, 3, 3), {}, torch.bfloat16),
    ],
)
def test_why_a_convolution_stays_with_cudnn(reason, weight, options, dtype):
    images = 64, weight[1] * options.get("groups", 1), 64, 64
    (match,) = on_fake_gpu(
        lambda x, w: F.conv2d(x, w, **options),
        lambda: [torch.empty(shape, dtype=dtype) for shape in (images, weight)],
    ).matches
    assert reason in match.reason


def test_logits_that_are_needed_beside_their_loss():
    def program(a, b):
        return F.cross_entropy(logits := a @ b.T, labels(logits)), logits.median(1).indices

    (match,) = explain(program, *operands()).matches
    assert match.replaced and "computed twice" in match.remainder and not match.saved_bytes
    assert match.remainder in str(match)
    (match,) = on_fake_gpu(
        lambda a, b: ((a @ b.T).logsumexp(1), (a @ b.T).median(1).indices),
        lambda: [torch.empty(20000, 64) for _ in range(2)],
    ).matches
    assert "also needed by median" in match.reason and "at stake" in match.reason


@pytest.mark.parametrize(
    ("remainder", "program"),
    [
        ("", lambda a, b: programs.iou(a[:, None], b).amax(1)),
        ("", lambda a, b: programs.iou(a[:, None], b)),
        ("all pairs are stored for cumsum", lambda a, b: programs.iou(a[:, None], b).cumsum(1)),
        ("all pairs are stored for median", lambda a, b: (a[:, None] != b).sum(-1).median(1)),
        ("the result of silu", lambda a, b: ((gate := F.silu(a)) * b, gate.sum())),
        ("", lambda a, b: F.silu(a) * b),
        ("2 ops each", lambda a, b: (a @ b.T).logsumexp(1) + (a @ b.T * 2).logsumexp(1)),
    ],
)
def test_a_replaced_row_says_what_remains(remainder, program):
    (match,) = explain(program, boxes(9), boxes(9)).matches
    assert match.replaced and bool(match.remainder) == bool(remainder)
    assert match.remainder.startswith(remainder)


def cut_loss(a, b):
    logits = a @ b.T
    if logits.sum() > 0:
        logits = -logits
    return logits.logsumexp(1)


def cut_boxes(a, b):
    sides = a[:, 2:].minimum(b[:12, 2:]) - a[:, :2].maximum(b[:12, :2])
    if sides.sum() > 0:
        sides = sides.relu()
    return sides.prod(1) / a[:, 0]


def cut_gate(a, b):
    gate, value = F.silu(a @ b[:2].T), a @ b[2:4].T
    if gate.sum() > 0:
        value = -value
    return gate * value


def cut_count(a, b):
    differs = a[:, None] != b
    if a.sum() > 0:
        differs = ~differs
    return differs.sum(-1)


@pytest.mark.parametrize(
    ("family", "program"),
    [("contrastive", cut_loss), ("boxes", cut_boxes), ("gated", cut_gate), ("hamming", cut_count)],
)
def test_a_graph_break_that_cuts_a_match_is_named(family, program):
    (note,) = fused_backend.explain(program, *operands()).notes
    assert f"test_reasons.py:{program.__code__.co_firstlineno + 2}" in note
    assert f"No {family} match" in note and "can be moved out" in note


def test_a_square_loss_of_wide_operands_is_named_too():
    assert fused_backend.explain(cut_loss, randn(8, 16), randn(8, 16)).notes


def test_a_break_inside_an_mlp_is_not():
    def program(x):
        hidden = up(x)
        activated = hidden.relu()
        return activated + hidden if x.sum() > 0 else hidden

    up = nn.Linear(8, 32)
    assert not explain(program, randn(16, 8)).notes


def test_a_failure_in_the_report_costs_no_replacement(monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(_rewrite, "break_notes", None)
    with pytest.warns(fused_backend.FusedBackendWarning, match="lacks its near misses"):
        assert explain(programs.reglu, randn(3, 8)).matches[0].replaced


def test_other_graph_breaks_are_not():
    def program(a, b):
        a = a.tanh()
        if a.sum() > 0:
            a = -a
        loss = (a @ b.T).logsumexp(1).mean()
        return loss if loss > 0 else -loss

    report = explain(program, *operands())
    assert [match.replaced for match in report.matches] == [True] and not report.notes


def test_a_match_that_the_clues_hide_is_reported_and_not_replaced(monkeypatch):
    torch.compiler.reset()
    monkeypatch.setitem(patterns._CLUES, "gated", ("no function has this name",))
    (match,) = fused_backend.explain(programs.reglu, randn(3, 8), options=ALWAYS).matches
    assert (match.replaced, match.reason) == (False, OVERLOOKED)
    assert "fused" not in rewritten(programs.reglu, randn(3, 8))


def test_no_refusal_is_raised_without_a_reason():
    sources = Path(patterns.__file__).parent.rglob("*.py")
    nodes = [node for path in sources for node in ast.walk(ast.parse(path.read_text()))]
    raised = [node.exc for node in nodes if isinstance(node, ast.Raise) and node.exc]
    made = [x for x in raised if isinstance(x, ast.Call) or ast.unparse(x) == "Refused"]
    assert made and all(isinstance(error, ast.Call) and error.args for error in made)
