"""Reads a workflow's file with its base and its profiles, and warns of whatever in them goes unused."""

import functools
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from loadmaster.errors import InputError, naming, warn
from loadmaster.files import file_label, read_document, read_table
from loadmaster.files.records import convert, known_fields, without_format
from loadmaster.models.sources import CONFIG_FILE, find_builtin
from loadmaster.options import Reader
from loadmaster.record import json_values
from loadmaster.serving.workflow import spec, stages
from loadmaster.serving.workflow.spec import Description, Measurement, Step, Variant, hint, spelling
from loadmaster.units import masked, shown
from loadmaster.words import fold, nearest

_BUILTIN_FOLDER = Path(__file__).parents[2] / "data" / "workflows"
_MAX_BASES, _MOST_WARNINGS = 8, 20
_FIGURES = ("latency_s", "first_latency_s", "power_w", "first_power_w")
# Left unread, such a figure would change the plan without leaving a gap in it.
_OTHER_UNIT = re.compile(r"(first_latency|first_power)(_(ms|us|secs?|seconds|min|[km]w|watts?))?")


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
    if isinstance(source, str) and _names_a_model(source, path):
        raise InputError(
            f"{shown(source)} is a model, not a workflow: plan it with `loadmaster infer` or plan_inference"
        )
    is_word = isinstance(source, str) and not any(mark in source for mark in ("/", os.sep, "."))
    if is_word and not os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on a long name)
        meant = [f"{source}.yaml"] if os.path.isfile(f"{path}.yaml") else builtin_names()  # noqa: PTH113
        raise InputError(f"there is no built-in workflow or file {shown(source)}: {nearest(source, meant)}")
    if path.suffix.lower() in (".csv", ".tsv"):
        raise InputError(f"{file_label(path)} is a table: give the workflow's YAML file, which names it as profiles")
    return path


def _names_a_model(text: str, path: Path) -> bool:
    if os.path.lexists(path):
        return path.name == CONFIG_FILE or os.path.isfile(path / CONFIG_FILE)  # noqa: PTH113
    return bool(find_builtin(text.rpartition("/")[2]))


def _beside(folder: Path, written: str | os.PathLike[str]) -> Path:
    text = os.fsdecode(written)
    return Path(text) if text.startswith("~") else folder / text


def is_resolved(document: object) -> bool:
    """Whether it is in the resolved form, in which every figure is written out."""
    listed = document.get("stages") if isinstance(document, Mapping) else None
    return isinstance(listed, list | tuple) and any(isinstance(one, Mapping) and "configs" in one for one in listed)


def read_saved_description(mapping: object, _: str = "") -> Description:
    """The description inside what `to_dict` gave. It leads to no other file."""
    with naming("description"):
        description = spec.linked(convert(mapping, Description, "it"))
        description.values()
    return description


def read_description(document: object, path: Path | None, depth: int = 0) -> Description:
    """From the contents of the file at `path`, or from a mapping whose paths start at the working directory."""
    keys, folder = (*Description.__struct_fields__, "base", "drop"), path.parent if path else Path()
    entries: dict[str, Any] = known_fields(without_format(document, "workflow"), keys, "the workflow")
    source, drop, profiles = (entries.pop(key, None) for key in ("base", "drop", "profiles"))
    listed = entries.get("stages")
    steps = [_with_model_beside(step, folder) for step in listed] if isinstance(listed, list | tuple) else []
    if any(isinstance(step, Mapping) and spelling("model", map(str, step)) for step in steps):
        entries["stages"] = steps
    elif source is None and profiles is None:
        raise InputError("the workflow needs profiles, or a base, or a stage that names a model")
    if entries.get("name") is None:  # A base's name is not inherited.
        entries["name"] = (path and masked(path.stem)[: stages.LONGEST_NAME].strip()) or None
    dropped = () if drop is None else spec.parse_names(drop, "drop")
    base = None if source is None else _read_base(source, folder, depth + 1)
    rows = () if profiles is None else _read_rows(profiles, folder)
    merged = convert(_extended(base, entries, dropped, rows) if base else entries, Description, "the workflow")
    description = spec.linked(replace(merged, profiles=rows), base.profiles if base else ())

    droppable = dict.fromkeys([*(step.name for step in (base.stages if base else ())), *(row.stage for row in rows)])
    for name in dropped:
        if spelling(name, (step.name for step in description.stages)):
            raise InputError(f"{name!r} is under both stages and drop: keep one")
        if not spelling(name, droppable):
            advice = hint(name, droppable)
            raise InputError(f"drop names {name!r}, which is no stage of the base or the profiles{advice}")
    for doubt in _doubts(description, entries, rows, dropped):
        warn(f"{file_label(path) if path else 'the workflow'}: {doubt}")
    # Otherwise setting one, such as a base's parameter for a stage that is dropped, would quietly do nothing.
    used = description.parameters_in_use()
    return replace(description, parameters={name: one for name, one in description.parameters.items() if name in used})


def _with_model_beside(step: object, folder: Path) -> object:
    """A model's path starts at the workflow's file, as that of the profiles does."""
    if not isinstance(step, Mapping):
        return step
    names = {key: one for key, one in step.items() if fold(str(key)) == "model" and isinstance(one, str)}
    return {**step, **{key: path for key, one in names.items() if _has_config(path := _beside(folder, one))}}


def _has_config(path: Path) -> bool:
    return any(map(os.path.isfile, (path, path / CONFIG_FILE)))


def _read_base(source: object, folder: Path, depth: int) -> Description:
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"base must be a built-in workflow's name or the path of a file, not {shown(source)}")
    if depth > _MAX_BASES:
        raise InputError(f"the bases go more than {_MAX_BASES} deep, or round in a circle")
    if isinstance(found := locate(source, folder), str):
        return builtin_description(found)
    document = read_document(found)
    with naming(f"base {file_label(found)}"):
        if not is_resolved(document):
            return read_description(document, found, depth)
        if (saved := without_format(document, "workflow").get("description")) is None:
            raise InputError("it is in the resolved form, which has no parameters or profiles to build on")
        return read_saved_description(saved)


def _read_rows(profiles: object, folder: Path) -> tuple[Measurement, ...]:
    if isinstance(profiles, list | tuple):
        return tuple(spec.PROFILES.read(profiles, "profiles"))
    if not isinstance(profiles, str | os.PathLike):
        raise InputError(f"profiles must be the path of a CSV file or a list of rows, not {shown(profiles)}")
    path, columns = _beside(folder, profiles), Measurement.__struct_fields__
    table = read_table(path, columns=columns, required=columns[:4], most_rows=stages.MAX_ROWS)
    for column in table.other_columns:
        figure = _OTHER_UNIT.fullmatch(fold(column))
        own = figure and f"{figure[1]}_{'w' if 'power' in figure[1] else 's'}"
        if own and all(row.text(own) is None for row in table.rows):
            raise InputError(f"{file_label(path)}: the column {shown(column)} must be {own}: convert it, and rename it")
    for column in table.other_columns[:_MOST_WARNINGS]:
        warn(f"{file_label(path)}: the column {shown(column)} is not read: {nearest(column, columns)}")
    rows, read = [], stages.record_of(Measurement)
    for row in table.rows:
        cells: dict[str, object] = {name: row.text(name) for name in ("stage", "gpu", "note")}
        cells |= {"devices": row.count("devices")} | {name: row.number(name) for name in _FIGURES}
        rows.append(read(cells, row.where))
    return tuple(rows)


def _extended(
    base: Description, entries: Mapping[str, Any], dropped: Sequence[str], rows: Sequence[Measurement]
) -> dict[str, Any]:
    """The keys of one file that says what both do, but for the profiles. A key left blank takes back the base's."""

    def own(key: str, read: Reader) -> Any:
        return {} if entries.get(key) is None else read(entries[key], key)

    def keys_of(kind: type[Step | Variant], *more: str) -> Reader:
        return lambda value, what: known_fields({} if value is None else value, (*kind.__struct_fields__, *more), what)

    parameters = own("parameters", spec.parse_parameters)
    gone = [step.name for step in base.stages if spelling(step.name, dropped)]
    pruned = {name: variant.without(parameters, gone) for name, variant in base.variants.items()}
    old = json_values(replace(base, variants=pruned, profiles=()))
    del old["profiles"]

    gpus, variants, changed = old["gpus"], old["variants"], set()
    for written, terms in own("gpus", stages.mapping_of(stages.gpu_terms, "GPU", most=spec.MAX_NAMES)).items():
        # Another name for a GPU of the base changes that one, unless it has rows of its own and so is a further type.
        same = [] if spelling(written, (row.gpu for row in rows)) else stages.same_gpus(written, base.gpus)
        if (name := same[0] if len(same) == 1 else spelling(written, base.gpus) or written) in changed:
            raise InputError(f"gpus has the base's {name!r} under two names: keep one")
        changed.add(name)
        gpus[name] = gpus.get(name, {}) | terms
    for written, keys in own("variants", stages.mapping_of(keys_of(Variant), "variant", most=spec.MAX_NAMES)).items():
        name = spelling(written, base.variants) or written
        variants[name] = variants.get(name, {}) | ({"default": None} if "choices" in keys else {}) | keys
    changes = own("stages", stages.list_of(keys_of(Step, "before"), "stage", most=stages.MAX_STAGES))
    steps = _merged_stages({step["name"]: step for step in old["stages"] if step["name"] not in gone}, changes)
    merged = {"parameters": old["parameters"] | parameters, "gpus": gpus, "stages": steps, "variants": variants}
    return {**old, **entries, **merged}


def _merged_stages(steps: dict[str, dict[str, Any]], changes: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    names = [stages.parse_name(keys.get("name"), "the name of a stage") for keys in changes]
    stages.check_distinct(names, "stages")
    for written, keys in zip(names, changes, strict=True):
        name = spelling(written, steps) or written
        before, step = keys.pop("before", None), steps.get(name, {})
        leaves_gpus = keys.get("time_s") is not None and "time_s" not in step
        steps[name] = ({} if leaves_gpus else step) | keys | {"name": name}
        if before is not None:
            order = [other for other in steps if other != name]
            order.insert(order.index(spec.pick(before, f"stage {name!r}: before", order)), name)
            steps = {other: steps[other] for other in order}
    return list(steps.values())


def _doubts(
    description: Description, entries: Mapping[str, Any], rows: Sequence[Measurement], dropped: Collection[str]
) -> Iterator[str]:
    """Of what a file itself says. A misspelt GPU would be taken for one more type, with no price or with no rows."""
    on_gpus = [step.name for step in description.stages if step.uses_gpus]
    unused = [name for name in dict.fromkeys(row.stage for row in rows) if not spelling(name, (*on_gpus, *dropped))]
    for name in unused[: stages.MAX_STAGES]:
        advice = hint(name, on_gpus) or ": add it to stages, or name it under drop"
        yield f"profiles has rows for {name!r}, which is not a stage on GPUs{advice}"
    measured = dict.fromkeys(row.gpu for row in description.profiles)
    has_model = any(step.model for step in description.stages)
    listed = [str(name).strip() for name in entries.get("gpus") or ()]
    for name in listed:
        if not stages.same_gpus(name, measured) and not (has_model and stages.catalogued(name)):
            yield f"gpus lists {name!r}, which has no row in profiles{hint(name, measured)}"
    priced = [name for name, terms in description.gpus.items() if terms["price_per_hour"] is not None]
    for name in dict.fromkeys(row.gpu for row in rows):
        is_unknown = name in measured and not spelling(name, (*listed, *priced)) and not stages.catalogued(name)
        if is_unknown and (advice := hint(name, priced)):
            yield f"profiles has rows for the GPU {name!r}, which is not under gpus{advice}"
    used = description.parameters_in_use()
    for name in spec.parse_parameters(entries.get("parameters") or {}, "parameters"):
        if name not in used:
            yield f"the parameter {name!r} is not used{hint(name, used)}"
