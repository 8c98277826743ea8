"""Chooses the kernels for a loss. `partition.py` says how its work is divided among them."""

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

# The optional features of the kernels, which are macros in problem.cuh.
_OPTIONS = ("bias", "softcap", "columns", "argmax", "totals", "tf32")


class Tile(NamedTuple):
    """A warpgroup's tile of a GEMM, and the main loop that computes it (main_loop.cuh)."""

    height: int
    width: int
    alternate: bool = False  # a block's two warpgroups take whole tiles in turn
    cluster: int = 0  # the blocks in a Hopper cluster, or 0 for the portable main loop

    @property
    def block_height(self) -> int:
        return self.height * (1 if self.alternate else 2)


WIDE_TILE = Tile(64, 256, cluster=2)
# The tile for the gradient GEMMs when D would leave much of the last wide tile empty. On an H100, a
# training step of a language-model head takes 8.9 ms instead of 12.3 at D = 576, 6% less time at
# 1152, and the same time at 896 and 960.
_THINNER_TILE = Tile(64, 192, cluster=2)
# The thinner tile is used if D, padded to it, is at most this fraction of D padded to the wide
# tile.
_WORTH_THINNER = 0.9
# The tile for computing logits, keyed by (hopper, multiplies_two_planes, deep) of a `Variant`.
TILES = {
    (True, False, False): Tile(128, 128, alternate=True, cluster=2),
    (True, False, True): WIDE_TILE,
    (True, True, False): Tile(64, 128, cluster=2),
    (False, False, False): Tile(64, 128),
    (False, True, False): Tile(64, 64),
}
# From this D on, the logits use the wide tile, whose smaller loads then outweigh an epilogue that
# does not overlap its MMAs. On an H100 it was 3 to 6% slower at 768, and 7% faster at 2048.
# Staggering the epilogues of its two warpgroups was slower at both.
_DEEP = 1536
# From this D on, a pass over a block of stored exponentials is faster than recomputing its logits.
# On an H100 they tie at 512. Bands of 1024 to 8192 rows, L2 eviction hints and our own GEMMs in
# place of cuBLAS gained under 1%.
_WORTH_STORING = 640
# From this m * n * d on, rows with an ignored label are sorted to the end and skipped. An H100 then
# takes over 2 ms for the GEMMs, which hides the launch overhead of the sort.
_WORTH_SORTING = 2**38
# At most this many rows count towards that threshold. More rows do not make up for a small b,
# because the tiles of its gradient must then fill the GPU without split-K.
_MOST_COUNTED_ROWS = 2**15


class Variant(NamedTuple):
    """Everything that the kernels are specialised on at compile time."""

    dtype: torch.dtype
    hopper: bool
    stream_width: int = 0  # D as the streaming kernels pad it, or 0 where they do not apply
    deep: bool = False  # the logits use `WIDE_TILE`: see `_DEEP`
    bias: bool = False
    softcap: bool = False
    columns: bool = False
    argmax: bool = False
    totals: bool = False  # each row's logits are summed, for label smoothing
    skips: bool = False  # the GEMMs skip rows whose label is ignored
    tf32: bool = False  # float32 is rounded to a single plane, which has TF32's precision
    thinner: bool = False  # the GEMMs with dz use `_THINNER_TILE`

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
        # Only Hopper's tiled main loop supports float32 in a single plane.
        tf32 = tf32 and dtype == torch.float32 and hopper and not width
        deep = hopper and (tf32 or dtype != torch.float32) and d >= _DEEP
        thin, wide = (round_up(d, tile.width) for tile in (_THINNER_TILE, WIDE_TILE))
        thinner = hopper and dtype != torch.float32 and thin <= _WORTH_THINNER * wide
        return Variant(dtype, hopper, width, deep, tf32=tf32, thinner=thinner)

    @property
    def split(self) -> bool:
        """Whether the operands are float32, and so must be converted to 16-bit planes."""
        return self.dtype == torch.float32

    @property
    def multiplies_two_planes(self) -> bool:
        return self.split and not self.tf32

    @property
    def has_own_products(self) -> bool:
        """Whether the GEMMs with dz run in our own kernels rather than in cuBLAS."""
        return self.split or self.skips

    @property
    def adds_in_16_bits(self) -> bool:
        """Whether, with stored exponentials, the gradient of b is accumulated directly in 16 bits.

        It then needs no float32 buffer. float16 can do that only with our own GEMMs.
        """
        return self.dtype == torch.bfloat16 or (self.skips and not self.split)

    @property
    def product_tile(self) -> Tile:
        """The tile of the GEMMs with dz. Their inner dimension is M or N, so it is always long."""
        deep = self.hopper and not self.multiplies_two_planes
        return _THINNER_TILE if self.thinner else self._replace(deep=deep).tile

    @property
    def stream_length(self) -> int:
        """The rows of the streamed operand in a tile. A larger D leaves fewer registers for it."""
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
    """The width to which the streaming kernels pad `d`, or 0 if it is too large for them.

    Beyond these widths a row of the gradient no longer fits in registers.
    """
    widths = (64, 128, 256) if hopper and dtype != torch.float32 else (64, 128)
    return next((width for width in widths if d <= width), 0)


def _kernel(name: str, variant: Variant, options: Collection[str], **macros: Any) -> Kernel:
    """The library `name`, with only the variant's `options` enabled.

    The fewer options a library depends on, the more variants can share one build of it.
    """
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
    """A library whose kernel is an epilogue of the GEMM main loop (main_loop.cuh)."""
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
    """Whether dz @ b is computed, and whether dz^T @ a is. Either gives the scale's gradient."""
    return needs.a or (needs.scale and not needs.b), needs.b


def saves_expected(z: Logits, wanted: Wanted, needs: Needs) -> bool:
    """Whether forward also computes softmax(z) @ b, and saves it for backward.

    Either answer gives correct results at any size, so this reads size hints and adds no guard.
    """
    return sides(needs)[0] and stands_for_gpu(z.a) and _variant(z, wanted).streams_forward


def forms_gradients_in_forward(z: Logits, wanted: Wanted, needs: Needs) -> bool:
    """Whether forward also forms the gradients. Either answer is correct at any size."""
    if not (any(needs) and wanted.reduced and stands_for_gpu(z.a)) or z.per_query:
        return False
    if wanted.symmetric:
        # The gradients are stored in the operands' dtype until backward scales them, and float16
        # could underflow.
        return z.a.dtype != torch.float16
    variant = _variant(z, wanted)
    # float32 gains too: its operands are then split into planes once, and not again in backward.
    return (
        variant.stores_exponentials
        or variant.streams_forward
        or (variant.split and not variant.totals)
    )


def scales_b(z: Logits, wanted: Wanted, needs: Needs) -> bool:
    """Whether a gradient of b that is formed in forward is stored in float16: see `safe_scale`."""
    return needs.b and z.a.dtype == torch.float16 and _variant(z, wanted).stores_exponentials


def is_worth_sorting(m: int, n: int, d: int) -> bool:
    return min(m, _MOST_COUNTED_ROWS) * n * d >= _WORTH_SORTING


def skips_ignored_rows(z: Logits, variant: Variant) -> bool:
    """Whether ignored.cu first sorts the rows, so that the GEMMs can skip the ignored ones."""
    # An argmax needs the logits of every row, even an ignored one.
    has_idle_rows = z.ignore_index is not None and not variant.argmax
    is_large = is_worth_sorting(z.m, z.n, z.d)
    return (
        has_idle_rows
        and variant.hopper
        and variant.stores_exponentials
        and by_size("skips", is_large)
    )


def stores_first_block(variant: Variant, d: int) -> bool:
    """Whether a forward that also forms the gradients reuses its first block (first_block.cu)."""
    return variant.columns and variant.dtype == torch.bfloat16 and d >= _WORTH_STORING
