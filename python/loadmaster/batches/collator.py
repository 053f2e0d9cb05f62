"""Flattens the samples of a batch into one sequence, with the boundaries that attention kernels need."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from loadmaster import limits
from loadmaster.batches.features import IGNORED_LABEL, RESERVED, Samples, check_tokens, positions_in, read_samples
from loadmaster.errors import InputError
from loadmaster.files.arrays import is_instance, listed, running_total
from loadmaster.units import parse_count, shown
from loadmaster.words import parse_choice

Integers = NDArray[np.int64]

_MOST_KEPT = 1024


class _Segments(NamedTuple):
    """The stretches of a batch that attend only to themselves: samples, and the padding that ends a row."""

    tokens: Integers
    """A sample's own tokens, and 0 for a row's padding."""
    spans: Integers
    """The room each takes."""


class PackedCollator:
    """A `collate_fn` that joins samples into one sequence of shape [1, total] in which none attends to another.

    A sample is a mapping with `input_ids`, or a row of `pack_dataset`. Its `labels` are kept, and are masked where
    `completion_mask` or `assistant_masks` is 0. Padding, where `attention_mask` is 0, is taken out. Empty samples are
    skipped.

    Args:
        model: The model to be trained, on its device. It is run on a few tokens, and the batches then take a form in
            which it keeps the samples apart. If there is none, it is refused.
        form: `"transformers"` gives what `model(**batch)` takes. `"megatron"` gives `tokens`, shifted `labels`,
            `loss_mask`, `position_ids`, `seq_idx`, and the fields of `PackedSeqParams` under `packed_seq_params`.
        multiple: Pads each sample to a multiple of this. Give the sampler the same value.
        seq_len: Fills rows of this many tokens in order, and pads each to its end.
        rows: Adds rows of padding up to this count, so that every batch has one shape. Needs `seq_len`.
        pad_token_id: The token that padding holds. It never reaches the loss or another token.
        keep: Further columns to flatten, with 0 for padding. A value for the whole sample is repeated for each of
            its tokens. Unless this is given, any further column that holds an array of numbers is an error.
        return_tensors: `"pt"` for torch, or `"np"` for NumPy.
    """

    def __init__(
        self,
        *,
        model: Any = None,
        form: Literal["transformers", "megatron"] = "transformers",
        multiple: int = 1,
        seq_len: int | None = None,
        rows: int | None = None,
        pad_token_id: int = 0,
        keep: Iterable[str] | None = None,
        return_tensors: Literal["pt", "np"] = "pt",
    ) -> None:
        self._form = parse_choice(form, "form", ("transformers", "megatron"))
        self._multiple = parse_count(multiple, "multiple", most=limits.SEQ_LEN)
        self._seq_len = None if seq_len is None else parse_count(seq_len, "seq_len", most=limits.SEQ_LEN)
        most_rows = min(limits.BINS, limits.SEQ_LEN // (self._seq_len or 1))
        self._rows = None if rows is None else parse_count(rows, "rows", most=most_rows)
        self._pad_token_id = parse_count(pad_token_id, "pad_token_id", least=0, most=2**31 - 1)
        self._keep = None if keep is None else _column_names(keep)
        self._return_tensors = parse_choice(return_tensors, "return_tensors", ("pt", "np"))
        if self._rows and not self._seq_len:
            raise InputError(f"rows={self._rows:,} needs seq_len, the tokens in a row")
        if self._seq_len and self._seq_len % self._multiple:
            raise InputError(f"seq_len ({self._seq_len:,}) must be a multiple of multiple ({self._multiple:,})")
        self._remedy: Callable[[Mapping[str, Any]], Mapping[str, Any]] = dict
        if model is not None:
            if not is_instance(model, "torch.nn", "Module"):
                raise InputError(f"model must be a torch module, not {shown(model)}")
            if (self._form, self._return_tensors) != ("transformers", "pt"):
                raise InputError('model is tested with form="transformers" and return_tensors="pt": leave it out')
            from loadmaster.batches.isolation import find_remedy

            self._remedy = find_remedy(model, PackedCollator(), may_adapt=True)

    def __call__(self, features: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        samples = read_samples(features, self._keep)
        segments = _Segments(samples.lengths, -(-samples.lengths // self._multiple) * self._multiple)
        if self._seq_len:
            segments = _in_rows(segments, self._seq_len, self._rows)
        check_tokens(int(segments.spans.sum()))
        batch = self._laid_out(samples, segments)
        batch = _for_megatron(batch, segments) if self._form == "megatron" else _for_transformers(batch, segments)
        return dict(self._remedy(_as_tensors(batch))) if self._return_tensors == "pt" else batch

    def _laid_out(self, samples: Samples, segments: _Segments) -> dict[str, Any]:
        """The arrays that have one entry a token, padding included."""
        tokens, spans = segments
        # A sample's padding continues its positions. A fresh 0 would start a segment of the wrong size.
        positions = positions_in(spans)
        real = positions < np.repeat(tokens, spans)

        def padded(values: NDArray[Any], padding: int) -> NDArray[Any]:
            spread = np.full(len(real), padding, values.dtype)
            spread[real] = values
            return spread

        labels = padded(samples.labels, IGNORED_LABEL)
        labels[positions == 0] = IGNORED_LABEL  # Or the sample before would be trained to predict this one.
        columns = {
            "input_ids": padded(samples.input_ids, self._pad_token_id),
            "labels": labels,
            "position_ids": positions,
            "seq_idx": np.repeat(np.arange(len(spans), dtype=np.int32), spans),
            **{name: padded(values, 0) for name, values in samples.kept.items()},
        }
        return {name: values[np.newaxis] for name, values in columns.items()}


def _column_names(keep: object) -> tuple[str, ...]:
    names = [keep] if isinstance(keep, str) or not isinstance(keep, Iterable) else listed(keep, "keep", most=_MOST_KEPT)
    for name in names:
        if not isinstance(name, str):
            raise InputError(f"keep must be a list of column names, not {shown(keep)}")
        if name in RESERVED:
            raise InputError(f"keep cannot name {name!r}, which the collator handles itself")
    return tuple(map(str, names))


def _in_rows(samples: _Segments, seq_len: int, rows: int | None) -> _Segments:
    """Fills rows in order. No other cut of the same order takes fewer, so the sampler's row count always suffices."""
    if (longest := samples.tokens.max()) > seq_len:
        raise InputError(
            f"a sample of {longest:,} tokens does not fit seq_len={seq_len:,}: "
            'use oversize="truncate" or "split" and read from sampler.cut(dataset)'
        )
    offsets = running_total(samples.spans)
    cuts = [0]
    while cuts[-1] < len(samples.spans):
        cuts.append(int(np.searchsorted(offsets, int(offsets[cuts[-1]]) + seq_len, "right")) - 1)
    if rows:
        if len(cuts) - 1 > rows:
            raise InputError(
                f"the batch needs {len(cuts) - 1:,} rows of {seq_len:,} tokens, but rows={rows:,}: "
                "give the sampler and the collator the same seq_len, multiple and row count"
            )
        cuts += cuts[-1:] * (rows + 1 - len(cuts))
    tails = seq_len - np.diff(offsets[cuts])
    after = np.array(cuts[1:])[tails > 0]
    return _Segments(np.insert(samples.tokens, after, 0), np.insert(samples.spans, after, tails[tails > 0]))


def _for_transformers(batch: dict[str, Any], segments: _Segments) -> dict[str, Any]:
    offsets, longest = running_total(segments.spans).astype(np.int32), int(segments.spans.max())
    return batch | {
        "cu_seq_lens_q": offsets,
        "cu_seq_lens_k": offsets,
        "max_length_q": longest,
        "max_length_k": longest,
        # With a cache, which most configs ask for, SDPA and eager attention ignore the boundaries and say nothing.
        "use_cache": False,
    }


def _for_megatron(batch: dict[str, Any], segments: _Segments) -> dict[str, Any]:
    # Every segment starts with an ignored label, so the shift brings nothing across a boundary.
    labels = np.roll(batch["labels"], -1, axis=1)
    # A row's padding counts as a whole sequence, so that no kernel meets an empty one.
    real = running_total(np.where(segments.tokens, segments.tokens, segments.spans)).astype(np.int32)
    padded, longest = running_total(segments.spans).astype(np.int32), int(segments.spans.max())
    return {
        "tokens": batch.pop("input_ids"),
        **batch,
        "labels": labels,
        "loss_mask": (labels != IGNORED_LABEL).astype(np.float32),
        "packed_seq_params": {
            "qkv_format": "thd",
            "cu_seqlens_q": real,
            "cu_seqlens_kv": real,
            "cu_seqlens_q_padded": padded,
            "cu_seqlens_kv_padded": padded,
            "max_seqlen_q": longest,
            "max_seqlen_kv": longest,
        },
    }


def _as_tensors(value: Any) -> Any:
    try:
        import torch
    except ImportError:
        raise InputError('return_tensors="pt" needs torch: install it, or pass return_tensors="np"') from None
    if isinstance(value, dict):
        return {name: _as_tensors(item) for name, item in value.items()}
    return torch.from_numpy(value) if isinstance(value, np.ndarray) else value
