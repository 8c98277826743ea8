"""The ops of a batch norm in training, and a stem's gradient, at sizes that reach every branch."""

import pytest
import torch
import torch.nn.functional as F

from fused_backend import ops
from fused_backend.ops.conv import BATCH_NORM, BATCH_STATISTICS, NORMED_LAYER
from fused_backend.ops.conv.normed_layer import NO_NORM

from support import assert_same, error, misaligned, needs_gpu_memory, randn, widened

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
EPS, ACTIVATIONS = 1e-3, {"x0": lambda x: x, "silu(x0)": F.silu, "relu(x0)": F.relu}


def operands(shape, dtype, last, device):
    x = (2 * torch.randn(shape) + torch.randn(shape[1], 1, 1)).to(device, dtype)
    x = x.contiguous(memory_format=torch.channels_last) if last else x
    return x.requires_grad_(), randn(shape[1], device=device), randn(shape[1], device=device)


def normalised(x, scale, shift, activation):
    """Rounded once, as the ops and Inductor do."""
    found = F.batch_norm(widened(x), None, None, scale, shift, True, eps=EPS)
    return ACTIVATIONS[activation](found).to(x.dtype)


def assert_statistics(statistics, images):
    variance, mean = torch.var_mean(images.double(), (0, 2, 3), correction=0)
    assert error(statistics[0], mean) < 1e-5 and error(statistics[1], variance) < 1e-5


@pytest.mark.parametrize(
    ("shape", "dtype", "last", "activation", "pooling"),
    [
        ((5, 24, 9, 13), BF16, True, "silu(x0)", []),
        ((40, 16, 60, 61), BF16, True, "silu(x0)", []),
        ((3, 1160, 5, 4), BF16, True, "silu(x0)", []),
        ((7, 7, 9, 13), FP32, True, "x0", []),
        ((9, 6, 40, 50), FP16, False, "relu(x0)", []),
        ((30, 500, 3, 3), FP32, False, "x0", []),
        ((50, 12, 1, 1), FP32, False, "x0", []),
        ((4, 64, 23, 30), BF16, True, "relu(x0)", [3, 3, 2, 2, 1, 1]),
        ((4, 6, 11, 13), FP32, True, "silu(x0)", [2, 4, 2, 2, 0, 1]),
        ((3, 5, 14, 17), FP32, False, "x0", [3, 2, 3, 1, 0, 1]),
    ],
)
def test_norms(shape, dtype, last, activation, pooling, device):
    def op(x, scale, shift):
        return BATCH_NORM(x, BATCH_STATISTICS(x), scale, shift, EPS, activation, pooling)

    def plain(*given):
        found = normalised(*given, activation)
        return F.max_pool2d(found, pooling[:2], pooling[2:4], pooling[4:]) if pooling else found

    assert_same(op, plain, *operands(shape, dtype, last, device))


@pytest.mark.parametrize(
    ("shape", "dtype", "last", "taps", "stride", "padding", "dilation"),
    [
        ((6, 24, 28, 28), BF16, True, 5, 1, 2, 1),
        ((3, 40, 37, 31), BF16, True, 3, 2, 1, 1),
        ((3, 6, 15, 19), FP32, True, 5, 2, 0, 1),
        ((1, 8, 150, 14), FP32, True, 7, 1, 3, 1),
        ((2, 16, 10, 11), FP32, True, 3, 1, 6, 6),
        ((4, 5, 17, 16), FP32, False, 3, 1, 1, 1),
        ((4, 5, 17, 21), FP16, False, 5, 2, 2, 1),
    ],
)
def test_layers_between_norms(shape, dtype, last, taps, stride, padding, dilation, device):
    window = [stride] * 2, [padding] * 2, [dilation] * 2

    def op(x, scale, shift, weight, bias):
        norm = BATCH_STATISTICS(x), scale, shift, EPS, "silu(x0)"
        found, statistics = NORMED_LAYER(x, weight, bias, *norm, *window, True)
        assert_statistics(statistics, found)
        return found

    def plain(x, scale, shift, weight, bias):
        return F.conv2d(normalised(x, scale, shift, "silu(x0)"), weight, bias, *window, shape[1])

    filters = (
        randn(*x, dtype=dtype, device=device) for x in ((shape[1], 1, taps, taps), shape[1:2])
    )
    assert_same(op, plain, *operands(shape, dtype, last, device), *filters)


@pytest.mark.parametrize(
    ("shape", "filters", "stride", "padding", "dtype"),
    [
        ((3, 3, 50, 300), (64, 3, 7, 7), 2, 3, BF16),
        ((70, 3, 33, 31), (24, 3, 3, 3), 2, 1, BF16),
        ((2, 1, 29, 140), (8, 1, 5, 4), 1, 2, FP16),
        ((2, 4, 64, 600), (96, 4, 4, 4), 4, 0, BF16),
        ((2, 2, 20, 20), (136, 2, 1, 3), 3, 1, BF16),
    ],
)
def test_the_gradient_of_a_stems_filters(shape, filters, stride, padding, dtype, device):
    x, weight, bias = (randn(*s, dtype=dtype, device=device) for s in (shape, filters, filters[:1]))
    assert_same(
        *(lambda *given, f=f: f(*given, stride, padding) for f in (ops.conv2d, F.conv2d)),
        x,
        weight,
        bias,
    )


@pytest.mark.parametrize("mean", [0, 300])
@pytest.mark.parametrize(
    ("shape", "filters", "stride", "dtype", "last"),
    [
        ((3, 3, 50, 1100), (64, 3, 7, 7), 2, BF16, True),
        ((70, 3, 33, 31), (24, 3, 3, 3), 2, FP16, True),
        ((900, 2, 6, 7), (5, 2, 3, 3), 1, BF16, True),
        ((2, 16, 30, 21), (150, 16, 1, 1), 1, BF16, True),
        ((2, 4, 90, 75), (12, 4, 3, 3), 1, FP32, True),
        ((2, 3, 20, 20), (16, 3, 3, 3), 1, BF16, False),
    ],
)
def test_the_statistics_of_a_dense_layer(shape, filters, stride, dtype, last, mean, device):
    x = operands(shape, dtype, last, device)[0].detach() + mean
    weight = (torch.rand(filters) / filters[2] ** 2).to(device, dtype)
    window = [stride] * 2, [0, 0], [1, 1]
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        found, statistics = NORMED_LAYER(x, weight, None, *NO_NORM, *window, True)
        assert torch.equal(found, ops.conv2d(x, weight, None, stride))
    assert_statistics(statistics, found)


def test_an_infinite_pixel_reaches_only_the_taps_that_see_it(device):
    x, weight = (
        randn(1, 3, 9, 9, grad=False, dtype=BF16, device=device),
        randn(8, 3, 3, 3, dtype=BF16, device=device),
    )
    x[0, 1, 0, 0] = torch.inf
    (found,) = torch.autograd.grad(ops.conv2d(x, weight, None, 2).sum(), weight)
    assert (~found.isfinite()).nonzero()[:, 1:].unique(dim=0).tolist() == [[1, 0, 0]]


def test_a_misaligned_input(device):
    x = misaligned(torch.randn(3, 4, 8, 8, device=device))
    assert error(BATCH_STATISTICS(x)[0], x.double().mean((0, 2, 3))) < 1e-6


@pytest.mark.gpu
@pytest.mark.parametrize("last", [False, True])
def test_more_elements_than_32_bits_count(last):
    needs_gpu_memory(20)
    layout = torch.channels_last if last else torch.contiguous_format
    x = torch.empty(1030, 8, 512, 512, dtype=BF16, device="cuda", memory_format=layout).fill_(1)
    x[-10:] = 104
    statistics = BATCH_STATISTICS(x)
    assert error(statistics, torch.tensor([[2.0], [102.0]], device="cuda").expand(2, 8)) < 1e-6
    found = BATCH_NORM(x, statistics, None, None, 0.0, "x0", [])
    assert error(found[-1], torch.full_like(found[-1], 102**0.5)) < 1e-2


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({0: torch.ones(2, 3, 4)}, ValueError, "4 dimensions"),
        ({1: torch.ones(2, 4)}, ValueError, "statistics must have shape"),
        ({2: torch.ones(3).half()}, TypeError, "scale must be float32"),
        ({6: [5, 5, 1, 1, 0, 0]}, ValueError, "no kernel for the pooling"),
        ({6: [4, 4, 4, 4, 0, 0]}, ValueError, "larger than the images"),
    ],
)
def test_bad_arguments(change, kind, message):
    given = torch.ones(2, 3, 3, 3), torch.ones(2, 3), None, None, EPS, "x0", []
    with pytest.raises(kind, match=message):
        BATCH_NORM(*(change.get(number, x) for number, x in enumerate(given)))
