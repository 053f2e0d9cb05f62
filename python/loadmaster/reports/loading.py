"""Opens whatever a command's `-o` has saved."""

import os
from collections.abc import Mapping
from typing import Any

from loadmaster.errors import InputError, naming
from loadmaster.files import as_path, file_label
from loadmaster.plans import load_plan, read_saved
from loadmaster.sweeps.result import Sweep
from loadmaster.sweeps.saved import SUFFIXES, header
from loadmaster.training.calibration import result as calibration

# What users type. The parser's complaint alone would send them to mend the file.
_INPUT_SUFFIXES = (".sh", ".log", ".out", ".yaml", ".yml")


def loaded(source: object) -> object:
    """The result that a path or the mapping of a `to_dict` holds. Anything else comes back as it is."""
    if isinstance(source, Mapping):
        return _from_dict(source)
    if not isinstance(source, str | os.PathLike):
        return source
    path = as_path(source, "result")
    if path.suffix.lower() in SUFFIXES:
        return Sweep.load(path)
    try:
        saved = read_saved(path)
    except InputError as error:
        if path.suffix.lower() in _INPUT_SUFFIXES:
            raise InputError(f"{error}. A report is made from what -o saved, not from a planner's input") from None
        raise
    with naming(file_label(path)):
        return _from_dict(saved if isinstance(saved, Mapping) else {})


def _from_dict(saved: Mapping[str, Any]) -> object:
    written = saved.get("format")
    if isinstance(written, str) and written.startswith(f"loadmaster.{header.KIND}/"):
        return Sweep.load(saved)
    is_calibration = isinstance(written, str) and written.startswith(f"loadmaster.{calibration.KIND}/")
    return calibration.Calibration.from_dict(saved) if is_calibration else load_plan(saved)
