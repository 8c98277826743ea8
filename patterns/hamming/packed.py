"""Traces a sum back to the xor of two packed codes, and proves that it is that xor's popcount.

The program's integer ops are run symbolically, on the forms of bit_forms.py. A dimension along
which only the program's constants vary, as in `x[..., None] >> arange(8)`, is unrolled.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from fused_backend.graph.call import Call
from fused_backend.graph.sizes import Size, size_hint
from fused_backend.graph.trace import Value
from fused_backend.graph.values import fill_of, is_cast, reduced_dims
from fused_backend.graph.views import Axis, Load
from fused_backend.ops.hamming.operands import COUNTS, WORDS
from fused_backend.ops.hamming.table import ENTRIES
from fused_backend.patterns.hamming.bit_forms import Form, NotLinear, width_of, word

_MOST_POSITIONS = 64  # the limit on the product of the unrolled dimensions' sizes
_MOST_STEPS, _DEEPEST = 2000, 150
_LARGEST_IN_FLOATS = 256  # bfloat16 holds all whole numbers up to this
_ALIASES = dict(
    __rshift__="bitwise_right_shift",
    __lshift__="bitwise_left_shift",
    __and__="bitwise_and",
    __xor__="bitwise_xor",
)


class BitCount(NamedTuple):
    a: Load
    b: Load
    inner: tuple[Axis, ...]  # along the words
    covers: set[Value]
    counts_matches: bool
    # A lookup table whose values are summed. Only the device can check that they are popcounts.
    table: Call | None = None
    table_length: Size = ENTRIES


class _Varies(Exception):
    """A constant varies along the axis given as the argument, which must therefore be unrolled."""


def bit_count(summed: Load, inner: tuple[Axis, ...]) -> BitCount | None:
    """The bit count that summing `summed` along the `inner` axes computes, if it computes one."""
    sizes = dict(zip(summed.index, summed.value.shape, strict=True))
    if not inner or not sizes.keys() >= {*inner}:
        return None
    unrolled: dict[Axis, Size] = {}
    while True:
        reader = _Reader()
        try:
            total = reader.total(summed, unrolled)
            break
        except _Varies as varies:
            if (axis := varies.args[0]) not in inner:
                return None
            unrolled[axis] = sizes[axis]
        except NotLinear:
            return None
    if not reader.sides:
        return None
    width = width_of(reader.sides[0].value.dtype)
    differing = Form(0, dict.fromkeys(range(width), 1))
    if total not in (differing, Form(width) - differing):
        return None
    along_words = tuple(axis for axis in inner if axis not in unrolled)
    return BitCount(*reader.sides, along_words, reader.covers, total != differing)


def table_count(summed: Load, inner: tuple[Axis, ...]) -> BitCount | None:
    """Like `bit_count`, where `summed` is a table tensor indexed by the xor of two bytes."""
    covers, casts = set[Value](), list[torch.dtype]()
    while is_cast(summed.value) or summed.through_view():
        covers.add(summed.value)
        casts.insert(0, summed.value.dtype)
        summed = summed.through_view() or summed.broadcast(summed.value.args[0])
    lookup, reader = summed.value, _Reader()
    if lookup.name != "index" or not len(lookup["indices"]) == 1 == lookup.args[0].ndim:
        return None
    table, (index,) = lookup.args[0], lookup["indices"]
    is_whole = size_hint(table.shape[0]) >= ENTRIES and table.device == lookup.device
    # If the table is a literal, `bit_count` has already found that it does not count bits.
    is_known = Load.whole(table).resolved().value.name == "literal"
    if (
        is_known
        or not is_whole
        or index.dtype not in (torch.int32, torch.int64)
        or table.requires_grad
    ):
        return None
    try:
        form = reader.exact(summed.broadcast(index))
    except (NotLinear, _Varies):
        return None
    if not reader.sides or reader.sides[0].value.dtype != torch.uint8 or form != word(torch.uint8):
        return None
    entries = Call.of(table).index_select(0, Call(torch.arange, ENTRIES, device=table.device))
    entries = functools.reduce(lambda x, dtype: x.to(dtype), casts, entries)
    covers |= {lookup, *reader.covers}
    return BitCount(*reader.sides, inner, covers, False, entries, table.shape[0])


class _Reader:
    """Computes the form of each value.

    An integer's form is correct modulo 2^width. That of a float or a bool is exact.
    """

    def __init__(self) -> None:
        self.sides: tuple[Load, Load] | None = None
        self.covers: set[Value] = set()
        self._forms: dict[Load, Form] = {}
        self._depth = 0

    def total(self, load: Load, unrolled: dict[Axis, Size]) -> Form:
        if not all(isinstance(size, int) for size in unrolled.values()):
            raise NotLinear
        choices = itertools.product(
            *(range(min(x, _MOST_POSITIONS + 1)) for x in unrolled.values())
        )
        total = Form()
        for number, positions in enumerate(choices):
            if number == _MOST_POSITIONS:
                raise NotLinear
            at: dict[Any, int] = dict(zip(unrolled, positions, strict=True))
            term = self.exact(Load(load.value, tuple(at.get(i, i) for i in load.index)))
            if term.bounds[0] < 0:  # A sum in floats or in bools would not cancel it exactly.
                raise NotLinear
            total += term
        return total

    def exact(self, load: Load) -> Form:
        form, dtype = self._form(load), load.value.dtype
        return form.exact(dtype) if dtype in WORDS else form

    def _form(self, load: Load) -> Form:
        if load not in self._forms:
            self._depth += 1
            if self._depth > _DEEPEST or len(self._forms) > _MOST_STEPS:
                raise NotLinear
            form = self._forms[load] = self._computed(load)
            self._depth -= 1
            if any(x in self.covers for x in load.value.inputs) or form.weights:
                self.covers.add(load.value)
        return self._forms[load]

    def _computed(self, load: Load) -> Form:
        value = load.value
        name, dtype = _ALIASES.get(value.name, value.name), value.dtype
        if viewed := load.through_view():
            return self._form(viewed)
        if is_cast(value):
            return _converted(self.exact(load.broadcast(value.args[0])), dtype)
        if name in ("ne", "gt", "eq"):
            return self._test(load, name)
        if dtype not in WORDS or (value.in_place and {x.dtype for x in value.inputs} != {dtype}):
            raise NotLinear
        if name in ("arange", "literal") or fill_of(value) is not None:
            return Form(_constant(load))
        if name == "bitwise_xor" and len(value.inputs) == 2:
            return self._word(load)
        if name == "sum":
            return self._sum(load)
        if name == "index" and len(value["indices"]) == 1 == value.args[0].ndim:
            return self._looked_up(load, value.args[0], value["indices"][0])
        if name not in _STEPS or value.get("alpha") not in (None, 1):
            raise NotLinear
        if name == "div" and value.get("rounding_mode") != "floor":
            raise NotLinear
        operands = (self._operand(load, x, dtype) for x in value.args[:2])
        return _STEPS[name](dtype, *operands)

    def _operand(self, load: Load, given: Any, dtype: torch.dtype) -> Form:
        """The form of an op's argument, modulo 2^width of `dtype`."""
        if isinstance(given, Value):
            source = load.broadcast(given)
            return self._form(source) if given.dtype == dtype else self.exact(source)
        if type(given) is not int:
            raise NotLinear
        return Form(given)

    def _word(self, load: Load) -> Form:
        """The form of the codes' xor. If both were cast from one narrower dtype, it uses theirs."""
        a, b = (load.broadcast(x).resolved() for x in load.value.inputs)
        dtype = load.value.dtype
        if not a.value.dtype == b.value.dtype == dtype:
            raise NotLinear
        if is_cast(a.value) and is_cast(b.value):
            narrow, other = (x.value.args[0].dtype for x in (a, b))
            if narrow == other and narrow in WORDS and narrow.itemsize < dtype.itemsize:
                a, b = (x.broadcast(x.value.args[0]).resolved() for x in (a, b))
        if self.sides not in (None, (a, b)):
            raise NotLinear
        self.sides = a, b
        return word(a.value.dtype).exact(a.value.dtype)

    def _test(self, load: Load, name: str) -> Form:
        """The form of a comparison of a single bit with zero."""
        tested, zero = load.value.args[:2]
        if load.value.in_place or type(zero) is not int or zero:
            raise NotLinear
        form = self.exact(load.broadcast(tested))
        if name == "gt" and form.bounds[0] < 0:
            raise NotLinear
        bit = _converted(form, torch.bool)
        return Form(1) - bit if name == "eq" else bit

    def _sum(self, load: Load) -> Form:
        value, source = load.value, load.value.args[0]
        if source.dtype.is_floating_point:
            raise NotLinear
        dims = reduced_dims(value)
        own = {Axis(-_DEEPEST - dim): source.shape[dim] for dim in dims}
        kept = (i for d, i in enumerate(load.index) if not (value.get("keepdim") and d in dims))
        index = [Axis(-_DEEPEST - d) if d in dims else next(kept) for d in range(source.ndim)]
        return self.total(load.into(source, index), own)

    def _looked_up(self, load: Load, table: Value, index: Value) -> Form:
        size = table.shape[0]
        if index.dtype not in (torch.int32, torch.int64) or not isinstance(size, int):
            raise NotLinear
        entries = [self.exact(Load(table, (place,))).number for place in range(size)]
        return self.exact(load.broadcast(index)).through_table(entries)


def _constant(load: Load) -> int:
    value = load.value
    if load.axes and value.name in ("arange", "literal"):
        raise _Varies(load.axes[0])
    if value.name == "literal":
        number = value.args[0]
        for position in load.index:
            number = number[position]
    elif value.name == "arange" and isinstance(position := load.index[0], int):
        number = (value.get("start") or 0) + position * (value.get("step") or 1)
    else:
        number = fill_of(value)
    if type(number) is not int:
        raise NotLinear
    return number


def _converted(form: Form, dtype: torch.dtype) -> Form:
    if dtype == torch.bool:
        if form.constant or len(form.weights) > 1:
            raise NotLinear
        return Form(0, dict.fromkeys(form.weights, 1))
    is_small = max(map(abs, form.bounds)) <= _LARGEST_IN_FLOATS
    if dtype not in WORDS and not (dtype in COUNTS and is_small):
        raise NotLinear
    return form


def _log2(form: Form, dtype: torch.dtype) -> int:
    number = form.exact(dtype).number
    if number <= 0 or number.bit_count() != 1:
        raise NotLinear
    return number.bit_length() - 1


def _count(form: Form, dtype: torch.dtype) -> int:
    if not 0 <= form.number < width_of(dtype):
        raise NotLinear
    return form.number


def _commuting(step: Callable[[torch.dtype, Form, int], Form]) -> Callable[..., Form]:
    """Lets `step` take its operands in either order. One of the two must be a constant."""
    return lambda dtype, x, y: step(dtype, y, x.number) if y.weights else step(dtype, x, y.number)


_STEPS: dict[str, Callable[..., Form]] = dict(
    add=lambda _, x, y: x + y,
    sub=lambda _, x, y: x - y,
    rsub=lambda _, x, y: y - x,
    mul=_commuting(lambda _, x, factor: x.times(factor)),
    bitwise_not=lambda _, x: Form(-1) - x,
    bitwise_and=_commuting(lambda dtype, x, mask: x.masked(mask, width_of(dtype))),
    bitwise_left_shift=lambda dtype, x, y: x.times(1 << _count(y, dtype)),
    bitwise_right_shift=lambda dtype, x, y: x.shifted_right(_count(y, dtype), dtype),
    floor_divide=lambda dtype, x, y: x.shifted_right(_log2(y, dtype), dtype),
    div=lambda dtype, x, y: x.shifted_right(_log2(y, dtype), dtype),
    remainder=lambda dtype, x, y: x.low_bits(_log2(y, dtype)),
    pow=lambda dtype, x, y: Form(x.number ** _count(y, dtype)),
)
