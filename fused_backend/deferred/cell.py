"""The memory behind a deferred tensor and its views."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fused_backend._torch import without_dispatch_modes


@dataclass(eq=False)
class Cell:
    """One storage, which is filled when any tensor in it is first read."""

    # Computes the initial contents, before any write, into a new tensor. It is set to None when the
    # cell is first read.
    compute: Callable[[], Tensor] | None
    device: torch.device
    on_read: Callable[[], None] = lambda: None
    # Describes how the contents are made (a `Head`, for example), so that a fused op can use that
    # and leave the cell unread.
    origin: Any = None
    contents: Tensor | None = None

    @staticmethod
    def holding(contents: Tensor) -> "Cell":
        return Cell(None, contents.device, contents=contents)

    @property
    def is_read(self) -> bool:
        return self.compute is None

    def read(self) -> Tensor:
        if (compute := self.compute) is not None:
            with without_modes(self.device):
                self.contents = compute()
            self.compute = self.origin = None
            self.on_read()
        assert self.contents is not None
        return self.contents


@contextmanager
def without_modes(device: torch.device) -> Iterator[None]:
    """Turns off the reader's modes, such as a fake mode, so that they cannot affect a value."""
    with (
        without_dispatch_modes(),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(device.type, enabled=False),
    ):
        yield
