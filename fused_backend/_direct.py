"""Runs a graph of nothing but fused ops and views without Inductor, whose wrappers cost 20 us."""

import operator
from collections.abc import Callable
from typing import Any

from torch import fx

from fused_backend._torch import OpOverload
from fused_backend.graph.ledger import tensors_in
from fused_backend.graph.record import example

_VIEWS = ("unsqueeze", "squeeze", "permute", "select", "narrow", "expand", "reshape", "detach")


def run_directly(module: fx.GraphModule) -> Callable[..., Any] | None:
    return module.forward if all(map(_needs_no_compiler, module.graph.nodes)) else None


def _needs_no_compiler(node: fx.Node) -> bool:
    if node.op in ("placeholder", "output"):
        return True
    if node.op == "call_method":  # the backward pass of a view may copy
        return node.target in _VIEWS and not any(t.requires_grad for t in tensors_in(example(node)))
    if node.target is operator.getitem:
        return isinstance(example(node.all_input_nodes[0]), tuple | list)
    return isinstance(node.target, OpOverload) and node.target.namespace == "fused"
