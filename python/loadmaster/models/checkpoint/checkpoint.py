"""The description of a checkpoint that the placement planner takes."""

import os
from collections import Counter
from collections.abc import Mapping
from typing import Any, Literal, TypeAlias, get_args

from loadmaster.errors import InputError, naming
from loadmaster.files import as_path, file_label
from loadmaster.files.writing import write_json
from loadmaster.limits import BYTES
from loadmaster.models import Model, ModelLike
from loadmaster.models.checkpoint import limits
from loadmaster.models.checkpoint.estimate import estimate
from loadmaster.models.checkpoint.layers import CheckpointLayer, LayerCache, typical_expert_bytes
from loadmaster.models.checkpoint.mixes import check_stored_as
from loadmaster.models.checkpoint.saved import FORMAT, is_saved, read_saved
from loadmaster.models.checkpoint.sources import read_source
from loadmaster.models.limits import MAX_EXPERTS, MAX_LAYERS, wrong
from loadmaster.record import json_values
from loadmaster.results.document import Table, section
from loadmaster.results.text import Printable, paragraphs
from loadmaster.results.wording import counted
from loadmaster.units import format_bytes

Location: TypeAlias = Literal["local", "hub", "estimate"]
FileFormat: TypeAlias = Literal["safetensors", "gguf"]

_LIMITS = {
    **dict.fromkeys(("embedding_bytes", "head_bytes", "other_bytes", "unused_bytes"), BYTES),
    **dict.fromkeys(("hidden", "vocab", "expanded_kv_elements", "heads"), limits.MAX_SIZE),
    "file_count": limits.MAX_FILES,
    "unused_layer_count": MAX_LAYERS,
    "top_k": MAX_EXPERTS,
    "max_context": limits.MAX_CONTEXT,
}
_FORMAT_NAMES = {"gguf": "GGUF", "safetensors": "safetensors"}
_ATTENTION_NAMES = {"gqa": "keys and values", "mla": "latents"}


class Checkpoint(Printable, frozen=True, kw_only=True):
    """A model's weights as they are stored, in bytes. Get one from `Checkpoint.load`. A figure not stated is 0."""

    name: str
    source: str
    """The absolute path of the folder or of a GGUF's first part, the Hub id, or for an estimate the model's name."""
    location: Location
    hub_file: str | None = None
    """A GGUF's first part, within its repository."""
    file_format: FileFormat
    family: str = ""
    """The config's `model_type`, or the GGUF's architecture."""
    quantization: str = ""
    file_count: int = 1
    layers: tuple[CheckpointLayer, ...]
    """Those that run when decoding."""
    unused_layer_count: int = 0
    """Layers that llama.cpp numbers after those: for multi-token prediction, or further passes of a looped model."""
    embedding_bytes: int = 0
    """The input tables, of which a token reads one row."""
    head_bytes: int = 0
    """The last norm, and the output head's own matrix."""
    tied_bytes: int = 0
    """The part of `embedding_bytes` that a tied head reuses."""
    lazy_bytes: int = 0
    """The part of `embedding_bytes` that the engine leaves in the file, and reads row by row."""
    other_bytes: int = 0
    unused_bytes: int = 0
    """What decoding text does not read: towers for images and sound, multi-token prediction, a tied head's copy."""
    top_k: int = 0
    """The experts that a token visits in a layer."""
    hidden: int = 0
    vocab: int = 0
    max_context: int = 0
    expanded_kv_elements: int = 0
    """For each token, the keys and values that one layer of latent attention expands its cache to."""
    heads: int = 0
    """The most query heads that a layer has."""
    head_sizes: tuple[tuple[int, int], ...] = ()
    """Each distinct size of a key and a value in a GGUF's cache. They decide which types of cache it can have."""
    warnings: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for field in ("name", "source", "family", "quantization", *["hub_file"] * (self.hub_file is not None)):
            limits.check_text(field, getattr(self, field))
        limits.check_choice("location", self.location, get_args(Location))
        limits.check_choice("file_format", self.file_format, get_args(FileFormat))
        limits.check_wholes(self, _LIMITS)
        limits.check_whole("tied_bytes", self.tied_bytes, self.embedding_bytes)
        limits.check_whole("lazy_bytes", self.lazy_bytes, self.embedding_bytes - self.tied_bytes)
        limits.check_pairs("head_sizes", self.head_sizes, limits.MAX_SIZE)
        if not isinstance(self.layers, tuple) or not all(isinstance(layer, CheckpointLayer) for layer in self.layers):
            raise wrong("layers", self.layers, "a tuple of CheckpointLayer")
        limits.check_whole("the number of layers", len(self.layers), MAX_LAYERS, least=1)
        limits.check_whole("the number of experts", self.expert_count, limits.MAX_TOTAL_EXPERTS)
        limits.check_whole("the sum of its bytes", self.model_bytes, BYTES, least=1)
        if not isinstance(self.warnings, tuple):
            raise wrong("warnings", self.warnings, "a tuple of texts")
        for warning in self.warnings:
            limits.check_text("a warning", warning)

    @classmethod
    def load(cls, source: "CheckpointLike", /, *, quantization: str | None = None) -> "Checkpoint":
        """The checkpoint in a folder, a safetensors or GGUF file, a Hub repository or a saved file.

        Only headers are read. `quantization` chooses among GGUF files. Where there are none, as for a `Model`, a
        built-in name or a config, the sizes in that quantization are estimated.
        """
        if quantization is not None and not (isinstance(quantization, str) and quantization.strip()):
            raise wrong("quantization", quantization, "a name such as 'Q4_K_M' or 'bf16'")
        if isinstance(source, str | os.PathLike):
            fields, origin = read_source(source, quantization and quantization.strip(), cls)
            with naming(origin):
                return cls(**fields)
        if isinstance(source, Mapping) and (quantization is None or is_saved(source)):
            source = cls.from_dict(source)
        if isinstance(source, Checkpoint):
            check_stored_as(source.quantization, quantization, source.name)
            return source
        if isinstance(source, Model | Mapping):
            return cls(**estimate(source, quantization))
        raise wrong("the checkpoint", source, "a path, a Hub id, a Checkpoint, or a model with a quantization")

    @classmethod
    def from_dict(cls, mapping: Mapping[str, Any], /) -> "Checkpoint":
        """The checkpoint that `to_dict` wrote."""
        return cls(**read_saved(mapping, cls))

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON values, from which it can be planned without its files."""
        return {"format": FORMAT, **json_values(self)}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes `to_dict` as JSON, under a name that ends in `.json`: `load` tells it from weights by that."""
        if (target := as_path(path)).suffix.lower() != ".json":
            raise InputError(f"cannot write {file_label(target)}: its name must end in .json")
        write_json(target, self.to_dict())

    @property
    def model_bytes(self) -> int:
        """Every tensor, once."""
        outside = self.embedding_bytes + self.head_bytes + self.other_bytes + self.unused_bytes
        return outside + sum(layer.dense_bytes + layer.expert_bytes for layer in self.layers)

    @property
    def dense_bytes(self) -> int:
        """All but the routed experts."""
        return self.model_bytes - self.expert_bytes

    @property
    def expert_bytes(self) -> int:
        """The routed experts of the layers that run."""
        return sum(layer.expert_bytes for layer in self.layers)

    @property
    def expert_count(self) -> int:
        """Routed experts, summed over the layers."""
        return sum(layer.expert_count for layer in self.layers)

    def __str__(self) -> str:
        stored = f"{self.quantization} {_FORMAT_NAMES[self.file_format]}".strip()
        files = "estimated" if self.location == "estimate" else counted(self.file_count, "file")
        title = ", ".join(filter(None, (self.family, counted(len(self.layers), "layer"), stored, files)))
        rows = [("Total", self.model_bytes, "")]
        if self.expert_count:
            experts = f"{self.expert_count:,} of about {format_bytes(typical_expert_bytes(self.layers))}"
            experts += f" in {counted(sum(layer.expert_count > 0 for layer in self.layers), 'layer')}"
            experts += f"; a token visits {self.top_k} a layer" if self.top_k else ""
            rows += [("Dense", self.dense_bytes, ""), ("Experts", self.expert_bytes, experts)]
        if self.unused_bytes:
            rows.append(("Unused", self.unused_bytes, "of the dense weights, not read to decode text"))
        if self.lazy_bytes:
            rows.append(("Tables", self.lazy_bytes, "of the dense weights, read row by row from the file"))
        sizes = Table((), [(label, format_bytes(size), note) for label, size, note in rows], left=(0, 2))
        kinds = Counter(_cached(layer.cache) for layer in self.layers)
        caches = (f"Cache in {counted(count, 'layer')}: {kind}" for kind, count in kinds.items() if kind)
        contents = section("", sizes, *caches, lead=f"{self.name}: {title}")
        return paragraphs(section("", contents, *(f"Warning: {warning}" for warning in self.warnings)))

    def __repr__(self) -> str:
        parts = (self.file_format, self.quantization, f"{len(self.layers)} layers", format_bytes(self.model_bytes))
        return f"<Checkpoint {self.name!r}: {', '.join(filter(None, parts))}>"


CheckpointLike: TypeAlias = Checkpoint | ModelLike
"""Anything that `Checkpoint.load` takes."""


def _cached(cache: LayerCache) -> str:
    parts = []
    if elements := cache.key_elements + cache.value_elements:
        window = f", for the last {cache.window:,} tokens" if cache.window else ""
        parts.append(f"{_ATTENTION_NAMES.get(cache.kind, 'keys')} of {elements:,} elements a token{window}")
    if cache.extra_elements:
        each = f"for every {cache.stride:,} tokens" if cache.stride > 1 else "a token"
        parts.append(f"{cache.extra_elements:,} more {each}")
    if cache.state_bytes:
        parts.append(f"a state of {format_bytes(cache.state_bytes)}")
    return ", and ".join(parts)
