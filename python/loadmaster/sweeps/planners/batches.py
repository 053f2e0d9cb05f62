"""A point of `pack`, which with `ranks` is also balanced as the sampler's first epoch is."""

from loadmaster.batches.array_plan import Int32s
from loadmaster.batches.cost_model import CostModel
from loadmaster.batches.epochs import Epochs, EpochSettings
from loadmaster.batches.packing import pack
from loadmaster.batches.samples import checked_budgets, checked_lengths
from loadmaster.errors import InputError, warn
from loadmaster.files.lengths import load_lengths
from loadmaster.sweeps.columns import Cells
from loadmaster.sweeps.planners.planner import Arguments, Loader, Once, Planner, loading, taken

_STEPPING = EpochSettings.__struct_fields__


def _lengths(source: object, column: str | None = None) -> Int32s:
    return checked_lengths(source if column is None else load_lengths(source, column=column))  # type: ignore[arg-type]


def _load_lengths(given: Arguments, once: Once) -> Arguments:
    if "lengths" not in given:
        raise InputError("column names a column of lengths, so it goes with lengths")
    return {"lengths": once(_lengths, given["lengths"], column=given.get("column"))}


def _cost_model(source: object) -> CostModel:
    return source if isinstance(source, CostModel) else CostModel.for_model(source)


def _check_stepping(value: object, name: str) -> None:
    EpochSettings(**{"ranks": 1, name: value})  # type: ignore[arg-type]


def _figures(arguments: Arguments) -> Cells:
    stepping, pricing = taken(arguments, _STEPPING), taken(arguments, ("cost_model", "costs"))
    packing, lengths = pack(**arguments), arguments["lengths"]
    packed = (packing.num_bins, packing.lower_bound, packing.gap, packing.efficiency, packing.tokens_lost)
    if "ranks" not in stepping:
        if stepping or pricing:
            warn(f"with no ranks nothing is balanced, so {' and '.join(stepping | pricing)} had no effect")
        return (*packed, None, None, None)
    budgets = checked_budgets(packing.budgets, arguments.get("footprints"), len(lengths))
    epoch = Epochs(lengths, packing, budgets, EpochSettings(**stepping), **pricing).plan(0)
    return (*packed, epoch.steps, epoch.imbalance, epoch.baseline_imbalance)


LENGTHS = Loader(("lengths", "column"), _load_lengths)
PLANNER = Planner(
    function=pack,
    other_keys=("column", *_STEPPING, "cost_model", "costs"),
    required=(("lengths",), ("capacity",)),
    aliases={"seq_len": "capacity", "num_replicas": "ranks", "model": "cost_model"},
    nested=("budgets",),
    loaders=(LENGTHS, loading("cost_model", _cost_model)),
    checks=dict.fromkeys(_STEPPING, _check_stepping),
    figures=_figures,
)
