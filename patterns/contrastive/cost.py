"""Where the contrastive ops are no slower than Inductor.

The ops save Inductor's trips to memory with the logits, and pay in products and in passes over the
operands. The rates are least-squares fits to benchmarks/contrastive_sweep.py on an H100, moved
towards declining where the fit was too hopeful.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from fused_backend.graph.match import Trade
from fused_backend.ops._target import assumed, matmul_allows_tf32, use_hopper
from fused_backend.ops.contrastive import kernels
from fused_backend.ops.contrastive.kernels import Variant


class _Rates(NamedTuple):
    """Microseconds of GPU time, beside Inductor's."""

    saved_per_logit: float  # for each 1e6
    lost_per_product: float  # for each 1e9 of m * n * d; float32 gains, by taking the tensor cores
    lost_per_a: float  # for each 1e6 elements
    lost_per_b: float
    lost: float

    def gain(self, m: int, n: int, d: int) -> float:
        logits = m * n * (self.saved_per_logit - d * self.lost_per_product / 1e3)
        return (logits - d * (m * self.lost_per_a + n * self.lost_per_b)) / 1e6 - self.lost


# "early" is training in three products rather than four.
_HOPPER = {
    ("16-bit", "inference"): _Rates(1.4, 0.15, 0.1, 0.1, 5),
    ("16-bit", "symmetric inference"): _Rates(2.9, 0.15, 1.8, 1.8, 0),
    ("bfloat16", "early"): _Rates(2.7, 0.55, 7.8, 2.9, 20),
    ("float16", "early"): _Rates(1.2, 0.3, 7.8, 6, 20),
    ("16-bit", "training"): _Rates(1.5, 2.3, 3.5, 3.1, 20),
    ("16-bit", "symmetric training"): _Rates(4.3, 1.6, 6.4, 6.4, 12),
    ("float32", "inference"): _Rates(2.4, -30, 4.6, 4.1, 7),
    ("float32", "early"): _Rates(5.1, -85, 12.4, 11.9, 33),
    ("float32", "training"): _Rates(5.1, -85, 12.4, 11.9, 33),
    ("tf32", "inference"): _Rates(1.3, -2.3, 3.9, 4.0, 10),
    ("tf32", "early"): _Rates(2.5, -7, 12.0, 11.3, 34),
    ("tf32", "training"): _Rates(2.5, -4.5, 12.0, 11.3, 34),
}
# The portable kernels, also on an H100, where Inductor's products are twice as fast as theirs.
_PORTABLE = {
    ("16-bit", "inference"): _Rates(1.4, 3.5, 0.2, 0.2, 2),
    ("bfloat16", "early"): _Rates(0.6, 3.1, 8.5, 3.0, 17),
    ("float32", "inference"): _Rates(1.9, -21, 4.5, 3.5, 9),
    ("float32", "early"): _Rates(0, -41, 12.5, 10.5, 31),
    ("float32", "training"): _Rates(0, -41, 12.5, 10.5, 31),
}
_BALANCED_LIKE_AN_H100 = ((8, 0), (9, 0))  # in tensor cores against float32 units and memory

# What an op may cost the host beyond Inductor's launches, in microseconds, by `training`.
_HOST_TIME = {False: 150, True: 100}
_SCALING_TIME = 150  # for the launches that bring gradients into float16's range, or its planes'
# Inductor's rates on an H100. A term is one multiplication of a product.
_TERMS_PER_MICROSECOND = {"16-bit": 3.5e8, "tf32": 1.8e8, "float32": 2.5e7}
_BYTES_PER_MICROSECOND = 2.8e6
_H100_BYTES = 80 * 2**30


def is_bound_by_launches(m: int, n: int, d: int) -> bool:
    """Whether a whole InfoNCE is small enough to gain from its fewer launches alone.

    With wider or larger operands, its normalising is slower than Inductor's.
    """
    is_small = d <= 512 and (2 * m + n) * d <= 2**23 and m * n * d <= 2**31
    return is_small and not assumed().large_batch


class Problem(NamedTuple):
    """A loss over `m` by `n` logits of width `d`."""

    m: int
    n: int
    d: int
    dtype: torch.dtype
    device: torch.device
    training: bool
    columns: bool = False
    per_query: bool = False
    reduced: bool = False  # the mean or the sum of a cross-entropy with no label smoothing
    trains_b: bool = True
    returned_bytes: int = 0  # of the logits, where the graph returns them and they are deferred

    @property
    def products(self) -> int:
        """Those that Inductor takes."""
        return 1 + self.training * (1 + self.trains_b)

    @property
    def is_early(self) -> bool:
        return self.training and self.reduced

    @property
    def padded_bytes(self) -> int:
        """Those of the copy of the logits' gradient that Inductor pads, to align its rows."""
        is_padded = self.training and self.dtype.itemsize == 2 and self.n % 8
        return self.m * self.n * self.dtype.itemsize if is_padded else 0


def estimate(problem: Problem) -> tuple[str | None, Trade]:
    """Why the loss is faster under Inductor, if it is; and what replacing it would do."""
    (m, n, d, dtype, device, training, *_), peaks = problem, _peak_bytes(problem)
    if problem.per_query:
        small = "with negatives for each query, the logits are small beside the inputs"
        return small, Trade(None, 0, 0)
    table, memory = _card(device)
    if 3 * m * n * dtype.itemsize > memory:  # Inductor holds two copies, and the model needs room
        return None, Trade(None, *peaks)
    precision = _precision(dtype)
    work = "early" if problem.is_early else "training" if training else "inference"
    tells_16_bits_apart = precision == "16-bit" and problem.is_early
    rates = table.get(
        (str(dtype).removeprefix("torch.") if tells_16_bits_apart else precision, work)
    )
    if problem.columns:  # That saves more, so the one-sided rates are a safe stand-in.
        rates = table.get((precision, f"symmetric {work}"), rates)
    if rates is None:
        unknown = f"the {precision} kernels are not known to be faster on this GPU"
        return f"{unknown}, and the logits fit", Trade(None, *peaks)
    if problem.is_early and not problem.trains_b:
        rates = rates._replace(lost_per_b=0)
    # Inductor fills a gradient of returned logits with zeros, and reads it. We copy the weight.
    returning = 2 * (problem.returned_bytes - bool(problem.returned_bytes) * n * d * dtype.itemsize)
    host_time = _HOST_TIME[training] + _SCALING_TIME * (training and dtype != torch.bfloat16)
    copying = returning + 2 * problem.padded_bytes
    gain = rates.gain(m, n, d) + copying / _BYTES_PER_MICROSECOND - host_time
    trade = Trade(1 - gain / _inductor_time(problem, precision), *peaks)
    if gain >= 0:
        return None, trade
    if rates.gain(m, n, 1) < host_time or rates.lost_per_product < 0:
        return f"{m} x {n} logits are too few to pay for the extra launches", trade
    how = " while TF32 is allowed" if precision == "tf32" else ""
    return f"at a width of {d}, storing {m} x {n} logits is faster than avoiding them{how}", trade


def together(trades: Sequence[Trade]) -> Trade:
    """Of several passes in a row. Inductor keeps the logits of all for backward."""
    slowdowns = [x.slowdown for x in trades if x.slowdown is not None]
    slowdown = max(slowdowns) if len(slowdowns) == len(trades) else None
    return Trade(slowdown, max(x.our_bytes for x in trades), sum(x.inductor_bytes for x in trades))


def _inductor_time(problem: Problem, precision: str) -> float:
    """In microseconds: its products, and a pass over the logits for each."""
    logits = problem.m * problem.n
    passes = logits * problem.dtype.itemsize / _BYTES_PER_MICROSECOND
    return problem.products * (logits * problem.d / _TERMS_PER_MICROSECOND[precision] + passes) + 1


def _peak_bytes(problem: Problem) -> tuple[int, int]:
    """Ours and Inductor's, beyond the inputs."""
    m, n, d, dtype, *_ = problem
    size, variant = dtype.itemsize, Variant.bare(dtype, d, hopper=True)
    of_a, of_b = m * d * problem.training, n * d * (problem.training and problem.trains_b)
    ours = theirs = (of_a + of_b) * size
    if problem.training and m and n:
        rows = kernels.gradient_rows(variant, m, n, d, problem.trains_b or not problem.is_early)
        sums_in_16_bits = dtype == torch.bfloat16 and m <= rows * kernels.BLOCKS_IN_16_BITS
        sums_in_place = problem.is_early and d % 8 == 0 and (sums_in_16_bits or variant.split)
        ours += rows * n * size * (not variant.stream_width) + 4 * of_b * (not sums_in_place)
    ours += (m + n) * d * size * (variant.split + bool(problem.returned_bytes))  # planes, copies
    return ours, theirs + m * n * size + problem.returned_bytes + problem.padded_bytes


def _card(device: torch.device) -> tuple[dict[tuple[str, str], _Rates], int]:
    """Its rates and its bytes. Fake tensors on a machine with no GPU are judged as on an H100."""
    if device.type != "cuda" or not torch.cuda.is_available():
        return _HOPPER, _H100_BYTES
    card = torch.cuda.get_device_properties(device)
    if use_hopper(device):
        return _HOPPER, card.total_memory
    return _PORTABLE if (
        card.major,
        card.minor,
    ) in _BALANCED_LIKE_AN_H100 else {}, card.total_memory


def _precision(dtype: torch.dtype) -> str:
    """That of Inductor's products."""
    if dtype.itemsize == 2:
        return "16-bit"
    return "tf32" if matmul_allows_tf32() else "float32"
