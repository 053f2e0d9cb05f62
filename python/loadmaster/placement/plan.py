"""The planner's results: a checkpoint's place on a machine with its engine's settings, and a table of quantizations."""

from collections.abc import Callable, Mapping
from itertools import groupby
from typing import Any, ClassVar, Literal

from loadmaster.errors import InputError
from loadmaster.files.writing import quote
from loadmaster.hardware.machine import Machine, machine_in_words
from loadmaster.models import Model
from loadmaster.models.checkpoint import Checkpoint
from loadmaster.models.expert_loads import Usage
from loadmaster.placement.colibri import Colibri
from loadmaster.placement.engine import (
    Bottleneck,
    Device,
    Engine,
    Placement,
    Policy,
    Setting,
    Speed,
    Tier,
    default_line,
    format_speed,
)
from loadmaster.placement.llama_cpp import LlamaCpp
from loadmaster.record import Record
from loadmaster.results.document import (
    EXPORT,
    Bar,
    Bars,
    Bullets,
    Document,
    Figures,
    Folded,
    NextStep,
    Note,
    Section,
    ShellCommand,
    Stack,
    Stacks,
    Table,
    Terms,
    launch_of,
    section,
)
from loadmaster.results.result import SavedResult
from loadmaster.results.wording import gib
from loadmaster.units import format_bytes, format_duration, masked, shown
from loadmaster.words import parse_flag

ENGINES: dict[str, Engine] = {engine.name: engine for engine in (Colibri(), LlamaCpp())}

UNMEASURED = "No measured run covers"
"""An assumption that starts so is shown as a warning."""

_TIERS = ("VRAM", "RAM", "Disk")
_PREDICTED = "Speeds are predicted from published runs, not measured on this machine."
_PARTS = ("dense weights", "experts", "second copies", "KV cache", "runtime")
_LIMITS = {
    "disk": "reading experts from disk",
    "memory": "memory bandwidth",
    "compute": "compute",
    "mixed": "a mix, with no one part taking half",
}
_FITS = {"vram": "in VRAM", "ram": "in memory", "disk": "from disk"}


class PlacementPlan(Placement, SavedResult, frozen=True, kw_only=True):
    """Which weights live in VRAM, in RAM and on disk, how fast that decodes, and how to tell the engine."""

    _KIND: ClassVar[str] = "placement"
    _DESCRIPTIONS: ClassVar[Mapping[str, Callable[[Any], object]]] = {
        "machine": Machine.from_dict,
        "checkpoint": Checkpoint.from_dict,
    }

    engine: str
    policy: Policy
    quality_preserving: bool
    """Whether the policy keeps the checkpoint's quantization and routing."""
    context: int
    kv_type: str
    ram_cap_bytes: int | None
    vram_cap_bytes: int | None

    settings: tuple[Setting, ...]
    hints: tuple[str, ...]
    """What is worth trying, but is never set."""
    warnings: tuple[str, ...]
    assumptions: tuple[str, ...]
    version: str
    """The loadmaster that made it."""
    usage: Usage | None
    """For each layer, the share of each expert."""
    machine: Any
    """A `Machine`."""
    checkpoint: Any
    """A `Checkpoint`."""

    def __post_init__(self) -> None:
        if self.engine not in ENGINES:
            raise InputError(f"a placement's engine must be {' or '.join(ENGINES)}, not {shown(self.engine)}")
        # An export is run by a shell, so a plan from someone else must not be able to set just anything.
        engine = ENGINES[self.engine]
        for name, value in ((setting.name, setting.value) for setting in self.settings):
            if name not in engine.setting_names:
                raise InputError(f"a placement for {self.engine} has no setting {shown(name)}")
            # One value too many or too few, and the engine would take a later value for a flag.
            if (value is None) != (name in engine.switches) or "\0" in (value or ""):
                right = "no value" if name in engine.switches else "a value that a shell can pass on"
                raise InputError(f"the setting {name} takes {right}, not {shown(value)}")

    @property
    def command(self) -> tuple[str, ...]:
        """`llama-server` and its arguments, for `subprocess`. Empty for colibri, which has `environment` alone."""
        return ENGINES[self.engine].command(self.settings)

    def environment(self, user_env: Mapping[str, str] | None = None, *, cuda: bool = True) -> dict[str, str]:
        """A new mapping of `user_env` and the plan's variables. One that the user has set always wins.

        `cuda=False` is for a colibri that was built without GPU support.
        """
        user = {} if user_env is None else user_env
        if not isinstance(user, Mapping) or not all(isinstance(text, str) for pair in user.items() for text in pair):
            raise InputError(f"user_env must be a mapping of text to text, such as os.environ, not {shown(user)}")
        ours = ENGINES[self.engine].variables(self.settings, user, cuda=parse_flag(cuda, "cuda"))
        return self._device_variables() | ours | dict(user)

    def export(self) -> str:
        """Text for `eval` in a POSIX shell: it sets what `environment` would, and then runs `command`, if any."""
        lines = [default_line(name, value) for name, value in self._device_variables().items()]
        return "\n".join([*lines, *ENGINES[self.engine].export(self.settings)]) + "\n"

    def _device_variables(self) -> dict[str, str]:
        return dict(self.machine.environment) if self.tiers.vram.weight_bytes else {}

    def __repr__(self) -> str:
        return f"<PlacementPlan {masked(self.checkpoint.name)} for {self.engine}: {self.speed}, {self.bottleneck}>"

    def _view(self, detail: bool) -> Document:
        checkpoint, speed = self.checkpoint, self.speed
        stored = f"{checkpoint.quantization} {checkpoint.file_format}".strip()
        size = format_bytes(checkpoint.model_bytes)
        places = zip(("in VRAM", "in RAM", "on disk"), self.tiers.values(), strict=True)
        where = ", ".join(f"{format_bytes(tier.weight_bytes)} {place}" for place, tier in places if tier.weight_bytes)
        hit_rate = f"{min(self.likely_hit_rate, 0.99 if self.tiers.disk.expert_count else 1):.0%}"
        reasons = [(name, tier.reason) for name, tier in zip(_TIERS, self.tiers.values(), strict=True)]
        settings, devices = (
            self._settings(),
            [f"{name}={quote(text)}" for name, text in self._device_variables().items()],
        )
        lossy = (
            ""
            if self.quality_preserving
            else f"Policy {self.policy} is not quality-preserving: it changes quantization or routing."
        )
        return Document(
            kind="Placement",
            title=f"{checkpoint.name} ({stored}, {size}) on {machine_in_words(self.machine)}",
            subtitle="".join(f"{gpu}, " for gpu in self.devices)
            + f"{self.engine}, context {self.context:,}, KV cache {self.kv_type}",
            answer=f"It runs under {self.engine} at about {format_speed(speed.tokens_per_s)} tokens a second. "
            f"The weights go: {where}.",
            figures={
                "Tokens a second": (
                    format_speed(speed.tokens_per_s),
                    f"likely {speed._likely()}; limited by {_LIMITS[self.bottleneck]}",
                ),
                "Weights": (size, stored),
                "Context": (f"{self.context:,}", f"up to {self.largest_context_as_placed:,} as placed"),
                "Hit rate": (hit_rate, "of a token's experts are in memory") if checkpoint.expert_count else None,
            },
            brief=[ShellCommand([*devices, *self.command[:1], *settings])],
            certainty=[_PREDICTED],
            sections=[
                self._tiers(detail),
                self._speed(detail),
                section("Why each tier holds what it does", Table((), reasons, left=(0, 1))),
                self._layers() if detail and checkpoint.expert_count else None,
                section(
                    f"Settings for {self.engine} (auto-tune)",
                    f"Policy {self.policy}, quality-preserving {'yes' if self.quality_preserving else 'no'}.",
                    Terms([*settings.items()]),
                    Bullets(self.hints) if self.hints else None,
                ),
            ],
            warnings=[*self.warnings, *(line for line in self.assumptions if line.startswith(UNMEASURED)), lossy],
            assumptions=self.assumptions,
            launch=launch_of(self.export, "For a shell.") if detail else None,
            next_step=EXPORT,
            version=self.version,
        )

    def _tiers(self, detail: bool) -> Section:
        ram, disk = self.tiers.ram, self.tiers.disk
        holders: list[tuple[str, Tier | Device, int | None]] = [(f"VRAM {x}", x, x.free_bytes) for x in self.devices]
        rows, stacks = [], []
        for label, held, free in [*holders, ("RAM", ram, ram.available_bytes), ("Disk", disk, disk.available_bytes)]:
            parts = (held.dense_bytes, held.expert_bytes, held.copy_bytes, held.kv_bytes, held.runtime_bytes)
            rows.append([label, *map(gib, parts), gib(sum(parts)) or "0.0", gib(free)])
            among = f" of {format_bytes(free)}" if free else ""
            stacks.append(Stack(label, parts, format_bytes(sum(parts)) + among, free))
        header = ["GiB", "dense", "experts", "copies", "KV", "runtime", "total", "available"]
        shared = "The GPU's memory is a part of the RAM: both totals come out of the RAM that is available."
        is_unified = self.tiers.vram.weight_bytes and any(gpu.unified for gpu in self.machine.gpus)
        return section(
            "The tiers",
            Stacks(_PARTS, stacks, "what is available", own_scales=True) if detail else None,
            Note("Each bar has its own scale."),
            Folded("The figures", Table(header, rows)),
            shared if is_unified else None,
        )

    def _speed(self, detail: bool) -> Section:
        speed, plain = self.speed, self.baseline_tokens_per_s
        parts = {"disk": speed.disk_s, "RAM": speed.ram_s, "VRAM": speed.vram_s, "compute": speed.compute_s}
        longest_first = sorted(parts.items(), key=lambda part: -part[1])
        times = [(name, time_s, f"{time_s * speed.tokens_per_s:.0%}") for name, time_s in longest_first if time_s]
        longest = f"up to {self.largest_context_as_placed:,} as placed"
        if self.largest_context > self.largest_context_as_placed:
            longest += f", and {self.largest_context:,} if planned anew"
        facts = {
            "Speed": f"{speed}, limited by {_LIMITS[self.bottleneck]}",
            "Baseline": f"{format_speed(plain)} tokens/s {ENGINES[self.engine].baseline}" if plain else "",
            "Time": "" if detail else ", ".join(f"{name} {share}" for name, _, share in times),
            "Experts": self._experts() if self.checkpoint.expert_count else "",
            "Context": longest,
        }
        bars = (Bar(name, time_s, f"{format_duration(time_s)}, {share}") for name, time_s, share in times)
        return section(
            "Where a token's time goes",
            Bars([*bars]) if detail else None,
            Table((), [fact for fact in facts.items() if fact[1]], left=(0, 1)),
        )

    def _experts(self) -> str:
        if not self.tiers.disk.expert_count:
            return "all in memory, hit rate 100%"
        # Never 100%, since some are not.
        shares = (self.resident_share, self.hit_rate, self.likely_hit_rate)
        resident, hit, likely = (f"{min(share, 0.99):.0%}" for share in shares)
        rate = f"{hit} by the profile" if self.usage else f"{hit} if all are used alike, and an estimated {likely}"
        return f"{resident} in memory, with {self.cache_slots_per_layer} slots a layer in RAM; hit rate {rate}"

    def _layers(self) -> Section:
        rows = []
        for counts, (first, *rest) in groupby(range(len(self.layer_experts)), key=self.layer_experts.__getitem__):
            if text := ", ".join(f"{count:,} {tier}" for tier, count in zip(_TIERS, counts, strict=True) if count):
                rows.append(Stack(f"Layers {first}-{rest[-1]}" if rest else f"Layer {first}", counts, text))
        return section("Where each layer's experts are", Stacks(_TIERS, rows))

    def _settings(self) -> dict[str, str]:
        """Each as it is typed, with its reason."""
        joint = " " if self.command else "="
        return {x.name if x.value is None else f"{x.name}{joint}{quote(x.value)}": x.reason for x in self.settings}


class QuantizationFit(Record, frozen=True, kw_only=True):
    """One quantization on the machine. If it cannot run, it has only its size and `overshoot_bytes`."""

    quantization: str
    model_bytes: int
    slowest_tier: Literal["vram", "ram", "disk"] | None
    """Of those that a token reads weights from."""
    vram_bytes: int = 0
    ram_bytes: int = 0
    disk_bytes: int = 0
    speed: Speed | None = None
    bottleneck: Bottleneck | None = None
    largest_context: int = 0
    overshoot_bytes: int = 0


class QuantizationTable(SavedResult, frozen=True, kw_only=True):
    """The common quantizations of a model, from the largest to the smallest."""

    _KIND: ClassVar[str] = "quantizations"
    _DESCRIPTIONS: ClassVar[Mapping[str, Callable[[Any], object]]] = {
        "machine": Machine.from_dict,
        "model": Model.from_dict,
    }

    engine: str
    context: int
    kv_type: str
    gpus: tuple[int, ...]
    ram_cap_bytes: int | None
    vram_cap_bytes: int | None
    rows: tuple[QuantizationFit, ...]
    warnings: tuple[str, ...]
    assumptions: tuple[str, ...]
    version: str
    """The loadmaster that made it."""
    machine: Any
    """A `Machine`."""
    model: Any
    """A `Model`."""

    @property
    def largest_in_memory(self) -> QuantizationFit | None:
        """The largest that reads nothing from disk."""
        return next((row for row in self.rows if row.slowest_tier in ("vram", "ram")), None)

    def __repr__(self) -> str:
        running = sum(row.slowest_tier is not None for row in self.rows)
        return f"<QuantizationTable {masked(self.model.name)}: {running} of {len(self.rows)} run>"

    def _view(self, detail: bool) -> Document:
        best, running = self.largest_in_memory, [(row, row.speed) for row in self.rows if row.speed]
        gpus = "".join(f", {gpu}" for gpu in self.machine.gpus if gpu.index in self.gpus)
        figures: Figures = {"Can run": (f"{len(running)} of {len(self.rows)}", "quantizations")}
        if best and best.speed:
            figures["Largest in memory"] = best.quantization, format_bytes(best.model_bytes)
            figures["Tokens a second"] = format_speed(best.speed.tokens_per_s), f"likely {best.speed._likely()}"
        header = ["", "GiB", "in VRAM", "in RAM", "on disk", "runs", "tokens/s", "context up to"]
        fits = Table(
            header, [*map(_cells, self.rows)], (0, 5), self.rows.index(best) if best else None, ["context up to"]
        )
        verdict = f"{best.quantization} is the largest that fits in memory." if best else "None fits in memory."
        sections = [section("What fits", fits)]
        name = best.quantization if best else running[-1][0].quantization if running else ""
        planned = f"plan_placement(..., quantization={name!r})"
        if detail and running:
            sizes, speeds = [], []
            for row, speed in running:
                parts = (row.vram_bytes, row.ram_bytes, row.disk_bytes)
                span = (speed.low_tokens_per_s, speed.high_tokens_per_s)
                sizes.append(Stack(row.quantization, parts, format_bytes(row.model_bytes)))
                speeds.append(Bar(row.quantization, speed.tokens_per_s, speed._likely(), row is not best, span))
            sections.append(section("Where the weights go", Stacks(_TIERS, sizes)))
            sections.append(section("Tokens a second", Bars(speeds)))
        return Document(
            kind="Quantizations",
            title=f"{self.model.name} on {machine_in_words(self.machine)}{gpus}",
            subtitle=f"{self.engine}, context {self.context:,}",
            answer=verdict,
            figures=figures,
            brief=[fits],
            certainty=[
                _PREDICTED,
                "Nothing here measures the quality of answers.",
            ],
            sections=sections,
            warnings=self.warnings,
            assumptions=[f"The KV cache is {self.kv_type}.", *self.assumptions],
            next_step=NextStep(f"the settings of {name}", [f"--quantization {quote(name)}"], planned) if name else None,
            version=self.version,
        )


def _cells(row: QuantizationFit) -> list[str]:
    sizes = [row.quantization, *map(gib, (row.model_bytes, row.vram_bytes, row.ram_bytes, row.disk_bytes))]
    if row.slowest_tier is None or row.speed is None:
        return [*sizes, f"no: {format_bytes(row.overshoot_bytes)} short", "", ""]
    return [*sizes, _FITS[row.slowest_tier], row.speed._likely(), f"{row.largest_context:,}"]
