"""Fine-tunes all-MiniLM-L6-v2 with sentence-transformers' own ranking loss, eagerly and compiled.

The pairs come from Python's standard library: a function's name is the query, and the first
sentence of its docstring is the passage. The two loss curves are printed side by side.

    python examples/sentence_encoder.py [--steps 30] [--batch 256]

The fused loss pays from some thousands of pairs in a batch, so this asks for it with
`fused.policy="always"`.
"""

import argparse
import logging
import random
import sys
from collections.abc import Callable
from typing import Any

import torch
from docstrings import documented_functions
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

TOKENS = 32


def train(arguments: argparse.Namespace, prepare: Callable[[Any], Any]) -> list[float]:
    model = SentenceTransformer(arguments.model).float().eval()  # dropout would differ in the two
    loss = prepare(MultipleNegativesRankingLoss(model))
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    pairs, draw, curve = documented_functions(), random.Random(0), []
    for _ in range(arguments.steps):
        columns = [
            model.tokenizer(
                list(texts),
                padding="max_length",
                truncation=True,
                max_length=TOKENS,
                return_tensors="pt",
            ).to(model.device)
            for texts in zip(*draw.sample(pairs, arguments.batch), strict=True)
        ]
        value = loss([dict(column) for column in columns], None)
        optimizer.zero_grad()
        value.backward()
        optimizer.step()
        curve.append(value.item())
    return curve


def main() -> int:
    parser = argparse.ArgumentParser(description="Fine-tunes an encoder, eagerly and compiled.")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--downstream", default="inductor", choices=["inductor", "aot_eager"])
    arguments = parser.parse_args()
    logging.basicConfig(format="%(message)s", stream=sys.stdout)
    logging.getLogger("fused_backend").setLevel(logging.INFO)  # tells what is replaced
    options = {"fused.policy": "always", "fused.downstream": arguments.downstream}
    eager = train(arguments, lambda loss: loss)
    fused = train(arguments, lambda loss: torch.compile(loss, backend="fused", options=options))

    print("\nstep   eager   fused")
    for step, (theirs, ours) in enumerate(zip(eager, fused, strict=True)):
        print(f"{step:4} {theirs:7.4f} {ours:7.4f}")
    gap = max(abs(theirs - ours) for theirs, ours in zip(eager, fused, strict=True))
    print(f"The compiled run {'follows eager' if gap < 0.01 else 'DIFFERS'}, to within {gap:.0e}.")
    return 0 if gap < 0.01 else 1


if __name__ == "__main__":
    sys.exit(main())
