"""The parts of a resolved workflow: all that the serving planner sees."""

from typing import Literal

from loadmaster.record import Record

Grow = Literal["devices", "replicas"]


class Config(Record, frozen=True, kw_only=True):
    """One way to run a replica of a stage: on `devices` GPUs of one type."""

    gpu: str
    devices: int
    unit_s: tuple[float, ...]
    """Seconds for one unit of each part of the stage."""
    setup_s: float
    """Paid once, before the first part."""
    first_s: float
    """Seconds to the stage's first output."""
    weight_s: float
    """Its inverse is a replica's capacity when work is shared."""
    power_w: float | None
    """What the whole replica draws while busy."""
    first_power_w: float | None
    """What it draws until its first output, if that differs."""
    note: str | None
    """A caveat about the figures, such as `extrapolated`."""


class NaiveShare(Record, frozen=True, kw_only=True):
    """What the naive baseline gives a stage."""

    weight: int
    grow: Grow
    start: int
    one_server: int
    """Its replicas in a fleet of exactly one server."""
    replica_cap: int | None


class Stage(Record, frozen=True, kw_only=True):
    """A model that runs on GPUs. It has a part for its own work, and one for each stage that is fused into it."""

    name: str
    split: bool
    """False if it runs as exactly one replica."""
    max_replicas: int
    """The most replicas of any one config."""
    units: tuple[int, ...]
    configs: tuple[Config, ...]
    naive: NaiveShare
    idle_counts: bool = True
    """False leaves its idle time out of the energy. Like the next, it exists only to match StreamWise's figures."""
    power_per_group: bool = False
    """True counts the busy power of one replica for each group."""


class FixedStage(Record, frozen=True, kw_only=True):
    """A step that uses none of the fleet, such as a call to a hosted service."""

    name: str
    time_s: float
    first_s: float
    price: float
    """For one request."""


class GpuOffer(Record, frozen=True, kw_only=True):
    """A type of GPU as it is rented."""

    name: str
    price_per_hour: float | None
    """For one GPU."""
    server_size: int
    idle_w: float
