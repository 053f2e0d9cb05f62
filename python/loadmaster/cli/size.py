"""`loadmaster size`. It takes every option of the training planner, whatever those are."""

import argparse
import re
from pathlib import Path
from typing import Any

from loadmaster.cli.options import Outcome, given, refuse_input
from loadmaster.cli.settings import SETTINGS
from loadmaster.inputs.lengths import load_lengths
from loadmaster.inputs.writing import check_writable, json_text
from loadmaster.records import limits
from loadmaster.records.errors import InputError
from loadmaster.records.layout import MATRICES, Layout
from loadmaster.records.units import parse_count
from loadmaster.training.planner import PlanOptions
from loadmaster.training.sizing.planner import USUAL_SEARCHES, size_cluster

HELP = "Find how many GPUs of each type meet a deadline or a budget."
MEANT = {"--cluster": "--gpus", "--gpu": "--gpus", "--days": "--deadline", "--price": "--price-per-gpu-hour"}

_REQUIRED = {
    "gpus": "types with their prices for a GPU hour, as H100=2.5,A100=1.4; or a cluster, whose counts are limits",
    "seq_len": "tokens in a row",
    "global_batch": "rows in a step: 1024, a list as 1024,1536, or a range as 1024..2048",
    "tokens": "tokens to train on, such as 2T",
}
_GOAL = {
    "deadline": "such as '14 days' or 36h",
    "budget": "in the currency of the prices, such as 500k",
    "objective": "fewest (the default with a deadline), cheapest, or fastest (the default with only a budget)",
    "max_gpus": "the most of each type (by default, until more GPUs stop paying)",
    "max_searches": f"how many counts and batches of each type may be planned (default {USUAL_SEARCHES})",
}
# A size has one type of GPU, so its stages have no types to pin.
_PLANNING = [
    name for name in ("framework", "top", *PlanOptions.__annotations__) if name not in (*_REQUIRED, "stage_gpus")
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL --gpus TYPES --seq-len N --global-batch N --tokens N --deadline TIME [options]"
    parser.add_argument("model", metavar="MODEL", help="as for loadmaster train")
    for name, text in (_REQUIRED | _GOAL).items():
        parser.add_argument(_flag(name), required=name in _REQUIRED, metavar="X", help=text)
    parser.add_argument("--cautious", action="store_true", help="the slow end of the likely range must do too")
    parser.add_argument("-o", "--output", metavar="FILE", help="also save the sizing as JSON")
    planning = parser.add_argument_group("as for loadmaster train")
    for name in _PLANNING:
        planning.add_argument(_flag(name), metavar="X", help=SETTINGS.get(name))
    planning.add_argument("--column", metavar="X", help="the column or field of --lengths, if that has no usual name")


def run(options: argparse.Namespace) -> Outcome:
    arguments: dict[str, Any] = given(options, [*_REQUIRED, *_GOAL, *_PLANNING])
    if options.output is not None:
        refuse_input(Path(options.output), options.model, *arguments.values())
        check_writable(Path(options.output))
    for name in arguments.keys() & set(Layout.__struct_fields__):
        text = arguments[name]
        arguments[name] = [chunk.split(",") for chunk in text.split("/")] if name in MATRICES else text.split(",")
    arguments["global_batch"] = _batches(options.global_batch)
    if options.lengths is not None:
        arguments["lengths"] = load_lengths(options.lengths, column=options.column)
    elif options.column is not None:
        raise InputError("--column goes with --lengths")
    sizing = size_cluster(options.model, cautious=options.cautious, **arguments)
    if options.output is not None:
        sizing.save(options.output)
    return Outcome(json_text(sizing.to_dict()) if options.json else str(sizing), sizing)


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _batches(text: str) -> range | list[str]:
    if ends := re.fullmatch(r"(.+?)(?:\.\.|(?<=[0-9]) ?-)(.+)", text):
        first, last = (parse_count(end, "global_batch", most=limits.GLOBAL_BATCH) for end in ends.groups())
        if last < first:
            raise InputError(f"global_batch is {text!r}, which runs backwards: write {last}..{first}")
        return range(first, last + 1)
    if re.fullmatch(r"[0-9]{1,2},[0-9]{3}", text):
        first, last = map(int, text.split(","))
        # 1,024 is one batch, and 64,128 two.
        return [text] if text[-3] == "0" or first < 10 else [str(first), str(last)]
    return text.split(",")
