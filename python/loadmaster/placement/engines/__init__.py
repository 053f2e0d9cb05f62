"""The inference engines that a checkpoint is placed for."""

from loadmaster.placement.engines.colibri import Colibri
from loadmaster.placement.engines.engine import Engine, Job
from loadmaster.placement.engines.llama_cpp import LlamaCpp
from loadmaster.words import fold, parse_choice

__all__ = ["ENGINES", "Engine", "Job", "parse_engine"]

ENGINES: dict[str, Engine] = {engine.name: engine for engine in (Colibri(), LlamaCpp())}

_OTHER_NAMES = {"colibrì": "colibri", **dict.fromkeys(("llama_cpp", "llamacpp", "llama_server"), "llama.cpp")}


def parse_engine(name: object, what: str) -> str:
    """The name of one of `ENGINES`."""
    return parse_choice(_OTHER_NAMES.get(fold(name), name) if isinstance(name, str) else name, what, ENGINES)
