"""What a pattern finds, and how the backend asks for it."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from fused_backend.deferred.head import Formula
from fused_backend.graph.call import Call
from fused_backend.graph.sizes import Assumptions
from fused_backend.graph.trace import Step, Trace, Value
from fused_backend.graph.views import Load
from fused_backend.graph.work import Cost


class Deferral(NamedTuple):
    """An output of the graph that is computed only if it is read: the logits of a head."""

    value: Value
    operands: tuple[Call | None, ...]  # the fields of `Operands` in deferred/head.py
    formula: Formula


@dataclass(eq=False)
class Match:
    """A computation that a family has recognised, with the calls that would replace it."""

    root: Value  # the value whose source line is reported
    covers: set[Value]  # the values whose computation the replacement takes over
    shapes: str  # the operands' shapes, for the report
    replacements: dict[Value, Call] = field(default_factory=dict)
    deferrals: list[Deferral] = field(default_factory=list)
    # Replaced values whose gradient is not needed after the rewrite.
    untrained: set[Value] = field(default_factory=set)
    # Random ops, such as dropout, that the replacement performs itself.
    replaced_random_steps: set[Step] = field(default_factory=set)
    # The in-place writes that the replacement takes over from a covered op, and the new contents of
    # each. The covered op is then passed None for those tensors.
    writes: dict[Value, Call] = field(default_factory=dict)
    obstacle: str | None = None  # why it cannot be replaced
    cost: Cost = None  # the policy decides from this whether replacing it pays
    saved_bytes: int = 0  # size of the tensors that Inductor stores and the fused op does not
    remainder: str = ""  # what is still stored, or computed twice, once it is replaced
    note: str = ""  # why a larger match was not taken; reported whether or not this one is replaced
    # It has the family's form by coincidence, like a width times a height for a gate, so it is
    # reported only if it is replaced.
    is_incidental: bool = False
    assumptions: Assumptions = field(default_factory=Assumptions)

    def still_needed(self, replaced: Collection["Match"]) -> tuple[Value, Step] | None:
        """Returns a covered value of the largest size that must still be computed, and its user.

        A use inside another of the `replaced` matches does not count if that match covers the value
        too, and so computes it itself.
        """
        gone = {*self.replacements, *(x.value for x in self.deferrals)}
        largest = max(x.numel_hint for x in self.covers | gone)
        for value in sorted(self.covers - gone, key=lambda x: x.step.position):
            is_computed = Load.whole(value).resolved().value in self.covers
            if is_computed and value.numel_hint == largest:
                region = gone.union(self.covers, *(x.covers for x in replaced if value in x.covers))
                if (use := value.use_outside(region)) and use not in self.replaced_random_steps:
                    return value, use
        return None


@dataclass(frozen=True)
class Family:
    """A kind of computation that the backend recognises, such as losses or convolutions."""

    name: str
    find: Callable[[Trace], Iterable[Match]]
    # These two are used only for reports. `near_misses` yields computations that resemble a match,
    # each with its obstacle. `unfinished` yields the values at which the graph ends in the middle
    # of a match.
    near_misses: Callable[[Trace], Iterable[Match]] = lambda _: ()
    unfinished: Callable[[Trace], Iterable[Value]] = lambda _: ()
    # Whether even a declined match hides its values from later families. For example, the width
    # times the height of a box must not be matched as a gate.
    is_exclusive: bool = False
    # Called before Inductor gets a graph in which one of its matches is replaced.
    prepare_inductor: Callable[[], None] = lambda: None
