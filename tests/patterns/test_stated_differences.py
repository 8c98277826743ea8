"""Rewrites just inside what docs/numerics.md says they need, and what they give beyond it.

Where a tensor that requires grad is huge here, test_gradient_order.py has the same for a mask.
"""

import torch
import torch.nn.functional as F

from support import assert_replaced, compiled_outcome, outcome, randn, replaced

INF = torch.inf


def operands(device):
    return randn(6, 4, device=device), randn(9, 4, device=device)


def fused(program, *args):
    """The `outcome` of the compiled program, whose loss must have been replaced."""
    found, _, report = compiled_outcome(program, *args)
    assert "contrastive" in replaced(report)
    return found


def test_rows_that_are_not_selected_keep_their_other_gradients_under_an_infinite_factor(device):
    def program(a, b, factor):
        z = a @ b.T
        return (z * factor)[:2].logsumexp(1).sum() + z.tanh().sum()

    a, b = operands(device)
    factor = torch.tensor(3.0, device=device)
    assert_replaced("contrastive", program, a, b, factor)

    beyond = a, b, factor * INF
    loss, of_a, of_b, *_ = fused(program, *beyond)
    assert outcome(program, beyond)[0][1].isnan().all()
    assert not any(x.isfinite().any() for x in (loss, of_a[:2], of_b))
    _, without_the_selection, *_ = outcome(lambda a, b: (a @ b.T).tanh().sum(), (a, b))[0]
    torch.testing.assert_close(of_a[2:], without_the_selection[2:])


def test_two_equal_terms_add_their_upstream_gradients_before_an_infinite_derivative(device):
    def program(a, b, target):
        z = a @ b.T
        return F.mse_loss(z, target) - 0.25 * F.mse_loss(z, target)

    a, b, target = *operands(device), randn(6, 9, device=device)
    assert_replaced("contrastive", program, a, b, target)

    target.data[2, 3] = INF
    ours, eagers = fused(program, a, b, target)[3], outcome(program, (a, b, target))[0][3]
    assert eagers[2, 3].isnan()
    eagers[2, 3] = INF
    torch.testing.assert_close(ours, eagers)


def test_two_ops_each_multiply_their_part_of_a_gradient_by_an_infinite_derivative(device):
    def program(a, b, bias, scale):
        z = (a @ b.T + bias) * scale
        return z.logsumexp(1).sum() + z.amax(0).sum()

    a, b, bias, scale = *operands(device), randn(9, device=device), randn(9, device=device)
    scale.data.abs_()
    assert_replaced("contrastive", program, a, b, bias, scale)

    bias.data[3] = -INF
    ours, eagers = fused(program, a, b, bias, scale), outcome(program, (a, b, bias, scale))[0]
    assert ours[4][3].isnan() and eagers[4][3] == -INF
    eagers[4][3] = torch.nan
    torch.testing.assert_close(ours, eagers, equal_nan=True)


def test_two_ops_each_multiply_their_part_by_an_infinite_factor_that_is_frozen(device):
    def program(a, b, factor):
        z = a @ b.T * factor
        return z.sum() + z.max(0).values.sum()

    a, b, factor = *operands(device), torch.tensor(3.0, device=device)
    a.data.abs_()
    assert_replaced("contrastive", program, a, b, factor)

    beyond = a, b, factor * INF
    ours, eagers = fused(program, *beyond), outcome(program, beyond)[0]
    assert ours[2].isnan().all() and (eagers[2] == INF).all()
    assert not any(x.isfinite().any() for x in (*ours[:3], *eagers[:3]))


def test_huge_gradients_that_cancel_in_one_op_leave_those_of_another(device):
    def by_columns(a, b, bias):
        return (a @ b.T + bias).logsumexp(0).sum()

    def program(a, b, bias):
        z = a @ b.T
        biased = z + bias
        return biased.logsumexp(0).sum() + F.mse_loss(biased, z)

    a, b, bias = *operands(device), randn(6, 1, device=device)
    assert_replaced("contrastive", program, a, b, bias)

    bias.data[1] = -1e15  # The squared error does not depend on a or b, whatever the bias is.
    exact = outcome(by_columns, (a, b, bias))[0]
    torch.testing.assert_close(fused(program, a, b, bias)[1:3], exact[1:3])
