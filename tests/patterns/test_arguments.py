"""Rare arguments of the ops that the matchers read. Replaced or not, each gives eager's result."""

import pytest
import torch
import torch.nn.functional as F

from fused_backend._cli.programs import iou

from support import assert_agrees, assert_replaced, boxes, randn

ROWS, COLUMNS = 6, 150


def each(cases):
    return pytest.mark.parametrize("program", cases.values(), ids=cases)


def operands(grad=False):
    return randn(ROWS, 8, grad=grad), randn(COLUMNS, 8, grad=grad)


def labels():
    return torch.arange(ROWS) * 3


def ones_in_bytes():
    return torch.ones(ROWS, COLUMNS, dtype=torch.uint8)


def count(mask, dtype):
    return mask.sum(1, keepdim=True, dtype=dtype)


@each(
    {
        "a count as bool": lambda z: z * count(z > 0, torch.bool),
        "a count that wraps": lambda z: z * count(z > -9, torch.int8) / 99,
        "a stack as integers": lambda z: torch.stack([z, 2 * z]).sum(0, dtype=torch.int64) / 2,
        "a stack as bool": lambda z: z * torch.stack([z > 0, z > 1]).sum(0, dtype=torch.bool),
        "a stack in 16 bits": lambda z: torch.stack([z, z]).mean(0, dtype=torch.bfloat16).float(),
        "rows before a None": lambda z: torch.ops.aten.index(z, [labels() // 3 % 4, None]),
        "a fill that wraps": lambda z: z * torch.full([COLUMNS], -1, dtype=torch.uint8) / 99,
        "a cast that wraps": lambda z: z * torch.full([COLUMNS], 2**32 + 2).int().long(),
        "a scatter that wraps": lambda z: z * ones_in_bytes().scatter(1, labels()[:, None], -3),
        "a diagonal that wraps": lambda z: z * ones_in_bytes().fill_diagonal_(-3),
        "any of no dimension": lambda z: z * (z > 0).any(dim=()),
    }
)
def test_logits(program):
    assert_agrees(lambda a, b: program(a @ b.T).logsumexp(1), *operands())


@pytest.mark.parametrize("is_soft", [False, True])
@pytest.mark.parametrize("is_weighed", [False, True])
def test_a_negative_label_smoothing(is_soft, is_weighed):
    def program(a, b, chances, weight):
        target, weight = chances if is_soft else labels(), weight if is_weighed else None
        return F.cross_entropy(a @ b.T, target, weight, label_smoothing=-0.5)

    assert_agrees(program, *operands(), torch.rand(ROWS, COLUMNS), torch.rand(COLUMNS))


@pytest.mark.parametrize("smoothing", [0, 0.2])
def test_class_weights_are_trained_under_soft_labels(smoothing, device):
    def program(a, b, chances, weight):
        return F.cross_entropy(a @ b.T, chances, weight, label_smoothing=smoothing)

    tensors = *operands(True), torch.rand(ROWS, COLUMNS), torch.rand(COLUMNS, requires_grad=True)
    on_device = (x.detach().to(device).requires_grad_(x.requires_grad) for x in tensors)
    assert_replaced("contrastive", program, *on_device)


def test_a_product_with_an_alpha_of_zero_has_no_nan():
    (a, b), bias = operands(), randn(COLUMNS, grad=False)
    a[2, 1] = torch.nan
    assert_agrees(lambda a, b, c: torch.addmm(c, a, b.T, alpha=0).logsumexp(1), a, b, bias)


def first_is_right(logits, **options):
    return F.cross_entropy(logits, torch.zeros(ROWS, dtype=torch.long), **options)


def joined(own, others):
    return torch.cat([own, others], 1)


def two_temperatures():
    return joined(torch.full((ROWS, 1), 3.0), torch.full((ROWS, COLUMNS), 7.0))


@each(
    {
        "smoothing": lambda *x: first_is_right(joined(*x), label_smoothing=0.3),
        "sum": lambda *x: first_is_right(joined(*x), reduction="sum"),
        "all ignored": lambda *x: first_is_right(joined(*x), ignore_index=0),
        "other labels": lambda *x: F.cross_entropy(joined(*x), torch.ones(ROWS, dtype=torch.long)),
        "soft zeros": lambda *x: F.cross_entropy(joined(*x), torch.zeros(ROWS, COLUMNS + 1)),
        "two temperatures": lambda *x: first_is_right(joined(*x) * two_temperatures()),
        "one positive for all": lambda own, z: first_is_right(joined(own[:1].expand(ROWS, 1), z)),
        "less one positive": lambda own, z: (
            joined(own, z).logsumexp(1) - own[0].expand(ROWS)
        ).mean(),
    }
)
def test_a_whole_infonce(program):
    def loss(queries, negatives, positives):
        queries, negatives, positives = map(F.normalize, (queries, negatives, positives))
        return program((queries * positives).sum(1, keepdim=True), queries @ negatives.T)

    assert_agrees(loss, *operands(), randn(ROWS, 8, grad=False))


@each(
    {
        "a sum as bool": lambda overlap, sides: overlap * (sides > 0).sum(-1, dtype=torch.bool),
        "a product as bool": lambda overlap, sides: overlap * sides.prod(-1, dtype=torch.bool),
        "a product in 16 bits": lambda overlap, sides: overlap * sides.prod(-1, dtype=torch.half),
        "a complex number": lambda overlap, _: (overlap == 0j).any(1),
        "any of no dimension": lambda overlap, _: (overlap > 0.1).any(dim=()),
    }
)
def test_boxes(program):
    def overlaps(a, b):
        sides = a[:, None, 2:].minimum(b[:, 2:]) - a[:, None, :2].maximum(b[:, :2])
        return program(iou(a[:, None], b), sides.clamp(min=0))

    assert_agrees(overlaps, boxes(7), boxes(9))


@each(
    {
        "a difference that wraps": lambda a, b: ((a.byte() - b.byte()) ** 2.0).sum(-1),
        "any of no dimension": lambda a, b: ((a != b).sum(-1) < 15).any(dim=()),
    }
)
def test_codes(program):
    assert_agrees(program, torch.rand(5, 1, 32) > 0.5, torch.rand(9, 32) > 0.5)


@each(
    {
        "a padding of no side": lambda x, w, _: F.conv2d(F.pad(x, ()), w, None, 3, (0, 1)),
        "a tensor for eps": lambda x, w, v: F.batch_norm(
            F.conv2d(x, w), v, v, eps=torch.tensor(0.25)
        ).relu(),
        "a weight that is no vector": lambda x, _, v: F.batch_norm(
            x, None, None, v[:, None, None], training=True
        ).relu(),
    }
)
def test_images(program):
    assert_agrees(program, torch.randn(2, 4, 12, 12), torch.randn(4, 4, 3, 3), torch.rand(4))


def test_an_adapter_whose_factor_comes_first():
    def layer(x, gate, up, lora_a, lora_b):
        adapted = x @ gate.T + torch.mul(2.0, x @ lora_a.T @ lora_b.T)
        return F.silu(adapted) * (x @ up.T)

    shapes = (6, 16), (32, 16), (32, 16), (4, 16), (32, 4)
    assert_replaced("gated", layer, *(randn(*shape) for shape in shapes))
