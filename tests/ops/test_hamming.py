import pytest
import torch

from fused_backend import ops
from fused_backend.ops.hamming.operands import ELEMENTS

from support import misaligned


def codes(*shape, dtype=torch.int64, device="cpu"):
    return torch.randint(3, shape).to(device, dtype)


def assert_counts(a, b):
    assert torch.equal(ops.hamming_distance(a, b), (a != b).sum(-1))


@pytest.mark.parametrize("dtype", ELEMENTS, ids=str)
def test_every_dtype(dtype, device):
    for length in (1, 15, 64, 1000):
        assert_counts(*(codes(67, length, dtype=dtype, device=device) for _ in range(2)))


@pytest.mark.parametrize(
    ("a", "b"),
    [((0, 5), (0, 5)), ((4, 0), (4, 0)), ((9,), (9,)), ((9,), (70000, 9)), ((5, 1, 32), (7, 32)), ((2, 40000), (2, 40000)), ((2, 1, 3, 1, 2, 4), (3, 1, 2, 1, 4))],
)
def test_shapes(a, b, device):
    assert_counts(codes(*a, dtype=torch.uint8, device=device), codes(*b, dtype=torch.uint8, device=device))


@pytest.mark.parametrize("layout", [misaligned, lambda x: x.T.contiguous().T, lambda x: x.repeat_interleave(2, 1)[:, ::2], lambda x: x[:1].expand_as(x)])
def test_layouts(layout, device):
    a, b = (codes(50, 64, dtype=torch.uint8, device=device) for _ in range(2))
    assert_counts(layout(a), b)
    assert_counts(layout(a), layout(b))


def test_the_meaning_of_not_equal(device):
    floats = torch.tensor([torch.nan, 0.0, -0.0, torch.inf, 0.5, 0.75], device=device)
    assert_counts(floats[:, None, None], floats[:, None])
    wide = torch.tensor([2**62, 2**62 + 1, 2**62 + 2**32, -(2**62)], device=device)
    assert_counts(wide[:, None, None], wide[:, None])
    unsigned = torch.arange(256, device=device).to(torch.uint8)
    assert ops.hamming_distance(unsigned, unsigned.to(torch.int8)) == 128


def test_by_difference_is_cdist(device):
    a = torch.tensor([[0.0, 1], [torch.nan, 1], [torch.inf, 1], [-torch.inf, 2], [-0.0, 2]], device=device)
    got = ops.hamming_distance(a[:, None], a, torch.float32, by_difference=True)
    torch.testing.assert_close(got, torch.cdist(a, a, p=0), equal_nan=True, rtol=0, atol=0)


def test_opcheck(device):
    torch.library.opcheck(torch.ops.fused.hamming_distance, (codes(5, 1, 8, device=device), codes(6, 8, device=device), torch.float32))


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda x: ops.hamming_distance(x, x[:, :2]), ValueError, "b has rows of 2"),
        (lambda x: ops.hamming_distance(x, x[:2]), ValueError, "do not broadcast"),
        (lambda x: ops.hamming_distance(x[0, 0], x), ValueError, "a must have a dimension"),
        (lambda x: ops.hamming_distance(x, x.cfloat()), TypeError, "b must be bool, integer or float"),
        (lambda x: ops.hamming_distance(x, x, torch.bool), TypeError, "dtype must be"),
    ],
)
def test_bad_arguments_are_named(call, kind, message, device):
    with pytest.raises(kind, match=message):
        call(codes(3, 4, device=device))
