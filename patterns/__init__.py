"""The pattern families: what each one recognises, and when replacing a match pays.

Importing a family and recording a graph take time, so a cheap filter runs first. It looks for each
family's "clues", which are regular expressions over the names of the functions that the graph
calls. A report tries every family regardless, and says so if the filter would have hidden a match.
Every test that reads a report therefore tests the clues too, and so does the fuzzer.
"""

import re
from collections.abc import Collection, Iterator
from importlib import import_module
from typing import TYPE_CHECKING

import torch
from torch import Tensor, fx

from fused_backend.graph.nodes import bodies, target_name

if TYPE_CHECKING:
    from fused_backend.graph.match import Family

_PRODUCTS = "mm|mv|matmul|linear|einsum|inner|tensordot"
# How many nodes the filter follows backwards from a node, counting that node.
_FEW_STEPS = 8

# A family is tried if each of its regular expressions matches the name of some function in the
# graph. Where two families match the same value, the one listed first has priority.
_CLUES = {
    "contrastive": (
        "cross_entropy|exp|loss|sum|mean|max|min|any|all|gather|kl_div|count_nonzero|topk|sort",
        f"{_PRODUCTS}|sum|cosine|cdist",
    ),
    "boxes": ("min|clamp|clip|where", "div|reciprocal|log"),
    "hamming": (
        r"\b(ne|eq|not_equal|cdist|count_nonzero)\b|xor|__ne__|__eq__|(\b|_)and_?\b|__and__",
        "sum|mean|count_nonzero|cdist",
    ),
    "conv": ("conv|batch_norm",),
    "gated": (
        "mul|glu",
        r"glu|elu|silu|sigmoid|tanh|erf|clamp|clip|where|soft(?!max)|mish|hard|\b(max|exp(?!a)|gt)",
    ),
}


def families_except(disabled: Collection[str]) -> list["Family"]:
    return [import_module(f"{__name__}.{name}").FAMILY for name in _CLUES if name not in disabled]


def suspects(module: fx.GraphModule, disabled: Collection[str]) -> list["Family"]:
    """The enabled families that may have a match in the graph, not counting its subgraphs."""
    return families_except(_CLUES.keys() - _suspects(module, disabled))


def is_promising(module: fx.GraphModule, disabled: Collection[str]) -> bool:
    """Whether the graph, or the body of one of its higher-order ops, may hold a match."""
    inner = (is_promising(body, disabled) for body in bodies(module))
    return bool(_suspects(module, disabled)) or any(inner)


def _suspects(module: fx.GraphModule, disabled: Collection[str]) -> set[str]:
    functions = " ".join({target_name(n) for n in module.graph.nodes if n.op.startswith("call")})
    found = {name for name, clues in _CLUES.items() if all(re.search(x, functions) for x in clues)}
    if "contrastive" not in found and _may_return_logits(module):
        found.add("contrastive")
    if re.search("abs|pow|square", functions) and _may_subtract_bits(module):
        found.add("hamming")
    return found.difference(disabled)


def _may_subtract_bits(module: fx.GraphModule) -> bool:
    """Whether both operands of some subtraction come a few nodes after a bool tensor."""

    def follows_bools(node: fx.Node) -> bool:
        sources = (x.meta.get("example_value") for x in _first_sources(node))
        return any(isinstance(x, Tensor) and x.dtype == torch.bool for x in sources)

    gaps = (x.all_input_nodes for x in module.graph.nodes if "sub" in target_name(x))
    return any(len(sides) == 2 and all(map(follows_bools, sides)) for sides in gaps)


def _may_return_logits(module: fx.GraphModule) -> bool:
    """Whether the graph returns a matrix that requires grad and comes a few nodes after a GEMM."""
    for node in module.graph.output_node().all_input_nodes:
        result = node.meta.get("example_value")
        is_trained = isinstance(result, Tensor) and result.requires_grad and result.ndim > 1
        if is_trained and any(re.search(_PRODUCTS, target_name(x)) for x in _first_sources(node)):
            return True
    return False


def _first_sources(node: fx.Node) -> Iterator[fx.Node]:
    """Yields the node, its first input, that input's first input, and so on."""
    for _ in range(_FEW_STEPS):
        yield node
        node = next(iter(node.all_input_nodes), node)
