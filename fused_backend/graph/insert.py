"""Turns the calls of one match into new nodes of Dynamo's graph. No existing node is changed."""

import functools
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.node import map_aggregate

from fused_backend._torch import (
    HigherOrderOperator,
    analysing,
    set_grad_enabled,
    storage_identity,
    suggest_memory_format,
    symbolic_expression,
)
from fused_backend.deferred.outputs import Slot
from fused_backend.graph.aliasing import (
    is_only_alias,
    may_escape_overlapping,
    write_to_an_implicit_copy,
)
from fused_backend.graph.call import Call
from fused_backend.graph.ledger import is_pure, tensors_in
from fused_backend.graph.match import Deferral, Match
from fused_backend.graph.record import call_target, example, fresh
from fused_backend.graph.sizes import is_one, same, same_shape, size_hint
from fused_backend.graph.trace import Step, Trace, Value
from fused_backend.graph.values import is_cast, plain_number
from fused_backend.graph.views import is_rearrangement
from fused_backend.ops._library import collect, is_fused_op
from fused_backend.ops._no_grad_view import no_grad_view
from fused_backend.ops._snapshot import snapshot
from fused_backend.ops.plan.listing import OpCall

_SIZE_OPERATORS = {
    "Add": operator.add, "Mul": operator.mul, "Pow": operator.pow, "FloorDiv": operator.floordiv,
    "Mod": operator.mod, "PythonMod": operator.mod, "Max": torch.sym_max, "Min": torch.sym_min,
}  # fmt: skip


class Obstacle(Exception):
    """The match cannot be inserted into this graph. The message says why."""


def is_replayable(value: Value) -> bool:
    """Whether running the value's op again gives the same value and the same gradient."""
    return bool(value.name) and value.op is not None and is_pure(value.op)


class Insertion:
    """The nodes that compute a match's replacements, each before the node that it replaces."""

    def __init__(self, trace: Trace, match: Match) -> None:
        self.match = match
        self.nodes: dict[fx.Node, Step] = {}  # each new node, and the step that it stands before
        self.reads: dict[fx.Node, list[Value]] = {}
        # The new node for each value that one of Dynamo's nodes holds.
        self.results: dict[Value, fx.Node] = {}
        # The operands of each deferred output.
        self.deferred: dict[Deferral, list[Slot[fx.Node] | None]] = {}
        self.writes: list[fx.Node] = []  # each `copy_` that stands in for a covered op's write
        self.calls: set[OpCall] = set()  # the calls of fused ops among the new nodes
        self._trace = trace
        self._graph = trace.module.graph
        self._made: dict[Call | Value, fx.Node] = {}
        self._begun: set[Value] = set()
        # For each existing node that the new ones read: its value, and a fresh fake tensor for it
        # (its stand-in).
        self._stand_ins: dict[fx.Node, tuple[Value, Tensor]] = {}
        # The stand-ins to copy before backward may read them.
        self._copy_before_backward: dict[int, Tensor] = {}
        self._exposed: dict[int, Tensor] = {}  # stand-ins that code outside the graph can reach
        self._snapshots: dict[fx.Node, fx.Node] = {}
        returned = [x.value for x in match.deferrals]
        self._requires_grad = any(value.requires_grad for value in (*match.replacements, *returned))
        ends = [
            *(x.step for x in match.replacements),
            *(x.escapes_at for x in returned if x.escapes_at),
        ]
        self._end = max(step.position for step in ends)
        self._point: Step

    def add(self) -> None:
        for step in {value.step for value in self.match.covers if value.trained}:
            if write := step.write_to_what_it_saves():
                raise Obstacle(
                    f"a tensor that its backward pass reads is written at {write.source}"
                )
        with analysing(self._trace.fake_mode):
            made = *self.match.writes, *self.match.replacements
            for value in sorted(made, key=lambda value: value.step.position):
                with self._before(value.step, grad=value.claims_gradient):
                    if value in self.match.writes:
                        self._write(value)
                        continue
                    for held in self._held_results(value):
                        self.results[held] = self._in_place_of(held, self._value(held))
            for one in self.match.deferrals:
                assert one.value.escapes_at
                with self._before(one.value.escapes_at):
                    slots = [self._returned_operand(x) if x else None for x in one.operands]
                self.deferred[one] = slots

    @property
    def operands(self) -> list[Value]:
        """The program's values that the new nodes read."""
        return [value for value, _ in self._stand_ins.values()]

    def remove(self) -> None:
        while self.nodes:
            self._graph.erase_node(self.nodes.popitem()[0])

    def keep(self) -> None:
        """Makes the new nodes permanent, so that `remove` no longer erases them."""
        self.nodes = {}

    def _write(self, value: Value) -> None:
        """Adds the `copy_` that takes over an in-place write of a covered op.

        The tensor's old contents are read just before the write, so they need no copy.
        """
        if reader := self._saved_before(value):
            raise Obstacle(f"{reader.source} has saved the running statistics for backward")
        before = value.args[0]
        self._made[before] = holder = next(
            x for x in value.step.node.all_input_nodes if x in before.holders
        )
        self._stand_ins[holder] = before, fresh(before)
        contents = self._argument(self.match.writes[value])
        self.writes.append(write := self._node("copy_", (holder, contents), {}))
        self.reads[write] = [before]

    def _saved_before(self, write: Value) -> Step | None:
        """An earlier step whose backward pass would reject the write.

        Autograd sees our `copy_`, unlike the write of torch's own norm. An earlier call of the norm
        saves the tensor only if it has not been replaced. A higher-order op may save any operand.
        """
        storage, taken_over = write.storage, self._trace.claimed | self.match.covers
        replaced = {x.step for x in storage.writes if x in taken_over}
        for step in self._trace.steps.values():
            is_region = isinstance(step.node.target, HigherOrderOperator) and step.modes.grad
            saved = {x.storage for x in step.reads} if is_region else step.saves
            if step.position < write.step.position and storage in saved and step not in replaced:
                return step
        return None

    def _returned_operand(self, call: Call) -> Slot[fx.Node]:
        """Returns the nodes that the graph outputs for one operand of deferred logits.

        Autocast's cast of a weight is returned detached, and the gradient goes to the weight
        itself. Otherwise AOTAutograd would make a gradient of zeros for the cast in every step that
        does not read the logits.
        """
        source = node = self._argument(call)
        while source in self.nodes and source.target == "to":
            source = source.all_input_nodes[0]
        if source is not node and self._is_exposed(source):
            return Slot(self._call("detach", node), source, is_exposed=False)
        return Slot(node, node, self._is_exposed(node))

    def _is_exposed(self, node: fx.Node) -> bool:
        return storage_identity(self._fake(node)) in self._exposed

    def _held_results(self, value: Value) -> list[Value]:
        """Returns the results of Dynamo's node that depend on `value`.

        That is `value` itself, unless it is an intermediate inside the node.
        """
        affected = {value}
        for later in value.step.makes:
            if (later.users or later.escapes_at) and not affected.isdisjoint(later.inputs):
                affected.add(later)
        held = [v for v in value.step.makes if v in affected and v.holders]
        for result in held:
            if is_rearrangement(result) and result.overwritten_by and is_rearrangement(value):
                raise Obstacle("its result is a view of a tensor that is written later")
            if is_rearrangement(value) and (write := write_to_an_implicit_copy(result)):
                raise Obstacle(f"a reshaped copy of its result is written at {write.source}")
            if is_rearrangement(value) and may_escape_overlapping(result, self.results):
                raise Obstacle("two of its results are views of one tensor, and leave the graph")
            if result.in_place and not is_only_alias(result):
                raise Obstacle("its result is written into a tensor that is seen elsewhere")
        return held

    @contextmanager
    def _before(self, step: Step, grad: bool = False) -> Iterator[None]:
        """Inserts new nodes before `step`. Grad mode is on if `grad` or the match asks."""
        outer, self._point = getattr(self, "_point", step), step
        modes = replace(step.modes, grad=step.modes.grad or self._requires_grad or grad)
        with modes.entered():
            if modes != step.modes:
                self._node(set_grad_enabled, (True,), {})
            yield
            if modes != step.modes:
                self._node(set_grad_enabled, (False,), {})
        self._point = outer

    def _argument(self, x: Any) -> Any:
        if isinstance(x, Call):
            if x.value is not None:
                node = self._value(x.value)
                # If the match needs no gradient, detach its operands so that nothing is saved for
                # backward.
                is_cut = x.value.requires_grad and not self._requires_grad
                return self._call("detach", node) if is_cut else node
            if x not in self._made:
                args, kwargs = map_aggregate((x.args, x.kwargs), self._argument)
                self._made[x] = self._call(x.target, *args, **kwargs)
            return self._made[x]
        if isinstance(x, torch.SymInt | torch.SymFloat):
            return self._number(symbolic_expression(x)) if plain_number(x) is None else _plain(x)
        return x

    def _value(self, value: Value) -> fx.Node:
        if value not in self._made:
            if value in self._begun:
                raise Obstacle("one of its operands is made from its own result")
            self._begun.add(value)
            holder = self._holder(value)
            if value in self.match.replacements:
                node = self._like(value, self._argument(self.match.replacements[value]))
            else:
                node = self._replay(value) if holder is None else self._preserved(value, holder)
            self._made[value] = node
        return self._made[value]

    def _holder(self, value: Value) -> fx.Node | None:
        """Returns one of Dynamo's nodes that held the value before the insertion point, if any."""
        limit = min(self._point.position, getattr(value.overwritten_by, "position", self._end + 1))
        if value.step.position >= limit:
            return None
        return next((h for h in value.holders if self._trace.steps[h].position < limit), None)

    def _preserved(self, value: Value, holder: fx.Node) -> fx.Node:
        """Returns `holder`, or a copy if it is overwritten before our ops or backward read it."""
        self._stand_ins[holder] = value, (stand_in := fresh(value))
        if value.storage.exposed:
            self._exposed[storage_identity(stand_in)] = stand_in
        if self._requires_grad and value.needs_copy_for_backward(self.match.covers):
            self._copy_before_backward[storage_identity(stand_in)] = stand_in
        end, saved_input = value.overwritten_by, self._requires_grad and not value.storage.local
        stays = end is None or (end.position > self._end and not self._requires_grad)
        if stays and not value.claims_gradient:
            return holder
        with self._before(min(end or self._point, self._point, key=lambda step: step.position)):
            node = self._call("detach", holder) if value.claims_gradient else holder
            return node if stays else self._call(snapshot if saved_input else "clone", node)

    def _replay(self, value: Value) -> fx.Node:
        """Recomputes an intermediate inside one of Dynamo's nodes, such as an autocast cast."""
        if value.name == "literal":
            return self._call(torch.tensor, *value.args, dtype=value.dtype, device=value.device)
        same_autocast = value.step.modes.autocast == self._point.modes.autocast
        exact = is_cast(value) or is_rearrangement(value) or not value.dtype.is_floating_point
        if not is_replayable(value) or not (same_autocast or exact):
            raise Obstacle(f"an operand, made at {value.step.source}, cannot be reached")

        def argument(x: Any) -> Any:
            if not isinstance(x, Value):
                return self._argument(x)
            return self._call("detach", self._value(x)) if value.cuts(x) else self._value(x)

        args, kwargs = map_aggregate((value.args, value.kwargs), argument)
        node = self._call(value.op, *args, **kwargs)
        if value.output is not None:
            node = self._call(operator.getitem, node, value.output)
        return self._like(value, node)

    def _like(self, value: Value, node: fx.Node) -> fx.Node:
        """Converts `node` to the dtype, shape and strides that the program expects of `value`."""
        if [*map(size_hint, self._fake(node).shape)] != [*map(size_hint, value.shape)]:
            node = self._call("reshape", node, map_aggregate(value.shape, self._argument))
        node = self._call("to", node, value.dtype)
        if self._fake(node).requires_grad and not value.requires_grad:
            node = self._call("detach", node)
        dims = [dim for dim, size in enumerate(value.shape) if not is_one(size)]
        strides = self._fake(node).stride()
        is_expanded = any(same(value.strides[d], 0) for d in dims)  # a copy would be far larger
        if is_expanded:
            return node
        if all(same(strides[d], value.strides[d]) for d in dims):
            return self._in_memory_format_of(value, node)
        order = sorted(range(value.ndim), key=lambda dim: -size_hint(value.strides[dim]))
        if order == sorted(order):
            return self._call("contiguous", node)
        node = self._call("contiguous", self._call("permute", node, order))
        return self._call("permute", node, [order.index(dim) for dim in range(value.ndim)])

    def _in_memory_format_of(self, value: Value, node: fx.Node) -> fx.Node:
        """Gives the dimensions of size 1 the strides from which later ops infer the memory format.

        That takes only views, and matters for images of one channel or one pixel.
        """
        fake, shape = self._fake(node), [*map(size_hint, value.shape)]
        ours, eagers = (
            torch.empty_strided(shape, [*map(size_hint, x)], device="meta")
            for x in (fake.stride(), value.strides)
        )
        layout = suggest_memory_format(eagers)
        if layout == suggest_memory_format(ours) or not eagers.is_contiguous(memory_format=layout):
            return node
        channels = 1 if layout == torch.contiguous_format else -1
        dense = self._call("movedim", node, 1, channels)
        node = self._call("view_as", self._call("flatten", dense), dense)
        return self._call("movedim", node, channels, 1)

    def _in_place_of(self, value: Value, node: fx.Node) -> fx.Node:
        needs_gradient = value.trained and value not in self.match.untrained
        if needs_gradient and not self._fake(node).requires_grad:
            raise Obstacle("its gradient would be lost")
        if value.claims_gradient:
            trained = next((x for x in self._stand_ins if self._fake(x).requires_grad), None)
            if trained is None:
                raise Obstacle("its result would lose `requires_grad`")
            return self._call(no_grad_view, node, trained)
        # The program may write to this result. Clone it, so that the write reaches neither a tensor
        # that our op has saved, nor an operand or another result in the same storage.
        others = map(self._fake, (*self._stand_ins, *self.results.values()))
        shared = storage_identity(self._fake(node)) in map(storage_identity, others)
        return self._call("clone", node) if shared or value.overwritten_by else node

    def _number(self, expression: Any) -> Any:
        if expression.is_Integer:
            return int(expression)
        for step in self._trace.steps.values():
            if step is self._point:
                break
            number = example(step.node)
            symbolic = isinstance(number, torch.SymInt | torch.SymFloat)
            if symbolic and symbolic_expression(number) == expression:
                return step.node
        if combine := _SIZE_OPERATORS.get(type(expression).__name__):
            terms = map(self._number, expression.args)
            return functools.reduce(lambda *pair: self._call(combine, *pair), terms)
        raise Obstacle(f"the size {expression} is not known where it is needed")

    def _fake(self, node: fx.Node) -> Any:
        return self._stand_ins[node][1] if node in self._stand_ins else example(node)

    def _call(self, target: Any, /, *args: Any, **kwargs: Any) -> fx.Node:
        """Tries the call on fake tensors and adds a node for it, unless it is a no-op."""
        fake_args, fake_kwargs = fx.map_arg((args, kwargs), self._fake)
        result, read_later = _trial(target, fake_args, fake_kwargs)
        if to_copy := read_later & self._copy_before_backward.keys():
            args, kwargs = fx.map_arg((args, kwargs), lambda x: self._copied(x, to_copy))
            return self._call(target, *args, **kwargs)
        if isinstance(target, str) and _does_nothing(target, fake_args[0], result):
            return args[0]
        if is_fused_op(target):
            self.calls.add(call := OpCall.of(target, fake_args, fake_kwargs))
            collect(call)
        node = self._node(target, args, kwargs)
        node.meta["example_value"] = result
        self.reads[node] = [
            self._stand_ins[n][0] for n in node.all_input_nodes if n in self._stand_ins
        ]
        return node

    def _copied(self, node: fx.Node, storages: set[int]) -> fx.Node:
        """A copy of the node's tensor if it lies in one of `storages`, or else the node."""
        fake = self._fake(node)
        if not isinstance(fake, Tensor) or storage_identity(fake) not in storages:
            return node
        if node not in self._snapshots:
            self._snapshots[node] = self._call(snapshot, node)
        return self._snapshots[node]

    def _node(self, target: Any, args: Any, kwargs: Any) -> fx.Node:
        with self._graph.inserting_before(self._point.node):
            kind = "call_method" if isinstance(target, str) else "call_function"
            node = self._graph.create_node(kind, target, tuple(args), dict(kwargs))
        origin = self._point.node.meta
        node.meta.update({key: origin[key] for key in ("stack_trace", "custom") if key in origin})
        self.nodes[node] = self._point
        return node


def _trial(target: Any, args: Any, kwargs: Any) -> tuple[Any, set[int]]:
    """Returns a call's result on fake tensors, and the storages that backward may read for it.

    Those are the tensors that the call saves, and the arguments of any arithmetic, which
    AOTAutograd may choose to recompute in backward. A cast to 16 bits does not count as arithmetic
    here, because it is only ever the operand of an op.
    """
    saved: list[Tensor] = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda x: x):
        result = call_target(target, args, kwargs)
    given = {storage_identity(x) for x in tensors_in((args, kwargs))}
    computed = [x for x in tensors_in(result) if storage_identity(x) not in given]
    narrows = target in ("to", torch.ops.aten._to_copy.default) and result.itemsize == 2
    may_repeat = computed and not (is_fused_op(target) or narrows)
    return result, {*map(storage_identity, saved), *(given if may_repeat else ())}


def _does_nothing(method: str, tensor: Tensor, result: Tensor) -> bool:
    reshapes = method in ("reshape", "expand", "narrow")
    return result is tensor or (reshapes and same_shape(result.shape, tensor.shape))


def _plain(number: torch.SymInt | torch.SymFloat) -> float:
    return (int if isinstance(number, torch.SymInt) else float)(symbolic_expression(number))
