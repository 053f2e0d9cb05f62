"""The parts of a sizing as text."""

from collections.abc import Sequence

from loadmaster.results.text import table
from loadmaster.training.plan import TrainingPlan
from loadmaster.training.sizing.goals import may_miss, strain_of
from loadmaster.training.sizing.parts import ClusterSize, GpuSizing, SizingGoal
from loadmaster.units import format_count, format_duration, format_money

_OBJECTIVES = {"fewest": "The fewest GPUs", "cheapest": "The cheapest cluster", "fastest": "The fastest cluster"}
_MOST_FRONTIER_ROWS = 12


def days_text(days: float) -> str:
    """In the unit that reads best."""
    return format_duration(days * 86_400)


def money_text(amount: float) -> str:
    """Without the cents of a large amount."""
    return f"{amount:,.0f}" if amount >= 100 else format_money(amount)


def goal_text(goal: SizingGoal) -> str:
    """Such as `14 days and a budget of 500,000`."""
    limits = [days_text(goal.deadline_days)] if goal.deadline_days else []
    limits += [f"a budget of {money_text(goal.budget)}"] if goal.budget else []
    return " and ".join(limits) + ", even at the slow end of the likely range" * goal.cautious


def heading(plan: TrainingPlan, goal: SizingGoal) -> str:
    """What was asked."""
    job = f"{format_count(plan.tokens or 0)} tokens in rows of {plan.seq_len:,}, {plan.framework}"
    return f"{_OBJECTIVES[goal.objective]} to train {plan.model.name} within {goal_text(goal)} ({job})"


def answers(types: Sequence[GpuSizing], goal: SizingGoal) -> str:
    """A row for each type that meets the goal, and a line on how sure that is."""
    sizes = [each.size for each in types if each.size]
    lines = [_table(sizes, "layout", [str(size.layout) for size in sizes])]
    lines += [f"{each.gpu}: {_verdict(each, goal)}." for each in types]
    best = sizes[0]
    if may_miss(goal, best):
        lines.append(f"At the slow end of its likely range {best} misses the goal: `cautious` allows for that.")
    return "\n".join(lines)


def _verdict(sizing: GpuSizing, goal: SizingGoal) -> str:
    if sizing.size is None:
        return sizing.reason or "nothing was found"
    better = {"fewest": "smaller", "cheapest": "cheaper", "fastest": "faster"}[goal.objective]
    within = "" if goal.objective == "fewest" else f" up to {sizing.most_gpus:,}"
    if sizing.optimal:
        return f"no {better} count{within} would do"
    untried = f"{sizing.untried_counts:,} less round counts{within} were not tried"
    if sizing.promising_counts:
        return f"{untried}, of which {sizing.promising_counts:,} may be a little better: raise `max_searches`"
    return f"no {better} count is likely to do, but {untried}"


def frontier(sizes: Sequence[ClusterSize], goal: SizingGoal) -> str:
    """The frontier, or evenly spaced points of a long one."""
    count = min(len(sizes), _MOST_FRONTIER_ROWS)
    kept = [sizes[index * (len(sizes) - 1) // max(count - 1, 1)] for index in range(count)]
    some = f" ({count} of {len(sizes)} points)" if count < len(sizes) else ""
    meets = ["yes" if strain_of(goal, size) <= 1 else "no" for size in kept]
    return f"Time against cost{some}:\n{_table(kept, 'meets', meets)}"


def _table(sizes: Sequence[ClusterSize], last: str, last_cells: Sequence[str]) -> str:
    rows = [["GPUs", "batch", "time", "likely", "GPU hours", "cost" * any(size.cost for size in sizes), "MFU", last]]
    for size, last_cell in zip(sizes, last_cells, strict=True):
        low, high = map(days_text, size.days_range)
        likely = f"{low.removesuffix(' ' + high.partition(' ')[2])} to {high}"
        figures = [
            days_text(size.days),
            likely,
            format_count(size.gpu_hours),
            money_text(size.cost) if size.cost else "",
        ]
        rows.append([str(size), f"{size.global_batch:,}", *figures, f"{size.mfu:.1%}", last_cell])
    filled = [column for column in zip(*rows, strict=True) if any(column)]
    return table(list(zip(*filled, strict=True)), left=(0, len(filled) - 1), indent=2)
