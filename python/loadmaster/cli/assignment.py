"""A packing or an epoch as a table, with a line for each sample or piece."""

import re
from pathlib import Path

import numpy as np

from loadmaster.batches.array_plan import Int32s
from loadmaster.batches.epochs import EpochPlan
from loadmaster.batches.packing import Packing, cut_length
from loadmaster.files.columns import column_names


def assignment(plan: Packing | EpochPlan, lengths: Int32s) -> dict[str, Int32s]:
    """Lines are in the order of the samples. Which columns there are depends on the options, never on the data."""
    packing = plan if isinstance(plan, Packing) else plan.packing
    columns = _pieces(packing, lengths)
    if isinstance(plan, Packing):
        columns["row"] = packing.bin_of
    else:
        # An epoch mixes the rows, so the packing's numbers no longer hold. Each of its batches is one row.
        rows = np.repeat(np.arange(len(plan.batches), dtype=np.int32), np.diff(plan.offsets))
        if len(plan.order) > np.count_nonzero(packing.bin_of >= 0):  # Repeats, seen without counting each sample.
            indices = np.concatenate([plan.order, plan.dropped])
            columns = {name: values[indices] for name, values in columns.items()}
            row = np.pad(rows, (0, len(plan.dropped)), constant_values=-1)
        else:
            row = np.full_like(packing.bin_of, -1)
            row[plan.order] = rows
        step, rank = np.divmod(row, plan.settings.ranks)
        rank[row < 0] = -1
        columns |= {"row": row, "step": step, "rank": rank}
    if (np.diff(columns["sample"]) < 0).any():
        order = np.lexsort([columns[name] for name in ("start", "sample") if name in columns])
        return {name: values[order] for name, values in columns.items()}
    return columns


def is_assignment(path: Path) -> bool:
    """Whether a file has the columns of such a table, and no others."""
    return bool(re.fullmatch("sample (start )?length row( step rank)?", " ".join(column_names(path))))


def _pieces(packing: Packing, lengths: Int32s) -> dict[str, Int32s]:
    """What each of the packing's indices stands for."""
    samples = np.arange(len(lengths), dtype=np.int32)
    kept = np.minimum(lengths, cut_at) if (cut_at := cut_length(packing)) else lengths
    if packing.oversize != "split":
        return {"sample": samples, "length": kept}
    sample, start, stop = packing.pieces.astype(np.int32).T
    return {
        "sample": np.concatenate([samples, sample]),
        "start": np.concatenate([np.zeros_like(samples), start]),
        "length": np.concatenate([kept, stop - start]),
    }
