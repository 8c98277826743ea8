"""Programs at the edges of the matchers' assumptions. Replaced or not, each behaves as in eager."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from fused_backend._cli.programs import iou

from support import QUICK, boxes


def normal(*shape, grad=False):
    return torch.randn(shape, requires_grad=grad)


def dynamic(x, dim=0):
    torch._dynamo.mark_dynamic(x, dim)
    return x


def observed(f, make, after):
    torch.manual_seed(0)
    args = make()
    results = tree_leaves(f(*args))
    after(results)
    if roots := [x.sum() for x in results if x.requires_grad]:
        sum(roots).backward()
    tensors = [x for x in args if isinstance(x, torch.Tensor)]
    return results, [x.grad for x in tensors], tensors


def check(f, *makes, after=lambda results: None, strides=False, **compile_args):
    """Calls one compiled function with each of the argument lists. `after` edits its results."""
    torch.compiler.reset()
    compiled = torch.compile(f, backend="fused", options=QUICK, **compile_args)
    for make in makes:
        eager, got = observed(f, make, after), observed(compiled, make, after)
        torch.testing.assert_close(got, eager, rtol=1e-4, atol=1e-4, equal_nan=True)
        if strides:
            assert [x.stride() for x in got[0]] == [x.stride() for x in eager[0]]


def test_a_masked_exponential_after_subtracting_the_maximum():
    def f(a):
        z = a @ a.T / 0.01
        z = z - z.max(1, keepdim=True).values.detach()
        return ((z.exp() * (1 - torch.eye(6))).sum(1) + 1e-12).log().mean()

    check(f, lambda: [F.normalize(normal(6, 8)).requires_grad_()])


def test_a_side_made_under_no_grad_gets_no_gradient():
    def f(x, y):
        with torch.no_grad():
            g = x.sigmoid()
        return g * y

    check(f, lambda: [normal(6, 8, grad=True), normal(6, 8, grad=True)])


def test_a_side_that_is_only_compared_gets_no_gradient():
    check(
        lambda x, y: y.relu() * (x > 0), lambda: [normal(6, 8, grad=True), normal(6, 8, grad=True)]
    )


def test_last_box_with_mark_dynamic():
    check(lambda a: iou(a[-1], a), lambda: [dynamic(boxes(7))])


def test_a_changing_index_does_not_recompile():
    makes = [lambda i=i: [boxes(20), i] for i in range(12)]
    check(lambda a, i: iou(a[i], a[i + 1 :]), *makes, fullgraph=True)


def test_cat_with_mark_dynamic():
    check(lambda a, b: iou(torch.cat([a, b])[0], b), lambda: [dynamic(boxes(7)), boxes(5)])


def test_mean_of_three_with_mark_dynamic():
    check(lambda a, b: iou(a.mean(0, keepdim=True), b), lambda: [dynamic(boxes(3)), boxes(6)])


def test_gate_halves_with_mark_dynamic():
    check(lambda x: F.silu(x[:, :4]) * x[:, 4:8], lambda: [dynamic(normal(4, 8), 1)])


def test_last_of_a_selection():
    def f(a, mask):
        kept = a[mask]
        torch._check(len(kept) > 0)
        return iou(kept[-1], kept)

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        check(f, lambda: [boxes(7), torch.arange(7) > 2], fullgraph=True)


def test_write_inside_checkpoint():
    def f(a, b):
        z = a @ b.T
        other = checkpoint(lambda b: b.mul_(2) + 1, b, use_reentrant=False)
        return z.logsumexp(1), other

    check(f, lambda: [normal(6, 8), normal(6, 8)])


@pytest.mark.skipif(torch.__version__ < "2.14", reason="cond may not write to its operands")
def test_write_inside_cond():
    def f(a, b):
        with torch.no_grad():
            z = a @ b.T
            other = torch.cond(a.sum() > -99, lambda b: b.mul_(2) + 1, lambda b: b + 1, (b,))
            return z.logsumexp(1), other

    check(f, lambda: [normal(6, 8), normal(6, 8)])


def test_a_column_of_an_operand_that_is_written_later():
    def f(p, a, b):
        z = torch.cat([p, a @ b.T], 1)
        total, first = z.logsumexp(1), z[:, 0]
        p.zero_()
        return total - first

    check(f, lambda: [normal(6, 1), normal(6, 8), normal(6, 8)])


def test_an_output_does_not_alias_an_input():
    def f(p, a, b):
        z = torch.cat([p, a @ b.T], 1)
        return z.logsumexp(1), z[:, 0]

    check(
        f,
        lambda: [normal(6, 1), normal(6, 8), normal(6, 8)],
        after=lambda results: results[1].add_(1),
    )


def test_two_maxima_are_two_tensors():
    def f(a, b):
        m = iou(a[:, None], b[None])
        return m.amax(1), m.max(1).values

    check(f, lambda: [boxes(5), boxes(6)], after=lambda results: results[1].add_(1))


def test_two_logsumexps_are_two_tensors():
    def f(a, b):
        z = a @ b.T
        return z.logsumexp(1), z.logsumexp(1)

    check(f, lambda: [normal(6, 8), normal(6, 8)], after=lambda results: results[1].add_(1))


def test_a_later_detach_in_place_keeps_the_gradient():
    def f(x, y):
        h = x * 2
        g = h.sigmoid()
        h.detach_()
        return g * y

    check(f, lambda: [normal(6, 8, grad=True), normal(6, 8, grad=True)])


@pytest.mark.parametrize(
    "reshape", [lambda m: m.t_(), lambda m: m.transpose_(0, 1), lambda m: m.squeeze_(1)]
)
def test_a_reshape_in_place_that_autograd_does_not_see(reshape):
    def f(a, b):
        z = a @ b.T
        m = z.max(1, keepdim=True).values
        with torch.no_grad():
            reshape(m)
        return (z - m).log_softmax(1).gather(1, torch.tensor([[2], [0], [0], [1]]))

    check(f, lambda: [normal(4, 8, grad=True), normal(4, 8, grad=True)])


def test_labels_shaped_like_a_result():
    def f(a, b, y):
        z = a @ b.T
        best = z.argmax(1)
        return F.cross_entropy(z, torch.where(y > 2, y, torch.full_like(best, -100))), best

    check(f, lambda: [normal(6, 8), normal(9, 8), torch.arange(6)])


def test_empty_stored_block():
    def f(a, b, extra, y):
        return F.cross_entropy(torch.cat([a @ b.T, extra], 1), y)

    check(f, lambda: [normal(6, 8), normal(9, 8), normal(6, 0), torch.arange(6)])


def test_argmax_with_an_empty_product():
    def f(a, b, queue, y):
        z = torch.cat([a @ b.T, a @ queue.T], 1)
        return F.cross_entropy(z, y), z.argmax(1)

    check(f, lambda: [normal(6, 8), normal(9, 8), normal(0, 8), torch.arange(6)])


def test_comparison_with_a_number_in_bfloat16():
    check(
        lambda x, y: torch.where(x > 0.1, x, 0) * y,
        lambda: [torch.full((6, 8), n).bfloat16() for n in (0.1, 1)],
    )


def test_an_unread_piece_of_cat_gets_zeros():
    def f(a, scores, b):
        return iou(torch.cat([a, scores], 1)[:, :4], b).sum()

    check(f, lambda: [boxes(5).requires_grad_(), normal(5, 1, grad=True), boxes(5)])


@pytest.mark.parametrize(
    "detached",
    [
        lambda z: z.detach().logsumexp(1),
        lambda z: z.logsumexp(1).detach(),
        lambda z: (2 * z.logsumexp(1) > 3).float(),
    ],
)
def test_an_unread_block_gets_zeros(detached):
    def f(p, a, b):
        z = torch.cat([p, a @ b.T], 1)
        return detached(z) - z[:, 0]

    check(f, lambda: [normal(6, 1, grad=True), normal(6, 8, grad=True), normal(6, 8, grad=True)])


def test_sum_of_exponentials_with_every_column_masked():
    def f(a, b, mask):
        return ((a @ b.T + mask).exp().sum(1) + 1).log()

    check(f, lambda: [normal(6, 8, grad=True), normal(6, 8), torch.full((6,), -torch.inf)])


def test_the_second_row_of_an_arange_does_not_count_from_zero():
    def f(a, b):
        i = torch.arange(12).view(2, 6)
        return (a @ b.T).masked_fill(i[0][:, None] == i[1], -1e9).logsumexp(1)

    check(f, lambda: [normal(6, 8), normal(6, 8)])


def test_full_max_shares_its_gradient_among_ties():
    def f(a, b):
        z = (a * b).sum(-1)
        return z.logsumexp(0), z.max()

    check(f, lambda: [normal(8), torch.ones(4, 8, requires_grad=True)])


def test_sum_in_an_integer_dtype():
    def f(a, b):
        z = a @ b.T
        return z.logsumexp(1), z.sum(1, dtype=torch.long)

    check(f, lambda: [normal(6, 8), normal(9, 8)])


def test_integer_operands():
    def f(a, b):
        return (a[:, None] * b).sum(-1, dtype=torch.float32).logsumexp(1)

    check(f, lambda: [torch.randint(0, 3, (6, 8)), torch.randint(0, 3, (9, 8))])


def test_sum_over_a_dimension_of_one():
    def f(a, b):
        e = (a @ b.T)[..., None].exp()
        return (e / e.sum(2, keepdim=True)).sum(1)

    check(f, lambda: [normal(6, 8), normal(6, 8)])


def test_gate_written_into_a_slice():
    def f(x, y):
        v = x.clone()[:, :4]
        return v.sigmoid_().mul_(y)

    check(f, lambda: [normal(6, 8), normal(6, 4)], strides=True)
