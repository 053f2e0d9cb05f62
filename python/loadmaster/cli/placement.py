"""`loadmaster place` and `detect`."""

import argparse
import os

from loadmaster.cli.command import Command, Outcome, add_flags, refuse_given, with_flags
from loadmaster.errors import InputError, warn
from loadmaster.files import as_path
from loadmaster.files.writing import Kind, check_output, saved_json
from loadmaster.hardware.machine import Machine, is_as_saved, yaml_text
from loadmaster.models.sources import find_builtin
from loadmaster.placement.plan import PlacementPlan, QuantizationTable
from loadmaster.placement.planner import compare_quantizations, plan_placement

_OF_A_PLAN = ("policy", "usage", "export")


def _place_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "checkpoint",
        metavar="CHECKPOINT",
        help="a .gguf file, a folder of safetensors, a Hub id, or a model such as qwen3-8b:Q4_K_M",
    )
    add_flags(parser, plan_placement, repeated=["gpus"])
    add("--gpu", dest="gpus", action="append", help=argparse.SUPPRESS)
    add("--export", action="store_const", const=True, help="print only the engine's settings, for `eval` in a shell")


def _place(options: argparse.Namespace) -> Outcome:
    result = _table(options) if _wants_table(options) else _plan(options)
    for message in result.warnings if options.json or options.export else ():
        warn(message)
    return Outcome(
        result, result.export().rstrip("\n") if isinstance(result, PlacementPlan) and options.export else None
    )


def _wants_table(options: argparse.Namespace) -> bool:
    if options.quantization is not None:
        return bool(options.quantization.strip().casefold() == "all")
    name = options.checkpoint
    return not os.path.lexists(name) and "/" not in name and find_builtin(name) is not None


def _table(options: argparse.Namespace) -> QuantizationTable:
    refuse_given(options, _OF_A_PLAN, "is for one checkpoint, so choose one, as in --quantization Q4_K_M")
    if options.checkpoint.lower().endswith(".gguf"):
        raise InputError("a GGUF file has one quantization: for a table, give the model's name, config or Hub id")
    return with_flags(compare_quantizations, options)(options.checkpoint)


def _plan(options: argparse.Namespace) -> PlacementPlan:
    plan = with_flags(plan_placement, options)(options.checkpoint)
    if options.machine is None or options.export:
        plan.environment(os.environ)  # It warns of variables that would undo the plan.
    return plan


PLACE = Command(
    _place_arguments,
    _place,
    saves=saved_json("a placement", "placement", "quantizations"),
    meant={
        "--quant": "--quantization",
        "--ctx": "--context",
        "--ctx-size": "--context",
        "--ram": "--ram-cap",
        "--vram": "--vram-cap",
    },
)


def _detect_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, Machine.detect)
    parser.add_argument("-o", "--output", metavar="FILE", help="write the machine file: .yaml or .json")


def _detect(options: argparse.Namespace) -> Outcome:
    if options.output is not None:
        check_output(as_path(options.output, "-o"), Kind("a machine file", is_as_saved))
    machine = Machine.detect(path=options.path, probe=bool(options.probe))
    for message in machine.warnings:
        warn(message)
    if options.output:
        machine.save(options.output)
    return Outcome(machine, None if options.json or options.output else yaml_text(machine).rstrip("\n"))


DETECT = Command(
    _detect_arguments,
    _detect,
    has_report=False,
)
