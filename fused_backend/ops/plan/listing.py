"""Finds what a call of an op will launch, with no GPU: it runs on meta tensors, and so does its
backward, and each pass that they reach is planned.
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
    """A call of a public op, without its tensors. Calls that launch the same are equal."""

    op: OpOverload
    arguments: Any  # the positional ones and the named ones
    device: torch.device
    is_symbolic: bool

    @staticmethod
    def of(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> "OpCall":
        """For real or fake arguments, under the call's grad mode."""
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
    """`choice`, where another may be made when the op runs. Kernels are listed for both."""
    run = current.get()
    return choice if run is None else run.choices.setdefault(name, bool(choice))


def by_size(name: str, choice: bool) -> bool:
    """`either`, for a choice that is final once the sizes are. Both must be safe to plan."""
    run = current.get()
    return either(name, choice) if run is not None and run.sizes_may_change else choice


def runs_of(call: OpCall) -> Iterator[Run]:
    """One for each way through the call's choices, the expected one first."""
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
    """Builds, in parallel, those that the calls on GPUs need and the cache lacks."""
    for device in {call.device for call in calls if call.device.type == "cuda"}:
        needed = [kernels_of(call) for call in calls if call.device == device]
        load(set().union(*needed), architecture(device))


def as_one_pass(call: OpCall) -> tuple[Callable[..., Any], list[int]] | None:
    """If the call is no more than one pass: `Pass.for_fixed_layouts`, and which of the call's
    tensors that takes.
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
        if call.is_symbolic:  # the op refuses the guess for a size that depends on data
            return
        raise
    if roots := [x for x in tree_leaves(run.results) if x.requires_grad]:
        with IgnoringAnomalies():
            torch.autograd.backward(roots, [torch.empty_like(x) for x in roots])
