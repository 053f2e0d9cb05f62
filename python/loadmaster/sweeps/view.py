"""A sweep's first rows, or in detail its frontier and a heat map of each of the two figures that are traded."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from loadmaster.results.document import (
    MOST_ROWS,
    MOST_SERIES,
    Document,
    Figures,
    HeatMap,
    Note,
    Point,
    Scatter,
    Section,
    Side,
    Table,
    left_out,
    section,
    spaced,
)
from loadmaster.results.wording import capital, counted
from loadmaster.sweeps.columns import Cell, Shape, as_text
from loadmaster.sweeps.comparison import Key, Measure, SweepData, label, read_sweep
from loadmaster.sweeps.notes import SEPARATOR
from loadmaster.sweeps.pareto import undominated
from loadmaster.sweeps.pricing import pricing_note
from loadmaster.sweeps.rows import Rows
from loadmaster.units import format_bytes

_MOST_ON_A_FRONTIER, _MOST_IN_THE_CLOUD = 20, 3000
_MOST_HEAT_ROWS, _MOST_HEAT_COLUMNS = 16, 8
_MOST_MESSAGES = 8
# Points that differ in one of these do different work, so each value gets a frontier of its own.
_SUBJECTS = ("model", "workflow", "checkpoint", "lengths")
_DETAILS = {"training": "layout", "serving": "allocation", "placement": "bottleneck"}
_MOST_IN_BRIEF, _MOST_REASONS, _WIDEST_CELL = 24, 3, 40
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


def in_brief(shape: Shape, rows: Rows, counts: Mapping[str, int]) -> Document:
    """The counts, the first rows with their main figures, and the first reasons for having no plan."""
    first = rows[:_MOST_IN_BRIEF]
    figures = [name for name in _HEADLINES[shape.planner] if any(row[name] is not None for row in first)]
    names = [*shape.grid, "status", *figures]
    lines = [[_shown(name, row[name], is_figure=name in figures) for name in names] for row in first]
    table = Table(names, lines, left=[index for index, name in enumerate(names) if shape.kinds[name] is str])
    sections = (
        [section("", table, f"and {len(rows) - len(first):,} more" if len(rows) > len(first) else None)]
        if first
        else []
    )
    if note := pricing_note(first):
        sections.append(section("", note))
    for status in filter(counts.get, ("error", "infeasible")):
        failed = (f"row {at:,}: {row['reason'] or ''}" for at, row in enumerate(rows, 1) if row["status"] == status)
        listed = list(itertools.islice(failed, min(counts[status], _MOST_REASONS)))
        if more := counts[status] - len(listed):
            listed.append(f"and {more:,} more, in the column reason")
        sections.append(section("", *listed, lead=f"{status.capitalize()}:"))
    outcomes = ", ".join(f"{count:,} {status}" for status, count in counts.items() if count)
    title = counted(len(rows), f"{shape.planner} point")
    return Document(
        kind=f"Sweep of {shape.planner}",
        title=title,
        joint=": ",
        subtitle=outcomes,
        figures={},
        sections=sections,
        assumptions=(),
    )


def _shown(name: str, cell: Cell, *, is_figure: bool) -> str:
    if not is_figure or not isinstance(cell, int | float):
        text = as_text(cell)
        return text if len(text) <= _WIDEST_CELL else f"{text[: _WIDEST_CELL - 3]}..."
    if name.endswith("_bytes"):
        return format_bytes(cell)
    if name in _SHARES:
        return f"{cell:.1%}"
    return f"{cell:,.0f}" if isinstance(cell, int) or cell >= 100 else f"{cell:#.3g}".rstrip(".")


def in_detail(shape: Shape, rows: Rows) -> Document:
    """The best points, and how the figures move over the grid. It takes a pass over all the rows."""
    data = read_sweep(shape, rows)
    planned, failed = data.statuses["ok"], data.statuses["error"]
    figures: Figures = {"Points with a plan": (f"{planned:,}", f"of {len(rows):,}")}
    answer = f"Of {counted(len(rows), 'point')}, {planned:,} can be planned."
    for measure, other in zip(data.trade or (), reversed(data.trade or ()), strict=True):
        best = int(np.lexsort((_scores(data, other), _scores(data, measure)))[0])
        figure, most = measure.words(data.figures[measure.column][best]), "lowest" if measure.sign > 0 else "highest"
        figures[f"{most.capitalize()} {measure.name}"] = figure, _point(data, best)
        answer += f" The {most} {measure.name} is {figure}" + (f", at {_point(data, best)}." if data.keys else ".")
    sections = [_frontier(data, *data.trade), *_heat_maps(data)] if data.trade else []
    if planned < len(rows):
        sections.append(_failures(data, len(rows) - planned))
    if len(rows) <= MOST_ROWS:
        sections.append(
            section("Every point", _listed(data, {at: row["status"] for at, row in enumerate(rows)}, "Status"))
        )
    constant = [name for name in shape.grid if rows and all(name != key.name for key in data.keys)]
    return Document(
        kind=f"Sweep of {shape.planner}",
        title=_title(data),
        answer=answer,
        figures=figures,
        certainty=[*_certainty(data), "Only the grid's points were planned, so a better one may lie between them."],
        sections=sections,
        warnings=[
            f"{counted(failed, 'point')} had an error, and may hide a better plan." if failed else "",
            *(
                f"In {counted(count, 'row')}, such as: {text}"
                for text, count in data.warnings.commonest(_MOST_MESSAGES)
            ),
        ],
        assumptions=[
            *(f"Fixed: {text.replace(SEPARATOR, '; ')}." for text in data.fixed[:_MOST_MESSAGES]),
            *(f"{name} is {label(rows[0][name])} at every point." for name in constant),
            "Each point is planned by itself, and has the assumptions that its own plan states.",
        ],
    )


def _title(data: SweepData) -> str:
    entries = (entry.partition("=") for entry in data.fixed[0].split(SEPARATOR)) if len(data.fixed) == 1 else ()
    subject = next((f"{label(value)}: " for name, _, value in entries if name in _SUBJECTS), "")
    over = f" over {', '.join(key.name for key in data.keys)}" if data.keys else ""
    return subject + counted(len(data.rows), "point") + over


def _scores(data: SweepData, measure: Measure) -> NDArray[np.float64]:
    return measure.sign * data.figures[measure.column]


def _point(data: SweepData, row: int) -> str:
    return ", ".join(f"{key.name} {label(key.values[key.codes[row]])}" for key in data.keys)


def _certainty(data: SweepData) -> Iterator[str]:
    figures = data.figures
    for name, low, high, what in (
        ("step_s", "step_low_s", "step_high_s", "time"),
        ("tokens_per_s", "low_tokens_per_s", "high_tokens_per_s", "speed"),
    ):
        if low in figures and (known := (figures[name] > 0) & np.isfinite(figures[low] + figures[high])).any():
            least, most = (figures[end][known] / figures[name][known] for end in (low, high))
            yield (
                f"Each {what} is a prediction, whose likely range is within {least.min():.2f} to {most.max():.2f} "
                "times it. Points that are closer than that may really be in either order."
            )
    if "gap" in figures and len(gaps := figures["gap"][np.isfinite(figures["gap"])]):
        aim = " in their number of rows" if "num_bins" in figures else " for their own objective"
        yield (
            f"Of the plans, {np.count_nonzero(gaps <= 0):,} of {len(gaps):,} are proved optimal{aim}. "
            f"The largest gap to a lower bound is {gaps.max():.2%}."
        )


def _frontiers(scores: NDArray[np.float64], subject: Key | None) -> dict[str, list[int]]:
    """The rows of each, along its first figure. Of equal rows it has only the first."""
    known = np.isfinite(scores).all(axis=1)
    groups = {"on the frontier": known}
    if subject:
        groups = {label(value): known & (subject.codes == code) for code, value in enumerate(subject.values)}
    found = {}
    for name, members in groups.items():
        if len(rows := np.flatnonzero(members)):
            rows = rows[undominated(scores[rows])]
            found[name] = rows[np.unique(scores[rows, 0], return_index=True)[1]].tolist()
    return found


def _frontier(data: SweepData, x: Measure, y: Measure) -> Section:
    scores = np.column_stack([_scores(data, x), _scores(data, y)])
    places = scores * [x.sign / x.scale, y.sign / y.scale]
    subjects = [key for key in data.keys if key.name in _SUBJECTS]
    subject = subjects[0] if len(subjects) == 1 and len(subjects[0].values) <= MOST_SERIES else None
    whole = _frontiers(scores, subject)
    kept = {name: spaced(rows, _MOST_ON_A_FRONTIER // len(whole)) for name, rows in whole.items()}
    numbers = {row: str(at) for at, row in enumerate((row for rows in kept.values() for row in rows), start=1)}
    others = np.setdiff1d(np.flatnonzero(np.isfinite(scores).all(axis=1)), [*numbers], assume_unique=True)
    # Steps of the golden ratio, since an even stride would keep hitting the same values of the grid.
    picks = np.arange(min(len(others), _MOST_IN_THE_CLOUD)) * (5**0.5 - 1) / 2 % 1 * len(others)
    cloud = others if len(others) <= _MOST_IN_THE_CLOUD else others[picks.astype(np.int64)]
    series = {
        name: [Point(places[row, 0], places[row, 1], _point(data, row), numbers[row]) for row in rows]
        for name, rows in kept.items()
    }
    titles = [capital(each.name) + (f", in {each.unit}" if each.unit else "") for each in (x, y)]
    lines = [[point[:2] for point in points] for points in series.values()]
    better = f"{'Lower' if y.sign > 0 else 'Higher'} and further {'left' if x.sign > 0 else 'right'} is better."
    return section(
        "The frontier",
        f"The points that no other {f'with the same {subject.name} ' if subject else ''}beats on both. {better}",
        Scatter(series, titles[0], titles[1], lines=lines, cloud=places[cloud].tolist()),
        Note(f"It compares points whose {subjects[0].name} differs.") if subjects and not subject else None,
        left_out(len(cloud), len(others), "other points"),
        _listed(data, numbers, "Point"),
        left_out(len(numbers), sum(map(len, whole.values())), "points of the frontier"),
    )


def _listed(data: SweepData, names: Mapping[int, str], heading: str) -> Table:
    """A line for each of these rows, with its name."""
    detail, measures = _DETAILS.get(data.planner, ""), data.trade or ()

    def line(row: int) -> list[str]:
        own = data.rows[row]
        values = ((each, data.figures[each.column][row]) for each in measures)
        figures = (each.words(value) if np.isfinite(value) else "" for each, value in values)
        return [names[row], *(label(own[key.name]) for key in data.keys), *figures, own.get(detail) or ""]

    header = [
        heading,
        *(key.name for key in data.keys),
        *(capital(each.name) for each in measures),
        detail.capitalize(),
    ]
    return Table(header, [*map(line, names)], left=[*range(len(data.keys) + 1), len(header) - 1])


def _sides(keys: Sequence[Key]) -> Sequence[Key]:
    """The two that tell most points apart with fewest blanks. Columns of a table of offers often go in step."""

    def sides(most: int) -> dict[str, tuple[int, NDArray[np.uint8]]]:
        binned = ((key.name, *key.binned(most)) for key in keys)
        return {name: (len(side.labels), run_of.astype(np.uint8)) for name, side, run_of in binned}

    down, across = sides(_MOST_HEAT_ROWS), sides(_MOST_HEAT_COLUMNS)

    def merit(pair: Sequence[Key]) -> tuple[bool, float]:
        (rows, row_of), (columns, column_of) = down[pair[0].name], across[pair[1].name]
        filled = int(np.count_nonzero(np.bincount(row_of * _MOST_HEAT_COLUMNS + column_of)))
        # Without the subject as a side, each cell would merely be that of the smallest model.
        return any(key.name in _SUBJECTS for key in pair), filled**2 / rows / columns

    return max(itertools.combinations(sorted(keys, key=lambda key: -len(key.values)), 2), key=merit, default=keys)


def _heat_maps(data: SweepData) -> Iterator[Section]:
    if not data.keys:
        return
    down, *across = _sides(data.keys)
    others = [key for key in data.keys if all(key is not side for side in (down, *across))]
    rows, row_of = down.binned(_MOST_HEAT_ROWS, others)
    columns, column_of = across[0].binned(_MOST_HEAT_COLUMNS, others) if across else (Side("", [""]), 0 * row_of)
    is_shared = np.bincount(row_of * len(columns.labels) + column_of).max() > 1
    key = "Each cell is the best of its points. " if is_shared else ""
    key += "A stronger shade is better, the best has a frame, and a dash has no plan."
    for measure in data.trade or ():
        best = np.full((len(rows.labels), len(columns.labels)), np.nan)
        np.fmin.at(best, (row_of, column_of), _scores(data, measure))
        drawn = HeatMap(rows, columns, measure.sign * best, measure.words, measure.sign)
        yield section(f"{capital(measure.name)} over the grid", drawn, Note(key))


def _failures(data: SweepData, failed: int) -> Section:
    common = data.reasons.commonest(_MOST_MESSAGES)
    return section(
        "Why points have no plan",
        Table(
            ["Points", "Reason, for the first of them"], [[f"{count:,}", reason] for reason, count in common], left=[1]
        ),
        left_out(sum(count for _, count in common), failed, "such points"),
    )
