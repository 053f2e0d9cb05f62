"""The finished chunks of a sweep, in an SQLite file, whose commits are atomic and whose lock dies with its process."""

import contextlib
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from loadmaster.inputs.reading import file_label
from loadmaster.records.errors import InputError, warn
from loadmaster.sweeps.columns import Cells
from loadmaster.sweeps.work import Chunk

_SCHEMA = "CREATE TABLE IF NOT EXISTS chunks (work BLOB, start INT, stop INT, packed BLOB, PRIMARY KEY (work, start))"


class Store:
    """Each chunk is filed under its work's fingerprint, and is never read for any other."""

    def __init__(self, database: sqlite3.Connection, fingerprint: bytes) -> None:
        self._database, self._work = database, fingerprint

    def missing(self, points: int) -> list[range]:
        """The points that have no row yet."""
        gaps, reached = [], 0
        query = "SELECT start, stop FROM chunks WHERE work = ? ORDER BY start"
        for start, stop in self._database.execute(query, (self._work,)):
            gaps += [range(reached, start)] * (reached < start)
            reached = stop
        return gaps + [range(reached, points)] * (reached < points)

    def rows_of_others(self) -> int:
        """How many rows are of other work."""
        query = "SELECT TOTAL(stop - start) FROM chunks WHERE work != ?"
        return int(self._database.execute(query, (self._work,)).fetchone()[0])

    def add(self, chunks: Iterable[Chunk]) -> None:
        """Keeps all of them or none."""
        with self._database:
            entries = ((self._work, chunk.start, chunk.stop, chunk.packed_rows) for chunk in chunks)
            self._database.executemany("INSERT OR IGNORE INTO chunks VALUES (?, ?, ?, ?)", entries)

    def rows(self) -> Iterator[Cells]:
        """In grid order."""
        query = "SELECT packed FROM chunks WHERE work = ? ORDER BY start"
        for (packed,) in self._database.execute(query, (self._work,)):
            yield from msgspec.msgpack.decode(packed)


def partial_path(output: Path) -> Path:
    """Where the chunks for an output are kept until it is whole."""
    return output.expanduser().with_name(f"{output.name}.partial")


@contextlib.contextmanager
def open_store(output: Path | None, fingerprint: bytes) -> Iterator[Store]:
    """The store beside `output`, or else a temporary one. It is kept only if it has rows and the block fails."""
    path = output and partial_path(output)
    label = file_label(path) if path else "a temporary file"
    is_spent = False
    try:
        with contextlib.closing(sqlite3.connect(path.absolute() if path else "", timeout=0)) as database:
            database.execute("PRAGMA locking_mode = EXCLUSIVE")  # The lock is then held between commits too.
            database.execute("BEGIN EXCLUSIVE")
            database.execute(_SCHEMA)
            database.commit()
            store = Store(database, fingerprint)
            if others := store.rows_of_others():
                warn(
                    f"{label} has {others:,} rows from another spec, other input files or another version: none is used"
                )
            try:
                yield store
            except BaseException:
                is_spent = database.execute("SELECT 1 FROM chunks LIMIT 1").fetchone() is None
                raise
            is_spent = True
    except (sqlite3.Error, msgspec.DecodeError) as error:
        raise InputError(_failure(label, error, is_kept=bool(path))) from None
    finally:
        if path and is_spent:
            with contextlib.suppress(OSError):
                path.unlink()


def _failure(label: str, error: Exception, *, is_kept: bool) -> str:
    if "locked" in str(error):
        return f"another sweep is writing {label}: wait for it, or give this one another output"
    if not isinstance(error, sqlite3.OperationalError):
        return f"{label} is damaged, or is not a sweep's: delete it to start again"
    remedy = "the same sweep goes on from what it holds" if is_kept else "give the sweep an output"
    return f"cannot write {label}: {error}: free some space or check the folder, and {remedy}"
