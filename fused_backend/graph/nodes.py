"""Facts about Dynamo's nodes that can be read without running them."""

import re
from collections import defaultdict
from pathlib import Path

import torch
from torch import fx

_TORCH = str(Path(torch.__file__).parent) + "/"


def target_name(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target)).split(".")[0]


def source_line(node: fx.Node) -> str:
    """`file.py:line` of the innermost caller outside torch."""
    frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    outside = [frame for frame in frames if not frame[0].startswith(_TORCH)] or frames
    return f"{Path(outside[-1][0]).name}:{outside[-1][1]}" if outside else "unknown:0"


def bodies(module: fx.GraphModule) -> dict[fx.GraphModule, list[fx.Node]]:
    """Maps each subgraph to the higher-order ops, such as `checkpoint` or `cond`, that run it."""
    found: dict[fx.GraphModule, list[fx.Node]] = defaultdict(list)
    for node in module.graph.find_nodes(op="get_attr"):
        if isinstance(body := getattr(module, str(node.target), None), fx.GraphModule):
            found[body] += node.users
    return {body: callers for body, callers in found.items() if callers}
