"""Convolutions are timed against cuDNN where that is allowed, and else judged by rules."""

import pytest
import torch
import torch.nn.functional as F

from fused_backend import explain
from fused_backend._isolation import in_isolation
from fused_backend.build import BuildError
from fused_backend.ops._target import assuming
from fused_backend.ops.conv.geometry import ConvGeometry
from fused_backend.ops.conv.window import Window
from fused_backend.patterns import probe
from fused_backend.patterns.conv import timing
from fused_backend.patterns.conv.timing import Times, Trial

from support import on_fake_gpu

GPU = torch.device("cuda", 0)
# By the rules for an H100, our kernel wins on the first, and cuDNN's on the second.
STEM, WIDE = ((64, 3, 200, 200), (48, 3, 5, 5)), ((64, 48, 100, 100), (48, 48, 3, 3))
DEPTHWISE = (256, 128, 60, 60), (128, 1, 5, 5)


def convolve(images, filters):
    return F.conv2d(images, filters, groups=images.shape[1] // filters.shape[1])


def tensors(shapes, trained=(False, False), device=None):
    how = {"dtype": torch.bfloat16, "memory_format": torch.channels_last, "device": device}
    made = (torch.empty(shape, **how) for shape in shapes)
    return [*map(torch.Tensor.requires_grad_, made, trained)]


def judged(shapes, times, program=convolve, trained=(False, False), **options):
    """The match, and what was timed for it."""
    asked = []

    def times_of(trials):
        asked.extend(trials)
        return dict.fromkeys(trials, Times(*times)) if times else {}

    report = on_fake_gpu(program, lambda: tensors(shapes, trained), options, times_of=times_of)
    return *report.matches, asked


@pytest.mark.parametrize("shapes", [STEM, WIDE])
@pytest.mark.parametrize(("cudnn", "is_taken"), [(150, False), (210, False), (230, True)])
def test_a_timed_layer_must_win_by_a_margin(shapes, cudnn, is_taken):
    match, _ = judged(shapes, (200, cudnn))
    assert match.replaced if is_taken else f"it took {cudnn} us, and the op 200" in match.reason


def test_the_pass_that_inductor_would_add_counts():
    assert judged(WIDE, (200, 200), lambda *x: convolve(*x).relu())[0].replaced


def test_the_rules_decide_where_nothing_is_timed():
    assert judged(STEM, None)[0].replaced
    assert judged(WIDE, None)[0].reason == "cuDNN is as fast on this shape"


def test_nothing_is_timed_that_could_not_change_the_verdict():
    assert not judged(((1, 3, 64, 64), STEM[1]), (1, 1000))[1]
    assert not judged(((64, 256, 60, 60), (256, 256, 3, 3)), (1, 1000))[1]
    assert not judged(STEM, (1000, 1), policy="always")[1]


@pytest.mark.parametrize("trained", [(False, True), (True, False), (True, True)])
def test_the_gradients_that_our_kernels_would_form_are_timed_too(trained):
    assert judged(DEPTHWISE, (1, 1), trained=trained)[1][0].gradients == trained
    assert judged(((256, 48, 100, 100), WIDE[1]), (1, 1), trained=trained)[1][0].gradients == (
        False,
        False,
    )


@pytest.fixture
def is_timed(monkeypatch):
    """Whether a layer is, on a stand-in for a GPU."""
    window = Window.of((1, 1), (0,), (1, 1), 1)
    trial = Trial(ConvGeometry(torch.bfloat16, *STEM, window, True), GPU, (False, False))
    monkeypatch.setattr(timing, "exists", lambda _: True)
    monkeypatch.setattr(timing, "load_kernels_of", lambda _: None)
    monkeypatch.setattr(timing, "_time", lambda *_: Times(1, 2))
    monkeypatch.setattr(torch.cuda, "device", torch.device)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    assert timing.times_of([trial])
    return lambda: bool(timing.times_of([trial]))


def raising(error):
    def fail(*_):
        raise error

    return fail


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (torch, "are_deterministic_algorithms_enabled", lambda: True),
        (torch.backends.cudnn, "deterministic", True),
        (timing, "is_inductor_deterministic", lambda: True),
        (torch.cuda, "is_current_stream_capturing", lambda: True),
        (timing, "load_kernels_of", raising(BuildError("no nvcc"))),
        (timing, "_time", raising(torch.OutOfMemoryError())),
    ],
    ids=["torch", "cudnn", "inductor", "capture", "compiler", "memory"],
)
def test_what_keeps_a_layer_from_being_timed(owner, name, value, is_timed, monkeypatch):
    monkeypatch.setattr(owner, name, value)
    assert not is_timed()


def test_nothing_is_timed_while_kernels_are_listed(is_timed):
    with assuming("sm_80"):
        assert not is_timed()


@pytest.mark.gpu
@pytest.mark.parametrize("trains", [False, True])
def test_a_layer_is_timed_once_and_leaves_nothing_behind(trains):
    inputs = tensors(DEPTHWISE, (trains, trains), GPU)
    probe.card_of(GPU)  # for which cuBLAS keeps a workspace
    timing._time.cache_clear()
    before, taken, reports = torch.cuda.get_rng_state(), torch.cuda.memory_allocated(), set()
    for _ in range(2):
        torch.compiler.reset()
        reports.add(str(explain(convolve, *inputs)))
    assert len(reports) == 1 and timing._time.cache_info()[:2] == (1, 1)
    assert torch.equal(torch.cuda.get_rng_state(), before)
    assert torch.cuda.memory_allocated() == taken


@pytest.mark.gpu
def test_analysis_sees_that_its_caller_is_capturing():
    x = torch.ones(1, device=GPU)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        x += 1
        assert not in_isolation(lambda: timing._may_time(GPU))
    assert in_isolation(lambda: timing._may_time(GPU))
