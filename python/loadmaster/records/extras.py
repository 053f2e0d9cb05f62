"""The optional packages, and what to say when one is missing."""

import importlib

from loadmaster.records.errors import InputError

# The module that shows an extra to be there, and its requirement in pyproject.toml. Advice names the requirement, since
# that command works however loadmaster was installed.
_EXTRAS = {
    "data": ("pyarrow.parquet", "pyarrow>=15"),
    "hub": ("huggingface_hub", "huggingface_hub>=0.30"),
    "ray": ("ray", "ray>=2.40"),
}


def require_extra(extra: str, task: str) -> None:
    """Raises InputError with the install command, unless the extra that `task` needs can be imported."""
    module, requirement = _EXTRAS[extra]
    try:
        importlib.import_module(module)
    except ImportError:
        raise InputError(f'{task} needs the {extra} extra: run pip install "{requirement}"') from None
