"""Finds a workflow's file, its base and its profiles, and warns of whatever in them goes unused."""

import functools
import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from loadmaster.errors import InputError, naming, warn
from loadmaster.files import check_format, file_label, known_fields, read_document
from loadmaster.serving.workflow import fields, resolved
from loadmaster.serving.workflow.describing import describe, read_parameters
from loadmaster.serving.workflow.extending import extended
from loadmaster.serving.workflow.fields import hint, spelling, stated
from loadmaster.serving.workflow.gpu_names import same_gpus
from loadmaster.serving.workflow.profiles import parse_profiles, read_profiles
from loadmaster.serving.workflow.settings import parameter_values, parameters_in_use
from loadmaster.serving.workflow.spec import Description, Measurement
from loadmaster.units import masked, shown
from loadmaster.words import fold, nearest

FORMAT_VERSION = 1

_BUILTIN_FOLDER = Path(__file__).parents[2] / "data" / "workflows"
_KEYS = ("format", "base", "drop", *Description.__struct_fields__)
_MAX_BASES = 8


@functools.cache
def builtin_names() -> tuple[str, ...]:
    return tuple(sorted(path.stem for path in _BUILTIN_FOLDER.glob("*.yaml")))


@functools.cache
def builtin_description(name: str) -> Description:
    path = _BUILTIN_FOLDER / f"{name}.yaml"
    return read_description(read_document(path), path)


def locate(source: object, folder: Path) -> str | Path:
    """A built-in workflow's name, or the path of a file. A stray file named `chat` must not change what that means."""
    if isinstance(source, str) and (name := spelling(source, builtin_names())):
        return name
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"a workflow must be a name such as 'podcast', a path or a mapping, not {shown(source)}")
    path = _beside(folder, source)
    is_word = isinstance(source, str) and not any(mark in source for mark in ("/", os.sep, "."))
    if is_word and not os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on a long name)
        names = [*builtin_names(), *[f"{source}.yaml"] * os.path.isfile(f"{path}.yaml")]  # noqa: PTH113
        raise InputError(f"there is no built-in workflow or file {shown(source)}: {nearest(source, names)}")
    if path.suffix.lower() in (".csv", ".tsv"):
        raise InputError(f"{file_label(path)} is a table: give the workflow's YAML file, which names it as profiles")
    return path


def check_version(mapping: object) -> None:
    """Comes before the other keys are read, since a newer format may have new ones."""
    for key, value in mapping.items() if isinstance(mapping, Mapping) else ():
        if isinstance(key, str) and fold(key) == "format":
            check_format(value, "workflow", FORMAT_VERSION)


def read_description(document: object, path: Path | None, depth: int = 0) -> Description:
    """From the contents of the file at `path`, or from a mapping whose paths start at the working directory."""
    check_version(document)
    entries: dict[str, Any] = known_fields(document, _KEYS, "the workflow")
    given, folder = stated(entries, _KEYS, "the workflow"), path.parent if path else Path()
    if entries.get("name") is None:  # A base's name is not inherited.
        stem = masked(path.stem)[: fields.LONGEST_NAME].strip() if path else ""
        entries["name"] = stem or resolved.UNNAMED
    dropped = fields.parse_names(given.get("drop", ()), "drop", most=fields.MAX_NAMES)
    base = None if entries.get("base") is None else _read_base(entries["base"], folder, depth + 1)
    if base is None:
        fields.require(given, "stages", "profiles")
    rows = [] if entries.get("profiles") is None else _read_rows(entries["profiles"], folder)
    merged = extended(base, entries, dropped, {row.gpu for row in rows}) if base else entries
    description = describe(stated(merged, _KEYS, "the workflow"), rows, base.profiles if base else ())
    _check_dropped(dropped, description, base, rows)

    own, used = read_parameters(given.get("parameters", {})), parameters_in_use(description)
    listed = fields.parse_named(given.get("gpus", {}), "gpus", most=fields.MAX_GPU_TYPES)
    for doubt in (
        *_unused_rows(description, rows, dropped),
        *_doubtful_gpus(description, listed, rows),
        *(f"the parameter {name!r} is not used{hint(name, used)}" for name in own if name not in used),
    ):
        warn(f"{file_label(path) if path else 'the workflow'}: {doubt}")
    # Otherwise setting one, such as a base's parameter for a stage that is dropped, would quietly do nothing.
    return replace(
        description, parameters={name: text for name, text in description.parameters.items() if name in used}
    )


def read_saved_description(mapping: object) -> Description:
    """The description inside what `to_dict` gave. It leads to no other file."""
    entries = stated(mapping, Description.__struct_fields__, "description")
    with naming("description"):
        description = describe(entries, parse_profiles(entries.get("profiles")))
        parameter_values(description)
    return description


def _beside(folder: Path, written: str | os.PathLike[str]) -> Path:
    text = os.fsdecode(written)
    return Path(text) if text.startswith("~") else folder / text


def _read_rows(profiles: object, folder: Path) -> list[Measurement]:
    if isinstance(profiles, str | os.PathLike):
        return read_profiles(_beside(folder, profiles))
    if not isinstance(profiles, list | tuple):
        raise InputError(f"profiles must be the path of a CSV file or a list of rows, not {shown(profiles)}")
    return parse_profiles(profiles)


def _read_base(source: object, folder: Path, depth: int) -> Description:
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"base must be a built-in workflow's name or the path of a file, not {shown(source)}")
    if depth > _MAX_BASES:
        raise InputError(f"the bases go more than {_MAX_BASES} deep, or round in a circle")
    found = locate(source, folder)
    if isinstance(found, str):
        return builtin_description(found)
    document = read_document(found)
    with naming(f"base {file_label(found)}"):
        if not isinstance(document, Mapping) or not resolved.is_resolved(document):
            return read_description(document, found, depth)
        check_version(document)
        if document.get("description") is None:
            raise InputError("it is in the resolved form, which has no parameters or profiles to build on")
        return read_saved_description(document["description"])


def _check_dropped(
    dropped: Sequence[str], description: Description, base: Description | None, rows: Sequence[Measurement]
) -> None:
    known = dict.fromkeys([*(step.name for step in (base.stages if base else ())), *(row.stage for row in rows)])
    for name in dropped:
        if spelling(name, (step.name for step in description.stages)):
            raise InputError(f"{name!r} is under both stages and drop: keep one")
        if spelling(name, known) is None:
            raise InputError(f"drop names {name!r}, which is no stage of the base or the profiles{hint(name, known)}")


def _unused_rows(description: Description, rows: Sequence[Measurement], dropped: Sequence[str]) -> list[str]:
    stages = [step.name for step in description.stages if step.uses_gpus]
    expected = {fold(name) for name in (*stages, *dropped)}
    unused = list(dict.fromkeys(row.stage for row in rows if fold(row.stage) not in expected))
    return [
        f"profiles has rows for {name!r}, which is not a stage on GPUs"
        + (hint(name, stages) or ": add it to stages, or name it under drop")
        for name in unused[: fields.MAX_STAGES]
    ]


def _doubtful_gpus(description: Description, listed: Collection[str], rows: Sequence[Measurement]) -> list[str]:
    """A misspelt GPU would be taken for one more type, with no price or with no rows."""
    measured = dict.fromkeys(row.gpu for row in description.profiles)
    doubts = [
        f"gpus lists {name!r}, which has no row in profiles{hint(name, measured)}"
        for name in listed
        if not same_gpus(name, measured)
    ]
    priced = [name for name, offer in description.gpus.items() if offer["price_per_hour"] is not None]
    for name in dict.fromkeys(row.gpu for row in rows):
        is_unlisted = name in measured and spelling(name, [*listed, *priced]) is None
        if is_unlisted and resolved.catalogue_server_size(name) is None and (advice := hint(name, priced)):
            doubts.append(f"profiles has rows for the GPU {name!r}, which is not under gpus{advice}")
    return doubts
