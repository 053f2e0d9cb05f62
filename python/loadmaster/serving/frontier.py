"""What to rent: the plans that no other beats on both of two metrics."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, ClassVar, cast

import msgspec

from loadmaster import _core
from loadmaster.errors import InputError
from loadmaster.options import Option, checked, count
from loadmaster.record import Record
from loadmaster.results.document import MOST_ROWS, Document, Finding, Point, Scatter, Table, left_out, section, spaced
from loadmaster.results.wording import capital
from loadmaster.serving import goals, variants
from loadmaster.serving.assumptions import assumptions
from loadmaster.serving.fleet import FleetLike, shorthand
from loadmaster.serving.goals import METRIC_NAMES, METRICS, Limits
from loadmaster.serving.job import Job, Rules
from loadmaster.serving.metrics import GpuUsage, GroupMetrics, ServingMetrics
from loadmaster.serving.options import EFFORT, FLEET, LIMITS, PRICING, RULES, SEARCH_VARIANTS
from loadmaster.serving.saved import FROM_PROFILES, ServingResult
from loadmaster.serving.solving import EFFORTS, Effort, over_limits, solve, unless_no_room, with_room
from loadmaster.serving.variants import Choices
from loadmaster.serving.workflow import Workflow, WorkflowLike
from loadmaster.units import shown

USUAL_COUNT = 4096
_UNITS = {"_s": ", in seconds", "_j": ", in joules"}


class FrontierPoint(Record, frozen=True, kw_only=True):
    """One plan of a frontier."""

    metrics: ServingMetrics
    lower_bound: float
    """No plan that is as good on the first axis is below this on the second."""
    choices: Choices
    """The variants that it needs, if they were searched."""

    @property
    def allocation(self) -> tuple[GroupMetrics, ...]:
        """The groups of replicas."""
        return self.metrics.groups


class ServingFrontier(ServingResult, frozen=True, kw_only=True):
    """Plans that trade one metric against another, over every fleet up to a largest one."""

    _KIND: ClassVar[str] = "serving_frontier"

    axes: tuple[str, str]
    limits: Limits
    points: tuple[FrontierPoint, ...]
    """Rising on the first axis and falling on the second."""

    def __post_init__(self) -> None:
        if not {*self.axes, *dict(self.limits)} <= METRICS.keys():
            raise InputError(f"a frontier's axes and limits must be among {', '.join(METRICS)}")
        if not self.points or any(getattr(point.metrics, name) is None for point in self.points for name in self.axes):
            raise InputError(f"a frontier needs at least one point, each with its {' and '.join(self.axes)}")
        super().__post_init__()

    def _usage(self) -> Sequence[GpuUsage]:
        return self.points[0].metrics.usage

    @property
    def fleet(self) -> dict[str, int]:
        """The most GPUs that it could choose from."""
        return {held.gpu: held.available or 0 for held in self.points[0].metrics.usage}

    def __repr__(self) -> str:
        return f"<ServingFrontier {self.workflow.name}: {len(self.points)} points of {' and '.join(self.axes)}>"

    def _view(self, detail: bool) -> Document:
        (x, y), ends = self.axes, (self.points[0].metrics, self.points[-1].metrics)
        names = {name: METRIC_NAMES[name] if detail else name for name in (x, y, "time_s")}

        def figure(metrics: ServingMetrics, name: str) -> str:
            return METRICS[name](getattr(metrics, name))

        gaps = [1 - each.lower_bound / value if (value := getattr(each.metrics, y)) else 0 for each in self.points]
        rows, marks = [], []
        for at in spaced(range(len(gaps)), MOST_ROWS if detail else len(gaps)):
            metrics, choices = self.points[at].metrics, variants.in_words(self.points[at].choices)
            rent = shorthand(metrics.rented)
            rows.append(
                [
                    str(at + 1) if detail else "",
                    *(figure(metrics, name) for name in names),
                    f"{gaps[at]:.1%}",
                    rent,
                    choices,
                ]
            )
            marks.append(Point(getattr(metrics, x), getattr(metrics, y), rent, str(at + 1)))
        x_title, y_title = (capital(names[name]) + _UNITS.get(name[-2:], "") for name in (x, y))
        plot = Scatter({"plans": marks}, x_title, y_title, lines=[[mark[:2] for mark in marks]])
        first, last = (f"{names[x]} {figure(end, x)} and {names[y]} {figure(end, y)}" for end in ends)
        within = f", with {goals.in_words(self.limits)}" if self.limits else ""
        return Document(
            kind="Serving frontier",
            title=f"{self.workflow.name}: {names[y]} against {names[x]}",
            subtitle=f"on up to {shorthand(self.fleet)}{within}",
            answer=f"{len(gaps):,} plans are worth choosing among. The first has {first}; the last has {last}."
            if len(gaps) > 1
            else f"One plan is the best that was found on both counts: {first}.",
            figures={
                f"Least {names[name]}": (figure(end, name), f"on {shorthand(end.rented) or 'no GPU'}")
                for name, end in zip((x, y), ends, strict=True)
            },
            certainty=[FROM_PROFILES, f"The largest gap is {max(gaps):.1%}."],
            sections=[
                section(
                    "The frontier",
                    "No plan that was found beats one of these on both axes. Lower and further left is better.",
                    plot,
                )
                if detail
                else None,
                section(
                    "What to rent for each plan",
                    Table(
                        ["plan", *names.values(), "gap", "rent", "variants"],
                        rows,
                        left=(len(names) + 2, len(names) + 3),
                    ).filled(),
                    left_out(len(rows), len(gaps), "plans"),
                    Finding("certainty", f"The gap is the most by which {names[y]} could be lower at that {names[x]}."),
                ),
            ],
            assumptions=self._assumed(),
            version=self.version,
        )


def _axes(axes: object, what: str) -> tuple[str, str]:
    if isinstance(axes, str) or not isinstance(axes, Sequence) or len(axes) != 2:
        raise InputError(f"{what} must be two metrics, such as ttff and cost, not {shown(axes)}")
    x, y = (goals.parse_metric(axis, "an axis") for axis in axes)
    if x == y:
        raise InputError(f"{what} must be two different metrics, not {x} twice")
    return x, y


_AXES = Option("its metrics", "METRIC,METRIC", _axes, lambda text, _: text.split(","))


@checked()
def serving_frontier(
    workflow: WorkflowLike,
    fleet: Annotated[FleetLike | None, FLEET] = None,
    *,
    axes: Annotated[Sequence[str], _AXES] = ("ttff_s", "cost"),
    points: Annotated[int, count("the most plans to search for", least=2, most=1000)] = 24,
    limits: Annotated[Mapping[str, float | str] | None, LIMITS] = None,
    rules: Annotated[Rules, RULES] = "deployable",
    pricing: Annotated[str | None, PRICING] = None,
    search_variants: Annotated[bool | Iterable[str], SEARCH_VARIANTS] = False,
    effort: Annotated[Effort, EFFORT] = "default",
) -> ServingFrontier:
    """The Pareto frontier of two metrics over every fleet, with the servers to rent for each point.

    Args:
        workflow: A `Workflow`, a built-in name or a path.
        fleet: The most GPUs of each type. By default, 4,096 of each that the workflow has.
        axes: Two metrics, such as `("time", "energy")`.
        points: The most plans to search for, in each variant. Each takes about as long as `plan_serving`.
        limits: As for `plan_serving`, like the rest.
        rules: The model that prices a plan.
        pricing: The workflow's price list to use.
        search_variants: Whether variants are chosen too, for each point.
        effort: How long each search may take.
    """
    x, y = axes
    loaded, most = Workflow.load(workflow), cast(goals.Limits, limits or ())
    every = {offer.name: USUAL_COUNT for offer in loaded.gpus}
    given = Job.load(loaded, rules, every if fleet is None else fleet, pricing)
    request = {
        "fleet": given.core_fleet,
        "axes": (x, y),
        "limits": most,
        "points": points,
        "effort": EFFORTS[effort],
    }
    jobs = variants.variants_of(given, search_variants)
    for job in jobs.values():
        goals.check_known(job, [x, y, *dict(most)])

    def trace(job: Job) -> Any:
        return unless_no_room(job, _core.serving_frontier(job.core, msgspec.json.encode(request)))

    traced = with_room(jobs, trace)
    plans = [(jobs[choices].metrics(plan), choices) for choices, found in traced.items() for plan in found["plans"]]
    if not plans:
        raise over_limits([(jobs[choices], solve(jobs[choices], [x], most)) for choices in traced], most, "auto")
    kept: list[FrontierPoint] = []
    for metrics, choices in sorted(plans, key=lambda plan: (getattr(plan[0], x), getattr(plan[0], y))):
        if not kept or getattr(metrics, y) < getattr(kept[-1].metrics, y):
            bound = min(_bound_at(found["bounds"], getattr(metrics, x)) for found in traced.values())
            kept.append(FrontierPoint(metrics=metrics, lower_bound=min(bound, getattr(metrics, y)), choices=choices))
    return ServingFrontier(
        axes=(x, y),
        limits=most,
        points=tuple(kept),
        workflow=given.workflow,
        rules=given.rules,
        assumptions=assumptions(given, [group for point in kept for group in point.allocation]),
        version=_core.__version__,
    )


def _bound_at(bounds: Sequence[tuple[float | None, float]], x: float) -> float:
    """A bound under a looser limit holds under this one too."""
    return max((bound for limit, bound in bounds if limit is None or limit >= x), default=math.inf)
