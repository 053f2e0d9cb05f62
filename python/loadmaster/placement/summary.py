"""A placement as text."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from loadmaster.files.shell import quote
from loadmaster.hardware.machine import machine_in_words
from loadmaster.placement.engines import ENGINES
from loadmaster.placement.parts import Device, Tier, format_speed
from loadmaster.results.text import headed, table
from loadmaster.units import GIB, format_bytes, masked

if TYPE_CHECKING:
    from loadmaster.placement.plan import PlacementPlan

_LIMITS = {
    "disk": "reading experts from disk",
    "memory": "memory bandwidth",
    "compute": "compute",
    "mixed": "a mix, with no one part taking half",
}
_LONGEST_ALIGNED = 32


def sections(plan: "PlacementPlan") -> Iterator[str]:
    """Its paragraphs."""
    checkpoint = plan.checkpoint
    kind = " ".join(filter(None, (checkpoint.quantization, checkpoint.file_format)))
    size = format_bytes(checkpoint.model_bytes)
    yield (
        f"{masked(checkpoint.name)} ({masked(kind)}, {size}) on {machine_in_words(plan.machine)}\n"
        f"{plan.engine}, context {plan.context:,}, KV cache {plan.kv_type}, policy {plan.policy}, "
        f"quality-preserving {'yes' if plan.quality_preserving else 'no'}"
    )
    yield _sizes(plan)
    yield table([*_figures(plan)], left=(0, 1))
    yield table(
        [(name, tier.reason) for name, tier in zip(("VRAM", "RAM", "Disk"), plan.tiers.values(), strict=True)],
        left=(0, 1),
    )
    yield from headed("Settings (auto-tune)", [*_settings(plan), *plan.hints])
    yield from headed("Warnings", plan.warnings)
    yield from headed("Assumed", plan.assumptions)


def gib(size: int | None) -> str:
    """A cell of a table in GiB, which is blank for nothing."""
    return f"{size / GIB:,.1f}" if size else ""


def _sizes(plan: "PlacementPlan") -> str:
    def row(label: str, held: Tier | Device, free_bytes: int | None) -> list[str]:
        parts = [held.dense_bytes, held.expert_bytes, held.copy_bytes, held.kv_bytes, held.runtime_bytes]
        return [label, *map(gib, parts), gib(sum(parts)) or "0.0", gib(free_bytes)]

    ram, disk = plan.tiers.ram, plan.tiers.disk
    rows = [
        ["GiB", "dense", "experts", "copies", "KV", "runtime", "total", "available"],
        *(row(f"VRAM {gpu}", gpu, gpu.free_bytes) for gpu in plan.devices),
        row("RAM", ram, ram.available_bytes),
        row("Disk", disk, disk.available_bytes),
    ]
    sizes = table(rows, left=(0,))
    if plan.tiers.vram.weight_bytes and any(gpu.unified for gpu in plan.machine.gpus):
        return f"{sizes}\nThe GPU's memory is a part of the RAM: both totals come out of the RAM that is available."
    return sizes


def _figures(plan: "PlacementPlan") -> Iterator[tuple[str, str]]:
    speed = plan.speed
    yield "Speed", f"{speed}, limited by {_LIMITS[plan.bottleneck]}"
    if plan.baseline_tokens_per_s:
        yield "Baseline", f"{format_speed(plan.baseline_tokens_per_s)} tokens/s {ENGINES[plan.engine].baseline}"
    parts = {"disk": speed.disk_s, "RAM": speed.ram_s, "VRAM": speed.vram_s, "compute": speed.compute_s}
    longest_first = sorted(parts.items(), key=lambda part: -part[1])
    yield "Time", ", ".join(f"{name} {time_s * speed.tokens_per_s:.0%}" for name, time_s in longest_first if time_s)
    if plan.checkpoint.expert_count:
        yield "Experts", _experts(plan)
    longest = f"up to {plan.largest_context_as_placed:,} as placed"
    if plan.largest_context > plan.largest_context_as_placed:
        longest += f", and {plan.largest_context:,} if planned anew"
    yield "Context", longest


def _experts(plan: "PlacementPlan") -> str:
    if not plan.tiers.disk.expert_count:
        return "all in memory, hit rate 100%"
    # Never 100%, since some are not.
    resident, hit, likely = (f"{min(x, 0.99):.0%}" for x in (plan.resident_share, plan.hit_rate, plan.likely_hit_rate))
    rate = f"{hit} by the profile" if plan.usage else f"{hit} if all are used alike, and an estimated {likely}"
    return f"{resident} in memory, with {plan.cache_slots_per_layer} slots a layer in RAM; hit rate {rate}"


def _settings(plan: "PlacementPlan") -> Iterator[str]:
    joint = " " if plan.command else "="
    words = [one.name if one.value is None else f"{one.name}{joint}{masked(quote(one.value))}" for one in plan.settings]
    width = max((len(word) for word in words if len(word) <= _LONGEST_ALIGNED), default=0)
    return (f"{word:{width}}  {setting.reason}" for word, setting in zip(words, plan.settings, strict=True))
