"""Works out a description's formulas and chosen variants, which gives the resolved form."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from loadmaster.errors import InputError, naming
from loadmaster.serving.workflow.fields import MAX_NAIVE_WEIGHT, MAX_UNITS, SHORTEST_S, parse_amount
from loadmaster.serving.workflow.formulas import Formula, Values, evaluate, evaluate_count
from loadmaster.serving.workflow.settings import parameter_values
from loadmaster.serving.workflow.spec import Description, Measurement, Step


class _Changes(NamedTuple):
    """What the chosen variants do together."""

    steps: list[Step]
    factors: dict[str, float]
    parents: dict[str, str]
    """The stage into which each fused stage goes."""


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


def resolve(description: Description) -> dict[str, Any]:
    """The entries that `read_resolved` takes."""
    values = parameter_values(description)
    steps, factors, parents = _chosen_changes(description, values)
    parts, stages = {}, []
    for step in steps:
        if step.uses_gpus:
            rows = [row for row in description.profiles if row.stage == step.name]
            with naming(f"stage {step.name!r}"):
                parts[step.name] = _part(step, rows, factors[step.name], values)
    for step in steps:
        with naming(f"stage {step.name!r}"):
            if not step.uses_gpus:
                stages.append(_fixed_stage(step, factors[step.name], values))
            elif step.name not in parents:
                fused = [part for name, part in parts.items() if parents.get(name) == step.name]
                stages.append(_stage(parts[step.name], fused, values))
    output = {
        key: evaluate_count(formula, key, values, most=MAX_UNITS)
        for key in ("frames", "first_chunk_frames")
        if (formula := getattr(description, key)) is not None
    }
    playback = description.playback_s
    return {
        "name": description.name,
        **output,
        **({} if playback is None else {"playback_s": evaluate(playback, "playback_s", values)}),
        "overlap": description.overlap,
        "naive_extra_weight": sum(parts[name].naive.get("weight", 0) for name in parents),
        "gpus": {name: _priced(offer, description.pricing) for name, offer in description.gpus.items()},
        "stages": stages,
    }


def _chosen_changes(description: Description, values: Values) -> _Changes:
    chosen = {name: variant.choices[variant.default] for name, variant in description.variants.items()}
    dropped = {stage for choice in chosen.values() for stage in choice.drop}
    steps = [step for step in description.stages if step.name not in dropped]
    if not steps:
        raise InputError("the chosen variants drop every stage")
    factors = {step.name: 1.0 for step in description.stages}
    parents: dict[str, str] = {}
    for name, choice in chosen.items():
        for stage, formula in choice.multiply.items():
            what = f"variant {name!r}: multiply {stage}"
            factors[stage] *= parse_amount(evaluate(formula, what, values), what, least=SHORTEST_S)
        for stage, parent in choice.fuse.items():
            if dropped.isdisjoint((stage, parent)) and parents.setdefault(stage, parent) != parent:
                raise InputError(f"the chosen variants fuse {stage!r} into both {parents[stage]!r} and {parent!r}")
    for stage, parent in parents.items():
        if parent in parents:
            raise InputError(f"{stage!r} is fused into {parent!r}, which is itself fused into {parents[parent]!r}")
    return _Changes(steps, factors, parents)


def _priced(offer: Mapping[str, Any], pricing: str | None) -> dict[str, Any]:
    price = offer["price_per_hour"]
    return {**offer, "price_per_hour": price[pricing] if isinstance(price, dict) else price}


def _fixed_stage(step: Step, factor: float, values: Values) -> dict[str, Any]:
    stage: dict[str, Any] = {"name": step.name}
    for key, formula, scale in (("time_s", step.time_s, factor), ("first_s", step.first_s, factor)):
        if formula is not None:
            stage[key] = scale * evaluate(formula, key, values)
    return stage | {"price": evaluate(step.price or 0, "price", values)}


def _part(step: Step, rows: Sequence[Measurement], factor: float, values: Values) -> _Part:
    naive = dict(step.naive)
    for key, formula in step.naive.items():
        if key != "grow" and formula is not None:
            least, most = (0, MAX_NAIVE_WEIGHT) if key == "weight" else (1, MAX_UNITS)
            naive[key] = evaluate_count(formula, f"naive {key}", values, least=least, most=most)
    units = 1 if step.units is None else evaluate_count(step.units, "units", values, most=MAX_UNITS)
    return _Part(step, units, naive, [_timing(step, row, factor, values) for row in rows])


def _timing(step: Step, row: Measurement, factor: float, values: Values) -> _Timing:
    def seconds(key: str, formula: Formula, **names: float) -> float:
        what = f"on {row.devices}x{row.gpu}: {key}"
        value = evaluate(formula, what, {**values, "devices": row.devices, **names})
        return parse_amount(value, what, least=SHORTEST_S)

    latency_s = factor * row.latency_s
    scaled = "latency_s" if step.unit_s is None else step.unit_s
    first_s = unit_s = seconds("unit_s", scaled, latency_s=latency_s)
    if row.first_latency_s is not None:
        first_s = seconds("first_s", scaled, latency_s=factor * row.first_latency_s)
    setup_s = max(0.0, first_s - unit_s)
    if step.first_s is not None:
        first_s = seconds("first_s", step.first_s, latency_s=latency_s, unit_s=unit_s, setup_s=setup_s)
    return _Timing(row, latency_s, unit_s, setup_s, first_s)


def _stage(part: _Part, fused: Sequence[_Part], values: Values) -> dict[str, Any]:
    step = part.step
    most = (
        None if step.max_replicas is None else evaluate_count(step.max_replicas, "max_replicas", values, most=MAX_UNITS)
    )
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
    }


def _narrowest(part: _Part, host: Measurement) -> _Timing | None:
    """A fused stage gains nothing from its host's other devices."""
    fitting = (timing for timing in part.timings if timing.row.gpu == host.gpu and timing.row.devices <= host.devices)
    return min(fitting, key=lambda timing: timing.row.devices, default=None)


def _config(step: Step, timing: _Timing, guests: Mapping[str, _Timing], values: Values) -> dict[str, Any]:
    row, latency_s, unit_s, setup_s, first_s = timing
    if guests:
        first_s = max(first_s, setup_s + unit_s)  # They start only when a whole unit is done.
    fused_latency_s, notes = 0.0, [row.note] if row.note else []
    for name, guest in guests.items():
        setup_s += guest.setup_s
        first_s += guest.first_s
        fused_latency_s += guest.latency_s
        notes += [f"{name}: {guest.row.note}"] if guest.row.note else []
    weight_s = None
    if step.weight_s is not None:
        times = {"latency_s": latency_s, "unit_s": unit_s, "setup_s": setup_s, "first_s": first_s}
        names = {**values, **times, "devices": row.devices, "fused_latency_s": fused_latency_s}
        weight_s = evaluate(step.weight_s, f"on {row.devices}x{row.gpu}: weight_s", names)
    return {
        "gpu": row.gpu,
        "devices": row.devices,
        "unit_s": [unit_s, *(guest.unit_s for guest in guests.values())],
        "setup_s": setup_s,
        "first_s": first_s,
        "weight_s": weight_s,
        "power_w": row.power_w,
        "first_power_w": row.first_power_w,
        "note": "; ".join(notes) or None,
    }
