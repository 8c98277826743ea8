import os

import pytest
import torch

from fused_backend import _warn
from fused_backend.ops.plan.passes import programs_for

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def _repeats_a_reference(item):
    """The CPU runs the same references, whichever kernels a GPU would take."""
    given = getattr(getattr(item, "callspec", None), "params", {})
    return given.get("device") == "cpu" and given.get("either_path")


def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if not _repeats_a_reference(item)]
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture(autouse=True)
def _fresh_start():
    torch.manual_seed(0)
    _warn._given.clear()
    programs_for.cache_clear()  # tests change the thresholds that plans follow
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["native", "portable"])
def either_path(request, monkeypatch):
    """Runs a GPU test on the kernels tuned for this card, and on the portable ones."""
    monkeypatch.setenv("FUSED_BACKEND_PORTABLE", str(int(request.param)))


@pytest.fixture
def matmul_settings():
    """cuBLAS's flags, restored after the test. monkeypatch would try to delete them."""
    settings = torch.backends.cuda.matmul
    before = settings.fp32_precision, settings.allow_fp16_accumulation
    yield settings
    settings.fp32_precision, settings.allow_fp16_accumulation = before
