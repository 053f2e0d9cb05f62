"""Keeps `-o` from replacing a file that the command reads."""

from pathlib import Path

from loadmaster.inputs.reading import file_label
from loadmaster.records.errors import InputError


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
