"""What one training layout costs."""

from typing import Any

from msgspec.structs import asdict

from loadmaster.errors import InputError
from loadmaster.record import Record, json_values
from loadmaster.results.text import Printable
from loadmaster.training.layout import Layout, matrix_text
from loadmaster.training.memory import StageMemory, memory_table
from loadmaster.training.runtime import TrainingSettings
from loadmaster.units import format_bytes, format_count, format_duration

SAFE_MARGIN = 0.05
"""A layout that leaves a smaller share of a GPU's memory free only just fits."""

_TIME_LABELS = {
    "launch_s": "kernel launches",
    "tp_s": "TP traffic",
    "cp_s": "CP traffic",
    "ep_s": "EP traffic",
    "pp_s": "PP traffic",
    "dp_s": "DP traffic",
    "bubble_s": "pipeline bubble",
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
        low, high = map(format_duration, self.step_range_s)
        lines = [
            str(self.layout),
            *self._placement(),
            f"  Step    {format_duration(self.step_s)} (likely {low} to {high}), "
            f"{format_count(self.tokens_per_s)} tokens/s, MFU {self.mfu:.1%}",
            f"  Time    {self._time_shares()}",
        ]
        if (self.fill, self.imbalance) != (1, 0):
            lines.append(f"  Rows    {self.fill:.2%} full, with {self.imbalance:.2%} imbalance between ranks")
        if self.days is not None and self.gpu_hours is not None:
            figures = [format_duration(self.days * 86_400), f"{format_count(self.gpu_hours)} GPU hours"]
            figures.append(
                "no price given" if self.cost is None else f"cost {self.cost:,.{0 if self.cost >= 100 else 2}f}"
            )
            if self.energy_j is not None:
                figures.append(f"at most {_format_energy(self.energy_j)} in the GPUs")
            lines.append(f"  Run     {', '.join(figures)}")
        return "\n".join(
            [
                *lines,
                f"  Memory  {self._verdict()}; GiB on each GPU:",
                memory_table(self.layout, self.memory, self.layout.stage_gpus or ()),
            ]
        )

    def _placement(self) -> list[str]:
        """The matrices, where the layout's one line does not imply them."""
        layers, recomputed = self.layout.layer_counts or (), self.layout.recompute_counts or ()
        lines = []
        if len({count for row in layers for count in row}) > 1:
            lines.append(f"  Layers  {matrix_text(layers)}")
        if self.layout.recomputes_some:
            lines.append(f"  Redone  {matrix_text(recomputed)}")
        return lines

    def _verdict(self) -> str:
        sizes = f"{format_bytes(self.peak_bytes)} of {format_bytes(self.capacity_bytes)}"
        if self.host_capacity_bytes is not None:
            host_bytes = max(stage.host_bytes for stage in self.memory)
            sizes += f", and {format_bytes(host_bytes)} of {format_bytes(self.host_capacity_bytes)} of RAM a GPU"
        if not self.fits:
            return f"{sizes}, which does not fit"
        return f"{sizes}, which only just fits" if self.spare < SAFE_MARGIN else sizes

    def _time_shares(self) -> str:
        shares = sorted(((seconds / self.step_s, name) for name, seconds in asdict(self.time).items()), reverse=True)
        named = ((share, _TIME_LABELS.get(name, name.removesuffix("_s"))) for share, name in shares)
        return ", ".join(f"{name} {share:.1%}" for share, name in named if share >= 0.0005)


def _format_energy(joules: float) -> str:
    kwh = joules / 3.6e6
    return f"{kwh / 1000:,.1f} MWh" if kwh >= 1000 else f"{kwh:.3g} kWh"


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
