"""The GEMMs that multiply a block of dz with an operand, and their scaling and rounding."""

from typing import NamedTuple, TypedDict

import torch
from torch import Tensor

from fused_backend.ops._grid import ceil_div
from fused_backend.ops._target import setting
from fused_backend.ops.contrastive import kernels, partition
from fused_backend.ops.contrastive.arguments import LogitsPass, strided
from fused_backend.ops.plan import Plan, matrix


class LiveRows(TypedDict):
    """Which rows of a block are needed: see the struct of this name in tile.cuh."""

    count: Tensor | None
    first: int


class Scaling(NamedTuple):
    """The factors by which a GEMM's result is scaled: see the same struct in problem.cuh."""

    first_dequant: Tensor | None = None
    second_dequant: Tensor | None = None
    scale: Tensor | None = None
    factor: float = 1.0


_ALL_ROWS, UNSCALED = LiveRows(count=None, first=0), Scaling()


class Unscaled(NamedTuple):
    """A gradient before the logits' scale: see the struct in finish_gradient.cu."""

    sums: Tensor
    first_dequant: Tensor | None = None
    second_dequant: Tensor | None = None
    weights: Tensor | None = None
    at_label: Tensor | None = None
    label_dequant: Tensor | None = None
    live: LiveRows = _ALL_ROWS


def multiply(
    problem: LogitsPass,
    dz: Tensor,
    other: Tensor,
    *,
    transposed: bool,
    onto: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    live: LiveRows = _ALL_ROWS,
    scaling: Scaling = UNSCALED,
) -> Tensor:
    """Computes `dz @ other` or `dz.T @ other`, where both are in planes.

    The result is [split-K parts, rows, width] in `dtype`. With `onto`, it is added to that tensor.
    `scaling` is applied only by our own GEMMs, not by cuBLAS.
    """
    rows, inner = dz.shape[:0:-1] if transposed else dz.shape[1:]
    width = other.shape[2]
    if not problem.variant.has_own_products:
        sums = problem.z.new(1, rows, width, dtype=dtype) if onto is None else onto
        left = dz[0].mT if transposed else dz[0]
        multiply_with_cublas(
            problem.plan, left, other[0], sums[0], transposed, add=onto is not None
        )
        return sums
    if dtype != torch.float32:
        sums = problem.z.new(1, rows, width, dtype=dtype) if onto is None else onto
        multiply_and_round(problem, dz, transposed, other, sums, scaling, onto is not None, live)
        return sums
    if onto is not None:
        sums = onto
    else:
        slots = problem.plan.multiprocessors
        parts = partition.product_cut(problem.variant, rows, width, inner, slots).parts
        if problem.variant.skips:  # with split-K, a half-empty block finishes in half the time
            parts = 1 if transposed else min(max(parts, 2), ceil_div(inner, partition.BOX))
        sums = problem.z.new(parts, rows, width)
    launch_product(
        problem.plan, problem.variant, dz, transposed, other, sums, onto is not None,
        problem.wide_range, live, scaling,
    )  # fmt: skip
    return sums


def launch_product(
    plan: Plan,
    variant: kernels.Variant,
    dz: Tensor,
    transposed: bool,
    other: Tensor,
    sums: Tensor,
    add: bool,
    wide_range: Tensor | None,
    live: LiveRows = _ALL_ROWS,
    scaling: Scaling = UNSCALED,
    only_if: Tensor | None = None,
) -> None:
    plan.launch(
        kernels.tiled("product", variant),
        "product",
        dz=matrix(dz),
        transposed=transposed,
        other=matrix(other),
        sums=sums,
        parts=min(len(sums), ceil_div(other.shape[1], partition.BOX)),
        add=add,
        wide_range=wide_range,
        live=live,
        by=scaling._asdict(),
        only_if=only_if,
    )


def multiply_with_cublas(
    plan: Plan,
    left: Tensor,
    right: Tensor,
    out: Tensor,
    transposed: bool,
    add: bool,
    factor: float = 1,
) -> None:
    """Writes `factor * left @ right` to `out`, or adds it.

    The classes beyond the last multiple of 8 get a GEMM of their own, so that cuBLAS can use its
    aligned kernels for the rest.
    """
    classes = left.shape[0 if transposed else 1]
    whole = classes // 8 * 8
    pieces = [(left, right, out, add)]
    if 0 < whole < classes and transposed:
        pieces = [(left[cut], right, out[cut], add) for cut in (slice(whole), slice(whole, None))]
    elif 0 < whole < classes:
        pieces = [
            (left[:, :whole], right[:whole], out, add),
            (left[:, whole:], right[whole:], out, True),
        ]
    for piece in pieces:
        plan.call(_product, *piece, factor)


def _product(left: Tensor, right: Tensor, out: Tensor, add: bool, factor: float) -> None:
    """torch refuses a float32 result of float16 operands while float16 accumulation is allowed."""
    with setting(torch.backends.cuda.matmul, "allow_fp16_accumulation", False):
        if add or factor != 1:
            torch.addmm(out, left, right, out.dtype, beta=int(add), alpha=factor, out=out)
        else:
            torch.mm(left, right, out.dtype, out=out)


def multiply_and_round(
    problem: LogitsPass,
    dz: Tensor,
    transposed: bool,
    other: Tensor,
    out: Tensor,
    scaling: Scaling,
    add: bool = False,
    live: LiveRows = _ALL_ROWS,
    dots: Tensor | None = None,
) -> None:
    """Does the work of `multiply` and `finish` in one launch.

    `dots` receives the contributions to the gradient of the scale, one for each row of a and each
    column of tiles.
    """
    operands = dict(dz=matrix(dz), transposed=transposed, other=matrix(other))
    results = dict(out=matrix(out), add=add, live=live, by=scaling._asdict())
    kernel, x = kernels.tiled("rounded_product", problem.variant), matrix(problem.a.planes)
    problem.launch(kernel, "rounded_product", **operands, **results, x=x, dots=dots)


def add_up(problem: LogitsPass, parts: Tensor) -> Tensor:
    return problem.plan.add_up(parts, into=problem.z.new(*parts.shape[1:]))


def finish(
    problem: LogitsPass, gradient: Unscaled, x: Tensor, out: Tensor | None, dots: Tensor | None
) -> None:
    """Scales and rounds `gradient`, the gradient of the operand rows `x`, into `out`.

    `dots` receives each row's contribution to the gradient of the scale.
    """
    if out is None and dots is None:
        return
    wide = out is not None and out.dtype == torch.float32
    name = "finish_gradient_float32" if wide else "finish_gradient"
    parts, rows, width = gradient.sums.shape
    sums = dict(sums=gradient.sums, parts=parts, rows=rows, width=width)
    unscaled = sums | gradient._asdict() | dict(b=strided(problem.z.b))
    problem.launch(
        "finish_gradient",
        name,
        problem=problem.struct,
        in_=unscaled,
        x=strided(x),
        out=out,
        dots=dots,
    )
