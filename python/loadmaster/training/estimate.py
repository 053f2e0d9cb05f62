"""What one training layout costs."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

from msgspec.structs import asdict, replace

from loadmaster.errors import InputError
from loadmaster.options import arguments_of
from loadmaster.record import Record, json_values
from loadmaster.results.document import (
    Bar,
    Bars,
    Figures,
    Folded,
    Note,
    Section,
    Stack,
    Stacks,
    Table,
    Terms,
    left_out,
    section,
    spaced,
)
from loadmaster.results.text import Printable, paragraphs
from loadmaster.results.wording import between, capital, days_text, money_text
from loadmaster.training.layout import Layout
from loadmaster.training.runtime import TrainingSettings
from loadmaster.units import GIB, format_bytes, format_count, format_duration

_MOST_STAGE_ROWS, _MOST_STAGE_BARS = 8, 16
_PARTS = ("weights", "gradients", "optimizer", "activations", "logits", "workspace", "reserve")


class StageMemory(Record, frozen=True, kw_only=True):
    """The memory of one GPU of a pipeline stage, at its peak."""

    weights_bytes: int
    gradients_bytes: int
    optimizer_bytes: int
    activations_bytes: int
    """Kept for the micro-batches in flight."""
    logits_bytes: int
    workspace_bytes: int
    """Gathered weights, gradients on their way, and the layer whose backward pass is running."""
    reserve_bytes: int
    """The CUDA context, communication buffers, fragmentation, and what generating takes."""
    total_bytes: int
    host_bytes: int = 0
    """What this GPU offloads to its host's memory. It is no part of the total."""


def memory_section(
    heading: str, layout: Layout, memory: Sequence[StageMemory], capacities: Sequence[int], detail: bool
) -> Section:
    """Each run of equal stages against its GPU's capacity. Of a long pipeline, a selection with the fullest."""

    def size(stage: StageMemory, name: str) -> str:
        held = getattr(stage, f"{name}_bytes")
        return format_bytes(held) if detail else f"{held / GIB:.1f}"

    gpus, layers = layout.stage_gpus or (), map(sum, zip(*(layout.layer_counts or ()), strict=True))
    terms = [*_PARTS, "total", *(["host"] if any(stage.host_bytes for stage in memory) else [])]
    cells = [
        [*gpus[at : at + 1], str(count), *(size(stage, name) for name in terms)]
        for at, (count, stage) in enumerate(zip(layers, memory, strict=True))
    ]
    runs = [list(stages) for _, stages in groupby(range(len(cells)), key=cells.__getitem__)]
    fullest = min(runs, key=lambda run: capacities[run[0]] - memory[run[0]].total_bytes)
    ends = runs if len(runs) <= _MOST_STAGE_ROWS else [*runs[:2], *runs[-2:]]
    shown = [fullest, *(spaced(runs, _MOST_STAGE_BARS) if detail else ends)]
    rows: list[list[str]] = []
    bars = []
    for run in runs:
        stage, capacity = memory[run[0]], capacities[run[0]]
        if run in shown:
            word, numbers = ("Stages", f"{run[0]}-{run[-1]}") if len(run) > 1 else ("Stage", str(run[0]))
            rows.append([numbers, *cells[run[0]]])
            over = ": too much" if stage.total_bytes > capacity else ""
            text = f"{format_bytes(stage.total_bytes)} of {format_bytes(capacity)}{over}"
            label = ", ".join([f"{word} {numbers}", *gpus[run[0] : run[0] + 1]])
            bars.append(Stack(label, [getattr(stage, f"{name}_bytes") for name in _PARTS], text, capacity))
        elif rows[-1][0] != "...":
            rows.append(["..."] * (1 + len(cells[0])))
    is_alone = (layout.dp, layout.tp, layout.pp, layout.cp) == (1, 1, 1, 1)
    header, holder = ["stage", *(["GPU"] if gpus else []), "layers", *terms], "one GPU of each stage"
    if is_alone:
        header, rows, holder = terms, [rows[0][-len(terms) :]], "the GPU"
        bars = [replace(bars[0], label="GPU")]
    elif not detail:  # A column for each stage is narrower than one for each part.
        header, *rows = map(list, zip(header, *rows, strict=True))
    return section(
        heading,
        Note(f"What {holder} holds at its peak. The reserve is for CUDA, communication and fragmentation."),
        Stacks(_PARTS, bars, "the GPU's capacity") if detail else None,
        left_out(sum(len(run) for run in runs if run in shown), len(memory), "stages, with the fullest,"),
        Folded("The figures", Table(header, rows, left=() if detail or is_alone else [0])),
    )


SAFE_MARGIN = 0.05
"""A layout that leaves a smaller share of a GPU's memory free only just fits."""

_LEAST_SHARE = 0.0005
"""A smaller one would print as nothing."""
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
    "generation_s": "generation",
    "imbalance_s": "waiting for the slowest rank",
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
    """With `lengths`, waiting for the rank with the costliest sequences."""
    generation_s: float = 0.0
    """Under `grpo`, writing the completions."""


class TrainingEstimate(Printable, frozen=True, kw_only=True):
    """A layout with its predicted time and memory."""

    layout: Layout
    """With every field filled in."""
    settings: TrainingSettings
    step_s: float
    step_range_s: tuple[float, float]
    """Four in five measured runs that were left out of the fit lie within such a range."""
    tokens_per_s: float
    """The throughput of the whole cluster. With `lengths`, padding does not count."""
    mfu: float
    """The arithmetic that the model needs (masked attention and recomputation excluded) over the GPUs' peak."""
    fill: float = 1.0
    """With `lengths`, the share of the sequences' room that real tokens take."""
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
    peak_range_bytes: tuple[int, int] | None = None
    """As `step_range_s`. None in a plan that was saved without one."""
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
        return paragraphs(self._summary("Layout"))

    def _summary(self, label: str) -> Section:
        """All of it in a few lines of the terminal."""
        is_full = (self.fill, self.imbalance) == (1, 0)
        waiting = f", with {self.imbalance:.2%} imbalance between ranks" if self.gpus > 1 else ""
        facts = {
            "Step": f"{format_duration(self.step_s)} (likely {self._likely()}), "
            f"{format_count(self.tokens_per_s)} tokens/s, MFU {self.mfu:.1%}",
            "Time": ", ".join(f"{name} {seconds / self.step_s:.1%}" for seconds, name in self._times()),
            "Sequences" if self.settings.packing is False else "Packing": ""
            if is_full
            else f"{self.fill:.2%} full{waiting}",
            "Run": self._run(),
            "Memory": f"{self._verdict()}; GiB on each GPU:",
        }
        known = Terms([fact for fact in facts.items() if fact[1]])
        return section(label, str(self.layout), layers_table(self.layout), known, self._memory("", {}, detail=False))

    def _run(self) -> str:
        if self.days is None or self.gpu_hours is None:
            return ""
        cost = "no price given" if self.cost is None else f"cost {self.cost:,.{0 if self.cost >= 100 else 2}f}"
        energy = "" if self.energy_j is None else f", at most {_format_energy(self.energy_j)} in the GPUs"
        return f"{days_text(self.days)}, {format_count(self.gpu_hours)} GPU hours, {cost}{energy}"

    def _likely(self) -> str:
        return between(*map(format_duration, self.step_range_s))

    def _error(self) -> str:
        """Of its time and of its memory."""
        line = "Four in five measured runs take a time within the likely range"
        if not (self.peak_range_bytes and self.peak_bytes):
            return f"{line}."
        low, high = (end / self.peak_bytes for end in self.peak_range_bytes)
        return f"{line}, and {low:.2f} to {high:.2f} times the estimated memory."

    def _figures(self) -> Figures:
        days, cost, hours = self.days, self.cost, f"{format_count(self.gpu_hours or 0)} GPU hours"
        return {
            "One step": (format_duration(self.step_s), f"likely {self._likely()}"),
            "Tokens a second": (
                format_count(self.tokens_per_s),
                f"at {self.mfu:.1%} of the GPUs' peak arithmetic (MFU)",
            ),
            "Memory": (
                format_bytes(self.peak_bytes),
                f"of {format_bytes(self.capacity_bytes)}" + " on the fullest GPU" * (self.gpus > 1),
            ),
            "Whole run": None if days is None else (days_text(days), hours),
            "Cost": None if cost is None else (money_text(cost), "in the prices' currency"),
        }

    def _layout_explained(self) -> Terms:
        """Each field that the layout's short form has."""
        values = self.layout._notable()
        meanings = {name: field.option.help for name, field in arguments_of(Layout).items() if field.option}
        return Terms([(f"{name} = {value}", capital(meanings[name])) for name, value in values.items()])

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
        return section("Where a step's time goes", Bars(bars), small_print if self.gpus > 1 else None)

    @property
    def _starves_vllm(self) -> bool:
        has_ram = all(stage.host_bytes <= (self.host_capacity_bytes or 0) for stage in self.memory)
        return self.settings.method == "grpo" and self.spare >= 0 and has_ram and not self.fits

    def _verdict(self) -> str:
        sizes = f"{format_bytes(self.peak_bytes)} of {format_bytes(self.capacity_bytes)}"
        if self.host_capacity_bytes is not None:
            host_bytes = max(stage.host_bytes for stage in self.memory)
            sizes += f", and {format_bytes(host_bytes)} of {format_bytes(self.host_capacity_bytes)} of RAM a GPU"
        if self._starves_vllm:
            return f"{sizes}, but vLLM's share has no room for its weights and one sequence"
        if not self.fits:
            return f"{sizes}, which does not fit"
        return f"{sizes}, which only just fits" if self.spare < SAFE_MARGIN else sizes


def _format_energy(joules: float) -> str:
    kwh = joules / 3.6e6
    return f"{kwh / 1000:,.1f} MWh" if kwh >= 1000 else f"{kwh:.3g} kWh"


def layers_table(layout: Layout) -> Table | None:
    """A row for each run of equal stages, unless every virtual stage is alike or there is only one."""
    layers, recomputed = layout.layer_counts or (), layout.recompute_counts if layout.recomputes_some else None
    if len({count for row in layers for count in row}) <= 1 and not (recomputed and (layout.pp or 1) > 1):
        return None
    columns = [[" + ".join(map(str, stage)) for stage in zip(*own, strict=True)] for own in (layers, recomputed) if own]
    rows = []
    for cells, run in groupby(enumerate(zip(*columns, strict=True)), key=itemgetter(1)):
        first, *rest = (at for at, _ in run)
        rows.append([f"{first}-{rest[-1]}" if rest else str(first), *cells])
    header = ["stage", "layers in each chunk" if len(layers) > 1 else "layers", "of which recomputed"]
    return Table(header[: len(rows[0])], rows, left=range(3))


def time_ratio(one: TrainingEstimate, other: TrainingEstimate) -> float:
    """How many times as long the first takes for the same real tokens."""
    return other.tokens_per_s / one.tokens_per_s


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
    """A faster layout with a recompute count for each virtual stage, which the framework cannot state."""
