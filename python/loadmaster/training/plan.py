"""The ranked layouts of one training run."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import msgspec

from loadmaster.batches.sampler import PackedBatchSampler
from loadmaster.batches.samples import Numbers
from loadmaster.errors import InputError
from loadmaster.hardware.cluster import Cluster
from loadmaster.models import Model
from loadmaster.record import json_values
from loadmaster.results.result import SavedResult, read_result
from loadmaster.results.text import headed
from loadmaster.training import gpu_types, summary
from loadmaster.training.calibration.result import Calibration, load_calibration
from loadmaster.training.choices import read_pins
from loadmaster.training.data import DataUse
from loadmaster.training.estimate import Rejection, StageBalance, TrainingEstimate
from loadmaster.training.frameworks import load_framework
from loadmaster.training.frameworks.export import export
from loadmaster.training.frameworks.launch import Launch
from loadmaster.training.job import Job, Task
from loadmaster.training.mixed import MixedUse, RankRun
from loadmaster.training.runtime import TrainingSettings
from loadmaster.training.samples import HeldLengths, Samples
from loadmaster.training.settings import with_settings
from loadmaster.training.simulation import timeline_of
from loadmaster.training.timeline import PipelineTimeline
from loadmaster.units import parse_count

KIND, _FORMAT_VERSION = "training", 1
_AS_IN_A_TASK = ("model", "cluster", "seq_len", "global_batch", "image_patches", "tokens", "goodput")


class TrainingPlan(SavedResult, frozen=True, kw_only=True):
    """The fastest layouts that fit, with the resolved inputs that they were found for."""

    _KIND: ClassVar[str] = KIND
    _DESCRIPTIONS: ClassVar[Mapping[str, Callable[[Any], object]]] = {
        "model": Model.from_dict,
        "cluster": Cluster.from_dict,
        "pins": read_pins,
    }

    candidates: tuple[TrainingEstimate, ...]
    """Fastest first: the best variant of each (`tp`, `cp`, `pp`, `dp`, `ep`, `micro_batch`)."""
    baseline: TrainingEstimate | None
    """What the usual rule of thumb gives, whatever was pinned. None if it finds nothing that fits."""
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
    goodput: float
    pins: tuple[tuple[str, tuple[Any, ...]], ...]
    """Each field of the layout that was pinned or limited, with its allowed values."""
    margin: float = 0.0
    """The share of each GPU's memory that every candidate leaves free, unless `headroom` was given."""
    calibration: Calibration | None = None
    """The user's own, if it was planned with one."""
    version: str
    """The loadmaster that made it, which fixes the cost model and its constants."""
    _held: HeldLengths = HeldLengths()

    def __post_init__(self) -> None:
        if not self.candidates:
            raise InputError("a training plan needs at least one candidate")
        if self.data and self.data.lengths[-1] > self.seq_len:
            raise InputError(f"a training plan's samples must fit its rows of {self.seq_len:,}")
        names = set(gpu_types.named(self.cluster))
        if not all(names.issuperset(each.layout.stage_gpus or ()) for each in self.candidates):
            raise InputError(f"a training plan's stages must be on {' or '.join(sorted(names))}")

    @property
    def best(self) -> TrainingEstimate:
        """The fastest layout."""
        return self.candidates[0]

    @property
    def settings(self) -> TrainingSettings:
        """The precision, kernels and the like that every estimate assumes."""
        return self.best.settings

    def export(self, candidate: int = 0) -> str:
        """What the plan's framework needs to run a candidate, with every setting that its estimate assumed."""
        return export(self._launch(candidate))

    def timeline(self, candidate: int = 0) -> PipelineTimeline:
        """Every pass of a candidate's step."""
        return timeline_of(self._job(candidate), self._candidate(candidate).layout)

    def rank_order(self, candidate: int = 0) -> tuple[RankRun, ...]:
        """The stages, ranks and nodes that each type of GPU takes under a candidate."""
        return gpu_types.rank_order(self._candidate(candidate).layout, gpu_types.named(self.cluster))

    def sampler(self, rank: int, *, candidate: int = 0, lengths: Numbers = None, **options: Any) -> PackedBatchSampler:
        """The sampler that a candidate was priced with, for the process with this global rank.

        Each of its batches is one micro-batch, and the ranks of one replica all get the same. A plan that was read
        from a file needs the `lengths` again. The options are `PackedBatchSampler`'s, such as `seed`.
        """
        layout = self._candidate(candidate).layout
        tp, cp, dp, pp = (degree or 1 for degree in (layout.tp, layout.cp, layout.dp, layout.pp))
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
        usual: dict[str, Any] = {"oversize": self.data.oversize if self.data else "error"}
        usual |= {} if "costs" in options else {"cost_model": self.model}
        replica = parse_count(rank, "rank", least=0, most=tp * cp * dp * pp - 1) // (tp * cp) % dp
        return PackedBatchSampler(given, rank=replica, **usual | options | planned)

    def _headroom_bytes(self) -> int:
        return int(dict(self.pins).get("headroom", [self.margin * self.best.capacity_bytes])[0])

    def _candidate(self, candidate: object) -> TrainingEstimate:
        return self.candidates[parse_count(candidate, "candidate", least=0, most=len(self.candidates) - 1)]

    def _job(self, candidate: object) -> Job:
        estimate, data = self._candidate(candidate), self.data
        task = Task(
            **{name: getattr(self, name) for name in _AS_IN_A_TASK},
            framework=load_framework(self.framework),
            calibration=load_calibration(self.calibration),
            samples=Samples(self._held, data.oversize, data.lengths, data.counts) if data else None,
        )
        usual = task.on(task.types_of(estimate.layout), {})
        settings = msgspec.structs.asdict(estimate.settings)
        return msgspec.structs.replace(usual, recipe=with_settings(usual.recipe, usual.gpu, settings))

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

    def __str__(self) -> str:
        return "\n\n".join(
            [
                summary.heading(self.model, self.cluster, self.seq_len, self.global_batch, self.framework),
                summary.ranking(self.candidates, self.baseline, pinned=bool(self.pins)),
                *summary.of_the_types(self.best, self.mixed, self.rank_order()),
                *([summary.of_the_data(self.best, self.data)] if self.data else []),
                f"Best: {self.best}",
                *summary.balanced(self.best, self.balance, self.framework, self._headroom_bytes()),
                summary.searched(self.legal_layouts, self.rejected, self.pins),
                *headed("Assumed", self.assumptions),
            ]
        )


def read_plan(saved: Mapping[str, Any]) -> TrainingPlan:
    """The plan that `to_dict` wrote."""
    return read_result(TrainingPlan, saved)
