"""The samples of a window as the core takes them, and the layouts that it checks or makes of them."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import msgspec

from loadmaster import _core
from loadmaster.batches.array_plan import Floats, Int32s
from loadmaster.batches.samples import Budgets, Caps
from loadmaster.errors import InfeasibleError, InputError, naming
from loadmaster.files import arrays
from loadmaster.results.wording import counted
from loadmaster.units import shown

BYTES_A_SAMPLE = 100
"""About what regrouping takes."""


class Assignment(NamedTuple):
    bin_of: Int32s
    order: Int32s | None = None
    """The samples bin after bin, where someone else chose their order."""


class Window(NamedTuple):
    tokens: Int32s
    """An oversize sample counts as `seq_len`, which keeps it alone and free of padding."""
    costs: Floats
    padding: Floats
    budgets: Budgets
    seq_len: int
    slots: int
    bins_per_slot: int

    def audit(self, bins: Sequence[Any], lengths: Int32s, caps: Caps, whose: str) -> Assignment:
        """The assignment that `bins` state, if it has each sample once and keeps to every limit."""
        names = [name for name, _ in caps]
        with naming(whose):
            # The core copies them before it looks at them, and names a slip of a few.
            if (entries := sum(filter(None, map(arrays.size_of, bins)))) > 2 * len(lengths):
                raise InputError(f"it lists {counted(entries, 'sample')}, but there are {len(lengths):,}")
            try:
                return Assignment(*_core.audit_bins(self, lengths, names, bins))
            except (TypeError, OverflowError):
                raise InputError(
                    f"it must be a list of bins, each a list of sample indices, not {shown(bins)}"
                ) from None

    def unbalanced(self) -> Assignment:
        """Any valid assignment."""
        bins = self.slots * self.bins_per_slot
        if len(self.tokens) < bins:
            raise InfeasibleError(
                f"{counted(len(self.tokens), 'sample')} cannot fill {counted(bins, 'bin')}, "
                "none of which may be empty: plan more samples at a time, or fewer bins"
            )
        bin_of, fewest = _core.unbalanced_bins(self)
        if bin_of is None:
            raise InfeasibleError(
                f"the samples take {fewest:,} bins of {self.seq_len:,} tokens at the tightest packing found, and "
                f"there is room for {bins:,}: plan fewer samples at a time, or more rounds"
            )
        return Assignment(bin_of)

    def regroup(self, start: Assignment, ranks: int, objective: str, algorithm: str) -> tuple[Assignment, float]:
        """The best assignment that a built-in algorithm finds, and a bound on the score."""
        bin_of, lower_bound = _core.regroup(self, msgspec.json.encode((ranks, objective, algorithm)), start.bin_of)
        return Assignment(bin_of), lower_bound

    def loads(self, assignment: Assignment) -> Floats:
        """The load of each slot."""
        return _core.slot_loads(self, assignment.bin_of)


def fewest_bins(tokens: Int32s, seq_len: int, budgets: Budgets, *, least: int = 0, multiple: int = 1) -> int:
    """The fewest bins that the samples are packed into, raised to `least` and to a multiple."""
    packed = _core.fewest_bins(tokens, seq_len, budgets)
    return -(-max(packed, least) // multiple) * multiple


def listed_bins(bins: object, whose: str) -> list[Any]:
    """Bins from any iterable."""
    if not isinstance(bins, Iterable) or isinstance(bins, str | bytes):
        raise InputError(f"{whose} must be a list of bins, each a list of sample indices, not {shown(bins)}")
    return arrays.listed(bins, whose)
