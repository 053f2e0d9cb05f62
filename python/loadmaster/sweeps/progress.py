"""How far a sweep is, on standard error."""

import contextlib
import shutil
import sys
import time

from loadmaster.units import format_duration

_BAR_WIDTH = 24
_REDRAW_S, _LOG_S = 0.1, 10.0


class Progress:
    """A bar that is redrawn on a terminal. Anywhere else, such as in a log, a line now and then."""

    def __init__(self, total: int, done: int, *, shown: bool | None) -> None:
        self._is_terminal = sys.stderr is not None and sys.stderr.isatty()
        self._is_shown = self._is_terminal if shown is None else shown
        self._total, self._done, self._done_before = total, done, done
        self._began = self._drawn = time.monotonic()
        self._width = 0
        if done:
            self._write(f"Going on from {done:,} of {total:,} points.\n")

    def advance(self, points: int) -> None:
        """Counts some more as done."""
        self._done += points
        now = time.monotonic()
        if now - self._drawn < (_REDRAW_S if self._is_terminal else _LOG_S):
            return
        self._drawn, filled = now, _BAR_WIDTH * self._done // self._total
        line = f"[{'#' * filled:{_BAR_WIDTH}}] {self._done:,} of {self._total:,} points"
        if 0 < (fresh := self._done - self._done_before) < self._total - self._done_before:
            left_s = (now - self._began) / fresh * (self._total - self._done)
            line += f", about {format_duration(max(round(left_s), 1))} left"
        if self._is_terminal:
            line = line[: shutil.get_terminal_size().columns - 1]  # A line that wraps cannot be drawn over.
            self._write(f"\r{line:{self._width}}")
            self._width = len(line)
        else:
            self._write(f"{line}\n")

    def close(self) -> None:
        """Takes the bar away."""
        if self._width:
            self._write(f"\r{'':{self._width}}\r")

    def _write(self, text: str) -> None:
        if self._is_shown and sys.stderr is not None:
            with contextlib.suppress(OSError):  # A closed terminal or a full log is no reason to stop.
                print(text, end="", file=sys.stderr, flush=True)
