"""A bound on the work of following a script, since a few lines that double a variable would fill any memory."""

from loadmaster.records.errors import InputError

MAX_STEPS = 50_000
# Either takes up to some 10 microseconds.
_CHARACTERS_IN_A_STEP = 64


class Budget:
    """A step is a word or a command that is read, or a piece of a word that is expanded."""

    def __init__(self) -> None:
        self._characters = MAX_STEPS * _CHARACTERS_IN_A_STEP

    def spend(self, *, steps: int = 0, characters: int = 0) -> None:
        """Raises InputError when there is none left."""
        self._characters -= steps * _CHARACTERS_IN_A_STEP + characters
        if self._characters < 0:
            raise InputError(f"the script takes more than {MAX_STEPS:,} steps to follow: give the run's log")
