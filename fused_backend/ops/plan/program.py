"""Plans the launches of a pass once for each layout of its inputs, and replays them.

A pass is tens of allocations, views and launches, which take the host longer than a mid-sized
problem takes the GPU. So a plan runs on meta tensors and writes a `Script`. A call then allocates
the results and one workspace, and fills in addresses.
"""

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from fused_backend.build import Kernel
from fused_backend.ops._grid import round_up
from fused_backend.ops._launch import entry

Argument = int | Tensor | None  # a tensor stands for its address, which is null if it is empty
Plan = Callable[..., Sequence[Tensor | None]]

_Layout = tuple[torch.Size, tuple[int, ...], torch.dtype, int]
_Buffer = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]
_Place = tuple[int, int]  # which of a call's tensors, and how many bytes past its first element
_Step = Callable[[list[Tensor], list[int]], None]  # takes those tensors, and their addresses

_VECTOR_BYTES = 16
_WORKSPACE_ALIGNMENT = 512


class _Line(NamedTuple):
    function: Callable[..., object]
    arguments: tuple[Argument, ...]
    takes_addresses: bool


class Script:
    """What a plan does, in order."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.lines: list[_Line] = []

    def launch(self, kernel: Kernel, name: str, *arguments: Argument) -> None:
        self.lines.append(_Line(entry(kernel, name, self.device.index), arguments, True))

    def call(self, function: Callable[..., object], *tensors: Tensor) -> None:
        """A function of torch's, which writes its result into one of the tensors."""
        self.lines.append(_Line(function, tensors, False))


def replay(plan: Plan, tensors: Sequence[Tensor | None], *settings: Hashable) -> list[Any]:
    """What `plan(script, tensors, *settings)` returns: dense tensors that it made, or None."""
    given = [t for t in tensors if t is not None]
    layouts = [
        None if t is None else (t.shape, t.stride(), t.dtype, t.data_ptr() % _VECTOR_BYTES)
        for t in tensors
    ]
    device = given[0].device
    buffers, steps, results = _record(plan, device, tuple(layouts), settings)
    made = [
        torch.empty_strided(shape, strides, dtype=dtype, device=device)
        for shape, strides, dtype in buffers
    ]
    everything = given + made
    addresses = [t.data_ptr() for t in everything]
    for step in steps:
        step(everything, addresses)
    return [None if slot is None else made[slot] for slot in results]


def is_aligned(tensor: Tensor) -> bool:
    """Whether a tensor of a plan starts at a multiple of 16 bytes."""
    return _start(tensor) % _VECTOR_BYTES == 0


@functools.lru_cache(maxsize=512)
def _record(
    plan: Plan,
    device: torch.device,
    layouts: tuple[_Layout | None, ...],
    settings: tuple[Hashable, ...],
) -> tuple[list[_Buffer], list[_Step], list[int | None]]:
    """What a call allocates (the workspace last), its steps, and which buffer each result is."""
    script, inputs = Script(device), [layout and _stand_in(*layout) for layout in layouts]
    returned = plan(script, inputs, *settings)
    results = [t for t in returned if t is not None]
    assert all(t.is_contiguous() and t.untyped_storage().nbytes() == t.nbytes for t in results)
    named = [t for t in (*inputs, *results) if t is not None]
    places = {t.untyped_storage(): (slot, -_start(t)) for slot, t in enumerate(named)}
    offsets, size = _share_workspace(script.lines, set(places))
    places |= {storage: (len(named), offset) for storage, offset in offsets.items()}

    def place(tensor: Tensor) -> _Place:
        slot, offset = places[tensor.untyped_storage()]
        return slot, offset + _start(tensor)

    steps = [(_launch if line.takes_addresses else _call)(line, place) for line in script.lines]
    buffers = [(tuple(t.shape), t.stride(), t.dtype) for t in results]
    buffers.append(((size,), (1,), torch.uint8))
    slots = itertools.count()
    return buffers, steps, [None if t is None else next(slots) for t in returned]


def _stand_in(shape: torch.Size, strides: tuple[int, ...], dtype: torch.dtype, skew: int) -> Tensor:
    first = skew // dtype.itemsize
    span = sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
    storage = torch.empty(first + span + 1, dtype=dtype, device="meta")
    return storage.as_strided(shape, strides, first)


def _start(tensor: Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.itemsize


def _share_workspace(
    lines: list[_Line], named: set[UntypedStorage]
) -> tuple[dict[UntypedStorage, int], int]:
    """An offset for each other storage, and their end. Those in use at once do not overlap."""
    lives: dict[UntypedStorage, range] = {}
    for number, line in enumerate(lines):
        used = (t.untyped_storage() for t in line.arguments if isinstance(t, Tensor))
        for storage in (storage for storage in used if storage not in named):
            lives[storage] = range(lives[storage].start if storage in lives else number, number + 1)
    spans: dict[UntypedStorage, tuple[int, int]] = {}
    for storage in sorted(lives, key=lambda storage: -storage.nbytes()):
        size = round_up(storage.nbytes(), _WORKSPACE_ALIGNMENT)
        life, offset = lives[storage], 0
        rivals = (s for s in spans if lives[s].start < life.stop and life.start < lives[s].stop)
        for start, end in sorted(spans[rival] for rival in rivals):
            if offset + size > start:
                offset = max(offset, end)
        spans[storage] = offset, offset + size
    end = max((end for _, end in spans.values()), default=0)
    return {storage: start for storage, (start, _) in spans.items()}, end


def _launch(line: _Line, place: Callable[[Tensor], _Place]) -> _Step:
    launch = line.function
    numbers = [number if isinstance(number, int) else 0 for number in line.arguments]
    gaps = [
        (i, *place(t)) for i, t in enumerate(line.arguments) if isinstance(t, Tensor) and t.numel()
    ]

    def step(tensors: list[Tensor], addresses: list[int]) -> None:
        arguments = numbers.copy()
        for i, slot, offset in gaps:
            arguments[i] = addresses[slot] + offset
        launch(*arguments)

    return step


def _call(line: _Line, place: Callable[[Tensor], _Place]) -> _Step:
    function = line.function
    views = [
        (place(t), t.dtype, tuple(t.shape), t.stride())
        for t in line.arguments
        if isinstance(t, Tensor)
    ]

    def step(tensors: list[Tensor], addresses: list[int]) -> None:
        function(*[_view(tensors, *view) for view in views])

    return step


def _view(
    tensors: list[Tensor],
    place: _Place,
    dtype: torch.dtype,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
) -> Tensor:
    whole, offset = tensors[place[0]], place[1]
    typed = whole if whole.dtype == dtype else whole.view(dtype)
    return typed.as_strided(shape, strides, typed.storage_offset() + offset // dtype.itemsize)
