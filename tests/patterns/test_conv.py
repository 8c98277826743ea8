import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._inductor.utils import run_and_get_code

from fused_backend.patterns.conv import cost

from support import (
    ALWAYS,
    QUICK,
    assert_left_alone,
    assert_replaced,
    error,
    on_fake_gpu,
    randn,
    rewritten,
)

BF16 = torch.bfloat16


def frozen(*shapes):
    return [randn(*shape, grad=False) for shape in shapes]


def norm(channels, **options):
    layer = nn.BatchNorm2d(channels, **options)
    for tensor in (layer.running_mean, layer.running_var, *layer.parameters()):
        tensor.data.uniform_(0.5, 1.5)
    return layer


def inference(*layers):
    return nn.Sequential(*layers).eval().requires_grad_(False)


def last_line(program, *args):
    """What the rewritten graph computes last."""
    assert_replaced("conv", program, *args)
    return rewritten(program, *args).splitlines()[-2]


@pytest.mark.parametrize(
    ("activation", "formula"),
    [
        (F.relu, "relu(x0)"),
        (torch.relu_, "relu(x0)"),
        (F.relu6, "hardtanh(x0, 0, 6)"),
        (lambda y: F.leaky_relu(y, -0.5), "leaky_relu(x0, -0.5)"),
        (lambda y: y * y.sigmoid(), "x0 * sigmoid(x0)"),
        (lambda y: torch.where(y > 0, y, torch.zeros_like(y)), "where(gt(x0, 0), x0, 0)"),
        (F.hardswish, "hardswish(x0)"),
        (F.hardsigmoid, "hardsigmoid(x0)"),
    ],
)
def test_takes_in_the_activation(activation, formula):
    line = last_line(lambda x, w: activation(F.conv2d(x, w)), *frozen((2, 3, 9, 9), (4, 3, 3, 3)))
    assert "fused.conv2d" in line and formula in line


@pytest.mark.parametrize("affines", [[True], [False], [False, True]], ids=str)
def test_takes_in_one_frozen_batch_norm(affines, device):
    norms = (norm(4, affine=affine, eps=0.3) for affine in affines)
    model = inference(nn.Conv2d(3, 4, 3), *norms, nn.SiLU(inplace=True)).to(device)
    x = randn(2, 3, 9, 9, grad=False, device=device)
    assert rewritten(model, x).count("batch_norm(") == len(affines) - 1
    assert ("fused.conv2d" in last_line(model, x)) == (len(affines) == 1)
    assert_replaced("conv", model, x, dynamic=True)


def test_under_autocast_only_images_and_filters_take_a_launch(device):
    model = inference(
        *(nn.Conv2d(3, 80, 3), nn.ReLU(), nn.Conv2d(80, 8, 1, bias=False), norm(8), nn.ReLU()),
        *(nn.Conv2d(8, 8, 3, groups=8, bias=False), norm(8)),
    ).to(device)
    program = torch.autocast(device, BF16)(lambda x: model(x))
    x = randn(2, 3, 9, 9, grad=False, device=device)
    got = torch.compile(program, backend="fused", options=ALWAYS)(x)
    assert error(got, model(x)) < 2e-2
    code = rewritten(program, x)
    assert "rsqrt" not in code and not re.search(r"_to_copy\(\w*bias", code)


@pytest.mark.parametrize(
    ("line", "is_taken"),
    [
        (lambda y, v: y * v.view(1, -1, 1, 1) + v[:, None, None], True),
        (lambda y, v: v.view(-1, 1, 1) * torch.sub(y, v.view(-1, 1, 1), alpha=3), True),
        (lambda y, v: v.view(-1, 1, 1) - y, False),
        (lambda y, v: torch.add(v.view(-1, 1, 1), y, alpha=2), False),
        (lambda y, v: y + v, False),
        (lambda y, v: y + v.view(-1, 1), False),
        (lambda y, v: y * v.view(-1, 1, 1, 1), False),
    ],
)
def test_takes_in_only_vectors_over_the_channels(line, is_taken):
    tensors = frozen((4, 3, 6, 6), (4, 3, 3, 3), (4,))
    assert (
        "fused.conv2d" in last_line(lambda x, w, v: line(F.conv2d(x, w), v).relu(), *tensors)
    ) == is_taken


@pytest.mark.parametrize(
    ("mode", "sides", "own", "is_taken"),
    [
        ("reflect", (2, 1, 0, 3), 0, True),
        ("replicate", (1, 1, 2, 2), 0, True),
        ("constant", (0, 1, 0, 1), 1, True),
        ("constant", (2, 1), 0, True),
        ("reflect", (1, 1, 1, 1), 1, False),
        ("constant", (-1, 1, 1, 1), 0, False),
        ("circular", (1, 1, 1, 1), 0, False),
    ],
)
def test_takes_in_padding(mode, sides, own, is_taken):
    def program(x, w):
        return F.conv2d(F.pad(x, sides, mode), w, padding=own)

    assert (
        "fused.conv2d(x," in last_line(program, *frozen((2, 3, 9, 8), (4, 3, 3, 3)))
    ) == is_taken


def test_a_view_that_changes_nothing_hides_no_padding():
    def program(x, w):
        padded = F.pad(x, (1, 1, 1, 1), "reflect")
        return F.conv2d(padded.view(-1, len(w), *padded.shape[2:]), w, groups=len(w))

    assert "fused.conv2d(x," in last_line(program, *frozen((2, 3, 9, 8), (3, 1, 3, 3)))


def test_a_trained_dilated_layer_pays_where_a_plain_one_is_too_small():
    def inputs():
        images = torch.empty(32, 64, 64, 512, dtype=torch.bfloat16).permute(0, 3, 1, 2)
        return images.requires_grad_(), images.new_empty(512, 1, 3, 3)

    def pays(rate):
        report = on_fake_gpu(lambda x, w: F.conv2d(x, w, None, 1, rate, rate, 512), inputs)
        return report.matches[0].replaced

    assert pays(6) and not pays(1)


def test_dilated_filters_in_a_row_stay_two_passes():
    def program(x, row, column):
        return F.conv2d(F.conv2d(x, row, dilation=2, groups=3), column, groups=3)

    assert "separable" not in last_line(program, *frozen((2, 3, 9, 8), (3, 1, 1, 3), (3, 1, 3, 1)))


def test_leaves_padding_with_other_values():
    line = last_line(
        lambda x, w: F.conv2d(F.pad(x, (1,) * 4, value=2), w), *frozen((2, 3, 9, 8), (4, 3, 3, 3))
    )
    assert "fused.conv2d(pad," in line


def test_a_stage_ends_at_what_is_needed_elsewhere():
    def program(x, w):
        y = F.conv2d(x, w).relu()
        return y, y.tanh()

    assert "tanh" in last_line(program, *frozen((2, 3, 9, 9), (4, 3, 3, 3)))


def test_operands_that_are_overwritten_before_the_stage_ends():
    def program(x, w, v):
        y = F.conv2d(x, w) * v.view(-1, 1, 1)
        x.add_(1), v.mul_(2)
        return y.relu()

    assert_replaced("conv", program, *frozen((2, 3, 9, 9), (4, 3, 3, 3), (4,)))


@pytest.mark.parametrize("training", [True, False])
def test_no_stage_hides_what_gradients_or_statistics_need(training):
    model = nn.Sequential(nn.Conv2d(3, 4, 3, bias=False), norm(4), nn.Tanh()).train(training)
    model[0].requires_grad_(False)
    assert_replaced("conv", model, *frozen((2, 3, 9, 9)))
    assert "batch_norm" in rewritten(model, *frozen((2, 3, 9, 9)))


@pytest.mark.parametrize("bias", [True, False])
def test_a_depthwise_layer_takes_the_stage_of_the_layer_before(bias, device):
    depthwise = nn.Conv2d(6, 6, 3, padding=1, groups=6)
    model = inference(
        nn.Conv2d(80, 6, 1, bias=bias), norm(6), nn.SiLU(inplace=True), depthwise, nn.ReLU()
    )
    line = last_line(model.to(device), randn(2, 80, 7, 7, grad=False, device=device))
    assert "relu(x0)" in line and "silu(x0)" in line


def test_autocast():
    model = inference(nn.Conv2d(3, 4, 3), norm(4), nn.ReLU())
    program = torch.autocast("cpu", BF16)(lambda x: model(x.float()))
    assert_replaced("conv", program, *frozen((2, 3, 9, 9)))
    assert "relu(x0)" in rewritten(program, *frozen((2, 3, 9, 9)))


def test_a_bias_that_the_program_rounds_stays_rounded():
    def program(x, w, bias):
        return F.conv2d(x, w, bias.bfloat16())

    tensors = torch.full((1, 1, 2, 2), -1000, dtype=BF16), torch.ones(1, 1, 1, 1, dtype=BF16)
    compiled = torch.compile(program, backend="fused", options=QUICK)
    assert not compiled(*tensors, torch.tensor([1001.5])).any()


@pytest.mark.parametrize("shapes", [[(2, 0, 5, 5), (4, 0, 3, 3)], [(0, 3, 0, 5), (4, 3, 3, 3)]])
def test_leaves_a_convolution_without_channels_or_pixels(shapes):
    assert_left_alone(
        "conv", None, lambda x, w: F.conv2d(x, w, padding=2), *(randn(*s) for s in shapes)
    )


def test_leaves_other_convolutions():
    assert_left_alone(
        "conv", "transposed", F.conv_transpose2d, randn(2, 3, 5, 5), randn(3, 4, 3, 3)
    )
    assert_left_alone("conv", "3-D", F.conv3d, randn(2, 3, 5, 5, 5), randn(4, 3, 3, 3, 3))
    assert_left_alone(
        "conv",
        "float64",
        F.conv2d,
        *(randn(*s, dtype=torch.float64) for s in ((2, 3, 5, 5), (4, 3, 3, 3))),
    )


@pytest.mark.parametrize(
    ("images", "filters", "reason"),
    [
        ((64, 3, 200, 200), (48, 3, 5, 5), ""),
        ((64, 128, 60, 60), (128, 1, 3, 3), ""),
        ((1, 3, 64, 64), (48, 3, 5, 5), "too small"),
        ((64, 128, 60, 60), (128, 128, 3, 3), "no tuned kernel for a 3x3 filter"),
        ((64, 128, 60, 60), (128, 4, 3, 3), "no tuned kernel for grouped"),
    ],
)
def test_policy(images, filters, reason):
    def inputs():
        return [
            torch.empty(s, dtype=BF16).contiguous(memory_format=torch.channels_last)
            for s in (images, filters)
        ]

    (match,) = on_fake_gpu(
        lambda x, w: F.conv2d(x, w, groups=images[1] // filters[1]), inputs
    ).matches
    assert match.replaced == (not reason) and reason in match.reason


def test_a_large_layer_is_taken_among_many_small_ones():
    def network(x, depthwise, dense):
        x = F.conv2d(x, depthwise, padding="same", groups=128).relu()[..., ::4, ::4]
        for _ in range(12):
            x = F.conv2d(x, dense).relu()
        return x

    def inputs():
        shapes = (16, 128, 56, 56), (128, 1, 3, 3), (128, 128, 1, 1)
        return [torch.empty(s, dtype=BF16, memory_format=torch.channels_last) for s in shapes]

    assert [match.replaced for match in on_fake_gpu(network, inputs).matches] == [1] + [0] * 12


@pytest.mark.gpu
def test_follows_inductors_layout_without_copies(monkeypatch):
    """Eager is planar throughout. Inductor runs the wide layers channels-last."""
    monkeypatch.setitem(cost._CALLS, False, 0)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)  # so that nothing is timed
    layers = nn.Conv2d(3, 96, 3), nn.Conv2d(96, 96, 3, bias=False), nn.Conv2d(96, 96, 3, groups=96)
    model = inference(*layers, nn.ReLU(), nn.Conv2d(96, 96, 3)).to("cuda", BF16)
    x = randn(2, 3, 21, 21, grad=False, dtype=BF16, device="cuda")
    torch.compiler.reset()
    got, (code,) = run_and_get_code(torch.compile(model, backend="fused"), x)
    assert error(got, model(x)) < 2e-2
    for alias, source in re.findall(r"(buf\d+) = (buf\d+)$", code, re.MULTILINE):
        code = code.replace(f"({alias},", f"({source},")
    calls = re.findall(r"(buf\d+) = \S*(_op|convolution)\((\w+),", code)
    results, kinds, inputs = zip(*calls, strict=True)
    assert kinds == ("_op", "convolution") * 2
    assert inputs[0].startswith("arg") and inputs[1:] == results[:-1]


@pytest.mark.gpu
def test_trains_through_inductor():
    layers = nn.Conv2d(3, 16, 3), nn.Tanh(), nn.Conv2d(16, 16, 3, 2, 1, groups=16), nn.Tanh()
    assert_replaced(
        "conv", nn.Sequential(*layers).cuda(), randn(2, 3, 21, 21, device="cuda"), options=ALWAYS
    )


def two_filters(first, second, pad=lambda x: x, between=lambda x: x):
    def program(x, a, b, bias):
        filtered = between(F.conv2d(pad(x), a, groups=3, **first))
        return F.conv2d(filtered, b, bias, groups=3, **second).relu()

    return program


def reflected(*sides):
    return lambda x: F.pad(x, sides, "reflect")


ROW, COLUMN = (3, 1, 1, 5), (3, 1, 7, 1)


@pytest.mark.parametrize(
    ("program", "filters", "is_one"),
    [
        (two_filters({}, {}), (COLUMN, ROW), True),
        (
            two_filters(
                {"padding": (0, 2), "stride": (1, 2)}, {"padding": (3, 0), "stride": (2, 1)}
            ),
            (ROW, COLUMN),
            True,
        ),
        (two_filters({}, {}, reflected(2, 2, 3, 3)), (ROW, COLUMN), True),
        (two_filters({}, {}, reflected(0, 0, 3, 3), reflected(2, 2, 0, 0)), (COLUMN, ROW), True),
        (two_filters({}, {"padding": (3, 0)}, reflected(2, 2, 0, 0)), (ROW, COLUMN), False),
        (two_filters({}, {"padding": 2}), (ROW, COLUMN), False),
        (two_filters({"stride": 2}, {}), (ROW, COLUMN), False),
        (two_filters({}, {}, between=torch.tanh), (ROW, COLUMN), False),
        (two_filters({}, {}), (ROW, ROW), False),
    ],
)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_separable_filters_are_one_pass(program, filters, is_one, layout, device):
    x, *others = (t.to(device) for t in frozen((2, 3, 37, 24), *filters, (3,)))
    tensors = x.contiguous(memory_format=layout), *others
    assert ("separable" in last_line(program, *tensors)) == is_one
