"""What the batch planners ask of their samples: lengths that fit, and footprints within their budgets."""

import math
import os
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from loadmaster import limits
from loadmaster.batches.array_plan import Floats, Int32s, Int64s
from loadmaster.errors import InputError
from loadmaster.files import arrays
from loadmaster.files.arrays import require_memory
from loadmaster.files.lengths import load_lengths
from loadmaster.units import parse_number, shown
from loadmaster.words import nearest

Numbers: TypeAlias = Any
"""One number for each sample: a list, an array, a tensor or an Arrow column. Lengths may also be a file's path."""
Caps: TypeAlias = tuple[tuple[str, float], ...]

_LONGEST_NAME = 100


class Budgets(NamedTuple):
    """As the core borrows them."""

    caps: Floats
    footprints: Floats
    """For each sample in turn, one for each cap."""

    def of(self, samples: Int64s | slice) -> "Budgets":
        """Those of some samples."""
        return self._replace(footprints=self.table()[samples].ravel()) if len(self.caps) else self

    def table(self) -> Floats:
        """A row for each sample."""
        return self.footprints.reshape(-1, max(len(self.caps), 1))


NO_BUDGETS = Budgets(np.empty(0), np.empty(0))


def borrowed_lengths(lengths: Numbers, bytes_each: int) -> arrays.Counts:
    """The lengths, from a file if they name one, for work that takes `bytes_each` of memory for each."""
    lengths = load_lengths(lengths) if isinstance(lengths, str | os.PathLike) else lengths
    arrays.check_size(lengths, "lengths", bytes_each=bytes_each)
    return arrays.whole_numbers(lengths, "lengths")


def checked_lengths(lengths: Numbers, bytes_each: int = 4) -> Int32s:
    """A copy of the lengths, each at least 1."""
    array = borrowed_lengths(lengths, bytes_each)
    if len(array) and array.min() == 0:
        raise InputError(f"lengths[{array.argmin()}] is 0: every sample needs a token, so filter empty ones out")
    return arrays.counts(array, "lengths").astype(np.int32)


def refuse_oversize(lengths: Int32s, longest: int, limit: str, remedy: str) -> None:
    """Names the first sample that is longer than `longest`, if any is."""
    if len(lengths) and lengths.max() > longest:
        over = np.flatnonzero(lengths > longest)
        others = f" (as are {len(over) - 1:,} more, up to {lengths.max():,})" if len(over) > 1 else ""
        raise InputError(f"lengths[{over[0]}] is {lengths[over[0]]:,}, longer than {limit}{others}: {remedy}")


def check_name(name: object, what: str) -> None:
    """Refuses what cannot stand in a saved plan, and on one line of a report."""
    if not _is_name(name):
        raise InputError(f"{what} needs a name, of up to {_LONGEST_NAME} printable characters, not {shown(name)}")


def _is_name(name: object) -> bool:
    return isinstance(name, str) and bool(name.strip()) and name.isprintable() and len(name) <= _LONGEST_NAME


def checked_caps(budgets: object) -> Caps:
    """Each budget's name and cap, by name: equal mappings must give equal plans."""
    if budgets is None:
        return ()
    if not isinstance(budgets, Mapping):
        raise InputError(f"budgets must map names to caps, such as {{'patches': 4096}}, not {shown(budgets)}")
    if len(budgets) > limits.BUDGETS:
        raise InputError(f"budgets may have at most {limits.BUDGETS} entries, not {len(budgets):,}")
    for name in budgets:
        check_name(name, "each budget")
    return tuple((name, parse_number(budgets[name], f"budgets[{name!r}]", least=0)) for name in sorted(budgets))


def checked_budgets(caps: Caps, footprints: object, samples: int) -> Budgets:
    """Every sample states every budgeted footprint, and none breaks a budget alone. Other names are ignored."""
    footprints = {} if footprints is None else footprints
    if not isinstance(footprints, Mapping):
        raise InputError(f"footprints must map each budget's name to a number a sample, not {shown(footprints)}")
    if not caps:
        if footprints:
            raise InputError(f"footprints has {shown(list(footprints))}, but there are no budgets: give each a cap")
        return NO_BUDGETS
    require_memory(8 * samples * len(caps), f"the footprints of {samples:,} samples")
    table = np.empty((samples, len(caps)))
    for column, (name, cap) in enumerate(caps):
        if name not in footprints:
            given = list(filter(_is_name, footprints))
            hint = nearest(name, given) if given else "give one number a sample, even if 0"
            raise InputError(f"footprints has no {name!r}, which has a budget: {hint}")
        what = f"footprints[{name!r}]"
        amounts = arrays.amounts(footprints[name], what)
        arrays.one_each(amounts, what, samples)
        if samples and amounts.max() > cap:
            index = (amounts > cap).argmax()
            raise InputError(f"{what}[{index}] is {amounts[index]:g}, which alone is over the budget of {cap:g}")
        table[:, column] = _exactly_summable(amounts, cap)
    return Budgets(np.array([cap for _, cap in caps]), table.ravel())


def _exactly_summable(footprints: Floats, cap: float) -> Floats:
    """Drops the last bits, so that whether a row keeps to its budget does not depend on the order of the sum.

    Otherwise 0.3 + 0.2 + 0.1 fits in 0.6 and 0.1 + 0.2 + 0.3 does not, and a plan fails its own audit.
    """
    step = 16 * math.ulp(cap)  # A power of two, whose multiples add exactly up to 16 times the cap.
    return np.floor(footprints / step) * step + 0.0  # No -0, which the core would tell from 0.
