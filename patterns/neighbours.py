"""The fusion that is lost around a custom op, since Inductor cannot fuse across one."""

from collections.abc import Collection, Iterable, Iterator

from fused_backend._report import format_bytes
from fused_backend.graph.fates import PRODUCTS
from fused_backend.graph.trace import Trace, Value
from fused_backend.graph.values import fill_of
from fused_backend.graph.views import is_rearrangement
from fused_backend.graph.work import Cost, Estimate, KernelWork, Work

# Ops that Inductor leaves to a library, so that their operands and results are in memory anyway.
_LIBRARY_CALLS = (*PRODUCTS, "convolution", "_grouped_mm", "_cdist_forward", "sort", "topk")

# Storing a tensor is negligible if it is smaller than this, and also smaller than a sixteenth of
# the bytes that its op reads and writes.
_LARGE_BYTES = 2**22
# From this many pairs on, a `cdist` counts as slow. It is a library call that takes over a
# nanosecond per pair, however short the rows are.
FEWEST_CDIST_PAIRS = 2**17


def is_whole_graph(trace: Trace, covers: Collection[Value]) -> bool:
    """Whether only views would remain beside the op, so that the graph runs without Inductor."""
    return all(
        value in covers or value.step.node.op == "placeholder" or _is_view(value)
        for value in trace.values
    )


def fusable_producer(operands: Iterable[Value]) -> Value | None:
    """An operand that Inductor would compute on the fly, but that our op needs in memory."""
    for operand in operands:
        while _is_view(operand):
            operand = operand.args[0]
        if _is_generated(operand) and not operand.escapes_at and fill_of(operand) is None:
            return operand
    return None


def fusable_consumer(result: Value) -> Value | None:
    """A user that Inductor would compute in the same kernel, without storing `result`."""
    return next((user for user in _users_beyond_views(result) if _is_generated(user)), None)


def streaming_cost(
    trace: Trace, covers: Collection[Value], operands: Collection[Value], result: Value
) -> Cost:
    """The cost of an op whose work Inductor also does in a single pass over memory."""
    if is_whole_graph(trace, covers):
        return None
    one_pass = [KernelWork(sum(value.bytes_hint for value in (*operands, result)))]
    estimate = Estimate(Work(one_pass, calls=1), Work(one_pass))
    return extra_tensor(covers, operands, result) or estimate


def extra_tensor(
    covers: Collection[Value], operands: Collection[Value], result: Value
) -> str | None:
    """The reason to decline, if the op would store a large tensor that Inductor does not."""
    large = min(_LARGE_BYTES, sum(value.bytes_hint for value in (*operands, result)) / 16)
    neighbour = fusable_producer(value for value in operands if value.bytes_hint >= large)
    if neighbour is None and result.bytes_hint >= large:
        neighbour = fusable_consumer(result)
    return fuses_with(neighbour) or _overwrites(covers, operands, result)


def fuses_with(neighbour: Value | None) -> str | None:
    return None if neighbour is None else f"Inductor fuses it with {neighbour.origin}"


def _overwrites(covers: Collection[Value], operands: Iterable[Value], result: Value) -> str | None:
    """The reason to decline, if Inductor would save memory by reusing an operand's buffer.

    It writes a result over an operand of the same size that nothing needs afterwards.
    """
    for operand in operands:
        fits = (operand.numel_hint, operand.dtype) == (result.numel_hint, result.dtype)
        storage = operand.storage
        is_own = storage.local and not storage.exposed and operand.fills_storage
        matters = result.bytes_hint >= _LARGE_BYTES and not result.requires_grad
        if fits and is_own and matters and not operand.use_outside(covers):
            size = format_bytes(result.bytes_hint)
            return f"Inductor writes its result over an input, and so takes {size} less memory"
    return None


def stored_for(matrix: Value) -> str:
    """The text of `Match.remainder` where later ops read the op's result for all pairs."""
    if not matrix.users:
        return ""
    user = next(_users_beyond_views(matrix), matrix.users[0])
    return f"all pairs are stored for {user.origin} ({format_bytes(matrix.bytes_hint)})"


def _is_view(value: Value) -> bool:
    return is_rearrangement(value) and value.name not in ("clone", "repeat", "diagonal_copy")


def _is_generated(value: Value) -> bool:
    """Whether Inductor generates the code for the value's op, instead of calling a library."""
    external = value.name in _LIBRARY_CALLS or "." in value.name or "attention" in value.name
    return bool(value.name) and not external


def _users_beyond_views(value: Value) -> Iterator[Value]:
    for user in value.users:
        yield from _users_beyond_views(user) if _is_view(user) else [user]
