"""A workflow under a set of rules, as the core takes it, and the core's figures under the workflow's names."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import msgspec
from msgspec.structs import asdict, replace

from loadmaster.serving.fleet import FleetLike, load_fleet
from loadmaster.serving.metrics import GpuUsage, GroupMetrics, Servers, ServingMetrics, StageMetrics, Tenant
from loadmaster.serving.workflow import Config, FixedStage, GpuOffer, Stage, Workflow, WorkflowLike

Rules = Literal["deployable", "streamwise"]

COSTS = ("cost", "cost_gpus", "cost_per_hour")


@dataclass(frozen=True)
class Job:
    """The core numbers the types of GPU, the stages that need them, and each stage's configs."""

    workflow: Workflow
    rules: Rules
    fleet: Mapping[str, int] | None = None

    @classmethod
    def load(cls, workflow: WorkflowLike, rules: Rules, fleet: FleetLike | None, pricing: object = None) -> "Job":
        """A job from what a user gave."""
        loaded = Workflow.load(workflow) if pricing is None else Workflow.load(workflow, pricing=pricing)
        if fleet is None:
            return cls(loaded, rules)
        counts, offers = load_fleet(fleet, loaded)
        return cls(replace(loaded, gpus=offers), rules, counts)

    def varied(self, settings: Mapping[str, object]) -> "Job":
        """With other settings, and on the same terms of rent."""
        return Job(replace(self.workflow.changed(**settings), gpus=self.workflow.gpus), self.rules, self.fleet)

    @functools.cached_property
    def stages(self) -> list[Stage]:
        """The stages that need GPUs."""
        return [stage for stage in self.workflow.stages if isinstance(stage, Stage)]

    @functools.cached_property
    def offers(self) -> dict[str, GpuOffer]:
        """Each type of GPU by its name."""
        return {offer.name: offer for offer in self.workflow.gpus}

    @functools.cached_property
    def core(self) -> bytes:
        """An unknown price or power is zero there, and whatever rests on one is None in the results."""
        workflow, number = self.workflow, {name: index for index, name in enumerate(self.offers)}

        def stage_values(stage: Stage) -> dict[str, Any]:
            configs = [asdict(one) | {"gpu": number[one.gpu], "power_w": one.power_w or 0} for one in stage.configs]
            return asdict(stage) | {"configs": configs}

        return msgspec.json.encode(
            {
                "rules": self.rules,
                "playback_s": workflow.playback_s or 0,
                "later_frames": (workflow.frames or 0) - (workflow.first_chunk_frames or 0),
                "overlap": workflow.overlap,
                "naive_extra_weight": workflow.naive_extra_weight,
                "gpus": [asdict(offer) | {"price_per_hour": offer.price_per_hour or 0} for offer in workflow.gpus],
                "stages": list(map(stage_values, self.stages)),
                "fixed": [stage for stage in workflow.stages if isinstance(stage, FixedStage)],
            }
        )

    @property
    def core_fleet(self) -> list[int]:
        """A count for every type."""
        return [(self.fleet or {}).get(name, 0) for name in self.offers]

    @property
    def checks_units(self) -> bool:
        """Whether the time to first frame leaves no unit late."""
        return self.rules == "deployable" and bool(self.workflow.playback_s)

    def straddles(self, config: Config) -> bool:
        """Whether the rules forbid a replica for taking part of a second server."""
        size = self.offers[config.gpu].server_size
        return self.rules == "deployable" and config.devices > size and config.devices % size > 0

    def unknown_metrics(self, configs: Iterable[Config]) -> set[str]:
        """The metrics that cannot be told for an allocation of these configs."""
        unknown = set() if self.workflow.frames else {"tbf_s"}
        for config in configs:
            unknown.update(COSTS if self.offers[config.gpu].price_per_hour is None else ())
            unknown.update(("energy_j",) if config.power_w is None else ())
        return unknown

    def metrics(self, evaluation: Mapping[str, Any]) -> ServingMetrics:
        """What the core made of an allocation."""
        groups, stages, configs = [], {}, []
        for stage, found in zip(self.stages, evaluation["stages"], strict=True):
            own = [stage.configs[group["config"]] for group, _, _ in found["groups"]]
            stage_groups = [
                GroupMetrics(
                    stage=stage.name,
                    gpu=config.gpu,
                    devices=config.devices,
                    replicas=group["replicas"],
                    units=units,
                    **self._known(figures, [config]),
                )
                for config, (group, units, figures) in zip(own, found["groups"], strict=True)
            ]
            figures = self._known(found["figures"], own)
            gpus = sum(group.gpus for group in stage_groups)
            stages[stage.name] = StageMetrics(name=stage.name, gpus=gpus, cost=figures.pop("cost_gpus"), **figures)
            groups += stage_groups
            configs += own
        return ServingMetrics(
            **self._known(evaluation["metrics"], configs) | {"gpus": round(evaluation["metrics"]["gpus"])},
            stages=tuple(
                stages[stage.name] if isinstance(stage, Stage) else _fixed(stage) for stage in self.workflow.stages
            ),
            groups=tuple(groups),
            usage=self.usage(evaluation["gpus"]),
            servers=self.servers(evaluation["gpus"]),
        )

    def usage(self, held: Sequence[Mapping[str, Any]]) -> tuple[GpuUsage, ...]:
        """For each type of the fleet in its order, or with no fleet, each that is used."""
        by_name = dict(zip(self.offers, held, strict=True))
        return tuple(
            GpuUsage(
                gpu=name,
                used=by_name[name]["used"],
                servers=by_name[name]["servers"],
                server_size=self.offers[name].server_size,
                available=self.fleet[name] if self.fleet else None,
            )
            for name in self.fleet or [name for name in by_name if by_name[name]["used"]]
        )

    def servers(self, held: Sequence[Mapping[str, Any]]) -> tuple[Servers, ...]:
        """The layout of every type."""
        runs = []
        for name, figures in zip(self.offers, held, strict=True):
            first = 0
            for run in figures["layout"]:
                holds = tuple(Tenant(**one | {"stage": self.stages[one["stage"]].name}) for one in run["holds"])
                runs.append(Servers(gpu=name, first=first, count=run["count"], holds=holds))
                first += run["count"]
        return tuple(runs)

    def _known(self, figures: Mapping[str, Any], configs: Iterable[Config]) -> dict[str, Any]:
        unknown = self.unknown_metrics(configs)
        return {name: None if name in unknown else figure for name, figure in figures.items()}


def _fixed(stage: FixedStage) -> StageMetrics:
    return StageMetrics(
        name=stage.name, time_s=stage.time_s, first_s=stage.first_s, energy_j=0.0, cost=stage.price, gpus=0
    )
