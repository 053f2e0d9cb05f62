"""The frame that every report shares, and its blocks of text."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib.resources import files
from typing import TypeAlias, TypeVar

from loadmaster._core import __version__
from loadmaster.reports.drawing.markup import Content, Html, tag

Item = TypeVar("Item")
Figures: TypeAlias = dict[str, tuple[str, str] | None]
"""By its label, each headline figure with a note. None is left out."""

MOST_ROWS = 64
_LONGEST_UNBROKEN, _PHONE_CHARACTERS = 24, 38
# The browser then refuses any script and any request, whatever the page holds.
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"


@dataclass(frozen=True, kw_only=True)
class Page:
    """No page can be made without its gap or error, and its assumptions."""

    kind: str
    title: str
    answer: str
    figures: Figures
    certainty: Sequence[str]
    warnings: Sequence[str] = ()
    evidence: Content
    assumptions: Sequence[str]
    version: str = ""
    """The loadmaster that made the result, if that says."""

    def html(self) -> str:
        """The whole document."""
        head = tag(
            "head",
            tag("meta", charset="utf-8"),
            tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
            tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
            tag("title", f"{self.kind}: {self.title}"),
            tag("link", rel="icon", href="data:,"),
            tag("style", Html(files("loadmaster.results").joinpath("style.css").read_text(encoding="utf-8"))),
        )
        tiles = (
            tag("div", tag("dt", label), tag("dd", figure[0]), tag("dd", figure[1], class_="note"))
            for label, figure in self.figures.items()
            if figure
        )
        main = tag(
            "main",
            tag("p", self.kind, class_="kind"),
            tag("h1", self.title),
            tag("p", self.answer, class_="answer"),
            tag("dl", tiles, class_="figures"),
            tag("aside", tag("h2", "Warnings"), bullets(self.warnings), class_="warning") if self.warnings else None,
            tag("aside", tag("h2", "How sure this is"), bullets(self.certainty)),
            self.evidence,
            section("Assumptions", bullets(self.assumptions)),
            tag("footer", f"Made with loadmaster {self.version or __version__}"),
        )
        return f"<!doctype html>\n{tag('html', head, tag('body', main), lang='en').source}\n"


def section(heading: str, *content: Content) -> Html:
    """One piece of evidence. A string among its content is a paragraph."""
    parts = (tag("p", part) if part and isinstance(part, str) else part for part in content)
    return tag("section", tag("h2", heading), parts)


def note(text: str) -> Html:
    """A paragraph of small print."""
    return tag("p", text, class_="note")


def bullets(lines: Iterable[str]) -> Html:
    """A list of the lines that are not empty."""
    return tag("ul", (tag("li", line) for line in lines if line))


def terms(meanings: Iterable[tuple[str, str]]) -> Html:
    """Settings, each with what it means."""
    return tag("dl", (tag("div", tag("dt", term), tag("dd", meaning)) for term, meaning in meanings), class_="terms")


def capital(words: str) -> str:
    """`str.capitalize` would lower the rest, as in GPU."""
    return words[:1].upper() + words[1:]


def between(low: str, high: str) -> str:
    """A range of two quantities, with their unit once if it is the same."""
    return f"{low.removesuffix(' ' + high.partition(' ')[2])} to {high}"


def listing(text: str) -> Html:
    """Text to be copied."""
    return tag("pre", ([line, Html("\n")] for line in text.splitlines()))


def folded(summary: str, *content: Content) -> Html:
    """Detail that opens on a click."""
    return tag("details", tag("summary", summary), content)


def spaced(items: Sequence[Item], most: int) -> list[Item]:
    """All of them, or evenly spaced ones with both ends."""
    count = min(len(items), most)
    return [items[index * (len(items) - 1) // max(count - 1, 1)] for index in range(count)]


def partial(kept: int, total: int, what: str) -> Html | None:
    """Says so if some were left out."""
    return note(f"{kept:,} of {total:,} {what} are shown.") if kept < total else None


def table(
    header: Sequence[str], rows: Sequence[Sequence[str]], *, text: Iterable[int] = (0,), chosen: int | None = None
) -> Content:
    """Figures, but for the columns in `text`. Empty columns are left out, and so is the end of a long table."""
    kept, words = rows[:MOST_ROWS], set(text)
    filled = [at for at in range(len(header)) if any(row[at] for row in kept)]
    kinds = {
        at: ("text prose" if any(len(row[at]) > _LONGEST_UNBROKEN for row in kept) else "text") if at in words else None
        for at in filled
    }
    head = tag("tr", (tag("th", header[at], class_=kinds[at], scope="col") for at in filled))
    # On a phone, each row of a wide table becomes a card, whose cells need their own labels.
    widths = (max(map(len, [*header[at].split(), *(row[at] for row in kept)])) + 2 for at in filled)
    is_wide = sum(widths) > _PHONE_CHARACTERS

    def cells(row: Sequence[str]) -> Content:
        return (tag("td", row[at], class_=kinds[at], data_label=header[at] if is_wide else None) for at in filled)

    body = (tag("tr", cells(row), class_="chosen" if index == chosen else None) for index, row in enumerate(kept))
    whole = scrolling(tag("table", tag("thead", head), tag("tbody", body), class_="cards" if is_wide else None))
    return [whole, partial(len(kept), len(rows), "rows")] if kept else None


def scrolling(content: Content) -> Html:
    """A box that scrolls sideways, so that the page never does."""
    return tag("div", content, class_="scroll", tabindex=0)
