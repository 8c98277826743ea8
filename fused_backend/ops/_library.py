"""Registration of ops in the `fused` namespace.

An op has two layers. Raw ops (private, named with a leading underscore) do one pass each, and have
a CPU reference and a `Pass` for the GPU. The public op is a composite that applies an
`autograd.Function` over them. An op that has no gradient is one raw op with a public name.
"""

import functools
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from fused_backend._torch import OpOverload, default_arguments, is_profiling
from fused_backend.build import Kernel
from fused_backend.ops._autograd import Parameters, Returned, refusing_lost_tangents
from fused_backend.ops._overwriting import overwriting
from fused_backend.ops._target import (
    assumed,
    assuming,
    convolution_allows_tf32,
    matmul_allows_tf32,
    possible_runs,
)
from fused_backend.ops.plan import Pass, listing
from fused_backend.ops.plan.listing import OpCall

Implementation = Callable[..., Any]


# The ops that Inductor's generated code may call without the dispatcher, on plain tensors. It calls
# `op.undispatched[device]`, or the result of `op.call_site(device)` if only the tensors' addresses
# change between calls.
UNDISPATCHED: list[OpOverload] = []

_library = torch.library.Library("fused", "DEF")
# For each active `collecting_kernels`: its kernels, and the calls that it has seen.
_collections: list[tuple[set[Kernel], set[Hashable]]] = []


def define_raw(
    schema: str, *, cpu: Implementation, cuda: Pass, is_public: bool = False
) -> OpOverload:
    """Registers an op with no gradient. `is_public` means that it is not inside a composite op."""
    op = _define(schema)
    has_defaults = "=" in schema  # generated code may pass such arguments by name
    cpu, launch, fake = (
        _with_defaults(op, x) if has_defaults else x
        for x in (_without_autocast(cpu), cuda.__call__, cuda.fake)
    )
    if is_public:
        _library.impl(op, torch.library.fallthrough_kernel, "Autograd")
        cpu = _noted(op, cpu)
    _library.impl(op, cpu, "CPU")
    _library.impl(op, launch, "CUDA")
    torch.library.register_fake(op, fake, lib=_library)

    def undispatched(own: Implementation) -> Implementation:
        """Calls `own` directly, except under the profiler, which sees only dispatched ops."""
        return op if has_defaults else lambda *args: (op if is_profiling() else own)(*args)

    def call_site(device: str) -> Implementation:
        return undispatched(cuda.call_site() if device == "cuda" else cpu)

    vars(op)["undispatched"] = {"cpu": undispatched(cpu), "cuda": undispatched(launch)}
    vars(op)["call_site"] = call_site
    UNDISPATCHED.append(op)
    return op


def define_gathered(
    schema: str,
    gather: Callable[..., tuple[Any, ...]],
    *,
    cpu: Implementation,
    results: Implementation,
    steps: Implementation,
    is_public: bool = False,
    may_overwrite: bool = False,
) -> OpOverload:
    """Like `define_raw`, for implementations that take structured arguments.

    `gather` turns the schema's flat arguments into those that `cpu`, `results` and `steps` take.
    `results` and `steps` are the two functions of a `Pass`. `may_overwrite` is for an op that runs
    in backward and returns a list. Its first result may then be written over its first argument, if
    that is contiguous or channels-last.
    """
    cuda = Pass(
        lambda *args: results(*gather(*args)),
        lambda plan, out, *args: steps(plan, out, *gather(*args)),
    )
    op = define_raw(schema, cpu=lambda *args: cpu(*gather(*args)), cuda=cuda, is_public=is_public)
    if may_overwrite:
        vars(op)["overwriting"] = overwriting(op, cuda)
    return op


def define_public(
    schema: str, composite: Implementation, needs_inductor: bool = False
) -> OpOverload:
    """Registers a composite of raw ops. Set `needs_inductor` if one of them `may_overwrite`."""
    op = _define(schema)
    vars(op)["needs_inductor"] = needs_inductor
    _library.impl(op, _noted(op, composite), "CompositeImplicitAutograd")
    return op


def public_op(composite: Callable[Parameters, Returned]) -> Callable[Parameters, Returned]:
    """A decorator for `define_public`, which takes the schema from the function's signature.

    The decorated function calls the registered op.
    """
    schema = torch.library.infer_schema(composite, mutates_args=(), op_name=composite.__name__)
    op = define_public(schema.replace("SymInt", "int"), composite)
    wrapper = functools.wraps(composite)(lambda *args, **kwargs: op(*args, **kwargs))
    return refusing_lost_tangents(wrapper)


@contextmanager
def collecting_kernels() -> Iterator[set[Kernel]]:
    """Yields a set that collects the kernels of the ops used inside the block.

    An op counts as used if it is inserted into a graph, or called, even on the CPU.
    """
    _collections.append((found := set[Kernel](), set()))
    try:
        yield found
    finally:
        _collections.pop()


def collect(call: OpCall) -> None:
    """Adds the call's kernels to the innermost active `collecting_kernels`, if there is one."""
    for kernels, seen in _collections[-1:]:
        key = call, assumed(), matmul_allows_tf32(), convolution_allows_tf32()
        if key not in seen:
            seen.add(key)
            kernels |= listing.kernels_of(call)


def is_fused_op(target: Any) -> bool:
    return isinstance(target, OpOverload) and target.namespace == "fused"


def _define(schema: str) -> OpOverload:
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    return getattr(torch.ops.fused, name).default


def _with_defaults(op: OpOverload, implementation: Implementation) -> Implementation:
    """Fills in the trailing arguments that the dispatcher omits when they have their defaults."""
    defaults = default_arguments(op)
    return lambda *args: implementation(*args, *defaults[len(args) :])


def _noted(op: OpOverload, implementation: Implementation) -> Implementation:
    def run(*args: Any, **kwargs: Any) -> Any:
        result = implementation(*args, **kwargs)
        if _collections and listing.current.get() is None:
            call = OpCall.of(op, args, kwargs)
            for possible in possible_runs():
                with assuming(*possible):
                    collect(call)
        return result

    return run


def _without_autocast(reference: Implementation) -> Implementation:
    """Runs a CPU reference with autocast off, so that its torch ops are not cast to 16 bits."""

    def run(*args: Any, **kwargs: Any) -> Any:
        with torch.autocast("cpu", enabled=False):
            return reference(*args, **kwargs)

    return run
