"""The inference engines that a checkpoint is placed for."""

from loadmaster.frameworks.engines.colibri import Colibri
from loadmaster.frameworks.engines.engine import Engine, Job
from loadmaster.frameworks.engines.llama_cpp import LlamaCpp
from loadmaster.records.words import parse_choice

__all__ = ["ENGINES", "Engine", "Job", "load_engine"]

ENGINES: dict[str, Engine] = {engine.name: engine for engine in (Colibri(), LlamaCpp())}

_OTHER_NAMES = {"colibrì": "colibri", **dict.fromkeys(("llama_cpp", "llamacpp", "llama-server"), "llama.cpp")}


def load_engine(name: object, file_format: str) -> Engine:
    """The engine of that name, or with None the usual one for the format."""
    if name is None:
        return ENGINES["llama.cpp" if file_format == "gguf" else "colibri"]
    chosen = parse_choice(name, "engine", [*ENGINES, *_OTHER_NAMES])
    return ENGINES[_OTHER_NAMES.get(chosen, chosen)]
