"""Finds the kernels that a call of an op will launch, with no GPU.

The op and its backward run on meta tensors, and each pass that they reach is planned.
"""

from collections.abc import Callable, Collection, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from fused_backend._isolation import in_isolation
from fused_backend._torch import IgnoringAnomalies, OpOverload, example_value, tree_leaves
from fused_backend.build import Kernel, architecture, load
from fused_backend.ops._layout import Ints
from fused_backend.ops._target import assumed, meta_stands_for
from fused_backend.ops.plan.steps import Plan

if TYPE_CHECKING:
    from fused_backend.ops.plan.passes import Pass


@dataclass(frozen=True)
class _Operand:
    shape: Ints
    strides: Ints
    dtype: torch.dtype
    is_trained: bool

    def meta(self) -> Tensor:
        tensor = torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="meta")
        return tensor.requires_grad_(self.is_trained)


class OpCall(NamedTuple):
    """A call of a public op, with only its tensors' metadata. Equal calls need the same kernels."""

    op: OpOverload
    arguments: Any  # (args, kwargs)
    device: torch.device
    is_symbolic: bool

    @staticmethod
    def of(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> "OpCall":
        """Describes a call with real or fake arguments. Use it under that call's grad mode."""
        devices, symbols = [], []

        def number(x: Any) -> Any:
            if not isinstance(x, torch.SymInt | torch.SymFloat | torch.SymBool):
                return x
            symbols.append(x)
            return example_value(x)

        def described(x: Any) -> Any:
            if not isinstance(x, Tensor):
                return number(x)
            devices.append(x.device)
            shape, strides = (tuple(map(number, sizes)) for sizes in (x.shape, x.stride()))
            return _Operand(shape, strides, x.dtype, x.requires_grad and torch.is_grad_enabled())

        arguments = map_aggregate((args, kwargs), described)
        return OpCall(op, arguments, devices[0], bool(symbols))


class Planned(NamedTuple):
    source: "Pass"
    arguments: tuple[Any, ...]
    results: Any
    plan: Plan


@dataclass
class Run:
    """One run of a call on meta tensors."""

    device: torch.device
    sizes_may_change: bool
    choices: dict[str, bool]
    passes: list[Planned] = field(default_factory=list)
    tensors: list[Tensor] = field(default_factory=list)
    results: Any = None


current: ContextVar[Run | None] = ContextVar("current", default=None)


def either(name: str, choice: bool) -> bool:
    """Returns `choice`, and marks it as a branch that may go the other way when the op runs.

    While kernels are listed, the op is run again with the opposite answer, so that the kernels of
    both branches are built. `name` identifies the branch.
    """
    run = current.get()
    return choice if run is None else run.choices.setdefault(name, bool(choice))


def by_size(name: str, choice: bool) -> bool:
    """Like `either`, for a choice that depends only on sizes.

    Both branches are listed only if the sizes may change. Each must be safe to plan at any size.
    """
    run = current.get()
    return either(name, choice) if run is not None and run.sizes_may_change else choice


def runs_of(call: OpCall) -> Iterator[Run]:
    """Yields a run for each combination of the call's `either` choices, the expected one first."""
    waiting: list[dict[str, bool]] = [{}]
    while waiting:
        run = Run(call.device, call.is_symbolic or assumed().large_batch, waiting.pop())
        settled = len(run.choices)
        in_isolation(lambda run=run: _run(call, run))  # type: ignore[misc]
        made = list(run.choices.items())
        waiting += [
            dict([*made[:i], (made[i][0], not made[i][1])]) for i in range(settled, len(made))
        ]
        yield run


def kernels_of(call: OpCall) -> set[Kernel]:
    return {kernel for run in runs_of(call) for x in run.passes for kernel in x.plan.kernels}


def load_kernels_of(calls: Collection[OpCall]) -> None:
    """Loads the kernels of the calls that are on GPUs, and builds the missing ones in parallel."""
    for device in {call.device for call in calls if call.device.type == "cuda"}:
        needed = [kernels_of(call) for call in calls if call.device == device]
        load(set().union(*needed), architecture(device))


def as_one_pass(call: OpCall) -> tuple[Callable[..., Any], list[int]] | None:
    """Returns a shortcut for a call that consists of exactly one pass, and otherwise None.

    The shortcut is the function from `Pass.for_fixed_layouts`, and the positions, among the call's
    tensors, of those that the function takes.
    """
    run = next(runs_of(call))
    if len(run.passes) != 1 or (sole := run.passes[0]).results is not run.results:
        return None
    positions = {id(tensor): position for position, tensor in enumerate(run.tensors)}
    taken = [id(x) for x in tree_leaves(sole.arguments) if isinstance(x, Tensor)]
    if not positions.keys() >= set(taken):
        return None
    return sole.source.for_fixed_layouts(sole.arguments), [positions[x] for x in taken]


def _run(call: OpCall, run: Run) -> None:
    def made(x: Any) -> Any:
        if isinstance(x, _Operand):
            run.tensors.append(x := x.meta())
        return x

    current.set(run)
    meta_stands_for.set(call.device)
    args, kwargs = map_aggregate(call.arguments, made)
    try:
        run.results = call.op(*args, **kwargs)
    except ValueError:
        if call.is_symbolic:  # the op has rejected the value guessed for a data-dependent size
            return
        raise
    if roots := [x for x in tree_leaves(run.results) if x.requires_grad]:
        with IgnoringAnomalies():
            torch.autograd.backward(roots, [torch.empty_like(x) for x in roots])
