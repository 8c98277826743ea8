"""Functions that are recorded as one op, because their name says more than their ATen ops do."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from fused_backend._torch import OpOverload

REDUCTIONS = ("none", "mean", "sum")  # in the order of ATen's numbers for them


class Composite(NamedTuple):
    name: str
    op: OpOverload | None
    arguments: dict[str, Any]  # by the names in the op's schema
    in_place: bool = False
    is_random: bool = False
    updates: tuple[str, ...] = ()  # the arguments that it also overwrites, based on its `input`


def as_composite(target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Composite | None:
    """Returns the call of a Dynamo node as a `Composite`, or None if it is not recorded as one."""
    return _READERS[target](*args, **kwargs) if target in _READERS else None


def _by_name(function: Callable[..., Any], args: Any, kwargs: Any) -> dict[str, Any]:
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.arguments


def _cosine(x1: Any, x2: Any, dim: int = 1, eps: float = 1e-8) -> Composite:
    arguments = {"x1": x1, "x2": x2, "dim": dim, "eps": eps}
    return Composite("cosine_similarity", torch.ops.aten.cosine_similarity.default, arguments)


def _cross_entropy(*args: Any, **kwargs: Any) -> Composite | None:
    given = _by_name(F.cross_entropy, args, kwargs)
    if given["size_average"] is not None or given["reduce"] is not None:
        return None
    kept = {name: given[name] for name in ("target", "weight", "ignore_index", "label_smoothing")}
    arguments = {"self": given["input"], "reduction": REDUCTIONS.index(given["reduction"]), **kept}
    return Composite("cross_entropy", torch.ops.aten.cross_entropy_loss.default, arguments)


def _batch_norm(*args: Any, **kwargs: Any) -> Composite | None:
    """Batch norm writes its running statistics only in training. ATen's schemas do not say so."""
    given = _by_name(F.batch_norm, args, kwargs)
    if given["training"] is True:
        return Composite("batch_norm", None, given, updates=("running_mean", "running_var"))
    return Composite("frozen_batch_norm", None, given) if given["training"] is False else None


def _dropout(
    input: Any, p: Any = 0.5, training: Any = True, inplace: Any = False
) -> Composite | None:
    """Dropout is the one op `native_dropout` on a GPU, but four ops on the CPU."""
    if training is not True or inplace or not (isinstance(p, float) and 0 < p < 1):
        return None
    return Composite("native_dropout", None, dict(input=input, p=p, train=True), is_random=True)


def _fill_diagonal(self: Any, fill_value: Any, wrap: bool = False) -> Composite | None:
    arguments = {"self": self, "value": fill_value}
    return None if wrap else Composite("fill_diagonal", None, arguments, in_place=True)


def _nonzero(input: Any, *, as_tuple: bool = False, out: Any = None) -> Composite | None:
    """With `as_tuple`, `nonzero` returns one vector of indices for each dimension."""
    return Composite("nonzero_indices", None, {"self": input}) if as_tuple else None


def _where(*args: Any, **kwargs: Any) -> Composite | None:
    return _nonzero(args[0], as_tuple=True) if len(args) == 1 and not kwargs else None


_READERS: dict[Any, Any] = {
    F.cosine_similarity: _cosine,
    torch.cosine_similarity: _cosine,
    F.cross_entropy: _cross_entropy,
    F.batch_norm: _batch_norm,
    F.dropout: _dropout,
    "fill_diagonal_": _fill_diagonal,
    torch.nonzero: _nonzero,
    "nonzero": _nonzero,
    torch.where: _where,
}
