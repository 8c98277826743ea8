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
    operands: tuple[Call | None, ...]  # the fields of `Operands`
    formula: Formula


@dataclass(eq=False)
class Match:
    root: Value  # the value whose source line is reported
    covers: set[Value]  # what the replacement computes in their stead
    shapes: str  # of its operands, for the report
    replacements: dict[Value, Call] = field(default_factory=dict)
    deferrals: list[Deferral] = field(default_factory=list)
    untrained: set[Value] = field(default_factory=set)  # whose gradient nothing that remains needs
    redrawn: set[Step] = field(default_factory=set)  # whose random numbers the replacement draws
    # The contents that it gives to tensors in place of a covered op, which then gets None for them.
    writes: dict[Value, Call] = field(default_factory=dict)
    obstacle: str | None = None  # why it cannot be replaced
    cost: Cost = None  # from which the policy tells whether replacing it pays
    saved_bytes: int = 0  # that Inductor stores, and a fused op need not
    remainder: str = ""  # what is still stored, or computed twice, once it is replaced
    note: str = ""  # why a larger match is passed over, whether or not this one is replaced
    is_incidental: bool = False  # a reader would not call it that: it is reported only if replaced
    assumptions: Assumptions = field(default_factory=Assumptions)

    def still_needed(self, replaced: Collection["Match"]) -> tuple[Value, Step] | None:
        """A value of the largest size that is computed all the same, and where it is needed.

        Another match among those that are `replaced` does not need what it computes itself.
        """
        gone = {*self.replacements, *(x.value for x in self.deferrals)}
        largest = max(x.numel_hint for x in self.covers | gone)
        for value in sorted(self.covers - gone, key=lambda x: x.step.position):
            is_computed = Load.whole(value).resolved().value in self.covers
            if is_computed and value.numel_hint == largest:
                region = gone.union(self.covers, *(x.covers for x in replaced if value in x.covers))
                if (use := value.use_outside(region)) and use not in self.redrawn:
                    return value, use
        return None


@dataclass(frozen=True)
class Family:
    name: str
    find: Callable[[Trace], Iterable[Match]]
    # These two serve reports alone: what resembles a match, with its obstacle; and the values at
    # which the graph ends in the middle of one.
    near_misses: Callable[[Trace], Iterable[Match]] = lambda _: ()
    unfinished: Callable[[Trace], Iterable[Value]] = lambda _: ()
    # Whether even a declined match keeps later families out: the sides of a box are not a gate.
    is_exclusive: bool = False
    # Called before Inductor gets a graph in which one of its matches is replaced.
    prepare_inductor: Callable[[], None] = lambda: None
