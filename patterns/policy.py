"""Decides from a match's cost whether it is replaced, for every family and every policy."""

from fused_backend._report import format_bytes
from fused_backend.graph.work import Cost, Estimate, Work
from fused_backend.patterns.card import CALL_TIME, Card

# Limits on our time divided by Inductor's. "auto" accepts the first if much memory is saved, and
# "memory" accepts the second if any is saved.
_AS_FAST, _AFFORDABLE = 1.04, 1.35
# A saving counts as "much memory" from this many bytes on, if it is also at least a third of
# Inductor's peak.
_MUCH_MEMORY = 256e6
# "auto" may use this many bytes more than Inductor to gain speed, or a twentieth of Inductor's peak
# if that is more.
_LITTLE_MEMORY = 16e6


def decide(cost: Cost, card: Card, policy: str = "auto") -> str | None:
    """Why a match is left alone, or None if it is replaced."""
    if policy == "always" or cost is None:
        return None
    if isinstance(cost, str):
        return cost
    saved = cost.theirs.peak_bytes - cost.ours.peak_bytes
    leeway = 0 if policy == "memory" else max(_LITTLE_MEMORY, cost.theirs.peak_bytes / 20)
    if -saved > leeway:
        return f"it would take {format_bytes(-saved)} more memory than Inductor"
    slowdown, reason = _slowdown(cost, card)
    saves_much = is_much_leaner(cost.ours, cost.theirs)
    if (slowdown <= 1 and not cost.is_for_memory) or (slowdown <= _AS_FAST and saves_much):
        return None
    if saved <= 0:
        return reason
    if cost.theirs.peak_bytes > card.max_peak_bytes:
        return None
    if slowdown > _AFFORDABLE:
        return f"{reason}; replacing it would save {format_bytes(saved)}"
    cure = f'replacing it would save {format_bytes(saved)}, and fused.policy="memory" does so'
    return None if policy == "memory" else f"{reason}; {cure}"


def is_much_leaner(work: Work, other: Work) -> bool:
    """Whether `work` has a much lower peak memory than `other`."""
    return other.peak_bytes - work.peak_bytes >= max(_MUCH_MEMORY, other.peak_bytes / 3)


def _slowdown(estimate: Estimate, card: Card) -> tuple[float, str]:
    """Our time divided by Inductor's, and the reason to give if the match is declined.

    The CPU runs ahead of the GPU, so our time is the greater of the CPU time and the GPU time. The
    reason depends on which of the two that is.
    """
    gpu, host = card.gpu_time(estimate.ours), CALL_TIME * estimate.ours.calls
    ours, theirs = max(gpu, host), card.gpu_time(estimate.theirs)
    slowdown = 1 if ours == theirs else ours / max(theirs, 1e-9)
    return slowdown, estimate.if_small if host > gpu else estimate.if_slower
