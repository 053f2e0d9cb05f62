"""What a sweep needs to know of a planner."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from loadmaster.options import Reader, arguments_of, read_arguments
from loadmaster.sweeps.columns import Cells

Arguments: TypeAlias = dict[str, Any]
Once: TypeAlias = Callable[..., Any]
"""`once(load, source, **options)` gives what `load` does, but reads each source only once, and from beside the spec."""


class Loader(NamedTuple):
    """Resolves some arguments before any point is planned. It is called for each combination of their values."""

    keys: tuple[str, ...]
    load: Callable[[Arguments, Once], Arguments]
    """From those of them that were given, to the arguments that take their place. None of these names a file."""
    takes_entries: bool = True
    """Whether it is also given the keys such as `machine.ram`. If not, they are put in at each point."""

    def reads(self, key: str) -> bool:
        """Whether a key of the spec is its own."""
        return (key.partition(".")[0] if self.takes_entries else key) in self.keys


class Planner(NamedTuple):
    """One of the four."""

    function: Callable[..., object]
    """Its arguments are keys of a spec."""
    other_keys: Sequence[str]
    required: Sequence[Sequence[str]]
    """Each is a choice of ways to give one thing. A way is a key, or several joined by ` and `."""
    aliases: Mapping[str, str]
    nested: Collection[str]
    """The mappings whose entries can be given one by one, as in `limits.ttff`."""
    loaders: Sequence[Loader]
    checks: Mapping[str, Reader]
    """For the keys that the function does not read as a spec gives them."""
    figures: Callable[[Arguments], Cells]
    """Plans one point, and gives its `FIGURES`. It may change its argument."""

    @property
    def keys(self) -> list[str]:
        """All that a spec may have."""
        return [*arguments_of(self.function), *self.other_keys]

    def check(self, key: str, value: object) -> None:
        """Refuses a fixed value that is wrong whatever the point, once and not in every row."""
        if key in self.checks:
            self.checks[key](value, key)
        elif key in arguments_of(self.function) and not any(loader.reads(key) for loader in self.loaders):
            read_arguments(self.function, {key: value})


def loading(key: str, load: Callable[[Any], object]) -> Loader:
    """The loader of one argument that needs no other."""
    return Loader((key,), lambda given, once: {key: once(load, given[key])})


def taken(arguments: Arguments, keys: Collection[str]) -> Arguments:
    """Removes those of `keys` that are there, and returns them."""
    return {key: arguments.pop(key) for key in keys if key in arguments}
