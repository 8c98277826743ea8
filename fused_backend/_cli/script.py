"""Runs a user's script as `python` would, with `torch.compile` changed underneath it."""

import argparse
import functools
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch


def add_arguments(parser: argparse.ArgumentParser, required: bool) -> None:
    parser.add_argument("script", type=_existing, nargs=None if required else "?")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on to the script")


def run(
    script: Path, arguments: list[str], adjust: Callable[[dict[str, Any]], dict[str, Any]]
) -> int:
    """The exit status. `adjust` sees the keyword arguments of each call that could be ours."""
    original = torch.compile

    @functools.wraps(original)
    def compile(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("backend") in (None, "fused"):
            kwargs = adjust(kwargs | {"backend": "fused"})
        return original(*args, **kwargs)

    with (
        mock.patch.object(torch, "compile", compile),
        mock.patch.object(sys, "argv", [str(script), *arguments]),
        mock.patch.object(sys, "path", [str(script.resolve().parent), *sys.path]),
    ):
        try:
            runpy.run_path(str(script), run_name="__main__")
        except SystemExit as ending:
            if not isinstance(ending.code, int | None):
                print(ending.code, file=sys.stderr)
                return 1
            return ending.code or 0
    return 0


def _existing(name: str) -> Path:
    if not Path(name).is_file():
        raise argparse.ArgumentTypeError(f"there is no file {name!r}")
    return Path(name)
