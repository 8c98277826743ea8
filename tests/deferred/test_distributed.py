"""Deferred logits on two ranks, through gloo. Run as a script, this file is one of the ranks."""

import copy
import os
import subprocess
import sys
import warnings
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from fused_backend import FusedBackendWarning

from heads import WIDTH, LanguageModel, batch, compiled, is_unread, never_read, next_token_loss
from support import ALWAYS, QUICK

CASES = {
    "ddp": ["around", "inside", "unused", "buckets", "buckets under Inductor"],
    "fsdp2": ["sharded", "sharded head"],
}


@pytest.mark.parametrize("kind", CASES)
def test_two_ranks_follow_eager(kind):
    torchrun = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    paths = [str(Path(__file__).parent.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    run = subprocess.run(
        [sys.executable, "-m", *torchrun, "--nproc-per-node=2", __file__, *CASES[kind]],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(paths), "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=280,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    assert run.stdout.count("agrees") == 4 * len(CASES[kind])


def parallel(case, model, compiler):
    if case == "around":
        return DistributedDataParallel(compiler(model))
    if case == "inside":
        return compiler(DistributedDataParallel(model))
    if case == "unused":
        model.unused = torch.nn.Parameter(torch.ones(3))
        return compiler(DistributedDataParallel(model, find_unused_parameters=True))
    if case.startswith("buckets"):  # the head fills one, so Dynamo splits the graph before it
        return compiler(DistributedDataParallel(model, bucket_cap_mb=1))
    mesh = init_device_mesh("cpu", (2,))
    for module in (model.body, *[model.head] * (case == "sharded head"), model):
        fully_shard(module, mesh=mesh)
    return compiler(model)


def train(call, inside):
    """The losses and the weights of three steps, and the first step's logits."""
    optimizer, losses, outputs = torch.optim.SGD(call.parameters(), lr=0.5), [], []
    for step in range(3):
        tokens = batch(seed=2 * step + dist.get_rank())
        outputs.append(output := call(tokens, with_loss=inside))
        losses.append(output.loss if inside else next_token_loss(output.logits, tokens))
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    weights = [x.full_tensor() if isinstance(x, DTensor) else x for x in call.parameters()]
    return [*losses, *weights], outputs[0].logits


def after_collectives(logits):
    gathered = [torch.empty(logits.shape) for _ in range(2)]
    dist.all_gather(gathered, logits.detach().clone())
    dist.all_reduce(summed := logits.detach().clone())
    return [*gathered, summed]


def check(case, inside):
    torch.manual_seed(0)
    model = LanguageModel()
    if case.startswith("buckets"):
        model.head = torch.nn.Linear(WIDTH, 2**15)
    expected, eager_logits = train(parallel(case, copy.deepcopy(model), lambda x: x), inside)
    # The hooks of a sharded head cut it off, and the compiled code after them reads its logits.
    is_read = case == "sharded head"
    with nullcontext() if is_read else never_read():
        options = ALWAYS if case.endswith("Inductor") else QUICK
        got, logits = train(parallel(case, model, lambda x: compiled(x, options)), inside)
    assert is_read or is_unread(logits), case
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(after_collectives(logits), after_collectives(eager_logits))
    print(case, "agrees", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("error", FusedBackendWarning)
    dist.init_process_group("gloo")
    for case in sys.argv[1:]:
        for inside in (True, False):
            check(case, inside)
    dist.barrier()
    dist.destroy_process_group()
    os._exit(0)  # After FSDP on gloo, the interpreter's shutdown sometimes aborts in a C++ thread.
