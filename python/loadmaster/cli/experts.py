"""`loadmaster experts`."""

import argparse

from msgspec.structs import replace

from loadmaster.cli.command import Command, Outcome, add_flags, with_flags
from loadmaster.experts import engine_of, place_experts
from loadmaster.files import as_path
from loadmaster.files.writing import Kind, check_output, head, saved_json
from loadmaster.results.document import ShellCommand, section

_EXPORTS = Kind(
    "an engine's placement",
    lambda path: head(path).startswith(b'{"physical_to_logical_map": ') or head(path).startswith(b"phys2log.npy", 30),
)


def _arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("loads", metavar="LOADS", help="tokens routed to each expert: a table, or an engine's dump")
    add_flags(parser, place_experts, without=["loads"])
    parser.add_argument("--export", metavar="FILE", help="also write the placement: .npz for vLLM, .json for SGLang")


def _run(options: argparse.Namespace) -> Outcome:
    if options.export is None:
        return Outcome(with_flags(place_experts, options)())
    engine = engine_of(path := as_path(options.export, "--export"))
    check_output(path, _EXPORTS, (options.loads, options.previous, options.output, options.report))
    plan = with_flags(place_experts, options)()
    plan.export(path)
    start = section(f"Start {engine} with", ShellCommand(plan._flags(path)))
    view = plan._view(detail=False)
    return Outcome(plan, view=replace(view, brief=[*view.brief, start], sections=[*view.sections, start]))


EXPERTS = Command(
    _arguments,
    _run,
    saves=saved_json("an expert placement", "experts"),
    meant={"--num-replicas": "--slots", "--num-gpus": "--gpus", "--num-nodes": "--nodes", "--num-groups": "--groups"},
)
