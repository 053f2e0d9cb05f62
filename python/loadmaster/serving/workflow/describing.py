"""Checks the keys of a workflow file, for every variant, and makes a `Description` of them."""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from loadmaster.errors import InputError, naming
from loadmaster.files import known_fields
from loadmaster.record import json_values
from loadmaster.serving.workflow import fields, formulas
from loadmaster.serving.workflow.fields import parse_name, parse_named, spelling, stated
from loadmaster.serving.workflow.formulas import Formula, check_names, parse_formula
from loadmaster.serving.workflow.gpu_names import GpuNames
from loadmaster.serving.workflow.naive import read_naive
from loadmaster.serving.workflow.profiles import overlaid
from loadmaster.serving.workflow.resolved import OFFER_KEYS, UNNAMED, read_offer
from loadmaster.serving.workflow.spec import (
    FIXED_KEYS,
    OUTPUT_KEYS,
    PRICING,
    ROW_NAMES,
    Description,
    Measurement,
    Step,
    price_lists,
)
from loadmaster.serving.workflow.stages import NaiveShare
from loadmaster.serving.workflow.variants import pick, read_variants
from loadmaster.units import shown
from loadmaster.words import fold, parse_flag

_RESERVED = (PRICING, *ROW_NAMES["weight_s"])


def describe(
    entries: Mapping[str, Any], rows: Sequence[Measurement], base_rows: Sequence[Measurement] = ()
) -> Description:
    """From the keys of a file, with its base merged in. Rows that are for none of its GPU stages are left out."""
    fields.require(entries, "stages")
    parameters = read_parameters(entries.get("parameters", {}))
    steps = _read_steps(entries["stages"])
    listed = parse_named(entries.get("gpus", {}), "gpus", most=fields.MAX_GPU_TYPES)
    profiles = _rows_of(steps, list(listed), base_rows, rows)
    gpus = _read_gpus(listed | {row.gpu: None for row in profiles if row.gpu not in listed})
    output = {key: parse_formula(entries[key], key) if key in entries else None for key in OUTPUT_KEYS}
    description = Description(
        name=parse_name(entries.get("name", UNNAMED), "name"),
        parameters=parameters,
        **output,
        overlap=parse_flag(entries.get("overlap", False), "overlap"),
        pricing=_read_pricing(entries.get(PRICING), price_lists(gpus)),
        gpus=gpus,
        stages=steps,
        variants=read_variants(entries.get("variants", {}), parameters, steps),
        profiles=profiles,
    )
    for name, formula in parameters.items():
        check_names(formula, f"parameter {name}", parameters)
    for what, formula, row_names in description.formulas():
        check_names(formula, what, (*parameters, *row_names))
    return description


def read_parameters(value: object) -> dict[str, Formula]:
    parameters = {}
    for written, formula in parse_named(value, "parameters", most=fields.MAX_NAMES).items():
        name = fold(written)
        if not formulas.is_name(name) or name in _RESERVED:
            raise InputError(
                f"a parameter cannot be named {written!r}: use letters, digits and _, and no word that formulas use"
            )
        parameters[name] = parse_formula(formula, f"parameter {name}")
    return parameters


def listed_stages(value: object) -> Sequence[Any]:
    if not isinstance(value, list | tuple):
        raise InputError(f"stages must be a list, each item like '- {{name: video, units: 12}}', not {shown(value)}")
    return fields.parse_list(value, "stages", most=fields.MAX_STAGES)


def _read_steps(value: object) -> tuple[Step, ...]:
    steps = []
    for number, item in enumerate(listed_stages(value), start=1):
        entries = stated(item, Step.__struct_fields__, fields.stage_label(item, number))
        name = parse_name(entries.pop("name", None), f"the name of stage {number}")
        with naming(f"stage {name!r}"):
            steps.append(_read_step(name, entries))
    fields.check_distinct((step.name for step in steps), "stages")
    return tuple(steps)


def _read_step(name: str, entries: dict[str, Any]) -> Step:
    if "time_s" not in entries and "price" in entries:
        raise InputError("price is for a stage that uses no GPU: give it a time_s, or price its GPUs under gpus")
    if "time_s" in entries and (others := [key for key in entries if key not in FIXED_KEYS]):
        raise InputError(f"with a time_s it uses no GPU, so it cannot have {' or '.join(others)}")
    if isinstance(entries.get("price"), str):
        entries["price"] = entries["price"].strip().strip("$")
    split = parse_flag(entries.pop("split"), "split") if "split" in entries else None
    naive = _read_naive(entries.pop("naive", {}))
    return Step(name=name, split=split, naive=naive, **{key: parse_formula(text, key) for key, text in entries.items()})


def _read_naive(mapping: object) -> dict[str, Any]:
    entries = known_fields(mapping, NaiveShare.__struct_fields__, "naive")
    counts = {key: value for key, value in entries.items() if key != "grow" and value is not None}
    others = read_naive({key: value for key, value in entries.items() if key not in counts})
    return others | {key: parse_formula(value, f"naive {key}") for key, value in counts.items()}


def _rows_of(
    steps: Sequence[Step], gpus: Sequence[str], base_rows: Sequence[Measurement], rows: Sequence[Measurement]
) -> tuple[Measurement, ...]:
    """The rows of the GPU stages, with one spelling for each name."""
    stage_of = {fold(step.name): step.name for step in steps if step.uses_gpus}
    names = GpuNames(gpus)

    def renamed(some: Sequence[Measurement]) -> list[Measurement]:
        replicas: dict[tuple[str, str, int], Measurement] = {}
        for row in (row for row in some if fold(row.stage) in stage_of):
            key = stage_of[fold(row.stage)], names.of(row.gpu), row.devices
            if (other := replicas.setdefault(key, row)) is not row:
                raise InputError(
                    f"stage {row.stage!r} has rows for {row.devices}x{other.gpu} and {row.devices}x{row.gpu}, which "
                    "are one GPU: keep one, or list both under gpus to tell them apart"
                )
        return [replace(row, stage=stage, gpu=gpu) for (stage, gpu, _), row in replicas.items()]

    kept = tuple(overlaid(renamed(base_rows), renamed(rows)))
    measured = {row.stage for row in kept}
    for name in stage_of.values():
        if name not in measured:
            spare = dict.fromkeys(row.stage for row in (*base_rows, *rows) if fold(row.stage) not in stage_of)
            advice = fields.hint(name, spare) or ": add one, or give the stage a time_s if it uses no GPU"
            raise InputError(f"stage {name!r} has no row in profiles{advice}")
    return kept


def _read_gpus(listed: Mapping[str, object]) -> dict[str, dict[str, Any]]:
    """Every figure filled in, so that a saved workflow means the same whatever becomes of the catalogue."""
    gpus: dict[str, dict[str, Any]] = {}
    for name, mapping in listed.items():
        entries = {} if mapping is None else stated(mapping, OFFER_KEYS, f"GPU {name!r}")
        with naming(f"GPU {name!r}"):
            lists = {}
            if isinstance(entries.get("price_per_hour"), Mapping):
                lists = {"price_per_hour": _read_price_lists(entries.pop("price_per_hour"), price_lists(gpus))}
            gpus[name] = json_values(read_offer(name, entries)) | lists
            del gpus[name]["name"]
    return gpus


def _read_price_lists(mapping: object, expected: Sequence[str]) -> dict[str, float]:
    named = parse_named(mapping, "price_per_hour", most=fields.MAX_NAMES)
    prices = {
        spelling(name, expected) or name: fields.parse_price(price, f"the {name} price_per_hour")
        for name, price in named.items()
    }
    if not prices:
        raise InputError("price_per_hour is empty: give a price, or one for each list, as in {spot: 1, reserved: 3}")
    if expected and set(prices) != set(expected):
        raise InputError(
            f"price_per_hour has {', '.join(prices)}, but another GPU's has {', '.join(expected)}: "
            "give each GPU the same lists, or one price for all of them"
        )
    return prices


def _read_pricing(value: object, lists: Sequence[str]) -> str | None:
    if lists:
        return lists[0] if value is None else pick(value, PRICING, lists)
    if value is not None:
        raise InputError(f"pricing is {shown(value)}, but no GPU has price lists, such as {{spot: 1, reserved: 3}}")
    return None
