"""A search in plain PyTorch, a block of rows at a time: the CPU kernel, and the oracle."""

import torch
from torch import Tensor

from fused_backend.formula.expr import evaluate
from fused_backend.ops._library import arithmetic_dtype
from fused_backend.ops._ranking import best_columns
from fused_backend.ops.pairs.job import Job, Operands
from fused_backend.ops.pairs.reference import blocks_of_inputs, factors_of
from fused_backend.ops.search.query import Query


def search(given: Operands, query: Query) -> tuple[Tensor, Tensor]:
    (numbers, columns), n = query.empty_results(given), given.shape[1]
    for rows, inputs in blocks_of_inputs(given, factors_of(given)) if query.k else ():
        scores = inputs[given.job.scores[0].payload]
        (entries,) = evaluate(given.job.results, inputs, given.dtype)
        entries = entries.to(given.dtype).expand(scores.shape)
        if query.by_segments:
            segments = entries.unflatten(1, (query.k, -1))
            best = segments.argmax(2) if query.largest else segments.argmin(2)
            columns[rows] = best + torch.arange(0, n, n // query.k, device=best.device)
        else:
            columns[rows] = best_columns(entries, query.k, query.largest)
        numbers[rows] = (scores if query.gives_scores else entries).gather(1, columns[rows])
        if query.counts_ties:
            columns[rows] = (segments == numbers[rows, :, None]).sum(2)
    return numbers, columns


def gradient(weights: Tensor, columns: Tensor, a: Tensor, b: Tensor, of_b: bool) -> Tensor:
    """That of one operand of the scores at `columns`, whose own gradients are the `weights`."""
    wide = arithmetic_dtype(a.dtype)
    total = torch.zeros((b if of_b else a).shape, dtype=wide, device=a.device)
    for own, at in zip(weights.T.unsqueeze(2), columns.T, strict=True):
        if of_b:
            total.index_add_(0, at, (own * a).where(own != 0, 0))
        else:
            total += own * b[at]
    return total.to(a.dtype)


def tied_gradients(given: Operands, slopes: Job, shares: Tensor) -> list[Tensor]:
    """Those of a and of b. `slopes` gives that of each score, from its segment's `shares`."""
    factors, (_, *others) = factors_of(given), slopes.scores
    (a, b), length = factors[given.job.scores[0]], given.shape[1] // max(shares.shape[1], 1)
    of_a, of_b = torch.empty_like(a), torch.zeros_like(b)
    for rows, inputs in blocks_of_inputs(given, factors):
        spread = shares[rows].repeat_interleave(length, 1).unbind(2)
        inputs |= {x.payload: y for x, y in zip(others, spread, strict=True)}
        (of_scores,) = evaluate(slopes.results, inputs, given.dtype)
        of_a[rows] = of_scores @ b
        of_b += of_scores.T @ a[rows]
    return [x.to(given.a.dtype) for x in (of_a, of_b)]
