"""Searches all-MiniLM-L6-v2's embeddings, as floats and as packed bits, eagerly and compiled.

The passages are docstrings from Python's standard library. Both searches are plain PyTorch that
would store a score for each pair, and compiled they store none.

    python examples/semantic_search.py ["a question" ...]

So small a corpus would be left to Inductor, so this asks for `fused.policy="always"`.
"""

import argparse
import logging
import sys

import torch
from docstrings import documented_functions
from sentence_transformers import SentenceTransformer
from torch import Tensor

QUESTIONS = ["delete a folder with all its files", "which day of the week is it", "send an email"]
NEIGHBOURS = 3


def by_cosine(queries: Tensor, passages: Tensor) -> Tensor:
    return (queries @ passages.T).topk(NEIGHBOURS).indices


def by_differing_bits(queries: Tensor, passages: Tensor) -> Tensor:
    differing = queries[:, None] ^ passages
    bits = (differing[..., None] >> torch.arange(8, dtype=torch.uint8, device=queries.device)) & 1
    return bits.sum((-2, -1)).argsort(stable=True)[:, :NEIGHBOURS]


def packed_signs(embeddings: Tensor) -> Tensor:
    """Eight in each byte, which takes a 32nd of the memory."""
    bits = (embeddings > 0).unflatten(1, (-1, 8))
    return (bits << torch.arange(8, device=bits.device)).sum(-1).to(torch.uint8)


def main() -> int:
    parser = argparse.ArgumentParser(description="Searches embeddings, eagerly and compiled.")
    parser.add_argument("questions", nargs="*", default=QUESTIONS)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--passages", type=int, help="how many to search; by default all")
    parser.add_argument("--downstream", default="inductor", choices=["inductor", "aot_eager"])
    arguments = parser.parse_args()
    logging.basicConfig(format="%(message)s", stream=sys.stdout)
    logging.getLogger("fused_backend").setLevel(logging.INFO)  # tells what is replaced
    options = {"fused.policy": "always", "fused.downstream": arguments.downstream}

    model = SentenceTransformer(arguments.model).float()
    names, summaries = zip(*documented_functions()[: arguments.passages], strict=True)
    floats = [
        model.encode(list(texts), convert_to_tensor=True, normalize_embeddings=True)
        for texts in (arguments.questions, summaries)
    ]
    agrees = True
    for search, codes in ((by_cosine, floats), (by_differing_bits, [*map(packed_signs, floats)])):
        print(f"\n{search.__name__.replace('_', ' ').capitalize()}:")
        found = torch.compile(search, backend="fused", options=options)(*codes)
        agrees &= torch.equal(found, search(*codes))
        for question, neighbours in zip(arguments.questions, found.tolist(), strict=True):
            print(f"  {question}: {', '.join(names[number] for number in neighbours)}")
    print(f"\nThe compiled searches {'find the same as' if agrees else 'DIFFER from'} eager.")
    return 0 if agrees else 1


if __name__ == "__main__":
    sys.exit(main())
