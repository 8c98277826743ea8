"""What surrounds a compiled call: hooks, grad modes, and writes before the backward pass."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from fused_backend._cli import programs
from fused_backend._options import Options
from fused_backend._rewrite import Rewrite
from fused_backend.formula import gradients

from support import (
    ALWAYS,
    QUICK,
    assert_agrees,
    boxes,
    explain,
    new_graphs,
    on_fake_gpu,
    randn,
    replaced,
    rewritten,
)

both_downstreams = pytest.mark.parametrize(
    "options", [QUICK, ALWAYS], ids=["aot_eager", "inductor"]
)


def loss(z):
    return F.cross_entropy(z, torch.arange(len(z), device=z.device))


@pytest.mark.parametrize(
    "program",
    [lambda a, b: loss(a @ b.T), lambda a, b: F.gelu(a @ b.T) @ b],
    ids=["loss", "no match"],
)
def test_a_first_call_under_an_eager_checkpoint(program, device):
    torch.compiler.reset()
    compiled = torch.compile(program, backend="fused", options=QUICK)
    args = randn(6, 4, device=device), randn(9, 4, device=device)
    got = checkpoint(compiled, *args, use_reentrant=False)
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), args) for x in (got, program(*args))))


def test_the_callers_hooks_see_real_tensors_alone():
    torch.compiler.reset()
    compiled, seen = torch.compile(programs.reglu, backend="fused", options=QUICK), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: seen.append(type(x)) or x, lambda x: x):
        compiled(randn(4, 8))
    assert set(seen) == {torch.Tensor}


@pytest.mark.filterwarnings("ignore:Anomaly Detection")
def test_a_formula_is_differentiated_under_anomaly_detection(device):
    gradients.cache_clear()
    with torch.autograd.detect_anomaly():
        assert replaced(assert_agrees(programs.reglu, randn(4, 8, device=device))) == ["gated"]


def test_analysis_leaves_the_callers_autocast_cache_alone():
    def program(x, weight):
        with torch.autocast("cpu", cache_enabled=True):
            return programs.reglu(x @ weight)

    def cast_of(weight):
        return (x @ weight).grad_fn.next_functions[1][0]

    def backend(module, inputs):
        with torch.autocast("cpu"), Rewrite(Options("always")) as rewrite:
            before = cast_of(weight)
            rewrite.stage(module)
            verdicts.extend([cast_of(weight) is before, *replaced(rewrite.report())])
        return module

    x, weight, verdicts = randn(3, 4), randn(4, 8), []
    torch.compiler.reset()
    torch.compile(program, backend=backend)(x, weight)
    assert verdicts == [True, "gated"]


@torch.compiler.disable
def overwrite(tensor):
    tensor.data.copy_(tensor.flip(0) * 3)


# Each reads `x`, of which eager keeps only something that it made.
COPIED = {
    "scaled": lambda a, x: loss(a @ (x / 0.5).T),
    "cloned": lambda a, x: loss(a @ x.clone().T),
    "made dense": lambda a, x: loss(a @ x.T.contiguous()),
    "repeated": lambda a, x: loss((a[:, None] * x.repeat(6, 1, 1)).sum(-1)),
    "normalised": lambda a, x: loss(F.cosine_similarity(a[:, None], x, dim=-1)),
    "a bias": lambda a, x: loss(a @ a.T + x[:, 0]),
    "a shift": lambda a, x: loss(a @ a.T + 1e9 * x[:, :1]),
    "a block": lambda a, x: loss(torch.cat([x, a @ a.T], 1)),
    "a gate": lambda a, x: x.sigmoid() * a,
    "a projection": lambda a, x: F.silu(a @ x.T.contiguous()) * (a @ x.T.contiguous()),
}


@pytest.mark.parametrize("name", COPIED)
def test_a_write_through_data_to_what_eager_has_copied(name, device):
    def program(a, x):
        result = COPIED[name](a, x)
        overwrite(x)
        return result

    args = randn(6, 8, device=device), randn(6, 8, grad=False, device=device)
    assert replaced(assert_agrees(program, *args))


@both_downstreams
def test_a_write_to_an_operand_that_only_our_backward_needs(options, device):
    """Eager keeps the frozen features for the weight's gradient, and not the weight."""

    def program(features, weight):
        result = F.cross_entropy(
            features @ weight.T, torch.arange(6, device=device), reduction="none"
        )
        overwrite(weight)
        return result

    args = randn(6, 8, grad=False, device=device), randn(9, 8, device=device)
    assert replaced(assert_agrees(program, *args, options=options))


def test_a_write_to_a_result_of_the_graph():
    def program(a, b):
        keys = b.sin()
        result = loss(a @ keys.clone().T)
        overwrite(keys)
        return result

    assert replaced(assert_agrees(program, randn(6, 8), randn(9, 8, grad=False)))


def test_what_eager_keeps_is_not_copied():
    assert "snapshot" not in rewritten(lambda a, b: loss(a @ b.T / 0.5), randn(6, 8), randn(9, 8))
    assert "snapshot" not in rewritten(programs.iou_loss, boxes(5, grad=True), boxes(5))
    assert "snapshot" not in rewritten(programs.reglu, randn(6, 8))


def test_auto_leaves_a_gate_that_would_need_a_copy():
    def make():
        return [torch.empty(2**13, 2**13, requires_grad=True) for _ in range(2)]

    assert on_fake_gpu(lambda x, y: F.silu(x) * y, make).matches[0].replaced
    assert "need a copy" in on_fake_gpu(lambda x, y: x.sigmoid() * y, make).matches[0].reason


@both_downstreams
@pytest.mark.parametrize("name", ["scaled", "a bias", "a block", "a gate"])
def test_an_input_that_was_made_in_inference_mode(name, options, device):
    with torch.inference_mode():
        made = randn(6, 8, grad=False, device=device)
    report = assert_agrees(
        lambda a: COPIED[name](a, made.to(a.dtype)), randn(6, 8, device=device), options=options
    )
    assert replaced(report)


def test_a_result_without_a_gradient_keeps_no_inference_tensor():
    def program(a, b):
        z = a @ b.T + bias
        with torch.no_grad():
            z = torch.cat([a[:, :1], z], 1)
        return z.logsumexp(1)

    with torch.inference_mode():
        bias = torch.randn(6)
    assert replaced(assert_agrees(program, randn(6, 8), randn(6, 8)))


def gate_in_inference_mode(a, b):
    with torch.inference_mode(), torch.enable_grad():
        return F.silu(a) * b + 1


def bias_in_inference_mode(a, b):
    with torch.inference_mode():
        prior = b.sum(1).sin()
    return loss(a @ b.T + prior)


def accuracy_in_inference_mode(a, b):
    z = a @ b.T
    with torch.inference_mode():
        best = z.argmax(1)
    return loss(z), best


@both_downstreams
@pytest.mark.parametrize(
    "program", [gate_in_inference_mode, bias_in_inference_mode, accuracy_in_inference_mode]
)
def test_inference_mode_inside_the_function(program, options):
    report = assert_agrees(program, randn(6, 8), randn(6, 8), options=options, fullgraph=True)
    assert replaced(report)


def test_copies_of_a_compiled_module_share_its_graph():
    torch.compiler.reset()
    model = torch.compile(nn.Sequential(nn.Linear(8, 16), nn.GLU()), backend="fused", options=QUICK)
    model(x := randn(4, 8))
    with new_graphs() as count:
        for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            torch.testing.assert_close(twin(x), model(x))
    assert count() == 0


def test_a_write_in_the_graph_to_what_eager_keeps_is_left_to_torch():
    def program(a, bank):
        result = loss(a @ bank.T)
        bank.data.mul_(2)
        return result

    (match,) = explain(program, randn(6, 8), randn(9, 8, grad=False)).matches
    assert "backward pass reads is written at test_caller_state.py" in match.reason


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_default_dtype_does_not_round_constants(dtype, request):
    def program(a, b, c):
        z = torch.cat([(a * b).sum(1, keepdim=True), a @ c.T], 1) / 0.07
        return F.cross_entropy(z, torch.zeros(len(a), dtype=torch.long))

    arguments = randn(12, 8), randn(12, 8), randn(40, 8)
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    torch.set_default_dtype(dtype)
    assert replaced(assert_agrees(program, *arguments)) == ["contrastive"]


@torch._dynamo.config.patch(trace_autograd_ops=True)
@pytest.mark.parametrize("view", [torch.clone, lambda x: x * 2, lambda x: x[:]])
def test_a_gradient_that_the_graph_takes_of_an_operand(view):
    def program(a, b):
        loss = ((operand := view(a)) @ b.T).logsumexp(1).sum() + operand.square().mean()
        return torch.autograd.grad(loss, operand)[0]

    assert replaced(assert_agrees(program, randn(12, 8), randn(40, 8))) == ["contrastive"]
