"""`loadmaster infer`."""

import argparse

from loadmaster.cli.command import Command, Outcome, add_flags, given, refuse_given, with_flags
from loadmaster.errors import InputError
from loadmaster.files.writing import saved_json
from loadmaster.inference.estimate import InferenceEstimate, estimate_inference
from loadmaster.inference.job import EngineOptions
from loadmaster.inference.plan import InferencePlan
from loadmaster.inference.planner import PINS, plan_inference
from loadmaster.inference.replica import Replica
from loadmaster.options import read_arguments


def _arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a built-in name, a config.json, its folder, or a Hub id")
    add_flags(
        parser, plan_inference, groups=[EngineOptions], optional=["request_rate"], repeated=["gpu", "limits", "prices"]
    )
    add_flags(
        parser.add_argument_group("to estimate one replica, in place of a rate"),
        estimate_inference,
        without=["replica"],
    )
    parser.add_argument("--export", action="store_true", help="print only the engine's command")


def _run(options: argparse.Namespace) -> Outcome:
    result: InferenceEstimate | InferencePlan
    if given(options, ("concurrency", "requests")):
        of_a_plan = ("request_rate", "limits", "prices", "utilization", "disaggregate", "top")
        refuse_given(options, of_a_plan, "is for a plan, but --concurrency and --requests estimate one replica")
        replica = Replica(**read_arguments(Replica, given(options, PINS)))
        result = with_flags(estimate_inference, options, replica=replica)(
            options.model, ",".join(options.gpu).split(",")
        )
    elif options.request_rate is None:
        raise InputError("give --request-rate for a plan, or --concurrency or --requests to estimate one replica")
    else:
        result = with_flags(plan_inference, options)(options.model)
    return Outcome(result, result.export().rstrip("\n") if options.export else None)


INFER = Command(
    _arguments,
    _run,
    saves=saved_json("an inference plan", "inference", "inference_estimate"),
    meant={
        "--cluster": "--gpu",
        "--rate": "--request-rate",
        "--qps": "--request-rate",
        "--isl": "--input-tokens",
        "--osl": "--output-tokens",
        "--quantization": "--weights",
        "--max-num-seqs": "--max-sequences",
        "--tensor-parallel-size": "--tp",
    },
)
