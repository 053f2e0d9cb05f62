"""Reads every file, model and workflow that a spec names, once, before any point is planned."""

import itertools
import math
import os
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, NamedTuple

from loadmaster.inputs.model import Model
from loadmaster.inputs.workflow import Workflow
from loadmaster.records.errors import InputError
from loadmaster.sweeps.axes import Unreadable
from loadmaster.sweeps.keys import nested
from loadmaster.sweeps.notes import collecting
from loadmaster.sweeps.planners.planner import Arguments, Loader
from loadmaster.sweeps.spec import Spec

_MOST_COMBINATIONS = 1_000_000


class Loaded(NamedTuple):
    """What a loader made of one combination of values."""

    arguments: Arguments
    notes: tuple[str, ...] = ()
    failure: str | None = None


class Inputs(NamedTuple):
    """All that one loader made, by the steps of the axes that it depends on."""

    axes: tuple[int, ...]
    loaded: dict[tuple[int, ...], Loaded]


class Resolver:
    """Runs a spec's loaders."""

    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self._folder = spec.path.parent if spec.path else Path()
        self._builtins = {*Model.builtin_names(), *Workflow.builtin_names()}
        self._read: dict[Hashable, tuple[object, Any, list[str]]] = {}
        self._notes: list[str] = []
        self.paths = [os.fspath(path) for path in (spec.path, spec.points_path) if path]
        """All that may have named a file."""

    def inputs(self, loader: Loader) -> Inputs:
        """Raises InputError if no combination can be loaded, since then no point could be planned."""
        spec = self._spec
        fixed = {key: value for key, value in spec.fixed.items() if belongs(key, loader)}
        columns = {at: own for at, axis in enumerate(spec.axes) if (own := [c for c in axis if belongs(c.key, loader)])}
        sizes = [spec.sizes[at] for at in columns]
        if math.prod(sizes) > _MOST_COMBINATIONS:
            names = " and ".join(column.name for own in columns.values() for column in own)
            raise InputError(f"there are over {_MOST_COMBINATIONS:,} values of {names} to load: narrow the grid")
        alike: dict[Hashable, Loaded] = {}
        loaded = {}
        for steps in itertools.product(*map(range, sizes)):
            stepped = zip(columns.values(), steps, strict=True)
            given = fixed | {column.key: column.values[step] for own, step in stepped for column in own}
            if (identity := tuple(map(_identity, given.values()))) not in alike:
                alike[identity] = self._load(loader, {key: value for key, value in given.items() if value is not None})
            loaded[steps] = alike[identity]
        if all(each.failure for each in alike.values()):
            raise InputError(next(iter(alike.values())).failure)
        return Inputs(tuple(columns), loaded)

    def _load(self, loader: Loader, given: Arguments) -> Loaded:
        if unreadable := [value for value in given.values() if isinstance(value, Unreadable)]:
            return Loaded({}, failure=unreadable[0].reason)
        with collecting() as self._notes:
            try:
                arguments = loader.load(nested(given), self._once) if given else {}
            except InputError as error:
                return Loaded({}, failure=str(error))
        return Loaded(arguments, tuple(dict.fromkeys(self._notes)))

    def _once(self, load: Callable[..., Any], source: object, **options: object) -> Any:
        identity = (load, _identity(source), repr(options))
        if identity not in self._read:
            before = len(self._notes)
            try:
                result = load(self._located(source), **options)
            except InputError as error:
                result = Unreadable(str(error))
            # The source is kept so that no other object gets its id.
            self._read[identity] = source, result, self._notes[before:]
        _, result, notes = self._read[identity]
        self._notes += notes
        if isinstance(result, Unreadable):
            raise InputError(result.reason)
        return result

    def _located(self, source: object) -> object:
        """The file beside the spec, if there is one of this name."""
        if not isinstance(source, str | os.PathLike) or source in self._builtins or not os.fspath(source):
            return source
        beside = self._folder / source
        if self._folder != Path() and os.path.exists(beside):  # noqa: PTH110 (Path.exists raises on a long name)
            source = os.fspath(beside)
        self.paths.append(os.fspath(source))
        return source


def belongs(key: str, loader: Loader) -> bool:
    """Whether a key, which may be an entry of a mapping, is one that a loader reads."""
    return key.partition(".")[0] in loader.keys


def _identity(value: object) -> Hashable:
    return (type(value).__name__, value) if isinstance(value, str | int | float | Path | Unreadable) else id(value)
