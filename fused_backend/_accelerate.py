"""Makes Hugging Face's accelerate, and so the transformers Trainer, accept the backend "fused".

accelerate checks the backend's name against a closed enum, and its command line against a list,
before torch gets to see it. `import torch` calls `install` through the `torch.backends` entry
point, which is the only hook that runs early enough in a program that never imports this package.
The patches affect no other backend's name.
"""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any


def install() -> None:
    for name in _PATCHES.keys() & sys.modules.keys():
        _PATCHES[name](sys.modules[name])
    if _Watcher not in sys.meta_path:
        sys.meta_path.insert(0, _Watcher)


class _Watcher:
    """An import finder that patches the modules in `_PATCHES` as they load, and ignores others."""

    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None = None, target: ModuleType | None = None, /
    ) -> ModuleSpec | None:
        if name not in _PATCHES or not (spec := PathFinder.find_spec(name, path)):
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_admit(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name:
                _PATCHES[name](module)

        loader.exec_module = execute_and_admit
        return spec


def _admit_to_enum(module: ModuleType) -> None:
    backends = getattr(module, "DynamoBackend", None)
    if backends is None or not issubclass(backends, str):
        return
    fused: Any = str.__new__(backends, "FUSED")
    fused._name_ = fused._value_ = "FUSED"
    missing = backends._missing_
    backends._missing_ = staticmethod(lambda value: fused if value == "FUSED" else missing(value))


def _admit_to_command_line(module: ModuleType) -> None:
    """Adds the backend to `accelerate launch --dynamo_backend` and to `accelerate config`."""
    if "FUSED" not in (names := getattr(module, "DYNAMO_BACKENDS", [])):
        names.append("FUSED")


_PATCHES = {
    "accelerate.utils.dataclasses": _admit_to_enum,
    "accelerate.commands.config.config_utils": _admit_to_command_line,
}
