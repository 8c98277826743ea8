"""Text for the examples that needs no download: the docstrings of Python's standard library."""

import importlib
import inspect
from typing import Any

MODULES = """argparse asyncio calendar cmath collections configparser csv datetime decimal difflib
email.message fractions ftplib functools heapq imaplib inspect io ipaddress itertools json logging
mailbox math operator optparse os pathlib pdb pickle platform pydoc random re shutil smtplib socket
sqlite3 statistics subprocess sys tarfile tempfile threading time traceback unittest zipfile"""


def documented_functions() -> list[tuple[str, str]]:
    """The name of each, and the first sentence of its docstring."""
    names: dict[str, str] = {}
    for module in map(importlib.import_module, MODULES.split()):
        classes: list[Any] = [member for _, member in inspect.getmembers(module, inspect.isclass)]
        for owner in (module, *classes):
            for name, function in inspect.getmembers(owner, inspect.isroutine):
                summary = (inspect.getdoc(function) or "").split("\n\n")[0].split(". ")[0]
                if not name.startswith("_") and len(summary) > 20 and name not in summary:
                    names.setdefault(summary, f"{owner.__name__} {name}".replace("_", " "))
    return [(name, summary) for summary, name in names.items()]
