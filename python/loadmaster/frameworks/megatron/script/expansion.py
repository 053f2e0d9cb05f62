"""From a word as it is written to its value: quotes, variables, defaults and arithmetic."""

import ast
import operator
import re
from collections.abc import Callable, Iterator
from typing import Any

from loadmaster.frameworks.megatron.script import marks
from loadmaster.frameworks.megatron.script.budget import Budget
from loadmaster.frameworks.megatron.script.tokens import skip_group

_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_BARE = re.compile(rf"\$({_NAME}|[0-9@*#?$!-])")
_BRACED = re.compile(rf"({_NAME}|[0-9]+|[@*#?$!-])(?:\[([^\]]*)\])?(?:(:?[-=+?])(.*))?", re.DOTALL)
_LITERAL = re.compile(r"""[^\\'"`$]+""")
_WHOLE_ARRAY = re.compile(rf'"\$(?:@|\{{(?:@|({_NAME})\[@\])\}})"')
_LONGEST_EXPRESSION = 200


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

    def __init__(self, budget: Budget) -> None:
        self.values: dict[str, list[str]] = {}
        self._budget = budget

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
        written = re.sub(rf"(?<![\w${{\x01\x02]){_NAME}", r"${\g<0>}", expression)
        text = self.text(written, quoted=True)
        if marks.unknowns(text):
            return marks.of(text)
        try:
            if len(bare := " ".join(marks.plain(text).split())) <= _LONGEST_EXPRESSION:
                self._budget.spend(steps=2 + len(bare) // 2)
                return f"{_evaluate(ast.parse(bare, mode='eval').body)}{marks.of(text)}"
        except (SyntaxError, ValueError, LookupError, ZeroDivisionError):
            pass
        return marks.unknown(f"$(({expression}))")

    def _pieces(self, word: str, quoted: bool = False) -> Iterator[tuple[str, bool]]:
        """Each piece of the value, and whether it is to be split."""
        at = 0
        while at < len(word):
            character, splits = word[at], False
            if match := _LITERAL.match(word, at):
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
        if sum_ := re.fullmatch(r"(?:\$\(|`)\s*expr\s(.*).", group, re.DOTALL):
            return self.arithmetic(re.sub(r"""['"\\]""", "", sum_[1]))
        if re.fullmatch(r"`\s*#.*", group, re.DOTALL):  # The way to put a comment inside a continued command.
            return ""
        return group if group == "$" else marks.unknown(group)

    def _parameter(self, inside: str) -> str:
        if not (match := _BRACED.fullmatch(inside)):
            return marks.unknown(f"${{{inside}}}")
        name, index, action, operand = match.groups()
        value = self._lookup(name, index)
        # A variable that was copied from the environment is as open as the environment's own.
        is_open = value is None or (
            bool(marks.unknowns(value)) and not marks.plain(value) and "(" not in marks.readable(value)
        )
        value = marks.unknown(f"${name}") if value is None else value
        if action is None or action.endswith("?"):
            return value
        is_missing = is_open or (action.startswith(":") and not marks.readable(value))
        if action.endswith("+"):
            return "" if is_missing else self.text(operand)
        if not is_missing:
            return value
        value = self.text(operand) + (marks.default(f"${name}") if is_open else "")
        if action.endswith("="):
            self.values[name] = [value]
        return value

    def _lookup(self, name: str, index: str | None) -> str | None:
        if name in "@*" or name.isdigit():
            name, index = "@", f"{name} - 1" if name.isdigit() else "@"
        if (items := self.values.get(name)) is None:
            return None
        if index in ("@", "*"):
            return " ".join(items)
        position = self.arithmetic(index) if index else "0"
        if marks.unknowns(position):
            return position
        number = int(marks.plain(position))
        return items[number] if 0 <= number < len(items) else ""


def _evaluate(node: ast.expr) -> int:
    if isinstance(node, ast.Constant) and type(node.value) is int:
        value = node.value
    elif isinstance(node, ast.UnaryOp):
        value = _OPERATIONS[type(node.op)](_evaluate(node.operand))
    elif isinstance(node, ast.BinOp):
        value = _OPERATIONS[type(node.op)](_evaluate(node.left), _evaluate(node.right))
    elif isinstance(node, ast.Compare) and len(node.ops) == 1:
        value = _OPERATIONS[type(node.ops[0])](_evaluate(node.left), _evaluate(node.comparators[0]))
    else:
        raise ValueError(node)
    if abs(value) >= 2**63:
        raise ValueError(value)
    return int(value)
