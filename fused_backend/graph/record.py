"""Runs Dynamo's graph on fresh fake tensors, and records the ATen ops that it dispatches.

Dynamo's graph holds whatever the user typed (`a @ b`, `F.linear`, `einsum`, `x.relu_()`), which is
too varied to match, and lacks autocast's casts. The graph itself is not changed.
"""

import operator
from typing import Any

import torch
from torch import Tensor, fx

from fused_backend._torch import (
    FakeTensorMode,
    analysing,
    depends_on_data,
    maybe_get_fake_mode,
    storage_identity,
    tree_leaves,
    tree_map_only,
)
from fused_backend.graph.composites import as_composite
from fused_backend.graph.ledger import Ledger, tensors_in
from fused_backend.graph.modes import SWITCHES, Modes, Switchboard
from fused_backend.graph.nodes import target_name
from fused_backend.graph.sizes import same_shape
from fused_backend.graph.trace import Step, Trace, Value
from fused_backend.graph.unreadable import (
    TRANSFORM,
    Unreadable,
    is_torch_function,
    may_write,
    switches_stream,
    transform_depth_change,
)

_SHAPE_READERS = {"size", "sym_size", "stride", "numel", "sym_numel", "dim", "getattr", "getitem"}
_AUTOGRAD_SETTERS = ("requires_grad_", "detach_", "retain_grad")


class Unrecordable(Exception):
    """The graph cannot be recorded, so nothing in it is replaced. The message says why."""


def example(node: fx.Node) -> Any:
    """The fake value that the node had when Dynamo traced it."""
    return node.meta.get("example_value")


def fresh(like: Tensor | Value) -> Tensor:
    """A new tensor with the same metadata. Call it under a fake mode."""
    strides = like.strides if isinstance(like, Value) else like.stride()
    tensor = torch.empty_strided(like.shape, strides, dtype=like.dtype, device=like.device)
    return tensor.requires_grad_(like.requires_grad)


def call_target(target: Any, args: Any, kwargs: Any) -> Any:
    """Runs what a node calls: a function, or the method of that name."""
    if isinstance(target, str):
        return getattr(args[0], target)(*args[1:], **kwargs)
    return target(*args, **kwargs)


def record(module: fx.GraphModule, modes: Modes) -> Trace:
    """Records a graph that starts under `modes`. Call this through `in_isolation`."""
    fake_mode, recorder = _fake_mode(module.graph), _Recorder()
    hooks = torch.autograd.graph.saved_tensors_hooks(recorder.ledger.note_saved, lambda x: x)
    with modes.entered(), analysing(fake_mode), hooks:
        for node in module.graph.nodes:
            recorder.visit(node)
    if recorder.ledger.misleads_autograd:
        raise Unrecordable("it reshapes a tensor that needs a gradient in place, under no_grad")
    notes = [f"Nothing is replaced in {kind}, as at {at}." for kind, at in recorder.unread.items()]
    return Trace(module, fake_mode, recorder.steps, _needed(recorder.ledger.values), notes)


def _fake_mode(graph: fx.Graph) -> FakeTensorMode:
    for node in graph.nodes:
        for tensor in tensors_in(example(node)):
            if (mode := maybe_get_fake_mode(tensor)) is not None:
                return mode
    raise Unrecordable("it holds no tensor")


class _Recorder:
    def __init__(self) -> None:
        self.ledger = Ledger()
        self.steps: dict[fx.Node, Step] = {}
        self.unread: dict[str, str] = {}  # the first source line of each kind of unreadable node
        self._switchboard = Switchboard()
        self._results: dict[fx.Node, Any] = {}
        self._by_example_storage: dict[int, Tensor] = {}
        self._transforms = 0  # how many torch.func transforms enclose the current node
        self._maybe_wrapped: dict[int, Tensor] = {}  # may share memory with an unreadable tensor
        self._last_call: fx.Node | None = None

    def visit(self, node: fx.Node) -> None:
        modes = Modes.current()
        self._fence_streams(node, modes)
        step = self.ledger.step = self.steps[node] = Step(node, len(self.steps), modes)
        args, kwargs = fx.map_arg((node.args, node.kwargs), self._results.__getitem__)
        given = tensors_in((args, kwargs))
        step.reads = [self.ledger.read(tensor) for tensor in given]
        result, name = example(node), target_name(node)
        self._transforms = max(self._transforms + transform_depth_change(node), 0)
        if node.op in ("placeholder", "get_attr"):
            result = self._opaque(result)
        elif node.op == "output":
            self._mark_escaped(step)
        elif name in SWITCHES:
            result = self._switchboard.switch(node, args, kwargs)
        elif kind := self._unreadable_kind((args, kwargs), result):
            result = self._skip(step, kind, given)
        elif given and (name in _AUTOGRAD_SETTERS or "hook" in name):
            result = self._autograd_barrier(step, given, result)
        elif node.target is torch.autograd.grad:
            result = self._gradients(step, given, args[1] if args[1:] else kwargs["inputs"])
        elif not tensors_in(result) and node.target is not operator.setitem:
            step.pure = name in _SHAPE_READERS
            if name == "item":
                self._mark_escaped(step)
            elif not step.pure:
                self._unknown(step, given)
        else:
            result = self._call(step, args, kwargs, given)
        self._results[node] = result
        readable = (x for x in tensors_in(example(node)) if not Unreadable.of(x))
        for tensor, was in zip(tensors_in(result), readable, strict=False):
            self._by_example_storage.setdefault(storage_identity(was), tensor)
        if isinstance(result, Tensor):
            self.ledger.read(result).holders.append(node)

    def _fence_streams(self, node: fx.Node, modes: Modes) -> None:
        """Keeps matches from spanning a stream switch or wait, since moved work could race."""
        if not node.op.startswith("call_"):
            return
        if switches_stream(node, self._last_call):
            visited = self.steps.keys()
            in_use = [x for n, x in self._results.items() if not n.users.keys() <= visited]
            self.ledger.fence(tensors_in(in_use), Step(node, len(self.steps) - 0.5, modes))
        self._last_call = node

    def _unreadable_kind(self, arguments: Any, examples: Any) -> str | None:
        if self._transforms:
            return TRANSFORM
        found = (*tree_leaves(arguments), *map(Unreadable.of, tensors_in(examples)))
        return next((x.kind for x in found if isinstance(x, Unreadable)), None)

    def _skip(self, step: Step, kind: str, given: list[Tensor]) -> Any:
        """Records a node that cannot be run.

        Such a node may wrap a plain tensor, or write to one through a wrapper.
        """
        step.skipped = True
        if tensors_in(example(step.node)):
            self.unread.setdefault(kind, step.source)
        wrapped = [*self._maybe_wrapped.values()] if may_write(step.node) else []
        step.reads += map(self.ledger.read, wrapped)
        self._unknown(step, given + wrapped)
        result = self._opaque(example(step.node))
        self._maybe_wrapped |= {id(tensor): tensor for tensor in (*given, *tensors_in(result))}
        return result

    def _call(self, step: Step, args: Any, kwargs: Any, given: list[Tensor]) -> Any:
        node = step.node
        if is_torch_function(node):
            step.pure = True
            try:
                result = self._run(node, args, kwargs)
            except Exception:  # Dynamo ran it, so our fake tensors must differ from Dynamo's
                step.pure = False
            else:
                self.ledger.settle()
                if node.meta.get("unbacked_bindings") or _has_new_symbol(result, example(node)):
                    return self._with_dynamos_symbols(result, example(node))
                if _agree(result, example(node)):
                    return result
                step.pure = False
        self._unknown(step, given)
        return self._opaque(example(node))

    def _run(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        composite = as_composite(node.target, args, kwargs)
        if composite is None:
            with self.ledger:
                return call_target(node.target, args, kwargs)
        arguments = tree_map_only(Tensor, self.ledger.read, composite.arguments)
        change = self.ledger.write if composite.in_place else self.ledger.make_pending
        result = call_target(node.target, args, kwargs)
        if composite.is_random:
            self.ledger.note_effect(tensors_in((args, kwargs)))
        for number, tensor in enumerate(tensors_in(result)):
            output = None if tensor is result else number
            change(tensor, name=composite.name, op=composite.op, kwargs=arguments, output=output)
        for name in (x for x in composite.updates if arguments[x]):
            self.ledger.write(composite.arguments[name], args=(arguments[name], arguments["input"]))
        return result

    def _mark_escaped(self, step: Step) -> None:
        for value in step.reads:
            value.escapes_at, value.storage.exposed = step, True

    def _unknown(self, step: Step, given: list[Tensor]) -> None:
        """Assumes that the node reads all its tensors, and writes them unless known not to."""
        self._mark_escaped(step)
        if target_name(step.node) != "flex_attention":
            for tensor in given:
                self.ledger.write(tensor, args=(self.ledger.read(tensor),))
        self.ledger.settle()

    def _autograd_barrier(self, step: Step, given: list[Tensor], result: Any) -> Any:
        """Records a hook or a change of `requires_grad`. No match may extend through its tensor."""
        self._mark_escaped(step)
        step.reads[0].name, step.reads[0].overwritten_by = "", step
        result = self._opaque(result)
        self.ledger.make(given[0], args=(step.reads[0],))
        return result

    def _gradients(self, step: Step, given: list[Tensor], inputs: Any) -> Any:
        """Records `torch.autograd.grad`. No match may bypass a tensor whose gradient it takes."""
        for tensor in tensors_in(inputs):
            self.ledger.read(tensor).name = ""
        self._unknown(step, given)
        return self._opaque(example(step.node))

    def _opaque(self, examples: Any) -> Any:
        def stand_in(was: Tensor) -> Tensor | Unreadable:
            if unreadable := Unreadable.of(was):
                return unreadable
            tensor = fresh(was)
            if (alias := self._by_example_storage.get(storage_identity(was))) is not None:
                self.ledger.share_storage(tensor, alias)
            storage = self.ledger.make(tensor).storage
            storage.local, storage.exposed = False, True
            return tensor

        return tree_map_only(Tensor, stand_in, examples)

    def _with_dynamos_symbols(self, result: Any, examples: Any) -> Any:
        """Gives a result with data-dependent sizes the symbols that Dynamo used for them.

        Each run creates new symbols for such sizes, but later nodes refer to Dynamo's.
        """
        if isinstance(result, Tensor):
            tensor = fresh(examples)
            self.ledger.move(result, tensor)
            return tensor
        # Results with no `op` come from a `Composite`.
        if all(self.ledger.read(x).op is None for x in tensors_in(result)):
            return tuple(map(self._with_dynamos_symbols, result, examples))
        self._mark_escaped(self.ledger.step)
        return self._opaque(examples)


def _has_new_symbol(result: Any, examples: Any) -> bool:
    """Whether our result has a data-dependent size that is not the one in Dynamo's result.

    In torch 2.11, a second selection by the same mask reuses the first one's symbol in Dynamo, so
    its node has no `unbacked_bindings` to show this.
    """
    if not isinstance(result, Tensor) or not isinstance(examples, Tensor):
        return False
    return any(map(depends_on_data, result.shape)) and not same_shape(result.shape, examples.shape)


def _agree(result: Any, examples: Any) -> bool:
    """Whether our run gave the dtypes that Dynamo's did.

    Shapes are not compared, because a later in-place op may have changed those of Dynamo's tensors.
    """
    ours, theirs = tensors_in(result), tensors_in(examples)
    return [t.dtype for t in ours] == [t.dtype for t in theirs]


def _needed(values: list[Value]) -> list[Value]:
    """Returns the live values, and fills in their `users` and `trained`.

    This drops values that nothing depends on, such as the aliases that autograd saves.
    """
    needed = []
    for value in reversed(values):
        if value.users or value.escapes_at:
            needed.append(value)
            reached = bool(value.escapes_at) or any(user.trained for user in value.users)
            value.trained = value.requires_grad and reached
            for argument in dict.fromkeys(value.inputs):
                argument.users.insert(0, value)
    return needed[::-1]
