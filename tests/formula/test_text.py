import pytest

from fused_backend.formula import FormulaError, parse, unparse
from fused_backend.formula.expr import MAX_OPERATIONS


def test_shared_parts_are_named_and_brackets_kept():
    assert (
        unparse(parse("(x0 - x1) * (x0 - x1) / (x2[3] / -2)"))
        == "t0 = x0 - x1; t0 * t0 / (x2[3] / -2)"
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "must end with an expression"),
        ("x0 +", "cannot be parsed"),
        ("floor(x0)", "no function 'floor'"),
        ("relu(x0, x1)", "takes 1 arguments"),
        ("pow(x0, x1)", "only constants"),
        ("x0.real", "not part of the formula grammar"),
        ("'text'", "not part of the formula grammar"),
        ("import os; x0", "expected `name = ...`"),
        (
            "t = x0; " + "t = sin(t); " * (MAX_OPERATIONS + 1) + "t",
            f"the limit is {MAX_OPERATIONS}",
        ),
    ],
    ids=range(9),
)
def test_bad_formulas(text, message):
    with pytest.raises(FormulaError, match=message):
        parse(text)
