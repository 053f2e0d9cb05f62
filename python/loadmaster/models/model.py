"""The description of a model that every planner takes."""

import os
from collections.abc import Mapping
from typing import Any, TypeAlias

import msgspec

from loadmaster import _core
from loadmaster.errors import naming, warn
from loadmaster.files.writing import write_json
from loadmaster.models.builtin import builtin_names
from loadmaster.models.config import read_config
from loadmaster.models.design import Design
from loadmaster.models.fields import Fields
from loadmaster.models.guess import refuse_uncounted_parts
from loadmaster.models.layers import Layer, VisionTower
from loadmaster.models.limits import check_model, wrong
from loadmaster.models.saved import FORMAT, is_saved, read_saved
from loadmaster.models.sources import find_config
from loadmaster.record import Record, json_values
from loadmaster.units import format_count, masked


class Model(Record, frozen=True):
    """A decoder-only language model, with its vision tower if it has one. Get one from `Model.load`."""

    name: str
    family: str
    """The `model_type` of its config."""
    hidden: int
    vocab: int
    tied: bool
    """Whether the output head shares the input embedding's matrix."""
    layer_kinds: tuple[Layer, ...]
    """The distinct layers."""
    layer_order: tuple[int, ...]
    """For each layer in order, its index in `layer_kinds`."""
    learned_positions: int = 0
    """Rows of a learned position embedding; 0 for rotary or no positions."""
    dropout: bool = False
    """Whether training applies dropout."""
    other_parameters: int = 0
    """Parameters outside the layers, the embeddings and the head's matrix: the last norm, a head bias."""
    mtp_layers: int = 0
    """Multi-token-prediction depths."""
    vision: VisionTower | None = None
    design: Design | None = None
    """What an export needs beyond the shapes. None for a model that was given by its shapes alone."""
    guessed: bool = False
    """Whether its structure, or a tower's, is unknown and was guessed from the fields of its config."""

    def __post_init__(self) -> None:
        check_model(self)

    @classmethod
    def load(cls, source: "ModelLike", /) -> "Model":
        """The model with this built-in name, Hub id (`org/name[@revision]`), config file or folder, or config.

        Raises InputError if it cannot be read or priced, and warns of anything that had to be guessed.
        """
        if isinstance(source, Model):
            return source
        if isinstance(source, Mapping):
            return cls.from_dict(source)
        if not isinstance(source, str | os.PathLike):
            raise wrong("the model", source, "a built-in name, a path, a Hub id, a config mapping or a Model")
        return cls._read(*find_config(source))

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
            if not isinstance(config, Mapping):
                raise wrong("the content", config, "a mapping of fields")
            if is_saved(config):
                return read_saved(config, cls)
            shape, caveats = read_config(config)
            given = config.get("_name_or_path")
            model = cls(name=masked(name or (isinstance(given, str) and given) or shape["family"]), **shape)
            if model.guessed:
                refuse_uncounted_parts(Fields(config), model.parameters, model.vision_parameters)
        if caveats:
            warn(f"{origin}: {'; '.join(caveats)}")
        return model

    def to_dict(self) -> dict[str, Any]:
        """The resolved shapes as plain JSON values, which `from_dict` reads back."""
        values = json_values(self)
        unset = [name for name in ("design", "guessed") if not values[name]]
        return {"format": FORMAT, **{name: value for name, value in values.items() if name not in unset}}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes `to_dict` as JSON, which `load` reads back."""
        write_json(path, self.to_dict())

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

    def _counts(self) -> tuple[int, int, int]:
        return _core.count_parameters(msgspec.json.encode(self))

    def __repr__(self) -> str:
        total, active, vision = self._counts()
        parts = [self.family, f"{len(self.layer_order)} layers", f"{format_count(total)} parameters"]
        if active != total:
            parts.append(f"{format_count(active)} active")
        if vision:
            parts.append(f"{format_count(vision)} in the vision tower")
        return f"<Model {self.name!r}: {', '.join(parts + ['guessed'] * self.guessed)}>"

    # msgspec's own would have rich and IPython list every layer.
    __rich_repr__ = None  # type: ignore[assignment]


def guess_in_words(model: Model) -> list[str]:
    """The line by which a plan marks a model whose structure is a guess."""
    count = format_count(model.parameters)
    return [
        f"the model's structure is a guess from its config: compare its {count} parameters with the model card"
    ] * model.guessed


ModelLike: TypeAlias = Model | Mapping[str, Any] | str | os.PathLike[str]
"""Anything that `Model.load` takes."""
