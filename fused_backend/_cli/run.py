"""Run a script with this backend as torch.compile's default, and print a report at the end."""

import argparse
import sys

from fused_backend._cli import script
from fused_backend._observers import listening


def add_arguments(parser: argparse.ArgumentParser) -> None:
    script.add_arguments(parser, required=True)


def main(arguments: argparse.Namespace) -> int:
    with listening() as report:
        try:
            return script.run(arguments.command_line, lambda kwargs: kwargs)
        finally:
            sys.stdout.flush()
            print(f"\nfused-backend:\n{report}", file=sys.stderr)
