"""Whole gated MLPs in training: what is found, what is stored, and who may overwrite it."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

from fused_backend._observers import listening
from fused_backend.ops._target import assuming
from fused_backend.ops.gated import layer_gradient

from support import (
    ALWAYS,
    QUICK,
    assert_agrees,
    assert_near,
    explain,
    on_fake_gpu,
    outcome,
    overwrites_by,
    randn,
    rewritten,
    widened,
)

ROWS, DEPTH, WIDTH, RANK = 30, 16, 40, 8


def gates(x, gate, up):
    return F.silu(F.linear(x, gate)) * F.linear(x, up)


def mlp(x, gate, up, down, *_):
    return F.linear(gates(x, gate, up), down)


def lora(x, weight, reduce, expand, scale=2.0):
    result = F.linear(x, weight)
    return result + F.linear(F.linear(widened(x).to(x.dtype), reduce), expand) * scale


def adapted(x, gate, up, down, reduce, expand, scale=2.0):
    first, second = (lora(x, w.detach(), reduce, expand, scale) for w in (gate, up))
    return lora(F.silu(first) * second, down.detach(), expand.T, reduce.T, scale)


def packed(x, gate, up, down, *_):
    value, first = F.linear(x, torch.cat([gate, up]), gate[:, :2].flatten()).chunk(2, -1)
    return F.linear(value * F.gelu(first), down, down[:, 0])


def under_autocast(program, x, *weights):
    with torch.autocast(x.device.type, torch.bfloat16):
        return program(x, *weights)


def untracked_weight(x, gate, up, down, *_):
    with torch.no_grad():
        gate = gate.T
    return F.linear(F.silu(x @ gate) * (x @ up.T), down)


def in_place(x, gate, up, down, reduce, expand):
    first = F.linear(x, gate)
    first += F.linear(F.linear(x, reduce), expand)
    result = F.linear(F.silu(first) * F.linear(x, up), down)
    result += x
    return result


def inputs(device="cpu", dtype=torch.float32):
    shapes = (WIDTH, DEPTH), (WIDTH, DEPTH), (DEPTH, WIDTH), (RANK, DEPTH), (WIDTH, RANK)
    weights = ((randn(*s, grad=False) * s[1] ** -0.5).to(device, dtype) for s in shapes)
    return [
        randn(2, ROWS // 2, DEPTH, dtype=dtype, device=device),
        *(w.requires_grad_() for w in weights),
    ]


def takes_down_projection(report):
    return any(match.replaced and match.saved_bytes for match in report.matches)


def test_snapshot():
    assert_expected_inline(
        rewritten(mlp, *inputs()[:4]),
        """\
view = aten.view(x, [30, 16])
_gated_mlp = fused._gated_mlp(view, gate, up, 'silu(x0) * x1', None, None, None, None, None, None, None, down, None, None, 0.0, 0.0)
getitem = _gated_mlp[0]
_unsafe_view = aten._unsafe_view(getitem, [2, 15, 16])
return (_unsafe_view,)""",
    )


WHOLE = {
    "plain": mlp,
    "packed, with biases": packed,
    "adapters": adapted,
    "a small adapter": partial(adapted, scale=0.3),
    "in place": in_place,
    "autocast": partial(under_autocast, mlp),
    "adapters under autocast": partial(under_autocast, adapted),
    "a frozen input and gate": lambda x, g, u, d, *_: mlp(x.detach(), g.detach(), u, d),
    "weights under no_grad": untracked_weight,
    "tied weights": lambda x, g, u, d, *_: mlp(x, g, g, g.T),
    "a stack": lambda x, *w: mlp(x + mlp(x, *w), *w),
    "the same twice": lambda *xs: (mlp(*xs), 2 * mlp(*xs)),
    "a checkpoint": lambda *xs: checkpoint(mlp, *xs[:4], use_reentrant=False),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", WHOLE)
def test_whole_layers(name, dynamic, device):
    report = assert_agrees(WHOLE[name], *inputs(device), fullgraph=True, dynamic=dynamic)
    assert takes_down_projection(report), str(report)


def without_gradient_in_down(x, gate, up, down, *_):
    hidden = gates(x, gate, up)
    with torch.no_grad():
        view = hidden.view(hidden.shape)
    return F.linear(view, down)


def overwritten_gates(x, gate, up, down, *_):
    hidden = gates(x, gate, up)
    hidden[0] *= 2
    return F.linear(hidden, down)


@pytest.mark.parametrize(
    "program",
    [
        lambda x, g, u, d, *_: (F.linear(h := gates(x, g, u), d), h),
        lambda x, g, u, d, *_: F.linear(h := gates(x, g, u), d) + h[..., :DEPTH],
        lambda x, g, u, d, *_: (h := gates(x[0], g, u)) @ h.T,
        lambda x, g, u, d, *_: x[0].T @ gates(x[0], g, u),
        lambda x, g, u, d, *_: gates(x, g, u).view(-1, WIDTH // 2) @ d[:, ::2].T,
        lambda x, g, u, d, *_: torch.addmm(d[:, 0], gates(x[0], g, u), d.T, alpha=2),
        lambda x, g, u, d, *_: F.linear(F.silu(2 * (x @ g.T) + x @ u.T) * (x @ u.T), d),
        lambda x, g, u, d, a, b: F.linear(
            F.silu(x @ g.T + (x @ a.T @ b.T).detach()) * (x @ u.T), d
        ),
        lambda x, g, u, d, a, b: F.linear(F.silu(x @ g.T + x[:1] @ a.T @ b.T) * (x @ u.T), d),
        lambda x, g, u, d, a, b: F.linear(
            F.silu((x @ g.T).add(x @ a.T @ b.T, alpha=2)) * (x @ u.T), d
        ),
        without_gradient_in_down,
        overwritten_gates,
    ],
)
def test_near_misses_keep_their_down_projection(program):
    assert not takes_down_projection(assert_agrees(program, *inputs()))


@pytest.mark.parametrize(("scale", "is_taken"), [(2.0, True), (2**-6, False)])
def test_a_small_factor_stays_before_the_sums_of_float16(scale, is_taken):
    """Behind them, a gradient under a loss scale would overflow where eager's does not."""
    assert (
        takes_down_projection(
            assert_agrees(partial(adapted, scale=scale), *inputs(dtype=torch.float16))
        )
        == is_taken
    )


def test_a_factor_that_takes_its_weight_to_the_end_of_float16():
    def program(x, gate, up, down, reduced, expand):
        first = F.linear(x, gate) + F.linear(reduced, expand) * 2.0
        return F.linear(F.silu(first) * F.linear(x, up), down)

    *given, _, expand = inputs(dtype=torch.float16)
    reduced = randn(2, ROWS // 2, RANK, grad=False, dtype=torch.float16) * 2**-14
    assert takes_down_projection(
        assert_agrees(program, *given, reduced, expand.detach().sign() * 32752)
    )


def with_dropouts(x, gate, up, down, reduce, expand, rates):
    hidden = F.dropout(gates(x, gate, up), rates[0])
    if not rates[1]:
        return F.linear(hidden, down)
    result = F.linear(hidden, down.detach())
    return result + F.linear(F.linear(F.dropout(hidden, rates[1]), expand.T), reduce.T)


@pytest.mark.parametrize("rates", [(0.25, 0.0), (0.0, 0.25), (0.25, 0.5)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dropout_draws_eagers_numbers_once(dtype, rates, device):
    def program(*xs):
        return with_dropouts(*xs, rates), torch.rand(3, device=device)

    def seeded(call):
        return lambda *xs: (torch.manual_seed(1), call(*xs))[1]

    given = inputs(device, dtype)
    torch.compiler.reset()
    with listening() as report:
        got, _ = outcome(seeded(torch.compile(program, backend="fused", options=QUICK)), given)
    assert takes_down_projection(report)
    for ours, theirs in zip(got, outcome(seeded(program), given)[0], strict=True):
        assert (ours.float() - theirs.float()).norm() <= 4 * torch.finfo(
            dtype
        ).eps * theirs.float().norm()


def test_an_adapters_dropout_beside_a_trained_down_weight():
    """Their gradients would need the gates under two masks."""

    def program(x, gate, up, down, reduce, expand):
        hidden = gates(x, gate, up)
        return F.linear(hidden, down) + F.dropout(hidden, 0.25) @ expand @ reduce

    assert not takes_down_projection(explain(program, *inputs()))


@pytest.mark.parametrize(
    ("reason", "program"),
    [
        ("also returned", lambda x, g, u, *_: (F.silu(y := x @ g.T) * (x @ u.T), y)),
        ("needs Hopper", lambda x, g, u, *_: gates(x.detach(), g.detach(), u.detach())),
    ],
)
def test_a_layer_that_is_passed_over_has_its_reason(reason, program):
    (match,) = explain(program, *inputs()).matches
    assert "its projections stay with Inductor" in match.outcome and reason in match.outcome


class TestUnderInductor:
    @pytest.fixture
    def overwrites(self, monkeypatch):
        return overwrites_by(layer_gradient.backward, monkeypatch)

    @pytest.mark.parametrize(
        ("name", "wanted"),
        [
            ("a stack", [True, True]),
            ("a checkpoint", [True]),
            ("adapters", [True]),
            ("the same twice", []),
        ],
    )
    def test_backward_overwrites_what_it_alone_reads(self, name, wanted, overwrites, device):
        assert_agrees(WHOLE[name], *inputs(device, torch.bfloat16), options=ALWAYS, fullgraph=True)
        assert overwrites == wanted

    def test_recomputed_projections_are_freed_layer_by_layer(self, monkeypatch, device):
        original, seen, still_held = layer_gradient.backward.overwriting, [], []

        def noted(sides, *others):
            still_held.append(sum(not x.expired() for x in seen))
            seen.append(StorageWeakRef(sides.untyped_storage()))
            return original(sides, *others)

        def layers(x, *weights):
            for _ in range(4):
                x = x + checkpoint(mlp, x, *weights, use_reentrant=False) / 8
            return x

        monkeypatch.setattr(layer_gradient.backward, "overwriting", noted)
        assert_agrees(layers, *inputs(device)[:4], options=ALWAYS, fullgraph=True)
        assert still_held == [0] * 4

    def test_a_layer_that_is_the_whole_graph(self, overwrites, device):
        x, gate, up, *_ = inputs(device)
        assert_agrees(gates, x[0], gate, up, options=ALWAYS)
        assert overwrites == [True]

    @torch._functorch.config.patch(enable_autograd_cache=False)
    def test_a_retained_graph_after_a_compilation_that_could_overwrite(self, overwrites, device):
        """Inductor's cache gives the second compilation the code of the first."""
        given = inputs(device)[:4]
        wanted = [
            torch.autograd.grad(mlp(*xs).sum(), given)
            for xs in (given, [x.double() for x in given])
        ]
        for retains in ([False], [True, True, False]):
            torch.compiler.reset()
            loss = torch.compile(mlp, backend="fused", options=ALWAYS)(*given).sum()
            for retain in retains:
                assert_near(torch.autograd.grad(loss, given, retain_graph=retain), *wanted)
        assert overwrites == [True, False, False, True]

    @pytest.mark.parametrize("around", ["hooks", "checkpoint", "reentrant checkpoint"])
    def test_around_the_compiled_layer(self, around, device):
        torch.compiler.reset()
        compiled, stored = torch.compile(mlp, backend="fused", options=ALWAYS), []

        def program(*xs):
            if around != "hooks":
                return checkpoint(compiled, *xs, use_reentrant=around != "checkpoint")
            with torch.autograd.graph.saved_tensors_hooks(
                lambda x: stored.append(x) or x, lambda x: x
            ):
                return compiled(*xs)

        def gradients(call, dtype=torch.float32):
            torch.manual_seed(0)
            call(*(given := inputs(device, dtype)[:4])).square().sum().backward()
            return [x.grad for x in given]

        assert_near(
            gradients(program), gradients(mlp), [x.float() for x in gradients(mlp, torch.float64)]
        )
        large = [x.numel() for x in stored if x.numel() >= ROWS * WIDTH]
        assert large == ([2 * ROWS * WIDTH] if around == "hooks" else [])


@pytest.mark.parametrize("program", [gates, mlp, adapted])
def test_no_copy_of_a_weight_is_stored(program):
    torch.compiler.reset()
    given, stored = inputs()[: 3 if program is gates else None], {}
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: stored.setdefault(x.untyped_storage().data_ptr(), x), lambda x: x
    ):
        torch.compile(program, backend="fused", options=ALWAYS)(*given)
    made = stored.keys() - {x.untyped_storage().data_ptr() for x in given}
    sizes = [stored[x].numel() for x in made]
    assert [size for size in sizes if size >= WIDTH * DEPTH] == [2 * ROWS * WIDTH]


class TestPolicy:
    @staticmethod
    def is_taken(arch, layers, rows=12000, trains_down=True, wrap=lambda f, *xs: f(*xs)):
        def stack(x, *weights):
            for _ in range(layers):
                x = x + wrap(mlp, x, *weights)
            return x

        def make():
            shapes = (rows, 1024), (4096, 1024), (4096, 1024), (1024, 4096)
            trained = True, True, True, trains_down
            return [
                torch.empty(s, dtype=torch.bfloat16, requires_grad=t)
                for s, t in zip(shapes, trained, strict=True)
            ]

        with assuming(arch):
            matches = on_fake_gpu(stack, make).matches
        assert len(matches) == layers
        return all("both projections" in match.remainder for match in matches)

    def test_hopper_takes_a_layer_for_its_speed(self):
        assert self.is_taken("sm_90a", 1) and self.is_taken("sm_90a", 1, trains_down=False)
        assert not self.is_taken("sm_90a", 1, rows=600)

    def test_other_gpus_take_layers_that_together_store_much_less(self):
        assert self.is_taken("sm_80", 3) and not self.is_taken("sm_80", 1)

    def test_a_checkpoint_stores_nothing_anyway(self):
        assert self.is_taken("sm_80", 1, rows=40000)
        assert not self.is_taken(
            "sm_80", 1, rows=40000, wrap=partial(checkpoint, use_reentrant=False)
        )


def test_a_down_projection_that_is_the_head_of_a_loss():
    def program(x, gate, up, head, labels):
        return F.cross_entropy(mlp(x, gate, up, head), labels)

    weights = randn(WIDTH, DEPTH), randn(WIDTH, DEPTH), randn(90, WIDTH)
    report = assert_agrees(program, randn(ROWS, DEPTH), *weights, torch.arange(ROWS))
    assert {match.family for match in report.matches if match.replaced} == {"gated", "contrastive"}


def test_an_adapter_whose_product_is_detached_gets_no_gradient():
    def program(x, gate, up, down, reduce):
        hidden = gates(x, gate, up)
        return F.linear(hidden, down), F.linear(hidden, reduce).detach()

    weights = randn(WIDTH, DEPTH), randn(WIDTH, DEPTH), randn(DEPTH, WIDTH), randn(RANK, WIDTH)
    assert_agrees(program, randn(ROWS, DEPTH), *weights)
