"""`loadmaster train`. Values stay text until the planner reads them, so its messages are the only ones."""

import argparse
from pathlib import Path
from typing import Any

from loadmaster import limits
from loadmaster.cli import training_flags
from loadmaster.cli.options import SCRIPT_SUFFIXES, Outcome, given
from loadmaster.errors import InputError
from loadmaster.files.outputs import saved_json
from loadmaster.files.writing import json_text
from loadmaster.models import Model
from loadmaster.training.choices import EVERY_RECOMPUTE
from loadmaster.training.improve import improve_training
from loadmaster.training.improvement import TrainingImprovement
from loadmaster.training.pipeline import PipelinePlacement, parse_offset, parse_recompute
from loadmaster.training.plan import TrainingPlan
from loadmaster.training.planner import USUAL_TOP, plan_training
from loadmaster.units import parse_count

HELP = "Rank the parallel layouts that train a model on a cluster."
SAVES = saved_json("a training plan", "training", "improvement")
MEANT = training_flags.MEANT | {"--gpu": "--cluster", "--gpus": "--cluster", "--model": "MODEL, with no flag"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL --cluster CLUSTER --seq-len N --global-batch N [options]\n"
    parser.usage += "       %(prog)s --from FILE --cluster CLUSTER [options]"
    parser.add_argument("model", nargs="?", metavar="MODEL", help=training_flags.model_help())
    parser.add_argument("--cluster", required=True, help="such as 64xH100 or 32xH100+64xA100, or a cluster file")
    parser.add_argument("--seq-len", metavar="N", help="tokens in a row")
    parser.add_argument("--global-batch", metavar="N", help="rows in a step")
    parser.add_argument("--top", metavar="N", help=f"how many layouts to rank (default {USUAL_TOP})")
    parser.add_argument("-o", "--output", metavar="FILE", help="also save the plan as JSON")
    parser.add_argument(
        "--from",
        dest="source",
        metavar="FILE",
        help="today's run, to price and improve on: a Megatron script or log, or a MindFormers YAML",
    )
    parser.add_argument("--script-args", metavar="'A B'", help="the arguments that the script is started with")
    parser.add_argument(
        "--script-var", action="append", metavar="NAME=VALUE", help="a variable that the script takes from outside"
    )
    parser.add_argument("--export", action="store_true", help="print what the framework needs to run the layout")
    parser.add_argument("--timeline", action="store_true", help="print what each stage does during a step")
    parser.add_argument("--candidate", metavar="N", help="the layout for those two, by its rank (default 1)")
    training_flags.add_planning_flags(parser)
    kept = parser.add_argument_group("a tuned placement to keep, adapted to each layout")
    kept.add_argument("--offset", metavar="COUNTS", help="each slot's layers less the even share: 1,0,0,-1")
    kept.add_argument("--offset-recompute", metavar="COUNTS", help="its recomputed layers: true, false or 4,3,2,1")


def run(options: argparse.Namespace) -> Outcome:
    _refuse_gaps_and_clashes(options)
    arguments = given(options, ("seq_len", "global_batch", "top")) | training_flags.planning_arguments(options)
    model = options.model
    if options.offset is not None:
        model = Model.load(model)
        arguments |= _kept(model, options, arguments)
    rank = parse_count(1 if options.candidate is None else options.candidate, "--candidate", most=limits.CANDIDATES)

    result: TrainingPlan | TrainingImprovement
    if options.source is None:
        result = plan = plan_training(model, options.cluster, **arguments)
    else:
        variables = {name: value for name, _, value in (each.partition("=") for each in options.script_var or ())}
        arguments |= {"script_args": options.script_args, "script_vars": variables}
        result = improve_training(options.source, options.cluster, model=model, **arguments)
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
        is_run = Path(options.model or "").suffix.lower() in (*SCRIPT_SUFFIXES, ".log", ".out")
        hint = (
            "to start from a script, log or YAML file, put --from before it"
            if is_run
            else "see loadmaster train --help"
        )
        raise InputError(f"the following arguments are required: {', '.join(missing)} ({hint})")
    if options.source is None and (options.script_args is not None or options.script_var):
        raise InputError("--script-args and --script-var go with --from")
    if not all("=" in each for each in options.script_var or ()):
        raise InputError("--script-var must be NAME=VALUE, such as TP=8")
    if len(outputs := [f"--{name}" for name in ("json", "export", "timeline") if getattr(options, name)]) > 1:
        raise InputError(
            f"{' and '.join(outputs)} each take the place of the usual text: give one, and -o to save the plan"
        )
    if options.candidate is not None and not (options.export or options.timeline):
        raise InputError("--candidate chooses the layout for --export or --timeline: give one of them")
    if options.offset is None and options.offset_recompute is not None:
        raise InputError("--offset-recompute goes with --offset")
    if options.offset is not None and (options.placement is not None or options.model is None):
        raise InputError("--offset places the layers of MODEL: name the model, and leave out --placement")


def _kept(model: Model, options: argparse.Namespace, arguments: dict[str, Any]) -> dict[str, Any]:
    """The arguments that keep a tuned placement. With no word on recomputation, that is still searched."""
    offset, stated = parse_offset(options.offset, "--offset"), options.offset_recompute
    recompute = False if stated is None else parse_recompute(stated, "--offset-recompute")
    kept: dict[str, Any] = {"placement": PipelinePlacement(len(model.layer_order), offset, recompute)}
    if arguments.keys().isdisjoint(("recompute", "recompute_layers")):
        return kept | {"recompute": EVERY_RECOMPUTE} if stated is None else kept
    if stated is not None:
        raise InputError("--offset-recompute says what is recomputed, so leave out --recompute and --recompute-layers")
    return kept
