"""The counts of GPUs that are worth trying, in what order, and with which batches."""

import re
from collections.abc import Sequence
from math import gcd

from loadmaster import limits
from loadmaster.errors import InputError
from loadmaster.options import Option
from loadmaster.spans import SPAN, read_span
from loadmaster.training.layout import as_list
from loadmaster.units import parse_count

_MOST_BATCHES = 2**16
_ALL_TRIED = 4


def read_batches(value: object, what: str) -> tuple[int, ...]:
    """The allowed batches, ascending, from one, a list or a range, which may be text."""
    if isinstance(value, str):
        value = read_span(value, what) or value
    if isinstance(value, range) and value[_MOST_BATCHES:]:
        raise InputError(f"{what} has over {_MOST_BATCHES:,} values: narrow the range, or give it a step")
    listed = list(value) if isinstance(value, range) else as_list(value)
    if listed == []:
        raise InputError(f"{what} is empty: give at least one value")
    return tuple(sorted({parse_count(each, what, most=limits.GLOBAL_BATCH) for each in listed or [value]}))


def _listed(text: str, _: str) -> str | list[str]:
    """1,024 is one batch, and 64,128 two."""
    is_one = re.fullmatch(r"[0-9],[0-9]{3}|[0-9]{2},0[0-9]{2}", text) or SPAN.fullmatch(text)
    return text if is_one else text.split(",")


BATCHES = Option("rows in a step: 1024, a list as 1024,1536, or a range as 1024..2048", "N", read_batches, _listed)


def batches_for(count: int, node: int, batches: Sequence[int]) -> list[int]:
    """All of a few. Of many, the largest that divide best among the GPUs, and among the nodes."""
    if len(batches) <= _ALL_TRIED:
        return list(batches)
    ranks = (count, count // gcd(count, node))
    return sorted({max(batches, key=lambda batch: (gcd(batch, each), batch)) for each in ranks})


def ladders(node: int, most: int, batches: Sequence[int]) -> list[list[int]]:
    """Every count up to a node and every whole number of nodes, as runs of doublings, the roundest run first.

    Round counts have the most layouts, so they soon give a size to beat, and the later runs fill ever finer gaps.
    """
    by_odd_part: dict[int, list[int]] = {}
    for count in (*range(1, min(node, most + 1)), *range(node, most + 1, node)):
        units = count if count < node else count // node
        by_odd_part.setdefault(units // (units & -units), []).append(count)
    # A factor that a batch shares can go to data parallelism. Any other needs that many stages.
    few = batches if len(batches) <= _ALL_TRIED else ()
    order = sorted(by_odd_part, key=lambda odd: (min((odd // gcd(odd, batch) for batch in few), default=1), odd))
    return [by_odd_part[odd] for odd in order]
