"""The contrastive ops against the plain programs that they replace, on every path."""

import math
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from fused_backend.ops.contrastive import (
    infonce,
    kernels,
    partition,
    similarity_cross_entropy,
    similarity_logsumexp,
    symmetric_cross_entropy,
)

import support
from support import needs_gpu_memory

INF, NAN = float("inf"), float("nan")
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
# What one rounding of a result may add, where eager happens to be exact.
ROUNDING = {torch.float32: 2e-7, torch.float16: 3e-4, torch.bfloat16: 2.5e-3}
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


GPU_PATHS = [pytest.param(path, marks=pytest.mark.gpu) for path in ("tuned", "portable")]
on_gpu = pytest.mark.parametrize("device", GPU_PATHS, indirect=True)


@pytest.fixture(params=["cpu", *GPU_PATHS])
def device(request, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setenv("FUSED_BACKEND_PORTABLE", str(int(request.param == "portable")))
    return "cpu" if request.param == "cpu" else "cuda"


def product(a, b):
    return a @ b.T


def plain_logits(a, b, scale=None, bias=None, excluded=None, factor=1.0, softcap=None):
    z = (product(a, b) if b.ndim == 2 else torch.einsum("md,mnd->mn", a, b)) * factor
    z = z if scale is None else z * scale
    z = z if bias is None else z + bias.to(z.dtype)
    z = z if softcap is None else softcap * (z / softcap).tanh()
    if excluded is not None:
        z = z.masked_fill(excluded[:, None] == torch.arange(z.shape[1], device=z.device), -INF)
    return z.to(torch.promote_types(z.dtype, torch.float32))


def plain_logsumexp(a, b, labels=None, ignore_index=None, columns=False, **logits):
    z = plain_logits(a, b, **logits)
    results = [z.logsumexp(1), *([z.logsumexp(0)] if columns else [])]
    if labels is not None:
        ignored = -100 if ignore_index is None else ignore_index
        results.append(-F.nll_loss(z, labels, ignore_index=ignored, reduction="none"))
    return results


def fused_logsumexp(a, b, labels=None, columns=False, **rest):
    results = similarity_logsumexp(a, b, labels, columns=columns, **rest)
    return [
        r
        for r, asked in zip(results, [True, columns, labels is not None, False], strict=True)
        if asked
    ]


def plain_cross_entropy(
    a, b, labels, ignore_index=-100, label_smoothing=0.0, reduction="mean", **logits
):
    options = {
        "ignore_index": ignore_index,
        "label_smoothing": label_smoothing,
        "reduction": reduction,
    }
    return [F.cross_entropy(plain_logits(a, b, **logits), labels, **options)]


def fused_cross_entropy(**arguments):
    return similarity_cross_entropy(**arguments)[:1]


def plain_symmetric(a, b, reduction="mean", **logits):
    z, pairs = plain_logits(a, b, **logits), torch.arange(len(a), device=a.device)
    return [sum(F.cross_entropy(x, pairs, reduction=reduction) for x in (z, z.T))]


def plain_infonce(query, positive, negatives, temperature, eps=1e-12, positive_eps=1e-8):
    own = F.cosine_similarity(query, positive, dim=1, eps=positive_eps) / temperature
    others = F.normalize(query, eps=eps) @ F.normalize(negatives, eps=eps).T / temperature
    loss = (torch.cat([own[:, None], others], 1).logsumexp(1) - own).mean()
    return [loss.to(torch.promote_types(loss.dtype, torch.float32))]


LOGSUMEXP = fused_logsumexp, plain_logsumexp
CROSS_ENTROPY = fused_cross_entropy, plain_cross_entropy
SYMMETRIC = (lambda **arguments: symmetric_cross_entropy(**arguments)[:1]), plain_symmetric
INFONCE = (lambda **arguments: [infonce(**arguments)]), plain_infonce


def evaluate(function, arguments, loss_scale):
    """The results, then the gradients under seeded upstream gradients."""
    results = list(function(**arguments))
    trained = {id(t): t for t in arguments.values() if torch.is_tensor(t) and t.requires_grad}
    if not trained:
        return results
    noise = torch.Generator().manual_seed(1)
    upstream = [
        (loss_scale * (torch.rand(r.shape, generator=noise) * 2 - 0.5)).to(r) for r in results
    ]
    gradients = torch.autograd.grad(results, list(trained.values()), upstream)
    return [t.detach() for t in (*results, *gradients)]


def error(got, exact, measure=support.error):
    return measure(got, exact, least=1e-300)


def assert_agrees(pair, loss_scale=1.0, **arguments):
    """At most three times as far from float64 as eager is."""
    floats = {id(t): t for t in arguments.values() if torch.is_tensor(t) and t.is_floating_point()}
    copies = {key: t.detach().double().requires_grad_(t.requires_grad) for key, t in floats.items()}
    wide = {name: copies.get(id(value), value) for name, value in arguments.items()}
    got, eager = (evaluate(function, arguments, loss_scale) for function in pair)
    exact = evaluate(pair[1], wide, loss_scale)
    rounding = ROUNDING[next(iter(floats.values())).dtype]
    for i, (g, e, x) in enumerate(zip(got, eager, exact, strict=True)):
        assert (g.shape, g.dtype) == (e.shape, e.dtype), f"result {i}"
        for measure in (support.error, support.row_error):
            ours, eagers = error(g, x, measure), error(e, x, measure)
            # The error of a single number is one draw, and eager's may be a lucky one.
            allowed = 3 * (eagers if eagers < INF else 0) + rounding * (1 if x.numel() > 4 else 8)
            assert ours <= allowed, f"result {i}: {measure.__name__} {ours:.1e}, eager {eagers:.1e}"


def randn(device, *shape, dtype=torch.float32, std=1.0, grad=True):
    return (torch.randn(shape) * std).to(device, dtype).requires_grad_(grad)


def problem(device, m, n, d, dtype, grad=(True, True)):
    std = max(d, 1) ** -0.25
    a, b = (
        randn(device, r, d, dtype=dtype, std=std, grad=g) for r, g in zip((m, n), grad, strict=True)
    )
    return {"a": a, "b": b, "labels": torch.randint(max(n, 1), (m,)).to(device)}


def extras(device, m, n, labels):
    """Every optional tensor. Some rows exclude nothing, and none excludes its label."""
    excluded = torch.randint(-2, n + 2, (m,)).to(device)
    return {
        "scale": torch.tensor(-1.7, device=device, requires_grad=True),
        "bias": randn(device, n),
        "excluded": excluded.masked_fill(excluded == labels, 2**32 + 1),
    }


SHAPES = [
    (1, 7, 5),
    (37, 301, 16),
    (130, 257, 72),
    (300, 1100, 128),
    (260, 515, 200),
    (515, 390, 328),
]
WIDTHS = [40, 328]  # one for the streaming kernels, one for the blocked ones


@every_dtype
@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("columns", [False, True])
def test_logsumexp(device, dtype, shape, columns):
    assert_agrees(LOGSUMEXP, **problem(device, *shape, dtype), factor=2.5, columns=columns)


@every_dtype
@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_cross_entropy(device, dtype, shape, reduction):
    arguments = problem(device, *shape, dtype)
    arguments["labels"][1::5] = -100
    assert_agrees(CROSS_ENTROPY, **arguments, factor=2.5, reduction=reduction)


def paired(device, size, d, dtype, grad=(True, True)):
    arguments = problem(device, size, size, d, dtype, grad)
    return {"a": arguments["a"], "b": arguments["b"]}


@every_dtype
@pytest.mark.parametrize("d", WIDTHS)
@pytest.mark.parametrize("grad", [(True, True), (False, True), (False, False)], ids=str)
def test_symmetric_cross_entropy(device, dtype, d, grad):
    scale = torch.tensor(-1.7, device=device, requires_grad=any(grad))
    arguments = paired(device, 301, d, dtype, grad)
    assert_agrees(SYMMETRIC, **arguments, scale=scale, factor=2.5, loss_scale=1024)
    assert_agrees(SYMMETRIC, **arguments, reduction="sum")


@pytest.mark.parametrize("fill", [NAN, INF, -INF])
def test_symmetric_cross_entropy_of_no_rows_or_no_number(device, fill):
    assert_agrees(SYMMETRIC, **paired(device, 0, 8, torch.float32))
    for side, d in (("a", 40), ("a", 328), ("b", 328)):
        arguments = paired(device, 9, d, torch.bfloat16)
        arguments[side].data[3, 5] = fill
        assert_agrees(SYMMETRIC, **arguments)


@on_gpu
@pytest.mark.parametrize(("size", "d"), [(9, 648), (1301, 648), (515, 1544)])
@pytest.mark.parametrize("rows", [256, 2048])
def test_a_kept_block(device, size, d, rows, monkeypatch):
    monkeypatch.setattr(partition, "gradient_rows", lambda _, m, *__: min(m, rows))
    arguments = paired(device, size + rows // 256, d, torch.bfloat16)
    scale = torch.tensor(-1.7, device=device, requires_grad=True)
    assert_agrees(SYMMETRIC, **arguments, scale=scale, factor=2.5)
    for fill in (NAN, INF, -INF):
        arguments["b"].data[3, 5] = fill
        assert_agrees(SYMMETRIC, **arguments)


@on_gpu
@pytest.mark.parametrize("gap", [-200, -40, 24, 40, 200])
@pytest.mark.parametrize("side", ["a", "b"])
def test_a_kept_block_with_logits_far_from_the_rest(device, gap, side):
    """Beside the others in its tile, one row's or column's exponentials may underflow."""
    a, b = (randn(device, 300, 648, dtype=torch.bfloat16, std=0.2) for _ in range(2))
    own, other = (a.data, b.data) if side == "a" else (b.data, a.data)
    own[:, 0], other[:, 0], own[7, 0] = 0, 1, gap
    wide = {"a": a.double(), "b": b.double()}
    got, exact = evaluate(SYMMETRIC[0], {"a": a, "b": b}, 1), evaluate(SYMMETRIC[1], wide, 1)
    for ours, truth in zip(got[1:], exact[1:], strict=True):
        for row in (0, 7, 299):
            assert error(ours[row, 1:], truth[row, 1:]) < 3 * ROUNDING[torch.bfloat16]


def test_symmetric_cross_entropy_needs_square_logits_and_a_reduction():
    with pytest.raises(ValueError, match=r"b must have shape \[3, 8\]"):
        symmetric_cross_entropy(torch.ones(3, 8), torch.ones(4, 8))
    with pytest.raises(ValueError, match="reduction must be 'mean' or 'sum'"):
        symmetric_cross_entropy(torch.ones(3, 8), torch.ones(3, 8), reduction="none")


@on_gpu
@every_dtype
@pytest.mark.parametrize("d", [128, 328, 1544])
def test_many_tiles_in_several_blocks(device, dtype, d, monkeypatch):
    for rule in ("statistics_rows", "gradient_rows"):
        monkeypatch.setattr(partition, rule, lambda *_: 2048)
    arguments = problem(device, 4400, 9001, d, dtype)
    assert_agrees(CROSS_ENTROPY, **arguments, factor=2.5)
    assert_agrees(LOGSUMEXP, **arguments, factor=2.5, columns=True)
    assert_agrees(SYMMETRIC, **paired(device, 4400, d, dtype), factor=2.5)


@pytest.fixture
def skipping(monkeypatch):
    """Small problems leave out ignored rows too, in blocks of 512."""
    monkeypatch.setattr(kernels, "_WORTH_SORTING", 0)
    monkeypatch.setattr(partition, "gradient_rows", lambda _, m, *__: min(m, 512))


def with_ignored_rows(device, shape, fraction, grad=(True, True), dtype=torch.bfloat16):
    arguments = problem(device, *shape, dtype, grad)
    arguments["labels"][torch.rand(shape[0]) < fraction] = -100
    # What is left unwritten in the workspace must not reach a result.
    torch.full((2**26,), NAN, device=device)
    return arguments


@on_gpu
@pytest.mark.parametrize("fraction", [0, 0.3, 0.85, 0.999, 1])
@pytest.mark.parametrize(
    "shape", [(3, 9, 264), (1301, 2051, 333), (4096, 3001, 1544), (5000, 700, 264)], ids=str
)
def test_ignored_rows_are_left_out(device, shape, fraction, skipping):
    assert_agrees(CROSS_ENTROPY, **with_ignored_rows(device, shape, fraction), reduction="sum")
    frozen = with_ignored_rows(device, shape, fraction, grad=(True, False))
    assert_agrees(CROSS_ENTROPY, **frozen, factor=2.5)


@on_gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("fraction", [0.3, 0.999, 1])
@pytest.mark.parametrize("shape", [(1301, 2051, 333), (4096, 3001, 1544)], ids=str)
def test_ignored_rows_are_left_out_of_probabilities(device, dtype, shape, fraction, skipping):
    arguments = with_ignored_rows(device, shape, fraction, dtype=dtype)
    assert_agrees(CROSS_ENTROPY, **arguments, reduction="sum")
    arguments["b"].requires_grad_(False)
    assert_agrees(CROSS_ENTROPY, **arguments, factor=2.5, loss_scale=1024)


@on_gpu
@every_dtype
def test_ignored_rows_with_a_bias_a_scale_and_exclusions(device, dtype, skipping):
    arguments = with_ignored_rows(device, (1301, 515, 328), 0.7, dtype=dtype)
    assert_agrees(CROSS_ENTROPY, **arguments, **extras(device, 1301, 515, arguments["labels"]))


@on_gpu
@pytest.mark.parametrize("fill", [NAN, INF, -INF])
@pytest.mark.parametrize("side", ["a", "b"])
@every_dtype
def test_an_ignored_row_shows_what_is_not_finite(device, dtype, side, fill, skipping):
    arguments = with_ignored_rows(device, (1301, 515, 328), 0.9, dtype=dtype)
    arguments["labels"][400] = -100
    arguments[side].data[400, 5] = fill
    assert_agrees(CROSS_ENTROPY, **arguments)


@on_gpu
@pytest.mark.parametrize("skips", [False, True])
@pytest.mark.parametrize("rows", [4096, 40000])
@pytest.mark.parametrize(("dtype", "scale"), [(torch.bfloat16, 1), (torch.float16, 2**14)], ids=str)
def test_blocks_summed_in_16_bits(device, dtype, scale, rows, skips, skipping, monkeypatch):
    monkeypatch.setattr(kernels, "_WORTH_SORTING", 0 if skips else 2**62)
    arguments = with_ignored_rows(device, (rows, 300, 328), 0, dtype=dtype)
    assert_agrees(CROSS_ENTROPY, **arguments, loss_scale=scale)


@pytest.fixture
def in_forward(skipping, monkeypatch):
    """Gradients are formed during forward on the CPU too."""
    monkeypatch.setattr(kernels, "stands_for_gpu", lambda _: True)


@pytest.mark.parametrize(("size", "factor"), [(2.0**-12, 1), (0.999, 1), (2.0**13, 1), (1, 100)])
def test_float16_sums_that_reach_their_bound(device, size, factor, in_forward):
    """Every row adds all of itself to the gradient of one class, whose probability is 0."""
    a = torch.full((2048, 264), size, dtype=torch.float16, device=device, requires_grad=True)
    b = torch.zeros(300, 264, dtype=torch.float16, device=device, requires_grad=True)
    labels, bias = torch.zeros(2048, dtype=torch.int64), -30.0 * (torch.arange(300) == 0)
    options = dict(labels=labels.to(device), bias=bias.to(device), factor=factor)
    assert_agrees(CROSS_ENTROPY, a=a, b=b, **options)


@pytest.mark.parametrize("loss_scale", [2**10, 2**16])
def test_float16_keeps_the_gradients_of_rare_classes(device, loss_scale, in_forward):
    """Their probabilities are near 1e-7, so that eager holds them best under a large loss scale."""
    arguments = problem(device, 2048, 300, 264, torch.float16)
    arguments["labels"] %= 100
    arguments["bias"] = -12.0 * (torch.arange(300, device=device) >= 100)
    wide = arguments | {name: arguments[name].double() for name in "ab"}
    got, eager = (evaluate(x, arguments, loss_scale)[2][100:] for x in CROSS_ENTROPY)
    exact = evaluate(CROSS_ENTROPY[1], wide, loss_scale)[2][100:]
    assert error(got, exact) <= error(eager, exact)


@every_dtype
@pytest.mark.parametrize("upstream", [INF, NAN])
def test_a_sum_over_no_labels_has_zero_gradients(device, dtype, upstream, in_forward):
    """Such are its upstream gradients if it is divided by the number of labels."""
    a, b = (support.randn(rows, 264, dtype=dtype, device=device) for rows in (70, 301))
    labels = torch.full((70,), -100, device=device)
    total = similarity_cross_entropy(a, b, labels, reduction="sum")[0]
    assert not any(x.any() for x in torch.autograd.grad(total * upstream, (a, b)))


def test_an_infinity_under_a_cap_spoils_one_feature_in_float16(device, in_forward):
    arguments = problem(device, 70, 300, 264, torch.float16)
    arguments["a"].data[3, 5] = INF
    assert_agrees(CROSS_ENTROPY, **arguments, softcap=5.0, loss_scale=1024)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(150, 333, 264), (4400, 9001, 776)], ids=str)
def test_gradients_rounded_by_their_products(dtype, shape, monkeypatch):
    monkeypatch.setattr(partition, "_WORTH_ROUNDING", 0)
    torch.manual_seed(0)
    arguments = problem("cuda", *shape, dtype)
    assert_agrees(CROSS_ENTROPY, **arguments, reduction="none")
    scale = torch.tensor(-1.7, device="cuda", requires_grad=True)
    assert_agrees(LOGSUMEXP, **arguments, scale=scale, factor=0.7, columns=True)
    assert_agrees(SYMMETRIC, **paired("cuda", *shape[1:], dtype), scale=scale, factor=0.7)


def far_apart(device, ends):
    """Those rows at both ends of zeros. On a GPU the last lie beyond 2^31 elements."""
    if device == "cuda":
        needs_gpu_memory(50)
    half, d = len(ends) // 2, ends.shape[1]
    between = ends.new_zeros(1, d).expand(2**31 // d if device == "cuda" else 100, d)
    return torch.cat([ends[:half], between, ends[half:]]), len(between)


def test_a_symmetric_loss_of_more_than_two_billion_elements(device):
    ends = paired(device, 128, 8192, torch.bfloat16)
    (a, zeros), (b, _) = (far_apart(device, x) for x in ends.values())
    loss, _ = symmetric_cross_entropy(a, b, factor=4.0, reduction="sum")
    wide = [x.detach().double().requires_grad_() for x in ends.values()]
    z = 4 * wide[0] @ wide[1].T
    exact = sum(((x.exp().sum(1) + zeros).log() - x.diagonal()).sum() for x in (z, z.T))
    assert error(loss.detach(), exact.detach() + 2 * zeros * math.log(len(a))) < 1e-5
    got, wanted = torch.autograd.grad(loss, [*ends.values()]), torch.autograd.grad(exact, wide)
    assert max(map(error, got, wanted)) < 2 * ROUNDING[torch.bfloat16]


def test_infonce_of_more_than_two_billion_elements(device):
    """Each query is among the negatives, and there outweighs all the zeros."""
    query, positive = (randn(device, 4, 64, dtype=torch.bfloat16, grad=False) for _ in range(2))
    got = infonce(query, positive, far_apart(device, query)[0], 0.02)
    (exact,) = plain_infonce(query.double(), positive.double(), query.double(), 0.02)
    assert error(got, exact) < 2 * ROUNDING[torch.bfloat16]


@pytest.mark.gpu
def test_memory_grows_with_the_sides_of_the_logits():
    """Stored, these logits would take 137 GB. A few rows and columns are checked."""
    size, some = 2**18, slice(None, None, 8191)
    a, b = (torch.randn(size, 320, device="cuda").mul(0.3).bfloat16() for _ in range(2))
    rows, columns, *_ = similarity_logsumexp(a, b, columns=True)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    clip = torch.compile(plain_symmetric, backend="fused")
    gradients = torch.autograd.grad(clip(a.requires_grad_(), b.requires_grad_(), "sum"), [a, b])
    assert torch.cuda.max_memory_allocated() - before < 12 * a.nbytes
    sides = (a, b, rows, columns), (b, a, columns, rows)
    for gradient, (x, y, own, others) in zip(gradients, sides, strict=True):
        x, y = x.detach()[some].double(), y.detach().double()
        z = x @ y.T
        assert error(own[some], z.logsumexp(1)) < 1e-6
        exact = (z.softmax(1) + (z - others).exp()) @ y - 2 * y[some]
        assert error(gradient[some], exact) < 2 * ROUNDING[torch.bfloat16]


@on_gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("d", [328, 1544])
@pytest.mark.parametrize("spread", [0, 16, 64])
def test_columns_whose_tops_lie_apart(device, dtype, d, spread):
    """Tiles with no label take one exponential for both softmaxes, unless their tops differ."""
    a, b = (torch.randint(-1, 2, (rows, d)) / 8 for rows in (700, 900))
    a[:, :2], b[:, :2] = torch.tensor([0.0, 1.0]), torch.tensor([1.0, 0.0])
    a[300:340, 0], b[600:640, 1] = -spread, -spread
    a, b = (t.to(device, dtype).requires_grad_() for t in (a, b))
    labels = torch.arange(700, device=device)
    assert_agrees(LOGSUMEXP, a=a, b=b, labels=labels, columns=True)


@every_dtype
@pytest.mark.parametrize("d", WIDTHS)
@pytest.mark.parametrize("softcap", [None, 3.0])
def test_every_option_at_once(device, dtype, d, softcap):
    arguments = problem(device, 150, 333, d, dtype)
    arguments |= extras(device, 150, 333, arguments["labels"]) | {"softcap": softcap}
    arguments["labels"][::4] = 0
    assert_agrees(LOGSUMEXP, **arguments, columns=True, ignore_index=0)
    assert_agrees(CROSS_ENTROPY, **arguments, reduction="sum", ignore_index=0)


@every_dtype
@pytest.mark.parametrize("d", WIDTHS)
def test_label_smoothing(device, dtype, d):
    arguments = problem(device, 150, 333, d, dtype)
    arguments["labels"][::4] = -100
    assert_agrees(
        CROSS_ENTROPY, **arguments, bias=randn(device, 333), softcap=4.0, label_smoothing=0.2
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("mask", [-1e12, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("per_query", [False, True])
def test_label_smoothing_where_every_class_is_masked(device, dtype, mask, per_query):
    """The logits are then all equal."""
    arguments = problem(device, 20, 333, 40, dtype)
    if per_query:
        arguments["b"] = randn(device, 20, 333, 40, dtype=dtype)
    bias = torch.full((333,), mask, device=device)
    loss = torch.ops.fused.similarity_cross_entropy(**arguments, bias=bias, label_smoothing=0.2)[0]
    torch.testing.assert_close(loss, torch.tensor(333.0, device=device).log())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("d", WIDTHS)
@pytest.mark.parametrize("trained", ["a", "b", "scale", "bias", "nothing"])
def test_one_gradient_alone(device, dtype, d, trained):
    arguments = problem(device, 150, 333, d, dtype)
    arguments |= extras(device, 150, 333, arguments["labels"])
    for name in ("a", "b", "scale", "bias"):
        arguments[name].requires_grad_(name == trained)
    assert_agrees(CROSS_ENTROPY, **arguments)
    assert_agrees(CROSS_ENTROPY, **arguments, reduction="none")


@every_dtype
@pytest.mark.parametrize("d", WIDTHS)
def test_logsumexp_against_frozen_rows(device, dtype, d):
    arguments = problem(device, 150, 333, d, dtype, grad=(True, False))
    arguments |= {k: t.detach() for k, t in extras(device, 150, 333, arguments["labels"]).items()}
    assert_agrees(LOGSUMEXP, **arguments, factor=0.7)
    assert_agrees(LOGSUMEXP, **arguments | {"labels": None}, factor=0.7)


@every_dtype
@pytest.mark.parametrize("d", WIDTHS)
def test_one_tensor_on_both_sides(device, dtype, d):
    z = randn(device, 270, d, dtype=dtype, std=d**-0.5)
    rows = torch.arange(270, device=device)
    assert_agrees(CROSS_ENTROPY, a=z, b=z, labels=(rows + 135) % 270, excluded=rows, factor=5.0)


@every_dtype
@pytest.mark.parametrize("shape", [(21, 15, 48), (3, 700, 37), (5, 2, 1100)], ids=str)
def test_negatives_for_each_query(device, dtype, shape):
    m, n, d = shape
    arguments = problem(device, m, n, d, dtype)
    arguments["b"] = randn(device, m, n, d, dtype=dtype, std=d**-0.25)
    assert_agrees(LOGSUMEXP, **arguments, **extras(device, m, n, arguments["labels"]), softcap=3.0)
    arguments["b"] = randn(device, d, m, n, dtype=dtype, std=d**-0.25).permute(1, 2, 0)
    assert_agrees(CROSS_ENTROPY, **arguments, label_smoothing=0.1)


@every_dtype
@pytest.mark.parametrize("d", WIDTHS)
def test_any_stride_and_alignment(device, dtype, d):
    labels = torch.randint(200, (70, 2)).to(device)[:, 1]
    shifted = randn(device, 70 * d + 1, dtype=dtype, std=0.3)[1:].view(70, d)
    transposed = randn(device, d, 200, dtype=dtype, std=0.3).T
    assert_agrees(CROSS_ENTROPY, a=shifted, b=transposed, labels=labels)
    repeated = randn(device, 1, d, dtype=dtype, std=0.3).expand(70, d)
    sliced = randn(device, 200, 2 * d, dtype=dtype, std=0.3)[:, d:]
    bias = randn(device, 400, dtype=dtype)[::2]
    assert_agrees(CROSS_ENTROPY, a=repeated, b=sliced, labels=labels, bias=bias)


@pytest.mark.parametrize("shape", [(0, 5, 8), (5, 0, 8), (5, 7, 0)], ids=str)
def test_empty(device, shape):
    arguments = problem(device, *shape, torch.float32)
    assert_agrees(LOGSUMEXP, a=arguments["a"], b=arguments["b"], columns=True)
    if shape[1]:
        assert_agrees(CROSS_ENTROPY, **arguments)


@pytest.mark.parametrize("d", WIDTHS)
@pytest.mark.parametrize("sizes", [(1e-12, 1e12), (1e-15, 1e-15), (1e15, 1e3)], ids=str)
def test_float32_far_from_unit_scale(device, d, sizes):
    arguments = problem(device, 150, 333, d, torch.float32)
    for name, size in zip("ab", sizes, strict=True):
        arguments[name] = arguments[name] * size
    assert_agrees(CROSS_ENTROPY, **arguments, factor=2 / math.prod(sizes), loss_scale=1e-9)


def huge_ignored_row(a, b, labels):
    a[5], labels[5] = a[5] * 1e12, -100


def largest_ignored_row(a, b, labels):
    a[5], labels[5] = a[5] * 1e35, -100


def huge_class_that_never_wins(a, b, labels):
    a[:, 0], b[7, 0], labels[labels == 7] = a[:, 0].abs() + 0.1, -1e12, 8


def huge_feature_against_a_tiny_one(a, b, labels):
    a[:, 3], b[:, 3] = a[:, 3] * 1e12, b[:, 3] * 1e-12


def huge_element_against_zeros(a, b, labels):
    a[9, 3], b[:, 3] = 1e15, 0


def huge_row_and_feature(a, b, labels):
    a[5], labels[5] = 1e9, -100
    a[:, 3], b[:, 3] = 1e9, b[:, 3] * 1e-9


def row_at_the_edge_of_the_fast_format(a, b, labels):
    a[5], labels[5] = a[5] * 2**12, -100


OUTLIERS = [
    huge_ignored_row,
    largest_ignored_row,
    huge_class_that_never_wins,
    huge_feature_against_a_tiny_one,
    huge_element_against_zeros,
    huge_row_and_feature,
    row_at_the_edge_of_the_fast_format,
]


@pytest.mark.parametrize("d", [40, 100, 328])
@pytest.mark.parametrize("spoil", OUTLIERS)
def test_float32_with_outliers(device, d, spoil):
    arguments = problem(device, 150, 333, d, torch.float32)
    spoil(*(x.data for x in arguments.values()))
    assert_agrees(CROSS_ENTROPY, **arguments)
    assert_agrees(CROSS_ENTROPY, **arguments, bias=randn(device, 333), reduction="none")


@pytest.mark.parametrize("d", WIDTHS)
@pytest.mark.parametrize("side", ["a", "b"])
def test_float32_keeps_a_tiny_feature_and_a_tiny_row(device, d, side):
    """Nothing larger shares their gradient's column, or their logits."""
    for tiny in ((slice(None), 3), 2):
        arguments = problem(device, 150, 150, d, torch.float32)
        arguments["labels"] = torch.arange(150, device=device)
        arguments[side].data[tiny] *= 1e-12
        wide = arguments | {name: arguments[name].double() for name in "ab"}
        (_, _, picked, *ours), (_, _, exact_picked, *exact) = (
            evaluate(function, given | {"columns": True}, 1)
            for function, given in zip(LOGSUMEXP, (arguments, wide), strict=True)
        )
        assert error(picked[2], exact_picked[2]) < 1e-4
        assert max(error(x[:, 3], y[:, 3]) for x, y in zip(ours, exact, strict=True)) < 2e-6


@pytest.mark.parametrize("d", WIDTHS)
def test_float32_with_one_huge_upstream_gradient(device, d):
    weights = torch.ones(150, device=device).index_fill(0, torch.tensor(4, device=device), 1e12)
    pair = [lambda f=f, **given: [f(**given)[0] * weights] for f in CROSS_ENTROPY]
    assert_agrees(pair, **problem(device, 150, 333, d, torch.float32), reduction="none")


@on_gpu
@pytest.mark.parametrize("d", [128, 328])
def test_float32_with_outliers_in_several_blocks(device, d, monkeypatch):
    for rule in ("statistics_rows", "gradient_rows"):
        monkeypatch.setattr(partition, rule, lambda *_: 1024)
    arguments = problem(device, 2200, 2200, d, torch.float32)
    huge_feature_against_a_tiny_one(*(x.data for x in arguments.values()))
    assert_agrees(LOGSUMEXP, **arguments, **extras(device, 2200, 2200, arguments["labels"]))
    assert_agrees(SYMMETRIC, a=arguments["a"], b=arguments["b"], factor=2.5)
    arguments["b"].data[:, 0] = arguments["b"].data[:, 0].abs() + 0.1
    for poison in (NAN, INF, -INF):
        arguments["a"].data[5, 0] = poison
        assert_agrees(LOGSUMEXP, a=arguments["a"].detach(), b=arguments["b"].detach(), columns=True)


def rounded_to_tf32(x):
    if x.dtype != torch.float32:
        return x
    mantissa, exponent = x.double().frexp()
    return torch.ldexp((mantissa * 2**11).round(), (exponent - 11).double()).float()


class Tf32Product(torch.autograd.Function):
    """Always rounds. cuBLAS takes its float32 kernels at some sizes, although TF32 is allowed."""

    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a := rounded_to_tf32(a), b := rounded_to_tf32(b))
        return a @ b.T

    @staticmethod
    def backward(ctx, grad):
        (a, b), grad = ctx.saved_tensors, rounded_to_tf32(grad)
        return grad @ b, grad.T @ a


@pytest.fixture
def tf32(monkeypatch, matmul_settings):
    """Allows TF32, and has eager use it. It has the 11 bits of float16."""
    torch.manual_seed(0)
    monkeypatch.setitem(globals(), "product", Tf32Product.apply)
    matmul_settings.fp32_precision = "tf32"
    monkeypatch.setitem(ROUNDING, torch.float32, ROUNDING[torch.float16])


def row_at_the_edge_of_one_plane(a, b, labels):
    a[5], labels[5] = a[5] * 2**23, -100


def nothing(a, b, labels):
    pass


@pytest.mark.gpu
@pytest.mark.parametrize("d", [203, 1544])
@pytest.mark.parametrize("spoil", [nothing, row_at_the_edge_of_one_plane, *OUTLIERS])
def test_tf32(tf32, d, spoil):
    arguments = problem("cuda", 150, 333, d, torch.float32)
    spoil(*(x.data for x in arguments.values()))
    assert_agrees(CROSS_ENTROPY, **arguments)
    assert_agrees(CROSS_ENTROPY, **arguments, reduction="none")


@pytest.mark.gpu
@pytest.mark.parametrize("d", [328, 1544])
@pytest.mark.parametrize("spoil", [nothing, huge_feature_against_a_tiny_one])
def test_tf32_in_many_tiles_and_with_every_option(tf32, d, spoil, skipping):
    arguments = with_ignored_rows("cuda", (2200, 9001, d), 0.3, dtype=torch.float32)
    spoil(*(x.data for x in arguments.values()))
    more = extras("cuda", 2200, 9001, arguments["labels"])
    assert_agrees(CROSS_ENTROPY, **arguments, **more)
    assert_agrees(LOGSUMEXP, **arguments, **more, columns=True, ignore_index=-100)


@pytest.mark.gpu
@pytest.mark.parametrize("poison", [NAN, INF, -INF])
@pytest.mark.parametrize("spoil", [nothing, huge_feature_against_a_tiny_one])
def test_tf32_carries_nan_and_infinity(tf32, spoil, poison):
    arguments = problem("cuda", 40, 300, 328, torch.float32)
    spoil(*(x.data for x in arguments.values()))
    arguments["b"].data[:, 4] = arguments["b"].data[:, 4].abs() + 0.1
    arguments["a"].data[5, 4] = poison
    assert_agrees(CROSS_ENTROPY, **arguments)
    assert_agrees(LOGSUMEXP, a=arguments["a"].detach(), b=arguments["b"].detach())


@pytest.mark.gpu
def test_tf32_in_infonce(tf32):
    query, positive, negatives = (randn("cuda", r, 328, grad=False) for r in (300, 300, 1000))
    assert_agrees(INFONCE, query=query, positive=positive, negatives=negatives, temperature=0.1)


@pytest.mark.gpu
def test_backward_rounds_to_tf32_if_forward_did(tf32, matmul_settings):
    """Huge logits overflow their exponentials if the two passes round differently."""
    a, b, labels = problem("cuda", 150, 333, 328, torch.float32).values()
    losses, _ = similarity_cross_entropy(a, b, labels, factor=2.0**18, reduction="none")
    before = torch.autograd.grad(losses.sum(), [a, b], retain_graph=True)
    matmul_settings.fp32_precision = "ieee"
    assert all(map(torch.equal, torch.autograd.grad(losses.sum(), [a, b]), before))
    assert all(gradient.isfinite().all() for gradient in before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("d", WIDTHS)
def test_a_bias_of_the_least_float32_stays_finite(device, dtype, d):
    arguments = problem(device, 40, 300, d, dtype)
    bias = torch.full((300,), torch.finfo(torch.float32).min, device=device)
    rows = similarity_logsumexp(arguments["a"], arguments["b"], bias=bias)[0]
    loss, _ = similarity_cross_entropy(**arguments, bias=bias)
    assert torch.equal(rows, bias[:40])
    torch.testing.assert_close(loss, loss.new_tensor(math.log(300)))


@pytest.mark.gpu
def test_float16_sums_stay_float32_while_float16_accumulation_is_allowed(matmul_settings):
    arguments = problem("cuda", 150, 333, 328, torch.float16)
    before = evaluate(fused_cross_entropy, arguments, 1)
    matmul_settings.allow_fp16_accumulation = True
    assert all(map(torch.equal, evaluate(fused_cross_entropy, arguments, 1), before))
    assert torch.backends.cuda.matmul.allow_fp16_accumulation


@every_dtype
@pytest.mark.parametrize("d", WIDTHS)
def test_huge_logits_of_either_sign(device, dtype, d):
    a, b = (torch.randint(-4, 5, (rows, d)) / 8 for rows in (140, 300))
    a[::2, 0], a[1::2, 0], b[:, 0], b[::7, 0] = 16.0, -16.0, 16.0, 1.0
    a, b = (t.to(device, dtype).requires_grad_() for t in (a, b))
    labels = torch.arange(140, device=device)
    assert_agrees(CROSS_ENTROPY, a=a, b=b, labels=labels)
    assert_agrees(LOGSUMEXP, a=a, b=b, labels=labels, columns=True)
    assert_agrees(LOGSUMEXP, a=a[::2], b=b, labels=labels[:70], columns=True)


@every_dtype
@pytest.mark.parametrize("d", WIDTHS)
@pytest.mark.parametrize("mask", [-INF, -1e30])
def test_leading_classes_masked_by_the_bias(device, dtype, d, mask):
    arguments = problem(device, 40, 41, d, dtype) | {
        "b": randn(device, 301, d, dtype=dtype, std=0.2)
    }
    arguments["labels"] += 260
    bias = torch.randn(301).masked_fill(torch.arange(301) < 260, mask).to(device).requires_grad_()
    assert_agrees(CROSS_ENTROPY, **arguments, bias=bias)


@every_dtype
@pytest.mark.parametrize("d", WIDTHS)
@pytest.mark.parametrize("poison", [NAN, INF, -INF])
def test_nan_and_infinity_travel(device, dtype, d, poison):
    arguments = problem(device, 40, 300, d, dtype, grad=(False, False))
    arguments["b"][:, 3] = arguments["b"][:, 3].abs() + 0.1
    arguments["a"][5, 3] = poison
    assert_agrees(LOGSUMEXP, **arguments, columns=True)
    assert_agrees(CROSS_ENTROPY, **arguments, reduction="none")
    arguments["a"].requires_grad_()
    assert_agrees(CROSS_ENTROPY, **arguments)


@every_dtype
@pytest.mark.parametrize("d", WIDTHS)
def test_every_label_ignored(device, dtype, d):
    arguments = problem(device, 40, 300, d, dtype)
    loss, _ = similarity_cross_entropy(**arguments | {"labels": arguments["labels"].fill_(-100)})
    gradients = torch.autograd.grad(loss, [arguments["a"], arguments["b"]])
    assert loss.isnan() and not any(gradient.any() for gradient in gradients)


@pytest.mark.parametrize("d", WIDTHS)
def test_float16_loss_scaling(device, d):
    arguments = problem(device, 2048, 64, d, torch.float16)
    arguments["b"] = randn(device, 64, d, dtype=torch.float16, std=1e-4)
    assert_agrees(CROSS_ENTROPY, **arguments, loss_scale=65536.0)


@every_dtype
@pytest.mark.parametrize("d", WIDTHS)
def test_argmax_takes_the_first_of_ties_and_of_nans(device, dtype, d):
    a, b = (torch.randint(-1, 2, (rows, d)).to(device, dtype) for rows in (140, 700))
    a[3], a[4, 0] = 0, NAN
    labels = torch.zeros(140, dtype=torch.int64, device=device)
    assert torch.equal(similarity_logsumexp(a, b, argmax=True)[3], plain_logits(a, b).argmax(1))
    b[[333, 600], 1] = NAN
    best = similarity_cross_entropy(a.requires_grad_(), b, labels, argmax=True)[1]
    assert torch.equal(best, plain_logits(a, b).argmax(1))
    b = b[None, :300].expand(140, 300, d)
    assert torch.equal(similarity_logsumexp(a, b, argmax=True)[3], plain_logits(a, b).argmax(1))


@pytest.mark.parametrize("d", WIDTHS)
def test_backward_twice_gives_the_same_bits(device, d):
    arguments = problem(device, 300, 1100, d, torch.bfloat16)
    loss, _ = similarity_cross_entropy(**arguments)
    first, second = (
        torch.autograd.grad(loss, [arguments["a"], arguments["b"]], retain_graph=True)
        for _ in range(2)
    )
    assert all(map(torch.equal, first, second))


@every_dtype
@pytest.mark.parametrize("shape", [(19, 131, 50), (256, 1000, 512), (700, 3000, 128)], ids=str)
@pytest.mark.parametrize("grad", [False, True])
def test_infonce(device, dtype, shape, grad):
    m, n, d = shape
    query, positive, negatives = (randn(device, r, d, dtype=dtype, grad=False) for r in (m, m, n))
    query[1], positive[2], negatives[3] = query[1] * 1e-3, positive[2] * 1e-3, 0
    tensors = {
        "query": query.requires_grad_(grad),
        "positive": positive,
        "negatives": negatives.T.contiguous().T,
    }
    assert_agrees(INFONCE, **tensors, temperature=0.1, eps=0.1, positive_eps=0.2)


@pytest.mark.parametrize("d", WIDTHS)
def test_opcheck(device, d):
    arguments = problem(device, 9, 300, d, torch.bfloat16)
    a, b, labels = arguments.values()
    more = tuple(extras(device, 9, 300, labels).values())
    ops = torch.ops.fused
    torch.library.opcheck(
        ops.similarity_logsumexp.default, (a, b, labels, *more), {"columns": True}
    )
    torch.library.opcheck(
        ops.similarity_cross_entropy.default, (a, b, labels, *more), {"argmax": True}
    )
    torch.library.opcheck(ops.symmetric_cross_entropy.default, (a, b[:9].detach(), more[0]))
    torch.library.opcheck(ops.infonce.default, (a.detach(), a.detach(), b.detach(), 0.1))


@pytest.mark.gpu
@pytest.mark.parametrize("portable_first", [False, True])
def test_a_graph_compiled_for_one_path_runs_on_the_other(portable_first, monkeypatch):
    def losses(a, b, labels):
        rows = torch.ops.fused.similarity_logsumexp(a, b.detach())[0]
        return [rows, torch.ops.fused.similarity_cross_entropy(a, b, labels)[0]]

    def plain(a, b, labels):
        return [*plain_logsumexp(a, b.detach()), *plain_cross_entropy(a, b, labels)]

    torch.manual_seed(0)
    torch.compiler.reset()
    compiled = torch.compile(losses, backend="aot_eager", fullgraph=True)
    for portable in (portable_first, not portable_first):
        monkeypatch.setenv("FUSED_BACKEND_PORTABLE", str(int(portable)))
        for dtype in (torch.float32, torch.bfloat16):
            assert_agrees((compiled, plain), **problem("cuda", 150, 333, 40, dtype))


def test_symbolic_sizes_add_no_guard(device):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def loss(a, b, labels):
        smoothed = torch.ops.fused.similarity_cross_entropy(a, b, labels, label_smoothing=0.1)[0]
        plain = torch.ops.fused.similarity_cross_entropy(a, b, labels)[0]
        return [smoothed + plain + torch.ops.fused.similarity_logsumexp(a, b)[0].mean()]

    for shapes in ([(9, 50, 16), (300, 700, 520)], [(300, 700, 520), (9, 50, 16)]):
        torch.compiler.reset()
        compiled = torch.compile(loss, backend=backend, dynamic=True, fullgraph=True)
        for shape in shapes:
            arguments = problem(device, *shape, torch.bfloat16)
            for got, want in zip(
                evaluate(compiled, arguments, 1), evaluate(loss, arguments, 1), strict=True
            ):
                assert error(got, want.double()) < 3 * ROUNDING[torch.bfloat16]
    assert len(graphs) == 2


@pytest.mark.parametrize("label", [-1, 7, 2**32])
def test_label_out_of_range(label):
    arguments = problem("cpu", 3, 7, 4, torch.float32)
    arguments["labels"][1] = label
    for op in (similarity_logsumexp, similarity_cross_entropy):
        with pytest.raises(IndexError, match="out of bounds"):
            op(**arguments)


@pytest.mark.gpu
@pytest.mark.parametrize(("d", "label"), [(40, -1), (328, 2**32)])
def test_label_out_of_range_stops_a_gpu(d, label):
    """In a process of its own, because a failed assertion leaves the device unusable."""
    program = f"""
import torch
from fused_backend.ops import similarity_cross_entropy
a = torch.ones(2, {d}, device="cuda", dtype=torch.bfloat16, requires_grad=True)
similarity_cross_entropy(a, a, torch.tensor([0, {label}], device="cuda"))[0].item()
"""
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert run.returncode and "label_is_in_range" in run.stdout + run.stderr


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("a", torch.zeros(3)),
        ("a", torch.zeros(3, 4, dtype=torch.int32)),
        ("b", torch.zeros(7, 5)),
        ("b", torch.zeros(2, 7, 4)),
        ("b", torch.zeros(7, 4, dtype=torch.float16)),
        ("b", torch.zeros(7, 4, device="meta")),
        ("labels", torch.zeros(3)),
        ("labels", torch.zeros(4, dtype=torch.int64)),
        ("excluded", torch.zeros(3, 1, dtype=torch.int64)),
        ("scale", torch.ones(1)),
        ("bias", torch.ones(3)),
        ("softcap", 0.0),
        ("label_smoothing", 1.5),
        ("reduction", "max"),
    ],
)
def test_errors_name_the_argument(name, value):
    with pytest.raises((TypeError, ValueError), match=f"^{name} must"):
        similarity_cross_entropy(**problem("cpu", 3, 7, 4, torch.float32) | {name: value})
