"""The description of a model that every planner takes."""

import functools
import os
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, TypeAlias

import msgspec

from loadmaster import _core
from loadmaster.errors import InputError, naming, warn
from loadmaster.files.records import Stored, record
from loadmaster.models.config import read_config
from loadmaster.models.design import Design
from loadmaster.models.fields import Fields
from loadmaster.models.guess import refuse_uncounted_parts
from loadmaster.models.layers import (
    MAX_HIDDEN,
    MAX_LAYERS,
    MAX_MTP_LAYERS,
    MAX_VECTOR_PARAMETERS,
    MAX_WIDTH,
    MAX_WINDOW,
    Layer,
    VisionTower,
    check_at_most,
)
from loadmaster.models.sources import builtin_config, builtin_names, find_config
from loadmaster.options import Checked, checked, count, each, switch, text
from loadmaster.units import format_count, masked

_MAX_PARAMETERS = 10**15
"""This leaves room to multiply it by bytes."""
_KIND_INDEX = count("for each layer in order, its index in `layer_kinds`", least=0, most=MAX_LAYERS)
_MTP_LAYER = record("the layers of one depth of multi-token prediction, unless it copies the last layer", Layer)
_AUDIO = count("those of `vision.other_parameters` that encode sound", least=0, most=MAX_VECTOR_PARAMETERS)
_LATER_FIELDS = ("design", "guessed", "lookup_parameters", "mtp_block", "audio_parameters", "encoder", "quantization")


class Model(Checked, Stored, frozen=True):
    """A language model, with its vision tower if it has one. Get one from `Model.load`."""

    _KIND: ClassVar[str] = "model"

    name: Annotated[str, text("what plans call it")]
    family: Annotated[str, text("the `model_type` of its config")]
    hidden: Annotated[int, count("the hidden width", most=MAX_HIDDEN)]
    vocab: Annotated[int, count("tokens in the vocabulary", most=MAX_WIDTH)]
    tied: Annotated[bool, switch("whether the output head shares the input embedding's matrix")]
    layer_kinds: Annotated[tuple[Layer, ...], each(record("the distinct layers", Layer), least=1, most=MAX_LAYERS)]
    layer_order: Annotated[tuple[int, ...], each(_KIND_INDEX, least=1, most=MAX_LAYERS)]
    learned_positions: Annotated[int, count("rows of a learned position embedding", least=0, most=MAX_WIDTH)] = 0
    dropout: Annotated[bool, switch("whether training applies dropout")] = False
    other_parameters: Annotated[int, count("the last norm, a head's bias", least=0, most=MAX_VECTOR_PARAMETERS)] = 0
    mtp_layers: Annotated[int, count("multi-token-prediction depths", least=0, most=MAX_MTP_LAYERS)] = 0
    vision: Annotated[VisionTower | None, record("its image encoder", VisionTower)] = None
    design: Annotated[Design | None, record("what an export needs beyond the shapes, if known", Design)] = None
    guessed: Annotated[bool, switch("whether its structure, or a tower's, was guessed from its config")] = False
    lookup_parameters: Annotated[int, count("the layers' own embeddings", least=0, most=MAX_VECTOR_PARAMETERS)] = 0
    mtp_block: Annotated[tuple[Layer, ...], each(_MTP_LAYER, least=0, most=MAX_MTP_LAYERS)] = ()
    audio_parameters: Annotated[int, _AUDIO] = 0
    encoder: Annotated[bool, switch("whether it is an encoder, which is counted but not planned for")] = False
    quantization: Annotated[str, text("the format of its weights, such as fp8 or int4, if its config gives one")] = ""

    def __post_init__(self) -> None:
        super().__post_init__()
        layers = (*self.layer_kinds, *self.mtp_block, *([self.vision.layer] if self.vision else ()))
        if not all(layer.mlp_width or layer.experts or _is_mixer_alone(layer) for layer in layers):
            raise InputError("mlp_width is 0, but must be at least 1 in a layer without experts")
        check_at_most("the largest of layer_order", max(self.layer_order), len(self.layer_kinds) - 1)
        check_at_most("audio_parameters", self.audio_parameters, self.vision.other_parameters if self.vision else 0)
        check_at_most("the number of parameters", self.parameters, _MAX_PARAMETERS)

    @classmethod
    def load(cls, source: "ModelLike", /) -> "Model":
        """The model with this built-in name, Hub id (`org/name[@revision]`), config file or folder, or config.

        Raises InputError if it cannot be read or planned for, and warns of anything that had to be guessed.
        """
        if not isinstance(source, str | os.PathLike):
            return super().load(source)
        config, name, origin = find_config(source)
        is_builtin = name in builtin_names() and config is builtin_config(name)
        return _builtin(name) if is_builtin else cls._read(config, name, origin)

    @classmethod
    def from_dict(cls, mapping: Mapping[str, Any], /) -> "Model":
        """The model that a Hugging Face config describes, or that `to_dict` wrote."""
        return cls._read(mapping, "", "model config")

    @staticmethod
    def builtin_names() -> tuple[str, ...]:
        """The names that `load` knows."""
        return builtin_names()

    @classmethod
    def _read(cls, config: object, name: str, origin: str) -> "Model":
        with naming(origin):
            fields = Fields.of(config)
            if is_saved(fields.values):
                return super().from_dict(fields.values)
            shape, caveats = read_config(fields)
            given = fields.get("_name_or_path")
            model = cls(name=masked(name or (isinstance(given, str) and given) or shape["family"]), **shape)
            if model.guessed:
                refuse_uncounted_parts(fields, model.parameters, model.vision_parameters)
        if caveats:
            warn(f"{origin}: {'; '.join(caveats)}")
        return model

    def to_dict(self) -> dict[str, Any]:
        """The resolved shapes as plain JSON values, which `from_dict` reads back."""
        return {name: value for name, value in super().to_dict().items() if value or name not in _LATER_FIELDS}

    @property
    def layers(self) -> tuple[Layer, ...]:
        """The layers in order."""
        return tuple(self.layer_kinds[kind] for kind in self.layer_order)

    @property
    def parameters(self) -> int:
        """Every parameter, tied ones once. Multi-token prediction is left out, as published counts leave it out."""
        return self._counts()[0]

    @property
    def active_parameters(self) -> int:
        """The parameters less the routed experts that a token does not visit."""
        return self._counts()[1]

    @property
    def vision_parameters(self) -> int:
        """The part of the parameters that belongs to the vision tower and its projector."""
        return self._counts()[2]

    @checked()
    def cache_bytes(self, tokens: Annotated[int, count("in the sequence", least=0, most=MAX_WINDOW)]) -> int:
        """What one sequence holds at inference, at 2 bytes a value: keys, values, latents and recurrent states."""
        return 2 * _core.cached_values(msgspec.json.encode(decoder(self)), tokens)

    def _counts(self) -> tuple[int, int, int]:
        total, active, towers = _core.count_parameters(msgspec.json.encode(self))
        return total, active, towers - self.audio_parameters

    def __repr__(self) -> str:
        total, active, vision = self._counts()
        parts = [self.family, f"{len(self.layer_order)} layers", f"{format_count(total)} parameters"]
        if active != total:
            parts.append(f"{format_count(active)} active")
        if vision:
            parts.append(f"{format_count(vision)} in the vision tower")
        if self.guessed:
            parts.append("guessed")
        return f"<Model {self.name!r}: {', '.join(parts)}>"

    # msgspec's own would have rich and IPython list every layer.
    __rich_repr__ = None  # type: ignore[assignment]


@functools.cache
def _builtin(name: str) -> Model:
    return Model._read(builtin_config(name), name, name)


def _is_mixer_alone(layer: Layer) -> bool:
    return layer.norms == 1 and bool(layer.attention or layer.recurrent)


def decoder(model: Model) -> Model:
    """The same model, unless it is one that no planner takes."""
    if model.encoder:
        raise InputError(f"{model.name} is an encoder-only model: it is counted, but plans are for decoders")
    return model


def guess_in_words(model: Model) -> list[str]:
    """The line by which a plan marks a model whose structure is a guess."""
    if not model.guessed:
        return []
    size = format_count(model.parameters)
    return [f"the model's structure is a guess from its config: compare its {size} parameters with the model card"]


def is_saved(config: Mapping[str, Any]) -> bool:
    """Whether loadmaster wrote this mapping. A Hugging Face config may have a `format` of its own."""
    return "layer_kinds" in config or (isinstance(mark := config.get("format"), str) and mark.startswith("loadmaster."))


ModelLike: TypeAlias = Model | Mapping[str, Any] | str | os.PathLike[str]
"""Anything that `Model.load` takes."""
