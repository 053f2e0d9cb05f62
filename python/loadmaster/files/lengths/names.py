"""Which columns of a file hold the lengths, and which the counts of a histogram."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from loadmaster.errors import InputError
from loadmaster.units import shown
from loadmaster.words import nearest, squeeze

LENGTH_NAMES = (
    *("length", "lengths", "len", "lens"),
    *("seq_len", "seq_lens", "seq_length", "seq_lengths", "sequence_length", "sequence_lengths"),
    *("num_tokens", "n_tokens", "token_count", "token_counts", "token_length", "total_tokens", "length_tokens"),
    *("input_length", "sample_length"),
)
TOKEN_NAMES = ("input_ids", "token_ids")
EITHER_NAMES = ("tokens",)
_COUNTED = ("sample", "example", "sequence", "seq", "document", "doc", "row", "record")
COUNT_NAMES = (
    *("count", "counts", "cnt", "frequency", "frequencies", "freq", "occurrences"),
    *(name.format(each) for each in _COUNTED for name in ("num_{}s", "n_{}s", "number_of_{}s", "{}_count")),
)
MASK_NAME = "attention_mask"
MASK_NAMES = (MASK_NAME, "attention_masks", "attn_mask", "attn_masks", "att_mask", "att_masks")
KNOWN_NAMES = (*LENGTH_NAMES, *TOKEN_NAMES, *EITHER_NAMES, *COUNT_NAMES)

HOW_TO_CHOOSE = "choose one with --column (column= in Python)"

_LENGTHS, _TOKENS, _EITHER, _COUNTS = (
    frozenset(map(squeeze, names)) for names in (LENGTH_NAMES, TOKEN_NAMES, EITHER_NAMES, COUNT_NAMES)
)
_INDEX = re.compile(r"(unnamed\d+|indexlevel\d+|index|idx|id)?")
_LIKELY_COUNTS = frozenset(("n", "num", "number", *(f"{each}s" for each in _COUNTED)))
_SHARES = frozenset(("proportion", "fraction", "share", "percent", "percentage", "pct", "probability"))
_A_LENGTH = r"(?:(?:seq|sequence|token|input|sample)?len(?:gth)?s?|size|bucket|bin)"
_OF_A_LENGTH = re.compile(rf"{_A_LENGTH}(?P<after>.+)|(?P<before>.+)(?:with|per|by|at){_A_LENGTH}")
# These three match a name's words, with a space between them.
_UNIT = r"(token|char|character|word|byte)s?"
_A_SIZE = re.compile(rf"{_UNIT} ?(counts?|cnt)$|\b(n|num|number|total) ?(\w+ ){{0,2}}{_UNIT}$")
_SUGGESTS_COUNTS = re.compile(
    rf"count(?!r)|cnt|freq|occur|\b(n|num|number|total|times|weight|hist|histogram|dist|({'|'.join(_COUNTED)})s)\b"
)
_DESCRIBES_A_SAMPLE = re.compile(
    rf"(label|class|split|source|score|year|len|length|{_UNIT})(e?s)?\b"
    rf"|(idx|index|\b(g?u?u|[pq]|user|task|item|{'|'.join(_COUNTED)})?id)$"
)
_MASK_ENDING = re.compile(f"({'|'.join(map(squeeze, MASK_NAMES))})$")
_DOUBTFUL_MASK = re.compile(r"(input|pad|padding|keypadding)?masks?")
_MOST_LISTED = 12


class Choice(NamedTuple):
    """The columns to read. Where several could be the lengths, all are read and must agree."""

    lengths: tuple[str, ...]
    counts: str | None = None
    mask: str | None = None
    """The attention mask, whose zeros are padding, or else a column that could be it."""
    others: tuple[str, ...] = ()
    """The columns that would be counts if they held whole numbers and no length came twice."""

    @property
    def names(self) -> tuple[str, ...]:
        """The lengths, then the counts and the mask."""
        return (*self.lengths, *(name for name in (self.counts, self.mask) if name is not None))


UNNAMED = Choice(("length",))


def choose(names: Sequence[str], column: str | None, label: str) -> Choice:
    """The columns among `names` that give lengths: `column`, or those with a usual name, or the only one."""
    filled = [name for name in names if not is_index(name)]
    if column is None:
        lengths = [name for name in names if squeeze(name) in _LENGTHS | _TOKENS | _EITHER]
        if not lengths and len(filled) != 1:
            raise InputError(f"{label} has no column named length or input_ids: {HOW_TO_CHOOSE} from {_listed(names)}")
        if not lengths and len(names) > 1 and squeeze(filled[0]) in _COUNTS:
            raise InputError(f"{label} has {shown(filled[0])} but no lengths: name their column length")
        lengths = lengths or filled
    else:
        lengths = [name for name in names if name == column] or [
            name for name in filled if squeeze(name) == squeeze(column)
        ]
        if not lengths:
            hint = nearest(column, [" ".join(name.split())[:60] for name in filled[:100]]) if filled else "it has none"
            raise InputError(f"{label} has no column {shown(column)}: {hint}")
    if is_mask(lengths[0]):
        raise InputError(f"{label}: {shown(lengths[0])} only tells padding from tokens: choose the token ids beside it")
    counts = [name for name in names if squeeze(name) in _COUNTS and name not in lengths]
    if len(counts) > 1:
        raise InputError(f"{label} has several columns of counts, {_listed(counts)}: keep one")
    if len(set(lengths)) < len(lengths):
        raise InputError(f"{label} has the column {shown(max(lengths, key=lengths.count))} twice")
    others = [name for name in filled if name not in lengths and _may_be_counts(name, lengths[0], column)]
    # Tokens are a sample's, and to choose a column that would have been found anyway says the same of its lengths.
    is_settled = not all(map(may_be_number, lengths)) or (column is not None and squeeze(column) in _LENGTHS)
    return Choice(
        tuple(lengths),
        counts[0] if counts else None,
        # Whoever chooses a column of lengths is spared the reading of lists.
        None if column is not None and not may_be_tokens(column) else _mask_of(lengths[0], names, column),
        () if counts or is_settled else tuple(others[:_MOST_LISTED]),
    )


def has_lengths(names: Iterable[str], column: str | None) -> bool:
    """Whether `column`, or else a usual name of lengths or of tokens, is among `names`."""
    wanted = _LENGTHS | _TOKENS | _EITHER if column is None else {squeeze(column)}
    return any(name == column or (not name.isdigit() and squeeze(name) in wanted) for name in names)


def _mask_of(tokens: str, names: Sequence[str], column: str | None) -> str | None:
    """That of `chosen_input_ids` is `chosen_attention_mask`. To choose the tokens says that a bare `mask` is none."""
    masks = [name for name in sorted(names, key=MASK_NAME.__eq__) if _MASK_ENDING.search(squeeze(name))]
    by_owner = {_MASK_ENDING.sub("", squeeze(name)): name for name in masks}
    doubtful = filter(is_doubtful_mask, names if column is None and may_be_tokens(tokens) else ())
    return by_owner.get(re.sub("(input|token)?ids$", "", squeeze(tokens))) or by_owner.get("") or next(doubtful, None)


def is_mask(name: str) -> bool:
    """Whether a column is the attention mask."""
    return bool(_MASK_ENDING.match(squeeze(name)))


def is_doubtful_mask(name: str) -> bool:
    """Whether the zeros of such a mask are padding in some datasets, and real tokens in others."""
    return bool(_DOUBTFUL_MASK.fullmatch(squeeze(name)))


def _may_be_counts(name: str, lengths: str, column: str | None) -> bool:
    """Beside a column of lengths that had to be chosen, only a name that means counts raises a doubt."""
    if is_likely_counts(name) or column is not None:
        return is_likely_counts(name)
    # `word_count` and `num_chars` count what is in a sample, and not samples.
    words = _A_SIZE.sub("length", " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name[:200])).lower())
    if is_share(name) or _SUGGESTS_COUNTS.search(words) or squeeze(name).removeprefix(squeeze(lengths)) in _COUNTS:
        return True
    return not (is_mask(name) or _DESCRIBES_A_SAMPLE.search(words))


def is_likely_counts(name: str) -> bool:
    """Whether a name such as `n`, `length_count` or `samples_per_length` means counts, if lengths never repeat."""
    if found := _OF_A_LENGTH.fullmatch(squeeze(name)):
        return found["after"] in _COUNTS or found["before"] in _COUNTS | _LIKELY_COUNTS
    return squeeze(name) in _LIKELY_COUNTS


def is_share(name: str) -> bool:
    """Whether a column of this name would hold a histogram's counts as parts of the whole."""
    return re.sub(f"^{_A_LENGTH}", "", squeeze(name)) in _SHARES


def unnamed(column: str | None, label: str) -> Choice:
    """The choice for a file that is nothing but lengths."""
    if column is not None and squeeze(column) not in _LENGTHS:
        raise InputError(f"{label} has no named columns, so none is {shown(column)}: leave the column out")
    return UNNAMED


def numbered(column: str | None, width: int) -> int | None:
    """The index of the column that `column` gives by number, from 1, in a table that has no names."""
    numbers = [str(number) for number in range(1, min(width, 10**4) + 1)]
    return numbers.index(column) if column in numbers else None


def is_index(name: str) -> bool:
    """Whether a column numbers the rows, as the one that pandas adds does."""
    return bool(_INDEX.fullmatch(squeeze(name)))


def may_be_tokens(name: str) -> bool:
    """Whether a list in this column is a sample's tokens. Under `seq_lengths`, say, it is several lengths."""
    return squeeze(name) not in _LENGTHS | _COUNTS


def may_be_number(name: str) -> bool:
    """Whether a number in this column is a length or a count. Under `input_ids` it is one token."""
    return squeeze(name) not in _TOKENS


def expected(name: str) -> str:
    """What a value in this column must be, in the words of a message."""
    if not may_be_number(name):
        return "a flat list of token ids"
    return "a whole number or a flat list of token ids" if may_be_tokens(name) else "a whole number"


def printable(name: str) -> str:
    """A column's name as a message gives it."""
    return name if name.isidentifier() and len(name) <= 60 else shown(name)


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(shown, names[:_MOST_LISTED])) + (", ..." if len(names) > _MOST_LISTED else "") or "none"
