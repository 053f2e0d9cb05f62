"""`loadmaster serve`. Values stay text until the planner reads them, so its messages are the only ones."""

import argparse
import re
import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, get_args

from loadmaster.cli.options import Outcome, given
from loadmaster.errors import InputError
from loadmaster.files import file_label
from loadmaster.files.outputs import saved_json
from loadmaster.files.writing import check_writable, json_text, write_whole
from loadmaster.serving.frontier import USUAL_COUNT, USUAL_POINTS, serving_frontier
from loadmaster.serving.goals import METRICS, Objective
from loadmaster.serving.planner import plan_serving
from loadmaster.serving.saved import ServingResult
from loadmaster.serving.scaling import USUAL_UTILIZATION
from loadmaster.serving.workflow import Workflow, starter_files
from loadmaster.units import shown
from loadmaster.words import fold

HELP = "Share a mixed GPU fleet among the stages of a multi-model workflow."
SAVES = saved_json("a serving plan", "serving", "serving_frontier", "serving_capacity")
MEANT = {"--cluster": "--fleet", "--settings": "--set", **dict.fromkeys(("--rate", "--qpm"), "--requests-per-minute")}

_SHARED = ("rules", "pricing", "search_variants", "effort")
_OF_A_RATE = ("requests_per_minute", "utilization")
_OF_A_PLAN = ("objective", "solver", *_OF_A_RATE, "mix")
_OF_A_FRONTIER = ("axes", "points")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s WORKFLOW --fleet FLEET [options]\n"
    parser.usage += "       %(prog)s WORKFLOW --frontier [options]\n"
    parser.usage += "       %(prog)s --init [FILE]"
    add = parser.add_argument
    add("workflow", nargs="?", metavar="WORKFLOW", help=f"a file, or one of {', '.join(Workflow.builtin_names())}")
    add("--fleet", metavar="FLEET", help="such as 256xA100+64xH100, or a cluster file")
    add("--init", action="store_true", help="write a commented workflow and profiles to start from")
    add(
        "--objective", metavar="NAME", help=f"what to minimize: {', '.join(get_args(Objective))} (the first by default)"
    )
    add(
        "--limits",
        action="append",
        metavar="METRIC=MOST,...",
        help=f"such as ttff=30s,cost=40, for any of {', '.join(METRICS)}",
    )
    add("--set", action="append", metavar="NAME=VALUE,...", help="parameters or variants, such as quality=medium")
    add("--pricing", metavar="NAME", help="the workflow's price list, such as spot or reserved")
    add("--search-variants", action="store_true", help="also choose among the variants that give the same output")
    add("--solver", metavar="NAME", help="auto (the default), greedy or naive")
    add("--rules", metavar="NAME", help="deployable (the default), or streamwise for the reference model")
    add("--effort", metavar="LEVEL", help="default, or thorough to search for up to 16 times as long")
    add("-o", "--output", metavar="FILE", help="also save the result as JSON")
    add = parser.add_argument_group("what to rent").add_argument
    add("--frontier", action="store_true", help=f"trade two metrics, on up to --fleet or {USUAL_COUNT:,} of each GPU")
    add("--axes", metavar="METRIC,METRIC", help="its metrics (default ttff,cost)")
    add("--points", metavar="N", help=f"the most plans to search for (default {USUAL_POINTS})")
    add = parser.add_argument_group("many requests").add_argument
    add("--requests-per-minute", metavar="N", help="scale the plan to keep up with them")
    add("--utilization", metavar="SHARE", help=f"the most that a stage may be busy (default {USUAL_UTILIZATION})")
    add("--mix", metavar="VARIANT=CHOICE:SHARE,...", help="if requests differ, such as quality=high:1,low:3")


def run(options: argparse.Namespace) -> Outcome | str:
    if options.init:
        return _init(options)
    _refuse_gaps_and_clashes(options)
    settings = _pairs(options.set, "--set")
    if options.pricing is not None and "pricing" in map(fold, settings):
        raise InputError("--pricing and --set both give the price list, so leave out one")
    workflow = Workflow.load(options.workflow, **settings)
    shared = given(options, _SHARED)
    shared["limits"] = _pairs(options.limits, "--limits")
    results: list[ServingResult]
    if options.frontier:
        own = given(options, ["points"]) | ({} if options.axes is None else {"axes": options.axes.split(",")})
        results = [serving_frontier(workflow, options.fleet, **shared, **own)]
    else:
        plan = plan_serving(workflow, options.fleet, **shared, **given(options, ["objective", "solver"]))
        results = [plan]
        if options.requests_per_minute is not None:
            results.append(plan.scale(mix=_mix(options.mix), **given(options, _OF_A_RATE)))
    if options.output is not None:
        results[-1].save(options.output)
    text = json_text(results[-1].to_dict()) if options.json else "\n\n".join(map(str, results))
    return Outcome(text, results[-1])


def _refuse_gaps_and_clashes(options: argparse.Namespace) -> None:
    if options.workflow is None:
        raise InputError("name a WORKFLOW, such as podcast, or start your own with --init")
    if options.frontier and (clashing := given(options, _OF_A_PLAN)):
        raise InputError(f"{_first_flag(clashing)} is for a single plan, so leave out it or --frontier")
    if not options.frontier and (stray := given(options, _OF_A_FRONTIER)):
        raise InputError(f"{_first_flag(stray)} goes with --frontier")
    if not options.frontier and options.fleet is None:
        raise InputError("give --fleet, such as 256xA100+64xH100, or ask what to rent with --frontier")
    if options.requests_per_minute is None and (stray := given(options, ["utilization", "mix"])):
        raise InputError(f"{_first_flag(stray)} goes with --requests-per-minute")


def _first_flag(names: Iterable[str]) -> str:
    return f"--{next(iter(names)).replace('_', '-')}"


def _pairs(arguments: Sequence[str] | None, flag: str) -> dict[str, str]:
    pairs: dict[str, str] = {}
    # A comma may also be part of a value, as in 1,000 or max(a, b).
    for argument in (one for listed in arguments or () for one in re.split(r",(?=[^,=<]+[=<])", listed)):
        parts = re.fullmatch(r"\s*([^=<]+?)\s*(?:<=|=|<)\s*(.+)", argument)
        if not parts:
            raise InputError(f"{flag} must be a name, = and a value, not {shown(argument)}")
        if parts[1] in pairs:
            raise InputError(f"{flag} gives {shown(parts[1])} twice")
        pairs[parts[1]] = parts[2]
    return pairs


def _mix(argument: str | None) -> dict[str, Any] | None:
    if argument is None:
        return None
    name, _, choices = argument.partition("=")
    shares = [choice.strip().split(":") for choice in choices.split(",")]
    if any(len(share) != 2 for share in shares) or len(dict(shares)) < len(shares):
        raise InputError(f"--mix must give each choice one share, as in quality=high:1,low:3, not {shown(argument)}")
    return {name.strip(): dict(shares)}


def _init(options: argparse.Namespace) -> str:
    stated = [name for name, value in vars(options).items() if value and name not in ("init", "workflow", "command")]
    if stated:
        raise InputError(f"--init only writes a starter workflow, so leave out {_first_flag(stated)}")
    path = Path("workflow.yaml" if options.workflow is None else options.workflow)
    if path.suffix.lower() not in ("", ".yaml") or not path.name:
        raise InputError(f"--init takes the name of a new file that ends in .yaml, not {shown(options.workflow)}")
    files = {path.with_name(name): text for name, text in starter_files(path.stem).items()}
    for target in files:
        check_writable(target)
        if target.expanduser().exists():
            raise InputError(f"cannot write {file_label(target)}: it exists, so give --init another name")
    for target, text in files.items():
        write_whole(target, text.encode())
    command = shlex.join(["loadmaster", "serve", str(path.with_suffix(".yaml")), "--fleet", "16xA100+8xH100"])
    return f"Wrote {' and '.join(map(file_label, files))}. Put in your own figures, and plan with:\n  {command}"
