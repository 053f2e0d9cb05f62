"""JSON and YAML files, as plain mappings, lists and scalars."""

import functools
import json
from pathlib import Path
from typing import Any

from loadmaster.inputs.reading.text import file_label, read_text
from loadmaster.records.errors import InputError
from loadmaster.records.units import shown

MAX_DEPTH = 64

_DATA = Path(__file__).parents[2] / "data"


@functools.cache
def read_builtin(name: str) -> Any:
    """The JSON file `loadmaster/data/<name>`. Every caller gets the same object, so none may change it."""
    return json.loads((_DATA / name).read_bytes())


def read_json(path: Path) -> object:
    """A JSON file. `NaN` and `Infinity` are read, since Hugging Face configs hold them."""
    return parse_json(read_text(path), file_label(path))


def read_document(path: Path) -> object:
    """A JSON file if its name ends in `.json`, and otherwise YAML 1.2, of which JSON is a part."""
    text, label = read_text(path), file_label(path)
    if path.suffix.lower() == ".json":
        return parse_json(text, label)
    from loadmaster.inputs.reading.yaml_text import parse_yaml  # ruamel.yaml is slow to import.

    return parse_yaml(text, label, max_depth=MAX_DEPTH)


def parse_json(text: str, label: str) -> object:
    """The values in JSON text, from the file that `label` names."""
    try:
        document = json.loads(text, object_pairs_hook=_without_conflicts)
        if _depth(document) > MAX_DEPTH:
            raise RecursionError
    except json.JSONDecodeError as error:
        raise InputError(f"{label}, line {error.lineno}, column {error.colno}: not JSON: {_cause(error)}") from None
    except RecursionError:
        raise InputError(f"{label} is nested more than {MAX_DEPTH} levels deep") from None
    except InputError as error:
        raise InputError(f"{label}: {error}") from None
    except ValueError:
        raise InputError(f"{label} holds a number with too many digits") from None
    return document


def _without_conflicts(pairs: list[tuple[str, object]]) -> dict[str, object]:
    """A key repeated with the same value is harmless, and the libraries that own these files accept it."""
    mapping: dict[str, object] = {}
    for key, value in pairs:
        if key in mapping and mapping[key] != value:
            raise InputError(f"duplicate key {shown(key)}, with values {shown(mapping[key])} and {shown(value)}")
        mapping[key] = value
    return mapping


def _depth(document: object) -> int:
    depth, level = 0, [document]
    while containers := [item for item in level if isinstance(item, dict | list)]:
        depth += 1
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
    return depth


def _cause(error: json.JSONDecodeError) -> str:
    """Names the usual slips of hand-edited JSON, which the parser's own words do not."""
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :].lstrip()
    if not after:
        return "the file ends too soon"
    if after.startswith(("//", "/*", "#")):
        return "comments are not allowed"
    if "trailing comma" in error.msg or (before.endswith(",") and after[0] in "]}"):
        return "a comma may not follow the last item"
    if after[0] in "'\u2018\u201c":
        return 'text goes in straight double quotes (")'
    if after.startswith("<") and not before:
        return "this looks like a web page; download the raw file"
    return error.msg[0].lower() + error.msg[1:].removesuffix(" at").removesuffix(" starting")
