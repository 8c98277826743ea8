"""Planning and running a pass. The CPU stands in for two GPUs, and Python for the entry points."""

import ctypes
import functools
import random
import struct
import weakref
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

from fused_backend import ops
from fused_backend.build import Kernel, constant, load
from fused_backend.ops._library import collecting_kernels
from fused_backend.ops._target import assuming
from fused_backend.ops.plan import Pass, Plan, program
from fused_backend.ops.plan.buffer import Storage
from fused_backend.ops.plan.listing import OpCall, as_one_pass, kernels_of
from fused_backend.ops.plan.passes import programs_for
from fused_backend.ops.plan.workspace import share_workspace

from support import misaligned

KERNEL = Kernel.of("hamming/within.cu", WORDS=False)


@pytest.fixture(autouse=True)
def gpu(monkeypatch):
    """`device` is the tensors' GPU, and `current` a stack of current ones."""
    state = SimpleNamespace(device=0, current=[0], allocated=[])

    @contextmanager
    def switch(device):
        state.current.append(device)
        yield
        state.current.pop()

    def allocate(*layout):
        made = torch._C._dynamo.guards._empty_strided_cpu(*layout)
        state.allocated.append((state.current[-1], weakref.ref(made)))
        return made

    monkeypatch.setattr(torch.cuda, "device", switch)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.Tensor, "get_device", lambda _: state.device)
    monkeypatch.setattr(program, "current_device_index", lambda: state.current[-1])
    monkeypatch.setattr(program, "current_stream_handle", lambda index: 100 + index)
    monkeypatch.setattr(program, "empty_strided_cuda", allocate)
    return state


@pytest.fixture
def launches(gpu, monkeypatch):
    """The real `fused_walk` calls these. An entry "n" has n slots, and "fails" has one."""
    library, seen, kept = load([KERNEL], "sm_80")[KERNEL], [], []

    def entry(kernel, name, device):
        count = 1 if name == "fails" else int(name)

        def run(slots):
            words = struct.unpack(f"{count}q", ctypes.string_at(slots, 8 * count))
            seen.append((gpu.current[-1], *words))
            return 2 * (name == "fails")

        kept.append(ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(run))
        return library, ctypes.cast(kept[-1], ctypes.c_void_p).value, count

    monkeypatch.setattr(program, "_entry", entry)
    return seen


def add(out, x, y):
    torch.add(x, y, out=out)


def like_first(x, *_):
    return x.new_empty(x.shape)


@pytest.mark.parametrize("device", [0, 1])
def test_launches_get_their_arguments_and_the_stream_of_their_device(device, gpu, launches):
    def steps(plan, out, x, number):
        plan.launch(KERNEL, "7", a=dict(data=x[2:], size=(3, -4)), b=None, c=number, d=x[:0])
        plan.launch(KERNEL, "3", out=out[1], flag=True)

    gpu.device, step = device, Pass(like_first, steps)
    for x in (torch.ones(5), torch.ones(5)):
        launches.clear()
        out, (bits,) = step(x, 0.5), struct.unpack("q", struct.pack("d", 0.5))
        assert launches == [
            (device, 100 + device, x.data_ptr() + 8, 3, -4, 0, bits, 0),
            (device, 100 + device, out.data_ptr() + 4, 1),
        ]
    assert gpu.current == [0] and {on for on, _ in gpu.allocated} == {device}


def test_a_failed_launch_is_named_and_ends_the_pass(launches):
    def steps(plan, out, x):
        for entry in ("1", "fails", "1"):
            plan.launch(KERNEL, entry)

    with pytest.raises(RuntimeError, match=r"fails in hamming/within\.cu failed: out of memory"):
        Pass(like_first, steps)(torch.ones(1))
    assert len(launches) == 2


def test_a_wrong_number_of_arguments_launches_nothing(launches):
    with pytest.raises(TypeError, match="has 3 slots, not 2"):
        Pass(like_first, lambda plan, out, x: plan.launch(KERNEL, "3", x=x))(torch.ones(1))
    assert not launches


def test_a_plan_is_made_once_for_each_layout():
    aligned = []

    def steps(plan, out, x, absent):
        aligned.append(plan.is_aligned(x))
        plan.call(add, out, x[1:], x[:-1])

    neighbours, values = Pass(lambda x, _: x.new_empty(len(x) - 1), steps), torch.randn(32)
    for x in (values[:8], values[4:12], values[1:9], values[5:13], values[:16:2], values[:9]):
        assert torch.equal(neighbours(x, None), x[1:] + x[:-1])
    assert aligned == [True, False, True, True]


WAYS_TO_CALL = {
    "plainly": lambda run, x, y: lambda x, y: run(x, [y]),
    "by its tensors": lambda run, x, y: run.for_fixed_layouts((x, [y])),
    "from one site": lambda run, x, y: functools.partial(
        lambda f, x, y: f(x, [y]), run.call_site()
    ),
}


@pytest.mark.parametrize("way", WAYS_TO_CALL)
def test_a_plan_follows_the_settings_and_addresses_that_it_has_asked_for(way):
    setting, planned = [1], []

    def steps(plan, out, x, others):
        found = plan.asks(lambda: setting[0]), plan.is_aligned(x), plan.are_one(x, others[0])
        planned.append(found)
        plan.call(lambda out: out.copy_(torch.tensor(found)), out)

    x, y, run = torch.ones(3), torch.ones(3), Pass(like_first, steps)
    call = WAYS_TO_CALL[way](run, x, y)
    for _ in range(2):
        for setting[0] in (1, 2):
            assert call(x, y).tolist() == [setting[0], 1, 0]
            assert call(x, x).tolist() == [setting[0], 1, 1]
            assert call(misaligned(x), y).tolist() == [setting[0], 0, 0]
    assert len(planned) == 6


def test_a_call_site_keeps_its_plan_and_none_of_its_tensors():
    def steps(plan, out, x, numbers, absent, others):
        plan.call(add if plan.is_aligned(*others) else lambda out, *_: out.zero_(), out, x, *others)

    site, x = Pass(like_first, steps).call_site(), torch.ones(4)
    first = weakref.ref(y := torch.ones(4))
    for value in (1, 2, 3):
        assert site(x, [7], None, [y]).tolist() == [1 + value] * 4
        assert not site(x, [7], None, [misaligned(y)]).any()
        y = y + 1
    programs_for.cache_clear()
    site(x, [7], None, [y])
    assert first() is None and programs_for.cache_info().currsize == 0


def test_temporaries_share_memory_and_none_outlives_the_call(gpu):
    workspaces = []

    def fibonacci(plan, out, x, steps):
        y = x
        for _ in range(steps):
            plan.call(add, following := x.new_empty(x.shape), x, y)
            x, y = y, following
        plan.call(lambda inner: workspaces.append(inner.untyped_storage().nbytes()), x)
        plan.move(y, into=out)

    ones = torch.ones(1024, dtype=torch.int64)
    assert torch.equal(Pass(like_first, fibonacci)(ones, 20), ones * 17711)
    assert workspaces == [3 * ones.nbytes]
    assert len(gpu.allocated) == 2 and not any(made() is not None for _, made in gpu.allocated)


def test_temporaries_that_are_in_use_at_once_never_overlap():
    draw = random.Random(0)
    for _ in range(50):
        starts = sorted(draw.randrange(20) for _ in range(15))
        lives = {
            Storage(draw.choice([1, 512, 5000, 70000]), None, None): (x, x + draw.randrange(8))
            for x in starts
        }
        offsets, size = share_workspace(lives)
        for step in range(30):
            spans = sorted((offsets[x], x.nbytes) for x, (a, b) in lives.items() if a <= step <= b)
            starts = [start for start, _ in spans[1:]] + [size]
            assert all(start + n <= end for (start, n), end in zip(spans, starts, strict=False))


def test_results_keep_their_places_dtypes_and_layouts():
    def results(x):
        return [None, x.new_empty(3, dtype=torch.float64), None, torch.empty_like(x.mT), None]

    def steps(plan, out, x):
        borrowed = plan.borrow(out[1], like=x[0])
        plan.call(torch.Tensor.fill_, borrowed, 1)
        plan.compute([out[3]], lambda x, ones: [x.mT + ones[0]], x, borrowed)
        plan.add_up(x.clone(), into=out[1])

    x = torch.randn(2, 3, requires_grad=True)
    found = Pass(results, steps)(x)
    torch.testing.assert_close(found, [None, x.sum(0).double(), None, x.mT + 1, None])
    assert found[3].stride() == (1, 3) and not found[3].requires_grad


@pytest.mark.parametrize(
    "method",
    [
        lambda x: x[1, ..., None, -1],
        lambda x: x[:, 9:][None],
        lambda x: x[..., 1:-1].mT,
        lambda x: x.narrow(-2, 1, 2).unsqueeze(-1),
        lambda x: x[:, :1].expand(2, -1, 3, 4),
        lambda x: x.reshape(-1, 4),
        lambda x: x.mT.reshape(5, 12),
        lambda x: x.mT.to(torch.float64),
        lambda x: x.mT.contiguous(),
        lambda x: x[None].contiguous(memory_format=torch.channels_last),
        lambda x: x[:, 1:].clone(),
    ],
)
def test_a_stand_in_is_viewed_and_copied_as_a_tensor_is(method):
    x, seen = torch.randn(61)[1:].view(5, 3, 4), []
    wanted = method(x)
    Pass(lambda _: (), lambda plan, _, x: plan.call(lambda y: seen.append(y), method(x)))(x)
    assert torch.equal(seen[0], wanted) and seen[0].stride() == wanted.stride()
    stand_in = Plan(torch.device("cpu")).argument(x.dtype, x.shape, x.stride(), -1, 0, 0)
    assert method(stand_in).is_contiguous() == wanted.is_contiguous()


def sources_of(op, *args, **kwargs):
    with assuming("sm_90a"):
        return {kernel.source for kernel in kernels_of(OpCall.of(op.default, args, kwargs))}


def test_the_kernels_of_a_call_are_those_that_its_sizes_launch_in_both_passes():
    def listed(columns, trained):
        a, b = torch.ones(9, 1, 4, requires_grad=trained), torch.ones(columns, 4)
        return sources_of(torch.ops.fused.box_overlap, [a, b], "x0[0] * x1[1]")

    assert listed(5, False) == {"boxes/rows.cu"}
    assert listed(500, False) == {"boxes/pairs.cu"}
    with torch.autograd.set_detect_anomaly(True):
        assert listed(500, True) == {"boxes/pairs.cu", "boxes/pair_gradients.cu"}


@pytest.mark.parametrize("is_masked", [False, True])
def test_the_kernels_of_symbolic_sizes_are_those_of_any_size(is_masked):
    def loss(a, b, labels):
        keep = labels >= 0 if is_masked else slice(None)
        return ops.similarity_cross_entropy(a[keep].repeat(2, 1), b, labels[keep].repeat(2))[0]

    def backend(module, inputs):
        (node,) = (n for n in module.graph.nodes if "fused." in str(n.target))
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda n: n.meta["example_value"])
        found.update(sources_of(torch.ops.fused.similarity_cross_entropy, *args, **kwargs))
        return module

    found, x = set(), torch.ones(7, 300, dtype=torch.bfloat16, requires_grad=True)
    torch.compiler.reset()
    torch.compile(loss, backend=backend, dynamic=True, fullgraph=True)(
        x, x[:5], torch.arange(7) % 5
    )
    assert {
        "contrastive/ignored.cu",
        "contrastive/exponentials.cu",
        "contrastive/product.cu",
    } <= found


def test_a_guessed_size_that_the_op_refuses_lists_nothing():
    codes = torch.ones(3, 8)
    call = OpCall.of(torch.ops.fused.hamming_topk.default, (codes, codes, 5), {})
    assert kernels_of(call._replace(is_symbolic=True)) == set()
    with pytest.raises(ValueError, match="too few to pick 5"):
        kernels_of(call)


def test_listing_runs_none_of_the_callers_hooks():
    x, packed = torch.ones(4, 8, requires_grad=True), []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: packed.append(x.device), lambda x: x)
    with hooks, collecting_kernels() as found:
        ops.split_gate(x, "relu(x0) * x1")
    assert found and packed == [x.device]


def test_only_a_call_that_is_one_pass_has_a_shortcut():
    def taken(op, *args):
        return (as_one_pass(OpCall.of(op.default, args, {})) or [None, None])[1]

    images, filters = torch.ones(2, 3, 8, 8), torch.ones(4, 3, 3, 3)
    assert taken(torch.ops.fused.conv2d, images, filters, torch.ones(4)) == [0, 1, 2]
    assert taken(torch.ops.fused.conv2d, images[0], filters) is None
    assert taken(torch.ops.fused.hamming_distance, images, images) == [0, 1]
    assert taken(torch.ops.fused.split_gate, images, "relu(x0) * x1") == [0]
    assert taken(torch.ops.fused.infonce, *[images[0, 0]] * 3, 0.1) == [0, 1, 2]


def test_a_size_is_read_from_the_kernels_source():
    assert constant("hamming/format.cuh", "kMaxDistance") == 2**16 - 1
    with pytest.raises(ValueError):
        constant("common/tile.cuh", "kBoxBytes")  # which is an expression
