"""The backend as a whole: options, fallbacks, and the ways of torch.compile around a match."""

import logging
import runpy
import subprocess
import sys
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.utils.checkpoint import checkpoint

from fused_backend import (
    FusedBackendWarning,
    _backend,
    _direct,
    _downstream,
    _inductor,
    _rewrite,
    _torch,
)
from fused_backend._cli import programs
from fused_backend._observers import listening
from fused_backend.graph import splice

from support import (
    ALWAYS,
    QUICK,
    assert_agrees,
    assert_left_alone,
    assert_replaced,
    boxes,
    ops_that_run,
    randn,
    replaced,
    rewritten,
)


def loss(x, weight):
    logits = programs.reglu(x) @ weight.T
    return F.cross_entropy(logits, torch.arange(len(x), device=x.device))


def arguments(device="cpu"):
    return randn(6, 16, device=device), randn(9, 8, device=device)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"fused.polcy": "auto"},
            "unknown option 'fused.polcy'.*'fused.policy', 'fused.disable', 'fused.downstream', 'fused.defer'",
        ),
        ({"fused.policy": "never"}, "cannot be 'never'.*'auto', 'always', 'memory'"),
        ({"fused.defer": 0}, "cannot be 0.*True, False"),
        ({"fused.disable": ["conv", "iou"]}, "cannot be 'iou'.*'boxes'"),
        ({"fused.downstream": None}, "cannot be None.*'aot_eager'"),
        ({"no_such_option_of_inductors": 1}, "no_such_option_of_inductors"),
    ],
)
def test_a_bad_option_is_an_error_that_lists_the_good_ones(options, message):
    torch.compiler.reset()
    with pytest.raises(Exception, match=message):
        torch.compile(loss, backend="fused", options=options)(*arguments())


@pytest.mark.parametrize("disabled", [["gated"], "gated"])
def test_a_family_can_be_disabled(disabled):
    assert replaced(
        assert_agrees(loss, *arguments(), options=QUICK | {"fused.disable": disabled})
    ) == ["contrastive"]


def test_auto_declines_on_the_cpu_and_logs_it(caplog):
    with caplog.at_level(logging.INFO, "fused_backend"):
        report = assert_agrees(loss, *arguments(), options={"fused.downstream": "aot_eager"})
    assert not replaced(report)
    assert "gated at programs.py" in caplog.text and "on the CPU" in caplog.text


def test_the_rest_goes_through_inductor(device):
    assert replaced(assert_agrees(loss, *arguments(device), options=ALWAYS)) == [
        "gated",
        "contrastive",
    ]


def test_inductors_code_passes_the_dispatcher_by_except_in_a_profile(device):
    torch.compiler.reset()
    compiled = torch.compile(lambda x: programs.reglu(x).sum(), backend="fused", options=ALWAYS)
    x = randn(6, 16, grad=False, device=device)
    got, (code,) = run_and_get_code(compiled, x)
    torch.testing.assert_close(got, programs.reglu(x).sum())
    assert f"fused._gate.default.call_site('{device}')" in code
    assert ops_that_run(lambda: compiled(x)) == {"fused::_gate"}


def test_only_a_call_whose_sizes_are_fixed_keeps_its_plan(device):
    def program(x, other):
        return programs.reglu(x).sum(), programs.reglu(other).sum()

    compiled = torch.compile(program, backend="fused", options=ALWAYS)
    x, other = (randn(rows, 16, grad=False, device=device) for rows in (7, 9))
    torch._dynamo.mark_dynamic(x, 0)
    _, (code,) = run_and_get_code(compiled, x, other)
    assert code.count(f"call_site('{device}')") == code.count(f"undispatched['{device}'](") == 1
    for rows in (3, 4, 5):
        x = randn(rows, 16, grad=False, device=device)
        torch.testing.assert_close(compiled(x, other), program(x, other))


@pytest.mark.parametrize("options", [{}, {"dtype": None, "masked_grad": False}])
def test_a_gradient_passes_to_dense(options):
    """sentence-transformers' similarities end in it."""
    assert_agrees(
        lambda a, b: (a @ b.T).to_dense(**options).sin() + a.sum(), randn(3, 4), randn(5, 4)
    )


@pytest.mark.parametrize(
    "view",
    [
        lambda y, n: (2 * y)[..., :n],
        lambda y, n: y[..., n:],
        lambda y, n: y.sum(0).select(1, n),
        lambda y, n: (y + 1).permute(2, 0, 1)[:n],
        lambda y, n: (2 * y[..., :n])[:, : n - 2],
    ],
    ids=["end", "start", "select", "permuted", "twice"],
)
def test_a_data_dependent_view_of_a_result_in_another_layout(view, device):
    def program(x, taps, lengths):
        return view(F.conv1d(x.mT, taps, padding=3, groups=4), lengths.max().item()).sin()

    trains = torch.__version__ >= "2.14"  # Inductor 2.11 cannot compile such a slice's backward.
    args = [randn(*shape, grad=trains, device=device) for shape in ((3, 9, 4), (4, 1, 4))]
    assert_replaced("conv", program, *args, torch.tensor([5, 2], device=device), options=ALWAYS)


def test_mode_and_other_options_reach_inductor(monkeypatch):
    seen = []
    monkeypatch.setattr(
        torch._TorchCompileInductorWrapper,
        "__call__",
        lambda self, module, inputs: seen.append(self.config) or module,
    )
    for given in ({"mode": "max-autotune"}, {"options": ALWAYS | {"epilogue_fusion": False}}):
        torch.compiler.reset()
        torch.compile(programs.reglu, backend="fused", **given)(randn(2, 4))
    assert seen[0]["max_autotune"] and "unsafe_marked_cacheable_functions" not in seen[0]
    assert seen[1]["epilogue_fusion"] is False
    assert seen[1]["unsafe_marked_cacheable_functions"]["fused_backend"] == _backend._cache_salt()


def test_the_cache_salt_follows_the_choice_of_kernels(monkeypatch):
    """A graph that was traced for Hopper's kernels is right on the portable ones, but slow."""
    monkeypatch.setenv("FUSED_BACKEND_PORTABLE", "1")
    portable = _backend._cache_salt()
    monkeypatch.delenv("FUSED_BACKEND_PORTABLE")
    assert portable != _backend._cache_salt()


def test_the_cache_salt_follows_the_autocast_dtype():
    with torch.autocast("cpu", torch.float16):
        inside = _backend._cache_salt()
    assert inside != _backend._cache_salt()


@pytest.mark.parametrize("grad", [False, True])
def test_a_graph_of_ops_alone_skips_inductor(grad, device, monkeypatch):
    monkeypatch.setattr(_downstream, "inductor", None)
    torch.compiler.reset()
    compiled = torch.compile(programs.iou_loss, backend="fused", options=ALWAYS)
    for count in (5, 5, 9, 11):
        a, b = boxes(count, grad=grad, device=device), boxes(count, device=device)
        torch.testing.assert_close(compiled(a, b), programs.iou_loss(a, b))
        assert compiled(a, b).requires_grad == grad
        assert "fused::box_overlap" in ops_that_run(lambda: compiled(a, b))  # noqa: B023


def test_a_graph_of_several_ops_goes_through_inductor(device):
    torch.compiler.reset()
    compiled = torch.compile(lambda x: F.glu(F.glu(x)), backend="fused", options=ALWAYS)
    x = randn(6, 16, grad=False, device=device)
    got, (code,) = run_and_get_code(compiled, x)
    torch.testing.assert_close(got, F.glu(F.glu(x)))
    assert "fused._gate.default" in code


class Gone:
    def __call__(self, *args):
        raise AttributeError("torch._private is gone")

    __getattr__ = __call__


def warnings_of_ours(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", FusedBackendWarning)
        call()
    return [str(warning.message) for warning in caught if warning.category is FusedBackendWarning]


@pytest.mark.parametrize(
    "victim",
    [
        (_rewrite, "record"),
        (_rewrite.Insertion, "_in_place_of"),
        (splice, "_dead_nodes"),
        (_torch, "with_cache_salt"),
    ],
)
def test_a_failure_leaves_the_graph_whole_and_warns_once(victim, monkeypatch):
    def compile_thrice():
        for _ in range(2):
            assert not replaced(assert_agrees(loss, *arguments()))
        compiled = torch.compile(loss, backend="fused", options=QUICK)
        assert not ops_that_run(lambda: compiled(*arguments()))

    monkeypatch.setattr(*victim, Gone())
    (warning,) = warnings_of_ours(compile_thrice)
    assert "torch._private is gone" in warning


@pytest.mark.parametrize(
    ("victim", "dynamic"),
    [((_inductor, "V"), False), ((_inductor, "V"), True), ((_direct, "run_directly"), False)],
)
def test_a_failure_after_the_rewrite_compiles_the_original(victim, dynamic, device, monkeypatch):
    class Model(torch.nn.Linear):
        def forward(self, x):
            return checkpoint(loss, x, self.weight, use_reentrant=False) + programs.reglu(x).sum()

    def compile_once():
        model, x = Model(8, 9, device=device), randn(6, 16, device=device)
        assert not replaced(assert_agrees(model, x, options=ALWAYS, dynamic=dynamic))

    monkeypatch.setattr(*victim, Gone())
    (warning,) = warnings_of_ours(compile_once)
    assert "torch._private is gone" in warning


def test_a_static_slice_in_another_graph_does_not_depend_on_our_repair_of_views(monkeypatch):
    _inductor.repair_data_dependent_views()
    monkeypatch.setattr(_inductor, "V", Gone())
    x = randn(6, 4, grad=False)
    with torch._inductor.config.patch(force_disable_caches=True):
        assert torch.equal(torch.compile(lambda x: x[1:-2, 3] * 2)(x), x[1:-2, 3] * 2)


def test_a_private_import_that_fails_is_a_warning():
    code = """import sys, torch
sys.modules["fused_backend._torch"] = None
glu = torch.compile(torch.nn.GLU(), backend="fused", options={"fused.downstream": "aot_eager"})
assert glu(torch.tensor([4.0, 0.0])) == 2"""
    run = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True)
    assert run.stderr.count("FusedBackendWarning") == 1


@pytest.mark.parametrize(
    "name",
    [
        "torch._C._dynamo.guards._empty_strided_cuda",
        "torch._check_value",
        "torch._prims_common.suggest_memory_format",
        "torch.autograd.profiler._is_profiler_enabled",
    ],
)
def test_what_a_running_op_needs_is_missed_on_import(name, monkeypatch):
    monkeypatch.delattr(name)
    with pytest.raises((AttributeError, ImportError), match=name.rpartition(".")[2]):
        runpy.run_path(_torch.__file__)


@pytest.mark.parametrize("dynamic", [False, True])
def test_checkpointing(dynamic, device):
    def program(x, weight):
        return (
            checkpoint(
                lambda x: checkpoint(loss, x.sin(), weight, use_reentrant=False),
                x,
                use_reentrant=False,
            )
            * 2
        )

    assert replaced(assert_agrees(program, *arguments(device), dynamic=dynamic)) == [
        "gated",
        "contrastive",
    ]


def test_checkpointing_under_autocast():
    def program(x, weight):
        with torch.autocast("cpu", torch.bfloat16):
            return checkpoint(
                lambda x: programs.reglu(x[:, :8] @ weight[:8]), x, use_reentrant=False
            )

    assert_replaced("gated", program, *arguments())


def test_a_custom_function_keeps_its_backward():
    class Reversed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.relu()

        @staticmethod
        def backward(ctx, grad):
            return -grad

    assert_left_alone("gated", None, lambda a, b: Reversed.apply(a) * b, randn(3, 4), randn(3, 4))


def test_a_hook_changes_its_gradient():
    def program(a, b):
        logits = a @ b.T
        logits.register_hook(lambda grad: grad * 3)
        return logits.logsumexp(1)

    assert_agrees(program, randn(3, 4), randn(5, 4))


def test_retain_graph():
    x, weight = arguments()
    result = torch.compile(loss, backend="fused", options=QUICK)(x, weight)
    first = torch.autograd.grad(result, (x, weight), retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(result, (x, weight)), first)
    torch.testing.assert_close(first, torch.autograd.grad(loss(x, weight), (x, weight)))


def test_inference_mode(device):
    with torch.inference_mode():
        assert_replaced("gated", loss, *(x.detach() for x in arguments(device)))


def test_graph_breaks():
    def program(x, weight):
        first = loss(x, weight)
        torch._dynamo.graph_break()
        with torch.no_grad():
            second = programs.reglu(x)
            torch._dynamo.graph_break()
            return first, second, programs.reglu(x + 1)

    assert replaced(assert_agrees(program, *arguments())) == [
        "gated",
        "contrastive",
        "gated",
        "gated",
    ]


@pytest.mark.parametrize(
    "transformed",
    [
        lambda x: torch.vmap(programs.reglu)(x),
        lambda x: torch.func.grad(lambda y: programs.reglu(y).square().sum())(x),
        lambda x: torch.func.jvp(programs.reglu, (x.detach(),), (x.detach(),)),
    ],
)
def test_func_transforms(transformed):
    assert_left_alone("gated", None, transformed, randn(3, 8))


@pytest.mark.parametrize("options", [QUICK, ALWAYS])
def test_double_backward_is_an_error_as_under_inductor(options):
    torch.compiler.reset()
    x = randn(3, 8)
    result = torch.compile(programs.reglu, backend="fused", options=options)(x)
    with pytest.raises(RuntimeError, match=r"double backward|differentiate twice|create_graph"):
        (grad,) = torch.autograd.grad(result.sum(), x, create_graph=True)
        (grad.square().sum() + x.sum()).backward()


def test_a_weight_that_is_clipped_under_no_grad_keeps_its_gradient():
    def program(x, weight):
        with torch.no_grad():
            weight.mul_(0.5)
            x[0] = 1
        return loss(x, weight)

    assert replaced(assert_agrees(program, *arguments())) == ["gated", "contrastive"]


def test_an_operand_that_is_transposed_in_place_before_the_loss():
    def program(a, b):
        b = b + 1
        logits = a @ b.clone()
        b.t_()
        return logits.logsumexp(1), b

    assert_replaced("contrastive", program, randn(4, 4), randn(4, 4))


def test_a_long_chain_of_writes():
    def program(x):
        x = x.clone()
        row = x[0]
        for _ in range(1100):
            row += 1
            x.sum()
        return programs.reglu(x)

    assert "split_gate" in rewritten(program, randn(2, 4, grad=False))


def test_aliased_inputs():
    def program(a, b, value):
        active = a.relu()
        b.neg_()
        return active * value

    x = randn(4, 4, grad=False)
    torch.compiler.reset()
    copy = x.clone()
    got = torch.compile(program, backend="fused", options=QUICK)(x, x.T, x + 1)
    torch.testing.assert_close(got, program(copy, copy.T, copy + 1))
    torch.testing.assert_close(x, copy)


def test_module_compile():
    torch.compiler.reset()
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.GLU())
    wrapper = type("Wrapper", (torch.nn.Module,), {"forward": lambda self, x: model(x)})()
    wrapper.compile(backend="fused", options=QUICK)
    x = randn(3, 4)
    torch.testing.assert_close(wrapper(x), model(x))
    assert ops_that_run(lambda: wrapper(x)) == {"fused::_gated_linear_keeping"}


def test_a_graph_without_clues_loads_no_family():
    code = """import sys, torch
torch.compile(torch.sin, backend="fused", options={"fused.downstream": "aot_eager"})(torch.ones(2))
assert "fused_backend._backend" in sys.modules and "fused_backend.ops" not in sys.modules"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_graph_without_clues_is_not_recorded(monkeypatch):
    monkeypatch.setattr(_rewrite, "record", None)
    program, x = lambda x: (x @ x.T).sin().prod(), randn(3, 4)
    torch.testing.assert_close(
        torch.compile(program, backend="fused", options=QUICK)(x), program(x)
    )


def test_dtensors_are_declined_with_a_reason():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        x = randn(4, 8)
        sharded = distribute_tensor(x, init_device_mesh("cpu", (1,)), [Shard(0)])
        torch.compiler.reset()
        with listening() as report:
            got = torch.compile(programs.reglu, backend="fused", options=QUICK)(sharded)
        torch.testing.assert_close(got.full_tensor(), programs.reglu(x))
    finally:
        dist.destroy_process_group()
    assert not replaced(report) and "Nothing is replaced in ops on a DTensor" in str(report)
