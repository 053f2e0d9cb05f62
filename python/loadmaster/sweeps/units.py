"""A unit in the header of a column of points, as in `Network (Gbps)`."""

import re
import unicodedata
from typing import NamedTuple

from loadmaster.errors import InputError
from loadmaster.files import Row
from loadmaster.units import shown

_MEASURE = r"[kmgtp]i?(b|bits?|bytes?)( ?(ps|/s|/sec))?|bytes|ms|s|min|h|[km]?j|k?wh"
_CURRENCY = r"[$€£¥]|us\$|usd|eur|gbp|dollars?|euros?"
_HOURLY = rf"({_CURRENCY})?([ _]*(/|per)[ _]*(gpu[ _]*(/|-|per)?[ _]*)?(h|hr|hour)([ _]*(/|per)[ _]*gpu)?)?"
_SCALES = {"m": "M", "millions": "M", "b": "B", "billions": "B", "t": "T", "trillions": "T"}
# The units that the planners take a bare number to have.
_IMPLIED = {
    "price_per_gpu_hour|limits.cost_per_hour": _HOURLY,
    "limits.cost(_gpus)?": _CURRENCY,
    "seq_len|capacity|context|tokens|multiple": "tokens",
    "count|gpus_per_node|limits.gpus|fleet.*": "gpus",
    "global_batch|micro_batch|max_samples": "rows|samples|sequences",
}
_RATE, _SIZE = r"[kmgt]i?(b|bits?|bytes?) ?(ps|/s|/sec)", r"[kmgtp]i?(b|bytes?)|bytes"
_PRICE = (rf"(?=.*({_CURRENCY}))(?=.*(hr|hour|[/ _]h\b)){_HOURLY}", "", "price, for a GPU hour")
# For each planner, the units and the words of a header that name what its arguments set.
_QUANTITIES = {
    "training": (
        (_RATE, "", "scale_up within a node or network between nodes, each for one GPU in one direction"),
        (_SIZE, "mem|ram|hbm", "cluster, with a file that states the memory"),
        _PRICE,
    ),
    "serving": (("ms|s|min", "", "an entry of limits or settings, such as limits.ttff"), _PRICE),
    "placement": ((f"{_RATE}|{_SIZE}", "", "ram_cap, vram_cap or an entry of machine, such as machine.ram"),),
}
_BRACKETED = re.compile(r"(.+?)[ _]*[(\[]([^()\[\]]+)[)\]]")
_TRAILING = re.compile(
    rf"(.+?)(?:[ _,/:-]+(?:in[ _])?|(?=[/%$]))({_MEASURE}|%|(?=.){_HOURLY}|{'|'.join(_SCALES)}|tokens)", re.IGNORECASE
)
_PER_SECOND = re.compile(r"(?<=[ _(\[][kmgt])(i?(?:b|bits?|bytes?))(?:[ _]per)?[ _](?:s|sec|second)\b", re.IGNORECASE)
_QUANTITY = re.compile(r"[ _-](speed|bandwidth|bw|rate|size)$", re.IGNORECASE)


class Headed(NamedTuple):
    """A header in two parts."""

    name: str
    unit: str


def split_unit(header: str) -> Headed | None:
    """None if it ends in neither brackets nor a unit."""
    header = _PER_SECOND.sub(r"\1/s", unicodedata.normalize("NFKC", header).rstrip(" *"))
    if not (parts := _BRACKETED.fullmatch(header) or _TRAILING.fullmatch(header)):
        return None
    # An entry such as `machine.ram_bandwidth` has that word in its name.
    return Headed(parts[1] if "." in parts[1] else _QUANTITY.sub("", parts[1]), parts[2].strip())


def is_implied(unit: str, key: str) -> bool:
    """Whether a bare number means the same."""
    return any(re.fullmatch(keys, key.lower()) and re.fullmatch(own, unit.lower()) for keys, own in _IMPLIED.items())


def is_measure(unit: str) -> bool:
    """Whether it is a size, a rate, a time or an energy."""
    return bool(re.fullmatch(_MEASURE, unit.lower()))


def arguments_for(headed: Headed, planner: str) -> str | None:
    """In words, those that a header may mean which names none of them, but a quantity that they set."""
    for units, words, arguments in _QUANTITIES.get(planner, ()):
        if re.fullmatch(units, headed.unit.lower()) and re.search(words, headed.name.lower()):
            return arguments
    return None


def with_unit(row: Row, column: str, key: str, unit: str) -> object:
    """A bare number under such a header, as the planner takes it. Its reader refuses a unit of the wrong kind."""
    number = row.number(column, may_be_zero=True) or 0.0
    if unit == "%":
        return number / 100
    return f"{number:.15g}{_SCALES[unit.lower()] if key == 'tokens' else unit}"


def check_unit(column: str, key: str, unit: str) -> None:
    """Refuses a unit that `with_unit` cannot put into the numbers of this argument."""
    takes_measures = re.fullmatch(r"nic|scale_up|headroom|\w*ram\w*|(limits|machine)\..*", key)
    is_known = unit.lower() in _SCALES if key == "tokens" else unit == "%" if key == "goodput" else is_measure(unit)
    if not (is_known and (takes_measures or key in ("tokens", "goodput"))):
        raise InputError(
            f"the column {shown(column)} is an argument in a unit that loadmaster cannot read it in: "
            "convert its numbers and drop the unit, or rename it to keep it as a column of your own"
        )
