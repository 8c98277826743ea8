"""Answers all requests about some logits with as few ops as possible."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch

from fused_backend.graph.call import Call
from fused_backend.graph.contraction import Scalar
from fused_backend.graph.trace import Value
from fused_backend.patterns.contrastive.blocks import NO_LABEL, Product, Request, unplanned
from fused_backend.patterns.contrastive.exp_sums import ExpSum
from fused_backend.patterns.contrastive.refusals import Refused

_OPS = torch.ops.fused
_SOFTMAX = ("logsumexp", "exp_sum")  # a request for the top comes with one for the sum


@dataclass(frozen=True)
class Pass:
    """One call of an op, as the cost model sees it."""

    logits: Product
    columns: bool = False
    reduced: bool = False


class Plan:
    def __init__(self, results: Iterable[Call], derived: set[Value]) -> None:
        """`derived` holds what depends on a result, and so cannot be an argument of the same op."""
        self.passes: dict[Call, Pass] = {}
        self._derived = derived
        self._resolved: dict[Call, Call] = {}
        self._asked = requests_in(results)
        losses = [r for r in self._asked if r.kind == "cross_entropy"]
        self._whole = [loss for loss in losses if self._is_whole(loss)]
        self._asked += requests_in(
            r.by_parts for r in self._asked if r not in self._whole and r.by_parts
        )

    def resolve(self, call: Call) -> Call:
        """`call`, with an op's result in the place of each request."""
        if call not in self._resolved:
            planned = self._answer(call.args[0]) if call.target is unplanned else None
            self._resolved[call] = planned or call.rebuilt(self.resolve)
        return self._resolved[call]

    def _about(self, logits: Product, *kinds: str) -> list[Request]:
        return [r for r in self._asked if r.logits == logits and r.kind in kinds]

    def _is_whole(self, loss: Request) -> bool:
        """Whether a cross-entropy has its logits to itself."""
        alone = len(self._about(loss.logits, *_SOFTMAX, "cross_entropy")) == 1
        return bool(loss.label_smoothing) or (alone and not self._mirror(loss.logits))

    def _mirror(self, logits: Product) -> Product | None:
        """The transpose, if one pass serves both: they are read by rows and on their diagonal."""
        try:
            other = logits.transposed()
        except Refused:
            return None
        pair = (logits, other)
        if other == logits or not all(self._about(x, *_SOFTMAX, "cross_entropy") for x in pair):
            return None
        labelled = (r for x in pair for r in self._about(x, "pick", "cross_entropy"))
        return other if all(r.takes_diagonal_of(logits) for r in labelled) else None

    def _leader(self, logits: Product) -> Product:
        """Of a mirrored pair, the one that was asked about first."""
        pair = (logits, self._mirror(logits))
        return next((r.logits for r in self._asked if r.logits in pair), logits)

    def _is_free(self, labels: Call | None) -> bool:
        return labels is None or not any(
            part.target is unplanned or part.value in self._derived for part in labels.parts()
        )

    def _answer(self, request: Request) -> Call:
        if request in self._whole:
            return self._cross_entropy(request).item_at(0)
        if request.kind == "cross_entropy":
            assert request.by_parts
            return self.resolve(request.by_parts)
        if request.kind == "symmetric":
            return self._symmetric(request).item_at(0)
        if request.kind in (*_SOFTMAX, "top"):
            return self._softmax_part(request)
        if request.kind == "maximum":
            return self._maximum(request)
        if request.kind == "pick":
            return self._pick(request)
        return self._argmax(request.logits)

    def _argmax(self, logits: Product) -> Call:
        """It comes from the op of a loss over the same logits, if there is one."""
        for loss in self._whole:
            if loss.logits == logits and self._is_free(loss.labels):
                return self._cross_entropy(loss).item_at(1)
        if symmetric := self._about(logits, "symmetric"):
            return self._symmetric(symmetric[0]).item_at(1)
        return self._softmax(logits).item_at(-1)

    def _kernel_pick(self, logits: Product) -> Request | None:
        """The pick that the op makes. Its gradient then cancels the softmax's before rounding."""
        pair = (logits, self._mirror(logits))
        picks = (r for r in self._asked if r.kind == "pick" and self._is_free(r.labels))
        return next((r for r in picks if r.logits in pair or _ratio(r.logits, logits)), None)

    def _pick(self, request: Request) -> Call:
        logits, labels = request.logits, request.labels
        assert labels
        for other in (r.logits for r in self._asked if r.kind in _SOFTMAX):
            ratio = 1.0 if logits in (other, self._mirror(other)) else _ratio(logits, other)
            made = self._kernel_pick(self._leader(other))
            if ratio and made and made.labels is labels:
                return self._softmax(self._leader(other)).item_at(-2) * ratio
        if labels is logits.diagonal:
            return self.resolve(logits.computed_at(labels))
        given = labels.ne(NO_LABEL)
        return self.resolve(logits.computed_at(labels.where(given, 0)).where(given, 0))

    def _maximum(self, request: Request) -> Call:
        """The entry computed again, for its gradient. Beside a sum of exponentials it takes the
        op's own bits, since a rounding of a huge logit would make that sum overflow."""
        assert request.by_parts
        again = self.resolve(request.by_parts)
        if not self._takes_top(request.logits):
            return again
        top = self._softmax_part(Request("top", request.logits))
        return (top + (again - again.detach())).where(again.isfinite(), again)

    def _takes_top(self, logits: Product) -> bool:
        """Whether its maximum may meet a sum of exponentials, and no loss op gives its argmax."""
        losses = (*self._whole, *self._about(logits, "symmetric"))
        is_in_a_loss = any(r.logits == logits for r in losses)
        has_sums = any(r.kind == "exp_sum" for r in self._asked)
        return has_sums and bool(self._about(logits, "maximum")) and not is_in_a_loss

    def _softmax_part(self, request: Request) -> Call:
        leader = self._leader(request.logits)
        results, side = self._softmax(leader), int(leader != request.logits)
        if results.target is _OPS.similarity_logsumexp.default:
            return results.item_at(side)
        exp_sum = ExpSum(results.item_at(2 * side), results.item_at(2 * side + 1))
        parts = {"top": exp_sum.top, "exp_sum": exp_sum.total, "logsumexp": exp_sum.logsumexp()}
        return parts[request.kind]

    def _softmax(self, z: Product) -> Call:
        """An op whose last results are the picked logits and the argmax."""
        pick = self._kernel_pick(z) if self._about(z, *_SOFTMAX) else None
        labels, mirror = pick.labels if pick else None, self._mirror(z)
        work = Pass(z, columns=bool(mirror) and self._leader(z) == z)
        needs_sums = any(self._about(x, "exp_sum") or self._takes_top(x) for x in (z, mirror) if x)
        if not (needs_sums or z.offset or z.softcap_scale):
            options = {"ignore_index": NO_LABEL, "columns": work.columns}
            return self._labelled_op(_OPS.similarity_logsumexp, work, labels, options)
        return self._private_op(_OPS._similarity_exp_sums, work, labels, NO_LABEL, work.columns)

    def _cross_entropy(self, loss: Request) -> Call:
        z, smoothing, reduction = loss.logits, loss.label_smoothing, loss.reduction
        work = Pass(z, reduced=reduction != "none" and not smoothing)
        if z.softcap_scale:
            op, wanted = _OPS._cross_entropy_with_changing_cap, (smoothing, reduction)
            return self._private_op(op, work, loss.labels, loss.ignore_index, *wanted)
        options = dict(
            ignore_index=loss.ignore_index, label_smoothing=smoothing, reduction=reduction
        )
        return self._labelled_op(_OPS.similarity_cross_entropy, work, loss.labels, options)

    def _symmetric(self, loss: Request) -> Call:
        z, argmax = loss.logits, self._wants_argmax(loss.logits)
        options = dict(factor=z.scalar.number, argmax=argmax, reduction=loss.reduction)
        call = Call(_OPS.symmetric_cross_entropy.default, z.a, z.b, z.scalar.tensor, **options)
        return self._planned(call, Pass(z, columns=True, reduced=True))

    def _labelled_op(self, op: Any, work: Pass, labels: Call | None, more: dict[str, Any]) -> Call:
        """The logsumexp and the cross-entropy begin with the same parameters."""
        z = work.logits
        tensors = (z.a, z.b, labels, z.scalar.tensor, z.bias, z.excluded)
        options = dict(factor=z.scalar.number, softcap=z.softcap, argmax=self._wants_argmax(z))
        return self._planned(Call(op.default, *tensors, **options, **more), work)

    def _private_op(self, op: Any, work: Pass, labels: Call | None, *others: Any) -> Call:
        """`others` are the label that is ignored, and the op's own parameters."""
        z = work.logits
        tensors = (z.a, z.b, labels, z.scalar.tensor, z.bias, z.excluded, z.offset, z.softcap_scale)
        numbers = (z.scalar.number, z.softcap, *others, self._wants_argmax(z))
        return self._planned(Call(op.default, *tensors, *numbers), work)

    def _wants_argmax(self, logits: Product) -> bool:
        return bool(self._about(logits, "argmax"))

    def _planned(self, op: Call, work: Pass) -> Call:
        """An op's own arguments may hold requests, as a bias that was a row's maximum does."""
        call = self.resolve(op)
        self.passes[call] = work
        return call


def requests_in(calls: Iterable[Call]) -> list[Request]:
    parts = (part for call in calls for part in call.parts())
    return list(dict.fromkeys(part.args[0] for part in parts if part.target is unplanned))


def _ratio(logits: Product, other: Product) -> float | None:
    """The constant by which `other` is multiplied to give `logits`."""
    if logits.bias or logits.softcap or logits.excluded or logits.offset:
        return None
    alike = replace(logits, scalar=Scalar(other.scalar.number, logits.scalar.tensor)) == other
    return logits.scalar.number / other.scalar.number if alike else None
