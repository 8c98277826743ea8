"""Searches over products in users' code: top-k, the head of a sort, distances and segments."""

import pytest
import torch
import torch.nn.functional as F

from fused_backend.ops.pairs import blocks

from support import (
    ALWAYS,
    QUICK,
    arange,
    assert_agrees,
    assert_left_alone,
    assert_replaced,
    largest_tensor,
    on_fake_gpu,
    ops_that_run,
    randn,
    replaced,
    rewritten,
)

M, N, D = 30, 240, 4
INF = torch.inf


def both_results(a, b, bias, seen):
    return tuple((a @ b.T).topk(5))


def along_the_first_dimension(a, b, bias, seen):
    return tuple((b @ a.T).topk(3, dim=0, largest=False))


def with_leading_dimensions(a, b, bias, seen):
    return F.linear(a.view(5, 6, D), b, bias).topk(2).values


def unseen_items(a, b, bias, seen):
    return tuple((a @ b.T + bias).masked_fill(seen, -INF).topk(4))


def cosines(a, b, bias, seen):
    return tuple(F.cosine_similarity(a[:, None], b[None], dim=-1).topk(3))


def hard_negatives(a, b, bias, seen):
    z = a @ b.T / 0.5
    hardest = z.masked_fill(arange(a)[:, None] == arange(b), -INF).topk(4).values
    return (torch.cat([z.diagonal()[:, None], hardest], 1).logsumexp(1) - z.diagonal()).mean()


def beside_a_loss(a, b, bias, seen):
    z = a @ b.T
    return F.cross_entropy(z.tanh(), arange(a)), z.topk(5).indices


def the_head_of_a_sort(a, b, bias, seen):
    values, indices = (a @ b.T).sort(dim=1, descending=True, stable=True)
    return values[:, :6], indices[:, :6]


def neighbours_but_the_first(a, b, bias, seen):
    return (b @ b.T).argsort(descending=True)[:, 1:4]


def the_tail_of_a_sort(a, b, bias, seen):
    return (a @ b.T).sort().values[:, -3:]


def the_third_best(a, b, bias, seen):
    return (a @ b.T).sort(descending=True).values[:, 2]


def nearest_by_cdist(a, b, bias, seen):
    return tuple(torch.cdist(a, b).min(1))


def neighbours_by_cdist(a, b, bias, seen):
    return tuple(torch.cdist(a[None], b[None]).topk(4, largest=False))


def neighbours_without_a_gradient(a, b, bias, seen):
    with torch.no_grad():
        distances = torch.cdist(a, b)
        return *distances.topk(4, largest=False), *distances.min(0)


def distances_multiplied_out(a, b, bias, seen):
    squares = a.square().sum(1, keepdim=True) - 2 * a @ b.T + b.square().sum(1)
    return tuple((-squares).topk(3))


def prototypes(a, b, bias, seen):
    return F.cross_entropy(-torch.cdist(a, b), arange(a))


def max_sim(a, b, bias, seen):
    return torch.einsum("qsd,ptd->qpst", a.view(6, 5, D), b.view(12, 20, D)).max(3).values.sum(2)


def max_sim_with_padding(a, b, bias, seen):
    z = torch.einsum("qsd,ptd->qpst", a.view(6, 5, D), b.view(12, 20, D))
    is_padding = seen[0].view(1, 12, 1, 20) | seen[:, 0].view(6, 1, 5, 1)
    return tuple(z.masked_fill(is_padding, -9).max(-1, keepdim=True))


def max_sim_by_a_view(a, b, bias, seen):
    return (a @ b.T / 2 + bias).view(len(a), -1, 10).min(2).values


def untrained_amax(a, b, bias, seen):
    z = (a @ b.T).detach().unflatten(1, (4, 6, 10))
    return z.amax(3), z.argmin(3)


def sparse_lexical(a, b, bias, seen):
    weights = F.linear(a.view(3, 10, D), b, bias).relu().log1p()
    return (weights * seen[:, 0].long().view(3, 10, 1)).max(1).values


def max_sim_by_amax(a, b, bias, seen):
    return torch.einsum("qsd,ptd->qpst", a.view(6, 5, D), b.view(12, 20, D)).amax(3).sum(2)


def segments_whose_entries_tie(a, b, bias, seen):
    queries, tokens = a * seen[:, :1], b.view(24, 10, D)[:, :5].repeat(1, 2, 1)
    z = torch.einsum("qd,ptd->qpt", queries, tokens) / 0.5
    return z.masked_fill(seen[0].view(24, 10), 3).tanh().amin(2)


def best_log_probabilities(a, b, bias, seen):
    return tuple(F.linear(a, b, bias).log_softmax(1).topk(4))


def least_probable_by_a_sort(a, b, bias, seen):
    return (a @ b.T).softmax(1).argsort()[:, :3]


def negatives_below_the_positive(a, b, bias, seen):
    z = a @ b.T
    return tuple(z.masked_fill(z >= z.diagonal()[:, None], 9).topk(1, largest=False))


def above_the_mean(a, b, bias, seen):
    z = a @ b.T
    return (z - z.mean()).relu().topk(3).values


def two_products(a, b, bias, seen):
    return tuple((a @ b.T * (a.cos() @ b.T)).topk(3))


def hardest_negative(a, b, bias, seen):
    z = a @ b.T / 0.5 + bias
    hardest, which = z.masked_fill(arange(a)[:, None] == arange(b), -2).max(1)
    return F.relu(0.2 + hardest - z.diagonal()).mean(), which


def hardest_positive(a, b, bias, seen):
    squares = a.square().sum(1, keepdim=True) - 2 * a @ b.T + b.square().sum(1)
    return tuple((squares.clamp(min=1e-12).sqrt() * (bias > 0)).max(1))


def lexical_by_amax(a, b, bias, seen):
    weights = F.linear(a.view(3, 10, D), b, bias).relu().log1p()
    return (weights * seen[:, 0].view(3, 10, 1)).amax(1)


def ties_train_every_input(a, b, bias, seen):
    z = (a @ b.T + bias) * bias[0].exp() + a[:, :1]
    return z.maximum(bias[1] + 2).view(len(a), -1, 10).amax(2)


def hardest_by_amax(a, b, bias, seen):
    z = a @ b[: N // 2].repeat(2, 1).T
    return z.masked_fill(arange(a)[:, None] == arange(b), -2).amax(1) - z.diagonal()


def nearest_by_amin(a, b, bias, seen):
    return torch.cdist(a, b).amin(0, keepdim=True)


def segments_of_probabilities(a, b, bias, seen):
    return tuple((a @ b.T).softmax(1).view(len(a), -1, 10).max(2))


def segments_of_two_products(a, b, bias, seen):
    z = (a @ b.T + a.cos() @ b.T).view(len(a), -1, 10)
    return z.min(2).values, z.detach().amax(2)


def shards_of_a_corpus(a, b, bias, seen):
    return tuple(torch.cat([a @ b[:3].T, a @ b[3:100].T * 2, a @ b[100:].T], 1).topk(5))


def beside_the_best_so_far(a, b, bias, seen):
    z = torch.cat([a[:, :2] * 3, a @ b.T, bias[:3].expand(len(a), 3)], 1)
    return tuple(x[:, :4] for x in z.sort(stable=True))


def beside_their_mean(a, b, bias, seen):
    z = a @ b.T
    return tuple(torch.cat([z.mean(1, keepdim=True) + 3, z], 1).topk(3))


def joined_rows_and_columns(a, b, bias, seen):
    upper = torch.cat([a[:9] @ b[:50].T, a[:9] @ b[50:].T], 1)
    return tuple(torch.cat([upper, a[9:] @ b.T / 2]).topk(3))


def best_of_joined_probabilities(a, b, bias, seen):
    return tuple(torch.cat([a @ b[:50].T, a @ b[50:].T + 1], 1).log_softmax(1).detach().topk(3))


def without_the_diagonal(a, b, bias, seen):
    z = b @ b.flip(0).T
    return tuple(z[arange(b)[:, None] != arange(b)].view(len(b), -1).topk(3))


def cut_rows_behind_a_positive(a, b, bias, seen):
    z = b @ b.cos().T
    others = z[~torch.eye(len(b), dtype=torch.bool, device=b.device)].view(len(b), -1)
    return tuple(torch.cat([bias[:, None] + 3, others], 1).topk(4))


def joined_passages(a, b, bias, seen):
    queries, halves = a.view(6, 5, D), b.view(12, 20, D).split([5, 7])
    z = torch.cat([torch.einsum("qsd,ptd->qpst", queries, x) for x in halves], 1)
    return tuple((z + bias.view(1, 12, 1, 20)).max(3))


def one_vector_for_unequal_pieces(a, b, bias, seen):
    pieces = (torch.einsum("qd,ptd->qpt", a, x) for x in b.view(12, 20, D).split([5, 7]))
    factors = bias[:20]
    return torch.cat([x * factors for x in pieces], 1).amax(2)


def joined_queries(a, b, bias, seen):
    parts = (torch.einsum("qsd,ptd->qpst", x, b.view(12, 20, D)) for x in a.view(6, 5, D).split(2))
    return (torch.cat([*parts]) * a[:, 0].view(6, 1, 5, 1)).amax(3)


def segments_of_shards(a, b, bias, seen):
    z = torch.cat([a @ x.flatten(0, 1).T for x in b.view(24, 10, D).split([10, 14])], 1)
    return z.view(len(a), 24, 10).amin(2)


def a_mask_of_pairs_beside_segments(a, b, bias, seen):
    z = torch.einsum("qsd,ptd->qpst", a.view(6, 5, D), b.view(12, 20, D))
    is_own = torch.eye(6, 12, dtype=torch.bool, device=a.device)[:, :, None, None]
    return tuple(z.masked_fill(seen.view(6, 12, 5, 20) | is_own, -9).max(3))


def ties_among_probabilities(a, b, bias, seen):
    return (a @ b.T).clamp(max=1).softmax(1).view(len(a), -1, 10).amax(2)


def ties_of_two_products(a, b, bias, seen):
    return (a @ b.T + a.cos() @ b.T).relu().view(len(a), -1, 10).amin(2)


def ties_train_a_matrix(a, b, bias, seen):
    return (a @ b.T + seen.to(a.dtype).cumsum(1) * bias).clamp(max=1).view(len(a), -1, 10).amax(2)


SEARCHES = [
    both_results, along_the_first_dimension, with_leading_dimensions, cosines,
    hard_negatives, beside_a_loss, the_head_of_a_sort, neighbours_but_the_first, the_tail_of_a_sort,
    the_third_best, nearest_by_cdist, neighbours_by_cdist, neighbours_without_a_gradient,
    distances_multiplied_out, prototypes, max_sim, max_sim_with_padding, max_sim_by_a_view,
    untrained_amax, sparse_lexical, max_sim_by_amax, segments_whose_entries_tie,
    best_log_probabilities, least_probable_by_a_sort, negatives_below_the_positive, above_the_mean,
    two_products, hardest_negative, lexical_by_amax, ties_train_every_input, hardest_by_amax,
    nearest_by_amin, segments_of_probabilities, segments_of_two_products, shards_of_a_corpus,
    beside_the_best_so_far, joined_rows_and_columns, best_of_joined_probabilities,
    hardest_positive, beside_their_mean, without_the_diagonal, cut_rows_behind_a_positive,
    joined_passages, joined_queries, segments_of_shards, ties_among_probabilities,
    ties_of_two_products, one_vector_for_unequal_pieces,
]  # fmt: skip
WITH_MATRICES = [unseen_items, a_mask_of_pairs_beside_segments, ties_train_a_matrix]


def arguments(device="cpu"):
    floats = (randn(*shape, device=device) for shape in ((M, D), (N, D), (N,)))
    return *floats, (torch.rand(M, N) < 0.3).to(device)


@pytest.mark.parametrize("program", [*SEARCHES, *WITH_MATRICES])
def test_searches(program, device):
    assert_replaced("contrastive", program, *arguments(device))


@pytest.mark.parametrize("program", SEARCHES)
def test_no_matrix_is_left(program):
    assert largest_tensor(program, arguments()) < M * N / 2


@pytest.mark.parametrize("program", [*SEARCHES, *WITH_MATRICES])
def test_searches_with_symbolic_sizes(program):
    assert_replaced("contrastive", program, *arguments(), dynamic=True)


@pytest.mark.parametrize("program", [hard_negatives, the_head_of_a_sort, sparse_lexical])
def test_searches_through_inductor(program, device):
    assert_replaced("contrastive", program, *arguments(device), options=ALWAYS)


@pytest.mark.parametrize("program", [both_results, the_head_of_a_sort, max_sim_with_padding])
def test_values_and_indices_come_from_one_op(program):
    assert rewritten(program, *arguments()).count("fused._search_pairs") == 1


@pytest.mark.gpu
def test_a_block_is_ranked_a_few_rows_at_a_time(monkeypatch):
    monkeypatch.setattr(blocks, "_WIDE_BYTES", 2**13)
    assert_replaced("contrastive", best_log_probabilities, *arguments("cuda"))


@pytest.mark.parametrize(
    "copy", [torch.Tensor.contiguous, torch.Tensor.flatten, torch.Tensor.clone]
)
@pytest.mark.parametrize(
    "view", [lambda z: z.sort(1).values[:, :3], lambda z: z.argsort(1)[:, :3], torch.diagonal]
)
def test_a_write_to_a_copy_of_a_view_does_not_reach_the_view(view, copy):
    def program(a, b):
        taken = view(z := a @ b.T)
        return copy(taken).mul_(2), taken + 1, z.logsumexp(1)

    assert_agrees(program, randn(M, D), randn(M, D))


def test_overlapping_slices_of_a_sort_stay_views_of_one_tensor():
    def program(a, b):
        ranked = (a @ b.T).sort(1).values
        return ranked[:, :2], ranked[:, :4].T

    assert_left_alone("contrastive", "views of one tensor", program, randn(M, D), randn(N, D))


def test_a_maximum_over_pieces_of_which_a_mask_leaves_one_empty():
    def program(a, b, chosen):
        return torch.cat([a @ b[chosen].T, a @ b.T], 1).max(1)

    assert_agrees(program, randn(M, D), randn(N, D), torch.zeros(N, dtype=bool), fullgraph=True)


def test_a_k_that_changes(device):
    def search(a, b, k):
        return (a @ b.T).topk(k).indices

    compiled = torch.compile(
        search, backend="fused", options=ALWAYS | {"fused.downstream": "aot_eager"}
    )
    a, b, *_ = arguments(device)
    for k in (3, 4, 9, N):
        assert torch.equal(compiled(a, b, k), search(a, b, k))


def test_a_distance_of_zero_has_no_gradient(device):
    a = torch.randint(-3, 4, (M, D), device=device).float()
    b = torch.cat([a, 9 + torch.randn(N, D, device=device)])
    program = lambda a, b: torch.cdist(a, b).topk(M, largest=False).values.sum()  # noqa: E731
    assert_replaced("contrastive", program, a.requires_grad_(), b.requires_grad_())


@pytest.mark.parametrize("number", [torch.nan, INF])
@pytest.mark.parametrize("end", [torch.amin, torch.amax])
def test_the_root_of_a_distance_that_is_not_finite(end, number, device):
    a, b = (randn(rows, D, grad=False, device=device) for rows in (M, N))
    a[3, 1] = number
    assert_replaced("contrastive", lambda a, b: end(torch.cdist(a, b), 1), a, b)


@pytest.mark.parametrize("number", [torch.nan, INF, -INF])
@pytest.mark.parametrize("end", [torch.amax, torch.argmax])
def test_a_mask_of_bools_moves_inside_a_logarithm(end, number, device):
    def program(a, b, bias, seen):
        return end((F.linear(a, b, bias).relu().log1p() * seen[0]).view(M, 24, 10), 2)

    a, b, bias, seen = (x.detach() for x in arguments(device))
    bias[::17] = number
    assert_replaced("contrastive", program, a, b, bias, seen)
    assert "log1p(relu" not in rewritten(program, a, b, bias, seen)


def kept_above_the_kth(z):
    return z.where(z >= z.topk(5).values[:, -1:], 0).sum(1)


@pytest.mark.parametrize(
    ("reason", "use"),
    [
        ("cannot meet another reduction", kept_above_the_kth),
        ("cannot meet another reduction", lambda z: kept_above_the_kth(z.log_softmax(1))),
        (
            "must lie in one piece",
            lambda z: torch.cat([z + 1, -z], 1).view(M, 15, 32).amax(2),
        ),
        ("only the first entries of a sort", lambda z: z.sort().values.cumsum(1).amax(1)),
        ("only the first entries of a sort", lambda z: z.argsort(stable=True)[:, -3:]),
        ("nowhere else", lambda z: ((order := z.relu().argsort())[:, :5] + 0, order[:, 5:] + 0)),
        ("nowhere else", lambda z: ((best := z.relu().sort())[0][:, :3] + 0, best[1][:, -3:] + 0)),
        ("nowhere else", lambda z: (z.argsort()[:, :3] + 0, z.argsort()[:, -3:] + 0)),
    ],
)
def test_what_cannot_be_proved_equal_is_declined(reason, use):
    assert_left_alone("contrastive", reason, lambda a, b: use(a @ b.T), *arguments()[:2])


@pytest.mark.parametrize("program", [hardest_by_amax, nearest_by_amin])
def test_a_trained_amax_of_whole_rows_is_a_search(program):
    assert "fused._search_pairs" in rewritten(program, *arguments())


@pytest.mark.parametrize(
    "scores", [lambda a, b: a[:1] @ b.T, lambda a, b: a[0] @ b.T, lambda a, b: b @ a[0] / 0.5]
)
def test_one_query(scores, device):
    assert_replaced("contrastive", lambda a, b: tuple(scores(a, b).topk(3)), *arguments(device)[:2])


@pytest.mark.parametrize("end", [torch.amax, lambda z, dim: z.max(dim).values])
def test_an_infinite_slope_beside_the_maximum_gives_eagers_nan(end, device):
    a, b, bias, _ = arguments(device)
    bias.data[3] = INF
    assert_replaced("contrastive", lambda *x: end(-F.linear(*x).square(), 1), a, b, bias)


@pytest.mark.parametrize("program", [hardest_negative, nearest_by_cdist, hardest_positive])
def test_the_backward_of_a_maximum_takes_no_sweep(program):
    found, _ = torch.compile(program, backend="fused", options=QUICK)(*arguments())
    assert not ops_that_run(found.sum().backward)


BY_MANY_ROWS = {
    "top 2": lambda z, labels: z.topk(2).values,
    "maximum": lambda z, labels: z.max(1).values,
    "amax": lambda z, labels: z.amax(1),
    "segments": lambda z, labels: z.view(len(z), 2, -1).max(2).values,
    "margin": lambda z, labels: z.max(1).values + z.gather(1, labels[:, None])[:, 0],
}


def chosen_by_many_rows(dtype, device):
    """All rows choose the same columns, more often than 16 bits can count."""
    a, b = 1 + torch.rand(4096, D), torch.rand(16, D) / 8
    floats = (x.to(device, dtype).requires_grad_() for x in (a, b, 4 * torch.arange(16.0)))
    return *floats, torch.zeros(len(a), dtype=torch.int64, device=device)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("use", BY_MANY_ROWS)
def test_the_gradient_of_a_column_that_many_rows_choose(use, dtype, device):
    def program(a, b, bias, labels):
        return BY_MANY_ROWS[use](F.linear(a, b, bias), labels)

    assert_replaced("contrastive", program, *chosen_by_many_rows(dtype, device))


@pytest.mark.parametrize("use", ["maximum", "margin"])
def test_the_gradient_of_the_chosen_rows_is_not_scattered_in_16_bits(use):
    """CUDA's `index_add` rounds after every term. The CPU's does not, so values cannot show it."""

    def program(a, b, _, labels):
        return BY_MANY_ROWS[use](a @ b.T, labels)

    given = chosen_by_many_rows(torch.bfloat16, "cpu")
    found = torch.compile(program, backend="fused", options=QUICK)(*given)
    with torch.profiler.profile() as trace:
        found.sum().backward()
    in_backward = [x for x in trace.events() if x.name == "aten::index_add"]
    assert not in_backward and "fused::_chosen_gradient" in {x.name for x in trace.events()}


@pytest.mark.parametrize("end", [lambda z: z.amax(1), lambda z: z.view(M, 2, -1).amin(2)])
@pytest.mark.parametrize(
    "formula",
    [
        lambda z, bias, teacher: z.detach() + bias,
        lambda z, bias, teacher: z.where(z > bias, -9),
        lambda z, bias, teacher: z + teacher.detach(),
        lambda z, bias, teacher: z.masked_fill(teacher > 0, -9),
        lambda z, bias, teacher: z.sign(),
        lambda z, bias, teacher: z + bias.sign(),
    ],
)
def test_ties_beside_inputs_whose_gradient_is_none_or_zero(formula, end, device):
    def program(a, b, *others):
        return end(formula(a @ b.T, *others))

    assert_replaced("contrastive", program, *arguments(device)[:3], randn(M, N, device=device))


def test_the_backward_of_a_search_of_two_products_reads_only_the_chosen_entries():
    found, _ = torch.compile(two_products, backend="fused", options=QUICK)(*arguments())
    assert ops_that_run(found.sum().backward) == {"fused::_chosen_gradient"}


@pytest.mark.parametrize("largest", [False, True])
@pytest.mark.parametrize("number", [torch.nan, INF, -INF])
def test_a_column_that_is_cut_out_ties_with_no_other(number, largest, device):
    def program(a, bias):
        others = F.linear(a, a, bias)[arange(a)[:, None] != arange(a)].view(M, M - 1)
        return others.argsort(stable=True, descending=largest)[:, : M - 3]

    bias = torch.full((M,), number, device=device).index_fill(
        0, torch.arange(5, 9, device=device), 0
    )
    assert_replaced("contrastive", program, randn(M, D, grad=False, device=device), bias)


def test_the_head_of_a_long_sort_pays():
    def inputs():
        return torch.empty(500, 48), torch.empty(100_000, 48)

    assert replaced(on_fake_gpu(lambda a, b: (a @ b.T).argsort()[:, :3000], inputs))


def test_the_choice_of_experts_is_no_search():
    router = torch.nn.Linear(64, 8)
    report = assert_agrees(lambda x, w: tuple(F.linear(x, w).topk(2)), randn(M, 64), router.weight)
    assert not replaced(report)


@pytest.mark.parametrize(
    ("m", "n", "k", "pays"),
    [
        (1000, 500_000, 10, True),
        (64, 300_000, 1000, True),
        (8, 1000, 5, False),
        (999, 30_000, 9000, False),
    ],
)
def test_the_default_policy(m, n, k, pays):
    def inputs():
        return [torch.empty(rows, 256, dtype=torch.bfloat16) for rows in (m, n)]

    report = on_fake_gpu(lambda a, b: (a @ b.T).topk(k).indices, inputs)
    assert bool(replaced(report)) == pays, str(report)


def off_diagonal(matrix):
    return matrix[arange(matrix)[:, None] != arange(matrix)].view(M, M - 1)


@pytest.mark.parametrize("step", [torch.sqrt, torch.log, torch.reciprocal])
@pytest.mark.parametrize(
    "reduce", [lambda x: x.topk(3, largest=False)[0], lambda x: x.min(1)[0], lambda x: x.sum(1)]
)
def test_a_pole_on_the_diagonal_that_is_cut_out(step, reduce, device):
    def program(points):
        norms = (points * points).sum(1)
        return reduce(step(off_diagonal(norms[:, None] + norms - 2 * points @ points.T)))

    points = torch.randint(-99, 99, (M, D), device=device) / 8  # whose distances are exact
    assert_replaced("contrastive", program, points.requires_grad_())


def test_a_temperature_does_not_see_the_infinity_that_is_cut_out():
    def program(a, temperature):
        scores = (a @ a.T).masked_fill(arange(a)[:, None] == arange(a), -INF)
        return (off_diagonal(scores) / temperature).logsumexp(1)

    assert_replaced("contrastive", program, randn(M, D), torch.tensor(2.0, requires_grad=True))


def test_a_piece_that_starts_at_a_size_that_depends_on_data():
    def program(a, b):
        others = (a @ a.cos().T)[arange(a)[:, None] != arange(a)].view(len(a), -1)
        return tuple(torch.cat([others, a @ b.T], 1).topk(5))

    assert_agrees(program, randn(M, D), randn(N, D), fullgraph=True, dynamic=True)


def test_segments_that_are_joined_to_an_empty_vector():
    def program(queries, passages):
        scores = torch.einsum("qsd,ptd->qpst", queries, passages)
        return torch.cat([torch.empty(0), scores], 1).max(3)[0]

    assert_agrees(program, randn(5, 6, D), randn(7, 8, D))


@pytest.mark.parametrize("read", [torch.Tensor.item, lambda n: n.max().item()], ids=["item", "max"])
def test_a_maximum_over_pieces_of_which_data_may_make_one_empty(read):
    def program(a, b, length):
        return torch.cat([a @ b.T, a @ b[: read(length)].T], 1).max(1).values

    torch.compiler.reset()
    compiled = torch.compile(program, backend="fused", options=QUICK, fullgraph=True)
    a, b = torch.randn(2, 9, 16)
    for length in torch.tensor([5, 0]):
        torch.testing.assert_close(compiled(a, b, length), program(a, b, length))
