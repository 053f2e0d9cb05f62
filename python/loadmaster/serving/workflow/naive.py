"""The naive baseline's share for each stage, with defaults for whatever a workflow leaves unsaid."""

from collections.abc import Mapping, Sequence
from typing import Any, get_args

from msgspec.structs import replace

from loadmaster.files import known_fields
from loadmaster.serving.workflow.fields import MAX_NAIVE_WEIGHT, MAX_UNITS
from loadmaster.serving.workflow.stages import Config, Grow, NaiveShare, Stage
from loadmaster.units import parse_count
from loadmaster.words import parse_choice

UNSET = NaiveShare(weight=0, grow="devices", start=1, one_server=1, replica_cap=None)
"""Stands in until every stage has been read, since the defaults compare the stages."""


def read_naive(mapping: object) -> dict[str, Any]:
    """The fields that are stated. A `replica_cap` of None is stated: it means no cap."""
    fields: dict[str, Any] = {}
    for key, value in known_fields(mapping, NaiveShare.__struct_fields__, "naive").items():
        if value is None:
            if key == "replica_cap":
                fields[key] = None
        elif key == "grow":
            fields[key] = parse_choice(value, "naive grow", get_args(Grow))
        elif key == "weight":
            fields[key] = parse_count(value, "naive weight", least=0, most=MAX_NAIVE_WEIGHT)
        else:
            fields[key] = parse_count(value, f"naive {key}", most=MAX_UNITS)
    return fields


def work_s(units: Sequence[int], unit_s: Sequence[float], setup_s: float) -> float:
    """How long one replica takes over a whole stage."""
    # Not `sum`, which rounds differently from Python 3.12 on.
    total = setup_s
    for count, seconds in zip(units, unit_s, strict=True):
        total += count * seconds
    return total


def with_naive_shares(
    stages: Sequence[Stage], stated: Mapping[str, Mapping[str, Any]], server_size: int
) -> dict[str, Stage]:
    """Each stage by name, with its `stated` fields. By default its weight is its percentage of the GPU-seconds."""
    work = {stage.name: min(_gpu_seconds(stage, config) for config in stage.configs) for stage in stages}
    narrowest = {stage.name: min(config.devices for config in stage.configs) for stage in stages}
    one_server = {stage.name: stated[stage.name].get("one_server", 1) for stage in stages}
    # What one server has left over goes to the busiest stage that can use it.
    if takers := [stage for stage in stages if stage.split and "one_server" not in stated[stage.name]]:
        taker = max(takers, key=lambda stage: work[stage.name])
        spare = max(0, server_size - sum(narrowest[name] * replicas for name, replicas in one_server.items()))
        one_server[taker.name] = min(taker.max_replicas, 1 + spare // narrowest[taker.name])

    def share(stage: Stage) -> NaiveShare:
        usual = NaiveShare(
            weight=max(1, round(100 * work[stage.name] / sum(work.values()))),
            grow="replicas" if stage.split else "devices",
            start=1,
            one_server=one_server[stage.name],
            replica_cap=stage.max_replicas,
        )
        return replace(usual, **stated[stage.name])

    return {stage.name: replace(stage, naive=share(stage)) for stage in stages}


def _gpu_seconds(stage: Stage, config: Config) -> float:
    return config.devices * work_s(stage.units, config.unit_s, config.setup_s)
