"""`loadmaster train`. Values stay text until the planner reads them, so its messages are the only ones."""

import argparse
from pathlib import Path
from typing import Any

from loadmaster.cli.options import Outcome, refuse_input
from loadmaster.cli.settings import SETTINGS
from loadmaster.frameworks import VERSIONS
from loadmaster.inputs.lengths import load_lengths
from loadmaster.inputs.model import Model
from loadmaster.inputs.writing import json_text
from loadmaster.records import limits
from loadmaster.records.errors import InputError
from loadmaster.records.layout import MATRICES
from loadmaster.records.offsets import PipelinePlacement, parse_offset, parse_recompute
from loadmaster.records.units import parse_count
from loadmaster.training.choices import EVERY_RECOMPUTE
from loadmaster.training.improvement import TrainingImprovement
from loadmaster.training.improving import improve_training
from loadmaster.training.job import USUAL_GOODPUT
from loadmaster.training.plan import TrainingPlan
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
    "recompute": "none, selective, full (every layer) or some (as many as is best)",
    "schedule": "1f1b, interleaved or gpipe",
    "layer_counts": "layers on each stage, with / between chunks: 9,11,11,10/10,10,10,9",
    "recompute_counts": "fully recomputed layers, in the same form",
    "stage_gpus": "on a mixed cluster, the type of each stage: A100,A100,H100",
}
_PLACING = {
    "placement": "balanced (the default) or even",
    "recompute_layers": "recompute so many first layers of every slot",
    "headroom": "memory that every GPU must have to spare, such as 4GiB",
    "effort": "default, or thorough to balance for seconds",
}
_DATA = {
    "lengths": "a file with the length of each sample, or a tokenised dataset",
    "column": "its column or field, if that has no usual name",
    "oversize": "what becomes of a sample longer than a row: error (the default), drop, truncate or split",
}
_BUDGET = {
    "tokens": "tokens to train on, such as 15T",
    "goodput": f"the share of the run that makes progress (default {USUAL_GOODPUT})",
    "price_per_gpu_hour": "in place of the cluster file's",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    names = ", ".join(Model.builtin_names())
    parser.usage = "%(prog)s MODEL --cluster CLUSTER --seq-len N --global-batch N [options]\n"
    parser.usage += "       %(prog)s --from FILE --cluster CLUSTER [options]"
    parser.add_argument(
        "model", nargs="?", metavar="MODEL", help=f"a config.json, its folder, a Hub id, or one of {names}"
    )
    parser.add_argument("--cluster", required=True, help="such as 64xH100 or 32xH100+64xA100, or a cluster file")
    parser.add_argument("--seq-len", metavar="N", help="tokens in a row")
    parser.add_argument("--global-batch", metavar="N", help="rows in a step")
    parser.add_argument(
        "--framework", metavar="NAME[@VERSION]", help=f"{', '.join(VERSIONS)} (default {USUAL_FRAMEWORK})"
    )
    parser.add_argument("--top", metavar="N", help=f"how many layouts to rank (default {USUAL_TOP})")
    parser.add_argument(
        "--calibration", metavar="FILE", help="constants that `loadmaster calibrate` fitted to your runs"
    )
    parser.add_argument("-o", "--output", metavar="FILE", help="also save the plan as JSON")
    parser.add_argument(
        "--from",
        dest="source",
        metavar="FILE",
        help="today's run, to price and improve on: a Megatron script or log, or a MindFormers YAML",
    )
    parser.add_argument("--export", action="store_true", help="print what the framework needs to run the layout")
    parser.add_argument("--timeline", action="store_true", help="print what each stage does during a step")
    parser.add_argument("--candidate", metavar="N", help="the layout for those two, by its rank (default 1)")
    stages = parser.add_argument_group("stages")
    for name, text in _PLACING.items():
        stages.add_argument(f"--{name.replace('_', '-')}", metavar="X", help=text)
    stages.add_argument("--offset", metavar="X", help="keep a tuned placement, adapted to each layout: [1,0,0,-1]")
    stages.add_argument("--offset-recompute", metavar="X", help="and its recomputation: true, false or [4,3,2,1]")
    for title, flags in (
        ("layout (one value pins a field; a list such as 4,8 limits it)", _PINS),
        ("settings (the framework's by default)", SETTINGS),
        ("your own samples, packed and balanced", _DATA),
        ("days, cost and energy", _BUDGET),
    ):
        group = parser.add_argument_group(title)
        for name, text in flags.items():
            group.add_argument(f"--{name.replace('_', '-')}", metavar="X", help=text)


def run(options: argparse.Namespace) -> Outcome:
    names = (
        "seq_len",
        "global_batch",
        "framework",
        "top",
        "calibration",
        *_PINS,
        *_PLACING,
        *SETTINGS,
        "oversize",
        *_BUDGET,
    )
    given: dict[str, Any] = {name: value for name in names if (value := getattr(options, name)) is not None}
    for name in given.keys() & _PINS.keys():
        text = given[name]
        given[name] = [chunk.split(",") for chunk in text.split("/")] if name in MATRICES else text.split(",")
    _refuse_gaps_and_clashes(options)
    if options.output is not None:
        refuse_input(
            Path(options.output), options.model, options.source, options.cluster, options.calibration, options.lengths
        )
    if options.lengths is not None:
        given["lengths"] = load_lengths(options.lengths, column=options.column)
    model = options.model
    if options.offset is not None:
        model = Model.load(model)
        given |= _kept(model, options, given)
    rank = parse_count(1 if options.candidate is None else options.candidate, "--candidate", most=limits.CANDIDATES)

    result: TrainingPlan | TrainingImprovement
    if options.source is None:
        result = plan = plan_training(model, options.cluster, **given)
    else:
        result = improve_training(options.source, options.cluster, model=model, **given)
        plan = result.plan
    if rank > len(plan.candidates):
        raise InputError(f"--candidate is {rank}, but the ranking has {len(plan.candidates)}")
    # Before saving, so that a refused export leaves no file.
    if options.export:
        text = result.export(rank - 1).removesuffix("\n")
    elif options.timeline:
        text = f"{plan.candidates[rank - 1].layout}\n{plan.timeline(rank - 1)}"
    else:
        text = json_text(result.to_dict()) if options.json else str(result)
    if options.output is not None:
        result.save(options.output)
    return Outcome(text, result)


def _refuse_gaps_and_clashes(options: argparse.Namespace) -> None:
    needed = {"MODEL": options.model, "--seq-len": options.seq_len, "--global-batch": options.global_batch}
    if options.source is None and (missing := [name for name, value in needed.items() if value is None]):
        raise InputError(f"the following arguments are required: {', '.join(missing)} (see loadmaster train --help)")
    if len(outputs := [f"--{name}" for name in ("json", "export", "timeline") if getattr(options, name)]) > 1:
        raise InputError(
            f"{' and '.join(outputs)} each take the place of the usual text: give one, and -o to save the plan"
        )
    if options.candidate is not None and not (options.export or options.timeline):
        raise InputError("--candidate chooses the layout for --export or --timeline: give one of them")
    if options.lengths is None and options.column is not None:
        raise InputError("--column goes with --lengths")
    if options.offset is None and options.offset_recompute is not None:
        raise InputError("--offset-recompute goes with --offset")
    if options.offset is not None and (options.placement is not None or options.model is None):
        raise InputError("--offset places the layers of MODEL: name the model, and leave out --placement")


def _kept(model: Model, options: argparse.Namespace, given: dict[str, Any]) -> dict[str, Any]:
    """The arguments that keep a tuned placement. With no word on recomputation, that is still searched."""
    offset, stated = parse_offset(options.offset, "--offset"), options.offset_recompute
    recompute = False if stated is None else parse_recompute(stated, "--offset-recompute")
    kept: dict[str, Any] = {"placement": PipelinePlacement(len(model.layer_order), offset, recompute)}
    if given.keys().isdisjoint(("recompute", "recompute_layers")):
        return kept | {"recompute": EVERY_RECOMPUTE} if stated is None else kept
    if stated is not None:
        raise InputError("--offset-recompute says what is recomputed, so leave out --recompute and --recompute-layers")
    return kept
