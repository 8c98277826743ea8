"""Each rewrite at the edge of what it needs: infinities, NaNs, and huge or tiny magnitudes."""

import pytest
import torch
import torch.nn.functional as F

from fused_backend._observers import listening

from support import (
    ALWAYS,
    QUICK,
    assert_agrees,
    assert_left_alone,
    assert_replaced,
    compiled_outcome,
    error,
    randn,
    replaced,
    rewritten,
    widened,
)

INF, NAN, LEAST = torch.inf, torch.nan, torch.finfo(torch.float32).min
EXTREMES = [-1e4, -1e9, 1e9, -1e30, LEAST, -INF, INF, NAN]


def labels(z):
    return torch.arange(len(z), device=z.device)


def losses(z):
    return F.cross_entropy(z, labels(z), reduction="none")


def eye(z):
    return torch.eye(len(z), dtype=torch.bool, device=z.device)


def operands(device, scale=1.0, width=4):
    sides = (randn(rows, width, grad=False, device=device) for rows in (6, 9))
    return [x.mul_(scale).requires_grad_() for x in sides]


def odd_rows(number, device, width=1):
    column = torch.zeros(6, width, device=device)
    column[1::2] = number
    return column


# Rows that are shifted


USES = {
    "loss": lambda z, c: (losses(z), z.argmax(1)),
    "logsumexp": lambda z, c: (z.logsumexp(1), z.diagonal()),
    "by hand": lambda z, c: (z - z.max(1, keepdim=True).values.detach()).exp().sum(1).log(),
    "scaled": lambda z, c: losses(z / 4 + c[0]),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("shift", EXTREMES)
def test_a_row_shift_absorbs_the_logits_as_in_eager(use, shift, device):
    def program(a, b, shift, c):
        return USES[use](a @ b.T + shift, c)

    others = odd_rows(shift, device), randn(6, 9, device=device)
    assert_replaced("contrastive", program, *operands(device), *others)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("width", [8, 328])
@pytest.mark.parametrize("shift", [-1e30, LEAST])
def test_a_masked_row_has_the_loss_of_equal_logits(shift, width, dtype, device):
    def program(a, b, shift):
        z = (a @ b.T).float() + shift
        return losses(z), z.argmax(1)

    a, b = (x.detach().to(dtype).requires_grad_() for x in operands(device, 0.3, width))
    assert_replaced("contrastive", program, a, b, odd_rows(shift, device))


@pytest.mark.parametrize("shift", [3.0, -1e30, -INF])
def test_a_shift_of_joined_blocks_and_of_both_sides(shift, device):
    def program(a, b, rows, everywhere):
        joined = torch.cat([a[:, :2], (a @ a.T).masked_fill(eye(a), -2.0), a @ b.T], 1) + rows
        square = a @ b[:6].T + everywhere
        return losses(joined), losses(square) + losses(square.T)

    shifts = odd_rows(shift, device), torch.tensor(shift, device=device)
    assert_replaced("contrastive", program, *operands(device), *shifts)


def test_a_sum_of_exponentials_of_a_masked_row_has_no_gradient(device):
    def program(a, b, shift):
        return (a @ b.T + shift).exp().sum(1)

    assert_replaced("contrastive", program, *operands(device), odd_rows(-INF, device))


def test_a_huge_constant_absorbs_the_logits():
    assert_replaced("contrastive", lambda a, b: losses(a @ b.T - 1e30), *operands("cpu"))


def test_a_shift_after_a_cap(device):
    def program(a, b, shift):
        return losses((a @ b.T).tanh() + shift)

    assert_replaced("contrastive", program, *operands(device), odd_rows(-1e30, device))


# Blocks that are joined


@pytest.mark.parametrize("number", [-INF, LEAST, INF, NAN])
@pytest.mark.parametrize("use", [losses, lambda z: z.logsumexp(1)], ids=["loss", "logsumexp"])
def test_a_block_with_an_extreme_row(use, number, device):
    def program(a, b, own, padding):
        return use(torch.cat([a @ b.T, own + padding], 1))

    others = randn(6, 3, device=device), odd_rows(number, device, 3)
    assert_replaced("contrastive", program, *operands(device), *others)


@pytest.mark.parametrize("width", [4, 328])
def test_a_product_whose_columns_are_all_masked(width, device):
    def program(a, b, queue, unfilled):
        return losses(torch.cat([a @ b.T, a @ queue.T + unfilled], 1))

    queue, unfilled = randn(5, width, device=device), torch.full((5,), -INF, device=device)
    assert_replaced("contrastive", program, *operands(device, 0.3, width), queue, unfilled)


def test_a_shifted_part_of_a_stack_adds_nothing_to_other_blocks():
    def program(a, b, c):
        stacked = torch.cat([a[:3] @ b.T + 2, a[3:] @ b.T - 1])
        return losses(torch.cat([c, stacked], 1))

    assert_replaced("contrastive", program, *operands("cpu"), randn(6, 4))


# A label's logit against the maximum


@pytest.mark.parametrize(
    "loss",
    [
        lambda z, y, weight: F.nll_loss(z.log_softmax(1), y, weight, reduction="none"),
        lambda z, y, weight: (z.log_softmax(1) * weight[0]).gather(1, y[:, None]),
        lambda z, y, weight: F.cross_entropy(torch.cat([z, weight[:6, None]], 1), y),
        lambda z, y, weight: F.cross_entropy(z + weight[0], y, reduction="none"),
    ],
)
def test_a_large_logit_cancels_in_its_own_loss(loss, device):
    """The losses are near log 2, and the logits near 4096, whose spacing is 5e-4."""
    a, b = torch.full((6, 1), 64.0), torch.tensor([64, 64, 63, 1, 2, 3, 4, 5, 6])[:, None].float()
    y, weight = torch.tensor([0, 1] * 3), torch.rand(9) + 1
    tensors = (x.to(device) for x in (a, b, y, weight))
    assert_replaced("contrastive", lambda a, b, *others: loss(a @ b.T, *others), *tensors)


def test_the_maximum_of_huge_logits_cancels_in_a_softmax_by_hand(device):
    def program(a, b):
        z = a @ b.T
        below = z - z.max(1, keepdim=True).values
        return below.exp().sum(1).log() - below.diagonal()

    assert_replaced("contrastive", program, *(x.detach() for x in operands(device, 1e6, width=40)))


# Factors


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("size", [1e20, 1e-25])
@pytest.mark.parametrize("as_tensor", [False, True])
def test_factors_that_keep_a_product_in_range(as_tensor, size, dtype, device):
    def program(a, b, divisor):
        a, b = a / divisor, b / divisor
        return losses((a @ b.T).float())

    a, b = (x.detach().to(dtype).requires_grad_() for x in operands(device, size))
    divisor = torch.tensor(size, device=device) if as_tensor else size
    assert_replaced("contrastive", program, a, b, divisor)


@pytest.mark.parametrize("size", [1e37, 3e38])
def test_successive_factors_whose_product_is_beyond_float32(size, device):
    a, b = (x.detach() for x in operands(device, 1e-19))
    scale = torch.tensor(size, device=device)
    assert_replaced("contrastive", lambda a, b, s: losses(a @ b.T * 2 * s), a, b, scale)


def test_two_sides_with_their_own_factors_share_a_product_that_is_in_range(device):
    def clip(a, b, scale):
        return losses(scale * a @ b.T).mean() + losses(scale * b @ a.T).mean()

    a, b = (randn(6, 4, grad=False, device=device).mul_(1e19).requires_grad_() for _ in range(2))
    args = a, b, torch.tensor(2e-38, device=device)
    assert_replaced("contrastive", clip, *args)
    assert rewritten(clip, *args).count("= fused.") == 1


def test_the_greatest_entry_cancels_a_maximum_that_was_subtracted(device):
    def program(a, b):
        z = a @ b.T
        z = z - z.max(1, keepdim=True).values
        z = z - z.exp().sum(1, keepdim=True).log()
        return z.gather(1, torch.tensor([[0], [1], [2], [3], [4], [5]], device=a.device))

    a = randn(6, 64, grad=False, device=device) * 1e4
    assert_replaced("contrastive", program, a, torch.cat([a, -a]))


def test_a_tiny_temperature_that_is_trained(device):
    temperature = torch.tensor(1e-24, device=device, requires_grad=True)
    args = *operands(device, 1e-12), temperature
    assert_replaced("contrastive", lambda a, b, t: losses(a @ b.T / t), *args)


def test_constants_whose_product_leaves_float32_are_applied_in_turn(device):
    program = lambda a, b: losses(a @ b.T * 1e-25 * 1e-25)  # noqa: E731
    assert_replaced("contrastive", program, *operands(device, 1e18))


@pytest.mark.parametrize("scale", [INF, 0.0, -2.0])
@pytest.mark.parametrize(
    "use",
    [
        losses,
        lambda z: z.logsumexp(1),
        lambda z: z.logsumexp(0),
        lambda z: z.exp().sum(1),
        lambda z: losses(30 * (z / 30).tanh()),
    ],
    ids=["loss", "logsumexp", "by column", "sum", "cap"],
)
def test_a_factor_after_a_bias(use, scale, device):
    a, b = (x.detach() for x in operands(device))
    others = randn(9, grad=False, device=device), torch.tensor(scale, device=device)
    assert_replaced(
        "contrastive", lambda a, b, bias, s: use(F.linear(a, b, bias) * s), a, b, *others
    )


def test_a_trained_temperature_after_a_shift(device):
    def program(a, b, positive, temperature):
        z = (a @ b.T - positive) / temperature
        return z.logsumexp(1) - z.diagonal()

    others = randn(6, 1, device=device), torch.tensor(0.3, device=device, requires_grad=True)
    assert_replaced("contrastive", program, *operands(device), *others)


def test_a_shift_made_from_the_logits_and_a_mask(device):
    def program(a, b, padding):
        z = a @ b.T
        return losses(z - z.detach().amax(1, keepdim=True).masked_fill(padding, 1e9))

    assert_agrees(program, *operands(device), odd_rows(1, device).bool())


@pytest.mark.parametrize("shift", [-1e4, -1e7, -1e9])
def test_the_mean_log_probability_under_a_large_shift(shift, device):
    def program(a, b, shift):
        return (a @ b.T + shift).log_softmax(1).mean(1)

    assert_agrees(program, *operands(device), odd_rows(shift, device))


@pytest.mark.parametrize("scale", [2.0, 0.0, -1.0])
def test_a_factor_after_a_mask_or_a_cap(scale, device):
    def program(a, b, s):
        masked = (a @ a.T).masked_fill(eye(a), -INF) * s
        return masked.logsumexp(1), masked.argmax(1), losses((a @ b.T).tanh() * s)

    assert_replaced("contrastive", program, *operands(device), torch.tensor(scale, device=device))


# Masks that are added or multiplied


@pytest.mark.parametrize("options", [{}, {"options": ALWAYS}], ids=["aot_eager", "inductor"])
def test_a_mask_does_not_hide_what_is_not_finite(options, device):
    def program(a, b):
        z = a @ b[:6].T
        added = (z + torch.full((6,), -INF, device=z.device).diag()).logsumexp(1)
        return added, (z.exp() * (1 - eye(z).float())).sum(1)

    a, b = (x.detach().abs() for x in operands(device))
    b[2, 0] = INF
    assert_replaced("contrastive", program, a, b, **options)


@pytest.mark.parametrize("source", ["operand", "bias", "block"])
def test_zero_times_a_masked_log_probability_is_nan(source, device):
    def program(a, b, bias, block):
        z = torch.cat([F.linear(a, b, bias), block], 1)
        hot = torch.eye(6, 11, device=z.device)
        return (hot * z.log_softmax(1)).sum(1), F.cross_entropy(z, hot)

    a, b = (x.detach().abs() for x in operands(device))
    bias, block = torch.zeros(9, device=device), torch.zeros(6, 2, device=device)
    {"operand": b[8], "bias": bias[8:], "block": block[1]}[source][0] = -INF
    assert_replaced("contrastive", program, a, b, bias, block)


def test_a_sum_of_logits_with_an_infinite_feature(device):
    a, b = (x.detach() for x in operands(device))
    a[1, 0] = INF
    assert_replaced("contrastive", lambda a, b: ((z := a @ b.T).logsumexp(1), z.sum(1)), a, b)


@pytest.mark.parametrize(
    ("scale", "number"), [(torch.mul, INF), (torch.mul, -INF), (torch.mul, NAN), (torch.div, 0)]
)
def test_a_sum_of_logits_with_an_infinite_factor_is_not_finite(scale, number, device):
    def program(a, b, factor):
        return scale((a @ b.T).log_softmax(1) + 1.5, factor).sum(1)

    a, b = (x.detach() for x in operands(device))
    factor = torch.full((6, 1), 2.0, device=device)
    factor[1::2] = number
    _, (got,), report = compiled_outcome(program, a, b, factor)
    eager = program(a, b, factor)
    assert replaced(report) == ["contrastive"]
    assert not eager[1::2].isfinite().any() and not got[1::2].isfinite().any()
    torch.testing.assert_close(got[::2], eager[::2])


# Cosines


def test_cosines_of_vectors_whose_norm_overflows(device):
    def infonce(q, p, n):
        own = F.cosine_similarity(q, p)
        others = F.normalize(q) @ F.normalize(n).T
        return (torch.cat([own[:, None], others], 1).logsumexp(1) - own).mean()

    q, n = (x.detach() for x in operands(device))
    q[1] *= 1e20
    assert "fused.infonce" in rewritten(infonce, q, q.clone(), n)
    assert_replaced("contrastive", infonce, q, q.clone(), n)
    assert_replaced(
        "contrastive", lambda a, b: losses(F.cosine_similarity(a[:, None], b, -1)), q, n
    )


# The neighbours of a convolution


@pytest.mark.parametrize(
    "stage",
    [
        lambda y, shift, scale: (y + shift) * scale,
        lambda y, shift, scale: (y - shift) * scale + shift,
        lambda y, shift, scale: (y * shift + shift) * scale,
        lambda y, shift, scale: ((y + shift) * shift + shift) * scale,
    ],
)
@pytest.mark.parametrize("filters", [(3, 3, 3, 3), (3, 1, 3, 3)], ids=["dense", "depthwise"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_an_infinite_scale_after_a_shift(stage, filters, dtype, device):
    def program(x, weight, bias, shift, scale):
        return stage(F.conv2d(x, weight, bias, groups=3 // weight.shape[1]), shift, scale)

    x, weight = (torch.randint(-2, 3, shape).float() for shape in ((2, 3, 6, 6), filters))
    bias, shift = torch.full((3,), 0.25), torch.tensor([0.5, -0.5, 1.5]).view(3, 1, 1)
    scale = torch.tensor([INF, -INF, 0]).view(3, 1, 1)
    assert_replaced(
        "conv", program, *(t.to(device, dtype) for t in (x, weight, bias, shift, scale))
    )


def test_a_large_mean_cancels_before_the_scale(device):
    def program(x, weight, mean, scale):
        return (F.conv2d(x, weight, groups=4) - mean) * scale

    x, weight = torch.randint(8, (2, 4, 6, 6)) + 2.0**20, torch.ones(4, 1, 2, 2)
    mean, scale = torch.full((4, 1, 1), 2.0**22), torch.rand(4, 1, 1) + 1
    assert_replaced("conv", program, *(t.to(device) for t in (x, weight, mean, scale)))


def test_a_separable_filter_carries_an_infinite_pixel(device):
    def blur(x, row, column):
        return F.conv2d(
            F.conv2d(x, column, padding=(1, 0), groups=2), row, padding=(0, 1), groups=2
        )

    x = randn(1, 2, 8, 8, grad=False, device=device)
    x[0, 0, 0, 3], x[0, 1, 4, 4] = INF, NAN
    taps = [randn(2, 1, *shape, grad=False, device=device) for shape in ((1, 3), (3, 1))]
    assert "separable" in rewritten(blur, x, *taps)
    assert_replaced("conv", blur, x, *taps)


# Huge numbers that meet zeros


def test_a_glu_of_the_largest_float_has_a_finite_gradient(device):
    x = torch.full((3, 8), -LEAST, device=device, requires_grad=True)
    assert_replaced("gated", lambda x: F.glu(x, 1) * 1.0, x)


def test_a_masked_exponential_that_overflows_spoils_its_gradient(device):
    def program(a, b):
        return ((a @ b.T).exp() * (1 - torch.eye(2, device=a.device))).sum(1).log()

    a, b = (torch.tensor([[20.0, 0], [0, 1]], device=device, requires_grad=True) for _ in range(2))
    torch.compiler.reset()
    compiled = torch.compile(program, backend="fused", options=QUICK)
    for function in (program, compiled):
        assert all(x[0].isnan().all() for x in torch.autograd.grad(function(a, b).sum(), [a, b]))


@pytest.mark.parametrize(
    "read",
    [lambda s: s.log_softmax(0).amax(1), lambda s: s.exp().sum(0), lambda s: losses(s.T[:6])],
)
def test_huge_logits_that_are_normalised_both_ways_are_left_alone(read):
    def program(a, b):
        z = a @ b.T
        return read(z - z.amax(1, keepdim=True).detach())

    a, b = operands("cpu")
    a.data[:, 0], b.data[0, 0] = a.data[:, 0].abs(), 1e10
    assert_left_alone("contrastive", "their columns cannot be reduced", program, a, b)


def test_an_entry_of_normalised_columns_is_not_read_by_rows():
    def program(a, b, shift, labels):
        return (a @ b.T + shift).log_softmax(0).gather(1, labels)

    others = torch.full((6, 1), -1e9), torch.zeros(6, 1, dtype=torch.int64)
    assert_left_alone(
        "contrastive", "columns cannot be reduced", program, *operands("cpu"), *others
    )


def test_an_entry_of_shifted_scores():
    def program(a, b, labels):
        z = a @ b.T
        return (z - z.amax(1, keepdim=True)).gather(1, labels)

    assert_replaced("contrastive", program, *operands("cpu"), torch.zeros(6, 1, dtype=torch.int64))


def test_the_argmax_of_opposite_infinities_is_their_first_nan():
    def program(a, b, infinity):
        z = a @ b.T * infinity[0] + infinity
        return losses(z), z.argmax(1)

    assert_replaced("contrastive", program, *operands("cpu"), torch.full((6, 1), INF))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_gradients_that_cancel_in_an_upcast_operand(dtype, device):
    def program(a, b):
        x, y = widened(a), widened(b)
        return ((x @ y.T * 12).logsumexp(1) - 12 * (x * y).sum(1)).sum().to(a.dtype) * 4096

    b = F.normalize(torch.randn(32, 16, device=device))
    pair = F.normalize(b + 0.05 * torch.randn_like(b)), b
    assert_replaced("contrastive", program, *(x.to(dtype).requires_grad_() for x in pair))


def test_gradients_that_cancel_in_an_upcast_side_of_a_gate():
    def program(x, y):
        return y.float().sigmoid() * (wide := x.float()) - wide

    sides = ((torch.randn(8, 16) + shift).bfloat16().requires_grad_() for shift in (0, 8))
    assert_left_alone("gated", "rounded before they are added", program, *sides)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_gradient_of_a_cross_entropy_to_a_nearly_uniform_softmax(dtype, device):
    def program(a, b):
        return -(a @ b.T).float().log_softmax(1).mean(1).sum() * 4096

    pair = 0.02 * torch.randn(32, 16), 1 + 0.1 * torch.randn(32, 16)
    assert_replaced("contrastive", program, *(x.to(device, dtype).requires_grad_() for x in pair))


@pytest.mark.parametrize("end", [lambda rows: rows, lambda rows: (rows * 2**-20).sum()])
def test_a_cast_to_float16_rounds_the_gradient_after_the_loss_scale(end, device):
    def program(a, b):
        return end((a @ b.T).half().float().logsumexp(1))

    def gradients(run):
        return torch.autograd.grad(result := run(a, b), (a, b), torch.full_like(result, 1024))

    a, b = operands(device, scale=0.2, width=600)  # so wide that forward may save the gradient
    with listening() as report:
        got = gradients(torch.compile(program, backend="fused", options=QUICK))
    assert replaced(report) == ["contrastive"]
    for ours, theirs in zip(got, gradients(program), strict=True):
        assert error(ours, theirs) < torch.finfo(torch.float16).eps


def by_ignored_labels(z, labels):
    return F.cross_entropy(z, labels, reduction="sum") / (labels >= 0).sum()


def by_a_mask(z, labels):
    return torch.where(labels[:, None] >= 0, F.softplus(z), 0).sum() / (labels >= 0).sum()


def by_active_pairs(z, _):
    return (hinges := (z - 1e3).relu()).sum() / (hinges > 0).sum()


@pytest.mark.parametrize("loss", [by_ignored_labels, by_a_mask, by_active_pairs])
@pytest.mark.parametrize("guarded", [torch.clone, torch.nan_to_num], ids=["inf", "nan"])
def test_a_mean_of_no_terms_has_zero_gradients(loss, guarded, device):
    """The sum's upstream gradient is 1 / 0, or 0 / 0 if the program replaces the NaN."""

    def program(a, b, labels):
        return guarded(loss(a @ b.T, labels))

    a, b = operands(device)
    assert_replaced("contrastive", program, a, b, torch.full((len(a),), -100, device=device))


@pytest.mark.parametrize("count", [0, 3])
def test_a_row_sum_over_columns_that_a_mask_picks(count):
    def program(a, b, keep):
        z = torch.cat([a @ b.T, a @ b[keep].T], 1)
        return F.cross_entropy(z, labels(z), label_smoothing=0.1)

    a, b = operands("cpu")
    assert_replaced("contrastive", program, a, b, torch.arange(len(b)) < count)


@pytest.mark.parametrize("dim", [0, 1])
def test_a_product_that_is_sliced_away_gets_a_gradient_of_zeros(dim):
    def program(a, b, c):
        return torch.cat([a @ b.T, a @ c.T], dim).narrow(dim, 0, 10).logsumexp(1)

    assert_left_alone("contrastive", "unused", program, *(randn(12, 8) for _ in range(3)))


def test_a_diagonal_of_integers_that_float32_cannot_hold():
    def program(a, b, ids):
        return (a @ b.T).masked_fill(torch.diag(ids) == ids[:, None], -1e9).logsumexp(1)

    ids = 2**25 + 1 + 4 * torch.arange(12)
    assert_replaced("contrastive", program, randn(12, 8), randn(12, 8), ids)


@pytest.mark.parametrize("shape", [(6, 9), (6, 1)], ids=["matrix", "column"])
def test_a_row_without_a_marked_column_passes_no_gradient_to_that_columns_filler(shape, device):
    def program(a, b, filler, factor, marked, labels):
        is_marked = marked[:, None] == torch.arange(9, device=a.device)
        return F.cross_entropy(torch.where(is_marked, filler * 2, a @ b.T) * factor, labels)

    marked = torch.tensor([-1, 3, 9, 0, -2, 5], device=device)
    factor = torch.tensor(torch.inf, device=device)
    arguments = *operands(device), randn(*shape, device=device), factor, marked, marked % 9
    assert "_similarity_exp_sums" in rewritten(program, *arguments)
    assert_replaced("contrastive", program, *arguments)
