"""The pages of a serving plan, a frontier and a fleet for a rate of requests."""

from loadmaster.batches.summary import counted
from loadmaster.reports.drawing.bars import Stack, stacks
from loadmaster.reports.drawing.markup import Content
from loadmaster.reports.drawing.page import MOST_ROWS, Figures, Page, capital, note, partial, section, spaced, table
from loadmaster.reports.drawing.scatter import Point, scatter
from loadmaster.reports.pages import servers
from loadmaster.serving import goals, variants
from loadmaster.serving.frontier import FrontierPoint, ServingFrontier
from loadmaster.serving.goals import METRICS, Limits
from loadmaster.serving.metrics import figures_in_words
from loadmaster.serving.plan import ServingPlan
from loadmaster.serving.saved import ServingResult
from loadmaster.serving.scaling import ServingCapacity, StageCapacity
from loadmaster.serving.solving import broken
from loadmaster.units import format_count, format_energy, format_money, format_seconds

_NAMES = {
    "time_s": "total time",
    "first_chunk_s": "time to the first chunk",
    "ttff_s": "time to first frame",
    "tbf_s": "time between frames",
    "energy_j": "energy",
    "cost": "cost",
    "cost_gpus": "cost of the GPUs in use",
    "gpus": "number of GPUs",
}
_UNITS = {"_s": ", in seconds", "_j": ", in joules"}
_FROM_PROFILES = "Times come from the workflow's profiles, and are only as right as those."


def serving_page(plan: ServingPlan) -> Page:
    """Where the GPUs go, beside the naive plan."""
    metrics = plan.metrics
    objective = " \N{MULTIPLICATION SIGN} ".join(_NAMES[name] for name in goals.factors(plan.objective))
    priced = "" if metrics.cost is None else f" and costs {format_money(metrics.cost)}"
    answer = f"On {counted(metrics.gpus, 'GPU')}, one request takes {format_seconds(metrics.time_s)}{priced}."
    if plan.solver != "naive" and plan.value:
        ratio = goals.value_of(plan.baseline, plan.objective) / plan.value
        answer += f" The aim is the least {objective}, which for the naive plan is {format_count(ratio)} times as high."
    if plan.optimal:
        gap = f"The plan is optimal: it is proved that no allocation has a lower {objective}."
    else:
        gap = f"No allocation has a {objective} that is more than {max(plan.gap, 0.001):.1%} lower."
    choices = [
        [variants.in_words(x.choices), "no plan" if x.value is None else f"{x.value:,.6g}"] for x in plan.variants
    ]
    return Page(
        kind="Serving plan",
        title=f"{plan.workflow.name} on {servers.in_words(plan.fleet)}",
        answer=answer,
        figures=_figures(plan),
        certainty=[gap, _FROM_PROFILES],
        evidence=[
            servers.stages(metrics),
            servers.servers(metrics.servers, metrics.usage, [group.stage for group in metrics.groups]),
            None if plan.solver == "naive" else _against_naive(plan),
            section("Variants", table(["Choices", capital(objective)], choices, chosen=0)) if choices else None,
        ],
        assumptions=[*_limits(plan.limits), *plan._assumed()],
        version=plan.version,
    )


def frontier_page(frontier: ServingFrontier) -> Page:
    """What each step on one axis costs on the other."""
    (x, y), ends = frontier.axes, (frontier.points[0], frontier.points[-1])
    kept = spaced(list(enumerate(frontier.points, start=1)), MOST_ROWS)
    names = list(dict.fromkeys((x, y, "time_s")))

    def figure(point: FrontierPoint, name: str) -> str:
        return METRICS[name](getattr(point.metrics, name))

    def gap(point: FrontierPoint) -> float:
        return max(1 - point.lower_bound / value, 0.0) if (value := getattr(point.metrics, y)) else 0.0

    points = [
        Point(getattr(each.metrics, x), getattr(each.metrics, y), servers.in_words(each.metrics.rented), str(number))
        for number, each in kept
    ]
    rows = [
        [
            str(number),
            *(figure(each, name) for name in names),
            f"{gap(each):.1%}",
            servers.in_words(each.metrics.rented),
            variants.in_words(each.choices),
        ]
        for number, each in kept
    ]
    titles = [capital(_NAMES[name]) + _UNITS.get(name[-2:], "") for name in (x, y)]
    first, last = (f"{_NAMES[x]} {figure(end, x)} and {_NAMES[y]} {figure(end, y)}" for end in ends)
    header = ["Plan", *(capital(_NAMES[name]) for name in names), "Gap", "Rent", "Variants"]
    return Page(
        kind="Serving frontier",
        title=f"{frontier.workflow.name}: {_NAMES[y]} against {_NAMES[x]}",
        answer=f"{len(frontier.points):,} plans are worth choosing among. The first has {first}; the last has {last}."
        if len(frontier.points) > 1
        else f"One plan is the best that was found on both counts: {first}.",
        figures={
            f"Least {_NAMES[name]}": (figure(end, name), f"on {servers.in_words(end.metrics.rented)}")
            for name, end in zip((x, y), ends, strict=True)
        },
        certainty=[
            f"At each plan's {_NAMES[x]}, no allocation's {_NAMES[y]} is lower by more than its gap. "
            f"The largest gap is {max(map(gap, frontier.points)):.1%}.",
            _FROM_PROFILES,
        ],
        evidence=[
            section(
                "The frontier",
                "No plan that was found beats one of these on both axes. Lower and further left is better.",
                scatter({"plans": points}, titles[0], titles[1], lines=[[point[:2] for point in points]]),
            ),
            section(
                "What to rent for each plan",
                table(header, rows, text=(0, len(header) - 2, len(header) - 1)),
                partial(len(kept), len(frontier.points), "plans"),
            ),
        ],
        assumptions=[
            f"Up to {servers.in_words(frontier.fleet)} can be had.",
            *_limits(frontier.limits),
            *frontier._assumed(),
        ],
        version=frontier.version,
    )


def capacity_page(capacity: ServingCapacity) -> Page:
    """The fleet that keeps up."""
    rate, hourly, needs = capacity.requests_per_minute, capacity.cost_per_hour, capacity.stages
    busy = [
        Stack(f"{need.stage} on {_each_on(need)}", [need.utilization], f"{need.utilization:.0%}", capacity.utilization)
        for need in needs
    ]
    rows = [
        [
            need.stage,
            f"{need.replicas:,}" if need.replicas else "",
            _each_on(need),
            f"{need.gpus:,}",
            format_seconds(need.time_s),
        ]
        for need in needs
    ]
    used, machines = sum(held.used for held in capacity.usage), sum(held.servers for held in capacity.usage)
    return Page(
        kind="Serving capacity",
        title=f"{capacity.workflow.name} at {rate:,g} a minute",
        answer=f"Rent {servers.in_words(capacity.rented)} to keep up, "
        f"with no stage more than {capacity.utilization:.0%} busy.",
        figures={
            "GPUs in use": (f"{used:,}", f"in {counted(machines, 'server')}"),
            "Cost an hour": None
            if hourly is None
            else (format_money(hourly), f"for all of them{_at_prices(capacity)}"),
            "Cost a request": (format_money(hourly / 60 / rate), "at this rate") if hourly and rate else None,
        },
        certainty=[
            "This scales one allocation up to the rate. It has no bound: another allocation may need fewer GPUs.",
            _FROM_PROFILES,
        ],
        evidence=[
            section(
                "GPUs of each stage",
                servers.gpus_by_stage([(need.stage, need.gpu, need.gpus) for need in needs]),
                table(["Stage", "Replicas", "Each on", "GPUs", "Busy a request"], rows),
            ),
            section("How busy each stage is", stacks(["share of the time"], busy, limit="the target")),
            servers.servers(capacity.servers, capacity.usage, [need.stage for need in needs]),
        ],
        assumptions=[
            *(f"{share:.0%} of the output has {name}={choice}." for name, choice, share in capacity.mix),
            *capacity._assumed(),
        ],
        version=capacity.version,
    )


def _at_prices(result: ServingResult) -> str:
    return f", at {result.pricing} prices" if result.pricing else ""


def _each_on(need: StageCapacity) -> str:
    return f"{need.devices} {need.gpu}" if need.devices else need.gpu


def _limits(limits: Limits) -> list[str]:
    return [f"The {_NAMES[name]} may be at most {METRICS[name](most)}." for name, most in limits]


def _figures(plan: ServingPlan) -> Figures:
    metrics, plays = plan.metrics, bool(plan.workflow.playback_s)
    after = "with no unit late after it" if plan.units_checked else "but playback may stall after it"
    return {
        "Total time": (format_seconds(metrics.time_s), "for one request"),
        "Time to first frame": (format_seconds(metrics.ttff_s), after) if plays else None,
        "Cost": None
        if metrics.cost is None
        else (format_money(metrics.cost), f"billed by whole servers{_at_prices(plan)}"),
        "Energy": None if metrics.energy_j is None else (format_energy(metrics.energy_j), "for one request"),
        "GPUs": (f"{metrics.gpus:,}", f"in {counted(sum(held.servers for held in metrics.usage), 'server')}"),
    }


def _against_naive(plan: ServingPlan) -> Content:
    naive, over = figures_in_words(plan.baseline), broken(plan.baseline, plan.limits)
    rows = [[capital(label), ours, naive.get(label, "")] for label, ours in figures_in_words(plan.metrics).items()]
    return section(
        "Against the naive plan",
        table(["", "This plan", "Naive"], rows),
        note("The naive plan shares out the whole fleet by a fixed rule, and heeds neither the aim nor the limits."),
        f"It does not keep {goals.in_words(over)}." if over else None,
    )
