"""The pages of a placement, and of a table of quantizations."""

from collections import Counter
from collections.abc import Sequence
from itertools import groupby

from loadmaster.hardware.machine import Machine, machine_in_words
from loadmaster.placement.engines import ENGINES
from loadmaster.placement.parts import Device, Speed, Tier, format_speed
from loadmaster.placement.plan import PlacementPlan
from loadmaster.placement.quantizations import QuantizationFit, QuantizationTable
from loadmaster.placement.summary import gib
from loadmaster.reports.drawing.bars import Bar, Stack, bars, stacks
from loadmaster.reports.drawing.markup import Content, Html
from loadmaster.reports.drawing.page import Figures, Page, bullets, folded, listing, note, section, table, terms
from loadmaster.units import format_bytes, format_duration

_TIERS = ("VRAM", "RAM", "Disk")
_PARTS = ("dense weights", "experts", "second copies", "KV cache", "runtime")
_RUNS = {"vram": "all in VRAM", "ram": "in memory", "disk": "partly from disk"}
_ESTIMATE = "Speeds are predicted by a model that was fitted to published runs, and were not measured on this machine."


def placement_page(plan: PlacementPlan) -> Page:
    """What each tier holds, how fast that is, and how to run it."""
    checkpoint, speed = plan.checkpoint, plan.speed
    places = zip(("in VRAM", "in RAM", "on disk"), plan.tiers.values(), strict=True)
    where = ", ".join(f"{format_bytes(tier.weight_bytes)} {place}" for place, tier in places if tier.weight_bytes)
    settings = [(f"{each.name} {each.value or ''}", each.reason) for each in plan.settings]
    hit_rate = min(plan.likely_hit_rate, 0.99 if plan.tiers.disk.expert_count else 1)
    return Page(
        kind="Placement",
        title=f"{checkpoint.name} on {_hardware(plan.machine, [gpu.name for gpu in plan.devices])}",
        answer=f"It runs under {plan.engine} at about {format_speed(speed.tokens_per_s)} tokens a second. "
        f"The weights go: {where}.",
        figures={
            "Tokens a second": (format_speed(speed.tokens_per_s), f"likely {_likely(speed)}"),
            "Weights": (format_bytes(checkpoint.model_bytes), f"{checkpoint.quantization} {checkpoint.file_format}"),
            "Context": (f"{plan.context:,}", f"up to {plan.largest_context_as_placed:,} as placed"),
            "Hit rate": (f"{hit_rate:.0%}", "of a token's experts are in memory") if checkpoint.expert_count else None,
        },
        certainty=[f"{_ESTIMATE} This one is likely to be {_likely(speed)} tokens a second."],
        warnings=plan.warnings,
        evidence=[
            _tiers(plan),
            _experts(plan) if checkpoint.expert_count else None,
            _speed(plan),
            section(
                f"Settings for {plan.engine}",
                listing(plan.export()),
                bullets(plan.hints),
                folded("Why each is set", terms(settings)),
            ),
        ],
        assumptions=[
            f"The KV cache is {plan.kv_type}. The policy is {plan.policy}, which "
            f"{'keeps' if plan.quality_preserving else 'does not keep'} the checkpoint's quantization and routing.",
            *plan.assumptions,
        ],
        version=plan.version,
    )


def quantizations_page(compared: QuantizationTable) -> Page:
    """Which quantizations fit, and how fast each is."""
    best, rows = compared.largest_in_memory, compared.rows
    running = [(row, row.speed) for row in rows if row.speed]
    figures: Figures = {"Can run": (f"{len(running)} of {len(rows)}", "quantizations")}
    if best and best.speed:
        figures["Largest in memory"] = best.quantization, format_bytes(best.model_bytes)
        figures["Tokens a second"] = format_speed(best.speed.tokens_per_s), f"likely {_likely(best.speed)}"
    sizes = [
        Stack(row.quantization, [row.vram_bytes, row.ram_bytes, row.disk_bytes], format_bytes(row.model_bytes))
        for row, _ in running
    ]
    speeds = [
        Bar(
            row.quantization,
            own.tokens_per_s,
            _likely(own),
            row is not best,
            (own.low_tokens_per_s, own.high_tokens_per_s),
        )
        for row, own in running
    ]
    header = ["", "Size", "Runs", "Tokens/s", "Context up to"]
    gpus = [gpu.name for gpu in compared.machine.gpus if gpu.index in compared.gpus]
    return Page(
        kind="Quantizations",
        title=f"{compared.model.name} on {_hardware(compared.machine, gpus)}",
        answer=f"{best.quantization} is the largest quantization that runs without reading from disk."
        if best
        else "No quantization fits in this machine's memory.",
        figures=figures,
        certainty=[f"{_ESTIMATE} Each is given as its likely range.", "Nothing here measures the quality of answers."],
        warnings=compared.warnings,
        evidence=[
            section(
                "What fits", table(header, [*map(_fit, rows)], text=(0, 2), chosen=rows.index(best) if best else None)
            ),
            [section("Where the weights go", stacks(_TIERS, sizes)), section("Tokens a second", bars(speeds))]
            if running
            else None,
        ],
        assumptions=[
            f"{compared.engine} runs it, with a context of {compared.context:,}. The KV cache is {compared.kv_type}.",
            *compared.assumptions,
        ],
        version=compared.version,
    )


def _hardware(machine: Machine, gpus: Sequence[str]) -> str:
    counted = (f"{count} {name}" if count > 1 else name for name, count in Counter(gpus).items())
    return ", ".join([*counted, machine_in_words(machine)])


def _likely(speed: Speed) -> str:
    return f"{format_speed(speed.low_tokens_per_s)} to {format_speed(speed.high_tokens_per_s)}"


def _fit(row: QuantizationFit) -> list[str]:
    size = [row.quantization, format_bytes(row.model_bytes)]
    if row.slowest_tier and row.speed:
        return [*size, _RUNS[row.slowest_tier], _likely(row.speed), f"{row.largest_context:,}"]
    return [*size, f"no: {format_bytes(row.overshoot_bytes)} short", "", ""]


def _tiers(plan: PlacementPlan) -> Html:
    def stack(label: str, held: Tier | Device, free_bytes: int | None) -> Stack:
        parts = (held.dense_bytes, held.expert_bytes, held.copy_bytes, held.kv_bytes, held.runtime_bytes)
        among = f" of {format_bytes(free_bytes)}" if free_bytes else ""
        return Stack(label, parts, format_bytes(sum(parts)) + among, free_bytes)

    ram, disk = plan.tiers.ram, plan.tiers.disk
    rows = [stack(f"GPU {gpu.index}, {gpu.name}", gpu, gpu.free_bytes) for gpu in plan.devices]
    rows += [stack("RAM", ram, ram.available_bytes), stack("Disk", disk, disk.available_bytes)]
    cells = [[row.label, *(gib(int(part)) for part in row.parts)] for row in rows]
    is_unified = plan.tiers.vram.weight_bytes and any(gpu.unified for gpu in plan.machine.gpus)
    return section(
        "The tiers",
        stacks(_PARTS, rows, limit="what is available", own_scales=True),
        note("Each bar has its own scale."),
        note("The GPU has no memory of its own, so its bar comes out of the RAM too.") if is_unified else None,
        bullets(f"{name}: {tier.reason}" for name, tier in zip(_TIERS, plan.tiers.values(), strict=True)),
        folded("The figures", table(["GiB", *_PARTS], cells)),
    )


def _experts(plan: PlacementPlan) -> Html:
    rows = []
    for counts, run in groupby(range(len(plan.layer_experts)), key=plan.layer_experts.__getitem__):
        first, *rest = run
        text = ", ".join(f"{count:,} {tier}" for tier, count in zip(_TIERS, counts, strict=True) if count)
        rows += [Stack(f"Layers {first}-{rest[-1]}" if rest else f"Layer {first}", counts, text)] * any(counts)
    return section("Where each layer's experts are", stacks(_TIERS, rows))


def _speed(plan: PlacementPlan) -> Content:
    speed, plain = plan.speed, plan.baseline_tokens_per_s
    parts = {"Reading the disk": speed.disk_s, "Reading RAM": speed.ram_s, "Reading VRAM": speed.vram_s}
    rows = [
        Bar(name, seconds, f"{format_duration(seconds)}, {seconds * speed.tokens_per_s:.0%}")
        for name, seconds in sorted((parts | {"Computing": speed.compute_s}).items(), key=lambda part: -part[1])
        if seconds
    ]
    baseline = plain and f"It would make {format_speed(plain)} tokens a second {ENGINES[plan.engine].baseline}."
    return section("Where a token's time goes", bars(rows), baseline or None)
