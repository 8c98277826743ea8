"""A GPU's rates, and the time that they give for some work. Times are in microseconds."""

from typing import NamedTuple

from fused_backend.graph.work import KernelWork, Work

# What a call from Python costs a slow host, with its allocations and its launch.
CALL_TIME = 24
_LAUNCH_TIME = 6  # of the GPU's
# The shares of the data sheet's rates that a long kernel reaches on an H100.
_OF_BANDWIDTH, _OF_FLOAT_UNITS = 0.85, 0.75
# A multiprocessor has 16 units for exponentials, from sm_80 on. A softmax keeps half of them busy.
_EXPONENTIALS_PER_CYCLE = 7.5
# On Hopper our main loop is tuned against cuBLAS, and this near to it under an epilogue.
_OF_CUBLAS = 0.97


class Card(NamedTuple):
    name: str
    capability: tuple[int, int]
    memory: int  # bytes
    bandwidth: float  # bytes in a microsecond, by the data sheet
    cycles: float  # of all multiprocessors together, in a microsecond
    cublas_rate: float  # terms of a bfloat16 product in a microsecond
    portable_rate: float | None  # that of our portable main loop; None where Hopper's is taken

    @property
    def takes_hopper_kernels(self) -> bool:
        return self.portable_rate is None

    @property
    def room(self) -> float:
        """The bytes beyond which one computation may not fit beside the model at all."""
        return self.memory / 3

    def gpu_time(self, work: Work) -> float:
        return sum(map(self.time, work.kernels))

    def time(self, kernel: KernelWork) -> float:
        """That of the busiest unit, and somewhat more where others are nearly as busy."""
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


# Tensors that are on no real GPU are judged as on this one.
H100 = Card("NVIDIA H100 80GB HBM3", (9, 0), 85 * 10**9, 3.352e6, 132 * 1980, 2**28.5, None)
