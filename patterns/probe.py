"""Finds a GPU's rates, once, and keeps them in the kernel cache.

Its clocks and its bus are read from the driver. Only products are timed.
"""

import functools
import hashlib
import json
import math
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from fused_backend._isolation import in_isolation
from fused_backend.build import BuildError, cache
from fused_backend.ops._target import exists, use_hopper
from fused_backend.patterns.card import H100, Card

_SIDE, _DEPTH = 4096, 2048  # of the product: many waves on any card, in 64 MiB
_RUNS, _CALLS = 6, 4  # the best run counts, since the GPU may be idling or shared
# Rates are rounded to this many steps in a doubling, so that equal cards mostly get equal rates.
_STEPS = 4
_PLAUSIBLE_RATES = 1e6, 1e11


def card_of(device: torch.device) -> Card:
    return _card(device, use_hopper(device)) if exists(device) else H100


def own_product(rows: Tensor) -> object:
    """What is timed for our main loop. `fused-backend build` calls it too."""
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
    path, names = cache.location() / f"card-{key}.json", Card._fields[-2:][: 2 - is_hopper]
    rates = _read(path, names)
    if rates is None:
        # Processes that share a cache take turns, so all get the rates that the first has found.
        with suppress(BuildError), cache.writing(), cache.locked(path):
            rates = _read(path, names) or in_isolation(lambda: _measure(device, is_hopper))
            if tuple(rates) == names:
                path.write_text(json.dumps(rates))
    rates = rates or in_isolation(lambda: _measure(device, is_hopper))
    # Where our kernels cannot be built, their rate hardly matters.
    guess = None if is_hopper else rates["cublas_rate"] / 2
    return card._replace(
        cublas_rate=rates["cublas_rate"], portable_rate=rates.get("portable_rate", guess)
    )


def _read(path: Path, names: tuple[str, ...]) -> dict[str, float] | None:
    """None if the file is missing or damaged."""
    with suppress(OSError, ValueError, TypeError, KeyError):
        stored, (least, most) = json.loads(path.read_text()), _PLAUSIBLE_RATES
        if all(least < stored[name] < most for name in names):
            return {name: stored[name] for name in names}
    return None


def _measure(device: torch.device, is_hopper: bool) -> dict[str, float]:
    with torch.cuda.device(device):
        # Zeros would draw less power, and so run faster. The program's generator is left alone.
        generator = torch.Generator(device).manual_seed(0)
        rows = torch.randn(_SIDE, _DEPTH, generator=generator, dtype=torch.bfloat16, device=device)
        rates = {"cublas_rate": _rate(lambda: rows @ rows.T)}
        if not is_hopper:
            with suppress(BuildError):
                rates["portable_rate"] = _rate(lambda: own_product(rows))
    return rates


def _rate(product: Callable[[], object]) -> float:
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(_RUNS + 1)]
    for mark in marks:
        for _ in range(_CALLS):
            product()
        mark.record()
    marks[-1].synchronize()
    best = min(map(torch.cuda.Event.elapsed_time, marks, marks[1:])) * 1e3 / _CALLS
    return float(2 ** (round(_STEPS * math.log2(_SIDE**2 * _DEPTH / best)) / _STEPS))
