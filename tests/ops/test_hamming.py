import pytest
import torch

from fused_backend import ops
from fused_backend.ops.hamming import packing, search
from fused_backend.ops.hamming.operands import COUNTS, ELEMENTS, WORDS

from support import misaligned, needs_gpu_memory

LAYOUTS = [
    misaligned,
    lambda x: x.T.contiguous().T,
    lambda x: x.repeat_interleave(2, 1)[:, ::2],
    lambda x: x[:1].expand_as(x),
]


def codes(*shape, dtype=torch.int64, device="cpu"):
    return torch.randint(3, shape).to(device, dtype)


def assert_counts(a, b):
    assert torch.equal(ops.hamming_distance(a, b), (a != b).sum(-1))


@pytest.mark.parametrize("dtype", ELEMENTS, ids=str)
def test_every_dtype(dtype, device):
    for length in (1, 15, 64, 1000):
        assert_counts(*(codes(67, length, dtype=dtype, device=device) for _ in range(2)))


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((0, 5), (0, 5)),
        ((4, 0), (4, 0)),
        ((9,), (9,)),
        ((9,), (70000, 9)),
        ((5, 1, 32), (7, 32)),
        ((2, 40000), (2, 40000)),
        ((2, 1, 3, 1, 2, 4), (3, 1, 2, 1, 4)),
    ],
)
def test_shapes(a, b, device):
    assert_counts(
        codes(*a, dtype=torch.uint8, device=device), codes(*b, dtype=torch.uint8, device=device)
    )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(layout, device):
    a, b = (codes(50, 64, dtype=torch.uint8, device=device) for _ in range(2))
    assert_counts(layout(a), b)
    assert_counts(layout(a), layout(b))


def test_the_meaning_of_not_equal(device):
    floats = torch.tensor([torch.nan, 0.0, -0.0, torch.inf, 0.5, 0.75], device=device)
    assert_counts(floats[:, None, None], floats[:, None])
    wide = torch.tensor([2**62, 2**62 + 1, 2**62 + 2**32, -(2**62)], device=device)
    assert_counts(wide[:, None, None], wide[:, None])
    unsigned = torch.arange(256, device=device).to(torch.uint8)
    assert ops.hamming_distance(unsigned, unsigned.to(torch.int8)) == 128


def test_by_difference_is_cdist(device):
    a = torch.tensor(
        [[0.0, 1], [torch.nan, 1], [torch.inf, 1], [-torch.inf, 2], [-0.0, 2]], device=device
    )
    got = ops.hamming_distance(a[:, None], a, torch.float32, by_difference=True)
    torch.testing.assert_close(
        got.cpu(), torch.cdist(a.cpu(), a.cpu(), p=0), equal_nan=True, rtol=0, atol=0
    )


def drawn(symbols, *shape):
    return symbols[torch.randint(len(symbols), shape, device=symbols.device)]


def letters(count, dtype, device):
    return torch.arange(count, device=device).to(dtype)


def random_bits(count, dtype, device):
    return torch.randint(256, (count * dtype.itemsize,), dtype=torch.uint8).view(dtype).to(device)


def matrix_of(a, b):
    return (a.unsqueeze(-2) != b.unsqueeze(-3)).sum(-1)


def assert_equal(got, expected):
    torch.testing.assert_close(tuple(got), tuple(expected), rtol=0, atol=0, equal_nan=True)


def assert_searches(a, b, ks=(3,)):
    """Every op on all pairs. At these tests' sizes, a GPU packs the operands."""
    matrix = matrix_of(a, b)
    assert torch.equal(ops.hamming_distance(a.unsqueeze(-2), b.unsqueeze(-3)), matrix)
    assert_equal(ops.hamming_nearest(a, b), matrix.min(-1))
    assert_equal(ops.hamming_nearest(a, b, largest=True), matrix.max(-1))
    for k in ks:
        assert_equal(ops.hamming_topk(a, b, k), matrix.topk(k, largest=False))
        assert_equal(ops.hamming_topk(a, b, k, largest=True), matrix.topk(k))
    radius = int(matrix.median()) if matrix.numel() else 0
    assert torch.equal(ops.hamming_within(a, b, radius), (matrix <= radius).sum(-1))


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((5, 9), (30, 9)),
        ((1, 9), (30, 9)),
        ((0, 9), (30, 9)),
        ((5, 0), (30, 0)),
        ((2, 5, 9), (30, 9)),
        ((5, 9), (2, 30, 9)),
        ((2, 1, 5, 9), (3, 30, 9)),
    ],
)
def test_small_searches(a, b, device):
    assert_searches(codes(*a, device=device), codes(*b, device=device), ks=(0, 3, 30))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ELEMENTS, ids=str)
def test_packing_every_dtype(dtype):
    alphabets = [letters(count, dtype, "cuda") for count in (1, 2, 4, 8, 9, 16, 21)]
    if dtype != torch.bool:
        alphabets += [random_bits(count, dtype, "cuda") for count in (3, 8, 40)]
        alphabets += [torch.tensor(x, device="cuda").to(dtype) for x in ([-1, 1], range(-9, 9))]
    for symbols in alphabets:
        for length in (37, 128):
            assert_searches(drawn(symbols, 131, length), drawn(symbols, 701, length))


@pytest.mark.gpu
@pytest.mark.parametrize("symbols", [2, 3, 200])
@pytest.mark.parametrize("length", [1, 16, 255, 256, 272, 384, 512, 768, 1000, 4112])
def test_packing_any_length(symbols, length):
    alphabet = letters(symbols, torch.bool if symbols == 2 else torch.uint8, "cuda")
    assert_searches(drawn(alphabet, 70, length), drawn(alphabet, 1000, length))


@pytest.mark.gpu
@pytest.mark.parametrize("symbols", [2, 30])
@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((4,), (70001,)),
        ((32,), (9000,)),
        ((33,), (9001,)),
        ((9001,), (9,)),
        ((3000,), (65,)),
        ((1500,), (20000,)),
        ((5, 30), (5, 600)),
        ((3, 50), (600,)),
        ((50,), (3, 600)),
        ((2, 1, 40), (3, 500)),
    ],
)
def test_packing_any_shape(symbols, a, b):
    alphabet = letters(symbols, torch.uint8, "cuda")
    assert_searches(drawn(alphabet, *a, 48), drawn(alphabet, *b, 48))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((1, 300), (400, 1)),
        ((2, 150, 1, 1), (20, 20)),
        ((100, 1), (3, 1, 400)),
        ((300, 1, 2), (400, 2)),
    ],
)
def test_packing_any_broadcast(a, b):
    assert_counts(codes(*a, 40, device="cuda"), codes(*b, 40, device="cuda"))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_packing_any_layout(dtype, layout):
    assert_searches(*(layout(codes(rows, 64, dtype=dtype, device="cuda")) for rows in (200, 500)))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", COUNTS, ids=str)
def test_packing_into_every_dtype(dtype):
    for columns in (512, 515, 528):
        a, b = codes(150, 1, 500, device="cuda"), codes(columns, 500, device="cuda")
        assert torch.equal(ops.hamming_distance(a, b, dtype), (a != b).sum(-1).to(dtype))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int64], ids=str)
@pytest.mark.parametrize("symbols", [2, 12, 16])
def test_values_that_the_surveyed_operand_lacks(dtype, symbols):
    few = letters(symbols, dtype, "cuda")
    flips = (1 << torch.arange(8 * dtype.itemsize, device="cuda")).to(dtype)
    many = torch.cat([few.repeat(len(flips)), (few[:, None] ^ flips).flatten()])
    assert_searches(drawn(few, 130, 50), drawn(many, 600, 50))
    assert_searches(drawn(many, 600, 50), drawn(few, 400, 50))


@pytest.mark.gpu
@pytest.mark.parametrize("symbols", [2, 8])
def test_a_symbol_that_occurs_once(symbols):
    a, b = (drawn(letters(symbols, torch.int64, "cuda"), rows, 64) for rows in (3000, 3100))
    a[-1, -1] = b[5, -1] = -(2**63)
    assert_searches(a, b)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [x for x in ELEMENTS if x.is_floating_point], ids=str)
@pytest.mark.parametrize("others", [0, 20])
def test_packing_keeps_the_meaning_of_not_equal(dtype, others):
    tiny = torch.finfo(dtype).smallest_normal / 2
    special = [torch.nan, -torch.nan, 0.0, -0.0, torch.inf, -torch.inf, tiny]
    symbols = torch.tensor([*special, *range(others)], dtype=dtype, device="cuda")
    a = drawn(symbols, 400, 45)
    a[0, 0] = torch.nan
    assert_searches(a, a)


@pytest.mark.gpu
def test_packing_mixed_signedness():
    a = random_bits(400 * 32, torch.uint8, "cuda").view(400, 32)
    assert_searches(a, a.to(torch.int8))


@pytest.mark.gpu
@pytest.mark.parametrize("symbols", [2, 30])
@pytest.mark.parametrize("order", ["random", "best last", "best first", "all equal"])
def test_topk_whatever_the_order(symbols, order):
    a, b = (drawn(letters(symbols, torch.uint8, "cuda"), rows, 64) for rows in (5, 300000))
    if order == "all equal":
        b = b[:1].expand_as(b)
    elif order != "random":
        b = b[(b != a[0]).sum(-1).argsort(descending=order == "best last")]
    assert_searches(a, b, ks=(1, 10, 33, 128, 129))


@pytest.mark.gpu
@pytest.mark.parametrize("symbols", [2, 30])
@pytest.mark.parametrize(
    ("a", "b"), [((40,), (9000,)), ((4500,), (700,)), ((2100,), (4100,)), ((7, 20), (7, 600))]
)
def test_operands_larger_than_the_workspace(symbols, a, b, monkeypatch):
    monkeypatch.setattr(packing, "WORKSPACE_BYTES", 2**17)
    monkeypatch.setattr(search, "GROUP_DISTANCES", 2**15)
    monkeypatch.setattr(search, "STORED_DISTANCES", 2**16)
    alphabet = letters(symbols, torch.uint8, "cuda")
    assert_searches(drawn(alphabet, *a, 64), drawn(alphabet, *b, 64), ks=(4, 200))


@pytest.mark.gpu
@pytest.mark.parametrize("length", [2**16 - 32, 2**16 + 5])
def test_the_longest_distances(length):
    b = torch.arange(length, device="cuda") < torch.linspace(0, length, 512, device="cuda")[:, None]
    a, ones = b[::4], b.sum(-1)
    matrix = (ones[::4, None] - ones).abs()
    assert torch.equal(ops.hamming_distance(a[:, None], b), matrix)
    assert_equal(ops.hamming_nearest(a, b, largest=True), matrix.max(-1))
    assert_equal(ops.hamming_topk(a, b, 2, largest=True), matrix.topk(2))


@pytest.mark.parametrize(
    ("low", "high"), [(-(2**40), 2**40), (8, 8), (9, 7), (-5, -1), (13, 50), (0, 0)]
)
def test_any_bounds(low, high, device):
    a, b = (codes(rows, 12, device=device) for rows in (200, 401))
    got = torch.ops.fused.hamming_within(a, b, *torch.tensor([low, high], device=device))
    assert torch.equal(got, ((matrix_of(a, b) >= low) & (matrix_of(a, b) <= high)).sum(-1))


@pytest.mark.parametrize("finite", [True, False])
def test_searches_by_difference_follow_cdist(finite, device):
    a, b = (codes(rows, 12, dtype=torch.float32, device=device) for rows in (130, 520))
    if not finite:
        a[3, 1] = b[77, 0] = torch.nan
        a[5:9, 2] = b[40:50, 2] = torch.inf
        b[45, 2] = -torch.inf
    matrix, fused = torch.cdist(a.cpu(), b.cpu(), p=0).to(device), torch.ops.fused
    assert_equal([ops.hamming_distance(a[:, None], b, torch.float32, True)], [matrix])
    for largest in (False, True):
        assert_equal(
            fused.hamming_nearest(a, b, largest, True),
            matrix.max(-1) if largest else matrix.min(-1),
        )
        assert_equal(
            fused.hamming_topk(a, b, 4, largest, True, True), matrix.topk(4, largest=largest)
        )
    bounds = torch.tensor([0, 8], device=device)
    assert torch.equal(fused.hamming_within(a, b, *bounds, True), (matrix <= 8).sum(-1))


@pytest.mark.gpu
def test_a_captured_graph_follows_the_values():
    a, b = (codes(rows, 64, device="cuda") for rows in (200, 2000))
    ops.hamming_topk(a, b, 5), ops.hamming_nearest(a, b)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        best, nearest = ops.hamming_topk(a, b, 5), ops.hamming_nearest(a, b)
    for symbols in (50, 2):
        a.random_(symbols), b.random_(symbols)
        graph.replay()
        assert_equal(best, matrix_of(a, b).topk(5, largest=False))
        assert_equal(nearest, matrix_of(a, b).min(-1))


@pytest.mark.gpu
def test_more_than_two_billion_elements():
    needs_gpu_memory(30)
    b = torch.zeros(2**23 + 1000, 256, dtype=torch.bool, device="cuda")
    b[-7] = True
    a = b[-7].repeat(260, 1)
    distances, indices = ops.hamming_nearest(a, b)
    assert distances.eq(0).all() and indices.eq(len(b) - 7).all()
    matrix = ops.hamming_distance(a[:, None], b, torch.int16)
    assert matrix[-1, -7] == 0 and matrix[-1].sum() == 256 * (len(b) - 1)


def test_opcheck(device):
    a, b, fused = codes(5, 8, device=device), codes(6, 8, device=device), torch.ops.fused
    torch.library.opcheck(fused.hamming_distance, (a[:, None], b, torch.float32))
    torch.library.opcheck(fused.hamming_nearest, (a, b))
    torch.library.opcheck(fused.hamming_topk, (a, b, 2))
    torch.library.opcheck(fused.hamming_within, (a, b, a.new_tensor(1), a.new_tensor(5)))


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda x: ops.hamming_distance(x, x[:, :2]), ValueError, "b has rows of 2"),
        (lambda x: ops.hamming_distance(x, x[:2]), ValueError, "do not broadcast"),
        (lambda x: ops.hamming_distance(x[0, 0], x), ValueError, "a must have a dimension"),
        (
            lambda x: ops.hamming_distance(x, x.cfloat()),
            TypeError,
            "b must be bool, integer or float",
        ),
        (lambda x: ops.hamming_distance(x, x, torch.bool), TypeError, "dtype must be"),
        (lambda x: ops.hamming_nearest(x[0], x), ValueError, r"a must be \[..., rows, length\]"),
        (lambda x: ops.hamming_nearest(x, x[:0]), ValueError, "b has 0 rows"),
        (lambda x: ops.hamming_topk(x, x, 4), ValueError, "b has 3 rows, too few to pick 4"),
        (lambda x: ops.hamming_topk(x, x, -1), ValueError, "k must not be negative"),
        (lambda x: ops.hamming_within(x, x, 0.5), TypeError, "radius must be an int"),
        (lambda x: torch.ops.fused.hamming_within(x, x, x[0, 0], x[0]), TypeError, "high must be"),
    ],
)
def test_bad_arguments_are_named(call, kind, message, device):
    with pytest.raises(kind, match=message):
        call(codes(3, 4, device=device))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("m", "n", "length"), [(130, 700, 256), (300, 9, 37), (1, 50, 8), (0, 5, 3), (4, 5, 0)]
)
def test_a_position_that_is_not_valid_matches_nothing(m, n, length, layout, device, monkeypatch):
    monkeypatch.setattr(packing, "WORKSPACE_BYTES", 2**14)
    a, b, a_valid, b_valid = (torch.rand(2, x, length, device=device) < 0.7 for x in (m, n) * 2)
    given = (
        a[:, :, None],
        b[:, None],
        a_valid[:, :, None],
        layout(b_valid.flatten(0, 1)).unflatten(0, (2, n))[:, None],
    )
    matches = ((given[0] == given[1]) & given[2] & given[3]).sum(-1)
    assert torch.equal(torch.ops.fused._masked_distance(*given, torch.int64), length - matches)


class TestPacked:
    @staticmethod
    def words(rows, length, dtype, device):
        random = torch.randint(256, (rows, length * dtype.itemsize), dtype=torch.uint8)
        return random.view(dtype).to(device)

    @staticmethod
    def bits(words):
        places = torch.arange(8 * words.itemsize, device=words.device)
        return (words[..., None] >> places & 1).flatten(-2).bool()

    @pytest.mark.parametrize("dtype", WORDS, ids=str)
    @pytest.mark.parametrize("length", [1, 5, 16])
    def test_each_op_counts_the_bits(self, length, dtype, device):
        a, b = (self.words(rows, length, dtype, device) for rows in (70, 1100))
        wanted = (self.bits(a)[:, None] != self.bits(b)).sum(-1)
        radius = 4 * length * dtype.itemsize
        assert torch.equal(ops.hamming_distance(a, b[:70], packed=True), wanted.diagonal())
        assert torch.equal(ops.hamming_distance(a[:, None], b, packed=True), wanted)
        assert all(map(torch.equal, ops.hamming_nearest(a, b, packed=True), wanted.min(1)))
        assert all(map(torch.equal, ops.hamming_topk(a, b, 5, True, packed=True), wanted.topk(5)))
        assert torch.equal(ops.hamming_within(a, b, radius, packed=True), (wanted <= radius).sum(1))

    @pytest.mark.parametrize("layout", LAYOUTS)
    def test_layouts_batches_and_pieces(self, layout, device, monkeypatch):
        monkeypatch.setattr(packing, "WORKSPACE_BYTES", 2**13)
        a, b = (
            layout(self.words(2 * rows, 7, torch.int16, device)).unflatten(0, (2, rows))
            for rows in (70, 600)
        )
        wanted = (self.bits(a)[:, :, None] != self.bits(b)[:, None]).sum(-1)
        assert all(map(torch.equal, ops.hamming_nearest(a, b, packed=True), wanted.min(2)))

    @pytest.mark.gpu
    @pytest.mark.parametrize("workspace", [2**15, 2**27])
    def test_rows_of_whole_products_are_read_where_they_lie(self, workspace, monkeypatch):
        monkeypatch.setattr(packing, "WORKSPACE_BYTES", workspace)
        a, b = (self.words(rows, 24, torch.int32, "cuda") for rows in (40, 60_000))
        wanted = ops.hamming_distance(self.bits(a)[:, None], self.bits(b))
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        assert_equal(ops.hamming_nearest(a, b, packed=True), wanted.min(1))
        assert torch.cuda.max_memory_allocated() - before < 2**14
        assert_equal(ops.hamming_topk(a, b, 300, packed=True), wanted.topk(300, largest=False))

    @pytest.mark.parametrize("other", [torch.int64, torch.float32, torch.bool], ids=str)
    def test_codes_must_be_integers_of_one_dtype(self, other):
        a = torch.zeros(2, 4, dtype=torch.uint8 if other == torch.int64 else other)
        with pytest.raises(TypeError, match="one integer dtype"):
            ops.hamming_distance(a, a.to(other), packed=True)
