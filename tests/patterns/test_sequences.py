"""Depthwise `conv1d` in users' code, and which of its neighbours are taken in."""

import re

import pytest
import torch
import torch.nn.functional as F

from support import (
    ALWAYS,
    QUICK,
    assert_left_alone,
    assert_replaced,
    on_fake_gpu,
    randn,
    replaced,
    rewritten,
)

B, L, C, K = 2, 21, 8, 4


def conv(x, taps, bias=None, **settings):
    return F.conv1d(x, taps, bias, groups=len(taps), **settings)


def causal(x, taps, bias=None):
    return conv(x, taps, bias, padding=K - 1)[..., : x.shape[-1]]


def padded_and_cut(x, z, taps, bias):
    return F.silu(causal(x.mT, taps, bias)).transpose(1, 2).contiguous().view(-1, C)


def padded_on_the_left(x, z, taps, bias):
    return F.gelu(conv(F.pad(x.permute(0, 2, 1), (K - 1, 0)), taps))


def cut_after_the_activation(x, z, taps, bias):
    return conv(x.mT, taps, bias, padding=K - 1).relu_()[:, :, 2 : -K + 1].mT


def the_same_length(x, z, taps, bias):
    return conv(x.mT, taps, bias, padding="same").view(len(x), -1)


def spelled_out_activation(x, z, taps, bias):
    y = causal(x.mT, taps, bias)
    return y * (1.702 * y).sigmoid()


def gated_on_both_sides(x, z, taps, bias):
    first, second, gate = (
        torch.cat([x, z, x.flip(1)], 2).matmul(bias.repeat(3).diag()).mT.chunk(3, 1)
    )
    return (gate * causal(first * second, taps)).mT.contiguous()


def gated_after_a_transposition(x, z, taps, bias):
    return causal(x.mT, taps).tanh().mT * F.silu(z)


def gated_by_its_input(x, z, taps, bias):
    return x * causal(x.sigmoid().mT, taps, bias).mT


def after_a_glu(x, z, taps, bias):
    wide = F.conv1d(x.mT, z[0, : 2 * C, :, None])
    return conv(F.glu(wide, 1), taps, padding=2).tanh()


def two_in_a_row(x, z, taps, bias):
    return causal(F.silu(causal(x.mT, taps)), taps.flip(0), bias).tanh()


def each_the_others_gate(x, z, taps, bias):
    return F.silu(causal(x.mT, taps)) * causal(z.mT, taps.flip(0), bias)


WHOLE = [
    padded_and_cut, padded_on_the_left, cut_after_the_activation, the_same_length,
    spelled_out_activation, gated_on_both_sides, gated_after_a_transposition, gated_by_its_input,
    after_a_glu, two_in_a_row, each_the_others_gate,
]  # fmt: skip


def with_a_residual(x, z, taps, bias):
    return x + F.silu(causal((x + z).mT, taps)).mT


def with_a_mask(x, z, taps, bias):
    return causal((x * (z[..., :1] > 0)).mT, taps) * (z.mT > 0)


def needed_twice(x, z, taps, bias):
    signal = x.tanh().mT
    y = causal(signal, taps)
    return y.relu(), y, signal


def with_detached_parts(x, z, taps, bias):
    y = causal((x * z.detach()).mT, taps.detach(), bias)
    with torch.no_grad():
        gate = z.mT.sigmoid()
    return y * y.detach() * gate


def without_a_gradient(x, z, taps, bias):
    with torch.no_grad():
        y = causal((x * z).mT, taps).relu()
    return y * z.mT


def overwritten_afterwards(x, z, taps, bias):
    signal = x * 2
    y = F.silu(conv(F.pad(signal.mT, (K - 1, 0)), taps))
    signal.add_(1)
    return y, signal


def other_slices(x, z, taps, bias):
    return causal(x.mT, taps)[:, :3].relu(), causal(z.mT, taps)[..., ::2].relu()


def one_sequence(x, z, taps, bias):
    return F.silu(causal(x[0].T, taps, bias)), (causal(x[:1].mT, taps) * z.mT).tanh()


def other_paddings(x, z, taps, bias):
    signals = F.pad(x.mT, (2, 1), "reflect"), F.pad(z.mT, (3, 0), value=1.0), F.pad(x.mT, (5, -2))
    return [conv(signal, taps) for signal in signals]


def a_slice_and_its_copy(x, z, taps, bias):
    y = causal(x.mT, taps)
    return y, y.contiguous().relu_()


def written_in_a_slice(x, z, taps, bias):
    return F.silu(causal(F.pad(x.mT, ()), taps), inplace=True)


def in_halves(x, z, taps, bias):
    first, second = torch.matmul(x, z[0, : 2 * C].T).split(C, 2)
    return causal((second * first.sigmoid()).mT, taps).tanh() * z.mT


def in_overlapping_slices(x, z, taps, bias):
    whole = torch.matmul(x, z[0, : 2 * C].T).mT
    return causal(whole[:, :C] * whole[:, 3 : 3 + C], taps).tanh()


def under_autocast(x, z, taps, bias):
    with torch.autocast(x.device.type, torch.bfloat16):
        return F.silu(causal(x.mT, taps, bias))


IN_PART = [
    with_a_residual, with_a_mask, needed_twice, with_detached_parts, without_a_gradient,
    overwritten_afterwards, other_slices, one_sequence, other_paddings, under_autocast,
    a_slice_and_its_copy, written_in_a_slice, in_halves, in_overlapping_slices,
]  # fmt: skip


def arguments(device="cpu"):
    return [randn(*shape, device=device) for shape in ((B, L, C), (B, L, C), (C, 1, K), (C,))]


@pytest.mark.parametrize("program", [*WHOLE, *IN_PART])
def test_filters(program, device):
    assert_replaced("conv", program, *arguments(device))


@pytest.mark.parametrize("program", WHOLE)
def test_the_neighbours_are_taken_in(program):
    code = re.sub(r"'[^']*'", "", rewritten(program, *arguments()))
    assert "fused._filter_sequences" in code
    assert not re.search(r"groups|silu|gelu|relu|tanh|sigmoid|glu|pad| \* ", code), code


@pytest.mark.parametrize(
    ("program", "parts"),
    [(gated_on_both_sides, "[0, 1, 2])"), (in_halves, "[1, 0])"), (in_overlapping_slices, "[])")],
)
def test_the_parts_of_one_tensor_get_their_gradient_in_one_piece(program, parts):
    assert f"True, {parts}" in rewritten(program, *arguments())


def test_a_gate_that_follows_does_not_bring_the_layer_back():
    def program(x, z, taps, bias):
        return F.silu(causal(x.mT, taps)) * (x + z).mT

    assert "groups" not in rewritten(program, *arguments())


@pytest.mark.parametrize("program", [*WHOLE, other_slices, in_halves])
def test_filters_with_symbolic_sizes(program):
    assert_replaced("conv", program, *arguments(), dynamic=True)


@pytest.mark.parametrize("program", [padded_and_cut, gated_on_both_sides])
def test_filters_through_inductor(program, device):
    assert_replaced("conv", program, *arguments(device), options=ALWAYS)


def test_one_graph_serves_every_length():
    compiled = torch.compile(
        padded_and_cut, backend="fused", options=ALWAYS | {"fused.downstream": "aot_eager"}
    )
    _, z, taps, bias = arguments()
    for number, length in enumerate((20, 30, 41, 9)):
        x = randn(B, length, C)
        with torch.compiler.set_stance("fail_on_recompile" if number > 1 else "default"):
            got = compiled(x, z, taps, bias)
        torch.testing.assert_close(got, padded_and_cut(x, z, taps, bias))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("taps", "settings"),
    [(3, dict(stride=2, padding=1)), (5, dict(dilation=8, padding=16)), (75, dict(padding=37))],
)
def test_strides_dilations_and_long_filters(taps, settings, dynamic, device):
    def program(x, taps, bias):
        return F.silu(F.conv1d(F.glu(x, 1), taps, bias, groups=C, **settings))

    given = (randn(*shape, device=device) for shape in ((B, 2 * C, 50), (C, 1, taps), (C,)))
    assert_replaced("conv", program, *given, dynamic=dynamic)


@pytest.mark.parametrize(
    ("reason", "filters", "settings"),
    [
        ("one filter for each channel", (C, C, 3), {}),
        ("one filter for each channel", (2 * C, 1, 3), dict(groups=C)),
        ("264 taps", (C, 1, 265), dict(groups=C, padding=120)),
    ],
)
def test_other_layers_stay_with_cudnn(reason, filters, settings):
    def program(x, taps):
        return F.conv1d(x, taps, **settings)

    assert_left_alone("conv", reason, program, randn(B, C, 50), randn(*filters))


@pytest.mark.parametrize(
    ("shape", "pays"),
    [
        ((8, 4096, 2048), True),
        ((1, 128, 256), False),
        ((4096, 4, 8192), False),
        ((64, 2**17, 2), False),
    ],
)
def test_the_default_policy(shape, pays):
    def inputs():
        return torch.empty(shape, requires_grad=True), torch.empty(shape[2], 1, K)

    report = on_fake_gpu(lambda x, taps: F.silu(causal(x.mT, taps)), inputs)
    assert bool(replaced(report)) == pays, str(report)


def test_a_write_to_a_slice_that_is_whole_only_in_the_first_call():
    def program(x, taps):
        return F.conv1d(x, taps, padding=2, groups=4)[..., :8].relu_()

    compiled = torch.compile(program, backend="fused", options=QUICK, dynamic=True)
    for length in (6, 9):
        args = torch.randn(2, 4, length), torch.randn(4, 1, 3)
        torch.testing.assert_close(compiled(*args), program(*args), check_stride=True)


# Dynamo knows the value of the first in the call that it compiles, but does not guard against 0.
@pytest.mark.parametrize("read", [torch.Tensor.item, lambda n: n.max().item()], ids=["item", "max"])
@pytest.mark.parametrize(
    "layer",
    [
        lambda x, taps, n: F.silu(conv(x, taps, padding=K - 1)[..., :n]),
        lambda x, taps, n: conv(F.pad(x[..., :n], (K, 0)), taps),
        lambda x, taps, n: F.conv2d(F.pad(x[:, :, None, :n], (K, 0)), taps[:, None], groups=C),
    ],
    ids=["result", "input", "2-D input"],
)
def test_a_slice_whose_length_depends_on_data_may_be_empty(layer, read, device):
    """The ops refuse an empty input, which only Inductor's code checks at run time."""

    def program(x, taps, length):
        return layer(x, taps, read(length))

    torch.compiler.reset()
    compiled = torch.compile(program, backend="fused", options=ALWAYS, fullgraph=True)
    x, taps = torch.randn(B, C, L, device=device), torch.randn(C, 1, K, device=device)
    for length in torch.tensor([5, 0]):
        torch.testing.assert_close(compiled(x, taps, length), program(x, taps, length))
