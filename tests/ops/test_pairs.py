"""The op that reduces any formula over all pairs, against the same losses in plain PyTorch."""

import re
from itertools import combinations

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode

from fused_backend.build import build
from fused_backend.formula.grammar import NO_INDEX
from fused_backend.ops._target import assuming
from fused_backend.ops.pairs import REDUCE_PAIRS, blocks, reference
from fused_backend.ops.plan.listing import kernels_of, runs_of

from pair_losses import (
    BF16,
    FP16,
    FP32,
    LOSSES,
    MAXIMA,
    NARROW,
    WIDE,
    Loss,
    call_of,
    logsumexp_and_pick,
    pick,
    scores,
    softmax_of,
)
from pair_losses import device as device
from support import (
    FLOATS,
    assert_near,
    assert_same,
    in_another_layout,
    new_graphs,
    outcome,
    randn,
)


def some(*names):
    return pytest.mark.parametrize("loss", names, indirect=True)


@pytest.fixture(params=LOSSES)
def loss(request):
    return LOSSES[request.param]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("d", [NARROW, WIDE])
def test_values_and_gradients(loss, d, dtype, device):
    assert_same(loss.op, loss.plain, *loss.arguments(70, 301, d, dtype, device))


def test_float64_is_exact_on_the_cpu(loss):
    arguments = loss.arguments()
    got, wanted = (outcome(x, arguments, wide=True)[0] for x in (loss.op, loss.plain))
    torch.testing.assert_close(got, wanted, rtol=1e-11, atol=1e-11)


@some("vectors", "distillation", "matrices", "total", "vector outside")
def test_one_or_two_trained_tensors(loss, device):
    arguments = loss.arguments(device=device)
    floats = [x for x in arguments if x.is_floating_point()]
    for trained in [(), *combinations(floats, 1), floats[-2:]]:
        for x in floats:
            x.requires_grad_(any(x is y for y in trained))
        assert_same(loss.op, loss.plain, *arguments)


@some("picks", "distillation", "gather", "matrices", "vector outside", "margin")
@pytest.mark.parametrize("dtype", [FP32, BF16])
def test_scores_or_their_gradients_that_are_kept_for_backward(loss, dtype, device):
    for sizes in ((37, 75, NARROW), (3, 7, 5), (0, 5, 8), (5, 9, 0)):
        arguments = loss.arguments(*sizes, dtype, device)
        assert_same(lambda *x: loss.op(*x, saves_scores=True), loss.plain, *arguments)


def test_kept_gradients_of_a_student_alone_serve_two_backward_passes(device):
    loss = LOSSES["distillation"]
    arguments = loss.arguments(device=device)
    trained, frozen = arguments[:2], [x.detach() for x in arguments[2:]]
    (ours,), eager = loss.op(*trained, *frozen, saves_scores=True), loss.plain(*trained, *frozen)
    for upstream in torch.randn(2, len(eager), device=device):
        got, wanted = (
            torch.autograd.grad(x, trained, upstream, retain_graph=True) for x in (ours, eager)
        )
        torch.testing.assert_close(got, wanted)


@pytest.mark.parametrize("saves_scores", [False, True])
def test_backward_saves_the_scores_only_if_they_are_kept(saves_scores, device):
    loss, sizes = LOSSES["entropy"], []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()), lambda x: x):
        loss.op(*loss.arguments(100, 200, 8, device=device), saves_scores=saves_scores)
    assert (max(sizes) >= 100 * 200) == saves_scores


@some("picks", "siglip", "gather", "vectors")
@pytest.mark.parametrize(
    ("m", "n", "d"),
    [(1, 1, 1), (3, 7, 5), (129, 8, 64), (2, 129, 100), (257, 65, 130), (0, 5, 8), (5, 9, 0)],
)
@pytest.mark.parametrize("dtype", [FP32, BF16])
def test_odd_sizes(loss, m, n, d, dtype, device):
    assert_same(loss.op, loss.plain, *loss.arguments(m, n, d, dtype, device))


@some("siglip", "entropy", "vector outside")
def test_no_columns(loss, device):
    assert_same(loss.op, loss.plain, *loss.arguments(5, 0, device=device))


@some("picks", "distillation", "margin")
@pytest.mark.parametrize("n", [20001, 70003, 200005])
def test_rows_that_one_block_of_threads_cannot_hold(loss, n, device):
    """Two scores are never streamed, and neither is one that is kept."""
    saves_scores, arguments = loss.roles.count("z") == 1, loss.arguments(3, n, 4, device=device)
    assert_same(lambda *x: loss.op(*x, saves_scores=saves_scores), loss.plain, *arguments)


@some("distillation", "gather", "matrices", "vectors", "total")
@pytest.mark.parametrize(("rows", "saves_scores"), [(4, False), (16, False), (16, True)])
@pytest.mark.parametrize("dtype", [FP32, BF16])
def test_several_blocks_of_rows(loss, rows, saves_scores, dtype, device, monkeypatch):
    monkeypatch.setattr(blocks, "rows_at_once", lambda *_: rows)
    monkeypatch.setattr(reference, "_BLOCK_PAIRS", rows * 75)
    arguments = loss.arguments(37, 75, WIDE, dtype, device)
    assert_same(lambda *x: loss.op(*x, saves_scores=saves_scores), loss.plain, *arguments)


@some("vectors", "matrices", "gather")
@pytest.mark.parametrize("dtype", [FP32, BF16])
def test_tensors_in_another_layout(loss, dtype, device):
    arguments = loss.arguments(dtype=dtype, device=device)
    laid_out = [in_another_layout(x).requires_grad_(x.requires_grad) for x in arguments]
    assert_same(loss.op, loss.plain, *laid_out)


@pytest.mark.parametrize("d", [NARROW, WIDE])
def test_one_tensor_as_both_operands(d, device):
    loss = LOSSES["supcon"]
    a, _, *others = loss.arguments(70, 70, d, device=device)
    assert_same(loss.op, loss.plain, a / 2, a / 2, *others)
    assert_same(loss.op, loss.plain, *[(a / 2).detach().requires_grad_()] * 2, *others)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("d", [NARROW, WIDE])
def test_maxima_with_ties(d, dtype, device):
    """Products of small integers are exact. Each row of b occurs several times."""
    a, b = torch.randint(-1, 2, (70, d)), torch.randint(-1, 2, (40, d))[torch.randint(40, (700,))]
    assert_same(MAXIMA.op, MAXIMA.plain, *(x.to(device, dtype).requires_grad_() for x in (a, b)))


@pytest.mark.parametrize("d", [NARROW, WIDE])
def test_amax_finds_its_entry_again_in_backward(d, device):
    """It is told by its bits, which rounding would change if backward took other steps."""
    loss = Loss(
        "zsc",
        "sc",
        "results(row_amax(x0, x2 / x3 + x4))",
        lambda a, b, temperature, bias: (scores(a, b) / temperature + bias).amax(1),
    )
    assert_same(loss.op, loss.plain, *loss.arguments(200, 300, d, device=device))


@pytest.mark.parametrize("d", [NARROW, WIDE])
def test_an_entry_has_the_same_bits_beside_a_marked_column(d, device):
    """Forward also tests for the second column, and backward, which finds the ties, does not."""
    z = "x2 * exp(where(int_eq(x0, x3), 0, 0.3))"
    loss = Loss(
        "zrr",
        "ll",
        f"results(row_amax(x0, {z}), detach({pick('x2', 'x4')}))",
        lambda a, b, first, second: (
            (scores(a, b) * (0.3 - 0.3 * F.one_hot(first, len(b)).to(a.dtype)).exp()).amax(1),
            scores(a, b).gather(1, second[:, None])[:, 0].detach(),
        ),
    )
    assert_same(loss.op, loss.plain, *loss.arguments(200, 3000, d, device=device))


@pytest.mark.parametrize("d", [NARROW, WIDE])
def test_a_rows_own_numbers_where_negations_cancel_without_a_mark(d, device):
    def plain(a, b, labels, weights):
        z = scores(a, b)
        is_label = F.one_hot(labels, len(b)).bool()
        return (-z.where(is_label, -weights[:, None] * z.detach().sum(1, True)) * z).mean(1)

    entry = "-where(int_eq(x0, x3), x2, -(x4 * detach(row_sum(x0, x2)))) * x2"
    loss = Loss("zrr", "lr", f"results(row_sum(x0, {entry}) / x1)", plain)
    assert_same(loss.op, plain, *loss.arguments(20, 3000, d, device=device))
    with assuming("sm_90a"):
        printed = "".join(x.generated for x in kernels_of(call_of(loss, d, FP32)))
    bodies = re.findall(r"void unmarked_terms.*?\n}", printed, re.DOTALL)
    assert bodies and not any("x.sources" in x or "results." in x for x in bodies)


def test_a_masked_row_drops_a_nan_although_its_gradient_was_kept(device):
    def mean_of_counted(losses):
        return lambda a, b, counts: (losses(a, b, counts) / counts).where(counts > 0, 0).mean()

    loss = Loss(
        "zr",
        "",
        softmax_of("x2") + "results(where(gt(x3, 0), lse, 0))",
        lambda a, b, counts: scores(a, b).logsumexp(1).where(counts > 0, 0),
    )
    ours, plain = map(mean_of_counted, (lambda *x: loss.op(*x, saves_scores=True)[0], loss.plain))
    assert_same(ours, plain, *loss.arguments(device=device), torch.arange(37.0, device=device) % 3)


def test_a_row_without_a_gradient_keeps_a_nan_from_upstream(device):
    loss = Loss(
        "zr",
        "",
        softmax_of("x2 * x3") + "results(lse)",
        lambda a, b, weights: (scores(a, b) * weights[:, None]).logsumexp(1),
    )
    weights = torch.arange(37.0, device=device) % 3
    upstream = torch.ones_like(weights).masked_fill(weights == 0, torch.nan)
    arguments = *loss.arguments(device=device), weights
    ours, plain = lambda *x: loss.op(*x, saves_scores=True)[0], loss.plain
    assert_same(lambda *x: ours(*x) * upstream, lambda *x: plain(*x) * upstream, *arguments)


def test_masked_entries_drop_a_nan_from_upstream(device):
    """The rest of their row does not, so no gradient can be kept and scaled."""
    loss = Loss(
        "zc",
        "h",
        "results(row_sum(x0, where(int_eq(x3, 1099511627776), 0, sin(x2))))",
        lambda a, b, ids: scores(a, b).sin().masked_fill(ids == 2**40, 0).sum(1),
    )
    ours, plain = lambda *x: loss.op(*x, saves_scores=True)[0], loss.plain
    arguments = loss.arguments(device=device)
    assert_same(lambda *x: ours(*x) * torch.nan, lambda *x: plain(*x) * torch.nan, *arguments)


@pytest.mark.parametrize("dtype", [FP32, BF16])
def test_a_kept_gradient_does_not_overflow_before_its_mean_is_taken(dtype, device):
    """The scale's gradient is a sum of masks."""
    loss = Loss(
        "zsc",
        "s",
        "results(row_sum(x0, (x2 + x4) * x3))",
        lambda a, b, scale, mask: ((scores(a, b) + mask) * scale).sum(1),
    )
    mask = torch.zeros(75, device=device).index_fill(0, torch.arange(4, device=device), -3e38)
    ours, plain = lambda *x: loss.op(*x, saves_scores=True)[0], loss.plain
    arguments = *loss.arguments(dtype=dtype, device=device), mask
    assert_same(lambda *x: ours(*x) / 2775, lambda *x: plain(*x) / 2775, *arguments)


def test_more_rows_than_a_dimension_of_the_grid_holds(device):
    loss = LOSSES["distillation"]
    assert_same(loss.op, loss.plain, *loss.arguments(70001, 9, 4, device=device))


@pytest.mark.parametrize("d", [NARROW, WIDE])
def test_a_huge_quotient_cancels_against_its_rows_maximum(d, device):
    loss = Loss(
        "zr",
        "",
        softmax_of("(x2 + x3) / 0.07") + "results(row_sum(x0, exp(logp) * x2))",
        lambda a, b, masks: (
            ((scores(a, b) + masks[:, None]) / 0.07).softmax(1) * scores(a, b)
        ).sum(1),
    )
    masks = torch.tensor([-1e30, -3e25, -1e20], device=device)
    assert_same(loss.op, loss.plain, *loss.arguments(3, 301, d, device=device), masks)


@some("picks", "siglip", "total")
@pytest.mark.parametrize("d", [NARROW, WIDE])
def test_float16_under_a_loss_scale(loss, d, device):
    """Without the scale, the gradients of the scores would all be subnormal or zero."""

    def scaled(program):
        def step(*arguments):
            last = program(*arguments)
            last = last if torch.is_tensor(last) else last[-1]
            return last.sum() * 2.0**-24 * 2.0**20

        return step

    arguments = loss.arguments(70, 3000, d, FP16, device)
    assert_same(scaled(loss.op), scaled(loss.plain), *arguments)


@pytest.mark.parametrize("outlier", [1.0, 2.0**40])
@pytest.mark.parametrize("d", [NARROW, 100, WIDE])
def test_float32_keeps_its_range(outlier, d, device):
    """The rows' gradients lie far apart, and so may the features."""
    loss = LOSSES["vector outside"]
    a, b, weights = (x.detach() for x in loss.arguments(70, 301, d, device=device))
    a[:, 3] *= outlier
    b[:, 3] /= outlier
    weights *= torch.logspace(-20, 20, 70, device=device)
    arguments = [x.requires_grad_() for x in (a, b, weights)]
    got, eager = (outcome(x, arguments)[0] for x in (loss.op, loss.plain))
    exact = outcome(loss.plain, arguments, wide=True)[0]
    units = weights.detach().abs()[:, None]
    assert_near(*([x[0], x[1] / units, *x[2:]] for x in (got, eager, exact)))


@pytest.mark.parametrize("special", [-torch.inf, torch.inf, torch.nan])
@pytest.mark.parametrize("d", [NARROW, WIDE])
def test_entries_that_are_not_finite(special, d, device):
    """They fill row 1, the start of row 2, and the end of row 3."""

    def plain(a, b, starts, ends):
        columns = torch.arange(len(b), device=b.device)
        is_special = (columns >= starts[:, None]) & (columns < ends[:, None])
        z = scores(a, b).masked_fill(is_special, special)
        return z.logsumexp(1), *z.detach().max(1), z.detach().sum(1)

    loss = Loss(
        "zrr",
        "",
        softmax_of(
            f"where(logical_and(logical_not(int_lt(x0, x3)), int_lt(x0, x4)), {special}, x2)"
        )
        + "results(lse, detach(row_max(x0, z)), row_argmax(x0, z), detach(row_sum(x0, z)))",
        plain,
    )
    bounds = torch.tensor([[0, 0, 0, 299, 0], [0, 301, 290, 301, 0]], device=device)
    assert_same(loss.op, plain, *loss.arguments(5, 301, d, device=device), *bounds)


@pytest.mark.parametrize("special", [torch.inf, torch.nan])
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("d", [NARROW, WIDE])
def test_a_gradient_that_is_not_finite_keeps_its_place_and_sign(special, d, dtype, device):
    loss = Loss(
        "zrr",
        "l",
        f"results({pick('x2', 'x3')} * x4)",
        lambda a, b, labels, weights: logsumexp_and_pick(a, b, labels)[1] * weights,
    )
    weights = torch.tensor([1, special, -2, 3], device=device)
    assert_same(loss.op, loss.plain, *loss.arguments(4, 301, d, dtype, device), weights)


@some("picks", "entropy")
@pytest.mark.parametrize("d", [NARROW, WIDE])
def test_a_nan_in_one_row_of_a_stays_in_that_row(loss, d, device):
    a, *others = loss.arguments(d=d, device=device)
    a.detach()[3, 1] = torch.nan
    assert_same(loss.op, loss.plain, a, *others)


def test_a_row_without_a_label_picks_nothing(device):
    a, b, labels = LOSSES["picks"].arguments(device=device)
    labels[2] = NO_INDEX
    picked = LOSSES["picks"].op(a, b, labels)[1]
    (gradient,) = torch.autograd.grad(picked.sum(), a)
    assert (picked != 0).tolist() == gradient.any(1).tolist() == (labels >= 0).tolist()


@pytest.mark.parametrize("label", [-1, 75, 2**32])
def test_a_label_out_of_range_is_an_error(label):
    a, b, labels = LOSSES["picks"].arguments()
    labels[5] = label
    with pytest.raises(IndexError, match=f"index {label} is out of bounds"):
        LOSSES["picks"].op(a, b, labels)


@pytest.mark.parametrize(
    ("roles", "others", "kind", "message"),
    [
        ("zr", [], ValueError, "take 3 tensors, not 2"),
        ("zr", [torch.ones(1)], ValueError, r"must have shape \[4\]"),
        ("zc", [torch.ones(4)], ValueError, r"must have shape \[5\]"),
        ("zt", [torch.ones(4, 1)], ValueError, r"must have shape \[4, 5\]"),
        ("zs", [torch.ones((), device="meta")], ValueError, "is on meta"),
        ("zz", [torch.ones(4, 2), torch.ones(5, 3)], ValueError, r"must have shape \[5, 2\]"),
        ("zz", [torch.ones(4, 2).half(), torch.ones(5, 2).half()], TypeError, "one dtype"),
    ],
)
def test_tensors_that_do_not_fit_their_roles(roles, others, kind, message):
    with pytest.raises(kind, match=message):
        REDUCE_PAIRS([randn(4, 8), randn(5, 8), *others], roles, "results(row_sum(x0, x2))", False)


@some("siglip", "entropy")
def test_backward_twice(loss, device):
    arguments = loss.arguments(device=device)
    total = 3 * loss.op(*arguments)[0].sum()
    first = torch.autograd.grad(total, arguments[:2], retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(total, arguments[:2]), first, rtol=0, atol=0)


def assert_compiles_to_the_same(loss, arguments, op=None, **options):
    got = outcome(op or loss.op, arguments, compiler=lambda f: torch.compile(f, **options))[0]
    assert_near(
        got, outcome(loss.plain, arguments)[0], outcome(loss.plain, arguments, wide=True)[0]
    )


@pytest.mark.parametrize("saves_scores", [False, True])
def test_one_graph_serves_all_sizes(loss, saves_scores, device):
    def op(*tensors):
        return loss.op(*tensors, saves_scores=saves_scores)

    torch.compiler.reset()
    with new_graphs() as count:
        for sizes in ((37, 75, 40), (50, 128, 24)):
            arguments = loss.arguments(*sizes, device=device)
            options = dict(backend="aot_eager", fullgraph=True, dynamic=True)
            assert_compiles_to_the_same(loss, arguments, op, **options)
        assert count() == 1


@some("total", "gather")
def test_under_inductor(loss, device):
    torch.compiler.reset()
    assert_compiles_to_the_same(loss, loss.arguments(device=device), fullgraph=True)


@some("total", "vectors")
def test_opcheck(loss, device):
    arguments = loss.arguments(device=device), loss.roles, loss.formula, False
    torch.library.opcheck(REDUCE_PAIRS, arguments)


def test_fake_gpu_tensors_give_the_real_shapes_and_dtypes(loss):
    """Autograd's engine needs a GPU, so the gradients are left to the tests of the plans."""
    arguments = [x.detach() for x in loss.arguments(dtype=BF16)]
    wanted = [(x.shape, x.dtype, "cuda") for x in loss.op(*arguments)]
    with FakeTensorMode():
        got = loss.op(*(torch.empty(x.shape, dtype=x.dtype, device="cuda") for x in arguments))
    assert [(x.shape, x.dtype, x.device.type) for x in got] == wanted


@pytest.mark.parametrize(
    ("name", "d", "dtype", "saves_scores", "arch", "sources"),
    [
        ("picks", NARROW, FP32, False, "sm_90a", ["streamed", "streamed"]),
        ("picks", NARROW, FP32, True, "sm_90a", ["rows", "rows"]),
        ("picks", WIDE, BF16, False, "sm_90a", ["rows", "rows"]),
        ("picks", NARROW, BF16, False, "sm_80", ["streamed", "streamed"]),
        ("picks", 200, BF16, False, "sm_80", ["rows", "rows"]),
        ("entropy", WIDE, BF16, True, "sm_90a", ["rows"]),
        ("entropy", WIDE, FP16, True, "sm_90a", ["rows", "rows"]),
        ("distillation", NARROW, BF16, False, "sm_90a", ["rows", "rows"]),
        ("siglip", NARROW, BF16, False, "sm_90a", ["streamed"]),
        ("siglip", WIDE, BF16, False, "sm_90a", ["tiled"]),
        ("siglip", WIDE, BF16, False, "sm_80", ["rows"]),
        ("siglip", 2048, BF16, False, "sm_90a", ["rows"]),
        ("siglip", WIDE, FP32, False, "sm_90a", ["rows"]),
        ("siglip", WIDE, FP16, False, "sm_90a", ["rows", "rows"]),
    ],
)
def test_the_passes_of_a_training_step(name, d, dtype, saves_scores, arch, sources):
    with assuming(arch):
        run = next(runs_of(call_of(LOSSES[name], d, dtype, saves_scores)))
    planned = [kernel.name for each in run.passes for kernel in each.plan.kernels]
    assert [x.removeprefix("pairs_") for x in planned if x.startswith("pairs_")] == sources


@pytest.mark.parametrize(
    ("name", "dtype", "arch"),
    [
        ("siglip", FP32, "sm_90a"),
        ("supcon", BF16, "sm_90a"),
        ("vectors", FP16, "sm_90a"),
        ("distillation", BF16, "sm_90a"),
        ("gather", FP32, "sm_80"),
        ("matrices", FP16, "sm_80"),
        ("total", BF16, "sm_80"),
    ],
)
def test_the_kernels_of_a_training_step_compile(name, dtype, arch):
    with assuming(arch):
        own = [x for x in kernels_of(call_of(LOSSES[name], NARROW, dtype)) if x.generated]
    assert own and all(b"fused_sweep_" in x.read_bytes() for x in build(own, arch).values())
