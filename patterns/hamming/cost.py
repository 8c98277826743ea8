"""The work of the Hamming ops, and of Inductor in their place."""

from collections.abc import Collection

import torch

from fused_backend.graph.sizes import size_hint
from fused_backend.graph.trace import Trace, Value
from fused_backend.graph.views import Axis, Load
from fused_backend.graph.work import Cost, Estimate, KernelWork, Work, in_a_row
from fused_backend.ops._grid import ceil_div, round_up
from fused_backend.ops.hamming.pairing import Pairing
from fused_backend.ops.hamming.rows import SEGMENT
from fused_backend.patterns.hamming.comparison import Comparison
from fused_backend.patterns.neighbours import FEWEST_CDIST_PAIRS, streaming_cost

# The launch overhead of an op that packs its operands, as a number of calls from Python.
_PACKING_CALLS = 8
_TOO_FEW_PAIRS = "there are too few pairs to pay for packing the codes"

# Times, as equivalent numbers of multiply-adds on the CUDA cores. Inductor's is for comparing two
# elements, keyed by their size in bytes. Ours is for comparing one byte of them in bit planes.
_INDUCTOR_COMPARES = {1: 11, 2: 17.5, 4: 25, 8: 37.5}
_BIT_PLANES = 0.58
_PACKING_BYTES = 2.8  # bytes of memory traffic for each byte that is packed
# Bools and packed bits always run on the tensor cores. In the two costs above, each of their
# positions counts as this fraction of a byte.
_BOOL_FRACTION = 0.2

# Up to this many bytes, the row kernel finishes before the next launch, whatever the layout.
_FEW_BYTES = 2**22
# One warp reads a row at about 2 GB/s. So if a row takes more than _LONG_ROW_STEPS loads, there
# must be enough rows to keep _WARPS_TO_FILL warps busy.
_LONG_ROW_STEPS = 512
_WARPS_TO_FILL = 4096


def search_cost(count: Value, found: Comparison, pairings: Collection[Pairing]) -> Cost:
    if _beats_cdist(count):
        return None
    return in_a_row([_packing_cost(found, pairing) for pairing in pairings])


def stored_cost(
    trace: Trace,
    count: Value,
    found: Comparison,
    pairing: Pairing,
    covers: Collection[Value],
    root: Value,
) -> Cost:
    """The cost of an op that stores the distances.

    `covers` is what the op computes. It is empty if the op needs kernels of Inductor's around it.
    """
    if _beats_cdist(count):
        return None
    if pairing.suits_packing or found.masked:
        return _packing_cost(found, pairing)
    operands = [found.a.value, found.b.value]
    return _row_objection(count, found, pairing) or streaming_cost(trace, covers, operands, root)


def _beats_cdist(count: Value) -> bool:
    return count.name == "_cdist_forward" and count.numel_hint >= FEWEST_CDIST_PAIRS


def _element(found: Comparison) -> torch.dtype:
    return torch.promote_types(found.a.value.dtype, found.b.value.dtype)


def _packing_cost(found: Comparison, pairing: Pairing) -> Cost:
    """The values are not known yet, so this assumes the worst: that all their bits vary."""
    if not pairing.suits_packing:
        return _TOO_FEW_PAIRS
    (rows, columns), element = sorted((pairing.rows, pairing.columns)), _element(found)
    compared = pairing.batches * rows * columns * pairing.length
    tiled = round_up(rows, 16 if rows <= 32 else 128) * round_up(columns, 128)
    size = _BOOL_FRACTION if element == torch.bool or found.packed else element.itemsize
    row_bytes = pairing.batches * size * round_up(size_hint(found.length), 32)
    packing = KernelWork(_PACKING_BYTES * (rows + columns) * row_bytes * (1 + bool(found.masked)))
    sweep = KernelWork(float_terms=_BIT_PLANES * tiled * row_bytes)
    comparing = KernelWork(float_terms=_INDUCTOR_COMPARES[element.itemsize] * compared)
    return Estimate(
        Work([packing, sweep], _PACKING_CALLS),
        Work([comparing]),
        if_slower="the codes are too short, or one side has too few, to pay for packing them",
        if_small=_TOO_FEW_PAIRS,
    )


def _row_objection(count: Value, found: Comparison, pairing: Pairing) -> str | None:
    size = _element(found).itemsize
    if found.a.value.dtype != found.b.value.dtype:
        return "the operands differ in dtype, and would have to be converted first"
    is_wide = all(_is_in_vectors(found, side) for side in (found.a, found.b))
    steps = pairing.length * size // 16 if is_wide else pairing.length
    warps = count.numel_hint * ceil_div(pairing.length, SEGMENT)
    if steps > _LONG_ROW_STEPS and warps < _WARPS_TO_FILL:
        return "the rows are too few for their length to fill the card"
    if count.numel_hint * pairing.length * size <= _FEW_BYTES:
        return None
    if pairing.is_all_pairs and size > 1:
        return _TOO_FEW_PAIRS
    return None if is_wide else "the rows are not dense multiples of 16 bytes"


def _is_in_vectors(found: Comparison, side: Load) -> bool:
    """Whether the row kernel can read 16 bytes at a time. If not, Inductor is twice as fast."""
    value, wide = side.value, 16 // side.value.dtype.itemsize
    dims = {axis: dim for dim, axis in enumerate(side.index) if isinstance(axis, Axis)}
    length = 1
    for dim in (dims.pop(axis) for axis in reversed(found.inner)):
        if size_hint(value.strides[dim]) != length:
            return False
        length *= size_hint(value.shape[dim])
    strides = (size_hint(value.strides[dim]) for dim in dims.values())
    return all(n % wide == 0 for n in (length, *strides))
