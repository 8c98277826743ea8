"""The work of one pass of `fused::_reduce_pairs`, and of the same formulas under Inductor."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch

from fused_backend._torch import size_hint
from fused_backend.graph.work import Cost
from fused_backend.ops.pairs import streamed
from fused_backend.ops.pairs.derive import Trained
from fused_backend.ops.pairs.job import Job
from fused_backend.ops.pairs.public import takes_one_pass
from fused_backend.patterns.contrastive.terms import Score
from fused_backend.patterns.probe import card_of


@dataclass(frozen=True)
class Sweep:
    job: Job
    scores: Sequence[Score]
    dtype: torch.dtype
    trained: Collection[Trained]
    returned_bytes: int

    @property
    def gains_from_keeping(self) -> bool:
        z = self.scores[0]
        hopper = card_of(z.source.device).takes_hopper_kernels
        one = takes_one_pass(self.job, {x for x, _ in self.trained}, {self.dtype})
        return (
            bool(self.trained)
            and one is None
            and not streamed.takes(self.job.roles, size_hint(z.d), self.dtype, hopper)
        )

    def cost(self, keeps: bool) -> Cost:
        return "unmeasured"
