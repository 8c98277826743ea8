"""The callable behind `torch.compile(backend="fused")`.

It is found through the `torch_dynamo_backends` entry point, so it must not also be registered.
"""

import functools
import hashlib
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import fx

from fused_backend import _torch
from fused_backend._observers import publish
from fused_backend._options import Options, split_options
from fused_backend._report import Report
from fused_backend._warn import warn_once
from fused_backend.graph.repairs import drop_idle_to_dense
from fused_backend.patterns import is_promising

log = logging.getLogger("fused_backend")


class Backend:
    __name__ = "fused"

    def __init__(self) -> None:
        self._used: dict[str, Any] = {}  # one of Inductor's wrappers for each setting

    def __call__(
        self,
        module: fx.GraphModule,
        inputs: list[Any],
        *,
        mode: str | None = None,
        options: dict[str, Any] | None = None,
        name: str | None = None,
    ) -> Callable[..., Any]:
        ours, others = split_options(options, mode)
        tuned = bool(others) or mode not in (None, "default")
        changed = _rewrite(module, inputs, ours)
        if ours.downstream == "aot_eager":
            return _torch.aot_eager(module, inputs)
        if changed:
            from fused_backend._direct import run_directly

            if not tuned and (direct := run_directly(module)):
                return direct
            others = _torch.with_cache_salt(others, _cache_salt())
        inductor = self._used[repr((mode, options))] = _torch.inductor(mode, others, name)
        return inductor(module, inputs)

    def reset(self) -> None:
        """Called by `torch.compiler.reset`, which must also free Inductor's CUDA graphs."""
        while self._used:
            self._used.popitem()[1].reset()


def _rewrite(module: fx.GraphModule, inputs: list[Any], options: Options) -> bool:
    """Whether the graph was changed. After a failure it is still a valid one."""
    changed = False
    try:
        drop_idle_to_dense(module, inputs)
        if not is_promising(module, options.disable):
            publish(Report(), module)
            return False
        # Imported here, so that a torch release that lacks a private API ends in the warning.
        from fused_backend._rewrite import Rewrite

        with Rewrite(options) as rewrite:
            rewrite.stage(module)
            rewrite.build()
            changed = True  # from here on, a failure may leave some regions rewritten
            changed = rewrite.apply()
            publish(rewrite.report(), module)
    except Exception as error:
        if isinstance(error, Warning) or _torch.is_compile_control_flow(error):
            raise
        log.debug("a graph could not be rewritten", exc_info=True)
        warn_once(
            "failure",
            f"a graph runs through Inductor alone, because reading it failed under torch"
            f" {torch.__version__} with {type(error).__name__}: {error}",
        )
    return changed


def _cache_salt() -> str:
    """AOTAutograd's cache sees neither the Python side of an op nor the autocast dtype."""
    return f"{_source_digest()} {[torch.get_autocast_dtype(d) for d in ('cpu', 'cuda')]}"


@functools.cache
def _source_digest() -> str:
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


backend = Backend()
