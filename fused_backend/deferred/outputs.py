"""Turns what a rewritten graph returns into what the program expects."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, fx

from fused_backend._torch import FakeTensor, has_saved_tensor_hooks
from fused_backend.deferred.head import Formula, Operands, logits_of
from fused_backend.deferred.logits import Defer, DeferredLogits, LogitsAtGraphBreak

# After the logits were read in this many successive calls, the graph is recompiled to store them. A
# single read may only be for a log line, at the first step or at every hundredth.
_READS_TO_STORE = 2

Place = TypeVar("Place", fx.Node, int)


@dataclass(eq=False)
class Site:
    """Counts the reads of the logits that one line of the program makes, across recompilations."""

    stores: bool = False  # the program reads them, so deferring would only compute them twice
    _calls: int = 0
    _last_read: int = -1
    _reads_in_a_row: int = 0

    def new_call(self) -> Callable[[], None]:
        """Starts a new call. Returns the callback to run when that call's logits are read."""
        if has_saved_tensor_hooks():  # a checkpoint must find the same graph when it recomputes
            return lambda: None
        self._calls = call = self._calls + 1

        def note_read() -> None:
            if call != self._last_read:
                follows = abs(call - self._last_read) == 1
                self._last_read, self._reads_in_a_row = call, self._reads_in_a_row * follows + 1
                self.stores |= self._reads_in_a_row >= _READS_TO_STORE

        return note_read


@dataclass(frozen=True)
class Slot(Generic[Place]):
    """Where an operand of a head is: first an FX node, later an index into the graph's results."""

    value: Place
    source: Place  # receives the gradient: `value` itself, or the input that `value` is a cast of
    is_exposed: bool  # the program can write to it, so it must be copied


class DeferredOutput(NamedTuple):
    positions: tuple[int, ...]
    operands: list[Slot[int] | None]
    formula: Formula
    site: Site


def with_deferred_outputs(
    compiled: Callable[..., Sequence[Any]],
    outputs: Sequence[DeferredOutput],
    count: int,
    at_graph_break: bool,
) -> Callable[..., Sequence[Any]]:
    """Wraps `compiled` so that it returns deferred logits at the positions of `outputs`.

    `compiled` returns the `count` ordinary results first, and then the heads' operands.
    """
    kind = LogitsAtGraphBreak if at_graph_break else DeferredLogits

    def defer(output: DeferredOutput, results: Sequence[Any]) -> Tensor:
        operands = Operands(*(_operand(slot, results) for slot in output.operands))
        sources = (slot and results[slot.source] for slot in output.operands)
        # DDP calls the graph with fake tensors while it compiles.
        if isinstance(operands.hidden, FakeTensor):
            return logits_of(operands, output.formula).requires_grad_()
        return Defer.apply(kind, operands, output.formula, output.site.new_call(), *sources)

    @torch.compiler.disable
    def run(*args: Any) -> Sequence[Any]:
        results, logits = compiled(*args), dict[int, Tensor]()
        for output in outputs:
            logits |= dict.fromkeys(output.positions, defer(output, results))
        others = iter(results)
        return tuple(logits[i] if i in logits else next(others) for i in range(count + len(logits)))

    return run


def _operand(slot: Slot[int] | None, results: Sequence[Any]) -> Any:
    if slot is None:
        return None
    tensor = results[slot.value].detach()
    return tensor.clone() if slot.is_exposed else tensor
