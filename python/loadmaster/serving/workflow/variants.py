"""Reads the variants of a workflow: named choices that set parameters, and drop, slow down or fuse stages."""

import contextlib
from collections.abc import Collection, Mapping

from loadmaster.errors import InputError, naming
from loadmaster.serving.workflow.fields import (
    MAX_CHOICES,
    MAX_NAMES,
    MAX_STAGES,
    MAX_VARIANTS,
    parse_named,
    parse_names,
    require,
    stated,
)
from loadmaster.serving.workflow.formulas import parse_formula
from loadmaster.serving.workflow.spec import PRICING, Choice, Step, Variant
from loadmaster.units import shown
from loadmaster.words import fold, nearest, parse_choice, parse_flag


def read_variants(value: object, parameters: Collection[str], steps: Collection[Step]) -> dict[str, Variant]:
    variants = {}
    setter_of: dict[str, str] = {}
    for name, mapping in parse_named(value, "variants", most=MAX_VARIANTS).items():
        if fold(name) == PRICING:
            raise InputError("no variant may be named 'pricing', which chooses among the price lists under gpus")
        if fold(name) in map(fold, parameters):
            raise InputError(f"{name!r} names both a variant and a parameter: rename one")
        entries = stated(mapping, Variant.__struct_fields__, f"variant {name!r}")
        with naming(f"variant {name!r}"):
            variants[name] = _read_variant(entries, parameters, steps)
        for parameter in (parameter for choice in variants[name].choices.values() for parameter in choice.set):
            if setter_of.setdefault(parameter, name) != name:
                raise InputError(
                    f"the variants {setter_of[parameter]!r} and {name!r} both set {parameter}: only one may"
                )
    return variants


def pick(value: object, what: str, choices: Collection[str]) -> str:
    """One of `choices`, where true, yes and on are all one."""
    text = shown(value) if type(value) is int else value
    if isinstance(text, str) and fold(text) in map(fold, choices):
        return parse_choice(text, what, choices)
    if (flag := _as_flag(value)) is not None:
        for choice in choices:
            if _as_flag(choice) is flag:
                return choice
    raise InputError(f"{what} cannot be {shown(value)}: {nearest(value, choices)}")


def choice_names(listed: object) -> object:
    """With `on` and `off` again for the booleans that YAML 1.1, which PyYAML reads, makes of those keys."""
    if not isinstance(listed, Mapping):
        return listed
    return {("on" if key else "off") if isinstance(key, bool) else key: value for key, value in listed.items()}


def _as_flag(value: object) -> bool | None:
    with contextlib.suppress(InputError):
        return parse_flag(value, "it")
    return None


def _read_variant(entries: Mapping[str, object], parameters: Collection[str], steps: Collection[Step]) -> Variant:
    require(entries, "choices")
    choices = {}
    for label, mapping in parse_named(choice_names(entries["choices"]), "choices", most=MAX_CHOICES).items():
        changes = {} if mapping is None else stated(mapping, Choice.__struct_fields__, f"choice {label!r}")
        with naming(f"choice {label!r}"):
            choices[label] = _read_choice(changes, parameters, steps)
    if not choices:
        raise InputError("choices is empty: give at least one")
    return Variant(
        choices=choices,
        default=pick(entries.get("default", next(iter(choices))), "default", choices),
        searchable=parse_flag(entries.get("searchable", False), "searchable"),
    )


def _read_choice(changes: Mapping[str, object], parameters: Collection[str], steps: Collection[Step]) -> Choice:
    stages = [step.name for step in steps]
    on_gpus = [step.name for step in steps if step.uses_gpus]

    def targets(verb: str, kind: str, known: Collection[str]) -> dict[str, object]:
        named = parse_named(changes.get(verb, {}), verb, most=MAX_NAMES)
        if named and not known:
            raise InputError(f"{verb} names {next(iter(named))!r}, but the workflow has no {kind}s")
        return {parse_choice(name, f"a {kind} under {verb}", known): value for name, value in named.items()}

    def fused_into(name: str, parent: object) -> str:
        others = [other for other in on_gpus if other != name]
        if not others:
            raise InputError(f"there is no other stage to fuse {name!r} into")
        return pick(parent, f"the stage that {name!r} is fused into", others)

    dropped = parse_names(changes.get("drop", ()), "drop", most=MAX_STAGES)
    assigned, factors = targets("set", "parameter", parameters), targets("multiply", "stage", stages)
    return Choice(
        set={name: parse_formula(value, f"set {name}") for name, value in assigned.items()},
        drop=[parse_choice(name, "a stage under drop", stages) for name in dropped],
        multiply={name: parse_formula(value, f"multiply {name}") for name, value in factors.items()},
        fuse={name: fused_into(name, parent) for name, parent in targets("fuse", "GPU stage", on_gpus).items()},
    )
