"""The page of a cluster's sizing."""

from collections.abc import Sequence

from loadmaster.reports.drawing.markup import Content, Html
from loadmaster.reports.drawing.page import MOST_ROWS, Page, between, folded, note, partial, section, spaced, table
from loadmaster.reports.drawing.scatter import Point, scatter
from loadmaster.reports.pages import estimates, training
from loadmaster.training.sizing import ClusterSizing
from loadmaster.training.sizing.goals import may_miss, strain_of
from loadmaster.training.sizing.parts import ClusterSize, GpuSizing, SizingGoal
from loadmaster.training.sizing.summary import days_text, goal_text, money_text
from loadmaster.units import format_count

_BEST = {"fewest": "smallest", "cheapest": "cheapest", "fastest": "fastest"}


def sizing_page(sizing: ClusterSizing) -> Page:
    """How many GPUs to get, what other counts would give, and the plan for the best."""
    best, goal, plan = sizing.best, sizing.goal, sizing.plan
    of_the_plan = estimates.figures(plan.best)
    is_tight = may_miss(goal, best)
    return Page(
        kind="Cluster sizing",
        title=f"{plan.model.name} within {goal_text(goal)}",
        answer=f"The {_BEST[goal.objective]} cluster that was found to meet the goal is {best.gpus:,} {best.gpu}. "
        f"It trains {format_count(plan.tokens or 0)} tokens in {days_text(best.days)}.",
        figures={
            "GPUs": (f"{best.gpus:,}", best.gpu),
            "Whole run": (days_text(best.days), f"likely {_likely(best)}"),
            **{name: of_the_plan[name] for name in ("Cost", "One step", "Use of the GPUs", "Memory")},
        },
        certainty=[*map(_search, sizing.types), *training.certainty(plan)],
        warnings=[f"At the slow end of its likely range, {best} misses the goal."] * is_tight,
        evidence=[
            section(
                "The best size of each type", _sizes([each.size for each in sizing.types if each.size], goal, best)
            ),
            _frontier(sizing),
            training.evidence(plan),
        ],
        assumptions=training.assumptions(plan),
        version=plan.version,
    )


def _likely(size: ClusterSize) -> str:
    return between(*map(days_text, size.days_range))


def _search(sizing: GpuSizing) -> str:
    if sizing.size is None:
        return f"{sizing.gpu} cannot meet the goal: {sizing.reason or 'nothing was found'}."
    if sizing.optimal:
        return f"{sizing.gpu}: no other count up to {sizing.most_gpus:,} would do better."
    return (
        f"{sizing.gpu}: {sizing.untried_counts:,} counts up to {sizing.most_gpus:,} were not tried, "
        f"and {sizing.promising_counts or 'none'} of them may be a little better."
    )


def _sizes(sizes: Sequence[ClusterSize], goal: SizingGoal, best: ClusterSize) -> Content:
    rows = [
        [
            str(size),
            days_text(size.days),
            money_text(size.cost) if size.cost else "",
            "yes" if strain_of(goal, size) <= 1 else "no",
            _likely(size),
            format_count(size.gpu_hours),
            f"{size.global_batch:,}",
            f"{size.mfu:.1%}",
        ]
        for size in sizes
    ]
    header = ["GPUs", "Time", "Cost", "In goal", "Likely", "GPU hours", "Batch", "MFU"]
    return table(header, rows, chosen=sizes.index(best) if best in sizes else None)


def _frontier(sizing: ClusterSizing) -> Html:
    goal, best, frontier = sizing.goal, sizing.best, spaced(sizing.frontier, MOST_ROWS)
    sizes = list(dict.fromkeys([*frontier, *(each.size for each in sizing.types if each.size)]))
    is_priced = all(size.cost for size in sizes)

    def place(size: ClusterSize) -> tuple[float, float]:
        return size.days, size.cost if is_priced and size.cost else size.gpu_hours

    series: dict[str, list[Point]] = {}
    for size in sizes:
        point = Point(*place(size), f"{size}: {days_text(size.days)}", f"{size.gpus:,}", size == best)
        series.setdefault(size.gpu, []).append(point)
    plot = scatter(
        series,
        "Days",
        "Cost" if is_priced else "GPU hours",
        lines=[[*map(place, frontier)]] if is_priced or len(series) == 1 else (),
        x_limit=("deadline", goal.deadline_days) if goal.deadline_days else None,
        y_limit=("budget", goal.budget) if goal.budget and is_priced else None,
    )
    return section(
        "Time against cost",
        "The sizes that no other beats on both, and each type's best. Lower and further left is better.",
        plot,
        note("Each number is a count of GPUs, and the ring marks the answer."),
        partial(len(frontier), len(sizing.frontier), "sizes"),
        folded("The figures", _sizes(frontier, goal, best)),
    )
