"""A spec with its inputs resolved: all that a thread or another machine needs to plan any of its points."""

import contextlib
import functools
import hashlib
import math
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from loadmaster import _core
from loadmaster.errors import InfeasibleError, InputError, LoadmasterError
from loadmaster.limits import SAMPLES
from loadmaster.sweeps.axes import Axis, Unreadable
from loadmaster.sweeps.columns import FIGURES, Cells, Shape
from loadmaster.sweeps.keys import Keys, is_label, nested
from loadmaster.sweeps.notes import SEPARATOR, collecting
from loadmaster.sweeps.planners import PLANNERS
from loadmaster.sweeps.planners.planner import Arguments
from loadmaster.sweeps.pricing import with_pricing
from loadmaster.sweeps.resolving import Inputs, Resolver
from loadmaster.sweeps.spec import Spec
from loadmaster.units import shown

CHUNK_S = 0.5
"""A chunk ends early after this long, so that a run of slow points is neither lost whole nor left to one core."""


class Chunk(NamedTuple):
    """The rows of consecutive points."""

    start: int
    stop: int
    packed_rows: bytes
    seconds: float


class Work(NamedTuple):
    """A point is known by its number in grid order, so none exists before it is planned."""

    shape: Shape
    sizes: tuple[int, ...]
    fixed: Arguments
    axes: tuple[Axis, ...]
    """A column has no values here if they are among the inputs, or only labels."""
    inputs: tuple[Inputs, ...]
    fixed_text: str | None

    @classmethod
    def of(cls, spec: Spec, resolver: Resolver) -> "Work":
        """Loads a spec's inputs."""
        loaders = PLANNERS[spec.planner].loaders

        def is_passed(key: str) -> bool:
            return not is_label(key) and not any(loader.reads(key) for loader in loaders)

        axes = [[each if is_passed(each.key) else each._replace(values=()) for each in axis] for axis in spec.axes]
        fixed = {key: value for key, value in spec.fixed.items() if is_passed(key)}
        inputs = [resolver.inputs(loader) for loader in loaders]
        used = tuple(each for each in inputs if each.firsts or each.loaded[()].arguments)
        return cls(spec.shape, spec.sizes, fixed, tuple(map(tuple, axes)), used, spec.fixed_text)

    @property
    def points(self) -> int:
        return math.prod(self.sizes)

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
        except RecursionError:
            raise InputError("the spec has a list or a mapping that holds itself, or is nested too deeply") from None
        except OverflowError:
            raise InputError("the spec has a whole number of over 64 bits, which no planner takes") from None
        except UnicodeError as error:
            raise InputError(f"the spec has text that is not valid Unicode: {shown(error.args[1])}") from None
        return build() + digest.digest()

    def chunk(self, points: range, is_stopped: Callable[[], bool] = bool) -> Chunk:
        """Plans the first of `points`, and as many more as there is time for."""
        began, rows = time.monotonic(), []
        with collecting() as notes:
            for point in points:
                rows.append(self._row(point, notes))
                notes.clear()
                if time.monotonic() - began > CHUNK_S or is_stopped():
                    break
        return Chunk(points.start, points.start + len(rows), msgspec.msgpack.encode(rows), time.monotonic() - began)

    def could_give(self, point: int, row: Cells) -> bool:
        """Whether a row has this point's values and these fixed arguments, whatever its figures."""
        steps, labels = self._at(point)
        return point < self.points and [*row[: len(labels)], row[-3]] == [*labels, self._fixed(steps)]

    def _at(self, point: int) -> tuple[list[int], Cells]:
        """A point's step on each axis, and its labels."""
        steps = list(self.sizes)
        for at in range(len(steps) - 1, -1, -1):
            point, steps[at] = divmod(point, steps[at])
        return steps, [column.labels[step] for axis, step in zip(self.axes, steps, strict=True) for column in axis]

    def _fixed(self, steps: list[int]) -> str | None:
        if self.shape.planner == "serving":
            with contextlib.suppress(InputError):  # The row's reason has that.
                return with_pricing(self.fixed_text, self._arguments(steps, []))
        return self.fixed_text

    def _row(self, point: int, notes: list[str]) -> Cells:
        steps, labels = self._at(point)
        status, reason = "error", None
        try:
            status, figures = "ok", self._figures(self._arguments(steps, notes))
        except InfeasibleError as error:
            status, reason = "infeasible", str(error)
        except LoadmasterError as error:
            reason = str(error)
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # A fault of ours, even a panic of the core, must not cost the other points.
            reason = f"loadmaster failed, with {type(error).__name__}: {error}"
        if reason is not None:
            figures, reason = [None] * len(FIGURES[self.shape.planner]), reason.encode(errors="replace").decode()
        warnings = SEPARATOR.join(dict.fromkeys(notes)) if notes else None
        return (*labels, status, *figures, self._fixed(steps), reason, warnings)

    def _arguments(self, steps: list[int], notes: list[str]) -> Arguments:
        arguments = dict(self.fixed)
        for axis, step in zip(self.axes, steps, strict=True):
            for column in axis:
                if column.values and (value := column.values[step]) is not None:
                    if type(value) is Unreadable:
                        raise InputError(value.reason)
                    arguments[column.key] = value
        for inputs in self.inputs:
            loaded = inputs.at(steps)
            if loaded.failure:
                raise InputError(loaded.failure)
            arguments |= loaded.arguments
            notes += loaded.notes
        return nested(arguments) if "." in "".join(arguments) else arguments

    def _figures(self, arguments: Arguments) -> Cells:
        given = list(arguments)
        try:
            return PLANNERS[self.shape.planner].figures(arguments)
        except (KeyError, TypeError):  # An empty cell may have left out what is required. Asking first would be slow.
            Keys(self.shape.planner).check_whole(given, "the point")
            raise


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
