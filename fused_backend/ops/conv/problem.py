"""All that the choice of a kernel and of its tiles depends on, as a key for their caches."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_backend.build import Kernel
from fused_backend.ops._launch import Entry, tf32_is_overridden
from fused_backend.ops._layout import Ints
from fused_backend.ops.conv.stage import IDENTITY, generated
from fused_backend.ops.conv.window import Window


class Problem(NamedTuple):
    dtype: torch.dtype
    images: Ints
    filters: Ints
    window: Window
    channels_last: bool  # the layout of the result
    before: str | None = None  # the activation of the input, if it has a stage at all
    after: str = IDENTITY
    is_separable: bool = False  # the filters are given as a row and a column

    @property
    def result(self) -> Ints:
        size = self.window.result_size(self.images, self.filters)
        return (self.images[0], self.filters[0], *size)

    @property
    def taps(self) -> int:
        return self.filters[2] * self.filters[3]

    def kernel(self, source: str, **macros: Any) -> Kernel:
        """With the macros of geometry.cuh and the header of stage.cuh."""
        window = self.window
        return Kernel.of(
            f"conv/{source}.cu",
            generated=generated(self.before, self.after),
            T=self.dtype,
            ROWS=self.filters[2],
            COLUMNS=self.filters[3],
            STRIDE_Y=window.stride[0],
            STRIDE_X=window.stride[1],
            DILATION_Y=window.dilation[0],
            DILATION_X=window.dilation[1],
            BORDER=window.border if any(window.padding) else "none",
            **macros,
        )


class Plan(NamedTuple):
    kernel: Kernel
    numbers: Ints  # the last arguments of its entry point


class Launcher(NamedTuple):
    """An entry point that takes three `Tensor4`s, the `Affine`s of stage.cuh, and `numbers`."""

    launch: Entry
    numbers: Ints
    has_input_stage: bool = True
    # The source and the weight themselves, or copies that the kernel can read.
    readable: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] = lambda *given: given

    def __call__(
        self, result: Tensor, source: Tensor, weight: Tensor, before: Ints, after: Ints
    ) -> None:
        source, weight = self.readable(source, weight)
        stages = (*before, *after) if self.has_input_stage else after
        self.launch(*flat(result, source, weight), *stages, *self.numbers)


def flat(*tensors: Tensor) -> list[int]:
    """Each as a `Tensor4` of geometry.cuh."""
    return [number for t in tensors for number in (t.data_ptr(), *t.shape, *t.stride())]


def allows_tf32() -> bool:
    """Asked at each call, as cuDNN does."""
    cudnn: Any = torch.backends.cudnn  # reading `allow_tf32` raises if `fp32_precision` was set
    return cudnn.enabled and cudnn.conv.fp32_precision == "tf32" and not tf32_is_overridden()
