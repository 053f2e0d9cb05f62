"""Checking a packing that was made earlier against the samples that it is now used for."""

import numpy as np

from loadmaster.batches.array_plan import Int32s
from loadmaster.batches.packing import Packing, Rules, longest_fitting
from loadmaster.batches.samples import Budgets
from loadmaster.errors import InputError
from loadmaster.units import shown


def checked_packing(packing: object, lengths: Int32s, rules: Rules, budgets: Budgets) -> Packing:
    """`packing`, if it keeps to `rules` for these very samples."""
    if not isinstance(packing, Packing):
        raise InputError(f"packing must be what pack gave, or load_plan read back, not {shown(packing)}")
    for name in Rules.__struct_fields__:
        if (theirs := getattr(packing, name)) != (ours := getattr(rules, name)):
            raise InputError(f"the packing was made with {name}={theirs!r}, but here it is {ours!r}")
    if not np.array_equal(packing.histogram.T, np.unique(lengths, return_counts=True)):
        raise InputError("the packing was made for other lengths")

    longest = longest_fitting(rules)
    sample, start, stop = packing.pieces.T
    kept = packing.bin_of >= 0
    rows = packing.bin_of[kept]
    sizes = -(-np.concatenate([np.minimum(lengths, longest), stop - start]) // rules.multiple) * rules.multiple
    counts = np.bincount(rows, minlength=packing.num_bins)
    valid = (
        np.array_equal(~kept[: len(lengths)], (lengths > longest) & (rules.oversize == "drop"))
        and ((sample < len(lengths)) & (start < stop)).all()
        and (stop <= lengths[sample]).all()
        and ((counts > 0) & (counts <= (rules.max_samples or len(rows)))).all()
        and (np.bincount(rows, sizes[kept]) <= longest).all()
    )
    if valid and rules.budgets:
        table = budgets.of(np.concatenate([np.arange(len(lengths)), sample])).table()[kept]
        valid = all((np.bincount(rows, used) <= cap).all() for used, cap in zip(table.T, budgets.caps, strict=True))
    if not valid:
        raise InputError("the packing does not fit these samples: were they in another order when it was made?")
    return packing
