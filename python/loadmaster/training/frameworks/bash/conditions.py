"""The outcome of a script's tests, where its own text decides them."""

import operator
import re
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import NamedTuple

from loadmaster.training.frameworks.bash import marks
from loadmaster.training.frameworks.bash.budget import Budget

_ORDERS = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


class Outcome(NamedTuple):
    """Whether a command succeeds."""

    holds: bool | None
    """None when only running the script would tell."""
    marks: str = ""
    """What the outcome rests on."""


def matches(text: str, patterns: list[str], budget: Budget) -> Outcome:
    """Whether `text` matches any of the patterns, as in a `case`."""
    budget.spend(characters=len(text) * len(patterns))
    found = marks.of(text + "".join(patterns))
    if "*" in patterns:
        return Outcome(True)
    if marks.unknowns(found):
        return Outcome(None, found)
    return Outcome(any(_fits(marks.plain(text), marks.plain(pattern), budget) for pattern in patterns), found)


def test(words: list[str], budget: Budget, line: str, is_file: Callable[[str], object]) -> Outcome:
    """The outcome of `[ WORDS ]`. A file that is not here may well be where the script runs."""
    budget.spend(steps=len(words))
    for joints, decisive in ((("||", "-o"), True), (("&&", "-a"), False)):
        at = next((index for index, word in enumerate(words) if word in joints), None)
        if at is not None and "(" not in words:
            sides = test(words[:at], budget, line, is_file), test(words[at + 1 :], budget, line, is_file)
            outcomes = {side.holds for side in sides}
            holds = decisive if decisive in outcomes else None if None in outcomes else not decisive
            return Outcome(holds, marks.of(sides[0].marks + sides[1].marks))
    if words[:1] == ["!"]:
        return negated(test(words[1:], budget, line, is_file))
    if len(words) == 2 and words[0] in ("-f", "-e", "-r") and is_file(words[1]):
        return Outcome(True)
    if len(words) == 1 or (len(words) == 2 and words[0] in ("-n", "-z")):
        filled = _is_filled(words[-1])
        return negated(filled) if words[0] == "-z" else filled
    found = marks.of("".join(words))
    if len(words) == 3 and not marks.unknowns(found):
        left, relation, right = map(marks.plain, words)
        if relation in ("=", "==", "!="):
            return Outcome(_fits(left, right, budget) == (relation != "!="), found)
        if relation in _ORDERS and all(re.fullmatch(r"-?[0-9]{1,18}", side) for side in (left, right)):
            return Outcome(_ORDERS[relation](int(left), int(right)), found)
    return Outcome(None, found if marks.unknowns(found) else marks.unknown(f"the test on {line}"))


def negated(outcome: Outcome) -> Outcome:
    """The opposite, if there is one."""
    return outcome if outcome.holds is None else Outcome(not outcome.holds, outcome.marks)


def _fits(text: str, pattern: str, budget: Budget) -> bool:
    if not any(wildcard in pattern for wildcard in "*?["):
        return text == pattern
    budget.spend(steps=len(pattern))  # It is compiled as a regular expression.
    return fnmatchcase(text, pattern)


def _is_filled(word: str) -> Outcome:
    """Testing whether a variable is empty is the long way to give it a default, and is read as one."""
    names = marks.unknowns(word)
    if not names or marks.plain(word):
        return Outcome(None if names else bool(marks.plain(word)), marks.of(word))
    if all(re.fullmatch(r"\$\w+", name) for name in names):
        return Outcome(False, "".join(map(marks.default, names)))
    return Outcome(None, marks.of(word))
