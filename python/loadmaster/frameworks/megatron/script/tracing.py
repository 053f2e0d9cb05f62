"""Follows a script's assignments and branches, and notes the commands that it would run.

Where the script's text does not decide a branch, both are followed, and the words in which they differ are marked
as unknown. That is harmless until one of them is a flag that matters.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

from loadmaster.frameworks.megatron.script import conditions, marks
from loadmaster.frameworks.megatron.script.budget import Budget
from loadmaster.frameworks.megatron.script.conditions import Outcome
from loadmaster.frameworks.megatron.script.expansion import Variables
from loadmaster.frameworks.megatron.script.syntax import ASSIGNMENT, Block, Case, Choice, Command, Function, Loop, parse
from loadmaster.records.errors import InputError

_DECLARATIONS = ("export", "local", "declare", "typeset", "readonly")
_SILENT = ("echo", "printf", ":", "true", "set", "shift", "exit", "return", "cd")
_RAN = marks.unknown("(the outcome of a command)")


class Trace(NamedTuple):
    """What a script does, in values that may carry `marks`."""

    commands: list[list[str]]
    variables: dict[str, list[str]]


def trace(text: str) -> Trace:
    """Nothing is run, no other file is opened, and the environment is not read."""
    tracer = _Tracer()
    try:
        tracer.script(text)
    except RecursionError:
        raise InputError("the script is nested too deeply to follow: give the run's log") from None
    return Trace(tracer.commands, tracer.variables.values)


class _Tracer:
    def __init__(self) -> None:
        self._budget = Budget()
        self.variables = Variables(self._budget)
        self.commands: list[list[str]] = []
        self._functions: dict[str, Block] = {}

    def script(self, text: str) -> Outcome:
        return self.block(parse(text, self._budget))

    def block(self, block: Block) -> Outcome:
        outcome = Outcome(True)
        for node in block:
            self._budget.spend(steps=1)
            outcome = Outcome(True)
            if isinstance(node, Command):
                outcome = self._command(node)
            elif isinstance(node, Choice):
                outcome = self._choice(node)
            elif isinstance(node, Case):
                self._case(self.variables.text(node.word), node.branches)
            elif isinstance(node, Loop):
                self._loop(node)
            elif isinstance(node, Function):
                self._functions[node.name] = node.body
        return outcome

    def _choice(self, choice: Choice) -> Outcome:
        test = self.block(choice.test)

        def follow(branch: Block, holds: bool) -> Callable[[], Outcome]:
            return lambda: self.block(branch) if branch or not choice.is_chain else Outcome(holds, test.marks)

        is_launcher = choice.is_chain and test.holds is None and test.marks == _RAN
        # `cd x && torchrun ...` is written in the hope that the first command succeeds.
        return self._branch(
            Outcome(True) if is_launcher else test, follow(choice.then, True), follow(choice.otherwise, False)
        )

    def _case(self, word: str, branches: list[tuple[list[str], Block]], at: int = 0) -> Outcome:
        if at == len(branches):
            return Outcome(True)
        written, body = branches[at]
        test = conditions.matches(word, [self.variables.text(pattern) for pattern in written], self._budget)
        return self._branch(test, lambda: self.block(body), lambda: self._case(word, branches, at + 1))

    def _loop(self, loop: Loop) -> None:
        """The body is followed once: a sweep over several values is no one run."""
        values = [value for word in loop.head[2:] for value in self.variables.words(word)]
        if loop.head:
            name = loop.head[0]
            self.variables.values[name] = values if len(values) == 1 else [marks.unknown(f"(the loop over {name})")]
            self.block(loop.body)
        else:
            # A `while` most often reads the script's own options, so variables keep the values they had before it.
            before = dict(self.variables.values)
            self._budget.spend(characters=len(before))
            self.block(loop.body)
            self.variables.values |= {
                name: _marked(self._paid(value, [])[0], marks.default("$@"))
                for name, value in before.items()
                if self.variables.values.get(name) != value
            }

    def _branch(self, test: Outcome, then: Callable[[], Outcome], otherwise: Callable[[], Outcome]) -> Outcome:
        variables, before, earlier = self.variables, dict(self.variables.values), len(self.commands)
        self._budget.spend(steps=1, characters=len(before))
        if test.holds is not None:
            outcome = then() if test.holds else otherwise()
            assumed = "".join(map(marks.default, marks.defaults(test.marks)))
            for name, value in variables.values.items():
                if assumed and value is not before.get(name):
                    variables.values[name] = _merged(
                        *self._paid(value, before.get(name, [])), assumed, keep_other=False
                    )
            return outcome
        first_outcome = then()
        first, first_commands = variables.values, self.commands[earlier:]
        variables.values, self.commands[earlier:] = before, []
        second_outcome = otherwise()
        for name in first | variables.values:
            one, other = first.get(name), variables.values.get(name)
            if one != other:
                variables.values[name] = _merged(*self._paid(one or [], other or []), test.marks)
        second_commands = self.commands[earlier:]
        if first_commands and second_commands:
            longest = max(first_commands, key=len), max(second_commands, key=len)
            self.commands[earlier:] = [_merged_commands(*self._paid(*longest), test.marks)]
        else:
            self.commands += first_commands
        return first_outcome if first_outcome.holds == second_outcome.holds else test

    def _paid(self, one: list[str], other: list[str]) -> tuple[list[str], list[str]]:
        """The values, once the work of going through their words is spent."""
        text = " ".join([*one, *other])
        self._budget.spend(steps=text.count(" ") // 8, characters=len(text))
        return one, other

    def _command(self, command: Command) -> Outcome:
        variables, words = self.variables, command.words
        for target, items in command.arrays:
            name = target.rstrip("+=")
            earlier = variables.values.get(name, []) if target.endswith("+=") else []
            self._budget.spend(characters=len(earlier))
            variables.values[name] = earlier + [value for item in items for value in variables.words(item)]
        declares = bool(words) and words[0] in _DECLARATIONS
        for index, word in enumerate(words):
            if assignment := ASSIGNMENT.fullmatch(word):
                name, adds, value = assignment.groups()
                earlier = variables.values.get(name, []) if adds else []
                self._budget.spend(characters=len(earlier))
                variables.values[name] = ["".join(earlier[:1]) + variables.text(value), *earlier[1:]]
            elif not declares:
                return self._run(words[index:])
        return Outcome(True)

    def _run(self, written: list[str]) -> Outcome:
        variables = self.variables
        if written[0] == "!":
            return conditions.negated(self._run(written[1:] or [":"]))
        if written[0] in ("[", "[[", "test"):
            return conditions.test(
                [variables.text(word) for word in written[1:] if word not in ("]", "]]")], self._budget
            )
        if written[0].startswith("((") or written[0] == "let":
            return self._arithmetic(written[0][2:-2] or " ".join(written[1:]).strip("\"'"))
        words = [value for word in written for value in variables.words(word)]
        name = marks.plain(words[0]) if words else ":"
        if name in _SILENT or name == "false":
            return Outcome(name != "false", marks.of("".join(words[:1])))
        if name == "unset":
            variables.values |= {marks.plain(word): [] for word in words[1:]}
            return Outcome(True)
        if name == "read":
            names = (word for word in map(marks.plain, words[1:]) if word.isidentifier())
            variables.values |= {each: [marks.unknown(f"(what is read into {each})")] for each in names}
        if name in self._functions:
            return self._call(self._functions[name], words[1:])
        if name == "eval":
            return self.script(" ".join(words[1:]))
        self.commands.append(words)
        for shell, option, inner in zip(words, words[1:], words[2:], strict=False):
            if re.search(r"(^|/)(ba|z|da)?sh$", shell) and re.fullmatch(r"-[a-z]*c", option):
                self.script(inner)
        return Outcome(None, marks.of(words[0]) if len(words) == 1 and marks.unknowns(words[0]) else _RAN)

    def _arithmetic(self, expression: str) -> Outcome:
        if step := re.fullmatch(r"(\w+)([-+])\2|([-+])\3(\w+)", expression.strip()):
            expression = f"{step[1] or step[4]} {step[2] or step[3]}= 1"
        assignment = re.fullmatch(r"\s*(\w+)\s*([-+*/]?)=(?!=)(.*)", expression, re.DOTALL)
        if assignment:
            name, operation, operand = assignment.groups()
            expression = f"{name} {operation} ({operand})" if operation else operand
        value = self.variables.arithmetic(expression)
        if assignment:
            self.variables.values[assignment[1]] = [value]
        return Outcome(None if marks.unknowns(value) else marks.plain(value) != "0", marks.of(value))

    def _call(self, body: Block, arguments: list[str]) -> Outcome:
        outer = self.variables.values.get("@")
        # `main "$@"` hands on the script's own arguments, which stay open.
        if outer is not None or arguments != [marks.unknown("$@")]:
            self.variables.values["@"] = arguments
        outcome = self.block(body)
        self.variables.values.pop("@", None)
        if outer is not None:
            self.variables.values["@"] = outer
        return outcome


def _marked(value: list[str], mark: str) -> list[str]:
    return [re.sub(r"\S+", lambda word: word[0] + mark, item) for item in value]


def _merged(one: list[str], other: list[str], mark: str, *, keep_other: bool = True) -> list[str]:
    """What both values start with, and then the rest of each, marked word by word."""
    ones, others = " ".join(one).split(), " ".join(other).split()
    shared = next(
        (at for at, (a, b) in enumerate(zip(ones, others, strict=False)) if a != b), min(len(ones), len(others))
    )
    if not keep_other:
        # The items of an array stay as they are, since their spaces may be quoted.
        if len(one) != 1:
            kept = len(other) if one[: len(other)] == other else 0
            return one[:kept] + _marked(one[kept:], mark)
        others = []
    words = ones[:shared] + _marked(ones[shared:] + others[shared:], mark)
    return words if max(len(one), len(other)) > 1 else [" ".join(words)]


def _merged_commands(one: list[str], other: list[str], mark: str) -> list[str]:
    """Two ways to launch, such as with and without Slurm, share the flags that have the same values in both."""
    groups = [_by_flag(command) for command in (one, other)]
    shared = set(groups[0]) & set(groups[1])
    return [word + ("" if group in shared else mark) for group in groups[0] + groups[1] for word in group]


def _by_flag(words: list[str]) -> list[tuple[str, ...]]:
    starts = [at for at, word in enumerate(words) if at == 0 or word.startswith("--")]
    return [tuple(words[start:end]) for start, end in zip(starts, [*starts[1:], len(words)], strict=True)]
