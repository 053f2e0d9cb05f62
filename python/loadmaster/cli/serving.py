"""`loadmaster serve`."""

import argparse
import json
import shlex
from pathlib import Path

from msgspec.structs import replace

from loadmaster.cli.command import Command, Outcome, add_flags, refuse_given, with_flags
from loadmaster.errors import InputError, named
from loadmaster.files import file_label
from loadmaster.files.writing import check_writable, saved_json, write_whole
from loadmaster.results.document import section
from loadmaster.serving.planner import FRONTIER_GPUS, plan_serving, serving_frontier
from loadmaster.serving.scaling import scale_serving
from loadmaster.serving.workflow import Workflow
from loadmaster.serving.workflow.parse import locate
from loadmaster.serving.workflow.stages import parse_name
from loadmaster.units import shown
from loadmaster.words import fold, parse_pairs

_OF_A_PLAN = ("objective", "solver", "requests_per_minute", "utilization", "mix")
_OF_A_FRONTIER = ("axes", "points")

_WORKFLOW = """\
# A workflow for `loadmaster serve`. Every figure here and in the profiles is an example: put in your own.

# Seconds for one unit of each stage's work, measured on each GPU and number of devices that it may use.
profiles: {profiles}

# Change any of these when planning, as in `--set duration_s=120`. Other numbers may be formulas of them.
parameters:
  duration_s: 60
  fps: 24

# The output plays while it is being made. For a batch pipeline, leave out these two lines.
playback_s: duration_s
frames: ceil(duration_s * fps)

# Uncomment if each stage starts on the first output of the one before, instead of waiting for all of it.
# overlap: true

# The price of one GPU, and the watts that it draws while it waits. Add server_size if yours is unusual.
gpus:
  A100: {{price_per_hour: 1.5, idle_w: 60}}
  H100: {{price_per_hour: 3.0, idle_w: 80}}

# In order. A stage's units are shared among its replicas.
stages:
  - name: script
    about: writes the script  # Plans repeat this.
    units: 1
  # A stage that uses none of your GPUs has a fixed time, and a price for each request.
  # - name: speech
  #   time_s: 2
  #   price: 0.01
  - name: video
    units: ceil(duration_s / 5)  # Clips of five seconds.
  - name: upscale
    units: ceil(duration_s * fps)  # Frames.

# Other ways to run it, chosen as in `--set upscaler=off`. The first choice is the default.
variants:
  upscaler:
    searchable: true  # The output is the same either way, so the planner may choose.
    choices:
      on:
      off: {{drop: [upscale], multiply: {{video: 4}}}}
"""

_PROFILES = """\
# Example figures: put in your own. A stage runs only on the GPUs and numbers of devices that have a row.
# latency_s is for one unit of work. power_w is for the whole replica and may be left empty.
stage,gpu,devices,latency_s,power_w
script,A100,1,6.0,300
script,A100,2,3.5,580
script,H100,1,2.5,450
video,A100,1,40,380
video,A100,2,22,740
video,A100,4,13,1400
video,H100,1,18,650
video,H100,2,10,1260
video,H100,4,6,2400
upscale,A100,1,0.2,250
upscale,H100,1,0.1,400
"""


def _serve_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s WORKFLOW --fleet FLEET [options]\n"
    parser.usage += "       %(prog)s WORKFLOW --frontier [options]\n"
    parser.usage += "       %(prog)s --init [FILE]"
    add = parser.add_argument
    add("workflow", nargs="?", metavar="WORKFLOW", help=f"a file, or one of {', '.join(Workflow.builtin_names())}")
    add("--init", action="store_true", help="write a commented workflow and profiles to start from")
    add_flags(parser, plan_serving, optional=["fleet"], repeated=["limits"])
    add("--set", action="append", metavar="NAME=VALUE,...", help="change parameters or variants, as in quality=medium")
    rent = parser.add_argument_group("what to rent")
    rent.add_argument(
        "--frontier", action="store_true", help=f"trade two metrics, on up to --fleet or {FRONTIER_GPUS:,} of each GPU"
    )
    add_flags(rent, serving_frontier)
    add_flags(parser.add_argument_group("many requests"), scale_serving, optional=["requests_per_minute"])


def _serve(options: argparse.Namespace) -> Outcome:
    if options.init:
        return Outcome(None, _init(options))
    _refuse_gaps_and_clashes(options)
    settings = parse_pairs(",".join(options.set), "--set") if options.set else {}
    if options.pricing is not None and "pricing" in map(fold, settings):
        raise InputError("--pricing and --set both give the price list, so leave out one")
    workflow = Workflow.load(options.workflow, **settings)
    if options.frontier:
        return Outcome(with_flags(serving_frontier, options)(workflow))
    plan = with_flags(plan_serving, options)(workflow)
    if options.requests_per_minute is None:
        return Outcome(plan)
    # The plan's workflow has its price list, and any prices of the fleet's own.
    capacity = with_flags(scale_serving, options, pricing=None)(plan.workflow, plan.allocation)
    one, many = plan._view(detail=False), capacity._view(detail=False)
    sections = [
        *many.sections,
        section(f"One request, {one.title}", one.answer),
        *one.sections[1:],
    ]  # Both start with the stages.
    time = {name: one.figures[name] for name in ("Total time", "Time to first frame")}
    return Outcome(capacity, view=replace(many, figures=many.figures | time, sections=sections))


def _refuse_gaps_and_clashes(options: argparse.Namespace) -> None:
    if options.workflow is None:
        raise InputError("name a WORKFLOW, such as podcast, or start your own with --init")
    locate(options.workflow, Path())  # A model's name gets its own advice, whatever else is missing.
    if options.frontier:
        refuse_given(options, _OF_A_PLAN, "is for a single plan, so leave out it or --frontier")
    else:
        refuse_given(options, _OF_A_FRONTIER, "goes with --frontier")
    if not options.frontier and options.fleet is None:
        raise InputError("give --fleet, such as 256xA100+64xH100, or ask what to rent with --frontier")
    if options.requests_per_minute is None:
        refuse_given(options, ["utilization", "mix"], "goes with --requests-per-minute")


def _init(options: argparse.Namespace) -> str:
    stated = [name for name, value in vars(options).items() if value and name not in ("init", "workflow", "command")]
    if stated:
        raise InputError(f"--init only writes a starter workflow, so leave out {named(stated[0])}")
    path = Path("workflow.yaml" if options.workflow is None else options.workflow)
    if path.suffix.lower() not in ("", ".yaml") or not path.name:
        raise InputError(f"--init takes the name of a new file that ends in .yaml, not {shown(options.workflow)}")
    stem = parse_name(path.stem, "the name of the workflow")
    is_plain = stem.replace(".", "_").replace("-", "_").isidentifier()
    workflow = _WORKFLOW.format(profiles=f"{stem}.csv" if is_plain else json.dumps(f"{stem}.csv", ensure_ascii=False))
    files = {path.with_name(f"{stem}.yaml"): workflow, path.with_name(f"{stem}.csv"): _PROFILES}
    for target in files:
        check_writable(target)
        if target.expanduser().exists():
            raise InputError(f"cannot write {file_label(target)}: it exists, so give --init another name")
    for target, text in files.items():
        write_whole(target, text.encode())
    command = shlex.join(["loadmaster", "serve", str(path.with_suffix(".yaml")), "--fleet", "16xA100+8xH100"])
    return f"Wrote {' and '.join(map(file_label, files))}. Put in your own figures, and plan with:\n  {command}"


SERVE = Command(
    _serve_arguments,
    _serve,
    saves=saved_json("a serving plan", "serving", "serving_frontier", "serving_capacity"),
    meant={
        "--cluster": "--fleet",
        **dict.fromkeys(("--gpu", "--input-tokens", "--output-tokens"), "loadmaster infer, for one LLM"),
        "--settings": "--set",
        **dict.fromkeys(("--rate", "--qpm"), "--requests-per-minute"),
    },
)
