"""Places the temporaries of a pass in one allocation."""

from fused_backend.ops._grid import round_up
from fused_backend.ops.plan.buffer import Storage

_ALIGNMENT = 512  # bytes, as in torch's allocator


def share_workspace(lives: dict[Storage, tuple[int, int]]) -> tuple[dict[Storage, int], int]:
    """Returns a byte offset for each temporary, and the size of the workspace.

    Temporaries that are live at the same time do not overlap. `lives` gives the first and the last
    step that uses each, and must be ordered by the first.
    """
    rivals: dict[Storage, list[Storage]] = {}
    in_use: list[Storage] = []
    for storage, (first, _) in lives.items():
        rivals[storage] = [other for other in in_use if lives[other][1] >= first]
        for other in rivals[storage]:
            rivals[other].append(storage)
        in_use = [*rivals[storage], storage]
    spans: dict[Storage, tuple[int, int]] = {}
    for storage in sorted(lives, key=lambda storage: -storage.nbytes):
        size, offset = round_up(storage.nbytes, _ALIGNMENT), 0
        for start, end in sorted([spans[other] for other in rivals[storage] if other in spans]):
            if offset + size > start and end > offset:
                offset = end
        spans[storage] = offset, offset + size
    end = max((end for _, end in spans.values()), default=0)
    return {storage: start for storage, (start, _) in spans.items()}, end
