"""When the Hamming ops are faster than Inductor. The figures were measured on an H100."""

from collections.abc import Collection

import torch

from fused_backend.graph.sizes import size_hint
from fused_backend.graph.trace import Trace, Value
from fused_backend.graph.views import Axis, Load
from fused_backend.ops._grid import ceil_div, round_up
from fused_backend.ops.hamming.pairing import Pairing
from fused_backend.ops.hamming.rows import SEGMENT
from fused_backend.patterns.hamming.comparison import Comparison
from fused_backend.patterns.policy import streaming_objection

# In picoseconds. Packing takes six launches or more, for which a slow host needs this long.
_LAUNCHES = 200e6
# `cdist` is a library call that takes over a nanosecond for each pair, however short the rows.
_FEWEST_CDIST_PAIRS = 2**17

# In picoseconds: for Inductor to compare two elements, by their size; and for each byte of an
# element, for us to pack it and to compare it in bit planes.
_INDUCTOR_COMPARES = {1: 0.45, 2: 0.7, 4: 1.0, 8: 1.5}
_PACKING = 1.0
_BIT_PLANES = 0.023
_BOOL_SHARE = 0.2  # of those two, for bools, which always go to the tensor cores

# Below this, the row kernel is done before the next launch, whatever the layout.
_FEW_BYTES = 2**22
# A warp reads a row at about 2 GB/s, so long rows must be many.
_LONG_ROW_STEPS = 512
_WARPS_TO_FILL = 4096


def search_objection(count: Value, found: Comparison, pairings: Collection[Pairing]) -> str | None:
    if _beats_cdist(count):
        return None
    return next(filter(None, (_packing_objection(found, pairing) for pairing in pairings)), None)


def stored_objection(
    trace: Trace,
    count: Value,
    found: Comparison,
    pairing: Pairing,
    covers: Collection[Value],
    root: Value,
) -> str | None:
    """`covers` is what the op computes by itself, with no kernel of Inductor's around it."""
    if _beats_cdist(count):
        return None
    if pairing.suits_packing:
        return _packing_objection(found, pairing)
    operands = [found.a.value, found.b.value]
    return _row_objection(count, found, pairing) or streaming_objection(
        trace, covers, operands, root
    )


def _beats_cdist(count: Value) -> bool:
    return count.name == "_cdist_forward" and count.numel_hint >= _FEWEST_CDIST_PAIRS


def _element(found: Comparison) -> torch.dtype:
    return torch.promote_types(found.a.value.dtype, found.b.value.dtype)


def _packing_objection(found: Comparison, pairing: Pairing) -> str | None:
    """The values are not known yet, so it must pay even if they use every bit."""
    rows, columns = sorted((pairing.rows, pairing.columns))
    element = _element(found)
    inductor = _INDUCTOR_COMPARES[element.itemsize] * rows * columns * pairing.length
    if not pairing.suits_packing or pairing.batches * inductor < _LAUNCHES:
        return "there are too few pairs to pay for packing the codes"
    tiled = round_up(rows, 16 if rows <= 32 else 128) * round_up(columns, 128)
    per_byte = _PACKING * (rows + columns) + _BIT_PLANES * tiled
    size = _BOOL_SHARE if element == torch.bool else element.itemsize
    if per_byte * size * round_up(pairing.length, 32) > inductor:
        return "the codes are too short, or one side has too few, to pay for packing them"
    return None


def _row_objection(count: Value, found: Comparison, pairing: Pairing) -> str | None:
    size = _element(found).itemsize
    if found.a.value.dtype != found.b.value.dtype:
        return "the operands differ in dtype, and would have to be converted first"
    is_wide = all(_is_in_vectors(found, side) for side in (found.a, found.b))
    steps = pairing.length * size // 16 if is_wide else pairing.length
    if (
        steps > _LONG_ROW_STEPS
        and count.numel_hint * ceil_div(pairing.length, SEGMENT) < _WARPS_TO_FILL
    ):
        return "the rows are too few for their length to fill the card"
    if count.numel_hint * pairing.length * size <= _FEW_BYTES:
        return None
    if pairing.is_all_pairs and size > 1:
        return "there are too few pairs to pay for packing the codes"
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
    return all(
        n % wide == 0 for n in (length, *(size_hint(value.strides[d]) for d in dims.values()))
    )
