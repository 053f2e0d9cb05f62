"""The exceptions and the warning that loadmaster raises, and the words that their messages share."""

import importlib
import re
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

SPELLINGS: ContextVar[Mapping[str, str]] = ContextVar("spellings")
"""Set by the command line: the flag of each argument."""
COMMAND: ContextVar[tuple[str, ...]] = ContextVar("command", default=())
"""Set by the command line too: what was typed, quoted, with each flag beside its value. A private value is `...`."""
_COLLECTED: ContextVar[list[str]] = ContextVar("collected")


class LoadmasterError(Exception):
    """The base of every error that loadmaster raises on purpose."""


class InputError(LoadmasterError, ValueError):
    """An input is wrong. The message is one line: what, its value, and what would be right."""

    def __init__(self, reason: str, places: tuple[str, ...] = ()) -> None:
        super().__init__(": ".join((*places, reason)))
        self.reason = reason
        """The message without its places."""
        self.places = places
        """Where the fault is, from the outside in: a file, then an entry in it."""


class NoLegalLayoutError(InputError):
    """Every layout breaks a constraint on this cluster, though perhaps not on one of another size."""


class InfeasibleError(LoadmasterError):
    """The inputs are right, but nothing fits. The message says what came closest and what to change."""

    def __init__(
        self, message: str, *, nearest: Any = None, overshoot_bytes: int | None = None, fewest_gpus: int | None = None
    ) -> None:
        super().__init__(message)
        self.nearest = nearest
        """What came closest: for training, the estimate of the layout that needs least memory."""
        self.overshoot_bytes = overshoot_bytes
        """How much more memory than a GPU has it needs."""
        self.fewest_gpus = fewest_gpus
        """The fewest GPUs of the same type that would do, if any were found."""


class LoadmasterWarning(UserWarning):
    """An input was read with a guess that the user should know about."""


class naming:  # A class, since tables enter it for every row, and a generator would be slow.
    """Puts `where`, such as a file's name, in front of any `InputError` raised inside."""

    def __init__(self, where: str) -> None:
        self.where = where

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, InputError):
            raise InputError(error.reason, (self.where, *error.places)) from None


def named(argument: str) -> str:
    """An argument as the caller spells it: `global_batch` in Python, and `--global-batch` under a command."""
    return SPELLINGS.get({}).get(argument, argument)


def as_given(argument: str, value: object) -> str:
    """An argument with a value, as the caller would type them: `loss=chunked`, or `--loss chunked`."""
    if named(argument) == argument:
        return f"{argument}={value}"
    return named(argument) if value is True else f"{named(argument)} {value}"


def warn(message: str) -> None:
    """Issues a `LoadmasterWarning` that points at the user's line: the first frame outside loadmaster."""
    if (notes := _COLLECTED.get(None)) is not None:
        notes.append(message)
        return
    frame, levels = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "loadmaster":
        frame, levels = frame.f_back, levels + 1
    warnings.warn(message, LoadmasterWarning, stacklevel=levels)


@contextmanager
def collecting() -> Iterator[list[str]]:
    """A list that takes this thread's warnings. `warnings.catch_warnings` would take those of every thread."""
    token = _COLLECTED.set(notes := list[str]())
    try:
        yield notes
    finally:
        _COLLECTED.reset(token)


# The module that shows an extra to be there, and its least version in pyproject.toml. Advice names the requirement,
# since that command works however loadmaster was installed.
_EXTRAS = {
    "chat": ("transformers", "5"),
    "data": ("pyarrow.parquet", "15"),
    "hub": ("huggingface_hub", "0.30"),
    "ray": ("ray", "2.40"),
    "torch": ("torch", "2.6"),  # Before that, a file could run code in spite of `weights_only`.
}


def require_extra(extra: str, task: str) -> None:
    """Raises InputError with the install command, unless the extra that `task` needs is there and recent enough."""
    module, least = _EXTRAS[extra]
    package = module.partition(".")[0]
    advice = f'run pip install "{package}>={least}"'
    try:
        importlib.import_module(module)
    except ImportError:
        raise InputError(f"{task} needs the {extra} extra: {advice}") from None
    found = getattr(importlib.import_module(package), "__version__", least)
    if _release(found) < _release(least):
        raise InputError(f"{task} needs {package} {least} or later, not {found}: {advice}")


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"[0-9]+", version)]
