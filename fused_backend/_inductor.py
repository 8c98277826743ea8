"""Inductor's private APIs, which control how generated code calls an op and with which layouts."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._inductor import ir, lowering
from torch._inductor.codegen.custom_extern_kernel_codegen import (
    CUSTOM_EXTERN_KERNEL_CODEGEN,
    CustomCodegen,
)
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from fused_backend._torch import OpOverload, tree_any, tree_leaves
from fused_backend.ops._library import is_fused_op

Operand = Any  # a tensor in Inductor's IR


def call_undispatched(op: OpOverload) -> None:
    """Makes Inductor's code bypass the dispatcher for `op`, which saves a third of the CPU time."""

    def generate(node: Any, write_line: Callable[[str], None]) -> None:
        define, device = V.graph.wrapper_code.add_import_once, node.inputs[0].get_device().type
        # A process that loads this code from torch's precompile cache has not registered the ops.
        define("import fused_backend.ops")
        layouts = [(x.get_dtype(), x.get_size(), x.get_stride()) for x in node.inputs]
        overwrites = hasattr(op, "overwriting") and _is_last_use_of_first_argument(node)
        if overwrites:
            V.graph.never_reuse_buffers.add(node.inputs[0].get_name())  # it may hold the result
            node.python_kernel_name += ".overwriting"
        elif not _has_symbols((layouts, node.constant_args)):
            # Inductor shares one Python module between graphs whose code is equal, and a call site
            # serves only one set of layouts. The generated comment makes the code differ.
            define(f"{node.get_name()}_op = torch.ops.{op}.call_site({device!r})  # {layouts}")
            node.python_kernel_name = f"{node.get_name()}_op"
        else:
            node.python_kernel_name += f".undispatched[{device!r}]"
        V.graph.wrapper_code.generate_fallback_kernel(node)
        if overwrites and (name := node.inputs[0].get_name()) not in V.graph.graph_inputs:
            # Inductor does not free a buffer that is in `never_reuse_buffers`.
            write_line(f"del {name}")
        # A pass and its fake kernel get their results' layouts from the same function. So
        # Inductor's assertions on them cannot fail, and would cost 1 us of CPU time each.
        for result in filter(None, tree_leaves([node, node.outputs])) if device == "cuda" else ():
            result.codegen_size_asserts = result.codegen_alignment_asserts = lambda _: None

    CUSTOM_EXTERN_KERNEL_CODEGEN[f"torch.ops.{op}"] = CustomCodegen(python=generate)


def _is_last_use_of_first_argument(call: Any) -> bool:
    """Whether the call may overwrite its first argument.

    The call must be that tensor's only user, and the tensor must be a result of a fused op or a
    donated buffer. AOTAutograd donates to backward the tensors that forward saved, unless the
    program can reach them.
    """
    source, name = call.fx_node.args[0], call.inputs[0].get_name()
    if source.op == "placeholder":
        is_private = isinstance(V.graph.graph_inputs_original.get(name), ir.DonatedBuffer)
    else:
        is_private = source.target is operator.getitem and hasattr(
            source.args[0].target, "call_site"
        )
    return is_private and len(source.users) == 1


def _has_symbols(numbers: Any) -> bool:
    """Whether any of the numbers is symbolic (in torch or sympy), and may change between calls."""
    symbolic = torch.SymInt | torch.SymFloat | torch.SymBool
    return tree_any(
        lambda x: isinstance(x, symbolic) or bool(getattr(x, "free_symbols", ())), numbers
    )


def constrain(op: OpOverload, arrange: Callable[..., Sequence[Any]]) -> None:
    """Lets `arrange` choose the layouts in which Inductor passes arguments to `op`.

    `arrange` takes the op's node and arguments, and returns the arguments to call it with. By
    default Inductor gives an op the strides of eager mode, and copies to get them. The result's
    layout is whatever the op's fake kernel returns for the arranged arguments.
    """
    lowering.make_fallback(op, layout_constraint=lambda node, *args: (arrange(node, *args), {}))


@functools.cache
def repair_data_dependent_views() -> None:
    """Works around a bug of Inductor's in `x[:n]` and `x[n]`, where `n` depends on data.

    Inductor reads the strides of `x` first and chooses its layout afterwards, so the view has wrong
    values if the choice is not row-major. A fused op's result often leads to such a choice. We give
    `x` eager's strides beforehand, which backward also expects of a saved view. Graphs without a
    fused op are lowered as before.
    """

    def with_eager_strides(lower: Callable[..., Operand]) -> Callable[..., Operand]:
        @functools.wraps(lower)
        def lower_view(tensor: Operand, *args: Any, **kwargs: Any) -> Operand:
            if not _has_symbols((tensor.get_size(), args, kwargs)):
                return lower(tensor, *args, **kwargs)
            node = V.graph.current_node
            if _reads_strides(node) and any(is_fused_op(x.target) for x in node.graph.nodes):
                strides = node.all_input_nodes[0].meta["val"].stride()
                tensor = ir.ExternKernel.require_exact_strides(tensor, strides)
                tensor = ir.TensorBox(ir.ExternKernel.realize_input(tensor))
            return lower(tensor, *args, **kwargs)

        return lower_view

    for op in torch.ops.aten.slice.Tensor, torch.ops.aten.select.int:
        lowering.lowerings[op] = with_eager_strides(lowering.lowerings[op])


def _reads_strides(view: fx.Node) -> bool:
    """Whether Inductor lowers a slice or a select by strides, and not by an index expression."""
    if view.target is torch.ops.aten.slice.Tensor:
        return bool(view.meta.get("unbacked_bindings"))
    index = view.args[2] if view.target is torch.ops.aten.select.int else None
    return isinstance(index, fx.Node) and bool(free_unbacked_symbols(index.meta["val"]))


def is_graph_channels_last() -> bool:
    """Whether Inductor runs the convolutions of this graph channels-last, whatever eager does."""
    return bool(V.graph.layout_opt)


def feeds_channels_last(node: fx.Node) -> bool:
    """Whether the node lies before or between convolutions that Inductor runs channels-last."""
    return node in V.graph.nodes_prefer_channels_last


def settled_channels_last(images: Operand) -> bool | None:
    """Whether the images are channels-last. None while Inductor is still free to choose."""
    if not ir.is_storage_and_layout(images):
        return None
    _, layout = ir.as_storage_and_layout(images, freeze=False)
    if isinstance(layout, ir.FlexibleLayout):
        return None
    return bool(layout.stride[1] == 1 and layout.size[1] != 1 and layout.stride[3] != 1)


def dense_in_order(tensor: Operand, dims: Sequence[int]) -> Operand:
    """Requires the tensor to be dense, with `dims` ordered from outermost to innermost.

    Inductor copies the tensor only if it has already fixed another layout for it.
    """
    sizes, strides, step = tensor.get_size(), [0] * len(dims), 1
    for dim in reversed(dims):
        strides[dim], step = step, step * sizes[dim]
    return ir.ExternKernel.require_exact_strides(tensor, strides)
