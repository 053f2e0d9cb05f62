"""Asks the core for the fastest layouts on each way to use a cluster's types of GPU, and says why there are none."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import combinations
from math import ceil
from typing import Any, NamedTuple, TypeAlias

import msgspec
from msgspec.structs import replace

from loadmaster import _core, limits
from loadmaster.errors import InfeasibleError, InputError, LoadmasterError, NoLegalLayoutError, as_given, named
from loadmaster.training.estimate import Rejection, StageBalance, TrainingEstimate
from loadmaster.training.job import Job, Task, job_of
from loadmaster.training.layout import MATRICES, Layout
from loadmaster.training.mixed import MixedUse, TypeAlone, groups_by_name
from loadmaster.training.options import EVERY_RECOMPUTE, PinOptions
from loadmaster.training.pipeline import PipelinePlacement
from loadmaster.training.samples import DataUse, Samples
from loadmaster.units import format_bytes

Options: TypeAlias = Mapping[str, Any]
Pins: TypeAlias = dict[str, tuple[Any, ...]]
Types: TypeAlias = tuple[str, ...]
"""The names of some types of GPU, or of each stage's."""

_SLOWER = "slower", "is not faster than the ranked layouts, whether or not it fits"


class Attempt(NamedTuple):
    """One search, among those that the core runs side by side."""

    types: Types
    options: Options
    is_baseline: bool = False


class Ranking(NamedTuple):
    """The fastest layouts, and what is known of the first."""

    job: Job
    """That of the first, with the one margin that all leave."""
    pins: Pins
    candidates: tuple[TrainingEstimate, ...]
    baseline: TrainingEstimate | None
    balance: StageBalance
    legal_layouts: int
    rejected: tuple[Rejection, ...]
    epoch: tuple[int, float] | None
    """With samples: the first's steps in an epoch, and its imbalance had the sequences not been balanced."""
    is_proved: bool
    mixed: MixedUse | None = None
    data: DataUse | None = None


def rank(task: Task, options: Options, top: int) -> Ranking:
    """The `top` fastest layouts that leave the widest of the task's margins that any does. Raises if there is none."""
    if task.is_mixed and "stage_gpus" not in options:
        ranking = _on_any_types(task, options, top)
    else:
        (found,) = _search(task, [Attempt(task.types_of(Layout(stage_gpus=options.get("stage_gpus"))), options)], top)
        if isinstance(found, LoadmasterError):
            raise found
        ranking = found
    return _beside_full_sequences(task, task.samples, options, ranking, top) if task.samples else ranking


def read_choices(job: Job, options: Options) -> tuple[Pins, dict[str, Any]]:
    """The pins as a plan records them, and the core's `Choices`."""
    choices: dict[str, Any] = {name: options[name] for name in PinOptions.__annotations__ if name in options}
    split_options: dict[str, Any] = {name: options[name] for name in MATRICES if name in options}
    pins: Pins = choices | {name: (counts,) for name, counts in split_options.items()}
    if (spreads := len(pins.get("ep", ())) * len(pins.get("expert_tp", ()))) > limits.EXPERT_SPREADS:
        both = f"{named('ep')} and {named('expert_tp')}"
        raise InputError(f"{both} make {spreads:,} pairs: allow at most {limits.EXPERT_SPREADS:,}")
    kinds, placement = pins.get("recompute"), options.get("placement")
    _check_recomputation(job, options)
    _check_counts(job, options)

    if (layers := options.get("recompute_layers")) is not None:
        split_options["recompute_layers"] = layers
        pins["recompute_layers"], kinds = (layers,), ("full",) if layers else ("none",)
    if isinstance(placement, PipelinePlacement):
        _check_kept(job, placement, pins)
        recomputes = any(map(any, placement.recompute_counts))
        has_counts = recomputes and kinds is None and not isinstance(placement.recompute, bool)
        counts = placement.recompute_counts if has_counts else None
        split_options["kept"] = {"layer_counts": placement.layer_counts, "recompute_counts": counts}
        pins["offset"] = (placement.offset,)
        if kinds is None:
            pins["offset_recompute"], kinds = (placement.recompute,), ("full",) if recomputes else ("none",)
    elif placement == "even":
        pins["placement"] = ("even",)
    else:
        split_options["balanced"] = True
    split_options["recompute_some"] = kinds is None or "some" in kinds
    if kinds is not None:
        choices["recompute"] = sorted({"full" if kind == "some" else kind for kind in kinds})

    if (headroom := options.get("headroom")) is not None:
        smallest = min((group.gpu for group in job.cluster.groups), key=lambda gpu: gpu.memory_bytes)
        if headroom >= smallest.memory_bytes:
            raise InputError(
                f"{named('headroom')} is {format_bytes(headroom)}, which is all of the {smallest}'s memory"
            )
        pins["headroom"] = (headroom,)
    choices |= {"split_options": split_options, "effort": options.get("effort", "default")}
    return pins, choices | {"headroom_bytes": headroom or 0}


def _check_counts(job: Job, options: Options) -> None:
    """The core refuses these too, but cannot spell a command's flags."""
    for name, rows in ((name, options[name]) for name in MATRICES if name in options):
        shape = {"pp": len(rows[0]), "vpp": len(rows)}
        if pin := next((field for field, size in shape.items() if size not in options.get(field, [size])), None):
            sizes = " and ".join(as_given(*each) for each in shape.items())
            raise InputError(f"{named(name)} is for {sizes}, which the given {named(pin)} excludes")
        if name == "layer_counts" and (placed := sum(map(sum, rows))) != (layers := len(job.model.layer_order)):
            raise InputError(f"{named(name)} places {placed} layers, but the model has {layers}")


def _check_recomputation(job: Job, options: Options) -> None:
    layers, kinds = options.get("recompute_layers"), set(options.get("recompute", ()))
    recompute, counts, first = map(named, ("recompute", "recompute_counts", "recompute_layers"))
    if layers is not None and ("recompute_counts" in options or kinds - ({"full", "some"} if layers else {"none"})):
        raise InputError(f"{first} says what is recomputed, so leave out {recompute} and {counts}")
    if job.framework.constraints.recompute_counts == "all-or-none":
        if layers:
            raise InputError(f"{first} is {layers}, but {job.framework} recomputes all layers or none")
        if "some" in kinds and "full" not in kinds:
            raise InputError(f"{recompute} is 'some', but {job.framework} recomputes all layers or none: use full")


def _check_kept(job: Job, placement: PipelinePlacement, pins: Pins) -> None:
    if stated := [named(name) for name in MATRICES if name in pins]:
        raise InputError(f"a placement is adapted to each candidate and {stated[0]} is for one shape: give one of them")
    if placement.layers != (layers := len(job.model.layer_order)):
        raise InputError(f"the placement is for {placement.layers} layers, but {job.model.name} has {layers}")
    if job.framework.constraints.stage_split == "by-size":
        raise InputError(f"{job.framework} splits the layers itself, so leave the placement out")


def _search(task: Task, attempts: Sequence[Attempt], top: int) -> list[Ranking | LoadmasterError]:
    """On each set of types, every one of which takes at least one stage. All keep the same margin."""
    found: dict[int, Ranking | LoadmasterError] = {}
    asked, requests = [], []
    for index, (types, options, is_baseline) in enumerate(attempts):
        try:
            job = task.on(types, options)
            pins, choices = read_choices(job, options)
            if options.get("stage_gpus"):
                _check_stages(job, types, choices.get("pp"))
                pins["stage_gpus"] = (types,)
                choices |= {"pp": [len(types)], "devices": job.devices(types) or None}
            for_core = job.for_core()
            if task.needs_export:
                job.framework.check(job.gpu, job.model, job.runtime, job.seq_len)
        except InputError as error:  # A setting such as fp8 may suit only some of the types.
            found[index] = error
        else:
            asked.append((index, job, pins))
            requests.append((*for_core, msgspec.json.encode(choices | {"is_baseline": is_baseline})))
    margin, outcomes = msgspec.json.decode(_core.plan_training(requests, task.margins, top))
    for (index, job, pins), outcome in zip(asked, outcomes, strict=True):
        found[index] = _read_outcome(replace(job, margins=(margin,)), pins, outcome)
    return [found[index] for index in range(len(attempts))]


def _check_stages(job: Job, stages: Types, allowed_pp: Sequence[int] | None) -> None:
    for name, group in zip(job.names or stages, job.cluster.groups, strict=False):
        if (count := stages.count(name)) > group.count:
            raise InputError(f"{named('stage_gpus')} has {count} stages on {name}, but the cluster has only {group}")
    if allowed_pp and len(stages) not in allowed_pp:
        raise InputError(f"{named('stage_gpus')} names {len(stages)} stages, which {named('pp')} excludes")


def _read_outcome(job: Job, pins: Pins, found: dict[str, Any]) -> Ranking | LoadmasterError:
    match found:
        case {"outcome": "contradiction", "reason": reason}:
            return InputError(reason)
        case {"outcome": "nothing_legal", "reason": reason}:
            of_several = f"{job.framework} has no legal pipeline with stages on each of {job.cluster}"
            return NoLegalLayoutError(reason or of_several)
        case {"outcome": "infeasible", "nearest": None}:
            return InfeasibleError(f"{job.model.name} does not fit on {job.cluster} with stages of each type")
        case {"outcome": "infeasible", "nearest": nearest}:
            return _nothing_fits(job, job.estimate_from(nearest), pins.get("headroom", (0,))[0])
    if not found["candidates"][0]["fits"]:
        starved = job.estimate_from(found["candidates"][0])
        return InfeasibleError(
            f"{job.model.name} does not fit in {named('vllm_share')} {starved.settings.vllm_share:g} of a GPU, "
            "which must hold its weights and one sequence: leave that out"
        )
    balance = found["balance"]
    return Ranking(
        job=job,
        pins=pins,
        candidates=tuple(map(job.estimate_from, found["candidates"])),
        baseline=found["baseline"] and job.estimate_from(found["baseline"]),
        balance=StageBalance(
            lower_bound_s=balance.pop("lower_bound_s"),
            **{name: figures and job.estimate_from(figures) for name, figures in balance.items()},
        ),
        legal_layouts=found["legal"],
        rejected=tuple(Rejection(**each) for each in found["rejected"]),
        epoch=found["candidates"][0]["epoch"],
        is_proved=found["is_proved"],
    )


def _nothing_fits(job: Job, nearest: TrainingEstimate, headroom: int) -> InfeasibleError:
    headroom = max(headroom, ceil(job.margins[0] * nearest.capacity_bytes))
    overshoot, needs = max(nearest.peak_bytes + headroom - nearest.capacity_bytes, 0), []
    if overshoot:
        free = f" to leave {format_bytes(headroom)} free" if headroom else ""
        needs.append(f"{format_bytes(nearest.peak_bytes)} a GPU, {format_bytes(overshoot)} too much{free}")
    if (host_bytes := max(stage.host_bytes for stage in nearest.memory)) > (nearest.host_capacity_bytes or 0):
        node_bytes, has = host_bytes * min(job.cluster.gpus, job.gpu.gpus_per_node), "has none beside its GPUs' memory"
        if ram := job.gpu.host_memory_bytes:
            has = f"is taken to have {format_bytes(ram)} and to keep a tenth (give `ram` in a cluster file)"
        needs.append(f"{format_bytes(node_bytes)} of RAM in a node, which {has}")
    why = f"the nearest layout ({nearest.layout}) needs {', and '.join(needs)}"
    message = f"{job.model.name} does not fit on {job.cluster}: {why}"
    return InfeasibleError(message, nearest=nearest, overshoot_bytes=overshoot)


def _on_any_types(task: Task, options: Options, top: int) -> Ranking:
    groups = groups_by_name(task.cluster)
    type_sets = [types for size in range(len(groups)) for types in combinations(groups, size + 1)]
    even = {name: value for name, value in options.items() if name not in MATRICES} | {"placement": "even"}
    baselines = [Attempt(types, even, is_baseline=True) for types in type_sets[len(groups) :]]
    outcomes = _search(task, [*(Attempt(types, options) for types in type_sets), *baselines], top)
    found = dict(zip(type_sets, outcomes, strict=False))
    rankings = sorted((each for each in found.values() if isinstance(each, Ranking)), key=_slowness)
    if not rankings:
        raise _no_types(task, [error for error in found.values() if isinstance(error, LoadmasterError)])
    candidates = [candidate for ranking in rankings for candidate in ranking.candidates]
    rejected = Counter({_SLOWER: len(candidates[top:])})
    for rejection in (rejection for ranking in rankings for rejection in ranking.rejected):
        rejected[rejection.rule, rejection.reason] += rejection.count

    def alone(name: str, ranking: Ranking | LoadmasterError) -> TypeAlone:
        best, why = (ranking.candidates[0], None) if isinstance(ranking, Ranking) else (None, str(ranking))
        return TypeAlone(gpu=name, gpus=groups[name].count, best=best, why_none=why)

    together = [ranking for ranking in rankings if ranking.job.is_mixed]
    evenly = [each for each in outcomes[len(type_sets) :] if isinstance(each, Ranking)]
    return rankings[0]._replace(
        candidates=tuple(sorted(candidates, key=lambda candidate: -candidate.tokens_per_s)[:top]),
        baseline=_fastest(ranking.baseline for ranking in rankings),
        legal_layouts=sum(ranking.legal_layouts for ranking in rankings),
        rejected=tuple(Rejection(rule=rule, count=n, reason=why) for (rule, why), n in rejected.most_common() if n),
        mixed=MixedUse(
            together=together[0].candidates[0] if together else None,
            evenly=_fastest(each.candidates[0] for each in evenly if isinstance(found[each.job.names], Ranking)),
            alone=tuple(alone(name, found[name,]) for name in groups),
            optimal=bool(together) and all(ranking.is_proved for ranking in together),
            why_apart=None if together else str(found[type_sets[-1]]),
        ),
    )


def _slowness(ranking: Ranking) -> float:
    return -ranking.candidates[0].tokens_per_s


def _fastest(estimates: Iterable[TrainingEstimate | None]) -> TrainingEstimate | None:
    return max(filter(None, estimates), key=lambda estimate: estimate.tokens_per_s, default=None)


def _no_types(task: Task, errors: Sequence[LoadmasterError]) -> LoadmasterError:
    """For a mixed cluster on which no set of types has a plan. The errors of single types come first."""
    if too_large := [error for error in errors if isinstance(error, InfeasibleError)]:
        closest = min(too_large, key=lambda error: error.overshoot_bytes or 2**64)
        alone = f" Of the types alone, the closest is this: {closest}" if closest.nearest else ""
        message = f"{task.model.name} fits neither on {task.cluster} nor on one type of it, so add GPUs.{alone}"
        return InfeasibleError(message, nearest=closest.nearest, overshoot_bytes=closest.overshoot_bytes)
    if any(isinstance(error, NoLegalLayoutError) for error in errors):
        return InputError(f"no type of {task.cluster} has a plan, alone or with others. On the first, {errors[0]}")
    return errors[0]  # A wrong input suits no type.


def _beside_full_sequences(task: Task, samples: Samples, options: Options, ranking: Ranking, top: int) -> Ranking:
    """The ranking, which the best layout for full sequences does not beat, with the comparison."""
    task, blind, padded_tokens_per_s = replace(task, margins=ranking.job.margins), None, None
    packing = ranking.job.runtime.packing
    with suppress(InfeasibleError):  # It may fit so narrowly that only one of the two searches finds a placement.
        if packing:
            padded_tokens_per_s = rank(task, {**options, "packing": False}, 1).candidates[0].tokens_per_s
        elif packing is None:
            full = rank(replace(task, samples=None, needs_export=False), options, 1).candidates[0]
            padded_tokens_per_s = full.tokens_per_s * samples.tokens / (sum(samples.counts) * task.seq_len)
            with suppress(InputError):  # A framework may accept fewer layouts with packed samples.
                job, layout = job_of(task, full.layout, options)
                blind = job.estimate(layout)
    # Balancing is not exhaustive, so the other search may have hit on a better placement.
    if blind and blind.tokens_per_s > ranking.candidates[0].tokens_per_s:
        ranking = _led_by(blind, ranking, task, options, top)
    best, (steps, unbalanced) = ranking.candidates[0], ranking.epoch or (0, 0.0)
    data = DataUse(
        samples=len(() if samples.held.array is None else samples.held.array),
        tokens=samples.tokens,
        oversize=samples.oversize,
        tokens_lost=samples.tokens_lost,
        epoch_steps=steps,
        unbalanced_tokens_per_s=best.tokens_per_s * (1 + best.imbalance) / (1 + max(unbalanced, best.imbalance)),
        padded_tokens_per_s=padded_tokens_per_s,
        best_for_full_rows=blind,
        lengths=samples.lengths,
        counts=samples.counts,
    )
    return ranking._replace(data=data)


def _led_by(leader: TrainingEstimate, ranking: Ranking, task: Task, options: Options, top: int) -> Ranking:
    """The ranking with a faster layout, found under the same options, at its head."""
    layout = leader.layout
    pins: dict[str, Any] = {
        name: (getattr(layout, name),) for name in PinOptions.__annotations__.keys() - {"recompute"}
    }
    pins["stage_gpus"] = layout.stage_gpus
    if "offset" not in ranking.pins:  # Such a placement has its own say in what is recomputed.
        allowed = ranking.pins.get("recompute", EVERY_RECOMPUTE)
        pins["recompute"] = [kind for kind in allowed if ("full" if kind == "some" else kind) == layout.recompute]
    # This says how well such a layout can be balanced, and may improve on it.
    (own,) = _search(task, [Attempt(task.types_of(layout), {**options, **pins})], 1)
    if not isinstance(own, Ranking):
        return ranking
    best, mixed = _fastest((own.candidates[0], leader)) or leader, ranking.mixed
    if mixed and own.job.is_mixed:
        mixed = replace(mixed, together=best, why_apart=None)
    elif mixed:
        alone = (replace(one, best=best, why_none=None) if one.gpu in own.job.names else one for one in mixed.alone)
        mixed = replace(mixed, alone=tuple(alone))
    others = [each for each in ranking.candidates if _mesh(each.layout) != _mesh(layout)]
    candidates = (best, *others)[:top]
    return ranking._replace(job=own.job, candidates=candidates, balance=own.balance, epoch=own.epoch, mixed=mixed)


def _mesh(layout: Layout) -> tuple[object, ...]:
    """What the variants of a layout share, of which only the fastest is ranked."""
    return layout.tp, layout.cp, layout.pp, layout.dp, layout.ep, layout.micro_batch, set(layout.stage_gpus or ())
