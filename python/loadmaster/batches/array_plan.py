"""What the plans that hold arrays share: saving and loading, lists of bins, and the view of a score and its bound."""

import itertools
import math
import operator
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar, TypeAlias, TypeVar, get_args, overload

import msgspec
import numpy as np

from loadmaster import _core, limits
from loadmaster.errors import InputError, naming
from loadmaster.files.arrays import check_count, size_of
from loadmaster.files.records import known_fields, strictly, without_format
from loadmaster.files.writing import whole_file
from loadmaster.results.document import Bar, Bars, Figures, Table
from loadmaster.results.result import SavedResult
from loadmaster.results.wording import counted
from loadmaster.units import format_count, shown

# Not NDArray, whose spelling changes between NumPy releases: `_array` reads the type of the entries from these.
Int32s: TypeAlias = np.ndarray[Any, np.dtype[np.int32]]
Int64s: TypeAlias = np.ndarray[Any, np.dtype[np.int64]]
Floats: TypeAlias = np.ndarray[Any, np.dtype[np.float64]]
Flags: TypeAlias = np.ndarray[Any, np.dtype[np.bool_]]
Plan = TypeVar("Plan", bound="ArrayPlan")

GIVEN_COSTS = "Time is in proportion to load, which is the sum of the costs that were given, or else of the tokens."
_AT_ONCE = 2**14
"""The entries that are turned into Python's objects at a time."""
_LISTS_AT_ONCE = 256
"""Many more would set off the garbage collector."""


class ArrayPlan(SavedResult, frozen=True, eq=False, dict=True):
    """Its arrays are read-only. What is derived from them is worked out when first asked for."""

    _COLUMNS: ClassVar[dict[str, int]] = {}
    """The width of each field that is a table, which JSON cannot show for an empty one."""

    def __post_init__(self) -> None:
        for name, width in self._COLUMNS.items():
            msgspec.structs.force_setattr(self, name, getattr(self, name).reshape(-1, width))
        for value in msgspec.structs.astuple(self):
            if isinstance(value, np.ndarray):
                read_only(value)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, type(self)):
            return NotImplemented
        pairs = zip(msgspec.structs.astuple(self), msgspec.structs.astuple(other), strict=True)
        return all(np.array_equal(a, b) if isinstance(a, np.ndarray) else a == b for a, b in pairs)

    def __ne__(self, other: object) -> bool:  # msgspec's own compares identities.
        return not self == other

    __hash__ = None  # type: ignore[assignment]

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON values, which `load_plan` reads back."""
        return msgspec.json.decode(b"".join(self._json()), type=dict[str, Any])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the plan as JSON, whole or not at all."""
        with whole_file(path) as file:
            file.writelines(itertools.chain(self._json(), [b"\n"]))

    def _json(self) -> Iterator[bytes]:
        """`to_dict` in small pieces, since a list of millions of numbers takes ten times the memory of their array."""
        return _encoded({"format": f"loadmaster.{self._KIND}/1", **msgspec.structs.asdict(self)})

    def _is_whole(self) -> bool:
        """Whether its fields agree with each other, as they may not in a file that was edited."""
        raise NotImplementedError

    @classmethod
    def _read(cls: type[Plan], saved: Mapping[str, Any]) -> Plan:
        fields = known_fields(without_format(saved, cls._KIND), cls.__struct_fields__, "the plan")
        for field in msgspec.structs.fields(cls):  # msgspec would index an array by the names of a record's fields.
            if hasattr(field.type, "__struct_fields__"):
                known_fields(fields.get(field.name), field.type.__struct_fields__, field.name)
        plan: Plan = strictly(fields, cls, problem := f"not a whole {cls._KIND} plan", dec_hook=_array)
        with naming(problem):
            _check_values(plan, "")
            if not plan._is_whole():
                raise InputError("its arrays, its counts and its options do not agree")
        return plan


def read_only(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """The same array, which can no longer be written to."""
    array.setflags(write=False)
    return array


def numbers_below(array: Int32s, bound: int, *, least: int = 0) -> bool:
    """Whether an array is a list of numbers from `least` up to `bound`."""
    return array.ndim == 1 and bool(((array >= least) & (array < bound)).all())


def digest(arrays: Iterable[np.ndarray[Any, Any]]) -> str:
    """A short name for the contents of arrays, the same on every platform."""
    import hashlib  # It loads OpenSSL, which most callers have no use for.

    summed = hashlib.sha256()
    for array in arrays:
        summed.update(np.ascontiguousarray(array, array.dtype.newbyteorder("<")).data)
    return summed.hexdigest()[:16]


def _encoded(value: object) -> Iterator[bytes]:
    if isinstance(value, ArrayPlan):
        yield from _encoded(msgspec.structs.asdict(value))
    elif isinstance(value, dict):
        for index, (name, item) in enumerate(value.items()):
            yield (b"," if index else b"{") + msgspec.json.encode(name) + b":"
            yield from _encoded(item)
        yield b"}"
    elif isinstance(value, np.ndarray):
        rows = max(_AT_ONCE // max(value[:1].size, 1), 1)
        yield b"["
        for first in range(0, len(value), rows):
            yield (b"," if first else b"") + msgspec.json.encode(value[first : first + rows].tolist())[1:-1]
        yield b"]"
    else:
        yield msgspec.json.encode(value)


def _array(kind: Any, values: Any) -> np.ndarray[Any, Any]:
    """msgspec adds the field's name to a ValueError, which an InputError is."""
    (dtype,) = get_args(get_args(kind)[1])
    rows = size_of(values) or 0
    width = size_of(values[0]) if rows and isinstance(values, list | tuple | np.ndarray) else None
    check_count(rows * (width or 1), "an array", most=8 * limits.SAMPLES, bytes_each=5)
    found = np.asarray(values)
    if found.ndim and found.dtype.kind in "iuf":
        with np.errstate(invalid="ignore"):
            if ((array := found.astype(dtype)) == found).all() and np.isfinite(array).all():
                return array
    raise ValueError(f"Expected an array of {np.dtype(dtype)}")


def _check_values(value: object, name: str) -> None:
    """Refuses what has the right type but is in no plan, and so would fail when it is printed or saved."""
    if isinstance(value, ArrayPlan):
        for field, item in msgspec.structs.asdict(value).items():
            _check_values(item, field)
    elif isinstance(value, tuple):
        for item in value:
            _check_values(item, name)
    elif isinstance(value, np.ndarray) and (least := value.min(initial=0)) < (-1 if name == "bin_of" else 0):
        raise InputError(f"{name} cannot hold {least}")
    elif (
        (isinstance(value, str) and not value.isprintable())
        or (isinstance(value, int) and not 0 <= value < 2**64)
        or (isinstance(value, float) and not math.isfinite(value))
    ):
        raise InputError(f"{name} cannot be {shown(value)}")


class Bins(Sequence[list[int]]):
    """The samples of each bin. A list is made only when it is asked for."""

    order: Int32s
    """The samples, bin after bin."""
    offsets: Int32s
    """Where each bin starts in `order`, and then where the last one ends."""

    def __init__(self, order: Int32s, offsets: Int32s) -> None:
        self.order, self.offsets = read_only(order), read_only(np.ascontiguousarray(offsets))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @overload
    def __getitem__(self, index: int) -> list[int]: ...
    @overload
    def __getitem__(self, index: slice) -> list[list[int]]: ...
    def __getitem__(self, index: int | slice) -> list[int] | list[list[int]]:
        if isinstance(index, slice):
            bins = range(len(self))[index]
            return _core.group_lists(self.order, self.offsets, bins.start, bins.step if bins[1:] else 1, len(bins))
        if not -len(self) <= (at := operator.index(index)) < len(self):
            raise IndexError(f"bin {at:,} is out of range for {counted(len(self), 'bin')}")
        at %= len(self)
        samples: list[int] = self.order[self.offsets[at] : self.offsets[at + 1]].tolist()
        return samples

    def __iter__(self) -> Iterator[list[int]]:
        return self._every(0, 1)

    def _every(self, start: int, step: int) -> Iterator[list[int]]:
        span = step * _LISTS_AT_ONCE
        return itertools.chain.from_iterable(self[at : at + span : step] for at in range(start, len(self), span))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Sequence):
            return NotImplemented
        return len(self) == len(other) and all(map(operator.eq, self, other))

    __hash__ = None  # type: ignore[assignment]

    def __reduce__(self) -> tuple[type["Bins"], tuple[Int32s, Int32s]]:
        return type(self), (self.order, self.offsets)  # Unpickled arrays can be written to.

    def __repr__(self) -> str:
        return f"<{counted(len(self), 'bin')} of {counted(len(self.order), 'sample')}>"


def grouped(bin_of: Int32s, bins: int) -> Bins:
    """Each bin's samples are in rising order. A sample whose bin is -1 is in none."""
    return Bins(*_core.group(bin_of, bins))


class Regrouping:
    """What a trainer needs to put samples into groups, and their results back in order."""

    __slots__ = ()

    def _groups(self) -> Bins:
        """The samples of each group that has a load."""
        raise NotImplementedError

    @cached_property
    def _bins(self) -> Bins:
        return self._groups()

    @property
    def indices(self) -> list[list[int]]:
        """The samples behind each of `loads`."""
        return list(self._bins)

    @property
    def order(self) -> Int32s:
        """`indices` end to end: `batch[order]` has the groups one after the other."""
        return self._bins.order

    @cached_property
    def inverse(self) -> Int32s:
        """Undoes `order`: `batch[order][inverse]` is `batch`."""
        inverse = np.empty_like(self.order)
        inverse[self.order] = np.arange(len(inverse))
        return read_only(inverse)


def saving(before: float, after: float) -> str:
    """As a share of what it was before."""
    return f"{1 - after / before if before else 0:.1%}"


def score_figures(name: str, before: float, after: float, bound: float | None) -> Figures:
    """The score, what balancing saved, and the gap."""
    return {
        name: (format_count(after), f"{format_count(before)} before"),
        "Gap": (f"{after / bound - 1:.3%}", "over the lower bound") if bound else None,
    }


def gap_in_words(is_optimal: bool, gap: float | None) -> str:
    """How much better another plan could be."""
    if is_optimal:
        return "The plan is optimal: it is proved that no other does better."
    if gap is None:
        return "No useful lower bound is known for this objective, so a better plan may exist."
    return f"The plan is at most {max(gap, 1e-5):.3%} above the best that is possible."


def against_bound(measure: str, scores: Mapping[str, float], bound: float | None, detail: bool) -> Bars | Table:
    """The scores before and after, and how far each is over the bound if there is one above zero."""
    rows = [(name, score, f"{max(score / bound - 1, 0):.4%}" if bound else "") for name, score in scores.items()]
    if bound:
        rows.append(("lower bound", bound, ""))
    if not detail:
        cells = [[name, f"{score:,.7g}", over] for name, score, over in rows]
        return Table(["", measure, "over the bound"], cells).filled()
    return Bars(
        [
            Bar(name, score, format_count(score) + (over and f", {over} over the bound"), plain=at != 1)
            for at, (name, score, over) in enumerate(rows)
        ]
    )
