import re

import pytest
import torch

from fused_backend.patterns.hamming import comparison

from support import (
    ALWAYS,
    QUICK,
    assert_agrees,
    assert_left_alone,
    assert_replaced,
    on_fake_gpu,
    rewritten,
)


def codes(*shape, dtype=torch.int64, symbols=3, device="cpu"):
    return torch.randint(symbols, shape, device=device).to(dtype)


def pairs(a, b):
    return (a[:, None] != b[None]).sum(-1)


def cdist(a, b):
    return torch.cdist(a.float(), b.float(), p=0)


def fused_ops(program, *args):
    return re.findall(r"= fused\.hamming_(\w+)\(", rewritten(program, *args))


def cases(table):
    return pytest.mark.parametrize("program", table.values(), ids=list(table))


COUNTS = {
    "rows": lambda a, b: (a != b[:7]).sum(1),
    "columns": lambda a, b: torch.ne(a, b[:7]).sum(0, keepdim=True),
    "one against many": lambda a, b: torch.count_nonzero(b != a[2], dim=-1),
    "total": lambda a, b: (a != b[:7]).float().mean(),
    "all pairs": pairs,
    "transposed": lambda a, b: (a[None] != b[:, None]).sum(-1),
    "along the middle": lambda a, b: (a[:, :, None] != b.T).sum(1),
    "xor": lambda a, b: ((a > 0)[:, None] ^ (b > 0)).sum(2),
    "matches": lambda a, b: (a[:, None] == b).sum(-1),
    "length less matches": lambda a, b: (a.shape[1] - (a[:, None] == b).sum(-1)).float(),
    "another number less matches": lambda a, b: 5 - (a[:, None] == b).sum(-1),
    "one less equality": lambda a, b: (1 - (a[:, None] == b).float()).mean(-1),
    "not equal": lambda a, b: (~(a[:, None] == b)).sum(-1, dtype=torch.uint8),
    "where": lambda a, b: torch.where(a[:, None] == b, 0, 1).sum(-1),
    "nonzero differences": lambda a, b: torch.count_nonzero(a[:, None] - b, dim=-1),
    "nonzero xor": lambda a, b: ((a[:, None] ^ b) != 0).sum(-1),
    "cdist": cdist,
    "two dimensions": lambda a, b: (a.view(-1, 1, 3, 4) != b.view(-1, 3, 4)).sum((-2, -1)),
    "flattened": lambda a, b: (a.view(-1, 1, 3, 4) != b.view(-1, 3, 4)).flatten(2).sum(-1),
    "batch last": lambda a, b: (a.view(-1, 1, 3, 4) != b.view(-1, 3, 4)).sum(-1),
}


@cases(COUNTS)
def test_counts(program):
    assert_replaced("hamming", program, codes(7, 12), codes(30, 12))


NEAREST = {
    "min": lambda a, b: pairs(a, b).min(1),
    "max of columns": lambda a, b: pairs(a, b).max(0, keepdim=True),
    "amin and argmin": lambda a, b: ((d := pairs(a, b)).amin(-1), d.argmin(-1)),
    "transposed": lambda a, b: pairs(a, b).T.argmin(0),
    "least of all": lambda a, b: pairs(a, b).min(),
    "most matches": lambda a, b: (a[:, None] == b).float().mean(-1).max(1),
    "similarity": lambda a, b: (1 - 2 * pairs(a, b).float() / a.shape[1]).max(1),
    "cdist": lambda a, b: cdist(a, b).min(1),
    "batched": lambda a, b: (a.view(-1, 1, 3, 4) != b.view(-1, 3, 4)).sum(-1).min(1),
}
TOPK = {
    "smallest": lambda a, b: pairs(a, b).topk(4, largest=False),
    "negated": lambda a, b: torch.topk(-pairs(a, b).float(), 4).indices,
    "columns": lambda a, b: pairs(a, b).topk(3, dim=0),
    "unsorted": lambda a, b: cdist(a, b).topk(4, largest=False, sorted=False),
}
WITHIN = {
    "at most": lambda a, b: (pairs(a, b) <= 7).sum(1),
    "below a fraction": lambda a, b: ((a[:, None] != b).float().mean(-1) < 0.6).sum(0),
    "beyond": lambda a, b: torch.count_nonzero(pairs(a, b) > 7.5, dim=1),
    "equal": lambda a, b: (pairs(a, b) == 8).float().mean(1, keepdim=True),
    "none": lambda a, b: (pairs(a, b) < 0).sum(1),
    "any": lambda a, b: (pairs(a, b) < 6).any(1),
    "total": lambda a, b: (cdist(a, b) <= 7).sum(),
    "radius in a tensor": lambda a, b: (a.sum() // 10 >= pairs(a, b)).sum(1),
}
SEARCHES = {
    f"{op}: {name}": (op, program)
    for op, table in (("nearest", NEAREST), ("topk", TOPK), ("within", WITHIN))
    for name, program in table.items()
}


@pytest.mark.parametrize(("op", "program"), SEARCHES.values(), ids=list(SEARCHES))
def test_a_search_is_taken_in(op, program):
    args = codes(7, 12), codes(30, 12)
    assert_replaced("hamming", program, *args)
    assert fused_ops(program, *args) == [op]
    assert not re.search(r"!=|\.ne\(\w+\)\n.*sum|cdist", rewritten(program, *args))


def test_several_searches_of_one_matrix():
    def program(a, b):
        distances = pairs(a, b)
        return distances.argmin(0), distances.argmin(1), (distances < 7).sum(1)

    args = codes(7, 12), codes(30, 12)
    assert_replaced("hamming", program, *args)
    assert fused_ops(program, *args) == ["nearest", "nearest", "within"]


def without_the_diagonal(a, b):
    return pairs(a, b).fill_diagonal_(99).min(1)


@cases(
    {
        "also returned": lambda a, b: ((d := pairs(a, b)), d.argmin(1)),
        "also summed": lambda a, b: ((d := pairs(a, b)).sum(1), d.argmin(1)),
        "edited": without_the_diagonal,
        "new ties": lambda a, b: (pairs(a, b).float() + 2**25).argmin(1),
        "times zero": lambda a, b: (pairs(a, b) * 0).argmin(1),
        "wraps around": lambda a, b: (pairs(a, b) * 30).to(torch.uint8).argmin(1),
        "a radius for each": lambda a, b: (pairs(a, b) <= a[:, :1] + 6).sum(1),
        "a part of the entries": lambda a, b: pairs(a, b)[:, 3:].argmin(1),
        "repeated entries": lambda a, b: (pairs(a, b)[..., None].expand(-1, -1, 2) < 7).sum((1, 2)),
        "flat index": lambda a, b: pairs(a, b).argmin(),
        "elementwise minimum": lambda a, b: torch.min(pairs(a, b), b[:, 0] + 6),
    }
)
def test_distances_that_must_be_stored(program):
    args = codes(7, 12), codes(30, 12)
    assert_replaced("hamming", program, *args)
    assert fused_ops(program, *args) == ["distance"]


@cases(
    {
        "ordered": lambda a, b: ((a[:, None] < b).sum(-1), a != 1),
        "against a number": lambda a, b: (a != 1).sum(-1),
        "narrowed difference": lambda a, b: (a[:, None] * 256 - b).to(torch.int8).count_nonzero(-1),
        "float difference": lambda a, b: (1 / a[:, None] - 1 / b).count_nonzero(-1),
        "another norm": lambda a, b: torch.cdist(a.float(), b.float(), p=1),
    }
)
def test_near_misses(program):
    assert_left_alone("hamming", None, program, codes(7, 12), codes(30, 12))


@pytest.mark.parametrize(
    ("op", "program"),
    [
        ("sum", lambda a, b: (a[:, None] != b).sum(1)),
        ("sum", lambda a, b: (a[:, None] ^ b).sum(-1)),
        ("mul", lambda a, b: ((a[:, None] != b) * b).sum(-1)),
        ("index", lambda a, b: torch.arange(256)[(a[:, None] ^ b).long()].sum(-1)),
    ],
)
def test_comparisons_of_all_pairs_that_are_not_counted(op, program):
    assert_left_alone("hamming", f"goes through {op}", program, codes(7, 12), codes(30, 12))


def test_a_cast_that_merges_integers_is_kept():
    assert_replaced("hamming", cdist, codes(7, 12) + 2**30, codes(30, 12) + 2**30)
    assert "float()" not in rewritten(cdist, *(codes(n, 12, dtype=torch.int8) for n in (7, 30)))


@cases(
    {
        "stored": cdist,
        "min": lambda a, b: cdist(a, b).min(1),
        "topk": lambda a, b: cdist(a, b).topk(3, largest=False),
        "negated topk": lambda a, b: (-cdist(a, b)).topk(3),
        "beyond": lambda a, b: (cdist(a, b) > 7).sum(1),
    }
)
def test_the_nans_of_cdist_are_searched_as_in_eager(program, device):
    sizes = (7, 30) if device == "cpu" else (130, 520)
    a, b = (codes(n, 12, dtype=torch.float32, device=device) for n in sizes)
    a[1, 2] = b[4, 2] = torch.inf
    b[9, 0] = torch.nan
    assert_replaced("hamming", program, a, b)


@cases(
    {
        "stored": COUNTS["length less matches"],
        "nearest": NEAREST["similarity"],
        "topk": TOPK["smallest"],
        "within": WITHIN["below a fraction"],
    }
)
def test_one_graph_serves_all_sizes(program):
    torch.compiler.reset()
    compiled = torch.compile(program, backend="fused", options=QUICK, dynamic=True)
    compiled(codes(7, 12), codes(30, 12))
    a, b = codes(9, 17), codes(41, 17)
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(tuple(compiled(a, b)), tuple(program(a, b)))


def test_a_cdist_that_counts_nan_as_one(monkeypatch):
    monkeypatch.setattr(comparison, "_cdist_gives_nan", lambda device: False)
    a = torch.tensor([[0, 1], [torch.nan, 1], [torch.inf, 1], [-torch.inf, 2]])
    torch.compiler.reset()
    got = torch.compile(cdist, backend="fused", options=QUICK)(a, a)
    assert torch.equal(got, (a[:, None] - a != 0).sum(-1).float())


def rows(a, b):
    return (a != b).sum(-1)


def sharing_the_mask(a, b):
    mask = a[:, None] != b
    return mask.sum(-1), mask.any(0)


@pytest.mark.parametrize(
    ("program", "a", "b", "dtype", "reason"),
    [
        (pairs, (3000, 200), (5000, 200), torch.int64, ""),
        (pairs, (4, 128), (10**6, 128), torch.bool, ""),
        (NEAREST["min"], (1000, 64), (10**7, 64), torch.float16, ""),
        (TOPK["smallest"], (16, 256), (10**6, 256), torch.uint8, ""),
        (cdist, (400, 16), (400, 16), torch.float32, ""),
        (rows, (10**6, 64), (64,), torch.uint8, ""),
        (rows, (50, 45), (50, 45), torch.float32, ""),
        (lambda a, b: (a != b).float().mean(1), (50, 64), (50, 64), torch.int64, "too small"),
        (pairs, (300, 64), (300, 64), torch.bool, "too few pairs"),
        (NEAREST["min"], (30, 64), (300, 64), torch.bool, "too few pairs"),
        (pairs, (3, 128), (10**6, 128), torch.int64, "too few pairs"),
        (pairs, (4, 128), (10**6, 128), torch.int64, "one side has too few"),
        (pairs, (20000, 2), (20000, 2), torch.int64, "too short"),
        (rows, (10**6, 250), (10**6, 250), torch.uint8, "multiples of 16 bytes"),
        (rows, (16, 2**18), (16, 2**18), torch.int64, "too few for their length"),
        (lambda a, b: rows(a, b.int()), (64, 64), (64, 64), torch.int64, "differ in dtype"),
        (sharing_the_mask, (3000, 200), (5000, 200), torch.bool, "also needed"),
    ],
)
def test_the_policy(program, a, b, dtype, reason):
    (match,) = on_fake_gpu(program, lambda: [torch.empty(x, dtype=dtype) for x in (a, b)]).matches
    assert match.replaced == (not reason)
    assert reason in match.reason


def test_a_search_leaves_nothing_but_its_op():
    code = rewritten(lambda a, b: pairs(a, b).argmin(1), codes(7, 12), codes(30, 12))
    assert re.findall(r" = (.*)", code) == [
        "fused.hamming_nearest(a, b, False, False, False)",
        "hamming_nearest[1]",
    ]


@pytest.mark.gpu
def test_through_inductor_on_the_gpu():
    def program(a, b):
        programs = (COUNTS["matches"], NEAREST["similarity"], WITHIN["radius in a tensor"])
        return [each(a, b) for each in (*programs, TOPK["negated"], WITHIN["below a fraction"])]

    a, b = (codes(n, 16, device="cuda") for n in (200, 3000))
    report = assert_agrees(program, a, b, options=ALWAYS)
    assert [match.replaced for match in report.matches] == [True] * 5


HEADS = {
    "stable": lambda a, b: pairs(a, b).argsort(dim=1, stable=True)[:, :40],
    "both results": lambda a, b: [x[:, :3] for x in pairs(a, b).sort(stable=True)],
    "of a falling score": lambda a, b: (1 - pairs(a, b) / 16).argsort(stable=True, descending=True)[
        :, 1:9
    ],
    "down the columns": lambda a, b: pairs(b, a).sort(dim=0, descending=True).values[:200],
    "one place": lambda a, b: pairs(a, b).argsort(stable=True)[:, 4],
}


@cases(HEADS)
def test_the_head_of_a_sort(program, device):
    a, b = codes(20, 16, device=device), codes(6001, 16, device=device)
    assert_replaced("hamming", program, a, b)
    assert rewritten(program, a, b).count("fused._hamming_ranking(") == 1


@pytest.mark.parametrize("k", [5, 3000])
def test_ties_of_an_unstable_sort_fall_as_in_eager(k, device):
    a, b = codes(20, 16, device=device), codes(6001, 16, device=device)
    assert_replaced("hamming", lambda a, b: pairs(a, b).argsort()[:, :k], a, b)


def test_the_tail_of_a_sort_needs_the_matrix():
    assert fused_ops(lambda a, b: pairs(a, b).argsort()[:, -3:], codes(5, 9), codes(50, 9)) == [
        "distance"
    ]


def share_of_valid_bits(a, b, a_valid, b_valid):
    valid = a_valid[:, None] & b_valid
    return ((a[:, None] ^ b) & valid).sum(-1) / valid.sum(-1)


OF_BITS = {
    "a share of the valid bits": share_of_valid_bits,
    "one side masked": lambda a, b, _, valid: ((a[:, None] != b) & valid).sum(-1).min(1),
    "masked matches": lambda a, b, v, w: (v[:, None] & (a[:, None] == b) & w[0]).float().mean(-1),
    "negated": lambda a, b, v, w: (~((a[:, None] ^ b).logical_and(w))).sum(-1),
    "intersections": lambda a, b, *_: (a[:, None] & b[None]).sum(-1).topk(3).values,
    "L1": lambda a, b, *_: (a[:, None].float() - b.float()).abs().sum(-1),
    "squares": lambda a, b, *_: (a.int()[:, None] - b.int()).square().sum(-1).argmin(1),
    "cdist": lambda a, b, *_: torch.cdist(a.float(), b.float(), p=1),
}
NOT_OF_BITS = {
    "a mask for each pair": lambda a, b, v, w: ((a[:, None] ^ b) & (v[:, None] | w)).sum(-1),
    "an unsigned gap": lambda a, b, *_: (a[:, None].byte() - b.byte()).abs().sum(-1),
    "a scaled gap": lambda a, b, *_: a[:, None].int().sub(b.int(), alpha=2).abs().sum(-1),
    "a cube": lambda a, b, *_: (a[:, None].int() - b.int()).pow(3).sum(-1),
}


def bits_and_masks(device="cpu"):
    return [codes(rows, 70, dtype=torch.bool, symbols=2, device=device) for rows in (40, 2000) * 2]


@cases(OF_BITS)
def test_masks_and_gaps_of_bits(program, device):
    assert_replaced("hamming", program, *bits_and_masks(device))


@cases(NOT_OF_BITS)
def test_near_misses_of_masks_and_gaps(program):
    assert not any(x.replaced for x in assert_agrees(program, *bits_and_masks()).matches)


def test_a_masked_count_and_that_of_its_mask_both_pay():
    def inputs():
        return [torch.empty(rows, 1024, dtype=torch.bool) for rows in (20, 50_000) * 2]

    matches = on_fake_gpu(share_of_valid_bits, inputs).matches
    assert [(x.replaced, "twice" in x.remainder) for x in matches] == [(True, False)] * 2
