"""A sampler's position as it is saved in a checkpoint."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from loadmaster.batches.epochs import LARGEST_SEED
from loadmaster.errors import InputError, naming
from loadmaster.files import check_format, known_fields
from loadmaster.units import parse_count, shown

_KIND, _FORMAT_VERSION = "sampler", 1
ALGORITHM = 1
"""The way in which batches follow from the arguments. A state names its own, and each that was released stays."""
_DIGESTS = ("lengths", "budgets", "costs", "packing")


def digest(*arrays: np.ndarray[Any, Any]) -> str:
    """A short name for the contents of arrays, the same on every platform."""
    import hashlib  # It loads OpenSSL, which most callers have no use for.

    summed = hashlib.sha256()
    for array in arrays:
        summed.update(np.ascontiguousarray(array, array.dtype.newbyteorder("<")).data)
    return summed.hexdigest()[:16]


def write_state(epoch: int, position: int, identity: Mapping[str, Any]) -> dict[str, Any]:
    """It is taken at every batch, so nothing here grows with the data."""
    header = {"format": f"loadmaster.{_KIND}/{_FORMAT_VERSION}", "algorithm": ALGORITHM}
    return {**header, "epoch": epoch, "position": position, **identity}


def read_state(state: object, identity: Mapping[str, Any], batches: int) -> tuple[int, int]:
    """The epoch and the position of a state that was saved with the same `identity`."""
    with naming("the sampler's state"):
        if not isinstance(state, Mapping):
            raise InputError(f"it must be what state_dict gave, not {shown(state)}")
        check_format(state.get("format"), _KIND, _FORMAT_VERSION)
        keys = write_state(0, 0, identity)
        fields = known_fields(state, keys, "it")
        if missing := [key for key in keys if key not in fields]:
            raise InputError(f"it has no {missing[0]!r}")
        if not _is_same(fields["algorithm"], ALGORITHM):
            raise InputError(f"its algorithm is {shown(fields['algorithm'])}, not {ALGORITHM}: upgrade loadmaster")
        for name, ours in identity.items():
            if not _is_same(fields[name], ours):
                theirs = f"other {name}" if name in _DIGESTS else f"{name}={shown(fields[name])}, not {ours!r}"
                raise InputError(f"it was saved with {theirs}, so the batches that it had left are not these")
        epoch = parse_count(fields["epoch"], "epoch", least=0, most=LARGEST_SEED)
        return epoch, parse_count(fields["position"], "position", least=0, most=batches)


def _is_same(theirs: object, ours: object) -> bool:
    """An array would be compared entry by entry."""
    return not getattr(theirs, "ndim", 0) and bool(theirs == ours)
