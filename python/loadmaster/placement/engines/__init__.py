"""The inference engines that a checkpoint is placed for."""

from loadmaster.placement.engines.colibri import Colibri
from loadmaster.placement.engines.engine import Engine, Job
from loadmaster.placement.engines.llama_cpp import LlamaCpp
from loadmaster.words import fold, parse_choice

__all__ = ["ENGINES", "Engine", "Job", "load_engine"]

ENGINES: dict[str, Engine] = {engine.name: engine for engine in (Colibri(), LlamaCpp())}

_OTHER_NAMES = {"colibrì": "colibri", **dict.fromkeys(("llama_cpp", "llamacpp", "llama_server"), "llama.cpp")}


def load_engine(name: object, file_format: str) -> Engine:
    """The engine of that name, or with None the usual one for the format."""
    if name is None:
        return ENGINES["llama.cpp" if file_format == "gguf" else "colibri"]
    spelt = _OTHER_NAMES.get(fold(name), name) if isinstance(name, str) else name
    return ENGINES[parse_choice(spelt, "engine", ENGINES)]
