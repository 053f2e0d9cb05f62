"""Flattens the samples of a batch into one sequence, with the boundaries that attention kernels need."""

import itertools
import numbers
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from loadmaster import _core, limits
from loadmaster.batches.samples import IGNORED_LABEL
from loadmaster.errors import InputError
from loadmaster.files import arrays
from loadmaster.files.arrays import running_total
from loadmaster.files.lengths.columns import MASK_NAMES
from loadmaster.options import Option, checked, choice, count
from loadmaster.units import parse_count, shown

Integers = NDArray[np.int64]
Form = Literal["transformers", "megatron"]

LOSS_MASKS = ("completion_mask", "assistant_masks")
_TOKEN_COLUMNS = ("input_ids", "labels", *LOSS_MASKS, *MASK_NAMES)
COLUMNS = (*_TOKEN_COLUMNS, "seq_lengths", "position_ids")
"""The columns that the collator understands."""
_RESERVED = frozenset(
    ("input_ids", "labels", "attention_mask", "seq_lengths", "position_ids", "seq_idx", "loss_mask", "tokens")
)
"""The columns that cannot be kept, since the collator writes them or they would be wrong in a packed batch."""


def _read_keep(keep: Any, what: str) -> tuple[str, ...]:
    names = arrays.listed(keep, what, most=1024) if isinstance(keep, Iterable) and not isinstance(keep, str) else [keep]
    if not all(isinstance(name, str) and name not in _RESERVED for name in names):
        raise InputError(f"{what} must name columns that the collator does not handle itself, not {shown(keep)}")
    return tuple(map(str, names))


_MODEL = Option(
    "the model to be trained, on its device; it is run on a few tokens, and the batches then take a form in which it "
    "keeps the samples apart, or it is refused"
)
_KEEP = Option(
    "further columns to flatten, unshifted and with 0 for padding; one value for a sample is repeated for its tokens; "
    "unless this is given, any further array of numbers is an error",
    read=_read_keep,
)
_MULTIPLE = count("pad each sample to a multiple; give the sampler the same value", most=limits.SEQ_LEN)
_SEQ_LEN = count("fill rows of this many tokens in order, and pad each to its end", most=limits.SEQ_LEN)
_ROWS = count("with `seq_len`, add rows of padding up to this count, so that batches have one shape", most=limits.BINS)
_PAD_TOKEN = count("the token in padding, which reaches neither the loss nor another token", least=0, most=2**31 - 1)


class PackedCollator:
    """A `collate_fn` that joins samples into one sequence of shape [1, total] in which none attends to another.

    A sample is a mapping with `input_ids`, or a row of `pack_dataset`. Its `labels` are kept, except the first, and are
    masked where `completion_mask` or `assistant_masks` is 0. Padding, where `attention_mask` is 0, is taken out. Empty
    samples, text and single numbers are left out.

    The form `"transformers"` has the keys of `DataCollatorWithFlattening`: `input_ids`, `labels` (not shifted),
    `position_ids`, `seq_idx`, `cu_seq_lens_q`, `cu_seq_lens_k`, `max_length_q` and `max_length_k`; and `use_cache`,
    which is False. A sample's segment includes its padding, and a row's padding is a segment of its own.

    The form `"megatron"` has `tokens`, shifted `labels`, `loss_mask`, `position_ids`, `seq_idx`, and the fields of
    `PackedSeqParams` under `packed_seq_params`.
    """

    @checked()
    def __init__(
        self,
        *,
        model: Annotated[Any, _MODEL] = None,
        form: Annotated[Form, choice("whose keys a batch has", Form)] = "transformers",
        multiple: Annotated[int, _MULTIPLE] = 1,
        seq_len: Annotated[int | None, _SEQ_LEN] = None,
        rows: Annotated[int | None, _ROWS] = None,
        pad_token_id: Annotated[int, _PAD_TOKEN] = 0,
        keep: Annotated[Iterable[str] | None, _KEEP] = None,
        return_tensors: Annotated[Literal["pt", "np"], choice("the type of arrays", Literal["pt", "np"])] = "pt",
    ) -> None:
        if rows and not seq_len:
            raise InputError(f"rows={rows:,} needs seq_len, the tokens in a row")
        if seq_len and seq_len % multiple:
            raise InputError(f"seq_len ({seq_len:,}) must be a multiple of multiple ({multiple:,})")
        self._form, self._multiple, self._seq_len, self._keep = form, multiple, seq_len, keep
        self._rows = rows and parse_count(rows, "rows", most=limits.SEQ_LEN // (seq_len or 1))
        self._pad_token_id, self._return_tensors = pad_token_id, return_tensors
        self._remedy: Callable[[Mapping[str, Any]], Mapping[str, Any]] = dict
        if model is not None:
            if not arrays.is_instance(model, "torch.nn", "Module"):
                raise InputError(f"model must be a torch module, not {shown(model)}")
            if (form, return_tensors) != ("transformers", "pt"):
                raise InputError('model is tested with form="transformers" and return_tensors="pt": leave it out')
            from loadmaster.batches.isolation import find_remedy

            self._remedy = find_remedy(model, PackedCollator(), may_adapt=True)

    def __call__(self, features: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """The batch of these samples."""
        tokens, batch = _joined_samples(features, self._keep)
        # A segment attends only to itself: a sample, or the padding that ends a row, which has no `tokens`.
        spans = -(-tokens // self._multiple) * self._multiple
        if self._seq_len:
            tokens, spans = _in_rows(tokens, spans, self._seq_len, self._rows)
        _check_tokens(total := int(spans.sum()))
        # A sample's padding continues its positions. A fresh 0 would start a segment of the wrong size.
        positions = _positions_in(spans)
        if total > len(batch["input_ids"]):
            is_real = positions < tokens.repeat(spans)
            padding = {"input_ids": self._pad_token_id, "labels": IGNORED_LABEL}
            for name, values in batch.items():
                batch[name] = np.full(total, padding.get(name, 0), values.dtype)
                batch[name][is_real] = values
        batch["labels"][positions == 0] = IGNORED_LABEL  # Or the sample before would be trained to predict this one.
        batch |= {"position_ids": positions, "seq_idx": np.arange(len(spans), dtype=np.int32).repeat(spans)}
        batch = {name: values[np.newaxis] for name, values in batch.items()}
        formed = _for_megatron(batch, tokens, spans) if self._form == "megatron" else _for_transformers(batch, spans)
        return dict(self._remedy(_as_tensors(formed))) if self._return_tensors == "pt" else formed


def _in_rows(tokens: Integers, spans: Integers, seq_len: int, rows: int | None) -> tuple[Integers, Integers]:
    """Fills rows in order. No other cut of the same order takes fewer, so the sampler's row count always suffices."""
    if (longest := tokens.max()) > seq_len:
        raise InputError(
            f"a sample of {longest:,} tokens does not fit seq_len={seq_len:,}: "
            'use oversize="truncate" or "split" and read from sampler.cut(dataset)'
        )
    offsets = running_total(spans)
    cuts = [0]
    while cuts[-1] < len(spans):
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
    return np.insert(tokens, after, 0), np.insert(spans, after, tails[tails > 0])


def _for_transformers(batch: dict[str, Any], spans: Integers) -> dict[str, Any]:
    offsets, longest = running_total(spans).astype(np.int32), int(spans.max())
    return batch | {
        "cu_seq_lens_q": offsets,
        "cu_seq_lens_k": offsets,
        "max_length_q": longest,
        "max_length_k": longest,
        # With a cache, which most configs ask for, SDPA and eager attention ignore the boundaries and say nothing.
        "use_cache": False,
    }


def _for_megatron(batch: dict[str, Any], tokens: Integers, spans: Integers) -> dict[str, Any]:
    # Every segment starts with an ignored label, so the shift brings nothing across a boundary.
    labels = np.roll(batch["labels"], -1, axis=1)
    # A row's padding counts as a whole sequence, so that no kernel meets an empty one.
    real = running_total(np.where(tokens, tokens, spans)).astype(np.int32)
    padded, longest = running_total(spans).astype(np.int32), int(spans.max())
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


class _Item(NamedTuple):
    """One sample, or one row of `pack_dataset`."""

    name: str
    columns: Mapping[str, Any]
    input_ids: NDArray[Any]
    lengths: NDArray[Any]


def _joined_samples(features: object, keep: Iterable[str] | None) -> tuple[Integers, dict[str, NDArray[Any]]]:
    """The tokens in each sample that has any, and their columns end to end, with the masks applied to the labels."""
    if not isinstance(features, Sequence) or isinstance(features, str):
        raise InputError(f"a batch must be a list of samples, not {shown(features)}")
    mappings = list(
        itertools.takewhile(lambda columns: type(columns) is dict or isinstance(columns, Mapping), features)
    )
    _check_tokens(sum(arrays.size_of(columns.get("input_ids")) or 0 for columns in mappings))
    read = (_item(columns, f"batch[{index}]", is_strict=keep is None) for index, columns in enumerate(features))
    whole = _as_one_item(mappings) if len(mappings) == len(features) and not keep else None
    items = [item for item in ([whole] if whole else read) if len(item.input_ids)]
    if not items:
        raise InputError("a batch needs at least one sample that has tokens")
    present = {name: item for item in items for name, value in item.columns.items() if value is not None}
    if keep is None:
        _refuse_unread_arrays(present)

    input_ids = np.concatenate([item.input_ids for item in items], dtype=np.int64)
    labels = _joined(items, "labels") if "labels" in present else input_ids
    if labels.dtype.kind not in "iu":
        raise InputError(f"labels must be token ids, not values of type {labels.dtype}")
    labels = labels.astype(np.int64)
    for mask in LOSS_MASKS:
        if mask in present:
            labels[_joined(items, mask) == 0] = IGNORED_LABEL
    lengths = np.concatenate([item.lengths for item in items], dtype=np.int64)
    return lengths, {"input_ids": input_ids, "labels": labels, **{name: _kept(items, name) for name in keep or ()}}


def _as_one_item(samples: Sequence[Mapping[str, Any]]) -> _Item | None:
    """The usual batch, read a column at a time. None if any sample has padding, further arrays or a fault."""
    columns, lengths = {}, None
    for name in set().union(*samples):
        values = [sample.get(name) for sample in samples]
        if name not in _TOKEN_COLUMNS:
            if name in COLUMNS or not {str, int, float}.issuperset(map(type, values)):
                return None
            continue
        if not (joined := _core.join_integers(values)):
            return None
        if (lengths is not None and (joined[1] != lengths).any()) or (name in MASK_NAMES and not joined[0].all()):
            return None
        columns[name], lengths = joined
    if "input_ids" not in columns or lengths is None:
        return None
    return _Item("the batch", columns, columns["input_ids"], lengths[lengths > 0])


def _check_tokens(tokens: int) -> None:
    """Refuses a batch that is too large to lay out."""
    if tokens > limits.SEQ_LEN:
        raise InputError(f"a batch must have at most {limits.SEQ_LEN:,} tokens, not {tokens:,}")
    arrays.require_memory(32 * tokens, f"a batch of {tokens:,} tokens")


def mask_name(columns: Container[str]) -> str:
    """What these columns call the attention mask."""
    return next((name for name in MASK_NAMES if name in columns), MASK_NAMES[0])


def unpadded(sample: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    """The sample without the entries at which its `attention_mask` is 0, in each column that has one a token."""
    mask, size = sample.get(column := mask_name(sample)), array_size(sample.get("input_ids"))
    if mask is None or size is None or (isinstance(mask, list) and len(mask) == size == mask.count(1)):
        return sample
    is_real = arrays.as_array(mask, what := f"{name}[{column!r}]")
    if is_real.dtype.kind not in "biuf":
        raise InputError(f"{what} must hold numbers, not {shown(mask)}")
    if len(is_real) != size:
        raise InputError(f"{what} must have one entry for each of the {size:,} tokens, not {len(is_real):,}")
    if (is_real := is_real != 0).all():
        return sample

    def stripped(value: Any) -> Any:
        return list(itertools.compress(value, is_real.tolist())) if isinstance(value, list | tuple) else value[is_real]

    return {column: stripped(value) if array_size(value) == size else value for column, value in sample.items()}


def _item(columns: object, name: str, *, is_strict: bool) -> _Item:
    if not isinstance(columns, Mapping) or "input_ids" not in columns:
        found = list(columns) if isinstance(columns, Mapping) else columns
        raise InputError(f"{name} must be a mapping with input_ids, not {shown(found)}")
    columns = unpadded(columns, name)
    input_ids = arrays.whole_numbers(columns["input_ids"], f"{name}['input_ids']")
    if columns.get("seq_lengths") is None:
        return _Item(name, columns, input_ids, _by_positions(columns, len(input_ids), name, is_strict=is_strict))
    lengths = arrays.counts(columns["seq_lengths"], f"{name}['seq_lengths']")
    if (total := lengths.sum(dtype=np.int64)) != len(input_ids):
        raise InputError(f"{name}['seq_lengths'] sums to {total:,}, but there are {len(input_ids):,} input_ids")
    return _Item(name, columns, input_ids, lengths)


def _by_positions(columns: Mapping[str, Any], tokens: int, name: str, *, is_strict: bool) -> NDArray[Any]:
    """The lengths of the samples in a stored row, of which `Trainer` keeps `position_ids` and drops `seq_lengths`."""
    if tokens and columns.get("position_ids") is not None:
        positions = arrays.whole_numbers(columns["position_ids"], f"{name}['position_ids']")
        starts = np.flatnonzero(positions == 0)
        lengths = np.diff(starts, append=tokens)
        if len(positions) == tokens and np.array_equal(positions, _positions_in(lengths)):
            return lengths
        if is_strict:
            raise InputError(
                f"{name}['position_ids'] must count each sample's tokens from 0: "
                "remove it, or pass keep=[] to leave it out"
            )
    return np.array([tokens])


def _positions_in(lengths: NDArray[Any]) -> NDArray[np.int64]:
    """Each token's place in its own sample, for samples that are joined end to end."""
    starts = running_total(lengths)
    return np.arange(starts[-1], dtype=np.int64) - starts[:-1].repeat(lengths)


def _refuse_unread_arrays(present: Mapping[str, _Item]) -> None:
    """Text and single numbers describe a sample. An array of numbers is likely an input that the model would miss."""
    for name, item in present.items():
        value = first = item.columns[name]
        if name in COLUMNS or not array_size(value):
            continue
        # Rows of pack_dataset hold what describes their samples as lists.
        describes = "seq_lengths" in item.columns and array_size(value) == len(item.lengths)
        for _ in range(8):  # Down to its first number, however many axes it has.
            first = first[0] if array_size(first) else first
        if _is_number(first) and not (describes and array_size(value[0]) is None):
            advice = "remove it, or pass" if name in _RESERVED else f"pass keep=[{name!r}] to flatten it, or"
            raise InputError(
                f"{item.name} has a column {name!r} that the collator would lose: {advice} keep=[] to leave it out"
            )


def array_size(value: Any) -> int | None:
    """The length of a list, an array or a tensor."""
    return len(value) if isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0 else None


def _is_number(value: Any) -> bool:
    return isinstance(value.item() if hasattr(value, "item") and array_size(value) is None else value, numbers.Number)


def _joined(items: list[_Item], column: str, *, per_sample: bool = False) -> NDArray[Any]:
    """One number for each token. With `per_sample`, one number for a sample stands for all its tokens."""
    parts = []
    for item in items:
        what, value = f"{item.name}[{shown(column)}]", item.columns.get(column)
        if value is None:
            raise InputError(f"{what} is missing: every sample of a batch needs it")
        single = per_sample and _is_number(value)
        values = arrays.as_array([value.item() if hasattr(value, "item") else value] if single else value, what)
        if values.dtype.kind not in "biuf":
            raise InputError(f"{what} must hold numbers, not {shown(value)}")
        if (single or (per_sample and "seq_lengths" in item.columns)) and len(values) == len(item.lengths):
            values = np.repeat(values, item.lengths)
        if len(values) != len(item.input_ids):
            raise InputError(
                f"{what} must have one entry for each of the {len(item.input_ids):,} tokens, not {len(values):,}"
            )
        parts.append(values)
    return np.concatenate(parts)


def _kept(items: list[_Item], column: str) -> NDArray[Any]:
    """In the types that torch gives Python's own numbers, whatever format the dataset has."""
    values = _joined(items, column, per_sample=True)
    if values.dtype.kind == "f" and (np.isfinite(values) & (abs(values) > np.finfo(np.float32).max)).any():
        raise InputError(f"the column {shown(column)} holds a number that is too large for float32")
    return values.astype({"b": np.bool_, "f": np.float32}.get(values.dtype.kind, np.int64), copy=False)
