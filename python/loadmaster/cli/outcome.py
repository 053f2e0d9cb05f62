"""What a command gives, and the name of its `-o`."""

from pathlib import Path
from typing import NamedTuple

from loadmaster.errors import InputError, LoadmasterError
from loadmaster.files import file_label

SCRIPT_SUFFIXES = (".sh", ".py", ".toml", ".yaml", ".yml")
_DATA_SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet", ".gguf", ".safetensors")


class Outcome(NamedTuple):
    """What a command prints, and the result that `--report` makes a page of."""

    text: str
    result: object
    failure: LoadmasterError | None = None
    """Raised once the text is printed."""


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
