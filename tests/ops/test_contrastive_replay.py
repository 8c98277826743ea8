"""Replaying a planned pass, with steps that run on the CPU."""

import torch

from fused_backend.ops.contrastive.replay import is_aligned, replay


def add(x, y, out):
    torch.add(x, y, out=out)


def test_a_plan_is_made_once_for_each_layout():
    aligned = []

    def plan(script, tensors):
        x, absent = tensors
        assert absent is None
        aligned.append(is_aligned(x))
        script.call(add, x[1:], x[:-1], out := x.new_empty(len(x) - 1))
        return [out]

    values = torch.randn(32)
    for x in (values[:8], values[4:12], values[1:9], values[5:13], values[:16:2], values[:9]):
        assert torch.equal(replay(plan, [x, None])[0], x[1:] + x[:-1])
    assert aligned == [True, False, True, True]


def test_temporaries_share_memory_only_when_they_are_not_in_use_at_once():
    workspaces = []

    def fibonacci(script, tensors, steps):
        x = y = tensors[0]
        for _ in range(steps):
            script.call(add, x, y, following := x.new_empty(x.shape))
            x, y = y, following
        script.call(lambda inner: workspaces.append(inner.untyped_storage().nbytes()), x)
        return [y]

    ones = torch.ones(1024, dtype=torch.int64)
    assert torch.equal(replay(fibonacci, [ones], 20)[0], ones * 17711)
    assert workspaces == [3 * ones.nbytes]
