"""The linear layers before and after a gate, with their low-rank adapters."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from fused_backend.graph.call import Call
from fused_backend.graph.sizes import same, same_shape, size_hint
from fused_backend.graph.trace import Value
from fused_backend.graph.values import is_cast, plain_number
from fused_backend.graph.views import RESHAPES, Axis, Load


class Linear(NamedTuple):
    product: Value
    x: Value
    weight: Call  # as F.linear takes it
    bias: Call | None
    covers: set[Value]
    adapter: "Linear | None" = None  # the last GEMM of a low-rank adapter, whose result is added

    @property
    def depth(self) -> int:
        return size_hint(self.x.shape[1])

    @property
    def width(self) -> int:
        return size_hint(self.product.shape[1])

    @property
    def is_trained(self) -> bool:
        return bool(self.product["mat2"].requires_grad)


class DownProjection(NamedTuple):
    layers: list[Linear]  # the projection, and then the first GEMM of its adapter
    dropout: float  # the rate of a dropout on the gates before those layers
    covers: set[Value]
    adapters_dropout: float = 0.0  # the rate of one more dropout, before the adapter alone

    @property
    def is_trained(self) -> bool:
        """Whether a weight requires grad, in which case Inductor saves the gates for backward."""
        return any(x.is_trained for x in self.layers)


NO_DOWN = DownProjection([], 0.0, set())


def projection(value: Value) -> Linear | None:
    """The linear layer that computes `value`, with its adapter if it has one."""
    covers = _reshapes(value)
    last = covers[-1]
    if last.name != "add":
        return _product(last, set(covers))
    if last["alpha"] != 1 or len(last.inputs) != 2:
        return None
    terms = [_scaled_product(x) for x in last.inputs if _is_like(x, last)]
    if len(found := [x for x in terms if x]) != 2:
        return None
    adapter, base = sorted(found, key=lambda x: x.depth)
    is_scaled = any(x.name == "mul" for x in base.covers)
    if adapter.depth == base.depth or adapter.bias is not None or is_scaled:
        return None
    return base._replace(covers=base.covers.union(adapter.covers, covers), adapter=adapter)


def down_projection(gates: Value, dtype: torch.dtype) -> DownProjection | None:
    """The projection of `gates`. None if anything else needs them, or its dtype is not `dtype`."""
    if not (first := _readers(gates, dtype)):
        return None
    # One dropout precedes all the layers.
    if not first.layers and len(first.dropouts) == 1:
        rate, before = first.dropouts[0]["p"], first.covers
        shared = _readers(first.dropouts[0], dtype)
    else:
        rate, before, shared = 0.0, set(), first
    if not shared or len(shared.dropouts) > 1:
        return None
    layers = sorted(shared.layers, key=lambda layer: -layer.width)
    found = DownProjection(layers, rate, before | shared.covers)
    for dropout in shared.dropouts:
        own = _readers(dropout, dtype)
        if not own or own.dropouts or len(own.layers) != 1 or len(layers) != 1 or found.is_trained:
            return None
        found = DownProjection(layers + own.layers, rate, found.covers | own.covers, dropout["p"])
    count = len(found.layers)
    return found if count == 1 or (count == 2 and found.layers[1].bias is None) else None


class _Readers(NamedTuple):
    """The GEMMs and dropouts that read a tensor. `covers` adds the views and casts before them."""

    layers: list[Linear]
    dropouts: list[Value]
    covers: set[Value]


def _readers(rows: Value, dtype: torch.dtype) -> _Readers | None:
    """The readers of `rows`, or None if anything but GEMMs and dropouts reads it."""
    later = list(_copies(rows, dtype))
    copies, found = {rows, *later}, _Readers([], [], {*later})
    for user in dict.fromkeys(x for copy in (rows, *later) for x in copy.users if x not in copies):
        layer = _product(user, {user})
        if layer and [x for x in user.inputs if x in copies] == [layer.x] and user.dtype == dtype:
            found.layers.append(layer)
        elif _is_dropout(user):
            found.dropouts.append(user)
        else:
            return None
        found.covers.add(user)
    allowed = {None, *(x.step for x in found.dropouts)}
    return found if all(x.escapes_at in allowed for x in copies) else None


def is_same_input(a: Value, b: Value) -> bool:
    """Whether two projections read one tensor, through their own views and autocast casts."""
    while a is not b:
        copies = a.name in (*RESHAPES, "clone") or is_cast(a)
        is_alike = (a.name, a.dtype, a.requires_grad) == (b.name, b.dtype, b.requires_grad)
        if (
            not (copies and is_alike and same_shape(a.shape, b.shape))
            or a.step.modes != b.step.modes
        ):
            return False
        a, b = a.args[0], b.args[0]
    return True


def _is_dropout(value: Value) -> bool:
    is_result = value.name == "native_dropout" and not value.output and value["train"]
    return is_result and isinstance(value["p"], float) and 0 < value["p"] < 1


def _scaled_product(value: Value) -> Linear | None:
    """A linear layer whose result may be multiplied by a number, as an adapter's is.

    The factor is folded into the weight, which must stay finite when it is scaled. Backward then
    applies the factor after a sum rather than before it. In float16 that sum could overflow, so
    there a factor below one is not accepted.
    """
    if value.name != "mul" or len(value.inputs) != 1 or not _is_like(value.inputs[0], value):
        covers = _reshapes(value)
        return _product(covers[-1], set(covers))
    (factor,) = (x for x in (value["self"], value["other"]) if not isinstance(x, Value))
    covers = _reshapes(value.inputs[0])
    layer = _product(covers[-1], {value, *covers})
    has_range = value.dtype != torch.float16 or abs(plain_number(factor) or 0) >= 1
    if layer is None or layer.bias is not None or not has_range:
        return None
    return layer._replace(weight=layer.weight * factor)


def _product(value: Value, covers: set[Value]) -> Linear | None:
    if value.name == "mm":
        return Linear(value, value["self"], _weight(value), None, covers)
    if value.name != "addmm" or (value["alpha"], value["beta"]) != (1, 1):
        return None
    if value["self"].ndim != 1 or not same(value["self"].shape[0], value.shape[1]):
        return None
    return Linear(value, value["mat1"], _weight(value), Call.of(value["self"]), covers)


def _weight(product: Value) -> Call:
    load = Load.whole(product["mat2"]).resolved()
    is_whole = len(load.axes) == 2
    return load.arranged([Axis(1), Axis(0)]) if is_whole else Call.of(product["mat2"]).t()


def _is_like(term: Value, result: Value) -> bool:
    return term.dtype == result.dtype and same_shape(term.shape, result.shape)


def _keeps_rows(value: Value) -> bool:
    return value.name in RESHAPES and same_shape(value.shape[-1:], value.args[0].shape[-1:])


def _reshapes(value: Value) -> list[Value]:
    """`value` and the reshapes' sources before it, as long as the last dimension is unchanged."""
    return [value, *_reshapes(value.args[0])] if _keeps_rows(value) else [value]


def _copies(value: Value, dtype: torch.dtype) -> Iterator[Value]:
    """The reshapes, clones and casts that follow `value` and preserve its rows.

    Casts are included because peft casts an adapter's input to float32, and autocast casts it back.
    """
    for user in value.users:
        is_allowed = is_cast(user) and user.dtype in (dtype, torch.float32)
        if _keeps_rows(user) or is_allowed or user.name == "clone":
            yield user
            yield from _copies(user, dtype)
