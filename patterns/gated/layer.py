"""A gate that directly follows its projections, which then need not be read back."""

from typing import NamedTuple

import torch

from fused_backend._torch import is_checkpointed_selectively, size_hint
from fused_backend.graph.call import Call
from fused_backend.graph.match import Match
from fused_backend.graph.sizes import describe, same, same_shape
from fused_backend.graph.trace import Trace, Value
from fused_backend.graph.values import is_cast
from fused_backend.graph.views import RESHAPES, Axis, Load
from fused_backend.graph.work import Estimate, KernelWork, Work
from fused_backend.ops._target import assumed, use_hopper
from fused_backend.ops.gated.projections import accepts
from fused_backend.patterns.gated.product import Gate
from fused_backend.patterns.neighbours import fusable_consumer
from fused_backend.patterns.policy import decide
from fused_backend.patterns.probe import card_of

# The product's bands of 256 rows must be mostly full: on an H100, 600 rows lose 13% to cuBLAS and
# the gate alone.
_FEWEST_ROWS = 2048
# With longer inputs, the pass that is saved is within the spread of the product's own time.
_LONGEST_INPUT = 3072


class _Projection(NamedTuple):
    x: Value
    weight: Call  # as F.linear takes it
    bias: Call | None
    covers: set[Value]


def layer_match(trace: Trace, gate: Gate) -> Match | None:
    """None unless the fused layer is what pays: the gate alone may still."""
    if gate.obstacle or gate.dim not in (None, gate.root.ndim - 1):
        return None
    found = [p for operand in gate.operands if (p := _projection(operand)) is not None]
    if len(found) != len(gate.operands) or not _is_same(found[0].x, found[-1].x):
        return None
    x, width = found[0].x, gate.root.shape[-1]
    covers = gate.covers.union(*(p.covers for p in found))
    if x.dtype != gate.root.dtype or any(v.use_outside(covers) for v in covers - {gate.root}):
        return None
    trained = gate.root.tracked
    if trained and not _trains_well(trace, gate, found):
        return None
    if not _pays(x, size_hint(width)):
        return None
    weights, biases = [p.weight for p in found], [p.bias for p in found]
    if gate.dim is not None:
        weights = [weights[0].narrow(0, start, width) for start in (0, width)]
        biases = [biases[0] and biases[0].narrow(0, start, width) for start in (0, width)]
    op = torch.ops.fused.gated_linear.default
    call = Call(op, Call.of(x), *weights, gate.formula, *biases, gate.constants)
    shapes = describe(x.shape, (2 * width, x.shape[1]))
    saved = 0 if trained else 2 * gate.root.bytes_hint
    return Match(
        gate.product,
        covers,
        shapes,
        {gate.root: call},
        saved_bytes=saved,
        remainder="both projections are stored for backward" if trained else "",
        assumptions=gate.assumptions,
    )


def _trains_well(trace: Trace, gate: Gate, found: list[_Projection]) -> bool:
    """Whether the gradient passes through both sides, and backward is no slower than Inductor's.

    Packed projections take one product there, where the op takes two. The backward of a pointwise
    user would share a kernel with the gate's. A checkpoint's policy may want the products saved.
    Its backward writes new gradients where Inductor overwrites the projections, which takes memory.
    """
    if trace.policy == "memory" or gate.dim is not None:
        return False
    if fusable_consumer(gate.root) or is_checkpointed_selectively(trace.module):
        return False
    return not gate.frozen and all(value.tracked for side in found for value in side.covers)


def _pays(x: Value, width: int) -> bool:
    rows, depth = map(size_hint, x.shape)
    if not (accepts(x.dtype, width, depth) and use_hopper(x.device) and depth <= _LONGEST_INPUT):
        return False
    # The projections are not read back, and that must save more than the op's call takes.
    saving = Estimate(Work(calls=1), Work([KernelWork(2 * rows * width * x.dtype.itemsize)]))
    return (rows >= _FEWEST_ROWS and not decide(saving, card_of(x.device))) or assumed().large_batch


def _projection(value: Value) -> _Projection | None:
    covers = {value}
    while value.name in RESHAPES and same_shape(value.shape[-1:], value.args[0].shape[-1:]):
        covers.add(value := value.args[0])
    if value.name == "mm":
        return _Projection(value["self"], _weight(value), None, covers)
    if value.name != "addmm" or (value["alpha"], value["beta"]) != (1, 1):
        return None
    if value["self"].ndim != 1 or not same(value["self"].shape[0], value.shape[1]):
        return None
    return _Projection(value["mat1"], _weight(value), Call.of(value["self"]), covers)


def _weight(product: Value) -> Call:
    load = Load.whole(product["mat2"]).resolved()
    is_whole = len(load.axes) == 2
    return load.arranged([Axis(1), Axis(0)]) if is_whole else Call.of(product["mat2"]).t()


def _is_same(a: Value, b: Value) -> bool:
    """Each projection makes its own flat view of the input, and under autocast its own cast."""
    while a is not b:
        copies = a.name in (*RESHAPES, "clone") or is_cast(a)
        is_alike = (a.name, a.dtype, a.tracked) == (b.name, b.dtype, b.tracked)
        if (
            not (copies and is_alike and same_shape(a.shape, b.shape))
            or a.step.modes != b.step.modes
        ):
            return False
        a, b = a.args[0], b.args[0]
    return True
