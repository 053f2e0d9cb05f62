"""A sweep's best points, with its first rows, or on a page with its frontier and a heat map of each traded figure."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from loadmaster import _core
from loadmaster.registry import Figure, Measure
from loadmaster.results.document import (
    MOST_ROWS,
    MOST_SERIES,
    Block,
    Document,
    Figures,
    HeatMap,
    Listing,
    NextStep,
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
from loadmaster.sweeps.rows import Cell, Rows, Shape, as_text, in_blocks
from loadmaster.units import format_bytes

_WIDEST_CELL = 40
_MOST_ON_A_FRONTIER, _MOST_IN_THE_CLOUD = 20, 3000
_MOST_HEAT_ROWS, _MOST_HEAT_COLUMNS = 16, 8
_MOST_MESSAGES, _MOST_KINDS, _BLOCK_ROWS = 8, 1000, 4096

_Arrays = Mapping[str, NDArray[np.float64]]
_Scores = Mapping[Measure, NDArray[np.float64]]


def _first_rows(shape: Shape, rows: Rows, traded: Sequence[str]) -> Table:
    """With their main figures, and the last row after them."""
    first = rows[:MOST_ROWS] if len(rows) <= MOST_ROWS else [*rows[:MOST_ROWS], rows[-1]]
    figures = {one.name: one for one in shape.sweep.figures if one.is_headline}
    columns = [*shape.grid, "status", *figures]
    lines = [[_shown(row[name], figures.get(name)) for name in columns] for row in first]
    if len(rows) > len(first):
        lines.insert(-1, ["...", *[""] * (len(columns) - 1)])
    left = [at for at, name in enumerate(columns) if shape.kinds[name] is str]
    return Table(columns, lines, left, optional=[name for name in reversed(figures) if name not in traded])


def _shown(cell: Cell, figure: Figure | None) -> str:
    if figure is None or not isinstance(cell, int | float):
        text = as_text(cell)
        return text if len(text) <= _WIDEST_CELL else f"{text[: _WIDEST_CELL - 3]}..."
    if figure.name.endswith("_bytes"):
        return format_bytes(cell)
    if figure.is_share:
        return f"{cell:.1%}"
    return f"{cell:,.0f}" if isinstance(cell, int) or cell >= 100 else f"{cell:#.3g}".rstrip(".")


def _fixed_lines(cells: Iterable[str | None]) -> list[str]:
    """What the spec fixed. A table that was joined from several has that of each."""
    return [f"Fixed: {text}" for text in dict.fromkeys(filter(None, cells))][:_MOST_MESSAGES]


def _label(value: object) -> str:
    """A point's value, short enough for a table. The end of a path says most."""
    text = f"{value:,.10g}" if type(value) in (int, float) else as_text(value) or "(default)"
    return text if len(text) <= _WIDEST_CELL else f"...{text[3 - _WIDEST_CELL :]}"


class _Key(NamedTuple):
    """A column of the grid."""

    name: str
    values: Sequence[Any]
    """Each once: numbers rising, and text in the order of the table."""
    codes: NDArray[np.int32]
    """For each row, its place in `values`."""

    @classmethod
    def of(cls, name: str, values: list[Any], codes: NDArray[np.int32]) -> "_Key":
        if any(isinstance(value, str) for value in values):
            return cls(name, values, codes)
        order = np.argsort(np.array(values, np.float64), kind="stable")
        return cls(name, [values[at] for at in order], np.argsort(order).astype(np.int32)[codes])

    def binned(self, most: int, others: Sequence["_Key"] = ()) -> tuple[Side, NDArray[np.int64]]:
        """At most so many runs of neighbouring values, and each row's run.

        Any of `others` that has one value in each run is named too, or its effect would pass for this column's.
        """
        count = min(len(self.values), most)
        starts = np.arange(count + 1) * len(self.values) // count
        ends = ((self.values[first], self.values[after - 1]) for first, after in itertools.pairwise(starts.tolist()))
        labels = [_label(low) if low == high else f"{_label(low)} to {_label(high)}" for low, high in ends]
        run_of, title = np.searchsorted(starts, self.codes, side="right") - 1, self.name
        for other in others:
            codes = np.zeros(count, np.int32)
            codes[run_of] = other.codes
            if np.array_equal(codes[run_of], other.codes):
                title += f", {other.name}"
                labels = [f"{text}, {_label(other.values[int(at)])}" for text, at in zip(labels, codes, strict=True)]
        return Side(title, labels), run_of


class _Messages:
    """Counts those that differ only in their numbers as one, since many hold their point's own figures."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._first: dict[str, str] = {}

    def add(self, texts: Iterable[str | None]) -> None:
        """Once there are very many kinds, new ones are passed over."""
        for text, count in Counter(filter(None, texts)).items():
            if (kind := re.sub(r"[0-9][0-9,.]*", "0", text)) in self._first or len(self._first) < _MOST_KINDS:
                self._first.setdefault(kind, text)
                self._counts[kind] += count

    def commonest(self) -> list[tuple[str, int]]:
        """The first of each kind, with how many there are like it."""
        return [(self._first[kind], count) for kind, count in self._counts.most_common(_MOST_MESSAGES)]


def _scores(figures: _Arrays, measure: Measure) -> NDArray[np.float64]:
    """Each row's, of which lower is better."""
    total: NDArray[np.float64] = np.sum([figures[name] for name in measure.columns], axis=0)
    return measure.sign * total


class _Data:
    """What is said of a table, from one pass over its rows. There may be millions, so only a page keeps any of them."""

    def __init__(self, shape: Shape, rows: Rows) -> None:
        self.shape, self.sweep, self.rows = shape, shape.sweep, rows
        self.statuses, self.reasons, self.warnings = Counter[str](), _Messages(), _Messages()
        self.fixed: dict[str | None, None] = {}
        self.ratios: list[float] = []
        """The widest ends of the likely ranges in each block, over their predictions."""
        self.gaps, self.optimal, self.largest_gap = 0, 0, 0.0
        self._leaders: dict[tuple[Measure, Measure], list[tuple[float, float, int]]] = {}
        seen: dict[str, set[Any]] = {name: set() for name in shape.grid}
        for number, (block, figures) in enumerate(self._blocks()):
            self.statuses.update(block["status"])
            self.reasons.add(block["reason"])
            self.warnings.add(block["warnings"])
            if len(self.fixed) < _MOST_KINDS:
                self.fixed |= dict.fromkeys(block["fixed"])
            for name, values in seen.items():
                values.update(block[name] if len(values) < 2 else ())
            self._add_figures(figures, number * _BLOCK_ROWS)
        self.varied = [name for name, values in seen.items() if len(values) > 1]
        self.trade: Sequence[Measure] = next(((x, y) for x, y in self.sweep.trades if (x, y) in self._leaders), ())

    def _blocks(self) -> Iterator[tuple[dict[str, tuple[Any, ...]], _Arrays]]:
        """Each block by column, and its figures as arrays, with NaN where a row has none."""
        traded = (name for pair in self.sweep.trades for measure in pair for name in measure.columns)
        wanted = self.shape.figures.keys() & {"gap", *(self.sweep.likely or ()), *traded}
        for cells in in_blocks(self.rows._cells(), _BLOCK_ROWS):
            block = dict(zip(self.shape.kinds, zip(*cells, strict=True), strict=True))
            yield block, {name: np.array(block[name], np.float64) for name in wanted}

    def _add_figures(self, figures: _Arrays, first_row: int) -> None:
        for x, y in (pair for trade in self.sweep.trades for pair in itertools.permutations(trade)):
            own, other = _scores(figures, x), _scores(figures, y)
            if len(known := np.flatnonzero(np.isfinite(own + other))):
                best = int(known[np.lexsort((other[known], own[known]))[0]])
                self._leaders.setdefault((x, y), []).append((own[best], other[best], first_row + best))
        if self.sweep.likely:
            middle, low, high = (figures[name] for name in self.sweep.likely[1:])
            if (ranged := (middle > 0) & np.isfinite(low + high)).any():
                self.ratios += (low[ranged] / middle[ranged]).min(), (high[ranged] / middle[ranged]).max()
        if self.sweep.gap_of:
            gaps = figures["gap"][np.isfinite(figures["gap"])]
            self.gaps, self.optimal = self.gaps + len(gaps), self.optimal + int(np.count_nonzero(gaps <= 0))
            self.largest_gap = gaps.max(initial=self.largest_gap)

    def best(self, measure: Measure, other: Measure) -> int:
        """The first row that is best in one measure, and among those in the other."""
        return min(self._leaders[measure, other])[2]

    def words(self, measure: Measure, row: int) -> str:
        cells = self.rows[row]
        value = np.array([cells[name] for name in measure.columns], np.float64).sum()
        return measure.words(value) if np.isfinite(value) else ""

    def point(self, row: int) -> str:
        cells = self.rows[row]
        return ", ".join(f"{name} {_label(cells[name])}" for name in self.varied)

    def whole(self) -> tuple[list[_Key], _Scores]:
        """Every row's place in each column that varies, and its scores in the trade."""
        scores = {measure: np.empty(len(self.rows)) for measure in self.trade}
        codes = {name: np.empty(len(self.rows), np.int32) for name in self.varied}
        seen: dict[str, dict[Any, int]] = {name: {} for name in self.varied}
        for number, (block, figures) in enumerate(self._blocks()):
            part = slice(number * _BLOCK_ROWS, (number + 1) * _BLOCK_ROWS)
            for measure, array in scores.items():
                array[part] = _scores(figures, measure)
            for name, known in seen.items():
                codes[name][part] = [known.setdefault(value, len(known)) for value in block[name]]
        return [_Key.of(name, [*known], codes[name]) for name, known in seen.items()], scores


def view_of(shape: Shape, rows: Rows, detail: bool) -> Document:
    """The best points, and how the figures move over the grid."""
    data = _Data(shape, rows)
    planned, failed, varied = data.statuses["ok"], data.statuses["error"], data.varied
    figures: Figures = {"Points with a plan": (f"{planned:,}", f"of {len(rows):,}") if detail else None}
    answer = f"Of {counted(len(rows), 'point')}, {planned:,} can be planned."
    bests = []
    for measure, other in zip(data.trade, reversed(data.trade), strict=True):
        bests.append(best := data.best(measure, other))
        figure, most = data.words(measure, best), "lowest" if measure.sign > 0 else "highest"
        figures[f"{most.capitalize()} {measure.name}"] = figure, data.point(best)
        if detail:
            answer += f" The {most} {measure.name} is {figure}" + (f", at {data.point(best)}." if varied else ".")
    first = _first_rows(shape, rows, [name for measure in data.trade for name in measure.columns])
    sections = [] if detail else [section("", first)]
    if detail and data.trade:
        keys, scores = data.whole()
        sections = [_frontier(data, keys, scores), *_heat_maps(data, keys, scores)]
    if planned < len(rows):
        common = data.reasons.commonest()
        table = Table(["Points", "Reason, for the first of them"], [[f"{n:,}", text] for text, n in common], left=[1])
        rest = left_out(sum(count for _, count in common), len(rows) - planned, "such points")
        sections.append(section("Why points have no plan", table, rest))
    if detail and len(rows) <= MOST_ROWS:
        statuses = {at: row["status"] for at, row in enumerate(rows)}
        sections.append(section("Every point", _listed(data, statuses, "Status")))
    error = next(row["reason"] for row in rows if row["status"] == "error") if failed else ""
    return Document(
        kind=f"Sweep of {shape.planner}",
        title=counted(len(rows), f"{shape.planner} point") + (f" over {', '.join(varied)}" if varied else ""),
        subtitle="".join(filter(None, data.fixed)) if len(data.fixed) == 1 else "",
        answer=answer,
        figures=figures,
        brief=[first],
        certainty=[*_certainty(data), "Only the grid's points were planned, so a better one may lie between them."],
        sections=sections,
        warnings=[
            f"{counted(failed, 'point')} had an error, and may hide a better plan. The first: {error}"
            if failed
            else "",
            *(
                f"In {counted(count, 'row')}{', such as' * (count > 1)}: {text}"
                for text, count in data.warnings.commonest()
            ),
        ],
        assumptions=[
            *_fixed_lines(data.fixed),
            *(
                f"{name} is {_label(rows[0][name])} at every point."
                for name in shape.grid
                if rows and name not in varied
            ),
            "Each point is planned by itself, and has the assumptions that its own plan states.",
        ],
        launch=_launch(data, bests) if detail else None,
        next_step=NextStep("every row in full", ["-o results.csv"], '.save("results.csv")'),
    )


def _launch(data: _Data, rows: Sequence[int]) -> Section:
    """Of these rows, as far as the table has that."""
    blocks: list[Block | str] = []
    for figure, row in itertools.product(data.sweep.figures, dict.fromkeys(rows)):
        if figure.launches and (text := data.rows[row][figure.name]):
            blocks += [] if blocks else [f"{figure.launches} The table's column {figure.name} has each row's."]
            blocks += [f"At {data.point(row) or 'the best point'}:", Listing(text)]
    return section("Launch", *blocks)


def _certainty(data: _Data) -> Iterator[str]:
    if data.sweep.likely and data.ratios:
        yield (
            f"Each {data.sweep.likely[0]} is a prediction, whose likely range is within {min(data.ratios):.2f} to "
            f"{max(data.ratios):.2f} times it. Points that are closer than that may really be in either order."
        )
    if data.gaps:
        yield (
            f"Of the plans, {data.optimal:,} of {data.gaps:,} are proved optimal {data.sweep.gap_of}. "
            f"The largest gap to a lower bound is {data.largest_gap:.2%}."
        )


def _frontiers(scores: NDArray[np.float64], subject: _Key | None) -> dict[str, list[int]]:
    """The rows of each, along its first figure. Of equal rows it has only the first."""
    known = np.isfinite(scores).all(axis=1)
    groups = {"on the frontier": known}
    if subject:
        groups = {_label(value): known & (subject.codes == code) for code, value in enumerate(subject.values)}
    found = {}
    for name, members in groups.items():
        if len(rows := np.flatnonzero(members)):
            rows = rows[_core.undominated(scores[rows].ravel(), 2)]
            found[name] = rows[np.unique(scores[rows, 0], return_index=True)[1]].tolist()
    return found


def _frontier(data: _Data, keys: Sequence[_Key], traded: _Scores) -> Section:
    (x, y), scores = traded, np.column_stack([*traded.values()])
    places = scores * [x.sign / x.scale, y.sign / y.scale]
    subjects = [key for key in keys if key.name in data.sweep.subjects]
    subject = subjects[0] if len(subjects) == 1 and len(subjects[0].values) <= MOST_SERIES else None
    whole = _frontiers(scores, subject)
    kept = {name: spaced(rows, _MOST_ON_A_FRONTIER // len(whole)) for name, rows in whole.items()}
    numbers = {row: str(at) for at, row in enumerate((row for rows in kept.values() for row in rows), start=1)}
    others = np.setdiff1d(np.flatnonzero(np.isfinite(scores).all(axis=1)), [*numbers], assume_unique=True)
    # Steps of the golden ratio, since an even stride would keep hitting the same values of the grid.
    picks = np.arange(min(len(others), _MOST_IN_THE_CLOUD)) * (5**0.5 - 1) / 2 % 1 * len(others)
    cloud = others if len(others) <= _MOST_IN_THE_CLOUD else others[picks.astype(np.int64)]
    series = {
        name: [Point(places[row, 0], places[row, 1], data.point(row), numbers[row]) for row in rows]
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


def _listed(data: _Data, names: Mapping[int, str], heading: str) -> Table:
    """A line for each of these rows, with its name, and last the figures that are text."""
    keys, texts = data.varied, [one.name for one in data.sweep.figures if one.kind is str and not one.launches]
    header = [heading, *keys, *(capital(each.name) for each in data.trade), *map(capital, texts)]
    lines = []
    for at, name in names.items():
        row, figures = data.rows[at], (data.words(measure, at) for measure in data.trade)
        lines.append([name, *(_label(row[key]) for key in keys), *figures, *(row[text] or "" for text in texts)])
    return Table(header, lines, left=[*range(len(keys) + 1), *range(len(header) - len(texts), len(header))])


def _sides(keys: Sequence[_Key], subjects: Sequence[str]) -> Sequence[_Key]:
    """The two that tell most points apart with fewest blanks. Columns of a table of offers often go in step."""

    def sides(most: int) -> dict[str, tuple[int, NDArray[np.uint8]]]:
        binned = ((key.name, *key.binned(most)) for key in keys)
        return {name: (len(side.labels), run_of.astype(np.uint8)) for name, side, run_of in binned}

    down, across = sides(_MOST_HEAT_ROWS), sides(_MOST_HEAT_COLUMNS)

    def merit(pair: Sequence[_Key]) -> tuple[bool, float]:
        (rows, row_of), (columns, column_of) = down[pair[0].name], across[pair[1].name]
        filled = int(np.count_nonzero(np.bincount(row_of * _MOST_HEAT_COLUMNS + column_of)))
        # Without the subject as a side, each cell would merely be that of the smallest model.
        return any(key.name in subjects for key in pair), filled**2 / rows / columns

    return max(itertools.combinations(sorted(keys, key=lambda key: -len(key.values)), 2), key=merit, default=keys)


def _heat_maps(data: _Data, keys: Sequence[_Key], traded: _Scores) -> Iterator[Section]:
    if not keys:
        return
    down, *across = _sides(keys, data.sweep.subjects)
    others = [key for key in keys if all(key is not side for side in (down, *across))]
    rows, row_of = down.binned(_MOST_HEAT_ROWS, others)
    columns, column_of = across[0].binned(_MOST_HEAT_COLUMNS, others) if across else (Side("", [""]), 0 * row_of)
    is_shared = np.bincount(row_of * len(columns.labels) + column_of).max() > 1
    key = "Each cell is the best of its points. " if is_shared else ""
    key += "A stronger shade is better, the best has a frame, and a dash has no plan."
    for measure, scores in traded.items():
        best = np.full((len(rows.labels), len(columns.labels)), np.nan)
        np.fmin.at(best, (row_of, column_of), scores)
        drawn = HeatMap(rows, columns, measure.sign * best, measure.words, measure.sign)
        yield section(f"{capital(measure.name)} over the grid", drawn, Note(key))
