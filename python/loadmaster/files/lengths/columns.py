"""Which columns of a file hold the lengths, and how the rows of any format are checked and gathered."""

import functools
import itertools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from loadmaster import limits
from loadmaster.errors import InputError, named
from loadmaster.files.arrays import require_memory
from loadmaster.units import shown
from loadmaster.words import nearest, squeeze

Numbers = NDArray[Any]

_SAMPLE = ("sample", "example", "sequence", "seq", "document", "doc", "row", "record")
_LENGTH_NAMES = (
    *("length", "lengths", "len", "lens"),
    *("seq_len", "seq_lens", "seq_length", "seq_lengths", "sequence_length", "sequence_lengths"),
    *("num_tokens", "n_tokens", "token_count", "token_counts", "token_length", "total_tokens", "length_tokens"),
    *("input_length", "sample_length"),
)
_COUNT_NAMES = (
    *("count", "counts", "cnt", "frequency", "frequencies", "freq", "occurrences"),
    *(name.format(each) for each in _SAMPLE for name in ("num_{}s", "n_{}s", "number_of_{}s", "{}_count")),
)
KNOWN_NAMES = (*_LENGTH_NAMES, *_COUNT_NAMES, "input_ids", "token_ids", "tokens")
MASK_NAMES = ("attention_mask", "attention_masks", "attn_mask", "attn_masks", "att_mask", "att_masks")
UNREAD = -(2**62)
"""The core's value for a cell that it leaves to Python."""

# Names are compared as `squeeze` leaves them.
_LENGTHS, _COUNTS = frozenset(map(squeeze, _LENGTH_NAMES)), frozenset(map(squeeze, _COUNT_NAMES))
_TOKEN_IDS = ("inputids", "tokenids")
_MASK = re.compile(f"({'|'.join(map(squeeze, MASK_NAMES))})$")
_DOUBTFUL_MASK = re.compile(r"(input|pad|padding|keypadding)?masks?")
"""Its zeros are padding in some datasets, and real tokens in others."""
_A_LENGTH = r"((seq|sequence|token|input|sample)?len(gth)?s?|size|bucket|bin)"
_A_COUNT, _A_NUMBER = f"({'|'.join(_COUNTS)})", f"(n|num|number|({'|'.join(_SAMPLE)})s)"
_LIKELY_COUNTS = re.compile(rf"{_A_NUMBER}|{_A_LENGTH}{_A_COUNT}|({_A_COUNT}|{_A_NUMBER})(with|per|by|at){_A_LENGTH}")
"""Such as `n`, `length_count` and `samples_per_length`, which are counts if no length comes twice."""
_SHARES = re.compile(rf"{_A_LENGTH}?(proportion|fraction|share|percent|percentage|pct|probability)")
# These three match a name's words, with a space between them.
_UNIT = r"(token|char|character|word|byte)s?"
_A_SIZE = re.compile(rf"{_UNIT} ?(counts?|cnt)$|\b(n|num|number|total) ?(\w+ ){{0,2}}{_UNIT}$")
_SUGGESTS_COUNTS = re.compile(rf"count(?!r)|cnt|freq|occur|\b({_A_NUMBER}|total|times|weight|hist|histogram|dist)\b")
_DESCRIBES_A_SAMPLE = re.compile(
    rf"(label|class|split|source|score|year|len|length|{_UNIT})(e?s)?\b"
    rf"|(idx|index|\b(g?u?u|[pq]|user|task|item|{'|'.join(_SAMPLE)})?id)$"
)
_TEXT_NAMES = frozenset(("text", "messages", "conversations", "prompt", "instruction", "chosen"))
_MOST_LISTED = 12


class Choice(NamedTuple):
    """The columns to read. Where several could be the lengths, all are read and must agree."""

    lengths: tuple[str, ...] = ("length",)
    counts: str | None = None
    mask: str | None = None
    """The attention mask, whose zeros are padding, or else a column that could be it."""
    others: tuple[str, ...] = ()
    """The columns that would be counts if they held whole numbers and no length came twice."""

    @property
    def numbers(self) -> tuple[str, ...]:
        """The lengths, and then any counts."""
        return self.lengths if self.counts is None else (*self.lengths, self.counts)

    @property
    def names(self) -> tuple[str, ...]:
        """Those, and then any mask."""
        return self.numbers if self.mask is None else (*self.numbers, self.mask)


class Chunk(NamedTuple):
    """Some rows of a file, as every reader gives them."""

    choice: Choice
    columns: Mapping[str, Numbers]
    """For each chosen name, its numbers or the sizes of its lists. Those of a mask are from `mask_values`."""
    where: Callable[[int], str]
    """Names the place of a row, such as `lengths.csv, line 7`. It is called only for an error."""
    other: Callable[[str], Numbers | None] = lambda _: None
    """Reads a further column of the same rows, if it holds numbers."""


def choose(names: Sequence[str], column: str | None, label: str) -> Choice:
    """The columns among `names` that give lengths: `column`, or those with a known name, or the only one."""
    filled = [name for name in names if not is_index(name)]
    listed = ", ".join(map(shown, names[:_MOST_LISTED])) or "none"
    if column is None:
        lengths = [name for name in names if gives_lengths(name, None)]
        if not lengths and len(filled) != 1:
            fix = f"choose from {listed} {with_column()}"
            if _TEXT_NAMES.intersection(map(squeeze, names)):
                fix += ", or to tokenize its text, save it as JSON Lines with that text in every row"
            raise InputError(f"{label} has no column named length or input_ids: {fix}")
        if not lengths and len(names) > 1 and squeeze(filled[0]) in _COUNTS:
            raise InputError(f"{label} has {shown(filled[0])} but no lengths: name their column length")
        lengths = lengths or filled
    else:
        lengths = [name for name in names if name == column] or [name for name in filled if gives_lengths(name, column)]
        if not lengths:
            hint = nearest(column, [" ".join(name.split())[:60] for name in filled[:100]]) if filled else "it has none"
            raise InputError(f"{label} has no column {shown(column)}: {hint}")
    if _MASK.match(squeeze(lengths[0])):
        raise InputError(f"{label}: {shown(lengths[0])} only tells padding from tokens: choose the token ids beside it")
    counts = [name for name in names if squeeze(name) in _COUNTS and name not in lengths]
    if len(counts) > 1 or len(set(lengths)) < len(lengths):
        raise InputError(f"{label} has a column twice, or several columns of counts, among {listed}: keep one")
    # Tokens are a sample's, and to choose a column that would have been found anyway says the same of its lengths.
    is_settled = counts or not all(map(may_be_number, lengths)) or squeeze(column or "") in _LENGTHS
    others = [name for name in filled if name not in lengths and _may_be_counts(name, lengths[0], column)]
    mask = _mask_of(lengths[0], names, column)
    return Choice(tuple(lengths), next(iter(counts), None), mask, () if is_settled else tuple(others[:_MOST_LISTED]))


def _mask_of(tokens: str, names: Sequence[str], column: str | None) -> str | None:
    """That of `chosen_input_ids` is `chosen_attention_mask`. To choose the tokens says that a bare `mask` is none."""
    if column is not None and not may_be_tokens(column):  # Whoever chooses lengths is spared the reading of lists.
        return None
    masks = [name for name in sorted(names, key=MASK_NAMES[0].__eq__) if _MASK.search(squeeze(name))]
    by_owner = {_MASK.sub("", squeeze(name)): name for name in masks}
    doubtful = [name for name in names if column is None and _DOUBTFUL_MASK.fullmatch(squeeze(name))]
    own = by_owner.get(re.sub("(input|token)?ids$", "", squeeze(tokens))) or by_owner.get("")
    return own or (doubtful[0] if doubtful and may_be_tokens(tokens) else None)


def _may_be_counts(name: str, lengths: str, column: str | None) -> bool:
    """Beside a column of lengths that had to be chosen, only a name that means counts raises a doubt."""
    if (is_likely := bool(_LIKELY_COUNTS.fullmatch(plain := squeeze(name)))) or column is not None:
        return is_likely
    # `word_count` and `num_chars` count what is in a sample, and not samples.
    words = _A_SIZE.sub("length", " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name[:200])).lower())
    if _SHARES.fullmatch(plain) or _SUGGESTS_COUNTS.search(words) or plain.removeprefix(squeeze(lengths)) in _COUNTS:
        return True
    return not (_MASK.match(plain) or _DESCRIBES_A_SAMPLE.search(words))


def gives_lengths(name: str, column: str | None) -> bool:
    """Whether `name` is `column`, or without one, a known name of lengths or of tokens."""
    if column is None:
        return (plain := squeeze(name)) in _LENGTHS or plain in (*_TOKEN_IDS, "tokens")
    return squeeze(name) == squeeze(column)


def unnamed(column: str | None, label: str) -> Choice:
    """The choice for a file that is nothing but lengths, such as half of a trace."""
    if column is not None and squeeze(column) not in (*_LENGTHS, "inputtokens", "outputtokens"):
        raise InputError(f"{label} has no named columns, so none is {shown(column)}: leave the column out")
    return Choice()


def numbered(column: str | None, width: int) -> int | None:
    """The index of the column that `column` gives by number, from 1, in a table that has no names."""
    return int(column) - 1 if column and re.fullmatch("[1-9][0-9]{0,3}", column) and int(column) <= width else None


def is_index(name: str) -> bool:
    """Whether a column numbers the rows, as the one that pandas adds does."""
    return bool(re.fullmatch(r"(unnamed\d+|indexlevel\d+|index|idx|id)?", squeeze(name)))


def may_be_tokens(name: str) -> bool:
    """Whether a list in this column is a sample's tokens. Under `seq_lengths`, say, it is several lengths."""
    return squeeze(name) not in _LENGTHS | _COUNTS


def may_be_number(name: str) -> bool:
    """Whether a number in this column is a length or a count. Under `input_ids` it is one token."""
    return squeeze(name) not in _TOKEN_IDS


def must_be(name: str, found: str) -> str:
    """The message for a wrong value in a column."""
    forms = {"a whole number": may_be_number(name), "a flat list of token ids": may_be_tokens(name)}
    return f"{printable(name)} must be {' or '.join(itertools.compress(forms, forms.values()))}, not {found}"


def printable(name: str) -> str:
    """A column's name as a message gives it."""
    return name if name.isidentifier() and len(name) <= 60 else shown(name)


def with_column() -> str:
    """How the caller chooses a column."""
    return f"with the {named('column')} option"


def mask_values(sizes: Numbers | int, zeros: Numbers | int) -> Numbers:
    """One number for each attention mask, as the core has it: its size and its zeros, or 0 if it has no zero."""
    return np.where(zeros, (np.asarray(sizes, np.int64) << 32) + zeros, 0)


def unread_in(columns: Iterable[Numbers]) -> Numbers:
    """Which rows have a cell that the core has left."""
    return np.asarray(functools.reduce(np.logical_or, (values == UNREAD for values in columns)))


def whole_arrays(choice: Choice, columns: Mapping[str, Numbers], label: str) -> Chunk:
    """The chunk of columns that were stored apart, and whose rows are known by their index."""
    if len(set(map(len, columns.values()))) > 1:
        found = " and ".join(f"{len(values):,} in {printable(name)}" for name, values in columns.items())
        raise InputError(f"{label} must have equally long lists, not {found}")
    return Chunk(choice, columns, lambda index: f"{label}, index {index}")


def check_rows(rows: int, label: str, *, bytes_each: int = 8) -> None:
    """Refuses too many samples. `gather` holds each twice at its end, which is the default for `bytes_each`."""
    if rows > limits.SAMPLES:
        raise InputError(f"{label} has more than {limits.SAMPLES:,} samples, the most that is read: take a part of it")
    require_memory(rows * bytes_each, f"the {rows:,} samples of {label}")


def is_rising(values: Numbers) -> bool:
    """Whether each value is above the one before it."""
    return bool((values[1:] > values[:-1]).all())


def gather(chunks: Iterable[Chunk], label: str) -> NDArray[np.int32]:
    """One length a sample, from all the rows of a file or a folder. A histogram is expanded."""
    first, samples = None, 0
    lengths: list[Numbers] = []
    counts: list[Numbers] = []
    others: dict[str, list[Numbers | None]] = {}  # The columns that may yet be counts, until a length comes twice.
    for chunk in chunks:
        if first is None:
            first, others = chunk.choice, {name: [] for name in chunk.choice.others}
        own_lengths, own_counts = _checked_rows(chunk, first)
        lengths.append(own_lengths)
        counts += [] if own_counts is None else [own_counts]
        samples += len(own_lengths) if own_counts is None else int(own_counts.sum(dtype=np.int64))
        check_rows(samples, label, bytes_each=0)
        if others and not (_all_differ(own_lengths[:4096]) and _all_differ(own_lengths)):
            others = {}
        for name, parts in others.items():
            parts.append(chunk.other(name))
    if first is None or not samples:
        raise InputError(f"{label} holds no samples")
    whole = np.concatenate(lengths)
    if others and len(whole) > 1 and _all_differ(whole) and (found := _counts_among(others, first, label)) is not None:
        return gather([Chunk(Choice(counts="count"), {"length": whole, "count": found}, lambda _: label)], label)
    if not counts:
        return whole
    check_rows(samples, label, bytes_each=4)
    return np.repeat(whole, np.concatenate(counts))


def _checked_rows(chunk: Chunk, first: Choice) -> tuple[Numbers, Numbers | None]:
    """The lengths of a chunk, and its counts if it has any."""
    choice, _, where, _ = chunk
    # A shard that has other columns is more likely a summary of the rest, or another dataset.
    if {*map(squeeze, choice.lengths)} != {*map(squeeze, first.lengths)} or len(choice.numbers) != len(first.numbers):
        found, expected = (shown(", ".join(each.numbers)) for each in (choice, first))
        raise InputError(f"{where(0)}: this file has {found}, and the first has {expected}: move one")
    name, *rivals = choice.lengths
    lengths = _whole(_without_padding(chunk, name), name, where, least=1)
    for rival in rivals:
        if (differs := lengths != (theirs := _without_padding(chunk, rival))).any():
            row = int(differs.argmax())
            raise InputError(
                f"{where(row)}: {shown(name)} gives a length of {lengths[row]} and {shown(rival)} "
                f"of {theirs[row]}: choose one {with_column()}"
            )
    counts = None if choice.counts is None else _whole(chunk.columns[choice.counts], choice.counts, where, least=0)
    empty = lengths == 0 if counts is None else (lengths == 0) & (counts > 0)  # numpy.bincount starts at 0.
    if empty.any():
        raise InputError(f"{where(int(empty.argmax()))}: the length is 0, so filter empty samples out")
    return lengths, counts


def _without_padding(chunk: Chunk, name: str) -> Numbers:
    """A column of lengths may have been counted with the padding or without it."""
    lengths, mask = chunk.columns[name], chunk.choice.mask
    if mask is None or mask not in chunk.columns or not chunk.columns[mask].any():
        return lengths
    sizes, zeros = np.divmod(chunk.columns[mask], 2**32)
    is_padded = (lengths == sizes) & (zeros > 0)
    if _DOUBTFUL_MASK.fullmatch(squeeze(mask)):
        if is_padded.any():
            raise InputError(
                f"{chunk.where(int(is_padded.argmax()))}: the zeros of {printable(mask)} could be padding or real "
                f"tokens: for padding, name it attention_mask; for tokens, choose {shown(name)} {with_column()}"
            )
    elif not may_be_number(name) and (wrong := ~is_padded & (zeros > 0)).any():
        row = int(wrong.argmax())
        raise InputError(
            f"{chunk.where(row)}: {printable(mask)} has {sizes[row]:,} entries and {printable(name)} has "
            f"{lengths[row]:,}: they must have one each for every token"
        )
    return np.where(is_padded, lengths - zeros, lengths)


def _whole(values: Numbers, name: str, where: Callable[[int], str], *, least: int) -> Numbers:
    """Lets 0 through whatever `least` is, since an empty sample has a message of its own."""
    with np.errstate(all="ignore"):
        narrow = values.astype(np.int32)
    if narrow.min(initial=0) < 0 or (narrow != values).any():
        row = int(((narrow < 0) | (narrow != values)).argmax())
        found = shown(values[row].item()).removesuffix(".0")
        expected = f"a whole number from {least} to {limits.SAMPLE_TOKENS:,}"
        raise InputError(f"{where(row)}: {printable(name)} must be {expected}, not {found}")
    return narrow


def _all_differ(lengths: Numbers) -> bool:
    return is_rising(np.sort(lengths))


def _counts_among(others: Mapping[str, list[Any]], choice: Choice, label: str) -> Numbers | None:
    """The column of counts beside lengths that never repeat. Raises InputError if its name leaves a doubt."""
    likely, doubtful = [], []
    for name, parts in others.items():
        if all(part is not None and part.dtype.kind in "iuf" for part in parts):
            values, is_likely = np.concatenate(parts), _LIKELY_COUNTS.fullmatch(squeeze(name))
            is_whole = ((values >= 0) & (values == np.floor(values))).all()
            # A column of ones changes nothing, and one that counts up from 0 or 1 numbers the rows.
            is_idle = (values == 1).all() or (values[0] <= 1 and (np.diff(values) == 1).all())
            if (is_whole or is_likely) and not is_idle:
                doubtful.append(name)
                likely += [values if is_whole else None] if is_likely else []
    if len(likely) == 1 and likely[0] is not None:
        return likely[0]
    if doubtful := doubtful + [name for name in others if _SHARES.fullmatch(squeeze(name))]:
        raise InputError(
            f"{label} has each length once, so {shown(doubtful[0])} could say how many samples have it: for a "
            "histogram, give whole counts in a column named count; for one sample a row, choose "
            f"{shown(choice.lengths[0])} {with_column()}"
        )
    return None
