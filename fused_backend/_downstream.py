"""torch's private APIs for passing a graph on to Inductor or AOTAutograd.

The fallback to plain Inductor needs no private API outside this file.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import fx


def inductor(mode: str | None, options: dict[str, Any], name: str | None = None) -> Any:
    """Returns the compiler that plain `torch.compile` uses. It validates `mode` and `options`."""
    named = {} if name is None else {"name": name}  # since torch 2.12
    return torch._TorchCompileInductorWrapper(mode, options, None, **named)


def written_inputs(module: fx.GraphModule) -> dict[fx.Node, torch.Tensor]:
    """The inputs that require grad and that Dynamo's trace has written to, with their fakes."""
    inputs = {x: x.meta.get("example_value") for x in module.graph.find_nodes(op="placeholder")}
    return {
        node: x
        for node, x in inputs.items()
        if isinstance(x, torch.Tensor) and x.requires_grad and x._version
    }


def aot_eager(module: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
    from torch._dynamo.backends.registry import lookup_backend

    return lookup_backend("aot_eager")(module, inputs)


def guarding_floats(module: fx.GraphModule) -> AbstractContextManager[Any]:
    """Turns AOTAutograd's cache off if the graph takes a Python float that changes between calls.

    Where an op cannot take such a float as a tensor, AOTAutograd specialises the graph to its value
    and has Dynamo guard on that value. On a cache hit, the graph would hold the value of an earlier
    compilation, with no guard. Inductor's own cache sees the specialised value, so it stays in use.
    """
    from torch._functorch import config

    parts = (x for x in module.modules() if isinstance(x, fx.GraphModule))
    examples = (node.meta.get("example_value") for part in parts for node in part.graph.nodes)
    if is_saving() or not any(isinstance(x, torch.SymFloat) for x in examples):
        return nullcontext()
    return config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False)


def is_saving() -> bool:
    """Whether torch will serialize the graph, for `aot_compile` or for its precompile cache."""
    from torch._functorch._aot_autograd.autograd_cache import should_bundle_autograd_cache

    return bool(should_bundle_autograd_cache())


def is_aot_compiling() -> bool:
    from torch._functorch import config

    flags = "bundled_autograd_cache", "bypass_autograd_cache_key"  # which `aot_compile` sets
    return all(getattr(config, flag, False) for flag in flags)


def serializers() -> tuple[Any, Any]:
    """Returns the interface that `aot_compile` requires, and AOTAutograd's implementation of it."""
    from torch._dynamo import aot_compile_types as types

    return types.SerializableCallable, types.BundledAOTAutogradSerializableCallable


def is_compile_control_flow(error: Exception) -> bool:
    """Whether Dynamo raised `error` to restart or skip a frame, and must get to see it."""
    from torch._dynamo.exc import RestartAnalysis, SkipFrame

    return isinstance(error, RestartAnalysis | SkipFrame)
