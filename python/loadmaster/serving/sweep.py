"""A sweep's point of `plan_serving`."""

import os
from collections.abc import Mapping
from typing import Any

from loadmaster.errors import InputError
from loadmaster.hardware.cluster import Cluster, names_a_file
from loadmaster.options import as_is
from loadmaster.registry import Arguments, Figure, Loader, Measure, Once, SweepPlanner, taken
from loadmaster.serving.metrics import METRICS, value_of
from loadmaster.serving.plan import ServingPlan
from loadmaster.serving.planner import plan_serving
from loadmaster.serving.workflow import Workflow
from loadmaster.units import shown

_GROUP = ("gpu", "count", "price_per_gpu_hour")


def _load_workflow(given: Arguments, once: Once) -> Arguments:
    settings = given.get("settings", {})
    if not isinstance(settings, Mapping) or not all(isinstance(name, str) for name in settings):
        raise InputError(f"settings must map the workflow's parameters and variants to values, not {shown(settings)}")
    return {"workflow": once(Workflow.load, given.get("workflow")).changed(**{**settings, **taken(given, "pricing")})}


def _fleet(source: Any) -> object:
    """Only a file is read here, since the names in any other fleet are its workflow's."""
    is_file = isinstance(source, os.PathLike) or (isinstance(source, str) and names_a_file(source))
    return Cluster.load(source) if is_file else source


def _plan(arguments: Arguments) -> ServingPlan:
    if group := taken(arguments, *_GROUP):
        if "fleet" in arguments:
            raise InputError("price goes with gpu and count: give a fleet its prices in a cluster file")
        arguments["fleet"] = group if "price_per_gpu_hour" in group else {group["gpu"]: group["count"]}
    return plan_serving(**arguments)


def _price_list(arguments: Arguments) -> dict[str, str]:
    description = getattr(arguments.get("workflow"), "_description", None)
    pricing = description and description.pricing
    return {"pricing": pricing} if pricing and "price_per_gpu_hour" not in arguments else {}


def _allocation(plan: ServingPlan) -> str:
    groups = ", ".join(f"{each.stage}: {each.replicas} of {each.devices}x{each.gpu}" for each in plan.allocation)
    return groups + "".join(f"; {name}={choice}" for best in plan.variants[:1] for name, choice in best.choices)


_TTFF = Measure(("ttff_s",), *METRICS["ttff_s"], unit="seconds")

SWEEP = SweepPlanner(
    plan=_plan,
    figures=(
        Figure("metrics.gpus", int, is_headline=True),
        Figure("metrics.time_s", is_headline=True),
        Figure("metrics.ttff_s", is_headline=True),
        Figure("metrics.tbf_s"),
        Figure("metrics.cost", is_headline=True),
        Figure("metrics.cost_gpus"),
        Figure("metrics.cost_per_hour"),
        Figure("metrics.energy_j"),
        Figure("value"),
        Figure("lower_bound"),
        Figure("gap", is_headline=True, is_share=True),
        Figure("baseline_value", get=lambda plan: value_of(plan.baseline, plan.objective)),
        Figure("allocation", str, _allocation),
    ),
    trades=[(_TTFF, Measure((name,), *METRICS[name])) for name in ("cost", "gpus")],
    loaders=(
        Loader(("workflow", "settings", "pricing"), _load_workflow),
        Loader.of("fleet", _fleet, takes_entries=False),
    ),
    subjects=("workflow",),
    builtin_names=Workflow.builtin_names,
    keys=dict.fromkeys(("settings", *_GROUP), as_is),
    aliases={"price": "price_per_gpu_hour"},
    nested=("settings", "fleet", "limits"),
    stand_ins={"fleet": ("gpu", "count")},
    implied=_price_list,
    gap_of="for their own objective",
)
