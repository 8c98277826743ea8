"""The callable behind `torch.compile(backend="fused")`.

torch finds it through the `torch_dynamo_backends` entry point, so it must not also be registered
with `register_backend`.
"""

import functools
import hashlib
import logging
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import fx

from fused_backend import _downstream
from fused_backend._options import Options, split_options
from fused_backend._report import Report
from fused_backend._saved import savable
from fused_backend._warn import warn_once
from fused_backend.graph.backup import Backup
from fused_backend.graph.modes import Modes
from fused_backend.graph.repairs import drop_idle_to_dense
from fused_backend.patterns import is_promising

log = logging.getLogger("fused_backend")


class Backend:
    __name__ = "fused"

    def __init__(self) -> None:
        self._used: dict[str, Any] = {}  # Inductor's compile wrappers, by mode and options

    def __call__(
        self,
        module: fx.GraphModule,
        inputs: list[Any],
        *,
        mode: str | None = None,
        options: dict[str, Any] | None = None,
        name: str | None = None,
    ) -> Callable[..., Any]:
        ours, others = split_options(options)
        backup, compiled, failure = Backup(), None, ""

        def hand_on(settings: dict[str, Any]) -> Callable[..., Any]:
            if ours.downstream == "aot_eager" or _writes_to_deferred_logits(module):
                return _downstream.aot_eager(module, inputs)
            self._used[repr((mode, options))] = _downstream.inductor(mode, settings, name)
            with _downstream.guarding_floats(module):
                return self._used[repr((mode, options))](module, inputs)

        try:
            # These modules use torch's private APIs. They are imported inside the `try`, so that an
            # incompatible torch release falls back to Inductor.
            from fused_backend._observers import is_observed, publish
            from fused_backend._torch import with_cache_salt

            around, report = _rewrite(module, inputs, ours, backup, is_observed())
            if around:
                from fused_backend._direct import run_directly

                plain = ours.downstream == "inductor" and not others and mode in (None, "default")
                compiled = run_directly(module) if plain else None
                # A failed trace would otherwise leave the grad and autocast modes as they were
                # where it failed.
                with Modes.current().entered():
                    compiled = around(compiled or hand_on(with_cache_salt(others, _cache_salt())))
            publish(report)
        except Exception as error:
            if isinstance(error, Warning) or _downstream.is_compile_control_flow(error):
                raise
            log.debug("a graph could not be rewritten", exc_info=True)
            backup.restore()
            failure = f"{type(error).__name__}: {error}"
        compiled = compiled or hand_on(others)
        if failure:  # had the original graph failed too, the line above would have raised
            warn_once(
                "failure",
                "a graph runs through Inductor alone, because rewriting it failed under torch"
                f" {torch.__version__} with {failure}",
            )
        return savable(compiled)

    def __reduce__(self) -> str:
        """Makes copying and pickling return this same object.

        Dynamo reuses a compiled graph only if the backend compares equal.
        """
        return "backend"

    def reset(self) -> None:
        """Called by `torch.compiler.reset`, which must also free Inductor's CUDA graphs."""
        while self._used:
            self._used.popitem()[1].reset()
        if deferring := sys.modules.get("fused_backend._deferring"):
            deferring.SITES.clear()


def _rewrite(
    module: fx.GraphModule, inputs: list[Any], options: Options, backup: Backup, explains: bool
) -> tuple[Callable[..., Any] | None, Report]:
    """Rewrites `module` in place. Returns `Rewrite.around` and the report.

    The first result is None if nothing was replaced.
    """
    drop_idle_to_dense(module, inputs)
    if not (explains or is_promising(module, options.disable)):
        return None, Report()
    from fused_backend._rewrite import Rewrite

    backup.save(module)
    with Rewrite(options, explains) as rewrite:
        rewrite.stage(module)
        rewrite.build()
        return rewrite.around if rewrite.apply() else None, rewrite.report()


def _writes_to_deferred_logits(module: fx.GraphModule) -> bool:
    """Inductor fails on a graph that writes to an input of a tensor subclass that requires grad.

    Such a graph runs for few steps: logits that are read at every step are no longer deferred.
    """
    logits = sys.modules.get("fused_backend.deferred.logits")
    return logits is not None and any(
        isinstance(x, logits.DeferredLogits) for x in _downstream.written_inputs(module).values()
    )


def _cache_salt() -> str:
    """Returns extra text for the key of torch's compile caches.

    AOTAutograd's own key covers neither the Python code of an op nor the autocast dtype.
    """
    from fused_backend.ops._target import is_forced_portable

    autocast = [torch.get_autocast_dtype(device) for device in ("cpu", "cuda")]
    return f"{_source_digest()} {is_forced_portable()} {autocast}"


@functools.cache
def _source_digest() -> str:
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


backend = Backend()
