"""Splits a search's GEMM into pieces, so that neither the scores nor a copy of b is stored whole.

A piece is a range of rows of a with a range of rows of b.
"""

from torch import Tensor

from fused_backend.build import Kernel
from fused_backend.ops.contrastive import kernels
from fused_backend.ops.contrastive.arguments import LogitsPass, check_rows, is_read_in_place
from fused_backend.ops.contrastive.logits import Logits, Wanted
from fused_backend.ops.pairs import arguments
from fused_backend.ops.pairs.emit import header
from fused_backend.ops.pairs.job import Job, Operands
from fused_backend.ops.pairs.sweeps import Sweep
from fused_backend.ops.plan import Plan, Struct, by_size

# The budget for what one piece's GEMM writes for the next kernel. It fits into an H100's L2.
WORKSPACE_BYTES = 2**25
# The budget for one piece's copy of an operand that the tensor cores cannot read in place, such as
# a float32 one, and for one piece of the gradient that ties.py stores. With half as much, that
# gradient's GEMM leaves half an H100 idle, and a float32 search takes 1 to 11% longer.
COPIED_BYTES = 2**28
# The rows per thread block, in every GEMM main loop. Hopper's uses clusters of two blocks, unless
# one block covers all the rows.
BLOCK_HEIGHT = 128


class Pieces:
    """The operands and the kernel variant that all the launches of one search share.

    The kernels evaluate the job's formula, or that of `instead` if it is given.
    """

    def __init__(
        self, plan: Plan, given: Operands, largest: bool, tf32: bool, instead: Job | None = None
    ) -> None:
        check_rows(*given.shape)
        self.a, self.b = given.tensors[given.job.scores[0]]
        self.sources = arguments.sources(given)
        self._plan, self._tf32 = plan, tf32
        self.variant = self._problem(slice(None), slice(None)).variant
        job = instead or given.job
        sweeps = (Sweep(matrices=job.results),)
        generated = header(Job(job.roles, ()), sweeps, arguments.source_dtypes(given)).text
        self._macros: Struct = dict(generated=generated, LARGEST=largest)
        if self.variant.hopper and by_size("one block", len(self.a) <= BLOCK_HEIGHT):
            self._macros["CLUSTER"] = 1

    def kernel(self, name: str, **macros: bool) -> Kernel:
        return kernels.tiled(f"search/{name}", self.variant, **self._macros, **macros)

    def most_rows(self, operand: Tensor) -> int:
        """The most rows of `operand` in one piece, so that a copy of them fits `COPIED_BYTES`."""
        if is_read_in_place(self._plan, operand):
            return len(operand)
        return max(COPIED_BYTES // max(operand.shape[1] * operand.itemsize, 1), 1)

    def product(self, rows: slice, columns: slice) -> Struct:
        """The leading arguments of an entry point that computes this piece of the scores."""
        corner = dict(row=rows.start, column=columns.start)
        return self._problem(rows, columns).operands | dict(x=self.sources, corner=corner)

    def _problem(self, rows: slice, columns: slice) -> LogitsPass:
        return LogitsPass(
            self._plan, Logits(self.a[rows], self.b[columns], tf32=self._tf32), Wanted()
        )
