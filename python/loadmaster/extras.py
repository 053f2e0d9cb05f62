"""The optional packages, and what to say when one is missing or too old."""

import importlib
import re

from loadmaster.errors import InputError

# The module that shows an extra to be there, and its least version in pyproject.toml. Advice names the requirement,
# since that command works however loadmaster was installed.
_EXTRAS = {"data": ("pyarrow.parquet", "15"), "hub": ("huggingface_hub", "0.30"), "ray": ("ray", "2.40")}


def require_extra(extra: str, task: str) -> None:
    """Raises InputError with the install command, unless the extra that `task` needs is there and recent enough."""
    module, least = _EXTRAS[extra]
    package = module.partition(".")[0]
    advice = f'run pip install "{package}>={least}"'
    try:
        importlib.import_module(module)
    except ImportError:
        raise InputError(f"{task} needs the {extra} extra: {advice}") from None
    found = getattr(importlib.import_module(package), "__version__", least)
    if _release(found) < _release(least):
        raise InputError(f"{task} needs {package} {least} or later, not {found}: {advice}")


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"[0-9]+", version)]
