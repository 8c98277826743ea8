import math
import random

import pytest
import torch
import torch.nn.functional as F

from fused_backend import ops
from fused_backend.formula import FormulaError

from support import FLOATS, assert_same, error, misaligned, needs_gpu_memory, randn

BORDERS = ["zeros", "zeros", "reflect", "replicate"]
ACTIVATIONS = {
    "x0": lambda x: x,
    "relu(x0)": F.relu,
    "hardtanh(x0, 0, 6)": F.relu6,
    "silu(x0)": F.silu,
}


def operand(shape, dtype, device, channels_last=False, grad=False):
    """Its values have 8 bits, so that TF32 rounds nothing and a fault has no noise to hide in."""
    tensor = torch.randn(shape).bfloat16().to(device, dtype)
    if channels_last:
        tensor = tensor.contiguous(memory_format=torch.channels_last)
    return tensor.requires_grad_(grad)


def tf32(allowed):
    return torch.backends.cudnn.flags(enabled=True, allow_tf32=allowed)


def safe_for_eager(dtype, kind, device):
    """On the CPU, torch's own filter gradient of a dilated layer can be garbage in bfloat16."""
    return torch.float32 if (kind, device) == ("dilated", "cpu") else dtype


def geometry(kind, draw):
    """The shapes of the input and the weight, and the stride, padding, dilation and groups."""

    def pair(*options):
        first = draw.choice(options)
        return [first, draw.choice([first, draw.choice(options)])]

    taps, stride, dilation = pair(1, 2, 3, 3, 5, 7), pair(1, 1, 2, 3), pair(1, 1, 1, 2)
    if kind == "depthwise":
        groups, depth, per_group = draw.choice([1, 3, 6, 16, 72]), 1, draw.choice([1, 1, 1, 1, 2])
        taps, stride, dilation = pair(1, 2, 3, 3, 3, 5, 7, 7, 11, 13), pair(1, 1, 2), [1, 1]
    elif kind == "dilated":
        groups, depth, per_group = draw.choice([3, 16, 72]), 1, 1
        taps, stride, dilation = pair(1, 2, 3, 3, 5, 7, 13), [1, 1], pair(2, 3, 3, 6, 1)
    elif kind == "narrow":
        groups, depth, per_group = (
            1,
            draw.choice([1, 2, 3, 4, 6, 16]),
            draw.choice([5, 8, 20, 32, 72]),
        )
    else:
        groups, depth, per_group = (
            draw.choice([1, 2, 5]),
            draw.choice([1, 3, 8]),
            draw.choice([1, 2, 7, 20]),
        )
    reach = [n * (d if kind == "dilated" else 1) for n, d in zip(taps, dilation, strict=True)]
    padding = [draw.choice([n // 2, draw.randint(0, n)]) for n in reach]
    image = [
        d * n + draw.randint(1, draw.choice([4, 45])) for n, d in zip(taps, dilation, strict=True)
    ]
    if draw.random() < 0.5:  # rows that can be read in vectors
        image = [-(-size // 16) * 16 for size in image]
    shapes = (draw.randint(1, 3), groups * depth, *image), (groups * per_group, depth, *taps)
    return shapes, (stride, padding, dilation, groups)


KINDS = pytest.mark.parametrize("kind", ["depthwise", "dilated", "narrow", "any"])


@KINDS
@pytest.mark.parametrize("seed", range(10))
def test_random_geometry_with_gradients(kind, seed, device):
    draw = random.Random(f"{kind} {seed}")
    shapes, window = geometry(kind, draw)
    dtype, channels_last = safe_for_eager(draw.choice(FLOATS), kind, device), draw.random() < 0.5
    grad = kind != "narrow"  # which shares its backward kernels with "any"
    tensors = [operand(shape, dtype, device, channels_last, grad) for shape in shapes]
    tensors.append(operand(shapes[1][0], dtype, device, grad=grad) if seed % 3 else None)
    with tf32(kind == "narrow"):
        assert_same(
            lambda *xs: ops.conv2d(*xs, *window), lambda *xs: F.conv2d(*xs, *window), *tensors
        )


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("side", [1, 5, 14, 57])
def test_a_dilation_that_may_exceed_the_image(side, channels_last, device):
    shapes, window = ((2, 16, side, side + 1), (16, 1, 3, 3)), (1, 12, 12, 16)
    dtype = safe_for_eager(torch.bfloat16, "dilated", device)
    tensors = [operand(shape, dtype, device, channels_last, True) for shape in shapes]
    assert_same(
        lambda *xs: ops.conv2d(*xs, None, *window),
        lambda *xs: F.conv2d(*xs, None, *window),
        *tensors,
    )


@KINDS
@pytest.mark.parametrize("seed", range(10))
def test_random_padding_and_stages(kind, seed, device):
    draw = random.Random(f"{kind} stages {seed}")
    shapes, (stride, _, dilation, groups) = geometry(kind, draw)
    dtype, border = draw.choice(FLOATS), draw.choice(BORDERS)
    padding = [draw.randint(0, shapes[1][dim]) for dim in (3, 3, 2, 2)]
    first, last = (draw.choice(list(ACTIVATIONS)) for _ in range(2))
    tensors = [operand(shape, dtype, device, draw.random() < 0.4) for shape in shapes]
    tensors.append(operand(shapes[1][0], dtype, device))
    after = [randn(shapes[1][0], grad=False, device=device) for _ in range(2)]
    before = [randn(shapes[0][1], grad=False, device=device) for _ in range(2)]
    before = [] if kind == "narrow" or seed % 2 else before

    def op(x, weight, bias, after, before):
        window = stride, padding, dilation, groups, border
        return torch.ops.fused.conv2d(
            x, weight, bias, *window, *after, last, *before, *[first] * bool(before)
        )

    def stage(x, line, activation):
        return ACTIVATIONS[activation](x * line[0][:, None, None] + line[1][:, None, None]).to(
            x.dtype
        )

    def program(x, weight, bias, after, before):
        x = F.pad(
            stage(x, before, first) if before else x, padding, border.replace("zeros", "constant")
        )
        return stage(F.conv2d(x, weight, bias, stride, 0, dilation, groups), after, last)

    with tf32(kind == "narrow"):
        assert_same(op, program, *tensors, after, before)


@pytest.mark.parametrize("channels_last", [False, True])
def test_large_depthwise_filter(channels_last, device, monkeypatch):
    # On a CPU with AVX512-BF16, oneDNN never finishes generating code for eager's filter.
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    tensors = [
        operand(s, torch.bfloat16, device, channels_last, True)
        for s in ((2, 4, 14, 36), (4, 1, 31, 31))
    ]
    assert_same(
        lambda *xs: ops.conv2d(*xs, None, 1, 15, 1, 4),
        lambda *xs: F.conv2d(*xs, None, 1, 15, 1, 4),
        *tensors,
    )


@pytest.mark.parametrize(
    "image", [(70, 3, 5, 6), (1, 3, 9, 1301), (1, 3, 70, 1026), (2, 3, 300, 3)]
)
def test_tiles_of_many_images_and_of_parts_of_rows(image, device):
    with tf32(True):
        assert_same(
            ops.conv2d,
            F.conv2d,
            *(operand(s, torch.float32, device) for s in (image, (8, 3, 3, 3))),
        )


@pytest.mark.parametrize("groups", [1, 8])
@pytest.mark.parametrize("channels_last", [False, True])
def test_inputs_of_any_strides(groups, channels_last, device):
    whole = operand((2, 16, 12, 24), torch.float16, device, channels_last)
    weight = operand((8, 8 // groups, 3, 3), torch.float16, device).transpose(2, 3)
    views = whole[:, 8:], whole[:, 1:9], whole[:, ::2, 1:, ::2], whole[:1, :8].expand(3, -1, -1, -1)
    for x in (*views, misaligned(whole[:, :8].contiguous())):
        exact = F.conv2d(x.double(), weight.double(), padding=1, groups=groups)
        assert (
            error(ops.conv2d(x, weight, padding=1, groups=groups), exact) < torch.finfo(x.dtype).eps
        )


@pytest.mark.parametrize("groups", [1, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_infinity_reaches_only_the_pixels_that_see_it(groups, dtype, device):
    x, weight = (
        operand((1, 3, 40, 13), dtype, device),
        operand((6 // min(groups, 2), 3 // groups, 3, 3), dtype, device),
    )
    x[0, 2, 20, 6], x[0, 1, 39, 12], x[0, 0, 3, 3] = math.inf, -math.inf, math.nan
    with tf32(True):
        got = ops.conv2d(x, weight, padding=1, groups=groups, activation="relu(x0)")
    exact = F.conv2d(x.cpu().double(), weight.cpu().double(), padding=1, groups=groups).relu()
    assert error(got.cpu(), exact) < torch.finfo(dtype).eps * 2


def test_an_infinity_reaches_only_the_taps_that_see_it(device):
    x, weight = (
        operand((1, 2, 60, 13), torch.float32, device),
        operand((2, 1, 3, 3), torch.float32, device, grad=True),
    )
    x[0, 0, 59, 12] = x[0, 1, 30, 5] = math.inf
    ops.conv2d(x, weight, groups=2).sum().backward()
    exact = F.unfold(x.cpu().double(), 3).sum(-1).view(2, 1, 3, 3)
    assert error(weight.grad.cpu(), exact) < 1e-6


@pytest.mark.gpu
def test_tf32_is_used_only_where_it_is_allowed():
    x, weight = (
        randn(*shape, grad=False, device="cuda") for shape in ((2, 3, 32, 32), (16, 3, 3, 3))
    )
    exact = F.conv2d(x.double(), weight.double())
    assert error(ops.conv2d(x, weight), exact) < 1e-6
    with tf32(True):
        assert 1e-5 < error(ops.conv2d(x, weight), exact) < 4e-4


@pytest.mark.gpu
@pytest.mark.parametrize("groups", [1, 8])
@pytest.mark.parametrize("channels_last", [False, True])
def test_more_than_two_billion_elements(groups, channels_last):
    needs_gpu_memory(12)
    image, weight = (
        operand(s, torch.float16, "cuda", channels_last)
        for s in ((1, 8, 12, 24), (8, 8 // groups, 3, 3))
    )
    layout = torch.channels_last if channels_last else torch.contiguous_format
    x = image.expand(2**31 // image.numel() + 999, -1, -1, -1).contiguous(memory_format=layout)
    x[-1].neg_()
    got = ops.conv2d(x, weight, padding=1, groups=groups)
    exact = F.conv2d(image.double(), weight.double(), padding=1, groups=groups)
    assert error(got[:1], exact) < 1e-3 and error(got[-1:], -exact) < 1e-3


@pytest.mark.parametrize("torch_backward", [False, True])
def test_gradients_pass_through_padding_and_stages(torch_backward, device):
    def op(x, weight, bias, scale):
        return torch.ops.fused.conv2d(
            x,
            weight,
            bias,
            1,
            [1],
            1,
            1,
            "reflect",
            scale,
            None,
            "silu(x0)",
            torch_backward=torch_backward,
        )

    def program(x, weight, bias, scale):
        return F.silu(F.conv2d(F.pad(x, (1,) * 4, "reflect"), weight, bias) * scale[:, None, None])

    assert_same(
        op, program, *(randn(*s, device=device) for s in ((2, 3, 9, 9), (4, 3, 3, 3), (4,), (4,)))
    )


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("padding", ["same", "valid"])
def test_named_padding(padding, device):
    tensors = randn(2, 3, 9, 9, device=device), randn(4, 3, 2, 4, device=device)
    assert_same(
        *(
            lambda *xs, f=f: f(*xs, padding=padding, dilation=(3, 1))
            for f in (ops.conv2d, F.conv2d)
        ),
        *tensors,
    )


@pytest.mark.parametrize("shape", [(3, 9, 9), (0, 3, 9, 9)])
def test_unbatched_and_empty(shape, device):
    assert_same(
        ops.conv2d, F.conv2d, *(randn(*s, device=device) for s in (shape, (4, 3, 3, 3), (4,)))
    )


def test_opcheck(device):
    tensors = [randn(*shape, device=device) for shape in ((2, 4, 8, 9), (6, 2, 3, 3), (6,))]
    torch.library.opcheck(torch.ops.fused.conv2d, (*tensors, [2, 1], [1, 0], [1, 1], 2))


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda x, w: ops.conv2d(x, w[:, :2]), ValueError, "input has 3 channels"),
        (lambda x, w: ops.conv2d(x, w.half()), TypeError, "weight is torch.float16"),
        (lambda x, w: ops.conv2d(x, w, w[0, 0, 0]), ValueError, "bias must have shape"),
        (lambda x, w: ops.conv2d(x, w, stride=0), ValueError, "stride must be"),
        (lambda x, w: ops.conv2d(x, w, groups=3), ValueError, "groups=3 must divide"),
        (lambda x, w: ops.conv2d(x[..., :2], w), ValueError, "larger than the padded input"),
        (lambda x, w: ops.conv2d(x, w, padding=(1, 1, 1)), ValueError, "padding must be"),
        (lambda x, w: ops.conv2d(x, w, stride=2, padding="same"), ValueError, "with stride 1"),
        (lambda x, w: ops.conv2d(x, w, padding_mode="circular"), ValueError, "padding_mode must"),
        (
            lambda x, w: ops.conv2d(x, w, padding=5, padding_mode="reflect"),
            ValueError,
            "reflection",
        ),
        (lambda x, w: ops.conv2d(x, w, scale=w[0, 0, 0]), ValueError, "scale must have shape"),
        (
            lambda x, w: ops.conv2d(x, w, shift=w[:, 0, 0, 0].half()),
            TypeError,
            "shift must be float32",
        ),
        (lambda x, w: ops.conv2d(x, w, activation="x0 * x1"), FormulaError, "x0 alone"),
    ],
)
def test_bad_arguments_are_named(call, kind, message, device):
    with pytest.raises(kind, match=message):
        call(torch.ones(1, 3, 5, 5, device=device), torch.ones(4, 3, 3, 3, device=device))
