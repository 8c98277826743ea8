"""From blocks of dz to gradients: float32 sums of products, and their scaling and rounding."""

from typing import NamedTuple

import torch
from torch import Tensor

from fused_backend.ops._launch import pointer
from fused_backend.ops.contrastive import kernels
from fused_backend.ops.contrastive.arguments import Problem, matrix, sequence, strided
from fused_backend.ops.contrastive.kernels import ceil_div

OWN = False


class Unscaled(NamedTuple):
    """A gradient before the logits' scale: see the struct of this name in terms.cu."""

    sums: Tensor
    first_unit: Tensor | None = None
    second_unit: Tensor | None = None
    weights: Tensor | None = None
    at_label: Tensor | None = None
    label_unit: Tensor | None = None


def multiply(
    problem: Problem, dz: Tensor, other: Tensor, *, transposed: bool, onto: Tensor | None = None
) -> Tensor:
    """`dz @ other` or `dz.T @ other`, of tensors in planes, as [parts, rows, width] in float32."""
    rows, inner = dz.shape[:0:-1] if transposed else dz.shape[1:]
    width = other.shape[2]
    if not problem.variant.split and not OWN:
        sums = problem.z.new(1, rows, width) if onto is None else onto
        left = dz[0].T if transposed else dz[0]
        _multiply_with_cublas(left, other[0], sums[0], transposed, add=onto is not None)
        return sums
    tile, steps = problem.variant.tile, ceil_div(inner, 64)
    tiles = ceil_div(rows, tile.block_height) * ceil_div(width, tile.width)
    sums = onto
    if sums is None:
        sums = problem.z.new(kernels.best_parts(tiles, steps, 6, problem.device), rows, width)
    problem.entry(kernels.tiled("product", problem.variant), "product")(
        *(*matrix(dz), transposed, *matrix(other)),
        *(pointer(sums), min(len(sums), steps), onto is not None),
    )
    return sums


def _multiply_with_cublas(
    left: Tensor, right: Tensor, out: Tensor, transposed: bool, add: bool
) -> None:
    """The last few classes go on their own, so that cuBLAS takes its aligned kernels."""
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
    for x, y, target, adds in pieces:
        if adds:
            torch.addmm(target, x, y, torch.float32, out=target)
        else:
            torch.mm(x, y, torch.float32, out=target)


def finish(
    problem: Problem, gradient: Unscaled, x: Tensor, out: Tensor | None, dots: Tensor | None
) -> None:
    """Writes the gradient of the rows `x`, and each row's share in the gradient of the scale."""
    if out is None and dots is None:
        return
    wide = out is not None and out.dtype == torch.float32
    problem.entry("terms", "finish_gradient_float32" if wide else "finish_gradient")(
        *problem.flat,
        *(pointer(gradient.sums), *gradient.sums.shape),
        *(pointer(gradient.first_unit), pointer(gradient.second_unit)),
        *sequence(gradient.weights),
        *(pointer(gradient.at_label), pointer(gradient.label_unit), *strided(problem.z.b)),
        *(*strided(x), pointer(out), pointer(dots)),
    )


def rows_of(tensor: Tensor | None, rows: slice) -> Tensor | None:
    return None if tensor is None else tensor[rows]
