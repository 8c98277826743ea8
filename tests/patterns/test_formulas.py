"""Losses that no kernel was written for: any formula over products, and any of its reductions."""

import math
import re

import pytest
import torch
import torch.nn.functional as F

from fused_backend import _rewrite
from fused_backend._observers import listening

from support import (
    ALWAYS,
    arange,
    assert_agrees,
    assert_left_alone,
    assert_replaced,
    compiled_outcome,
    largest_tensor,
    on_fake_gpu,
    ops_that_run,
    outcome,
    randn,
    replaced,
    rewritten,
    widened,
)

M, N, D = 24, 40, 4
INF = torch.inf


def picked(z, y):
    return z.gather(-1, y.unsqueeze(-1)).squeeze(-1)


def teacher(a, b):
    """Of another width."""
    return a.detach()[:, :3].cos() @ b.detach()[:, :3].T


def entropy(a, b, y):
    log_p = (a @ b.T).log_softmax(1)
    return -(log_p.exp() * log_p).sum(1)


def policy_gradient(a, b, y):
    z = a @ b.T / 0.7
    ratio = (picked(z.log_softmax(1), y) + 3).exp()
    gain = torch.minimum(ratio * a[:, 0].detach(), ratio.clamp(0.8, 1.2) * a[:, 0].detach())
    return -gain.mean() - 0.1 * (z.logsumexp(1) - (z.softmax(1) * z).sum(1)).mean()


def categorical(a, b, y):
    policy = torch.distributions.Categorical(logits=a @ b.T, validate_args=False)
    return policy.log_prob(y), policy.entropy()


def loss_beside_metrics(a, b, y):
    z = a @ b.T
    with torch.no_grad():
        metrics = (z.argmax(1) == y).sum(), torch.special.xlogy(z.softmax(1), z.softmax(1)).sum()
    return F.cross_entropy(z, y), *metrics


def kl_divergence(a, b, y):
    return F.kl_div((a @ b.T).log_softmax(1), teacher(a, b).softmax(1), reduction="batchmean")


def jensen_shannon(a, b, y):
    p, q = (a @ b.T).log_softmax(1), teacher(a, b).log_softmax(1)
    mixture = torch.logaddexp(p, q) - math.log(2)
    return (p.exp() * (p - mixture) + q.exp() * (q - mixture)).sum(1).mean()


def sigmoid_pairs(a, b, y):
    signs = 2 * torch.eye(M, N, device=a.device) - 1
    return -F.logsigmoid(signs * (a @ b.T * a[0, 0].exp() + b[0, 0])).sum() / M


def same_class(a, b, y):
    z = a @ a.T
    others = ~torch.eye(M, dtype=torch.bool, device=a.device)
    log_p = z - z.masked_fill(~others, -INF).logsumexp(1, keepdim=True)
    return (log_p * ((y[:, None] % 3 == y % 3) & others)).sum(1)


def uniformity(a, b, y):
    return (a @ a.T).cos().logsumexp(1).mean()


def margin(a, b, y):
    cosine = F.normalize(a) @ F.normalize(b).T
    turned = (cosine.clamp(-0.99, 0.99).acos() + 0.3).cos()
    return F.cross_entropy(8 * torch.where(y[:, None] == arange(b), turned, cosine), y)


def hardest_negatives(a, b, y):
    z = a @ b[:M].T
    gaps = [(0.2 + z - z.diag().view(shape)).clamp(min=0) for shape in ((M, 1), (1, M))]
    eye = torch.eye(M, dtype=torch.bool, device=a.device)
    return sum(x.masked_fill(eye, 0).max(1 - dim).values.sum() for dim, x in enumerate(gaps))


def masked_by_a_guide(a, b, y):
    z, guide = a @ b.T, teacher(a, b)
    z[guide > picked(guide, y)[:, None]] = -INF
    return F.cross_entropy(z, y)


def multi_label(a, b, y):
    wanted = (y[:, None] % 5 == arange(b) % 5).to(a.dtype)
    return F.binary_cross_entropy_with_logits(a @ b.T, wanted, pos_weight=b[:, 0].detach().exp())


def by_sequences(a, b, y):
    logits = (a.view(4, -1, D) @ b.T)[:, :-1]
    pairs = zip(logits, y.view(4, -1)[:, 1:], strict=True)
    return torch.stack([picked(z.log_softmax(-1), labels) for z, labels in pairs])


def by_chunks(a, b, y):
    z = a @ b.T
    return picked(z, y) - torch.cat([chunk.logsumexp(1) for chunk in z.split(7)])


FORMULAS = [
    entropy,
    policy_gradient,
    loss_beside_metrics,
    kl_divergence,
    jensen_shannon,
    sigmoid_pairs,
    same_class,
    uniformity,
    margin,
    hardest_negatives,
    masked_by_a_guide,
    multi_label,
    by_sequences,
    by_chunks,
    lambda a, b, y: F.cross_entropy((a @ b.T).sin() * a[:, :1], y),
    lambda a, b, y: F.cross_entropy((a @ b.T).detach() * a[0, 0], y),
    lambda a, b, y: F.cross_entropy(a @ b.T, teacher(a, b).softmax(1), label_smoothing=0.1),
    lambda a, b, y: F.cross_entropy(a @ b.T + 2 * (a[:, :2].tanh() @ b[:, 2:].T), y),
    lambda a, b, y: F.cross_entropy((a @ b.T).masked_fill(arange(b) >= 37, -INF), y % 37),
    lambda a, b, y: (a @ b.T).log_softmax(1).gather(1, torch.stack([y, y // 2, y // 2], 1)),
    lambda a, b, y: F.mse_loss(a @ b.T, teacher(a, b)) + F.huber_loss(a @ b.T, teacher(a, b)),
    lambda a, b, y: ((z := a @ b.T).relu().sum(0), z.amax(1), z.argmin(0), (z > 1).any(1)),
    lambda a, b, y: ((z := a @ b.T) - z.mean(1, keepdim=True)).square().mean(1),
]


def arguments(device="cpu", dtype=torch.float32):
    a, b = (randn(rows, D, device=device, dtype=dtype) for rows in (M, N))
    return a, b, torch.randint(N, (M,)).to(device)


@pytest.mark.parametrize("program", FORMULAS)
def test_formulas(program, device):
    assert_replaced("contrastive", program, *arguments(device))
    assert largest_tensor(program, arguments(device)) < M * M


@pytest.mark.parametrize("program", FORMULAS)
def test_formulas_with_symbolic_sizes(program):
    assert_replaced("contrastive", program, *arguments(), dynamic=True)


@pytest.mark.parametrize("program", [policy_gradient, kl_divergence, sigmoid_pairs, by_chunks])
def test_formulas_through_inductor(program, device):
    assert_replaced("contrastive", program, *arguments(device), options=ALWAYS)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("program", [entropy, kl_divergence, by_sequences])
def test_formulas_in_16_bits(program, dtype, device):
    assert_replaced("contrastive", program, *arguments(device, dtype))


@pytest.mark.parametrize("program", [by_sequences, by_chunks, loss_beside_metrics, jensen_shannon])
def test_one_op_serves_all_reductions(program):
    code = rewritten(program, *arguments())
    assert len(re.findall(r"= fused\._?(similarity|reduce_pairs)", code)) == 1


@pytest.mark.parametrize("program", [policy_gradient, loss_beside_metrics, sigmoid_pairs])
def test_a_sum_over_the_rows_forms_its_gradients_in_forward(program):
    torch.compiler.reset()
    options = ALWAYS | {"fused.downstream": "aot_eager"}
    results = torch.compile(program, backend="fused", options=options)(*arguments())
    loss = results[0] if isinstance(results, tuple) else results
    assert "fused::_sweep_pairs" not in ops_that_run(loss.backward)


def test_a_categorical_distribution(device):
    assert assert_replaced("contrastive", categorical, *arguments(device)).matches[0].saved_bytes


def test_rows_that_a_mask_selects_need_no_other_logits():
    def program(a, b, y):
        return F.cross_entropy((a @ b.T)[(mask := y > 9)], y[mask])

    assert_replaced("contrastive", program, *arguments())
    assert largest_tensor(program, arguments()) < M * M


@pytest.mark.parametrize("least", [9, N], ids=["some", "none"])
@pytest.mark.parametrize(
    "loss",
    [
        lambda a, b, y, mask: F.cross_entropy((a @ b.T)[mask], y[mask], b[:, 0].detach().exp()),
        lambda a, b, y, mask: F.cross_entropy((a[mask] @ b.T).sin(), y[mask]),
        lambda a, b, y, mask: F.cross_entropy(
            torch.cat([a[mask] @ x.T for x in (b, a)], 1), y[mask]
        ),
        lambda a, b, y, mask: (a @ b.T)[mask].log_softmax(1).mean(),
    ],
)
def test_a_number_of_rows_that_depends_on_data(loss, least, device):
    assert_replaced("contrastive", lambda a, b, y: loss(a, b, y, y > least), *arguments(device))


def eye(rows, columns=None):
    return torch.eye(rows, columns or rows, dtype=torch.bool)


@pytest.mark.parametrize(
    "read",
    [
        lambda z, y: z[:, :M].masked_fill(((y[:, None] % 4 == y % 4) | eye(M)).roll(3, 1), -9).exp().sum(1),
        lambda z, y: z.T.log_softmax(1).trace().detach(),  # torch 2.11 has a wrong gradient for it
        lambda z, y: (z.logsumexp(1), z[:0].mean()),
        lambda z, y: (z.exp() * eye(M, N).masked_fill(y[:, None] > 9, 2)).sum(1),
        lambda z, y: z.masked_fill((y[:, None] - arange(z.T)).to(torch.uint8) == -1, -9).exp().sum(1),
        lambda z, y: (z.exp() * (eye(M, N).bfloat16() / 10 > y.max() / (10 * y.max()))).sum(1),
        lambda z, y: [F.cross_entropy(z, y, label_smoothing=0.1, reduction=x) for x in ("sum", "none")],
        lambda z, y: sum(F.cross_entropy(z[i : i + 16], y[i : i + 16], reduction="sum") for i in (0, 16, 32)),
        lambda z, y: z.view(4, -1, N).index_select(0, y[0] % 4).logsumexp(-1),
    ],
    ids=[
        "rolled mask", "tall trace", "empty mean", "filled truth", "wrapped scalar", "rounded scalar",
        "two reductions", "slice past the end", "index without dimensions",
    ],
)  # fmt: skip
def test_the_corners_of_torchs_ops(read):
    assert_replaced("contrastive", lambda a, b, y: read(a @ b.T, y), *arguments())


def test_a_mask_that_is_rolled_many_times_is_read_quickly():
    def program(a, b, mask):
        for shift in range(40):
            mask = mask & mask.roll(shift + 1, 1)
        return (a @ b.T).masked_fill(mask, -9).logsumexp(1)

    assert assert_agrees(program, *arguments()[:2], torch.rand(M, N) > 0.99).matches


@pytest.mark.parametrize(
    "use",
    [
        lambda z, y: F.cross_entropy(z.scatter(1, y[:, None], 3.0), y),
        lambda z, y: z.scatter(1, y[:, None], 3.0)[:, :9].logsumexp(1),
        lambda z, y: (
            z.logsumexp(1),
            z.where(torch.zeros_like(z, dtype=torch.bool).scatter(1, y[:, None], True), 0).sum(1),
        ),
    ],
)
def test_an_overwritten_entry_that_lies_beyond_the_first_piece(use, device):
    def program(a, b, y):
        return use(torch.cat([a @ b[:15].T, a @ b[15:].T], 1), y)

    assert_replaced("contrastive", program, *arguments(device))


@pytest.mark.parametrize(
    "use",
    [
        lambda z, y: z.log_softmax(1).max(1).values,
        lambda z, y: z.logsumexp(1) - z.max(1).values,
        lambda z, y: 0.6 * F.cross_entropy(z, y) + 0.4 * F.cross_entropy(z, y.clamp(min=1)),
    ],
    ids=["best log-probability", "gap to the maximum", "mixup"],
)
def test_the_small_gradient_of_confident_rows_is_not_lost_in_rounding(use, device):
    b = F.normalize(randn(N, 64, grad=False, device=device))
    a, b = (x.bfloat16().requires_grad_() for x in (9 * b[1 : M + 1], b))
    assert_replaced("contrastive", lambda a, b: use(widened(a @ b.T), arange(a) + 1), a, b)


@pytest.mark.parametrize("reduction", ["none", "sum"])
def test_huge_weights_of_a_softmax_do_not_absorb_the_gradient_of_another_loss(reduction, device):
    def program(a, b, peaks, labels):
        z = (a @ b.T) + 1e9 * F.one_hot(peaks, len(b))
        expected = (z.softmax(1) * z).sum(1)
        expected = expected.sum() if reduction == "sum" else expected
        return expected + F.cross_entropy(z, labels, reduction=reduction)

    peaks, labels = torch.randint(N, (2, M), device=device)
    operands = randn(M, D, device=device), randn(N, D, device=device)
    assert_replaced("contrastive", program, *operands, peaks, labels)


def test_a_result_keeps_its_gradient_for_scores_that_are_stored():
    def program(a, b, y):
        z = a @ b.T
        level = z.logsumexp(1, keepdim=True)
        return level.detach().mean(), (z * (2 * level)).cumsum(1)

    assert_replaced("contrastive", program, *arguments())


def test_a_product_that_the_program_repeats():
    def program(a, b, y):
        sequences = a.view(4, -1, D)
        return (sequences @ b.T).logsumexp(2), (sequences @ b.T).amax(2)

    assert len(assert_replaced("contrastive", program, *arguments()).matches) == 2


def test_a_sum_of_no_rows_takes_no_op():
    def program(a, b, y):
        z = a @ b.T
        return torch.where((y > 0).any(), F.cross_entropy(z, y), z[:0].sum())

    assert_replaced("contrastive", program, *arguments())
    assert "_reduce_pairs" not in rewritten(program, *arguments())


def test_a_total_whose_scores_are_reduced_only_inside_another_piece(device):
    def program(a, b, y):
        logits = torch.cat([a.sum(1, keepdim=True), (a @ b.T).sin()], 1)
        return F.cross_entropy(logits, torch.zeros(len(a), dtype=torch.long, device=a.device))

    assert_replaced("contrastive", program, *arguments(device))


@pytest.mark.parametrize("has_own_negatives", [False, True])
def test_a_constant_label_in_another_piece_under_inductor(has_own_negatives, device):
    def program(a, b, y):
        negatives = (b[:5] + a[:, None]) @ a[:, :, None] if has_own_negatives else a @ b.T
        logits = torch.cat([a.sum(1, keepdim=True), negatives.flatten(1)], 1)
        return F.cross_entropy(logits, torch.zeros(len(a), dtype=torch.long, device=a.device))

    assert_agrees(program, *arguments(device), options={"fused.policy": "always"})
    assert "fused._similarity_exp_sums" in rewritten(program, *arguments())


def test_log_probabilities_in_two_steps_are_one_result(device):
    """So forward can keep the scores' gradient, and backward needs no sweep."""

    def program(a, b, y):
        z = (a @ b.T).sin()
        return z.gather(1, y[:, None])[:, 0] - z.logsumexp(1)

    assert_replaced("contrastive", program, *arguments(device))
    assert "_reduce_pairs[1]" not in rewritten(program, *arguments())


def test_a_head_with_an_adapter_is_deferred(device):
    def program(a, b, y):
        z = a @ b.detach().T + (a[:, :2].tanh() @ b[:, 2:].T) * 0.5
        return F.cross_entropy(z, y), z

    assert assert_replaced("contrastive", program, *arguments(device)).matches[0].deferred


def test_a_tensor_that_comes_after_the_first_loss_takes_a_pass_of_its_own():
    def program(a, b, y):
        z = a @ b.T
        first = z.softmax(1).square().sum(1)
        return first, (z * (first.mean() + b @ a[0])).tanh().sum(1)

    assert_replaced("contrastive", program, *arguments())


def centred_after_a_cat(z):
    joined = torch.cat([z, z[:, :9] * 2], 1)
    return (joined - joined.mean(1, keepdim=True)).tanh().sum(1)


@pytest.mark.parametrize(
    ("reason", "program"),
    [
        ("formulas have no lgamma", lambda z: z.lgamma().logsumexp(1)),
        ("columns cannot be reduced", lambda z: (z.softmax(0) * z.softmax(1)).sum()),
        (
            "meet no other columns",
            lambda z: (z[:, :M][~eye(M)].view(M, M - 1) + z[:, 1:M]).logsumexp(1),
        ),
        ("must mark one column", lambda z: z[:, :M].log_softmax(1)[eye(M + 1)[1:, :M]].view(M - 1)),
        ("only single entries", lambda z: picked(z, arange(z))),
        ("each a part of its gradient", centred_after_a_cat),
    ],
)
def test_what_cannot_be_proved_equal_is_declined(reason, program):
    report = assert_agrees(lambda a, b, y: program(a @ b.T), *arguments(), fullgraph=True)
    assert [reason in match.reason for match in report.matches] == [True], str(report)


@pytest.mark.parametrize("column", [0, 1])
def test_a_gradient_of_zeros_is_not_turned_into_none(column):
    def program(own, a, b, y):
        z = torch.cat([own * 2, a @ b.T], 1)
        return z.detach().logsumexp(1) - z[:, column]

    assert_left_alone("contrastive", "others are detached", program, randn(M, 1), *arguments())


# At the edges of the rewrites


def odd_rows(number, device):
    return torch.tensor([0.0, number] * (M // 2), device=device)[:, None]


@pytest.mark.parametrize("number", [-1e30, -INF, INF, torch.nan])
@pytest.mark.parametrize(
    "use",
    [
        lambda z, y: (z.softmax(1) * arange(z.T)).sum(1),
        lambda z, y: F.cross_entropy(z - z.amax(1, keepdim=True).detach(), y, reduction="none"),
        lambda z, y: picked(z.log_softmax(1) * 2, y),
        lambda z, y: z.where(arange(z.T) == 5, 0).log_softmax(1).argmax(1),
        lambda z, y: F.cross_entropy(z, y) + 0.5 * z.logsumexp(1).mean(),
        lambda z, y: F.binary_cross_entropy_with_logits(z, (y[:, None] > 9).to(z).expand_as(z)),
        lambda z, y: F.smooth_l1_loss(z, torch.ones_like(z), reduction="none").sum(1),
    ],
    ids=["weighted", "below the maximum", "picked", "argmax", "one total", "logistic", "smooth L1"],
)
def test_extreme_rows(use, number, device):
    def program(a, b, y, shift):
        return use(a @ b.T + shift, y)

    assert_replaced("contrastive", program, *arguments(device), odd_rows(number, device))


@pytest.mark.parametrize("number", [-INF, -1e30, INF, torch.nan])
@pytest.mark.parametrize(
    "use",
    [
        lambda z: z.log_softmax(1).max(1).values,
        lambda z: (z - z.max(1, keepdim=True).values).where(arange(z.T) != 3, -2).logsumexp(1),
    ],
    ids=["best log-probability", "filled after the shift"],
)
def test_a_trained_maximum_beside_an_extreme_column(use, number, device):
    bias = randn(N, device=device)
    bias.data[8] = number
    assert_replaced("contrastive", lambda *x: use(F.linear(*x)), *arguments(device)[:2], bias)


def test_the_entries_beside_a_picked_one_get_the_nan_of_an_infinite_slope(device):
    def program(a, b, y, factor):
        z = a @ b.T
        return picked(z * factor, y), z.tanh().sum(0)

    assert_replaced("contrastive", program, *arguments(device), odd_rows(INF, device))


def test_the_gradient_of_a_low_logistic_logit_does_not_cancel(device):
    def program(a, b, y):
        z = a @ b.T - 30
        return 1e12 * F.binary_cross_entropy_with_logits(z, torch.zeros_like(z))

    args = arguments(device)
    compiler = lambda f: torch.compile(f, backend="fused", options=ALWAYS)  # noqa: E731
    with listening() as report:
        ours, theirs = (outcome(program, args, compiler=x)[0][1] for x in (compiler, None))
    assert report.matches[0].replaced
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=0)


@pytest.mark.parametrize("label", [-1, N])
def test_a_label_out_of_range_is_an_error(label):
    a, b, y = arguments()
    y[3] = label
    torch.compiler.reset()
    compiled = torch.compile(policy_gradient, backend="fused", options=ALWAYS)
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        compiled(a, b, y)


def test_ids_beyond_float32_stay_apart(device):
    def program(a, b, y, ids):
        return (a @ b.T).masked_fill(ids[:M, None] == ids, -INF).logsumexp(1)

    assert_replaced("contrastive", program, *arguments(device), 2**60 + torch.arange(N).to(device))


def test_a_deep_formula_is_declined_quickly():
    def program(a, b, y):
        z = a @ b.T
        for _ in range(300):
            z = z.sin() + z
        return z.logsumexp(1)

    report = assert_agrees(program, *(x.detach() for x in arguments()))
    assert "too many" in report.matches[0].reason


class TestPolicy:
    def match(self, program, rows, columns, width, build=False, **options):
        shapes = (rows, width), (columns, width)
        return on_fake_gpu(
            program,
            lambda: [
                *(torch.empty(x, dtype=torch.bfloat16, requires_grad=True) for x in shapes),
                torch.empty(rows, dtype=torch.int64),
            ],
            options,
            build,
        ).matches[0]

    def test_the_estimate_takes_a_large_loss_and_leaves_a_small_one(self):
        assert self.match(policy_gradient, 9000, 70000, 1024).replaced
        assert self.match(policy_gradient, 20000, 20000, 64).replaced
        assert "too few" in self.match(policy_gradient, 90, 700, 64).reason

    def test_whole_tiles_count_for_a_narrow_matrix(self):
        assert not self.match(entropy, 8_000_000, 16, 2).replaced

    def test_a_short_sum_is_left_for_inductor_to_fuse(self):
        def program(a, b, y):
            return (a[:, None] * b).sum(-1).float().sigmoid().sum(1)

        assert "so short a sum" in self.match(program, 20000, 20000, 3).reason

    @pytest.mark.parametrize(
        ("policy", "rows", "saves_scores"),
        [("auto", 9000, True), ("memory", 9000, False), ("auto", 900_000, False)],
    )
    def test_scores_are_kept_only_where_there_is_room(
        self, policy, rows, saves_scores, monkeypatch
    ):
        calls = []
        monkeypatch.setattr(_rewrite, "load_kernels_of", calls.extend)
        assert self.match(entropy, rows, 70000, 1024, build=True, policy=policy).replaced
        assert [call.arguments[0][3] for call in calls] == [saves_scores]

    @pytest.mark.parametrize(
        ("other", "a_is_b"),
        [(lambda a: a, True), (torch.Tensor.detach, False), (lambda a: a.flip(0), False)],
    )
    def test_a_product_of_one_tensor_with_itself_is_told(self, other, a_is_b, monkeypatch):
        def program(a, b, y):
            return (a @ other(a).T).float().sin().logsumexp(1).mean()

        calls = []
        monkeypatch.setattr(_rewrite, "load_kernels_of", calls.extend)
        assert self.match(program, 20000, 20000, 64, build=True).replaced
        assert [call.arguments[0][4] for call in calls] == [a_is_b]

    def test_two_passes_count_the_product_that_inductor_shares_once(self):
        def one_way(z, y):
            return F.cross_entropy(z.float().sin(), y)

        def both_ways(a, b, y):
            return one_way(z := a @ b.T, y) + one_way(z.T, y)

        assert self.match(lambda a, b, y: one_way(a @ b.T, y), 30000, 30000, 640).replaced
        assert "is faster" in self.match(both_ways, 30000, 30000, 640).reason

    def test_a_head_of_width_8192_is_taken(self):
        def head(a, b, y):
            return F.cross_entropy((a @ b.T).float(), y)

        assert self.match(head, 8192, 131072, 8192).replaced


@pytest.mark.parametrize("shift", [1.0, 1e3, 1e5])
def test_large_gradients_that_cancel_are_about_as_accurate_as_eagers(shift, device):
    """The squared error is constant, so its two gradients cancel, beside that of the softmax."""

    def program(a, b, shifts):
        z = a @ b.T
        moved = z + shifts
        return F.mse_loss(moved, z) + z.logsumexp(0).sum() + z.logsumexp(1).sum()

    a, b = randn(M, D, device=device), randn(N, D, device=device)
    shifts = torch.zeros(M, 1, device=device)
    shifts[::5] = shift
    assert_replaced("contrastive", program, a, b, shifts.requires_grad_())


@pytest.mark.parametrize("downstream", ["aot_eager", "inductor"])
@pytest.mark.parametrize("trains_the_loss", [True, False])
@pytest.mark.parametrize(
    "view",
    [lambda z: z[:, 1][:, None], lambda z: z.diagonal()],
    ids=["column", "diagonal"],
)
def test_a_view_taken_under_no_grad_requires_grad_and_passes_none_on(
    view, trains_the_loss, downstream, device
):
    def program(a, b, weight, labels):
        logits = (a @ b.T).tanh() * 3
        with torch.no_grad():
            part = view(logits)
            mean_without_grad = part.mean()
        with torch.set_grad_enabled(trains_the_loss):
            loss = F.cross_entropy(logits, labels)
        return loss, part.mean(), mean_without_grad, part * weight, part.clone()

    a, b, weight = (randn(*shape, device=device) for shape in [(6, 3), (7, 3), ()])
    options = ALWAYS | {"fused.downstream": downstream}
    assert_replaced("contrastive", program, a, b, weight, arange(a), options=options)


def test_a_view_taken_under_no_grad_passes_no_gradient_on_once_it_has_left_the_graph(device):
    def program(a, b):
        logits = a @ b.T
        with torch.no_grad():
            diagonal = logits.diagonal()
        return logits.logsumexp(1).sum(), diagonal

    def step(forward):
        a.grad = None
        loss, diagonal = forward(a, b)
        assert diagonal.requires_grad
        (loss + diagonal.sum()).backward()
        return a.grad

    a, b = randn(6, 3, device=device), randn(7, 3, device=device)
    compiled = torch.compile(program, backend="fused", options=ALWAYS)
    torch.testing.assert_close(step(compiled), step(program))


@pytest.mark.parametrize("huge", [3e38, math.inf])
def test_gelu_of_a_huge_logit_is_that_logit(huge, device):
    def program(a, b, bias):
        return F.gelu(a @ b.T + bias).amax(1)

    a, b, bias = (randn(*shape, grad=False, device=device) for shape in [(6, 3), (32, 3), (32,)])
    bias[5] = huge
    _, (largest,), report = compiled_outcome(program, a, b, bias)
    assert replaced(report) == ["contrastive"]
    assert torch.equal(largest, bias[5].expand(6))


@pytest.mark.parametrize("downstream", ["aot_eager", "inductor"])
@pytest.mark.parametrize(
    "using",
    [lambda z, x: z - 0.25 * (z > x), lambda z, x: z * x.detach()],
    ids=["compared", "detached"],
)
def test_a_statistic_that_another_pass_reads_without_a_gradient_gets_none(
    using, downstream, device
):
    """An optimizer decays a parameter whose gradient is zero, and skips one that has none."""

    def program(a, b, weights):
        z = a @ b.T
        z = using(z, (z.tanh() * weights).mean(1, keepdim=True))
        return z.logsumexp(0).sum(), z.logsumexp(1).sum()

    arguments = randn(M, D, device=device), randn(N, D, device=device), randn(N, device=device)
    options = {"fused.policy": "always", "fused.downstream": downstream}
    assert_replaced("contrastive", program, *arguments, options=options)
