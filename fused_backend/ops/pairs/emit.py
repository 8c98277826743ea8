"""Generates the C++ of a job's sweeps. csrc/pairs/sweeps.cuh describes its interface."""

import functools
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import torch

from fused_backend.formula.emit import statements
from fused_backend.formula.expr import Expr
from fused_backend.ops.pairs.job import (
    COLUMN,
    COLUMNS,
    OUTPUTS,
    ROWS,
    WIDTH,
    Job,
    extents,
    is_integer,
)
from fused_backend.ops.pairs.reductions import REDUCTIONS
from fused_backend.ops.pairs.sweeps import (
    Correction,
    Sweep,
    parts_of_a_pair,
)

# A record is a C++ struct of values that are hoisted out of the per-pair code. There is one for
# each extent (see `job.extents`) other than that of a pair.
_RECORDS = {0: "Scalars", ROWS: "Row", COLUMNS: "Column"}
_PARAMETERS = {0: "", ROWS: ", const Results& results, int64_t i", COLUMNS: ", int j"}


def sources_of(job: Job) -> list[Expr]:
    """The inputs that the kernels read through `Sources`."""
    return [x for x, role in job.inputs.items() if role in "rcstge"]


def row_results(job: Job) -> list[Expr]:
    return [x for x in job.results if x.op not in OUTPUTS]


class Header(NamedTuple):
    text: str
    record_bytes: int  # enough for `Results`, and for any `Row` or `Column`


@functools.lru_cache(maxsize=1024)
def header(job: Job, sweeps: tuple[Sweep, ...], dtypes: tuple[torch.dtype, ...]) -> Header:
    """`dtypes` are those of the sources."""
    printer = _Printer(job, sweeps, dtypes)
    return Header("\n".join(printer.lines()) + "\n", 8 * printer.most_fields)


class _Printer:
    def __init__(self, job: Job, sweeps: Sequence[Sweep], dtypes: Sequence[torch.dtype]) -> None:
        self._job, self._sweeps = job, sweeps
        self._extents = extents([*job.results, *(x for y in sweeps for x in y.terms)], job.inputs)
        self._dtypes = dict(zip(sources_of(job), dtypes, strict=True))
        self._results = {
            x: f"r{n}" for n, x in enumerate(x for y in sweeps for x, _ in y.reductions)
        }
        self._names = {x: f"results.{name}" for x, name in self._results.items()}
        self._names |= {x: f"scores[{number}]" for number, x in enumerate(job.scores)}
        self._names |= {COLUMN: "j", WIDTH: "x.width"}
        for number, (x, dtype) in enumerate(self._dtypes.items()):
            index = (
                "i" if self._extents[x] & ROWS else 0,
                "j" if self._extents[x] & COLUMNS else 0,
            )
            item = str(dtype).removeprefix("torch.")
            self._names[x] = f"x.sources[{number}].at<{item}>({index[0]}, {index[1]})"
        self.most_fields = max(len(self._results), 1)

    def lines(self) -> Iterator[str]:
        targets = row_results(self._job)
        yield "namespace fused::pairs {"
        yield f"constexpr int kScores = {len(self._job.scores)};"
        yield f"constexpr int kMostMatrices = {max([1, *(len(x.matrices) for x in self._sweeps)])};"
        yield f"struct Sources {{ Source sources[{max(len(self._dtypes), 1)}]; int64_t width; }};"
        yield f"struct Targets {{ void* vectors[{max(len(targets), 1)}]; }};"
        yield self._struct("Results", self._results)
        for number, sweep in enumerate(self._sweeps):
            yield from (f"struct Sweep{number} {{", *self._sweep(sweep), "};")
        yield f"using AllSweeps = List<{', '.join(f'Sweep{n}' for n in range(len(self._sweeps)))}>;"
        written = {
            f"static_cast<{'int64_t' if is_integer(x) else 'float'}*>(out.vectors[{n}])[i] =": x
            for n, x in enumerate(targets)
        }
        parameters = f"{_PARAMETERS[ROWS]}, const Targets& out"
        yield from self._function("void write_row", parameters, statements(written, self._names))
        yield "}"

    def _sweep(self, sweep: Sweep) -> Iterator[str]:
        yield f"static constexpr int kStates = {len(sweep.states)};"
        yield f"static constexpr int kMatrices = {len(sweep.matrices)};"
        yield f"static constexpr bool kTransposed = {int(sweep.is_transposed)};"
        yield f"static constexpr bool kOnlyMarks = {int(sweep.takes_only_marks(self._job))};"
        visits = (
            f"visit({state.kind}{{}}, {number});" for number, state in enumerate(sweep.states)
        )
        yield "template <typename Visit>"
        yield f"FUSED_GENERATED void for_each_state(Visit visit) {{ {' '.join(visits)} }}"
        names = dict(self._names)
        versions = dict(terms=sweep.terms, unmarked_terms=sweep.unmarked_terms(self._job))
        for extent, record in _RECORDS.items():
            hoisted = self._hoisted([*chain(*versions.values())], extent)
            fields = {x: f"f{n}" for n, x in enumerate(hoisted)}
            self.most_fields = max(self.most_fields, len(fields))
            filled = statements({f"out.{name} =": x for x, name in fields.items()}, self._names)
            body = [f"    {record} out;", *filled, "    return out;"]
            yield self._struct(record, fields)
            yield from self._function(f"{record} {record.lower()}", _PARAMETERS[extent], body)
            names |= {x: f"{record.lower()}.{name}" for x, name in fields.items()}
        marks = sweep.marks(self._job).values()
        tests = "".join(f" | is_among({names[column]}, first, count)" for column in marks)
        yield "FUSED_GENERATED bool has_mark(const Row& row, int first, int count) {"
        yield from (f"    return false{tests};", "}")
        records = "".join(f", const {record}& {record.lower()}" for record in _RECORDS.values())
        parameters = f"{records}, int64_t i, int j, const float* scores, float* out"
        for name, terms in versions.items():
            body = statements({f"out[{n}] =": x for n, x in enumerate(terms)}, names)
            yield from self._function(f"void {name}", parameters, body, divide="DividePairs")
        yield "FUSED_GENERATED void finish(const State* states, Results& results) {"
        for expr, number in sweep.reductions:
            kind = REDUCTIONS[expr.op]
            yield f"    {self._names[expr]} = {kind.state}::{kind.result}(states[{number}]);"
        yield "}"
        if sweep.correction:
            yield from self._correction(
                sweep.correction, dict(sweep.reductions)[sweep.correction.finite_max]
            )

    def _correction(self, correction: Correction, state: int) -> Iterator[str]:
        yield f"static constexpr int kSoftmax = {state}, kMarks = {len(correction.columns)};"
        yield "struct Correction {"
        yield from (
            "float finite_max, factor, scores[kMarks + 1]; int64_t columns[kMarks + 1];",
            "};",
        )
        fields = dict(finite_max=correction.finite_max, factor=correction.factor)
        for name in ("columns", "scores"):
            fields |= {f"{name}[{number}]": x for number, x in enumerate(getattr(correction, name))}
        filled = statements({f"out.{name} =": x for name, x in fields.items()}, self._names)
        body = ["    Correction out;", *filled, "    return out;"]
        yield from self._function("Correction correction", _PARAMETERS[ROWS], body)

    def _hoisted(self, terms: list[Expr], extent: int) -> list[Expr]:
        """The largest subexpressions of `terms` with this extent, which go into its record.

        One that stops depending on the pair only in `unmarked_terms` is not hoisted, so that it is
        rounded in the same way as in `terms`.
        """
        parts = (x for x in parts_of_a_pair(terms, self._extents) if self._extents.get(x) == extent)
        return [x for x in parts if x.op != "const" and x is not COLUMN]

    def _struct(self, name: str, fields: dict[Expr, str]) -> str:
        return f"struct {name} {{{''.join(f' {self._type(x)} {y};' for x, y in fields.items())} }};"

    def _type(self, expr: Expr) -> str:
        if expr.op in ("checked_index", "row_argmax"):
            return "int"
        is_whole = expr is WIDTH or not self._dtypes.get(expr, torch.float32).is_floating_point
        return "bool" if expr.is_bool else "int64_t" if is_whole or is_integer(expr) else "float"

    @staticmethod
    def _function(
        head: str, parameters: str, body: list[str], divide: str = "math::Divide"
    ) -> list[str]:
        opening = f"FUSED_GENERATED {head}(const Sources& x{parameters}) {{"
        return [opening, f"    [[maybe_unused]] const {divide} div{{}};", *body, "}"]
