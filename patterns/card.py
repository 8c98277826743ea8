"""A GPU's throughput figures, and the run times that they predict. Times are in microseconds."""

from typing import NamedTuple

from fused_backend.graph.work import KernelWork, Work

# The CPU time of one call from Python on a slow host, including its allocations and its launch.
CALL_TIME = 24
_LAUNCH_TIME = 6  # GPU time lost to each launch of a short kernel
# The fractions of the data sheet's memory bandwidth and CUDA-core throughput that a long kernel
# reaches on an H100.
_OF_BANDWIDTH, _OF_FLOAT_UNITS = 0.85, 0.75
# Exponentials per cycle and SM. From sm_80 on, an SM has 16 special function units, and a softmax
# keeps about half of them busy.
_EXPONENTIALS_PER_CYCLE = 7.5
# The throughput of our Hopper GEMM main loop, with an epilogue, as a fraction of cuBLAS's.
_OF_CUBLAS = 0.97


class Card(NamedTuple):
    name: str
    capability: tuple[int, int]
    memory: int  # bytes
    bandwidth: float  # bytes per microsecond, from the data sheet
    cycles: float  # clock cycles per microsecond, summed over all SMs
    cublas_rate: float  # multiply-adds per microsecond in a bfloat16 cuBLAS GEMM
    # The same rate for our portable GEMM main loop, or None where the Hopper kernels are used.
    portable_rate: float | None

    @property
    def takes_hopper_kernels(self) -> bool:
        return self.portable_rate is None

    @property
    def max_peak_bytes(self) -> float:
        """The peak memory, in bytes, above which a computation may not fit beside the model."""
        return self.memory / 3

    def gpu_time(self, work: Work) -> float:
        return sum(map(self.time, work.kernels))

    def time(self, kernel: KernelWork) -> float:
        """The time of the kernel's bottleneck: memory, tensor cores, CUDA cores or exponentials.

        The result is somewhat higher where another of the four is nearly as busy.
        """
        float_units = 64 if self.capability == (8, 0) else 128
        own_rate = self.portable_rate or _OF_CUBLAS * self.cublas_rate
        times = (
            kernel.bytes / (_OF_BANDWIDTH * self.bandwidth),
            kernel.cublas_terms / self.cublas_rate + kernel.own_terms / own_rate,
            (kernel.float_terms + kernel.selection_terms)
            / (_OF_FLOAT_UNITS * float_units * self.cycles),
            kernel.exponentials / (_EXPONENTIALS_PER_CYCLE * self.cycles),
        )
        busy = float(sum(time**3 for time in times) ** (1 / 3))
        return busy + _LAUNCH_TIME * kernel.launches + kernel.microseconds


# Costs are estimated for this card when the tensors are not on a real GPU.
H100 = Card("NVIDIA H100 80GB HBM3", (9, 0), 85 * 10**9, 3.352e6, 132 * 1980, 2**28.5, None)
