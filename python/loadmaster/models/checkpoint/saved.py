"""The saved form of a checkpoint, which plans hold too."""

import contextlib
from collections.abc import Mapping
from typing import Any

import msgspec

from loadmaster.errors import InputError, naming
from loadmaster.files import check_format, known_fields
from loadmaster.limits import BYTES
from loadmaster.models.checkpoint.layers import CheckpointLayer, LayerCache
from loadmaster.models.checkpoint.limits import check_whole
from loadmaster.models.fields import as_number
from loadmaster.models.limits import MAX_LAYERS, wrong
from loadmaster.record import Record
from loadmaster.units import parse_count
from loadmaster.words import fold

_VERSION = 1
FORMAT = f"loadmaster.checkpoint/{_VERSION}"
_CHOICES = ("location", "file_format", "kind")
_TEXTS = ("name", "source", "hub_file", "family", "quantization", "warnings")


def is_saved(document: object) -> bool:
    """Whether this is a saved checkpoint, and not a model's config."""
    written = document.get("format") if isinstance(document, Mapping) else None
    return isinstance(written, str) and written.strip().startswith("loadmaster.checkpoint")


def read_saved(saved: object, record: type[Record]) -> dict[str, Any]:
    """The fields of the checkpoint that `to_dict` turned into `saved`."""
    if not isinstance(saved, Mapping):
        raise wrong("a saved checkpoint", saved, "a mapping")
    if "format" not in saved:
        raise InputError(f"it has no format, such as {FORMAT!r}; for a model's config, give a quantization too")
    check_format(saved["format"], "checkpoint", _VERSION)
    fields = _fields({key: value for key, value in saved.items() if key != "format"}, record, "the checkpoint")
    for name in ("layers", "head_sizes", "warnings"):
        if not isinstance(fields.setdefault(name, ()), list | tuple):
            raise wrong(name, fields[name], "a list")
    check_whole("the number of layers", len(fields["layers"]), MAX_LAYERS, least=1)
    layers = tuple(_layer(layer, f"layers[{index}]") for index, layer in enumerate(fields["layers"]))
    sizes = tuple(tuple(map(as_number, pair)) if isinstance(pair, list) else pair for pair in fields["head_sizes"])
    return fields | {"layers": layers, "head_sizes": sizes, "warnings": tuple(fields["warnings"])}


def _layer(saved: object, what: str) -> CheckpointLayer:
    fields = _fields(saved, CheckpointLayer, what)
    with naming(what):
        cache = LayerCache(**_fields(fields.pop("cache", {}), LayerCache, "cache"))
        return CheckpointLayer(**fields, cache=cache)


def _fields(saved: object, record: type[Record], what: str) -> dict[str, Any]:
    fields = known_fields(saved, record.__struct_fields__, what)
    if len(fields) < len(record.__struct_fields__):  # Asking msgspec for each layer would be slow.
        for field in msgspec.structs.fields(record):
            if field.required and field.name not in fields:
                raise InputError(f"{what} has no {field.name}")
    return {name: _plain(name, value) if isinstance(value, str | float) else value for name, value in fields.items()}


def _plain(name: str, value: str | float) -> object:
    """A value as an editor may have left it, such as `512.0` or `GQA`. One that is wrong is left to its record."""
    if name in _CHOICES:
        return fold(value) if isinstance(value, str) else value
    if name not in _TEXTS:
        with contextlib.suppress(InputError):
            return parse_count(value, name, least=0, most=BYTES)
    return value
