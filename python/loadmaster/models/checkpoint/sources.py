"""Finding the checkpoint that a path, a Hub id or a model's name refers to."""

# os.path answers where pathlib raises: for a name that is too long, or the home of an unknown user.
# ruff: noqa: PTH111, PTH112, PTH113

import os
import re
from os.path import expanduser, isdir, isfile, lexists
from pathlib import Path

from loadmaster.errors import InputError, naming
from loadmaster.files import file_label, read_json
from loadmaster.files.text import read_text
from loadmaster.models.builtin import builtin_names, find_builtin
from loadmaster.models.checkpoint.estimate import estimate
from loadmaster.models.checkpoint.mixes import check_stored_as, is_same
from loadmaster.models.checkpoint.saved import is_saved, read_saved
from loadmaster.models.checkpoint.selection import INDEX_SUFFIX
from loadmaster.models.checkpoint.stored import CONFIG_FILE, Reading, read_gguf, read_safetensors, read_store
from loadmaster.models.checkpoint.stores import Folder
from loadmaster.record import Record
from loadmaster.units import shown
from loadmaster.words import nearest

# The quantization may come before or after the revision. The colon of a Windows drive starts neither.
_NAMED = re.compile(
    r"(?P<name>([A-Za-z]:[/\\])?[^:@]+)"
    r"(:(?P<before>\w[\w./-]*))?(@(?P<revision>\w[\w./-]*))?(:(?P<after>\w[\w./-]*))?",
    re.ASCII,
)
_WEB_ADDRESS = re.compile(r"https?://|\w+(\.\w+)*\.(co|com)/[^/]+/", re.IGNORECASE)
_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_FILE_SUFFIXES = (".gguf", ".safetensors", ".json")


def read_source(reference: str | os.PathLike[str], quantization: str | None, record: type[Record]) -> Reading:
    """Looks on disk, then among the built-in models, then on the Hub. A path object is only ever a path.

    A saved file must have the fields of `record`.
    """
    text = os.fsdecode(reference)
    path = Path(expanduser(text))
    if not isinstance(reference, str) or (text and lexists(path)):
        return _from_path(path, quantization, record)
    if _WEB_ADDRESS.match(text):
        raise InputError(f"{shown(text)} is a web address: give the Hub id in it, as in org/name or org/name:Q4_K_M")
    named = _NAMED.fullmatch(text.strip())
    if named and not named["name"].lower().endswith(_FILE_SUFFIXES):
        name, revision = named["name"], named["revision"]
        wanted = _one_quantization(text, quantization, named["before"], named["after"])
        if revision is None and lexists(expanduser(name)):
            return _from_path(Path(expanduser(name)), wanted, record)
        if _REPOSITORY.fullmatch(name):
            return _from_hub(name, revision, wanted)
        if revision is None and not re.search(r"[/\\]", name) and (builtin := find_builtin(name)):
            return Reading(estimate(builtin, wanted), builtin)
    if re.search(r"[/\\]|^[.~]", text) or text.lower().endswith(_FILE_SUFFIXES):
        return _from_path(path, quantization, record)
    raise InputError(
        f"the checkpoint {shown(text)} is not a path, a Hub id such as org/name or a built-in model; "
        f"{nearest(text.partition(':')[0], builtin_names())}"
    )


def _one_quantization(text: str, *given: str | None) -> str | None:
    first, *others = [name for name in given if name] or [""]
    for other in others:
        if not is_same(first, other):
            raise InputError(f"{shown(text)} is given two quantizations, {shown(first)} and {shown(other)}: keep one")
    return first or None


def _from_hub(repository: str, revision: str | None, quantization: str | None) -> Reading:
    folder = repository.partition("/")[0]
    if revision is None and isdir(folder):
        raise InputError(
            f"{repository!r} is not in the folder {folder!r}; for the Hub model of that name, write '{repository}@main'"
        )
    from loadmaster.models.checkpoint.hub import Repository  # Its thread pool is slow to import.

    return read_store(Repository(repository, revision), quantization)


def _from_path(path: Path, quantization: str | None, record: type[Record]) -> Reading:
    if isdir(path):
        return read_store(Folder(_snapshot(path)), quantization)
    if not lexists(path):
        raise InputError(f"{file_label(path)} does not exist")
    folder, lowered = Folder(path.parent), path.name.lower()
    if lowered.endswith((".safetensors", INDEX_SUFFIX)):
        return read_safetensors(folder, path.name, quantization)
    if path.name == CONFIG_FILE and quantization is None:
        return read_store(folder, None)
    if lowered.endswith(".json"):
        return _from_json(path, quantization, record)
    # Ollama keeps GGUF files under their digests.
    if lowered.endswith(".gguf") or folder.read(path.name, 0, 4).data == b"GGUF":
        return read_gguf(folder, path.name, quantization)
    raise InputError(
        f"{file_label(path)} is not a checkpoint that can be read: give a .gguf or .safetensors file, "
        "their folder, or a saved checkpoint's .json file"
    )


def _snapshot(folder: Path) -> Path:
    """For a repository's folder in the Hub client's cache, the files of its main branch."""
    main = folder / "refs" / "main"
    if isfile(main) and isdir(snapshot := folder / "snapshots" / read_text(main).strip()):
        return snapshot
    return folder


def _from_json(path: Path, quantization: str | None, record: type[Record]) -> Reading:
    document, label = read_json(path), file_label(path)
    if quantization is not None and not is_saved(document):
        return Reading(estimate(path, quantization), label)
    with naming(label):
        fields = read_saved(document, record)
    check_stored_as(str(fields.get("quantization", "")), quantization, label)
    return Reading(fields, label)
