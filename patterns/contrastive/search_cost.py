"""Estimates the work of one `fused::_search_pairs` call, and of that search under Inductor."""

from collections.abc import Iterator

from fused_backend._torch import size_hint
from fused_backend.graph.trace import Value
from fused_backend.graph.views import INNER
from fused_backend.graph.work import Cost, Estimate, KernelWork, Work
from fused_backend.ops._grid import ceil_div, round_up
from fused_backend.ops._target import matmul_allows_tf32
from fused_backend.ops.contrastive.kernels import Variant
from fused_backend.ops.contrastive.partition import BOX
from fused_backend.ops.pairs.job import Job
from fused_backend.ops.pairs.sweeps import Sweep
from fused_backend.ops.search import pieces, segments, top
from fused_backend.ops.search.gradient import LONGEST_COUNTED
from fused_backend.ops.search.query import SHORTEST_SEGMENT, Query
from fused_backend.patterns import ranking
from fused_backend.patterns.contrastive.cost import PLANES_PRODUCTS
from fused_backend.patterns.contrastive.general_cost import arithmetic
from fused_backend.patterns.contrastive.inductor_cost import product_under_inductor
from fused_backend.patterns.contrastive.products import Reach
from fused_backend.patterns.contrastive.terms import Score
from fused_backend.patterns.probe import card_of

# The epilogue's cost per entry of a segment, and per segment that ends inside a tile. Both were
# measured on an H200, and are given as the number of float32 multiply-adds that take as long.
_RACE_TERMS, _BOUNDARY_TERMS = 15, 1280
# Bytes moved per selected entry to sort the entries by column in backward, keyed by whether a
# counting sort is used.
_SORTING_BYTES = {False: 150, True: 60}
# Passes over memory to copy an operand that the tensor cores cannot read in place, by its itemsize.
_COPYING_PASSES = {2: 2, 4: 3}
_SECTOR_BYTES = 32  # the traffic for reading one element of a row that is not contiguous


class SearchCall:
    def __init__(self, reach: Reach, job: Job, z: Score, query: Query, op: Value) -> None:
        """`op` is the program's own search op, such as its `topk`."""
        self._job, self._z, self._query, self._op = job, z, query, op
        self._m, self._n, self._d, self._k = map(size_hint, (z.m, z.n, z.d, query.k))
        self._gradients = [side for side in range(2) if query.gives_scores and z.trains[side]]
        self._tf32, hopper = matmul_allows_tf32(), card_of(reach.device).takes_hopper_kernels
        self._variant = Variant.bare(z.dtype, self._d, hopper, self._tf32)
        found = reach.products[z.source]
        loads = (x.load for x in (found.left, found.right) if INNER in x.load.index)
        strides = (x.value.strides[x.index.index(INNER)] for x in loads)
        self._has_dense_rows = all(size_hint(stride) == 1 for stride in strides)

    def cost(self) -> Cost:
        m, n, by_segments = self._m, self._n, self._query.by_segments
        if by_segments and not Query(self._k, by_segments).has_kernels(n):
            return f"its segments have fewer than {SHORTEST_SEGMENT} entries"
        if not by_segments and (objection := ranking.objection(self._k)):
            return objection
        kernels = [*(self._in_segments() if by_segments else self._top()), *self._backward()]
        results = (
            m * self._k * ranking.RESULT_BYTES * (3 if self._gradients or not by_segments else 1)
        )
        workspace = min(top.workspace_bytes(m, self._k), 2 * m * n) + self._copied_bytes
        if self._query.counts_ties:  # a block of the scores' gradient, and float32 accumulators
            stored = m * n * self._z.dtype.itemsize
            workspace += min(pieces.COPIED_BYTES, stored) + 4 * (m + n) * self._d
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

    @property
    def _library_product(self) -> KernelWork:
        return product_under_inductor(self._m, self._n, self._d, self._z.dtype, self._tf32)

    def _product(self, stored: int, terms: float = 0) -> Iterator[KernelWork]:
        """The GEMM, whose epilogue writes `stored` bytes and does `terms` of selection work."""
        variant, operands = self._variant, (self._m + self._n) * self._row_bytes
        blocks = 1 if self._m <= pieces.BLOCK_HEIGHT else 2  # thread blocks per cluster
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
        # Each row after the first reads b from L2.
        if is_direct:
            yield KernelWork(n * self._gathered_row_bytes * (1 + (m - 1) / 3))
        else:
            yield from self._product(stored)
        selections = m * (1 + ceil_div(stored, top.workspace_bytes(m, k)))
        yield ranking.our_selection(stored // 4 + measured, selections, k)
        yield KernelWork(measured * self._gathered_row_bytes)

    def _in_segments(self) -> Iterator[KernelWork]:
        length, width, bests = self._n // self._k, self._variant.tile.width, self._m * self._k
        stored = bests * segments.tiles_of(length, width) * segments.WINNER_BYTES
        each = length * _RACE_TERMS + _BOUNDARY_TERMS * (length % width != 0)
        yield from self._product(stored, bests * each)
        # With long segments, few rows fit in a block, and each block of rows reads b again.
        if self._query.counts_ties:
            bands = ceil_div(self._m * length * self._z.dtype.itemsize, pieces.COPIED_BYTES)
            yield KernelWork((bands - 1) * self._n * self._row_bytes)
        yield KernelWork(stored + bests * ranking.RESULT_BYTES)

    def _backward(self) -> Iterator[KernelWork]:
        if self._query.counts_ties:  # assumes that every block has ties
            yield from self._product(self._m * self._n * self._z.dtype.itemsize)
            yield from [self._library_product] * len(self._gradients)
        for side in self._gradients:
            is_counted = self._query.by_segments and self._n // self._k <= LONGEST_COUNTED
            sorting = side * _SORTING_BYTES[is_counted]
            each = self._gathered_row_bytes + ranking.RESULT_BYTES + sorting
            written = (self._m, self._n)[side] * self._row_bytes
            yield KernelWork(
                self._m * self._k * each + written, launches=2 + 10 * (side and not is_counted)
            )

    def _inductors_work(self) -> Work:
        """Inductor fuses a pointwise formula into a maximum, but not into torch's `topk` or `sort`.

        Its backward fills an M x N gradient with zeros, and multiplies all of that matrix.
        """
        pairs, dtype, name = self._m * self._n, self._z.dtype, self._op.name
        product, stored = self._library_product, pairs * dtype.itemsize
        passes = KernelWork(stored)
        if not self._query.by_segments:
            passes = ranking.torchs_selection(name, pairs, dtype, bool(self._job.results[0].args))
        # To split a gradient among ties, it reads the scores to count them, and again to find them.
        filling = KernelWork(stored * (1 + 2 * self._query.counts_ties))
        backward = [filling, *[product] * len(self._gradients)] * bool(self._gradients)
        peak = ranking.torchs_peak_bytes(name, pairs, dtype) + self._gradients_bytes
        return Work([product, passes, *backward], peak_bytes=peak)
