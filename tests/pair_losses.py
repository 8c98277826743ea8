"""Losses as jobs of the op that reduces any formula over all pairs, and in plain PyTorch."""

from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F

from fused_backend.ops.pairs import REDUCE_PAIRS
from fused_backend.ops.plan.listing import OpCall

FP32, FP16, BF16 = torch.float32, torch.float16, torch.bfloat16
NARROW, WIDE = 40, 264  # Operands of the first width are streamed, and those of the second not


class Loss(NamedTuple):
    """`others` has a letter for each tensor after a and b, which `arguments` explains."""

    roles: str
    others: str
    formula: str
    plain: Callable

    def op(self, *tensors, saves_scores=False, a_is_b=False):
        return REDUCE_PAIRS(list(tensors), self.roles, self.formula, saves_scores, a_is_b)

    def arguments(self, m=37, n=75, d=NARROW, dtype=FP32, device="cpu"):
        def operand(rows, width):
            return (torch.randn(rows, width) * max(width, 1) ** -0.25).to(dtype)

        makers = dict(
            a=lambda: operand(m, d + 16),
            b=lambda: operand(n, d + 16),
            r=lambda: torch.randn(m),
            c=lambda: torch.randn(n),
            s=lambda: torch.rand(()) + 0.5,
            t=lambda: torch.randn(m, n).to(dtype),
            l=lambda: torch.randint(max(n, 1), (m,)),  # labels
            k=lambda: torch.randint(max(n, 1), (m, 3)),  # several of them
            i=lambda: torch.arange(m),
            g=lambda: torch.arange(m) % 3 + 2**40,  # the ids of the rows' groups
            h=lambda: torch.arange(n) % 3 + 2**40,  # and of the columns'
            m=lambda: (torch.rand(m, n) < 0.3) & (torch.arange(n) > 0),  # a mask
        )
        tensors = [operand(m, d), operand(n, d), *(makers[x]() for x in self.others)]
        return [x.to(device).requires_grad_(x.is_floating_point()) for x in tensors]


def wide(x):
    return x.to(torch.promote_types(x.dtype, FP32))


def scores(a, b):
    return wide(a @ b.T)


def softmax_of(logits, name=""):
    """Formulas that name the `logits` z, their `lse`, and their log-softmax `logp`."""
    return (
        f"z{name} = {logits}; top = row_finite_max(x0, z{name}); sum = row_exp_sum(x0, z{name}, 1);"
        f" lse{name} = top + log(sum); logp{name} = z{name} - top - log(sum); "
    )


def pick(entries, label):
    return f"row_sum(x0, where(int_eq(x0, checked_index({label}, x1)), {entries}, 0))"


def logsumexp_and_pick(a, b, labels):
    z = scores(a, b)
    return z.logsumexp(1), z.gather(1, labels[:, None])[:, 0]


def entropy(a, b):
    logp = scores(a, b).log_softmax(1)
    return -(logp.exp() * logp).sum(1)


def siglip(a, b, scale, bias, rows):
    is_pair = rows[:, None] == torch.arange(len(b), device=b.device)
    return -F.logsigmoid((2 * is_pair - 1) * (scores(a, b) * scale + bias)).sum()


def supcon(a, b, row_ids, column_ids, rows):
    is_self = rows[:, None] == torch.arange(len(b), device=b.device)
    logp = (scores(a, b) / 0.5).masked_fill(is_self, -1e4).log_softmax(1)
    positives = (row_ids[:, None] == column_ids) & ~is_self
    return -(logp * positives).sum(1) / positives.sum(1).clamp(min=1)


def distillation(a, b, teacher_a, teacher_b):
    student, teacher = scores(a, b).log_softmax(1), scores(teacher_a, teacher_b).log_softmax(1)
    return F.kl_div(student, teacher, reduction="none", log_target=True).sum(1)


def soft_labels(a, b, targets, mask):
    logp = scores(a, b).masked_fill(mask, -torch.inf).log_softmax(1)
    return -(logp.masked_fill(mask, 0) * wide(targets).square()).sum(1)


def vectors(a, b, rows, columns, scale):
    z = torch.tanh(scores(a, b) * scale + columns) * rows[:, None]
    return z.logsumexp(1) * scale + rows, (z * columns).mean(1)


def loss_and_statistics(a, b, labels, bias):
    z = scores(a, b) + bias
    return z.detach().mean(1), F.cross_entropy(z, labels, reduction="sum")


def margin(a, b, labels, scale):
    z = scores(a, b)
    own = z.gather(1, labels[:, None])
    return F.cross_entropy(
        z.scatter(1, labels[:, None], own.sin()) * scale, labels, reduction="none"
    )


def twice(a, b):
    lse = scores(a, b).logsumexp(1)
    return lse, lse.sum(), lse * 1


LOSSES = {
    "picks": Loss(
        "zr", "l", softmax_of("x2") + f"results(lse, {pick('z', 'x3')})", logsumexp_and_pick
    ),
    "entropy": Loss("z", "", softmax_of("x2") + "results(-row_sum(x0, exp(logp) * logp))", entropy),
    "weighted sum": Loss(
        "zc",
        "c",
        "results(row_exp_sum(x0, x2, x2 * x3) / row_exp_sum(x0, x2, 1))",
        lambda a, b, c: (scores(a, b).softmax(1) * scores(a, b) * c).sum(1),
    ),
    "siglip": Loss(
        "zssr",
        "ssi",
        "results(total(-row_sum(x0, logsigmoid(where(int_eq(x0, x5), 1, -1) * (x2 * x3 + x4)))))",
        siglip,
    ),
    "supcon": Loss(
        "zrcr",
        "ghi",
        "own = int_eq(x0, x5); positive = logical_and(int_eq(x3, x4), logical_not(own)); "
        + softmax_of("where(own, -1e4, x2 / 0.5)")
        + "results(-row_sum(x0, logp * positive) / clamp_min(row_sum(x0, positive * 1), 1))",
        supcon,
    ),
    "distillation": Loss(
        "zz",
        "ab",
        softmax_of("x2")
        + softmax_of("x3", "2")
        + "results(row_sum(x0, exp(logp2) * (logp2 - logp)))",
        distillation,
    ),
    "gather": Loss(
        "zk",
        "k",
        softmax_of("x2") + "results(gathered(logp, x3))",
        lambda a, b, columns: scores(a, b).log_softmax(1).gather(1, columns),
    ),
    "matrices": Loss(
        "ztt",
        "tm",
        softmax_of("where(x4, -inf, x2)") + "results(-row_sum(x0, where(x4, 0, logp) * x3 ** 2))",
        soft_labels,
    ),
    "vectors": Loss(
        "zrcs",
        "rcs",
        softmax_of("tanh(x2 * x5 + x4) * x3") + "results(lse * x5 + x3, row_sum(x0, z * x4) / x1)",
        vectors,
    ),
    "total": Loss(
        "zrc",
        "lc",
        softmax_of("x2 + x4")
        + f"results(detach(row_sum(x0, z) / x1), total(lse - {pick('z', 'x3')}))",
        loss_and_statistics,
    ),
    "margin": Loss(
        "zrs",
        "ls",
        softmax_of(f"where(int_eq(x0, x3), sin({pick('x2', 'x3')}), x2) * x4")
        + f"results(-{pick('logp', 'x3')})",
        margin,
    ),
    "one result twice": Loss("z", "", softmax_of("x2") + "results(lse, total(lse), lse)", twice),
    "vector outside": Loss(
        "zr",
        "r",
        softmax_of("x2") + "results(lse * x3)",
        lambda a, b, weights: scores(a, b).logsumexp(1) * weights,
    ),
}
MAXIMA = Loss(
    "z",
    "",
    "results(row_max(x0, x2), row_argmax(x0, x2), -row_amax(x0, -x2))",
    lambda a, b: (*scores(a, b).max(1), scores(a, b).amin(1)),
)


@pytest.fixture(params=["cpu", *(pytest.param(x, marks=pytest.mark.gpu) for x in ("0", "1"))],
                ids=["cpu", "native", "portable"])  # fmt: skip
def device(request, monkeypatch):
    """A GPU runs each test on the kernels that are tuned for it, and on the portable ones."""
    if request.param == "cpu":
        return "cpu"
    monkeypatch.setenv("FUSED_BACKEND_PORTABLE", request.param)
    return "cuda"


def call_of(loss, d, dtype, saves_scores=False):
    arguments = loss.arguments(d=d, dtype=dtype), loss.roles, loss.formula, saves_scores
    return OpCall.of(REDUCE_PAIRS, arguments, {})
