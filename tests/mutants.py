"""Seeded mutants of each family's programs, with their arguments, for the fuzzer.

All sizes are alike, so that a mutant with a swapped axis or operand still runs. A program takes the
tensors a, b and c, a vector `mask` with one extreme entry, and a Python number `changing`.
"""

import ast
import random

import torch

N = 4
EPS = " + 0.125"  # large enough for its place to show
MATRICES, IMAGES = [(N, N)] * 3, [(N, N, N, N), (N, N, 3, 3), (N,)]
AREAS = (
    "u = (a[..., 2] - a[..., 0]) * (a[..., 3] - a[..., 1]); v = (b[..., 2:] - b[..., :2]).prod(-1)"
)
OVERLAP = f"lo = torch.max(a[..., :2], b[..., :2]); hi = torch.min(a[..., 2:], b[..., 2:]); s = (hi - lo).clamp(min=0); i = s[..., 0] * s[..., 1]; {AREAS}; r = i / (u + v - i + 0.125)"

# Each returns `out`.
PROGRAMS = {
    "contrastive": (MATRICES, [
        "p = (a * b).sum(1, keepdim=True); n = a @ c.T; z = torch.cat([p, n], 1) / 0.5; l = z.logsumexp(1); out = (l - z[:, 0]).mean()",
        "q = F.normalize(a, dim=1); k = F.normalize(c, dim=1); p = F.cosine_similarity(a, b, dim=1) / 0.5; n = q @ k.T / 0.5; z = torch.cat([p[:, None], n], 1); out = (z.logsumexp(1) - p).mean()",
        "t = c[0, 0].exp(); z = t * a @ b.T; y = torch.arange(4); w = z.T; out = F.cross_entropy(z, y) + F.cross_entropy(w, y)",
        "z = a @ a.T / 0.5; m = torch.eye(4, dtype=torch.bool); w = z.masked_fill(m, -torch.inf); y = torch.arange(4).roll(1); out = F.cross_entropy(w, y)",
        "z = a @ b.T; m = 1 - torch.eye(4); e = torch.exp(z / 2); d = (e * m).sum(1); p = z.diagonal(); out = (d + 0.125).log() - p",
        "w = c[0]; z = F.linear(a, b, w); t = torch.tanh(z / 2) * 2; y = torch.tensor([1, 0, -100, 3]); out = F.cross_entropy(t, y, label_smoothing=0.125), t.argmax(1)",
        "z = torch.einsum('id,jd->ij', a, b); m = z.max(1, keepdim=True).values; s = z - m; l = s - s.exp().sum(1, keepdim=True).log(); y = torch.tensor([[2], [0], [0], [1]]); out = l.gather(1, y)",
        "z = F.cosine_similarity(a[:, None], b[None], dim=-1); l = z.log_softmax(1); y = torch.arange(4); out = F.nll_loss(l, y, reduction='sum')",
        "z = a @ b.T; s = z + mask[:, None]; y = torch.tensor([1, 0, 2, 3]); out = F.cross_entropy(s, y, reduction='none'), s.argmax(1)",
        "z = a @ b.T; h = c + mask[:, None]; w = torch.cat([z, h], 1) / 0.5; y = torch.arange(4); out = F.cross_entropy(w, y)",
        "z = a @ b.T + mask; w = torch.cat([c[:, :1], z], 1); l = -w.log_softmax(1); out = l[:, 0], w.logsumexp(1)",
        "u = a / a.abs().max(); v = b / 0.5; z = u @ v.T; y = torch.tensor([1, 0, -100, 3]); out = F.cross_entropy(z, y, c[0].detach().abs(), reduction='none')",
    ]),
    "gated": (MATRICES, [
        "g, v = a.chunk(2, 1); h = F.silu(g); out = h * v",
        "g = a @ b; v = a @ c; h = g * torch.sigmoid(g * 2); out = h * (v + 0.125)",
        "g = a[:, :2]; v = a[:, 2:]; h = g.clamp(min=0); k = h * h; out = v * k",
        "x = a + b; out = F.glu(x, 1)",
        "g = a @ b.T; v = a @ c.T; h = F.silu(g) * v; out = a + F.linear(h, b, c[0])",
        "w = torch.cat([b, c]); p = F.linear(a, w); g, v = p.chunk(2, 1); h = F.gelu(g) * v; out = h @ c",
        "t = a @ c[:2].T; s = t @ b[:, :2].T; g = a @ b + s * 2; v = a @ c; h = g.relu() * v; out = h @ b, h @ c[:, :2]",
    ]),
    "boxes": (MATRICES, [
        f"{OVERLAP}; out = (1 - r).mean()",
        f"{OVERLAP}; w = c[:, 0]; out = (r * w - (hi - lo).square().sum(-1)).sum()",
        f"a = a[:, None]; b = b[None]; {OVERLAP}; out = r",
        f"a = a[:, None]; {OVERLAP}; out = r.max(0), r.amax(1)",
        f"a = a.detach()[:, None]; b = b.detach(); {OVERLAP}; t = r == r.amax(1, keepdim=True); out = t.any(0), r.argmax(0)",
        f"a = a.detach()[:, None]; b = b.detach(); {OVERLAP}; t = r.triu(1); w = r * c[0].detach(); out = t.max(0), w.argsort(dim=1, stable=True)[:, :2]",
    ]),
    "hamming": (MATRICES, [
        "x = a.round(); y = b.round(); d = x != y; out = d.sum(1).float()",
        "x = a > 0; y = b > 0; d = x[:, None] ^ y[None]; n = d.sum(-1); out = n.min(1)",
        "x = a.long(); y = b.long(); e = x[:, None] == y; n = 4 - e.sum(2); out = n, (n <= 2).sum(1)",
        "x = a.round().detach(); y = b.round().detach(); n = torch.cdist(x, y, p=0); out = n.topk(2, 1, largest=False).values",
        "x = a > 0; y = b > 0; v = (c > -1)[:, None] & (b < 1); d = x[:, None] ^ y; out = (d & v).sum(-1) / v.sum(-1)",
        "x = (a * 9).long().byte(); y = (b * 9).long().byte(); v = x[:, None] ^ y; v = v - (v >> 1 & 85); v = (v & 51) + (v >> 2 & 51); n = (v + (v >> 4) & 15).sum(-1); out = n.argsort(dim=1, stable=True)[:, :2]",
    ]),
    "conv": (IMAGES, [
        "y = F.conv2d(a, b, c, 1, 1); out = F.relu(y)",
        "p = F.pad(a, (1, 1, 1, 1), mode='reflect'); y = F.conv2d(p, b); s = c[:, None, None]; z = y + s; out = F.silu(z)",
        "w = b[:, :1]; y = F.conv2d(a, w, None, 1, 1, groups=4); m = c.detach(); z = F.batch_norm(y, m, m.exp(), c, c); out = z.clamp(0, 2)",
        "y = F.conv2d(a, b); z = y + c[:, None, None]; out = z * mask[:, None, None]",
        "m = c.detach() + 1; v = m.exp(); y = F.batch_norm(a, m, v, c, c, True, 0.25); h = F.silu(y); p = F.max_pool2d(h, 3, 2, 1); out = p, m, v",
        "y = F.batch_norm(a, None, None, c, None, True); h = y.relu_(); z = F.conv2d(h, b[:, :1], None, 1, 1, groups=4); m = mask.clamp(-1, 1); v = m.abs(); n = F.batch_norm(z, m, v, None, c, True); out = n.tanh(), v",
        "g = b[0, 0, 0].detach(); w = torch.outer(g, g.exp()).expand(4, 1, 3, 3); x = a.sin(); s = a * x; m = F.conv2d(a, w, None, 1, 1, groups=4); q = F.conv2d(s, w, None, 1, 1, groups=4); r = q / (m * m + 1); out = r.mean()",
        "w = b[:, :1, :1].detach(); j = torch.cat([a, a * a]); p = F.pad(j, (1, 1, 1, 1), mode='replicate'); h = F.conv2d(p, w, groups=4); k = F.conv2d(h, w.transpose(2, 3), groups=4); m, q = k.split(4); r = q - m * m; out = r.sum((2, 3))",
        "x = a[0].transpose(1, 2); y = F.conv1d(x, b[:, :1, 0], c, 1, 2, groups=4); s = y[..., 0:4]; h = F.silu(s); out = h.transpose(1, 2).contiguous()",
        "u, v, g, _ = a.unbind(1); x = u * v; p = F.pad(x, (2, 0)); y = F.conv1d(p, b[:, :1, 1], groups=4); h = y.exp() + 0.125; out = g * h",
        "x = F.glu(a.flatten(1, 2)[:, :8], 1); y = F.conv1d(x, b[:, :1, 2], None, 1, 1, groups=4); h = y * y.sigmoid(); out = F.conv1d(h, b[:, 1:2, 0], c, groups=4)",
    ]),
}  # fmt: skip

TWINS = {
    "min": "max",
    "max": "min",
    "amax": "amin",
    "argmax": "argmin",
    "sum": "mean",
    "mean": "sum",
    "exp": "sin",
    "silu": "gelu",
}
WRAPPERS = ["{}.detach()", "{}.half().float()", "{}.double().float()", "{}.clone()", "{}.transpose(0, -1)", "{}.transpose(0, -1).contiguous().transpose(0, -1)", "{}.flip(0)", "({} + 0.125)", "({} * -2)", "{}.reshape({}.shape[::-1])", "{}[:1]"]  # fmt: skip
EXTREME_WRAPPERS = ["({} + mask)", "({} - mask[:, None])", "({} + mask[1])", "({} * mask[1])", "({} * changing)", "({} / changing)", "{}.clamp(max=changing)", "{}.clamp(-changing, changing)"]  # fmt: skip
EXTREMES = [-torch.inf, -torch.inf, -1e9, -1e30, torch.finfo(torch.float32).min, 1e9, torch.inf, torch.nan, -1e4]  # fmt: skip
FACTORIES = ("torch.arange", "torch.eye", "torch.tensor")
GRAD_MODES = ["no_grad", "no_grad", "inference_mode"]
# A label that is written out of range through `.data` makes eager's backward corrupt the heap.
WRITES = ["{}.mul_(2)", "{}.relu_()", "{}[0] = 1", "{}.transpose(0, -1)[1].add_(1)", "{}.detach().add_(0.5)", "{}.copy_({})", "{} /= 4", "{}.transpose_(0, -1)", "{0}.data.mul_(2 if {0}.is_floating_point() else 0)", "{}.register_hook(lambda grad: grad * 2)"]  # fmt: skip


class _Changing:
    """As the value of a constant, it is printed as that name."""

    def __repr__(self):
        return "changing"


def _names(statements):
    stored = (
        n.id
        for s in statements
        for n in ast.walk(s)
        if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)
    )
    return ["a", "b", "c", *stored]


def _edit_expression(draw, statement, names):
    """Swaps an axis, an operand or a function, or wraps a tensor."""
    nodes = list(ast.walk(statement))
    draw.shuffle(nodes)
    kind = draw.choice(["axis", "operands", "twin", "name", "wrap", "wrap", "extreme", "number"])
    for node in nodes:
        is_tensor = (
            isinstance(node, ast.Name) and node.id in names and isinstance(node.ctx, ast.Load)
        )
        if kind == "axis" and isinstance(node, ast.Constant) and type(node.value) is int:
            node.value = draw.choice([0, 1, 2])
        elif kind == "operands" and isinstance(node, ast.BinOp):
            node.left, node.right = node.right, node.left
        elif kind == "twin" and isinstance(node, ast.Attribute) and node.attr in TWINS:
            node.attr = TWINS[node.attr]
        elif kind == "name" and is_tensor:
            node.id = draw.choice(names)
        elif kind == "wrap" and is_tensor:
            node.id = draw.choice(WRAPPERS).replace("{}", node.id)  # unparse prints it as it is
        elif kind == "extreme" and is_tensor:
            node.id = draw.choice(EXTREME_WRAPPERS).replace("{}", node.id)
        elif kind == "number" and isinstance(node, ast.Constant) and node.value in (0.5, 0.125):
            node.value = _Changing()
        else:
            continue
        return


def _move_eps(draw, body):
    """From where the program adds it to any tensor that is read there."""
    at = next(i for i, statement in enumerate(body) if EPS in ast.unparse(statement))
    (body[at],) = ast.parse(ast.unparse(body[at]).replace(EPS, "", 1)).body
    names = _names(body[:at])
    read = [n for n in ast.walk(body[at].value) if isinstance(n, ast.Name) and n.id in names]
    target = draw.choice(read)
    target.id = f"({target.id}{EPS})"


def _plant_outlier(draw, tensor):
    """A row, a feature, an element or the whole tensor, far from the rest."""
    at = draw.choice([1, (..., 2), (0,) * tensor.ndim, ...])
    tensor[at] *= draw.choice([1e6, 1e12, 1e-12])


def mutant(seed):
    """The family, the source of a program, and its tensors."""
    draw = random.Random(seed)
    family = draw.choice([*PROGRAMS, "contrastive", "contrastive", "boxes"])
    shapes, texts = PROGRAMS[family]
    text = draw.choice(texts)
    body, results = ast.parse(text).body, ["out"]
    if EPS in text and draw.random() < 0.25:
        _move_eps(draw, body)
    for _ in range(draw.choice([1, 1, 2, 2, 3])):
        at, kind = draw.randrange(len(body)), draw.random()
        names = _names(body[:at])
        if kind < 0.55:
            _edit_expression(draw, body[at], names)
        elif kind < 0.8:
            names = _names(body[: at + 1])
            write = draw.choice(WRITES).format(draw.choice(names[-4:] + names), draw.choice(names))
            body.insert(
                at + 1,
                ast.parse(draw.choice(["{}", "{}", "with torch.no_grad(): {}"]).format(write)).body[
                    0
                ],
            )
        elif kind < 0.9:
            results.append(draw.choice(_names(body)))
        else:
            mode = ast.parse(f"torch.{draw.choice(GRAD_MODES)}()").body[0].value
            body[at] = ast.With([ast.withitem(mode)], [body[at]], lineno=0)
    for node in ast.walk(ast.Module(body)):
        if isinstance(node, ast.Call) and ast.unparse(node.func) in FACTORIES:
            node.keywords.append(ast.keyword("device", ast.Name("DEVICE")))
    lines = "\n".join(map(ast.unparse, body)).splitlines()
    source = "\n    ".join(
        ["def program(a, b, c, mask, changing):", *lines, f"return {', '.join(results)}"]
    )
    generator, trains = torch.Generator().manual_seed(seed), draw.random() < 0.7
    args = [torch.randn(shape, generator=generator) for shape in shapes]
    if family == "boxes":
        args = [x.abs().cumsum(1) for x in args]
    if draw.random() < 0.2:
        _plant_outlier(draw, draw.choice(args))
    args = [x.requires_grad_(trains and draw.random() < 0.8) for x in args]
    if shapes is MATRICES and draw.random() < 0.15:
        args[1] = args[0]
    mask = torch.randn(N, generator=generator)
    mask[draw.choice([1, 1, slice(1, None), slice(None)])] = draw.choice(EXTREMES)
    return family, source, [*args, mask]
