"""Lets `torch.compile(...).aot_compile(...)` save a graph, and a fresh process load it."""

from collections.abc import Callable
from typing import Any

from fused_backend._downstream import is_aot_compiling, serializers


def savable(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a graph that AOTAutograd has compiled, if `aot_compile` is going to save it."""
    if not is_aot_compiling():
        return compiled
    interface, bundled = serializers()
    interface.register(SavedGraph)
    return SavedGraph(bundled(compiled))


class SavedGraph:
    """A compiled graph that `aot_compile` can serialize.

    The saved file names this class, so loading it imports this package and registers the ops.
    """

    def __init__(self, bundled: Any) -> None:
        self._bundled = bundled

    def __call__(self, *args: Any) -> Any:
        return self._bundled(*args)

    @classmethod
    def serialize_compile_artifacts(cls, graph: "SavedGraph") -> bytes:
        return bytes(serializers()[1].serialize_compile_artifacts(graph._bundled))

    @classmethod
    def deserialize_compile_artifacts(cls, data: bytes) -> "SavedGraph":
        import fused_backend.ops  # noqa: F401  (registers the ops that the graph calls)

        return cls(serializers()[1].deserialize_compile_artifacts(data))
