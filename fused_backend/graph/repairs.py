"""Workarounds for bugs in torch. They apply to every graph, whether or not it has a match."""

from typing import Any

import torch
from torch import Tensor, fx


def drop_idle_to_dense(module: fx.GraphModule, inputs: list[Any]) -> None:
    """Removes `to_dense` on dense tensors.

    It is a no-op there, but AOTAutograd in torch 2.11 loses the gradient through it.
    """
    # Fake MKL-DNN tensors look dense.
    if any(isinstance(x, Tensor) and x.is_mkldnn for x in inputs):
        return
    for part in (x for x in module.modules() if isinstance(x, fx.GraphModule)):
        if part.graph.find_nodes(op="call_method", target="to_mkldnn"):
            return
        for node in part.graph.find_nodes(op="call_method", target="to_dense"):
            source, dtype = (*node.args, node.kwargs.get("dtype"))[:2]
            tensor = source.meta.get("example_value")
            if isinstance(tensor, Tensor) and tensor.layout == torch.strided and dtype is None:
                node.replace_all_uses_with(source)
                part.graph.erase_node(node)
                part.recompile()
