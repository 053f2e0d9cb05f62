"""`loadmaster train`. Values stay text until the planner reads them, so its messages are the only ones."""

import argparse
from typing import Any

from loadmaster.frameworks import VERSIONS
from loadmaster.inputs.model import Model
from loadmaster.inputs.writing import json_text
from loadmaster.records.layout import MATRICES
from loadmaster.records.recipe import CHOICES
from loadmaster.training.job import USUAL_GOODPUT
from loadmaster.training.planner import USUAL_FRAMEWORK, USUAL_TOP, plan_training

HELP = "Rank the parallel layouts that train a model on a cluster."

_PINS = {
    "dp": "data parallelism",
    "tp": "tensor parallelism",
    "pp": "pipeline stages",
    "vpp": "chunks on each stage",
    "cp": "context parallelism",
    "ep": "expert parallelism",
    "expert_tp": "tensor parallelism inside each expert",
    "micro_batch": "rows in a micro-batch",
    "zero": "ZeRO stage, 0 to 3",
    "dp_shard": "ranks in a shard group",
    "sequence_parallel": "yes or no",
    "recompute": "none, selective or full",
    "schedule": "1f1b, interleaved or gpipe",
    "layer_counts": "layers on each stage, with / between chunks: 9,11,11,10/10,10,10,9",
    "recompute_counts": "fully recomputed layers, in the same form",
}
_SETTINGS = {
    **{name: ", ".join(choices) for name, choices in CHOICES.items()},
    "overlap": "yes or no: whether traffic runs beside computation",
    "expert_imbalance": "tokens on the busiest expert rank over the mean",
    "image_patches": "patches that the vision tower encodes for each row (default 0)",
}
_BUDGET = {
    "tokens": "tokens to train on, such as 15T",
    "goodput": f"the share of the run that makes progress (default {USUAL_GOODPUT})",
    "price_per_gpu_hour": "in place of the cluster file's",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    names = ", ".join(Model.builtin_names())
    parser.usage = "%(prog)s MODEL --cluster CLUSTER --seq-len N --global-batch N [options]"
    parser.add_argument("model", metavar="MODEL", help=f"a config.json, its folder, a Hub id, or one of {names}")
    parser.add_argument("--cluster", required=True, help="such as 64xH100, or a cluster file")
    parser.add_argument("--seq-len", required=True, metavar="N", help="tokens in a row")
    parser.add_argument("--global-batch", required=True, metavar="N", help="rows in a step")
    parser.add_argument(
        "--framework", metavar="NAME[@VERSION]", help=f"{', '.join(VERSIONS)} (default {USUAL_FRAMEWORK})"
    )
    parser.add_argument("--top", metavar="N", help=f"how many layouts to rank (default {USUAL_TOP})")
    parser.add_argument("-o", "--output", metavar="FILE", help="also save the plan as JSON")
    for title, flags in (
        ("layout (one value pins a field; a list such as 4,8 limits it)", _PINS),
        ("settings (the framework's by default)", _SETTINGS),
        ("days, cost and energy", _BUDGET),
    ):
        group = parser.add_argument_group(title)
        for name, text in flags.items():
            group.add_argument(f"--{name.replace('_', '-')}", metavar="X", help=text)


def run(options: argparse.Namespace) -> str:
    names = ("seq_len", "global_batch", "framework", "top", *_PINS, *_SETTINGS, *_BUDGET)
    given: dict[str, Any] = {name: value for name in names if (value := getattr(options, name)) is not None}
    for name in given.keys() & _PINS.keys():
        text = given[name]
        given[name] = [chunk.split(",") for chunk in text.split("/")] if name in MATRICES else text.split(",")
    plan = plan_training(options.model, options.cluster, **given)
    if options.output is not None:
        plan.save(options.output)
    return json_text(plan.to_dict()) if options.json else str(plan)
