"""Seeded programs that compose random formulas and reductions over products, for the fuzzer.

In the templates, z is the latest matrix of M rows and N columns, `{m}` any such matrix, `{x}` anything
that broadcasts against one, `{test}` a mask, and `{r}` a column of M numbers.
"""

import random
import re
from typing import NamedTuple

import torch

from mutants import EXTREMES

PRODUCTS = [
    "a @ b.T", "a @ b.T", "F.linear(a, b, column)", "torch.einsum('id,jd->ij', a, b)", "(b @ a.T).T",
    "a @ b.T / 0.5", "(scale * a) @ b.T", "(a[:, None] * b).sum(-1)", "(a[None] @ b.T)[0]",
    "torch.cat([a @ b[:2].T, a @ b[2:].T], 1)", "torch.cat([given[:, :1], a @ b[1:].T], 1)",
    "torch.cat([a[:1] @ b.T, a[1:] @ b.T * 2])", "(torch.cat([a, a]) @ b.T)[1 : M + 1]",
]  # fmt: skip
SECOND_PRODUCTS = [
    "c @ d.T",
    "(c @ d.T).detach()",
    "(c @ d.T / 2).log_softmax(1)",
    "a @ b.flip(0).T",
]
STEPS = [
    "z.tanh()", "z.sigmoid()", "z.square()", "F.softplus(z)", "z.relu()", "z.abs()", "-z", "z.sin()",
    "(z / 4).exp()", "F.logsigmoid(z)", "z.clamp(-1, 0.75)", "(z.square() + 1).log()", "F.gelu(z)",
    "z.log_softmax(1)", "z.log_softmax(1)", "z.softmax(1)", "z.softmax(0)", "3 * (z / 3).tanh()",
    "z + {x}", "z - {x}", "{x} - z", "z * {x}", "z * {x}", "z / ({x}.abs() + 0.5)", "z.maximum({x})",
    "z * changing", "z / changing", "z * 2", "z + 1.5", "z.softmax(1) * {m}", "z - z.detach() / 2",
    "z.masked_fill({test}, -1e9)", "z.masked_fill({test}, -torch.inf)", "z.masked_fill({test}, 0.5)",
    "z * {test}", "z - 0.25 * {test}", "torch.where({test}, z, {x})", "torch.where({test}, {m} * 2, z)",
    "z.scatter(1, labels[:, None], {r} * 0.5)", "z - z.amax(1, keepdim=True).detach()",
    "z - z.max(1, keepdim=True).values", "z - z.logsumexp(1, keepdim=True)", "z.triu(1)",
    "z.roll(1, 1)", "z[:, torch.arange(N).flip(0)]", "z[labels % M]", "torch.logaddexp(z, {m})",
    "F.kl_div(z.log_softmax(1), {m}.log_softmax(1), reduction='none', log_target=True)",
    "F.binary_cross_entropy_with_logits(z, {test}.expand(M, N).to(z.dtype), reduction='none')",
    "F.mse_loss(z, {m}, reduction='none')", "F.huber_loss({m}, z, reduction='none', delta=0.5)",
]  # fmt: skip
EXTREME_STEPS = ["z + mask", "z + mask[1]", "z * mask[1]", "z - mask[labels][:, None]"]
OTHERS = ["scale", "column", "column.detach()", "given", "{r}", "{r}", "{m}", "torch.arange(N)"]
TESTS = [
    "torch.eye(M, N, dtype=torch.bool)", "(~torch.eye(M, N, dtype=torch.bool))", "(ids % 3 == 0)",
    "(labels[:, None] == ids)", "(labels[:, None] == torch.arange(N))", "F.one_hot(labels, N).bool()",
    "(torch.arange(M)[:, None] < torch.arange(N))", "({m} > {r} + 0.125)", "({m} > 0.3)",
    "(labels[:, None] - 2 == torch.arange(N))", "(labels[:, None] > 1)",
]  # fmt: skip
# Each gives a number for each row.
BY_ROWS = [
    "z.sum(1)", "z.mean(1)", "z.logsumexp(1)", "z.logsumexp(1)", "z.max(1).values", "z.amax(1)",
    "z.min(1).values", "(z.softmax(1) * {m}).sum(1)", "z.gather(1, labels[:, None])[:, 0]", "z[:, 1]",
    "z[torch.arange(M), labels]", "F.cross_entropy(z, labels, reduction='none')", "z.exp().sum(1)",
    "F.cross_entropy(z, ignored, reduction='none')", "(z * {test}).sum(1)", "(z > {r} + 0.125).sum(1) * 0.5",
    "F.cross_entropy(z, {m}.softmax(1), reduction='none')", "z.gather(1, several).sum(1)",
]  # fmt: skip
OTHER_ENDS = [
    "z.argmax(1)", "z.argmin(0)", "z.logsumexp(0)", "z.sum(0)", "z.max(0).values", "z.diagonal()",
    "z.gather(1, several)", "z.detach().amax()", "(z > 0.3).any(1)", "{r}", "{r}", "{r}.detach().mean()",
]  # fmt: skip
TOTALS = [
    "z.sum()", "z.mean()", "{r}.mean()", "{r}.square().sum()", "({r} * row).sum()",
    "F.cross_entropy(z, labels)", "F.cross_entropy(z, ignored)", "F.cross_entropy(z.T, ids % M)",
    "F.cross_entropy(z, ignored, column.detach().abs(), label_smoothing=0.125)",
    "F.nll_loss(z, ignored, reduction='sum')", "F.cross_entropy(z, {m}.detach().softmax(1))",
    "F.mse_loss(z, {m})", "F.smooth_l1_loss({m}, z, reduction='sum')", "F.l1_loss(z, given)",
    "F.binary_cross_entropy_with_logits(z, given.sigmoid(), row.detach(), pos_weight=ids + 0.5)",
]  # fmt: skip
SIZES = [(5, 5), (5, 5), (4, 7), (7, 4), (3, 300), (37, 9)]
LARGE_SIZES = [(256, 256), (261, 261), (130, 517), (515, 129), (70, 2100)]
LARGE_WIDTHS = [(64, 64), (72, 40), (136, 19), (320, 128)]
NAMES = "a, b, c, d, given, row, column, scale, mask, labels, ignored, ids, several"


class Vocabulary(NamedTuple):
    steps: list[str] = STEPS
    tests: list[str] = TESTS
    by_rows: list[str] = BY_ROWS
    other_ends: list[str] = OTHER_ENDS
    totals: list[str] = TOTALS
    products: list[str] = PRODUCTS
    second_products: list[str] = SECOND_PRODUCTS
    has_ties: bool = False  # some operands are whole numbers, and some are sorted
    dtype: torch.dtype = torch.float32  # of the products' operands
    is_large: bool = False  # the matrices take several tiles, and the dot products several steps


ANY_FORMULA = Vocabulary()
# What the rules bring to the hand-written kernels, which few of the other programs reach.
SOFTMAXES = Vocabulary(
    steps=[
        "z.log_softmax(1)", "z - z.amax(1, keepdim=True).detach()", "z - z.max(1, keepdim=True).values",
        "z - z.logsumexp(1, keepdim=True)", "z - z.logsumexp(1, keepdim=True).detach()", "z / 0.5",
        "z * changing", "-z", "z * scale", "z + column", "z + mask", "z - {r}", "4 * z.sigmoid()",
        "z.sigmoid() * scale", "3 * (z / 3).tanh()", "z.masked_fill({test}, -torch.inf)",
        "z.masked_fill({test}, -1e9)", "z - 0.25 * {test}", "torch.where({test}, {r}, z)",
    ],
    tests=[
        "torch.eye(M, N, dtype=torch.bool)", "torch.eye(M, N, dtype=torch.bool)",
        "(labels[:, None] == torch.arange(N))", "F.one_hot(labels, N).bool()",
        "(labels[:, None] - 2 == torch.arange(N))", "(ignored[:, None] == torch.arange(N))",
    ],
    by_rows=[
        "z.logsumexp(1)", "z.logsumexp(1) - z.mean(1)", "z.log_softmax(1).sum(1)", "z.exp().sum(1)",
        "(z.exp() * ~{test}).sum(1)", "(z.exp() * {test}).sum(1) / z.exp().sum(1)",
        "(z.log_softmax(1) * {test}).sum(1)", "(z.softmax(1) * {test}).sum(1)",
        "(z.log_softmax(1) * (0.75 * {test} + 0.125)).sum(1)", "z.logsumexp(1) + (z * ~{test}).sum(1)",
        "z.log_softmax(1).where({test}, 0).sum(1)", "z.softmax(1).max(1).values",
        "z.log_softmax(1).max(1).values", "z.log_softmax(1).gather(1, labels[:, None])[:, 0]",
        "F.cross_entropy(z, ignored, reduction='none')", "F.nll_loss(z.softmax(1), ignored, reduction='none')",
    ],
    other_ends=["{r}", "{r}", "{r}", "z.argmax(1)", "z.softmax(1).argmax(1)", "z.gather(1, labels[:, None])"],
    totals=[
        "{r}.mean()", "({r} * row).sum()", "F.cross_entropy(z, labels)", "z.mean()",
        "F.cross_entropy(z, ignored, label_smoothing=0.125)", "F.nll_loss(z, ignored, reduction='sum')",
        "F.cross_entropy(z, {test}.to(z.dtype))",
    ],
)  # fmt: skip
# Eager's `topk` may give any of several equal entries its gradient, so only stable sorts are trained.
SEARCHES = Vocabulary(
    steps=[x for x in STEPS if not re.search(r"softmax|max\(|logsumexp", x)],
    other_ends=[
        "z.topk(3).values.detach()", "z.detach().topk(2, 0, largest=False).values", "{r}",
        "z.sort(stable=True).values[:, :3]", "z.argsort(stable=True, descending=True)[:, 1:4]",
        "z.sort(dim=0, stable=True, descending=True).values[:2]", "z.argsort(stable=True)[:, 0]",
        "z.detach().sort().values[:, -2:]", "z.reshape(M, 3, -1).max(2).values",
        "z.reshape(M, 3, -1).argmin(2)", "z.T.reshape(N, 2, -1).min(-1).values",
        "z.detach().reshape(M, 3, -1).amax(2)", "z.reshape(M, 3, -1).amax(2)",
        "z.T.reshape(N, 2, -1).amin(-1)", "z.max(1).values",
        "z.amax(1)", "z.amin(0)", "z.softmax(1).reshape(M, 3, -1).max(2).values",
        "z.log_softmax(1).sort(stable=True, descending=True).values[:, :2]",
        "z.softmax(1).reshape(M, 3, -1).amax(2)", "torch.cat([z, -z], 1).reshape(M, 2, -1).amin(2)",
        "z[~torch.eye(M, N, dtype=torch.bool)].view(M, -1).argsort(stable=True)[:, :2]",
    ],
    totals=["z.sort(stable=True, descending=True).values[:, :2].mean()", "{r}.mean()"],
    products=[*PRODUCTS, *["-torch.cdist(a, b + 7, compute_mode='use_mm_for_euclid_dist') / 8"] * 3],
    has_ties=True,
)  # fmt: skip


def in_16_bits(dtype):
    """Formulas in float32 of 16-bit products, as after a model's `logits.float()`."""
    products = [x for x in PRODUCTS if not re.search("column|scale", x)]  # Those are float32.
    first, second = (
        [f"({x}).to(given.dtype)" for x in group if "softmax" not in x]
        for group in (products, SECOND_PRODUCTS)
    )
    return Vocabulary(products=first, second_products=second, dtype=dtype)


class _Program:
    def __init__(self, draw, vocabulary):
        self.draw, self.lines, self.matrices, self.rows = draw, [], ["given"], ["row"]
        self.vocabulary = vocabulary

    def filled(self, templates):
        choices = {
            "m": self.matrices,
            "r": self.rows[-3:],
            "x": OTHERS,
            "test": self.vocabulary.tests,
        }
        return re.sub(
            r"\{(\w+)\}", lambda x: self.filled(choices[x[1]]), self.draw.choice(templates)
        )

    def assign(self, text):
        self.lines.append(f"v{len(self.lines)} = {text}")
        return f"v{len(self.lines) - 1}"

    def matrix(self, templates):
        self.matrices.append(self.assign(f"z = {self.filled(templates)}"))

    def reduce(self):
        self.rows.append(self.assign(f"({self.filled(self.vocabulary.by_rows)})[:, None]"))

    def end(self):
        if self.draw.random() < 0.5:
            return self.assign(self.filled(self.vocabulary.other_ends))
        terms = [self.filled(self.vocabulary.totals) for _ in range(self.draw.choice([1, 1, 2, 3]))]
        return self.assign(" - 0.25 * ".join(terms))


def formula(seed, vocabulary=ANY_FORMULA):
    """The source of a program, and its tensors."""
    draw = random.Random(f"formula {seed}")
    program = _Program(draw, vocabulary)
    if draw.random() < 0.3:
        program.matrix(vocabulary.second_products)
    program.matrix(vocabulary.products)
    for _ in range(draw.choice([0, 1, 1, 2, 2, 3, 4, 5])):
        if draw.random() < 0.25:
            program.reduce()
        program.matrix(EXTREME_STEPS if draw.random() < 0.06 else vocabulary.steps)
    program.reduce()
    ends = [program.end() for _ in range(draw.choice([1, 1, 2]))]
    if draw.random() < 0.2:
        at = draw.randrange(len(program.lines))
        program.lines[at] = f"with torch.no_grad(): {program.lines[at]}"
    lines = [f"def program({NAMES}, changing):", "M, N = len(a), len(b)", *program.lines]
    source = "\n    ".join([*lines, f"return {', '.join(ends)}"])
    source = re.sub(r"(torch\.(arange|eye)\([^)]*)", r"\1, device=DEVICE", source)
    return source, _tensors(draw, vocabulary)


def with_moderate_masks(seed):
    """The same program, with no mask beyond 30. It tells if a difference needs an extreme mask."""
    source, tensors = formula(seed)
    tensors[NAMES.split(", ").index("mask")].nan_to_num_().clamp_(-30, 30)
    return re.sub(r"-torch\.inf|-1e9", "-30.0", source), tensors


def _tensors(draw, vocabulary):
    m, n = draw.choice(LARGE_SIZES if vocabulary.is_large else SIZES)
    first, second = draw.choice(LARGE_WIDTHS) if vocabulary.is_large else (3, 2)
    generator, trains = torch.Generator().manual_seed(draw.getrandbits(32)), draw.random() < 0.8
    shapes = [(m, first), (n, first), (m, second), (n, second), (m, n), (m, 1), (n,), (), (n,)]
    *floats, mask = (torch.randn(shape, generator=generator) for shape in shapes)
    mask[draw.choice([1, 1, slice(1, None), slice(None)])] = draw.choice(EXTREMES)
    labels, ids, several = (torch.randint(n, x, generator=generator) for x in [(m,), (n,), (m, 3)])
    ignored = labels.masked_fill(torch.arange(m) % 3 == 1, -100)
    if vocabulary.has_ties and draw.random() < 0.4:
        floats[:2] = (x.round() for x in floats[:2])
    if vocabulary.has_ties and draw.random() < 0.3:
        floats[1] = floats[1].sort(0, descending=draw.random() < 0.5).values
    if vocabulary.is_large:  # The scores stay as large as those of three terms.
        floats[:4] = (x * (3 / x.shape[1]) ** 0.25 for x in floats[:4])
    if vocabulary.dtype != torch.float32 or vocabulary.is_large:
        # Their products are exact, so a comparison gives one answer, whether they are rounded or not.
        floats[:4] = ((x * 4).round().div(4).clamp(-2, 2).to(vocabulary.dtype) for x in floats[:4])
    floats = [x.requires_grad_(trains and draw.random() < 0.7) for x in floats]
    if m == n and draw.random() < 0.25:
        floats[1] = floats[0]
    return [*floats, mask, labels, ignored, ids, several]
