"""Measures a GPU's throughput figures once, and stores them in the kernel cache.

The clock rates and the memory bus width are read from the driver. Only GEMMs are timed.
"""

import functools
import hashlib
import json
import math
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import torch
from torch import Tensor

from fused_backend._isolation import in_isolation
from fused_backend.build import BuildError, architecture, cache
from fused_backend.ops._target import exists, use_hopper
from fused_backend.patterns.card import H100, Card
from fused_backend.patterns.stopwatch import gpu_microseconds, randomised

# The timed GEMM has M = N = _SIDE and K = _DEPTH. That is many waves on any card, within 64 MiB.
_SIDE, _DEPTH = 4096, 2048
_RUNS, _CALLS = 50, 4
# Rates are rounded to this many steps per doubling, so that identical cards mostly get identical
# rates.
_STEPS = 4
# A cached rate outside this range, in multiply-adds per microsecond, is treated as corrupt.
_PLAUSIBLE_RATES = 1e6, 1e11


def card_of(device: torch.device) -> Card:
    """The device's `Card`, or an H100's if it is not a GPU that the kernels support.

    A GPU that is too old is not probed. The user is told about it when the kernels are built.
    """
    if exists(device):
        with suppress(BuildError):
            architecture(device)
            return _card(device, use_hopper(device))
    return H100


def own_product(rows: Tensor) -> object:
    """The op that is timed to rate our GEMM main loop. `fused-backend build` calls it too."""
    from fused_backend.ops import similarity_logsumexp

    return similarity_logsumexp(rows, rows)


@functools.cache
def _card(device: torch.device, is_hopper: bool) -> Card:
    sheet = torch.cuda.get_device_properties(device)
    card = Card(
        sheet.name,
        (sheet.major, sheet.minor),
        sheet.total_memory,
        bandwidth=2 * sheet.memory_clock_rate / 1e3 * sheet.memory_bus_width / 8,
        cycles=sheet.multi_processor_count * sheet.clock_rate / 1e3,
        cublas_rate=0,
        portable_rate=None,
    )
    key = hashlib.sha256(repr((card, is_hopper, torch.__version__)).encode()).hexdigest()[:24]
    path = cache.location() / f"card-{key}.json"
    names = {"cublas_rate"} if is_hopper else {"cublas_rate", "portable_rate"}
    rates = _read(path, names)
    if rates.keys() != names:
        with ExitStack() as turn:
            # With a read-only cache, each process probes for itself.
            with suppress(BuildError, OSError):
                turn.enter_context(cache.writing())
                # Processes take the lock in turn, so all get the rates that the first measured.
                turn.enter_context(cache.locked(path))
            rates = _read(path, names)
            rates |= in_isolation(lambda: _measure(device, names - rates.keys()))
            with suppress(OSError):
                path.write_text(json.dumps(rates))
    # A rate that could not be measured, for lack of memory or of a compiler, is estimated from an
    # H100's.
    cublas_rate = rates.get("cublas_rate", H100.cublas_rate * card.bandwidth / H100.bandwidth)
    portable_rate = None if is_hopper else rates.get("portable_rate", cublas_rate / 2)
    return card._replace(cublas_rate=cublas_rate, portable_rate=portable_rate)


def _read(path: Path, names: set[str]) -> dict[str, float]:
    """The cached rates among `names`, leaving out any that are missing or corrupt."""
    with suppress(OSError, ValueError, TypeError, AttributeError):
        stored, (least, most) = json.loads(path.read_text()), _PLAUSIBLE_RATES
        return {name: x for name, x in stored.items() if name in names and least < x < most}
    return {}


def _measure(device: torch.device, names: set[str]) -> dict[str, float]:
    products: dict[str, Callable[[Tensor], object]]
    products = {"cublas_rate": lambda rows: rows @ rows.T, "portable_rate": own_product}
    rates = {}
    for name in sorted(names):
        with torch.cuda.device(device), suppress(RuntimeError):
            if not torch.cuda.is_current_stream_capturing():
                rows = randomised(torch.empty(_SIDE, _DEPTH, dtype=torch.bfloat16, device=device))
                rates[name] = _rate(products[name], rows)
    return rates


def _rate(product: Callable[[Tensor], object], rows: Tensor) -> float:
    def step() -> None:
        for _ in range(_CALLS):
            product(rows)

    rate = _CALLS * _SIDE**2 * _DEPTH / gpu_microseconds(step, _RUNS)
    return float(2 ** (round(_STEPS * math.log2(rate)) / _STEPS))
