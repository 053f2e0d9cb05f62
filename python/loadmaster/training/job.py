"""A training run without its layout: the checked inputs, as the core and a saved plan take them."""

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from itertools import groupby
from os import PathLike
from typing import Any

import msgspec
from msgspec.structs import asdict, astuple, replace

from loadmaster import _core
from loadmaster.errors import InputError, named, warn
from loadmaster.hardware.cluster import Cluster, ClusterLike
from loadmaster.hardware.gpu import Gpu
from loadmaster.models import Model, ModelLike
from loadmaster.models.model import decoder
from loadmaster.models.sources import find_tokenizer
from loadmaster.options import is_list
from loadmaster.record import Record
from loadmaster.training.calibration import Calibration, load_calibration
from loadmaster.training.constants import category, defaults
from loadmaster.training.estimate import SAFE_MARGIN, TrainingEstimate
from loadmaster.training.frameworks import load_framework, refuse_missing
from loadmaster.training.frameworks.framework import (
    Constraints,
    Framework,
    Launch,
    Sources,
    has_experts,
    with_tuned_defaults,
)
from loadmaster.training.layout import Layout, rank_order
from loadmaster.training.mixed import by_type, groups_by_name, resolve_stages, shared_constraints, shared_runtime
from loadmaster.training.options import DEFAULT_GOODPUT, SettingOptions, TuningOptions, Unnamed
from loadmaster.training.runtime import RuntimeConfig, Tuning
from loadmaster.training.samples import Samples, read_samples
from loadmaster.training.settings import with_checked_settings, with_frozen_kinds

MARGINS = (0.08, SAFE_MARGIN, 0.02, 0.0)
"""The shares of a GPU's memory to keep free, of which a plan takes the first that any layout allows. The estimate of
memory is typically about that far from the measured one."""
_FINE_TUNERS = ("transformers", "deepspeed", "trl")
_SETTINGS = {*SettingOptions.__annotations__, *RuntimeConfig.__struct_fields__}
_MOST_LIKELY_STEP_TOKENS = 10**9
_SINCE_SPLIT_OFF = {
    ("matmul_ampere", 0.922): "matmul_ada",
    ("matmul_traffic", 0.455): "matmul_traffic_gddr",
    ("memory_efficiency", 0.58): "memory_efficiency_gddr",
    ("launch_s", 8.12e-05): "launch_eager_s",
    ("network_efficiency", 0.454): "network_efficiency_older",
    ("congestion", 0.251): "congestion_older",
    ("overlap_tp", 0.688): "overlap_ep",
}
"""A calibration that moved a constant from such a default fitted it to cases that now have a constant of their own."""


class CoreJob(Record, frozen=True, kw_only=True):
    """Mirrors `Job` in `rust/core/src/training/spec/job.rs`."""

    model: Model
    gpu: Gpu
    gpus: int
    seq_len: int
    global_batch: int
    image_patches: int = 0
    runtime: RuntimeConfig
    constraints: Constraints
    constants: dict[str, float]
    samples: list[tuple[int, int]] | None = None
    pair_tokens: int | None = None
    card_bytes: int = 0
    sample_tokens: int | None = None
    expert_groups: tuple[int, int] | None = None


class Task(Record, frozen=True, kw_only=True):
    """What is to be trained, on which cluster, before it is known which of its types of GPU are used."""

    model: Model
    cluster: Cluster
    """With one group for each type."""
    seq_len: int
    global_batch: int
    image_patches: int
    framework: Framework
    calibration: Calibration
    tokens: int | None
    goodput: float
    epochs: float | None = None
    """With these, `tokens` are those of so many passes over the samples."""
    samples: Samples | None = None
    sources: Sources | None = None
    """For a trainer whose file names them."""
    margins: tuple[float, ...] = MARGINS
    needs_export: bool = True
    """Whether to refuse what the framework's export cannot state. A user's own file can state more."""

    @classmethod
    def read(
        cls,
        model: ModelLike,
        cluster: ClusterLike,
        seq_len: int,
        global_batch: int,
        framework: str,
        options: Mapping[str, Any],
        *,
        needs_export: bool = True,
    ) -> "Task":
        """Loads a user's model and cluster, and checks the arguments against each other."""
        source, model = model, decoder(Model.load(model))
        task = Task(
            model=model,
            cluster=by_type(Cluster.load(cluster), options.get("price_per_gpu_hour")),
            seq_len=seq_len,
            global_batch=global_batch,
            image_patches=options.get("image_patches", 0),
            framework=load_framework(framework),
            calibration=options.get("calibration") or load_calibration(None),
            tokens=options.get("tokens"),
            goodput=options.get("goodput", DEFAULT_GOODPUT),
            needs_export=needs_export,
            margins=(0.0,) if "headroom" in options else MARGINS,
        )
        if isinstance(framework, Unnamed) and options.keys() & {*TuningOptions.__annotations__, "packing"}:
            others = (replace(task, framework=load_framework(name)) for name in _FINE_TUNERS)
            task = next((each for each in (task, *others) if each._can_run(options)), task)
        task = replace(task, samples=read_samples(source, options, seq_len, task.framework.OVERSIZE[0]))
        if task.framework.packing == "trainer":
            task = replace(task, sources=_sources(options.get("source", source), task.samples))
        if task.image_patches and model.vision is None:
            raise InputError(f"{named('image_patches')} is {task.image_patches}, but {model.name} has no vision tower")
        if epochs := options.get("epochs"):
            if task.samples is None or task.tokens is not None:
                raise InputError(f"{named('epochs')} goes with {named('lengths')}, and in place of {named('tokens')}")
            uses = options.get("generations", Tuning().generations) if options.get("method") == "grpo" else 1
            uses *= options.get("iterations", 1)
            task = replace(task, epochs=epochs, tokens=math.ceil(epochs * uses * task.samples.tokens))
        if options.get("method") == "grpo":
            _check_grpo(task, options)
        if task.tokens is None and options.keys() & {"goodput", "price_per_gpu_hour"}:
            budgets = f"{named('tokens')} or {named('epochs')}"
            warn(f"{named('goodput')} and {named('price_per_gpu_hour')} count only with a budget of {budgets}")
        if task.seq_len * task.global_batch > _MOST_LIKELY_STEP_TOKENS and task.global_batch >= 2**20:
            warn(f"{named('global_batch')} is {task.global_batch:,}, and counts sequences, not tokens")
        return task

    def _can_run(self, options: Mapping[str, Any]) -> bool:
        try:
            job = self.on(list(groups_by_name(self.cluster))[:1], options)
            refuse_missing(job.framework, job.runtime)
            if self.needs_export:
                job.framework.check(job.gpu, job.model, job.runtime, job.seq_len)
        except InputError:
            return False
        return True

    @property
    def is_mixed(self) -> bool:
        """Whether the cluster has several types of GPU."""
        return len(self.cluster.groups) > 1

    def on(self, names: Iterable[str], options: Mapping[str, Any]) -> "Job":
        """The job on the named types, with the settings among a user's `options`."""
        wanted, has_samples = set(names), self.samples is not None
        groups = {name: group for name, group in groups_by_name(self.cluster).items() if name in wanted}
        cluster = Cluster(tuple(groups.values())) if self.is_mixed else self.cluster
        options = self.framework.with_defaults(options, self.model, cluster.gpus, has_samples=has_samples)
        stated = ((name, options[name]) for name in options.keys() & _SETTINGS)
        settings = frozenset((name, tuple(value) if is_list(value) else value) for name, value in stated)
        runtime = _runtime(self.framework, cluster, self.model, settings, has_samples)
        fields: dict[str, Any] = dict(zip(Task.__struct_fields__, astuple(self), strict=False), cluster=cluster)
        return Job(**fields, names=tuple(groups) if self.is_mixed else (), runtime=runtime)

    def types_of(self, layout: Layout) -> tuple[str, ...]:
        """The type of each stage that a layout names, or else the cluster's only type."""
        if layout.stage_gpus is not None:
            return resolve_stages(layout.stage_gpus, self.cluster)
        names = tuple(groups_by_name(self.cluster))
        if self.is_mixed:
            raise InputError(f"cluster {self.cluster} is mixed, so a layout needs stage_gpus, such as {list(names)}")
        return names


class Job(Task, frozen=True, kw_only=True):
    """Everything that an estimate depends on except the layout. Its `cluster` has only the types that it uses."""

    names: tuple[str, ...]
    """Those types, as the user's cluster names them. Empty if that has only one."""
    runtime: RuntimeConfig

    @property
    def gpu(self) -> Gpu:
        """The type of every GPU, or of several the slowest."""
        return min((group.gpu for group in self.cluster.groups), key=lambda gpu: gpu.peak_flops)

    @property
    def has_experts(self) -> bool:
        """Whether any layer has routed experts."""
        return has_experts(self.model)

    def for_core(self) -> tuple[bytes, bytes]:
        """The core's `Job` with its types of GPU, and its `RunBudget`."""
        refuse_missing(self.framework, self.runtime)
        groups, samples, gpu, is_mixed = self.cluster.groups, self.samples, self.gpu, self.is_mixed
        constraints = [
            self.framework.constraints_for(group.gpu, self.model, self.runtime, self.seq_len) for group in groups
        ]
        job = CoreJob(
            model=with_frozen_kinds(self.model, self.runtime),
            gpu=gpu,
            gpus=self.cluster.gpus,
            seq_len=self.seq_len,
            global_batch=self.global_batch,
            image_patches=self.image_patches,
            runtime=self.runtime,
            constraints=shared_constraints(constraints) if is_mixed else constraints[0],
            constants=constants_of(self.calibration),
            expert_groups=expert_groups(self.model),
            samples=samples and list(zip(samples.lengths, samples.counts, strict=True)),
            pair_tokens=samples and samples.pair_tokens,
            card_bytes=gpu.memory_bytes,
        )
        unfamiliar = is_mixed or bool(unmeasured(self.calibration, gpu, self.framework))
        kind = category(self.model, gpu, self.seq_len, self.runtime)
        budget = {
            "likely_range": likely_range(self.calibration, kind, experts=self.has_experts, unfamiliar=unfamiliar),
            "likely_peak_range": defaults().likely_ranges["memory"],
            "tokens": self.tokens,
            "epochs": self.epochs,
            "goodput": self.goodput,
            "prices_per_gpu_hour": [group.price_per_gpu_hour for group in groups],
        }
        types = [(group.gpu, group.count) for group in groups] if is_mixed else []
        return msgspec.json.encode((job, types)), msgspec.json.encode(budget)

    def devices(self, stages: Iterable[str]) -> list[tuple[int, int]]:
        """The core's `StageDevices`, for stages of this job's types."""
        return [(self.names.index(name), len(list(run))) for name, run in groupby(stages)] if self.is_mixed else []

    def request(self, layout: Layout) -> bytes:
        """A layout as the core takes it. Any `stage_gpus` are in this job's spelling."""
        fields = asdict(layout)
        stages = fields.pop("stage_gpus") or ()
        if stages and (fields["pp"] or len(stages)) != len(stages):
            raise InputError(f"stage_gpus names {len(stages)} stages, but pp is {layout.pp}")
        stage_gpus, devices = (layout.tp or 1) * (layout.cp or 1) * (layout.dp or 1), self.devices(stages)
        for kind, count in devices:
            if count * stage_gpus > (group := self.cluster.groups[kind]).count:
                raise InputError(f"{count} stages of {stage_gpus} GPUs need more than the cluster's {group}")
        return msgspec.json.encode(fields | {"pp": len(stages) or layout.pp, "devices": devices})

    def estimate(self, layout: Layout) -> TrainingEstimate:
        """The estimate of one layout."""
        return self.estimate_from(self._figures(layout))

    def launch(self, layout: Layout) -> Launch:
        """A layout that has every field filled in, with all that its estimate assumes."""
        figures = self._figures(layout)
        unused = {"cp_comm_type": self.runtime.cp_comm_type} if layout.cp == 1 else {}
        tokens = self.tokens
        if self.epochs and self.samples:  # An export counts its steps from tokens, as if each step were full.
            tokens = math.ceil(self.epochs * figures["epoch"][0]) * self.global_batch * self.seq_len
        return Launch(
            framework=self.framework,
            model=replace(self.model, mtp_layers=figures["mtp_layers"]),
            gpu=self.gpu,
            gpus=figures["gpus"],
            seq_len=self.seq_len,
            global_batch=self.global_batch,
            layout=layout,
            runtime=replace(self.runtime, **figures["decided"] | unused),
            oversize=self.samples.oversize if self.samples else None,
            tokens=tokens,
            epochs=self.epochs,
            sources=self.sources or Sources(),
            mixed=rank_order(layout, dict(zip(self.names, self.cluster.groups, strict=True))) if self.is_mixed else (),
        )

    def _figures(self, layout: Layout) -> dict[str, Any]:
        return msgspec.json.decode(_core.estimate_training(*self.for_core(), self.request(layout)), type=dict[str, Any])

    def estimate_from(self, figures: dict[str, Any]) -> TrainingEstimate:
        """The record for an estimate that the core returned."""
        layout = figures["layout"]
        runs = layout["devices"] or [(0, layout["pp"])]
        stages = tuple(self.names[kind] for kind, count in runs for _ in range(count)) if self.names else None
        settings = self.runtime.settings(figures["decided"] | ({} if layout["cp"] > 1 else {"cp_comm_type": None}))
        own = figures | {"layout": Layout._of_core(layout, stages), "settings": settings}
        for name in own.keys() - TrainingEstimate.__struct_fields__:
            del own[name]
        return msgspec.convert(own, TrainingEstimate)


@lru_cache(64)
def _runtime(
    framework: Framework, cluster: Cluster, model: Model, settings: frozenset[tuple[str, Any]], has_samples: bool
) -> RuntimeConfig:
    """It is kept, since a loop over layouts or lengths asks for the same again."""
    gpus, options = [group.gpu for group in cluster.groups], dict(settings)
    usual = (framework.runtime_for(gpu, model, packs_samples=options.get("packing", has_samples)) for gpu in gpus)
    runtimes = [with_checked_settings(own, gpu, model, options) for own, gpu in zip(usual, gpus, strict=True)]
    return with_tuned_defaults(framework, gpus, model, shared_runtime(runtimes), options)


def _sources(model: object, samples: Samples | None) -> Sources:
    sources = samples.held.sources if samples else Sources()
    with suppress(InputError):  # A config alone does not say where its weights are.
        location, revision = find_tokenizer(model if isinstance(model, str | PathLike) else "")
        sources = replace(sources, model=location, revision=revision)
    return sources


def _check_grpo(task: Task, options: Mapping[str, Any]) -> None:
    generations, written = (options.get(name, getattr(Tuning(), name)) for name in ("generations", "completion_len"))
    if task.global_batch % generations:
        raise InputError(
            f"{named('global_batch')} is {task.global_batch:,}, and counts completions, "
            f"so it must be a multiple of the {generations} {named('generations')}"
        )
    if written >= task.seq_len:
        raise InputError(
            f"{named('seq_len')} has the prompt too, so it must exceed {named('completion_len')}, {written:,}"
        )
    if task.samples and sum(task.samples.counts) * generations < task.global_batch:
        raise InputError(f"{named('lengths')} has too few prompts for one step: lower {named('global_batch')}")


def job_of(task: Task, layout: Layout, options: Mapping[str, object]) -> tuple[Job, Layout]:
    """The job on the types that a user's layout has, and the layout with those in the cluster's spelling."""
    stages = task.types_of(layout)
    job = task.on(stages, {"schedule": (layout.schedule,), **options})
    return job, replace(layout, stage_gpus=stages) if layout.stage_gpus else layout


def expert_groups(model: Model) -> tuple[int, int] | None:
    """Under node-limited routing, the groups of experts and how many of them a token may choose from."""
    router = model.design and model.design.router
    return (router.groups, router.top_groups) if router and 0 < router.top_groups < router.groups else None


def constants_of(calibration: Calibration) -> dict[str, float]:
    """Every constant of this version's cost model, moved or not."""
    values = defaults().values
    if not calibration.constants:
        return values
    inherited = {_SINCE_SPLIT_OFF.get((each.name, each.default)): each.value for each in calibration.constants}
    moved = inherited | {each.name: each.value for each in calibration.constants}
    return {name: moved.get(name, value) for name, value in values.items()}


def unmeasured(calibration: Calibration, gpu: Gpu, framework: Framework) -> list[str]:
    """Which of the two no measured run has been compared with, under these constants."""
    shipped, name = defaults(), "transformers" if framework.packing == "trainer" else framework.name
    published = {
        gpu.name: gpu.architecture in shipped.measured_architectures,
        name: name in shipped.measured_frameworks,
    }
    others = [name for name in published if name not in (*calibration.gpus, *calibration.frameworks)]
    # The published runs vouch for the default constants, not for those that other hardware or software moved.
    if others and calibration.gpus and calibration.constants:
        return [f"{' or '.join(others)} with this calibration"]
    return [name for name in others if not published[name]]


def likely_range(calibration: Calibration, kind: str, *, experts: bool, unfamiliar: bool) -> tuple[float, float]:
    """The widest of the ranges that apply, as factors of a predicted time."""
    shipped, dense, sparse = defaults().likely_ranges, calibration.dense_range, calibration.experts_range
    own, other = (sparse, dense) if experts else (dense, sparse)
    ranges = [own] if own else [shipped[kind], shipped["experts" if experts else kind], other or (1, 1)]
    lows, highs = zip(*ranges, *[shipped["unfamiliar"]] * unfamiliar, strict=True)
    return min(lows), max(highs)
