"""The planners by their import paths, so that a command, a sweep or a saved file loads only its own.

A new planner takes one entry in `PLANNERS`, and a `SweepPlanner` beside its function.
"""

import contextlib
import functools
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from loadmaster.errors import LoadmasterError
from loadmaster.options import Argument, Reader, arguments_of

Arguments: TypeAlias = dict[str, Any]
Once: TypeAlias = Callable[..., Any]
"""`once(load, source, **options)` gives what `load` does, but reads each source only once, and from beside the spec."""


class Figure(NamedTuple):
    """A column of a sweep's table."""

    path: str
    """The attribute of a point's result, such as `metrics.cost`. Its last part names the column."""
    kind: type = float
    get: Callable[[Any], Any] | None = None
    """For a figure that is no attribute."""
    is_headline: bool = False
    """Whether the terminal shows it."""
    is_share: bool = False
    launches: str = ""
    """For the column from which a row is launched: how."""

    @property
    def name(self) -> str:
        return self.path.rpartition(".")[2]


class Measure(NamedTuple):
    """The sum of some columns, by which a sweep's page compares points."""

    columns: tuple[str, ...]
    name: str
    words: Callable[[float], str]
    sign: int = 1
    """1 if lower is better, and -1 if higher is."""
    unit: str = ""
    scale: float = 1
    """The columns' value for one `unit`."""


class Loader(NamedTuple):
    """Reads some arguments before any point is planned. It is called for each combination of their values."""

    keys: tuple[str, ...]
    load: Callable[[Arguments, Once], Arguments]
    """From those of them that were given, to the arguments that take their place. None of these names a file."""
    takes_entries: bool = True
    """Whether it is also given the keys such as `machine.ram`. If not, they are put in at each point."""

    @classmethod
    def of(cls, key: str, load: Callable[[Any], object], *, takes_entries: bool = True) -> "Loader":
        """That of one argument that needs no other."""
        return cls((key,), lambda given, once: {key: once(load, given[key])}, takes_entries)

    def reads(self, key: str) -> bool:
        """Whether a key of the spec is its own."""
        return (key.partition(".")[0] if self.takes_entries else key) in self.keys


class SweepPlanner(NamedTuple):
    """What a sweep needs to know of a planner, beyond its function's signature."""

    plan: Callable[[Arguments], Any]
    """Plans one point. It may change its argument."""
    figures: Sequence[Figure]
    trades: Sequence[tuple[Measure, Measure]]
    """A page draws the frontier of the first pair that the table has figures for."""
    loaders: Sequence[Loader]
    subjects: Sequence[str]
    """Points that differ in one of these keys do different work, so each value gets a frontier of its own."""
    builtin_names: Callable[[], Sequence[str]]
    """Of its inputs, which no file beside the spec can hide."""
    keys: Mapping[str, Reader] = {}
    """Those that the function does not have, or does not read as a spec gives them."""
    aliases: Mapping[str, str] = {}
    nested: Sequence[str] = ()
    """The mappings whose entries can be given one by one, as in `limits.ttff`."""
    stand_ins: Mapping[str, Sequence[str]] = {}
    """For a required argument, the keys that together may take its place."""
    required: Mapping[str, str] = {}
    """Arguments that only a sweep requires, each with the way to get one."""
    implied: Callable[[Arguments], Mapping[str, str]] | None = None
    """What a point takes from its inputs, that its row should state beside the fixed arguments."""
    likely: tuple[str, str, str, str] | None = None
    """What is predicted, in a word, and its column with those of the ends of its likely range."""
    gap_of: str = ""
    """In words, what the column `gap` is of."""
    late: tuple[frozenset[str], Callable[[Arguments, Any], Any]] | None = None
    """Arguments that have no say in the search, and a function from all arguments and its result to the point's."""


@dataclass(frozen=True)
class Planner:
    """Each path is a module, a colon and a name."""

    function_path: str
    sweep_path: str
    formats: Mapping[str, str]
    """The public class of each kind of `loadmaster.<kind>/N` that it saves."""

    @functools.cached_property
    def arguments(self) -> Mapping[str, Argument]:
        return arguments_of(pkgutil.resolve_name(self.function_path))

    @functools.cached_property
    def sweep(self) -> SweepPlanner:
        found: SweepPlanner = pkgutil.resolve_name(self.sweep_path)
        return found


PLANNERS = {
    "training": Planner(
        "loadmaster:plan_training",
        "loadmaster.training.sweep:SWEEP",
        {
            "training": "TrainingPlan",
            "improvement": "TrainingImprovement",
            "cluster_sizing": "ClusterSizing",
            "predictions": "Predictions",
        },
    ),
    "batches": Planner(
        "loadmaster:pack",
        "loadmaster.batches.sweep:SWEEP",
        {
            "packing": "Packing",
            "balance": "Balance",
            "batches": "BatchPlan",
            "micro_batches": "MicroBatches",
            "epoch": "EpochPlan",
        },
    ),
    "context_groups": Planner(
        "loadmaster:context_groups", "loadmaster.batches.sweep:CONTEXT_GROUPS", {"context_groups": "ContextGroups"}
    ),
    "experts": Planner("loadmaster:place_experts", "loadmaster.experts:SWEEP", {"experts": "ExpertPlacement"}),
    "inference": Planner(
        "loadmaster:plan_inference",
        "loadmaster.inference.planner:SWEEP",
        {"inference": "InferencePlan", "inference_estimate": "InferenceEstimate"},
    ),
    "serving": Planner(
        "loadmaster:plan_serving",
        "loadmaster.serving.sweep:SWEEP",
        {"serving": "ServingPlan", "serving_frontier": "ServingFrontier", "serving_capacity": "ServingCapacity"},
    ),
    "placement": Planner(
        "loadmaster:plan_placement",
        "loadmaster.placement.sweep:SWEEP",
        {"placement": "PlacementPlan", "quantizations": "QuantizationTable"},
    ),
}


def launch_figure() -> Figure:
    """The column with each plan's export, which is empty where there is none."""

    def get(plan: Any) -> str | None:
        with contextlib.suppress(LoadmasterError):
            return str(plan.export()).replace(" \\\n  ", " ").strip()
        return None

    return Figure("launch", str, get, launches="Run this in a shell.")


def taken(arguments: Arguments, *keys: str) -> Arguments:
    """Removes those of `keys` that are there, and returns them."""
    return {key: arguments.pop(key) for key in keys if key in arguments}
