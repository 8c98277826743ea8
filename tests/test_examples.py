"""The examples, for a few steps. Each checks itself against eager."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

EXAMPLES = Path(__file__).parent.parent / "examples"


def output_of(*command):
    run = subprocess.run(
        [sys.executable, *command, "--downstream", "aot_eager"],
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout


def replaced_families(output, prefix=""):
    return {
        line.removeprefix(prefix).split()[0]
        for line in output.splitlines()
        if line.startswith(prefix) and "): replaced" in line
    }


def test_digits():
    pytest.importorskip("sklearn")
    output = output_of(EXAMPLES / "digits.py", "--steps", "10")
    assert replaced_families(output) == {"conv", "gated", "contrastive", "boxes", "hamming"}


@pytest.fixture
def encoder():
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors")
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")


def test_semantic_search(encoder):
    output = output_of(EXAMPLES / "semantic_search.py", "--passages", "500")
    assert replaced_families(output) == {"contrastive", "hamming"}


def test_sentence_encoder(encoder):
    assert "contrastive" in replaced_families(
        output_of(EXAMPLES / "sentence_encoder.py", "--steps", "3", "--batch", "8")
    )


@pytest.mark.parametrize("flags", [[], ["--sharded"]], ids=["DDP", "FSDP2"])
def test_distributed_clip(flags):
    """Two ranks through gloo, or one for each GPU through NCCL."""
    ranks = min(torch.cuda.device_count(), 2) or 2
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={ranks}",
    ]
    output = output_of(*torchrun, EXAMPLES / "distributed_clip.py", "--steps", "3", *flags)
    for rank in range(ranks):
        assert replaced_families(output, f"rank {rank}: ") == {"gated", "contrastive"}
