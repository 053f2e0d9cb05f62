"""What a result has to say, as plain data. `text` and `html` render it, and every string in it is only ever text."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias, TypeVar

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
    """A paragraph in the terminal, and a part of the page. One inside another follows on without a blank line."""

    heading: str
    """On the page."""
    blocks: Sequence[Block | str]
    lead: str = ""
    """In the terminal, a line under which the blocks are indented."""


class Document(Record, frozen=True, kw_only=True):
    """A page has all of it. The terminal has the titles, the sections, the warnings and the assumptions."""

    kind: str
    title: str
    subtitle: str = ""
    joint: str = ", "
    """What the terminal puts between the two."""
    answer: str = ""
    figures: Figures
    certainty: Sequence[str] = ()
    """The gap or the error."""
    sections: Sequence[Section | None]
    warnings: Sequence[str] = ()
    assumptions: Sequence[str]
    version: str = ""
    """The loadmaster that made the result, if that says."""


class Finding(Block, frozen=True):
    """A sentence that the terminal prints where it stands, and a page moves to that part of the document."""

    part: Literal["answer", "certainty", "warnings", "assumptions"]
    text: str


class Table(Block, frozen=True):
    """Figures, but for the columns in `left`. The header may be empty. A page leaves out empty columns."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    left: Collection[int] = (0,)
    chosen: int | None = None
    """The row that a page highlights."""
    indent: int = 0

    def filled(self) -> "Table":
        """Without its empty columns."""
        kept = [at for at, column in enumerate(zip(*self.rows, strict=True)) if any(column)]
        header, *rows = ([row[at] for at in kept] if row else [] for row in (self.header, *self.rows))
        return Table(header, rows, [new for new, at in enumerate(kept) if at in self.left], self.chosen, self.indent)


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


def section(heading: str, *blocks: Block | str | None, lead: str = "") -> Section:
    """A section of the blocks that are there. A string is a sentence or several."""
    return Section(heading, [block for block in blocks if block], lead)


def spaced(items: Sequence[Item], most: int) -> list[Item]:
    """All of them, or evenly spaced ones with both ends."""
    count = min(len(items), most)
    return [items[index * (len(items) - 1) // max(count - 1, 1)] for index in range(count)]


def left_out(kept: int, total: int, what: str) -> Note | None:
    """Says so if some were."""
    return Note(f"{kept:,} of {total:,} {what} are shown.") if kept < total else None
