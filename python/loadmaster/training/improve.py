"""Estimates the run that a user's own file states, and plans the best alternative."""

import os
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from numbers import Integral
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from msgspec.structs import asdict, replace

from loadmaster.errors import InputError, named, naming
from loadmaster.files import as_path, file_label
from loadmaster.hardware.cluster import Cluster, ClusterLike, GpuGroup
from loadmaster.hardware.gpu import MAX_GPUS, load_gpu
from loadmaster.models import Model, ModelLike
from loadmaster.options import Option, checked, read_arguments
from loadmaster.record import Record
from loadmaster.results.document import Document, Section, Table, Terms, launch_of, section
from loadmaster.results.result import SavedResult
from loadmaster.results.wording import counted
from loadmaster.training.estimate import TrainingEstimate, time_ratio, times_compared
from loadmaster.training.frameworks import load_framework, refuse_missing
from loadmaster.training.frameworks.framework import Edits, StatedRun
from loadmaster.training.job import Job, Task, job_of
from loadmaster.training.layout import MATRICES, Layout, matrix_text
from loadmaster.training.options import (
    CLUSTER,
    DEFAULT_FRAMEWORK,
    DEFAULT_TOP,
    FRAMEWORK,
    GLOBAL_BATCH,
    SEQ_LEN,
    TOP,
    PlanOptions,
    TuningOptions,
)
from loadmaster.training.plan import TrainingPlan
from loadmaster.training.planner import plan_of, plan_training
from loadmaster.training.remedies import remedies
from loadmaster.training.runtime import RuntimeConfig
from loadmaster.training.samples import held_lengths
from loadmaster.training.settings import with_checked_settings
from loadmaster.units import format_duration, masked, parse_count, shown

if TYPE_CHECKING:
    from typing_extensions import Unpack

    Plan = TrainingPlan
else:  # msgspec would convert a plan that is already read.
    Plan = Any

# A faster run must train the same way.
_KEPT = ("precision", "fp8_recipe", "grad_precision", *TuningOptions.__annotations__)
_SPEEDUPS = {"dispatcher": "alltoall", "overlap_ep": False, "cuda_graphs": "none", "recompute_modules": ()}
"""Any other value is known to work for the user, so the plan keeps it where it can."""
_GAINS = ("gain", "settings_gain", "layout_gain")
_MOST_WORDS, _MOST_TYPED = 1000, 100_000
_FRAMEWORK = FRAMEWORK._replace(help=f"{FRAMEWORK.help} (default {DEFAULT_FRAMEWORK}, or that of the file)")


class Change(Record, frozen=True):
    """A flag or a key to edit. None is not set; a switch is `on` or `off`."""

    name: str
    old: str | None
    new: str | None


def _typed(name: str, value: str | None) -> str:
    """The value as it stands in the file. In a script, a pipeline's layout needs quotes."""
    if value is None:
        return "(not set)"
    return shlex.quote(value) if name.startswith("--") and re.search(r"[|*]", value) else value


def _read_plan(saved: object) -> TrainingPlan:
    if not isinstance(saved, Mapping) or "format" not in saved:
        raise InputError(f"expected a training plan, not {shown(saved)}")
    return TrainingPlan._read(saved)


class _OwnFile:
    """A run whose file can be edited. It is not saved, since it may hold a token, nor compared."""

    def __init__(self, run: StatedRun | None = None) -> None:
        self.run = run

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _OwnFile)

    def __hash__(self) -> int:
        return 0


class TrainingImprovement(SavedResult, frozen=True, kw_only=True):
    """What a user's own configuration costs, the best alternative, and the edits between them."""

    _KIND: ClassVar[str] = "improvement"
    _DESCRIPTIONS: ClassVar[Mapping[str, Callable[[Any], object]]] = {"plan": _read_plan}

    source: str
    """The name of the file."""
    current: TrainingEstimate
    """The run as the file states it, with its own kernels and overlap. It need not fit."""
    tuned: TrainingEstimate
    """The same layout with the plan's settings."""
    plan: Plan
    """The `TrainingPlan` of the alternative."""
    changes: tuple[Change, ...]
    """What turns the file into the plan's best: flags, keys and variables, or without an export the layout's fields."""
    caveats: tuple[str, ...]
    """What was assumed about the file, and what in it the estimate cannot follow."""
    _file: _OwnFile = _OwnFile()

    @property
    def gain(self) -> float:
        """How many times as fast the plan's best is: `settings_gain` times `layout_gain`, so possibly below 1."""
        return time_ratio(self.current, self.plan.best)

    @property
    def settings_gain(self) -> float:
        """The part that comes from overlap, fusions and other settings, in today's layout."""
        return time_ratio(self.current, self.tuned)

    @property
    def layout_gain(self) -> float:
        """The part that then comes from the layout."""
        return time_ratio(self.tuned, self.plan.best)

    def export(self, candidate: int = 0) -> str:
        """A file of TRL, axolotl or LLaMA-Factory with the changes made, and its comments kept.

        For others, and once saved, it is the plan's export. That has none of the file's other flags.
        """
        edited = (run := self._file.run) and run.framework.edited(run, self.plan._launch(candidate))
        return edited or self.plan.export(candidate)

    @classmethod
    def _read(cls, saved: Mapping[str, Any]) -> "TrainingImprovement":
        return super()._read({name: value for name, value in saved.items() if name not in _GAINS})

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON values, which `load_plan` reads back."""
        saved = SavedResult.to_dict(replace(self, _file=None))
        del saved["_file"]
        return {"format": saved["format"], **{name: getattr(self, name) for name in _GAINS}, **saved}

    def __repr__(self) -> str:
        return f"<TrainingImprovement {self.source}: {self.gain:.2f} times as fast with {self.plan.best.layout}>"

    def _view(self, detail: bool) -> Document:
        plan, today, planned = self.plan, self.current, self.plan._view(detail)
        edits = [(each.name, _typed(each.name, each.old), _typed(each.name, each.new)) for each in self.changes]
        table = Table(["change", "from", "to"], edits, left=range(3))
        sections: list[Section | None] = [
            section("", table),
            today._summary("Today"),
            plan.best._summary("The best layout"),
        ]
        if detail:
            changes = Terms([(name, f"{old} \N{RIGHTWARDS ARROW} {new}") for name, old, new in edits])
            steps = {"Today": today, "With better settings": self.tuned, "And the best layout": plan.best}
            sections = [
                section(
                    "What to change",
                    f"Today's layout is {today.layout}.",
                    changes if edits else "Nothing needs to change.",
                ),
                times_compared("Where the gain comes from", steps),
                today._memory("Memory of each stage today", plan._capacities(), detail),
                *planned.sections,
            ]
        times = f"from {format_duration(today.step_s)} to {format_duration(plan.best.step_s)}"
        too_large = "" if today.fits else " By this estimate, today's run does not fit in memory."
        split = f"{self.settings_gain:.2f} from settings, {self.layout_gain:.2f} from the layout"
        speed_up = (f"{self.gain:.2f}\N{MULTIPLICATION SIGN}", split) if detail else None
        about = f"The best layout from scratch, without the other settings of {self.source}."
        return replace(
            planned,
            kind="Training improvement",
            answer=f"With {counted(len(edits), 'change')}, a step of {self.source} goes {times}. "
            f"{self._verdict()}{too_large}",
            figures={"Speed-up": speed_up, **planned.figures} | ({} if detail else {"Tokens a second": None}),
            brief=[table],
            warnings=[*self.caveats, *planned.warnings],
            certainty=["Today's time is predicted, not measured.", *planned.certainty],
            sections=sections,
            launch=launch_of(plan.export, about) if detail else None,
        )

    def _verdict(self) -> str:
        if round(self.gain, 2) > 1:
            return (
                f"That is {self.gain:.2f} times as fast: {self.settings_gain:.2f} from the settings in today's layout, "
                f"then {self.layout_gain:.2f} from the layout."
            )
        if round(self.gain, 2) == 1:
            return "That is as fast as today's run."
        reason = "which may be kept" if self.current.fits else "which does not fit by this estimate"
        if self.current.fits and self.current.spare < self.plan.margin:
            reason = f"which leaves only {self.current.spare:.1%} of the memory free. If it runs, it may be kept"
        return f"That takes {1 / self.gain:.2f} times as long as today's run, {reason}."


def _script_args(given: object, what: str) -> list[str]:
    """Messages about these and the variables repeat no value, since one may be a token."""
    try:
        items = shlex.split(given) if isinstance(given, str) and len(given) <= _MOST_TYPED else given
    except ValueError:
        raise InputError(f"{what} has a quotation that is never closed") from None
    if not isinstance(items, list | tuple) or len(items) > _MOST_WORDS:
        raise InputError(f"{what} must be a list of up to {_MOST_WORDS:,} words, or a line of them")
    return [_word(item, f"{what}[{index}]") for index, item in enumerate(items)]


def _script_vars(given: object, what: str) -> dict[str, str]:
    if not isinstance(given, Mapping) or len(given) > _MOST_WORDS:
        raise InputError(f"{what} must map up to {_MOST_WORDS:,} names to values, such as {{'TP': 8}}")
    if not all(isinstance(name, str) and name.isidentifier() and len(name) <= 100 for name in given):
        raise InputError(f"each name in {what} must be a variable's, such as TP, without its $")
    return {name: _word(value, f"{what}[{name!r}]") for name, value in given.items()}


def _word(value: object, what: str) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str | os.PathLike | float) or (isinstance(value, Integral) and abs(int(value)) < 2**63):
        text = " ".join(str(value).expandtabs(1).splitlines())
        if len(text) <= _MOST_TYPED and text.isprintable():
            return text
    raise InputError(f"{what} must be a number, or printable text of up to {_MOST_TYPED:,} characters")


_SCRIPT_ARGS = Option("the arguments that the script is started with, as a list or as typed", "'A B'", _script_args)
_SCRIPT_VARS = Option("what the script takes from its environment, or from a command", "NAME=VALUE", _script_vars)


@checked(PlanOptions)
def improve_training(
    source: str | os.PathLike[str],
    cluster: Annotated[ClusterLike, CLUSTER],
    *,
    model: ModelLike | None = None,
    seq_len: Annotated[int | None, SEQ_LEN] = None,
    global_batch: Annotated[int | None, GLOBAL_BATCH] = None,
    framework: Annotated[str | None, _FRAMEWORK] = None,
    script_args: Annotated[str | Sequence[str | int] | None, _SCRIPT_ARGS] = None,
    script_vars: Annotated[Mapping[str, str | int] | None, _SCRIPT_VARS] = None,
    top: Annotated[int, TOP] = DEFAULT_TOP,
    **options: "Unpack[PlanOptions]",
) -> TrainingImprovement:
    """The run in `source` beside the best plan.

    That is a Megatron script, list of flags or log, or the YAML file of TRL, axolotl, LLaMA-Factory or MindFormers.
    The file is parsed, never run. `cluster` may not be mixed, and may be only a GPU's name if the file gives their
    number; with another number than the file's, `dp` takes up the difference. `model`, `seq_len`, `global_batch` and
    the version in `framework` take the place of the file's, for both runs. A `model` gets no layer that the file leaves
    out: it has multi-token prediction only if the file does, only its first layers under a smaller `--num-layers`, and
    no vision tower in `pretrain_gpt.py`. The options are those of `plan_training`. Pins and settings apply to the plan
    alone, which keeps the file's number formats, and any flex dispatcher, overlap of the experts' traffic, CUDA graphs
    and recomputed modules that the cluster can run, unless they say otherwise. The options of fine-tuning take the
    place of the file's, for both runs.

    Raises InputError if an input is wrong, and InfeasibleError if no layout fits.
    """
    # Here, since `loadmaster train` imports this module, and needs no parser without --from.
    from loadmaster.training.frameworks.parse import read_run

    path = as_path(source, "source")
    label, given = file_label(path), None if model is None else Model.load(model)
    chosen = None if framework is None else load_framework(framework)
    sizes = {name: size for name, size in (("seq_len", seq_len), ("global_batch", global_batch)) if size is not None}
    script: dict[str, Any] = {"arguments": script_args, "variables": script_vars or {}}
    named_model = {"model": model} if isinstance(model, str | os.PathLike) else {}
    beside = {"cluster": cluster, **named_model, **options}
    run = read_run(path, model=given, framework=chosen, replaced=sizes, **script, options=beside)
    wanted = _kept(run, options) | options | {"source": named_model.get("model", run.source)}
    if (name := model or run.source) and (held := held_lengths(name, wanted)):  # Its name finds its tokenizer.
        wanted["lengths"] = held
    task = _task(replace(run, **sizes), cluster, wanted, label)
    for name in [name for name in _SPEEDUPS if name not in options]:
        if (value := run.runtime_fields.get(name, _SPEEDUPS[name])) != _SPEEDUPS[name]:
            job, _ = job_of(task, run.layout, kept := wanted | {name: value})
            wanted = wanted if any(job.framework.conflicts(job.gpu, job.model, job.runtime)) else kept
    job, _ = job_of(task, run.layout, wanted)
    if job.runtime.cuda_graphs == "full" and "cuda_graphs" not in wanted:
        # Graphed experts interleave their weights, after which a run could not load its optimizer's state.
        job, _ = job_of(task, run.layout, wanted := wanted | {"cuda_graphs": "partial"})
    refuse_missing(job.framework, job.runtime)
    caveats = list(run.caveats)
    if (
        job.runtime.has_frozen_weights
        and not run.text
        and not replace(job.framework.runtime, **run.runtime_fields).has_frozen_weights
    ):
        caveats.append("the flags for adapters and frozen parts need the program that the export writes")
    with naming(label):
        layout = _on(job.cluster.gpus, run, caveats)
        current = _estimate(replace(job, runtime=_own_runtime(job, run, wanted)), layout)
    if free := {*run.free, *(() if current.fits else ["vllm_share"] * bool(wanted.get("vllm_share")))} - set(options):
        job, _ = job_of(task, run.layout, wanted := {name: wanted[name] for name in wanted.keys() - free})
    try:
        tuned = _estimate(job, layout)
    except InputError:  # Settings that the user chose may not suit today's layout.
        tuned = current
    if "cp_comm_type" not in options and (own := current.settings.cp_comm_type) not in (None, job.runtime.cp_comm_type):
        other, _ = job_of(task, run.layout, kept := wanted | {"cp_comm_type": own})
        with suppress(InputError):  # A fork may run what Megatron cannot.
            is_possible = not any(other.framework.conflicts(other.gpu, other.model, other.runtime))
            if is_possible and (with_own := _estimate(other, layout)).step_s < tuned.step_s:
                wanted, tuned = kept, with_own
    with remedies(task := replace(task, needs_export=False), wanted):
        plan = plan_of(task, wanted, top)
    try:
        edits = run.framework.edits(run, plan._launch(0))
    except InputError as error:
        caveats.append(f"the changes are fields of the layout, since the plan cannot be exported: {error}")
        edits = _layout_edits(current.layout, plan.best.layout)
    if task.samples and plan.settings.packing and not current.settings.packing:
        caveats.append(
            "packing puts more samples in a step, so the gain is for an epoch, and the learning rate may need a look"
        )
    return TrainingImprovement(
        _file=_OwnFile(run if run.text else None),
        source=label,
        current=current,
        tuned=tuned,
        plan=plan,
        changes=tuple(Change(name, masked(old) or None, new or None) for name, (old, new) in edits.items()),
        caveats=tuple(map(masked, caveats)),
    )


def _kept(run: StatedRun, options: Mapping[str, object]) -> dict[str, Any]:
    """The file's settings that the plan shares, less those that the user's `options` rule out."""
    ruled_out = {
        "grad_precision": options.get("precision") == "fp32",
        "fp8_recipe": options.get("precision") not in (None, run.runtime_fields["precision"]),
        "lora_targets": options.get("lora_rank") == 0,
    }
    ruled_out["quantization"] = ruled_out["lora_targets"] and bool(run.text)
    kept = {name: value for name in _KEPT if (value := run.runtime_fields.get(name))} | run.options
    return {name: value for name, value in kept.items() if not ruled_out.get(name)}


def _task(run: StatedRun, cluster: ClusterLike, options: Mapping[str, object], label: str) -> Task:
    if run.model is None:
        raise InputError(f"{label} does not give the model ({run.why_no_model}): name it too")
    gpus = _cluster(cluster, run, label)
    model, run = run.model, replace(run, global_batch=run.global_batch or (run.gpu_batch and run.gpu_batch * gpus.gpus))
    if missing := [named(name) for name in ("seq_len", "global_batch") if getattr(run, name) is None]:
        raise InputError(f"{label} does not give {' or '.join(missing)}: give {'them' if missing[1:] else 'it'} too")
    sizes = read_arguments(plan_training, {"seq_len": run.seq_len, "global_batch": run.global_batch})
    task = Task.read(model, gpus, **sizes, framework=str(run.framework), options=options)
    if task.is_mixed:
        raise InputError(f"cluster {task.cluster} is mixed, and {label} does not say which GPUs take which stage")
    return task


def _cluster(cluster: ClusterLike, run: StatedRun, label: str) -> Cluster:
    """A GPU's name stands for as many as the file launches."""
    try:
        return Cluster.load(cluster)
    except InputError as error:
        try:
            gpu = load_gpu(cluster if isinstance(cluster, str) else "")
        except InputError:
            raise error from None
    if run.gpus is None:
        raise InputError(
            f"{named('cluster')} needs the number of GPUs, as in 8x{cluster}, since {label} does not give it"
        )
    return Cluster((GpuGroup(gpu, parse_count(run.gpus, f"the number of GPUs in {label}", most=MAX_GPUS)),))


def _on(gpus: int, run: StatedRun, caveats: list[str]) -> Layout:
    """The file's layout on so many GPUs: data parallelism takes up the difference."""
    layout = run.layout
    if run.gpus not in (None, gpus):
        caveats.append(f"it launches {run.gpus:,} GPUs, and is estimated on the cluster's {gpus:,}")
        layout = replace(layout, dp=None, dp_shard=None)
    if layout.dp_shard is None and run.shard_groups > 1:
        dp = gpus // ((layout.tp or 1) * (layout.cp or 1) * (layout.pp or 1))
        if dp % run.shard_groups:
            raise InputError(f"its {run.shard_groups} shard groups do not divide dp={dp} on {gpus:,} GPUs")
        layout = replace(layout, dp_shard=dp // run.shard_groups or None)
    return layout


def _own_runtime(job: Job, run: StatedRun, options: Mapping[str, object]) -> RuntimeConfig:
    """The file's, as far as this GPU has it. The imbalance is a fact about the data, so both runs share it."""
    runtime = replace(job.framework.runtime, **run.runtime_fields | {"expert_imbalance": job.runtime.expert_imbalance})
    stated = {name: value for name, value in options.items() if name in TuningOptions.__annotations__}
    if run.text:  # A trainer's loss brings other kernels with it, and its padding depends on the GPU.
        runtime = replace(runtime, pad_multiple=run.runtime_fields.get("pad_multiple", job.runtime.pad_multiple))
        stated |= {name: value for name, value in run.runtime_fields.items() if name in ("loss", "attention")}
    stated["precision"] = runtime.precision
    if not runtime.attention.startswith("flash"):
        stated["attention"] = runtime.attention
    return with_checked_settings(runtime, job.gpu, job.model, stated)


def _estimate(job: Job, layout: Layout) -> TrainingEstimate:
    # The run exists, so a rule that only keeps a slow layout out of the search must not refuse it.
    job = replace(job, framework=replace(job.framework, only_advisable=False))
    try:
        return job.estimate(layout)
    except InputError as error:
        raise InputError(f"its layout on {job.cluster} is not legal: {error}") from None


def _layout_edits(old: Layout, new: Layout) -> Edits:
    texts = [
        {name: matrix_text(value) if name in MATRICES else str(value) for name, value in asdict(layout).items()}
        for layout in (old, new)
    ]
    return {name: (texts[0][name], value) for name, value in texts[1].items() if texts[0][name] != value}
