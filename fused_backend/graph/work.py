"""The GPU and CPU work of a computation, in quantities that do not depend on the GPU model."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

TOO_SMALL = "it is too small to pay for a launch of its own"


class KernelWork(NamedTuple):
    """The memory traffic and arithmetic of one kernel. A term is one multiply-add of a GEMM."""

    bytes: float = 0  # read and written
    # 16-bit terms on the tensor cores, in cuBLAS; a TF32 term counts as two.
    cublas_terms: float = 0
    own_terms: float = 0  # the same, in the main loop of csrc/common/gemm.cuh
    # Float32 terms on the CUDA cores, or other arithmetic that takes as long.
    float_terms: float = 0
    exponentials: float = 0  # each includes the rest of a softmax's arithmetic for one element
    launches: float = 0  # short kernels around this one, whose starts and ends leave the GPU idle
    microseconds: float = 0  # the time measured on this GPU, given in place of the other fields
    selection_terms: float = 0  # the arithmetic of a top-k or a sort, in equivalent `float_terms`


class Work(NamedTuple):
    kernels: Sequence[KernelWork] = ()
    calls: float = 0  # op calls and launches from Python, which take more CPU time than Inductor's
    peak_bytes: int = 0  # peak memory, not counting the inputs


class Estimate(NamedTuple):
    """A match's work if it is replaced, and under Inductor. `patterns/policy.py` weighs them."""

    ours: Work
    theirs: Work
    if_slower: str = "Inductor is as fast"  # the reason given if it is declined for its GPU time
    if_small: str = TOO_SMALL  # the reason given if it is declined for its launch overhead
    is_for_memory: bool = False  # it may turn out to save no time, so only memory justifies it


# A string says why the match would not pay on any GPU, and None means that it pays on every GPU.
# With an `Estimate`, the policy decides for the GPU at hand.
Cost = str | Estimate | None


def in_a_row(costs: Sequence[Cost]) -> Cost:
    """Returns the cost of several ops that run one after another.

    Our peak memory is that of the largest op. Inductor's is the sum, since it saves the
    intermediates of all of them for backward.
    """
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
