"""A plan, compiled into the form in which a call runs it.

Consecutive launches are encoded as the 64-bit words that `fused_walk` reads
(csrc/common/entry.cuh). A slot is 8 bytes of an entry point's arguments. The first word is the
number of launches, and each launch then has:

- the address of its entry point;
- its number of slots, and its number of pointers;
- the slots, where that of a pointer holds only a byte offset;
- for each pointer, the index of its slot and the index of the base address to add to it.

Each call supplies the base addresses: its stream, its arguments, its results and its workspace.
"""

import ctypes
import functools
import struct
from array import array
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby, starmap
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_backend._torch import (
    current_device_index,
    current_stream_handle,
    empty_strided_cuda,
    reinterpret,
)
from fused_backend.build import Kernel, architecture, load
from fused_backend.ops.plan.buffer import Buffer, Storage
from fused_backend.ops.plan.steps import Launch, Plan, TorchCall
from fused_backend.ops.plan.workspace import share_workspace

_Places = dict[Storage, tuple[int, int]]  # (index among the call's tensors, byte offset in it)
_Step = Callable[[bytes, Sequence[Tensor]], None]  # takes the call's addresses, and its tensors

_address = Tensor.data_ptr


class Program:
    """A runnable plan. It holds no tensor, so no GPU memory stays allocated between calls."""

    def __init__(self, plan: Plan, returned: Any) -> None:
        """`returned` is a result, or a tuple or list of results and Nones."""
        self._device, self.settings = plan.device.index, list(plan.settings.items())
        listed = [returned] if isinstance(returned, Buffer) else returned
        results = [x for x in listed if x is not None]
        named = [*plan.arguments, *(x.storage for x in results)]
        steps = [_Flat.of(step) for step in plan.steps]
        places = {storage: (number, 0) for number, storage in enumerate(named)}
        offsets, size = share_workspace(_lives(steps, places))
        places |= {storage: (len(named), offset) for storage, offset in offsets.items()}

        self._allocations = [(x.shape, x.stride(), x.dtype) for x in results]
        self._allocations += [((size,), (1,), torch.uint8)] * bool(offsets)
        self._pack = struct.Struct(f"{1 + len(named) + bool(offsets)}Q").pack
        self._steps: list[_Step] = []
        for are_launches, group in groupby(steps, lambda flat: isinstance(flat.step, Launch)):
            if are_launches:
                self._steps.append(_walk(list(group), places, plan.device))
            else:
                self._steps += [_torch_call(flat, places) for flat in group]
        self._kind = None if isinstance(returned, Buffer) else type(returned)
        self._absent = [number for number, x in enumerate(listed) if x is None]
        self._count = len(results)

    def holds(self) -> bool:
        """Whether the settings are still those that it was planned under."""
        return all(ask() == answer for ask, answer in self.settings)

    def run(self, tensors: Sequence[Tensor], addresses: Iterable[int]) -> Any:
        """Launches on the current stream of the tensors' device."""
        if current_device_index() != self._device:
            with torch.cuda.device(self._device):
                return self.run(tensors, addresses)
        made: list[Any] = [*starmap(empty_strided_cuda, self._allocations)]
        packed = self._pack(current_stream_handle(self._device), *addresses, *map(_address, made))
        everything = (*tensors, *made)
        for step in self._steps:
            step(packed, everything)
        if self._kind is None:
            return made[0]
        del made[self._count :]
        for number in self._absent:
            made.insert(number, None)
        return self._kind(made)


class _Flat(NamedTuple):
    """A step's arguments as a flat list, and the buffers among them with their positions in it."""

    step: Any
    slots: list[Any]
    buffers: list[tuple[int, Buffer]]

    @staticmethod
    def of(step: Launch | TorchCall) -> "_Flat":
        if isinstance(step, TorchCall):
            buffers = [(i, x) for i, x in enumerate(step.arguments) if isinstance(x, Buffer)]
            return _Flat(step, [None if type(x) is Buffer else x for x in step.arguments], buffers)
        flat = _Flat(step, [0], [])  # the stream comes first
        _flatten(step.arguments.values(), flat.slots, flat.buffers)
        return flat


def _flatten(values: Iterable[Any], slots: list[int], buffers: list[tuple[int, Buffer]]) -> None:
    for value in values:
        kind = type(value)
        if kind is int or kind is bool:
            slots.append(value)
        elif value is None:
            slots.append(0)
        elif kind is Buffer:
            if 0 not in value.shape:
                buffers.append((len(slots), value))
            slots.append(0)
        elif kind is float:
            slots += struct.unpack("q", struct.pack("d", value))
        else:
            _flatten(value.values() if kind is dict else value, slots, buffers)


def _lives(steps: list[_Flat], named: _Places) -> dict[Storage, tuple[int, int]]:
    lives: dict[Storage, tuple[int, int]] = {}
    for number, flat in enumerate(steps):
        for _, buffer in flat.buffers:
            if buffer.storage.moved_to is not None:
                buffer.storage = buffer.storage.final
            if (storage := buffer.storage) not in named:
                lives[storage] = lives[storage][0] if storage in lives else number, number
    return lives


def _walk(launches: list[_Flat], places: _Places, device: torch.device) -> _Step:
    words = [len(launches)]
    for (kernel, name, _), slots, buffers in launches:
        library, entry, slot_count = _entry(kernel, name, device)
        if len(slots) != slot_count:
            raise TypeError(f"{name} in {kernel.source} has {slot_count} slots, not {len(slots)}")
        pointers = [0, 0]
        for slot, buffer in buffers:
            tensor, offset = places[buffer.storage]
            slots[slot] = offset + buffer.offset
            pointers += slot, 1 + tensor
        words += entry, slot_count, len(pointers) // 2, *slots, *pointers
    program, walk = array("q", words).tobytes(), library.fused_walk
    names = [(flat.step.entry, flat.step.kernel.source) for flat in launches]

    def step(addresses: bytes, _: Sequence[Tensor]) -> None:
        if failure := walk(program, addresses):
            number, status = divmod(failure, 2**32)
            (name, source), cause = names[number], library.fused_error_text(status).decode()
            raise RuntimeError(f"fused-backend: {name} in {source} failed: {cause}")

    return step


@functools.cache
def _entry(kernel: Kernel, name: str, device: torch.device) -> tuple[ctypes.CDLL, int, int]:
    """The library, the entry point's address, and the number of its slots."""
    library = load([kernel], architecture(device))[kernel]
    address = ctypes.cast(library[f"fused_{name}"], ctypes.c_void_p).value
    return library, address or 0, library[f"fused_{name}_slots"]()


def _torch_call(flat: _Flat, places: _Places) -> _Step:
    function, others, views = flat.step.function, flat.slots, []
    for position, x in flat.buffers:
        tensor, offset = places[x.storage]
        layout = x.shape, x.stride(), (offset + x.offset) // x.itemsize
        views.append((position, tensor, x.dtype, layout))

    def step(_: bytes, tensors: Sequence[Tensor]) -> None:
        arguments = others.copy()
        for position, tensor, dtype, layout in views:
            whole = tensors[tensor]
            typed = whole if whole.dtype == dtype else whole.view(dtype)
            arguments[position] = reinterpret(typed, *layout)
        function(*arguments)

    return step
