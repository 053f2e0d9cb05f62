"""What the commands share: their outcome, passing on the flags that were given, and keeping `-o` off the inputs."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from loadmaster.inputs.reading import file_label
from loadmaster.records.errors import InputError


class Outcome(NamedTuple):
    """What a command prints, and the result that `--report` makes a page of."""

    text: str
    result: object


def given(options: argparse.Namespace, names: Sequence[str]) -> dict[str, Any]:
    """Those of the named options that were given, so that the planner's defaults are the only ones."""
    return {name: value for name in names if (value := getattr(options, name)) is not None}


def refuse_input(path: Path, model: str | None, *others: str | None) -> None:
    """Raises InputError if `path` is the model's config or one of the other files."""
    inputs = [model, model and Path(model, "config.json"), *others]
    if any(is_same(path, other) for other in inputs if other):
        raise InputError(f"cannot write {file_label(path)}: it is an input, so give -o another name")


def is_same(path: Path, other: str | Path) -> bool:
    """Whether two paths lead to one file or folder."""
    try:
        return path.expanduser().samefile(Path(other).expanduser())
    except (OSError, ValueError, RuntimeError):  # One is not there. If that is the input, its reader says so.
        return False
