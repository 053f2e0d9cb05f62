"""The keys of a spec and the columns of its points, matched to a planner's arguments."""

from collections.abc import Collection
from difflib import get_close_matches
from typing import Any

from loadmaster.errors import InputError
from loadmaster.sweeps import limits
from loadmaster.sweeps.columns import Shape
from loadmaster.sweeps.planners import PLANNERS
from loadmaster.sweeps.planners.planner import Arguments
from loadmaster.sweeps.units import Headed, arguments_for, is_implied, is_measure, split_unit
from loadmaster.units import shown
from loadmaster.words import fold, nearest

_USUAL_LABELS = ("name", "note")
_LONGEST_KEY = 200
_LABEL_MARK = "#"
_COUNT_HEADERS = ("gpus", "num_gpus", "gpu_count")
_HINTS = {"machine": ": `loadmaster detect -o machine.yaml` describes this one"}


class Keys:
    """Those of one planner."""

    def __init__(self, name: str) -> None:
        self._name, self._planner = name, PLANNERS[name]
        self._known = {key: key for key in self._planner.keys} | dict(self._planner.aliases)
        counts = dict.fromkeys(_COUNT_HEADERS, "count") if "count" in self._known else {}
        self.in_tables = self._known | counts | {label: _LABEL_MARK + label for label in _USUAL_LABELS}

    def of(self, names: Collection[Any], what: str, *, is_table: bool = False) -> dict[str, tuple[str, str]]:
        """For each name as it was written, its column's name and the planner's."""
        if len(names) > limits.KEYS:
            raise InputError(f"{what} may have at most {limits.KEYS} keys, not {len(names):,}")
        found: dict[str, tuple[str, str]] = {}
        for written in names:
            headed = self.headed(written, names) if is_table else None
            column, key = self._match(headed.name if headed else written, what, is_table=is_table)
            if same := [other for other in found if found[other][1] == key]:
                raise InputError(f"{what} has both {shown(same[0])} and {shown(written)}, which are one key: keep one")
            found[written] = column, key
        return found

    def headed(self, written: str, names: Collection[str]) -> Headed | None:
        """A column of the points that is an argument with a unit, unless another of `names` is that argument."""
        if len(written) > _LONGEST_KEY or fold(written) in self.in_tables or not (headed := split_unit(written)):
            return None
        outer, _, inner = headed.name.partition(".")
        if inner:  # Brackets may be part of the name of a GPU or a setting.
            takes_units = fold(outer) in ("limits", "machine") and is_measure(headed.unit)
            return headed if takes_units or is_implied(headed.unit, headed.name) else None
        key = self.in_tables.get(fold(outer))
        is_argument = key and not is_label(key) and key not in (self.in_tables.get(fold(name)) for name in names)
        return headed if is_argument else None

    def _match(self, written: object, what: str, *, is_table: bool) -> tuple[str, str]:
        if not isinstance(written, str) or len(written) > _LONGEST_KEY or not written.isprintable():
            raise InputError(f"{what} has the key {shown(written)}, and a key must be short text on one line")
        known = self.in_tables if is_table else self._known
        outer, _, inner = (part.strip() for part in written.partition("."))
        name = fold(outer)
        if inner and name in self._planner.nested:
            return f"{name}.{inner}", f"{name}.{inner}"
        if inner or name not in known:
            if not is_table or get_close_matches(name, known, cutoff=0.75):
                raise InputError(f"{what} has an unknown key {shown(written)}: {nearest(written, known)}")
            if fold(written) in Shape(self._name, {}).kinds:
                raise InputError(f"{what} has {shown(written)}, which is a column of the results: rename it")
            headed = None if name.startswith(_USUAL_LABELS) else split_unit(written)
            if headed and (arguments := arguments_for(headed, self._name)):
                raise InputError(
                    f"{what} has {shown(written)}, which names no argument, so the figures would ignore it: "
                    f"give it as {arguments}, or start its name with 'note' to keep it as a column of your own"
                )
            return written, _LABEL_MARK + fold(written).replace(".", " ")
        # `gpus` is also a figure's name.
        return ("count" if known[name] == "count" else name), known[name]

    def check_whole(self, keys: Collection[str], what: str) -> None:
        """Refuses keys that leave out a required argument, or give it in two ways."""
        given = {key.partition(".")[0] for key in keys}
        for ways in self._planner.required:
            started = [way for way in ways if given.intersection(way.split(" and "))]
            if len(started) > 1:
                raise InputError(f"{what} takes either {' or '.join(ways)}, not both")
            if not started or not given.issuperset(started[0].split(" and ")):
                raise InputError(f"{what} needs {', or '.join(ways)}, for {self._name}{_HINTS.get(ways[0], '')}")


def is_label(key: str) -> bool:
    """Whether a column of the points is the user's own, which is only copied to the results."""
    return key.startswith(_LABEL_MARK)


def nested(arguments: Arguments) -> Arguments:
    """With each key such as `limits.ttff` put inside its mapping."""
    whole = {key: value for key, value in arguments.items() if "." not in key}
    for key in [key for key in arguments if "." in key]:
        outer, _, inner = key.partition(".")
        if not isinstance(entries := whole.get(outer, {}), dict):
            raise InputError(f"{key} is an entry of {outer}, which must then be a mapping, not {shown(entries)}")
        whole[outer] = entries | {inner: arguments[key]}
    return whole
