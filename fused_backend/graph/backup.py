"""Copies of a module's graphs, from which a failed rewrite is undone."""

import copy

from torch import fx


class Backup:
    def __init__(self) -> None:
        self._graphs: dict[fx.GraphModule, fx.Graph] = {}

    def save(self, module: fx.GraphModule) -> None:
        for part in (x for x in module.modules() if isinstance(x, fx.GraphModule)):
            graph = copy.deepcopy(part.graph)
            for node, twin in zip(part.graph.nodes, graph.nodes, strict=True):
                # The deep copy lacks the attributes that Dynamo has added, such as sources.
                for name in vars(node).keys() - vars(twin).keys():
                    setattr(twin, name, getattr(node, name))
            self._graphs[part] = graph

    def restore(self) -> None:
        for part, graph in self._graphs.items():
            part.graph = graph
