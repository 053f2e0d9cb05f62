"""One name for each type of GPU in a workflow, whatever its rows, its base and its fleet call it."""

import contextlib
import functools
from collections.abc import Collection, Iterable

from loadmaster.errors import InputError
from loadmaster.hardware.gpu import load_gpu
from loadmaster.serving.workflow.fields import MAX_GPU_TYPES
from loadmaster.words import fold, squeeze


def same_gpus(name: str, names: Collection[str]) -> list[str]:
    """Those of `names` that are this one: as written, or else in another spelling, or else by the catalogue."""
    for key in (str, fold, squeeze, catalogued):
        if key(name) and (same := [other for other in names if key(other) == key(name)]):
            return same
    return []


@functools.lru_cache(maxsize=256)
def catalogued(name: str) -> str | None:
    """The catalogue's name for a GPU."""
    with contextlib.suppress(InputError):
        return load_gpu(name).name
    return None


class GpuNames:
    """The types that a workflow lists, and then those that only its rows name."""

    def __init__(self, listed: Iterable[str]) -> None:
        self._names = list(listed)

    def of(self, written: str) -> str:
        """The name of a row's type."""
        same = same_gpus(written, self._names)
        if len(same) > 1:
            raise InputError(f"the GPU {written!r} could be {' or '.join(map(repr, same))}: write one of those")
        if not same:
            self._names.append(written)
        if len(self._names) > MAX_GPU_TYPES:
            raise InputError(f"a workflow may name at most {MAX_GPU_TYPES} types of GPU, and {written!r} is one more")
        return same[0] if same else written
