"""The base of the plans that hold arrays: frozen, comparable, and saved as JSON."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, TypeAlias, TypeVar, get_args

import msgspec
import numpy as np

from loadmaster.inputs.reading import check_format, known_fields
from loadmaster.inputs.writing import write_whole
from loadmaster.records.errors import InputError
from loadmaster.records.text import Printable

# Not NDArray, whose spelling changes between NumPy releases: `_array` reads the type of the entries from these.
Int32s: TypeAlias = np.ndarray[Any, np.dtype[np.int32]]
Int64s: TypeAlias = np.ndarray[Any, np.dtype[np.int64]]
Floats: TypeAlias = np.ndarray[Any, np.dtype[np.float64]]

Plan = TypeVar("Plan", bound="ArrayPlan")


class ArrayPlan(Printable, frozen=True, eq=False, dict=True):
    """Its arrays are read-only. What is derived from them is worked out when first asked for."""

    KIND: ClassVar[str]
    FORMAT_VERSION: ClassVar[int] = 1
    COLUMNS: ClassVar[dict[str, int]] = {}
    """The width of each field that is a table, which JSON cannot show for an empty one."""

    def __post_init__(self) -> None:
        for name, width in self.COLUMNS.items():
            msgspec.structs.force_setattr(self, name, getattr(self, name).reshape(-1, width))
        for value in msgspec.structs.astuple(self):
            if isinstance(value, np.ndarray):
                value.flags.writeable = False

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ArrayPlan) or type(other) is not type(self):
            return NotImplemented
        return all(map(_same, msgspec.structs.astuple(self), msgspec.structs.astuple(other)))

    __hash__ = None  # type: ignore[assignment]

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON values, which `load_plan` reads back."""
        return msgspec.json.decode(self._json(), type=dict[str, Any])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the plan as JSON, whole or not at all."""
        write_whole(Path(path), self._json() + b"\n")

    def _json(self) -> bytes:
        fields = {"format": f"loadmaster.{self.KIND}/{self.FORMAT_VERSION}", **msgspec.structs.asdict(self)}
        return msgspec.json.encode(fields, enc_hook=lambda array: array.tolist())

    def _is_whole(self) -> bool:
        """Whether the arrays agree with each other, as they may not in a file that was edited."""
        raise NotImplementedError


def read_plan(kind: type[Plan], saved: Mapping[str, Any]) -> Plan:
    """The plan that `to_dict` wrote."""
    check_format(saved["format"], kind.KIND, kind.FORMAT_VERSION)
    fields = known_fields(saved, ("format", *kind.__struct_fields__), "the plan")
    del fields["format"]
    try:
        plan = msgspec.convert(fields, kind, dec_hook=_array)
    except msgspec.ValidationError as error:
        raise InputError(f"not a whole {kind.KIND} plan: {error}") from None
    if not plan._is_whole():
        raise InputError(f"not a whole {kind.KIND} plan: its arrays and its counts do not agree")
    return plan


def read_only(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """The same array, which can no longer be written to."""
    array.flags.writeable = False
    return array


def numbers_below(array: Int32s, bound: int, *, least: int = 0) -> bool:
    """Whether an array is a list of numbers from `least` up to `bound`."""
    return array.ndim == 1 and bool(((array >= least) & (array < bound)).all())


def _array(kind: Any, values: object) -> np.ndarray[Any, Any]:
    (dtype,) = get_args(get_args(kind)[1])
    found = np.array(values)
    if not found.ndim or found.dtype.kind not in "iuf" or not np.isfinite(found).all():
        raise TypeError("Expected an array of numbers")
    with np.errstate(invalid="ignore"):
        array = found.astype(dtype)
    if not (array == found).all():
        raise TypeError(f"Expected an array of {array.dtype}")
    return array


def _same(a: Any, b: Any) -> bool:
    return np.array_equal(a, b) if isinstance(a, np.ndarray) else bool(a == b)
