"""Lets Hugging Face's accelerate, and so the transformers Trainer, take "fused" for a backend.

accelerate checks the name against a closed enum before torch gets to see it. `import torch` calls
`install` through the `torch.backends` entry point, which is the one hook that runs early enough
in a program that never imports us. No other name is treated differently.
"""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_MODULE = "accelerate.utils.dataclasses"


def install() -> None:
    if _MODULE in sys.modules:
        _admit(sys.modules[_MODULE])
    elif _Watcher not in sys.meta_path:
        sys.meta_path.insert(0, _Watcher)


class _Watcher:
    """An import finder that leaves every module but that one to the others."""

    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None = None, target: ModuleType | None = None, /
    ) -> ModuleSpec | None:
        if name != _MODULE or not (spec := PathFinder.find_spec(name, path)):
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_admit(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == _MODULE:
                _admit(module)

        loader.exec_module = execute_and_admit
        return spec


def _admit(module: ModuleType) -> None:
    if (backends := getattr(module, "DynamoBackend", None)) is None or not issubclass(
        backends, str
    ):
        return
    fused: Any = str.__new__(backends, "FUSED")
    fused._name_ = fused._value_ = "FUSED"
    missing = backends._missing_
    backends._missing_ = staticmethod(lambda value: fused if value == "FUSED" else missing(value))
