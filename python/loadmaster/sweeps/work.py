"""A spec with its inputs read: all that a thread or another machine needs to plan any of its points."""

import contextlib
import functools
import hashlib
import itertools
import math
import operator
import os
import threading
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from loadmaster import _core
from loadmaster.errors import InfeasibleError, InputError, LoadmasterError, collecting, warn
from loadmaster.limits import SAMPLES
from loadmaster.registry import PLANNERS, Arguments, Loader
from loadmaster.sweeps.rows import SEPARATOR, Cell, Cells, Shape, as_text
from loadmaster.sweeps.spec import Axis, Column, Spec, Unreadable, check_required, is_own, passed
from loadmaster.units import shown

CHUNK_S = 0.5
"""A chunk ends early after this long, so that a run of slow points is neither lost whole nor left to one core."""
_MOST_LOADS = 10_000
"""Different values of one input, such as a workflow with its settings. All are in memory at once."""
_MOST_SEARCHES = 2048
_MOST_LISTED, _LONGEST_VALUE = 16, 120


class Loaded(NamedTuple):
    """What a loader made of one combination of values."""

    arguments: Arguments
    notes: tuple[str, ...] = ()
    failure: str | None = None


class Inputs(NamedTuple):
    """All that one loader made."""

    firsts: dict[int, list[int]]
    """For each axis that it depends on and each step of that, the first step with the same values."""
    loaded: dict[tuple[int, ...], Loaded]
    """By those first steps."""

    def at(self, steps: Sequence[int]) -> Loaded:
        """For the point at these steps of all the axes."""
        return self.loaded[tuple([first[steps[axis]] for axis, first in self.firsts.items()])]


class Resolver:
    """Runs a spec's loaders."""

    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self._folder = spec.path.parent if spec.path else Path()
        self._builtins = set(spec.shape.sweep.builtin_names())
        self._read: dict[Hashable, tuple[object, Any, list[str]]] = {}
        self._notes: list[str] = []
        self.paths = [os.fspath(path) for path in (spec.path, spec.points_path) if path]
        """All that may have named a file."""

    def inputs(self, loader: Loader) -> Inputs:
        """Raises InputError if no combination can be loaded, since then no point could be planned."""
        spec = self._spec
        fixed = {key: value for key, value in spec.fixed.items() if loader.reads(key)}
        columns = {at: own for at, axis in enumerate(spec.axes) if (own := [c for c in axis if loader.reads(c.key)])}
        firsts = {at: _first_alike(own) for at, own in columns.items()}
        distinct = [list(dict.fromkeys(steps)) for steps in firsts.values()]
        if math.prod(map(len, distinct)) > _MOST_LOADS:
            names = " and ".join(column.name for own in columns.values() for column in own)
            raise InputError(f"a sweep may load at most {_MOST_LOADS:,} different values of {names}: narrow the grid")
        loaded = {}
        for steps in itertools.product(*distinct):
            stepped = zip(columns.values(), steps, strict=True)
            given = fixed | {column.key: column.values[step] for own, step in stepped for column in own}
            loaded[steps] = self._load(loader, {key: value for key, value in given.items() if value is not None})
        if all(each.failure for each in loaded.values()):
            raise InputError(str(next(iter(loaded.values())).failure))
        return Inputs(firsts, loaded)

    def _load(self, loader: Loader, given: Arguments) -> Loaded:
        if unreadable := [value for value in given.values() if isinstance(value, Unreadable)]:
            return Loaded({}, failure=unreadable[0].reason)
        with collecting() as self._notes:
            try:
                arguments = loader.load(_nested(given), self._once) if given else {}
            except InputError as error:
                return Loaded({}, failure=str(error))
        return Loaded(arguments, tuple(dict.fromkeys(self._notes)))

    def _once(self, load: Callable[..., Any], source: object, **options: object) -> Any:
        identity = (load, _identity(source), *map(_identity, options.values()))
        if identity not in self._read:
            before = len(self._notes)
            try:
                result = load(self._located(source), **options)
            except InputError as error:
                result = Unreadable(str(error))
            # What was given is kept, so that no other object gets its id.
            self._read[identity] = (source, options), result, self._notes[before:]
        _, result, notes = self._read[identity]
        self._notes += notes
        if isinstance(result, Unreadable):
            raise InputError(result.reason)
        return result

    def _located(self, source: object) -> object:
        """The file beside the spec, if there is one of this name. A stray file never hides a built-in name."""
        if not isinstance(source, str | os.PathLike) or source in self._builtins or not os.fspath(source):
            return source
        beside = self._folder / source
        if self._folder != Path() and os.path.exists(beside):  # noqa: PTH110 (Path.exists raises on a long name)
            source = os.fspath(beside)
        self.paths.append(os.fspath(source))
        return source


def _first_alike(columns: Sequence[Column]) -> list[int]:
    """For each step of an axis, the first with the same values in these columns. It stops at too many to load."""
    seen: dict[Hashable, int] = {}
    firsts = []
    for step, values in enumerate(zip(*(column.values for column in columns), strict=True)):
        firsts.append(seen.setdefault(tuple(map(_identity, values)), step))
        if len(seen) > _MOST_LOADS:
            break
    return firsts


def _identity(value: object) -> Hashable:
    is_counts = type(value) is tuple and all(type(item) is int for item in value)
    return (type(value), value) if is_counts or isinstance(value, str | int | float | Path | Unreadable) else id(value)


def _nested(arguments: Arguments) -> Arguments:
    """With each key such as `limits.ttff` put inside its mapping."""
    whole = {key: value for key, value in arguments.items() if "." not in key}
    for key in [key for key in arguments if "." in key]:
        outer, _, inner = key.partition(".")
        if not isinstance(entries := whole.get(outer, {}), dict):
            raise InputError(f"{key} is an entry of {outer}, which must then be a mapping, not {shown(entries)}")
        whole[outer] = entries | {inner: arguments[key]}
    return whole


class Chunk(NamedTuple):
    """The rows of consecutive points."""

    start: int
    stop: int
    packed_rows: bytes
    seconds: float


class Searches:
    """The latest searches of one sweep in this process, which points share if they differ only in late arguments."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._known: dict[Hashable, tuple[Arguments, Future[Any], list[str]]] = {}

    def result(self, plan: Callable[[Arguments], Any], arguments: Arguments) -> Any:
        """What `plan` gives, raises and warns of. A thread waits for one that has begun the same search."""
        key = frozenset((name, _identity(value)) for name, value in arguments.items())
        # The arguments are kept, so that no other object gets the id of one.
        ours = arguments, Future[Any](), list[str]()
        with self._lock:
            _, future, notes = known = self._known.setdefault(key, ours)
            if len(self._known) > _MOST_SEARCHES:
                del self._known[next(iter(self._known))]
        if known is ours:
            with collecting() as collected:
                try:
                    result = plan(dict(arguments))
                    notes += collected
                    future.set_result(result)
                except BaseException as error:
                    future.set_exception(error)
        result = future.result()
        for note in notes:
            warn(note)
        return result


class Work(NamedTuple):
    """A point is known by its number in grid order, so none exists before it is planned."""

    shape: Shape
    fixed: Arguments
    axes: tuple[Axis, ...]
    """A column has no values here if they are among the inputs, or only labels."""
    inputs: tuple[Inputs, ...]
    stated: dict[str, str]
    """What all points share, in brief, for a reader of the table."""
    fixed_text: str | None

    @classmethod
    def of(cls, spec: Spec, resolver: Resolver) -> "Work":
        """Loads a spec's inputs."""
        loaders = spec.shape.sweep.loaders

        def is_passed(key: str) -> bool:
            return not is_own(key) and not any(loader.reads(key) for loader in loaders)

        axes = [[each if is_passed(each.key) else each._replace(values=()) for each in axis] for axis in spec.axes]
        fixed = {key: passed(key, value) for key, value in spec.fixed.items() if is_passed(key)}
        inputs = [resolver.inputs(loader) for loader in loaders]
        used = tuple(each for each in inputs if each.firsts or each.loaded[()].arguments)
        varied = {column.key for axis in axes for column in axis}
        stated = {key: _in_brief(value) for key, value in spec.fixed.items() if key not in varied}
        return cls(spec.shape, fixed, tuple(map(tuple, axes)), used, stated, _joined(stated))

    @property
    def points(self) -> int:
        return math.prod(len(axis[0].labels) for axis in self.axes)

    @property
    def notes(self) -> list[str]:
        """The distinct warnings from reading the inputs."""
        return list(dict.fromkeys(note for each in self.inputs for one in each.loaded.values() for note in one.notes))

    def fingerprint(self) -> bytes:
        """Changes with anything that could change a row: the spec, what its files held, and this loadmaster.

        It starts with `build()`.
        """
        # The inputs go one at a time, since together they may be large.
        rest = (self._replace(inputs=()), [each.firsts for each in self.inputs])
        digest = hashlib.sha256()
        try:
            for part in (rest, *(one for each in self.inputs for one in each.loaded.values())):
                digest.update(msgspec.msgpack.encode(part, enc_hook=_plain))
        except (RecursionError, OverflowError, UnicodeError):
            raise InputError(
                "the spec has a value that no planner takes: a list that holds itself, a whole number of over 64 bits, "
                "or text that is not valid Unicode"
            ) from None
        return build() + digest.digest()

    def chunk(self, points: range, searches: Searches, is_stopped: Callable[[], bool] = bool) -> Chunk:
        """Plans the first of `points`, and as many more as there is time for."""
        began, rows = time.monotonic(), []
        with collecting() as notes:
            for point in points:
                rows.append(self._row(point, searches, notes))
                notes.clear()
                if time.monotonic() - began > CHUNK_S or is_stopped():
                    break
        return Chunk(points.start, points.start + len(rows), msgspec.msgpack.encode(rows), time.monotonic() - began)

    def could_give(self, point: int, row: Cells) -> bool:
        """Whether a row has this point's values and these fixed arguments, whatever its figures."""
        steps, labels = self._at(point)
        fixed = (self._fixed(steps), self.fixed_text)  # The first release stated nothing that is only implied.
        return point < self.points and [*row[: len(labels)]] == labels and row[-3] in fixed

    def _at(self, point: int) -> tuple[list[int], Cells]:
        """A point's step on each axis, and its labels."""
        steps: list[int] = []
        for axis in reversed(self.axes):
            point, step = divmod(point, len(axis[0].labels))
            steps.insert(0, step)
        return steps, [column.labels[step] for axis, step in zip(self.axes, steps, strict=True) for column in axis]

    def _fixed(self, steps: list[int]) -> str | None:
        if implied := self.shape.sweep.implied:
            with contextlib.suppress(InputError):  # The row's reason has that.
                more = implied(self._arguments(steps, []))
                return _joined({**{key: text for key, text in self.stated.items() if key not in more}, **more})
        return self.fixed_text

    def _row(self, point: int, searches: Searches, notes: list[str]) -> Cells:
        steps, labels = self._at(point)
        status, reason = "error", None
        try:
            status, figures = "ok", self._figures(self._arguments(steps, notes), searches)
        except InfeasibleError as error:
            status, reason = "infeasible", str(error)
        except LoadmasterError as error:
            reason = str(error)
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # A fault of ours, even a panic of the core, must not cost the other points.
            reason = f"loadmaster failed, with {type(error).__name__}: {error}"
        if reason is not None:
            figures, reason = [None] * len(self.shape.sweep.figures), reason.encode(errors="replace").decode()
        warnings = SEPARATOR.join(dict.fromkeys(notes)) if notes else None
        return (*labels, status, *figures, self._fixed(steps), reason, warnings)

    def _arguments(self, steps: list[int], notes: list[str]) -> Arguments:
        arguments = dict(self.fixed)
        for axis, step in zip(self.axes, steps, strict=True):
            for column in axis:
                if column.values and (value := column.values[step]) is not None:
                    if type(value) is Unreadable:
                        raise InputError(value.reason)
                    arguments[column.key] = passed(column.key, value)
        for inputs in self.inputs:
            loaded = inputs.at(steps)
            if loaded.failure:
                raise InputError(loaded.failure)
            arguments |= loaded.arguments
            notes += loaded.notes
        return _nested(arguments) if "." in "".join(arguments) else arguments

    def _figures(self, arguments: Arguments, searches: Searches) -> Cells:
        given, sweep = list(arguments), self.shape.sweep
        try:
            if sweep.late and any(column.key in sweep.late[0] for axis in self.axes for column in axis):
                late, finish = sweep.late
                early = {name: value for name, value in arguments.items() if name not in late}
                result = finish(arguments, searches.result(sweep.plan, early))
            else:
                result = sweep.plan(arguments)
        except (KeyError, TypeError):  # An empty cell may have left out what is required. Asking first would be slow.
            check_required(self.shape.planner, given, "the point")
            raise
        return [get(result) for get in _getters(self.shape.planner)]


@functools.cache
def _getters(planner: str) -> list[Callable[[Any], Cell]]:
    return [figure.get or operator.attrgetter(figure.path) for figure in PLANNERS[planner].sweep.figures]


def _joined(stated: Mapping[str, str]) -> str | None:
    return SEPARATOR.join(f"{key}={text}" for key, text in stated.items()) or None


def _in_brief(value: Any) -> str:
    if getattr(value, "ndim", 0) > 0 or (isinstance(value, list | tuple) and len(value) > _MOST_LISTED):
        return f"{len(value):,} values"
    text = " ".join(as_text(value).encode(errors="replace").decode().split())
    return text if len(text) <= _LONGEST_VALUE else f"{text[: _LONGEST_VALUE - 3]}..."


def build() -> bytes:
    """A digest of this loadmaster."""
    return hashlib.sha256(_core.__version__.encode() + _formulas()).digest()


@functools.cache
def _formulas() -> bytes:
    """Between releases the version stands still, while the formulas and their constants move."""
    paths = (Path(_core.__file__), *sorted((Path(__file__).parents[1] / "data").glob("*.json")))
    return b"".join(hashlib.sha256(path.read_bytes()).digest() for path in paths)


def _plain(value: Any) -> object:
    """What msgspec cannot encode by itself."""
    if isinstance(value, range):
        return "range", value.start, value.stop, value.step
    if isinstance(value, type):
        return value.__name__
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Path):
        return str(value)
    if hasattr(value, "__array__") and not (array := np.asarray(value)).dtype.hasobject and array.size <= SAMPLES:
        return array.dtype.str, array.shape, hashlib.sha256(np.ascontiguousarray(array).view(np.uint8).data).digest()
    raise InputError(f"a sweep cannot take {shown(value)}: give numbers, text, lists, mappings or arrays")
