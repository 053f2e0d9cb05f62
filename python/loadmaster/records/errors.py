"""The exceptions and the warning that loadmaster raises."""

from collections.abc import Iterable
from difflib import get_close_matches


class LoadmasterError(Exception):
    """The base of every error that loadmaster raises on purpose."""


class InputError(LoadmasterError, ValueError):
    """An input is wrong. The message is one line: what, its value, and what would be right."""


class LoadmasterWarning(UserWarning):
    """An input was read with a guess that the user should know about."""


def did_you_mean(word: object, choices: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest choice, or else all of them."""
    by_folded = {choice.casefold(): choice for choice in choices}
    if close := get_close_matches(str(word).casefold(), by_folded, n=1):
        return f"did you mean {by_folded[close[0]]!r}?"
    return f"choose from {', '.join(by_folded.values())}"
