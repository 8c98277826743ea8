"""What the backend found in a program, and what it did about it."""

from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Finding:
    """One computation of a known family."""

    family: str
    replaced: bool
    reason: str  # why it was left alone; empty if it was replaced
    source: str  # file.py:line
    shapes: str = ""
    saved_bytes: int = 0  # size of the tensors that Inductor stores and the fused op does not
    deferred: bool = False  # the graph returns logits that are computed only if they are read
    remainder: str = ""  # what is still stored or computed twice, although it was replaced

    @property
    def outcome(self) -> str:
        if not self.replaced:
            return f"left alone: {self.reason}"
        done = "replaced, with the logits deferred" if self.deferred else "replaced"
        return f"{done}, but {self.remainder}" if self.remainder else done

    def __str__(self) -> str:
        saved = f", saving {format_bytes(self.saved_bytes)}" if self.saved_bytes else ""
        return f"{self.family} at {self.source} ({self.shapes}): {self.outcome}{saved}"


@dataclass
class Report:
    matches: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # about graph breaks and unanalysed graphs

    def extend(self, other: "Report") -> None:
        self.matches += other.matches
        self.notes += [note for note in other.notes if note not in self.notes]

    def __str__(self) -> str:
        rows = [
            (m.family, m.source, m.shapes, format_bytes(m.saved_bytes), m.outcome)
            for m in self.matches
        ]
        lines = table([("family", "source", "shapes", "saves", "outcome"), *rows]) if rows else []
        replaced = sum(match.replaced for match in self.matches)
        total = f"{replaced} of {len(rows)} matches replaced." if rows else "Nothing to replace."
        return "\n".join([*lines, total, *self.notes])


def format_bytes(count: int) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} B" if count else "-"


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
