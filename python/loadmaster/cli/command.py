"""What a command is, and its flags from the signature of the function that it calls."""

import argparse
import functools
import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from loadmaster.errors import InputError, LoadmasterError, named
from loadmaster.files import as_path, file_label
from loadmaster.files.writing import Kind, check_output, json_text
from loadmaster.options import arguments_of, read_arguments
from loadmaster.results.document import Document
from loadmaster.results.text import as_text

SCRIPT_SUFFIXES = (".sh", ".py", ".toml", ".yaml", ".yml")
_DATA_SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet", ".gguf", ".safetensors")


class Outcome(NamedTuple):
    """What a command made. `-o` saves it, `--json` prints its `to_dict()`, and `--report` makes a page of it."""

    result: Any
    text: str | None = None
    """What is printed, if not the result in words or as JSON."""
    failure: LoadmasterError | None = None
    """Raised once that is printed."""
    view: Document | None = None
    """The result in words, if the command has more to say than the result knows."""


class Command(NamedTuple):
    """One of `loadmaster`'s."""

    add_arguments: Callable[[argparse.ArgumentParser], None]
    run: Callable[[argparse.Namespace], Outcome]
    saves: Kind | None = None
    """What `-o` may replace. None for a command that sees to its own `-o`."""
    meant: Mapping[str, str] = {}
    """Flags that people bring from Python or from other tools, and that no likeness of spelling explains."""
    has_json: bool = True
    has_report: bool = True

    def declare(self, parser: argparse.ArgumentParser) -> None:
        """Adds its own arguments, and those for its outputs."""
        self.add_arguments(parser)
        if self.saves:
            parser.add_argument("-o", "--output", metavar="FILE", help="also save the result as JSON")
        if self.has_json:
            parser.add_argument("--json", action="store_true", help="print the result as JSON, and nothing else")
        if self.has_report:
            parser.add_argument("--verbose", action="store_true", help="print the breakdowns and assumptions too")
            parser.add_argument("--report", metavar="PAGE.html", help="also write the result as a web page")
        parser.set_defaults(command=self)

    def execute(self, options: argparse.Namespace) -> None:
        """Runs it, writes any report and prints the text. Outputs are checked before any work."""

        def others(name: str) -> list[object]:
            return [value for other, value in vars(options).items() if other != name]

        if getattr(options, "export", None) is True and options.json:
            raise InputError("--export and --json each take the place of the text: give one, and -o to save the result")
        if (page := getattr(options, "report", None)) is not None:
            from loadmaster import reports

            reports.check_report_path(as_path(page, "--report"), *others("report"))
        if output := self.saves and options.output is not None and as_path(options.output, "-o"):
            check_output(output, options.command.saves, others("output"))
            check_json_name(output, exports=hasattr(options, "export"))
        result, text, failure, view = self.run(options)
        if output:
            result.save(output)
        if page is not None:
            reports.report(result, page)
        if text is None and options.json:
            text = json_text(result.to_dict())
        elif text is None and self.has_report:
            text = as_text(view or result._view(detail=False), verbose=options.verbose)
        print(result if text is None else text, flush=True)
        if failure:
            raise failure


def check_json_name(path: Path, *, exports: bool) -> None:
    """The name of an `-o` that saves JSON must not promise anything else."""
    suffix, label = path.suffix.lower(), file_label(path)
    if suffix in SCRIPT_SUFFIXES and exports:
        raise InputError(f"-o saves the plan as JSON: for the export, write --export > {label}")
    if suffix in (".html", ".htm"):
        raise InputError(f"-o saves the result as JSON: for a web page, write --report {label}")
    if suffix in (*SCRIPT_SUFFIXES, *_DATA_SUFFIXES):
        raise InputError(f"cannot write {label}: the result is saved as JSON, so end its name in .json")
    if path.name.lower().endswith(".index.json") or path.name == "config.json":
        raise InputError(f"cannot write {label}: a checkpoint's files have such names, so give -o another")


Result = TypeVar("Result")


def flag_of(name: str) -> str:
    """`--seq-len` for `seq_len`."""
    return f"--{name.replace('_', '-')}"


def add_flags(
    parser: argparse._ActionsContainer,
    function: object,
    *,
    groups: Sequence[type] = (),
    without: Collection[str] = (),
    optional: Collection[str] = (),
    repeated: Collection[str] = (),
) -> None:
    """One for each argument that has an `Option`, and no flag yet.

    Args:
        parser: A command's, or a group of its flags.
        function: A `checked` one.
        groups: `TypedDict`s of options, each of which the help lists under its docstring.
        without: Arguments that get no flag.
        optional: Those that the function needs, but the command does not always.
        repeated: Those whose flag may be given several times, as if with commas between.
    """
    homes: dict[str, argparse._ActionsContainer] = {}
    for group in groups:
        title = (group.__doc__ or "").rstrip(".")
        homes |= dict.fromkeys(group.__annotations__, parser.add_argument_group(title[:1].lower() + title[1:]))
    for name, (option, default, _) in arguments_of(function).items():
        if option is None or name in without or flag_of(name) in parser._option_string_actions:
            continue
        is_needed, text = default is inspect.Parameter.empty, option.help.replace("%", "%%")
        if default and not is_needed and default != "default":
            text += f" (default {','.join(default) if isinstance(default, tuple) else default})"
        form: dict[str, Any] = {"action": "store_const", "const": True}
        if option.metavar:
            form = {"action": "append" if name in repeated else "store", "metavar": option.metavar}
        homes.get(name, parser).add_argument(
            flag_of(name), required=is_needed and name not in optional, help=text, **form
        )


def given(options: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    """Those of the named options that were given, so that the planner's defaults are the only ones."""
    return {name: value for name in names if (value := getattr(options, name, None)) is not None}


def refuse_given(options: argparse.Namespace, names: Iterable[str], why: str) -> None:
    """For flags that mean nothing beside the others."""
    if stray := given(options, names):
        raise InputError(f"{named(next(iter(stray)))} {why}")


def with_flags(function: Callable[..., Result], options: argparse.Namespace, **values: Any) -> Callable[..., Result]:
    """The function with its flags' values, which are checked here under the flags' names. `values` come before them."""
    table = {name: option for name, (option, *_) in arguments_of(function).items() if option}
    for name, typed in given(options, [name for name in table if name not in values]).items():
        text = ",".join(typed) if isinstance(typed, list) else typed
        values[name] = table[name].from_text(text, named(name))
    return functools.partial(inspect.unwrap(function), **read_arguments(function, values))
