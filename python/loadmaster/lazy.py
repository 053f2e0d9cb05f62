"""Exports that are imported on first use."""

import importlib
import os
import threading
from collections.abc import Callable, Mapping

# A fork waits for an import in another thread, whose module would otherwise stay locked in the child for good.
_IMPORTING = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_IMPORTING.acquire, after_in_parent=_IMPORTING.release, after_in_child=_IMPORTING.release
    )


def exports(
    package: dict[str, object], names_by_module: Mapping[str, str]
) -> tuple[list[str], Callable[[str], object], Callable[[], list[str]]]:
    """The `__all__`, `__getattr__` and `__dir__` of the package with those globals. Names have spaces between them."""
    homes = {name: module for module, names in names_by_module.items() for name in names.split()}

    def load(name: str) -> object:
        if name not in homes:
            raise AttributeError(f"module 'loadmaster' has no attribute {name!r}")
        with _IMPORTING:
            package[name] = getattr(importlib.import_module(f"loadmaster.{homes[name]}"), name)
        return package[name]

    return sorted(homes), load, lambda: sorted(homes)
