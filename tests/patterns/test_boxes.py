import pytest
import torch
from expecttest import assert_expected_inline
from torchvision.models.detection._utils import Matcher

from fused_backend._rewrite import Rewrite
from fused_backend.ops._library import collecting_kernels
from fused_backend.ops._target import assuming
from fused_backend.ops.boxes import pairs

from support import (
    ALWAYS,
    QUICK,
    assert_agrees,
    assert_left_alone,
    assert_replaced,
    boxes,
    explain,
    largest_tensor,
    on_fake_gpu,
    randn,
    rewritten,
)


def shared_and_union(a, b):
    sides = (a[..., 2:].minimum(b[..., 2:]) - a[..., :2].maximum(b[..., :2])).relu()
    shared = sides[..., 0] * sides[..., 1]
    return shared, (a[..., 2:] - a[..., :2]).prod(-1) + (b[..., 2:] - b[..., :2]).prod(-1) - shared


def iou(a, b):
    shared, union = shared_and_union(a, b)
    return shared / union


def matrix(a, b):
    return iou(a.unsqueeze(-2), b.unsqueeze(-3))


def clamped_to_the_other(a, b):
    low, high = a[:, :2].clamp(min=b[:, :2]), a[:, 2:].clamp(max=b[:, 2:])
    return (high - low).clamp(min=0).prod(1) / (b[:, 2:] - b[:, :2]).prod(1)


def decoded(deltas, anchors):
    size = anchors[:, 2:] - anchors[:, :2]
    centre, size = (
        anchors[:, :2] + size * deltas[:, :2].sigmoid(),
        size * deltas[:, 2:].tanh().exp(),
    )
    return (
        -iou(torch.cat([centre - size / 2, centre + size / 2], 1), anchors)
        .clamp(min=1e-3)
        .log()
        .mean()
    )


def masked(a, b):
    low, high = a[:, :2].max(b[:, :2]), a[:, 2:].min(b[:, 2:])
    meet = (high[:, 0] > low[:, 0]) & (high[:, 1] > low[:, 1])
    shared = torch.zeros_like(a[:, 0])
    shared[meet] = (high[:, 0][meet] - low[:, 0][meet]).sqrt() * (high[:, 1] - low[:, 1])[meet]
    return shared / (b[:, 2] - b[:, 0])


def weighted_by_its_own_value(a, b):
    overlap = iou(a, b)
    return ((1 - overlap) * overlap.detach().sqrt()).sum()


def without_min_or_clamp(a, b):
    sides = torch.where(a < b, a, b)[:, 2:] - torch.where(a > b, a, b)[:, :2]
    sides[sides < 0] = 0
    return sides.prod(1) * (1 / b[:, 2])


def difference_of_logs(a, b):
    shared, union = shared_and_union(a, b)
    return union.log() - (shared + 1).log()


SPELLINGS = [
    without_min_or_clamp,
    difference_of_logs,
    iou,
    matrix,
    clamped_to_the_other,
    decoded,
    masked,
    weighted_by_its_own_value,
    lambda a, b: iou(a.T.contiguous().T, b.flip(0)),
    lambda a, b: iou(torch.cat([a, a, b], 1)[:, 4:8].sin().cumsum(1), b),
    lambda a, b: matrix(a, b).T.contiguous() > 0.1,
    lambda a, b: matrix(a, b).max(1),
    lambda a, b: matrix(a.view(3, -1, 4), b.view(3, -1, 4)).sum(),
]


def test_snapshot():
    def assign(a, b):
        quality = matrix(a, b)
        return quality.argmax(0), quality.amax(1)

    assert_expected_inline(
        rewritten(lambda a, b: (1 - iou(a, b)).mean(), boxes(5), boxes(5)),
        """\
box_overlap = fused.box_overlap([a, b], 't0 = relu(minimum(x0[2], x1[2]) - maximum(x0[0], x1[0])) * relu(minimum(x0[3], x1[3]) - maximum(x0[1], x1[1])); 1 - t0 / ((x0[2] - x0[0]) * (x0[3] - x0[1]) + (x1[2] - x1[0]) * (x1[3] - x1[1]) - t0)', 'mean', torch.float32)
return (box_overlap,)""",
    )
    assert_expected_inline(
        rewritten(assign, boxes(5), boxes(7)),
        """\
unsqueeze_2 = a.unsqueeze(1)
_box_maxima = fused._box_maxima([unsqueeze_2, b], 't0 = relu(minimum(x0[2], x1[2]) - maximum(x0[0], x1[0])) * relu(minimum(x0[3], x1[3]) - maximum(x0[1], x1[1])); t0 / ((x0[2] - x0[0]) * (x0[3] - x0[1]) + (x1[2] - x1[0]) * (x1[3] - x1[1]) - t0)', [], 'amax', 'max', torch.float32, [], 0, None)
getitem_10 = _box_maxima[2]
getitem_11 = _box_maxima[0]
return (getitem_10, getitem_11)""",
    )


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("program", SPELLINGS)
def test_spellings(program, dynamic, device):
    assert_replaced(
        "boxes", program, *(boxes(57, grad=True, device=device) for _ in range(2)), dynamic=dynamic
    )


@pytest.mark.parametrize(
    "reduce",
    [
        lambda m: m.max(-1),
        lambda m: (m.amax(-2, keepdim=True), m.argmax(-1)),
        lambda m: (1 - m).min(-2),
        lambda m: m.transpose(-1, -2).contiguous().mul(2).argmax(-1),
        lambda m: (m.amax(-1), m.amin(-2)),
        lambda m: ((m > 0.2).any(-1), (m < 0.3).all(-2, keepdim=True)),
        lambda m: (m.topk(5).values, m.topk(2, dim=-2).values, m.square().amax(-2)),
        lambda m: m.sort(descending=True, stable=True).indices[..., 1:30],
        lambda m: (1 - m).argsort(dim=-2, stable=True)[:, :3],
        lambda m: (m == m.amax(-1, keepdim=True)).any(-2),
        lambda m: (m / (m.max(-2).values[:, None] + 0.1)).where(m > 0.1, -1).max(-1),
    ],
)
def test_best_matches_store_no_matrix(reduce, device):
    report = assert_replaced(
        "boxes",
        lambda a, b: reduce(matrix(a, b)),
        boxes(2, 9, device=device),
        boxes(2, 70, device=device),
    )
    assert report.matches[0].saved_bytes == 2 * 9 * 70 * 4


@pytest.mark.parametrize(
    "reduce",
    [
        lambda m: (m.max(1), m),
        lambda m: (m.amax(1), m.sort(0).values),
        lambda m: (m.half() == m.half().amax(1, keepdim=True)).any(0),
        lambda m: m.max(),
        lambda m: m.argmax(),
    ],
)
def test_other_uses_keep_the_matrix(reduce):
    assert (
        assert_replaced("boxes", lambda a, b: reduce(matrix(a, b)), boxes(9), boxes(11))
        .matches[0]
        .saved_bytes
        == 0
    )


@pytest.mark.parametrize(
    ("reason", "program"),
    [
        (None, lambda a, b: a.minimum(b) / b),
        (None, lambda a, b: shared_and_union(a, b)),
        ("torch.float64", lambda a, b: iou(a.double(), b.double())),
        ("torch.int64", lambda a, b: iou(a.long(), b.long())),
    ],
)
def test_near_misses(reason, program):
    assert_left_alone("boxes", reason, program, boxes(9), boxes(9))


def test_boxes_that_are_edited_midway():
    def program(a, b):
        a = a.clone()
        shared, union = shared_and_union(a, b)
        a[:, 2:] += 5
        return shared / union, iou(a, b)

    assert_agrees(program, boxes(9), boxes(9))


def test_a_changing_eps_and_a_trained_weight():
    def loss(a, b, weight, eps):
        shared, union = shared_and_union(a, b)
        return (weight * shared / (union + eps)).sum()

    assert_replaced("boxes", loss, boxes(9, grad=True), boxes(9), randn(), 0.25, dynamic=True)


def test_a_formula_past_the_limit_is_declined():
    def program(a, b):
        def spread(x, depth):
            return spread(x.sin(), depth - 1) + spread(x.cos(), depth - 1) if depth else x

        return iou(spread(a, 6), b)

    (match,) = explain(program, boxes(9), boxes(9)).matches
    assert not match.replaced and "limit" in match.reason


def test_the_lacking_function_is_named():
    def program(a, b):
        sides = (a[:, 2:].minimum(b[:, 2:]) - a[:, :2].maximum(b[:, :2])).floor()
        return sides[:, 0] * sides[:, 1] / a[:, 2]

    (match,) = explain(program, boxes(9), boxes(9)).matches
    assert (match.replaced, match.reason) == (False, "formulas have no floor")


@pytest.mark.parametrize(
    "program",
    [
        lambda a, b: (1 - iou(a[: len(b)], b)).sum(),
        matrix,
        lambda a, b: matrix(a.detach(), b).max(0),
    ],
)
def test_the_number_of_boxes_causes_no_build_and_no_compilation_of_ours(program):
    def compilations(backend, **options):
        torch.compiler.reset()
        torch._dynamo.utils.counters.clear()
        compiled, kernels = torch.compile(program, backend=backend, **options), []
        for count in (5, 9, 300, 0, 1, 2, 77):
            with assuming("sm_90a"), collecting_kernels() as found:
                compiled(boxes(400, grad=True), boxes(count))
            kernels.append(found)
        return torch._dynamo.utils.counters["stats"]["unique_graphs"], kernels

    count, kernels = compilations("fused", options=QUICK)
    assert count == compilations("aot_eager")[0]
    assert kernels[0] and all(later <= kernels[0] for later in kernels)


@pytest.mark.parametrize(
    "name", ["box_iou", "generalized_box_iou", "distance_box_iou", "complete_box_iou"]
)
def test_torchvision_matrices(name, device):
    function = getattr(pytest.importorskip("torchvision.ops"), name)
    report = assert_agrees(function, boxes(9, grad=True, device=device), boxes(60, device=device))
    assert any(match.replaced and match.family == "boxes" for match in report.matches)


@pytest.mark.parametrize(
    "name", ["generalized_box_iou_loss", "distance_box_iou_loss", "complete_box_iou_loss"]
)
def test_torchvision_losses(name, device):
    function = getattr(pytest.importorskip("torchvision.ops"), name)
    a, b = boxes(30, grad=True, device=device), boxes(30, device=device)
    assert_replaced("boxes", lambda a, b: function(a, b, reduction="mean"), a, b)
    assert "index" not in rewritten(lambda a, b: function(a, b), a, b)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert explain(function, a, b).matches[0].replaced
    torch.compiler.reset()
    assert "capture_dynamic_output_shape_ops" in str(explain(function, a, b))


@pytest.mark.parametrize(
    ("program", "rows", "trained", "replaced"),
    [
        (matrix, 5000, False, True),
        (lambda a, b: matrix(a, b).sort(1), 50, False, False),
        (lambda a, b: iou(a.cumsum(1), b), 2**23, False, False),
        (lambda a, b: iou(a.cumsum(1), b), 2**23, True, True),
        (iou, 5, False, True),
    ],
)
def test_policy(program, rows, trained, replaced):
    report = on_fake_gpu(
        program, lambda: [torch.empty(rows, 4, requires_grad=trained), torch.empty(rows, 4)]
    )
    assert report.matches[0].replaced == replaced, str(report)


@pytest.mark.parametrize(
    ("reason", "columns", "then"),
    [
        ("", 3000, lambda x: x),
        ("", 3000, lambda x: x.topk(3)),
        ("", 3000, lambda x: x.amax(1)),
        ("", 3000, lambda x: x.triu(1).amax(1)),
        ("30 columns are too few", 30, lambda x: x.topk(3)),
        ("more memory than Inductor", 70, lambda x: x.topk(3)),
        ("Inductor fuses it with sum", 3000, lambda x: x.sum(1)),
        ("30 columns are too few", 30, lambda x: x),
    ],
)
def test_a_matrix_is_written_only_where_inductor_would_write_it(reason, columns, then):
    (match,) = on_fake_gpu(
        lambda a, b: then(iou(a[:, None], b)),
        lambda: [torch.empty(n, 4) for n in (3 * 10**7 // columns, columns)],
    ).matches
    assert match.replaced == (not reason) and reason in match.reason


@pytest.mark.parametrize(
    ("reason", "program"),
    [
        ("", lambda pairs, given, classes: pairs * given),
        ("", lambda pairs, given, classes: (pairs * given).amax(1)),
        ("fuses it with index", lambda pairs, given, classes: pairs * given[:, classes]),
        ("", lambda pairs, given, classes: (pairs * given[:, classes]).amax(1)),
        ("fuses it with roll", lambda pairs, given, classes: (pairs * given.roll(1, 1)).amax(1)),
        ("over an input", lambda pairs, given, classes: pairs - given[:, :9] @ given[:9]),
        ("over an input", lambda pairs, given, classes: pairs - torch.cdist(given, given, p=1)),
    ],
)
def test_no_matrix_is_stored_only_to_be_an_operand(reason, program):
    def inputs():
        return *(torch.empty(5000, n) for n in (4, 4, 5000)), torch.empty(5000, dtype=torch.int64)

    (match,) = on_fake_gpu(lambda a, b, *x: program(iou(a[:, None], b), *x), inputs).matches
    assert match.replaced == (not reason) and reason in match.reason


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "use",
    [
        lambda m: m.triu(1).amax(-2),
        lambda m: m.tril_(-2).max(-1),
        lambda m: m.mT.triu().argmax(-1),
    ],
)
def test_a_triangle_before_the_best_needs_no_matrix(use, dynamic, device):
    def program(a, b):
        return use(matrix(a, b))

    a, b = boxes(3, 50, device=device), boxes(3, 60, device=device)
    assert_replaced("boxes", program, a, b, dynamic=dynamic)
    assert "box_maxima" in rewritten(program, a, b)


@pytest.mark.parametrize("grad", [False, True])
def test_an_l1_distance_is_part_of_the_formula(grad, device):
    def program(a, b):
        return 5 * torch.cdist(a, b, p=1) - 2 * matrix(a, b).triu(-3)

    a, b = boxes(40, grad=grad, device=device), boxes(70, grad=grad, device=device)
    assert_replaced("boxes", program, a, b)
    assert "cdist" not in rewritten(program, a, b)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("count", [2, 7])
def test_anchors_inside_a_box_and_a_class_score_need_no_matrix(count, dynamic, device):
    def program(truth, guess, points, scores):
        box = truth[:, None]
        is_inside = torch.cat([points - box[..., :2], box[..., 2:] - points], -1).amin(-1) > 0
        overlap = matrix(truth, guess) * is_inside
        best = overlap.amax(0)
        return (scores.sqrt() * overlap**4).topk(4).values, (overlap == best).any(1)

    others = 30 * torch.rand(300, 2, device=device), torch.rand(300, device=device)
    args = boxes(count, device=device), boxes(300, device=device), *others
    assert_replaced("boxes", program, *args, dynamic=dynamic)
    assert largest_tensor(program, args) <= 1200 and "cat" not in rewritten(program, *args)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "own",
    [
        lambda scores, classes: scores[:, classes - 3].T,
        lambda scores, classes: scores.index_select(1, classes).T,
        lambda scores, classes: scores.T[classes],
        lambda scores, classes: scores.T.gather(0, classes[:, None].expand(-1, len(scores))),
    ],
)
@pytest.mark.parametrize("room", [1, pairs.TOPK_WORKSPACE_BYTES], ids=["in parts", "at once"])
def test_a_search_looks_a_class_score_up(own, dynamic, room, device, monkeypatch):
    monkeypatch.setattr(pairs, "TOPK_WORKSPACE_BYTES", room)

    def program(truth, guess, scores, classes):
        fit = own(scores, classes).sqrt() * (matrix(truth, guess) + 0.1)
        return *fit.topk(3), fit.argmax(0)

    others = torch.rand(300, 5, device=device), torch.randint(5, (20,), device=device)
    args = boxes(20, device=device), boxes(300, device=device), *others
    assert_replaced("boxes", program, *args, dynamic=dynamic)
    assert largest_tensor(program, args) < 20 * 300


def test_a_class_out_of_range_is_an_error():
    def program(truth, guess, scores, classes):
        return (scores[:, classes].T * matrix(truth, guess)).amax(1)

    compiled = torch.compile(program, backend="fused", options=QUICK)
    with pytest.raises(IndexError, match="out of range"):
        compiled(boxes(3), boxes(9), torch.rand(9, 5), torch.tensor([0, 5, 1]))


@pytest.mark.parametrize(
    ("ops", "use"),
    [
        (1, lambda m: ((m == m.max(1).values[:, None]).any(0), m.argmax(0))),
        (1, lambda m: (m.T.amax(0) == m.T).any(1)),
        (1, lambda m: ((m == (best := m.amax(1, keepdim=True))).any(0), best + 1)),
        (2, lambda m: (m == m.amax(1)).any(0)),
        (2, lambda m: (m == m.amax(1)[:, None]).any(1)),
        (2, lambda m: (m == m.amin(1)[:, None]).any(0)),
        (2, lambda m: (m == m.amax(1)[:, None]).all(0)),
        (2, lambda m: (m.amax(1)[:, None] == m.T).any(0)),
    ],
)
def test_only_the_ties_with_a_maximum_share_its_op(ops, use, device):
    def program(a, b):
        return use(matrix(a, b))

    args = boxes(60, device=device), boxes(60, device=device)
    assert_replaced("boxes", program, *args)
    assert rewritten(program, *args).count("fused._box_maxima") == ops


def by_torchvisions_matcher(quality):
    return Matcher(0.5, 0.4, allow_low_quality_matches=True)(quality)


def labels_of_the_best_anchors(quality):
    labels = (quality.amax(0) > 0.7).to(torch.int8)
    _, anchors = (quality == quality.amax(1, keepdim=True)).nonzero(as_tuple=True)
    labels[anchors] = 2
    return labels


def rows_with_a_good_pair(quality):
    scores = quality.amin(1)
    scores[torch.where(quality > 0.4)[0]] = 3
    return scores


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "use", [by_torchvisions_matcher, labels_of_the_best_anchors, rows_with_a_good_pair]
)
def test_the_pairs_that_mark_anchors_are_not_listed(use, dynamic, device):
    def program(a, b):
        return use(matrix(a, b))

    args = boxes(20, device=device), boxes(300, device=device)
    assert_replaced("boxes", program, *args, dynamic=dynamic, options=ALWAYS)
    assert largest_tensor(program, args) < 20 * 300


@pytest.mark.parametrize(
    "write",
    [
        lambda x, rows, columns: x.index_put((columns,), x.new_ones(()), accumulate=True),
        lambda x, rows, columns: x.index_put((rows,), x.new_ones(())),
        lambda x, rows, columns: x.index_put((columns,), x.new_ones(())) + rows.sum(),
        lambda x, rows, columns: x.index_put((columns,), (y := (-x)[columns])) + y.sum(),
    ],
)
def test_pairs_that_do_more_than_mark_anchors_need_the_matrix(write):
    def program(a, b):
        overlap = matrix(a, b)
        return write(overlap.amax(0), *torch.where(overlap > 0.3))

    assert_replaced("boxes", program, boxes(20), boxes(300))
    assert "box_overlap" in rewritten(program, boxes(20), boxes(300))


def test_marks_in_a_tensor_of_the_callers_leave_the_overlaps_replaced():
    def program(a, b, labels):
        labels[torch.where(matrix(a, b) > 0.3)[1]] = 5
        return labels + 1

    assert_replaced("boxes", program, boxes(20), boxes(300), torch.zeros(300))


def test_a_maximum_that_no_gradient_reaches_needs_no_matrix():
    def program(a, b):
        return ((m := matrix(a, b)) == m.amax(1, keepdim=True)).any(0)

    assert assert_replaced("boxes", program, boxes(5, grad=True), boxes(90)).matches[0].saved_bytes


def test_a_tie_with_the_best_holds_beside_a_quotient_that_is_not_finite(device):
    def program(a, b):
        overlap = matrix(a, b)
        is_best = overlap == overlap.amax(1, keepdim=True)
        return (is_best & (1 / overlap > 0)).any(0)

    assert_replaced("boxes", program, boxes(3000, device=device), boxes(9000, device=device))


@pytest.mark.parametrize(
    "use", [lambda m: m.max(0), lambda m: m.topk(3).values, lambda m: m.triu().amax(1)]
)
def test_rows_that_a_boolean_mask_picks(use, device):
    def program(a, b, chosen):
        return use(matrix(a, b[chosen]))

    chosen = torch.rand(200, device=device) < 0.5
    assert_replaced("boxes", program, boxes(9, device=device), boxes(200, device=device), chosen)


@pytest.mark.parametrize("by_a_mask", [False, True])
@pytest.mark.parametrize(
    "use",
    [
        lambda m: (m > 0.3).any(0),
        lambda m: (m > 0.3).all(0),
        lambda m: (m == m.amax(1, keepdim=True)).any(0),
        lambda m: m.new_zeros(200).index_put((torch.where(m > 0.3)[1],), m.new_ones(())),
    ],
)
def test_a_test_of_no_boxes(use, by_a_mask, device):
    def program(a, b, chosen):
        return use(matrix(a[chosen] if by_a_mask else a[:0], b))

    chosen = torch.zeros(9, dtype=torch.bool, device=device)
    args = boxes(9, device=device), boxes(200, device=device), chosen
    assert_agrees(program, *args, fullgraph=True)


@pytest.mark.parametrize("diagonal", [1, -9])
def test_a_least_overlap_is_a_positive_zero(diagonal, device):
    def program(a):
        return 1 / matrix(a, a + 1000).triu(diagonal).amin(1)

    assert_replaced("boxes", program, boxes(9, device=device), options=ALWAYS)


def test_a_number_of_rows_that_a_mask_picks_is_judged_by_its_bound():
    def inputs(count):
        return torch.empty(300, 4), torch.empty(count, 4), torch.empty(count, dtype=torch.bool)

    def program(a, b, chosen):
        return matrix(a, b[chosen]).max(0)

    assert on_fake_gpu(program, lambda: inputs(10**5)).matches[0].replaced
    assert not on_fake_gpu(program, lambda: inputs(100)).matches[0].replaced


def matching_cost(a, b, scores, classes):
    return torch.cdist(a, b, p=1) - scores[:, classes] - matrix(a, b)


def test_an_l1_distance_is_taken_alone_if_the_whole_formula_needs_a_second_matrix(monkeypatch):
    def inputs():
        return (
            torch.empty(9000, 4),
            torch.empty(300, 4),
            torch.empty(9000, 9),
            torch.empty(300).long(),
        )

    matches = on_fake_gpu(matching_cost, inputs).matches
    assert sorted(x.reason[:22] for x in matches) == ["", "Inductor fuses it with"]

    monkeypatch.setattr(Rewrite, "_reason_to_decline", lambda _, match: match.cost or "")
    args = boxes(4000), boxes(300), torch.rand(4000, 9), torch.randint(9, (300,))
    report = assert_agrees(matching_cost, *args, options={"fused.downstream": "aot_eager"})
    assert sorted(x.replaced for x in report.matches) == [False, True]
