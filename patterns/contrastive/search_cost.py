"""The work of one call of `fused::_search_pairs`, and of the same search under Inductor."""

from collections.abc import Iterator

from fused_backend._torch import size_hint
from fused_backend.graph.views import INNER
from fused_backend.graph.work import Cost, Estimate, KernelWork, Work
from fused_backend.ops._grid import ceil_div, round_up
from fused_backend.ops._target import matmul_allows_tf32
from fused_backend.ops.contrastive.kernels import BOX, Variant
from fused_backend.ops.pairs.emit import Sweep
from fused_backend.ops.pairs.job import Job
from fused_backend.ops.search import pieces, segments, top
from fused_backend.ops.search.public import has_kernels
from fused_backend.ops.search.query import Query
from fused_backend.patterns.contrastive.cost import PLANES_PRODUCTS, product_under_inductor
from fused_backend.patterns.contrastive.general_cost import arithmetic
from fused_backend.patterns.contrastive.products import Reach
from fused_backend.patterns.contrastive.searches import Search
from fused_backend.patterns.contrastive.terms import Score
from fused_backend.patterns.probe import card_of

# In terms of the float32 units, as measured on an H200. For each entry, by its size, of torch's
# `topk` and of its `sort`; and in select.cu for each number, for each row, and for each of its k.
# The sort of 16 bits is an estimate, from that of 32.
_TOPK_TERMS, _SORT_TERMS = {2: 175, 4: 275}, {2: 1000, 4: 1800}
_NUMBER_TERMS, _ROW_TERMS, _KEPT_TERMS = 75, 250_000, 400
# For each entry of a segment, and for each segment that ends inside a tile.
_RACE_TERMS, _BOUNDARY_TERMS = 15, 1280
_SORTING_BYTES = 150  # that move for each chosen entry, to sort them by their columns
_COPYING_PASSES = {2: 2, 4: 3}  # over an operand that the tensor cores cannot read in place
_SECTOR_BYTES = 32  # what reading one element of a row costs, if its elements lie apart
_RESULT_BYTES = 12


class SearchCall:
    def __init__(self, reach: Reach, job: Job, z: Score, search: Search, is_trained: bool) -> None:
        self._job, self._z, self._search = job, z, search
        self._m, self._n, self._d, self._k = map(size_hint, (z.m, z.n, z.d, search.k))
        self._gradients = [side for side in range(2) if is_trained and z.trains[side]]
        self._tf32, hopper = matmul_allows_tf32(), card_of(reach.device).takes_hopper_kernels
        self._variant = Variant.bare(z.dtype, self._d, hopper, self._tf32)
        found = reach.products[z.source]
        loads = (x.load for x in (found.left, found.right) if INNER in x.load.index)
        strides = (x.value.strides[x.index.index(INNER)] for x in loads)
        self._has_dense_rows = all(size_hint(stride) == 1 for stride in strides)

    def cost(self) -> Cost:
        m, n, by_segments = self._m, self._n, self._search.by_segments
        if not has_kernels(n, Query(self._k, by_segments)):
            return (
                f"its segments have fewer than {segments.SHORTEST} entries"
                if by_segments
                else f"the kernels select from 1 to {top.MOST_K} entries, not {self._k}"
            )
        kernels = [*(self._in_segments() if by_segments else self._top()), *self._backward()]
        results = m * self._k * _RESULT_BYTES * (3 if self._gradients or not by_segments else 1)
        workspace = min(top.workspace_bytes(m, self._k), 2 * m * n) + self._copied_bytes
        return Estimate(
            Work(
                kernels, 6 + 6 * bool(self._gradients), workspace + results + self._gradients_bytes
            ),
            self._inductors_work(),
            if_slower=f"storing {m} x {n} scores is faster than avoiding them",
            if_small=f"{m} x {n} scores are too few to pay for the extra launches",
        )

    @property
    def _row_bytes(self) -> int:
        return self._d * self._z.dtype.itemsize

    @property
    def _gathered_row_bytes(self) -> int:
        return self._row_bytes if self._has_dense_rows else self._d * _SECTOR_BYTES

    @property
    def _copied_bytes(self) -> int:
        if self._has_dense_rows and self._d % 8 == 0 and not self._variant.split:
            return 0
        return sum(min(x * self._row_bytes, pieces.COPIED_BYTES) for x in (self._m, self._n))

    @property
    def _gradients_bytes(self) -> int:
        return sum((self._m, self._n)[side] for side in self._gradients) * self._row_bytes

    def _product(self, stored: int, terms: float = 0) -> Iterator[KernelWork]:
        """With its epilogue, which stores so many bytes and takes so many terms."""
        variant, operands = self._variant, (self._m + self._n) * self._row_bytes
        blocks = 1 if self._m <= pieces.BLOCK_HEIGHT else 2  # that work together
        pairs = round_up(self._m, blocks * pieces.BLOCK_HEIGHT) * self._n
        products = PLANES_PRODUCTS[variant.hopper] if variant.multiplies_two_planes else 1
        launches = 2 * ceil_div(stored, pieces.WORKSPACE_BYTES)
        yield KernelWork(
            operands + stored + 4 * self._m * self._n * self._job.roles.count("t"),
            own_terms=pairs * round_up(self._d, BOX) * products,
            exponentials=pairs * arithmetic(self._job, Sweep(matrices=self._job.results)),
            launches=launches,
            selection_terms=terms,
        )
        if self._copied_bytes:
            passes = _COPYING_PASSES[self._z.dtype.itemsize]
            yield KernelWork(
                passes * operands, launches=6 * ceil_div(operands, pieces.COPIED_BYTES)
            )

    def _top(self) -> Iterator[KernelWork]:
        m, n, k = self._m, self._n, self._k
        is_direct = top.has_few_rows(m, self._z.dtype)
        depth = top.DEPTHS[0] if is_direct else top.group_depth(n, self._row_bytes, k)
        stored, measured = 4 * m * (n >> depth), m * min(k << depth, n)
        if is_direct:  # Each further row finds b in L2.
            yield KernelWork(n * self._gathered_row_bytes * (1 + (m - 1) / 3))
        else:
            yield from self._product(stored)
        selections = m * (1 + ceil_div(stored, top.workspace_bytes(m, k)))
        terms = (stored / 4 + measured) * _NUMBER_TERMS + selections * (
            _ROW_TERMS + k * _KEPT_TERMS
        )
        yield KernelWork(stored, selection_terms=terms, launches=4)
        yield KernelWork(measured * self._gathered_row_bytes)

    def _in_segments(self) -> Iterator[KernelWork]:
        length, width, bests = self._n // self._k, self._variant.tile.width, self._m * self._k
        stored = bests * segments.tiles_of(length, width) * segments.WINNER_BYTES
        each = length * _RACE_TERMS + _BOUNDARY_TERMS * (length % width != 0)
        yield from self._product(stored, bests * each)
        yield KernelWork(stored + bests * _RESULT_BYTES)

    def _backward(self) -> Iterator[KernelWork]:
        for side in self._gradients:
            each = self._gathered_row_bytes + _RESULT_BYTES + side * _SORTING_BYTES
            written = (self._m, self._n)[side] * self._row_bytes
            yield KernelWork(self._m * self._k * each + written, launches=2 + 10 * side)

    def _inductors_work(self) -> Work:
        """It fuses a formula into a maximum, but not into torch's `topk` or `sort`.

        Backward fills a matrix with zeros, and multiplies all of it.
        """
        pairs, dtype, name = self._m * self._n, self._z.dtype, self._search.ranking.name
        product = product_under_inductor(self._m, self._n, self._d, dtype, self._tf32)
        stored = pairs * dtype.itemsize
        if self._search.by_segments:
            passes = KernelWork(stored)
        else:
            formula = 2 * stored * bool(self._job.results[0].args)
            terms = (_SORT_TERMS if name == "sort" else _TOPK_TERMS)[dtype.itemsize]
            passes = KernelWork(formula + stored, selection_terms=pairs * terms, launches=6)
        backward = [KernelWork(stored), *[product] * len(self._gradients)] * bool(self._gradients)
        peak = stored + pairs * _RESULT_BYTES * (name == "sort") + self._gradients_bytes
        return Work([product, passes, *backward], peak_bytes=peak)
