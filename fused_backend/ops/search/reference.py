"""A search in plain PyTorch, a block of rows at a time: the CPU kernel, and the tests' oracle."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_backend.formula.expr import evaluate
from fused_backend.ops._checks import arithmetic_dtype
from fused_backend.ops._grid import round_up
from fused_backend.ops._ranking import best_columns, best_of_segments, tied_bests
from fused_backend.ops.pairs.job import Job, Operands
from fused_backend.ops.pairs.reference import blocks_of_inputs, factors_of
from fused_backend.ops.search.query import Query


def search(given: Operands, query: Query) -> list[Tensor]:
    numbers, columns, *ties = query.empty_results(given)
    choose = best_of_segments if query.by_segments else best_columns
    for rows, inputs in blocks_of_inputs(given, factors_of(given)) if query.k else ():
        scores = inputs[given.job.scores[0].payload]
        (entries,) = evaluate(given.job.results, inputs, given.dtype)
        entries = entries.to(given.dtype).expand(scores.shape)
        columns[rows] = choose(entries, query.k, query.largest)
        numbers[rows] = (scores if query.gives_scores else entries).gather(1, columns[rows])
        if query.counts_ties:
            ties[0][rows] = tied_bests(entries, query.k, query.largest)
    return [numbers, columns, *ties]


def gradient(weights: Tensor, columns: Tensor, a: Tensor, b: Tensor, of_b: bool) -> Tensor:
    """The gradient of a, or of b, given the upstream gradients `weights` of the chosen scores."""
    wide = arithmetic_dtype(a.dtype)
    total = torch.zeros((b if of_b else a).shape, dtype=wide, device=a.device)
    for own, at in zip(weights.T.unsqueeze(2), columns.T, strict=True):
        if of_b:
            total.index_add_(0, at, (own * a).where(own != 0, 0))
        else:
            total += own * b[at]
    return total.to(a.dtype)


def tied_products(
    given: Operands,
    slopes: Job,
    tie_gradients: Tensor,
    factors: Sequence[Tensor],
    sides: Sequence[int],
) -> list[Tensor]:
    """Multiplies the entries' gradient by each factor. `ties._Request` describes the arguments."""
    (_, *others), length = slopes.scores, given.shape[1] // max(tie_gradients.shape[1], 1)
    sums = empty_products(given, factors, sides)
    padded = [F.pad(x.to(given.dtype), (0, -x.shape[1] % 8)) for x in factors]
    for total in sums:
        total.zero_()
    for rows, inputs in blocks_of_inputs(given, factors_of(given)):
        spread = tie_gradients[rows].repeat_interleave(length, 1).unbind(2)
        inputs |= {x.payload: y for x, y in zip(others, spread, strict=True)}
        (dz,) = evaluate(slopes.results, inputs, given.dtype)
        dz = dz.to(given.dtype).expand(spread[0].shape)
        for total, factor, side in zip(sums, padded, sides, strict=True):
            own = total if side else total[rows]
            own += dz.T @ factor[rows] if side else dz @ factor
    return sums


def empty_products(
    given: Operands, factors: Sequence[Tensor], sides: Sequence[int]
) -> list[Tensor]:
    return [
        x.new_empty((given.shape[side], round_up(x.shape[1], 8)), dtype=given.dtype)
        for x, side in zip(factors, sides, strict=True)
    ]
