"""From a word as it is written to its value: quotes, variables, defaults and arithmetic."""

import ast
import operator
import posixpath
import re
from collections.abc import Callable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

from loadmaster.training.frameworks.bash import marks
from loadmaster.training.frameworks.bash.budget import Budget
from loadmaster.training.frameworks.bash.sources import Place
from loadmaster.training.frameworks.bash.tokens import PROCESSES, skip_group, tokens

_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_BARE = re.compile(rf"\$({_NAME}|[0-9@*#?$!-])")
_BRACED = re.compile(rf"({_NAME}|[0-9]+|[@*#?$!-])(?:\[([^\]]*)\])?(?:(:?[-=+?]|##?|%%?|,,$|\^\^$)(.*))?", re.DOTALL)
_LITERAL = re.compile(r"""[^\\'"`$]+""")
_WHOLE_ARRAY = re.compile(rf'"\$(?:@|\{{(?:@|({_NAME})\[@\])\}})"')
_LONGEST_EXPRESSION = 200
_NOT_A_SUM = re.compile(r"""\w\s+([\w$`'"]|--?[A-Za-z])|;|\)\s*[|&]+\s*\(""")
_SUM = re.compile(r"(?:\$\(|`)\s*(?:expr\s(.+)|echo\s([^|]+)\|\s*bc\s*)[)`]", re.DOTALL)
_OF_A_PATH = re.compile(r"\s*(?:cd|pwd|dirname|realpath|readlink)\b")
# `a ? b : c` is parsed as `a if b else c`, which nests in the same way.
_IN_PYTHON = {"?": " if ", ":": " else ", "&&": " and ", "||": " or "}


def _divide(left: int, right: int) -> int:
    """Towards zero, as the shell does."""
    return abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1)


_OPERATIONS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: _divide,
    ast.Mod: lambda left, right: left - right * _divide(left, right),
    ast.Pow: lambda left, right: left ** range(64)[abs(right)],
    ast.LShift: lambda left, right: left << range(64)[abs(right)],
    ast.RShift: operator.rshift,
    ast.USub: operator.neg,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


class Variables:
    """A script's variables. Each is a list of words, so a plain one is an array of one."""

    def __init__(self, budget: Budget, place: Place, given: Mapping[str, str]) -> None:
        self._given = {name: [value] for name, value in given.items()}
        self.values = dict(self._given)
        self.unread = set(given)
        """The user's variables that have had no effect so far."""
        self.keyed: set[str] = set()
        """The associative arrays, whose items are in `values` as `NAME[KEY]`."""
        self.place = place
        """Of the command that is being followed."""
        self.printed: Callable[[str], str | None] = lambda _: None
        """The output of a command, where that can be told."""
        self._budget = budget

    def unknown(self, what: str, written: str) -> str:
        """The mark for a part of the command."""
        return marks.unknown(f"the {what} on {self.place.line_of(written, self._budget)}")

    def set_item(self, name: str, index: str, value: str) -> None:
        """`NAME[INDEX]=VALUE`."""
        if name in self.keyed:
            self.values[f"{name}[{marks.plain(self.text(index))}]"] = [self.text(value)]
            return
        items, position = self.values.get(name, []), self.arithmetic(index)
        self._budget.spend(characters=len(items))
        if marks.unknowns(position) or not 0 <= (at := int(marks.plain(position))) <= len(items):
            self.values[name] = [*items, self.unknown("item", index)]
        else:
            self.values[name] = [*items[:at], self.text(value), *items[at + 1 :]]

    def words(self, word: str) -> list[str]:
        """The arguments that `word` becomes: outside quotes, a value is split at its spaces."""
        if (array := _WHOLE_ARRAY.fullmatch(word)) and (items := self.values.get(array[1] or "@")) is not None:
            self._budget.spend(steps=len(items), characters=sum(map(len, items)))
            return list(items)
        words, kept = [[""]], {0} if word.startswith(("'", '"')) else set()
        for piece, splits in self._pieces(word):
            first, *others = re.split(r"\s+", piece) if splits else [piece]
            self._budget.spend(steps=len(others))
            words[-1].append(first)
            words += [[other] for other in others]
        joined = enumerate(map("".join, words))
        return [text for index, text in joined if index in kept or marks.readable(text)]

    def text(self, word: str, *, quoted: bool = False) -> str:
        """The value of `word`, unsplit."""
        return "".join(piece for piece, _ in self._pieces(word, quoted))

    def arithmetic(self, expression: str) -> str:
        """The value of `$((expression))`."""
        # Variables may stand without their `$`. A mark's digits must not be taken for a name.
        written = re.sub(rf"(?<![\w${{\x01\x02\x04]){_NAME}", r"${\g<0>}", expression)
        text = self.text(written, quoted=True)
        if marks.unknowns(text):
            # `$((a b))` runs a command, whose words must not be named as variables.
            return self.unknown("arithmetic", expression) if _NOT_A_SUM.search(expression) else marks.of(text)
        try:
            if len(bare := " ".join(marks.plain(text).split())) <= _LONGEST_EXPRESSION:
                self._budget.spend(steps=2 + len(bare) // 2)
                bare = re.sub(r"[?:]|&&|\|\|", lambda sign: _IN_PYTHON[sign[0]], bare)
                return f"{_evaluate(ast.parse(bare, mode='eval').body)}{marks.of(text)}"
        except (SyntaxError, ValueError, LookupError, ZeroDivisionError):
            pass
        return self.unknown("arithmetic", expression)

    def _pieces(self, word: str, quoted: bool = False) -> Iterator[tuple[str, bool]]:
        """Each piece of the value, and whether it is to be split."""
        at = 0
        while at < len(word):
            character, splits = word[at], False
            if not (at or quoted) and word.startswith(PROCESSES):
                end, piece = len(word), self.unknown("command", word)
            elif match := _LITERAL.match(word, at):
                end, piece = match.end(), match[0]
            elif match := _BARE.match(word, at):
                end, piece, splits = match.end(), self._parameter(match[1]), True
            elif character == "\\":
                end, escaped = at + 2, word[at + 1 : at + 2]
                piece = word[at:end] if quoted and escaped not in '$`"\\' else escaped
            elif character == "'" and quoted:
                end, piece = at + 1, character
            else:
                end = skip_group(word, at)
                self._budget.spend(characters=end - at)  # Before what is inside it is scanned again.
                piece, splits = self._group(word[at:end]), character in "$`"
            self._budget.spend(steps=1, characters=len(piece))
            yield piece, splits and not quoted
            at = end

    def _group(self, group: str) -> str:
        if group[0] == "'":
            return group[1:-1]
        if group[0] == '"':
            return self.text(group[1:-1], quoted=True)
        if group.startswith("${"):
            return self._parameter(group[2:-1])
        if group.startswith("$((") and group.endswith("))"):
            return self.arithmetic(group[3:-2])
        if group.startswith("$["):
            return self.arithmetic(group[2:-1])
        if (sum_ := _SUM.fullmatch(group)) and not re.search(r"(?<![\w${])[A-Za-z_]|\^", terms := sum_[1] or sum_[2]):
            return self.arithmetic(re.sub(r"""['"\\]""", "", terms))
        if re.fullmatch(r"`\s*#.*", group, re.DOTALL):  # The way to put a comment inside a continued command.
            return ""
        if group == "$":
            return group
        command = group[2 if group[0] == "$" else 1 : -1]
        if _OF_A_PATH.match(command) and (path := self._printed_path(command)):
            return marks.local_path(path, f"the command on {self.place.line_of(group, self._budget)}")
        return self.printed(command) or self.unknown("command", group)

    def _printed_path(self, command: str) -> str | None:
        """Follows the ways in which a script finds its own folder, such as `cd "$(dirname "$0")" && pwd`."""
        commands, folder, printed = [list[str]()], ".", None
        for token in tokens(command, self._budget):
            if not token.is_word:
                commands.append([])
            elif not token.text.startswith("-"):
                commands[-1].append(token.text)
        for name, *operands in filter(None, commands):
            path = marks.as_path(self.text(operands[0])) if operands else folder
            if path is None or not _OF_A_PATH.fullmatch(name):
                return None
            if name == "cd":
                folder = path
            else:
                printed = posixpath.normpath(f"{path}/.." if name == "dirname" else path)
        return printed

    def _parameter(self, inside: str) -> str:
        if (size := re.fullmatch(rf"#({_NAME})\[[@*]\]", inside)) and size[1] in self.values:
            return f"{len(self.values[size[1]])}{marks.of(''.join(self.values[size[1]]))}"
        if not (match := _BRACED.fullmatch(inside)):
            return self.unknown("expansion", inside)
        name, index, action, operand = match.groups()
        value = self._lookup(name, index)
        # A variable that was copied from the environment is as open as the environment's own.
        is_open = value is None or (
            bool(marks.unknowns(value))
            and not marks.plain(value)
            and all(map(marks.is_variable, marks.unknowns(value)))
        )
        value = marks.unknown(f"${name}") if value is None else value
        if action is None or action.endswith("?"):
            return value
        if action[0] in "#%,^":
            return self._edited(value, action, self.text(operand))
        is_missing = is_open or (action.startswith(":") and not marks.readable(value))
        if action.endswith("+"):
            return "" if is_missing else self.text(operand)
        if not is_missing:
            return value
        value = self.text(operand) + (marks.default(f"${name}") if is_open else "")
        if action.endswith("="):
            self.values[name] = [value]
        return value

    def _edited(self, value: str, action: str, pattern: str) -> str:
        """In one letter case, or without the shortest or longest start or end that matches."""
        found, text = marks.of(value + pattern), marks.as_path(value)
        if text is None or marks.unknowns(pattern):
            return found
        if action in (",,", "^^"):
            return (text.lower() if action == ",," else text.upper()) + found
        self._budget.spend(steps=len(pattern), characters=len(text) ** 2 // 16)
        cuts = range(len(text) + 1)[:: 1 if action in ("#", "%%") else -1]
        parts = ((text[:at], text[at:]) if action[0] == "#" else (text[at:], text[:at]) for at in cuts)
        return next((rest for cut, rest in parts if fnmatchcase(cut, marks.plain(pattern))), text) + found

    def _lookup(self, name: str, index: str | None) -> str | None:
        if name == "#" and "@" in self.values:
            return f"{len(self.values['@'])}{marks.of(''.join(self.values['@']))}"
        if name in "@*" or (name.isdigit() and name != "0"):
            name, index = "@", f"{name} - 1" if name.isdigit() else "@"
        if index and name in self.keyed:
            if index in ("@", "*"):
                return marks.unknown(f"${name}")
            key = self.text(index)
            if marks.unknowns(key):
                return marks.of(key)
            return "".join(self.values.get(f"{name}[{marks.plain(key)}]", [])) + marks.of(key)
        if (items := self.values.get(name)) is None:
            return None
        # The user's value also stands for one that only running the script would give, but for no list of flags.
        if (given := self._given.get(name)) and (
            items is given or (marks.unknowns(text := "".join(items)) and "--" not in text)
        ):
            items = given
            self.unread.discard(name)
        if index in ("@", "*"):
            return " ".join(items)
        position = self.arithmetic(index) if index else "0"
        if marks.unknowns(position):
            return position
        number = int(marks.plain(position))
        return items[number] if -len(items) <= number < len(items) else ""


def _evaluate(node: ast.expr) -> int:
    if isinstance(node, ast.Constant) and type(node.value) is int:
        value = node.value
    elif isinstance(node, ast.UnaryOp):
        value = _OPERATIONS[type(node.op)](_evaluate(node.operand))
    elif isinstance(node, ast.BinOp):
        value = _OPERATIONS[type(node.op)](_evaluate(node.left), _evaluate(node.right))
    elif isinstance(node, ast.Compare) and len(node.ops) == 1:
        value = _OPERATIONS[type(node.ops[0])](_evaluate(node.left), _evaluate(node.comparators[0]))
    elif isinstance(node, ast.IfExp):
        value = _evaluate(node.test if _evaluate(node.body) else node.orelse)
    elif isinstance(node, ast.BoolOp):
        value = (all if isinstance(node.op, ast.And) else any)(map(_evaluate, node.values))
    else:
        raise ValueError(node)
    if abs(value) >= 2**63:
        raise ValueError(value)
    return int(value)
