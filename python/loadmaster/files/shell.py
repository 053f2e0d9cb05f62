"""Users' text in a POSIX shell."""

import shlex


def quote(*words: object) -> str:
    """The words as the shell must see them to pass each on unchanged."""
    return shlex.join(map(str, words))
