"""Runs a job in plain PyTorch, a block of rows at a time: the CPU kernel, and the tests' oracle."""

from collections.abc import Iterator

import torch
from torch import Tensor

from fused_backend.formula.expr import Expr, Input, evaluate
from fused_backend.formula.grammar import POINTWISE
from fused_backend.ops._checks import arithmetic_dtype
from fused_backend.ops._grid import slices
from fused_backend.ops._ranking import best_columns, best_of_segments, tied_bests
from fused_backend.ops.pairs.derive import NOMINAL_UPSTREAM
from fused_backend.ops.pairs.job import COLUMN, OUTPUTS, TIMES_A, WIDTH, Operands
from fused_backend.ops.pairs.reductions import REDUCTIONS

_BLOCK_PAIRS = 2**22
_SUMMED = (*TIMES_A, "column_sum")


def sweep(given: Operands) -> list[Tensor]:
    n, results, wide = given.shape[1], given.job.results, given.dtype
    outputs = given.empty_results()
    sums = {x: y.to(wide).zero_() for x, y in zip(results, outputs, strict=True) if x.op in _SUMMED}
    factors = factors_of(given)
    for rows, inputs in blocks_of_inputs(given, factors):
        formulas = [x.args[0] if x.op in OUTPUTS else x for x in results]
        values = evaluate(formulas, inputs, wide, POINTWISE | REDUCTIONS)
        for result, value, out in zip(results, values, outputs, strict=True):
            if result.op not in OUTPUTS:
                out[rows, None] = value
                continue
            value, x = value.to(wide).expand(rows.stop - rows.start, n), result.args[-1]
            if result.op == "times_b":
                out[rows] = value @ factors[x][1]
            elif result.op in ("top", "tied_best"):
                choose = best_of_segments if result.args[2].payload else best_columns
                choose = choose if result.op == "top" else tied_bests
                out[rows] = choose(value, out.shape[1], bool(result.args[1].payload))
            elif result.op == "gathered":
                columns = outputs[results.index(x)][rows] if x.op == "top" else inputs[x.payload]
                out[rows] = value.gather(1, columns)
            elif result.op in _SUMMED:
                sums[result] += value.T @ factors[x][0][rows] if x in factors else value.sum(0)
                if result.op == "times_both":
                    sums[result][rows] += value @ factors[x][1]
            else:
                out[rows, :n], out[rows, n:] = value, 0
    return [y.copy_(sums[x]) if x in sums else y for x, y in zip(results, outputs, strict=True)]


def factors_of(given: Operands) -> dict[Expr, list[Tensor]]:
    """Contiguous copies of each score's operands.

    Copying gives backward the same bits as forward, even if a hook has changed their layout.
    """
    dense = torch.contiguous_format
    return {
        x: [y.to(given.dtype, copy=True, memory_format=dense) for y in given.tensors[x][:2]]
        for x in given.job.scores
    }


def blocks_of_inputs(
    given: Operands, factors: dict[Expr, list[Tensor]]
) -> Iterator[tuple[slice, dict[Input, Tensor]]]:
    """Yields each block of rows, with the values of the formula's inputs in that block."""
    m, n = given.shape
    for rows in slices(m, max(_BLOCK_PAIRS // max(n, 1), 1)):
        inputs = {x.payload: _block(given, x, rows) for x in given.job.inputs if x not in factors}
        inputs |= {x.payload: a[rows] @ b.T for x, (a, b) in factors.items()}
        inputs[COLUMN.payload] = torch.arange(n, device=given.a.device)
        inputs[WIDTH.payload] = torch.full((), n, device=given.a.device)
        yield rows, inputs


def multiply_stored(stored: Tensor, other: Tensor, like: Tensor, transposed: bool) -> Tensor:
    left = stored[:, : len(like)].T if transposed else stored[:, : len(other)]
    wide = arithmetic_dtype(like.dtype)
    return (left.to(wide) @ other.to(wide) / (NOMINAL_UPSTREAM if transposed else 1)).to(like.dtype)


def expand(out: Tensor, *tensors: Tensor) -> Tensor:
    """Writes the matrix of an input whose role is g or e."""
    if len(tensors) == 2:
        return out.zero_().scatter_add_(1, *tensors)
    out.unflatten(1, (tensors[0].shape[1], -1)).copy_(tensors[0].unsqueeze(2))
    return out


def _block(given: Operands, x: Expr, rows: slice) -> Tensor:
    role, tensor = given.job.inputs[x], given.tensors[x][-1]
    if x in given.job.expanded:
        matrix = tensor.new_empty(len(tensor[rows]), given.shape[1])
        return expand(matrix, *(y[rows] for y in given.tensors[x]))
    return tensor if role in "cs" else tensor[rows, None] if role == "r" else tensor[rows]
