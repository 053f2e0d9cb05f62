"""What a checkpoint holds, from the headers of its files or estimated from a model."""

import os
from collections import Counter
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, TypeAlias

from loadmaster.errors import InputError, naming
from loadmaster.files import as_path, file_label
from loadmaster.files.records import Stored, convert, record
from loadmaster.limits import BYTES
from loadmaster.models import Model, ModelLike
from loadmaster.models.checkpoint.estimate import QUANTIZATIONS, check_stored_as, estimate
from loadmaster.models.checkpoint.layers import (
    MAX_CONTEXT,
    CheckpointLayer,
    LayerCache,
    byte_count,
    size,
    typical_expert_bytes,
)
from loadmaster.models.checkpoint.sources import is_saved, read_source, saved_fields
from loadmaster.models.checkpoint.stores import MAX_FILES
from loadmaster.models.layers import MAX_EXPERTS, MAX_LAYERS, check_at_most
from loadmaster.options import Checked, Option, checked, choice, count, each, text
from loadmaster.results.document import Table, section
from loadmaster.results.text import Printable, paragraphs
from loadmaster.results.wording import counted
from loadmaster.units import format_bytes, shown
from loadmaster.words import parse_name

__all__ = ["QUANTIZATIONS", "Checkpoint", "CheckpointLayer", "CheckpointLike", "LayerCache", "typical_expert_bytes"]

Location: TypeAlias = Literal["local", "hub", "estimate"]
FileFormat: TypeAlias = Literal["safetensors", "gguf"]

_MAX_TOTAL_EXPERTS = 1_000_000
"""A usage profile has a row for each, and must fit in a table."""
_QUANTIZATION = Option("which GGUF to read; without such files, the one to estimate", read=parse_name)
_LAYER = record("those that run when decoding", CheckpointLayer)
_HEAD_SIZES = each(size("each size of a key and a value in a GGUF's cache, which limit its type"), least=2, most=2)
_FORMAT_NAMES = {"gguf": "GGUF", "safetensors": "safetensors"}
_ATTENTION_NAMES = {"gqa": "keys and values", "mla": "latents"}


class Checkpoint(Printable, Checked, Stored, frozen=True, kw_only=True):
    """A model's weights as they are stored, in bytes. Get one from `Checkpoint.load`. A figure not stated is 0."""

    _KIND: ClassVar[str] = "checkpoint"

    name: Annotated[str, text("what plans call it")]
    source: Annotated[str, text("the absolute path of the folder or of a GGUF's first part, the Hub id, or the model")]
    location: Annotated[Location, choice("where its sizes come from", Location)]
    hub_file: Annotated[str | None, text("a GGUF's first part, within its repository")] = None
    file_format: Annotated[FileFormat, choice("that of its files", FileFormat)]
    family: Annotated[str, text("the config's `model_type`, or the GGUF's architecture")] = ""
    quantization: Annotated[str, text("as it is stored")] = ""
    file_count: Annotated[int, count("its shards or parts", least=0, most=MAX_FILES)] = 1
    layers: Annotated[tuple[CheckpointLayer, ...], each(_LAYER, least=1, most=MAX_LAYERS)]
    unused_layer_count: Annotated[
        int, count("further layers to llama.cpp: for multi-token prediction, or loops", least=0, most=MAX_LAYERS)
    ] = 0
    embedding_bytes: Annotated[int, byte_count("the input tables, of which a token reads one row")] = 0
    head_bytes: Annotated[int, byte_count("the last norm, and the output head's own matrix")] = 0
    tied_bytes: Annotated[int, byte_count("the part of `embedding_bytes` that a tied head reuses")] = 0
    lazy_bytes: Annotated[int, byte_count("the part of `embedding_bytes` that is read from the file, row by row")] = 0
    other_bytes: Annotated[int, byte_count("the rest outside the layers")] = 0
    unused_bytes: Annotated[int, byte_count("not read to decode text: towers, drafting layers, a tied head's copy")] = 0
    top_k: Annotated[int, count("the experts that a token visits in a layer", least=0, most=MAX_EXPERTS)] = 0
    hidden: Annotated[int, size("the hidden width")] = 0
    vocab: Annotated[int, size("tokens in the vocabulary")] = 0
    max_context: Annotated[int, count("the model's own limit", least=0, most=MAX_CONTEXT)] = 0
    expanded_kv_elements: Annotated[int, size("the keys and values that a layer expands one token's latent to")] = 0
    heads: Annotated[int, size("the most query heads that a layer has")] = 0
    head_sizes: Annotated[tuple[tuple[int, int], ...], each(_HEAD_SIZES, most=MAX_LAYERS)] = ()
    warnings: Annotated[tuple[str, ...], each(text("what was guessed or left out"), most=MAX_LAYERS)] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.model_bytes:
            raise InputError("it holds no weights")
        check_at_most("tied_bytes + lazy_bytes", self.tied_bytes + self.lazy_bytes, self.embedding_bytes)
        check_at_most("the number of experts", self.expert_count, _MAX_TOTAL_EXPERTS)
        check_at_most("the sum of its bytes", self.model_bytes, BYTES)

    @classmethod
    @checked()
    def load(
        cls, source: "CheckpointLike", /, *, quantization: Annotated[str | None, _QUANTIZATION] = None
    ) -> "Checkpoint":
        """The checkpoint in a folder, a safetensors or GGUF file, a Hub repository or a saved file.

        Only headers are read. Where there are no files, as for a `Model`, a built-in name or a config, the sizes in
        `quantization` are estimated.
        """
        if isinstance(source, str | os.PathLike):
            fields, origin = read_source(source, quantization)
            with naming(origin):
                return convert(fields, cls, "the checkpoint")
        if isinstance(source, Mapping) and (quantization is None or is_saved(source)):
            source = cls.from_dict(source)
        if isinstance(source, Checkpoint):
            check_stored_as(source.quantization, quantization, source.name)
            return source
        if isinstance(source, Model | Mapping):
            return cls(**estimate(source, quantization))
        raise InputError(f"a checkpoint must be a path, a Hub id, a Checkpoint or a model, not {shown(source)}")

    @classmethod
    def from_dict(cls, mapping: Mapping[str, Any], /) -> "Checkpoint":
        """The checkpoint that `to_dict` wrote, which can be planned without its files."""
        return convert(saved_fields(mapping), cls, "the checkpoint")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes `to_dict` as JSON, under a name that ends in `.json`: `load` tells it from weights by that."""
        if (target := as_path(path)).suffix.lower() != ".json":
            raise InputError(f"cannot write {file_label(target)}: its name must end in .json")
        super().save(target)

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
        sizes = Table((), [(label, format_bytes(amount), note) for label, amount, note in rows], left=(0, 2))
        kinds = Counter(_cached(layer.cache) for layer in self.layers)
        caches = (f"Cache in {counted(count, 'layer')}: {kind}" for kind, count in kinds.items() if kind)
        warnings = (f"Warning: {warning}" for warning in self.warnings)
        return paragraphs(section("", f"{self.name}: {title}", section("", sizes, *caches), *warnings))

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
