"""Torch's private APIs for handing a graph on, which are all that the fallback needs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx


def inductor(mode: str | None, options: dict[str, Any], name: str | None = None) -> Any:
    """The compiler of plain `torch.compile`. It validates `mode` and `options`."""
    named = {} if name is None else {"name": name}  # since torch 2.12
    return torch._TorchCompileInductorWrapper(mode, options, None, **named)


def aot_eager(module: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
    from torch._dynamo.backends.registry import lookup_backend

    return lookup_backend("aot_eager")(module, inputs)


def uses_cuda_graphs(mode: str | None, options: dict[str, Any]) -> bool:
    from torch._inductor import config

    if mode in ("reduce-overhead", "max-autotune"):
        return True
    return bool(options.get("triton.cudagraphs", config.triton.cudagraphs))


def is_compile_control_flow(error: Exception) -> bool:
    """Whether Dynamo raised `error` to restart or skip a frame, and must get to see it."""
    from torch._dynamo.exc import RestartAnalysis, SkipFrame

    return isinstance(error, RestartAnalysis | SkipFrame)
