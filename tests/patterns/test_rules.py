"""The losses that algebra brings to the hand-written kernels, each at the edges of its rule."""

import re

import pytest
import torch
import torch.nn.functional as F

from fused_backend._observers import listening
from fused_backend.patterns import contrastive

from support import (
    ALWAYS,
    QUICK,
    assert_left_alone,
    assert_near,
    assert_replaced,
    largest_tensor,
    on_fake_gpu,
    outcome,
    randn,
    replaced,
    rewritten,
    widened,
)

INF, LEAST = torch.inf, torch.finfo(torch.float32).min
IGNORED = 3


@pytest.fixture(autouse=True)
def _without_generated_kernels(monkeypatch):
    def refuse(*_):
        raise contrastive.Refused("no rule applies")

    monkeypatch.setattr(contrastive, "general_plan", refuse)


def loss(z, y, **options):
    return F.cross_entropy(z, y, reduction="none", ignore_index=IGNORED, **options)


def eye(z):
    return torch.eye(*z.shape, dtype=torch.bool, device=z.device)


def hot(z, y):
    return (y[:, None] == torch.arange(z.shape[1], device=z.device)).to(z.dtype)


def below_maximum(z):
    return z - z.detach().amax(1, keepdim=True)


def smoothed_with_padding(z, y):
    surprise, is_padding = -z.log_softmax(1), y[:, None] == IGNORED
    own, spread = surprise.gather(1, y[:, None]), surprise.sum(1, keepdim=True)
    return (0.9 * own + 0.1 * spread / z.shape[1]).masked_fill(is_padding, 0)


def smoothed_by_scatter(z, y):
    return (torch.full_like(z, 0.01).scatter(1, y[:, None], 0.9) * z.log_softmax(1)).sum(1)


def without_self_contrast(z, y):
    z = below_maximum(z)
    return (z.exp() * ~eye(z)).sum(1).log() - z.gather(1, y[:, None])[:, 0]


def filled_after_the_shift(z, y):
    z = z - z.detach().max(1, keepdim=True).values
    return z.masked_fill(eye(z), -2.0).logsumexp(1)


PROGRAMS = {
    "label smoothing": smoothed_with_padding,
    "smoothed one-hot": smoothed_by_scatter,
    "mean logit": lambda z, y: (loss(z, y), z.mean(1)),
    "one-hot": lambda z, y: (-hot(z, y) * z.log_softmax(1)).sum(1),
    "one-hot without a label": lambda z, y: (z.log_softmax(1) * hot(z, y - 2)).sum(1),
    "one-hot target": lambda z, y: F.cross_entropy(z, hot(z, y), reduction="none"),
    "one-hot probability": lambda z, y: (hot(z, y) * z.softmax(1)).sum(1),
    "one-hot probability without a label": lambda z, y: (hot(z, y - 2) * z.softmax(1)).sum(1),
    "one-hot exponential": lambda z, y: (hot(z, y) * below_maximum(z).exp()).sum(1),
    "selected": lambda z, y: z.log_softmax(1).where(eye(z), 0).sum(1),
    "probability of a label": lambda z, y: F.nll_loss(z.softmax(1), y, ignore_index=IGNORED),
    "masked after exp": without_self_contrast,
    "masked after the shift": lambda z, y: loss(below_maximum(z).masked_fill(eye(z), -INF), y),
    "filled after the shift": filled_after_the_shift,
    "normalised twice": lambda z, y: z.log_softmax(1).log_softmax(1).gather(1, y[:, None]),
    "loss of log-probabilities": lambda z, y: loss(z.log_softmax(1), y),
    "confidence": lambda z, y: (loss(z, y), *z.detach().softmax(1).max(1)),
    "best log-probability": lambda z, y: (loss(z, y), *z.detach().log_softmax(1).max(1)),
    "argmax after the shift": lambda z, y: (loss(z, y), below_maximum(z).argmax(1)),
    "sigmoid cap": lambda z, y: loss(30 * torch.sigmoid(z / 7.5), y),
    "sigmoid cap and z-loss": lambda z, y: (loss(s := z.sigmoid() / 0.2, y), s.logsumexp(1)),
}
SUMS_OF_LOGITS = {"label smoothing": 1, "smoothed one-hot": 1, "mean logit": 2}  # their results
# Which of a, b and the bias get which number, and where. Column 1 is the first row's label.
EDGES = {
    "none": (2, 0, 0.0),
    "masked column": (2, 8, -INF),
    "masked label": (2, 1, -INF),
    "least floats": (2, slice(7, 9), LEAST),
    "all masked": (2, slice(None), -INF),
    "all huge": (2, slice(None), -1e9),
    "all least floats": (2, slice(None), LEAST),
    "infinite bias": (2, 8, INF),
    "infinite query": (0, (2, 0), INF),
    "infinite candidate": (1, (8, 0), -INF),
    "NaN": (1, (4, 0), torch.nan),
}


def program_of(name):
    return lambda a, b, bias, y: PROGRAMS[name](widened(F.linear(a, b, bias)), y)


def inputs(device="cpu", rows=6, columns=9):
    """Logits of about unit variance. In a confident row, two roundings would outweigh an edge."""
    shapes = (rows, 4), (columns, 4), (columns,)
    a, b, bias = (randn(*shape, device=device) for shape in shapes)
    a.data /= 2
    bias.data /= 2
    return a, b, bias, torch.arange(rows, device=device) + 1


@pytest.mark.parametrize("name", PROGRAMS)
def test_at_the_edges(name, device, subtests):
    program = program_of(name)
    torch.compiler.reset()
    compiled = torch.compile(program, backend="fused", options=QUICK, fullgraph=True)
    with listening() as report:
        compiled(*inputs(device))
    assert replaced(report) == ["contrastive"]
    for edge, (operand, where, number) in EDGES.items():
        args = inputs(device)
        args[operand].data[where] = number
        found = [outcome(compiled, args)[0], outcome(program, args)[0]]
        found.append(outcome(program, args, wide=True)[0])
        if name in SUMS_OF_LOGITS and edge == "infinite candidate":
            # The softmax's part of the gradient is zero times infinity, and is formed on its own.
            for tensors in found:
                queries = tensors[SUMS_OF_LOGITS[name]]
                queries[queries.isinf()] = torch.nan
        elif name == "one-hot exponential" and found[1][0].isnan().any():
            # Only the label's entry has a gradient, so NaN spreads less far than in eager.
            found = [[value, grad[value.isnan()]] for value, grad, *_ in found]
        with subtests.test(edge):
            assert_near(*found)


def test_the_mean_logit_beside_one_infinite_bias_among_many(device):
    """In any order of summing, the others must not overflow against it."""
    args = inputs(device, columns=300)
    args[2].data[150] = INF
    assert_replaced("contrastive", program_of("mean logit"), *args)


def test_a_temperature_after_the_shift(device):
    def program(y, *operands):
        return loss(below_maximum(F.linear(*operands)) / 0.5, y)

    a, b, bias, y = inputs(device)
    assert_replaced("contrastive", program, y, a, b)
    assert_replaced("contrastive", program, y, a.detach() * 1e30, b.detach())
    bias.data[2] = -LEAST  # which the temperature would make infinite
    assert_left_alone("contrastive", "no rule", program, y, a, b, bias)


def test_a_tensor_that_is_wholly_masked_keeps_its_gradient_of_zeros():
    def program(a, b, own, y):
        z = a @ b.T
        return loss(torch.where(eye(z), own, z).masked_fill(eye(z), -INF), y)

    a, b, _, y = inputs()
    assert_left_alone("contrastive", "no rule", program, a, b, randn(6, 1), y)


def test_the_sum_of_the_negatives(device):
    def program(*operands):
        z = F.linear(*operands)
        return z.logsumexp(1), (z * ~eye(z)).sum(1)

    a, b, bias, _ = inputs(device)
    assert_replaced("contrastive", program, a, b)
    bias.data[2] = LEAST  # which would absorb the rest of the third row
    assert_left_alone("contrastive", "no rule", program, a, b, bias)


@pytest.mark.parametrize("name", PROGRAMS)
def test_one_op_and_no_matrix(name):
    program, args = program_of(name), inputs(rows=20, columns=30)
    assert_replaced("contrastive", program, *args, dynamic=True)
    assert len(re.findall(r"fused\.\w*(similarity|cross_entropy)", rewritten(program, *args))) == 1
    assert largest_tensor(program, args) <= 30 * 4


@pytest.mark.parametrize("name", ["label smoothing", "one-hot", "masked after exp", "sigmoid cap"])
def test_a_large_loss_is_taken_by_default(name):
    def large():
        shapes = (9000, 128), (70000, 128), (70000,)
        floats = (torch.empty(x, dtype=torch.bfloat16, requires_grad=True) for x in shapes)
        return *floats, torch.empty(9000, dtype=torch.int64)

    assert on_fake_gpu(program_of(name), large).matches[0].replaced


def test_inductor_keeps_the_nan_of_zero_times_infinity(device):
    args = inputs(device)
    args[2].data[8] = -INF
    assert_replaced("contrastive", program_of("one-hot"), *args, options=ALWAYS)


@pytest.mark.parametrize("name", ["masked after exp", "filled after the shift", "normalised twice"])
def test_a_huge_maximum_cancels(name, device):
    a, b, bias, y = (x.detach() for x in inputs(device))
    assert_replaced("contrastive", program_of(name), a * 1e12, b, bias, y)


def test_a_row_without_a_label_has_no_gradient_where_its_logarithm_has_a_pole(device):
    def program(a, b, bias, y):
        return F.nll_loss(F.linear(a, b, bias).softmax(1).log(), y, ignore_index=IGNORED)

    a, b, bias, y = inputs(device)
    bias.data += 200  # so that the probability of a logit of zero underflows
    assert_replaced("contrastive", program, a, b, bias, y)


@pytest.mark.parametrize(
    "program",
    [
        lambda z, y: loss(z - z.detach().amin(1, keepdim=True), y),  # which a mask makes huge
        lambda z, y: loss(below_maximum(z) * -2, y),
        lambda z, y: z.log_softmax(1).max(1).values,  # whose gradients cancel too late
        lambda z, y: (loss(z.sigmoid(), y), z.sigmoid().argmax(1)),  # tanh ties sooner
        lambda z, y: (hot(z, y) * z.softmax(1).log()).sum(1),  # NaN if any probability underflows
    ],
)
def test_where_no_rule_is_sound(program):
    assert_left_alone("contrastive", "no rule", lambda a, b, _, y: program(a @ b.T, y), *inputs())
