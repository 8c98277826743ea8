"""Batch norms in training, with the activation and the max pooling that follow them."""

from dataclasses import dataclass, field

from fused_backend._torch import size_hint
from fused_backend.graph.call import Call
from fused_backend.graph.sizes import Assumptions, product
from fused_backend.graph.trace import Trace, Value
from fused_backend.graph.values import plain_number
from fused_backend.ops._checks import FLOATS
from fused_backend.ops.conv.norm import Pooling
from fused_backend.ops.conv.norm_op import pools_with_a_kernel
from fused_backend.patterns.conv.stages import Stage, activation_after, runs_with


@dataclass(eq=False)
class TrainedNorm:
    value: Value
    after: Stage  # the activation, and the pooling
    assumed: Assumptions = field(default_factory=Assumptions)
    pooling: list[int] = field(default_factory=list)  # the fields of a `Pooling`

    @staticmethod
    def of(value: Value) -> "TrainedNorm":
        norm = TrainedNorm(value, activation_after(value))
        if (pool := norm.after.end.only_user) and norm._takes_pooling(pool):
            norm.after.extend(pool)
        return norm

    @property
    def input(self) -> Value:
        return self.value["input"]

    @property
    def covers(self) -> set[Value]:
        return {self.value, *self.after.covers, *_updates(self.value)}

    @property
    def is_only_reader(self) -> bool:
        return not self.input.use_outside(self.covers)

    def images(self) -> Call:
        """The input, with four dimensions."""
        images = Call.read_by(self.value, self.input)
        return (
            images.unsqueeze(2)
            if self.value.ndim == 3
            else images.flatten(2, -2)
            if self.value.ndim > 4
            else images
        )

    def arguments(self, statistics: Call) -> tuple[object, ...]:
        """The fields of a `Norm`."""
        vectors = (
            x and Call.read_by(self.value, x).float()
            for x in (self.value["weight"], self.value["bias"])
        )
        return (
            statistics,
            *vectors,
            float(plain_number(self.value["eps"]) or 0),
            self.after.activation,
        )

    def writes(self, statistics: Call) -> dict[Value, Call]:
        """The new running mean and running variance. The variance is the unbiased estimate."""
        momentum = plain_number(self.value["momentum"]) or 0
        count = product(size for dim, size in enumerate(self.value.shape) if dim != 1)
        variance = statistics.select(0, 1)
        found = statistics.select(0, 0), variance + variance / (count - 1)
        return {
            new: Call.of(new.args[0]).float() * (1 - momentum) + own * momentum
            for new, own in zip(_updates(self.value), found, strict=False)
        }

    def _takes_pooling(self, pool: Value) -> bool:
        if pool.name != "max_pool2d_with_indices" or pool.output or pool["ceil_mode"]:
            return False
        if self.value.ndim != 4 or not runs_with(pool, self.value):
            return False
        given = (
            pool["kernel_size"],
            pool["stride"] or pool["kernel_size"],
            pool["padding"],
            pool["dilation"],
        )
        pairs = [([x] * 2 if isinstance(x, int) else [*x] * 2)[:2] for x in given]
        *numbers, down, across = (self.assumed.pin(x) for pair in pairs for x in pair)
        if down == across == 1 and pools_with_a_kernel(Pooling.of(numbers)):
            self.pooling = numbers
        return bool(self.pooling)


def norm_obstacle(trace: Trace, value: Value) -> str | None:
    """Why the norm cannot be replaced, or None."""
    given = [value[x] for x in ("running_mean", "running_var", "input", "weight", "bias")]
    if other := next((x.dtype for x in given if x and x.dtype not in FLOATS), None):
        return f"the kernels do not compute in {other}"
    if any(x and x is not value["input"] and x.ndim != 1 for x in given):
        return "the norm's weight, bias or running statistics are not vectors"
    if 0 in map(size_hint, value.shape):
        return "the batch is empty"
    if None in (plain_number(value["momentum"]), plain_number(value["eps"])):
        return "the norm's momentum or eps changes between calls"
    running = [x for x in given[:2] if x]
    if running and not trace.is_whole:
        return "running statistics cannot be updated inside a checkpoint or another region"
    is_aliased = any(sum(y.storage is x.storage for y in given if y) > 1 for x in running)
    if len(running) == 1 or is_aliased or any(x.requires_grad or not x.holders for x in running):
        return "the running statistics must be two tensors of their own, without a gradient"
    return None


def _updates(norm: Value) -> list[Value]:
    """The values of the running mean and variance after the norm has updated them."""
    return [x for x in norm.step.makes if x.in_place]
