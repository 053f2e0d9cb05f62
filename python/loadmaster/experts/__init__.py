"""The expert in every slot of every GPU, so that the busiest GPU of a served mixture of experts has the least load."""

import json
import os
from pathlib import Path
from typing import Annotated, Any, ClassVar

import numpy as np

from loadmaster import _core, limits
from loadmaster.batches.array_plan import ArrayPlan, Floats, Int32s, numbers_below
from loadmaster.errors import InputError, as_given, named, warn
from loadmaster.files import as_path, file_label
from loadmaster.files.writing import quote, whole_file
from loadmaster.models.expert_loads import LayerTable, load_expert_loads, read_layer_table
from loadmaster.models.layers import MAX_LAYERS
from loadmaster.options import Option, checked, count, number
from loadmaster.registry import Figure, Loader, Measure, SweepPlanner
from loadmaster.results.document import Document, NextStep, Profile, Section, ShellCommand, Table, section
from loadmaster.results.wording import counted


class ExpertPlacement(ArrayPlan, frozen=True, kw_only=True):
    """The expert in each slot. An imbalance is the busiest GPU's load over the mean, less one."""

    _KIND: ClassVar[str] = "experts"

    gpus: int
    nodes: int
    groups: int
    max_away: float
    max_moves: int | None
    imbalance: float
    """The mean over the layers that have load."""
    lower_bound: float
    """No placement under the same rules has a smaller imbalance, however much it moves."""
    baseline_imbalance: float
    """That of a fresh plan by the method of EPLB, vLLM and SGLang."""
    previous_imbalance: float | None
    """That of the running placement, under these loads."""
    baseline_moves: int
    """The slots of the running placement that their plan would change."""
    away: float
    """The share of the load that is served away from its group's node."""
    version: str
    """The loadmaster that made it."""
    layers: Int32s
    """The model's number for the layer in each row."""
    imbalances: Floats
    """That of each row."""
    baseline_imbalances: Floats
    expert_of: Int32s
    """A row for each layer, with the expert in each slot. Slot p is on GPU `p // (slots // gpus)`."""
    previous: Int32s
    """The running `expert_of`. In a fresh plan it is the plan's own."""
    loads: Floats

    @property
    def slots(self) -> int:
        """In a layer, on all GPUs."""
        return int(self.expert_of.shape[1])

    @property
    def copies(self) -> Int32s:
        """A row for each layer, with the number of each expert's replicas."""
        return _copies(self.expert_of, self.loads.shape[1])

    @property
    def moves(self) -> Int32s:
        """For each slot that changes, its row of `expert_of`, the slot and its new expert."""
        is_moved = self.expert_of != self.previous
        return np.column_stack([*np.nonzero(is_moved), self.expert_of[is_moved]]).astype(np.int32)

    def export(self, path: str | os.PathLike[str]) -> str:
        """Writes the file that an engine starts from, `.npz` for vLLM or `.json` for SGLang, and returns its flags."""
        with whole_file(path := as_path(path)) as file:
            if engine_of(path) == "vLLM":
                np.savez(file, phys2log=self.expert_of, layer_ids=self.layers, world_size=self.gpus)
            else:  # SGLang has a row for a dense layer too.
                rows = np.tile(np.arange(self.slots) % self.loads.shape[1], (self.layers.max() + 1, 1))
                rows[self.layers] = self.expert_of
                file.write(json.dumps({"physical_to_logical_map": rows.tolist()}).encode())
        return " ".join(self._flags(path))

    def _flags(self, path: Path) -> list[str]:
        name, spare = str(path.expanduser()), self.slots - self.loads.shape[1]
        if engine_of(path) == "vLLM":
            config = json.dumps({"initial_placement": name})
            return ["--enable-expert-parallel", "--enable-eplb", quote("--eplb-config", config)]
        return [quote("--init-expert-location", name), quote("--ep-num-redundant-experts", spare)]

    def _launch(self) -> Section:
        blocks: list[ShellCommand | str] = []
        for path in map(Path, ("start.npz", "start.json")):
            blocks += [f"Export the plan as {path}, and start {engine_of(path)} with:", ShellCommand(self._flags(path))]
        return section("Launch", *blocks)

    def _is_whole(self) -> bool:
        rows = self.loads.shape[:-1]
        per_row = (self.layers.shape, self.imbalances.shape, self.baseline_imbalances.shape, self.expert_of.shape[:-1])
        if len(rows) != 1 or set(per_row) != {rows} or self.previous.shape != self.expert_of.shape:
            return False
        _check_shape(self.loads.shape, self.slots, self.gpus, self.nodes, self.groups)
        _check_placement(self.expert_of, self.loads.shape[1], "expert_of")
        return numbers_below(self.layers, 2 * MAX_LAYERS)

    def _heading(self) -> str:
        layers, experts = self.loads.shape
        where = f"{counted(self.slots, 'slot')} on {counted(self.gpus, 'GPU')}"
        return f"{counted(layers, 'layer')} of {counted(experts, 'expert')}, in {where}"

    def __repr__(self) -> str:
        return f"<ExpertPlacement {self._heading()}, imbalance {self.imbalance:.2%}>"

    def _view(self, detail: bool) -> Document:
        before, moves, slots = self.previous_imbalance, len(self.moves), self.expert_of.size
        answer = f"The busiest GPU has {self.imbalance:.2%} more load than the mean"
        answer += "." if before is None else f", after {counted(moves, 'move')}."
        plans = [
            ("this plan", self.imbalance, moves),
            ("running now", before, None),
            ("EPLB's method", self.baseline_imbalance, self.baseline_moves),
            ("lower bound", self.lower_bound, None),
        ]
        rows = [
            [name, f"{imbalance:.2%}", "" if before is None or moved is None else f"{moved / slots:.1%}"]
            for name, imbalance, moved in plans
            if imbalance is not None
        ]
        blocks: list[Table | str] = [Table(["", "imbalance", "slots moved"], rows)]
        if self.nodes > 1:
            blocks.append(f"{self.away:.1%} of the load is served away from its group's node.")
        if self.nodes > 1 and not self.max_away and self.lower_bound > 0.05:
            blocks.append(f"Whole groups leave the nodes uneven: {as_given('max_away', 0.1)} may even them out.")
        baseline = ("EPLB's method", 100 * self.baseline_imbalances)
        profile = Profile(100 * self.imbalances, "Row of the loads", "Imbalance, %", "this plan", baseline)
        return Document(
            kind="Expert placement",
            title=self._heading(),
            figures={
                "Imbalance": (f"{self.imbalance:.2%}", f"{self.baseline_imbalance:.2%} by EPLB's method"),
                "Moves": None if before is None else (f"{moves:,}", f"{moves / slots:.1%} of the slots"),
            },
            answer=answer,
            brief=blocks,
            certainty=[f"No placement under the same rules has an imbalance below {self.lower_bound:.2%}."],
            sections=[
                section("Beside other placements", *blocks),
                section("Each layer", profile) if detail else None,
            ],
            assumptions=["An expert's load is split equally over its replicas, and traffic is free."],
            launch=self._launch() if detail else None,
            next_step=NextStep("vLLM's file and flags", ["--export start.npz"], '.export("start.npz")'),
            version=self.version,
        )


def engine_of(path: Path) -> str:
    """The engine that reads a placement from a file of this name."""
    if not (engine := {".npz": "vLLM", ".json": "SGLang"}.get(path.suffix)):
        raise InputError(f"cannot write {file_label(path)}: end its name in .npz for vLLM, or in .json for SGLang")
    return engine


def load_placement(source: object) -> LayerTable:
    """From a plan, its saved file, either engine's file, or a row for each layer."""
    if isinstance(source, ExpertPlacement):
        return LayerTable(source.expert_of, source.layers)
    return read_layer_table(source, named("previous"), ("expert_of", "phys2log", "physical_to_logical_map"))


Slots = Annotated[int, count("slots for experts in a layer, on all GPUs", most=limits.EXPERT_SLOTS)]
Gpus = Annotated[int, count("the GPUs that share the experts", most=limits.EXPERT_SLOTS)]
Nodes = Annotated[int, count("nodes, each the home of equally many groups", most=limits.EXPERT_NODES)]
Groups = Annotated[int, count("groups of neighbouring experts, as in n_group", most=limits.EXPERT_SLOTS)]
MaxAway = Annotated[float, number("the most load served away from its group's node", "SHARE", least=0, most=1)]
MaxMoves = Annotated[
    int | None,
    count("the most slots that may change; by default as few as match EPLB's fresh plan", least=0, most=2**31),
]


@checked()
def place_experts(
    loads: Annotated[Any, Option("tokens routed to each expert: a row for each layer, or a file's path")],
    *,
    gpus: Gpus,
    slots: Slots,
    nodes: Nodes = 1,
    groups: Groups = 1,
    max_away: MaxAway = 0,
    previous: Annotated[
        Any, Option("the running placement: an `expert_of`, a plan or an engine's file", "FILE")
    ] = None,
    max_moves: MaxMoves = None,
    first_layer: Annotated[
        int | None, count("the first row's layer, if the loads do not say", least=0, most=MAX_LAYERS)
    ] = None,
) -> ExpertPlacement:
    """Places experts and their replicas, afresh or with few moves from a running placement.

    In no layer is a fresh plan worse than EPLB's, or a replan worse than `previous`. A fresh plan has no two replicas
    of an expert on a GPU, unless it takes that to match EPLB's.
    """
    table, layers = load_expert_loads(loads)
    if layers is None and first_layer is not None:
        layers = np.arange(len(table)) + first_layer
    _check_shape(table.shape, slots, gpus, nodes, groups)
    if previous is None and max_moves is not None:
        raise InputError(f"{named('max_moves')} counts changes to a running placement: give {named('previous')} too")
    running = (
        np.empty(0, np.int32) if previous is None else _running(previous, layers, (len(table), slots), table.shape[1])
    )
    shape = {"experts": table.shape[1], "slots": slots, "gpus": gpus, "nodes": nodes, "groups": groups}
    options: dict[str, Any] = {"max_away": max_away, "max_moves": max_moves}
    found = _core.place_experts(table.ravel(), running.ravel(), json.dumps(options | {"shape": shape}).encode())
    found["expert_of"] = found["expert_of"].reshape(-1, slots)
    if found["away"] > max_away + 1e-9:
        warn(
            f"{named('previous')} serves more load away from home than {as_given('max_away', max_away)}, and "
            f"the replan still serves {found['away']:.2%}: a fresh plan would keep to the limit"
        )
    layers = np.arange(len(table)) if layers is None else layers
    inputs = {"loads": table, "layers": layers.astype(np.int32), "gpus": gpus, "nodes": nodes, "groups": groups}
    running = running if running.size else found["expert_of"]
    return ExpertPlacement(**found, **inputs, **options, previous=running, version=_core.__version__)


def _check_shape(shape: tuple[int, ...], slots: int, gpus: int, nodes: int, groups: int) -> None:
    layers, experts = shape
    if slots < experts:
        raise InputError(f"{as_given('slots', slots)} is too few: each of the {experts:,} experts needs one")
    if layers * slots > limits.EXPERT_TABLE:
        raise InputError(f"{layers:,} layers of {slots:,} slots are more than {limits.EXPERT_TABLE:,} in all")
    for part, size, total, whole in (
        ("gpus", gpus, slots, as_given("slots", slots)),
        ("nodes", nodes, gpus, as_given("gpus", gpus)),
        ("groups", groups, experts, f"the {counted(experts, 'expert')}"),
        ("nodes", nodes, groups, as_given("groups", groups)),
    ):
        if not size or total % size:
            raise InputError(f"{as_given(part, size)} does not divide {whole}: each must get equally many")


def _running(previous: object, layers: Int32s | None, shape: tuple[int, int], experts: int) -> Int32s:
    (rows, numbers), what = load_placement(previous), named("previous")
    # SGLang's file does not number its rows, since it has one for each dense layer too.
    if layers is not None and (numbers is not None or len(rows) > layers.max()):
        row_of = {layer: row for row, layer in enumerate(range(len(rows)) if numbers is None else numbers.tolist())}
        if missing := set(layers.tolist()) - row_of.keys():
            raise InputError(f"{what} has no layer {min(missing)}, which the loads have")
        rows = rows[[row_of[layer] for layer in layers.tolist()]]
    if rows.shape != shape:
        raise InputError(f"{what} must have the shape {shape}, for the layers and the slots, not {rows.shape}")
    _check_placement(rows, experts, what)
    return np.array(rows, np.int32)


def _check_placement(rows: Any, experts: int, what: str) -> None:
    if (wrong := (rows >= experts) | (rows % 1 != 0)).any():
        row, slot = np.argwhere(wrong)[0]
        raise InputError(f"{what}[{row}][{slot}] must be an expert from 0 to {experts - 1}, not {rows[row, slot]:g}")
    if not (copies := _copies(rows.astype(np.int32), experts)).all():
        row, expert = np.argwhere(copies == 0)[0]
        raise InputError(f"{what}[{row}] has no slot for expert {expert}: every expert needs one")


def _copies(expert_of: Int32s, experts: int) -> Int32s:
    return np.array([np.bincount(row, minlength=experts) for row in expert_of], np.int32)


def _moved(plan: ExpertPlacement) -> float | None:
    return None if plan.previous_imbalance is None else len(plan.moves) / plan.expert_of.size


_IMBALANCE = Measure(("imbalance",), "imbalance", "{:.2%}".format, unit="%", scale=0.01)

SWEEP = SweepPlanner(
    plan=lambda arguments: place_experts(**arguments),
    figures=(
        Figure("imbalance", is_headline=True, is_share=True),
        Figure("lower_bound", is_headline=True, is_share=True),
        Figure("baseline_imbalance", is_headline=True, is_share=True),
        Figure("away", is_headline=True, is_share=True),
        Figure("moved", get=_moved, is_headline=True, is_share=True),
        Figure("spare_slots", int, lambda plan: plan.slots - plan.loads.shape[1]),
    ),
    trades=[
        (_IMBALANCE, _IMBALANCE._replace(columns=("moved",), name="share of slots moved")),
        (_IMBALANCE, Measure(("spare_slots",), "number of spare slots", "{:,.0f}".format)),
    ],
    loaders=(Loader.of("loads", load_expert_loads), Loader.of("previous", load_placement)),
    subjects=("loads",),
    builtin_names=tuple,
)
