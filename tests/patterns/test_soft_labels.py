"""Labels that are a softmax inside the formula. Their sum along a row is known without a sweep."""

import pytest
import torch
import torch.nn.functional as F

from fused_backend.ops._library import collecting_kernels
from fused_backend.ops._target import assuming

from support import QUICK, assert_replaced, randn

M, N, INF = 6, 9, torch.inf

# Each takes the student's logits, the teacher's, and a column with a weight for each row.
LOSSES = {
    "log target": lambda z, t, w: F.kl_div(
        z.log_softmax(1), t.log_softmax(1), reduction="batchmean", log_target=True
    ),
    "target": lambda z, t, w: F.kl_div(z.log_softmax(1), t.softmax(1), reduction="sum"),
    "cross-entropy": lambda z, t, w: F.cross_entropy(z, t.softmax(1)),
    "weights": lambda z, t, w: (-t.softmax(1) * z.log_softmax(1) * w / (w + 2)).sum(),
}
each_loss = pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)


def program_of(loss):
    return lambda a, b, c, d, bias, w: loss(a @ b.T / 2, c @ d.T / 2 + bias, w)


def arguments(device="cpu", n=N):
    student = [randn(rows, 4, device=device) for rows in (M, n)]
    teacher = [randn(rows, 8, grad=False, device=device) for rows in (M, n)]
    weights = torch.arange(M, device=device)[:, None] / 2
    return *student, *teacher, torch.zeros(M, n, device=device), weights


def sweeps(loss):
    torch.compiler.reset()
    with assuming("sm_90a"), collecting_kernels() as kernels:
        torch.compile(program_of(loss), backend="fused", options=QUICK)(*arguments())
    return max(x.generated.count("struct Sweep") for x in kernels)


@each_loss
def test_the_loss_and_its_gradient_share_the_second_sweep(loss):
    assert sweeps(loss) == 2


@pytest.mark.parametrize(
    "labels",
    [
        lambda t: t.softmax(1) * t,
        lambda t: t.softmax(1) * t.softmax(1),
        lambda t: 1 / (t.softmax(1) + 1),
        lambda t: (t.log_softmax(1) / 2).exp(),
        lambda t: (t - 1 - t.amax(1, keepdim=True)).exp(),
    ],
)
def test_other_labels_are_summed(labels, device):
    def loss(z, t, w):
        return (labels(t) * z.log_softmax(1)).sum()

    assert sweeps(loss) == 3
    assert_replaced("contrastive", program_of(loss), *arguments(device))


@each_loss
@pytest.mark.parametrize("extreme", [0, -1e30, 1e9, -INF, INF, torch.nan])
@pytest.mark.parametrize("columns", [slice(2, 4), slice(None)], ids=["some", "all"])
def test_a_teachers_extreme_logits(loss, extreme, columns, device):
    *operands, bias, weights = arguments(device)
    bias[1, columns] = extreme
    assert_replaced("contrastive", program_of(loss), *operands, bias, weights)


@pytest.mark.parametrize("number", [INF, -INF, torch.nan])
def test_a_weight_that_is_not_finite_beside_a_label_of_zero(number, device):
    *operands, bias, weights = arguments(device)
    bias[1, 2], weights[1] = -INF, number
    program = program_of(lambda z, t, w: (t.softmax(1) * z.log_softmax(1) * w).sum())
    assert_replaced("contrastive", program, *operands, bias, weights)


def test_a_row_without_columns_sums_to_zero(device):
    def program(a, b, weights, keep):
        return ((a @ b[keep].T).softmax(1) * weights).sum()

    a, b, *_, weights = arguments(device)
    keep = torch.zeros(N, dtype=torch.bool, device=device)
    assert_replaced("contrastive", program, a, b, weights.requires_grad_(), keep)
