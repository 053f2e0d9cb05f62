"""The command line. Exit status: 0 done, 1 nothing feasible, 2 bad input."""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from loadmaster import __version__
from loadmaster.cli import predict, train
from loadmaster.records.errors import InfeasibleError, InputError, LoadmasterWarning

_INTERRUPTED, _PIPE_CLOSED = 130, 141


class _Parser(argparse.ArgumentParser):
    """Reports a wrong command line as any other bad input: in one line."""

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")


def _parser() -> argparse.ArgumentParser:
    # An abbreviation that works today would become ambiguous with tomorrow's flag.
    parser = _Parser(prog="loadmaster", description="Plan machine-learning work onto hardware.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"loadmaster {__version__}")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for name, module in (("train", train), ("predict", predict)):
        command = commands.add_parser(name, help=module.HELP, description=module.HELP, allow_abbrev=False)
        module.add_arguments(command)
        command.add_argument("--json", action="store_true", help="print the result as JSON, and nothing else")
        command.set_defaults(run=module.run)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs one command, and returns its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", LoadmasterWarning)
            warnings.showwarning = lambda message, *_, **__: _say(f"warning: {message}")
            options = _parser().parse_args(arguments)
            print(options.run(options), flush=True)
    except (InfeasibleError, InputError) as error:
        _say(str(error))
        return 1 if isinstance(error, InfeasibleError) else 2
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        # Python flushes once more on the way out, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    return 0


def _say(message: str) -> None:
    print("loadmaster:", " ".join(message.splitlines()), file=sys.stderr)
