"""What the contrastive ops share: the description of their logits, and what passes return."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fused_backend.ops._checks import arithmetic_dtype

LOGITS_SCHEMA = (
    "Tensor a, Tensor b, Tensor? labels, Tensor? scale, Tensor? bias, Tensor? excluded,"
    " Tensor? softcap_scale, float factor, float? softcap, int? ignore_index"
)
TENSOR_FIELDS = 7  # the number of leading fields of `Logits` that are tensors


class Logits(NamedTuple):
    """`z[i, j] = cap(factor * scale * <a[i], b[j]> + bias[j])`, and -inf at `excluded[i]`.

    The cap's bound is `softcap * softcap_scale`, and `softcap_scale` has no gradient.
    """

    a: Tensor
    b: Tensor
    labels: Tensor | None = None
    scale: Tensor | None = None
    bias: Tensor | None = None
    excluded: Tensor | None = None
    softcap_scale: Tensor | None = None
    factor: float = 1.0
    softcap: float | None = None
    ignore_index: int | None = None
    tf32: bool = False  # float32 operands may be rounded to TF32, in forward and backward alike

    @property
    def m(self) -> int:
        return self.a.shape[0]

    @property
    def n(self) -> int:
        return self.b.shape[-2]

    @property
    def d(self) -> int:
        return self.a.shape[1]

    @property
    def per_query(self) -> bool:
        return self.b.ndim == 3

    @property
    def trainable(self) -> tuple[Tensor | None, ...]:
        return self.a, self.b, self.scale, self.bias

    @property
    def counted(self) -> Tensor:
        """Which rows of a cross-entropy have a label that is not ignored."""
        assert self.labels is not None and self.ignore_index is not None
        return self.labels != self.ignore_index

    def new(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """An uninitialised tensor on the device of `a`, by default of the results' dtype."""
        return self.a.new_empty(shape, dtype=dtype or arithmetic_dtype(self.a.dtype))


class Wanted(NamedTuple):
    """What a forward pass computes beside the rows' logsumexp."""

    smoothing: float | None = None  # if set, `rows` holds the cross-entropy with this smoothing
    reduction: str = "none"  # of a cross-entropy: "none", "mean" or "sum"
    columns: bool = False  # the logsumexp of each column
    argmax: bool = False
    expected: bool = False  # softmax(z) @ b: see `Saved`
    maxima: bool = False  # if set, `rows` and `columns` hold the maxima and not the logsumexp

    @property
    def reduced(self) -> bool:
        return self.reduction != "none"

    @property
    def symmetric(self) -> bool:
        """Whether this is a reduced cross-entropy of the rows plus that of the columns.

        The labels of such a loss are the diagonal.
        """
        return self.reduced and self.columns


class Saved(NamedTuple):
    """What forward saves for backward.

    The logits in it may be scaled (`kBaseChange` in problem.cuh), so only the backward pass of the
    same device can read them.
    """

    rows: Tensor  # [M, 3]: the maximum, the sum of exp(z - maximum), and the picked logit
    columns: Tensor | None  # [N, 2]: the maximum, and the sum of exp(z - maximum)
    expected: Tensor | None  # [M, D]: softmax(z) @ b without the label's term
    mean_factor: Tensor | None  # the weight of each row in a reduced loss: 1 / count, or 1


class Forward(NamedTuple):
    """The results of forward, then the fields of `Saved`. What was not asked for is None."""

    rows: Tensor
    columns: Tensor | None
    picked: Tensor | None
    argmax: Tensor | None
    row_state: Tensor
    column_state: Tensor | None
    expected: Tensor | None
    mean_factor: Tensor | None

    @property
    def saved(self) -> Saved:
        return Saved(self.row_state, self.column_state, self.expected, self.mean_factor)


class Upstream(NamedTuple):
    """The upstream gradients of the first three results of `Forward`."""

    rows: Tensor | None = None
    columns: Tensor | None = None
    picked: Tensor | None = None


class Needs(NamedTuple):
    """Which of `Logits.trainable` need a gradient."""

    a: bool
    b: bool
    scale: bool
    bias: bool


Results = Sequence[Tensor | None]


def stored_gradient_dtype(z: Logits) -> torch.dtype:
    """The dtype in which the operands' gradients are stored, if forward forms them.

    float16 lacks the range, so it uses float32.
    """
    return torch.float32 if z.a.dtype == torch.float16 else z.a.dtype


def empty_forward(z: Logits, wanted: Wanted) -> Forward:
    return Forward(
        rows=z.new() if wanted.reduced else z.new(z.m),
        columns=z.new(z.n) if wanted.columns else None,
        picked=z.new(z.m) if z.labels is not None and wanted.smoothing is None else None,
        argmax=z.new(z.m, dtype=torch.int64) if wanted.argmax else None,
        row_state=z.new(z.m, 3),
        column_state=z.new(z.n, 2) if wanted.columns else None,
        expected=z.new(z.m, z.d) if wanted.expected else None,
        mean_factor=z.new() if wanted.reduced else None,
    )
