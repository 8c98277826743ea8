import pytest

from fused_backend.graph.trace import Value
from fused_backend.patterns.contrastive.frames import Frame

import fuzzer


@pytest.mark.parametrize("programs", fuzzer.PROGRAMS)
@pytest.mark.parametrize("first", range(0, 120, 40))
def test_random_programs_agree_with_eager(first, programs):
    tally, faults = fuzzer.run(range(first, first + 40), programs=programs)
    assert not faults
    assert tally["replaced"] >= 10


@pytest.mark.parametrize(
    "plant",
    [
        (Value, "cuts", lambda self, argument: False),
        (Frame, "behind_view", lambda self, view: self),
    ],
    ids=["looks through detach", "ignores the axis"],
)
def test_a_planted_fault_is_caught(plant, monkeypatch):
    monkeypatch.setattr(*plant)
    assert any(fuzzer.check(seed).startswith("seed") for seed in range(400))
