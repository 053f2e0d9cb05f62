"""`loadmaster train`, `size`, `predict` and `calibrate`."""

import argparse
from pathlib import Path
from shlex import quote
from typing import Any

from msgspec.structs import replace

import loadmaster
from loadmaster import limits
from loadmaster.cli.command import SCRIPT_SUFFIXES, Command, Outcome, add_flags, given, refuse_given, with_flags
from loadmaster.errors import InputError
from loadmaster.files.writing import saved_json
from loadmaster.models import Model
from loadmaster.results.document import NextStep
from loadmaster.training.improve import TrainingImprovement, improve_training
from loadmaster.training.options import EVERY_RECOMPUTE, GROUPS
from loadmaster.training.pipeline import OFFSET, RECOMPUTE, PipelinePlacement, parse_offset, parse_recompute
from loadmaster.training.plan import TrainingPlan
from loadmaster.training.planner import plan_training
from loadmaster.units import parse_count

_MEANT = {
    **dict.fromkeys(("--batch", "--batch-size", "--gbs", "--global-batch-size"), "--global-batch"),
    **dict.fromkeys(("--mbs", "--micro-batch-size"), "--micro-batch"),
    **dict.fromkeys(("--context", "--max-length", "--sequence-length"), "--seq-len"),
    "--dtype": "--precision",
    "--lora": "--lora-rank",
    "--price": "--price-per-gpu-hour",
}


def _train_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL --cluster CLUSTER --seq-len N --global-batch N [options]\n"
    parser.usage += "       %(prog)s --from FILE --cluster CLUSTER [options]"
    parser.add_argument("model", nargs="?", metavar="MODEL", help=_model_help())
    add_flags(parser, improve_training, groups=GROUPS, without=["script_vars"])
    parser.add_argument(
        "--from",
        dest="source",
        metavar="FILE",
        help="today's run, to estimate and improve on: a Megatron script or log, or a trainer's YAML",
    )
    parser.add_argument(
        "--script-var",
        dest="script_vars",
        action="append",
        metavar="NAME=VALUE",
        help="a variable that the script takes from outside",
    )
    parser.add_argument("--export", action="store_true", help="print what the framework needs to run the layout")
    parser.add_argument("--timeline", action="store_true", help="print what each stage does during a step")
    parser.add_argument("--candidate", metavar="N", help="the layout for those two, by its rank (default 1)")
    kept = parser.add_argument_group("a tuned placement to keep, adapted to each layout")
    for flag, option in (("--offset", OFFSET), ("--offset-recompute", RECOMPUTE)):
        kept.add_argument(flag, metavar=option.metavar, help=option.help)


def _model_help() -> str:
    """What MODEL can be."""
    return f"a config.json, its folder, a Hub id, or one of {', '.join(Model.builtin_names())}"


def _train(options: argparse.Namespace) -> Outcome:
    _refuse_gaps_and_clashes(options)
    arguments: dict[str, Any] = {}
    model = options.model
    if options.offset is not None:
        model = Model.load(model)
        arguments = _kept(model, options)
    rank = parse_count(1 if options.candidate is None else options.candidate, "--candidate", most=limits.CANDIDATES)

    result: TrainingPlan | TrainingImprovement
    if options.source is None:
        result = plan = with_flags(plan_training, options, **arguments)(model, options.cluster)
    else:
        variables = {name: value for name, _, value in (each.partition("=") for each in options.script_vars or ())}
        result = with_flags(improve_training, options, **arguments, script_vars=variables)(options.source, model=model)
        plan = result.plan
    if rank > len(plan.candidates):
        raise InputError(f"--candidate is {rank}, but the ranking has {len(plan.candidates)}")
    if options.timeline:
        return Outcome(result, f"{plan.candidates[rank - 1].layout}\n{plan.timeline(rank - 1)}")
    return Outcome(result, result.export(rank - 1).removesuffix("\n") if options.export else None)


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
    if options.source is None:
        refuse_given(options, ("script_args", "script_vars"), "goes with --from")
    if not all("=" in each for each in options.script_vars or ()):
        raise InputError("--script-var must be NAME=VALUE, such as TP=8")
    if len(outputs := [f"--{name}" for name in ("json", "export", "timeline") if getattr(options, name)]) > 1:
        raise InputError(f"{' and '.join(outputs)} each take the place of the text: give one, and -o to save the plan")
    if not (options.export or options.timeline):
        refuse_given(options, ["candidate"], "chooses the layout for --export or --timeline: give one of them")
    if options.offset is None:
        refuse_given(options, ["offset_recompute"], "goes with --offset")
    if options.offset is not None and (options.placement is not None or options.model is None):
        raise InputError("--offset places the layers of MODEL: name the model, and leave out --placement")


def _kept(model: Model, options: argparse.Namespace) -> dict[str, Any]:
    """The arguments that keep a tuned placement. With no word on recomputation, that is still searched."""
    offset, stated = parse_offset(options.offset, "--offset"), options.offset_recompute
    recompute = False if stated is None else parse_recompute(stated, "--offset-recompute")
    kept: dict[str, Any] = {"placement": PipelinePlacement(len(model.layer_order), offset, recompute)}
    if not given(options, ("recompute", "recompute_layers")):
        return kept | {"recompute": EVERY_RECOMPUTE} if stated is None else kept
    if stated is not None:
        raise InputError("--offset-recompute says what is recomputed, so leave out --recompute and --recompute-layers")
    return kept


TRAIN = Command(
    _train_arguments,
    _train,
    saves=saved_json("a training plan", "training", "improvement"),
    meant=_MEANT | {"--gpu": "--cluster", "--gpus": "--cluster", "--model": "MODEL, with no flag"},
)


def _size_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL --gpus TYPES --seq-len N --global-batch N --tokens N --deadline TIME [options]"
    parser.add_argument("model", metavar="MODEL", help=_model_help())
    add_flags(parser, loadmaster.size_cluster, groups=GROUPS)
    parser.add_argument("--export", action="store_true", help="print what the framework needs to run the best size")


def _size(options: argparse.Namespace) -> Outcome:
    sizing = with_flags(loadmaster.size_cluster, options)(options.model)
    return Outcome(sizing, sizing.plan.export().removesuffix("\n") if options.export else None)


SIZE = Command(
    _size_arguments,
    _size,
    saves=saved_json("a sizing", "cluster_sizing"),
    meant=_MEANT | {"--cluster": "--gpus", "--gpu": "--gpus", "--days": "--deadline"},
)


def _predict_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", metavar="RUNS.csv", help="one run a row: the model's shape, the GPUs and the layout")
    parser.add_argument("--calibration", metavar="FILE", help="what `loadmaster calibrate` fitted to your runs")


def _predict(options: argparse.Namespace) -> Outcome:
    predictions = loadmaster.predict_runs(options.runs, calibration=options.calibration)
    view = predictions._view(detail=False)
    words = ["loadmaster", "calibrate", quote(options.runs), "-o calibration.json"]
    return Outcome(predictions, view=replace(view, next_step=view.next_step and view.next_step._replace(words=words)))


PREDICT = Command(
    _predict_arguments,
    _predict,
    saves=saved_json("a set of predictions", "predictions"),
)


def _calibrate_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", metavar="RUNS.csv", help="as for predict, with step_s, peak_gib or oom filled in")
    parser.add_argument("--source", metavar="NAME", help="use only the rows with this in their source column")


def _calibrate(options: argparse.Namespace) -> Outcome:
    calibration = loadmaster.calibrate(options.runs, source=options.source)
    if options.output is None:
        return Outcome(calibration)
    words = ["loadmaster", "predict", quote(options.runs), f"--calibration {quote(options.output)}"]
    step = NextStep("estimates with it (train and size take it too)", words)
    return Outcome(calibration, view=replace(calibration._view(detail=False), next_step=step))


CALIBRATE = Command(
    _calibrate_arguments,
    _calibrate,
    saves=saved_json("a calibration", "calibration"),
)
