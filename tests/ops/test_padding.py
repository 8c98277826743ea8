"""A head's rows are rounded up, so that a new number of tokens needs no new plan."""

import pytest
import torch
import torch.nn.functional as F

from fused_backend import ops
from fused_backend.ops.contrastive import kernels, padding, raw
from fused_backend.ops.plan.passes import programs_for

from support import ALWAYS, QUICK, assert_near, assert_same, new_graphs, outcome, randn

CLASSES = 50


@pytest.fixture(autouse=True)
def rows_seen(monkeypatch):
    """Small heads are padded too, and also on the CPU. Gives the rows that the op has got."""
    seen, original = [], raw.loss_and_gradients
    monkeypatch.setattr(padding, "_FEWEST_CLASSES", CLASSES)
    monkeypatch.setattr(kernels, "stands_for_gpu", lambda _: True)
    monkeypatch.setattr(
        raw, "loss_and_gradients", lambda a, *x: (seen.append(a.shape[0]), original(a, *x))[1]
    )
    return seen


def head(rows, device, dtype=torch.float32, width=300):
    a, b = (randn(n, width, dtype=dtype, device=device) for n in (rows, CLASSES))
    return a, (b.detach() / 16).requires_grad_(), torch.randint(CLASSES, (rows,)).to(device)


def plain(a, b, labels):
    return F.cross_entropy((a @ b.T).to(torch.promote_types(a.dtype, torch.float32)), labels)


def fused(a, b, labels):
    return ops.similarity_cross_entropy(a, b, labels)[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("rows", "padded"), [(1, 128), (127, 128), (128, 128), (129, 256)])
def test_the_added_rows_change_nothing(rows, padded, dtype, device, rows_seen):
    assert_same(fused, plain, *head(rows, device, dtype))
    assert set(rows_seen) == {padded}


def test_every_vector_over_the_rows_is_padded(device):
    def with_options(a, b, labels):
        options = {"excluded": (labels + 1) % CLASSES, "ignore_index": 3, "reduction": "sum"}
        found = ops.similarity_cross_entropy(a, b, labels, argmax=True, **options)
        return found[0], found[-1]

    def by_hand(a, b, labels):
        z = (a @ b.T).scatter(1, (labels[:, None] + 1) % CLASSES, -torch.inf)
        return F.cross_entropy(z, labels, ignore_index=3, reduction="sum"), z.argmax(1)

    assert_same(with_options, by_hand, *head(70, device))


def test_an_infinite_weight_spoils_no_more_than_in_eager(device):
    a, b, labels = head(5, device, torch.bfloat16)
    a.data[:, 0], b.data[0, 0] = 1, -torch.inf
    ours, eager = (outcome(f, (a, b, labels.clamp(min=1)))[0] for f in (fused, plain))
    assert ours[0].isfinite() and eager[2].isfinite().all()
    assert torch.equal(ours[2].isfinite(), eager[2].isfinite())


def masked(a, b, labels):
    kept = (labels > 9).nonzero()[:, 0]
    return plain(a[kept], b, labels[kept])


@pytest.mark.parametrize("program", [lambda *x: plain(*x).sin(), masked])
@pytest.mark.parametrize("options", [QUICK, ALWAYS], ids=["aot_eager", "inductor"])
def test_one_graph_serves_all_numbers_of_rows(program, options, device, rows_seen):
    torch.compiler.reset()
    compiled = torch.compile(program, backend="fused", options=options, fullgraph=True)
    with new_graphs() as count:
        for rows in (20, 30, 127, 128, 129, 256):
            args = head(rows, device)
            got, eager = (outcome(f, args)[0] for f in (compiled, program))
            assert_near(got, eager, outcome(program, args, wide=True)[0])
    assert count() == 2 and rows_seen


@pytest.mark.gpu
def test_a_new_number_of_rows_needs_no_new_plan():
    for rows in range(130, 140):
        fused(*head(rows, "cuda", torch.bfloat16))
    assert programs_for.cache_info().currsize == 1
