"""What a result has to say, as plain data. `text` and `html` render it, and every string in it is only ever text."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar

from loadmaster.errors import LoadmasterError, collecting
from loadmaster.record import Record

if TYPE_CHECKING:
    from numpy.typing import NDArray

Item = TypeVar("Item")
Figures: TypeAlias = dict[str, tuple[str, str] | None]
"""By its label, each headline figure with a note. None is left out."""

MOST_ROWS = 64
"""Of a table or of bars on a page."""
MOST_SERIES = 5
"""Of a scatter plot, with a shape each."""


class Block(Record, frozen=True):
    """A piece of a section. The terminal passes over those that it cannot show, such as charts."""


class Section(Block, frozen=True):
    """A part of the page, and a paragraph of the verbose text."""

    heading: str
    blocks: Sequence[Block | str]


class NextStep(NamedTuple):
    """What to run next, to get its `purpose`."""

    purpose: str
    words: Sequence[str]
    """Flags to add to the command that was typed, or a whole command. They are as in a `ShellCommand`."""
    in_python: str = ""


EXPORT = NextStep("the launch", ["--export"], ".export()")


class Document(Record, frozen=True, kw_only=True):
    """A page and the verbose text have all but `brief`, which on the first screen stands in for the sections."""

    kind: str
    title: str
    subtitle: str = ""
    answer: str
    figures: Figures
    brief: Sequence[Block | str | None] = ()
    """Its tables lose rows until the screen is full."""
    warnings: Sequence[str] = ()
    certainty: Sequence[str]
    """The gap or the error. The first screen has the first two."""
    sections: Sequence[Section | None]
    assumptions: Sequence[str]
    launch: Section | None = None
    """What a page ends with."""
    next_step: NextStep | None = None
    version: str = ""
    """The loadmaster that made the result, if that says."""

    def other_assumptions(self) -> list[str]:
        """Those that are not warnings too."""
        return [line for line in self.assumptions if line and line not in self.warnings]


class Table(Block, frozen=True):
    """Figures, but for the columns in `left`. The header may be empty. Empty columns are left out."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    left: Collection[int] = (0,)
    chosen: int | None = None
    """The row that a page highlights, and that the first screen always has."""
    optional: Sequence[str] = ()
    """The columns that a narrow first screen goes without, the least useful first."""

    def only(self, kept: Sequence[int]) -> "Table":
        """With these of its columns."""
        header, *rows = ([row[at] for at in kept] if row else [] for row in (self.header, *self.rows))
        return Table(header, rows, [new for new, at in enumerate(kept) if at in self.left], self.chosen, self.optional)

    def filled(self) -> "Table":
        """Without its empty columns."""
        return self.only([at for at, column in enumerate(zip(*self.rows, strict=True)) if any(column)])


class ShellCommand(Block, frozen=True):
    """Its words are quoted already, and each may be a flag with its value."""

    words: Sequence[str]


class Terms(Block, frozen=True):
    """Settings, each with what it means."""

    meanings: Sequence[tuple[str, str]]


class Bullets(Block, frozen=True):
    """A list."""

    lines: Sequence[str]


class Folded(Block, frozen=True):
    """Detail that a page opens on a click."""

    summary: str
    block: Block


class Note(Block, frozen=True):
    """Small print on a page."""

    text: str


class Listing(Block, frozen=True):
    """Text to be copied from a page."""

    text: str


class Bar(Record, frozen=True):
    """One figure among others of its kind."""

    label: str
    value: float
    text: str
    plain: bool = False
    """Whether it is there for comparison, and so is drawn faintly."""
    span: tuple[float, float] | None = None
    """Its likely range."""


class Bars(Block, frozen=True):
    """On one scale, from zero."""

    rows: Sequence[Bar]


class Stack(Record, frozen=True):
    """Parts that add up, perhaps against a limit."""

    label: str
    parts: Sequence[float]
    text: str
    limit: float | None = None


class Stacks(Block, frozen=True):
    """Parts with these `names`, on one scale unless `own_scales`. `limit` is what the legend calls the limits."""

    names: Sequence[str]
    rows: Sequence[Stack]
    limit: str = ""
    own_scales: bool = False


class Histogram(Block, frozen=True):
    """How often each of some rising whole numbers occurs."""

    values: "Sequence[int] | NDArray[Any]"
    counts: "Sequence[int] | NDArray[Any]"
    x_title: str
    y_title: str


class Profile(Block, frozen=True):
    """A column for each value, or for the largest of each run. `before` and `limit` are named lines across them."""

    values: "NDArray[Any]"
    x_title: str
    y_title: str
    name: str
    before: "tuple[str, NDArray[Any] | float] | None" = None
    limit: tuple[str, float] | None = None


class Point(NamedTuple):
    """`label` is printed beside it if there is room, and `detail` shows under the pointer."""

    x: float
    y: float
    detail: str
    label: str = ""
    chosen: bool = False


class Scatter(Block, frozen=True):
    """Each series has its own shape. Each of `lines` joins places, and `cloud` is drawn faintly behind."""

    series: Mapping[str, Sequence[Point]]
    x_title: str
    y_title: str
    lines: Sequence[Sequence[tuple[float, float]]] = ()
    cloud: Sequence[tuple[float, float]] = ()
    x_limit: tuple[str, float] | None = None
    y_limit: tuple[str, float] | None = None


class Lanes(Block, frozen=True):
    """Work over a span of seconds. Each lane has, for each kind of work, the starts and the ends."""

    title: str
    lanes: "Mapping[str, Mapping[str, tuple[NDArray[Any], NDArray[Any]]]]"
    kinds: Mapping[str, tuple[str, float]]
    """By its class in the style sheet, what each means and its share of a lane's height."""
    span_s: tuple[float, float]


class Side(Record, frozen=True):
    """The rows or the columns of a heat map."""

    title: str
    labels: Sequence[str]


class HeatMap(Block, frozen=True):
    """Better is stronger: lower if `sign` is 1, and higher if it is -1. NaN is a cell with no value."""

    rows: Side
    columns: Side
    values: "NDArray[Any]"
    words: Callable[[float], str]
    sign: int


def section(heading: str, *blocks: Block | str | None) -> Section:
    """A section of the blocks that are there. A string is a sentence or several."""
    return Section(heading, [block for block in blocks if block])


def launch_of(export: Callable[[], str], about: str) -> Section:
    """An export with its warnings, or else why there is none. `export` must write no file."""
    with collecting() as warnings:
        try:
            listing = Listing(export())
        except LoadmasterError as error:
            return section("Launch", f"There is none: {error}.")
    return section("Launch", about, Bullets(warnings) if warnings else None, listing)


def export_step(export: Callable[[], str]) -> NextStep | None:
    """For an export that may be refused."""
    return EXPORT if isinstance(launch_of(export, "").blocks[-1], Listing) else None


def spaced(items: Sequence[Item], most: int) -> list[Item]:
    """All of them, or evenly spaced ones with both ends."""
    count = min(len(items), most)
    return [items[index * (len(items) - 1) // max(count - 1, 1)] for index in range(count)]


def left_out(kept: int, total: int, what: str) -> Note | None:
    """Says so if some were."""
    return Note(f"{kept:,} of {total:,} {what} are shown.") if kept < total else None
