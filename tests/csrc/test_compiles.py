"""Every .cu file compiles for each architecture that it serves. No GPU is needed."""

import pytest
import torch

from fused_backend import ops
from fused_backend.build import build
from fused_backend.build.kernel import SOURCES
from fused_backend.ops import contrastive, conv, hamming
from fused_backend.ops._launch import assuming
from fused_backend.ops._library import collecting_kernels


def formula_kernels():
    x = torch.ones(8, 8, dtype=torch.float16, requires_grad=True)
    with assuming("sm_90a"), collecting_kernels() as found:
        ops.gate(x, x, "gelu(x0) * x1 * x2[0]", constants=torch.ones(1))
        ops.box_overlap([x[:, None], x], "minimum(x0[0], x1[3]) / x0[2]")
        with torch.no_grad():
            ops.gated_linear(x, x, x, "silu(x0) * x1", x[0])
            ops.box_best([x[:, None], x], "minimum(x0[0], x1[3]) / x0[2]")
    return {k.source: k for k in sorted(found, key=repr)}.values()


KERNELS = [
    *formula_kernels(),
    *(k for family in (contrastive, conv, hamming) for k in family.SAMPLE_KERNELS),
]


def test_each_source_has_a_sample():
    assert {k.source for k in KERNELS} == {
        str(path.relative_to(SOURCES)) for path in SOURCES.rglob("*.cu")
    }


@pytest.mark.parametrize(
    ("kernel", "arch"),
    [
        (k, arch)
        for k in KERNELS
        for arch in ("sm_80", "sm_90a")
        if arch == "sm_90a" or not k.hopper
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_compiles(kernel, arch):
    assert b"fused_error_text" in build([kernel], arch)[kernel].read_bytes()
