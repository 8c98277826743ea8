"""Cuts a search's product into pieces, so that neither the scores nor b are ever copied whole."""

from torch import Tensor

from fused_backend.build import Kernel
from fused_backend.ops.contrastive import kernels
from fused_backend.ops.contrastive.arguments import LogitsPass, check_rows, is_read_in_place
from fused_backend.ops.contrastive.logits import Logits, Wanted
from fused_backend.ops.pairs import arguments
from fused_backend.ops.pairs.emit import Sweep, header
from fused_backend.ops.pairs.job import Job, Operands
from fused_backend.ops.plan import Plan, Struct, by_size

# Of what a product leaves for the next kernel. That fits into an H100's L2.
WORKSPACE_BYTES = 2**25
# Of an operand that the tensor cores cannot read where it lies, as they cannot read float32, and of
# the gradient that ties share. With half as much, that one's product leaves half an H100 idle,
# and a search of float32 takes 1 to 11% longer.
COPIED_BYTES = 2**28
BLOCK_HEIGHT = 128  # of every main loop. Hopper's pairs two blocks, unless one takes all rows.


class Pieces:
    """What the launches of one search share. They compute the job's entries, or `instead`."""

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
        """How many of them a piece may have, for the sake of their copy."""
        if is_read_in_place(self._plan, operand):
            return len(operand)
        return max(COPIED_BYTES // max(operand.shape[1] * operand.itemsize, 1), 1)

    def product(self, rows: slice, columns: slice) -> Struct:
        """The first arguments of an entry point that multiplies those."""
        corner = dict(row=rows.start, column=columns.start)
        return self._problem(rows, columns).operands | dict(x=self.sources, corner=corner)

    def _problem(self, rows: slice, columns: slice) -> LogitsPass:
        return LogitsPass(
            self._plan, Logits(self.a[rows], self.b[columns], tf32=self._tf32), Wanted()
        )
