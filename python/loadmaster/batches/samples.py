"""The arguments that the batch planners share: lengths that fit, and footprints within their budgets."""

import contextlib
import itertools
import math
import os
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, NamedTuple, TypeAlias

import numpy as np

from loadmaster import limits
from loadmaster.batches.array_plan import Floats, Int32s
from loadmaster.errors import InputError, named
from loadmaster.files import arrays, as_path, file_label
from loadmaster.files.lengths import plain_bytes, read_rows
from loadmaster.files.lengths.columns import gather
from loadmaster.files.lengths.texts import Texts, Wanted, has_sharegpt_turns
from loadmaster.options import COLUMN, SAMPLE, TOKENIZER, Effort, Option, checked, choice, count
from loadmaster.results.text import progress
from loadmaster.units import parse_number, shown
from loadmaster.words import nearest

Numbers: TypeAlias = Any
"""One number for each sample: a list, an array, a tensor or an Arrow column."""
Caps: TypeAlias = tuple[tuple[str, float], ...]
Oversize = Literal["error", "alone", "drop", "truncate", "split"]

IGNORED_LABEL = -100


def check_name(name: object, what: str) -> None:
    """Refuses what cannot stand in a saved plan, and on one line of a report."""
    if not (isinstance(name, str) and name.strip() and name.isprintable() and len(name) <= 100):
        raise InputError(f"{what} needs a name, of up to 100 printable characters, not {shown(name)}")


def _read_caps(budgets: object, what: str) -> dict[str, float]:
    """In the order of their names, since equal mappings must give equal plans."""
    if not isinstance(budgets, Mapping):
        raise InputError(f"{what} must map names to caps, such as {{'patches': 4096}}, not {shown(budgets)}")
    arrays.check_size(budgets, what, most=limits.BUDGETS, bytes_each=0)
    for name in budgets:
        check_name(name, "each budget")
    return {name: parse_number(budgets[name], f"{what}[{name!r}]", least=0) for name in sorted(budgets)}


Lengths = Annotated[
    Numbers, Option("the tokens of each sample, from 1: a list, an array, a tensor, an Arrow column or a file's path")
]
Capacity = Annotated[int, count("tokens in a row", most=limits.SAMPLE_TOKENS)]
PackingEffort = Annotated[Effort, choice("how long to search for fewer rows", Effort)]
MaxSamples = Annotated[int | None, count("the most samples in a row", most=limits.SAMPLES)]
Multiple = Annotated[int, count("round each sample up to a multiple, such as 2 * cp", most=limits.SAMPLE_TOKENS)]
OversizeRule = Annotated[Oversize, choice("what becomes of a sample longer than a row", Oversize)]
BudgetCaps = Annotated[
    Mapping[str, float] | None, Option('further caps on each row, such as {"patches": 4096}', read=_read_caps)
]
Footprints = Annotated[
    Mapping[str, Numbers] | None,
    Option("for each budget, what each sample takes of it; other names are ignored"),
]


class Budgets(NamedTuple):
    """As the core borrows them."""

    by_name: Caps
    caps: Floats
    footprints: Floats
    """For each sample in turn, one for each cap."""

    def of(self, samples: np.ndarray[Any, Any]) -> "Budgets":
        """Those of some samples."""
        return self._replace(footprints=self.table()[samples].ravel()) if self.by_name else self

    def table(self) -> Floats:
        """A row for each sample."""
        return self.footprints.reshape(-1, max(len(self.caps), 1))


NO_BUDGETS = Budgets((), np.empty(0), np.empty(0))


@checked()
def load_lengths(
    source: str | os.PathLike[str],
    /,
    *,
    column: Annotated[str | None, COLUMN] = None,
    tokenizer: Annotated[Any, TOKENIZER] = None,
    sample: Annotated[int | Literal["all"] | None, SAMPLE] = None,
) -> Int32s:
    """The length of each sample in a file, in the file's order. A histogram gives each length `count` times.

    The file is text, CSV, TSV, JSON or JSON Lines, which may be compressed; .npy, .npz, Parquet, Arrow or Megatron's
    .idx; or a folder of shards. Padding, where an `attention_mask` is 0, does not count.

    Chats and other text, in JSON, JSON Lines, Parquet or Arrow, get the lengths that TRL trains on, by the `tokenizer`
    and its chat template. That needs the `chat` extra, or a tokenizer that is loaded already. A preference pair has two
    lengths, for a shape of (n, 2). With `sample`, most lengths are estimates, which suit a plan and not a sampler.
    """
    return read_lengths(source, column, tokenizer, sample or "all").array


class Loaded(NamedTuple):
    """A file's lengths, and how they were found."""

    array: Int32s
    tokenizer: str | None = None
    """Its name, if the file holds text."""
    tokenized: int = 0
    """The rows whose lengths are not estimates."""
    fields: tuple[tuple[str, str], ...] = ()
    """Those of its first row of text, each with the file's own spelling."""
    is_chat: bool = False
    is_sharegpt: bool = False


def read_lengths(
    source: object, column: str | None, tokenizer: Any, sample: int | str, model: Any = None, for_text: str = ""
) -> Loaded:
    """`load_lengths`, with a `model` whose tokenizer is the default. `for_text` is the advice of a caller with none."""
    label = file_label(path := as_path(source, "the lengths' path"))
    try:
        with contextlib.closing(read_rows(path, Wanted(column, tokenizer is not None))) as rows:
            first = list(itertools.islice(rows, 1))
            parts = _alike(itertools.chain(first, rows), label)
            if not (first and isinstance(first[0], Texts)):
                return Loaded(gather(parts, label))
            if tokenizer is None and model is None:
                advice = f"to count its tokens, give a model as {named('tokenizer')}"
                raise InputError(f"{label} holds text: {for_text or advice}")
            from loadmaster.batches.chat import count_tokens, load_tokenizer  # It loads the readers of models.

            loaded = load_tokenizer(model if tokenizer is None else tokenizer)
            with progress(plain_bytes(path), "byte", is_shown=True, after_s=1) as advance:
                array, tokenized = count_tokens(parts, loaded, sample, advance)
            row: Any = first[0].record(0)
            fields = tuple((name, key) for name, key in first[0].shape.keys.items() if key in row)
            is_chat = not all(isinstance(row[key], str) for name, key in fields if name in first[0].shape.needed)
            is_sharegpt = any(has_sharegpt_turns(row[key]) for _, key in fields)
            array = array if array.shape[1] > 1 else array[:, 0]
            return Loaded(array, str(loaded.name_or_path), tokenized, fields, is_chat, is_sharegpt)
    except MemoryError:
        raise InputError(f"reading {label} would take more memory than this process can have") from None


def _alike(parts: Iterator[Any], label: str) -> Iterator[Any]:
    kinds = set()
    for part in parts:
        kinds.add(" and ".join(part.shape.needed) if isinstance(part, Texts) else "lengths")
        if len(kinds) > 1:
            raise InputError(f"{label} has files of {' and files of '.join(sorted(kinds))}: keep one kind")
        yield part


def borrowed_lengths(lengths: Numbers, bytes_each: int) -> arrays.Counts:
    """The lengths, from a file if they name one, for work that takes `bytes_each` of memory for each."""
    lengths = load_lengths(lengths) if isinstance(lengths, str | os.PathLike) else lengths
    arrays.check_size(lengths, "lengths", bytes_each=bytes_each)
    return arrays.whole_numbers(lengths, "lengths")


def checked_lengths(lengths: Numbers, bytes_each: int = 4) -> Int32s:
    """A copy of the lengths, each at least 1."""
    array = borrowed_lengths(lengths, bytes_each)
    if (shortest := array.min(initial=1)) == 0:
        raise InputError(f"lengths[{array.argmin()}] is 0: every sample needs a token, so filter empty ones out")
    if shortest < 0 or array.max(initial=1) > limits.SAMPLE_TOKENS:
        arrays.counts(array, "lengths")  # It names the first.
    return array.astype(np.int32)


def refuse_oversize(lengths: Int32s, longest: int, limit: str, remedy: str) -> None:
    """Names the first sample that is longer than `longest`, if any is."""
    if len(lengths) and lengths.max() > longest:
        over = np.flatnonzero(lengths > longest)
        others = f" (as are {len(over) - 1:,} more, up to {lengths.max():,})" if len(over) > 1 else ""
        raise InputError(f"lengths[{over[0]}] is {lengths[over[0]]:,}, longer than {limit}{others}: {remedy}")


def checked_budgets(budgets: Mapping[str, float] | Caps | None, footprints: object, samples: int) -> Budgets:
    """Every sample states every budgeted footprint, and none breaks a budget alone."""
    caps, footprints = dict(budgets or ()), {} if footprints is None else footprints
    if not isinstance(footprints, Mapping):
        raise InputError(f"footprints must map each budget's name to a number a sample, not {shown(footprints)}")
    if not caps:
        if footprints:
            raise InputError(f"footprints has {shown(list(footprints))}, but there are no budgets: give each a cap")
        return NO_BUDGETS
    arrays.require_memory(8 * samples * len(caps), f"the footprints of {samples:,} samples")
    table = np.empty((samples, len(caps)))
    for column, (name, cap) in enumerate(caps.items()):
        if name not in footprints:
            given = [other for other in footprints if isinstance(other, str) and other[:100].isidentifier()]
            hint = nearest(name, given) if given else "give one number a sample, even if 0"
            raise InputError(f"footprints has no {name!r}, which has a budget: {hint}")
        amounts = arrays.amounts(footprints[name], what := f"footprints[{name!r}]")
        arrays.one_each(amounts, what, samples)
        if samples and amounts.max() > cap:
            index = (amounts > cap).argmax()
            raise InputError(f"{what}[{index}] is {amounts[index]:g}, which alone is over the budget of {cap:g}")
        # Without their last bits, footprints add up alike in any order. Otherwise 0.3 + 0.2 + 0.1 fits in 0.6 and
        # 0.1 + 0.2 + 0.3 does not, and a plan fails its own audit.
        step = 16 * math.ulp(cap)  # A power of two, whose multiples add exactly up to 16 times the cap.
        table[:, column] = np.floor(amounts / step) * step + 0.0  # No -0, which the core would tell from 0.
    return Budgets(tuple(caps.items()), np.array([*caps.values()]), table.ravel())
