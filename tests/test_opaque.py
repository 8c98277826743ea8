"""What analysis cannot read costs only the matches that it touches."""

import pytest
import torch
import torch.nn.functional as F
from torch._higher_order_ops import associative_scan, while_loop
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.testing._internal.two_tensor import TwoTensor

from fused_backend._cli.programs import reglu

from support import ALWAYS, QUICK, assert_agrees, explain, ops_that_run, randn, replaced

both_downstreams = pytest.mark.parametrize(
    "options", [QUICK, ALWAYS], ids=["aot_eager", "inductor"]
)


def loss(x, weight):
    """With `.T`, torch 2.11 gives a subgraph two aliased inputs, and rejects it."""
    return F.cross_entropy(x @ weight.t(), torch.arange(len(x), device=x.device))


@pytest.mark.parametrize(
    "between",
    [
        lambda x: associative_scan(torch.add, x, 0, combine_mode="generic"),
        lambda x: torch.vmap(torch.sin)(x),
        lambda x: torch.func.grad(lambda y: y.sin().sum())(x),
        lambda x: x + torch.func.jvp(torch.sin, (x.detach(),), (x.detach(),))[1],
    ],
    ids=["scan", "vmap", "grad", "jvp"],
)
def test_matches_before_and_after_a_transform(between):
    report = assert_agrees(lambda x, w: loss(between(reglu(x)), w), randn(6, 16), randn(9, 8))
    assert replaced(report) == ["gated", "contrastive"]
    assert "Nothing is replaced in a torch.func transform" in str(report)


def test_a_write_inside_a_transform_reaches_the_plain_tensor():
    def program(a, b):
        z = a @ b.T
        torch.vmap(lambda row: row.mul_(2))(b)
        return z.logsumexp(1), (a @ b.T).logsumexp(1)

    assert len(replaced(assert_agrees(program, *(randn(6, 8, grad=False) for _ in range(2))))) == 2


def test_matches_beside_a_tensor_subclass():
    def program(x, weight, pair):
        return loss(x, weight), reglu(pair)

    args = randn(6, 8), randn(9, 8), TwoTensor(torch.randn(3, 4), torch.randn(3, 4))
    report = explain(program, *args)
    assert replaced(report) == ["contrastive"] and "ops on a TwoTensor" in str(report)
    torch.compiler.reset()
    got, pair = torch.compile(program, backend="fused", options=QUICK)(*args)
    torch.testing.assert_close((got, pair.b), (loss(*args[:2]), reglu(args[2].b)))


@both_downstreams
def test_the_result_of_a_collective_is_an_operand(options, device):
    x, gathered = randn(6, 8, device=device), randn(9, 8, grad=False, device=device)
    torch.compiler.reset()
    compiled = torch.compile(loss, backend="fused", options=options)
    got, wanted = compiled(x, AsyncCollectiveTensor(gathered)), loss(x, gathered)
    torch.testing.assert_close(*((y, torch.autograd.grad(y, x)) for y in (got, wanted)))
    assert ops_that_run(lambda: compiled(x, AsyncCollectiveTensor(gathered)))


@both_downstreams
def test_the_body_of_a_nested_region(options, device):
    layer = torch.compiler.nested_compile_region(lambda x, w: reglu(x @ w) + loss(x, w.t() / 2))
    args = (
        randn(6, 8, device=device),
        (randn(8, 16, grad=False, device=device) / 3).requires_grad_(),
    )
    report = assert_agrees(lambda x, w: layer(layer(x, w), w), *args, options=options)
    assert sorted(replaced(report)) == ["contrastive", "gated"]


@both_downstreams
@pytest.mark.parametrize("sign", [1, -1])
def test_the_branches_of_a_cond(sign, options, device):
    def program(x, w, flag):
        return torch.cond(flag > 0, loss, lambda x, w: (F.silu(x) * w).sum(), (x, w))

    args = randn(6, 8, device=device), randn(6, 8, device=device), torch.tensor(sign, device=device)
    assert replaced(assert_agrees(program, *args, options=options)) == ["contrastive", "gated"]


def test_another_body_gets_a_note():
    def program(x):
        return while_loop(
            lambda i, x: i < 2, lambda i, x: (i + 1, F.silu(x) * x.T), (torch.tensor(0), x)
        )

    (note,) = explain(program, randn(4, 4, grad=False)).notes
    assert note.startswith("Nothing is replaced in the body of while_loop at test_opaque.py")


def test_no_match_reaches_across_a_switch_of_streams(device):
    side = torch.Stream(device)

    def program(a, b):
        active = F.silu(a)
        if device == "cuda":
            side.wait_stream(torch.accelerator.current_stream())
        with side:
            across, inside = active * b, reglu(b)
        return across, inside

    (match,) = explain(program, randn(4, 8, device=device), randn(4, 8, device=device)).matches
    assert match.replaced and match.source.startswith("programs.py")
