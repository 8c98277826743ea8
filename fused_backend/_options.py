"""The `fused.*` entries of torch.compile's `options`."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

FAMILIES = ("contrastive", "gated", "boxes", "hamming", "conv")

_CHOICES: dict[str, tuple[Any, ...]] = {
    "fused.policy": ("auto", "always", "memory"),
    "fused.disable": FAMILIES,
    "fused.downstream": ("inductor", "aot_eager"),
    "fused.defer": (True, False),
}


@dataclass(frozen=True)
class Options:
    policy: str = "auto"
    disable: frozenset[str] = frozenset()
    downstream: str = "inductor"
    defer: bool = True


def split_options(given: Mapping[str, Any] | None) -> tuple[Options, dict[str, Any]]:
    """Splits `options` into the `fused.*` ones and those that are passed on to Inductor."""
    ours: dict[str, Any] = {}
    others = {}
    for key, value in (given or {}).items():
        if not key.startswith("fused."):
            others[key] = value
        elif key not in _CHOICES:
            raise ValueError(f"unknown option {key!r}; the valid ones are {_listed(_CHOICES)}")
        elif key == "fused.disable":
            names = value if isinstance(value, list | tuple | set | frozenset) else [value]
            ours["disable"] = frozenset(_checked(key, name) for name in names)
        else:
            ours[key.removeprefix("fused.")] = _checked(key, value)
    if "policy" not in ours and (policy := os.environ.get("FUSED_BACKEND_POLICY")):
        ours["policy"] = _checked("fused.policy", policy, given_as="FUSED_BACKEND_POLICY")
    return Options(**ours), others


def _checked(key: str, value: Any, given_as: str | None = None) -> Any:
    if not any(isinstance(value, type(choice)) and value == choice for choice in _CHOICES[key]):
        valid = _listed(_CHOICES[key])
        raise ValueError(f"{given_as or key} cannot be {value!r}; the valid values are {valid}")
    return value


def _listed(names: Collection[Any]) -> str:
    return ", ".join(map(repr, names))
