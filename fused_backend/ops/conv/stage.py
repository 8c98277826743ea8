"""A "stage" is the pointwise prologue or epilogue of a convolution. See csrc/conv/stage.cuh."""

import functools
from typing import NamedTuple

from torch import Tensor

from fused_backend.formula import FormulaError, Input, evaluate, functor, parse
from fused_backend.formula.expr import leaves
from fused_backend.ops._checks import arithmetic_dtype
from fused_backend.ops.plan import Struct

IDENTITY = "x0"
ELEMENT = Input(0)


class Stage(NamedTuple):
    """`activation((x - mean) / sqrt(variance + eps) * scale + shift)`.

    The tensors are float32 vectors over the channels.
    """

    scale: Tensor | None = None
    shift: Tensor | None = None
    activation: str = IDENTITY
    mean: Tensor | None = None
    variance: Tensor | None = None
    eps: float = 0.0

    @property
    def vectors(self) -> tuple[Tensor | None, ...]:
        return self.scale, self.shift, self.mean, self.variance

    @property
    def is_empty(self) -> bool:
        has_no_vector = self.scale is self.shift is self.mean is self.variance is None
        return has_no_vector and self.activation == IDENTITY

    def affine(self, bias: Tensor | None) -> Struct:
        """The vectors and `bias` as the `Affine` struct of stage.cuh."""
        named = zip(
            ("bias", "scale", "shift", "mean", "variance"), (bias, *self.vectors), strict=True
        )
        dense = {name: None if x is None else x.contiguous() for name, x in named}
        return dict(**dense, eps=float(self.eps))

    def apply(self, images: Tensor) -> Tensor:
        """Applies the stage with plain torch ops. The result is not rounded to 16 bits."""
        images = images.to(arithmetic_dtype(images.dtype))
        if self.mean is not None:
            images = images - self.mean[:, None, None]
        if self.variance is not None:
            images = images * (self.variance + self.eps).rsqrt()[:, None, None]
        if self.scale is not None:
            images = images * self.scale[:, None, None]
        if self.shift is not None:
            images = images + self.shift[:, None, None]
        return evaluate([parse(self.activation)], {ELEMENT: images}, images.dtype)[0]


STAGE_FIELDS = len(Stage._fields)
NO_AFFINE = Stage().affine(None)


def stage_schema(prefix: str = "") -> str:
    kinds = "Tensor?", "Tensor?", "str", "Tensor?", "Tensor?", "float"
    return ", ".join(
        f"{kind} {prefix}{name}" for kind, name in zip(kinds, Stage._fields, strict=True)
    )


@functools.lru_cache(maxsize=1024)
def check_activation(formula: str) -> None:
    if leaves(parse(formula)) != [ELEMENT]:
        raise FormulaError(f"an activation must be a formula of x0 alone: {formula!r}")


@functools.lru_cache(maxsize=1024)
def generated(before: str | None, after: str, is_trained: bool) -> str:
    """The header that stage.cuh includes."""
    functors = (
        f"namespace {name} {{\n{functor(parse(formula), {ELEMENT: 0}, (0,) * is_trained)}}}\n"
        for name, formula in (("before", before or IDENTITY), ("after", after))
    )
    return f"{''.join(functors)}constexpr bool kHasPrologue = {int(before is not None)};\n"
