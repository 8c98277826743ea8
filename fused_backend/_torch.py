"""Torch's private APIs, apart from those in `_inductor.py` and `_downstream.py`.

Whatever imports Dynamo or Inductor does so when it is called: the ops alone need neither. What a
running op needs is looked up on import, so that it is missed while a graph can still fall back.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, fx
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._prims_common import suggest_memory_format
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, maybe_get_fake_mode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_any, tree_leaves, tree_map_only

__all__ = [
    "FakeTensor",
    "FakeTensorMode",
    "HigherOrderOperator",
    "OpOverload",
    "OpOverloadPacket",
    "TorchDispatchMode",
    "maybe_get_fake_mode",
    "return_and_correct_aliasing",
    "suggest_memory_format",
    "tree_any",
    "tree_leaves",
    "tree_map_only",
]

# The function with which Dynamo's graphs switch the grad mode.
set_grad_enabled = torch._C._set_grad_enabled

is_wrapped_by_transform: Callable[[Tensor], bool] = torch._C._functorch.is_functorch_wrapped_tensor

without_subclass_overrides = torch._C.DisableTorchFunctionSubclass
without_dispatch_modes = torch.utils._python_dispatch._disable_current_modes

# Of the backward pass that is running: whether it has `retain_graph`, and a number of its own.
backward_keeps_graph: Callable[[], bool] = torch._C._autograd._get_current_graph_task_keep_graph
backward_pass_identity: Callable[[], int] = torch._C._current_graph_task_id

# Absent from CPU-only builds. Each takes a tenth of the time of its public counterpart.
current_stream_handle: Callable[[int], int] = getattr(
    torch._C,
    "_cuda_getCurrentRawStream",
    lambda index: torch.cuda.current_stream(index).cuda_stream,
)
current_device_index: Callable[[], int] = getattr(
    torch._C, "_cuda_getDevice", torch.cuda.current_device
)

_guards: Any = torch._C._dynamo.guards
# Takes a shape, strides and a dtype. It allocates on the current GPU, in a third of the usual time.
empty_strided_cuda: Callable[..., Tensor] = _guards._empty_strided_cuda
# `as_strided` without autograd. Its offset counts from the tensor's first element.
reinterpret: Callable[..., Tensor] = _guards._reinterpret_tensor
_check_value = torch._check_value
keep_gpu_busy: Callable[[int], None] = torch.cuda._sleep  # for that many cycles


def is_profiling() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


is_profiling()  # a variable, which cannot be looked up once and for all


# What a size that depends on data is taken to be, where only speed is at stake.
_UNKNOWN_SIZE = 4096
_LONGEST_LITERAL = 2**16


def size_hint(size: int | torch.SymInt) -> int:
    """The value that a size has in the call being compiled. Adds no guard."""
    if not isinstance(size, torch.SymInt):
        return size
    hint = size.node.hint
    return _UNKNOWN_SIZE if hint is None else int(hint)


def depends_on_data(size: int | torch.SymInt) -> bool:
    return isinstance(size, torch.SymInt) and size.node.hint is None


def largest_size(size: int | torch.SymInt) -> int:
    """`size_hint`, or for a size that depends on data its upper bound, if it has one."""
    if not depends_on_data(size):
        return size_hint(size)
    node: Any = size.node  # type: ignore[union-attr]
    bound = node.shape_env.bound_sympy(node.expr).upper
    return int(bound) if bound < 2**40 else size_hint(size)


def example_value(number: torch.SymInt | torch.SymFloat | torch.SymBool) -> Any:
    """`size_hint` of any symbolic number. Sizes that are known to be equal get equal values."""
    node: Any = number.node
    if node.hint is not None:
        return node.pytype(node.hint)
    unknown = [x for x in node.expr.free_symbols if node.shape_env.is_unbacked_symint(x)]
    known = node.expr.subs(dict.fromkeys(unknown, _UNKNOWN_SIZE))
    if isinstance(number, torch.SymInt):
        known = known.xreplace(node.shape_env.backed_var_to_val)
        return int(known) if known.is_number else _UNKNOWN_SIZE
    return node.pytype(1)


def holds_now(condition: bool | torch.SymBool) -> bool:
    """Whether a condition is true in the call being compiled. Adds no guard."""
    return bool(condition.node.hint) if isinstance(condition, torch.SymBool) else condition


def symbol_identity(number: torch.SymInt | torch.SymFloat) -> tuple[int, Any]:
    """A hashable key that equal symbolic numbers of one graph share."""
    return id(number.node.shape_env), number.node.expr


def check_value(holds: bool | torch.SymBool, message: Callable[[], str]) -> None:
    """Raises ValueError unless `holds`. One that depends on data is checked when the graph runs."""
    if holds is not True:
        _check_value(holds, message)


def symbolic_expression(number: torch.SymInt | torch.SymFloat) -> Any:
    """The sympy expression behind a symbolic number."""
    return number.node.expr


def op_name(op: OpOverload) -> str:
    """`add` for `aten.add.Tensor`."""
    return str(op._opname)


def functional_twin(op: OpOverload) -> OpOverload | None:
    """`aten.add.Tensor` for `aten.add_.Tensor`."""
    packet = getattr(torch.ops.aten, op_name(op).removesuffix("_"), None)
    return getattr(packet, op._overloadname, None) if op_name(op).endswith("_") else None


def named_arguments(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Every argument of a call by its name in the schema, defaults included."""
    parameters = op._schema.arguments
    defaults = {parameter.name: parameter.default_value for parameter in parameters}
    return defaults | {p.name: arg for p, arg in zip(parameters, args, strict=False)} | kwargs


class IgnoringAnomalies(TorchDispatchMode):
    """Tells anomaly detection, which is set for all threads at once, that no gradient has a NaN."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten._is_any_true.default:
            return torch.zeros((), dtype=torch.bool, device="cpu")
        return op(*args, **kwargs or {})


def default_arguments(op: OpOverload) -> list[Any]:
    """None for a parameter that has no default."""
    return [parameter.default_value for parameter in op._schema.arguments]


def written_parameters(op: OpOverload) -> list[str]:
    return [p.name for p in op._schema.arguments if p.alias_info and p.alias_info.is_write]


def literal_of(tensor: Tensor) -> Any:
    """`tolist()` of a tensor that the program spelled out, even under a fake mode, or None."""
    from torch._subclasses.fake_tensor import unset_fake_temporarily

    real: Any = getattr(tensor, "constant", tensor)
    is_short = real is not None and 0 < real.numel() <= _LONGEST_LITERAL
    if not is_short or real.is_meta or real.is_complex():
        return None
    with unset_fake_temporarily():
        return real.tolist()


def storage_identity(tensor: Tensor) -> int:
    """Equal for tensors that share memory, fake ones too, for as long as they live."""
    return int(tensor.untyped_storage()._cdata)


@contextmanager
def analysing(mode: FakeTensorMode) -> Iterator[None]:
    """Runs ops on fake tensors as Dynamo does, and leaves no guard or symbol behind."""
    from torch._dispatch.python import enable_python_dispatcher

    with ExitStack() as stack:
        if mode.shape_env is not None:
            stack.enter_context(mode.shape_env.suppress_guards())
            stack.enter_context(mode.shape_env.ignore_fresh_unbacked_symbols())
        stack.enter_context(enable_python_dispatcher())
        stack.enter_context(mode)
        yield


def is_checkpointed_selectively(region: fx.GraphModule) -> bool:
    return "_checkpoint_context_fn" in region.meta


def with_cache_salt(options: dict[str, Any], salt: str) -> dict[str, Any]:
    """Inductor's `options`, such that torch's compile caches also key on `salt`."""
    from torch._inductor import config

    key = "unsafe_marked_cacheable_functions"
    return options | {key: {**options.get(key, getattr(config, key)), "fused_backend": salt}}


def is_inductor_deterministic() -> bool:
    from torch._inductor import config

    return bool(config.deterministic)


def graph_break(module: fx.GraphModule) -> tuple[str, str, int] | None:
    """Why Dynamo ended this graph early, and at which file and line."""
    ending = getattr(module, "compile_subgraph_reason", None)
    if ending is None or not ending.graph_break or not ending.user_stack:
        return None
    return str(ending.reason), ending.user_stack[-1].filename, ending.user_stack[-1].lineno


def uncompiled(fn: Callable[..., Any]) -> Callable[..., Any]:
    """The module inside a compiled one. torch.compile unwraps a compiled function by itself."""
    return getattr(fn, "_orig_mod", fn)


def unlimited_recompiles() -> AbstractContextManager[Any]:
    from torch._dynamo import config

    return config.patch(recompile_limit=2**20, accumulated_recompile_limit=2**20)


def overriding_aten() -> AbstractContextManager[torch.library.Library]:
    """A library of kernels for ATen's ops, which are taken back at the end."""
    return torch.library._scoped_library("aten", "IMPL")


def has_autocast_rule(op: OpOverload, device_type: str) -> bool:
    key = f"Autocast{device_type.upper()}"
    is_dispatched = torch._C._dispatch_has_kernel(op.name())  # some overloads are TorchScript's
    return is_dispatched and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


def has_saved_tensor_hooks() -> bool:
    """Also while Dynamo compiles, and holds them back."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def new_wrapper(
    kind: type[Tensor],
    shape: Sequence[int],
    strides: Sequence[int],
    offset: int,
    dtype: torch.dtype,
    device: torch.device,
) -> Any:
    """A subclass's tensor with no memory. C++ code that asks for its address gets an error."""
    wrapper = Tensor._make_wrapper_subclass(
        kind, shape, strides, offset, dtype=dtype, device=device
    )
    torch._C._set_throw_on_mutable_data_ptr(wrapper)
    return wrapper


def inline_but_never_compile(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo traces it as a part of a compiled function, and never as a function of its own."""
    from torch._dynamo.eval_frame import skip_code

    skip_code(function.__code__)
    return function


def is_in_compiler() -> bool:
    """Whether this thread is compiling a frame, in Dynamo or behind it."""
    return torch._guards.CompileContext.try_get() is not None


def is_tracing_between_nodes() -> bool:
    """While AOTAutograd traces: whether an op is its own, and not one of the program's graph."""
    return "stack_trace" not in fx.traceback.get_current_meta()


def guard_attribute(owner: object, name: str) -> None:
    """Has Dynamo compile the current frame again once this flag has changed."""
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import AttrSource, GlobalSource
    from torch._dynamo.symbolic_convert import InstructionTranslator

    known_as = InstructionTranslator.current_tx().output.install_global_by_id("__fused", owner)
    install_guard(AttrSource(GlobalSource(known_as), name).make_guard(GuardBuilder.CONSTANT_MATCH))


def users_in_whole_graph(module: fx.GraphModule) -> dict[str, list[str]]:
    """If DDP has cut `module` out of Dynamo's graph: the names of each node's users there."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    if "DDPOptimizer" not in (graph_break(module) or ("",))[0]:
        return {}
    nodes = InstructionTranslator.current_tx().output.graph.nodes
    return {node.name: [x.name for x in node.users if x.op != "output"] for node in nodes}


def fix_sizes(*tensors: torch.Tensor) -> None:
    """Dynamo takes their sizes for constants. `mark_static` would flatten a subclass for that."""
    for tensor in tensors:
        tensor._dynamo_static_indices = set(range(tensor.ndim))  # type: ignore[attr-defined]
