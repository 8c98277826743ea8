"""Computations to be inserted into the graph. A pattern describes its replacement with them."""

import operator
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, ClassVar

import torch
from torch.fx.node import map_aggregate

from fused_backend._torch import symbol_identity
from fused_backend.formula.grammar import NO_INDEX
from fused_backend.graph.sizes import Size
from fused_backend.graph.trace import Value


def _held(value: Value) -> Value:
    return value


class Call:
    """A call, not yet in the graph, of a function or of the tensor method that `target` names.

    It supports the syntax of the tensor that it stands for: `(Call.of(value) * 2).sum(1)`. Equal
    calls are one object, so a result that several replacements share is computed once.
    """

    __slots__ = ("__weakref__", "args", "kwargs", "target")
    _interned: ClassVar["weakref.WeakValueDictionary[Hashable, Call]"] = (
        weakref.WeakValueDictionary()
    )
    target: Callable[..., Any] | str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __new__(cls, target: Callable[..., Any] | str, /, *args: Any, **kwargs: Any) -> "Call":
        key = (target, _key(args), _key(sorted(kwargs.items())))
        if (call := cls._interned.get(key)) is None:
            call = cls._interned[key] = object.__new__(cls)
            call.target, call.args, call.kwargs = target, args, kwargs
        return call

    @staticmethod
    def of(value: Value) -> "Call":
        return Call(_held, value)

    @staticmethod
    def read_by(reader: Value, value: Value) -> "Call":
        """The value, detached if no gradient reaches it from `reader`."""
        return Call.of(value).detach() if reader.cuts(value) else Call.of(value)

    @property
    def value(self) -> Value | None:
        """The recorded value if this call is just `Call.of(value)`, and otherwise None."""
        return self.args[0] if self.target is _held else None

    def parts(self) -> Iterator["Call"]:
        """This call and all that it depends on, once each."""
        seen, stack = {self}, [self]
        while stack:
            yield (call := stack.pop())
            found: list[Any] = []
            map_aggregate((call.args, call.kwargs), found.append)
            for x in found:
                if isinstance(x, Call) and x not in seen:
                    seen.add(x)
                    stack.append(x)

    def rebuilt(self, part: Callable[["Call"], "Call"]) -> "Call":
        """The same call, with `part` applied to each call among its arguments."""
        args, kwargs = map_aggregate(
            (self.args, self.kwargs), lambda x: part(x) if isinstance(x, Call) else x
        )
        return Call(self.target, *args, **kwargs)

    def __getattr__(self, method: str) -> Callable[..., "Call"]:
        if method.startswith("_") or not hasattr(torch.Tensor, method):
            raise AttributeError(method)
        return lambda *args, **kwargs: Call(method, self, *args, **kwargs)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any, kwargs: Any = None) -> "Call":
        return Call(function, *args, **kwargs or {})

    def item_at(self, position: int) -> "Call":
        """One of the results of an op that has several."""
        return Call(operator.getitem, self, int(position))

    def unpacked(self, count: int) -> list["Call"]:
        """The first `count` results of an op that has several. Only those in use get a node."""
        return [self.item_at(position) for position in range(count)]

    def __add__(self, other: Any) -> "Call":
        return Call(operator.add, self, other)

    def __sub__(self, other: Any) -> "Call":
        return Call(operator.sub, self, other)

    def __mul__(self, other: Any) -> "Call":
        is_one = type(other) in (int, float) and other == 1
        return self if is_one else Call(operator.mul, self, other)

    def __truediv__(self, other: Any) -> "Call":
        return Call(operator.truediv, self, other)

    def __neg__(self) -> "Call":
        return Call(operator.neg, self)


def scalar_tensor(x: Call | float | torch.SymInt | torch.SymFloat, device: torch.device) -> Call:
    """Returns `x` as a 0-d float32 tensor.

    It is written as `ones * x`, because torch.compile turns a product with a changing float into
    tensor code, and does not recompile for each value.
    """
    return Call(torch.ones, (), dtype=torch.float32, device=device) * x


def checked_index(index: Call, size: Call | Size) -> Call:
    """Returns `index` unchanged, but fails at run time if an entry is out of range.

    An entry outside [0, size), other than `NO_INDEX`, reads element 1 of a one-element tensor,
    which triggers torch's own bounds check.
    """
    is_bad = index.ne(NO_INDEX).logical_and(index.lt(0).logical_or(index.ge(size)))
    rows = is_bad.long().unsqueeze(0)  # Inductor would read a 0-d index back to the host.
    return index + index.new_zeros(1).take(rows).squeeze(0)


def _key(x: Any) -> Any:
    if isinstance(x, list | tuple):
        return tuple(map(_key, x))
    if isinstance(x, torch.SymInt | torch.SymFloat):
        return symbol_identity(x)
    return repr(x) if isinstance(x, bool | int | float) else (type(x), x)
