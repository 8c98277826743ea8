"""Counts of the bits in the xor of packed codes, and the proof that they are such counts."""

import random
from functools import partial

import pytest
import torch

from fused_backend.ops.hamming.operands import WORDS
from fused_backend.patterns.hamming.bit_forms import Form, NotLinear, width_of, word

from support import ALWAYS, QUICK, assert_agrees, assert_replaced, on_fake_gpu, replaced, rewritten

U8, I8, I16, I32, I64 = WORDS


def words(rows, dtype, length=3, device="cpu"):
    """The first rows have the extremes, at which carries and signs show."""
    found = torch.randint(256, (rows, length * dtype.itemsize), dtype=U8)
    found[0], found[1] = 0, 255
    return found.view(dtype).to(device)


def repeated(byte, like):
    return byte * (256**like.dtype.itemsize // 255)


def by_halves(v, masks=(0x55, 0x33, 0x0F)):
    """The count in each byte."""
    odd, pairs, nibbles = (repeated(byte, v) for byte in masks)
    v = v - ((v >> 1) & odd)
    v = (v & pairs) + ((v >> 2) & pairs)
    return (v + (v >> 4)) & nibbles


def multiplied(v, **masks):
    return ((by_halves(v, **masks) * repeated(1, v)) >> (8 * v.dtype.itemsize - 8)).sum(-1)


def folded(v, shifts=(8, 16, 32), mask=0x7F):
    v = by_halves(v)
    for shift in shifts:
        v = v + (v >> shift)
    return (v & mask).sum(-1, dtype=I32)


def places(v, count=8):
    return torch.arange(count, device=v.device)


def nibbles(v, last=4):
    table = torch.tensor([0, 1, 1, 2, 1, 2, 2, 3, 1, 2, 2, 3, 2, 3, 3, last], device=v.device)
    return (table[v.long() & 15] + table[(v >> 4).long()]).sum(-1)


COUNTS = {
    **{f"halves of {x}": (x, multiplied) for x in WORDS},
    "folded": (I64, folded),
    "a loop": (I16, lambda v: sum((v >> place) & 1 for place in range(16)).sum(-1)),
    "shifts": (U8, lambda v: ((v[..., None] >> places(v)) & 1).sum((-2, -1))),
    "shifts, two sums": (I32, lambda v: ((v[..., None] >> places(v, 32)) & 1).sum(-1).sum(-1)),
    "masks": (U8, lambda v: ((v[..., None] & (1 << places(v))) != 0).flatten(-2).sum(-1)),
    "powers": (U8, lambda v: (v[..., None] // 2 ** places(v) % 2).float().sum((-2, -1))),
    "equal bits": (U8, lambda v: by_halves(~v).sum(-1)),
    "a table of nibbles": (U8, nibbles),
}
NEAR_MISSES = {
    "a wrong mask": (I64, partial(multiplied, masks=(0x55, 0x33, 0x07))),
    "a mask that lets a carry in": (I32, partial(multiplied, masks=(0x55, 0x77, 0x0F))),
    "half of the word": (I64, partial(folded, shifts=(8, 16))),
    "no room for 64": (I64, partial(folded, mask=0x3F)),
    "seven bits": (U8, lambda v: ((v[..., None] >> places(v, 7)) & 1).sum((-2, -1))),
    "the sign twice": (I8, lambda v: ((v.long()[..., None] >> places(v, 9)) & 1).sum((-2, -1))),
    "a negative top bit": (I8, lambda v: ((v[..., None] & (1 << places(v)).to(I8)) > 0).sum((-2, -1))),
    "weights": (U8, lambda v: (by_halves(v) * places(v, 3)).sum(-1)),
    "one wrong entry": (U8, partial(nibbles, last=5)),
    "the xor itself": (U8, lambda v: v.sum(-1)),
}  # fmt: skip


def all_pairs(count, then=lambda x: x):
    return lambda a, b: then(count(a[:, None] ^ b))


@pytest.mark.parametrize(("dtype", "count"), COUNTS.values(), ids=list(COUNTS))
def test_counts(dtype, count):
    assert_replaced("hamming", all_pairs(count), words(7, dtype), words(30, dtype))


@pytest.mark.parametrize(("dtype", "count"), NEAR_MISSES.values(), ids=list(NEAR_MISSES))
def test_near_misses(dtype, count):
    assert not replaced(assert_agrees(all_pairs(count), words(7, dtype), words(30, dtype)))


@pytest.mark.parametrize(
    ("op", "search"),
    [
        ("nearest", lambda x: x.min(1)),
        ("topk", lambda x: (1 - x.float() / 192).topk(3)),
        ("within", lambda x: (x <= 96).sum(0)),
    ],
)
def test_a_search_is_taken_in(op, search):
    program, a, b = all_pairs(folded, search), words(7, I64), words(30, I64)
    assert_replaced("hamming", program, a, b)
    assert f"hamming_{op}(" in (code := rewritten(program, a, b)) and ">>" not in code


def test_rows_that_were_widened_before_the_xor():
    def program(a, b):
        return (((a.long() ^ b.long())[..., None] >> places(a)) & 1).sum((-2, -1))

    assert_replaced("hamming", program, words(7, U8), words(7, U8).flip(0))


ONES = torch.tensor([byte.bit_count() for byte in range(256)])
TABLES = {
    "of the ones": ONES.to(U8),
    "one entry off": ONES.where(torch.arange(256) != 255, 7),
    "of the zeros": (8 - ONES).to(I16),
    "whose sums wrap around": (ONES - 4) * (2**60 + 2**29),
}
AFTER_A_TABLE = {
    "_table_sums": lambda x: x.sum(-1),
    "_table_sums, and a score": lambda x: (-x.int().sum(-1).float()).amax(1),
    "_table_search, top-k": lambda x: x.sum(-1, dtype=I32).topk(4, largest=False).values,
    "_table_search, farthest": lambda x: x.sum(-1).max(0),
    "_table_search, a ranking": lambda x: x.sum(-1).argsort(stable=True)[:, :3],
}


@pytest.mark.parametrize("table", TABLES)
@pytest.mark.parametrize("use", AFTER_A_TABLE)
def test_a_table_that_is_passed_in_is_checked(use, table, device):
    def program(a, b, table):
        return AFTER_A_TABLE[use](table[(a[:, None] ^ b).long()])

    args = words(70, U8, 5, device), words(1000, U8, 5, device), TABLES[table].to(device)
    assert_replaced("hamming", program, *args)
    assert f"fused.{use.split(',')[0]}(" in rewritten(program, *args)


def test_a_table_that_is_shorter_in_a_later_call():
    def program(a, b, table):
        return table[(a[:, None] ^ b).long()].sum(-1)

    compiled = torch.compile(program, backend="fused", options=QUICK, dynamic=True)
    codes = words(7, U8) % 16, words(9, U8) % 16
    for table in (ONES, ONES[:16].clone()):
        assert torch.equal(compiled(*codes, table), program(*codes, table))


@pytest.mark.parametrize(
    "program",
    [
        lambda v, table: table[v.long() >> 1].sum(-1),
        lambda v, table: table[v.view(I8).long()].sum(-1),
        lambda v, table: table[v.long()].float().sum(-1),
        lambda v, table: (table[v.long()] * 2).sum(-1),
    ],
)
def test_other_uses_of_such_a_table_are_left_alone(program):
    args = words(7, U8), words(30, U8), ONES
    assert not replaced(assert_agrees(lambda a, b, x: program(a[:, None] ^ b, x), *args))


def test_the_estimate_takes_a_large_search_and_leaves_a_small_one():
    def is_taken(*sizes):
        program = all_pairs(folded, lambda x: x.amin(1))
        report = on_fake_gpu(program, lambda: [torch.empty(x, 2, dtype=I64) for x in sizes])
        return report.matches[0].replaced

    assert is_taken(300, 700_000) and not is_taken(30, 700)


@pytest.mark.gpu
def test_through_inductor_on_the_gpu():
    program = all_pairs(folded, lambda x: x.topk(4, largest=False))
    a, b = (words(rows, I64, device="cuda") for rows in (70, 3000))
    got = torch.compile(program, backend="fused", options=ALWAYS)(a, b)
    assert all(map(torch.equal, got, program(a, b)))


@pytest.mark.parametrize("dtype", WORDS, ids=str)
def test_a_form_has_the_value_that_torch_computes(dtype):
    draw, width, checked = random.Random(0), width_of(dtype), 0
    x = words(12, dtype, 1)[:, 0]
    for _ in range(150):
        held = [(word(dtype), x)]
        for _ in range(6):
            (form, value), (other, others) = held[-1], draw.choice(held)
            count, mask = draw.randrange(width), draw.choice(words(4, dtype, 1)).item()
            steps = [
                (partial(form.masked, mask, width), value & mask),
                (partial(form.shifted_right, count, dtype), value >> count),
                (partial(form.times, 1 << count), value << count),
                (partial(form.times, 5), value * 5),
                (partial(form.__add__, other), value + others),
                (partial(form.__sub__, other), value - others),
                (partial(Form(-1).__sub__, form), ~value),
            ]
            step, value = draw.choice(steps)
            try:
                held.append((form := step(), value))
                exact = form.exact(dtype)
            except NotLinear:
                continue
            if all(isinstance(place, int) for place in exact.weights):
                terms = exact.weights.items()
                got = [exact.constant + sum(w * (n >> p & 1) for p, w in terms) for n in x.tolist()]
                assert got == value.tolist()
                checked += 1
    assert checked > 400
