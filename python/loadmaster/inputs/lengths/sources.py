"""From a path to the reader of its format."""

import os
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from loadmaster.inputs.reading import read_table
from loadmaster.records import limits


def load_lengths(path: str | os.PathLike[str], *, column: str | None = None) -> NDArray[np.int32]:
    """One length for each sample, in the order of the file."""
    name = column or "length"
    rows = read_table(Path(path), columns=(name, "count"), required=(name,)).rows
    lengths = [row.count(name, most=limits.SAMPLE_TOKENS) for row in rows]
    counts = [1 if (count := row.count("count", least=0, most=2**30)) is None else count for row in rows]
    return np.repeat(np.array(lengths, np.int32), counts)
