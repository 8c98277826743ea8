"""The pointwise work on either side of a convolution. Twin of csrc/conv/stage.cuh."""

import functools
from typing import NamedTuple

from torch import Tensor

from fused_backend.formula import FormulaError, Input, evaluate, functor, parse
from fused_backend.formula.expr import leaves
from fused_backend.ops._library import arithmetic_dtype

IDENTITY = "x0"
ELEMENT = Input(0)


class Stage(NamedTuple):
    """`activation(x * scale + shift)`, with float32 vectors over the channels."""

    scale: Tensor | None = None
    shift: Tensor | None = None
    activation: str = IDENTITY

    @property
    def is_empty(self) -> bool:
        return self.scale is None and self.shift is None and self.activation == IDENTITY

    def apply(self, images: Tensor) -> Tensor:
        """In plain torch ops. The result is not rounded to 16 bits."""
        images = images.to(arithmetic_dtype(images.dtype))
        if self.scale is not None:
            images = images * self.scale[:, None, None]
        if self.shift is not None:
            images = images + self.shift[:, None, None]
        return evaluate([parse(self.activation)], {ELEMENT: images}, images.dtype)[0]


@functools.lru_cache(maxsize=1024)
def check_activation(formula: str) -> None:
    if leaves(parse(formula)) != [ELEMENT]:
        raise FormulaError(f"an activation must be a formula of x0 alone: {formula!r}")


@functools.lru_cache(maxsize=1024)
def generated(before: str | None, after: str) -> str:
    """The header that stage.cuh includes."""
    functors = (
        f"namespace {name} {{\n{functor(parse(formula), {ELEMENT: 0}, ())}}}\n"
        for name, formula in (("before", before or IDENTITY), ("after", after))
    )
    return f"{''.join(functors)}constexpr bool kHasPrologue = {int(before is not None)};\n"
