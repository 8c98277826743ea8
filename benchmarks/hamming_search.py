"""The nearest codes in a large database: one line of PyTorch, against the matmul trick.

    python benchmarks/hamming_search.py [--entries N] [--queries N] [--bits N] [--k N]

The trick holds codes as -1/+1 in float16, so that a product is `bits - 2 * distance`, and takes
`topk` chunk by chunk. Its codes are converted beforehand, and its best chunk size is reported.
The compiled line starts from bools in every call. Times are on the clock, and memory is the peak
beyond the inputs. Needs a GPU with about 10 GB free at the default sizes.
"""

import argparse
import functools
from collections.abc import Callable

import torch
from torch import Tensor

from fused_backend._cli.measuring import peak_bytes, seconds

CHUNKS = (2**16, 2**18, 2**20)


def search(queries: Tensor, entries: Tensor, k: int) -> list[Tensor]:
    return list((queries[:, None] != entries[None]).sum(-1).topk(k, largest=False))


def matmul_trick(queries: Tensor, entries: Tensor, k: int, chunk: int) -> list[Tensor]:
    products, indices = [], []
    for start in range(0, len(entries), chunk):
        part = entries[start : start + chunk]
        best = (queries @ part.T).topk(min(k, len(part)), sorted=False)
        products.append(best.values)
        indices.append(best.indices + start)
    best = torch.cat(products, 1).topk(k)
    distances = (queries.shape[1] - best.values.long()) // 2
    return [distances, torch.cat(indices, 1).gather(1, best.indices)]


def report(name: str, step: Callable[[], list[Tensor]]) -> float:
    time = seconds(step)
    print(f"{name:34} {time * 1e3:9.2f} ms {peak_bytes(step) / 1e6:8.0f} MB", flush=True)
    return time


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--entries", type=int, default=10_000_000)
    parser.add_argument("--queries", type=int, default=1024)
    parser.add_argument("--bits", type=int, default=256)
    parser.add_argument("--k", type=int, default=10)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA GPU")
    if args.bits > 2048:
        parser.error("--bits must be at most 2048, or the trick's float16 products are not exact")

    torch.manual_seed(0)
    queries, entries = (
        torch.randint(2, (rows, args.bits), dtype=torch.bool, device="cuda")
        for rows in (args.queries, args.entries)
    )
    signs = [codes.half().mul_(2).sub_(1) for codes in (queries, entries)]
    compiled = torch.compile(search, backend="fused")

    distances, indices = compiled(queries, entries, args.k)
    torch.testing.assert_close(distances, matmul_trick(signs[0], signs[1], args.k, CHUNKS[0])[0])
    torch.testing.assert_close(distances, (queries[:, None] != entries[indices]).sum(-1))

    print(
        f"{torch.cuda.get_device_name()}, torch {torch.__version__}: the {args.k} nearest of"
        f" {args.entries:,} codes of {args.bits} bits, for {args.queries:,} queries"
    )
    ours = report('backend="fused"', functools.partial(compiled, queries, entries, args.k))
    trick = min(
        report(
            f"float16 matmul, chunks of {chunk}",
            functools.partial(matmul_trick, signs[0], signs[1], args.k, chunk),
        )
        for chunk in CHUNKS
    )
    print(f"The distances agree. fused is {trick / ours:.1f}x faster than the best of these.")


if __name__ == "__main__":
    main()
