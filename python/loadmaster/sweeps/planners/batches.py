"""A point of `pack`, which with `ranks` is also balanced as the sampler's first epoch is."""

from functools import partial
from typing import get_args

from loadmaster import limits
from loadmaster.batches.array_plan import Int32s
from loadmaster.batches.cost_model import CostModel
from loadmaster.batches.epochs import Epochs, EpochSettings
from loadmaster.batches.packing import Effort, Oversize, Rules, pack_checked
from loadmaster.batches.samples import checked_budgets, checked_caps, checked_lengths
from loadmaster.errors import InputError, warn
from loadmaster.files.lengths import load_lengths
from loadmaster.sweeps.columns import Cells
from loadmaster.sweeps.planners.planner import Arguments, Loader, Once, Planner, loading, taken
from loadmaster.units import parse_count
from loadmaster.words import parse_choice

_STEPPING = EpochSettings.__struct_fields__


def _lengths(source: object, column: str | None = None) -> Int32s:
    return checked_lengths(source if column is None else load_lengths(source, column=column))  # type: ignore[arg-type]


def _load_lengths(given: Arguments, once: Once) -> Arguments:
    if "lengths" not in given:
        raise InputError("column names a column of lengths, so it goes with lengths")
    return {"lengths": once(_lengths, given["lengths"], column=given.get("column"))}


def _cost_model(source: object) -> CostModel:
    return source if isinstance(source, CostModel) else CostModel.for_model(source)


def _check_stepping(name: str, value: object) -> None:
    EpochSettings(**{"ranks": 1, name: value})  # type: ignore[arg-type]


def _figures(arguments: Arguments) -> Cells:
    get, lengths = arguments.get, arguments["lengths"]
    rules = Rules.checked(
        arguments["capacity"],
        "capacity",
        max_samples=get("max_samples"),
        multiple=get("multiple", 1),
        oversize=get("oversize", "error"),
        budgets=get("budgets"),
    )
    effort = parse_choice(get("effort", "default"), "effort", get_args(Effort))
    budgets = checked_budgets(rules.budgets, get("footprints"), len(lengths))
    packing = pack_checked(lengths, rules, budgets, effort)
    packed = (packing.num_bins, packing.lower_bound, packing.gap, packing.efficiency, packing.tokens_lost)
    stepping, pricing = taken(arguments, _STEPPING), taken(arguments, ("cost_model", "costs"))
    if "ranks" not in stepping:
        if stepping or pricing:
            warn(f"with no ranks nothing is balanced, so {' and '.join(stepping | pricing)} had no effect")
        return (*packed, None, None, None)
    epoch = Epochs(lengths, packing, budgets, EpochSettings(**stepping), **pricing).plan(0)
    return (*packed, epoch.steps, epoch.imbalance, epoch.baseline_imbalance)


LENGTHS = Loader(("lengths", "column"), _load_lengths)
PLANNER = Planner(
    keys=(*LENGTHS.keys, *Rules.__struct_fields__, "effort", "footprints", *_STEPPING, "cost_model", "costs"),
    required=(("lengths",), ("capacity",)),
    aliases={"seq_len": "capacity", "num_replicas": "ranks", "model": "cost_model"},
    nested=("budgets",),
    loaders=(LENGTHS, loading("cost_model", _cost_model)),
    checks={
        **{name: partial(_check_stepping, name) for name in _STEPPING},
        **{
            name: partial(parse_count, what=name, most=limits.SAMPLE_TOKENS)
            for name in ("capacity", "multiple", "max_samples")
        },
        "oversize": partial(parse_choice, what="oversize", choices=get_args(Oversize)),
        "effort": partial(parse_choice, what="effort", choices=get_args(Effort)),
        "budgets": checked_caps,
    },
    figures=_figures,
)
