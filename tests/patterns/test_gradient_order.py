"""Programs whose result, under a huge mask, depends on the order in which things are added."""

import pytest
import torch
import torch.nn.functional as F

from support import assert_left_alone, assert_replaced, randn

M, N, D = 6, 9, 4
INF, LOWEST = torch.inf, torch.finfo(torch.float32).min


def operands(device):
    return randn(M, D, device=device), randn(N, D, device=device)


def banning_a_column(fill, device):
    mask = torch.zeros(N, device=device)
    mask[3] = fill
    return mask


def by_rows(z):
    return z.logsumexp(1).sum() + z.amax(1).sum()


def both_ways(z):
    return z.logsumexp(1).sum() + z.amax(0).sum()


def entropy(z, dim):
    log_p = z.log_softmax(dim)
    return -(log_p.exp() * log_p).sum()


MASKINGS = {
    "added": lambda z, mask: z + mask,
    "filled": lambda z, mask: z.masked_fill(mask < 0, -INF),
}


@pytest.mark.parametrize("masked", MASKINGS.values(), ids=MASKINGS)
class TestALearnedScaleAndAnInfiniteMask:
    def arguments(self, device):
        scale = randn(N, device=device)
        scale.data.abs_()
        return *operands(device), scale, banning_a_column(-INF, device)

    def test_two_ops_that_would_both_scale_masked_logits_are_declined(self, masked, device):
        def program(a, b, scale, mask):
            return both_ways(masked(a @ b.T, mask) * scale)

        reason = "computed in parts"
        assert_left_alone("contrastive", reason, program, *self.arguments(device))

    def test_so_are_the_passes_over_blocks_of_one_softmax(self, masked, device):
        def program(a, b, scale, mask):
            z = torch.cat([a @ b[:5].T, a @ b[5:].T], 1)
            return (masked(z, mask) * scale).log_softmax(1).sum()

        assert_left_alone("contrastive", "computed in parts", program, *self.arguments(device))

    def test_so_are_logits_that_the_program_also_needs(self, masked, device):
        def program(a, b, scale, mask):
            z = masked(a @ b.T, mask) * scale
            return z.logsumexp(1).sum() + z.cumsum(0).sum()

        reason = "their gradient, in two parts"
        assert_left_alone("contrastive", reason, program, *self.arguments(device))

    def test_one_op_is_taken(self, masked, device):
        def program(a, b, scale, mask):
            return by_rows(masked(a @ b.T, mask) * scale)

        assert_replaced("contrastive", program, *self.arguments(device))

    def test_a_second_op_without_a_gradient_is_taken(self, masked, device):
        def program(a, b, scale, mask):
            z = masked(a @ b.T, mask) * scale
            return by_rows(z), z.argmax(0), z.detach().sum(0)

        assert_replaced("contrastive", program, *self.arguments(device))

    def test_two_ops_are_taken_if_the_scale_comes_first(self, masked, device):
        def program(a, b, scale, mask):
            return both_ways(masked(a @ b.T * scale, mask))

        assert_replaced("contrastive", program, *self.arguments(device))

    def test_two_ops_are_taken_if_the_scale_is_frozen(self, masked, device):
        def program(a, b, scale, mask):
            return both_ways(masked(a @ b.T, mask) * scale.detach())

        assert_replaced("contrastive", program, *self.arguments(device))


def test_entropies_of_masked_rows_and_columns_share_no_steep_step(device):
    def program(a, b, mask):
        z = a @ b.T + mask
        return entropy(z, 1) + entropy(z, 0)

    mask = torch.eye(M, N, device=device) * -1e9
    assert_replaced("contrastive", program, *operands(device), mask)


def test_huge_gradients_that_would_cancel_beside_another_ops_are_declined(device):
    def program(a, b, mask):
        z = (a @ b.T).tanh()
        return (z + mask).logsumexp(0).sum() + F.mse_loss(z + mask, z)

    arguments = *operands(device), banning_a_column(-1e15, device)
    assert_left_alone("contrastive", "computed in parts", program, *arguments)


def test_so_are_those_beside_the_transposed_product_in_one_op(device):
    def program(a, b, mask):
        z = a @ b[:M].T
        masked = z + mask
        return (masked - z).square().sum() + masked.logsumexp(0).sum()

    arguments = *operands(device), torch.tensor(-1e30, device=device)
    assert_left_alone("contrastive", "computed in parts", program, *arguments)


def test_a_squared_error_from_a_teacher_beside_another_op_is_taken(device):
    def program(a, b, teacher):
        z = a @ b.T
        return z.logsumexp(0).sum() + z.logsumexp(1).sum() + F.mse_loss(z, teacher)

    teacher = randn(M, N, grad=False, device=device)
    teacher[2, 3] = -INF
    assert_replaced("contrastive", program, *operands(device), teacher)


def test_a_steep_term_that_is_computed_twice_is_declined(device):
    def program(a, b, mask):
        z = a @ b.T + mask
        return z.square().mean() - 0.25 * z.square().mean()

    arguments = *operands(device), banning_a_column(-INF, device)
    assert_left_alone("contrastive", "computes one term twice", program, *arguments)


INDEXINGS = {"rows": lambda z, index: z[index], "columns": lambda z, index: z[:, index]}


@pytest.mark.parametrize("indexed", INDEXINGS.values(), ids=INDEXINGS)
class TestAFactorBeforeAnIndex:
    def arguments(self, factor, device):
        return *operands(device), factor.to(device), torch.tensor([0, 2, 2], device=device)

    def program(self, indexed):
        def program(a, b, factor, index):
            z = a @ b.T
            return indexed(z * factor, index).logsumexp(1).sum() + z.tanh().sum()

        return program

    def test_one_that_may_be_a_mask_is_declined(self, indexed, device):
        arguments = self.arguments(torch.tensor(-INF), device)
        assert_left_alone("contrastive", "repeat or drop", self.program(indexed), *arguments)

    def test_a_learned_one_is_taken(self, indexed, device):
        a, b, factor, index = self.arguments(torch.tensor(3.0), device)
        assert_replaced("contrastive", self.program(indexed), a, b, factor.requires_grad_(), index)

    def test_any_is_taken_without_gradients(self, indexed, device):
        arguments = (x.detach() for x in self.arguments(torch.tensor(-INF), device))
        assert_replaced("contrastive", self.program(indexed), *arguments)


def test_a_mask_absorbs_the_logits_before_a_second_one_cancels_it(device):
    def program(a, b, mask, labels):
        return F.cross_entropy(a @ b.T + mask - mask, labels)

    labels = torch.arange(M, device=device)
    arguments = *operands(device), banning_a_column(LOWEST, device), labels
    assert_replaced("contrastive", program, *arguments)
