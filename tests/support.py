"""What the tests share: comparison with eager and float64, and views of rewritten graphs."""

import copy
import re
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import fused_backend
from fused_backend import _rewrite
from fused_backend._observers import listening
from fused_backend._options import Options
from fused_backend._rewrite import Rewrite
from fused_backend.patterns import families_except

FLOATS = [torch.float32, torch.float16, torch.bfloat16]
ALWAYS = {"fused.policy": "always"}
QUICK = ALWAYS | {"fused.downstream": "aot_eager"}


def randn(*shape, grad=True, dtype=torch.float32, device="cpu"):
    return torch.randn(shape).to(device, dtype).requires_grad_(grad)


def arange(x):
    return torch.arange(len(x), device=x.device)


def widened(x):
    """`x.float()`, but the float64 run of a program stays the exact one."""
    return x if x.dtype == torch.float64 else x.float()


def boxes(*shape, grad=False, device="cpu"):
    low = 20 * torch.rand(*shape, 2)
    return (
        torch.cat([low, low + 1 + 20 * torch.rand(*shape, 2)], -1).to(device).requires_grad_(grad)
    )


def misaligned(tensor):
    """The same values, one element into a storage."""
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)


def needs_gpu_memory(gigabytes):
    torch.cuda.empty_cache()  # or what an earlier test has freed would count as taken
    if torch.cuda.mem_get_info()[0] < gigabytes * 2**30:
        pytest.skip(f"needs {gigabytes} GB of GPU memory")


def _copies(args, wide):
    """A tensor that is passed twice stays one tensor, and strides and offsets are kept."""
    made = {}

    def duplicate(tensor):
        if id(tensor) not in made:
            plain = tensor.detach()
            plain = plain.double() if wide and plain.is_floating_point() else plain
            made[id(tensor)] = copy.deepcopy(plain).requires_grad_(tensor.requires_grad)
        return made[id(tensor)]

    return tree_map_only(Tensor, duplicate, args)


def outcome(program, args, *, wide=False, compiler=None):
    """The results, the gradients and the arguments after one call on copies of `args`."""
    args, weights = _copies(args, wide), []
    if isinstance(program, nn.Module):
        program = copy.deepcopy(program).double() if wide else copy.deepcopy(program)
        weights = [*program.parameters(), *program.buffers()]
    tensors = [x for x in tree_leaves(args) if isinstance(x, Tensor)] + weights
    results = [
        x for x in tree_leaves((compiler or (lambda f: f))(program)(*args)) if isinstance(x, Tensor)
    ]
    roots, trained = ([x for x in group if x.requires_grad] for group in (results, tensors))
    grads = []
    if roots and trained:
        random = torch.Generator().manual_seed(0)
        upstream = [torch.randint(4, 13, x.shape, generator=random).to(x) / 8 for x in roots]
        found = torch.autograd.grad(roots, trained, upstream, allow_unused=True)
        # No gradient is not a zero one: an optimizer skips the first, and decays the second.
        grads = [torch.empty(0, 0, 0, dtype=torch.bool) if x is None else x for x in found]
    return [x.detach() for x in (*results, *grads, *tensors)], results


def error(got, exact, least=1e-6):
    """Relative distance; infinite unless NaNs and infinities are in the same places.

    Norms below `least` count as that.
    """
    if (both := _gaps(got, exact)) is None:
        return float("inf")
    return float(both[0].norm() / both[1].norm().clamp(min=least))


def row_error(got, exact, least=1e-6):
    """The `error` of the worst row, which one norm over many rows hides.

    A row lies along the last dimension, or is one element of a vector. One below the median's size
    is judged against the median, since it may be what was left when larger terms cancelled.
    """
    if (both := _gaps(got, exact)) is None:
        return float("inf")
    gaps, sizes = ((x.norm(dim=-1) if x.ndim > 1 else x.abs()).flatten() for x in both)
    typical = float(sizes[sizes > 0].median()) if sizes.any() else 0
    return float((gaps / sizes.clamp(min=max(typical, least))).max()) if len(gaps) else 0.0


def _gaps(got, exact):
    """The differences and the exact values, with zeros where both have one NaN or infinity."""
    got, exact = got.double(), exact.double()
    finite = exact.isfinite()
    agree = torch.allclose(got[~finite], exact[~finite], equal_nan=True)
    if not agree or not got[finite].isfinite().all():
        return None
    return (got - exact).where(finite, 0), exact.where(finite, 0)


def assert_near(got, eager, exact):
    """As near to the float64 answer as eager is, within a factor of 3 or a few roundings."""
    assert len(got) == len(eager)
    for number, (ours, theirs, truth) in enumerate(zip(got, eager, exact, strict=True)):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), f"result {number}"
        if not ours.is_floating_point():
            assert torch.equal(ours, theirs) or torch.equal(ours, truth), f"result {number}"
            continue
        roundings = torch.finfo(ours.dtype).eps * (16 if ours.dtype == torch.float32 else 1)
        for measure in (error, row_error):
            bound = measure(theirs, truth)
            near_truth = bound < float("inf") and measure(ours, truth) <= 3 * bound + roundings
            assert near_truth or measure(ours, theirs) <= roundings, (
                f"result {number}: {measure.__name__} {measure(ours, truth):.1e}, eager's {bound:.1e}"
            )


def in_another_layout(tensor):
    """The same values as a hook may give them back: misaligned, by columns, and with gaps."""
    reverse = list(reversed(range(tensor.ndim)))
    room = tensor.new_empty(2 * tensor.numel() + 1)[1::2]
    return room.view(tensor.shape[::-1]).permute(reverse).copy_(tensor.detach())


def assert_same(op, program, *args):
    """An op, called eagerly, against the plain program that it stands for."""
    assert_near(
        outcome(op, args)[0], outcome(program, args)[0], outcome(program, args, wide=True)[0]
    )


def compiled_outcome(program, *args, options=QUICK, **compile_args):
    """Both parts of the `outcome` of the freshly compiled program, and the backend's report."""
    torch.compiler.reset()
    with listening() as report:
        got, results = outcome(
            program,
            args,
            compiler=lambda f: torch.compile(f, backend="fused", options=options, **compile_args),
        )
    return got, results, report


def assert_agrees(program, *args, **compile_args):
    """The compiled program against eager. Returns the report of what was replaced."""
    got, results, report = compiled_outcome(program, *args, **compile_args)
    eager, eager_results = outcome(program, args)
    assert_near(got, eager, outcome(program, args, wide=True)[0])
    for ours, theirs in zip(results, eager_results, strict=True):
        assert ours.requires_grad == theirs.requires_grad
        order = sorted(range(theirs.ndim), key=lambda dim: -theirs.stride(dim))
        if ours.numel() > 1 and theirs.permute(order).is_contiguous():
            assert ours.permute(order).is_contiguous()
    return report


def replaced(report):
    return [match.family for match in report.matches if match.replaced]


def assert_replaced(family, program, *args, **compile_args):
    report = assert_agrees(program, *args, fullgraph=True, **compile_args)
    assert family in replaced(report), str(report)
    return report


def assert_left_alone(family, reason, program, *args):
    """The family's rows all give this `reason`. With None, it has looked and made no row."""
    with mock.patch.object(_rewrite, "families_except", wraps=families_except) as asked:
        report = assert_agrees(program, *args)
    rows = [match for match in report.matches if match.family == family]
    assert asked.called and bool(rows) == bool(reason), str(report)
    assert all(not match.replaced and reason in match.reason for match in rows), str(report)


def rewritten(program, *args):
    """The code of the graph that is handed to Inductor."""
    graphs = []

    def backend(module, inputs):
        with Rewrite(Options("always")) as rewrite:
            rewrite.stage(module)
            rewrite.apply()
        graphs.append(module.code)
        return rewrite.around(module)

    torch.compiler.reset()
    torch.compile(program, backend=backend, fullgraph=True, dynamic=False)(*args)
    lines = [re.sub(r";  .*", "", line.strip()) for line in graphs[0].strip().splitlines()[1:]]
    text = "\n".join(line for line in lines if line and not re.fullmatch(r"l_\w+ = L_\w+", line))
    return (
        re.sub(r"\bl_(\w+)_\b", r"\1", text)
        .replace("torch.ops.", "")
        .replace(".default", "")
        .replace("_default", "")
    )


def largest_tensor(program, args):
    """The most elements that an op outside ours gives, in a forward pass of the rewritten graph."""
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    def backend(module, inputs):
        with Rewrite(Options("always")) as rewrite:
            rewrite.stage(module)
            rewrite.apply()
        return rewrite.around(lambda *xs: run(module, xs))

    def run(module, xs):
        with Watch():
            return module(*xs)

    torch.compiler.reset()
    torch.compile(program, backend=backend, fullgraph=True)(*args)
    return max(sizes)


def on_fake_gpu(program, make_inputs, options=None, build=False, times_of=lambda trials: {}):
    """The report for CUDA tensors of any size. Nothing is allocated, and no GPU is needed.

    `times_of` stands for the timing of convolutions.
    """
    torch.compiler.reset()
    reports = []

    class Stop(Exception):
        pass

    def backend(module, inputs):
        timing = mock.patch("fused_backend.patterns.conv.cost.times_of", times_of)
        with timing, Rewrite(Options(**(options or {})), explains=True) as rewrite:
            rewrite.stage(module)
            if build:
                rewrite.build()
            reports.append(rewrite.report())
        raise Stop

    with FakeTensorMode(allow_non_fake_inputs=True), torch.device("cuda"):
        inputs = make_inputs()
    try:
        torch.compile(program, backend=backend, fullgraph=True, dynamic=False)(*inputs)
    except torch._dynamo.exc.BackendCompilerFailed as failure:
        if not isinstance(failure.inner_exception, Stop):
            raise
    return reports[0]


def ops_that_run(call):
    with profile(activities=[ProfilerActivity.CPU]) as trace:
        call()
    return {event.name for event in trace.events() if event.name.startswith("fused::")}


@contextmanager
def new_graphs():
    """A function that gives how many graphs Dynamo has compiled since the block began."""
    counters = torch._dynamo.utils.counters["stats"]
    before = counters["unique_graphs"]
    yield lambda: counters["unique_graphs"] - before


def explain(program, *args):
    return fused_backend.explain(program, *args, options=ALWAYS)


def overwrites_by(op, monkeypatch):
    """For each call that Inductor's code lets overwrite the op's first argument, whether it has."""
    found, original = [], op.overwriting

    def noted(stored, *others):
        results = original(stored, *others)
        found.append(results[0] is stored)
        return results

    monkeypatch.setattr(op, "overwriting", noted)
    return found
