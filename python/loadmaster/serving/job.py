"""A workflow on a fleet as the core takes it, the core's figures under the workflow's names, and what results share."""

import functools
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, TypeAlias

import msgspec
from msgspec.structs import asdict, force_setattr, replace

from loadmaster.errors import InputError, naming
from loadmaster.hardware.cluster import Cluster, GpuGroup, names_a_file, shorthand_terms
from loadmaster.hardware.gpu import MAX_GPUS, load_gpu
from loadmaster.options import Option, choice
from loadmaster.results.document import Section, Table, section
from loadmaster.results.result import SavedResult
from loadmaster.serving.metrics import COSTS, GpuUsage, GroupMetrics, Servers, ServingMetrics, StageMetrics, Tenant
from loadmaster.serving.workflow import Workflow, WorkflowLike
from loadmaster.serving.workflow.resolve import ESTIMATED
from loadmaster.serving.workflow.spec import PRICING
from loadmaster.serving.workflow.stages import MAX_DEVICES, Config, FixedStage, GpuOffer, Stage, catalogued, same_gpus
from loadmaster.units import format_duration, format_money, parse_count, shown
from loadmaster.words import nearest

Rules = Literal["deployable", "streamwise"]
FleetLike: TypeAlias = Mapping[str, int] | Cluster | str | os.PathLike[str]
RulesChoice = Annotated[Rules, choice("whole units on whole servers, or the reference model", Rules)]
Pricing = Annotated[str | None, Option("the workflow's price list, such as spot or reserved")]

_PLAYBACK = {
    True: "Every unit is checked against playback. Once a stage has begun, it never waits for its input.",
    False: "Only the first and last frames are checked against playback, so it may stall in between.",
}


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
        with naming("the fleet"):
            loaded, counts = _load_fleet(fleet, loaded)
        return cls(loaded, rules, counts)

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
            return asdict(stage) | {"configs": configs, "llm": None}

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
            stages=tuple(stages[one.name] if isinstance(one, Stage) else _fixed(one) for one in self.workflow.stages),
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

    def assumptions(self, groups: Iterable[GroupMetrics]) -> tuple[str, ...]:
        """What the model leaves out, and the caveats on the figures that these groups rest on."""
        lines = [
            "Stages overlap: total time is the slowest one and the first outputs of the others."
            if self.workflow.overlap
            else "Stages run one after another, and every server is billed until the last ends.",
            "The fastest replica takes a stage's first unit, and hands it on at once.",
            *([_PLAYBACK[self.checks_units]] if self.workflow.playback_s else []),
            "No model loading, transfer time, memory check, spot eviction or queueing.",
        ]
        if self.rules == "streamwise":
            lines.append("StreamWise's rules: replicas take fractions of a unit, and may straddle servers.")
        used = {(group.stage, group.gpu, group.devices) for group in groups}
        noted: dict[str, list[str]] = {}
        for stage in self.stages:
            for config in stage.configs:
                if config.note and (stage.name, config.gpu, config.devices) in used:
                    noted.setdefault(config.note, []).append(f"{stage.name} on {config.devices}x{config.gpu}")
        return (*lines, *(f"Marked {note!r} in the profiles: {', '.join(rows)}." for note, rows in noted.items()))

    def _known(self, figures: Mapping[str, Any], configs: Iterable[Config]) -> dict[str, Any]:
        unknown = self.unknown_metrics(configs)
        return {name: None if name in unknown else figure for name, figure in figures.items()}


def _fixed(stage: FixedStage) -> StageMetrics:
    return StageMetrics(
        name=stage.name, time_s=stage.time_s, first_s=stage.first_s, energy_j=0.0, cost=stage.price, gpus=0
    )


def _load_fleet(source: object, workflow: Workflow) -> tuple[Workflow, dict[str, int]]:
    """The workflow on the fleet's terms of rent, and how many GPUs there are of each type, in the order given."""
    entries = _entries(source, [offer.name for offer in workflow.gpus])
    workflow = workflow._with_gpus(written for written, _, _ in entries)
    offers = {offer.name: offer for offer in workflow.gpus}
    counts: dict[str, int] = {}
    for written, count, group in entries:
        name = gpu_name(written, offers)
        offer = _as_rented(offers[name], group) if group else offers[name]
        if name in counts and offer != offers[name]:
            raise InputError(f"it has {name} twice on different terms: give each its own name in the workflow")
        offers[name] = offer
        counts[name] = counts.get(name, 0) + parse_count(count, f"the number of {name}", least=0, most=MAX_GPUS)
    if not 0 < sum(counts.values()) <= MAX_GPUS:
        raise InputError(f"it must have from 1 to {MAX_GPUS:,} GPUs, not {sum(counts.values()):,}")
    return replace(workflow, gpus=tuple(offers.values())), {name: count for name, count in counts.items() if count}


def gpu_name(written: object, names: Collection[str]) -> str:
    """The workflow's name for a GPU: as written, in another spelling, or as the catalogue knows them both."""
    text = shown(written) if type(written) is int else written  # YAML reads 4090 as a number.
    if isinstance(text, str) and len(same := same_gpus(text, names)) == 1:
        return same[0]
    raise InputError(f"the workflow has no profile for the GPU {shown(written)}: {nearest(text, names)}")


def _entries(source: object, names: Collection[str]) -> list[tuple[object, object, GpuGroup | None]]:
    if isinstance(source, Mapping):
        if not ({"groups", "count"} & source.keys()) - set(names):
            return [(name, count, None) for name, count in source.items()]
    elif isinstance(source, str) and not names_a_file(source):
        return [(name, count, None) for count, name in shorthand_terms(source, least=0)]
    elif not isinstance(source, Cluster | str | os.PathLike):
        raise InputError(f"it must be text such as '64xH100', a mapping, a Cluster or a path, not {shown(source)}")
    return [(group.gpu.name, group.count, group) for group in Cluster.load(source).groups]


def _as_rented(offer: GpuOffer, group: GpuGroup) -> GpuOffer:
    """What a cluster states takes the place of the workflow's figure. What it took from the catalogue does not."""
    listed = catalogued(group.gpu.name)
    if listed is None or load_gpu(listed).gpus_per_node != group.gpu.gpus_per_node:
        size = parse_count(group.gpu.gpus_per_node, f"gpus_per_node of {offer.name}", most=MAX_DEVICES)
        offer = replace(offer, server_size=size)
    return replace(offer, price_per_hour=group.price_per_gpu_hour or offer.price_per_hour)


def runs_on(stage: Stage) -> str:
    """The types of GPU that a stage has rows for."""
    return ", ".join(dict.fromkeys(config.gpu for config in stage.configs))


class ServingResult(SavedResult, frozen=True, kw_only=True):
    """A result with the resolved workflow that it is for."""

    _DESCRIPTIONS: ClassVar[Mapping[str, Callable[[Any], object]]] = {"workflow": Workflow.from_dict}

    workflow: Any
    """A `Workflow`."""
    rules: Rules
    pricing: str | None = None
    """The workflow's price list, such as "spot", if that gives the price of any of these GPUs."""
    assumptions: tuple[str, ...]
    version: str
    """The loadmaster that made it."""

    def __post_init__(self) -> None:
        force_setattr(self, "pricing", self.workflow._description.pricing if self._listed() else None)

    def _usage(self) -> Sequence[GpuUsage]:
        """The types of GPU that it is for."""
        raise NotImplementedError

    def _prices(self) -> dict[str, float]:
        held = {one.gpu for one in self._usage()}
        return {gpu.name: gpu.price_per_hour for gpu in self.workflow.gpus if gpu.name in held and gpu.price_per_hour}

    def _listed(self) -> set[str]:
        """The GPUs whose price is the list's. A cluster's own price takes the place of that."""
        listed = self.workflow._description.listed_prices if self.workflow._description else {}
        return {name for name, price in self._prices().items() if listed.get(name) == price}

    def _about(self) -> dict[str, str]:
        """What each stage does, as far as the workflow says."""
        steps = self.workflow._description.stages if self.workflow._description else ()
        stated, about = {step.name: step.about for step in steps}, {}
        for stage in self.workflow.stages:
            llm = stage.llm if isinstance(stage, Stage) else None
            model = f"{llm.model.name}, {llm.input_tokens:,.0f} tokens in, {llm.output_tokens:,.0f} out" if llm else ""
            about[stage.name] = ": ".join(filter(None, (stated.get(stage.name), model)))
        return about

    def _stages(self) -> Section:
        about = self._about()
        order = f"A request passes through {', then '.join(about)}."
        units = "A stage's work is in units, such as clips or frames, which its replicas share."
        return section("The stages", f"{order} {units}", Table((), [*filter(all, about.items())], left=(0, 1)))

    def _evidence(self) -> str:
        """Where the times are from."""
        on_gpus = [stage for stage in self.workflow.stages if isinstance(stage, Stage)]
        estimated = [any(config.note == ESTIMATED for config in stage.configs) for stage in on_gpus]
        llms = "LLMs' times are estimated, as by the inference planner."
        profiled = "come from the workflow's profiles, and are only as right as those."
        return llms if all(estimated) else f"{llms} Others {profiled}" if any(estimated) else f"Times {profiled}"

    def _at_prices(self) -> str:
        return f" at {self.pricing} prices" if self.pricing else ""

    def _terms(self) -> str:
        """The length of the output and the price list, as far as there are any, to follow other words."""
        output = f", for {format_duration(length)} of output" if (length := self.workflow.playback_s) else ""
        return output + self._at_prices()

    def _assumed(self) -> tuple[str, ...]:
        """The prices, and then the `assumptions`."""
        listed = self._listed()
        prices = ", ".join(
            f"{name} {format_money(price)}" + (f" ({self.pricing})" if name in listed else "")
            for name, price in self._prices().items()
        )
        others = [name for name in self.workflow.variants.get(PRICING, ()) if listed and name != self.pricing]
        choice = f" The workflow also has {' and '.join(others)} prices." if others else ""
        return (f"A GPU hour costs: {prices}.{choice}", *self.assumptions) if prices else self.assumptions
