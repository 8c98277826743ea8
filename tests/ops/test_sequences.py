"""The depthwise filter over time, against `conv1d` and its neighbours."""

import pytest
import torch
import torch.nn.functional as F

from fused_backend.formula import FormulaError
from fused_backend.ops.conv import FILTER_SEQUENCES

from support import FLOATS, assert_same, needs_gpu_memory, randn

BF16 = torch.bfloat16
layouts = pytest.mark.parametrize("last", [False, True], ids=["planar", "channels last"])


def sequences(batch, channels, steps, last, **like):
    x = randn(batch, channels, steps, grad=False, **like)
    return (x.mT.contiguous().mT if last else x).requires_grad_()


def filtered(signal, taps, bias, left, length):
    room = length + taps.shape[1] + abs(left)
    padded = F.pad(signal, (room, room)).narrow(2, room - left, length + taps.shape[1] - 1)
    return F.conv1d(padded, taps[:, None], bias, groups=len(taps))


def assert_filters(shape, taps, left, length, last, **like):
    def op(x, taps, bias):
        return FILTER_SEQUENCES([x], taps, bias, None, "x0", "silu(x0)", left, length, last, [])

    def plain(x, taps, bias):
        return F.silu(filtered(x, taps, bias, left, length))

    weights = randn(shape[1], taps, **like), randn(shape[1], **like)
    assert_same(op, plain, sequences(*shape, last, **like), *weights)


@layouts
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(1, 4, 1), (3, 40, 37), (2, 132, 1500)])
def test_a_causal_filter(shape, dtype, last, device):
    assert_filters(shape, 4, 3, shape[2], last, dtype=dtype, device=device)


@layouts
@pytest.mark.parametrize(("channels", "taps"), [(7, 1), (33, 3), (34, 9), (70, 17), (16, 33)])
def test_any_number_of_channels_and_taps(channels, taps, last, device):
    assert_filters((2, channels, 300), taps, taps // 2, 300, last, dtype=BF16, device=device)


@layouts
@pytest.mark.parametrize(
    ("left", "length"), [(0, 47), (3, 53), (20, 99), (-9, 5), (-70, 3), (9, 2)]
)
def test_any_window_of_time(left, length, last, device):
    assert_filters((3, 36, 50), 4, left, length, last, device=device)


@layouts
@pytest.mark.parametrize("dtype", [BF16, torch.float32])
@pytest.mark.parametrize("parts", [[], [2, 0, 1]], ids=["slices", "parts"])
def test_gates_on_both_sides_in_one_tensor(parts, dtype, last, device):
    def op(x, taps):
        second, gate, first = x.chunk(3, 1)
        inputs, gate = ([x], None) if parts else ([first, second], gate)
        formulas = "relu(x0) * x1", "tanh(x0) * x1"
        return FILTER_SEQUENCES(inputs, taps, None, gate, *formulas, 2, 90, last, parts)

    def plain(x, taps):
        second, gate, first = x.chunk(3, 1)
        return filtered(first.relu() * second, taps, None, 2, 90).tanh() * gate

    like = dict(dtype=dtype, device=device)
    assert_same(op, plain, sequences(2, 3 * 44, 90, last, **like), randn(44, 3, **like))


@layouts
def test_the_halves_of_one_input(last, device):
    def op(x, taps):
        return FILTER_SEQUENCES(
            [x], taps, None, None, "sigmoid_gate(x0, x1)", "x0", 15, 750, last, [0, 1]
        )

    def plain(x, taps):
        return filtered(F.glu(x, 1), taps, None, 15, 750)

    like = dict(dtype=BF16, device=device)
    assert_same(op, plain, sequences(3, 80, 750, last, **like), randn(40, 31, **like))


@layouts
@pytest.mark.parametrize("number", [torch.nan, torch.inf])
@pytest.mark.parametrize("step", [0, 20, 49])
def test_a_number_that_is_not_finite_reaches_only_what_sees_it(step, number, last, device):
    x = sequences(2, 36, 50, last, device=device)
    x.data[1, 5, step] = number

    def op(x, taps):
        return FILTER_SEQUENCES([x], taps, None, None, "x0", "x0", 0, 47, last, [])

    def plain(x, taps):
        return (x.unfold(2, 4, 1) * taps[:, None]).sum(3)

    assert_same(op, plain, x, randn(36, 4, device=device))


@layouts
def test_an_infinite_tap_meets_the_zeros_of_the_padding(last, device):
    x, taps = sequences(2, 36, 50, last, device=device).detach(), torch.ones(36, 4, device=device)
    taps[5, 0] = torch.inf
    out = FILTER_SEQUENCES([x], taps, None, None, "x0", "x0", 3, 50, last, [])
    assert out[:, 5, :3].isnan().all() and out[:, 5, 3:].isinf().all()
    assert out[:, :5].isfinite().all()


@pytest.mark.gpu
@layouts
def test_a_batch_of_more_sequences_than_backward_has_threads_for(last):
    assert_filters((4001, 256, 5), 4, 3, 5, last, dtype=BF16, device="cuda")


@layouts
@pytest.mark.parametrize(("taps", "dtype"), [(34, torch.float32), (264, BF16)])
def test_a_long_filter_goes_in_parts(taps, dtype, last, device):
    def op(x, taps, bias):
        return FILTER_SEQUENCES([x], taps, bias, None, "tanh(x0)", "x0", 30, 280, last, [])

    weights = randn(36, taps, dtype=dtype, device=device), randn(36, dtype=dtype, device=device)
    x = sequences(2, 36, 300, last, dtype=dtype, device=device)
    assert_same(op, lambda x, *others: filtered(x.tanh(), *others, 30, 280), x, *weights)


@layouts
def test_an_empty_batch(last, device):
    assert_filters((0, 36, 50), 4, 3, 50, last, device=device)


@pytest.mark.parametrize(
    ("changed", "error", "message"),
    [
        (dict(taps=torch.ones(4, 265)), ValueError, "1 to 264"),
        (dict(taps=torch.ones(4, 34), after="-x0"), ValueError, "no formula may follow"),
        (dict(taps=torch.ones(3, 2)), ValueError, "an input must have shape"),
        (dict(bias=torch.ones(4).half()), TypeError, "one dtype"),
        (dict(gate=torch.ones(2, 4, 8)), ValueError, "gate must have shape"),
        (dict(after="x0 * x1"), FormulaError, "of 1 operands"),
        (dict(parts=[0, 0]), ValueError, "each half or third"),
        (dict(length=0), ValueError, "empty"),
    ],
)
def test_bad_arguments(changed, error, message):
    good = dict(inputs=[torch.ones(2, 4, 9)], taps=torch.ones(4, 2), bias=None, gate=None)
    good |= dict(before="x0", after="x0", left=1, length=9, channels_last=False, parts=[])
    with pytest.raises(error, match=message):
        FILTER_SEQUENCES(*(good | changed).values())


@pytest.mark.gpu
@layouts
def test_beyond_two_billion_elements(last):
    needs_gpu_memory(20)
    shape = (1, 2**19 + 9, 4096) if last else (1, 4096, 2**19 + 9)
    x = torch.ones(shape, dtype=BF16, device="cuda")
    x, taps = (x.mT if last else x).requires_grad_(), x.new_ones(4096, 4)
    out = FILTER_SEQUENCES([x], taps, None, None, "x0", "silu(x0)", 3, x.shape[2], last, [])
    (of_x,) = torch.autograd.grad(out, x, x.detach())
    torch.testing.assert_close(out[0, -1, -9:], F.silu(x.new_full((9,), 4)))
    torch.testing.assert_close(of_x[0, -1, -9:], of_x[0, 0, -9:])
    assert of_x[0, -1, -1] > 1
