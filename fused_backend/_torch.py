"""torch's private APIs, apart from those in `_inductor.py` and `_downstream.py`.

Dynamo and Inductor are imported inside functions, because the ops alone need neither. The APIs that
an op needs at run time are looked up on import. If a torch release removes one, that fails during
compilation, when the graph can still fall back to Inductor.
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

is_in_transform: Callable[[], bool] = torch._C._are_functorch_transforms_active
without_subclass_overrides = torch._C.DisableTorchFunctionSubclass
without_dispatch_modes = torch.utils._python_dispatch._disable_current_modes

# These return whether the running backward pass has `retain_graph`, and its unique id.
backward_keeps_graph: Callable[[], bool] = torch._C._autograd._get_current_graph_task_keep_graph
backward_pass_identity: Callable[[], int] = torch._C._current_graph_task_id

# Each private function takes a tenth of the time of its public counterpart. CPU-only builds lack
# them, and get the public ones.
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


def is_in_forward_mode() -> bool:
    """Whether tensors may carry tangents, as under `torch.func.jvp`."""
    return torch.autograd.forward_ad._current_level >= 0


# These flags are read anew in each call, so check on import that they exist.
is_profiling()
is_in_forward_mode()


# The value assumed for a data-dependent size, in decisions that affect only speed.
_UNKNOWN_SIZE = 4096
# The most elements that a constant tensor may have for `literal_of` to read it.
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
    """Like `size_hint`, but returns the upper bound of a data-dependent size, if it has one."""
    if not depends_on_data(size):
        return size_hint(size)
    node: Any = size.node  # type: ignore[union-attr]
    bound = node.shape_env.bound_sympy(node.expr).upper
    return int(bound) if bound < 2**40 else size_hint(size)


def example_value(number: torch.SymInt | torch.SymFloat | torch.SymBool) -> Any:
    """Like `size_hint`, for any symbolic number. Sizes known to be equal get equal values."""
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
    """Raises ValueError unless `holds`. A data-dependent condition is checked at run time."""
    if holds is not True:
        _check_value(holds, message)


def symbolic_expression(number: torch.SymInt | torch.SymFloat) -> Any:
    """The sympy expression behind a symbolic number."""
    return number.node.expr


def op_name(op: OpOverload) -> str:
    """`add` for `aten.add.Tensor`."""
    return str(op._opname)


def decomposed(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    """Calls the ops that a composite op is made of. Gives `NotImplemented` for any other op."""
    composite = torch._C.DispatchKey.CompositeImplicitAutograd
    if not torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), composite):
        return NotImplemented
    return op._op_dk(composite, *args, **kwargs)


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
    """Makes autograd's anomaly detection find no NaN in any gradient.

    Anomaly detection is a process-wide setting, so a new thread does not escape it.
    """

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten._is_any_true.default:
            return torch.zeros((), dtype=torch.bool, device="cpu")
        return op(*args, **kwargs or {})


def default_arguments(op: OpOverload) -> list[Any]:
    """Returns the default of each of the op's parameters, or None where it has none."""
    return [parameter.default_value for parameter in op._schema.arguments]


def written_parameters(op: OpOverload) -> list[str]:
    return [p.name for p in op._schema.arguments if p.alias_info and p.alias_info.is_write]


def literal_of(tensor: Tensor) -> Any:
    """Returns `tolist()` of a constant such as `torch.tensor([0.5])`, even under a fake mode.

    Returns None if the contents are unknown or too long, or the tensor is empty or complex.
    """
    from torch._subclasses.fake_tensor import unset_fake_temporarily

    real: Any = getattr(tensor, "constant", tensor)
    is_short = real is not None and 0 < real.numel() <= _LONGEST_LITERAL
    if not is_short or real.is_meta or real.is_complex():
        return None
    with unset_fake_temporarily():
        return real.tolist()


def shares_storage(tensor: Tensor) -> bool:
    """Whether any other tensor lies in the same storage."""
    storage = tensor.untyped_storage()  # This object is the second user.
    return torch._C._storage_Use_Count(storage._cdata) > 2


def storage_identity(tensor: Tensor) -> int:
    """Returns an id that is equal for live tensors, real or fake, that share a storage."""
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
    """Extends Inductor's `options` so that torch's compile caches also key on `salt`."""
    from torch._inductor import config

    key = "unsafe_marked_cacheable_functions"
    return options | {key: {**options.get(key, getattr(config, key)), "fused_backend": salt}}


def is_inductor_deterministic() -> bool:
    from torch._inductor import config

    return bool(config.deterministic)


def graph_break(module: fx.GraphModule) -> tuple[str, str, int] | None:
    """Returns the reason, file and line of the graph break that ended this graph, if one did."""
    ending = getattr(module, "compile_subgraph_reason", None)
    if ending is None or not ending.graph_break or not ending.user_stack:
        return None
    return str(ending.reason), ending.user_stack[-1].filename, ending.user_stack[-1].lineno


def uncompiled(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Returns the module inside a compiled one. torch.compile itself unwraps compiled functions."""
    return getattr(fn, "_orig_mod", fn)


def unlimited_recompiles() -> AbstractContextManager[Any]:
    from torch._dynamo import config

    return config.patch(recompile_limit=2**20, accumulated_recompile_limit=2**20)


def overriding_aten() -> AbstractContextManager[torch.library.Library]:
    """Opens a library for overriding ATen's kernels. The overrides are removed on exit."""
    return torch.library._scoped_library("aten", "IMPL")


def has_autocast_rule(op: OpOverload, device_type: str) -> bool:
    key = f"Autocast{device_type.upper()}"
    is_dispatched = torch._C._dispatch_has_kernel(op.name())  # some overloads are TorchScript's
    return is_dispatched and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


def has_saved_tensor_hooks() -> bool:
    """Whether saved-tensor hooks are set, even if Dynamo has suspended them while it compiles."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def new_wrapper(
    kind: type[Tensor],
    shape: Sequence[int],
    strides: Sequence[int],
    offset: int,
    dtype: torch.dtype,
    device: torch.device,
) -> Any:
    """Makes a tensor of subclass `kind` with no memory. Taking its address in C++ raises."""
    wrapper = Tensor._make_wrapper_subclass(
        kind, shape, strides, offset, dtype=dtype, device=device
    )
    torch._C._set_throw_on_mutable_data_ptr(wrapper)
    return wrapper


def inline_but_never_compile(function: Callable[..., Any]) -> Callable[..., Any]:
    """Lets Dynamo inline the function into a caller, but never compile it as its own frame."""
    from torch._dynamo.eval_frame import skip_code

    skip_code(function.__code__)
    return function


def is_in_compiler() -> bool:
    """Whether this thread is compiling a frame, in Dynamo or in a backend that Dynamo called."""
    return torch._guards.CompileContext.try_get() is not None


def is_tracing_between_nodes() -> bool:
    """During AOTAutograd's tracing: whether the current op is its own, not one of the graph's."""
    return "stack_trace" not in fx.traceback.get_current_meta()


def guard_attribute(owner: object, name: str) -> None:
    """Adds a Dynamo guard on `owner.name`, so that the current frame recompiles if it changes."""
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import AttrSource, GlobalSource
    from torch._dynamo.symbolic_convert import InstructionTranslator

    known_as = InstructionTranslator.current_tx().output.install_global_by_id("__fused", owner)
    install_guard(AttrSource(GlobalSource(known_as), name).make_guard(GuardBuilder.CONSTANT_MATCH))


def users_in_whole_graph(module: fx.GraphModule) -> dict[str, list[str]]:
    """Maps each node's name to its users' names in Dynamo's graph, as it was before DDP split it.

    The result is empty unless `module` is a part of such a split graph.
    """
    from torch._dynamo.symbolic_convert import InstructionTranslator

    if "DDPOptimizer" not in (graph_break(module) or ("",))[0]:
        return {}
    nodes = InstructionTranslator.current_tx().output.graph.nodes
    return {node.name: [x.name for x in node.users if x.op != "output"] for node in nodes}


def fix_sizes(*tensors: torch.Tensor) -> None:
    """Makes Dynamo treat the tensors' sizes as static.

    `mark_static` does the same, but it would flatten a subclass to do so.
    """
    for tensor in tensors:
        tensor._dynamo_static_indices = set(range(tensor.ndim))  # type: ignore[attr-defined]
