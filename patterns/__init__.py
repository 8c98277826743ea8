"""What each family recognises, and when replacing it pays.

Loading a family and recording a graph take time, so neither is done for a graph without clues.
"""

import re
from collections.abc import Collection
from importlib import import_module
from typing import TYPE_CHECKING

from torch import fx

from fused_backend.graph.nodes import bodies, target_name

if TYPE_CHECKING:
    from fused_backend.graph.match import Family

# Each of a family's clues must find one of the graph's functions. An earlier family has the first
# claim on a value.
_CLUES = {
    "contrastive": (
        "cross_entropy|softmax|exp|nll_loss",
        "mm|matmul|linear|einsum|sum|cosine|inner|tensordot",
    ),
    "boxes": ("min|clamp|clip|where", "div|reciprocal|log"),
    "hamming": (
        r"\b(ne|eq|not_equal|cdist|count_nonzero)\b|xor|__ne__|__eq__",
        "sum|mean|count_nonzero|cdist",
    ),
    "conv": ("conv",),
    "gated": (
        "mul|glu",
        r"glu|elu|silu|sigmoid|tanh|erf|clamp|clip|where|soft(?!max)|mish|hard|\b(max|exp(?!a)|gt)",
    ),
}


def families_in(module: fx.GraphModule, disabled: Collection[str]) -> list["Family"]:
    """Those that the graph's own nodes may hold."""
    return [import_module(f"{__name__}.{name}").FAMILY for name in _suspects(module, disabled)]


def is_promising(module: fx.GraphModule, disabled: Collection[str]) -> bool:
    """Whether the graph, or the body of one of its higher-order ops, may hold a match."""
    inner = (is_promising(body, disabled) for body in bodies(module))
    return bool(_suspects(module, disabled)) or any(inner)


def _suspects(module: fx.GraphModule, disabled: Collection[str]) -> list[str]:
    functions = " ".join({target_name(n) for n in module.graph.nodes if n.op.startswith("call")})
    return [
        name
        for name, clues in _CLUES.items()
        if name not in disabled and all(re.search(clue, functions) for clue in clues)
    ]
