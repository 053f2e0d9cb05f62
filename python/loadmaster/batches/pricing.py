"""From whatever a caller gives as a cost, to an array for each part of it."""

import math
import numbers
import os
from collections.abc import Callable, Mapping, Set
from typing import Any, TypeAlias

import numpy as np

from loadmaster import limits
from loadmaster.batches.array_plan import Floats, Int32s
from loadmaster.batches.cost_model import FEATURES, CostModel
from loadmaster.errors import InputError
from loadmaster.files import arrays, known_fields
from loadmaster.units import parse_number, shown

PARTS = ("llm", "encoder", "io", "transform", "memory", "communication")
"""The parts of a cost. Ranks are balanced on the first; the others are summed and reported."""
_DEEPEST_FEATURE = 16

Pricer: TypeAlias = Callable[..., Any]
Parts: TypeAlias = dict[str, Floats]
"""An array for `llm`, and for each other part that was given."""


def pricer(cost_model: object) -> Pricer | None:
    """A `CostModel` or a function as it is, and for a model its `CostModel`."""
    _refuse_class(cost_model, "cost_model")
    if cost_model is None or callable(cost_model):
        return cost_model
    if isinstance(cost_model, str | os.PathLike | Mapping) or hasattr(cost_model, "to_dict"):
        return CostModel.for_model(cost_model)
    raise InputError(
        f"cost_model must be a model, a CostModel or a function of a sample's tokens, not {shown(cost_model)}: "
        "a number for each sample goes in costs"
    )


def price(lengths: Int32s, cost_model: Pricer | None, costs: object = None, features: object = None) -> Parts:
    """The cost of each sample. With neither a model nor costs, it is the tokens."""
    if costs is not None and cost_model is not None:
        raise InputError("give costs or a cost_model, not both")
    if features is not None and cost_model is None:
        raise InputError("features are read by a cost_model, and there is none")
    if costs is not None:
        return _given(costs, len(lengths))
    if cost_model is None:
        return {"llm": lengths.astype(np.float64)}
    features = {} if features is None else features
    if isinstance(cost_model, CostModel):
        return {"llm": cost_model(lengths, **known_fields(features, FEATURES, "features"))}
    if not isinstance(features, Mapping) or not all(isinstance(name, str) for name in features):
        raise InputError(f"features must map names to one value a sample, not {shown(features)}")
    columns = {name: _column(values, f"features[{name!r}]", len(lengths)) for name, values in features.items()}
    rows = zip(lengths.tolist(), *columns.values(), strict=True)
    answers = [cost_model(tokens, **dict(zip(columns, values, strict=True))) for tokens, *values in rows]
    return _answered(answers, "the cost_model's answers", needs_llm=True)


def padding_table(padding_cost: object, seq_len: int) -> Parts:
    """The cost of each amount of padding from 0 to `seq_len`. It has no parts if padding is free."""
    if padding_cost is None:
        return {}
    if seq_len > limits.PADDED_TOKENS:
        raise InputError(f"seq_len must be at most {limits.PADDED_TOKENS:,} with a padding cost, not {seq_len:,}")
    if isinstance(padding_cost, numbers.Number):
        padding_cost = CostModel(linear=parse_number(padding_cost, "padding_cost", least=0, most=1e100))
    if isinstance(padding_cost, CostModel):
        images = [()] * (seq_len + 1) if padding_cost.block_mask else None
        return {"llm": padding_cost(np.arange(seq_len + 1), images=images)}
    _refuse_class(padding_cost, "padding_cost")
    if not callable(padding_cost):
        raise InputError(f"padding_cost must be a cost a token, or a function of the tokens, not {shown(padding_cost)}")
    return _answered(list(map(padding_cost, range(seq_len + 1))), "padding_cost's answers", needs_llm=False)


def _refuse_class(value: object, what: str) -> None:
    if isinstance(value, type) and value.__module__ != "builtins":  # `float` serves as a function.
        raise InputError(f"{what} is the class {value.__name__}: give an instance, such as CostModel(quadratic=0.001)")


def _given(costs: object, samples: int) -> Parts:
    given = known_fields(costs, PARTS, "costs") if isinstance(costs, Mapping) else {"llm": costs}
    if "llm" not in given:
        raise InputError("costs has no 'llm', which is the part that is balanced")
    parts = {}
    for name, values in given.items():
        what = f"costs[{name!r}]" if isinstance(costs, Mapping) else "costs"
        parts[name] = arrays.amounts(values, what).copy()
        arrays.one_each(parts[name], what, samples)
    return parts


def _answered(answers: list[Any], what: str, *, needs_llm: bool) -> Parts:
    """Each answer is a number, or a mapping of parts in which those left out are 0."""
    if not any(isinstance(answer, Mapping) for answer in answers):
        return {"llm": arrays.amounts(answers, what)}
    mappings: list[Mapping[Any, Any]] = [
        answer if isinstance(answer, Mapping) else {"llm": answer} for answer in answers
    ]
    names = known_fields({name: name for mapping in mappings for name in mapping}, PARTS, f"one of {what}")
    if needs_llm and "llm" not in names:
        raise InputError(f"none of {what} has 'llm', which is the part that is balanced")
    return {
        part: arrays.amounts([mapping.get(name, 0) for mapping in mappings], f"the {part} part of {what}")
        for part, name in {"llm": "llm", **names}.items()
    }


def _column(values: Any, what: str, samples: int) -> list[Any]:
    if isinstance(values, str | bytes | Mapping | Set) or arrays.size_of(values) != samples:
        raise InputError(f"{what} must have one entry for {arrays.each_sample(samples)}, not be {shown(values)}")
    values = _unwrapped(arrays.read_at_once(values), what)
    for index, value in enumerate(values):
        if not _is_plain(value, _DEEPEST_FEATURE, what):
            raise InputError(
                f"{what}[{index}] must be a finite number, text, None, or lists or mappings of those, "
                f"not {shown(value)}"
            )
    return list(values)


def _unwrapped(values: Any, what: str) -> Any:
    """An array, a tensor or a column as Python's own values."""
    if isinstance(shape := getattr(values, "shape", None), tuple):
        arrays.check_count(math.prod(shape), what, bytes_each=arrays.OBJECT_BYTES)
    for convert in ("to_pylist", "tolist"):
        values = getattr(values, convert)() if hasattr(values, convert) else values
    return values


def _is_plain(value: object, depth: int, what: str) -> bool:
    """Whether a feature is data that every rank reads alike."""
    if value is None or isinstance(value, int | str):
        return True
    if isinstance(value, float):
        return math.isfinite(value)
    if isinstance(value, list | tuple | Mapping):
        parts = value.values() if isinstance(value, Mapping) else value
        return depth > 0 and all(_is_plain(part, depth - 1, what) for part in parts)
    return depth > 0 and (unwrapped := _unwrapped(value, what)) is not value and _is_plain(unwrapped, depth - 1, what)
