"""The `moe-kernels` command.

Each subcommand is a module of this package with `add_arguments(parser)` and `run(args) -> int`. The
first line of its docstring is its help.
"""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

import torch

from ..common.errors import Declined
from ..version import __version__

__all__ = ["main"]

COMMANDS = ("run", "check", "doctor", "build", "tune")
# What bad input or an unfit machine raises. Anything else is a fault of ours and keeps its traceback.
_USER_ERRORS = (ValueError, OSError, ImportError, Declined, torch.OutOfMemoryError)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="moe-kernels", description="Fast mixture-of-experts layers.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in COMMANDS:
        module = importlib.import_module(f".{name}", __package__)
        summary = (module.__doc__ or "").partition("\n")[0]
        command = commands.add_parser(name, help=summary, description=module.__doc__)
        command.add_argument("--traceback", action="store_true", help="show where an error came from")
        command.set_defaults(run=module.run)
        module.add_arguments(command)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        return args.run(args)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader has gone; Python would flush again at exit, and complain
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except _USER_ERRORS as error:
        if args.traceback:
            raise
        print(f"moe-kernels: error: {' '.join(str(error).split())}", file=sys.stderr)
        return 1
