import logging
import re
import warnings
from pathlib import Path

import pytest
import torch

from fused_backend import ops
from fused_backend.formula.grammar import FUNCTIONS

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@every_page
def test_the_code_runs(page, caplog):
    """A page's blocks run as one script."""
    caplog.set_level(logging.WARNING, "fused_backend")  # restores the level afterwards
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    if "torchvision" in code:
        pytest.importorskip("torchvision")
    torch.compiler.reset()
    with warnings.catch_warnings():
        exec(compile(code, str(page), "exec"), {"__name__": "page"})


@every_page
def test_links_and_paths_exist(page):
    text = page.read_text()
    links = [page.parent / link for link in re.findall(r"\]\((?!https?:)([^)#]+)", text)]
    paths = [
        ROOT / path
        for path in re.findall(
            r"\b(?:benchmarks|csrc|examples|patterns|scripts|tests)/[\w/]+(?:\.\w+)?", text
        )
    ]
    assert [path for path in (*links, *paths) if not path.exists()] == []


@pytest.mark.parametrize(
    ("page", "names"),
    [("usage.md", ops.__all__), ("formulas.md", FUNCTIONS)],
    ids=["ops", "functions"],
)
def test_every_name_is_listed(page, names):
    assert set(names) <= set(re.findall(r"\w+", (ROOT / "docs" / page).read_text()))
