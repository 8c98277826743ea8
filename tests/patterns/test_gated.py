import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from fused_backend.ops._target import assuming
from fused_backend.patterns.gated import cost

from support import (
    assert_agrees,
    assert_left_alone,
    assert_replaced,
    explain,
    on_fake_gpu,
    randn,
    rewritten,
)


def reglu(x):
    gate, value = x.chunk(2, -1)
    return gate.relu() * value


def swiglu_layer(x, gate, up):
    return F.silu(F.linear(x, gate)) * F.linear(x, up)


def clamped(x):
    gate, value = x[..., ::2].clamp(max=1.5), x[..., 1::2].clamp(-1, 1)
    return (value + 1) * (gate * torch.sigmoid(1.702 * gate))


def by_hand(x):
    value, gate = x.split(x.shape[-1] // 2, -1)
    return value * 0.5 * gate * (1 + torch.erf(gate / math.sqrt(2)))


def upcast(x):
    gate, value = x.bfloat16().chunk(2, 0)
    return (F.silu(gate.float()).bfloat16() * value).float()


SPELLINGS = [
    reglu,
    clamped,
    by_hand,
    upcast,
    lambda x: torch.max(x[0], torch.tensor(0.0)) * x[1],
    lambda x: x[0] / (1 + torch.exp(-x[0] * x.detach()[2, 0, 0])) * x[1],
    lambda x: x[..., :5] * x[..., :5].sigmoid() * x[..., 5:],
    lambda x: F.glu(x, 1),
    lambda x: x[:, 3:].relu().square() * x[:, :3],
    lambda x: F.mish(x[0]) * x[1],
    lambda x: torch.where(x[0] > 0, x[0], 0.1 * x[0]) * x[1].detach(),
]


def test_snapshot():
    assert_expected_inline(
        rewritten(reglu, randn(4, 6)),
        """\
split_gate = fused.split_gate(x, 'relu(x0) * x1', 1, torch.float32)
return (split_gate,)""",
    )


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("program", SPELLINGS)
def test_spellings(program, dynamic, device):
    assert_replaced("gated", program, randn(4, 6, 10, device=device), dynamic=dynamic)


@pytest.mark.parametrize(
    "program",
    [
        lambda a, b: a * b,
        lambda a, b: a * a.sigmoid(),
        lambda a, b: a.relu() + b,
        lambda a, b: a.relu() * b[:1],
        lambda a, b: a.double().relu() * b.double(),
    ],
)
def test_near_misses(program):
    assert_left_alone("gated", None, program, randn(3, 5), randn(3, 5))


def test_a_side_that_is_overwritten_before_the_product():
    def program(x, value):
        gate = x + 1
        active = F.silu(gate.clone())
        gate.mul_(3)
        return active * value, gate

    assert_agrees(program, randn(3, 5), randn(3, 5))


def test_strides_are_eagers():
    x = randn(2, 8, 3, 3, grad=False).contiguous(memory_format=torch.channels_last)
    compiled = torch.compile(
        lambda x: F.glu(x, 1),
        backend="fused",
        options={"fused.policy": "always", "fused.downstream": "aot_eager"},
    )
    assert compiled(x).stride() == F.glu(x, 1).stride()


def test_a_size_that_stops_being_twice_the_half_recompiles():
    def program(x, half):
        return x[:, :half].relu() * x[:, half : 2 * half]

    compiled = torch.compile(
        program,
        backend="fused",
        dynamic=True,
        options={"fused.policy": "always", "fused.downstream": "aot_eager"},
    )
    for width, half in ((8, 4), (11, 4), (10, 5)):
        x = randn(3, width)
        torch.testing.assert_close(compiled(x, half), program(x, half))


def test_the_lacking_function_is_named():
    (match,) = explain(lambda a, b: F.celu(a) * b, randn(3, 5), randn(3, 5)).matches
    assert (match.replaced, match.reason) == (False, "formulas have no celu")


def test_a_log_sigmoid_gate(device):
    args = randn(3, 5, device=device), randn(3, 5, device=device)
    assert_replaced("gated", lambda a, b: F.logsigmoid(a) * b, *args)


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.projection = nn.Linear(16, 48)

    def forward(self, x):
        with torch.no_grad(), torch.autocast(x.device.type, torch.bfloat16):
            value, gate = self.projection(x).chunk(2, -1)
            return value * F.gelu(gate)


def under_autocast(x, gate, up):
    with torch.autocast(x.device.type, torch.bfloat16):
        return swiglu_layer(x, gate, up)


def with_one_side_under_no_grad(x, gate, up):
    with torch.no_grad():
        value = F.linear(x, up)
    return F.silu(F.linear(x, gate)) * value


def with_one_view_under_no_grad(x, gate, up):
    with torch.no_grad():
        view = x.view(x.shape)
    return F.silu(F.linear(view, gate)) * F.linear(x.view(x.shape), up)


@pytest.fixture
def _small_layers_pay(monkeypatch):
    monkeypatch.setattr(cost, "objection_in_inference", lambda *_: None)


@pytest.mark.usefixtures("_small_layers_pay")
class TestLayers:
    def test_snapshot(self):
        tensors = (randn(*shape, grad=False) for shape in ((2, 5, 8), (16, 8), (16, 8)))
        assert_expected_inline(
            rewritten(swiglu_layer, *tensors),
            """\
view = aten.view(x, [10, 8])
gated_linear = fused.gated_linear(view, gate, up, 'silu(x0) * x1', None, None, None)
reshape = gated_linear.reshape((2, 5, 16))
return (reshape,)""",
        )

    @pytest.mark.parametrize("dynamic", [False, True])
    def test_packed_with_bias_under_autocast(self, dynamic, device):
        report = assert_replaced(
            "gated", Packed().to(device), randn(3, 7, 16, device=device), dynamic=dynamic
        )
        assert report.matches[0].saved_bytes == 3 * 7 * 48 * 2

    @pytest.mark.parametrize(
        "program",
        [
            lambda x, g, u: F.silu(x @ g.T) * (x.flip(0) @ u.T),
            lambda x, g, u: (F.silu(wide := x @ g.T) * (x @ u.T), wide),
            lambda x, g, u: reglu((x @ g.T).T),
            lambda x, g, u: F.silu(torch.addmm(u[:, 0], x, g.T, beta=2)) * (x @ u.T),
        ],
    )
    def test_near_misses_keep_their_projections(self, program):
        report = assert_replaced("gated", program, *(randn(8, 8, grad=False) for _ in range(3)))
        assert report.matches[0].saved_bytes == 0

    @pytest.mark.parametrize("dynamic", [False, True])
    @pytest.mark.parametrize(
        ("program", "fused"),
        [
            (swiglu_layer, True),
            (lambda x, g, u: swiglu_layer(x.detach(), g, u), True),
            (lambda x, g, u: swiglu_layer(x, g.detach(), u.T.detach().T), True),
            (under_autocast, True),
            (lambda x, g, u: F.silu(x @ g.T) * (x @ u.T).detach(), False),
            (lambda x, g, u: F.silu(x.detach() @ g.T) * (x @ u.T), False),
            (with_one_side_under_no_grad, False),
            (with_one_view_under_no_grad, False),
            (lambda x, g, u: swiglu_layer(x, g, u) + x[..., :1], True),
            (lambda x, g, u: reglu(x @ torch.cat([g, u]).T), True),
        ],
    )
    def test_training(self, program, fused, dynamic, device):
        tensors = [randn(*shape, device=device) for shape in ((2, 5, 8), (16, 8), (16, 8))]
        assert_replaced("gated", program, *tensors, dynamic=dynamic)
        assert ("_gated_mlp" in rewritten(program, *tensors)) == fused

    @pytest.mark.parametrize("selective", [False, True])
    def test_a_selective_checkpoint_keeps_its_products(self, selective):
        saves = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
        options = {"use_reentrant": False} | ({"context_fn": saves} if selective else {})
        tensors = [randn(*shape) for shape in ((5, 8), (16, 8), (16, 8))]
        report = assert_replaced(
            "gated", lambda *xs: checkpoint(swiglu_layer, *xs, **options), *tensors
        )
        assert report.matches[0].shapes == ("5x16" if selective else "5x8, 32x8")


class TestPolicy:
    def test_a_large_gate_between_products_is_taken(self):
        report = on_fake_gpu(
            lambda x, w, v: reglu(x @ w) @ v,
            lambda: [torch.empty(s) for s in ((9000, 64), (64, 4000), (2000, 64))],
        )
        assert report.matches[0].replaced

    def test_a_gate_that_inductor_fuses_is_left(self):
        (match,) = on_fake_gpu(
            lambda x, y: reglu(x) + y, lambda: [torch.empty(9000, n) for n in (4000, 2000)]
        ).matches
        assert "Inductor fuses it with add at test_gated.py" in match.reason

    @pytest.mark.parametrize("trained", [False, True])
    def test_a_gate_that_inductor_writes_over_its_input_is_left(self, trained):
        (match,) = on_fake_gpu(
            lambda x, w, v: F.silu(x @ w) * (x @ v),
            lambda: [
                torch.empty(s, requires_grad=trained) for s in ((9000, 64), *[(64, 4000)] * 2)
            ],
        ).matches
        assert match.replaced if trained else "144.0 MB less memory" in match.reason

    def test_a_small_gate_is_left(self):
        (match,) = on_fake_gpu(lambda x: reglu(x @ x), lambda: [torch.empty(64, 64)]).matches
        assert "too small" in match.reason

    @pytest.mark.parametrize(
        ("arch", "rows", "fused"),
        [("sm_90a", 9000, True), ("sm_90a", 16, False), ("sm_80", 9000, False)],
    )
    def test_a_layer_is_fused_on_hopper_if_it_fills_the_card(self, arch, rows, fused):
        with assuming(arch):
            report = on_fake_gpu(
                swiglu_layer,
                lambda: [torch.empty(n, 640, dtype=torch.bfloat16) for n in (rows, 1984, 1984)],
            )
        assert bool(report.matches[0].saved_bytes) == fused
