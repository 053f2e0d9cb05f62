"""The planners' warnings: kept with the row that gave them, and shown once each."""

import contextlib
import threading
import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from loadmaster.errors import LoadmasterWarning, warn

SEPARATOR = " | "

_MOST_SHOWN = 5


class _Diversion:
    """Python's warnings go to one hook for the whole process, so all sweeps share one that sorts them by thread."""

    def __init__(self) -> None:
        self.local = threading.local()
        self._lock, self._users, self._restoring = threading.Lock(), 0, contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._restoring.enter_context(warnings.catch_warnings())
                warnings.simplefilter("always", LoadmasterWarning)
                self._show, warnings.showwarning = warnings.showwarning, self._divert
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._restoring.close()

    def _divert(self, message: Warning | str, category: type[Warning], *where: Any, **more: Any) -> None:
        notes = getattr(self.local, "notes", None)
        if notes is not None and issubclass(category, LoadmasterWarning):
            notes.append(str(message))
        else:
            self._show(message, category, *where, **more)


DIVERSION = _Diversion()


@contextlib.contextmanager
def collecting() -> Iterator[list[str]]:
    """A list that takes this thread's warnings, and no other thread's."""
    with DIVERSION:
        DIVERSION.local.notes = notes = list[str]()
        try:
            yield notes
        finally:
            DIVERSION.local.notes = None


def summarize(cells: Iterable[Any], shown_before: Collection[str]) -> None:
    """Issues the first few distinct warnings in a column of them, each with its number of rows."""
    counts: Counter[str] = Counter()
    others = 0
    for cell in filter(None, cells):
        notes = [note for note in cell.split(SEPARATOR) if note not in shown_before]
        for note in notes:
            if note in counts or len(counts) < _MOST_SHOWN:
                counts[note] += 1
        others += any(note not in counts for note in notes)
    for note, count in counts.items():
        warn(f"in {count:,} row{'s' * (count > 1)}: {note}")
    if others:
        warn(f"other warnings are in {others:,} row{'s' * (others > 1)}: see the column warnings")
