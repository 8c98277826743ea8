"""Graphs that torch saves run in a fresh process that does not import this package."""

import subprocess
import sys

PROGRAMS = """
import torch
import torch.nn.functional as F

def only_fused_ops(x):
    gate, value = x.chunk(2, dim=-1)
    return gate.relu() * value

def trained(x):
    return (x[0].relu() * x[1]).mT

def private_op(x):
    return F.conv2d(F.conv2d(x[None, :1], x[:1, None, :1, :3]), x[:1, None, :3, :1])

def op_with_defaults(x):
    return (x[0] != x[1]).sum(-1)

def no_match(x):
    return x.mT

def argument(program, device):
    torch.manual_seed(0)
    return torch.randn(2, 4, 8, device=device, requires_grad=program is trained)

def check(compiled, program, device):
    x = argument(program, device)
    torch.testing.assert_close(compiled(x), program(x))  # only a profile needs the dispatcher
    with torch.profiler.profile() as trace:
        got = compiled(x)
    torch.testing.assert_close(got, program(x))
    if x.requires_grad:
        grads = (torch.autograd.grad(y, x, torch.ones_like(y)) for y in (got, program(x)))
        torch.testing.assert_close(*grads)
    names = {event.name for event in trace.events() if "(" not in event.name}  # not the kernels
    print(*sorted(name for name in names if name.startswith("fused::")))

torch.backends.cudnn.allow_tf32 = False
"""
SAVE = """
import sys, torch, programs
torch._dynamo.config.enable_aot_compile = True
for name in sys.argv[2:]:
    program, options = getattr(programs, name), {"fused.policy": "always"}
    compiled = torch.compile(program, backend="fused", options=options, fullgraph=True)
    compiled.aot_compile(((programs.argument(program, sys.argv[1]),), {})).save_compiled_function(name)
"""
LOAD = """
import sys, torch, programs
for name in sys.argv[2:]:
    with open(name, "rb") as file:
        loaded = torch.compiler.load_compiled_function(file)
    programs.check(loaded, getattr(programs, name), sys.argv[1])
"""
PRECOMPILE = """
import sys, torch, programs
torch._dynamo.config.caching_precompile = True
program = programs.op_with_defaults
compiled = torch.compile(program, backend="fused", options={"fused.policy": "always"})
with torch.compiler.set_stance(sys.argv[1]):
    programs.check(compiled, program, "cpu")
torch._dynamo.precompile_context.PrecompileContext.save_to_dynamo_cache()
"""


def run_python(code, *arguments, folder):
    command = [sys.executable, "-c", code, *arguments]
    run = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return run.stdout.splitlines()


def test_aot_compile(device, tmp_path):
    (tmp_path / "programs.py").write_text(PROGRAMS)
    names = ["private_op", "only_fused_ops", "trained", "no_match"]
    run_python(SAVE, device, *names, folder=tmp_path)
    ops = run_python(LOAD, device, *names, folder=tmp_path)
    assert ops == ["fused::_separable_conv2d", "fused::_gate", "fused::_gate", ""]


def test_the_precompile_cache(tmp_path, monkeypatch):
    (tmp_path / "programs.py").write_text(PROGRAMS)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    for stance in ("default", "fail_on_recompile"):
        assert run_python(PRECOMPILE, stance, folder=tmp_path) == ["fused::hamming_distance"]
