"""The ranked layouts of one training run."""

from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import msgspec

from loadmaster import limits
from loadmaster.errors import InputError
from loadmaster.files import known_fields
from loadmaster.hardware.cluster import Cluster
from loadmaster.models import Model
from loadmaster.options import arguments_of, choice, count, each
from loadmaster.record import json_values
from loadmaster.results.document import (
    EXPORT,
    Block,
    Bullets,
    Document,
    Note,
    Section,
    Table,
    launch_of,
    left_out,
    section,
)
from loadmaster.results.result import SavedResult
from loadmaster.results.wording import counted, days_text
from loadmaster.training.assumptions import doubts
from loadmaster.training.calibration import Calibration, load_calibration
from loadmaster.training.estimate import Rejection, StageBalance, TrainingEstimate, layers_table, time_ratio
from loadmaster.training.frameworks import exported, load_framework
from loadmaster.training.frameworks.framework import Launch, Sources
from loadmaster.training.job import Job, Task
from loadmaster.training.layout import V_SCHEDULES, Layout, RankRun, rank_order
from loadmaster.training.mixed import MixedUse, groups_by_name, types_section
from loadmaster.training.options import EPOCHS, RECOMPUTE_KIND
from loadmaster.training.pipeline import OFFSET, RECOMPUTE
from loadmaster.training.runtime import TrainingSettings
from loadmaster.training.samples import DataUse, HeldLengths, Samples, data_section
from loadmaster.training.settings import with_settings
from loadmaster.units import GIB, format_bytes, format_count, format_duration, parse_count

if TYPE_CHECKING:  # These load NumPy, which takes longer than a plan does to make.
    from loadmaster.batches.sampler import PackedBatchSampler
    from loadmaster.training.timeline import PipelineTimeline

KIND, _FORMAT_VERSION = "training", 1
_AS_IN_A_TASK = ("model", "cluster", "seq_len", "global_batch", "image_patches", "tokens", "epochs", "goodput")
_MOST_RANKED_ON_A_PAGE = 20
_OF_LEGAL_LAYOUTS = ("memory", "slower")
_OPTIONAL = ("seq. parallel", "waiting", "fill", "tokens/s", "stages", "MFU", "cost", "days", "GiB", "ZeRO group")

# A column with a plain value is left out when every row has it.
_COLUMNS: dict[str, tuple[Callable[[TrainingEstimate], object], object]] = {
    "dp": (lambda e: e.layout.dp, None),
    "tp": (lambda e: e.layout.tp, None),
    "pp": (lambda e: e.layout.pp, None),
    "vpp": (lambda e: e.layout.vpp, 1),
    "cp": (lambda e: e.layout.cp, 1),
    "ep": (lambda e: e.layout.ep, 1),
    "expert tp": (lambda e: e.layout.expert_tp, 1),
    "micro-batch": (lambda e: e.layout.micro_batch, None),
    "ZeRO": (lambda e: e.layout.zero, None),
    "ZeRO group": (lambda e: e.layout.dp_shard if e.layout.zero and e.layout.dp_shard != e.layout.dp else "-", "-"),
    "seq. parallel": (lambda e: "yes" if e.layout.sequence_parallel else "no", "no"),
    "recompute": (lambda e: _recomputed(e.layout), None),
    "schedule": (lambda e: e.layout.schedule if e.layout.schedule in (*V_SCHEDULES, "gpipe") else "-", "-"),
    "step s": (lambda e: f"{e.step_s:,.{2 if e.step_s >= 1 else 4}f}", None),
    "fill": (lambda e: f"{e.fill:.1%}", "100.0%"),
    "waiting": (lambda e: f"{e.imbalance:.1%}", "0.0%"),
    "tokens/s": (lambda e: f"{e.tokens_per_s:,.0f}", None),
    "MFU": (lambda e: f"{e.mfu:.1%}", None),
    "GiB": (lambda e: f"{e.peak_bytes / GIB:.1f}", None),
    "days": (lambda e: "" if e.days is None else f"{e.days:,.{1 if e.days >= 1 else 3}f}", ""),
    "cost": (lambda e: "" if e.cost is None else f"{e.cost:,.0f}", ""),
    "stages": (lambda e: _stages(e.layout.stage_gpus or ()), ""),
}


def _read_pins(saved: object) -> tuple[tuple[str, tuple[Any, ...]], ...]:
    """The pins of a saved plan."""
    options = {name: field.option for name, field in arguments_of(Layout).items() if field.option} | {
        "recompute": RECOMPUTE_KIND,
        "recompute_layers": count("", least=0, most=limits.VIRTUAL_STAGES),
        "placement": choice("", Literal["even"]),
        "offset": OFFSET,
        "offset_recompute": RECOMPUTE,
        "headroom": count("", least=0, most=2**63),
    }
    return tuple(
        (name, each(options[name], least=1, most=limits.VIRTUAL_STAGES).read(values, name))
        for name, values in known_fields(saved, options, "it").items()
    )


class TrainingPlan(SavedResult, frozen=True, kw_only=True):
    """The fastest layouts that fit, with the resolved inputs that they were found for."""

    _KIND: ClassVar[str] = KIND
    _DESCRIPTIONS: ClassVar[Mapping[str, Callable[[Any], object]]] = {
        "model": Model.from_dict,
        "cluster": Cluster.from_dict,
        "pins": _read_pins,
    }

    candidates: tuple[TrainingEstimate, ...]
    """Fastest first: the best variant of each (`tp`, `cp`, `pp`, `dp`, `ep`, `micro_batch`)."""
    baseline: TrainingEstimate | None
    """The rule of thumb, whatever was pinned: `tp` within a node, then `pp`. None if it finds nothing that fits."""
    balance: StageBalance
    """How well the layers of `best` are placed."""
    legal_layouts: int
    """How many of the searched layouts the framework accepts. None that fits, split evenly, is faster than `best`."""
    rejected: tuple[Rejection, ...]
    mixed: MixedUse | None = None
    """On a mixed cluster, how the best compares with each type alone and with the even split."""
    data: DataUse | None = None
    """With `lengths`, what packing and balancing gain."""
    assumptions: tuple[str, ...]
    model: Model
    cluster: Cluster
    seq_len: int
    global_batch: int
    framework: str
    """With its version, as in `megatron@0.21`."""
    image_patches: int
    tokens: int | None
    epochs: float | None = None
    """If given, `tokens` are those of so many passes over the samples."""
    goodput: float
    pins: tuple[tuple[str, tuple[Any, ...]], ...]
    """Each field of the layout that was pinned or limited, with its allowed values."""
    margin: float = 0.0
    """The share of each GPU's memory that every candidate leaves free, unless `headroom` was given."""
    calibration: Calibration | None = None
    """The user's own, if it was planned with one."""
    sources: Sources | None = None
    """The model's folder or Hub id and the data's path, for an export that names them."""
    version: str
    """The loadmaster that made it, which fixes the cost model and its constants."""
    _held: HeldLengths = HeldLengths()

    def __post_init__(self) -> None:
        if not self.candidates:
            raise InputError("a training plan needs at least one candidate")
        if self.data and self.data.lengths[-1] > self.seq_len:
            raise InputError(f"a training plan's samples must fit its sequences of {self.seq_len:,}")
        EPOCHS.read(1 if self.epochs is None else self.epochs, "a training plan's epochs")
        names = set(groups_by_name(self.cluster))
        if not all(names.issuperset(each.layout.stage_gpus or ()) for each in self.candidates):
            raise InputError(f"a training plan's stages must be on {' or '.join(sorted(names))}")

    @property
    def best(self) -> TrainingEstimate:
        """The fastest layout."""
        return self.candidates[0]

    @property
    def settings(self) -> TrainingSettings:
        """The precision, kernels and the like that the best layout runs with."""
        return self.best.settings

    def export(self, candidate: int = 0) -> str:
        """What the plan's framework needs to run a candidate, with every setting that its estimate assumed."""
        return exported(self._launch(candidate))

    def timeline(self, candidate: int = 0) -> "PipelineTimeline":
        """Every pass of a candidate's step."""
        from loadmaster.training.timeline import timeline_of

        return timeline_of(self._job(candidate), self._candidate(candidate).layout)

    def rank_order(self, candidate: int = 0) -> tuple[RankRun, ...]:
        """The stages, ranks and nodes that each type of GPU takes under a candidate."""
        return rank_order(self._candidate(candidate).layout, groups_by_name(self.cluster))

    def sampler(self, rank: int, *, candidate: int = 0, lengths: Any = None, **options: Any) -> "PackedBatchSampler":
        """The sampler that a candidate was estimated with, for the process with this global rank.

        Each of its batches is one micro-batch, and the ranks of one replica all get the same. A plan that was read
        from a file needs the `lengths` again. The options are `PackedBatchSampler`'s, such as `seed`.
        """
        from loadmaster.batches.sampler import PackedBatchSampler

        layout = self._candidate(candidate).layout
        if self.settings.packing is False:
            raise InputError(f"the plan is for {self.framework}'s own padded batches, so it has no sampler")
        tp, cp, dp, pp = (degree or 1 for degree in (layout.tp, layout.cp, layout.dp, layout.pp))
        if lengths is None and self._held.estimated:
            raise InputError("the sampler needs every length, and the plan estimated most: plan with sample='all'")
        if (given := self._held.array if lengths is None else lengths) is None:
            why = "a saved plan keeps only their histogram" if self.data else "the plan was made without them"
            raise InputError(f"the sampler needs the lengths, since {why}: give lengths=")
        planned: dict[str, Any] = {
            "seq_len": self.seq_len,
            "num_replicas": dp,
            "rows_per_batch": layout.micro_batch,
            "batches_per_step": self._candidate(candidate).micro_batches,
            "multiple": 1 if cp == 1 else 2 * cp * (tp if layout.sequence_parallel else 1),
        }
        if fixed := sorted(options.keys() & planned.keys()):
            raise InputError(f"{fixed[0]} follows from the plan, so leave it out")
        defaults: dict[str, Any] = {"oversize": self.data.oversize if self.data else "error"}
        defaults |= {} if "costs" in options else {"cost_model": self.model}
        replica = parse_count(rank, "rank", least=0, most=tp * cp * dp * pp - 1) // (tp * cp) % dp
        return PackedBatchSampler(given, rank=replica, **defaults | options | planned)

    def _headroom_bytes(self) -> int:
        return int(dict(self.pins).get("headroom", [self.margin * self.best.capacity_bytes])[0])

    def _candidate(self, candidate: object) -> TrainingEstimate:
        return self.candidates[parse_count(candidate, "candidate", least=0, most=len(self.candidates) - 1)]

    def _job(self, candidate: object) -> Job:
        estimate, data = self._candidate(candidate), self.data
        pair_tokens = data.tokens if data and estimate.settings.method == "dpo" else None
        task = Task(
            **{name: getattr(self, name) for name in _AS_IN_A_TASK},
            framework=load_framework(self.framework),
            sources=self.sources,
            calibration=load_calibration(self.calibration),
            samples=Samples(self._held, data.oversize, data.lengths, data.counts, 0, pair_tokens) if data else None,
        )
        settings = msgspec.structs.asdict(estimate.settings)
        # Other fields follow from these, and stay when the settings are laid over them.
        job = task.on(
            task.types_of(estimate.layout), {name: settings[name] for name in ("loss", "packing") if self.sources}
        )
        return msgspec.structs.replace(job, runtime=with_settings(job.runtime, job.gpu, job.model, settings))

    def _launch(self, candidate: object) -> Launch:
        return self._job(candidate).launch(self._candidate(candidate).layout)

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON values, which `load_plan` reads back."""
        fields = msgspec.structs.asdict(self)
        del fields["_held"]
        fields |= {"model": self.model.to_dict(), "cluster": self.cluster.to_dict(), "pins": dict(self.pins)}
        return {"format": f"loadmaster.{KIND}/{_FORMAT_VERSION}", **json_values(fields)}

    def __repr__(self) -> str:
        return (
            f"<TrainingPlan {self.model.name} on {self.cluster}: {self.best.layout}, {self.best.step_s:.3g} s a step>"
        )

    def _view(self, detail: bool) -> Document:
        best, model = self.best, self.model
        size = format_count(model.parameters)
        if model.active_parameters != model.parameters:
            size += f", {format_count(model.active_parameters)} active"
        batch = f"{self.global_batch:,} {self.settings._batch_of} {self.seq_len:,} tokens"
        ranking, baseline = self._ranking(detail)
        evenly = " with evenly split layers" * (best.gpus > 1)
        lost, epoch = 0, None
        if data := self.data:
            lost, epoch = (
                data.tokens_lost,
                (counted(data.epoch_steps, "step"), f"for {counted(data.samples, 'sample')}"),
            )
        return Document(
            kind="Training plan",
            title=f"{model.name} ({size}) on {self.cluster}",
            subtitle=f"{batch} a step, {self.framework}",
            answer=self._answer() + f" {baseline}" * detail,
            figures=best._figures() | {"One epoch": epoch},
            brief=[ranking, baseline],
            warnings=[*self._doubts(), f"samples are too long, and lose {counted(lost, 'token')}" if lost else ""],
            certainty=[
                best._error(),
                f"Of {counted(self.legal_layouts, 'legal layout')}{evenly}, none that fits is faster.",
                self._placement(),
            ],
            sections=[
                section(
                    "Ranked layouts", ranking, left_out(len(self._ranked(detail)), len(self.candidates), "layouts")
                ),
                None if detail else section("", baseline),
                types_section(best, self.mixed, self.rank_order(), detail),
                data_section(best, self.data, detail) if self.data else None,
                *(self._best_in_detail() if detail else [best._summary("The best layout")]),
                self._wished(),
                *self._search(),
            ],
            assumptions=self.assumptions,
            launch=launch_of(self.export, f"What {self.framework} needs to run the best layout.") if detail else None,
            next_step=EXPORT,
            version=self.version,
        )

    def _doubts(self) -> list[str]:
        try:
            return doubts(self._job(0), self.best)
        except InputError as error:  # The file was edited.
            return [str(error)]

    def _answer(self) -> str:
        best, layout = self.best, self.best.layout
        degrees = {
            "data": layout.dp,
            "tensor": layout.tp,
            "context": layout.cp,
            "pipeline": layout.pp,
            "expert": layout.ep,
        }
        pinned = ", within your pins," if self.pins else ""
        ways = ", ".join(f"{degree}-way {name}" for name, degree in degrees.items() if degree != 1)
        subject = f"The fastest layout that fits{pinned} is {ways} parallel" if ways else "It fits on one GPU"
        if len(self.cluster.groups) > 1:
            subject += ", on " + " and then ".join(f"{run.ranks:,} {run.gpu}" for run in self.rank_order())
        run = "" if best.days is None else f", and {days_text(best.days)} for {format_count(self.tokens or 0)} tokens"
        return f"{subject}. It takes {format_duration(best.step_s)} a step{run}."

    def _ranked(self, detail: bool) -> Sequence[TrainingEstimate]:
        return self.candidates[: _MOST_RANKED_ON_A_PAGE if detail else None]

    def _ranking(self, detail: bool) -> tuple[Table, str]:
        """The candidates with the baseline under them, and what that is."""
        named = {str(rank): each for rank, each in enumerate(self._ranked(detail), start=1)}
        named |= {"baseline": self.baseline} if self.baseline else {}
        shown = {
            name: cell for name, (cell, plain) in _COLUMNS.items() if any(cell(e) != plain for e in named.values())
        }
        if is_alone := self.cluster.gpus == 1:
            shown = {name: cell for name, cell in shown.items() if name not in ("dp", "tp", "pp", "ZeRO")}
        if detail:
            shown["slower"] = lambda e: "" if e is self.best else f"{time_ratio(e, self.best) - 1:+.1%}"
        rows = [[label, *(str(cell(each)) for cell in shown.values())] for label, each in named.items()]
        rule = "the plainest that fits" if is_alone else "tp within a node, then pp until it fits"
        rule += "; it ignores your pins" if self.pins else ""
        ratio = self.baseline and round(time_ratio(self.baseline, self.best), 2)
        outcome = "never fits" if ratio is None else "is as fast" if ratio == 1 else f"takes {ratio:.2f} times as long"
        texts = [at for at, name in enumerate(shown, start=1) if name == "stages"]
        return Table(["", *shown], rows, texts, 0, _OPTIONAL), f"The baseline ({rule}) {outcome}."

    def _capacities(self) -> dict[str, int]:
        return {name: group.gpu.memory_bytes for name, group in groups_by_name(self.cluster).items()}

    def _best_in_detail(self) -> list[Section]:
        """A saved plan has no passes, so they are simulated again."""
        best = self.best
        if self.cluster.gpus == 1:
            return [
                section("The best layout", best._layout_explained()),
                best._memory("Memory", {}, detail=True),
                best._time_chart(),
            ]
        try:
            step = self.timeline()
        except InputError as error:
            pipeline: list[Block | str | None] = [f"It cannot be drawn: {error}."]
        else:
            pipeline = step._drawn()
            if abs(step.step_s / best.step_s - 1) > 0.01:
                pipeline.append(
                    Note(f"This simulation takes {format_duration(step.step_s)}, which is not the plan's time.")
                )
        return [
            section("The best layout", best._layout_explained(), layers_table(best.layout)),
            best._memory("Memory of each stage", self._capacities(), detail=True),
            best._time_chart(),
            section("The pipeline during one step", *pipeline),
        ]

    def _placement(self) -> str:
        """How well the layers are placed, which is empty if there is nothing to say."""
        if not (even := self.balance.even):
            return ""
        if even.layout.layer_counts == self.best.layout.layer_counts:
            line = "The even split of the layers is the best that was found."
        elif even.peak_bytes + self._headroom_bytes() <= even.capacity_bytes:
            line = f"With its layers split evenly, it would take {even.step_s / self.best.step_s - 1:.1%} longer."
        else:
            verdict = "leave too little headroom" if even.fits else "not fit"
            line = f"With its layers split evenly, it would need {format_bytes(even.peak_bytes)} and {verdict}."
        gap = 1 - self.balance.lower_bound_s / self.best.step_s
        return (
            f"{line} No placement {f'beats the chosen one by over {max(gap, 0.001):.1%}' if gap > 0 else 'is faster'}."
        )

    def _wished(self) -> Section | None:
        if not (wished := self.balance.per_slot_recompute) or self.cluster.gpus == 1:
            return None
        layout, saved = wished.layout, 1 - time_ratio(wished, self.best)
        line = f"A recompute count for each virtual stage, which {self.framework} cannot state, would save {saved:.1%}"
        return section(line, str(layout), layers_table(layout))

    def _search(self) -> list[Section]:
        """What became of the legal layouts, and what kept others from being legal."""
        pins = ", ".join(
            f"{name}={' or '.join(map(format_bytes if name == 'headroom' else str, values))}"
            for name, values in self.pins
        )
        legal = [[f"{one.count:,}", one.reason] for one in self.rejected if one.rule in _OF_LEGAL_LAYOUTS]
        illegal = [one.reason for one in self.rejected if one.rule not in _OF_LEGAL_LAYOUTS]
        searched = f"Searched {counted(self.legal_layouts, 'legal layout')}{f' with {pins}' if pins else ''}. "
        searched += "Each that is not ranked:" * bool(legal)
        return [
            section("Why other layouts were rejected", searched, Table((), legal, left=[1])),
            section(
                "Why other combinations are not legal", Bullets(illegal) if illegal and self.cluster.gpus > 1 else None
            ),
        ]


def _recomputed(layout: Layout) -> str | None:
    return (
        counted(sum(map(sum, layout.recompute_counts or ())), "layer") if layout.recomputes_some else layout.recompute
    )


def _stages(stage_gpus: Sequence[str]) -> str:
    return " + ".join(f"{len(list(run))} {name}" for name, run in groupby(stage_gpus))
