"""The decision on one match, and its wording in a report."""

from collections.abc import Collection
from dataclasses import dataclass

from fused_backend._report import Finding, format_bytes
from fused_backend.graph.insert import Insertion
from fused_backend.graph.match import Family, Match
from fused_backend.graph.work import Estimate


@dataclass
class Verdict:
    family: Family
    match: Match
    reason: str = ""  # why it is left alone
    insertion: Insertion | None = None

    def finding(self, replaced: Collection[Match]) -> Finding:
        match = self.match
        where = match.root.step.source, match.shapes
        if self.reason:
            # With an `Estimate`, the policy has already said what replacing it would save.
            states_stake = match.saved_bytes and not isinstance(match.cost, Estimate)
            stake = f" ({format_bytes(match.saved_bytes)} at stake)" if states_stake else ""
            return Finding(
                self.family.name, False, _joined(self.reason + stake, match.note), *where
            )
        saved, remainder = match.saved_bytes, match.remainder
        if needed := match.still_needed(replaced):
            value, use = needed
            need = "is returned" if use.node.op == "output" else f"is needed at {use.source}"
            saved, remainder = 0, f"the result of {value.origin} {need}, and so is computed twice"
        remainder = _joined(remainder, match.note)
        return Finding(self.family.name, True, "", *where, saved, bool(match.deferrals), remainder)


def _joined(*clauses: str) -> str:
    return "; ".join(filter(None, clauses))
