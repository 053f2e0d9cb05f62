"""The padding of samples that were tokenized to one length, which their attention mask shows.

Readers hand on one number for each mask: its size and its zeros side by side, or 0 if it has no zero.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_SHIFT = 32
_TO_SPACES = bytes.maketrans(b'[](),"', b" " * 6)
_ZEROS = (b"0", b"0.", b"0.0", b"false", b"False")


def mask_in_text(text: bytes) -> int:
    """For a list as JSON, Python or NumPy writes it."""
    if b"[" not in text or not (b"0" in text or b"a" in text):
        return 0
    items = text[text.index(b"[") : text.rfind(b"]")].translate(_TO_SPACES).split()
    zeros = sum(map(items.count, _ZEROS))
    return zeros and len(items) << _SHIFT | zeros


def masks_in_arrow(lists: Any) -> NDArray[np.int64]:
    """For an Arrow array of lists."""
    zeros = zeros_in(lists)
    return np.where(zeros, _sizes(lists) << _SHIFT | zeros, 0)


def zeros_in(lists: Any) -> NDArray[np.int64]:
    """How many zeros each list of an Arrow array has."""
    values = lists.flatten().to_numpy(zero_copy_only=False)
    if np.count_nonzero(values) == len(values):
        return np.zeros(len(lists), np.int64)
    return np.diff(np.searchsorted(np.flatnonzero(values == 0), np.cumsum(_sizes(lists))), prepend=0)


def sizes_and_zeros(masks: NDArray[Any]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """What the numbers of the readers stand for."""
    return np.divmod(masks.astype(np.int64), 1 << _SHIFT)


def _sizes(lists: Any) -> NDArray[np.int64]:
    return np.asarray(lists.value_lengths().fill_null(0), np.int64)
