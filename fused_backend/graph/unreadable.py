"""What analysis cannot run: non-plain tensors, `torch.func` transforms and stream switches."""

import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from fused_backend._torch import (
    HigherOrderOperator,
    OpOverload,
    OpOverloadPacket,
    is_wrapped_by_transform,
)
from fused_backend.graph.nodes import target_name

# The result of a collective is a plain tensor that waits for its data when an op first reads it.
_PLAIN_TYPES = ("FakeTensor", "Tensor", "Parameter", "AsyncCollectiveTensor")
_STREAM_OPS = ("set_stream", "wait_stream", "record_event", "wait_event", "record_stream")
_WRITING_OPERATORS = (
    operator.setitem, operator.iadd, operator.isub, operator.imul, operator.itruediv,
    operator.ifloordiv, operator.imod, operator.ipow, operator.iand, operator.ior, operator.ixor,
    operator.ilshift, operator.irshift, operator.imatmul,
)  # fmt: skip

TRANSFORM = "a torch.func transform"


@dataclass(frozen=True)
class Unreadable:
    """Stands for a tensor that a plain fake one cannot imitate."""

    kind: str  # for the report, such as "ops on a DTensor"

    @staticmethod
    def of(tensor: Tensor) -> "Unreadable | None":
        if is_wrapped_by_transform(tensor):
            return Unreadable(TRANSFORM)
        if type(tensor).__name__ not in _PLAIN_TYPES:
            return Unreadable(f"ops on a {type(tensor).__name__}")
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
            return Unreadable("ops on a tensor that is not dense")
        return None


def transform_depth_change(node: fx.Node) -> int:
    """1 for a node that enters `vmap`, `grad`, `jvp` or the like, and -1 for one that leaves it."""
    name = target_name(node) if node.op == "call_function" else ""
    if name.startswith("autocast_"):
        return 0
    enters = name.endswith(("_increment_nesting", "_enter_dual_level"))
    return enters - name.endswith(("_decrement_nesting", "_exit_dual_level"))


def switches_stream(node: fx.Node, previous: fx.Node | None) -> bool:
    """Whether `node` synchronises two streams, or runs on another stream than `previous`."""
    if node.op.startswith("call_") and target_name(node) in _STREAM_OPS:
        return True
    own, earlier = ((x.meta.get("custom") or {}).get("stream") for x in (node, previous or node))
    return bool(own != earlier)


def is_torch_function(node: fx.Node) -> bool:
    if node.op != "call_function" or isinstance(node.target, HigherOrderOperator):
        return node.op == "call_method"
    if isinstance(node.target, OpOverload | OpOverloadPacket):
        return True
    package = (getattr(node.target, "__module__", None) or "").split(".")[0]
    return package in ("torch", "_operator", "builtins", "einops")


def may_write(node: fx.Node) -> bool:
    """Guesses from a node's name and arguments, without running it, whether it writes a tensor."""
    is_op = isinstance(node.target, OpOverload | OpOverloadPacket)
    if not is_torch_function(node) or (is_op and not str(node.target).startswith("aten.")):
        return True
    flags: list[Any] = [*node.args, node.kwargs.get("inplace")]
    in_place = target_name(node).endswith("_") or any(flag is True for flag in flags)
    return in_place or "out" in node.kwargs or node.target in _WRITING_OPERATORS
