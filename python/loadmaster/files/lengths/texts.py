"""Rows that hold text in place of lengths: which fields they have, and what a trainer makes of those."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

from loadmaster.errors import InputError, warn
from loadmaster.files.lengths.columns import Numbers, gives_lengths, may_be_number
from loadmaster.units import shown
from loadmaster.words import squeeze

Turns: TypeAlias = list[dict[str, Any]]

# The fields that each shape needs, and those that it may have. Of several shapes, TRL trains on the first.
_SHAPES = {
    ("chosen", "rejected"): ("prompt", "conversations", "instruction", "input"),
    ("prompt", "completion"): (),
    ("messages",): (),
    ("conversations",): (),
    ("text",): (),
    ("instruction", "output"): ("input",),
    ("prompt",): ("completion",),
}
_FOR_THE_TEMPLATE = ("tools", "chat_template_kwargs")
_UNCOUNTED = re.compile("system|history|question|response|(image|video|audio)s?")
_LIKE_NUMBERS = re.compile(r"\[?[-+ ]*\d[-+\d\s.,e]*\]?")
_SHAREGPT_ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "assistant", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "tool"), "tool"),
    "system": "system",
}


class Wanted(NamedTuple):
    """What the caller has said of a file."""

    column: str | None
    has_tokenizer: bool
    """Whoever names one wants the text counted, though a column of lengths stands beside it."""

    def shape_of(self, example: object, label: str) -> "Shape | None":
        """That of a file with this first row, unless it gives lengths."""
        if not isinstance(example, dict):
            return None
        keys = {squeeze(key): key for key, value in example.items() if value in (None, []) or self._is_text(value)}
        if self.column is not None:
            if (key := keys.get(squeeze(self.column))) is None or example[key] in (None, []):
                return None
            if not isinstance(example[key], str):
                return self._shape({"messages": key}, _FOR_THE_TEMPLATE, example)
            return self._shape({"text": key}, (), example) if self.has_tokenizer else None
        lengths = [key for key in example if gives_lengths(key, None)]
        needed = next((needed for needed in _SHAPES if keys.keys() >= set(needed)), None)
        if needed is None and len(keys) == len(example):  # With half of a shape, its first row is a bad one.
            needed = next((needed for needed in _SHAPES if keys.keys() & needed), None)
        if needed is None or (lengths and not (self.has_tokenizer and all(map(may_be_number, lengths)))):
            return None
        if left := [key for key, value in example.items() if value and _UNCOUNTED.fullmatch(squeeze(key))]:
            warn(f"{label}: the lengths count {' and '.join(needed)}, and leave out {shown(', '.join(left))}")
        return self._shape(
            {name: keys.get(name, name) for name in needed}, _SHAPES[needed] + _FOR_THE_TEMPLATE, example
        )

    def _is_text(self, value: object) -> bool:
        if isinstance(value, str):
            return self.has_tokenizer or not _LIKE_NUMBERS.fullmatch(value)
        return isinstance(value[0] if isinstance(value, list) and value else value, dict)

    @staticmethod
    def _shape(needed: dict[str, str], optional: tuple[str, ...], example: Mapping[str, Any]) -> "Shape":
        spelled = {squeeze(key): key for key in example}
        return Shape(tuple(needed), {name: spelled.get(squeeze(name), name) for name in optional} | needed)


class Shape(NamedTuple):
    """The fields of a file's rows."""

    needed: tuple[str, ...]
    keys: dict[str, str]
    """The file's spelling of those, and of the ones that a row may have."""

    @property
    def is_prompt(self) -> bool:
        """Whether the model is to write the rest."""
        return self.needed == ("prompt",)

    def samples(self, record: object, eos: str) -> tuple[list[str | Turns], dict[str, Any]]:
        """A row's sample, or the two of a preference pair, as text or as a chat; and its options for the template."""
        found = record if isinstance(record, dict) else {}
        row = {name: found[key] for name, key in self.keys.items() if found.get(key) is not None}
        if missing := [self.keys[name] for name in self.needed if name not in row]:
            raise InputError(f"{shown(missing[0])} is missing from {shown(record)}")
        for name in row.keys() & {"messages", "conversations", *_FOR_THE_TEMPLATE}:
            row[name] = _parsed(row[name], name)
        options = {"tools": row.get("tools") or None, **(row.get("chat_template_kwargs") or {})}
        if self.is_prompt and "completion" in row:
            raise InputError("this row has a completion and the first has none: give one to all or to none")
        if self.is_prompt:
            return [row["prompt"] if isinstance(row["prompt"], str) else _turns(row["prompt"], "user")], options
        answers = self.needed if "chosen" in self.needed else self.needed[-1:]
        prompt = row.get("prompt") or ("chosen" in self.needed and row.get("conversations")) or ""
        if "instruction" in row and not prompt:
            asked = "\n".join(str(row[name]) for name in ("instruction", "input") if row.get(name, "") != "")
            prompt = [{"role": "user", "content": asked}]
        return [_joined(prompt, row[name], eos) for name in answers], options

    def for_trl(self, record: Any) -> dict[str, Any]:
        """The same row under TRL's names, with any chat as messages."""
        samples, options = self.samples(record, "")
        if isinstance(first := samples[0], str):
            row = {name: record[key] for name, key in self.keys.items() if record.get(key) is not None}
        elif self.needed[-1] in ("output", "completion"):  # There is then no loss on the prompt.
            row = {"prompt": first[:-1], "completion": first[-1:]}
        else:
            row = dict(zip(["messages"] if "conversations" in self.needed else self.needed, samples, strict=True))
        row |= {"tools": json.dumps(tools)} if (tools := options.pop("tools")) else {}
        row |= {"chat_template_kwargs": options} if options else {}
        for_rewards = {key: record[key] for key in record if self.is_prompt and key not in self.keys.values()}
        return for_rewards | row


class Texts(NamedTuple):
    """Some rows of text, of which only those that are tokenized need be parsed."""

    shape: Shape
    sizes: Mapping[str, Numbers]
    """The bytes of each of the shape's fields in each row, and 0 where it is missing."""
    record: Callable[[int], object]
    where: Callable[[int], str]


def _parsed(value: object, name: str) -> object:
    """Tables keep lists and mappings as JSON text."""
    try:
        return json.loads(value or "null") if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise InputError(f"{name} is text that is not JSON: {shown(value)}") from None


def _joined(prompt: object, answer: object, eos: str) -> str | Turns:
    if isinstance(prompt, str) and isinstance(answer, str):
        return prompt + answer.removesuffix(eos) + eos
    turns = _turns(answer, "assistant")
    # Some preference data has the prompt as text, and again at the start of both chats.
    if not prompt or (isinstance(prompt, str) and turns[0]["role"] != "assistant"):
        return turns
    return _turns(prompt, "user") + turns


def _turns(value: object, role: str) -> Turns:
    """`role` is that of bare text."""
    if isinstance(value, str):
        return [{"role": role, "content": value}]
    if not value or not isinstance(value, list | dict):
        raise InputError(f"expected text or a list of messages, not {shown(value)}")
    return [_turn(turn) for turn in (value if isinstance(value, list) else [value])]


def has_sharegpt_turns(value: object) -> bool:
    """Whether it is a turn with `from` and `value`, or starts with one."""
    turn = value[0] if isinstance(value, list) and value else value
    return isinstance(turn, dict) and "from" in turn and "value" in turn


def _turn(turn: object) -> dict[str, Any]:
    """Many templates pass in silence over a turn whose role or content they do not find."""
    if isinstance(turn, dict) and has_sharegpt_turns(turn):
        if (role := _SHAREGPT_ROLES.get(str(turn["from"]).lower())) is None:
            raise InputError(f"a turn is from {shown(turn['from'])}, and not from one of {', '.join(_SHAREGPT_ROLES)}")
        turn = {"role": role, "content": turn["value"]}
    if (
        not isinstance(turn, dict)
        or not turn.get("role")
        or (turn.get("content") is None and not turn.get("tool_calls"))
    ):
        raise InputError(f"a message needs a role and content, and this is {shown(turn)}")
    return turn
