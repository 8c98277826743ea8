"""The choice of device and stream, with a stand-in for two GPUs."""

import struct
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

from fused_backend import _torch
from fused_backend.ops import _launch


@pytest.fixture
def current(monkeypatch):
    """A stack of current devices."""
    stack = [0]

    @contextmanager
    def switch(device):
        stack.append(device)
        yield
        stack.pop()

    monkeypatch.setattr(torch.cuda, "device", switch)
    for module in (_launch, _torch):
        monkeypatch.setattr(module, "current_device_index", lambda: stack[-1])
    return stack


@pytest.mark.parametrize("device", [0, 1])
def test_a_launch_takes_the_code_context_and_stream_of_its_device(device, current, monkeypatch):
    seen = []

    def load(kernel, arch):
        return {
            "fused_run": lambda slots: seen.append((arch, current[-1], struct.unpack("qq", slots))),
            "fused_run_format": lambda: b"qq",
        }

    monkeypatch.setattr(_launch, "_load", load)
    monkeypatch.setattr(_launch, "architecture", ["sm_90a", "sm_80"].__getitem__)
    monkeypatch.setattr(_launch, "current_stream_handle", lambda index: 100 + index)
    _launch.entry.__wrapped__(SimpleNamespace(), "run", device)(7)
    assert seen == [(["sm_90a", "sm_80"][device], device, (100 + device, 7))]
    assert current == [0]


def test_a_result_is_allocated_on_its_device(current, monkeypatch):
    monkeypatch.setattr(_torch, "_empty_strided_cuda", lambda *_: torch.device("cuda", current[-1]))
    monkeypatch.setattr(torch, "empty_strided", lambda *_, dtype, device: device)
    assert [_torch.allocator((2, 3), torch.half, device)().index for device in (0, 1)] == [0, 1]
