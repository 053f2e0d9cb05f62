"""Finding the config that a path, a built-in name or a Hub id refers to."""

# os.path answers where pathlib raises: for a name that is too long, or the home of an unknown user.
# ruff: noqa: PTH110, PTH111, PTH112, PTH113

import os
import re
from os.path import exists, expanduser, isdir, isfile
from pathlib import Path
from typing import NamedTuple

from loadmaster.errors import InputError, did_you_mean
from loadmaster.files import file_label, read_json
from loadmaster.models.builtin import builtin_config, builtin_names, find_builtin
from loadmaster.models.hub import download_config
from loadmaster.units import shown

_CONFIG_FILE = "config.json"
_HUB_ID = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>\w[\w./-]*))?", re.ASCII)


class Source(NamedTuple):
    """A config that has been found and parsed, but not yet read."""

    config: object
    name: str
    """What to call the model."""
    origin: str
    """What to call the config in messages."""


def find_config(reference: str | os.PathLike[str]) -> Source:
    """Looks on disk, then among the built-in models, then on the Hub. A path object is only ever a path."""
    text = os.fsdecode(reference)
    path = Path(expanduser(text))
    if not isinstance(reference, str) or (text and (isfile(path) or isfile(path / _CONFIG_FILE))):
        return _from_path(path)
    text = text.strip()
    hub_id = _HUB_ID.fullmatch(text)
    if hub_id and not text.casefold().endswith(".json"):
        return _from_hub(text, hub_id["repository"], hub_id["revision"])
    if re.search(r"[/\\]|^[.~]|\.json$", text, re.IGNORECASE):
        return _from_path(path)
    if name := find_builtin(text):
        return Source(builtin_config(name), name, name)
    if text and exists(path):
        return _from_path(path)
    advice = did_you_mean(text[:100], builtin_names())
    raise InputError(f"the model {shown(text)} is not a built-in name, a path or a Hub id such as org/name; {advice}")


def _from_hub(text: str, repository: str, revision: str | None) -> Source:
    folder = repository.partition("/")[0]
    if revision is None and isdir(folder):
        missing = f"has no {_CONFIG_FILE}" if isdir(text) else f"is not in the folder {folder!r}"
        raise InputError(f"{text!r} {missing}; for the Hub model of that name, write '{text}@main'")
    return Source(read_json(download_config(repository, revision)), text, text)


def _from_path(path: Path) -> Source:
    if isdir(path):
        path = path / _CONFIG_FILE
    return Source(read_json(path), _name_of(path), file_label(path))


def _name_of(file: Path) -> str:
    if file.name != _CONFIG_FILE:
        return file.stem
    folder = file.parent.resolve()
    # The Hub client's cache: models--org--name/snapshots/commit/config.json.
    if folder.parent.name == "snapshots" and (cached := folder.parent.parent.name).startswith("models--"):
        return cached.removeprefix("models--").replace("--", "/")
    return folder.name
