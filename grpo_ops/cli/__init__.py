"""The `grpo-ops` command.

Each subcommand is a module with `add_arguments(parser)` and `run(arguments) -> int`, and its docstring is its help.
"""

import argparse
import importlib
import sys
from collections.abc import Sequence

from grpo_ops.cli.support import CommandError

_COMMANDS = ("demo", "check", "explain", "profile", "tune")


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="grpo-ops", description="The GRPO loss without the logits.")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name in _COMMANDS:
        module = importlib.import_module(f"grpo_ops.cli.{name}")
        subparser = subparsers.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(subparser)
        subparser.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    try:
        return arguments.run(arguments)
    except CommandError as error:
        print(f"grpo-ops {arguments.command}: {error}", file=sys.stderr)
        return 1
