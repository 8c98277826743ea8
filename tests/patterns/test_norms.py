"""Batch norms in training: alone, before a pooling, and between depthwise layers."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from fused_backend._observers import listening
from fused_backend.ops.conv import norm_op
from fused_backend.patterns.conv import norm_chains, norms

from support import (
    ALWAYS,
    QUICK,
    assert_agrees,
    assert_left_alone,
    assert_replaced,
    error,
    on_fake_gpu,
    overwrites_by,
    randn,
    replaced,
    rewritten,
)

C, LAST = 8, torch.channels_last


class Block(nn.Module):
    def __init__(self, step, **settings):
        super().__init__()
        self.step = step
        self.first, self.second, self.third = (nn.BatchNorm2d(C, **settings) for _ in range(3))
        self.depthwise = nn.Conv2d(C, C, 3, padding=1, groups=C)
        self.strided = nn.Conv2d(C, C, 5, 2, 2, groups=C, bias=False)
        self.stem = nn.Conv2d(3, C, 7, 2, 3, bias=False)
        self.depthwise.bias.requires_grad_(False)  # before a norm, its gradient is only noise
        for x in (*self.first.parameters(), *self.second.parameters()):
            nn.init.normal_(x)

    def forward(self, x):
        return self.step(self, x)


def between_layers(m, x):
    y = F.silu(m.second(m.depthwise(F.relu6(m.first(x), inplace=True))), inplace=True)
    return m.third(m.strided(y))


def residual(m, x):
    y = m.first(x)
    y += x
    return y.relu_()


def without_a_gradient(m, x):
    with torch.no_grad():
        return between_layers(m, x)


def its_size_is_read(m, x):
    y = m.first(x)
    return m.depthwise(y.relu()) * y.size(0)


STEPS = {
    "alone": lambda m, x: m.first(x),
    "a formula": lambda m, x: (y := m.first(x)) * torch.sigmoid(1.7 * y),
    "a residual": residual,
    "pooled": lambda m, x: F.max_pool2d(m.first(x).relu_(), 3, 2, 1),
    "pooled without overlap": lambda m, x: F.max_pool2d(F.gelu(m.first(x)), (2, 3)),
    "a stem": lambda m, x: F.max_pool2d(m.first(m.stem(x[:, :3])).relu(), 3, 2, 1),
    "between layers": between_layers,
    "before a layer": lambda m, x: m.strided(m.first(x)),
    "after a layer": lambda m, x: m.first(m.depthwise(x)).tanh(),
    "a frozen input": lambda m, x: between_layers(m, x.detach()),
    "without a gradient": without_a_gradient,
    "its size is read": its_size_is_read,
    "its statistics are read": lambda m, x: m.first(x).relu() + m.first.running_var[:, None, None],
    "the activation is needed too": lambda m, x: (m.depthwise(y := m.first(x).relu()), y),
    "the layer is needed too": lambda m, x: (m.first(y := m.depthwise(x)), y),
    "the norm is needed too": lambda m, x: (F.max_pool2d((y := m.first(x)).relu(), 2), y),
    "the indices are needed too": lambda m, x: F.max_pool2d(m.first(x), 2, return_indices=True),
    "a ceiling": lambda m, x: F.max_pool2d(m.first(x), 2, ceil_mode=True),
    "a detached activation": lambda m, x: m.depthwise(m.first(x).relu().detach()),
}


def images(device="cpu", last=False, dtype=torch.float32):
    x = randn(3, C, 11, 14, grad=False, device=device, dtype=dtype)
    return (x.contiguous(memory_format=LAST) if last else x).requires_grad_()


@pytest.mark.parametrize(("last", "dynamic"), [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize("name", STEPS)
def test_norms(name, last, dynamic, device):
    report = assert_replaced(
        "conv", Block(STEPS[name]).to(device), images(device, last), dynamic=dynamic
    )
    assert all(match.replaced for match in report.matches), str(report)


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("name", ["a stem", "between layers", "its statistics are read"])
def test_through_inductor(name, last, device):
    assert_replaced("conv", Block(STEPS[name]).to(device), images(device, last), options=ALWAYS)


@pytest.mark.parametrize(
    "settings", [{"affine": False}, {"track_running_stats": False}, {"momentum": 1.0, "eps": 0.5}]
)
def test_settings(settings, device):
    assert_replaced("conv", Block(between_layers, **settings).to(device), images(device))


@pytest.mark.parametrize(
    ("norm", "shape"), [(nn.BatchNorm1d, (3, C, 10)), (nn.BatchNorm3d, (2, C, 3, 4, 5))]
)
def test_other_dimensions(norm, shape, device):
    assert_replaced(
        "conv", nn.Sequential(norm(C), nn.SiLU()).to(device), randn(*shape, device=device)
    )


def test_a_model_in_16_bits(device):
    block = Block(STEPS["between layers"]).to(device, torch.bfloat16)
    assert_replaced("conv", block, images(device, True, torch.bfloat16))


@pytest.mark.parametrize(("last", "options"), [(False, QUICK), (False, ALWAYS), (True, ALWAYS)])
def test_a_stem_takes_the_statistics_for_its_norm(last, options, device):
    block, x = (
        Block(STEPS["a stem"]).to(device, torch.bfloat16),
        images(device, last, torch.bfloat16),
    )
    assert len(assert_replaced("conv", block, x, options=options).matches) == 1


def test_a_chain_is_three_ops_and_one_pass_for_statistics():
    code = rewritten(Block(between_layers), images())
    counts = [
        code.count(f"fused._{x}(") for x in ("batch_statistics", "normed_layer", "batch_norm")
    ]
    assert counts == [1, 2, 1] and "functional.batch_norm" not in code


def test_a_norm_that_runs_twice_moves_its_statistics_twice(device):
    assert_agrees(Block(lambda m, x: m.first(m.first(x).relu())).to(device), images(device))


@pytest.mark.parametrize("name", ["alone", "after a layer"])
@pytest.mark.parametrize("last", [False, True])
def test_a_large_mean_leaves_the_variance(name, last, device):
    block, x = Block(STEPS[name], momentum=1.0).to(device), images(device, last).detach()
    block.depthwise.bias.fill_(3e4)
    x = x + 3e4 * (name == "alone")
    torch.compiler.reset()
    torch.compile(block, backend="fused", options=QUICK)(x)
    exact = (x if name == "alone" else block.depthwise(x)).double().var((0, 2, 3))
    assert error(block.first.running_var, exact) < 1e-3


def test_ties_in_a_window_go_to_the_first_pixel(device):
    x = images(device, True).detach().round().requires_grad_()
    assert_replaced("conv", Block(STEPS["pooled"]).to(device), x)


@pytest.mark.parametrize("name", ["pooled", "before a layer", "after a layer"])
def test_a_nan_spoils_only_its_channel(name, device):
    x = images(device, True)
    x.data[1, 2, 3, 4] = torch.nan
    assert_replaced("conv", Block(STEPS[name]).to(device), x)


def test_an_infinite_input_leaves_no_finite_statistics(device):
    block, x = Block(STEPS["alone"]).to(device), images(device).detach()
    x[1, 2, 3, 4] = torch.inf
    torch.compiler.reset()
    found = torch.compile(block, backend="fused", options=QUICK)(x)
    assert found[:, 2].isnan().all() and block.first.running_var[2].isnan()
    assert block.first.running_mean.isfinite().tolist() == [c != 2 for c in range(C)]


def test_a_checkpoint_keeps_its_norm():
    def step(m, x):
        return checkpoint(lambda y: m.first(y).relu(), x, use_reentrant=False)

    torch.compiler.reset()
    (match,) = on_fake_gpu(
        lambda m, x: m(x), lambda: (Block(step), torch.empty(2, C, 4, 4))
    ).matches
    assert "inside a checkpoint" in match.reason


def test_float64_is_left_alone():
    assert_left_alone("conv", "float64", Block(STEPS["alone"]).double(), images().double())


def test_backward_overwrites_the_input_that_only_it_reads(monkeypatch, device):
    found = overwrites_by(norm_op._backward, monkeypatch)
    block = Block(lambda m, x: m.second(m.first(x).relu()).relu()).to(device)
    assert_replaced("conv", block, images(device, True), options=ALWAYS)
    assert found == [True]  # and the first norm's input is the program's


def test_backward_spares_a_cat_whose_piece_is_still_in_use(device):
    def step(m, x):
        piece = F.avg_pool2d(x.sin(), 2)
        joined = torch.cat([piece, F.avg_pool2d(x.cos(), 2)])
        return m.first(joined).relu(), piece.flatten(1)

    assert_replaced("conv", Block(step).to(device), images(device), options=ALWAYS)


@pytest.mark.parametrize(
    ("step", "batch", "pays"),
    [
        (lambda m, x: F.silu(m.first(x)), 3000, True),
        (STEPS["pooled"], 3000, True),
        (residual, 3000, False),
        (lambda m, x: F.silu(m.first(x)), 30, False),
    ],
)
def test_the_default_policy(step, batch, pays):
    def inputs():
        x = torch.empty(batch, C, 40, 40, dtype=torch.bfloat16, memory_format=LAST)
        return Block(step), x.requires_grad_()

    assert bool(replaced(on_fake_gpu(lambda m, x: m(x), inputs))) == pays


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("pooling", "learning_rate", "tolerance"),
    [(nn.Identity, 0.02, 1e-4), (nn.MaxPool2d, 0.005, 1e-2)],
)
def test_a_network_trains_as_in_eager(pooling, learning_rate, tolerance):
    """In float32, where the two runs stay together for long enough to be compared step by step.

    Rounding can change which element a max pooling picks, and training amplifies that. At the
    higher rate it takes eager's own running means up to 4e-2 from float64's, and at the lower 1e-3.
    """
    stem = nn.Conv2d(3, 16, 5, 2, 2, bias=False), nn.BatchNorm2d(16), nn.SiLU(), pooling(3, 2, 1)
    widening = nn.Conv2d(16, 48, 1, bias=False), nn.BatchNorm2d(48), nn.SiLU()
    depthwise = nn.Conv2d(48, 48, 3, 1, 1, groups=48, bias=False), nn.BatchNorm2d(48), nn.SiLU()
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(48, 5)
    eager = nn.Sequential(*stem, *widening, *depthwise, *head).to("cuda", memory_format=LAST)
    ours, classes = copy.deepcopy(eager), torch.randn(5, 3, 1, 1, device="cuda") / 8
    torch.compiler.reset()
    calls = eager, torch.compile(ours, backend="fused", options=ALWAYS)
    optimizers = [torch.optim.SGD(x.parameters(), learning_rate, momentum=0.9) for x in calls]
    losses = [], []
    for _ in range(300):
        labels = torch.randint(5, (32,), device="cuda")
        x = torch.randn(32, 3, 24, 24, device="cuda") + classes[labels]
        for call, optimizer, own in zip(calls, optimizers, losses, strict=True):
            own.append(loss := F.cross_entropy(call(x.contiguous(memory_format=LAST)), labels))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    wanted, found = (torch.stack(x).detach() for x in losses)
    assert wanted[-20:].mean() < wanted[0] / 2 and error(found, wanted) < tolerance
    for mine, theirs in zip(ours.buffers(), eager.buffers(), strict=True):
        assert error(mine, theirs) < tolerance


def reads_the_statistics_first(m, x):
    with torch.no_grad():
        norm = m.first
        before = F.batch_norm(m.depthwise(x), norm.running_mean, norm.running_var)
        return norm(x), before.relu()


def test_another_match_reads_the_running_statistics_as_they_were(device):
    report = assert_agrees(Block(reads_the_statistics_first).to(device), images().to(device))
    assert replaced(report) == ["conv", "conv"]


def test_running_statistics_that_are_saved_for_backward():
    def step(m, x):
        return x * m.first.running_var[:, None, None] + m.first(x)

    with listening() as report:  # Eager's gradient reads the new statistics, and torch's the old.
        torch.compile(Block(step), backend="fused", options=QUICK)(images()).sum().backward()
    assert "has saved the running statistics" in report.matches[0].reason


def test_a_norm_whose_first_call_cannot_be_inserted():
    def step(m, x):
        masked = F.silu(m.first(x), inplace=True)
        masked[:, :, :2] = 0
        return masked, F.silu(m.first(x + 1))

    report = assert_agrees(Block(step), images())
    assert not replaced(report) and "has saved" in report.matches[1].reason


def test_a_norm_whose_first_call_is_in_a_checkpoint():
    def step(m, x):
        return checkpoint(m.first, x, use_reentrant=False) + m.first(x + 1).relu()

    with listening() as report:
        torch.compile(Block(step), backend="fused", options=QUICK)(images()).sum().backward()
    assert any("has saved" in x.reason for x in report.matches)


@pytest.mark.parametrize("shape", [(5, 4, 1, 1), (5, 1, 4, 4)])
def test_the_memory_format_of_one_pixel_or_one_channel(shape):
    width = shape[1]
    layer = nn.Conv2d(width, width, 3, padding=1, groups=width, bias=False)
    block = nn.Sequential(nn.BatchNorm2d(width), nn.ReLU(), layer, nn.Upsample(6, mode="bilinear"))
    assert_replaced("conv", block.to(memory_format=LAST), randn(*shape))


def test_a_norm_whose_first_call_stays_with_inductor():
    def step(m, x):
        return m.first(x[:, :, :2]).relu(), m.first(x).relu()

    def decline_the_small_one(trace, value):
        return "it is small" if value.shape[2] == 2 else norms.norm_obstacle(trace, value)

    with mock.patch.object(norm_chains, "norm_obstacle", decline_the_small_one):
        assert len(assert_agrees(Block(step), images()).matches) == 2


@pytest.mark.parametrize(
    ("overwrite", "reads_old_contents"),
    [
        (lambda x, _: F.silu(x, inplace=True), True),
        (lambda x, _: F.relu6(x, inplace=True), True),
        (lambda x, bias: x.add_(x.detach().sin() * bias), True),
        (lambda x, _: F.silu(x[:, :], inplace=True), True),
        (lambda x, _: torch.vmap(torch.sin)(x), False),
        (lambda x, _: x.relu_(), False),
        (lambda x, _: F.leaky_relu(x, inplace=True), False),
        (lambda x, bias: x.add_(bias), False),
    ],
)
def test_an_op_that_overwrites_the_input_of_the_graph(overwrite, reads_old_contents):
    layer, x = nn.Conv2d(C, C, 3, groups=C), images()

    def program(x):
        return layer(overwrite(x, layer.bias[:, None, None]))

    def gradients(function):
        return torch.autograd.grad(function(x * 2).sum(), (x, layer.bias))

    with listening() as report:
        found = gradients(torch.compile(program, backend="fused", options=ALWAYS))
    torch.testing.assert_close(found, gradients(program))
    (match,) = report.matches
    assert match.replaced != reads_old_contents
    assert match.replaced or "input of the graph is overwritten" in match.reason
