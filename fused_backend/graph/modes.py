"""The grad, inference and autocast modes of a graph's nodes, and the nodes that switch them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from fused_backend.graph.nodes import target_name

GRAD_SWITCHES = (
    "_set_grad_enabled", "set_grad_enabled", "_enter_inference_mode", "_exit_inference_mode",
)  # fmt: skip
SWITCHES = (
    *GRAD_SWITCHES,
    "set_autocast_enabled", "set_autocast_dtype", "_enter_autocast", "_exit_autocast",
)  # fmt: skip


@dataclass(frozen=True)
class Modes:
    """The grad mode and the autocast settings under which a node runs."""

    grad: bool
    autocast: tuple[tuple[str, bool, torch.dtype], ...]

    @staticmethod
    def current() -> "Modes":
        autocast = tuple(
            (device, torch.is_autocast_enabled(device), torch.get_autocast_dtype(device))
            for device in ("cpu", "cuda")
        )
        return Modes(torch.is_grad_enabled(), autocast)

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Sets these modes, and restores the earlier ones on exit, even if the block set others."""
        before = Modes.current()
        try:
            self._set()
            yield
        finally:
            before._set()

    def _set(self) -> None:
        torch.set_grad_enabled(self.grad)
        for device, enabled, dtype in self.autocast:
            torch.set_autocast_enabled(device, enabled)
            torch.set_autocast_dtype(device, dtype)


class Switchboard:
    """Applies a graph's `SWITCHES` to the current thread. Inference mode becomes `no_grad`."""

    def __init__(self) -> None:
        self._inference = False

    def switch(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        """Runs the node. One that enters a block returns the state that the exit node takes."""
        name, before = target_name(node), (self._inference, torch.is_grad_enabled())
        if name.startswith("_exit") and args[0] is None:
            return None  # entered before this graph began
        if name == "_enter_inference_mode":
            self._inference = bool(args[0])
            torch.set_grad_enabled(not self._inference)
            return before
        if name == "_exit_inference_mode":
            self._inference, grad = args[0]
            torch.set_grad_enabled(grad)
            return None
        assert callable(node.target)
        result = node.target(*args, **kwargs)
        torch.set_autocast_cache_enabled(False)  # the caller's cache must get no fake tensors
        if self._inference:
            torch.set_grad_enabled(False)  # `enable_grad` does not undo inference mode
        return result
