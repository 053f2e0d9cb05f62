"""A sweep's table in brief, for a terminal."""

import itertools
from collections.abc import Mapping

from loadmaster.results.text import headed, table
from loadmaster.sweeps.columns import Cell, Shape, as_text
from loadmaster.sweeps.rows import Rows
from loadmaster.units import format_bytes, masked

_MOST_ROWS, _MOST_REASONS, _WIDEST_CELL = 24, 3, 40
_HEADLINES = {
    "training": ("batch", "step_s", "tokens_per_s", "mfu", "days", "days_low", "days_high", "cost"),
    "batches": ("num_bins", "lower_bound", "efficiency", "steps", "imbalance", "baseline_imbalance"),
    "serving": ("gpus", "time_s", "ttff_s", "cost", "gap"),
    "placement": (
        "tokens_per_s",
        "low_tokens_per_s",
        "high_tokens_per_s",
        "bottleneck",
        "vram_bytes",
        "ram_bytes",
        "disk_bytes",
    ),
}
_SHARES = ("mfu", "efficiency", "imbalance", "baseline_imbalance", "gap")


def summary(shape: Shape, rows: Rows, counts: Mapping[str, int]) -> str:
    """The counts, the first rows with their main figures, and the first reasons for having no plan."""
    outcomes = ", ".join(f"{count:,} {status}" for status, count in counts.items() if count)
    heading = f"{len(rows):,} {shape.planner} point{'s' * (len(rows) != 1)}{': ' * bool(outcomes)}{outcomes}"
    if not (first := rows[:_MOST_ROWS]):
        return heading
    figures = [name for name in _HEADLINES[shape.planner] if any(row[name] is not None for row in first)]
    names = [*shape.grid, "status", *figures]
    lines = [[_shown(name, row[name], is_figure=name in figures) for name in names] for row in first]
    left = [index for index, name in enumerate(names) if shape.kinds[name] is str]
    body = table([list(map(masked, names)), *lines], left=left)
    if len(rows) > len(first):
        body += f"\nand {len(rows) - len(first):,} more"
    reasons = []
    for status in ("error", "infeasible"):
        failed = (
            f"row {at:,}: {masked(row['reason'] or '')}" for at, row in enumerate(rows, 1) if row["status"] == status
        )
        listed = list(itertools.islice(failed, min(counts[status], _MOST_REASONS)))
        more = counts[status] - len(listed)
        reasons += headed(status.capitalize(), listed + [f"and {more:,} more, in the column reason"] * bool(more))
    return "\n\n".join([heading, body, *reasons])


def _shown(name: str, cell: Cell, *, is_figure: bool) -> str:
    if not is_figure or not isinstance(cell, int | float):
        text = masked(as_text(cell))
        return text if len(text) <= _WIDEST_CELL else f"{text[: _WIDEST_CELL - 3]}..."
    if name.endswith("_bytes"):
        return format_bytes(cell)
    if name in _SHARES:
        return f"{cell:.1%}"
    return f"{cell:,.0f}" if isinstance(cell, int) or cell >= 100 else f"{cell:#.3g}".rstrip(".")
