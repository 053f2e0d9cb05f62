"""Packs the samples of an Arrow table, and builds the packed rows a block at a time.

This module imports pyarrow: import it when it is needed.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import pyarrow as pa

from loadmaster.batches.arrow_columns import (
    Integers,
    Rows,
    SampleColumn,
    TokenColumn,
    list_lengths,
    per_row,
)
from loadmaster.batches.cut import warn_of_lost_tokens
from loadmaster.batches.packing import Effort, Packing, Rules, cut_length, pack_checked
from loadmaster.batches.samples import checked_budgets
from loadmaster.inputs.arrays import counts, is_list_type, running_total
from loadmaster.records.errors import InputError, warn
from loadmaster.records.units import shown
from loadmaster.records.words import nearest

# Small blocks reuse their memory: on a gigabyte of tokens, 32 MiB is as fast as any of 8 to 128. But a block visits
# every chunk of the source, so they grow with the chunks, until a visit copies enough to be worth its call.
BLOCK_BYTES = (2**25, 2**29)
_BYTES_A_VISIT = 2**15
_THREADS = 2


class PackedTable:
    """The packing of `table`, or of the rows of it that `selected` lists."""

    def __init__(self, table: Any, selected: Integers | None, rules: Rules, footprints: object, effort: Effort) -> None:
        if "seq_lengths" in table.column_names:
            raise InputError("the dataset has a seq_lengths column, so it is packed already")
        if len(set(table.column_names)) < table.num_columns:
            raise InputError(f"the dataset's columns must have different names, not {shown(table.column_names)}")
        selected = np.arange(len(table)) if selected is None else selected
        lengths, table_tokens = _lengths(table, selected)
        # Checked while the empty samples are still there, so that a message has the dataset's own index.
        rules.refuse_oversize(counts(lengths, "lengths", least=0).astype(np.int32))
        budgets = checked_budgets(rules.budgets, _footprints(table, selected, rules, footprints), len(selected))
        filled = np.flatnonzero(lengths)
        packing = pack_checked(lengths[filled], rules, budgets.of(filled), effort)
        if empty := len(lengths) - len(filled):
            warn(f"{empty:,} of {len(lengths):,} samples have no tokens and were left out")
        warn_of_lost_tokens(packing)

        cut_at = cut_length(packing)
        self.rows = _rows(packing, selected[filled], lengths[filled], cut_at)
        self._columns = {
            name: TokenColumn(column, cut_at) if is_list_type(column.type) else SampleColumn(column)
            for name, column in zip(table.column_names, table.columns, strict=True)
        }
        block_tokens = _block_tokens(table, table_tokens)
        row_starts = running_total(self.rows.lengths)[self.rows.offsets]
        first_rows = np.flatnonzero(np.diff(row_starts[:-1] // block_tokens)) + 1
        self._block_starts = [0, *first_rows.tolist(), packing.num_bins]
        self.blocks = len(self._block_starts) - 1

    def block(self, number: int) -> Any:
        """A table of consecutive packed rows."""
        offsets = self.rows.offsets[self._block_starts[number] : self._block_starts[number + 1] + 1]
        rows = Rows(offsets - offsets[0], *(each[offsets[0] : offsets[-1]] for each in self.rows[1:]))
        columns = {name: column.packed(rows) for name, column in self._columns.items()}
        return pa.table({**columns, "seq_lengths": per_row(rows.offsets, pa.array(rows.lengths, pa.int32()))})

    @contextlib.contextmanager
    def building_ahead(self) -> Iterator[Callable[[int], Any]]:
        """Gives a `block` that has the next ones built meanwhile, on threads that end with the context."""
        started: dict[int, Future[Any]] = {}

        def block(number: int) -> Any:
            for each in range(number, self.blocks)[: _THREADS + 1]:
                if each not in started:
                    started[each] = threads.submit(self.block, each)
            return started.pop(number).result()

        with ThreadPoolExecutor(_THREADS) as threads:
            yield block

    def whole(self) -> Any:
        with self.building_ahead() as block:
            return pa.concat_tables(map(block, range(self.blocks)))


def _block_tokens(table: Any, table_tokens: int) -> int:
    block_bytes = int(np.clip(_BYTES_A_VISIT * sum(column.num_chunks for column in table.columns), *BLOCK_BYTES))
    # Counting at least a byte a token keeps a block's offsets within 32 bits.
    return max(1, block_bytes * table_tokens // max(int(table.nbytes), table_tokens, 1))


def _lengths(table: Any, selected: Integers) -> tuple[Integers, int]:
    """The tokens in each selected sample, on which every list column must agree, and those in the whole table."""
    names = [name for name in table.column_names if is_list_type(table[name].type)]
    if not len(selected):  # An empty dataset may not know its columns' types.
        return np.zeros(0, np.int64), 0
    if "input_ids" in table.column_names and "input_ids" not in names:
        raise InputError(f"input_ids must be a column of lists, not of {table['input_ids'].type}")
    if not names:
        raise InputError(f"the dataset needs a column of lists, such as input_ids, but has {shown(table.column_names)}")
    tokens = "input_ids" if "input_ids" in names else names[0]
    of_table = list_lengths(table[tokens])
    lengths = of_table[selected]
    for name in names:
        own = lengths if name == tokens else list_lengths(table[name])[selected]
        if own.min() < 0:
            raise InputError(f"{name}[{own.argmin()}] is null: filter such samples out first")
        if (wrong := own != lengths).any():
            index = wrong.argmax()
            raise InputError(
                f"{name}[{index}] has {own[index]:,} entries and {tokens}[{index}] has {lengths[index]:,}: "
                "remove list columns that do not have one entry a token"
            )
    return lengths, int(of_table.sum(where=of_table > 0))


def _footprints(table: Any, selected: Integers, rules: Rules, given: object) -> object:
    """What each selected sample takes of each budget: as given, or else from the column of that name."""
    if given is not None and not isinstance(given, Mapping):
        return given  # To be refused with the other faults of footprints.
    footprints = dict(given or {})
    for name, _ in rules.budgets:
        if name not in footprints:
            if name not in table.column_names:
                raise InputError(f"the budget {shown(name)} names no column: {nearest(name, table.column_names)}")
            footprints[name] = table[name].to_numpy()[selected]
    return footprints


def _rows(packing: Packing, samples: Integers, lengths: Integers, cut_at: int | None) -> Rows:
    parts = np.zeros(len(samples), np.int64)
    if cut_at:
        sample, start, stop = packing.pieces.T
        samples = np.concatenate((samples, samples[sample]))
        parts = np.concatenate((parts, start // cut_at))
        lengths = np.concatenate((np.minimum(lengths, cut_at), stop - start))
    order = packing.bins.order
    return Rows(packing.bins.offsets.astype(np.int64), samples[order], parts[order], lengths[order])
