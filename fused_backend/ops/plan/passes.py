"""A pass of an op, which is planned once for each layout of its arguments and then replayed."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from fused_backend._torch import tree_any
from fused_backend.ops.plan import listing
from fused_backend.ops.plan.program import Program
from fused_backend.ops.plan.steps import VECTOR_BYTES, Plan

# A tensor is described by the arguments of `Plan.argument`, and a list by `list` and its items.
_Description = tuple[Any, ...]
_PLAIN = frozenset({type(None), bool, int, float, str, torch.dtype})


class Pass:
    """The GPU implementation of a raw op. Calling it with real tensors returns the results.

    `results(*arguments)` allocates the results without filling them: a tensor, or a tuple or list
    of tensors and Nones. It also runs on fake tensors, so it must not branch on a size.
    `steps(plan, results, *arguments)` records in the plan how they are filled. The arguments are
    those of the op's schema.
    """

    def __init__(self, results: Callable[..., Any], steps: Callable[..., None]) -> None:
        self._results, self._steps = results, steps

    def __call__(self, *arguments: Any) -> Any:
        tensors: list[Tensor] = []
        addresses: list[int] = []
        described = _describe(arguments, tensors, addresses)
        return self._program(described, tensors).run(tensors, addresses)

    def over_first_argument(self) -> "Pass":
        """Returns a variant of this pass that writes its first result over its first argument.

        This pass must return a list. The variant returns only the remaining results.
        """
        return Pass(
            lambda *args: self._results(*args)[1:],
            lambda plan, others, *args: self._steps(plan, [args[0], *others], *args),
        )

    def fake(self, *arguments: Any) -> Any:
        results = self._results(*arguments)
        if (run := listing.current.get()) is not None:
            plan, _ = self.plan(_describe(arguments, [], []), run.device)
            run.passes.append(listing.Planned(self, arguments, results, plan))
        return results

    def plan(self, described: _Description, device: torch.device) -> tuple[Plan, Any]:
        """Returns the plan for the described arguments, and the buffers of its results."""
        arguments = _rebuilt(described, (plan := Plan(device)).argument)
        self._steps(plan, results := self._results(*arguments), *arguments)
        return plan, results

    def for_fixed_layouts(self, arguments: tuple[Any, ...]) -> Callable[..., Any]:
        """Returns a faster form of the pass, which takes only the tensors among `arguments`.

        Their shapes, strides and dtypes must be the same in every call, because it does not check
        them. It keeps no reference to any tensor.
        """
        described, usual = _describe(arguments, [], []), list[Program]()

        def run(*tensors: Tensor) -> Any:
            addresses = [*map(Tensor.data_ptr, tensors)]
            is_aligned = math.gcd(VECTOR_BYTES, *addresses) == VECTOR_BYTES
            is_usual = is_aligned and len({*addresses}) == len(addresses)
            for program in usual if is_usual else ():
                if not program.settings or program.holds():
                    return program.run(tensors, addresses)
            given = iter(tensors)
            current = _rebuilt(described, lambda *_: next(given))
            program = self._program(_describe(current, [], []), tensors)
            if is_usual:
                usual.append(program)
            return program.run(tensors, addresses)

        return run

    def call_site(self) -> Callable[..., Any]:
        """Returns a faster form of the pass, for calls that differ only in tensor addresses."""
        known: Callable[..., Any] | None = None
        places: list[tuple[int, bool]] = []  # (position, is a list) of each tensor argument

        def run(*arguments: Any) -> Any:
            nonlocal known, places
            if known is None:
                holders = (i for i, x in enumerate(arguments) if tree_any(torch.is_tensor, x))
                places = [(i, not torch.is_tensor(arguments[i])) for i in holders]
                known = self.for_fixed_layouts(arguments)
            tensors: list[Tensor] = []
            for position, is_list in places:
                tensors += arguments[position] if is_list else (arguments[position],)
            return known(*tensors)

        return run

    def _program(self, described: _Description, tensors: Sequence[Tensor]) -> Program:
        programs = programs_for(self, described)
        for program in programs:
            if program.holds():
                return program
        device = torch.device("cuda", max(x.get_device() for x in tensors))
        programs.append(program := Program(*self.plan(described, device)))
        return program


@functools.lru_cache(maxsize=4096)
def programs_for(_: Pass, described: _Description) -> list[Program]:
    """Returns the cached list of programs, one for each combination of settings seen so far."""
    return []


def _describe(arguments: Iterable[Any], tensors: list[Tensor], addresses: list[int]) -> Any:
    """Returns a hashable description of everything in `arguments` that a plan may depend on.

    It also appends the tensors to `tensors`, and their addresses to `addresses`.
    """
    described: list[Any] = []
    for x in arguments:
        if type(x) in _PLAIN:
            described.append(x)
        elif isinstance(x, Tensor):
            tensors.append(x)
            addresses.append(address := x.data_ptr())
            skew, twin = address % VECTOR_BYTES, addresses.index(address)
            described.append((x.dtype, x.shape, x.stride(), x.get_device(), skew, twin))
        else:
            described.append((list, *_describe(x, tensors, addresses)))
    return tuple(described)


def _rebuilt(described: _Description, tensor: Callable[..., Any]) -> list[Any]:
    """Rebuilds the arguments from their description, calling `tensor` to make each tensor."""

    def rebuilt(x: _Description) -> Any:
        return _rebuilt(x[1:], tensor) if x[0] is list else tensor(*x)

    return [rebuilt(x) if type(x) is tuple else x for x in described]
