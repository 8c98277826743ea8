"""How time is weighed against memory, and the verdicts on cards that are known by their data sheets."""

import pytest
import torch
import torch.nn.functional as F

from fused_backend import _rewrite
from fused_backend._cli import programs
from fused_backend.graph.work import Estimate, KernelWork, Work, in_a_row
from fused_backend.patterns import contrastive, probe
from fused_backend.patterns.card import CALL_TIME, H100, Card
from fused_backend.patterns.contrastive import cost
from fused_backend.patterns.policy import decide

from support import on_fake_gpu

BF16, FP32, GB = torch.bfloat16, torch.float32, 10**9


def sheet(name, capability, gigabytes, bandwidth, cycles, teraflops, portable_teraflops):
    rates = (x and x * 1e6 / 2 for x in (teraflops, portable_teraflops))
    return Card(name, capability, gigabytes * GB, bandwidth * 1e3, cycles, *rates)


# cuBLAS is taken to reach 85% of the peak, or 70% on a B200. The portable main loop is taken to be
# nearer to it where the tensor cores are slower, and no faster on a B200 than it is on an H100.
A100 = sheet("A100", (8, 0), 80, 2039, 108 * 1410, 265, 185)
RTX_4090 = sheet("RTX 4090", (8, 9), 24, 1008, 128 * 2520, 140, 125)
B200 = sheet("B200", (10, 0), 180, 7700, 148 * 1965, 1575, 320)
H200 = H100._replace(name="H200", memory=150 * GB, bandwidth=4.8e6)
CARDS = [H100, H200, A100, RTX_4090, B200]
every_card = pytest.mark.parametrize("card", CARDS, ids=lambda card: card.name)


def estimate(slowdown, our_mb=0, inductor_mb=0, calls=0):
    """Inductor takes about a millisecond."""
    ours, theirs = ([KernelWork(bytes=3e9 * x)] for x in (slowdown, 1))
    return Estimate(
        Work(ours, calls, our_mb * 10**6), Work(theirs, 0, inductor_mb * 10**6), "slower", "small"
    )


@pytest.mark.parametrize(
    ("slowdown", "our_mb", "inductor_mb", "replaced_under"),
    [
        (1, 0, 0, ["auto", "memory"]),
        (1.03, 600, 1000, ["auto", "memory"]),
        (1.03, 700, 1000, ["memory"]),
        (1.03, 10, 200, ["memory"]),
        (1.3, 100, 1000, ["memory"]),
        (1.5, 100, 1000, []),
        (1.5, 100, 40000, ["auto", "memory"]),
        (0.5, 1040, 1000, ["auto"]),
        (0.5, 1100, 1000, []),
        (0.5, 12, 1, ["auto"]),
        (0.5, 200, 1, []),
    ],
)
def test_time_is_weighed_against_memory(slowdown, our_mb, inductor_mb, replaced_under):
    given = estimate(slowdown, our_mb, inductor_mb)
    taken = [policy for policy in ("auto", "memory", "always") if not decide(given, H100, policy)]
    assert taken == [*replaced_under, "always"]


def test_a_decline_names_what_bounds_the_op_and_the_memory_at_stake():
    assert decide(estimate(0.5, calls=1000 // CALL_TIME), H100) is None
    assert decide(estimate(0.5, calls=2000 // CALL_TIME), H100) == "small"
    assert decide(estimate(2), H100) == "slower"
    reason = decide(estimate(1.2, 100, 1000), H100)
    assert "would save 900.0 MB" in reason and 'fused.policy="memory"' in reason
    assert "fused.policy" not in decide(estimate(2, 100, 1000), H100)


def test_ops_in_a_row_are_judged_together():
    assert decide(in_a_row([estimate(0.5), estimate(1.3), None]), H100) is None
    assert decide(in_a_row([estimate(0.9), estimate(1.3)]), H100) == "slower"
    assert decide(in_a_row([estimate(0.5), "no kernel"]), H100) == "no kernel"


def policies_for(card, *problem, **others):
    given = cost.estimate(cost.LossShape(*problem, **others), card)
    return [policy for policy in ("auto", "memory") if not decide(given, card, policy)]


@every_card
def test_float32_infonce_is_taken_and_a_tiny_loss_is_not(card):
    assert policies_for(card, 4096, 49152, 128, FP32, training=True) == ["auto", "memory"]
    assert policies_for(card, 64, 512, 128, FP32, training=True) == []


@pytest.mark.parametrize(
    ("card", "policies"),
    [(H100, 2), (H200, 2), (A100, 1), (RTX_4090, 2), (B200, 0)],
    ids=lambda x: getattr(x, "name", x),
)
def test_a_wide_head_needs_a_main_loop_that_is_near_cublas(card, policies):
    found = policies_for(card, 8192, 128256, 4096, BF16, training=True, reduced=True)
    assert found == ["auto", "memory"][2 - policies :]


@pytest.mark.parametrize("factor", [2**-0.25, 2**0.25])
@pytest.mark.parametrize("trains_b", [False, True])
@pytest.mark.parametrize("width", [768, 4096, 8192])
def test_a_head_is_taken_on_hopper_wherever_the_probe_is_rounded(width, trains_b, factor):
    card = H100._replace(cublas_rate=H100.cublas_rate * factor)
    head = {"training": True, "reduced": True, "trains_b": trains_b}
    assert "auto" in policies_for(card, 16384, 128256, width, BF16, **head)


@pytest.mark.parametrize("tokens", [8192, 32768, 100_000])
@pytest.mark.parametrize("width", [5120, 8192])
def test_the_widest_heads_need_no_float32_sum(width, tokens):
    problem = cost.LossShape(tokens, 128256, width, BF16, training=True, reduced=True)
    found = cost.estimate(problem, H100)
    assert decide(found, H100) is None
    assert found.ours.peak_bytes - problem.gradients_bytes <= problem.logits_bytes / 4


@pytest.mark.parametrize(
    ("program", "shapes", "dtype"),
    [
        (lambda x: programs.reglu(x @ x.mT), [(3000, 8)], FP32),
        (lambda a, b: programs.iou(a.cumsum(0)[:, None], b), [(2500, 4)] * 2, FP32),
        (lambda a, b: (a[:, None] != b).sum(-1).argmin(1), [(1700, 128)] * 2, torch.bool),
        (F.conv2d, [(2, 3, 224, 224), (48, 3, 5, 5)], BF16),
    ],
    ids=["gated", "boxes", "hamming", "conv"],
)
def test_work_that_is_too_small_for_an_h100_pays_on_a_slower_card(
    program, shapes, dtype, monkeypatch
):
    monkeypatch.setattr(probe, "exists", lambda _: False)
    for card in (H100, RTX_4090 if program is F.conv2d else A100):
        monkeypatch.setattr(probe, "H100", card)
        (match,) = on_fake_gpu(
            program, lambda: [torch.empty(s, dtype=dtype) for s in shapes]
        ).matches
        assert match.replaced if card is not H100 else "too " in match.reason


@pytest.mark.parametrize("rows", [1000, 1100])
def test_a_gate_stays_with_its_neighbours_however_slow_the_card(rows, monkeypatch):
    monkeypatch.setattr(probe, "exists", lambda _: False)
    monkeypatch.setattr(probe, "H100", sheet("L4", (8, 9), 24, 300, 58 * 2040, 80, 70))
    (match,) = on_fake_gpu(
        lambda x, y: (F.silu(x) * y).sum(-1), lambda: [torch.empty(rows, 1024) for _ in range(2)]
    ).matches
    assert "Inductor fuses it with sum" in match.reason


@pytest.mark.parametrize("card", [H100, H200], ids=lambda card: card.name)
def test_the_policy_memory_takes_the_leaner_of_two_ways(card, monkeypatch):
    def log_probabilities(hidden, weight, tokens):
        return F.linear(hidden, weight).float().log_softmax(-1).gather(1, tokens)

    def inputs():
        operands = (torch.empty(n, 2304, dtype=BF16, requires_grad=True) for n in (9000, 140_000))
        return *operands, torch.empty(9000, 1, dtype=torch.int64)

    peaks = []

    def noting(cost, *others):
        peaks.append(cost.ours.peak_bytes)
        return decide(cost, *others)

    for module in (contrastive, _rewrite):
        monkeypatch.setattr(module, "card_of", lambda _: card)
        monkeypatch.setattr(module, "decide", noting)
    assert on_fake_gpu(log_probabilities, inputs, {"policy": "memory"}).matches[0].replaced
    *weighed, chosen = peaks
    assert chosen == min(weighed) < max(weighed)
