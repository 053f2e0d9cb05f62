"""`loadmaster size`."""

import argparse
import re

from loadmaster.cli import training_flags
from loadmaster.cli.options import Outcome, given
from loadmaster.cli.training_flags import Flags, add_flags
from loadmaster.files.outputs import saved_json
from loadmaster.files.writing import json_text
from loadmaster.spans import SPAN
from loadmaster.training.sizing.planner import USUAL_SEARCHES, size_cluster

HELP = "Find how many GPUs of each type meet a deadline or a budget."
SAVES = saved_json("a sizing", "cluster_sizing")
MEANT = training_flags.MEANT | {"--cluster": "--gpus", "--gpu": "--gpus", "--days": "--deadline"}

_REQUIRED: Flags = {
    "gpus": ("TYPES", "with their prices for a GPU hour, as H100=2.5,A100=1.4; or a cluster, whose counts are limits"),
    "seq_len": ("N", "tokens in a row"),
    "global_batch": ("N", "rows in a step: 1024, a list as 1024,1536, or a range as 1024..2048"),
    "tokens": ("N", "tokens to train on, such as 2T"),
}
_GOAL: Flags = {
    "deadline": ("TIME", "such as '14 days' or 36h"),
    "budget": ("AMOUNT", "in the currency of the prices, such as 500k"),
    "objective": ("NAME", "fewest (the default with a deadline), cheapest, or fastest (that with only a budget)"),
    "max_gpus": ("N", "the most of each type (by default, until more GPUs stop paying)"),
    "max_searches": ("N", f"how many counts and batches of each type may be planned (default {USUAL_SEARCHES})"),
    "top": ("N", "how many layouts the plan of each type ranks (default 1)"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL --gpus TYPES --seq-len N --global-batch N --tokens N --deadline TIME [options]"
    parser.add_argument("model", metavar="MODEL", help=training_flags.model_help())
    add_flags(parser, _REQUIRED, required=True)
    add_flags(parser, _GOAL)
    parser.add_argument("--cautious", action="store_true", help="the slow end of the likely range must do too")
    parser.add_argument("-o", "--output", metavar="FILE", help="also save the sizing as JSON")
    training_flags.add_planning_flags(parser, without=("tokens", "stage_gpus"))


def run(options: argparse.Namespace) -> Outcome:
    arguments = given(options, [*_REQUIRED, *_GOAL]) | training_flags.planning_arguments(options)
    arguments["global_batch"] = _batches(options.global_batch)
    sizing = size_cluster(options.model, cautious=options.cautious, **arguments)
    if options.output is not None:
        sizing.save(options.output)
    return Outcome(json_text(sizing.to_dict()) if options.json else str(sizing), sizing)


def _batches(text: str) -> str | list[str]:
    """1,024 is one batch, and 64,128 two."""
    is_one = re.fullmatch(r"[0-9],[0-9]{3}|[0-9]{2},0[0-9]{2}", text) or SPAN.fullmatch(text)
    return text if is_one else text.split(",")
