import random

import pytest
import torch
import torch.nn.functional as F

from fused_backend import ops

from support import FLOATS, assert_same, randn


def geometry(seed):
    draw = random.Random(seed)
    groups, depth, per_group = draw.choice([1, 1, 2, 5]), draw.choice([1, 1, 3, 8]), draw.choice([1, 2, 7, 20])
    taps, stride, dilation = ([draw.choice(options) for _ in range(2)] for options in ([1, 2, 3, 3, 5, 7], [1, 1, 2, 3], [1, 1, 1, 2]))
    padding = [draw.randint(0, n) for n in taps]
    image = [d * (n - 1) + 1 + draw.randint(0, 30) for n, d in zip(taps, dilation, strict=True)]
    shapes = (draw.randint(1, 3), groups * depth, *image), (groups * per_group, depth, *taps)
    return shapes, (stride, padding, dilation, groups), draw.choice(FLOATS), draw.random() < 0.5


@pytest.mark.parametrize("seed", range(16))
def test_random_geometry(seed, device):
    shapes, window, dtype, channels_last = geometry(seed)
    layout = torch.channels_last if channels_last else torch.contiguous_format
    tensors = [randn(*shape, grad=False, dtype=dtype, device=device).contiguous(memory_format=layout).requires_grad_() for shape in shapes]
    tensors.append(randn(shapes[1][0], dtype=dtype, device=device) if seed % 3 else None)
    assert_same(lambda *xs: ops.conv2d(*xs, *window), lambda *xs: F.conv2d(*xs, *window), *tensors)


@pytest.mark.parametrize("shape", [(3, 9, 9), (0, 3, 9, 9)])
def test_unbatched_and_empty(shape, device):
    assert_same(ops.conv2d, F.conv2d, randn(*shape, device=device), randn(4, 3, 3, 3, device=device), randn(4, device=device))


def test_opcheck(device):
    tensors = randn(2, 4, 8, 9, device=device), randn(6, 2, 3, 3, device=device), randn(6, device=device)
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
    ],
)
def test_bad_arguments_are_named(call, kind, message, device):
    with pytest.raises(kind, match=message):
        call(torch.ones(1, 3, 5, 5, device=device), torch.ones(4, 3, 3, 3, device=device))
