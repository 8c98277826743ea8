"""What Dynamo's nodes say without being run."""

from collections.abc import Iterator

from torch import fx


def target_name(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target)).split(".")[0]


def regions(module: fx.GraphModule) -> Iterator[tuple[fx.Node, fx.GraphModule]]:
    """The bodies of `torch.utils.checkpoint` calls."""
    for node in module.graph.nodes:
        if node.op == "call_function" and target_name(node) == "tag_activation_checkpoint":
            yield node, getattr(module, str(node.all_input_nodes[0].target))
