"""A torch.compile backend: `torch.compile(model, backend="fused")` needs no import."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fused_backend import ops
    from fused_backend._explain import explain
    from fused_backend._report import Finding, Report
    from fused_backend._warn import FusedBackendWarning

__all__ = ["Finding", "FusedBackendWarning", "Report", "explain", "ops"]

_HOMES = {
    "Finding": "_report",
    "Report": "_report",
    "FusedBackendWarning": "_warn",
    "explain": "_explain",
}

# In a checkout, csrc/ and patterns/ lie beside this package, and Python may import it from there.
if not os.path.isdir(os.path.join(__path__[0], "patterns")):
    __path__.append(os.path.dirname(__path__[0]))


def __getattr__(name: str) -> Any:
    """Imports each public name on first use.

    `import torch` imports this package (see _accelerate.py), so it must load nothing up front.
    """
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = import_module(f"{__name__}.{_HOMES.get(name, name)}")
    return getattr(module, name) if name in _HOMES else module
