"""The parts of a placement: its tiers, devices, speed and settings."""

from collections.abc import Iterator
from typing import Literal, TypeAlias

from loadmaster.record import Record
from loadmaster.words import parse_choice

Bottleneck: TypeAlias = Literal["disk", "memory", "mixed", "compute"]
Policy: TypeAlias = Literal["quality", "balanced", "experimental-fast"]


class Tier(Record, frozen=True, kw_only=True):
    """What VRAM, RAM or the disk holds. Each byte of the checkpoint is among the weights of exactly one tier."""

    available_bytes: int | None
    """What is free before the engine starts. None for a disk of unknown size."""
    budget_bytes: int | None
    """The most that the plan may use. None for the disk."""
    weight_bytes: int
    dense_bytes: int
    """The weights that are no routed expert. On the disk, those that decoding does not use or only looks up."""
    expert_bytes: int
    expert_count: int
    copy_bytes: int = 0
    """Second copies of weights that another tier counts."""
    kv_bytes: int = 0
    runtime_bytes: int = 0
    """The engine's own needs: inside the budget in RAM, and kept free beside it on a GPU."""
    reason: str


class Tiers(Record, frozen=True, kw_only=True):
    """The hot, warm and cold tier, as attributes or by name."""

    vram: Tier
    ram: Tier
    disk: Tier

    def __getitem__(self, name: str) -> Tier:
        return dict(self.items())[parse_choice(name, "a tier's name", self.keys())]

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __len__(self) -> int:
        return len(self.keys())

    def keys(self) -> tuple[str, ...]:
        """The names, fastest first."""
        return self.__struct_fields__

    def values(self) -> tuple[Tier, ...]:
        """The tiers, fastest first."""
        return self.vram, self.ram, self.disk

    def items(self) -> tuple[tuple[str, Tier], ...]:
        """Each name with its tier."""
        return tuple(zip(self.keys(), self.values(), strict=True))


class Device(Record, frozen=True, kw_only=True):
    """One chosen GPU's part of the VRAM tier."""

    index: int
    name: str
    total_bytes: int
    free_bytes: int
    budget_bytes: int
    """What is free less the engine's own needs, within its share of any cap."""
    dense_bytes: int
    expert_bytes: int
    copy_bytes: int
    kv_bytes: int
    runtime_bytes: int
    """Kept free for the engine. 0 on a GPU that holds nothing."""
    layer_count: int
    """How many it runs under llama.cpp, where the head counts as one. 0 under colibri, which splits by tensor."""

    def __str__(self) -> str:
        return f"{self.index}:{self.name}"


class Speed(Record, frozen=True, kw_only=True):
    """Decoding one sequence: tokens a second with their likely range, and where a token's time goes."""

    tokens_per_s: float
    low_tokens_per_s: float
    high_tokens_per_s: float
    disk_s: float
    ram_s: float
    vram_s: float
    compute_s: float
    """The CPU's arithmetic, and a fixed cost for each layer."""

    def _likely(self) -> str:
        return f"{format_speed(self.low_tokens_per_s)} to {format_speed(self.high_tokens_per_s)}"

    def __str__(self) -> str:
        return f"{format_speed(self.tokens_per_s)} tokens/s (likely {self._likely()})"


class Setting(Record, frozen=True):
    """A variable or a flag of the engine, and why it is set."""

    name: str
    value: str | None
    """None for a flag that takes none."""
    reason: str


class Placement(Record, frozen=True, kw_only=True):
    """Where everything goes, and what follows from that. An engine's settings are worked out from it."""

    tiers: Tiers
    devices: tuple[Device, ...]
    layer_experts: tuple[tuple[int, int, int], ...]
    """For each layer, how many of its experts are in VRAM, in RAM and on disk."""
    expert_cache_bytes: int
    """The room for experts in RAM."""
    cache_slots_per_layer: int
    resident_share: float
    """The share of the experts' bytes that is in memory."""
    hit_rate: float
    """The share of a token's experts that are in memory: by the usage profile, or else the resident share."""
    likely_hit_rate: float
    """What the speed assumes. With no profile it is an estimate, of a cache that has learnt the busy experts."""
    speed: Speed
    baseline_tokens_per_s: float | None
    """With the GPUs used the plain way: whole layers for llama.cpp, experts alone for colibri. None if no slower."""
    bottleneck: Bottleneck
    largest_context: int
    """The longest that fits at all, up to the model's own limit."""
    largest_context_as_placed: int
    """The longest that moves no weight, so that only the setting of the context changes."""


def format_speed(tokens_per_s: float) -> str:
    """Two significant digits, which is more than is known."""
    return f"{float(f'{tokens_per_s:.2g}'):,g}"
