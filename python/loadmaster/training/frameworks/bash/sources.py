"""The files that a script is made of, and places in them."""

import contextlib
import os
import re
from bisect import bisect_right
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from loadmaster.errors import InputError
from loadmaster.files.text import clean_text, opened
from loadmaster.training.frameworks.bash.budget import Budget
from loadmaster.units import masked

MAX_SCRIPT_BYTES = 2**19
_MOST_PARTS = 8

# What a word processor or a web page makes of quotes and hyphens.
_TYPOGRAPHY = str.maketrans(
    {"\u2018": "'", "\u2019": "'", "\u201c": '"', "\u201d": '"', "\u2013": "--", "\u2014": "--"}
)


class Source:
    """The script, or a file that it sources."""

    def __init__(self, text: str, path: Path, *, is_sourced: bool = False) -> None:
        self.text, self.path = text.translate(_TYPOGRAPHY), path
        self._suffix = f" of {masked(path.name)}" if is_sourced else ""
        self._line_ends = [match.end() for match in re.finditer("\n", self.text)]

    def line(self, at: int) -> str:
        """The line of the character at this index, in the words of a message."""
        return f"line {bisect_right(self._line_ends, at) + 1}{self._suffix}"


class Place(NamedTuple):
    """Where a command is written. Results name its line and never its text, which may hold a token or a password."""

    source: Source
    start: int
    end: int

    @property
    def text(self) -> str:
        """As it is written."""
        return self.source.text[self.start : self.end]

    @property
    def line(self) -> str:
        """Its first."""
        return self.source.line(self.start)

    def line_of(self, part: str, budget: Budget) -> str:
        """The line on which a part of the command starts. A part that is continued has lost its backslashes."""
        budget.spend(characters=(self.end - self.start) // 1024)
        found = (self.source.text.find(head, self.start, self.end) for head in (part, *part.split()[:1]))
        return self.source.line(next((at for at in found if at >= 0), self.start))


def find_file(name: str, folders: list[Path]) -> Path | None:
    """Looks in `folders`, and for a name with a folder also above the first: scripts are run from a project's root."""
    above = folders[0].parents if "/" in name.removeprefix("./") else ()
    # os.path answers for a name that is too long or has no home, where pathlib raises. A pipe is not a file.
    paths = (folder / os.path.expanduser(name) for folder in (*folders, *above))  # noqa: PTH111
    return next(filter(os.path.isfile, paths), None)


def find_moved(name: str, folder: Path) -> Path | None:
    """For an absolute path of another machine, the file near `folder` that has the longest end of that path."""
    parts = Path(name).parts[1:][-_MOST_PARTS:] if name.startswith(("/", "~")) else ()
    found = (find_file("/".join(parts[at:]), [folder]) for at in range(len(parts)))
    return next(filter(None, found), None)


def find_matches(pattern: str, folders: list[Path], budget: Budget) -> list[Path]:
    """The files of a name with wildcards in its last part, in the shell's order, from the first folder that has any."""
    inner, last = os.path.split(pattern)
    above = folders[0].parents if inner.strip("./") else ()
    for folder in (*folders, *above) if re.search(r"[*?[]", last) else ():
        with contextlib.suppress(OSError, ValueError):
            paths = sorted((folder / os.path.expanduser(inner)).iterdir())  # noqa: PTH111
            budget.spend(steps=len(last), characters=len(paths))
            if found := [path for path in paths if path.name[0] != "." and fnmatchcase(path.name, last)]:
                return found
    return []


def read_sourced(path: Path, budget: Budget) -> Source:
    """Raises InputError for a file that is too large or is not text."""
    with opened(path) as file:
        data = file.read(MAX_SCRIPT_BYTES + 1)
    budget.spend(steps=10, characters=len(data))
    if len(data) > MAX_SCRIPT_BYTES:
        raise InputError("it is too large for a script")
    return Source(clean_text(data, "it") if data.strip() else "", path, is_sourced=True)
