"""Launches csrc/conv/blur.cu."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from fused_backend.build import Kernel, constant
from fused_backend.formula.emit import statements
from fused_backend.formula.expr import Expr, Input, leaf, leaves
from fused_backend.ops._grid import ceil_div
from fused_backend.ops.conv.blur import FILTERED, Blur, formulas_of
from fused_backend.ops.plan import Plan, Struct

MOST_TAPS = 33  # in each direction
MOST_PIXELS = 2**30  # per plane, because offsets within a plane are 32-bit
_SIDE = constant("conv/blur.cu", "kSide")
_NO_PLANES = dict(data=None, stride=(0, 0, 0, 0))

_Dtypes = tuple[torch.dtype, ...]


def _function(name: str, parameters: str, results: Sequence[Expr], sources: dict[Expr, str]) -> str:
    lines = statements({f"out[{i}] =": x for i, x in enumerate(results)}, sources)
    start = (
        f"template <typename Divide = fused::math::Divide>\n__device__ __forceinline__ void {name}"
    )
    start += f"({parameters}, float* out, Divide&& div = {{}}) {{"
    return "\n".join([start, *lines, "}"])


def _for_each(name: str, dtypes: _Dtypes) -> str:
    types = (str(dtype).removeprefix("torch.") for dtype in dtypes)
    visits = " ".join(f"visit(fused::{x}(), {number});" for number, x in enumerate(types))
    start = "template <typename Visit>\n__device__ __forceinline__ void"
    return f"{start} for_each_{name}(Visit visit) {{ {visits} }}"


@functools.lru_cache(maxsize=1024)
def _generated(formula: str, sources: _Dtypes, centres: int, results: _Dtypes) -> str:
    def spelled(x: Input) -> str:
        array = (
            "centres" if x.lane is None else "filtered" if x.operand == FILTERED else "constants"
        )
        return f"{array}[{x.operand if x.lane is None else x.lane}]"

    found = formulas_of(formula)
    counts = dict(
        kSources=len(sources), kSignals=len(found.signals), kCentres=centres, kResults=len(results)
    )
    return "\n".join(
        [
            *(f"constexpr int {name} = {count};" for name, count in counts.items()),
            _for_each("source", sources),
            _for_each("result", results),
            _function(
                "signals",
                "const float* sources",
                found.signals,
                {leaf(x): f"sources[{x.operand}]" for x in leaves(*found.signals)},
            ),
            _function(
                "results",
                "const float* filtered, const float* centres, const float* constants",
                found.results,
                {leaf(x): spelled(x) for x in leaves(*found.results)},
            ),
            "",
        ]
    )


def _planes(tensor: Tensor) -> Struct:
    """The `Planes` of blur.cu. A tensor whose offsets would overflow 32 bits is copied."""
    (_, _, height, width), strides = tensor.shape, tensor.stride()
    if height * strides[2] + width * strides[3] >= 2 * MOST_PIXELS:
        if height * width > MOST_PIXELS:
            raise ValueError(
                f"an image may have {MOST_PIXELS} pixels at most, not {height * width}"
            )
        tensor = tensor.contiguous()
    return dict(data=tensor, stride=tensor.stride())


def steps(plan: Plan, out: list[Tensor], given: Blur) -> None:
    (images, channels, height, width), results = given.shape, [*out]
    first, *_ = out  # Only the first result may be summed over each plane.
    if not first.numel():
        return
    if given.sums:
        tiles = ceil_div(height, _SIDE) * ceil_div(width, _SIDE)
        results[0] = first.new_empty((images, channels, 1, tiles))
    dtypes = (tuple(x.dtype for x in group) for group in (given.sources, out))
    kernel = Kernel.of(
        "conv/blur.cu",
        generated=_generated(given.formula, next(dtypes), len(given.centres), next(dtypes)),
        T=(given.centres or given.sources)[0].dtype,
        ROWS=given.column.shape[1],
        COLUMNS=given.row.shape[1],
        **dict.fromkeys(("STRIDE_Y", "STRIDE_X", "DILATION_Y", "DILATION_X"), 1),
        BORDER="zeros",
        SUMS=given.sums,
    )
    plan.launch(
        kernel,
        "blur",
        sources=[*map(_planes, given.sources)],
        centres=[*map(_planes, given.centres), _NO_PLANES],
        results=[*map(_planes, results)],
        row=given.row.contiguous(),
        column=given.column.contiguous(),
        constants=None if given.constants is None else given.constants.contiguous(),
        images=images,
        channels=channels,
        in_=dict(height=given.sources[0].shape[2], width=given.sources[0].shape[3]),
        out=dict(height=height, width=width),
        padding=dict(y=given.padding[2], x=given.padding[0]),
    )
    if given.sums:
        plan.add_up(results[0], into=first[..., None, None])
