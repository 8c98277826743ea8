"""`fused-backend build script.py` on a CPU builds all that the script needs on a GPU."""

import os
import runpy
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode

from fused_backend._cli import autocast, build
from fused_backend._cli.main import main
from fused_backend.build import architecture
from fused_backend.ops import _target
from fused_backend.ops._library import collecting_kernels
from fused_backend.patterns.hamming import comparison

from support import on_fake_gpu

# Each case gives a program and its inputs for a batch of n. The script runs the cases it is given.
SCRIPT = """
import sys, torch
import torch.nn.functional as F
from fused_backend._cli import programs

BF16 = torch.bfloat16

def randn(*shape, dtype=torch.float32, trained=False):
    return torch.randn(shape, dtype=dtype, requires_grad=trained)

def head(width):
    def program(x, weight, labels):
        return F.cross_entropy(x @ weight.T, labels)
    return lambda n: (program, [randn(n, width, dtype=BF16, trained=True), randn(n, width, dtype=BF16, trained=True), torch.arange(n)])

narrow_head, wide_head = head(64), head(1024)

def clip(n):
    def program(a, b):
        logits, labels = a @ b.T, torch.arange(len(a), device=a.device)
        return F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)
    return program, [randn(n, 768, dtype=BF16, trained=True), randn(n, 768, dtype=BF16, trained=True)]

def infonce(n):
    return programs.infonce, [randn(n, 128) for _ in range(3)]

def mlp(n):
    def program(x, first, second):
        return F.silu(F.linear(x, first)) * F.linear(x, second)
    return program, [randn(n, 64, dtype=BF16), randn(1024, 64, dtype=BF16), randn(1024, 64, dtype=BF16)]

def mixed_precision(n):
    def program(x, first, second):
        with torch.autocast("cuda"):
            gate = F.linear(x, first)
            return torch.sigmoid(gate + gate.pow(3)) * F.linear(x, second)
    return program, [randn(n, 8, trained=True), randn(1024, 8), randn(1024, 8)]

def boxes(n):
    return lambda a, b: programs.iou(a[:, None], b), [randn(n, 4, trained=True), randn(n, 4)]

def distances(n):
    return lambda a, b: (a[:, None] != b).sum(-1) * 2, [randn(n, 64) > 0, randn(n, 64) > 0]

def search(n):
    return lambda a, b: (a[:, None] != b).sum(-1).min(1), [randn(n, 64) > 0, randn(n, 64) > 0]

def cdist(n):
    return lambda a, b: torch.cdist(a, b, p=0), [randn(n, 64), randn(n, 64)]

def convolutions(n):
    def program(x, dense, bias, depthwise):
        return F.conv2d(F.conv2d(x, dense, bias).relu(), depthwise, groups=4)
    return program, [randn(n, 3, 32, 32), randn(4, 3, 3, 3), randn(4), randn(4, 1, 3, 3)]

def gated_convolution(n):
    def program(x, weight, other):
        return (F.silu(F.conv2d(x, weight)) * other).sin()
    return program, [randn(n, 3, 34, 34), randn(4, 3, 3, 3), randn(n, 4, 32, 32)]

if __name__ == "__main__":
    for name in sys.argv[2:]:
        with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
            program, inputs = globals()[name](int(sys.argv[1]))
        result = torch.compile(program, backend="fused", options={"fused.policy": "always"})(*inputs)
        if any(x.requires_grad for x in inputs):
            result.sum().backward()
"""
CASES = (
    "narrow_head wide_head clip infonce mlp mixed_precision boxes distances search cdist"
    " convolutions gated_convolution"
)


@pytest.fixture
def script(tmp_path):
    (path := tmp_path / "script.py").write_text(SCRIPT)
    return str(path)


def built_on_the_cpu(arch, *command_line):
    built = set()
    torch.compiler.reset()
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # the script replaces it
        patch.setattr(build, "load", lambda kernels, arch: built.update(kernels))
        patch.setattr(torch.cuda, "is_available", lambda: False)
        assert main(["build", "--arch", arch, *command_line]) == 0
    return built


@pytest.fixture
def cuda_autocast(monkeypatch):
    """Lets autocast work on fake CUDA tensors where there is no GPU."""
    monkeypatch.setattr(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False)


@pytest.mark.parametrize(
    ("case", "arch"),
    [*((case, "sm_90a") for case in CASES.split()), ("narrow_head", "sm_80"), ("mlp", "sm_80")],
)
def test_a_small_batch_on_the_cpu_covers_any_batch_on_a_gpu(
    case, arch, script, monkeypatch, request
):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        built = built_on_the_cpu(arch, script, "4", case)
    request.getfixturevalue("cuda_autocast")
    monkeypatch.setattr(_target, "_is_hopper", lambda device: arch == "sm_90a")
    make = runpy.run_path(script)[case]
    program, needed = make(4)[0], set()
    for batch, policy, usual in [
        (4, "always", True),
        (2**15, "always", False),
        (2**15, "auto", True),
    ]:
        monkeypatch.setattr(comparison, "_cdist_gives_nan", lambda device, usual=usual: usual)
        with (
            torch.backends.cudnn.flags(enabled=True, allow_tf32=usual),
            collecting_kernels() as found,
        ):
            on_fake_gpu(program, lambda batch=batch: make(batch)[1], {"policy": policy})
        needed |= found
    assert needed and needed - built == set()


def test_each_layout_that_inductor_may_choose_is_covered(script):
    built = built_on_the_cpu("sm_80", script, "4", "convolutions")
    layouts = {dict(k.macros)["CHANNELS_LAST"] for k in built if k.name == "conv_depthwise"}
    assert layouts == {"0", "1"}


def test_sizes_that_change_without_a_recompilation_are_covered(tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import torch\n"
        "loss = torch.compile(lambda a, b: (a @ b.T).logsumexp(1), dynamic=True)\n"
        "for width in (32, 100, 200): loss(*torch.ones(2, 5, width).half())"
    )
    widths = {dict(kernel.macros).get("D") for kernel in built_on_the_cpu("sm_90a", str(script))}
    assert widths == {None, "64", "128", "256"}


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x @ x.mT,
        lambda x: x**2,
        lambda x: x.sum(1),
        lambda x: x.sum(dtype=torch.float16),
        lambda x: x.long().sum(),
        lambda x: x.softmax(1),
        F.normalize,
        F.softplus,
        F.silu,
        lambda x: F.layer_norm(x, [4]),
        lambda x: F.pad(x, [1, 1], "reflect"),
        lambda x: F.interpolate(x, 8),
    ],
)
def test_autocast_on_the_cpu_gives_the_dtypes_of_cuda(function, cuda_autocast):
    def dtype(device, autocast_device):
        with torch.autocast(autocast_device):
            x = torch.ones(2, 4, 4, device=device)
            return function(x @ x).dtype

    with FakeTensorMode():
        expected = dtype("cuda", "cuda")
    before = dtype("cpu", "cpu")
    with autocast.as_on_cuda():
        assert dtype("cpu", "cuda") == dtype("cpu", "cpu") == expected
    assert dtype("cpu", "cpu") == before


def test_the_environment_can_turn_tf32_off(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "matmul", SimpleNamespace(fp32_precision="tf32"))
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        for value, allowed in (("1", True), ("0", False)):
            monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", value)
            assert _target.convolution_allows_tf32() == _target.matmul_allows_tf32() == allowed


@pytest.mark.gpu
def test_the_script_runs_with_no_compiler_and_a_read_only_cache(script, tmp_path):
    folder, cases = tmp_path / "cache", CASES.split()

    def run(*command, **variables):
        environment = os.environ | {"FUSED_BACKEND_CACHE": str(folder), **variables}
        done = subprocess.run(
            [sys.executable, *command], env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stderr

    arch = architecture(0)
    run(
        "-m", "fused_backend", "build", "--arch", arch, script, "4", *cases, CUDA_VISIBLE_DEVICES=""
    )
    before = sorted(folder.glob("*.so"))
    for path in (*before, folder):
        path.chmod(0o500)
    # Triton needs a C compiler of its own, so only graphs that skip Inductor can do with no PATH.
    for batch, names, path in [
        ("4", ["infonce", "search"], ""),
        ("16384", cases, os.environ["PATH"]),
    ]:
        strict = "-W", "error:fused-backend:UserWarning"
        report = run(
            *strict,
            "-m",
            "fused_backend",
            "run",
            script,
            batch,
            *names,
            FUSED_BACKEND_NVCC="/no/nvcc",
            PATH=path,
        )
        assert report.count("  replaced") >= len(names) and "left alone" not in report
    assert sorted(folder.glob("*.so")) == before
