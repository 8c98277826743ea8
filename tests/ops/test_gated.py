import pytest
import torch
import torch.nn.functional as F

from fused_backend import ops
from fused_backend.formula import FormulaError

from support import FLOATS, assert_same, misaligned, randn

GATES = {
    "relu(x0) * x1": lambda a, b: a.relu() * b,
    "x0 * gelu(x1)": lambda a, b: a * F.gelu(b),
    "gelu_tanh(x0) * x1": lambda a, b: F.gelu(a, approximate="tanh") * b,
    "silu(clamp_max(x0, 1)) * (clamp(x1, -1, 1) + 1)": lambda a, b: (
        F.silu(a.clamp(max=1)) * (b.clamp(-1, 1) + 1)
    ),
}


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("formula", GATES)
def test_values_and_gradients(formula, dtype, device):
    sides = [randn(37, 264, dtype=dtype, device=device) for _ in range(2)]
    assert_same(lambda a, b: ops.gate(a, b, formula), GATES[formula], *sides)


@pytest.mark.parametrize(
    ("shape", "dim"),
    [((5, 64), -1), ((3, 38), 1), ((2, 6, 7, 8), 1), ((4, 3), 0), ((0, 8), 1), ((2,), 0)],
)
@pytest.mark.parametrize(
    "layout", [lambda x: x, misaligned, lambda x: x.transpose(0, -1).contiguous().transpose(0, -1)]
)
def test_halves_of_any_layout(shape, dim, layout, device):
    x = layout(randn(*shape, grad=False, device=device)).requires_grad_()
    gate = GATES["relu(x0) * x1"]
    assert_same(
        lambda x: ops.split_gate(x, "relu(x0) * x1", dim), lambda x: gate(*x.chunk(2, dim)), x
    )


def test_strides_that_cannot_be_merged(device):
    def sparse(x):
        return x[::2, ::2, ::2, ::2, ::2]

    a, b = (randn(4, 4, 4, 4, 6, device=device) for _ in range(2))
    assert_same(
        lambda a, b: ops.gate(sparse(a), sparse(b), "relu(x0) * x1"),
        lambda a, b: sparse(a).relu() * sparse(b),
        a,
        b,
    )


def test_constants(device):
    constants = torch.tensor([1.702, 0.5], device=device)
    assert_same(
        lambda a, b: ops.gate(a, b, "a = x0 * x2[0]; sigmoid(a) * x1 + x2[1]", constants=constants),
        lambda a, b: (a * constants[0]).sigmoid() * b + 0.5,
        *(randn(9, 16, device=device) for _ in range(2)),
    )


@pytest.mark.parametrize("formula", GATES)
def test_nan_infinity_and_kinks(formula, device):
    special = torch.tensor([torch.nan, 0.0, -0.0, 1.0, -1.0, 200.0, -200.0], device=device)
    a, b = (x.clone().requires_grad_() for x in torch.meshgrid(special, special, indexing="ij"))
    assert_same(lambda a, b: ops.gate(a, b, formula), GATES[formula], a, b)


def test_opcheck(device):
    torch.library.opcheck(
        torch.ops.fused.gate,
        (randn(3, 8, device=device), randn(8, 3, grad=False, device=device).T, "silu(x0) * x1"),
    )
    torch.library.opcheck(
        torch.ops.fused.split_gate, (randn(4, 6, 2, device=device), "relu(x0) * x1", 1)
    )


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda x: ops.gate(x, x[:1], "x0 * x1"), ValueError, "second must have shape"),
        (lambda x: ops.gate(x.long(), x, "x0 * x1"), TypeError, "first must be float32"),
        (lambda x: ops.gate(x, x.to("meta"), "x0 * x1"), ValueError, "second is on meta"),
        (lambda x: ops.gate(x, x, "x0 * x3"), FormulaError, "may use only"),
        (lambda x: ops.gate(x, x, "x0 * x2[0]"), ValueError, "constants must be"),
        (lambda x: ops.split_gate(x, "x0 * x1", 0), ValueError, "odd size"),
        (lambda x: ops.split_gate(x, "x0 * x1", 2), IndexError, "dim 2 is out of range"),
    ],
)
def test_bad_arguments_are_named(call, kind, message, device):
    with pytest.raises(kind, match=message):
        call(torch.ones(3, 4, device=device))


def plain_layer(x, first, second, first_bias=None, second_bias=None):
    return F.silu(F.linear(x, first, first_bias)) * F.linear(x, second, second_bias)


def fused_layer(x, first, second, first_bias=None, second_bias=None):
    return ops.gated_linear(x, first, second, "silu(x0) * x1", first_bias, second_bias)


@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize(
    ("rows", "depth", "width"),
    [
        ((1,), 8, 8),
        ((3, 100), 72, 200),
        ((1100,), 264, 2104),
        ((300,), 1544, 136),
        ((0,), 8, 8),
        ((), 16, 8),
        ((50,), 13, 7),
        ((5,), 0, 8),
    ],
)
@pytest.mark.parametrize("biases", [0, 1, 2])
@pytest.mark.parametrize("trained", [False, True])
def test_layer(rows, depth, width, biases, trained, device):
    shapes = [(*rows, depth), (width, depth), (width, depth)] + [(width,)] * biases
    tensors = [
        randn(*shape, grad=trained, dtype=torch.bfloat16, device=device) / 2 for shape in shapes
    ]
    assert_same(fused_layer, plain_layer, *tensors)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    "layout",
    [
        misaligned,
        lambda x: x.T.contiguous().T,
        lambda x: x.repeat(1, 2)[:, x.shape[1] :],
        lambda x: x[:1].expand_as(x),
    ],
)
@pytest.mark.parametrize("trained", [False, True])
def test_layer_layouts(layout, dtype, trained, device):
    tensors = [
        randn(rows, 80, grad=trained, dtype=dtype, device=device) / 2 for rows in (300, 136, 136)
    ]
    assert_same(
        lambda *xs: fused_layer(*map(layout, xs)),
        lambda *xs: plain_layer(*map(layout, xs)),
        *tensors,
    )


@pytest.mark.parametrize("trained", range(5))
def test_layer_with_one_trained_tensor(trained, device):
    shapes = (2, 5, 8), (16, 8), (16, 8), (16,), (16,)
    tensors = [randn(*shape, grad=i == trained, device=device) for i, shape in enumerate(shapes)]
    assert_same(fused_layer, plain_layer, *tensors)


@pytest.mark.parametrize("trained", [False, True])
def test_layer_opcheck(trained, device):
    tensors = [randn(n, 8, grad=trained, dtype=torch.half, device=device) for n in (5, 16, 16)]
    torch.library.opcheck(torch.ops.fused.gated_linear, (*tensors, "silu(x0) * x1"))


def test_layer_gradients_are_laid_out_like_their_weights(device):
    x, first, second = (randn(*shape, device=device) for shape in ((5, 8), (8, 16), (16, 8)))
    grads = torch.autograd.grad(fused_layer(x, first.T, second).sum(), [first, second])
    assert all(grad.is_contiguous() for grad in grads)


def test_layer_names_bad_arguments(device):
    x = torch.ones(3, 4, device=device)
    with pytest.raises(ValueError, match=r"second must have shape \[3, 4\]"):
        fused_layer(x, x, x.T)
    with pytest.raises(TypeError, match=r"first_bias is torch\.float16"):
        fused_layer(x, x, x, x[:, 0].half())
