"""A workflow as its author describes it, with its base and its profiles read in. Each field is a key of the file."""

from collections.abc import Iterator
from typing import Any

from loadmaster.record import Record
from loadmaster.serving.workflow.formulas import Formula

PRICING = "pricing"
OUTPUT_KEYS = ("playback_s", "frames", "first_chunk_frames")
FIXED_KEYS = ("time_s", "first_s", "price")
ROW_NAMES = {
    "unit_s": ("latency_s", "devices"),
    "first_s": ("latency_s", "devices", "unit_s", "setup_s"),
    "weight_s": ("latency_s", "devices", "unit_s", "setup_s", "first_s", "fused_latency_s"),
}
"""The keys of a stage that are worked out for each row of its profile, and what each may use besides parameters."""


class Measurement(Record, frozen=True, kw_only=True, omit_defaults=True):
    """A row of the profiles."""

    stage: str
    gpu: str
    devices: int
    latency_s: float
    first_latency_s: float | None = None
    power_w: float | None = None
    first_power_w: float | None = None
    note: str | None = None


class Step(Record, frozen=True, kw_only=True, omit_defaults=True):
    """A stage. It uses no GPU if it has a `time_s`."""

    name: str
    units: Formula | None = None
    split: bool | None = None
    max_replicas: Formula | None = None
    unit_s: Formula | None = None
    first_s: Formula | None = None
    weight_s: Formula | None = None
    naive: dict[str, Any] = {}  # noqa: RUF012 (msgspec copies an empty default)
    time_s: Formula | None = None
    price: Formula | None = None

    @property
    def uses_gpus(self) -> bool:
        return self.time_s is None


class Choice(Record, frozen=True, kw_only=True, omit_defaults=True):
    """What one choice of a variant changes."""

    set: dict[str, Formula] = {}  # noqa: RUF012
    drop: list[str] = []  # noqa: RUF012
    multiply: dict[str, Formula] = {}  # noqa: RUF012
    fuse: dict[str, str] = {}  # noqa: RUF012


class Variant(Record, frozen=True, kw_only=True):
    choices: dict[str, Choice]
    default: str
    searchable: bool


class Description(Record, frozen=True, kw_only=True):
    """A setting is kept by changing the parameter or the default that it names, so this is all the state there is."""

    name: str
    parameters: dict[str, Formula]
    playback_s: Formula | None
    frames: Formula | None
    first_chunk_frames: Formula | None
    overlap: bool
    pricing: str | None
    gpus: dict[str, dict[str, Any]]
    stages: tuple[Step, ...]
    variants: dict[str, Variant]
    profiles: tuple[Measurement, ...]

    @property
    def choices(self) -> dict[str, tuple[str, ...]]:
        """The choices of each variant, with the price lists as one more."""
        choices = {name: tuple(variant.choices) for name, variant in self.variants.items()}
        return choices | ({PRICING: lists} if (lists := price_lists(self.gpus)) else {})

    @property
    def chosen(self) -> dict[str, str]:
        chosen = {name: variant.default for name, variant in self.variants.items()}
        return chosen | ({PRICING: self.pricing} if self.pricing else {})

    def formulas(self) -> Iterator[tuple[str, Formula, tuple[str, ...]]]:
        """Each formula that is not a parameter's: where it is, its text, and the names of a row that it may use."""
        for key in OUTPUT_KEYS:
            if (formula := getattr(self, key)) is not None:
                yield key, formula, ()
        for step in self.stages:
            for key in ("units", "max_replicas", *ROW_NAMES, "time_s", "price"):
                if (formula := getattr(step, key)) is not None:
                    yield f"stage {step.name!r}: {key}", formula, ROW_NAMES.get(key, ()) if step.uses_gpus else ()
            for key, formula in step.naive.items():
                if key != "grow" and formula is not None:
                    yield f"stage {step.name!r}: naive {key}", formula, ()
        for name, variant in self.variants.items():
            for label, choice in variant.choices.items():
                for verb, changes in (("set", choice.set), ("multiply", choice.multiply)):
                    for target, formula in changes.items():
                        yield f"variant {name!r}: choice {label!r}: {verb} {target}", formula, ()


def price_lists(gpus: dict[str, dict[str, Any]]) -> tuple[str, ...]:
    prices = (offer.get("price_per_hour") for offer in gpus.values())
    return next((tuple(price) for price in prices if isinstance(price, dict)), ())
