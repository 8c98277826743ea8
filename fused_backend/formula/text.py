"""A formula as text, such as `t0 = x0 - x1; relu(t0) * t0`. It is parsed, and never executed."""

import ast
import functools
import math
import re
from collections import Counter
from collections.abc import Callable

from fused_backend.formula.expr import (
    Expr,
    FormulaError,
    Input,
    as_number,
    call,
    check_size,
    const,
    function_named,
    leaf,
    walk,
)

_OPERATORS = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.Pow: "pow",
    ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge", ast.Eq: "eq", ast.NotEq: "ne",
}  # fmt: skip
_INFIX = {"add": ("+", 1), "sub": ("-", 1), "mul": ("*", 2), "div": ("/", 2)}
_ATOM = 3
# A subexpression of more characters than this is assigned to a name, which also bounds the depth of
# nesting.
_LINE = 160


@functools.lru_cache(maxsize=1024)
def parse(text: str) -> Expr:
    """Parses assignments to names and then the result, separated by semicolons or newlines."""
    check_size(root := parse_with(_call_of_floats, text))
    return root


def _call_of_floats(name: str, *args: Expr) -> Expr:
    function_named(name)
    return call(name, *args)


def parse_with(make: Callable[..., Expr], text: str) -> Expr:
    """Like `parse`, for a custom set of functions: `make(name, *args)` builds each named call."""
    names = {"inf": const(math.inf), "nan": const(math.nan)}
    try:
        *assignments, last = ast.parse(text.strip()).body or [ast.Pass()]
        for statement in assignments:
            match statement:
                case ast.Assign(targets=[ast.Name(id=name)], value=value):
                    names[name] = _read(value, names, make)
                case _:
                    raise FormulaError(f"expected `name = ...`, found {ast.unparse(statement)!r}")
        if not isinstance(last, ast.Expr):
            raise FormulaError("a formula must end with an expression")
        return as_number(_read(last.value, names, make))
    except (SyntaxError, RecursionError, OverflowError) as error:
        raise FormulaError(f"the formula {text[:80]!r} cannot be parsed: {error}") from None


def _read(node: ast.expr, names: dict[str, Expr], make: Callable[..., Expr]) -> Expr:
    match node:
        case ast.Constant(value=int() | float() as number):
            return const(number)
        case ast.Name(id=name) if name in names:
            return names[name]
        case ast.Name(id=name) if re.fullmatch(r"x\d+", name):
            return leaf(Input(int(name[1:])))
        case ast.Subscript(value=ast.Name(id=name), slice=ast.Constant(value=int() as lane)):
            if name not in names and re.fullmatch(r"x\d+", name):
                return leaf(Input(int(name[1:]), lane))
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            value = _read(operand, names, make)
            return const(-value.payload) if value.op == "const" else call("neg", value)
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
            if type(op) in _OPERATORS:
                return call(_OPERATORS[type(op)], *(_read(x, names, make) for x in (left, right)))
        case ast.Call(func=ast.Name(id=name), args=args, keywords=[]):
            return make(name, *(_read(arg, names, make) for arg in args))
    raise FormulaError(f"{ast.unparse(node)!r} is not part of the formula grammar")


def unparse(root: Expr) -> str:
    """The text that `parse` reads back as `root`, whose leaves must be `Input`s."""
    parts = walk(root)
    uses = Counter(arg for expr in parts for arg in expr.args)
    printed: dict[Expr, tuple[str, int]] = {}
    lines: list[str] = []

    def operand(expr: Expr, precedence: int) -> str:
        text, own = printed[expr]
        return text if own >= precedence else f"({text})"

    for expr in parts:
        precedence = _ATOM
        if expr.op == "const":
            text = repr(expr.payload).removesuffix(".0")
        elif expr.op == "leaf":
            number, lane = expr.payload
            text = f"x{number}" if lane is None else f"x{number}[{lane}]"
        elif expr.op in _INFIX:
            symbol, precedence = _INFIX[expr.op]
            left, right = operand(expr.args[0], precedence), operand(expr.args[1], precedence + 1)
            text = f"{left} {symbol} {right}"
        else:
            text = f"{expr.op}({', '.join(printed[arg][0] for arg in expr.args)})"
        if expr.args and expr is not root and (uses[expr] > 1 or len(text) > _LINE):
            name = f"t{len(lines)}"
            lines.append(f"{name} = {text}")
            text, precedence = name, _ATOM
        printed[expr] = text, precedence
    return "; ".join([*lines, printed[root][0]])
