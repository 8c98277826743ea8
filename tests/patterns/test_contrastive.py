import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from torch import nn

from support import (
    QUICK,
    arange,
    assert_agrees,
    assert_left_alone,
    assert_replaced,
    explain,
    largest_tensor,
    on_fake_gpu,
    outcome,
    randn,
    rewritten,
)

INF = float("inf")


def eye(x, dtype=torch.bool):
    return torch.eye(len(x), dtype=dtype, device=x.device)


def in_batch(logits):
    return F.cross_entropy(logits, arange(logits))


def clip(a, b, scale):
    logits = scale.exp() * a @ b.T
    return in_batch(logits) + in_batch(logits.T)


def clip_with_accuracy(a, b):
    logits = a @ b.T
    loss = 0.5 * in_batch(logits)
    loss += in_batch(b @ a.T) / 2
    return loss, logits.argmax(1), logits.argmax(0)


def clip_with_one_side_reported(a, b):
    by_rows = in_batch(a @ b.T)
    return by_rows + in_batch(b @ a.T), by_rows


def clip_with_one_side_detached(a, b):
    return in_batch(a @ b.T) + in_batch(b @ a.T).detach()


def infonce(q, p, n):
    own = F.cosine_similarity(q, p) / 0.2
    others = F.normalize(q) @ F.normalize(n).T / 0.2
    return (torch.cat([own[:, None], others], 1).logsumexp(1) - own).mean()


def infonce_by_labels(q, p, n):
    q, p, n = (x / x.norm(dim=1, keepdim=True) for x in (q, p, n))
    logits = torch.cat([(q * p).sum(1, keepdim=True), q @ n.T], 1)
    return F.cross_entropy(logits * 7, torch.zeros(len(q), dtype=torch.long, device=q.device))


def partner_by_rolled_mask(a, b):
    logits = F.cosine_similarity(a[:, None], a[None], dim=-1).masked_fill_(eye(a), -9e15) / 0.5
    return (logits.logsumexp(-1) - logits[eye(a).roll(len(a) // 2, 0)]).mean()


def two_blocks_with_a_large_penalty(a, b):
    logits = torch.cat([a @ b.T, a @ a.T - eye(a, a.dtype) * 1e9], 1)
    return in_batch(logits / 2)


def diagonal_filled_in_place(a, b):
    logits = a @ a.T
    logits.fill_diagonal_(-INF)
    return F.cross_entropy(logits, arange(a).roll(1)), logits.argmax(1)


def diagonal_assigned(a, b):
    first, second = a @ a.T, a @ b.T
    first[arange(a), arange(a)] = -INF
    second[eye(a)] = -3.0
    return first.logsumexp(1) + second.logsumexp(1)


def softmax_by_hand(a, b):
    exps = (a @ b.T).exp()
    return -(exps / exps.sum(0, keepdim=True)).log().diagonal().sum()


def with_z_loss(a, b):
    logits = a @ b.T
    return in_batch(logits) + 0.1 * logits.logsumexp(1).square().mean()


def own_predictions(a, b):
    logits = a @ b.T
    return F.cross_entropy(logits, logits.detach().argmax(1))


def positions_compared(a, b):
    others = arange(a)[:, None] != arange(a)
    return torch.where(others, a @ b.T, -INF).logsumexp(1)


def accuracy_without_grad(a, b):
    logits = torch.cat([(a * b).sum(1, keepdim=True), a @ b.flip(0).T], 1)
    with torch.no_grad():
        best, column = logits.max(1)
    return F.cross_entropy(logits, (arange(a) * 7) % 5, ignore_index=2), best, column


def four_blocks(a, b):
    def others(x):
        return (x @ x.T)[~eye(x)].view(len(x), -1)

    logits = torch.cat([torch.cat([a @ b.T, others(a)], 1), torch.cat([b @ a.T, others(b)], 1)])
    return F.cross_entropy(logits / 0.5, arange(a).repeat(2)), logits.argmax(1)


def smoothed_by_hand(a, b):
    log_p = F.linear(a, b, b[:, 0]).log_softmax(-1)
    return (-0.9 * log_p.gather(-1, arange(a)[:, None] // 2)[:, 0] - 0.1 * log_p.mean(-1)).mean()


def with_a_logit_bias(a, b):
    logits = a @ b.T + b[0, 0]
    return in_batch(logits) + in_batch(logits.T) + logits.trace()


def ratio_with_eps(a, b):
    exps = (a @ b.T).exp()
    return -(exps / (exps.sum(1, keepdim=True) + 0.5)).diagonal().log()


def scattered_mask(a, b):
    keep = a.new_ones(len(a), len(b)).scatter(1, arange(a)[:, None], 0)
    return ((a @ b.T).exp() * keep).sum(1)


SPELLINGS = [
    four_blocks,
    smoothed_by_hand,
    with_a_logit_bias,
    ratio_with_eps,
    scattered_mask,
    lambda a, b: in_batch(30 * torch.sigmoid(a @ b.T / 0.75)),
    lambda a, b: in_batch((b @ a.T + a[:, 0]).T + b[:, 1]),
    lambda a, b: F.cross_entropy(a @ b.T, eye(a, a.dtype)),
    lambda a, b: -(eye(a, a.dtype) * (a @ b.T).log_softmax(0)).mean(),
    lambda a, b: -((a @ b.T).log_softmax(1) * (arange(a)[:, None] * 2 - 3 == arange(b))).sum(1),
    lambda a, b: (a @ b.T).log_softmax(1)[[0, 0, -1, 5], [3, 4, 2, -2]],
    partner_by_rolled_mask,
    two_blocks_with_a_large_penalty,
    diagonal_filled_in_place,
    diagonal_assigned,
    softmax_by_hand,
    with_z_loss,
    own_predictions,
    positions_compared,
    accuracy_without_grad,
    lambda a, b: clip(a, b, a[0, 0]),
    clip_with_accuracy,
    clip_with_one_side_reported,
    clip_with_one_side_detached,
    lambda a, b: 0.3 * in_batch(a @ b.T) + 0.7 * in_batch(b @ a.T),
    lambda a, b: torch.add(in_batch(a @ b.T), in_batch(b @ a.T), alpha=2),
    lambda a, b: in_batch(a @ b.T) + in_batch(2 * b @ a.T),
    lambda a, b: in_batch(a @ b.T) + in_batch(a @ b.T),
    lambda a, b: in_batch(a @ b.T) + in_batch(b @ a.detach().T),
    lambda a, b: in_batch(a @ b.T) + F.cross_entropy(b @ a.T, arange(a), reduction="sum"),
    lambda a, b: infonce(a, b, b.flip(0)[1:]),
    lambda a, b: in_batch(3 * torch.tanh(F.linear(a, b, b[:, 0]) / 3)),
    lambda a, b: in_batch(torch.einsum("di,jd->ij", a.T, b) + b[:, 1] - a[:, :1]),
    lambda a, b: -(a @ b.T).softmax(1)[arange(a), -1 - arange(a)].log(),
    lambda a, b: (-F.log_softmax(a @ b.T, 1)).diag().sum(),
    lambda a, b: (a[:, None] * b).sum(2).logsumexp(0),
    lambda a, b: F.cross_entropy(a @ b.T, arange(a) // 2, b[:, 0].detach().exp(), ignore_index=1),
    lambda a, b: F.cross_entropy(
        (a @ b.T)[2:, :-3], arange(a)[2:] // 2, reduction="none", label_smoothing=0.2
    ),
    lambda a, b: F.cross_entropy(
        (a.view(2, -1, 8) @ b.T).transpose(1, 2), arange(a).view(2, -1), reduction="none"
    ),
    lambda a, b: in_batch(a @ b.T) + F.cross_entropy(b @ a.T, arange(a).flip(0)),
    lambda a, b: F.cross_entropy((a @ b.T)[~eye(a)].view(len(a), -1), arange(a) // 2),
]


@pytest.mark.parametrize("program", SPELLINGS)
def test_spellings(program, device):
    args = [(randn(26, 8, grad=False, device=device) / 2).requires_grad_() for _ in range(2)]
    assert_replaced("contrastive", program, *args)
    assert largest_tensor(program, args) <= 2 * 26 * 8


@pytest.mark.parametrize("program", SPELLINGS)
def test_spellings_with_symbolic_sizes(program):
    args = [(randn(26, 8, grad=False) / 2).requires_grad_() for _ in range(2)]
    assert_replaced("contrastive", program, *args, dynamic=True)


def test_snapshots():
    assert_expected_inline(
        rewritten(lambda a, b: in_batch(a @ b.T / 0.5), randn(5, 8), randn(7, 8)),
        """\
arange_1 = torch.arange(5, device = device(type='cpu'))
similarity_cross_entropy = fused.similarity_cross_entropy(a, b, arange_1, None, None, None, factor = 2.0, softcap = None, argmax = False, ignore_index = -100, label_smoothing = 0.0, reduction = 'mean')
getitem = similarity_cross_entropy[0]
return (getitem,)""",
    )
    assert_expected_inline(
        rewritten(clip, randn(5, 8), randn(5, 8), randn()),
        """\
exp = scale.exp()
mul = exp * a
symmetric_cross_entropy = fused.symmetric_cross_entropy(mul, b, None, factor = 1.0, argmax = False, reduction = 'mean')
getitem = symmetric_cross_entropy[0]
return (getitem,)""",
    )


def test_evenly_weighted_sides_are_one_op():
    assert "symmetric_cross_entropy" in rewritten(clip_with_accuracy, randn(5, 8), randn(5, 8))


@pytest.mark.parametrize("program", [infonce, infonce_by_labels])
def test_a_small_infonce_without_gradients_is_one_op(program, device):
    args = [randn(rows, 8, grad=False, device=device) for rows in (5, 5, 9)]
    assert_replaced("contrastive", program, *args)
    assert len(rewritten(program, *args).splitlines()) == 2


@pytest.mark.parametrize(
    "change",
    [
        lambda own, others: (own * 2, others),
        lambda own, others: (own, others + 1),
        lambda own, others: (own.flip(0), others),
    ],
)
def test_near_misses_of_the_whole_infonce(change):
    def program(q, p, n):
        own = F.cosine_similarity(q, p)
        joined, others = change(own, F.normalize(q) @ F.normalize(n).T)
        return (torch.cat([joined[:, None], others], 1).logsumexp(1) - own).mean()

    assert_agrees(program, *(randn(rows, 8, grad=False) for rows in (5, 5, 9)))


def both_ways(z):
    return F.cross_entropy(z, arange(z)) + F.cross_entropy(z.T, arange(z))


def own_log_probability(z):
    return z.log_softmax(1).gather(1, arange(z)[:, None])


def with_z_loss(z):
    return F.cross_entropy(z, arange(z)) + z.logsumexp(1).square().mean()


@pytest.mark.parametrize("is_logged_first", [False, True])
@pytest.mark.parametrize("logged", [both_ways, own_log_probability, with_z_loss])
@pytest.mark.parametrize("loss", [both_ways, own_log_probability, with_z_loss, torch.diagonal])
def test_a_softmax_that_is_only_logged_takes_no_gradient_away(loss, logged, is_logged_first):
    def program(a, b):
        z = a @ b.T
        before = torch.no_grad()(logged)(z) if is_logged_first else None
        return loss(z / 0.3), before if is_logged_first else logged(z.detach())

    assert_replaced("contrastive", program, randn(6, 8), randn(6, 8))


def edited(a, b):
    logits = a @ b.T
    logits[0] = 0
    return in_batch(logits)


@pytest.mark.parametrize(
    ("reason", "program"),
    [
        ("is written to later", edited),
        (None, lambda a, b: (a @ b.T).softmax(1) @ b),
        ("splits their columns", lambda a, b: in_batch((a @ b.T).view(4, -1).T.reshape(6, -1))),
        ("torch.float64", lambda a, b: in_batch(a.double() @ b.double().T)),
        ("several dimensions", lambda a, b: (a @ b.T).logsumexp((0, 1))),
    ],
)
def test_near_misses(reason, program):
    assert_left_alone("contrastive", reason, program, randn(6, 4), randn(6, 4))


@pytest.mark.parametrize("breaks", [False, True])
def test_a_queue_that_is_overwritten_before_backward(breaks, device):
    class Queue(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("keys", torch.randn(8, 20))

        def forward(self, q):
            loss = in_batch(q @ self.keys.clone())
            if breaks:
                torch._dynamo.graph_break()
            self.keys[:, : len(q)] = q.detach().T
            return loss

    report = assert_agrees(
        Queue().to(device), randn(6, 8, device=device), options={"fused.policy": "always"}
    )
    assert report.matches[0].replaced


@pytest.mark.parametrize("joined", [False, True])
@pytest.mark.parametrize("label", [-1, 7])
def test_a_label_out_of_range_is_an_error(label, joined):
    def program(a, b, labels):
        return F.cross_entropy(torch.cat([a[:, :1], a @ b[1:].T], 1) if joined else a @ b.T, labels)

    with pytest.raises((IndexError, RuntimeError), match="out of"):
        outcome(
            program,
            (randn(2, 8), randn(7, 8), torch.tensor([0, label])),
            compiler=lambda f: torch.compile(f, backend="fused", options=QUICK),
        )


def test_a_temperature_that_changes_does_not_recompile():
    compiled = torch.compile(
        lambda a, b, t: in_batch(a @ b.T / t), backend="fused", options=QUICK, dynamic=True
    )
    a, b = randn(6, 8), randn(7, 8)
    compiled(a, b, 0.5)
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(compiled(a, b, 0.25), in_batch(a @ b.T / 0.25))


class TestPolicy:
    def report(self, program, rows=20000):
        return on_fake_gpu(
            program, lambda: [torch.empty(rows, 256, requires_grad=True) for _ in range(2)]
        ).matches[0]

    def test_a_large_loss_under_autocast_is_taken(self):
        match = self.report(lambda a, b: in_batch(a.bfloat16() @ b.bfloat16().T))
        assert (match.replaced, match.saved_bytes) == (True, 2 * 20000**2)

    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
    def test_float16_must_also_pay_for_its_scaling(self, dtype):
        def clip(a, b):
            logits = a.to(dtype) @ b.to(dtype).T
            return in_batch(logits) + in_batch(logits.T)

        assert self.report(clip, rows=7504).replaced == (dtype == torch.bfloat16)

    @pytest.mark.parametrize(
        ("dtype", "precision", "classes", "width"),
        [(torch.float16, "ieee", 32001, 1024), (torch.float32, "tf32", 20000, 1024)],
    )
    def test_a_wide_head_is_taken(self, dtype, precision, classes, width, matmul_settings):
        matmul_settings.fp32_precision = precision
        (match,) = on_fake_gpu(
            lambda a, b: in_batch(a @ b.T),
            lambda: [
                torch.empty(n, width, dtype=dtype, requires_grad=True) for n in (12000, classes)
            ],
        ).matches
        assert match.replaced

    def test_a_small_loss_is_left(self):
        assert not self.report(lambda a, b: in_batch(a @ b.T), rows=16).replaced

    def test_returned_logits_are_deferred(self):
        assert self.report(lambda a, b: (in_batch(logits := a @ b.T), logits)).deferred

    def test_returned_logits_that_must_be_stored_are_reported_with_their_cost(self):
        reason = self.report(lambda a, b: (in_batch(logits := a @ b.T), logits.detach())).reason
        assert "test_contrastive.py" in reason and "also returned" in reason and "1.6 GB" in reason


def test_the_op_in_the_way_is_reported():
    (match,) = explain(
        lambda a, b: in_batch((a @ b.T).erfc() * 2), randn(3, 8), randn(4, 8)
    ).matches
    assert "go through erfc at test_contrastive.py" in match.reason


def test_a_gather_from_a_vector_by_an_index_without_dimensions_is_reported():
    def program(query, keys, label):
        return -(query * keys).sum(-1).log_softmax(0).gather(0, label)

    args = randn(4), randn(30, 4), torch.tensor(3)
    assert_left_alone("contrastive", "must gather from every row", program, *args)


def test_a_gradient_through_the_positive_alone_is_kept():
    def program(q, p, n):
        own = F.cosine_similarity(q, p)
        with torch.no_grad():
            logits = torch.cat([own[:, None], F.normalize(q) @ F.normalize(n).T], 1)
        return (logits.logsumexp(1) - own).mean()

    assert_replaced("contrastive", program, randn(5, 8), randn(5, 8), randn(9, 8))
