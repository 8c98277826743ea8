"""The searches over a product: against a stable sort of the product itself."""

import pytest
import torch

from fused_backend import ops
from fused_backend.ops._ranking import MOST_K
from fused_backend.ops.search import SEARCH_PAIRS, pieces, top

from support import (
    FLOATS,
    assert_same,
    in_another_layout,
    misaligned,
    needs_gpu_memory,
    randn,
    widened,
)

BF16 = torch.bfloat16
INF, NAN = torch.inf, torch.nan


def whole_numbers(*shape, dtype=BF16, device="cpu", bound=3):
    """Their products are exact in any order of the sum, and many of them tie."""
    return torch.randint(-bound, bound + 1, shape).to(device, dtype)


def scores(a, b):
    return (a.double() @ b.double().T).float()


def assert_equal(got, wanted):
    torch.testing.assert_close(tuple(got), tuple(wanted), rtol=0, atol=0, equal_nan=True)


def assert_top(a, b, k, largest=True):
    """On CUDA, torch's sort of a short row takes a NaN with a sign for the least number."""
    entries = scores(a, b).nan_to_num(NAN, INF, -INF)
    values, indices = entries.sort(stable=True, descending=largest)
    assert_equal(ops.similarity_topk(a, b, k, largest), (values[:, :k].to(a.dtype), indices[:, :k]))


def best_in_segments(entries, count, largest):
    segments = entries.unflatten(1, (count, -1))
    values, places = segments.max(2) if largest else segments.min(2)
    return values, places + segments.shape[2] * torch.arange(count, device=places.device)


def assert_segments(a, b, count, largest=True):
    found = SEARCH_PAIRS([a, b], "z", "results(x2)", count, True, largest, False)
    assert_equal(found, best_in_segments(scores(a, b), count, largest))


def amax_of_segments(tensors, roles, formula, count):
    """With all of its gradient through the ties, also where there is only one."""
    return SEARCH_PAIRS(tensors, roles, formula, count, True, True, False, True)[2][..., 0]


@pytest.fixture(params=top.DEPTHS, ids=lambda depth: f"groups of {2**depth}")
def any_groups(request, monkeypatch):
    monkeypatch.setattr(top, "group_depth", lambda *_: request.param)


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(pieces, "WORKSPACE_BYTES", 2**15)
    monkeypatch.setattr(pieces, "COPIED_BYTES", 2**16)


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize(
    ("m", "n", "d", "k"),
    [(1, 5000, 64, 7), (2, 33, 5, 33), (9, 1, 8, 1), (130, 3001, 72, 1), (300, 777, 24, 100)],
)
def test_ties_go_to_the_lowest_index(m, n, d, k, largest, device):
    assert_top(whole_numbers(m, d, device=device), whole_numbers(n, d, device=device), k, largest)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("m", [1, 40, 600])
def test_every_size_of_group(m, dtype, any_groups, either_path):
    a, b = (whole_numbers(rows, 40, dtype=dtype, device="cuda") for rows in (m, 9001))
    assert_top(a, b, 19)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, torch.float32])
@pytest.mark.parametrize(("m", "k"), [(1, 3), (700, 3), (700, 300)])
def test_many_pieces(m, k, dtype, any_groups, small_pieces):
    a, b = (
        whole_numbers(rows, 36, dtype=dtype, device="cuda") for rows in (m, 300_001 // m + 4000)
    )
    assert_top(a, b, k)


@pytest.mark.gpu
@pytest.mark.parametrize("k", [128, 129, 257, 1000, 5000, MOST_K, MOST_K + 1])
@pytest.mark.parametrize("bound", [0, 1, 9])
def test_a_large_k(k, bound):
    a, b = (whole_numbers(rows, 16, device="cuda", bound=bound) for rows in (7, 70_000))
    assert_top(a, b, k)


@pytest.mark.parametrize("k", [1, 50, 2000])
@pytest.mark.parametrize("direction", [1, -1])
def test_a_sorted_corpus(k, direction, device):
    b = torch.zeros(60_000, 8, device=device)
    b[:, 0] = direction * torch.arange(len(b))
    assert_top(torch.ones(9, 8, device=device), b, k)


@pytest.mark.parametrize("dtype", [BF16, torch.float32])
@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("number", [NAN, INF, -INF])
@pytest.mark.parametrize("rows", [slice(5, None, 700), slice(3, None)], ids=["few", "nearly all"])
def test_numbers_that_are_not_finite(rows, number, largest, dtype, device):
    a, b = (whole_numbers(count, 16, dtype=dtype, device=device) for count in (20, 2010))
    b[rows, 3] = number
    assert_top(a, b, 6, largest)
    assert_segments(a, b, 67, largest)


@pytest.mark.parametrize("layout", [in_another_layout, misaligned, lambda x: x.T.contiguous().T])
@pytest.mark.parametrize("m", [1, 20])
def test_any_layout(m, layout, device):
    a, b = (layout(whole_numbers(rows, 24, device=device)) for rows in (m, 500))
    assert_top(a, b, 5)
    assert_segments(a, b, 10)


@pytest.mark.parametrize(
    ("m", "n", "d", "k"), [(0, 9, 4, 2), (3, 9, 4, 0), (3, 0, 4, 0), (9, 9, 0, 2)]
)
def test_sizes_of_zero(m, n, d, k, device):
    a, b = randn(m, d, device=device), randn(n, d, device=device)
    assert_top(a.detach(), b.detach(), k)
    assert_same(lambda *x: ops.similarity_topk(*x, k)[0], lambda a, b: (a @ b.T).topk(k)[0], a, b)


@pytest.mark.parametrize("dtype", [BF16, torch.float32])
@pytest.mark.parametrize("length", [1, 7, 8, 9, 31, 64, 128, 180, 256, 700])
def test_segments_of_any_length(length, dtype, device, either_path):
    a, b = (whole_numbers(rows, 24, dtype=dtype, device=device) for rows in (140, 11 * length))
    assert_segments(a, b, 11)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, torch.float32])
def test_segments_in_many_pieces(dtype, small_pieces):
    a, b = (whole_numbers(rows, 24, dtype=dtype, device="cuda") for rows in (1500, 37 * 50))
    assert_segments(a, b, 37)


@pytest.mark.gpu
def test_the_wide_tile():
    a, b = (whole_numbers(rows, 1536, device="cuda", bound=1) for rows in (200, 45 * 100))
    assert_top(a, b, 9)
    assert_segments(a, b, 45)


@pytest.mark.parametrize("by_segments", [False, True])
@pytest.mark.parametrize("m", [2, 300])
def test_a_formula_with_every_kind_of_input(m, by_segments, device, small_pieces):
    a, b = (whole_numbers(rows, 16, device=device) for rows in (m, 4500))
    row, column = whole_numbers(m, device=device), whole_numbers(4500, device=device)
    seen, own = torch.rand(m, 4500, device=device) < 0.5, torch.arange(m, device=device)
    formula = "results(where(logical_or(ne(x5, 0), int_eq(x0, x6)), -inf, x2 * x3 + x4))"
    entries = (scores(a, b) * row[:, None] + column).masked_fill(seen, -INF).fill_diagonal_(-INF)
    wanted = best_in_segments(entries, 9, True)
    if not by_segments:
        wanted = [x[:, :9] for x in entries.sort(stable=True, descending=True)]
    query = [a, b, row, column, seen, own], "zrctr", formula, 9, by_segments, True
    assert_equal(SEARCH_PAIRS(*query, False), wanted)
    assert_equal(SEARCH_PAIRS(*query, True), (scores(a, b).gather(1, wanted[1]), wanted[1]))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("m", "n", "d", "k"), [(5, 300, 3, 4), (400, 20, 264, 2), (3, 900, 64, 500)]
)
def test_gradients(m, n, d, k, dtype, device):
    a, b = (whole_numbers(x, d, dtype=dtype, device=device).requires_grad_() for x in (m, n))

    def plain(a, b):
        return (a @ b.T).gather(1, scores(a, b).argsort(stable=True, descending=True)[:, :k])

    assert_same(lambda a, b: ops.similarity_topk(a, b, k)[0], plain, a, b)


@pytest.mark.parametrize("dtype", [BF16, torch.float32])
@pytest.mark.parametrize("shares", [False, True], ids=["max", "amax"])
@pytest.mark.parametrize(
    ("m", "length"), [(5, 3), (40, 8), (1300, 45), (140, 256), (9, 1024), (9, 1033)]
)
def test_gradients_of_segments(m, length, shares, dtype, device, either_path, small_pieces):
    a, b = (whole_numbers(x, 24, dtype=dtype, device=device, bound=1) for x in (m, 11 * length))
    a[1] = 0

    def op(a, b):
        best, _, *ties = SEARCH_PAIRS([a, b], "z", "results(x2)", 11, True, True, True, shares)
        return best.where(ties[0][..., 1] == 1, ties[0][..., 0]) if shares else best

    def plain(a, b):
        segments = widened(a @ b.T).unflatten(1, (11, -1))
        return segments.amax(2) if shares else segments.max(2).values

    assert_same(op, plain, a.requires_grad_(), b.requires_grad_())


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    "segments", [slice(None), slice(7, 8), slice(0)], ids=["all", "one", "none"]
)
def test_ties_train_vectors_and_numbers(segments, dtype, device, either_path, small_pieces):
    """Pieces whose segments pass no gradient on are left out."""
    shapes = (300, 13), (11 * 45, 13), (300,), (11 * 45,), ()
    tensors = [whole_numbers(*x, dtype=dtype, device=device, bound=1) for x in shapes]
    tensors[4] += 3
    counts = torch.zeros(11, device=device)
    counts[segments] = 1

    def op(*tensors):
        return amax_of_segments(tensors, "zrcs", "results((x2 + x4) * x5 + x3)", 11) * counts

    def plain(a, b, row, column, factor):
        entries = (widened(a @ b.T) + column) * factor + row[:, None]
        return entries.unflatten(1, (11, -1)).amax(2) * counts

    assert_same(op, plain, *(x.requires_grad_() for x in tensors))


@pytest.mark.parametrize("number", [NAN, INF, -INF])
def test_ties_among_entries_that_are_not_finite(number, device):
    a, b = (whole_numbers(x, 8, dtype=torch.float32, device=device) for x in (20, 400))
    bias = torch.zeros(400, device=device)
    bias[40:83] = number

    def op(a, b):
        return amax_of_segments([a, b, bias], "zc", "results(x2 + x3)", 10)

    assert_same(op, lambda a, b: (a @ b.T + bias).view(20, 10, 40).amax(2), a, b.requires_grad_())


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", FLOATS)
def test_backward_finds_the_entries_that_forward_has_found(dtype, either_path):
    """Each segment hands on all of its gradient, which one entry with other bits would not."""
    a, b = (randn(x, 200, dtype=dtype, device="cuda") for x in (500, 30 * 70))
    a.data[:, 0] = 1
    best = amax_of_segments([a, b], "z", "results(tanh(x2 / 30))", 30)
    (of_b,) = torch.autograd.grad(best.atanh().sum() * 30, b)
    totals = of_b[:, 0].float().view(30, 70).sum(1)
    torch.testing.assert_close(totals, torch.full_like(totals, 500), rtol=0, atol=0.9)


@pytest.mark.gpu
@pytest.mark.parametrize(("n", "k"), [(40, 3), (700, 33), (3000, 2), (9000, 70)])
def test_many_short_rows(n, k):
    assert_top(whole_numbers(9000, 16, device="cuda"), whole_numbers(n, 16, device="cuda"), k)


def test_leading_dimensions_and_a_single_query(device):
    a, b = randn(2, 3, 8, device=device), randn(50, 8, device=device)
    for queries in (a, a[0, 0].detach()):
        assert_same(
            lambda *x: ops.similarity_topk(*x, 4), lambda a, b: (a @ b.T).topk(4), queries, b
        )


def test_equal_rows_of_b_tie_and_results_repeat(device):
    a, b = randn(200, 96, device=device), randn(50, 96, device=device)
    runs = []
    for _ in range(2):
        values, indices = ops.similarity_topk(a, b.repeat(40, 1), 40)
        runs.append((values, indices, *torch.autograd.grad(values.square().sum(), (a, b))))
    assert_equal(*runs)
    assert torch.equal(indices % 50, (a @ b.T).argmax(1, keepdim=True).expand(-1, 40))
    assert device == "cpu" or (indices.diff() == 50).all()  # the CPU's product may round them apart


@pytest.mark.parametrize(
    ("a", "b", "k", "error", "message"),
    [
        (torch.ones(2, 4), torch.ones(5, 4), 6, ValueError, "b has 5 rows, too few to pick 6"),
        (torch.ones(2, 4), torch.ones(5, 4), -1, ValueError, "must not be negative"),
        (torch.ones(2, 4), torch.ones(5, 3), 1, ValueError, r"not \[2, 4\], \[5, 3\]"),
        (torch.ones(2, 4), torch.ones(4), 1, ValueError, r"b \[N, D\]"),
        (torch.ones(2, 4), torch.ones(5, 4).half(), 1, TypeError, "but b is torch.float16"),
        (torch.ones(2, 4).long(), torch.ones(5, 4).long(), 1, TypeError, "not torch.int64"),
    ],
)
def test_bad_arguments(a, b, k, error, message):
    with pytest.raises(error, match=message):
        ops.similarity_topk(a, b, k)


def test_opcheck(device):
    arguments = randn(9, 8, device=device), randn(70, 8, device=device), 3
    torch.library.opcheck(torch.ops.fused.similarity_topk.default, arguments)


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "m"), [(BF16, 1), (BF16, 16), (torch.float32, 16)])
def test_a_corpus_beyond_two_billion_elements_is_not_copied(dtype, m):
    needs_gpu_memory(12)
    b = torch.zeros(2**23 + 5, 256, dtype=dtype, device="cuda")
    b[-2], b[77] = 2, 1
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    _, indices = ops.similarity_topk(b.new_ones(m, 256), b, 3)
    assert torch.cuda.max_memory_allocated() - before < b.nbytes / 20
    assert indices.tolist() == [[len(b) - 2, 77, 0]] * m
