"""Reads a saved plan of any kind."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from loadmaster.inputs.reading import file_label, read_json
from loadmaster.records.errors import InputError, naming
from loadmaster.records.units import shown
from loadmaster.training import plan as training

_READERS = {f"loadmaster.{training.KIND}": training.read_plan}


def load_plan(source: str | os.PathLike[str] | Mapping[str, Any]) -> training.TrainingPlan:
    """The plan that `plan.save` wrote to a file, or that `plan.to_dict` gave. Nothing is planned again."""
    if isinstance(source, Mapping):
        return _read(source)
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"a plan must be a path or a mapping, not {shown(source)}")
    saved = read_json(Path(source))
    with naming(file_label(Path(source))):
        return _read(saved)


def _read(saved: object) -> training.TrainingPlan:
    written = saved.get("format") if isinstance(saved, Mapping) else None
    if not isinstance(saved, Mapping) or not isinstance(written, str):
        raise InputError("not a saved plan: it has no format, such as 'loadmaster.training/1'")
    read = _READERS.get(written.partition("/")[0])
    if read is None:
        raise InputError(
            f"format {shown(written)} is not a plan that this version reads: it reads {', '.join(_READERS)}"
        )
    return read(saved)
