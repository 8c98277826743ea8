"""Runs a graph of one fused op and views without Inductor, whose wrappers cost 20 us per call.

Without Inductor the op checks its arguments in every call, so a graph with several fused ops is
cheaper in Inductor's generated code.
"""

import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor, fx

from fused_backend._downstream import is_saving
from fused_backend._torch import FakeTensor, is_profiling, tree_leaves
from fused_backend.graph.ledger import tensors_in
from fused_backend.graph.record import example
from fused_backend.ops._autograd import needs_grad
from fused_backend.ops._library import is_fused_op
from fused_backend.ops.plan.listing import OpCall, as_one_pass

_VIEWS = ("unsqueeze", "squeeze", "permute", "select", "narrow", "expand", "reshape", "detach")


def run_directly(module: fx.GraphModule) -> Callable[..., Any] | None:
    """Returns a function that runs the graph, or None if the graph needs Inductor.

    A graph that torch is going to serialize always needs Inductor.
    """
    nodes = module.graph.nodes
    has_several_ops = sum(is_fused_op(node.target) for node in nodes) > 1
    if is_saving() or has_several_ops or not all(map(_needs_no_compiler, nodes)):
        return None
    return _by_shortcut(module) or module.forward


def _by_shortcut(module: fx.GraphModule) -> Callable[..., Any] | None:
    """Returns a function that runs the graph's op without the dispatcher or the op's checks.

    The graph must be a single op on its inputs, whose shapes Dynamo's guards hold fixed. Otherwise
    the result is None.
    """
    *inputs, call, output = module.graph.nodes
    if any(node.op != "placeholder" for node in inputs) or tree_leaves(output.args) != [call]:
        return None
    if not is_fused_op(call.target):
        return None
    for tensor in map(example, inputs):
        if type(tensor) is not FakeTensor or not tensor.is_cuda or needs_grad(tensor):
            return None
        if not all(isinstance(size, int) for size in (*tensor.shape, *tensor.stride())):
            return None
    found = as_one_pass(OpCall.of(call.target, *fx.map_arg((call.args, call.kwargs), example)))
    if found is None:
        return None
    shortcut, taken = found
    given = [x for x in tree_leaves((call.args, call.kwargs)) if isinstance(x, fx.Node)]
    first, *others = (inputs.index(given[position]) for position in taken)
    operands = operator.itemgetter(first if others else slice(first, first + 1), *others)

    def run(*args: Tensor) -> Any:
        # The profiler records an op only if it goes through the dispatcher. DDP calls the graph
        # with fake tensors while it compiles.
        if is_profiling() or type(args[0]) is FakeTensor:
            return module.forward(*args)
        return (shortcut(*operands(args)),)

    return run


def _needs_no_compiler(node: fx.Node) -> bool:
    if node.op in ("placeholder", "output"):
        return True
    if node.op == "call_method":  # the backward pass of a view may copy
        return node.target in _VIEWS and not any(t.requires_grad for t in tensors_in(example(node)))
    if node.target is operator.getitem:
        return isinstance(example(node.all_input_nodes[0]), tuple | list)
    return is_fused_op(node.target) and not getattr(node.target, "needs_inductor", False)
