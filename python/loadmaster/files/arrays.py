"""One number for each sample, from a list, an array, a tensor or an Arrow column, if there is memory for them."""

import itertools
import math
import numbers
import sys
from collections.abc import Iterable, Mapping, Set, Sized
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from loadmaster import _core, limits
from loadmaster.errors import InputError
from loadmaster.units import format_bytes, shown

Counts = NDArray[np.int32] | NDArray[np.int64]
Amounts = NDArray[np.float64]

OBJECT_BYTES = 40
"""A Python number, and its place in a list."""
_WORTH_ASKING = 2**28


def whole_numbers(values: object, what: str) -> Counts:
    """An array that the core can borrow: `values` itself, if it is one. The range is left to be checked."""
    if type(values) is list and len(values) <= limits.SAMPLES and (joined := _core.join_integers([values])):
        return joined[0]
    array = _numbers(values, what)
    if array.dtype.kind == "f":
        _refuse_any(array, array != np.floor(array), what, "a whole number")
    if array.dtype.kind == "f" or array.dtype == np.uint64:
        _refuse_any(array, abs(array) >= np.float64(2**62), what, f"from 0 to {limits.SAMPLE_TOKENS:,}")
    narrow = np.can_cast(array.dtype, np.int32)
    return np.require(array, np.int32 if narrow else np.int64, ("C", "A"))


def counts(values: object, what: str, *, least: int = 1, most: int = limits.SAMPLE_TOKENS) -> Counts:
    """Whole numbers from `least` to `most`."""
    array = whole_numbers(values, what)
    if len(array) and not least <= array.min() <= array.max() <= most:
        _refuse_any(array, (array < least) | (array > most), what, f"from {least:,} to {most:,}")
    return array


_MOST_COST_BITS = np.float64(limits.COST).view(np.uint64)


def amounts(values: object, what: str) -> Amounts:
    """Finite numbers that are not negative."""
    array = _numbers(values, what)
    wide = array.astype(np.float64, order="C", copy=not array.flags.aligned)
    # As bits, NaN and negative numbers sort above all others, so one pass finds any that is wrong.
    if len(wide) and np.maximum.reduce(wide.view(np.uint64)) > _MOST_COST_BITS:
        _refuse_any(array, ~((wide >= 0) & (wide <= limits.COST)), what, f"a number from 0 to {limits.COST:g}")
    return wide


def table(values: Any, what: str, *, most: int, largest: float) -> Amounts:
    """A copy of at most `most` numbers from 0 to `largest`, in rows of one length. A stack of tables is summed."""
    shape, inner = list[int](), values
    while len(shape) < 4 and isinstance(inner, list | tuple | range) and inner:
        shape, inner = [*shape, size_of(inner) or 0], inner[0]
    shape += getattr(inner, "shape", ())
    if len(shape) not in (2, 3) or not all(shape):
        raise InputError(f"{what} must have a row of numbers for each layer, not be {shown(values)}")
    check_count(shape[-2] * shape[-1], what, most=most, bytes_each=0)
    check_count(math.prod(shape), what, most=128 * most, bytes_each=8)
    try:
        array = _on_the_host(values)
    except (ValueError, TypeError, RuntimeError, OverflowError):
        raise InputError(f"{what} must have equally many numbers in each row") from None
    place: tuple[int, ...] = ()
    if array.dtype.kind not in "iuf":
        array = np.array(values, object) if isinstance(values, list | tuple) else array
        wrong = (place for place, one in np.ndenumerate(array) if type(one) not in (int, float) or one > 2**63)
        place = next(wrong, (0,) * array.ndim)
    elif not 0 <= float(array.min()) <= float(array.max()) <= largest:
        place = tuple(np.argwhere(~((array >= 0) & (array <= np.float64(largest))))[0])
    if place:
        entry = what + "".join(f"[{at}]" for at in place)
        raise InputError(f"{entry} must be a number from 0 to {largest:g}, not {shown(array.item(place))}")
    summed: Amounts = array.reshape(-1, *shape[-2:]).sum(0, np.float64)
    return summed


def one_each(array: Sized, what: str, samples: int) -> None:
    """Refuses an array that does not have one entry a sample."""
    if len(array) != samples:
        each = "the one sample" if samples == 1 else f"each of the {samples:,} samples"
        raise InputError(f"{what} must have one entry for {each}, not {len(array):,}")


def as_array(values: object, what: str) -> NDArray[Any]:
    """A one-dimensional array of any type, with no copy where the source allows that."""
    if not isinstance(values, Iterable) or isinstance(values, str | bytes | Mapping | Set):
        raise InputError(f"{what} must be a list, an array, a tensor or a column, not {shown(values)}")
    is_in_place = isinstance(values, np.ndarray) and values.flags.c_contiguous
    check_size(values, what, bytes_each=0 if is_in_place else 8)
    if isinstance(values, list | tuple) and values and not isinstance(values[0], str | bytes) and size_of(values[0]):
        # NumPy would first copy every token of every sample.
        raise InputError(
            f"{what} must have one dimension, with one value for each sample, but {what}[0] is {shown(values[0])}"
        )
    if hasattr(values, "filled") and np.any(mask := getattr(values, "mask", False)):
        raise InputError(f"{what}[{np.argmax(mask)}] is masked: every sample needs a value")
    is_sequence = hasattr(values, "__len__") and hasattr(values, "__getitem__")
    values = read_at_once(values) if is_sequence or hasattr(values, "__array__") else listed(values, what)
    try:
        array = _on_the_host(values)
    except (ValueError, TypeError, RuntimeError, OverflowError, MemoryError):
        raise InputError(f"{what} must hold one value for each sample, not {shown(values)}") from None
    if array.ndim != 1:
        raise InputError(f"{what} must have one dimension, with one value for each sample, not shape {array.shape}")
    return array


def size_of(value: Any) -> int | None:
    """The length of whatever has one, which an array of no dimensions does not."""
    try:
        return len(value)
    except TypeError:
        return None
    except OverflowError:  # A range can be longer than Python counts.
        return sys.maxsize


def check_size(values: object, what: str, *, most: int = limits.SAMPLES, bytes_each: int) -> None:
    """Looks at the length alone, since a range or a broadcast array may stand for more than any memory holds."""
    check_count(size_of(values) or 0, what, most=most, bytes_each=bytes_each)


def check_count(count: int, what: str, *, most: int = limits.SAMPLES, bytes_each: int) -> None:
    """Refuses more entries than `most`, or than there is memory for."""
    if count > most:
        raise InputError(f"{what} must have at most {most:,} entries, not {count:,}")
    require_memory(count * bytes_each, f"the {count:,} entries of {what}")


def listed(values: Iterable[Any], what: str, *, most: int = limits.SAMPLES) -> list[Any]:
    """The entries of any iterable, which may be huge or endless. An array of no dimensions has itself."""
    if getattr(values, "ndim", None) == 0:
        return [values]
    if size_of(values) is not None:
        check_size(values, what, most=most, bytes_each=OBJECT_BYTES)
        return list(values)
    entries = list(itertools.islice(values, min(most, limits.ITERATED) + 1))
    if len(entries) > most:
        raise InputError(f"{what} must have at most {most:,} entries")
    if len(entries) > limits.ITERATED:
        raise InputError(f"{what} is an iterator of more than {limits.ITERATED:,} entries: give a list or an array")
    return entries


def running_total(sizes: NDArray[Any]) -> NDArray[np.int64]:
    """Where each of `sizes` starts, and then where the last one ends."""
    totals = np.zeros(len(sizes) + 1, np.int64)
    np.add.accumulate(sizes, dtype=np.int64, out=totals[1:])
    return totals


def read_at_once(values: Any) -> Any:
    """The contents of a column of `datasets`, which would otherwise be read row by row. Anything else is kept."""
    if not is_instance(values, "datasets", "Column"):
        return values
    dataset = values.source
    # The table does not tell of a field within a column, or of what a transform makes of it.
    if not is_instance(dataset, "datasets", "Dataset") or dataset.format["type"] == "custom":
        return values[:]
    column, selected = dataset.data.column(values.column_name), selected_rows(dataset)
    return column if selected is None else column.take(selected)


def is_instance(value: object, package: str, kind: str) -> bool:
    """Spares importing the package: whoever holds one of its objects has done that."""
    return isinstance(value, getattr(sys.modules.get(package), kind, ()))


def is_list_type(kind: Any) -> bool:
    """Whether an Arrow type is one of lists."""
    import pyarrow as pa

    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def zeros_in(lists: Any) -> NDArray[np.int64]:
    """How many zeros each list of an Arrow array has."""
    values = lists.flatten().to_numpy(zero_copy_only=False)
    if np.count_nonzero(values) == len(values):
        return np.zeros(len(lists), np.int64)
    ends = np.cumsum(np.asarray(lists.value_lengths().fill_null(0), np.int64))
    return np.diff(np.searchsorted(np.flatnonzero(values == 0), ends), prepend=0)


def selected_rows(dataset: Any) -> Any:
    """The rows of its table that a shuffled, filtered or selected dataset shows, or None if it shows them all."""
    # No public attribute has them, and reading through the mapping takes a call for each sample.
    indices = dataset._indices
    return None if indices is None else np.asarray(indices.column(0).to_numpy(), np.int64)


def _on_the_host(values: Any) -> NDArray[Any]:
    """Tensors are known by their methods, to spare importing torch."""
    if hasattr(values, "detach") and hasattr(values, "is_floating_point"):
        values = (values.double() if values.is_floating_point() else values).detach().cpu()
    return np.fromiter(values, np.int64, len(values)) if isinstance(values, range) else np.asarray(values)


def _numbers(values: object, what: str) -> NDArray[Any]:
    array = as_array(values, what)
    if array.dtype.kind in "iuf" and not _hides_a_boolean(values, array):
        return array
    if array.dtype.kind in "cmM":  # Times would pass as numbers below.
        raise InputError(f"{what} must hold real numbers, not values of type {array.dtype}")
    # Only bad input, and numbers kept as objects, come this slow way.
    items = values if isinstance(values, list | tuple) else map(array.item, range(len(array)))
    for index, value in enumerate(items):
        if isinstance(value, bool | np.bool_) or not isinstance(value, numbers.Real):
            raise InputError(f"{what}[{index}] must be a number, not {shown(value)}")
        if isinstance(value, int | Fraction) and not -limits.COST <= value <= limits.COST:
            raise InputError(f"{what}[{index}] is too large: {shown(value)}")
    return array.astype(np.float64)


def _hides_a_boolean(values: object, array: NDArray[Any]) -> bool:
    """NumPy reads `[5, True]` as `[5, 1]`. Only the entries that came out as 0 or 1 need a second look."""
    if not isinstance(values, list | tuple):
        return False
    suspects = np.flatnonzero(array <= 1)
    items = values if 4 * len(suspects) > len(values) else map(values.__getitem__, suspects.tolist())
    return not {bool, np.bool_}.isdisjoint(map(type, items))


def _refuse_any(array: NDArray[Any], wrong: NDArray[np.bool_], what: str, expected: str) -> None:
    if wrong.any():
        index = wrong.argmax()
        raise InputError(f"{what}[{index}] must be {expected}, not {shown(array[index].item())}")


def require_memory(size: int, task: str) -> None:
    """Raises InputError unless the system would lend `size` more bytes. The core aborts if it is refused any."""
    if size >= _WORTH_ASKING:
        try:
            np.empty(size, np.uint8)  # Pages that are never touched take neither time nor memory.
        except (MemoryError, ValueError):
            raise InputError(
                f"{task} would take about {format_bytes(size)} of memory, more than this process can have"
            ) from None
