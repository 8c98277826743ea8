"""Parses the command line."""

import argparse
from collections.abc import Sequence
from importlib.metadata import version

from fused_backend._cli import bench, build, demo, doctor, run

# Each has `main(arguments)`, and may have `add_arguments(parser)`.
_COMMANDS = {"demo": demo, "doctor": doctor, "run": run, "bench": bench, "build": build}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="fused-backend", description='Tools around torch.compile(backend="fused").'
    )
    parser.add_argument("--version", action="version", version=version("fused-backend"))
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        summary = (module.__doc__ or "").partition("\n")[0]  # python -OO drops docstrings
        command = commands.add_parser(name, help=summary, description=module.__doc__)
        if hasattr(module, "add_arguments"):
            module.add_arguments(command)
    arguments = parser.parse_args(argv)
    return int(_COMMANDS[arguments.command].main(arguments))
