"""A checkpoint as a few lines of text."""

from collections import Counter
from typing import TYPE_CHECKING

from loadmaster.models.checkpoint.layers import LayerCache, typical_expert_bytes
from loadmaster.results.text import table
from loadmaster.units import format_bytes, masked

if TYPE_CHECKING:
    from loadmaster.models.checkpoint.checkpoint import Checkpoint

_FORMAT_NAMES = {"gguf": "GGUF", "safetensors": "safetensors"}
_ATTENTION_NAMES = {"gqa": "keys and values", "mla": "latents"}


def summary(checkpoint: "Checkpoint") -> str:
    """What it is, where its bytes are, what it caches, and its warnings."""
    stored = f"{checkpoint.quantization} {_FORMAT_NAMES[checkpoint.file_format]}".strip()
    files = "estimated" if checkpoint.location == "estimate" else _counted(checkpoint.file_count, "file")
    title = ", ".join(filter(None, (checkpoint.family, _counted(len(checkpoint.layers), "layer"), stored, files)))
    rows = [("Total", checkpoint.model_bytes, "")]
    if checkpoint.expert_count:
        experts = f"{checkpoint.expert_count:,} of about {format_bytes(typical_expert_bytes(checkpoint.layers))}"
        experts += f" in {_counted(sum(layer.expert_count > 0 for layer in checkpoint.layers), 'layer')}"
        experts += f"; a token visits {checkpoint.top_k} a layer" if checkpoint.top_k else ""
        rows += [("Dense", checkpoint.dense_bytes, ""), ("Experts", checkpoint.expert_bytes, experts)]
    if checkpoint.unused_bytes:
        rows.append(("Unused", checkpoint.unused_bytes, "of the dense weights, not read to decode text"))
    if checkpoint.lazy_bytes:
        rows.append(("Tables", checkpoint.lazy_bytes, "of the dense weights, read row by row from the file"))
    caches = Counter(_kept(layer.cache) for layer in checkpoint.layers)
    return "\n".join(
        [
            masked(f"{checkpoint.name}: {title}"),
            table([(label, format_bytes(size), note) for label, size, note in rows], left=(0, 2), indent=2),
            *(f"  Cache in {_counted(count, 'layer')}: {kept}" for kept, count in caches.items() if kept),
            *(f"Warning: {masked(warning)}" for warning in checkpoint.warnings),
        ]
    )


def _kept(cache: LayerCache) -> str:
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


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
