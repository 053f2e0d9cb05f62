"""A sweep's point of `context_groups`; and of `pack`, which with `ranks` is balanced as the sampler's first epoch."""

from collections.abc import Callable
from typing import Any, NamedTuple

from loadmaster.batches.array_plan import Int32s
from loadmaster.batches.chat import load_tokenizer
from loadmaster.batches.context_groups import context_groups
from loadmaster.batches.cost_model import CostModel
from loadmaster.batches.epochs import EpochPlan, Epochs, EpochSettings
from loadmaster.batches.packing import Packing, pack
from loadmaster.batches.samples import checked_budgets, checked_lengths, load_lengths
from loadmaster.errors import InputError, warn
from loadmaster.models import Model
from loadmaster.options import as_is
from loadmaster.registry import Arguments, Figure, Loader, Measure, Once, SweepPlanner, taken

_STEPPING = EpochSettings.__struct_fields__
_READING = ("column", "tokenizer", "sample")


class _Point(NamedTuple):
    packing: Packing
    epoch: EpochPlan | None = None


def _lengths(source: Any, **reading: Any) -> Int32s:
    is_asked = any(value is not None for value in reading.values())
    return checked_lengths(load_lengths(source, **reading) if is_asked else source)


def _load_lengths(given: Arguments, once: Once) -> Arguments:
    if "lengths" not in given:
        raise InputError(f"{next(iter(given))} says how a file of lengths is read, so it goes with lengths")
    tokenizer = once(load_tokenizer, given["tokenizer"]) if "tokenizer" in given else None
    reading = {"column": given.get("column"), "tokenizer": tokenizer, "sample": given.get("sample")}
    return {"lengths": once(_lengths, given["lengths"], **reading)}


def _cost_model(source: object) -> CostModel:
    return source if isinstance(source, CostModel) else CostModel.for_model(source)


def _check_stepping(value: object, name: str) -> None:
    EpochSettings(**{"ranks": 1, name: value})  # type: ignore[arg-type]


def _plan(arguments: Arguments) -> _Point:
    stepping, costs = taken(arguments, *_STEPPING), taken(arguments, "cost_model", "costs")
    packing, lengths = pack(**arguments), arguments["lengths"]
    if "ranks" not in stepping:
        if stepping or costs:
            warn(f"with no ranks nothing is balanced, so {' and '.join(stepping | costs)} had no effect")
        return _Point(packing)
    budgets = checked_budgets(packing.budgets, arguments.get("footprints"), len(lengths))
    return _Point(packing, Epochs(lengths, packing, budgets, EpochSettings(**stepping), **costs).plan(0))


def _of_epoch(name: str) -> Callable[[_Point], object]:
    return lambda point: None if point.epoch is None else getattr(point.epoch, name)


_FILL = Measure(("efficiency",), "fill of the rows", "{:.2%}".format, -1, "%", 0.01)

LENGTHS = Loader(("lengths", *_READING), _load_lengths)
SWEEP = SweepPlanner(
    plan=_plan,
    figures=(
        Figure("packing.num_bins", int, is_headline=True),
        Figure("packing.lower_bound", int, is_headline=True),
        Figure("packing.gap"),
        Figure("packing.efficiency", is_headline=True, is_share=True),
        Figure("packing.tokens_lost", int),
        Figure("steps", int, _of_epoch("steps"), is_headline=True),
        Figure("imbalance", get=_of_epoch("imbalance"), is_headline=True, is_share=True),
        Figure("baseline_imbalance", get=_of_epoch("baseline_imbalance"), is_headline=True, is_share=True),
    ),
    trades=[
        (_FILL, Measure(("imbalance",), "waiting", "{:.2%}".format, unit="%", scale=0.01)),
        (_FILL, Measure(("num_bins",), "number of rows", "{:,.0f}".format)),
    ],
    loaders=(LENGTHS, Loader.of("cost_model", _cost_model)),
    subjects=("lengths", "model"),
    builtin_names=Model.builtin_names,
    keys=dict.fromkeys((*_READING, "cost_model", "costs"), as_is) | dict.fromkeys(_STEPPING, _check_stepping),
    aliases={"seq_len": "capacity", "num_replicas": "ranks", "model": "cost_model"},
    nested=("budgets",),
    gap_of="in their number of rows",
)
CONTEXT_GROUPS = SweepPlanner(
    plan=lambda arguments: context_groups(**arguments),
    figures=(
        Figure("makespan", is_headline=True),
        Figure("lower_bound"),
        Figure("gap", is_headline=True, is_share=True),
        Figure("baseline_makespan", is_headline=True),
        Figure("micro_batches", int, lambda plan: plan.count, is_headline=True),
    ),
    trades=[
        (
            Measure(("makespan",), "step", "{:.4g}".format),
            Measure(("micro_batches",), "micro-batches", "{:,.0f}".format),
        )
    ],
    loaders=SWEEP.loaders,
    subjects=("lengths", "cost_model"),
    builtin_names=Model.builtin_names,
    keys=dict.fromkeys(_READING, as_is),
    aliases={"model": "cost_model"},
    gap_of="in the time of their step",
)
