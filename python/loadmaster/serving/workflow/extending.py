"""Lays the keys of a workflow file over those of its `base`."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from msgspec.structs import replace

from loadmaster.errors import InputError
from loadmaster.files import known_fields
from loadmaster.record import json_values
from loadmaster.serving.workflow.describing import listed_stages, read_parameters
from loadmaster.serving.workflow.fields import MAX_NAMES, check_distinct, parse_name, parse_named, spelling, stage_label
from loadmaster.serving.workflow.gpu_names import same_gpus
from loadmaster.serving.workflow.resolved import OFFER_KEYS
from loadmaster.serving.workflow.settings import leaving_alone
from loadmaster.serving.workflow.spec import Choice, Description, Step, Variant
from loadmaster.serving.workflow.variants import pick

_Entries = dict[str, Any]


def extended(
    base: Description, entries: Mapping[str, Any], dropped: Collection[str], measured: Collection[str]
) -> _Entries:
    """The keys of one file that says what both do, but for the profiles. A key left empty takes back the base's.

    `measured` are the GPUs of the file's own rows.
    """
    parameters = {} if entries.get("parameters") is None else read_parameters(entries["parameters"])
    old = json_values(_without(base, dropped, parameters))
    stages = old["stages"] if entries.get("stages") is None else _merged_stages(old["stages"], entries["stages"])
    return {
        **old,
        **entries,
        "parameters": old["parameters"] | parameters,
        "gpus": _merged(old["gpus"], _as_in_base(entries.get("gpus"), base, measured), "gpus", _merged_offer),
        "stages": stages,
        "variants": _merged(old["variants"], entries.get("variants"), "variants", _merged_variant),
    }


def _as_in_base(gpus: object, base: Description, measured: Collection[str]) -> _Entries:
    """Another name for a GPU of the base changes that one, unless it has rows of its own and so is a further type."""
    renamed: _Entries = {}
    for name, offer in ({} if gpus is None else parse_named(gpus, "gpus", most=MAX_NAMES)).items():
        same = [] if spelling(name, measured) else same_gpus(name, base.gpus)
        if (key := same[0] if len(same) == 1 else name) in renamed:
            raise InputError(f"gpus has the base's {key!r} under two names: keep one")
        renamed[key] = offer
    return renamed


def _without(base: Description, dropped: Collection[str], parameters: Collection[str]) -> Description:
    """The base with no mention of the dropped stages, and with variants that leave the restated parameters alone."""
    kept = {step.name: step for step in base.stages if spelling(step.name, dropped) is None}

    def pruned(choice: Choice) -> Choice:
        return replace(
            choice,
            drop=[name for name in choice.drop if name in kept],
            multiply={name: factor for name, factor in choice.multiply.items() if name in kept},
            fuse={name: parent for name, parent in choice.fuse.items() if name in kept and parent in kept},
        )

    variants = {
        name: leaving_alone(replace(old, choices={label: pruned(c) for label, c in old.choices.items()}), parameters)
        for name, old in base.variants.items()
    }
    return replace(base, stages=tuple(kept.values()), variants=variants, profiles=())


def _merged(old: _Entries, new: object, what: str, merge: Callable[[str, _Entries, object], _Entries]) -> _Entries:
    merged = dict(old)
    for written, value in ({} if new is None else parse_named(new, what, most=MAX_NAMES)).items():
        name = spelling(written, old)
        merged[name or written] = value if name is None else merge(name, old[name], {} if value is None else value)
    return merged


def _merged_offer(name: str, old: _Entries, new: object) -> _Entries:
    return old | known_fields(new, OFFER_KEYS, f"GPU {name!r}")


def _merged_variant(name: str, old: _Entries, new: object) -> _Entries:
    changes = known_fields(new, Variant.__struct_fields__, f"variant {name!r}")
    return old | ({"default": None} if "choices" in changes else {}) | changes


def _merged_stages(old: list[_Entries], new: object) -> list[_Entries]:
    stages = {stage["name"]: stage for stage in old}
    written = []
    for number, item in enumerate(listed_stages(new), start=1):
        changes = known_fields(item, (*Step.__struct_fields__, "before"), stage_label(item, number))
        written.append(parse_name(changes.get("name"), f"the name of stage {number}"))
        name = spelling(written[-1], stages) or written[-1]
        before, stage = changes.pop("before", None), stages.get(name, {})
        leaves_gpus = changes.get("time_s") is not None and "time_s" not in stage
        stages[name] = ({} if leaves_gpus else stage) | changes | {"name": name}
        if before is not None:
            order = [other for other in stages if other != name]
            if not order:
                raise InputError(f"stage {name!r}: there is no other stage for it to come before")
            order.insert(order.index(pick(before, f"stage {name!r}: before", order)), name)
            stages = {other: stages[other] for other in order}
    check_distinct(written, "stages")
    return list(stages.values())
