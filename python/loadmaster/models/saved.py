"""The resolved form of a model, which saved plans hold."""

from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec

from loadmaster.errors import InputError
from loadmaster.files import check_format, known_fields
from loadmaster.models.design import Design, Rotary, Router
from loadmaster.models.layers import Attention, Experts, Latent, Layer, VisionTower
from loadmaster.record import Record

_VERSION = 1
FORMAT = f"loadmaster.model/{_VERSION}"

_Model = TypeVar("_Model", bound=Record)

_RECORD_UNDER: dict[str, type[Record]] = {
    "layer_kinds": Layer,
    "layer": Layer,
    "attention": Attention,
    "latent": Latent,
    "experts": Experts,
    "vision": VisionTower,
    "design": Design,
    "rotary": Rotary,
    "router": Router,
}


def is_saved(config: Mapping[str, Any]) -> bool:
    """Whether loadmaster wrote this mapping. A Hugging Face config may have a `format` of its own."""
    mark = config.get("format")
    return "layer_kinds" in config or (isinstance(mark, str) and mark.startswith("loadmaster."))


def read_saved(saved: Mapping[str, Any], model_type: type[_Model]) -> _Model:
    """The model that `to_dict` turned into `saved`."""
    check_format(saved.get("format"), "model", _VERSION)
    fields = _with_known_keys({key: value for key, value in saved.items() if key != "format"}, model_type, "the model")
    try:
        return msgspec.convert(fields, model_type)
    except msgspec.ValidationError as error:
        raise InputError(str(error)) from None


def _with_known_keys(mapping: object, record: type[Record], what: str) -> dict[str, object]:
    """msgspec also refuses an unknown key, but without saying which was meant."""
    fields = known_fields(mapping, record.__struct_fields__, what)
    for key, value in fields.items():
        if (inner := _RECORD_UNDER.get(key)) and value is not None:
            if isinstance(value, list | tuple):
                fields[key] = [_with_known_keys(item, inner, f"{key}[{index}]") for index, item in enumerate(value)]
            else:
                fields[key] = _with_known_keys(value, inner, key)
    return fields
