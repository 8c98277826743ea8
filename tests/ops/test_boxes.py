import pytest
import torch

from fused_backend import ops
from fused_backend.formula import FormulaError
from fused_backend.ops.boxes import pairs
from fused_backend.ops.boxes.public import MAXIMA, TOPK

from support import FLOATS, assert_same, boxes, misaligned, randn

IOU = """
w = clamp_min(minimum(x0[2], x1[2]) - maximum(x0[0], x1[0]), 0)
h = clamp_min(minimum(x0[3], x1[3]) - maximum(x0[1], x1[1]), 0)
shared = w * h
shared / ((x0[2] - x0[0]) * (x0[3] - x0[1]) + (x1[2] - x1[0]) * (x1[3] - x1[1]) - shared)
"""


def iou(a, b):
    def area(sides):
        return sides[..., 0] * sides[..., 1]

    shared = area((a[..., 2:].minimum(b[..., 2:]) - a[..., :2].maximum(b[..., :2])).clamp_min(0))
    return shared / (area(a[..., 2:] - a[..., :2]) + area(b[..., 2:] - b[..., :2]) - shared)


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("rows", [0, 1, 777, 70001])
def test_rows(rows, reduction, device):
    reduce = {"none": lambda x: x, "sum": torch.sum, "mean": torch.mean}[reduction]
    pair = boxes(rows, grad=True, device=device), boxes(rows, grad=True, device=device)
    assert_same(
        lambda *pair: ops.box_overlap(pair, IOU, reduction), lambda a, b: reduce(iou(a, b)), *pair
    )


@pytest.mark.parametrize("dtype", FLOATS[1:])
def test_narrow_floats(dtype, device):
    pair = [boxes(300, device=device).to(dtype).requires_grad_() for _ in range(2)]
    assert_same(
        lambda *pair: ops.box_overlap(pair, IOU),
        lambda a, b: iou(a.float(), b.float()).to(a.dtype) if a.dtype == dtype else iou(a, b),
        *pair,
    )


@pytest.mark.parametrize(
    "layout",
    [
        misaligned,
        lambda x: x.T.contiguous().T,
        lambda x: x.repeat(1, 2)[:, 4:],
        lambda x: x[:1].expand_as(x),
    ],
)
def test_layouts(layout, device):
    a, b = boxes(130, grad=True, device=device), boxes(130, device=device)
    assert_same(
        lambda a, b: ops.box_overlap([layout(a), b], IOU), lambda a, b: iou(layout(a), b), a, b
    )


@pytest.mark.parametrize(
    "shape", [(1, 1), (7, 1001), (300, 5), (0, 9), (9, 0), (130, 260), (3, 33, 70), (2, 2, 5, 12)]
)
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_all_pairs(shape, reduction, device):
    *batch, rows, columns = shape
    pair = (
        boxes(*batch, rows, 1, grad=True, device=device),
        boxes(*batch, 1, columns, grad=True, device=device),
    )
    reduce = torch.mean if reduction == "mean" else lambda x: x
    assert_same(
        lambda *pair: ops.box_overlap(pair, IOU, reduction), lambda a, b: reduce(iou(a, b)), *pair
    )


def test_weights_scalars_and_a_matrix_beside_the_boxes(device):
    formula = IOU.replace("\nshared /", "\nx4 + x2 * x3 * shared /")
    operands = (
        boxes(40, 1, grad=True, device=device),
        boxes(50, device=device),
        randn(50, device=device),
        randn(device=device),
        randn(40, 50, device=device),
    )
    assert_same(
        lambda *xs: ops.box_overlap(xs, formula),
        lambda a, b, w, s, c: c + w * s * iou(a, b),
        *operands,
    )


def test_ties_points_and_nan(device):
    corners = torch.tensor(
        [
            [0, 0, 2, 2],
            [0, 0, 1, 2],
            [2, 0, 4, 2],
            [1, 1, 1, 1],
            [torch.nan, 0, 2, 2],
            [3, 0, 1, 2],
        ],
        device=device,
    )
    a, b = corners.repeat_interleave(6, 0).requires_grad_(), corners.repeat(6, 1).requires_grad_()
    assert_same(lambda *pair: ops.box_overlap(pair, IOU), iou, a, b)
    assert_same(
        lambda x: ops.box_overlap([x[:, None], x], IOU), lambda x: iou(x[:, None], x), corners
    )


def test_a_box_overlaps_itself_exactly(device):
    x = boxes(3000, device=device) * 7.3
    assert ops.box_overlap([x, x], IOU).eq(1).all()
    assert ops.box_overlap([x[:, None], x], IOU).diagonal().eq(1).all()


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_opcheck(reduction, device):
    pair = [boxes(5, 1, grad=True, device=device), boxes(6, grad=True, device=device)]
    torch.library.opcheck(torch.ops.fused.box_overlap, (pair, IOU, reduction))


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda x: ops.box_overlap([x], IOU), ValueError, "uses 2 operands"),
        (lambda x: ops.box_overlap([x, x[:, :3]], IOU), ValueError, r"operands\[1\] must have 4"),
        (lambda x: ops.box_overlap([x, x[:2]], IOU), ValueError, "do not broadcast"),
        (lambda x: ops.box_overlap([x, x.int()], IOU), TypeError, r"operands\[1\] must be float32"),
        (lambda x: ops.box_overlap([x, x], IOU, "max"), ValueError, "reduction must be"),
        (lambda x: ops.box_overlap([x], "x0 + x0[1]"), FormulaError, "with and without an index"),
    ],
)
def test_bad_arguments_are_named(call, kind, message, device):
    with pytest.raises(kind, match=message):
        call(boxes(3, device=device))


def assert_best(a, b, formula=IOU):
    matrix = ops.box_overlap([a, b], formula)
    found = ops.box_best([a, b], formula)
    for ours, theirs in zip(found, (*matrix.max(-1), *matrix.max(-2)), strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    "shape", [(1, 1), (1, 90), (7, 1001), (1001, 7), (300, 301), (3, 70, 33), (0, 4, 5)]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_best_breaks_ties_by_position(shape, dtype, device):
    *batch, rows, columns = shape
    a, b = (
        x.div(8).round().mul(8).add(torch.tensor([0, 0, 1, 1], device=device))
        for x in (boxes(*batch, rows, 1, device=device), boxes(*batch, 1, columns, device=device))
    )
    assert_best(a.to(dtype), b.to(dtype))


def test_best_of_nan_infinity_and_signed_zeros(device):
    numbers = torch.tensor([-0.0, 0.0, -1.0, torch.inf, -torch.inf, 2.0, 0.0, -2.0], device=device)
    assert_best(numbers[:, None], numbers, "x0 * x1")
    assert_best(numbers[:3, None], -numbers[2:], "minimum(x0, 0) * x1 - inf")
    assert_best(numbers[:3, None], numbers[[0, 1, 5, 7]], "x0 * x1")


def coarse_boxes(*shape, device):
    """Many of their overlaps tie."""
    return (boxes(*shape, device=device) / 4).ceil() + torch.tensor([0, 0, 1, 1], device=device)


@pytest.mark.parametrize("formula", [IOU, "x0[0] - x1[2] - 9"], ids=["overlaps", "negative"])
@pytest.mark.parametrize("band", [[1, 2**31], [-(2**31), -40], [-3, 70], [900, 2**31]])
@pytest.mark.parametrize(("batch", "m", "n"), [(1, 700, 130), (3, 5, 300), (400, 90, 100)])
def test_best_in_a_band(batch, m, n, band, formula, device):
    operands = [coarse_boxes(batch, m, 1, device=device), coarse_boxes(batch, 1, n, device=device)]
    matrix = ops.box_overlap(operands, formula).triu(band[0]).tril(band[1])
    wanted = *matrix.max(-1), *matrix.max(-2)
    for sides, own in (("max max", wanted), ("max none", wanted[:2]), ("none max", wanted[2:])):
        found = MAXIMA(operands, formula, [], *sides.split(), torch.float32, band, 0, None)
        assert all(torch.equal(x, y) for x, y in zip(found, own, strict=True))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize(
    ("batch", "m", "n", "k"),
    [(2, 9, 3001, 10), (1, 300, 33, 33), (3, 1, 70, 4), (2, 3, 9000, 8200)],
)
def test_topk_takes_ties_by_position(batch, m, n, k, largest, dtype, device):
    operands = [coarse_boxes(batch, m, 1, device=device), coarse_boxes(batch, 1, n, device=device)]
    operands[1][0, 0, 20] = torch.nan
    matrix = ops.box_overlap(operands, IOU, dtype=dtype).float().cpu()
    wanted = [x[..., :k].to(device) for x in matrix.sort(stable=True, descending=largest)]
    found = TOPK(operands, IOU, [], k, largest, dtype)
    torch.testing.assert_close([*found], wanted, rtol=0, atol=0, equal_nan=True)


@pytest.mark.gpu
@pytest.mark.parametrize("room", [1, 20_000])
@pytest.mark.parametrize(("batch", "m"), [((), 301), ((3,), 7), ((1, 2, 3), 21)])
def test_topk_in_parts(batch, m, room, monkeypatch):
    monkeypatch.setattr(pairs, "TOPK_WORKSPACE_BYTES", room)
    operands = [coarse_boxes(*batch, m, 1, device="cuda"), coarse_boxes(200, device="cuda")]
    wanted = [x[..., :3] for x in ops.box_overlap(operands, IOU).sort(stable=True, descending=True)]
    found = TOPK(operands, IOU, [], 3, True, torch.float32)
    torch.testing.assert_close([*found], wanted, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("rows", ["amax", "none"])
def test_best_of_whole_columns_that_fill_the_gpu(rows, device):
    operands = [coarse_boxes(7, 1, device=device), coarse_boxes(140_001, device=device)]
    found = ops.box_best(operands, IOU, rows)[2:]
    assert all(map(torch.equal, found, ops.box_overlap(operands, IOU).max(0)))


@pytest.mark.parametrize(
    ("m", "n"), [(70, 500), (500, 70), (1, 70), pytest.param(35, 66_000, marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("by_rows", [True, False])
def test_searches_read_a_table_at_an_index(m, n, by_rows, device):
    a, b = boxes(2, m, 1, device=device), boxes(2, 1, n, device=device)
    table = torch.rand(*(b if by_rows else a).shape[:-1], 33, device=device)
    index = torch.randint(33, (a if by_rows else b).shape[:-1], device=device)
    own = table.expand(2, m, n, 33).gather(3, index.expand(2, m, n)[..., None])[..., 0]
    formula, operands = f"{IOU.strip()} + x2", [a, b, table, index.float()]
    matrix = ops.box_overlap([a, b, own], formula)
    found = MAXIMA(operands, formula, [2], "max", "max", torch.float32, [], 0, None)
    torch.testing.assert_close(found, [*matrix.max(-1), *matrix.max(-2)])
    found = TOPK(operands, formula, [2], 5, True, torch.float32)
    torch.testing.assert_close(
        found, (*(x[..., :5] for x in matrix.sort(stable=True, descending=True)),)
    )


@pytest.mark.parametrize("dim", [-1, -2])
@pytest.mark.parametrize(
    ("batch", "m", "n"), [(1, 9, 3000), (2, 700, 90), (3, 1, 5), (40, 50, 9000)]
)
def test_the_ties_with_a_maximum_are_marked(batch, m, n, dim, device):
    operands = [coarse_boxes(batch, m, 1, device=device), coarse_boxes(batch, 1, n, device=device)]
    operands[0][0, -1] = torch.nan
    matrix = ops.box_overlap(operands, IOU)
    ties = (matrix == matrix.amax(dim, keepdim=True)).any(-3 - dim)
    found = MAXIMA(operands, IOU, [], "amax", "max", torch.float32, [], dim, None)
    wanted = [matrix.amax(-1), *matrix.max(-2), ties]
    torch.testing.assert_close(found, wanted, rtol=0, atol=0, equal_nan=True)


def test_best_gives_only_what_is_wanted(device):
    a, b = boxes(60, 1, device=device), boxes(200, device=device)
    whole, part = ops.box_best([a, b], IOU), ops.box_best([a, b], IOU, "amax", "none")
    assert torch.equal(part[0], whole[0])
    assert [t.numel() for t in part] == [60, 0, 0, 0]
    torch.library.opcheck(torch.ops.fused.box_best, ([a, b], IOU, "amax", "none"))
    with pytest.raises(ValueError, match="the columns are empty"):
        ops.box_best([a[:0], b], IOU)


def test_division_at_the_ends_of_its_range(device):
    numbers = torch.tensor(
        [0, 1e-44, 1e-39, 1e-20, 0.1, 3, 1e20, 2e38, 3.4e38, torch.inf, torch.nan], device=device
    )
    numbers = torch.cat([numbers, -numbers]).repeat(3)
    torch.testing.assert_close(
        ops.box_overlap([numbers[:, None], numbers], "x0 / x1"),
        numbers[:, None] / numbers,
        rtol=2e-7,
        atol=2e-45,
        equal_nan=True,
    )
