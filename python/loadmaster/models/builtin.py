"""The models that can be asked for by name."""

from typing import Any

from loadmaster.files import read_builtin
from loadmaster.words import squeeze


def builtin_names() -> tuple[str, ...]:
    """The names of the built-in models."""
    return tuple(_catalogue())


def builtin_config(name: str) -> dict[str, Any]:
    """The shape fields of a built-in model, as a Hugging Face config."""
    config: dict[str, Any] = _catalogue()[name]["config"]
    return config


def find_builtin(text: str) -> str | None:
    """The built-in model that has this name, here or on the Hub, whatever the case and punctuation."""
    wanted = squeeze(text)
    for name, entry in _catalogue().items():
        if wanted in (squeeze(name), squeeze(entry["source"].rpartition("/")[2])):
            return name
    return None


def _catalogue() -> dict[str, Any]:
    catalogue: dict[str, Any] = read_builtin("models.json")
    return catalogue
