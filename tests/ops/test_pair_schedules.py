"""The ways in which the op over all pairs saves a product, or stores no scores."""

import pytest
import torch
import torch.nn.functional as F

from fused_backend.build import build
from fused_backend.formula.grammar import NO_INDEX
from fused_backend.ops._target import assuming
from fused_backend.ops.pairs import REDUCE_PAIRS, blocks, reference, streamed
from fused_backend.ops.pairs.derive import in_one_pass
from fused_backend.ops.pairs.job import Job
from fused_backend.ops.plan.listing import OpCall, kernels_of

from pair_losses import (
    BF16,
    FP16,
    FP32,
    LOSSES,
    MAXIMA,
    NARROW,
    WIDE,
    Loss,
    pick,
    scores,
    softmax_of,
)
from pair_losses import device as device
from support import assert_same, in_another_layout, randn


def labelled(z, labels):
    is_label = labels[:, None] == torch.arange(z.shape[1], device=z.device)
    return (z.logsumexp(1) - z.where(is_label, 0).sum(1)).sum()


def masked(a, b, labels, bias, row_ids, column_ids):
    is_other = labels[:, None] != torch.arange(len(b), device=b.device)
    z = (scores(a, b) / 0.5 + bias).masked_fill((row_ids[:, None] == column_ids) & is_other, -1e9)
    return labelled(z, labels)


def two_marks(a, b, labels, others):
    z = 5 * (scores(a, b) / 5).tanh()
    return labelled(z - 0.5 * F.one_hot(others, len(b)), labels)


def neighbours(a, b, row_ids, column_ids, rows, scale, bias):
    is_self = rows[:, None] == torch.arange(len(b), device=b.device)
    logp = (scores(a, b) * scale + bias).masked_fill(is_self, -1e4).log_softmax(1)
    return -(logp * ((row_ids[:, None] == column_ids) & ~is_self)).sum()


CROSS_ENTROPY = f"results(total(lse - {pick('z', 'x3')}))"
BIASED = Loss(
    "zrc",
    "lc",
    softmax_of("x2 + x4") + CROSS_ENTROPY,
    lambda a, b, labels, bias: labelled(scores(a, b) + bias, labels),
)
MASKED = Loss(
    "zrcrc",
    "lcgh",
    "twice = logical_and(int_eq(x5, x6), logical_not(int_eq(x0, x3))); "
    + softmax_of("where(twice, -1e9, x2 / 0.5 + x4)")
    + CROSS_ENTROPY,
    masked,
)
TWO_MARKS = Loss(
    "zrr", "ll", softmax_of("5 * tanh(x2 / 5) - 0.5 * int_eq(x0, x4)") + CROSS_ENTROPY, two_marks
)
NEIGHBOURS = Loss(
    "zrcrsc",
    "ghisc",
    "own = int_eq(x0, x5); positive = logical_and(int_eq(x3, x4), logical_not(own)); "
    + softmax_of("where(own, -1e4, x2 * x6 + x7)")
    + "results(total(-row_sum(x0, logp * positive)))",
    neighbours,
)
GREATEST = Loss(
    "zr",
    "i",
    "results(total(row_amax(x0, where(int_eq(x0, x3), -inf, x2))))",
    lambda a, b, rows: scores(a, b).masked_fill(rows[:, None] == rows, -torch.inf).amax(1).sum(),
)


def products(loss, a_is_b=False, others=()):
    """Of a streamed training step in which a and b are trained, and the inputs at `others`."""
    job = Job.parse(loss.roles, loss.formula).by_rows
    trained = (job.scores[0], 0), (job.scores[0], 1), *(([*job.inputs][x], 0) for x in others)
    whole, _ = in_one_pass(job, trained, job.results[0], a_is_b)
    return sum(1 + bool(sweeps[0].matrices) for sweeps in streamed.passes(whole))


class TestOnlineProduct:
    @pytest.mark.parametrize("loss", [BIASED, MASKED, TWO_MARKS])
    def test_a_softmax_takes_four_products(self, loss):
        assert products(loss) == 4

    @pytest.mark.parametrize(
        "result",
        [
            "row_exp_sum(x0, z, z) / sum",  # two terms with different factors
            "lse + row_sum(x0, z * z)",  # a term without the exponential
            "lse - row_max(x0, z)",  # a mark that the first sweep has yet to find
        ],
    )
    def test_other_gradients_take_five(self, result):
        assert products(Loss("z", "", softmax_of("x2") + f"results(total({result}))", None)) == 5

    @pytest.mark.parametrize("loss", [BIASED, MASKED, TWO_MARKS], ids=["bias", "mask", "marks"])
    @pytest.mark.parametrize("dtype", [FP32, BF16])
    @pytest.mark.parametrize(("m", "n", "d"), [(70, 301, NARROW), (300, 3, 100), (5, 9001, 100)])
    def test_values_and_gradients(self, loss, m, n, d, dtype, device):
        assert_same(loss.op, loss.plain, *loss.arguments(m, n, d, dtype, device))

    @pytest.mark.parametrize("dtype", [FP32, BF16])
    @pytest.mark.parametrize("rise", [-300, 300])
    def test_a_top_that_changes_all_along_the_row(self, rise, dtype, device):
        a, b, labels, bias = BIASED.arguments(70, 3000, NARROW, dtype, device)
        bias.detach().add_(torch.linspace(0, rise, 3000, device=device) - max(rise, 0))
        assert_same(BIASED.op, BIASED.plain, a, b, labels, bias)

    def test_rows_without_a_label_and_operands_in_another_layout(self, device):
        a, b, labels, bias = BIASED.arguments(device=device)
        labels[::3] = NO_INDEX
        a, b = (in_another_layout(x).requires_grad_() for x in (a, b))
        assert_same(BIASED.op, BIASED.plain, a, b, labels, bias)

    def test_features_that_lie_far_apart(self, device):
        a, b, *others = BIASED.arguments(70, 301, device=device)
        a.detach()[:, 3] *= 2.0**40
        b.detach()[:, 3] /= 2.0**40
        assert_same(BIASED.op, BIASED.plain, a, b, *others)

    @pytest.mark.parametrize("dtype", [FP32, BF16])
    def test_a_row_that_is_all_masked_drops_its_nan(self, dtype, device):
        loss = Loss(
            "zrc",
            "",
            softmax_of("where(int_lt(x4, x3), x2, -inf)") + "results(total(lse))",
            lambda a, b, ends, columns: (
                scores(a, b).where(columns < ends[:, None], -torch.inf).logsumexp(1).sum()
            ),
        )
        assert products(loss) == 4
        positions = (torch.arange(x, device=device) for x in (200, 301))
        assert_same(
            loss.op, loss.plain, *loss.arguments(200, 301, NARROW, dtype, device), *positions
        )


class TestOneTensorAsBothOperands:
    @staticmethod
    def assert_same(loss, a, *others):
        assert_same(
            lambda a, *x: loss.op(a, a, *x, a_is_b=True),
            lambda a, *x: loss.plain(a, a, *x),
            a,
            *others,
        )

    def test_it_takes_three_products(self):
        assert (products(NEIGHBOURS), products(NEIGHBOURS, a_is_b=True)) == (5, 3)

    @pytest.mark.parametrize("loss", [NEIGHBOURS, LOSSES["siglip"]], ids=["softmax", "logistic"])
    @pytest.mark.parametrize("dtype", [FP32, BF16])
    @pytest.mark.parametrize(("m", "d"), [(37, NARROW), (301, NARROW), (301, 100), (301, WIDE)])
    def test_values_and_gradients(self, loss, m, d, dtype, device):
        self.assert_same(loss, *loss.arguments(m, m, d, dtype, device)[1:])

    @pytest.mark.parametrize("dtype", [FP32, BF16])
    def test_several_blocks_of_rows(self, dtype, device, monkeypatch):
        monkeypatch.setattr(blocks, "rows_at_once", lambda *_: 16)
        monkeypatch.setattr(reference, "_BLOCK_PAIRS", 16 * 75)
        self.assert_same(NEIGHBOURS, *NEIGHBOURS.arguments(75, 75, WIDE, dtype, device)[1:])

    @pytest.mark.parametrize("outlier", [1.0, 2.0**-40])
    @pytest.mark.parametrize("d", [NARROW, 100])
    def test_a_score_has_the_bits_of_its_mirror_image(self, outlier, d, device):
        """Otherwise the gradient would not find a row's maximum again."""
        _, a, rows = GREATEST.arguments(500, 500, d, device=device)
        a.detach()[:, 3] *= outlier
        self.assert_same(GREATEST, a, rows)

    def test_a_column_vector_in_a_plain_sum(self, device):
        loss = Loss(
            "zc",
            "c",
            "results(total(row_sum(x0, sin(x2 + x3))))",
            lambda a, b, bias: (scores(a, b) + bias).sin().sum(),
        )
        assert products(loss, a_is_b=True, others=[1]) == 2
        self.assert_same(loss, *loss.arguments(75, 75, device=device)[1:])

    def test_operands_of_two_shapes_are_an_error(self):
        with pytest.raises(ValueError, match=r"b, which is a, must have shape \[4, 8\]"):
            REDUCE_PAIRS([randn(4, 8), randn(5, 8)], "z", "results(row_sum(x0, x2))", False, True)


class TestInTheEpilogue:
    @pytest.mark.parametrize(("m", "n", "d"), [(1, 1, 257), (129, 128, 300), (600, 1301, WIDE)])
    def test_a_training_step(self, m, n, d, device, monkeypatch):
        monkeypatch.setattr(blocks, "rows_at_once", lambda *_: 256)
        loss = LOSSES["siglip"]
        assert_same(loss.op, loss.plain, *loss.arguments(m, n, d, BF16, device))

    @pytest.mark.parametrize("name", ["picks", "weighted sum", "vectors"])
    @pytest.mark.parametrize("dtype", [FP16, BF16])
    def test_inference(self, name, dtype, device, monkeypatch):
        monkeypatch.setattr(blocks, "rows_at_once", lambda *_: 256)
        loss = LOSSES[name]
        arguments = loss.arguments(300, 1301, WIDE, dtype, device)
        assert_same(loss.op, loss.plain, *(x.detach() for x in arguments))

    def test_the_first_of_equal_maxima_in_several_tiles(self, device):
        a, b = (torch.randint(-1, 2, (rows, WIDE)).to(device, BF16) for rows in (70, 40))
        assert_same(MAXIMA.op, MAXIMA.plain, a, b[torch.randint(40, (3000,))])


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
@pytest.mark.parametrize("a_is_b", [False, True])
def test_the_streamed_kernels_of_float32_compile(a_is_b, arch):
    arguments = BIASED.arguments(8, 8), BIASED.roles, BIASED.formula, False, a_is_b
    with assuming(arch):
        own = [x for x in kernels_of(OpCall.of(REDUCE_PAIRS, arguments, {})) if x.generated]
    assert own and all(b"fused_sweep_" in x.read_bytes() for x in build(own, arch).values())
