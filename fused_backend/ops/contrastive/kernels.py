"""Which kernels a loss takes. `partition.py` says how its work is cut up for them."""

import functools
from collections.abc import Collection
from typing import Any, NamedTuple

import torch

from fused_backend._torch import size_hint
from fused_backend.build import Kernel
from fused_backend.ops._grid import round_up
from fused_backend.ops._target import stands_for_gpu, use_hopper
from fused_backend.ops.contrastive.logits import Logits, Needs, Wanted
from fused_backend.ops.plan import by_size

_OPTIONS = ("bias", "softcap", "columns", "argmax", "totals", "tf32")  # of problem.cuh


class Tile(NamedTuple):
    """A warpgroup's tile of a product, and the main loop that it runs in (main_loop.cuh)."""

    height: int
    width: int
    alternate: bool = False
    cluster: int = 0  # 0 for the portable main loop

    @property
    def block_height(self) -> int:
        return self.height * (1 if self.alternate else 2)


WIDE_TILE = Tile(64, 256, cluster=2)
# For gradients whose width would leave much of the last wide tile empty. On an H100 a head's step
# takes 8.9 ms in place of 12.3 at a width of 576, 6% less at 1152, and the same at 896 and 960.
_THINNER_TILE = Tile(64, 192, cluster=2)
_WORTH_THINNER = 0.9  # the columns that it multiplies, over those of the wide tile
# By (Hopper, two planes in each product, deep).
TILES = {
    (True, False, False): Tile(128, 128, alternate=True, cluster=2),
    (True, False, True): WIDE_TILE,
    (True, True, False): Tile(64, 128, cluster=2),
    (False, False, False): Tile(64, 128),
    (False, True, False): Tile(64, 64),
}
# From this width on, the wide tile's lighter loads outweigh its exposed epilogue. On an H100 it was
# 3 to 6% slower at 768, and 7% faster at 2048. Letting its warpgroups end in turn lost at both.
_DEEP = 1536
# From this width on, a pass over a kept block is faster than its product. On an H100 they tie
# at 512. Bands of 1024 to 8192 rows, L2 eviction hints and own products gained under 1%.
_WORTH_STORING = 640
# From this m * n * d on, an H100 takes over 2 ms for the products, which hides the sort's launches.
_WORTH_SORTING = 2**38
# More rows do not make up for a small b: the tiles of its gradient alone must then fill the GPU.
_MOST_COUNTED_ROWS = 2**15


class Variant(NamedTuple):
    """All that kernels are specialised on."""

    dtype: torch.dtype
    hopper: bool
    stream_width: int = 0  # of the streaming kernels, or 0 where they do not apply
    deep: bool = False
    bias: bool = False
    softcap: bool = False
    columns: bool = False
    argmax: bool = False
    totals: bool = False
    skips: bool = False  # the products leave out rows whose label is ignored
    tf32: bool = False  # float32 takes a single plane
    thinner: bool = False  # the products with dz take the thinner tile

    @staticmethod
    def of(z: Logits, wanted: Wanted, hopper: bool) -> "Variant":
        softcap, totals = z.softcap is not None, bool(wanted.smoothing)
        may_stream = not (softcap or totals or z.per_query)
        return Variant.bare(z.a.dtype, size_hint(z.d), hopper, z.tf32, may_stream)._replace(
            bias=z.bias is not None,
            softcap=softcap,
            columns=wanted.columns,
            argmax=wanted.argmax,
            totals=totals,
        )

    @staticmethod
    def bare(
        dtype: torch.dtype, d: int, hopper: bool, tf32: bool = False, may_stream: bool = True
    ) -> "Variant":
        width = stream_width(d, dtype, hopper) if may_stream else 0
        # Only Hopper's tiled main loop has the format of a single plane.
        tf32 = tf32 and dtype == torch.float32 and hopper and not width
        deep = hopper and (tf32 or dtype != torch.float32) and d >= _DEEP
        thin, wide = (round_up(d, tile.width) for tile in (_THINNER_TILE, WIDE_TILE))
        thinner = hopper and dtype != torch.float32 and thin <= _WORTH_THINNER * wide
        return Variant(dtype, hopper, width, deep, tf32=tf32, thinner=thinner)

    @property
    def split(self) -> bool:
        return self.dtype == torch.float32

    @property
    def multiplies_two_planes(self) -> bool:
        return self.split and not self.tf32

    @property
    def has_own_products(self) -> bool:
        """Whether product.cu takes the products with dz, and not cuBLAS."""
        return self.split or self.skips

    @property
    def adds_in_16_bits(self) -> bool:
        """Whether stored exponentials are multiplied straight into the 16-bit gradient of b, with
        no float32 sum beside it. float16 needs our own products for that.
        """
        return self.dtype == torch.bfloat16 or (self.skips and not self.split)

    @property
    def product_tile(self) -> Tile:
        """The inner dimension of the products with dz is long, whatever the operands' width."""
        deep = self.hopper and not self.multiplies_two_planes
        return _THINNER_TILE if self.thinner else self._replace(deep=deep).tile

    @property
    def stream_length(self) -> int:
        """The rows of the other operand in a tile. Wider sums leave fewer registers."""
        planes = 2 if self.split and not self.hopper else 1
        return 64 if planes * self.stream_width > 128 else 128

    @property
    def tile(self) -> Tile:
        return TILES[self.hopper, self.multiplies_two_planes, self.deep]

    @property
    def streams_forward(self) -> bool:
        return self.stream_width > 0 and not self.columns

    @property
    def stores_exponentials(self) -> bool:
        """Whether forward can store a block's exponentials, and form the logits' gradient from them
        without computing the logits again.
        """
        return not (self.stream_width or self.totals or self.columns)


def stream_width(d: int, dtype: torch.dtype, hopper: bool) -> int:
    """Beyond these widths a row of the gradient no longer fits in registers."""
    widths = (64, 128, 256) if hopper and dtype != torch.float32 else (64, 128)
    return next((width for width in widths if d <= width), 0)


def _kernel(name: str, variant: Variant, options: Collection[str], **macros: Any) -> Kernel:
    """It takes those of the variant's `options`. The fewer, the more variants share a library."""
    taken = {x.upper(): x in options and getattr(variant, x) for x in (*_OPTIONS, "skips")}
    source = f"{name}.cu" if "/" in name else f"contrastive/{name}.cu"
    return Kernel.of(source, T=variant.dtype, **taken | macros)


@functools.cache
def plain(name: str, variant: Variant) -> Kernel:
    """A library with no tensor-core kernel."""
    changes_base = variant.bias and not variant.split and name in ("merge", "terms", "per_query")
    options = ["tf32"] if name in ("survey", "operand", "terms") else []
    return _kernel(name, variant, options, BIAS=changes_base)


def rescale(dtype: torch.dtype) -> Kernel:
    return plain("rescale", Variant(dtype, hopper=False))


@functools.cache
def tiled(name: str, variant: Variant, **macros: Any) -> Kernel:
    """A library around the product's main loop."""
    is_product = name.endswith("product")
    options, tile = (("tf32",), variant.product_tile) if is_product else (_OPTIONS, variant.tile)
    macros = {field.upper(): value for field, value in tile._asdict().items()} | macros
    return _kernel(name, variant, (*options, "skips"), hopper=variant.hopper, **macros)


@functools.cache
def streaming(name: str, variant: Variant, symmetric: bool = False, **macros: Any) -> Kernel:
    sizes = dict(D=variant.stream_width, LENGTH=variant.stream_length, HOPPER=variant.hopper)
    return _kernel(
        name, variant, _OPTIONS, hopper=variant.hopper, SYMMETRIC=symmetric, **sizes, **macros
    )


def exponentials(variant: Variant) -> Kernel:
    return tiled("exponentials" if variant.dtype == torch.bfloat16 else "probabilities", variant)


def infonce(dtype: torch.dtype, d: int, hopper: bool, tf32: bool) -> tuple[Variant, Kernel]:
    variant = Variant.bare(dtype, d, hopper, tf32)
    return variant, (streaming if variant.stream_width else tiled)("infonce", variant)


def _variant(z: Logits, wanted: Wanted) -> Variant:
    return Variant.of(z, wanted, use_hopper(z.a.device))


def sides(needs: Needs) -> tuple[bool, bool]:
    """Whether dz @ b and dz^T @ a are formed. The scale's gradient comes from either."""
    return needs.a or (needs.scale and not needs.b), needs.b


def saves_expected(z: Logits, wanted: Wanted, needs: Needs) -> bool:
    """Whether forward also forms softmax(z) @ b. Sizes are hints here: either answer is right."""
    return sides(needs)[0] and stands_for_gpu(z.a) and _variant(z, wanted).streams_forward


def forms_gradients_in_forward(z: Logits, wanted: Wanted, needs: Needs) -> bool:
    """Whether forward forms the gradients too. Either answer is right at any size."""
    if not (any(needs) and wanted.reduced and stands_for_gpu(z.a)) or z.per_query:
        return False
    if wanted.symmetric:
        # The gradients are stored in the operands' dtype until backward scales them, and float16
        # could underflow.
        return z.a.dtype != torch.float16
    variant = _variant(z, wanted)
    # float32 then brings its operands into planes once, and not again in backward.
    return (
        variant.stores_exponentials
        or variant.streams_forward
        or (variant.split and not variant.totals)
    )


def scales_b(z: Logits, wanted: Wanted, needs: Needs) -> bool:
    """Whether forward, if it forms the gradient of b, leaves it in float16: see `safe_scale`."""
    return needs.b and z.a.dtype == torch.float16 and _variant(z, wanted).stores_exponentials


def is_worth_sorting(m: int, n: int, d: int) -> bool:
    return min(m, _MOST_COUNTED_ROWS) * n * d >= _WORTH_SORTING


def skips_ignored_rows(z: Logits, variant: Variant) -> bool:
    """Whether ignored.cu comes first."""
    has_idle_rows = z.ignore_index is not None and not variant.argmax  # which needs every row
    is_large = is_worth_sorting(z.m, z.n, z.d)
    return (
        has_idle_rows
        and variant.hopper
        and variant.stores_exponentials
        and by_size("skips", is_large)
    )


def stores_first_block(variant: Variant, d: int) -> bool:
    """Whether a forward that forms the gradients too takes first_block.cu."""
    return variant.columns and variant.dtype == torch.bfloat16 and d >= _WORTH_STORING
