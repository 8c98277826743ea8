"""Random formulas from the grammar: the generated C++, built for the host, against eager."""

import ctypes
import random
import subprocess

import pytest
import torch

from fused_backend import ops
from fused_backend.build.kernel import SOURCES
from fused_backend.build.toolchain import find_nvcc
from fused_backend.formula import Input, evaluate, functor, parse, unparse
from fused_backend.formula.expr import call, const, leaf
from fused_backend.formula.grammar import FUNCTIONS

INPUTS = [Input(0), Input(1)]
SPECIAL = [torch.nan, torch.inf, -torch.inf, 0.0, -0.0, 1.0, -1.0, 0.5, 2.0, 3.0, -3.0]
SEEDS = range(4 * len(FUNCTIONS))


def draw(seed):
    """Each function in turn, alone and then with other functions for arguments."""
    choose = random.Random(seed).choice

    def term(name, depth):
        kinds = FUNCTIONS[name].takes
        # With a negative alpha, torch's CPU and GPU differ in the sign of elu's zero.
        is_positive = name in ("softplus", "elu")
        constants = iter(choose([[1, 20], [2, 3]] if is_positive else [[-1, 1], [0.5, 3], [0, 2]]))
        arguments = []
        for position, kind in enumerate(kinds):
            if kind == "c" or (kind == "s" and choose([True, False])):
                arguments.append(const(next(constants)))
            elif depth:
                arguments.append(term(choose([*FUNCTIONS]), depth - 1))
            else:
                arguments.append(leaf(INPUTS[(position + seed) % 2]))
        return call(name, *arguments)

    depth, number = divmod(seed, len(FUNCTIONS))
    return parse(unparse(call("mul", term([*FUNCTIONS][number], min(depth, 2)), 1)))


def points():
    """Every pair of special values, which makes ties too, and some ordinary ones."""
    special = torch.cartesian_prod(*[torch.tensor(SPECIAL)] * 2)
    # torch does not say which of 0 and -0 is the greater.
    special = special[(special != 0).any(1) | (special[:, 0].signbit() == special[:, 1].signbit())]
    return torch.cat([special, 2 * torch.randn(40, 2, generator=torch.Generator().manual_seed(0))])


def eager(root, x):
    x = x.clone().requires_grad_()
    (value,) = evaluate([root], dict(zip(INPUTS, x.unbind(1), strict=True)), x.dtype)
    grad = (
        torch.autograd.grad(value.sum() * 0.75, x)[0]
        if value.requires_grad
        else torch.zeros_like(x)
    )
    return torch.cat([value.detach().expand(len(x))[:, None], grad], 1)


def mismatches(root, got, x):
    """Where float32 and float64 differ, the formula is ill-conditioned, and either answer holds."""
    narrow, wide = eager(root, x), eager(root, x.double())
    rtol = 1e-2 if "round_" in unparse(root) else 2e-5
    slack = 8 * (narrow - wide).abs().nan_to_num(0, 0) + 2e-5
    good = torch.zeros_like(got, dtype=torch.bool)
    for wanted in (narrow, wide.float()):
        good |= got.isclose(wanted, rtol=rtol, atol=0, equal_nan=True) | (
            (got - wanted).abs() <= slack
        )
    return (~good.all(1)).nonzero()[:, 0]


def assert_matches(root, got, x):
    """At a NaN, torch's vectorised CPU kernels differ from its scalar ones, which CUDA's follow.

    The relu of -0 is -0 on torch's CPU and 0 on its GPU, so that point may count as 0.
    """
    for row in mismatches(root, got, x):
        point, ours = x[row, None], got[row, None]
        readings = [point, point + 0.0] if "relu(" in unparse(root) else [point]
        assert not all(len(mismatches(root, ours, x)) for x in readings), (
            f"{unparse(root)} at {point} gives {ours}, not {eager(root, point)}"
        )


def built_for_the_host(roots, folder):
    parts = ['#include "common/formula.cuh"']
    for seed, root in enumerate(roots):
        parts.append(f"""
        namespace n{seed} {{ {functor(root, {name: name.operand for name in INPUTS}, (0, 1))} }}
        extern "C" void run{seed}(const float* x, float* out, int count) {{
          for (int i = 0; i < count; ++i, x += 2, out += 3) {{
            out[0] = n{seed}::Formula::value(x);
            n{seed}::Formula::gradient(x, .75f, out + 1);
          }}
        }}""")
    (folder / "all.cpp").write_text("\n".join(parts))
    command = [
        find_nvcc().path,
        "-std=c++17",
        "--shared",
        "-Xcompiler=-fPIC",
        "-cudart=none",
        f"-I{SOURCES}",
        "all.cpp",
        "-o",
        "all.so",
    ]
    subprocess.run(command, cwd=folder, check=True)
    return ctypes.CDLL(str(folder / "all.so"))


def run_on_host(library, number, x):
    got = torch.zeros(len(x), 3)
    library[f"run{number}"](ctypes.c_void_p(x.data_ptr()), ctypes.c_void_p(got.data_ptr()), len(x))
    return got


def test_the_host_functor_matches_eager(tmp_path):
    library, x = built_for_the_host(map(draw, SEEDS), tmp_path), points()
    for seed in SEEDS:
        assert_matches(draw(seed), run_on_host(library, seed, x), x)


@pytest.mark.parametrize("exponent", [4, 5, 6])
def test_whole_powers_over_the_whole_range(exponent, tmp_path):
    root, sizes = parse(f"x0 ** {exponent}"), torch.logspace(-38, 38.5, 100_001)
    x = torch.cat([sizes, -sizes, torch.linspace(-1, 4, 100_001), torch.tensor(SPECIAL)])
    got = run_on_host(built_for_the_host([root], tmp_path), 0, x[:, None].repeat(1, 2))[:, 0]
    (exact,) = evaluate([root], {INPUTS[0]: x.double()}, torch.float64)
    torch.testing.assert_close(got, exact.float(), rtol=4 * 2**-23, atol=1e-44, equal_nan=True)


def test_text_round_trips():
    for seed in SEEDS:
        assert parse(unparse(draw(seed))) is draw(seed)


@pytest.mark.parametrize("seed", SEEDS[2 * len(FUNCTIONS) :: 8])
def test_the_op_matches_eager(seed, device):
    x = points().to(device).requires_grad_()
    value = ops.gate(*x.unbind(1), unparse(draw(seed)))
    got = torch.cat([value[:, None], *torch.autograd.grad(value.sum() * 0.75, x)], 1)
    assert_matches(draw(seed), got.detach().cpu(), x.detach().cpu())
