"""What a computation asks of a GPU and of its host, in terms that hold on any card."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

TOO_SMALL = "it is too small to pay for a launch of its own"


class KernelWork(NamedTuple):
    """What one kernel moves and computes. A term is one multiplication of a product."""

    bytes: float = 0  # read and written
    cublas_terms: float = 0  # on the tensor cores, in 16 bits; one of TF32 counts as two
    own_terms: float = 0  # the same, in the main loop of csrc/common/gemm.cuh
    float_terms: float = 0  # on the float32 units, or other arithmetic that takes as long
    exponentials: float = 0  # each with the rest of a softmax's arithmetic
    launches: float = 0  # of short kernels around it, whose starts and ends leave the GPU idle
    microseconds: float = 0  # of a kernel that has been timed on this GPU, in place of the rest
    selection_terms: float = 0  # the arithmetic of a top-k or a sort, as so many `float_terms`


class Work(NamedTuple):
    kernels: Sequence[KernelWork] = ()
    calls: float = 0  # from Python, of ops and launches, which cost the host more than Inductor's
    peak_bytes: int = 0  # beyond the inputs


class Estimate(NamedTuple):
    """A match's work if it is replaced, and under Inductor. `patterns/policy.py` weighs them."""

    ours: Work
    theirs: Work
    if_slower: str = "Inductor is as fast"  # the reason to decline, if the GPU's time is the cause
    if_small: str = TOO_SMALL  # and if the host's is
    is_for_memory: bool = False  # it may turn out to save no time, so only memory justifies it


# Why a match would not pay on any GPU; or its estimate; or None, if it pays on any.
Cost = str | Estimate | None


def in_a_row(costs: Sequence[Cost]) -> Cost:
    """That of several ops. Inductor keeps the intermediates of all for backward."""
    if objections := [cost for cost in costs if isinstance(cost, str)]:
        return objections[0]
    if not (estimates := [cost for cost in costs if isinstance(cost, Estimate)]):
        return None
    return estimates[0]._replace(
        ours=_joined([x.ours for x in estimates], peak=max),
        theirs=_joined([x.theirs for x in estimates], peak=sum),
    )


def _joined(works: list[Work], peak: Callable[[list[int]], int]) -> Work:
    kernels = [kernel for work in works for kernel in work.kernels]
    return Work(kernels, sum(x.calls for x in works), peak([x.peak_bytes for x in works]))
