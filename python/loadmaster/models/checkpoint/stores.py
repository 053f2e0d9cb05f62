"""A place that holds a checkpoint's files, and the one that is a folder on this machine."""

# os.path answers where pathlib raises, and does not resolve links.
# ruff: noqa: PTH100, PTH110, PTH112, PTH113

import os
from collections.abc import Iterator, KeysView, Sequence
from os.path import abspath, exists, isdir, isfile
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from loadmaster.errors import InputError
from loadmaster.files.text import file_label, opened, read_text


class Piece(NamedTuple):
    """Some bytes of a file."""

    data: bytes
    file_bytes: int
    """The size of the whole file."""


class Store(Protocol):
    """Files by name, with `/` between folders."""

    name: str
    """What to call the model."""

    def names(self) -> KeysView[str]:
        """Its files, in order."""

    def label(self, name: str = "") -> str:
        """How a message names a file, or the store itself."""

    def text(self, name: str) -> str:
        """A whole text file."""

    def read(self, name: str, start: int, end: int) -> Piece:
        """The bytes from `start` up to `end`, or to the end of the file."""

    def starts(self, names: Sequence[str], end: int) -> Iterator[Piece]:
        """The first bytes of each file."""

    def whereabouts(self, first_part: str | None) -> dict[str, Any]:
        """The fields of a checkpoint that say where it is. `first_part` is given for a GGUF."""


class Folder:
    """A folder. Links are not resolved: in the Hub's cache, only the link has a file's name and its siblings."""

    def __init__(self, path: Path) -> None:
        self._given = path
        self._names: dict[str, None] | None = None
        self._path = Path(abspath(path))
        repository = self._path.parent.parent.name
        is_snapshot = self._path.parent.name == "snapshots" and repository.startswith("models--")
        self.name = repository.removeprefix("models--").replace("--", "/") if is_snapshot else self._path.name

    def names(self) -> KeysView[str]:
        if self._names is None:
            self._names = dict.fromkeys(self._listed())
        return self._names.keys()

    def _listed(self) -> list[str]:
        """Its files, and the GGUF files one folder down, where repositories keep each split quantization."""
        try:
            entries = os.listdir(self._given)  # noqa: PTH208
        except OSError as error:
            raise InputError(f"{self.label()} cannot be listed: {(error.strerror or str(error)).lower()}") from None
        folders = [entry for entry in entries if isdir(self._given / entry)]
        nested = (f"{folder}/{path.name}" for folder in folders for path in _gguf_files(self._given / folder))
        return sorted({*entries, *nested}.difference(folders))

    def label(self, name: str = "") -> str:
        return file_label(self._given / name)

    def text(self, name: str) -> str:
        return read_text(self._regular(name))

    def read(self, name: str, start: int, end: int) -> Piece:
        with opened(self._regular(name)) as file:
            file.seek(start)
            return Piece(file.read(end - start), os.fstat(file.fileno()).st_size)

    def starts(self, names: Sequence[str], end: int) -> Iterator[Piece]:
        return (self.read(name, 0, end) for name in names)

    def whereabouts(self, first_part: str | None) -> dict[str, Any]:
        return {"location": "local", "source": str(self._path / (first_part or ""))}

    def _regular(self, name: str) -> Path:
        path = self._given / name
        if os.path.islink(path) and not exists(path):  # noqa: PTH114
            raise InputError(f"{self.label(name)} is a link to a file that does not exist: download it again")
        if exists(path) and not isfile(path):  # Opening a pipe would wait for ever.
            raise InputError(f"{self.label(name)} is not a regular file")
        return path


def _gguf_files(folder: Path) -> list[Path]:
    try:
        return list(folder.glob("*.gguf"))
    except OSError:
        return []
