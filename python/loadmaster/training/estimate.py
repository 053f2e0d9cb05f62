"""What one training layout costs."""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import asdict

from loadmaster.errors import InputError
from loadmaster.record import Record, json_values
from loadmaster.results.document import Bar, Bars, Figures, Folded, Note, Section, Stack, Stacks, Table, Terms, section
from loadmaster.results.text import Printable, paragraphs
from loadmaster.results.wording import between, days_text, money_text
from loadmaster.training.layout import Layout, SlotCounts, matrix_text
from loadmaster.training.memory import StageMemory, memory_section
from loadmaster.training.runtime import TrainingSettings
from loadmaster.units import format_bytes, format_count, format_duration

SAFE_MARGIN = 0.05
"""A layout that leaves a smaller share of a GPU's memory free only just fits."""

_LEAST_SHARE = 0.0005
"""A smaller one would print as nothing."""
_LONGEST_COUNTS = 160
_TIME_LABELS = {
    "compute_s": "compute",
    "recompute_s": "recompute",
    "launch_s": "kernel launches",
    "tp_s": "TP traffic",
    "cp_s": "CP traffic",
    "ep_s": "EP traffic",
    "pp_s": "PP traffic",
    "dp_s": "DP traffic",
    "bubble_s": "pipeline bubble",
    "optimizer_s": "optimizer",
    "imbalance_s": "waiting for the slowest rank",
}
_MEANINGS = {
    "dp": "Copies of the model, each with its own rows",
    "tp": "GPUs that split each layer's matrices",
    "pp": "Pipeline stages, each with some of the layers",
    "vpp": "Chunks of layers on each stage",
    "cp": "GPUs that split each row's tokens",
    "ep": "GPUs that share out the experts",
    "expert_tp": "GPUs that split each expert",
    "micro_batch": "Rows in one pass",
    "zero": "What is sharded: 0 nothing, 1 optimizer state, 2 gradients too, 3 weights too",
    "dp_shard": "Ranks that share one copy of what is sharded",
    "sequence_parallel": "Whether the tp GPUs also split the activations between matrices",
    "recompute": "Which activations are computed again in place of being kept",
    "schedule": "The order of the pipeline's passes",
    "stage_gpus": "The type of GPU of each stage, in order",
}


class StepTime(Record, frozen=True, kw_only=True):
    """Where a step's time goes on the busiest stage. The terms add up to the step; hidden traffic is in none."""

    compute_s: float
    recompute_s: float
    launch_s: float
    """The GPU waiting for the host to launch kernels."""
    tp_s: float
    cp_s: float
    ep_s: float
    pp_s: float
    dp_s: float
    bubble_s: float
    """The stage waiting for other stages."""
    optimizer_s: float
    imbalance_s: float = 0.0
    """With `lengths`, waiting for the rank with the costliest rows."""


class TrainingEstimate(Printable, frozen=True, kw_only=True):
    """A layout with its predicted time and memory."""

    layout: Layout
    """With every field filled in."""
    settings: TrainingSettings
    step_s: float
    step_range_s: tuple[float, float]
    """Four in five measured runs that were left out of the fit lie within such a range."""
    tokens_per_s: float
    """Over the whole cluster. With `lengths`, padding does not count."""
    mfu: float
    """The arithmetic that the model needs (masked attention and recomputation excluded) over the GPUs' peak."""
    fill: float = 1.0
    """With `lengths`, the share of the rows' room that real tokens take."""
    imbalance: float = 0.0
    """With `lengths`, what waiting for the slowest rank adds, as a share of the time with no waiting."""
    gpus: int
    """How many it uses, which on a mixed cluster need not be all."""
    micro_batches: int
    trainable_parameters: int
    time: StepTime
    memory: tuple[StageMemory, ...]
    """One for each stage."""
    peak_bytes: int
    """What the GPU with least to spare needs, reserve included."""
    capacity_bytes: int
    host_capacity_bytes: int | None = None
    """With `offload`, the RAM that one GPU may use: an equal share of nine tenths of its node's."""
    fits: bool
    """Within the GPU's memory, and with `offload` within that RAM."""
    days: float | None
    """For the token budget, at the goodput. This and the rest are None without a budget."""
    gpu_hours: float | None
    cost: float | None
    """None without a price."""
    energy_j: float | None
    """Of the GPUs alone, at their power limit. None where that is unknown."""

    def __post_init__(self) -> None:
        # Only an edited file can fail these.
        is_filled = None not in (asdict(self.layout) | {"stage_gpus": ()}).values()
        stages = {
            len(self.memory),
            len((self.layout.layer_counts or [()])[0]),
            len(self.layout.stage_gpus or self.memory),
        }
        if not is_filled or len(stages) > 1:
            raise InputError("an estimate needs every field of its layout, and the memory of each stage")
        for name in ("step_s", "tokens_per_s", "fill", "capacity_bytes"):
            if not getattr(self, name) > 0:
                raise InputError(f"{name} must be above zero, not {getattr(self, name)}")

    @property
    def spare(self) -> float:
        """The share of the fullest GPU's memory that is left free."""
        return 1 - self.peak_bytes / self.capacity_bytes

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON values, as a saved plan has them for each candidate."""
        return json_values(self)

    def __repr__(self) -> str:
        return f"<TrainingEstimate {self.layout}: {self.step_s:.3g} s a step, {self._verdict()}>"

    def __str__(self) -> str:
        return paragraphs(self._summary(""))

    def _summary(self, label: str) -> Section:
        """All of it in a few lines of the terminal."""
        layers, (low, high) = self.layout.layer_counts or (), map(format_duration, self.step_range_s)
        is_even, is_full = len({count for row in layers for count in row}) <= 1, (self.fill, self.imbalance) == (1, 0)
        facts = {
            "Layers": "" if is_even else matrix_text(layers),
            "Redone": matrix_text(self.layout.recompute_counts or ()) if self.layout.recomputes_some else "",
            "Step": f"{format_duration(self.step_s)} (likely {low} to {high}), "
            f"{format_count(self.tokens_per_s)} tokens/s, MFU {self.mfu:.1%}",
            "Time": ", ".join(f"{name} {seconds / self.step_s:.1%}" for seconds, name in self._times()),
            "Rows": "" if is_full else f"{self.fill:.2%} full, with {self.imbalance:.2%} imbalance between ranks",
            "Run": self._run(),
            "Memory": f"{self._verdict()}; GiB on each GPU:",
        }
        known = Terms([fact for fact in facts.items() if fact[1]])
        return section("", known, self._memory("", {}, detail=False), lead=f"{label}{self.layout}")

    def _run(self) -> str:
        if self.days is None or self.gpu_hours is None:
            return ""
        cost = "no price given" if self.cost is None else f"cost {self.cost:,.{0 if self.cost >= 100 else 2}f}"
        energy = "" if self.energy_j is None else f", at most {_format_energy(self.energy_j)} in the GPUs"
        return f"{days_text(self.days)}, {format_count(self.gpu_hours)} GPU hours, {cost}{energy}"

    def _likely(self) -> str:
        return between(*map(format_duration, self.step_range_s))

    def _figures(self) -> Figures:
        days, cost, hours = self.days, self.cost, f"{format_count(self.gpu_hours or 0)} GPU hours"
        return {
            "One step": (format_duration(self.step_s), f"likely {self._likely()}"),
            "Tokens a second": (format_count(self.tokens_per_s), "over the whole cluster"),
            "Use of the GPUs": (f"{self.mfu:.1%}", "of their peak arithmetic (MFU)"),
            "Memory": (format_bytes(self.peak_bytes), f"of {format_bytes(self.capacity_bytes)} on the fullest GPU"),
            "Whole run": None if days is None else (days_text(days), hours),
            "Cost": None if cost is None else (money_text(cost), "in the prices' currency"),
        }

    def _layout_explained(self) -> Terms:
        """Each field that the layout's short form has."""
        own = self.layout
        # A GPU's name may hold spaces, and comes last.
        words, _, stage_gpus = f" {own}".partition(" stage_gpus=")
        values = dict(word.split("=") for word in words.split()) | ({"stage_gpus": stage_gpus} if stage_gpus else {})
        rows = [(f"{name} = {value}", _MEANINGS.get(name, "")) for name, value in values.items()]
        if (own.pp or 1) > 1:
            rows.append((f"layer_counts = {_counts(own.layer_counts)}", "Layers on each stage, with / between chunks"))
        if own.recomputes_some:
            rows.append((f"recompute_counts = {_counts(own.recompute_counts)}", "How many of them are recomputed"))
        return Terms(rows)

    def _memory(self, heading: str, capacities: Mapping[str, int], detail: bool) -> Section:
        """`capacities` has the memory of each type of GPU."""
        room = [capacities.get(gpu, self.capacity_bytes) for gpu in self.layout.stage_gpus or [""] * len(self.memory)]
        return memory_section(heading, self.layout, self.memory, room, detail)

    def _times(self) -> list[tuple[float, str]]:
        """The terms of the step that matter, longest first."""
        terms = sorted(((seconds, name) for name, seconds in asdict(self.time).items()), reverse=True)
        return [(seconds, _TIME_LABELS[name]) for seconds, name in terms if seconds / self.step_s >= _LEAST_SHARE]

    def _time_chart(self) -> Section:
        bars = [Bar(name, own, f"{format_duration(own)}, {own / self.step_s:.1%}") for own, name in self._times()]
        small_print = Note(
            "On the busiest stage. The bubble is its wait for other stages. Traffic is tensor (TP), context (CP), "
            "expert (EP), pipeline (PP) or data (DP) parallel, and takes no time of its own where it runs "
            "beside computation."
        )
        return section("Where a step's time goes", Bars(bars), small_print)

    def _verdict(self) -> str:
        sizes = f"{format_bytes(self.peak_bytes)} of {format_bytes(self.capacity_bytes)}"
        if self.host_capacity_bytes is not None:
            host_bytes = max(stage.host_bytes for stage in self.memory)
            sizes += f", and {format_bytes(host_bytes)} of {format_bytes(self.host_capacity_bytes)} of RAM a GPU"
        if not self.fits:
            return f"{sizes}, which does not fit"
        return f"{sizes}, which only just fits" if self.spare < SAFE_MARGIN else sizes


def _format_energy(joules: float) -> str:
    kwh = joules / 3.6e6
    return f"{kwh / 1000:,.1f} MWh" if kwh >= 1000 else f"{kwh:.3g} kWh"


def _counts(counts: SlotCounts | None) -> str:
    text = matrix_text(counts or ())
    return text if len(text) <= _LONGEST_COUNTS else f"{text[:_LONGEST_COUNTS]}... (the saved plan has all)"


def time_ratio(one: TrainingEstimate, other: TrainingEstimate) -> float:
    """How many times as long the first takes for the same real tokens."""
    return (one.step_s / one.fill) / (other.step_s / other.fill)


def speeds_compared(speeds: Mapping[str, float | None], best: TrainingEstimate, detail: bool) -> Bars | Table:
    """Tokens a second under each name, against the best. None is no plan."""
    rows, bars = [], []
    for name, speed in speeds.items():
        figure, share = (f"{speed:,.0f}", f"{speed / best.tokens_per_s:.1%}") if speed else ("no plan", "")
        rows.append([name, figure, share])
        bars.append(
            Bar(name, speed or 0, f"{figure} tokens/s, {share}" if speed else figure, speed != best.tokens_per_s)
        )
    return Bars(bars) if detail else Table(["", "tokens/s", "of the best"], rows)


def times_compared(heading: str, estimates: Mapping[str, TrainingEstimate]) -> Section:
    """The terms of several steps, on one scale."""
    large = {name for each in estimates.values() for _, name in each._times()}
    used = {field: name for field, name in _TIME_LABELS.items() if name in large}
    rows = [
        Stack(label, [getattr(x.time, field) for field in used], format_duration(x.step_s))
        for label, x in estimates.items()
    ]
    cells = [[name, *(format_duration(row.parts[at]) for row in rows)] for at, name in enumerate(used.values())]
    return section(heading, Stacks([*used.values()], rows), Folded("The figures", Table(["", *estimates], cells)))


class Rejection(Record, frozen=True, kw_only=True):
    """The layouts that one rule kept out of a ranking."""

    rule: str
    count: int
    reason: str


class StageBalance(Record, frozen=True, kw_only=True):
    """How well the layers of a plan's best layout are placed."""

    even: TrainingEstimate | None
    """That layout with its layers split evenly. None if the search had no say in where they go."""
    lower_bound_s: float
    """No placement that the search could have chosen makes that layout faster."""
    per_slot_recompute: TrainingEstimate | None
    """A faster layout with a recompute count for each slot, if one was found and the framework cannot state it."""
