"""What a fused op costs around it. Inductor cannot fuse across one, and launches it from Python."""

from collections.abc import Collection, Iterable, Iterator

from fused_backend._report import format_bytes
from fused_backend.graph.fates import PRODUCTS
from fused_backend.graph.match import Trade
from fused_backend.graph.trace import Trace, Value
from fused_backend.graph.values import fill_of
from fused_backend.graph.views import is_rearrangement

# Ops that Inductor leaves to a library, so that their operands and results are in memory anyway.
_LIBRARY_CALLS = (*PRODUCTS, "convolution", "_grouped_mm", "sort", "topk")

# From here on, an H100 needs longer for the memory traffic than the host needs for an op's launch.
LAUNCH_BOUND_BYTES = 2**26
TOO_SMALL = "it is too small to pay for a launch of its own"

# Times over Inductor's: what "auto" accepts for much less memory, and what "memory" does for any.
_AS_FAST, _AFFORDABLE = 1.04, 1.35
_MUCH_MEMORY = 256e6  # bytes; it must also be a third of Inductor's


def is_whole_graph(trace: Trace, covers: Collection[Value]) -> bool:
    """Whether only views would remain beside the op, so that the graph runs without Inductor."""
    return all(
        value in covers or value.step.node.op == "placeholder" or _is_view(value)
        for value in trace.values
    )


def fusable_producer(operands: Iterable[Value]) -> Value | None:
    """An operand that Inductor would compute on the fly, and that an op needs in memory."""
    for operand in operands:
        while _is_view(operand):
            operand = operand.args[0]
        if _is_generated(operand) and not operand.kept_by and fill_of(operand) is None:
            return operand
    return None


def fusable_consumer(result: Value) -> Value | None:
    """A user that Inductor would compute in the same kernel, without storing `result`."""
    return next((user for user in _users_beyond_views(result) if _is_generated(user)), None)


def streaming_objection(
    trace: Trace, covers: Collection[Value], operands: Collection[Value], result: Value
) -> str | None:
    """For work that Inductor also does in one pass over memory."""
    if is_whole_graph(trace, covers):
        return None
    if sum(value.bytes_hint for value in (*operands, result)) < LAUNCH_BOUND_BYTES:
        return TOO_SMALL
    large = [value for value in operands if value.bytes_hint >= LAUNCH_BOUND_BYTES // 16]
    neighbour = fusable_producer(large)
    if neighbour is None and result.bytes_hint >= LAUNCH_BOUND_BYTES // 16:
        neighbour = fusable_consumer(result)
    return fuses_with(neighbour) or _overwrites(covers, operands, result)


def fuses_with(neighbour: Value | None) -> str | None:
    return None if neighbour is None else f"Inductor fuses it with {neighbour.origin}"


def _overwrites(covers: Collection[Value], operands: Iterable[Value], result: Value) -> str | None:
    """Inductor writes a result over an operand of its size that nothing needs afterwards."""
    for operand in operands:
        fits = (operand.numel_hint, operand.dtype) == (result.numel_hint, result.dtype)
        storage = operand.storage
        is_own = storage.local and not storage.exposed and storage.elements == operand.numel_hint
        if fits and is_own and not result.tracked and not operand.use_outside(covers):
            size = format_bytes(result.bytes_hint)
            return f"Inductor writes its result over an input, and so takes {size} less memory"
    return None


def stored_for(matrix: Value) -> str:
    """A match's remainder, where the graph goes on with the op's result for all pairs."""
    if not matrix.users:
        return ""
    user = next(_users_beyond_views(matrix), matrix.users[0])
    return f"all pairs are stored for {user.origin} ({format_bytes(matrix.bytes_hint)})"


def _is_view(value: Value) -> bool:
    return is_rearrangement(value) and value.name not in ("clone", "repeat", "diagonal_copy")


def _is_generated(value: Value) -> bool:
    """Whether Inductor writes the code for the value's op."""
    external = value.name in _LIBRARY_CALLS or "." in value.name or "attention" in value.name
    return bool(value.name) and not external


def _users_beyond_views(value: Value) -> Iterator[Value]:
    for user in value.users:
        yield from _users_beyond_views(user) if _is_view(user) else [user]


def objection_under(policy: str, objection: str | None, trade: Trade | None) -> str | None:
    """Why "auto" or "memory" leaves a match alone, once its memory is weighed against its time."""
    if trade is None:
        return objection
    saved = trade.inductor_bytes - trade.our_bytes
    if policy == "memory" and saved < 0:
        return f"it would take {format_bytes(-saved)} more memory than Inductor"
    if objection is None or saved <= 0:
        return objection
    is_as_fast = trade.slowdown is not None and trade.slowdown <= _AS_FAST
    if is_as_fast and saved >= max(_MUCH_MEMORY, trade.inductor_bytes / 3):
        return None
    is_affordable = trade.slowdown is None or trade.slowdown <= _AFFORDABLE
    if is_affordable and policy == "memory":
        return None
    cure = ', and fused.policy="memory" does so' if is_affordable else ""
    return f"{objection}; replacing it would save {format_bytes(saved)}{cure}"
