"""Cuts a script into words and operators. Words keep their quotes, for `expansion` to read."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from loadmaster.errors import InputError
from loadmaster.training.frameworks.bash.budget import Budget

# A space after the backslash is invisible in an editor, and what was meant is plain.
_CONTINUATION = re.compile(r"\\[ \t]*\n")
_BLANK = re.compile(r"(?:[^\S\n]|\\[ \t]*\n)*(?:#[^\n]*)?")
_OPERATOR = re.compile(r"\n|&&|\|\||;;&?|;&|[0-9]?<<[<-]?|&>>?|[0-9]?[<>][>&|]?|\|&|[;&|()]")
_ORDINARY = re.compile(r"""[^\s;&|()<>\\'"`$]+""")
_IN_A_LIST = re.compile(r"""[^\s\\'"`$]+""")
_IN_QUOTES = re.compile(r'[^\\"`$]+')
_CASE_PATTERN = re.compile(r"--[^\s()|]*(?: *\| *[^\s()|]+)* *\)")
_QUOTED = {"'": re.compile(r"'[^']*'"), "`": re.compile(r"`(?:[^\\`]|\\.)*`", re.DOTALL)}
# In a substitution, a bracket in any of these closes nothing.
_COMMENT_CASE_OR_DOCUMENT = re.compile(
    r"""(?<=\s)#[^\n]*|(?<=[\s(;])(case)\s+\S{1,200}\s+in\s"""
    r"""|(?<!<)<<-?[ \t]*['"\\]?([A-Za-z_]\w*)['"]?(?=[^\n)]{0,200}\n)"""
)
_CLOSING = {"(": ")", "{": "}", "[": "]"}
_STEPS_TO_COMPILE = 20
PROCESSES = ("<(", ">(")
"""How a process substitution starts."""


class Token(NamedTuple):
    """A word, or an operator such as `&&` or the end of a line."""

    text: str
    is_word: bool
    line: int
    start: int
    end: int


@dataclass
class Redirection:
    """An operator such as `>` or `<<`, and the word after it."""

    start: int
    operator: str
    word: str
    document: str | None = None
    """The lines of a here-document."""


def tokens(text: str, budget: Budget, redirections: list[Redirection] | None = None) -> Iterator[Token]:
    """The tokens of `text`, without comments. Redirections and here-documents are added to `redirections`."""
    redirections = [] if redirections is None else redirections
    at, line, documents = 0, 1, list[Redirection]()
    redirection, starts_line, is_list, depth = "", True, False, 0
    budget.spend(characters=len(text))
    while True:
        start = _after(_BLANK, text, at)
        line += text.count("\n", at, start)
        if start == len(text):
            return
        if starts_line:
            # In a bare list of flags nobody quotes a pipeline layout, so its bars and brackets are only text.
            is_list = depth == 0 and text.startswith("--", start) and not _CASE_PATTERN.match(text, start)
        operator = None if is_list and text[start] != "\n" else _OPERATOR.match(text, start)
        if text.startswith("((", start) and not is_list:
            operator, at = None, skip_group(text, start)
        elif text.startswith(PROCESSES, start):
            operator, at = None, skip_group(text, start + 1)
        else:
            at = operator.end() if operator else _word_end(text, start, _IN_A_LIST if is_list else _ORDINARY)
        found = text[start:at]
        budget.spend(steps=1)
        starts_line = found == "\n"
        if operator and ("<" in found or ">" in found):
            redirection = found
        elif redirection and not operator:
            redirections.append(Redirection(start, redirection, found))
            if redirection.rstrip("-").endswith("<<") and "<<<" not in redirection:
                documents.append(redirections[-1])
            redirection = ""
        else:
            redirection = ""
            depth = max(depth + (found == "(") - (found == ")"), 0)
            yield Token(_CONTINUATION.sub("", found), not operator, line, start, at)
        while starts_line and documents:
            last = re.sub(r"""['"\\]""", "", documents[0].word)
            budget.spend(steps=_STEPS_TO_COMPILE + len(last))
            end = re.compile(rf"^[ \t]*{re.escape(last)}[ \t]*$", re.MULTILINE).search(text, at)
            documents.pop(0).document = _CONTINUATION.sub("", text[at : end.start() if end else None])
            at = end.end() if end else len(text)
        line += text.count("\n", start, at)


def skip_group(text: str, start: int) -> int:
    """The index after the quotation, substitution or bracket that opens at `start`."""
    opening = text[start]
    if quoted := _QUOTED.get(opening):
        if not (match := quoted.match(text, start)):
            raise _unclosed(text, start)
        return match.end()
    if opening == "$":
        return skip_group(text, start + 1) if text[start + 1 : start + 2] in _CLOSING else start + 1
    closing, at = _CLOSING.get(opening, opening), start + 1
    inner = "`$" if opening == '"' else f"`$'\"{opening}"
    while at < len(text):
        if text[at] == closing:
            return at + 1
        if text[at] in inner:
            at = skip_group(text, at)
        elif opening == '"' and text[at] != "\\":
            at = _after(_IN_QUOTES, text, at)
        elif opening == "(" and text[at] in "#c<" and (match := _COMMENT_CASE_OR_DOCUMENT.match(text, at)):
            last = "esac" if match[1] else match[2] or ""
            end = re.compile(rf"[\s;]{last}\b" if last else "").search(text, match.end())
            at = end.end() if end else len(text)
        else:
            at += 2 if text[at] == "\\" else 1
    raise _unclosed(text, start)


def _word_end(text: str, at: int, ordinary: re.Pattern[str]) -> int:
    while at < len(text):
        if text[at] == "\\":
            at = max(_after(_CONTINUATION, text, at), at + 2)
        elif text[at] in "'\"`$":
            at = skip_group(text, at)
        elif (end := _after(ordinary, text, at)) > at:
            at = end
        else:
            break
    return min(at, len(text))


def _after(pattern: re.Pattern[str], text: str, at: int) -> int:
    match = pattern.match(text, at)
    return match.end() if match else at


def _unclosed(text: str, start: int) -> InputError:
    line = text.count("\n", 0, start) + 1
    return InputError(f"line {line}: the {text[start]} is never closed")
