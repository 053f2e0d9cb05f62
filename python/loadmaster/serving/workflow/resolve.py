"""Works out a description's formulas and chosen variants, which gives the resolved form."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from loadmaster.errors import InputError, naming
from loadmaster.files.records import convert
from loadmaster.serving.workflow.formulas import Formula, Values, evaluate, evaluate_count
from loadmaster.serving.workflow.llm import Llm, lone_requests, rented_gpu
from loadmaster.serving.workflow.spec import Description, Measurement, Step
from loadmaster.serving.workflow.stages import (
    DERIVED,
    MAX_UNITS,
    Config,
    catalogued,
    parse_amount,
    parse_note,
    parse_time,
)

ESTIMATED = "estimated"
"""The note on a row that no one measured, of a stage that names a model."""


class _Timing(NamedTuple):
    """A row under its stage's formulas."""

    row: Measurement
    latency_s: float
    unit_s: float
    setup_s: float
    first_s: float


class _Part(NamedTuple):
    """A stage as it would run on its own."""

    step: Step
    units: int
    naive: dict[str, Any]
    timings: list[_Timing]
    llm: Llm | None = None


def resolve(description: Description) -> dict[str, Any]:
    """The keys of a `Workflow`."""
    values = description.values()
    steps, factors, hosts = _chosen_changes(description, values)
    parts, stages = {}, []
    for step in steps:
        if step.uses_gpus:
            rows = [row for row in description.profiles if row.stage == step.name]
            with naming(f"stage {step.name!r}"):
                model = _llm(step, values)
                rows = rows or _estimated_rows(step.name, model, description.gpus)
                parts[step.name] = _part(step, rows, factors[step.name], values)._replace(llm=model)
    for step in steps:
        with naming(f"stage {step.name!r}"):
            if not step.uses_gpus:
                stages.append(_fixed_stage(step, factors[step.name], values))
            elif step.name not in hosts:
                fused = [part for name, part in parts.items() if hosts.get(name) == step.name]
                stages.append(_stage(parts[step.name], fused, values))
    playback, prices = description.playback_s, description.listed_prices
    return {
        "name": description.name,
        "playback_s": None if playback is None else evaluate(playback, "playback_s", values),
        "frames": _count(description.frames, "frames", values),
        "first_chunk_frames": _count(description.first_chunk_frames, "first_chunk_frames", values),
        "overlap": description.overlap,
        "naive_extra_weight": sum(parts[name].naive.get("weight", 0) for name in hosts),
        "gpus": {
            name: terms | {"price_per_hour": prices.get(name, terms["price_per_hour"])}
            for name, terms in description.gpus.items()
        },
        "stages": stages,
    }


def _count(formula: Formula | None, what: str, values: Values, least: int = 1) -> int | None:
    return None if formula is None else evaluate_count(formula, what, values, least=least, most=MAX_UNITS)


def _chosen_changes(description: Description, values: Values) -> tuple[list[Step], dict[str, float], dict[str, str]]:
    """The stages that are left, the factor of each one's latencies, and the host of each that is fused."""
    chosen = {name: variant.choices[variant.default] for name, variant in description.variants.items()}
    dropped = {stage for choice in chosen.values() for stage in choice.drop}
    if not (steps := [step for step in description.stages if step.name not in dropped]):
        raise InputError("the chosen variants drop every stage")
    factors = {step.name: 1.0 for step in description.stages}
    hosts: dict[str, str] = {}
    for name, choice in chosen.items():
        for stage, formula in choice.multiply.items():
            what = f"variant {name!r}: multiply {stage}"
            factors[stage] *= parse_time(evaluate(formula, what, values), what)
        for stage, host in choice.fuse.items():
            if dropped.isdisjoint((stage, host)) and hosts.setdefault(stage, host) != host:
                raise InputError(f"the chosen variants fuse {stage!r} into both {hosts[stage]!r} and {host!r}")
    for stage, host in hosts.items():
        if host in hosts:
            raise InputError(f"{stage!r} is fused into {host!r}, which is itself fused into {hosts[host]!r}")
    return steps, factors, hosts


def _fixed_stage(step: Step, factor: float, values: Values) -> dict[str, Any]:
    formulas = {"time_s": step.time_s, "first_s": step.first_s}
    times = {key: factor * evaluate(formula, key, values) for key, formula in formulas.items() if formula is not None}
    return {"name": step.name, **times, "price": evaluate(step.price or 0, "price", values)}


def _llm(step: Step, values: Values) -> Llm | None:
    if not step.model:
        return None
    fields = {key: getattr(step, key) for key in Llm.__struct_fields__}
    tokens = {key: evaluate(fields[key], key, values) for key in ("input_tokens", "output_tokens")}
    return convert(fields | tokens, Llm, "it")


def _estimated_rows(stage: str, llm: Llm | None, gpus: Mapping[str, Mapping[str, Any]]) -> list[Measurement]:
    if not llm or not (known := [name for name in gpus if catalogued(name)]):
        raise InputError("it names a model, so gpus must list a GPU of the catalogue, such as H100")
    rows = [
        Measurement(stage=stage, gpu=name, devices=devices, latency_s=all_s, first_latency_s=first_s, note=ESTIMATED)
        for name in known
        for devices, all_s, first_s in lone_requests(llm, rented_gpu(name, gpus[name]["server_size"]))
    ]
    if not rows:
        raise InputError(
            f"on no number of {' or '.join(known)} does one request to {llm.model.name} fit and keep its limits"
        )
    return rows


def _part(step: Step, rows: Sequence[Measurement], factor: float, values: Values) -> _Part:
    naive = {key: one if key == "grow" else _count(one, f"naive {key}", values, 0) for key, one in step.naive.items()}
    units = _count(step.units, "units", values) or 1
    return _Part(step, units, naive, [_timing(step, row, factor, values) for row in rows])


def _seconds(key: str, formula: Formula, row: Measurement, names: Values) -> float:
    what = f"on {row.devices}x{row.gpu}: {key}"
    return parse_time(evaluate(formula, what, {**names, "devices": row.devices}), what)


def _timing(step: Step, row: Measurement, factor: float, values: Values) -> _Timing:
    latency_s, scaled = factor * row.latency_s, "latency_s" if step.unit_s is None else step.unit_s
    first_s = unit_s = _seconds("unit_s", scaled, row, {**values, "latency_s": latency_s})
    if row.first_latency_s is not None:
        first_s = _seconds("first_s", scaled, row, {**values, "latency_s": factor * row.first_latency_s})
    setup_s = max(0.0, first_s - unit_s)
    if step.first_s is not None:
        names = {**values, "latency_s": latency_s, "unit_s": unit_s, "setup_s": setup_s}
        first_s = _seconds("first_s", step.first_s, row, names)
    return _Timing(row, latency_s, unit_s, setup_s, first_s)


def _stage(part: _Part, fused: Sequence[_Part], values: Values) -> dict[str, Any]:
    step, most = part.step, _count(part.step.max_replicas, "max_replicas", values)
    if step.split is False and most not in (None, 1):
        raise InputError(f"split is false, which means one replica, but max_replicas is {most}")
    configs = []
    for timing in part.timings:
        guests = {other.step.name: guest for other in fused if (guest := _narrowest(other, timing.row))}
        if len(guests) == len(fused):
            configs.append(_config(step, timing, guests, values))
    if not configs:
        names = " and ".join(repr(other.step.name) for other in fused)
        raise InputError(f"it cannot run with {names} fused into it: profiles has no GPU with rows for them all")
    return {
        "name": step.name,
        "split": step.split,
        "max_replicas": most,
        "units": [part.units, *(other.units for other in fused)],
        "naive": part.naive,
        "configs": configs,
        **({"llm": part.llm} if part.llm else {}),
    }


def _narrowest(part: _Part, host: Measurement) -> _Timing | None:
    """A fused stage gains nothing from its host's other devices."""
    fitting = (timing for timing in part.timings if timing.row.gpu == host.gpu and timing.row.devices <= host.devices)
    return min(fitting, key=lambda timing: timing.row.devices, default=None)


def _config(step: Step, timing: _Timing, guests: Mapping[str, _Timing], values: Values) -> Config:
    row, latency_s, unit_s, setup_s, first_s = timing
    if guests:
        first_s = max(first_s, setup_s + unit_s)  # They start only when a whole unit is done.
    fused_latency_s, notes = 0.0, [row.note] if row.note else []
    for name, guest in guests.items():
        setup_s += guest.setup_s
        first_s += guest.first_s
        fused_latency_s += guest.latency_s
        notes += [f"{name}: {guest.row.note}"] if guest.row.note else []
    times = {"latency_s": latency_s, "unit_s": unit_s, "setup_s": setup_s, "first_s": first_s}
    names = {**values, **times, "fused_latency_s": fused_latency_s}
    return Config(
        gpu=row.gpu,
        devices=row.devices,
        unit_s=(unit_s, *(guest.unit_s for guest in guests.values())),
        setup_s=parse_amount(setup_s, "setup_s"),
        first_s=parse_time(first_s, "first_s"),
        weight_s=DERIVED if step.weight_s is None else _seconds("weight_s", step.weight_s, row, names),
        power_w=row.power_w,
        first_power_w=row.first_power_w,
        note=parse_note("; ".join(notes), "note") if notes else None,
    )
