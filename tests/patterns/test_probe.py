"""A GPU is probed once, and its rates are kept in the cache."""

import json
from types import SimpleNamespace

import pytest
import torch

from fused_backend.patterns import probe
from fused_backend.patterns.card import H100

GPU = torch.device("cuda", 0)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSED_BACKEND_CACHE", str(tmp_path / "cache"))
    probe._card.cache_clear()
    yield tmp_path / "cache"
    probe._card.cache_clear()


@pytest.fixture
def gpu(monkeypatch):
    """An H100's properties. Each measurement gives a higher rate than the last."""
    sheet = SimpleNamespace(
        name=H100.name, major=9, minor=0, total_memory=H100.memory, multi_processor_count=132,
        clock_rate=1980000, memory_clock_rate=2619000, memory_bus_width=5120, probes=0, fails=set(),
    )  # fmt: skip

    def measure(device, names):
        sheet.probes += 1
        rates = {"cublas_rate": 1e8 * sheet.probes, "portable_rate": 1e7}
        return {name: rates[name] for name in names - sheet.fails}

    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: sheet)
    monkeypatch.setattr(probe, "_measure", measure)
    return sheet


def in_a_new_process(is_hopper=True):
    probe._card.cache_clear()
    return probe._card(GPU, is_hopper)


def test_each_card_and_each_kind_of_kernels_is_probed_once(cache, gpu):
    card = in_a_new_process()
    assert (card.bandwidth, card.cycles) == pytest.approx((H100.bandwidth, H100.cycles), 1e-3)
    assert in_a_new_process() == card and card.takes_hopper_kernels and gpu.probes == 1
    assert in_a_new_process(is_hopper=False)[-2:] == (2e8, 1e7)
    gpu.name = "another"
    assert in_a_new_process().cublas_rate == 3e8


@pytest.mark.parametrize(
    "text",
    [b"", b"\xff\x00", b"[1]", b"{}", b"null", b'{"cublas_rate": "fast"}', b'{"cublas_rate": NaN}', b'{"cublas_rate": 0}'],
)  # fmt: skip
def test_damaged_rates_are_probed_again(text, cache, gpu):
    in_a_new_process()
    (path,) = cache.glob("card-*.json")
    path.write_bytes(text)
    assert in_a_new_process().cublas_rate == json.loads(path.read_text())["cublas_rate"] == 2e8


def test_a_cache_that_cannot_be_written_costs_a_probe_in_each_process(cache, gpu):
    cache.touch()
    assert [in_a_new_process().cublas_rate for _ in range(2)] == [1e8, 2e8]


def test_a_rate_that_cannot_be_timed_is_guessed_and_not_kept(cache, gpu):
    gpu.fails = {"cublas_rate", "portable_rate"}
    assert in_a_new_process(is_hopper=False)[-2:] == pytest.approx((2**28.5, 2**27.5), 1e-3)
    gpu.fails = {"portable_rate"}
    assert in_a_new_process(is_hopper=False)[-2:] == (2e8, 1e8)
    gpu.fails = set()
    assert in_a_new_process(is_hopper=False)[-2:] == (2e8, 1e7)


def test_a_gpu_that_is_too_old_is_not_probed(cache, gpu, monkeypatch):
    monkeypatch.setattr(probe, "exists", lambda _: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "T4")
    assert probe.card_of(GPU) == H100 and gpu.probes == 0


@pytest.mark.gpu
@pytest.mark.usefixtures("either_path")
def test_probing_a_gpu_leaves_the_random_state_alone(cache):
    before = torch.cuda.get_rng_state()
    card = probe.card_of(GPU)
    assert torch.equal(torch.cuda.get_rng_state(), before)
    (path,) = cache.glob("card-*.json")
    assert card.bandwidth > 1e5 and card.cycles > 1e4
    assert [*json.loads(path.read_text()).values()] == [x for x in card[-2:] if x]
