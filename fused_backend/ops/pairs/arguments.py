"""Packs a job's tensors into the C++ structs that the kernels take as arguments."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from fused_backend.formula import Expr
from fused_backend.ops._grid import round_up
from fused_backend.ops.contrastive.arguments import WIDEST_TILE
from fused_backend.ops.pairs.emit import Header, row_results, sources_of
from fused_backend.ops.pairs.job import Operands
from fused_backend.ops.plan import Struct


def source_dtypes(given: Operands) -> tuple[torch.dtype, ...]:
    return tuple(given.tensors[x][-1].dtype for x in sources_of(given.job))


def sources(given: Operands, blocks: Mapping[Expr, Tensor] = {}, first_row: int = 0) -> Struct:
    """The struct `Sources`, which holds the inputs other than the scores.

    `blocks` overrides some matrix inputs with tensors that hold only the rows from `first_row` on.
    """
    found = []
    for x in sources_of(given.job):
        tensor, role = blocks.get(x, given.tensors[x][0]), given.job.inputs[x]
        row_stride, column_stride = (*[0] * (role in "cs"), *tensor.stride(), 0, 0)[:2]
        offset = -first_row * row_stride * (x in blocks)
        found.append(
            dict(data=tensor, offset=offset, row_stride=row_stride, column_stride=column_stride)
        )
    nothing = dict(data=None, offset=0, row_stride=0, column_stride=0)
    return dict(sources=found or [nothing], width=given.shape[1])


def records(given: Operands, generated: Header) -> Struct:
    """The struct `Records`, with new buffers for the precomputed values of rows and columns."""
    m, n = (round_up(size, WIDEST_TILE) for size in given.shape)
    rows, columns = (
        given.a.new_empty((x, generated.record_bytes), dtype=torch.uint8) for x in (m, n)
    )
    return dict(padded_m=m, padded_n=n, rows=rows, columns=columns)


def targets(given: Operands, out: Sequence[Tensor]) -> Struct:
    """The struct `Targets`, which points to the results that have one number per row."""
    wanted = row_results(given.job)
    vectors = [y for x, y in zip(given.job.results, out, strict=True) if x in wanted]
    return dict(vectors=vectors or [None])
