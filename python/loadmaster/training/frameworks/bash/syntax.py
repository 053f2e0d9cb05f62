"""A script as a tree of commands."""

import re
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeAlias

from loadmaster.errors import InputError
from loadmaster.training.frameworks.bash.budget import Budget
from loadmaster.training.frameworks.bash.sources import Place
from loadmaster.training.frameworks.bash.tokens import Redirection, Token, tokens

ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.DOTALL | re.ASCII)
_SEPARATORS = ("\n", ";", "&", "|", "|&")
_CASE_ENDS = (";;", ";&", ";;&")


@dataclass
class Command:
    """A simple command, or only assignments."""

    place: Place
    words: list[str] = field(default_factory=list)
    arrays: list[tuple[str, list[str]]] = field(default_factory=list)
    """Each `NAME=` or `NAME+=`, with the words in its brackets."""
    redirections: list[Redirection] = field(default_factory=list)


@dataclass
class Choice:
    """An `if`. `a && b` and `a || b` are choices too."""

    test: "Block"
    then: "Block"
    otherwise: "Block"
    is_chain: bool = False
    """Whether the test's outcome stands when its branch is empty."""


@dataclass
class Case:
    """A `case`, with each branch's patterns."""

    place: Place
    word: str
    branches: list[tuple[list[str], "Block"]]


@dataclass
class Loop:
    """A `for`, whose head is `NAME in WORDS`, or a `while` or an `until`, which has a test."""

    place: Place
    """Of the whole loop."""
    head: list[str]
    test: "Block"
    goes_on_if: bool
    body: "Block"


@dataclass
class Function:
    """The definition of a function."""

    name: str
    body: "Block"


@dataclass
class Subshell:
    """Commands in round brackets, whose assignments end with them."""

    body: "Block"


Block: TypeAlias = list[Command | Choice | Case | Loop | Function | Subshell]


def parse(text: str, budget: Budget, locate: Callable[[int, int], Place]) -> Block:
    """Raises InputError, with the line, for a quotation or a block that is never closed."""
    redirections: list[Redirection] = []
    return _Parser(list(tokens(text, budget, redirections)), redirections, locate).block()


class _Parser:
    def __init__(
        self, found: list[Token], redirections: list[Redirection], locate: Callable[[int, int], Place]
    ) -> None:
        self._redirections = redirections
        self._tokens = [*found, Token("", False, 0, 0, 0)]
        self._at = 0
        self._locate = locate

    def _since(self, first: Token) -> Place:
        return self._locate(first.start, self._tokens[self._at - 1].end)

    @property
    def _next(self) -> Token:
        return self._tokens[self._at]

    def _take(self) -> Token:
        token = self._next
        self._at = min(self._at + 1, len(self._tokens) - 1)
        return token

    def _skip(self, *texts: str) -> None:
        while self._next.text in texts:
            self._take()

    def _words(self) -> list[str]:
        words = []
        while self._next.is_word:
            words.append(self._take().text)
        return words

    def _close(self, opening: Token, *closings: str) -> str:
        if self._next.text not in closings:
            raise InputError(f"line {opening.line}: `{opening.text}` has no `{closings[0]}`")
        return self._take().text

    def block(self, *ends: str) -> Block:
        block: Block = []
        while True:
            self._skip(*_SEPARATORS)
            if self._next.text in ("", *ends):
                return block
            chain = self._command()
            while self._next.text in ("&&", "||"):
                is_and = self._take().text == "&&"
                self._skip("\n")
                rest = self._command()
                chain = [Choice(chain, rest, [], True) if is_and else Choice(chain, [], rest, True)]
            block += chain

    def _command(self) -> Block:
        first = self._next
        if first.text == "if":
            return self._if(self._take())
        if first.text == "case":
            return self._case(self._take())
        if first.text in ("for", "while", "until"):
            return self._loop(self._take())
        if first.text in ("{", "("):
            closing = "}" if self._take().text == "{" else ")"
            body = self.block(closing)
            self._close(first, closing)
            return body if closing == "}" else [Subshell(body)]
        if not first.is_word:
            self._take()
            return []
        is_definition = [token.text for token in self._tokens[self._at + 1 : self._at + 3]] == ["(", ")"]
        if first.text == "function" or (is_definition and "=" not in first.text):
            self._skip("function")
            name = self._take().text
            self._skip("(", ")", "\n")
            return [Function(name, self._command())]
        return [self._brackets() if first.text == "[[" else self._simple()]

    def _simple(self) -> Command:
        first, words, arrays = self._next, [], list[tuple[str, list[str]]]()
        while self._next.is_word:
            word = self._take().text
            if not (word.endswith("=") and ASSIGNMENT.fullmatch(word) and self._next.text == "("):
                words.append(word)
                continue
            opening, items = self._take(), list[str]()
            while self._next.is_word or self._next.text == "\n":
                items += self._words()
                self._skip("\n")
            self._close(opening, ")")
            arrays.append((word, items))
        start, end = (
            bisect_left(self._redirections, at.start, key=lambda each: each.start) for at in (first, self._next)
        )
        return Command(self._since(first), words, arrays, self._redirections[start : end if self._next.text else None])

    def _brackets(self) -> Command:
        """Inside `[[ ]]`, operators are words of the test."""
        opening, words = self._next, []
        while self._next.text not in ("]]", ""):
            words.append(self._take().text)
        words.append(self._close(opening, "]]"))
        return Command(self._since(opening), [word for word in words if word != "\n"])

    def _if(self, opening: Token) -> Block:
        test = self.block("then")
        self._close(opening, "then")
        then = self.block("elif", "else", "fi")
        ending, otherwise = self._close(opening, "fi", "elif", "else"), []
        if ending == "elif":
            otherwise = self._if(opening)
        elif ending == "else":
            otherwise = self.block("fi")
            self._close(opening, "fi")
        return [Choice(test, then, otherwise)]

    def _case(self, opening: Token) -> Block:
        word = self._take().text
        case = Case(self._since(opening), word, [])
        self._skip("in", "\n")
        while self._next.text not in ("esac", ""):
            patterns = []
            self._skip("(")
            while self._next.is_word:
                patterns += self._words()
                self._skip("|")
            self._close(opening, ")")
            case.branches.append((patterns, self.block("esac", *_CASE_ENDS)))
            self._skip("\n", *_CASE_ENDS)
        self._close(opening, "esac")
        return [case]

    def _loop(self, opening: Token) -> Block:
        head = self._words() if opening.text == "for" else []
        if head[-1:] == ["do"]:  # `for ((...)) do` needs no separator.
            self._at -= 1
            head.pop()
        test = self.block("do")
        self._close(opening, "do")
        body = self.block("done")
        self._close(opening, "done")
        return [Loop(self._since(opening), head, test, opening.text == "while", body)]
