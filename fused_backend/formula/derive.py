"""A formula's gradients, as autograd computes them.

The slope at a kink differs between torch releases (`clamp` at its bound gives 1 in 2.11 and 0 in
2.14), so there is no table of derivatives here. Instead, the formula runs on one-element tensors,
and the ops of its backward pass are traced.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from fused_backend._isolation import in_isolation
from fused_backend._torch import (
    IgnoringAnomalies,
    OpOverload,
    TorchDispatchMode,
    op_name,
    tree_leaves,
    tree_map_only,
)
from fused_backend.formula.aten import RULES, convert
from fused_backend.formula.expr import (
    UPSTREAM,
    Expr,
    FormulaError,
    Input,
    as_bool,
    const,
    evaluate,
    leaf,
    leaves,
)


@functools.lru_cache(maxsize=1024)
def gradients(root: Expr, operands: tuple[int, ...]) -> dict[Input, Expr]:
    """Maps each input from these `operands` to its gradient, a formula in terms of `UPSTREAM`.

    Inputs that no gradient reaches are left out.
    """
    return in_isolation(lambda: _trace_backward(root, operands))


def _trace_backward(root: Expr, operands: tuple[int, ...]) -> dict[Input, Expr]:
    names = (*leaves(root), UPSTREAM)
    inputs = {name: torch.ones(1, dtype=torch.float32, device="cpu") for name in names}
    trained = {name: x.requires_grad_() for name, x in inputs.items() if name.operand in operands}
    with _Scribe({tensor: leaf(name) for name, tensor in inputs.items()}) as scribe:
        (result,) = evaluate([root], inputs, torch.float32)
        if not result.requires_grad:
            return {}
        with IgnoringAnomalies():
            found = torch.autograd.grad(
                result, [*trained.values()], inputs[UPSTREAM], allow_unused=True
            )
    return {name: scribe.read(g) for name, g in zip(trained, found, strict=True) if g is not None}


class _Scribe(TorchDispatchMode):
    """Traces ops, and records the expression that each tensor holds.

    Tensors are identified by their address. Each has one element, so its views have the same one.
    """

    def __init__(self, known: dict[Tensor, Expr]) -> None:
        super().__init__()
        self._held = {tensor.data_ptr(): expr for tensor, expr in known.items()}
        self._alive = list(known)  # holds on to the tensors, so that no address is reused

    def read(self, tensor: Tensor) -> Expr:
        if expr := self._held.get(tensor.data_ptr()):
            return expr
        value = const(tensor.item())
        return as_bool(value) if tensor.dtype == torch.bool else value

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, op_name(op).removesuffix("_")
        tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, Tensor)]
        varies = any(t.data_ptr() in self._held for t in tensors)
        if op.is_view or not varies or name.endswith("_like") or name.startswith("new_"):
            return op(*args, **kwargs)
        read_args, read_kwargs = tree_map_only(Tensor, self.read, (args, kwargs))
        result = op(*args, **kwargs)
        if name in ("clone", "_to_copy"):
            expr = convert(read_args[0], args[0].dtype, result.dtype)
        elif name == "sum":  # autograd reduces the gradient of a broadcast 0-d tensor
            expr = read_args[0]
        elif name in RULES:
            expr = RULES[name](*read_args, **read_kwargs)
        else:
            raise FormulaError(f"autograd uses {name}, which formulas lack")
        self._held[result.data_ptr()] = expr
        self._alive.append(result)
        return result
