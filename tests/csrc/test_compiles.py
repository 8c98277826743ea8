"""Every .cu file compiles for each architecture that it serves. No GPU is needed."""

import itertools

import pytest
import torch

from fused_backend import ops
from fused_backend.build import BuildError, Kernel, build, builder
from fused_backend.build.kernel import SOURCES
from fused_backend.ops._library import collecting_kernels
from fused_backend.ops._ranking import SELECT
from fused_backend.ops._target import assuming
from fused_backend.ops.boxes.public import TOPK
from fused_backend.ops.contrastive import kernels as losses
from fused_backend.ops.contrastive.kernels import Variant
from fused_backend.ops.conv import (
    BATCH_NORM,
    BATCH_STATISTICS,
    BLURRED_FORMULA,
    FILTER_SEQUENCES,
    NORMED_LAYER,
)
from fused_backend.ops.gated import GATED_MLP
from fused_backend.ops.hamming import rows
from fused_backend.ops.hamming.operands import Rule
from fused_backend.ops.pairs import REDUCE_PAIRS
from fused_backend.ops.search import SEARCH_PAIRS

FP32, FP16, BF16 = torch.float32, torch.float16, torch.bfloat16


def formula_kernels():
    x = torch.ones(8, 8, dtype=torch.float16, requires_grad=True)
    with assuming("sm_90a"), collecting_kernels() as found:
        ops.gate(x, x, "gelu(x0) * x1 * x2[0]", constants=torch.ones(1))
        ops.box_overlap([x[:, None], x], "minimum(x0[0], x1[3]) / x0[2]")
        GATED_MLP(x, x, x, "gelu(x0) * x1", *[None] * 7, x, None, None, 0.5)
        with torch.no_grad():
            ops.gated_linear(x, x, x, "silu(x0) * x1", x[0])
            ops.box_best([x[:, None], x], "minimum(x0[0], x1[3]) / x0[2]")
            TOPK([x[:, None], x], "minimum(x0[0], x1[3]) / x0[2]", [], 2, True, FP16)
    return {k.source: k for k in sorted(found - {SELECT}, key=repr)}.values()


def loss_kernels():
    """Each source once for each main loop that it has, with dtypes and options spread over them."""
    for name in ("survey", "operand", "per_query", "merge", "terms", "finish_gradient", "ignored"):
        yield losses.plain(name, Variant(FP32, False))
    yield from (losses.rescale(BF16), losses.tiled("rounded_product", Variant(FP16, True)))
    for hopper in (False, True):
        yield losses.tiled(
            "statistics", Variant(FP16, hopper, columns=True, argmax=True, bias=True)
        )
        yield losses.tiled("logit_gradient", Variant(BF16, hopper, deep=hopper, columns=True))
        yield losses.tiled("first_block", Variant(BF16, hopper, columns=True))
        yield losses.tiled("exponentials", Variant(BF16, hopper, softcap=True))
        yield losses.tiled("product", Variant(FP32, hopper))
        yield losses.infonce(FP32, 128, hopper, tf32=False)[1]
        yield losses.streaming("stream_forward", Variant(BF16, hopper, 128 << hopper), EXPECTS=True)
        yield losses.streaming(
            "stream_backward", Variant(FP16, hopper, 64, bias=True), TRANSPOSED=True
        )
    yield losses.exponentials(Variant(FP16, False))
    yield losses.exponentials(Variant(FP32, True, skips=True, tf32=True))
    yield losses.tiled("rounded_product", Variant(BF16, True, skips=True, thinner=True))


def conv_kernels():
    with assuming("sm_90a"), collecting_kernels() as found:
        for groups in (1, 2, 8):
            filters = torch.ones(8, 8 // groups, 3, 3, dtype=BF16, requires_grad=True)
            ops.conv2d(torch.ones(1, 8, 8, 8, dtype=BF16), filters, groups=groups)
        x = torch.ones(1, 8, 8, dtype=BF16, requires_grad=True)
        FILTER_SEQUENCES([x], x[0, :, :3], None, x, "x0", "silu(x0) * x1", 2, 8, False, [])
        ops.conv2d(torch.ones(1, 3, 8, 8, dtype=BF16), filters.expand(8, 3, 3, 3))
        stem = torch.ones(1, 3, 8, 8, dtype=BF16), filters.expand(8, 3, 3, 3), None
        NORMED_LAYER(*stem, None, None, None, 0, "x0", [1, 1], [1, 1], [1, 1], True)
        taps, formula = torch.ones(8, 3), "results(blurred(x0) / blurred(x0 * x0))"
        BLURRED_FORMULA([x[..., None]], False, taps, taps, [1] * 4, formula, None, True)
        norm = BATCH_STATISTICS(x[..., None]), None, None, 0.1, "silu(x0)"
        BATCH_NORM(x[..., None], *norm, [3, 3, 2, 2, 1, 1])
        NORMED_LAYER(x[..., None], filters, None, *norm, [1, 1], [1, 1], [1, 1], True)
    variants = {
        (k.source, *(x for x in k.macros if x[0] == "SUMS")): k for k in sorted(found, key=repr)
    }
    return variants.values()


def hamming_kernels():
    yield from (Kernel.of(f"hamming/{x}.cu", T=FP32) for x in ("survey", "pack"))
    yield rows.kernel(torch.uint8, torch.int64, Rule())
    yield rows.kernel(torch.int16, torch.int32, Rule(packed=True))
    yield from (Kernel.of("hamming/words.cu", T=x) for x in (torch.uint8, torch.int64))
    yield Kernel.of("hamming/matrix.cu", OUT=torch.int64, WORDS=False)
    yield Kernel.of("hamming/table.cu", OUT=torch.int64)
    yield Kernel.of("hamming/non_finite.cu", T=FP32, OUT=FP32)
    yield from (Kernel.of(f"hamming/{x}.cu", WORDS=False) for x in ("nearest", "within"))
    yield Kernel.of("hamming/topk.cu", LARGEST=False, WORDS=True)


def pair_kernels():
    """tests/ops/test_pairs.py compiles those of whole losses."""
    for arch, width in itertools.product(("sm_80", "sm_90a"), (8, 264)):
        x = torch.ones(8, width, dtype=BF16, requires_grad=True)
        with assuming(arch), collecting_kernels() as found:
            REDUCE_PAIRS([x, x], "z", "results(total(row_exp_sum(x0, x2, 1)))", False)
            REDUCE_PAIRS([x, x], "z", "results(total(row_sum(x0, x2)))", False, True)
        yield from (k for k in sorted(found, key=repr) if k.source.startswith("pairs/"))


def search_kernels():
    for arch, dtype in (("sm_80", FP32), ("sm_90a", BF16)):
        x = torch.ones(16, 8, dtype=dtype, requires_grad=True)
        with assuming(arch), collecting_kernels() as found:
            for by_segments in (False, True):
                query = 2, by_segments, arch == "sm_80", True
                SEARCH_PAIRS([x, x, x[:, 0]], "zc", "results(x2 + x3)", *query)
            SEARCH_PAIRS([x, x, x[:, 0]], "zc", "results(x2 * x3)", 2, True, True, True, True)
        yield from {k.source: k for k in sorted(found, key=repr) if "search" in k.source}.values()


KERNELS = [
    SELECT,
    *formula_kernels(),
    *loss_kernels(),
    *pair_kernels(),
    *search_kernels(),
    *conv_kernels(),
    *hamming_kernels(),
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


# glibc's <math.h> includes this file once for each float type, and from 2.42 on it has rsqrt.
MATHCALLS = """
#include_next <bits/mathcalls.h>
#if __GLIBC_USE (IEC_60559_FUNCS_EXT)
__MATHCALL (rsqrt,, (_Mdouble_ __x));
#endif
"""


def test_compiles_where_glibc_declares_rsqrt(tmp_path, monkeypatch):
    (tmp_path / "bits").mkdir()
    (tmp_path / "bits" / "mathcalls.h").write_text(MATHCALLS)
    monkeypatch.setenv("FUSED_BACKEND_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("CPLUS_INCLUDE_PATH", str(tmp_path))
    kernel = rows.kernel(torch.uint8, torch.int64, Rule())
    assert build([kernel], "sm_80")[kernel].exists()
    (tmp_path / "bits" / "mathcalls.h").write_text("#error the stand-in is read")
    monkeypatch.setattr(builder, "FLAGS", (*builder.FLAGS, "-DAGAIN"))
    with pytest.raises(BuildError, match="the stand-in is read"):
        build([kernel], "sm_80")
