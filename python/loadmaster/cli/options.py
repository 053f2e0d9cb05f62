"""What the commands share: their outcome, passing on the flags that were given, and checking `-o`."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from loadmaster.inputs.reading import as_path, file_label
from loadmaster.inputs.writing import check_writable
from loadmaster.records.errors import InputError

SCRIPT_SUFFIXES = (".sh", ".py", ".toml", ".yaml", ".yml")
_DATA_SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet", ".gguf", ".safetensors")


class Outcome(NamedTuple):
    """What a command prints, and the result that `--report` makes a page of."""

    text: str
    result: object


def given(options: argparse.Namespace, names: Sequence[str]) -> dict[str, Any]:
    """Those of the named options that were given, so that the planner's defaults are the only ones."""
    return {name: value for name in names if (value := getattr(options, name)) is not None}


def check_output(options: argparse.Namespace, model: str | None, *others: str | None) -> None:
    """For an `-o` that saves JSON, before the planner is waited for. Its name must not promise anything else."""
    if options.output is None:
        return
    path = as_path(options.output, "-o")
    refuse_input(path, model, *others)
    suffix, label = path.suffix.lower(), file_label(path)
    if suffix in SCRIPT_SUFFIXES and hasattr(options, "export"):
        raise InputError(f"-o saves the plan as JSON: for the export, write --export > {label}")
    if suffix in (".html", ".htm"):
        raise InputError(f"-o saves the result as JSON: for a web page, write --report {label}")
    # These are also the endings of inputs that only another input names: profiles, and a checkpoint's files.
    if suffix in (*SCRIPT_SUFFIXES, *_DATA_SUFFIXES):
        raise InputError(f"cannot write {label}: the result is saved as JSON, so end its name in .json")
    if path.name.lower().endswith(".index.json") or path.name == "config.json":
        raise InputError(f"cannot write {label}: a checkpoint's files have such names, so give -o another")
    check_writable(path)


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
