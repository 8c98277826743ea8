"""Launches csrc/conv/statistics.cu, norm.cu and norm_pooled.cu."""

import math

from torch import Tensor

from fused_backend.build import Kernel, constant
from fused_backend.ops._grid import ceil_div, even_piece_size
from fused_backend.ops.conv.geometry import ConvGeometry, channel_sums, tensor4
from fused_backend.ops.conv.norm import Norm, Pooling, Upstream
from fused_backend.ops.conv.stage import IDENTITY
from fused_backend.ops.conv.window import is_channels_last, memory_format
from fused_backend.ops.plan import Plan, Struct

_THREADS = constant("conv/norm_walk.cuh", "kThreads")
_BLOCKS, _POOLING_BLOCKS = 3, 2  # blocks per SM, without and with a pooling
# The most threads of a block that take different channels.
_MOST_LANES = (
    64  # With more, a block would write a partial sum for every few numbers that it reads.
)
# A thread should load at least this many vectors, and add at most this many numbers in float32.
_FEWEST_VECTORS, _MOST_TERMS = 8, 512
_NO_POOLING = Pooling()


class _Walk:
    """Chooses the kernels for a batch of images, and how their threads divide the work."""

    def __init__(self, plan: Plan, images: Tensor, pooling: Pooling = _NO_POOLING) -> None:
        self._plan, self._pooling, self._last = plan, pooling, is_channels_last(images)
        self.images, (_, channels, height, width) = self.dense(images), images.shape
        inner = channels if self._last else 1 if pooling.pools else height * width
        self._vector = math.gcd(inner, 16 // images.itemsize)
        self._blocks = _POOLING_BLOCKS if pooling.pools else _BLOCKS

    def dense(self, images: Tensor) -> Tensor:
        return self._plan.dense(images, memory_format(self._last))

    def kernel(self, source: str, activation: str | None = None) -> Kernel:
        pooling, images = self._pooling, self.images
        geometry = ConvGeometry(
            images.dtype, (), (1, 1, *pooling.size), pooling.window, self._last, activation
        )
        layout = dict(CHANNELS_LAST=self._last, VECTOR=self._vector, BLOCKS=self._blocks)
        return geometry.kernel(source + "_pooled" * pooling.pools, is_trained=True, **layout)

    def partition(self, images: Tensor) -> Struct:
        """The `Partition` of norm_walk.cuh, chosen so that the grid is whole waves of blocks."""
        own, channels = self._vector if self._last else 1, images.shape[1]
        lanes = even_piece_size(channels // own, _MOST_LANES) if self._last else 1
        groups, terms = ceil_div(channels, own * lanes), images.numel() // channels
        terms = ceil_div(terms, _THREADS // lanes)  # per thread, if there were only one slice
        wave = self._blocks * self._plan.multiprocessors
        waves = ceil_div(groups * ceil_div(terms, _MOST_TERMS), wave)
        most = ceil_div(terms * own, _FEWEST_VECTORS * self._vector)
        return dict(lanes=lanes, slices=min(max(waves * wave // groups, 1), most))

    def pooling(self, picked: Tensor | None = None, places: Tensor | None = None) -> Struct:
        """The extra `pooling` argument of norm_pooled.cu's entry points, or nothing without one."""
        (top, left), picks = self._pooling.padding, dict(inputs=picked, places=places)
        return (
            {} if places is None else dict(pooling=dict(padding=dict(y=top, x=left), picks=picks))
        )


def statistics(plan: Plan, out: Tensor, images: Tensor) -> None:
    walk = _Walk(plan, images)
    partition = walk.partition(images)
    sums = channel_sums(out, partition["slices"], images.numel() // images.shape[1])
    plan.launch(
        walk.kernel("statistics"),
        "statistics",
        in_=tensor4(walk.images),
        partition=partition,
        sums=sums,
    )


def forward(plan: Plan, out: list[Tensor], images: Tensor, norm: Norm, pooling: Pooling) -> None:
    walk, (result, *picks) = _Walk(plan, images, pooling), out
    plan.launch(
        walk.kernel("norm", norm.activation),
        "normalise",
        out=tensor4(result),
        in_=tensor4(walk.images),
        partition=walk.partition(result),
        norm=norm.stage.affine(None),
        **walk.pooling(*picks),
    )


def backward(plan: Plan, out: list[Tensor], given: Upstream, norm: Norm, pooling: Pooling) -> None:
    walk, (for_images, sums) = _Walk(plan, given.images, pooling), out
    grad = walk.dense(given.grad)
    summed = _Walk(plan, walk.images if given.picked is None else walk.dense(given.picked))
    partition = summed.partition(grad)
    plan.launch(
        summed.kernel("norm", norm.activation),
        "gradient_sums",
        upstream=grad,
        in_=tensor4(summed.images),
        partition=partition,
        norm=norm.stage.affine(None),
        sums=channel_sums(sums, partition["slices"]),
    )
    places = None if given.places is None else walk.dense(given.places)
    _input_gradient(plan, walk, for_images, grad, sums, norm, places)


def finish_gradient(plan: Plan, grad: Tensor, sums: Tensor, images: Tensor, norm: Norm) -> None:
    """Turns `grad`, the gradient of the norm's result before the activation, into the images'.

    It works in place.
    """
    _input_gradient(plan, _Walk(plan, images), grad, grad, sums, norm._replace(activation=IDENTITY))


def _input_gradient(
    plan: Plan,
    walk: _Walk,
    out: Tensor,
    grad: Tensor,
    sums: Tensor,
    norm: Norm,
    places: Tensor | None = None,
) -> None:
    plan.launch(
        walk.kernel("norm", norm.activation),
        "input_gradient",
        out=out,
        upstream=tensor4(grad),
        in_=tensor4(walk.images),
        partition=walk.partition(grad),
        norm=norm.stage.affine(None),
        totals=sums,
        **walk.pooling(places=places),
    )
