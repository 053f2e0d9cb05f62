"""Writes `docs/reference.md` from the package's signatures, records, flags and built-in data."""

import argparse
import ast
import functools
import inspect
import re
import sys
import textwrap
import typing
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import loadmaster
from loadmaster.batches.planner import BatchProblem, RoundLoads
from loadmaster.cli import parsers
from loadmaster.files import read_builtin
from loadmaster.hardware.catalogue import entries
from loadmaster.models.families import FAMILIES
from loadmaster.models.vision import MULTIMODAL
from loadmaster.options import REQUIRED, Argument, Option, arguments_of
from loadmaster.record import Record
from loadmaster.registry import PLANNERS, SweepPlanner
from loadmaster.results.wording import capital
from loadmaster.serving.workflow.spec import Choice, Description, Measurement, Step, Variant
from loadmaster.units import format_count

PAGE = Path(__file__).parents[1] / "docs/reference.md"
OPENING = """# Reference

`python tools/write_reference.py` writes this page from the code. The [guides](../README.md) show how the parts go
together. A planner's argument is also a flag, with hyphens, and a key of a [sweep](sweeps.md). The classes
under smaller headings are those of records that results hold, and cannot be imported from `loadmaster`."""
PARTS = {
    "training": "Training",
    "batches": "Batches",
    "inference": "Inference",
    "experts": "Experts",
    "serving": "Serving",
    "placement": "Placement",
    "sweeps": "Sweeps",
    "models": "Models",
    "hardware": "Hardware",
}
OTHER_PART = "Files and errors"
GIVEN_TO_CALLERS = {"BatchPlanner": (BatchProblem, RoundLoads)}
"""Records that no signature shows, since a caller's own object is handed them."""
PUBLIC = {name: getattr(loadmaster, name) for name in vars(loadmaster)["__all__"] if not name.startswith("_")}


class Reference:
    """Says each thing once, and afterwards points back to it."""

    def __init__(self) -> None:
        self._arguments: dict[tuple[str, str], str] = {}
        self._classes = {value: name for name, value in PUBLIC.items() if inspect.isclass(value)}
        self._methods: dict[object, str] = {}

    def entry(self, name: str, value: Any) -> Iterator[str]:
        yield f"### `{name}`"
        yield prose(value.__doc__)
        if not inspect.isclass(value):
            yield from self._call(name, value)
            return
        if "__init__" in vars(value) and not issubclass(value, Exception):
            yield from self._call(name, value.__init__)
        yield from self._members(name, value)

    def commands(self) -> Iterator[str]:
        def is_declared(name: str, help: str) -> bool:
            return any(name == argument and help.startswith(own) for argument, own in self._arguments)

        for name, parser in parsers()[1].items():
            actions = [each for each in parser._actions if each.dest != "help" and each.help != argparse.SUPPRESS]
            helps = {action: (action.help or "").replace("%%", "%") for action in actions}
            own = [each for each in actions if not (each.option_strings and is_declared(each.dest, helps[each]))]
            yield f"### `loadmaster {name}`"
            yield parser.description or ""
            yield table(["Flag", "Meaning"], ([f"`{spelling(each)}`", sentence(helps[each])] for each in own))
            if shared := [each.option_strings[-1] for each in actions if each not in own]:
                yield wrapped(f"These are the arguments of its function: {listed(shared)}.")

    def _call(self, name: str, function: Any) -> Iterator[str]:
        try:
            arguments = arguments_of(function)
        except TypeError:  # It has no options.
            arguments = {}
        rows, earlier = [], dict[str, list[str]]()
        for argument, declared in arguments.items():
            if declared.option:
                home = self._arguments.setdefault((argument, declared.option.help), name)
                if home == name:
                    rows.append([f"`{argument}`", default_of(declared), meaning(declared.option)])
                else:
                    earlier.setdefault(home, []).append(argument)
        yield wrapped(f"`{name}{call_of(function)}`")
        yield table(["Argument", "Default", "Meaning"], rows)
        yield as_for(earlier)

    def _members(self, path: str, kind: type) -> Iterator[str]:
        ours = [base for base in reversed(kind.__mro__) if base.__module__.startswith("loadmaster.")]
        fields = arguments_of(kind) if issubclass(kind, Record) else {}
        notes = {name: note for base in ours for name, note in attribute_notes(base).items()}
        members = {name: member for base in ours for name, member in vars(base).items()}
        rows, methods, inner = [], dict[str, Any](), list[type]()

        def names_of(records: Iterable[type]) -> list[str]:
            inner.extend(new := [each for each in dict.fromkeys(records) if each not in self._classes])
            for record in new:
                is_taken = record.__name__ in self._classes.values()
                self._classes[record] = f"{path}.{record.__name__}" if is_taken else record.__name__
            return [self._classes[each] for each in dict.fromkeys(records)]

        for name in (name for name in {**notes, **members} if not name.startswith("_") or name == "__call__"):
            member, option = members.get(name), fields[name].option if name in fields else None
            getter = getattr(member, "fget", None) or getattr(member, "func", None)
            if inspect.isfunction(member) or isinstance(member, classmethod | staticmethod):
                if inspect.getdoc(getattr(kind, name)):  # One without only serves another library's class.
                    methods[name] = getattr(member, "__func__", member)
            elif getter or name in notes:
                hint = inspect.get_annotations(getter).get("return") if getter else fields.get(name, (None,))[-1]
                text = meaning(option) if option else one_line(getter.__doc__ if getter else notes[name])
                if records := names_of([*records_in(hint)]):
                    text += f" See {listed(records)}."
                rows.append([listed([name, *(option.short if option else ())]), text.strip()])
        yield table(["Attribute", "Meaning"], [row for row in rows if row[1]])
        if plain := [row[0] for row in rows if not row[1]]:
            yield wrapped(f"It {'also ' if len(plain) < len(rows) else ''}has {', '.join(plain)}.")
        homes = dict[str, list[str]]()
        for name, method in methods.items():
            homes.setdefault(self._methods.setdefault(method, path), []).append(name)
        own = homes.pop(path, [])
        yield as_for(homes)
        for name in own:
            call, *arguments = self._call(f"{path}.{name}", methods[name])
            records = names_of([*records_in(inspect.get_annotations(methods[name]).get("return"))])
            link = f" See {listed(records)}." if records else ""
            yield wrapped(f"{call}: {one_line(inspect.getdoc(getattr(kind, name)))}{link}")
            yield from arguments
        names_of(GIVEN_TO_CALLERS.get(path, ()))
        for record in inner:
            yield f"#### `{self._classes[record]}`"
            yield prose(record.__doc__)
            yield from self._members(self._classes[record], record)


@functools.cache
def attribute_notes(kind: type) -> dict[str, str]:
    """Each attribute that the class declares, with the string under it."""
    notes = {}
    module = ast.parse(inspect.getsource(sys.modules[kind.__module__]))
    definition = next(each for each in module.body if isinstance(each, ast.ClassDef) and each.name == kind.__name__)
    constructors = [
        each.body for each in definition.body if isinstance(each, ast.FunctionDef) and each.name == "__init__"
    ]
    for body in (definition.body, *constructors):
        for statement, after in pairwise([*body, None]):
            note = after.value.value if isinstance(after, ast.Expr) and isinstance(after.value, ast.Constant) else ""
            if isinstance(statement, ast.AnnAssign) or (isinstance(statement, ast.Assign) and note):
                target = statement.target if isinstance(statement, ast.AnnAssign) else statement.targets[0]
                notes[ast.unparse(target).removeprefix("self.")] = str(note)
    return notes


def records_in(hint: object) -> Iterator[type]:
    if inspect.isclass(hint) and not typing.get_origin(hint) and hint.__module__.startswith("loadmaster."):
        yield hint
    for inner in typing.get_args(hint):
        yield from records_in(inner)


def call_of(function: Any) -> str:
    """What it needs, and `...` for the rest."""
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name not in ("self", "cls")]
    words = [
        f"{each.name}=" if each.kind is each.KEYWORD_ONLY else each.name
        for each in parameters
        if each.kind < each.VAR_POSITIONAL or (each.kind is each.KEYWORD_ONLY and each.default is each.empty)
    ]
    return f"({', '.join([*words, '...'] if len(words) < len(parameters) else words)})"


def as_for(homes: Mapping[str, Sequence[str]]) -> str:
    return wrapped(" ".join(f"As for `{home}`: {listed(names)}." for home, names in homes.items()))


def default_of(argument: Argument) -> str:
    return "" if argument.default in (None, REQUIRED) else f"`{argument.default!r}`"


def meaning(option: Option) -> str:
    """With any bounds that its reader has."""
    bounds = getattr(option.read, "keywords", {})
    limits = f" From {figure(bounds['least'])} to {figure(bounds['most'])}." if {"least", "most"} <= set(bounds) else ""
    return sentence(option.help) + limits


def figure(number: float) -> str:
    if number < 0:
        return f"-{figure(-number)}"
    if isinstance(number, int) and number > 10**6:
        for less, power in ((0, number), (1, number + 1)):
            if power.bit_count() == 1:
                return f"2^{power.bit_length() - 1}" + (" - 1" if less else "")
    return f"{number:,}" if isinstance(number, int) and number <= 10**9 else f"{number:g}"


def spelling(action: argparse.Action) -> str:
    return " ".join(filter(None, (", ".join(action.option_strings), str(action.metavar or ""))))


def sentence(words: str) -> str:
    is_name = re.match(r"(llama\.cpp|colibri|rtx-|[a-z0-9]+_)", words)
    return f"{(words if is_name else capital(words)).removesuffix('.')}." if words else ""


def one_line(text: str | None) -> str:
    return " ".join((text or "").split())


def wrapped(text: str) -> str:
    return textwrap.fill(text, 120, break_long_words=False, break_on_hyphens=False)


def prose(docstring: str | None) -> str:
    """The entries under `Args:` become a list."""
    text = re.sub(r"(?m)^    (\w+): ", r"- `\1`: ", inspect.cleandoc(docstring or "").replace("Args:\n", ""))
    return re.sub(r"(?m)^ +", "  ", text)


def listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [" | ".join(cell.replace("|", r"\|") for cell in row) for row in (header, ["---"] * len(header), *rows)]
    return "\n".join(f"| {line} |" for line in lines) if len(lines) > 2 else ""


def workflow_keys() -> Iterator[str]:
    parts = {
        "The file": Description,
        "A stage": Step,
        "A variant": Variant,
        "A choice": Choice,
        "A row of profiles": Measurement,
    }
    yield "## Keys of a workflow"
    for title, kind in parts.items():
        yield f"### {title}"
        fields = arguments_of(kind).items()
        yield table(["Key", "Meaning"], ([f"`{key}`", meaning(one.option)] for key, one in fields if one.option))


def sweep_columns() -> Iterator[str]:
    def row(name: str, sweep: SweepPlanner) -> list[str]:
        trades = ", or else ".join(f"{first.name} against {second.name}" for first, second in sweep.trades)
        return [f"`{name}`", listed(figure.name for figure in sweep.figures), sentence(trades)]

    yield "## Columns of a sweep"
    yield table(["Planner", "Figures", "Its page's frontier"], (row(name, one.sweep) for name, one in PLANNERS.items()))


def built_in() -> Iterator[str]:
    models: Mapping[str, Any] = read_builtin("models.json")
    loaded = {name: loadmaster.Model.load(name) for name in models}
    yield "## Built-in models"
    yield table(
        ["Name", "Family", "Parameters", "Active", "Shapes from"],
        (
            [
                f"`{name}`",
                one.family,
                *map(format_count, (one.parameters, one.active_parameters)),
                models[name]["source"],
            ]
            for name, one in loaded.items()
        ),
    )
    yield "## Families that are counted exactly"
    yield wrapped(f"By `model_type`: {listed(sorted(FAMILIES))}.")
    yield wrapped(f"With a vision tower: {listed(sorted(MULTIMODAL))}.")
    names = [entry["figures"]["name"] for entry in entries()]
    trainable = [entry["figures"]["name"] for entry in entries(for_clusters=True)]
    yield "## Built-in GPUs"
    yield wrapped(f"For clusters and machines: {listed(trainable)}.")
    yield wrapped(f"For machines only: {listed(name for name in names if name not in trainable)}.")


def page() -> str:
    reference, blocks = Reference(), [OPENING]
    parts = {name: PARTS.get(value.__module__.split(".")[1], OTHER_PART) for name, value in PUBLIC.items()}
    for part in (*PARTS.values(), OTHER_PART):
        blocks.append(f"## {part}")
        # The planner first, then the other functions, then the classes.
        for name in sorted(PUBLIC, key=lambda name: (inspect.isclass(PUBLIC[name]), not name.startswith("plan_"))):
            blocks += reference.entry(name, PUBLIC[name]) if parts[name] == part else ()
    blocks += ["## Commands", *reference.commands(), *workflow_keys(), *sweep_columns(), *built_in()]
    return "\n\n".join(filter(None, blocks)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
