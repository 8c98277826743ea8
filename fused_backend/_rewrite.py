"""Takes a graph through the rewrite: record, match, apply the policy, build kernels, splice."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from typing import Any

from torch import fx

from fused_backend._breaks import break_notes
from fused_backend._deferring import Deferring
from fused_backend._isolation import in_isolation
from fused_backend._options import Options
from fused_backend._report import Report
from fused_backend._verdict import Verdict
from fused_backend._warn import warn_once
from fused_backend.build import BuildError
from fused_backend.graph.insert import Insertion, Obstacle
from fused_backend.graph.match import Family, Match
from fused_backend.graph.modes import Modes
from fused_backend.graph.nodes import bodies, target_name
from fused_backend.graph.record import Unrecordable, record
from fused_backend.graph.splice import splice, turn_inference_mode_into_no_grad
from fused_backend.graph.trace import Step, Trace, Value
from fused_backend.ops._library import UNDISPATCHED
from fused_backend.ops.plan.listing import load_kernels_of
from fused_backend.patterns import families_except, is_promising, suspects
from fused_backend.patterns.policy import decide
from fused_backend.patterns.probe import card_of

# The higher-order ops behind `checkpoint`, `nested_compile_region` and `torch.cond`. Autograd
# differentiates their bodies as it does a whole graph.
_CHECKPOINT = "tag_activation_checkpoint"
_REWRITTEN_BODIES = (_CHECKPOINT, "invoke_subgraph", "cond")
OVERLOOKED = (
    "the names of the graph's functions gave no sign of it, so it is not looked for when compiling."
    " Please report this program as a bug"
)


@dataclass
class Rewrite(AbstractContextManager["Rewrite"]):
    """The changes to a graph and to the bodies (subgraphs) of its higher-order ops.

    Call `stage`, `build` and `apply` in that order. Until `apply`, the changes only add nodes.
    """

    options: Options
    # Whether someone will read the report. If so, every family searches every graph, and also looks
    # for near misses. This does not change what is replaced.
    explains: bool = False
    _verdicts: list[tuple[Trace, list[Verdict]]] = field(default_factory=list)
    _notes: list[str] = field(default_factory=list)
    _undo: ExitStack = field(default_factory=ExitStack)
    _deferring: Deferring = field(init=False)

    def __exit__(self, *error: object) -> None:
        """Removes the nodes that were staged but not applied."""
        self._undo.close()

    def stage(self, module: fx.GraphModule) -> None:
        """Finds the matches, and adds nodes for those that are accepted.

        The graph is assumed to start under the caller's current grad and autocast modes.
        """
        modes, self._deferring = Modes.current(), Deferring(module, self.options)
        in_isolation(lambda: self._stage(module, modes, is_whole=True))

    def build(self) -> None:
        """Builds and loads the kernels now, so that a failure declines the matches.

        If the kernels were built on first use, the same failure would be an error at run time.
        """
        staged = [v for _, verdicts in self._verdicts for v in verdicts if v.insertion]
        try:
            load_kernels_of({call for v in staged if v.insertion for call in v.insertion.calls})
        except BuildError as error:
            warn_once("build", f"running through Inductor alone, because {error}")
            self._undo.close()
            for verdict in staged:
                verdict.insertion, verdict.reason = None, str(error).splitlines()[0]

    def apply(self) -> bool:
        """Splices the staged nodes into the graphs. Returns whether anything was replaced."""
        changes = [(t, [v.insertion for v in vs if v.insertion]) for t, vs in self._verdicts]
        changes = [(trace, insertions) for trace, insertions in changes if insertions]
        if changes and self.options.downstream == "inductor":
            from fused_backend import _inductor  # which loads Inductor

            _inductor.repair_data_dependent_views()
            for op in UNDISPATCHED:
                _inductor.call_undispatched(op)
            for family in {v.family for _, vs in self._verdicts for v in vs if v.insertion}:
                family.prepare_inductor()
        for trace, insertions in changes:
            for insertion in insertions:
                insertion.match.assumptions.guard()
            self._deferring.apply(insertions)
            splice(trace, insertions)
        for trace, _ in self._verdicts if changes else ():
            turn_inference_mode_into_no_grad(trace)
        return bool(changes)

    def around(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps the compiled, rewritten graph so that it returns the original graph's outputs."""
        return self._deferring.around(compiled)

    def report(self) -> Report:
        replaced = [v.match for _, verdicts in self._verdicts for v in verdicts if v.insertion]
        findings = [
            verdict.finding(replaced)
            for _, verdicts in self._verdicts
            for verdict in sorted(verdicts, key=lambda v: v.match.root.step.position)
            if not (verdict.reason and verdict.match.is_incidental)
        ]
        return Report(findings, self._notes)

    def _stage(
        self,
        module: fx.GraphModule,
        modes: Modes,
        is_whole: bool = False,
        is_recomputed: bool = False,
    ) -> None:
        disabled = self.options.disable
        promising = is_promising(module, disabled)
        if not (self.explains or promising):
            return
        try:
            trace = record(module, modes)
        except Unrecordable as reason:
            if promising:
                self._notes.append(f"A graph was left to Inductor because {reason}.")
            return
        self._notes += trace.notes if promising else []
        trace.policy, trace.is_whole, trace.is_recomputed = (
            self.options.policy,
            is_whole,
            is_recomputed,
        )
        if is_whole:
            trace.why_not_deferred = self._deferring.obstacle
        likely = suspects(module, disabled)
        verdicts = list(self._judge(trace, likely))
        self._verdicts.append((trace, verdicts))
        if self.explains:
            self._explain(trace, likely, verdicts)
        for body, callers in bodies(module).items():
            steps = [trace.steps[node] for node in callers]
            is_read = target_name(callers[0]) in _REWRITTEN_BODIES
            if is_promising(body, disabled) or (self.explains and is_read):
                self._stage_body(body, steps)

    def _stage_body(self, body: fx.GraphModule, callers: list[Step]) -> None:
        first, name = callers[0], target_name(callers[0].node)
        if first.skipped:
            return  # the trace's notes say why
        if name not in _REWRITTEN_BODIES:
            self._notes.append(f"Nothing is replaced in the body of {name} at {first.source}.")
        elif any(step.modes != first.modes or step.skipped for step in callers):
            self._notes.append(
                f"Nothing is replaced in the region at {first.source}, because its calls differ in"
                " their grad mode, autocast or kind of tensor."
            )
        else:
            self._stage(body, first.modes, is_recomputed=name == _CHECKPOINT)

    def _judge(self, trace: Trace, families: list[Family]) -> Iterator[Verdict]:
        claimed, replaced = trace.claimed, set[Value]()
        for family in families:
            # A match that covers a value which an earlier family has replaced is skipped. To
            # compute that value again, it would need the ops that were to be removed.
            by_other_families = {*replaced}
            for match in family.find(trace):
                is_claimed = match.root in claimed or not claimed.isdisjoint(match.replacements)
                if is_claimed or not by_other_families.isdisjoint(match.covers):
                    continue
                verdict = self._verdict(trace, family, match)
                replaced.update(match.replacements if verdict.insertion else ())
                if verdict.insertion or family.is_exclusive:
                    claimed |= match.covers
                yield verdict

    def _explain(self, trace: Trace, judged: list[Family], verdicts: list[Verdict]) -> None:
        """Adds near misses and graph breaks to the report.

        This affects only the report, so a failure here must not prevent any replacement.
        """
        try:
            families = families_except(self.options.disable)
            verdicts += list(self._left_alone(trace, families, judged, verdicts))
            self._notes += break_notes(trace, families, [v.match for v in verdicts if v.insertion])
        except Exception as error:
            warn_once("report", f"a report lacks its near misses, because of {error!r}")

    def _left_alone(
        self, trace: Trace, families: list[Family], judged: list[Family], verdicts: list[Verdict]
    ) -> Iterator[Verdict]:
        """Yields all near misses, and the matches of the families that are not in `judged`."""
        claimed = {value for verdict in verdicts for value in verdict.match.covers}
        for family in families:
            overlooked = () if family in judged else family.find(trace)
            for match in (*overlooked, *family.near_misses(trace)):
                if match.root not in claimed and claimed.isdisjoint(match.covers):
                    claimed |= match.covers
                    yield Verdict(family, match, match.obstacle or OVERLOOKED)

    def _reason_to_decline(self, match: Match) -> str:
        device = match.root.device.type
        if match.obstacle:
            return match.obstacle
        if device not in ("cpu", "cuda"):
            return f"the kernels run on CUDA, not on {device}"
        if self.options.policy == "always":
            return ""
        if device == "cpu":
            return "the tensors are on the CPU, and the kernels run on CUDA"
        return decide(match.cost, card_of(match.root.device), self.options.policy) or ""

    def _verdict(self, trace: Trace, family: Family, match: Match) -> Verdict:
        """Inserts the match's nodes, unless it is declined."""
        if reason := self._reason_to_decline(match):
            return Verdict(family, match, reason)
        insertion = Insertion(trace, match)
        self._undo.callback(insertion.remove)
        try:
            insertion.add()
        except Obstacle as obstacle:
            insertion.remove()
            return Verdict(family, match, str(obstacle))
        return Verdict(family, match, insertion=insertion)
