"""Packs the samples of an Arrow table, and builds the packed rows a block at a time.

This module imports pyarrow: import it when it is needed.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from loadmaster.batches.arrow_columns import (
    Integers,
    Rows,
    SampleColumn,
    TokenColumn,
    list_lengths,
    per_row,
    positions,
    real_lengths,
)
from loadmaster.batches.cut import warn_of_lost_tokens
from loadmaster.batches.features import IGNORED_LABEL, LOSS_MASKS, mask_name
from loadmaster.batches.options import Effort
from loadmaster.batches.packing import Packing, Rules, cut_length, pack_checked
from loadmaster.batches.samples import checked_budgets
from loadmaster.errors import InputError, warn
from loadmaster.files.arrays import counts, is_list_type, running_total, zeros_in
from loadmaster.units import shown
from loadmaster.words import nearest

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
        table = _flattened(table)
        lengths, table_tokens, is_padded = _lengths(table, selected)
        _refuse_restarts(table, selected)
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
        self._cut_at = cut_at
        mask = mask_name(table.column_names)
        self._mask = (TokenColumn(table[mask], None), list_lengths(table[mask])) if is_padded else None
        # With a mask, even of ones, transformers lets the samples of a row attend to each other.
        kept = {name: table[name] for name in table.column_names if name not in (mask, "position_ids")}
        self._columns = {
            name: TokenColumn(column, None if is_padded else cut_at)
            if is_list_type(column.type)
            else SampleColumn(column)
            for name, column in kept.items()
        }
        # The narrowest type, since copying is all the work.
        self._position_type = (
            pa.int16() if max(rules.capacity, self.rows.lengths.max(initial=0)) <= 2**15 else pa.int32()
        )
        block_tokens = _block_tokens(table, table_tokens)
        row_starts = running_total(self.rows.lengths)[self.rows.offsets]
        first_rows = np.flatnonzero(np.diff(row_starts[:-1] // block_tokens)) + 1
        self._block_starts = [0, *first_rows.tolist(), packing.num_bins]
        self.blocks = len(self._block_starts) - 1

    def block(self, number: int) -> Any:
        """A table of consecutive packed rows."""
        offsets = self.rows.offsets[self._block_starts[number] : self._block_starts[number + 1] + 1]
        rows = Rows(offsets - offsets[0], *(each[offsets[0] : offsets[-1]] for each in self.rows[1:]))
        return self._table_of(rows)

    @property
    def schema(self) -> Any:
        """That of every block."""
        return self._table_of(Rows(np.zeros(1, np.int64), *(each[:0] for each in self.rows[1:]))).schema

    def _table_of(self, rows: Rows) -> Any:
        lists = {name: column for name, column in self._columns.items() if isinstance(column, TokenColumn)}
        values = {name: column.joined(rows) for name, column in lists.items()}
        if self._mask:
            is_real = pa.array(_real_tokens(rows, *self._mask, self._cut_at))
            values = {name: each.filter(is_real) for name, each in values.items()}
        token_offsets = running_total(rows.lengths)[rows.offsets]
        columns = {
            name: column.in_rows(rows, values[name]) if isinstance(column, TokenColumn) else column.packed(rows)
            for name, column in self._columns.items()
        }
        if ("labels" in lists or "labels" not in columns) and (labels := _labels(values, rows.lengths)) is not None:
            keeps_type = "labels" in lists and labels.type == values["labels"].type
            columns["labels"] = lists["labels"].in_rows(rows, labels) if keeps_type else per_row(token_offsets, labels)
        columns["position_ids"] = per_row(token_offsets, positions(rows.lengths, self._position_type))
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


def _real_tokens(rows: Rows, mask: TokenColumn, sizes: Integers, cut_at: int | None) -> Any:
    """Padded samples are taken whole. This says which of their entries are the tokens of each piece."""
    is_real = mask.joined(rows).to_numpy(zero_copy_only=False) != 0
    if not cut_at:
        return is_real
    sizes, before = sizes[rows.samples], running_total(is_real)
    within = before[:-1] - np.repeat(before[running_total(sizes)[:-1]] + rows.parts * cut_at, sizes)
    return is_real & (within >= 0) & (within < cut_at)


def _labels(values: Mapping[str, Any], lengths: Integers) -> Any:
    """What is trained, in the one column that every collator reads. None where that is simply each sample's tokens."""
    masks = [values[name] for name in LOSS_MASKS if name in values]
    labels = values.get("labels", values.get("input_ids") if masks else None)
    if labels is None or not pa.types.is_integer(labels.type):
        return None
    if "labels" not in values or labels.null_count or not pa.types.is_signed_integer(labels.type):
        kind = labels.type if pa.types.is_signed_integer(labels.type) else pa.int64()
        labels = pa.concat_arrays([labels.cast(kind).fill_null(IGNORED_LABEL)])
    if len(labels):  # The buffer is this block's own copy.
        numbers = np.frombuffer(labels.buffers()[1], f"i{labels.type.byte_width}")[labels.offset :][: len(labels)]
        numbers[running_total(lengths)[:-1]] = IGNORED_LABEL  # Or the sample before would learn to predict this one.
        for mask in masks:
            np.putmask(numbers, mask.to_numpy(zero_copy_only=False) == 0, IGNORED_LABEL)
    return labels


def _flattened(table: Any) -> Any:
    """A tokenizer that returns tensors gives each sample the shape [1, n]."""

    def is_nested(name: str) -> bool:
        return is_list_type(kind := table[name].type) and is_list_type(kind.value_type)

    lists = [name for name in table.column_names if is_list_type(table[name].type)]
    if not lists or not is_nested("input_ids" if "input_ids" in lists else lists[0]):
        return table
    for index, name in enumerate(table.column_names):
        if is_nested(name) and (list_lengths(table[name]) == 1).all():
            table = table.set_column(index, name, pc.list_flatten(table[name]))
    if "input_ids" in lists and is_nested("input_ids"):
        raise InputError("input_ids must be one list of token ids for each sample, not several: give each its own row")
    return table


def _refuse_restarts(table: Any, selected: Integers) -> None:
    """The column is written anew, which would join the samples that it keeps apart."""
    if "position_ids" in table.column_names and is_list_type(table["position_ids"].type) and len(selected):
        starts = np.concatenate([zeros_in(chunk) for chunk in table["position_ids"].chunks])
        padding = list_lengths(table["position_ids"]) - real_lengths(table, "position_ids")
        if (starts - padding)[selected].max() > 1:
            raise InputError("the dataset's position_ids start anew within a row, so it is packed already")


def _block_tokens(table: Any, table_tokens: int) -> int:
    block_bytes = int(np.clip(_BYTES_A_VISIT * sum(column.num_chunks for column in table.columns), *BLOCK_BYTES))
    # Counting at least a byte a token keeps a block's offsets within 32 bits.
    return max(1, block_bytes * table_tokens // max(int(table.nbytes), table_tokens, 1))


def _lengths(table: Any, selected: Integers) -> tuple[Integers, int, bool]:
    """The tokens in each selected sample, those in the whole table, and whether there is padding beside them."""
    names = [name for name in table.column_names if is_list_type(table[name].type)]
    if not len(selected):  # An empty dataset may not know its columns' types.
        return np.zeros(0, np.int64), 0, False
    if "input_ids" in table.column_names and "input_ids" not in names:
        raise InputError(f"input_ids must be a column of lists, not of {table['input_ids'].type}")
    if not names:
        raise InputError(f"the dataset needs a column of lists, such as input_ids, but has {shown(table.column_names)}")
    tokens = "input_ids" if "input_ids" in names else names[0]
    lengths = list_lengths(table[tokens])[selected]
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
    real = real_lengths(table, tokens)
    return real[selected], int(real.sum(where=real > 0)), bool((real[selected] != lengths).any())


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
