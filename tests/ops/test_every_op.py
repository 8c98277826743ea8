"""What every op must stand: odd layouts and sizes, streams, threads, CUDA graphs and long runs."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F

from fused_backend import ops
from fused_backend._cli import demo
from fused_backend.ops.boxes.public import TOPK
from fused_backend.ops.contrastive import kernels, partition
from fused_backend.ops.conv import (
    BATCH_NORM,
    BATCH_STATISTICS,
    BLURRED_FORMULA,
    FILTER_SEQUENCES,
    NORMED_LAYER,
)
from fused_backend.ops.gated import GATED_MLP, stream
from fused_backend.ops.pairs import REDUCE_PAIRS
from fused_backend.ops.plan import Pass
from fused_backend.ops.search import SEARCH_PAIRS

from support import (
    ALWAYS,
    assert_near,
    assert_same,
    in_another_layout,
    misaligned,
    needs_gpu_memory,
    outcome,
)

BF16 = torch.bfloat16
AREA = "clamp_min(minimum(x0[2], x1[2]) - maximum(x0[0], x1[0]), 0) * x1[3] / (x0[3] * x0[3] + 1)"


def area(a, b):
    return (
        (a[..., 2].minimum(b[..., 2]) - a[..., 0].maximum(b[..., 0])).clamp_min(0)
        * b[..., 3]
        / (a[..., 3] * a[..., 3] + 1)
    )


def differences(a, b):
    return torch.cat([(rows[:, None] != b).sum(-1) for rows in a.split(2048)])


def labels(a, b):
    return torch.arange(len(a), device=a.device) % len(b)


def wide(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


class Case(NamedTuple):
    op: Callable
    plain: Callable
    row: tuple
    b: tuple
    dtype: torch.dtype = torch.float32
    trained: bool = True
    needs_rows: bool = False

    def arguments(self, rows, device):
        if self.dtype.is_floating_point:
            tensors = [
                torch.randn(shape, dtype=self.dtype, device=device).mul_(0.5)
                for shape in ((rows, *self.row), self.b)
            ]
            return [tensor.requires_grad_(self.trained) for tensor in tensors]
        return [
            torch.randint(2, shape, dtype=self.dtype, device=device)
            for shape in ((rows, *self.row), self.b)
        ]

    def step(self, a, b):
        results = torch.utils._pytree.tree_leaves(self.op(a, b))
        grads = (
            torch.autograd.grad(results[0].sum(), (a, b), allow_unused=True)
            if results[0].requires_grad
            else ()
        )
        return [x.detach() for x in (*results, *grads) if x is not None]


def losses(dtype, width, outlier=None):
    """An `outlier` multiplies a feature of `a`, and divides that of `b`."""

    def op(a, b):
        if outlier:
            factors = torch.ones_like(b[0]).masked_fill(
                torch.arange(width, device=b.device) == 3, outlier
            )
            a, b = a * factors, b / factors
        return ops.similarity_cross_entropy(a, b, labels(a, b), reduction="none")[0]

    return Case(
        op,
        lambda a, b: F.cross_entropy(wide(a @ b.T), labels(a, b), reduction="none"),
        (width,), (64, width), dtype,
    )  # fmt: skip


def mean_loss(dtype):
    def most_labels(a, b):
        return labels(a, b).where(labels(a, b) % 3 != 1, -100)

    return Case(
        lambda a, b: ops.similarity_cross_entropy(a, b, most_labels(a, b))[0],
        lambda a, b: F.cross_entropy(wide(a @ b.T), most_labels(a, b)),
        (264,), (70, 264), dtype,
    )  # fmt: skip


def any_formula(dtype, width, is_total=False):
    """It has a vector for the rows, and one for the columns."""
    rows = "z = tanh(x2) * x3 + x4; rows = row_finite_max(x0, z) + log(row_exp_sum(x0, z, 1))"
    formula = f"{rows}; results({'total(rows)' if is_total else 'rows'})"

    def plain(a, b):
        losses = (wide(a @ b.T).tanh() * a[:, :1] + b[:, 0]).logsumexp(1)
        return losses.sum() if is_total else losses

    return Case(
        lambda a, b: REDUCE_PAIRS([a, b, a[:, 0], b[:, 0]], "zrc", formula, False)[0],
        plain, (width,), (70, width), dtype,
    )  # fmt: skip


def conv(row, weight, groups=1, dtype=BF16):
    return Case(
        lambda a, b: ops.conv2d(a, b, None, 1, 1, 1, groups),
        lambda a, b: F.conv2d(a, b, None, 1, 1, 1, groups),
        row,
        weight,
        dtype,
    )


def symmetric(a, b):
    z, pairs = wide(a @ (a * b).flip(0).T), torch.arange(len(a), device=a.device)
    return F.cross_entropy(z, pairs) + F.cross_entropy(z.T, pairs)


def infonce(a, b):
    own = F.cosine_similarity(a, a.flip(0))
    others = F.normalize(a) @ F.normalize(b).T
    return (torch.cat([own[:, None], others], 1).logsumexp(1) - own).mean()


def normalised_conv(a, b):
    mean, variance = b[:, 0, 0, 0], b[:, 0, 1, 1].exp()
    return torch.ops.fused.conv2d(a, b, groups=8, mean=mean, variance=variance, eps=0.1)


def conv_and_norm(a, b):
    return F.batch_norm(F.conv2d(a, b, groups=8), b[:, 0, 0, 0], b[:, 0, 1, 1].exp(), eps=0.1)


def causal_filter(a, b):
    return F.silu(F.conv1d(F.pad(a, (2, 0)), b[:, None], groups=8))


def blurred_square(a, b):
    taps = b.detach()
    found = BLURRED_FORMULA(
        [a], False, taps, taps, [1] * 4, "results(blurred(x0 * x0))", None, False
    )
    return found * b[0, 0]


def square_and_blur(a, b):
    window = (b[:, None, :, None] * b[:, None, None]).detach()
    return F.conv2d(a * a, window, padding=1, groups=len(b)) * b[0, 0]


def normed(pooling):
    def plain(a, b):
        found = F.silu(F.batch_norm(a, None, None, b, None, True))
        return F.max_pool2d(found, 3, 2, 1) if pooling else found

    def op(a, b):
        return BATCH_NORM(a, BATCH_STATISTICS(a), b, None, 1e-5, "silu(x0)", pooling)

    return Case(op, plain, (8, 6, 6), (8,), needs_rows=True)


def normed_layer(a, b):
    norm = BATCH_STATISTICS(a), None, None, 1e-5, "silu(x0)"
    return NORMED_LAYER(a, b, None, *norm, [1, 1], [1, 1], [1, 1], True)[0]


def norm_and_depthwise(a, b):
    return F.conv2d(F.silu(F.batch_norm(a, None, None, training=True)), b, padding=1, groups=8)


LAYER = Case(
    lambda a, b: ops.gated_linear(a, b[:64], b[64:], "silu(x0) * x1"),
    lambda a, b: F.silu(a @ b[:64].T) * (a @ b[64:].T),
    (64,), (128, 64), BF16,
)  # fmt: skip
SYMMETRIC = Case(
    lambda a, b: ops.symmetric_cross_entropy(a, (a * b).flip(0))[0], symmetric, (192,), (1, 192)
)
# Each row of the first result follows from that row of `a`, and from `b`.
BY_ROWS = {
    "streamed loss": losses(BF16, 64),
    "blocked loss": losses(torch.float32, 192),
    "streamed loss with an outlier": losses(torch.float32, 96, outlier=2.0**40),
    "blocked loss with an outlier": losses(torch.float32, 192, outlier=2.0**40),
    "streamed formula": any_formula(BF16, 64),
    "streamed formula in float32": any_formula(torch.float32, 96),
    "formula in blocks": any_formula(BF16, 264),
    "formula in blocks of float32": any_formula(torch.float32, 264),
    "top 3": Case(lambda a, b: ops.similarity_topk(a, b, 3)[0], lambda a, b: (a @ b.T).topk(3)[0], (64,), (70, 64)),
    "best of segments": Case(lambda a, b: SEARCH_PAIRS([a, b], "z", "results(x2)", 7, True, True, True)[0], lambda a, b: (a @ b.T).unflatten(1, (7, 10)).max(2)[0], (64,), (70, 64)),
    "tied best of segments": Case(lambda a, b: SEARCH_PAIRS([a, b], "z", "results(x2)", 7, True, True, False, True)[2][..., 0], lambda a, b: (a @ b.T).unflatten(1, (7, 10)).amax(2), (64,), (70, 64)),
    "gate": Case(lambda a, b: ops.split_gate(a, "silu(x0) * x1"), lambda a, b: F.silu(a[:, :32]) * a[:, 32:], (64,), (1, 1), BF16),
    "gated layer": LAYER._replace(trained=False),
    "trained gated layer": LAYER,
    "trained gated MLP": Case(lambda a, b: GATED_MLP(a, b, None, "silu(x0) * x1", *[None] * 7, b[:64] / 8, None, None, 0)[0], lambda a, b: LAYER.plain(a, b) @ (b[:64].T / 8), (64,), (128, 64), BF16),
    "box rows": Case(lambda a, b: ops.box_overlap([a, b], AREA), area, (4,), (1, 4)),
    "box pairs": Case(lambda a, b: ops.box_overlap([a[:, None], b], AREA), lambda a, b: area(a[:, None], b), (4,), (260, 4)),
    "best boxes": Case(lambda a, b: ops.box_best([a[:, None], b], AREA, "max", "none")[0], lambda a, b: area(a[:, None], b).amax(1), (4,), (16, 4), trained=False),
    "top 3 boxes": Case(lambda a, b: TOPK([a[:, None], b], AREA, [], 3, True, torch.float32)[0], lambda a, b: area(a[:, None], b).topk(3)[0], (4,), (70, 4), trained=False),
    "hamming rows": Case(ops.hamming_distance, lambda a, b: (a != b).sum(-1), (64,), (1, 64), torch.uint8),
    "hamming matrix": Case(lambda a, b: ops.hamming_distance(a[:, None], b), differences, (256,), (256, 256), torch.uint8),
    "hamming nearest": Case(lambda a, b: ops.hamming_nearest(a, b)[1], lambda a, b: differences(a, b).argmin(1), (128,), (64, 128), torch.bool),
    "hamming packed": Case(lambda a, b: ops.hamming_nearest(a, b, packed=True)[1], lambda a, b: sum(differences(a >> x & 1, b >> x & 1) for x in range(8)).argmin(1), (30,), (64, 30), torch.uint8),
    "hamming top 3": Case(lambda a, b: ops.hamming_topk(a, b, 3)[0], lambda a, b: differences(a, b).topk(3, largest=False)[0], (128,), (64, 128), torch.bool),
    "narrow conv": conv((3, 8, 8), (8, 3, 3, 3)),
    "depthwise conv": conv((8, 6, 6), (8, 1, 3, 3), groups=8),
    "grouped conv": conv((4, 4, 4), (4, 2, 3, 3), groups=2, dtype=torch.float32),
    "filter over time": Case(lambda a, b: FILTER_SEQUENCES([a], b, None, None, "x0", "silu(x0)", 2, 12, True, []), causal_filter, (8, 12), (8, 3), BF16),
    "planar filter over time": Case(lambda a, b: FILTER_SEQUENCES([a], b, None, None, "x0", "silu(x0)", 2, 12, False, []), causal_filter, (8, 12), (8, 3)),
    "blurred map": Case(blurred_square, square_and_blur, (2, 9, 40), (2, 3)),
    "normalised conv": Case(normalised_conv, conv_and_norm, (8, 6, 6), (8, 1, 3, 3), trained=False),
}  # fmt: skip
CASES = BY_ROWS | {
    "mean loss in bfloat16": mean_loss(BF16),
    "mean loss in float16": mean_loss(torch.float16),
    "mean loss in float32": mean_loss(torch.float32),
    "total of a formula": any_formula(torch.float32, 192, is_total=True),
    "batch norm": normed([]),
    "pooled batch norm": normed([3, 3, 2, 2, 1, 1]),
    "depthwise between norms": Case(normed_layer, norm_and_depthwise, (8, 6, 6), (8, 1, 3, 3), needs_rows=True),
    "symmetric loss": SYMMETRIC,
    "first_block loss": SYMMETRIC._replace(row=(648,), b=(1, 648), dtype=BF16),
    "infonce": Case(lambda a, b: ops.infonce(a, a.flip(0), b, 1), infonce, (64,), (64, 64), trained=False),
}  # fmt: skip
by_rows = pytest.mark.parametrize("case", BY_ROWS, indirect=True)
trained = pytest.mark.parametrize(
    "case",
    [name for name, x in CASES.items() if x.trained and "hamming" not in name],
    indirect=True,
)
LAYOUTS = {
    "misaligned": misaligned,
    "expanded": lambda x: x[:1].expand_as(x),
    "transposed": lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
}


def filled_with_ones(shape, strides, dtype):
    """Every bit is set, so what is read before it is written is a NaN."""
    made = torch.empty_strided(shape, strides, dtype=dtype, device="cuda")
    torch.empty(0, dtype=torch.uint8, device="cuda").set_(made.untyped_storage()).fill_(255)
    return made


@pytest.fixture(params=CASES)
def case(request):
    return CASES[request.param]


@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(case, layout, device):
    def laid_out(program):
        return lambda *args: program(*map(LAYOUTS[layout], args))

    assert_same(laid_out(case.op), laid_out(case.plain), *case.arguments(70, device))


@trained
@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize("in_forward", [False, True])
def test_saved_tensors_that_come_back_in_another_layout(case, in_forward, device, monkeypatch):
    if not in_forward:
        monkeypatch.setattr(kernels, "forms_gradients_in_forward", lambda *_: False)

    def under_hooks(*args):
        with torch.autograd.graph.saved_tensors_hooks(in_another_layout, lambda x: x):
            return case.op(*args)

    assert_same(under_hooks, case.plain, *case.arguments(70, device))


@pytest.mark.parametrize(
    ("op", "device"),
    [
        (lambda x: ops.similarity_topk(x, x, 2)[0], "cpu"),
        (lambda x: ops.similarity_logsumexp(x, x)[0], "meta"),  # like CUDA, it runs no reference
        (lambda x: ops.conv2d(x[None, None], x[None, None]), "meta"),
    ],
)
def test_a_lost_tangent_is_an_error_and_not_zero(op, device):
    x = torch.ones(4, 8, device=device)
    with pytest.raises(NotImplementedError, match="does not support forward-mode"):
        torch.func.jvp(op, (x,), (x,))


@trained
def test_a_second_derivative_is_an_error_and_not_zero(case, device, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(
            kernels, "forms_gradients_in_forward", lambda _, wanted, __: wanted.reduced
        )
    a, b = case.arguments(3, device)
    (grad,) = torch.autograd.grad(case.op(a, b.detach()).sum(), a, create_graph=True)
    with pytest.raises(RuntimeError, match="double backward"):
        torch.autograd.grad(grad.square().sum() + a.sum(), a)


@pytest.mark.parametrize(
    "case", [name for name, x in CASES.items() if not x.needs_rows], indirect=True
)
def test_no_rows(case, device):
    assert_same(case.op, case.plain, *case.arguments(0, device))


@pytest.mark.gpu
@pytest.mark.usefixtures("either_path")
class TestOnGpu:
    def test_odd_sizes(self, case):
        for rows in (1, 301):
            assert_same(case.op, case.plain, *case.arguments(rows, "cuda"))

    def test_the_op_alone(self, case, monkeypatch, matmul_settings):
        """What scripts/sanitize runs: racecheck faults on cuBLAS, which the plain programs use."""
        monkeypatch.setattr(partition, "_WORTH_ROUNDING", 0)
        monkeypatch.setattr(kernels, "_WORTH_SORTING", 0)
        for rows, precision in ((1, "ieee"), (301, "ieee"), (301, "tf32")):
            matmul_settings.fp32_precision = precision
            assert all(x.isfinite().all() for x in case.step(*case.arguments(rows, "cuda")))

    @by_rows
    def test_more_rows_than_a_grid_dimension_holds(self, case):
        assert_same(case.op, case.plain, *case.arguments(66000, "cuda"))

    @by_rows
    def test_more_than_two_billion_elements(self, case):
        """The first and last rows, and their gradients, are held against a small call."""
        needs_gpu_memory(50)
        sample = case.arguments(1, "cuda")
        rows = (2**31 // max(sample[0].numel(), case.step(*sample)[0].numel()) // 256 + 2) * 256
        a, b = case.arguments(rows, "cuda")
        got = [torch.cat([x[:128], x[-128:]]) for x in case.step(a, b) if len(x) == rows]
        ends = torch.cat([a[:128], a[-128:]]).detach().requires_grad_(a.requires_grad)
        del a
        torch.cuda.empty_cache()
        plain = case._replace(op=case.plain)
        exact = [
            x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x
            for x in (ends, b)
        ]
        assert_near(got, plain.step(ends, b)[: len(got)], plain.step(*exact)[: len(got)])

    def test_a_side_stream(self, case):
        a, b = case.arguments(500, "cuda")
        wanted, late = case.step(a, b), torch.zeros_like(a).requires_grad_(a.requires_grad)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(20_000_000)  # a launch on another stream would run ahead of the copy
            late.detach().copy_(a)
            got = case.step(late, b.detach().requires_grad_(b.requires_grad))
        torch.cuda.synchronize()
        torch.testing.assert_close(got, wanted, rtol=0, atol=0)

    def test_new_threads_at_once(self, case):
        """A new thread has no CUDA context, and the launches release the GIL."""
        calls = [case.arguments(rows, "cuda") for rows in (300, 300, 500, 500) * 5]
        wanted = [case.step(*arguments) for arguments in calls]
        with ThreadPoolExecutor(4) as pool:
            got = [*pool.map(lambda arguments: case.step(*arguments), calls)]
        torch.testing.assert_close(got, wanted, rtol=0, atol=0)

    def test_a_cuda_graph_on_changed_inputs(self, case):
        static, graph = case.arguments(500, "cuda"), torch.cuda.CUDAGraph()
        case.step(*case.arguments(500, "cuda"))
        with torch.cuda.graph(graph):
            got = case.step(*static)
        for _ in range(2):
            changed = case.arguments(500, "cuda")
            for target, source in zip(static, changed, strict=True):
                target.detach().copy_(source)
            graph.replay()
            torch.testing.assert_close(got, case.step(*changed), rtol=0, atol=0)

    def test_no_host_sync_and_the_same_bits_every_time(self, case, monkeypatch):
        monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        arguments = case.arguments(5000, "cuda")
        torch.use_deterministic_algorithms(True)  # under which torch fills new tensors
        monkeypatch.setattr("fused_backend.ops.plan.program.empty_strided_cuda", filled_with_ones)
        torch.cuda.set_sync_debug_mode("error")
        try:
            runs = [case.step(*arguments) for _ in range(4)]
        finally:
            torch.cuda.set_sync_debug_mode("default")
            torch.use_deterministic_algorithms(False)
        torch.testing.assert_close(runs[1:], runs[:1] * 3, rtol=0, atol=0)


@pytest.mark.gpu
def test_memory_does_not_grow(case):
    arguments = case.arguments(100, "cuda")
    case.step(*arguments)
    before = torch.cuda.memory_allocated()
    for _ in range(1000):
        case.step(*arguments)
    # A leak takes 512 bytes or more a step. Autograd's thread may still hold the last step.
    assert torch.cuda.memory_allocated() - before < 999 * 512


@pytest.mark.gpu
def test_ops_run_on_their_tensors_device(case):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    with torch.cuda.device(0):
        assert_same(case.op, case.plain, *case.arguments(70, "cuda:1"))


@pytest.mark.gpu
def test_a_failed_launch_raises():
    def steps(plan, _, x):
        too_many_blocks = dict(dims=1, size=[256 * (2**31 + 1), 1, 1, 1], stride=[[2, 0, 0, 0]] * 3)
        tensors = dict(out=x, first=x, second=x, constants=None)
        kernel = stream.kernel("silu(x0) * x1", BF16, BF16, BF16)
        plan.launch(kernel, "forward", **tensors, layout=too_many_blocks)

    with pytest.raises(RuntimeError, match=r"forward in gated/gate\.cu failed: invalid"):
        Pass(lambda _: (), steps)(torch.ones(1, device="cuda"))


@pytest.mark.gpu
def test_inductors_cuda_graphs_on_changed_inputs():
    def all_five(*inputs):
        return [program(*args).sum() for (program, _), args in zip(drawn, inputs, strict=True)]

    drawn = list(demo.programs_and_inputs(on_gpu=False))
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    compiled = torch.compile(
        all_five, backend="fused", options=ALWAYS | {"triton.cudagraphs": True}
    )
    for step in range(4):
        inputs = [
            [
                x.detach().roll(step * (1 + n), 0).cuda().requires_grad_(x.requires_grad)
                for n, x in enumerate(args)
            ]
            for _, args in drawn
        ]
        torch.compiler.cudagraph_mark_step_begin()
        got = [x.clone() for x in outcome(compiled, inputs)[0]]
        assert_near(got, outcome(all_five, inputs)[0], outcome(all_five, inputs, wide=True)[0])
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
