"""Flags that a script keeps in a here-document or a file, and reads with `cat`, `read` or their like.

Only text that has flags is read. Any other may be a token or a password, and stays as unknown as any command's output.
"""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

from loadmaster.errors import InputError
from loadmaster.training.frameworks.bash import marks
from loadmaster.training.frameworks.bash.budget import Budget
from loadmaster.training.frameworks.bash.expansion import Variables
from loadmaster.training.frameworks.bash.sources import read_sourced
from loadmaster.training.frameworks.bash.tokens import Redirection, tokens

SOME_FILE, FILE_OF_FLAGS = "what is read on ", "the text of flags on "
"""How the unknowns start that stand for what could not be read."""

_FLAG = re.compile(r"(?<!\S)--[a-z]")
_COMMENT = re.compile(r"(?<!\S)#.*")
_NAMED_FOR_FLAGS = re.compile(r"(?<![a-z])(arg(ument)?s|opt(ion)?s|flags)(?![a-z])", re.IGNORECASE)
_READER = re.compile(r"\s*(<|(cat|grep|xargs|tr|sed|envsubst)\s)")
# The commands that pass every flag on as it is. What follows them names files.
_COPIER = re.compile(
    r"""(cat|xargs|tr \\n {2}|grep -E?vE? \^\S{0,16}#\S{0,16}|sed (/\^\S{0,16}#/d|s/#\.\*//))( |$)|$"""
)


class Streams:
    """What commands read and write."""

    def __init__(self, variables: Variables, find: Callable[[str], Path | None], budget: Budget) -> None:
        self._variables, self._find, self._budget = variables, find, budget
        self._written: dict[str, str] = {}
        """The variable that stands for each file that the script writes, so that it follows branches as others do."""

    def printed(self, command: str) -> str | None:
        """The flags that a command substitution gives."""
        if not _READER.match(command):
            return None
        redirections, stages = list[Redirection](), [list[str]()]
        for token in tokens(command, self._budget, redirections):
            if token.is_word:
                stages[-1].append(token.text)
            elif token.text != "\n":
                stages.append([] if token.text == "|" else [token.text])
        texts, is_copy = [self.given(redirections)], True
        for stage in stages:
            words = [self._variables.text(word) for word in stage]
            copier = _COPIER.match(" ".join(words))
            files = words[len(copier[0].replace("n  ", "n _").split()) :] if copier else words[1:][-1:]
            is_copy &= bool(copier) and (stage is stages[0] or not files)
            texts += [self._file(name) for name in files if stage is stages[0]]
        text = " ".join(filter(None, texts))
        return (self._unknown(FILE_OF_FLAGS) if _FLAG.search(text) and not is_copy else text) or None

    def given(self, redirections: Sequence[Redirection]) -> str:
        """The flags on a command's standard input."""
        source = next((each for each in reversed(redirections) if each.operator.startswith("<")), None)
        if source is None:
            return ""
        if source.document is None:
            if source.word.startswith("<("):
                return self.printed(source.word[2:-1]) or ""
            text = self._variables.text(source.word)
            return self._file(text) if source.operator == "<" else text * bool(_FLAG.search(text))
        text = source.document
        if not re.search(r"""['"\\]""", source.word):
            # A quotation mark is only text in a here-document.
            text = self._variables.text(re.sub(r'\\.|"', lambda sign: sign[0].rjust(2, "\\"), text), quoted=True)
        return text if _FLAG.search(text) else ""

    def write(self, words: Sequence[str], redirections: Sequence[Redirection]) -> None:
        """Notes what a command leaves in a file, since any file of that name on the disk is of an earlier run."""
        for target in (each for each in redirections if each.operator in (">", ">>")):
            name = self._variables.text(target.word)
            text = self.given(redirections) if words == ["cat"] else " ".join(words[1:]) * (words[:1] == ["echo"])
            if not _FLAG.search(text):
                text = "" if words[:1] in ([], [":"], ["echo"]) else self._unread(name)
            if target.operator == ">>":
                text = f"{self._file(name) if _FLAG.search(text) else self._held(name) or ''} {text}"
            self._budget.spend(characters=len(text))
            key = self._written.setdefault(name.removeprefix("./"), f"(file {len(self._written) + 1})")
            self._variables.values[key] = [text.strip()]

    def _held(self, name: str) -> str | None:
        value = self._variables.values.get(self._written.get(name.removeprefix("./"), ""))
        return None if value is None else " ".join(value)

    def _file(self, name: str) -> str:
        if (text := self._held(name)) is not None:
            return text
        try:
            with self._budget.sourcing():
                text = read_sourced(path, self._budget).text if (path := self._find(name)) else None
        except InputError:
            text = None
        if text is None:
            return self._unread(name)
        text = re.sub(r"\\[ \t]*\n", " ", _COMMENT.sub("", text)).strip()
        return text if _FLAG.match(text) else ""

    def _unread(self, name: str) -> str:
        is_flags = _NAMED_FOR_FLAGS.search(marks.readable(name.rpartition("/")[2]))
        return self._unknown(FILE_OF_FLAGS if is_flags else SOME_FILE)

    def _unknown(self, what: str) -> str:
        return marks.unknown(what + self._variables.place.line)
