"""Runs Dynamo's graph on fresh fake tensors, and writes down the ATen ops that it comes to.

Dynamo's graph holds whatever the user typed (`a @ b`, `F.linear`, `einsum`, `x.relu_()`), which is
too varied to match, and lacks autocast's casts. The graph itself is not changed.
"""

import operator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, fx

from fused_backend._torch import (
    FakeTensor,
    FakeTensorMode,
    HigherOrderOperator,
    OpOverload,
    OpOverloadPacket,
    analysing,
    storage_identity,
    tree_map_only,
)
from fused_backend.graph.composites import as_composite
from fused_backend.graph.ledger import Ledger, tensors_in
from fused_backend.graph.nodes import target_name
from fused_backend.graph.trace import Modes, Step, Trace, Value

_MODE_SWITCHES = {"_set_grad_enabled", "set_grad_enabled", "set_autocast_enabled"} | {
    "set_autocast_dtype", "_enter_autocast", "_exit_autocast",
    "_enter_inference_mode", "_exit_inference_mode",
}  # fmt: skip
_TRANSFORMS = ("_vmap_", "_grad_increment", "_jvp_", "dual_level", "_func_increment")
_STREAMS = ("set_stream", "wait_stream", "record_event", "wait_event", "record_stream")
_SHAPE_READERS = {"size", "sym_size", "stride", "numel", "sym_numel", "dim", "getattr", "getitem"}
_AUTOGRAD_SETTERS = ("requires_grad_", "detach_", "retain_grad")


class Unrecordable(Exception):
    """The whole graph is left alone, for this reason."""


def example(node: fx.Node) -> Any:
    """The fake value that the node had when Dynamo traced it."""
    return node.meta.get("example_value")


def fresh(like: Tensor | Value) -> Tensor:
    """A new tensor with the same metadata. Call it under a fake mode."""
    strides, tracked = (
        (like.strides, like.tracked)
        if isinstance(like, Value)
        else (like.stride(), like.requires_grad)
    )
    tensor = torch.empty_strided(like.shape, strides, dtype=like.dtype, device=like.device)
    return tensor.requires_grad_(tracked)


def record(module: fx.GraphModule) -> Trace:
    fake_mode = _check(module.graph)
    recorder = _Recorder()
    with Modes.current().entered(), analysing(fake_mode), recorder.cleanup:
        for node in module.graph.nodes:
            recorder.visit(node)
    if recorder.ledger.misleads_autograd:
        raise Unrecordable("it reshapes a tensor that needs a gradient in place, under no_grad")
    return Trace(module, fake_mode, recorder.steps, _needed(recorder.ledger.values))


def _check(graph: fx.Graph) -> FakeTensorMode:
    """The graph's fake mode, if it is a graph that can be recorded."""
    fake_mode = None
    for node in graph.nodes:
        if node.op.startswith("call_") and any(x in target_name(node) for x in _TRANSFORMS):
            raise Unrecordable("it uses a torch.func transform")
        if node.op.startswith("call_") and target_name(node) in _STREAMS:
            raise Unrecordable("it uses several CUDA streams")
        for tensor in tensors_in(example(node)):
            if type(tensor) not in (FakeTensor, Tensor, torch.nn.Parameter):
                raise Unrecordable(f"it holds a {type(tensor).__name__}, a tensor subclass")
            if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
                raise Unrecordable("it holds a tensor that is not dense")
            fake_mode = getattr(tensor, "fake_mode", fake_mode)
    if fake_mode is None:
        raise Unrecordable("it holds no tensor")
    return fake_mode


class _Recorder:
    def __init__(self) -> None:
        self.ledger = Ledger()
        self.steps: dict[fx.Node, Step] = {}
        self.cleanup = ExitStack()
        self._results: dict[fx.Node, Any] = {}
        self._by_example_storage: dict[int, Tensor] = {}

    def visit(self, node: fx.Node) -> None:
        step = self.ledger.step = self.steps[node] = Step(node, len(self.steps), Modes.current())
        args, kwargs = fx.map_arg((node.args, node.kwargs), self._results.__getitem__)
        given = tensors_in((args, kwargs))
        step.reads = [self.ledger.read(tensor) for tensor in given]
        result, name = example(node), target_name(node)
        if node.op in ("placeholder", "get_attr"):
            result = self._opaque(result)
        elif node.op == "output":
            self._keep(step)
        elif name in _MODE_SWITCHES:
            result = self._switch(node, args, kwargs)
        elif given and (name in _AUTOGRAD_SETTERS or "hook" in name):
            result = self._autograd_barrier(step, given, result)
        elif not tensors_in(result) and node.target is not operator.setitem:
            step.pure = name in _SHAPE_READERS
            if name == "item":
                self._keep(step)
            elif not step.pure:
                self._unknown(step, given)
        else:
            result = self._call(step, args, kwargs, given)
        self._results[node] = result
        for tensor, was in zip(tensors_in(result), tensors_in(example(node)), strict=False):
            self._by_example_storage.setdefault(storage_identity(was), tensor)
        if isinstance(result, Tensor):
            self.ledger.read(result).holders.append(node)

    def _call(self, step: Step, args: Any, kwargs: Any, given: list[Tensor]) -> Any:
        node = step.node
        if target_name(node) == "clone" and step.reads:
            step.reads[0].storage.cloned = True
        if _is_torch_function(node):
            step.pure = True
            try:
                result = self._run(node, args, kwargs)
            except Exception:  # Dynamo ran it, so these tensors differ from its own in some detail
                step.pure = False
            else:
                self.ledger.settle()
                if node.meta.get("unbacked_bindings"):
                    return self._with_dynamos_symbols(result, example(node))
                if _agree(result, example(node)):
                    return result
                step.pure = False
        self._unknown(step, given)
        return self._opaque(example(node))

    def _run(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        def run() -> Any:
            if isinstance(node.target, str):
                return getattr(args[0], node.target)(*args[1:], **kwargs)
            return node.target(*args, **kwargs)

        composite = as_composite(node.target, args, kwargs)
        if composite is None:
            with self.ledger:
                return run()
        arguments = tree_map_only(Tensor, self.ledger.read, composite.arguments)
        change = self.ledger.write if composite.in_place else self.ledger.note
        result = run()
        change(result, name=composite.name, op=composite.op, kwargs=arguments)
        return result

    def _switch(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        assert callable(node.target)
        if target_name(node).startswith("_exit") and args[0] is None:
            return None  # entered before this graph began
        result = node.target(*args, **kwargs)
        if target_name(node).startswith("_enter"):
            self.cleanup.push(result)  # in case the graph ends first
        elif target_name(node).startswith("_exit"):
            self.cleanup.pop_all()
        return result

    def _keep(self, step: Step) -> None:
        for value in step.reads:
            value.kept_by = step

    def _unknown(self, step: Step, given: list[Tensor]) -> None:
        """Assumes that a node reads all that it is given, and writes it unless known not to."""
        self._keep(step)
        if target_name(step.node) != "flex_attention":
            for tensor in given:
                self.ledger.write(tensor, args=(self.ledger.read(tensor),))
        self.ledger.settle()

    def _autograd_barrier(self, step: Step, given: list[Tensor], result: Any) -> Any:
        """A hook or a change of `requires_grad`: no match may reach through this tensor."""
        self._keep(step)
        step.reads[0].name, step.reads[0].overwritten_by = "", step
        result = self._opaque(result)
        self.ledger.make(given[0], args=(step.reads[0],))
        return result

    def _opaque(self, examples: Any) -> Any:
        def stand_in(was: Tensor) -> Tensor:
            tensor = fresh(was)
            if (alias := self._by_example_storage.get(storage_identity(was))) is not None:
                self.ledger.share_storage(tensor, alias)
            self.ledger.make(tensor).storage.local = False
            return tensor

        return tree_map_only(Tensor, stand_in, examples)

    def _with_dynamos_symbols(self, result: Any, examples: Any) -> Any:
        """A size that depends on data gets a new symbol in each run. Later nodes know Dynamo's."""
        if not isinstance(result, Tensor):
            return self._opaque(examples)
        tensor = fresh(examples)
        self.ledger.move(result, tensor)
        return tensor


def _is_torch_function(node: fx.Node) -> bool:
    if node.op != "call_function" or isinstance(node.target, HigherOrderOperator):
        return node.op == "call_method"
    if isinstance(node.target, OpOverload | OpOverloadPacket):
        return True
    package = (getattr(node.target, "__module__", None) or "").split(".")[0]
    return package in ("torch", "_operator", "builtins", "einops")


def _agree(result: Any, examples: Any) -> bool:
    """Whether the run gave what Dynamo's did. Its shapes may since have been changed in place."""
    ours, theirs = tensors_in(result), tensors_in(examples)
    return [t.dtype for t in ours] == [t.dtype for t in theirs]


def _needed(values: list[Value]) -> list[Value]:
    """Drops what nothing depends on, such as the aliases that autograd saves, and links users."""
    needed = []
    for value in reversed(values):
        if value.users or value.kept_by:
            needed.append(value)
            reached = bool(value.kept_by) or any(user.trained for user in value.users)
            value.trained = value.tracked and reached
            for argument in dict.fromkeys(value.inputs):
                argument.users.insert(0, value)
    return needed[::-1]
