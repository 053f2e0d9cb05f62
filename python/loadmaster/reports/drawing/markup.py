"""HTML in which every string is text. Only `tag` makes markup, so nothing has to remember to escape."""

import html
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeAlias

from loadmaster.units import masked

_VOID = ("link", "meta")
_BLOCKS = ("body", "div", "figure", "h1", "h2", "h3", "head", "li", "meta", "p", "section", "tr")


@dataclass(frozen=True)
class Html:
    """Finished markup. It is no `str`, so joining it with text by mistake fails."""

    source: str


Content: TypeAlias = "Html | str | Iterable[Content] | None"


def tag(name: str, /, *children: Content, **attributes: str | float | None) -> Html:
    """An element. `class_` is `class` and `aria_label` is `aria-label`; an attribute that is None is left out."""
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{html.escape(masked(str(value)))}"'
        for key, value in attributes.items()
        if value is not None
    )
    rest = "" if name in _VOID else f"{_source(children)}</{name}>"
    return Html(f"<{name}{written}>{rest}" + "\n" * (name in _BLOCKS))


def percent(share: float) -> str:
    """A length or a position, kept inside its box."""
    return f"{round(100 * min(max(float(share), 0), 1), 2):g}%"


def _source(content: Content) -> str:
    if isinstance(content, Html):
        return content.source
    if isinstance(content, str):
        return html.escape(masked(content), quote=False)
    return "".join(map(_source, content or ()))
