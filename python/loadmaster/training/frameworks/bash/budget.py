"""A bound on the work of following a script, since a few lines that double a variable would fill any memory."""

from collections.abc import Iterator
from contextlib import contextmanager

from loadmaster.errors import InputError

MAX_STEPS = 50_000
# Either takes up to some 10 microseconds.
_CHARACTERS_IN_A_STEP = 64


class Budget:
    """A step is a word or a command that is read, or a piece of a word that is expanded."""

    def __init__(self) -> None:
        self._characters = self._for_sourced = MAX_STEPS * _CHARACTERS_IN_A_STEP
        self._is_sourcing = False

    @contextmanager
    def sourcing(self) -> Iterator[None]:
        """Sourced files share a budget of their own, so that a long set-up of the environment stops no script."""
        if self._is_sourcing:
            yield
            return
        own, self._characters, self._is_sourcing = self._characters, self._for_sourced, True
        try:
            yield
        finally:
            self._for_sourced, self._characters, self._is_sourcing = self._characters, own, False

    def spend(self, *, steps: int = 0, characters: int = 0) -> None:
        """Raises InputError when there is none left."""
        self._characters -= steps * _CHARACTERS_IN_A_STEP + characters
        if self._characters < 0:
            raise InputError(f"the script takes more than {MAX_STEPS:,} steps to follow: give the run's log")
