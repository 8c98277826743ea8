"""Runs a user's script as `python` would, with `torch.compile` patched."""

import argparse
import builtins
import functools
import importlib.util
import os
import pkgutil
import sys
from collections.abc import Callable
from importlib.machinery import SourceFileLoader, SourcelessFileLoader
from types import CodeType, ModuleType
from typing import Any
from unittest import mock

import torch


def add_arguments(parser: argparse.ArgumentParser, required: bool) -> None:
    class CommandLine(argparse.Action):
        def __call__(self, _: Any, namespace: argparse.Namespace, words: Any, *__: Any) -> None:
            words = words[1:] if words[:1] == ["--"] else words
            if required and not words:
                parser.error("a script is required")
            if words and not (os.path.isfile(words[0]) or _main_spec(words[0])):
                parser.error(f"there is no file {words[0]!r}")
            setattr(namespace, self.dest, words)

    # One argument, because argparse drops a `--` that follows a positional argument of its own.
    parser.add_argument(
        "command_line",
        nargs=argparse.REMAINDER,
        action=CommandLine,
        metavar="script.py ...",
        help="the script and its arguments, as they would follow `python`",
    )


def run(command_line: list[str], adjust: Callable[[dict[str, Any]], dict[str, Any]]) -> int:
    """Runs the script, and returns its exit status.

    `adjust` may change the keyword arguments of each `torch.compile` call that names no backend, or
    names "fused".
    """
    original = torch.compile

    @functools.wraps(original)
    def compile(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("backend") in (None, "fused"):
            kwargs = adjust(kwargs | {"backend": "fused"})
        return original(*args, **kwargs)

    main, code, folder = _load(os.path.join(os.getcwd(), command_line[0]))
    # Python has put this command's own folder first in `sys.path`, unless it ran with -P or -I.
    has_own_folder = not getattr(sys.flags, "safe_path", sys.flags.isolated)
    with (
        mock.patch.object(torch, "compile", compile),
        mock.patch.object(sys, "argv", list(command_line)),
        mock.patch.object(sys, "path", [folder, *sys.path[has_own_folder:]]),
    ):
        sys.modules["__main__"] = main  # never restored: the script's exit handlers may need it
        try:
            exec(code, vars(main))
        except SystemExit as ending:
            if not isinstance(ending.code, int | None):
                print(ending.code, file=sys.stderr)
                return 1
            return ending.code or 0
    return 0


def _load(path: str) -> tuple[ModuleType, CodeType, str]:
    """The script's empty module, its code, and the folder that it imports from.

    `runpy.run_path` will not do: it gives `__file__` and `sys.argv[0]` one value, where `python`
    makes the first absolute and leaves the second as it was typed.
    """
    if spec := _main_spec(path):
        main, folder = importlib.util.module_from_spec(spec), path
        code = spec.loader.get_code("__main__")
    else:
        main, folder = ModuleType("__main__"), os.path.dirname(os.path.realpath(path))
        loader: Any
        if path.endswith(".pyc"):
            code = (loader := SourcelessFileLoader("__main__", path)).get_code("__main__")
        else:
            loader = SourceFileLoader("__main__", path)
            code = loader.source_to_code(loader.get_data(path), path)
        vars(main).update(__file__=path, __cached__=None, __loader__=loader)
    vars(main)["__builtins__"] = builtins
    return main, code, folder


def _main_spec(path: str) -> Any:
    """Returns the module spec of `__main__.py` if `path` is a folder or zip file that has one."""
    finder: Any = pkgutil.get_importer(path)
    return finder and finder.find_spec("__main__")
