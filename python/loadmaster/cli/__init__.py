"""The command line. Exit status: 0 done, 1 nothing feasible, 2 bad input."""

import argparse
import atexit
import functools
import gc
import importlib
import io
import itertools
import os
import re
import shlex
import sys
import warnings
from collections.abc import Container, Mapping, Sequence
from contextvars import copy_context
from typing import NoReturn

from loadmaster import __version__
from loadmaster.errors import COMMAND, SPELLINGS, InfeasibleError, InputError, LoadmasterError, LoadmasterWarning

_COMMANDS = {
    "train": ("training", "Rank the parallel layouts that train a model on a cluster."),
    "size": ("training", "Find how many GPUs of each type meet a deadline or a budget."),
    "predict": ("training", "Estimate a table of training runs, and compare with what was measured."),
    "calibrate": ("training", "Fit the training estimate to your own logged runs."),
    "pack": ("batches", "Pack samples into the fewest rows, and balance those over ranks."),
    "experts": ("experts", "Place the experts of a served mixture on its GPUs, with few moves."),
    "infer": ("inference", "Find the cheapest way to serve an LLM within limits on its latency."),
    "serve": ("serving", "Share a mixed GPU fleet among the stages of a multi-model workflow."),
    "place": ("placement", "Fit a checkpoint onto one machine's VRAM, RAM and disk, and set up the engine."),
    "detect": ("placement", "Describe this machine, as a file that can be planned against elsewhere."),
    "sweep": ("sweeps", "Plan every point of a grid, on all cores or on a Ray cluster."),
    "report": ("sweeps", "Turn a saved result into one web page that works offline."),
    "list": ("builtins", "Show the built-in models, gpus, frameworks or workflows."),
    "examples": ("builtins", "Write the manual's example files into a folder."),
}
"""The module of each, which has it in capitals and is imported only if it is run, and what it does."""
_PRIVATE = ("--script-args", "--script-var", "--address")
"""Their values may hold a token, so no page repeats them."""
_INTERRUPTED, _PIPE_CLOSED = 130, 141


class _Parser(argparse.ArgumentParser):
    """Reports a wrong command line as any other bad input: in one line."""

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")

    def refuse_unknown_flags(self, arguments: Sequence[str], meant: Mapping[str, str]) -> None:
        """Comes before parsing, which would report a misspelt flag that is required only as missing."""
        known = self._option_string_actions
        for argument in itertools.takewhile(lambda argument: argument != "--", arguments):
            flag = argument.partition("=")[0]
            if re.fullmatch(r"--\S+", flag) and flag not in known:
                from difflib import get_close_matches

                close = [meant[flag]] if flag in meant else get_close_matches(flag.lower(), known, n=1, cutoff=0.7)
                hint = f"did you mean {close[0]}?" if close else f"see {self.prog} --help"
                raise InputError(f"unknown argument {argument!r}: {hint}")


def parsers(names: Container[str] = _COMMANDS) -> tuple[_Parser, Mapping[str, _Parser]]:
    """The whole command line's, and those of the named commands. With none named, all are listed and none is loaded."""
    # An abbreviation that works today would become ambiguous with tomorrow's flag.
    parser = _Parser(prog="loadmaster", description="Plan machine-learning work onto hardware.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"loadmaster {__version__}")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for name in [name for name in _COMMANDS if name in names] or _COMMANDS:
        module, summary = _COMMANDS[name]
        own = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if name in names:
            getattr(importlib.import_module(f"{__name__}.{module}"), name.upper()).declare(own)
    return parser, commands.choices


def _with_values_attached(arguments: Sequence[str]) -> list[str]:
    """An offset such as `-1,1,1,-1` would be taken for a flag, and so would a script's arguments."""
    attached: list[str] = []
    for argument in arguments:
        if attached[-1:] == ["--script-args"] or (attached[-1:] == ["--offset"] and re.match(r"-[0-9]", argument)):
            attached[-1] += f"={argument}"
        else:
            attached.append(argument)
    return attached


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    # People copy `--seq_len` from Python, where it has an underscore.
    spelt = [
        re.sub(r"^--[a-z_-]+", lambda flag: flag[0].replace("_", "-"), argument)
        for argument in _with_values_attached(arguments)
    ]
    if spelt[:1] in ([], ["help"]):
        spelt = [*spelt[1:2], "--help"]
    name = spelt[0]
    parser, commands = parsers([name])
    if name in commands:
        commands[name].refuse_unknown_flags(spelt[1:], commands[name].get_default("command").meant)
    elif not name.startswith("-"):
        from loadmaster.words import nearest

        raise InputError(f"unknown command {name!r}: {nearest(name, commands)}")
    options, extra = parser.parse_known_args(spelt)
    if extra:
        commands.get(name, parser).error(f"unexpected argument {extra[0]!r}")
    flags = (each for each in commands[name]._actions if each.option_strings and each.help != argparse.SUPPRESS)
    SPELLINGS.set({each.dest: each.option_strings[-1] for each in flags})
    COMMAND.set(_as_typed(spelt))
    return options


def _as_typed(arguments: Sequence[str]) -> tuple[str, ...]:
    words = ["loadmaster"]
    for argument in arguments:
        if words[-1] in _PRIVATE or (re.fullmatch(r"-[\w-]+", words[-1]) and not argument.startswith("-")):
            words[-1] += f" {'...' if words[-1] in _PRIVATE else shlex.quote(argument)}"
        else:
            flag, equals, _ = argument.partition("=")
            words.append(f"{flag} ..." if equals and flag in _PRIVATE else shlex.quote(argument))
    return tuple(words)


def _run(arguments: Sequence[str]) -> None:
    options = _parse(arguments)
    options.command.execute(options)


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs one command, and returns its exit status."""
    if arguments is None:  # The process is ours. Looking for garbage among modules would be a sixth of a short command.
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", LoadmasterWarning)
            say_once = functools.cache(_say)
            warnings.showwarning = lambda message, *_, **__: say_once(f"warning: {message}")
            # In a context of its own, so that the flags' names do not outlive the command.
            copy_context().run(_run, sys.argv[1:] if arguments is None else arguments)
    except LoadmasterError as error:
        _say(str(error))
        return 1 if isinstance(error, InfeasibleError) else 2
    except MemoryError:
        _say("this job needs more memory than is free here")
        return 2
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        _drop_output()
        return _PIPE_CLOSED
    except OSError as error:
        _say(f"cannot write the output: {error.strerror}")
        _drop_output()
        return 2
    return 0


def _drop_output() -> None:
    """Python flushes once more on the way out, and would complain."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _say(message: str) -> None:
    line = f"loadmaster: {' '.join(message.splitlines())}"
    if sys.stderr is not None and sys.stderr.isatty():  # In a log, one line is easier to search for.
        from loadmaster.results.text import paragraphs

        line = paragraphs(line)
    print(line, file=sys.stderr)
