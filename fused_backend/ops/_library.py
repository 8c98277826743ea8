"""Registration of ops in the `fused` namespace.

An op has two layers. Raw ops (private, named with a leading underscore) do one pass each, and have
a CPU reference, a CUDA launch and a fake. The public op is a composite that applies an
`autograd.Function` over them. An op that has no gradient is one raw op with a public name.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from fused_backend._torch import OpOverload, check_value, is_profiling
from fused_backend.build import Kernel
from fused_backend.ops._launch import assuming, possible_runs

Implementation = Callable[..., Any]
KernelList = Callable[..., Iterable[Kernel]]
Preparation = Callable[..., Implementation | None]

FLOATS = (torch.float32, torch.float16, torch.bfloat16)

# The ops that have an attribute `undispatched`, which generated code may call with plain tensors.
UNDISPATCHED: list[OpOverload] = []

_library = torch.library.Library("fused", "DEF")
_kernels: dict[OpOverload, KernelList] = {}
_shortcuts: dict[OpOverload, Preparation] = {}
_collections: list[set[Kernel]] = []


def define_raw(
    schema: str,
    *,
    cpu: Implementation,
    cuda: Implementation,
    fake: Implementation,
    kernels: KernelList | None = None,
) -> OpOverload:
    """An op with no gradient. One that is also public lists its `kernels`."""
    op = _define(schema, kernels)
    if kernels is not None:
        _library.impl(op, torch.library.fallthrough_kernel, "Autograd")
    _library.impl(op, cpu := _noted(op, _without_autocast(cpu)), "CPU")
    _library.impl(op, cuda, "CUDA")
    torch.library.register_fake(op, fake, lib=_library)
    has_defaults = "=" in schema  # which only the dispatcher knows
    vars(op)["undispatched"] = {
        "cpu": op if has_defaults else _unless_profiled(op, cpu),
        "cuda": op if has_defaults else _unless_profiled(op, cuda),
    }
    UNDISPATCHED.append(op)
    return op


def define_public(schema: str, composite: Implementation, *, kernels: KernelList) -> OpOverload:
    """An op made of raw ops. `kernels` takes its arguments, and lists what both passes launch."""
    op = _define(schema, kernels)
    _library.impl(op, _noted(op, composite), "CompositeImplicitAutograd")
    return op


def define_shortcut(op: OpOverload, prepare: Preparation) -> None:
    """Lets a graph with fixed shapes and no gradient pass the dispatcher and the checks by.

    `prepare` takes the op's arguments, real or fake. It gives a function of the tensors among them
    that does what the op does for tensors of just those shapes, strides and dtypes, or None.
    """
    _shortcuts[op] = prepare


def shortcut_of(
    op: OpOverload, args: Iterable[Any], kwargs: dict[str, Any]
) -> Implementation | None:
    return _shortcuts[op](*args, **kwargs) if op in _shortcuts else None


def kernels_of(op: OpOverload, args: Iterable[Any], kwargs: dict[str, Any]) -> list[Kernel]:
    """What a call would launch, given real or fake arguments. None for an op of torch's own."""
    kernels = list(_kernels[op](*args, **kwargs)) if op in _kernels else []
    if _collections:
        _collections[-1].update(kernels)
    return kernels


@contextmanager
def collecting_kernels() -> Iterator[set[Kernel]]:
    """The kernels of the ops that are meanwhile put into a graph, or called on any device."""
    _collections.append(found := set[Kernel]())
    try:
        yield found
    finally:
        _collections.pop()


def needs_grad(*tensors: torch.Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def first_order_only(backward: Implementation) -> Implementation:
    """For `Function.backward`: differentiating its results is an error, as under Inductor.

    torch's `once_differentiable` lets that pass, as zero, unless the upstream gradient has a graph.
    The error is reached through the saved tensors, so save every input or else one of the outputs.
    """

    def run(ctx: Any, *grads: Any) -> Any:
        if not torch.is_grad_enabled():
            return backward(ctx, *grads)
        with torch.no_grad():
            results = backward(ctx, *grads)
        links = [torch.empty(0, requires_grad=True), *grads, *ctx.saved_tensors]
        return tuple(x if x is None else _NoSecondOrder.apply(x, *links) for x in results)

    return run


class _NoSecondOrder(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradient: torch.Tensor, *links: torch.Tensor | None) -> torch.Tensor:
        return gradient.view_as(gradient)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> None:
        raise RuntimeError("the fused ops do not support double backward")


def arithmetic_dtype(*dtypes: torch.dtype) -> torch.dtype:
    """What sums and references are computed in."""
    return torch.float64 if torch.float64 in dtypes else torch.float32


def check_floats(op: str, dtype: torch.dtype | None, **tensors: torch.Tensor) -> None:
    """The tensors share a device. They and the result's `dtype` are floats that have a kernel."""
    check_devices(op, **tensors)
    on_cpu = next(iter(tensors.values())).is_cpu  # the references also take float64
    for name, given in (("dtype", dtype), *((name, t.dtype) for name, t in tensors.items())):
        if given and given not in FLOATS and not (given == torch.float64 and on_cpu):
            raise TypeError(f"{op}: {name} must be float32, float16 or bfloat16, not {given}")


def check_shape(name: str, tensor: torch.Tensor, shape: Sequence[int]) -> None:
    def message() -> str:
        return f"{name} must have shape {list(shape)}, not {list(tensor.shape)}"

    check_value(tensor.ndim == len(shape), message)
    for size, wanted in zip(tensor.shape, shape, strict=True):
        check_value(size == wanted, message)


def check_devices(op: str, **tensors: torch.Tensor) -> None:
    (first, device), *others = ((name, tensor.device) for name, tensor in tensors.items())
    for name, other in others:
        if other != device:
            raise ValueError(f"{op}: {name} is on {other}, but {first} is on {device}")


def _define(schema: str, kernels: KernelList | None) -> OpOverload:
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    op: OpOverload = getattr(torch.ops.fused, name).default
    if kernels is not None:
        _kernels[op] = kernels
    return op


def _noted(op: OpOverload, implementation: Implementation) -> Implementation:
    def run(*args: Any, **kwargs: Any) -> Any:
        result = implementation(*args, **kwargs)
        if _collections:
            for possible in possible_runs():
                with assuming(*possible):
                    kernels_of(op, args, kwargs)
        return result

    return run


def _unless_profiled(op: OpOverload, implementation: Implementation) -> Implementation:
    """A profile shows an op only if it goes through the dispatcher."""
    return lambda *args: (op if is_profiling() else implementation)(*args)


def _without_autocast(reference: Implementation) -> Implementation:
    """A reference is made of torch ops, which the caller's autocast must not narrow."""

    def run(*args: Any, **kwargs: Any) -> Any:
        with torch.autocast("cpu", enabled=False):
            return reference(*args, **kwargs)

    return run
