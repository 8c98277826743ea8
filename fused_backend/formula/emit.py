"""Prints a formula and its gradients as a C++ functor for the kernel templates."""

import math
from collections.abc import Mapping

from fused_backend.formula.derive import gradients
from fused_backend.formula.expr import UPSTREAM, Expr, Input, leaf, walk
from fused_backend.formula.grammar import POINTWISE

_TEMPLATE = "  template <typename Divide = fused::math::Divide>"


def functor(root: Expr, slots: Mapping[Input, int], trained: tuple[int, ...]) -> str:
    """The C++ source of `struct Formula`, which reads each input from `x[slots[input]]`.

    Its `gradient` method writes `dx[slots[input]]` for each input of the `trained` operands (those
    that require grad), unless no gradient reaches that input.
    """
    sources = {leaf(name): f"x[{slot}]" for name, slot in slots.items()}
    sources[leaf(UPSTREAM)] = "upstream"
    derived = {f"dx[{slots[name]}] =": expr for name, expr in gradients(root, trained).items()}
    return "\n".join(
        [
            "struct Formula {",
            _TEMPLATE,
            "  FUSED_MATH static float value(const float* x, Divide&& div = {}) {",
            *statements({"return": root}, sources),
            "  }",
            _TEMPLATE,
            "  FUSED_MATH static void gradient(const float* x, float upstream, float* dx,",
            "                                  Divide&& div = {}) {",
            *statements(derived, sources),
            "  }",
            "};\n",
        ]
    )


def statements(results: Mapping[str, Expr], sources: Mapping[Expr, str]) -> list[str]:
    """C++ statements that compute `results`.

    Each key is the text that goes before its value, such as `return` or `x =`. `sources` gives the
    C++ for subexpressions that are already available.
    """
    names, lines = dict(sources), list[str]()
    for expr in walk(*results.values(), parts=lambda x: () if x in sources else x.args):
        if expr.op == "const":
            names[expr] = _literal(expr.payload)
        elif expr not in sources:
            names[expr] = f"t{len(lines)}"
            args = ", ".join(
                f"{int(arg.payload)}LL" if (kind, arg.op) == ("i", "const") else names[arg]
                for kind, arg in zip(POINTWISE[expr.op].takes, expr.args, strict=True)
            )
            function = "div" if expr.op == "div" else f"fused::math::{expr.op}"
            lines.append(f"    const auto {names[expr]} = {function}({args});")
    return lines + [f"    {target} {names[expr]};" for target, expr in results.items()]


def _literal(value: float) -> str:
    if math.isfinite(value):
        return f"float({value!r})"
    return "NAN" if math.isnan(value) else "INFINITY" if value > 0 else "-INFINITY"
