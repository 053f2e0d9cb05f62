"""Reads a checkpoint from the files of a store."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from loadmaster.errors import InputError, naming
from loadmaster.files.documents import parse_json
from loadmaster.models.checkpoint import selection
from loadmaster.models.checkpoint.assembly import assemble
from loadmaster.models.checkpoint.config import read_config, stated_quantization
from loadmaster.models.checkpoint.estimate import estimate
from loadmaster.models.checkpoint.headers import Sizes, read_headers
from loadmaster.models.checkpoint.metadata import read_metadata
from loadmaster.models.checkpoint.mixes import check_stored_as, is_same, name_of_file_type, quantization_in
from loadmaster.models.checkpoint.stores import Store
from loadmaster.units import masked, shown

CONFIG_FILE = "config.json"
_TYPE_NAMES = {"F32": "fp32", "F16": "fp16", "F8_E4M3": "fp8", "F8_E5M2": "fp8", "I8": "int8"}


class Reading(NamedTuple):
    """A checkpoint that has been read, but not yet checked."""

    fields: dict[str, Any]
    origin: str
    """What to call it in messages."""


def read_store(store: Store, quantization: str | None) -> Reading:
    """The one checkpoint in a folder or a repository, or the one in this quantization."""
    names = store.names()
    models = selection.gguf_models(names)
    has_shards = selection.has_safetensors(name for name in names if "/" not in name)
    names_a_gguf = quantization is not None and selection.named_for(quantization, list(models))
    if names_a_gguf or (models and not (has_shards and CONFIG_FILE in names)):
        return read_gguf(store, selection.choose_gguf(store, models, quantization), quantization)
    if has_shards:
        return read_safetensors(store, None, quantization)
    if CONFIG_FILE in names and quantization is not None:
        return _estimated(store, quantization)
    advice = "give the folder that holds them"
    if CONFIG_FILE in names:
        advice = f"download them, or give a quantization such as bf16 to estimate their size from {CONFIG_FILE}"
    raise InputError(f"{store.label()} has no safetensors shards and no GGUF model: {advice}")


def read_safetensors(store: Store, chosen: str | None, quantization: str | None) -> Reading:
    """The checkpoint that the shard or index `chosen` belongs to; in another quantization, an estimate of it."""
    if CONFIG_FILE not in store.names():
        raise InputError(f"{store.label(CONFIG_FILE)} is missing: safetensors need the model's config beside them")
    config: Any = parse_json(store.text(CONFIG_FILE), store.label(CONFIG_FILE))
    shards = selection.safetensors_shards(store, chosen)
    sizes, _ = read_headers(store, shards, is_gguf=False)
    with naming(store.label(CONFIG_FILE)):
        architecture = read_config(config, len(sizes.layers))
    with naming(store.label()):
        fields = assemble(sizes, architecture)
    main_type = _main_type(sizes)
    stored_as = stated_quantization(config) or _TYPE_NAMES.get(main_type, main_type.lower())
    if quantization is not None and not is_same(stored_as, quantization):
        return _estimated(store, quantization)
    fields |= {"name": masked(store.name), "file_format": "safetensors", "quantization": stored_as}
    return Reading(fields | store.whereabouts(None) | {"file_count": len(shards)}, store.label())


def read_gguf(store: Store, chosen: str, quantization: str | None) -> Reading:
    """The model that the file `chosen` is a part of, or the whole."""
    parts = selection.all_parts(store, chosen)
    sizes, metadata = read_headers(store, parts, is_gguf=True)
    _check_split(store, parts, metadata, sizes)
    label, name = store.label(parts[0]), masked(selection.model_name(parts[0]).rpartition("/")[2])
    with naming(label):
        fields = assemble(sizes, read_metadata(metadata[0]))
    stated = name_of_file_type(metadata[0].get("general.file_type")) or _main_type(sizes)
    # A publisher's own mix, such as UD-Q4_K_XL, is named only in the file's name.
    stored_as = quantization_in(name) or stated
    if quantization and not selection.named_for(quantization, [selection.model_name(parts[0])]):
        check_stored_as(stored_as, quantization, label)
    fields |= {"name": name, "file_format": "gguf", "quantization": stored_as, "file_count": len(parts)}
    return Reading(fields | store.whereabouts(parts[0]), label)


def _check_split(store: Store, parts: Sequence[str], metadata: Sequence[Mapping[str, Any]], sizes: Sizes) -> None:
    for number, (part, values) in enumerate(zip(parts, metadata, strict=True)):
        stated = (values.get("split.no", 0), values.get("split.count") or 1)
        if stated != (number, len(parts)):
            place = stated[0] + 1 if isinstance(stated[0], int) else stated[0]
            raise InputError(
                f"{store.label(part)} says that it is part {shown(place)} of {shown(stated[1])}, but is named as "
                f"part {number + 1} of {len(parts)}: the parts must keep names that end like -00001-of-00003.gguf"
            )
    expected = metadata[0].get("split.tensors.count", sizes.tensors)
    if expected != sizes.tensors:
        raise InputError(
            f"{store.label(parts[0])} says that its parts hold {shown(expected)} tensors, but they hold "
            f"{sizes.tensors}: download them all again, from one revision"
        )


def _estimated(store: Store, quantization: str) -> Reading:
    config = parse_json(store.text(CONFIG_FILE), store.label(CONFIG_FILE))
    with naming(store.label(CONFIG_FILE)):
        if not isinstance(config, Mapping):
            raise InputError(f"it must be a mapping of fields, not {shown(config)}")
        return Reading(estimate({**config, "_name_or_path": store.name}, quantization), store.label())


def _main_type(sizes: Sizes) -> str:
    return masked(max(sizes.bytes_by_type, key=sizes.bytes_by_type.__getitem__)[:20])
