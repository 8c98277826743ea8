"""Stored distances: all pairs by csrc/hamming/matrix.cu, and anything else row by row."""

from collections.abc import Sequence

from torch import Tensor

from fused_backend.ops.hamming import packing, rows
from fused_backend.ops.hamming.operands import Rule
from fused_backend.ops.hamming.pairing import Pairing
from fused_backend.ops.plan import Plan, by_size

# A tile always has 128 entries, but may have as few as 32 queries. With at most this many entries
# and more queries, the two operands are swapped, and the result is transposed.
_FEW_COLUMNS = 32

Sides = Sequence[Tensor]


def count(plan: Plan, out: Tensor, a: Tensor, b: Tensor, rule: Rule) -> None:
    pairing = Pairing.of_broadcast(a.shape, b.shape)
    if pairing.can_be_packed and by_size("packing", pairing.suits_packing):
        count_packed(plan, out, pairing, rule, pairing.arranged(a, b))
    else:
        rows.count(plan, out, a, b, rule)


def count_packed(
    plan: Plan, out: Tensor, pairing: Pairing, rule: Rule, sides: Sides, masks: Sides = ()
) -> None:
    """`sides` (the queries and the entries) and `masks` come from `pairing.arranged`."""
    if pairing.columns <= _FEW_COLUMNS < pairing.rows:
        flipped = out.new_empty((pairing.batches, pairing.columns, pairing.rows))
        _all_pairs(plan, flipped, rule, sides[::-1], masks[::-1])
        plan.move(flipped.mT, into=out.view(flipped.mT.shape))
    else:
        _all_pairs(plan, out, rule, sides, masks)


def _all_pairs(plan: Plan, out: Tensor, rule: Rule, sides: Sides, masks: Sides) -> None:
    queries, entries = sides
    packer, counts = (
        packing.Packer(plan, queries, entries, rule, masks),
        out.view(-1, entries.shape[1]),
    )
    strides = dict(batch_stride=queries.shape[1] * entries.shape[1], row_stride=entries.shape[1])
    kernel = packer.sweeping("matrix", OUT=out.dtype)
    for piece in packer.pieces():
        matrix = dict(data=counts[piece.first_query :, piece.first_column :], **strides)
        plan.launch(kernel, "store", pairs=piece.pairs, matrix=matrix)
    if rule.by_difference:
        packer.redo_non_finite("matrix", out.dtype, matrix=out)
