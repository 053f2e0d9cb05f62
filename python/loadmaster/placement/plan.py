"""A checkpoint's place on a machine, and the settings that make an engine follow it."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from loadmaster.errors import InputError
from loadmaster.hardware.machine import Machine
from loadmaster.models.checkpoint import Checkpoint
from loadmaster.models.expert_loads import Usage
from loadmaster.placement import summary
from loadmaster.placement.engines import ENGINES
from loadmaster.placement.engines.engine import default_line
from loadmaster.placement.parts import Placement, Policy, Setting
from loadmaster.results.result import SavedResult
from loadmaster.units import masked, shown
from loadmaster.words import parse_flag


class PlacementPlan(Placement, SavedResult, frozen=True, kw_only=True):
    """Which weights live in VRAM, in RAM and on disk, how fast that decodes, and how to tell the engine."""

    _KIND: ClassVar[str] = "placement"
    _DESCRIPTIONS: ClassVar[Mapping[str, Callable[[Any], object]]] = {
        "machine": Machine.from_dict,
        "checkpoint": Checkpoint.from_dict,
    }

    engine: str
    policy: Policy
    quality_preserving: bool
    """Whether the policy keeps the checkpoint's quantization and routing."""
    context: int
    kv_type: str
    ram_cap_bytes: int | None
    vram_cap_bytes: int | None

    settings: tuple[Setting, ...]
    hints: tuple[str, ...]
    """What is worth trying, but is never set."""
    warnings: tuple[str, ...]
    assumptions: tuple[str, ...]
    version: str
    """The loadmaster that made it."""
    usage: Usage | None
    machine: Any
    """A `Machine`."""
    checkpoint: Any
    """A `Checkpoint`."""

    def __post_init__(self) -> None:
        if self.engine not in ENGINES:
            raise InputError(f"a placement's engine must be {' or '.join(ENGINES)}, not {shown(self.engine)}")
        # An export is run by a shell, so a plan from someone else must not be able to set just anything.
        engine = ENGINES[self.engine]
        for name, value in ((setting.name, setting.value) for setting in self.settings):
            if name not in engine.setting_names:
                raise InputError(f"a placement for {self.engine} has no setting {shown(name)}")
            # One value too many or too few, and the engine would take a later value for a flag.
            if (value is None) != (name in engine.switches) or "\0" in (value or ""):
                right = "no value" if name in engine.switches else "a value that a shell can pass on"
                raise InputError(f"the setting {name} takes {right}, not {shown(value)}")

    @property
    def command(self) -> tuple[str, ...]:
        """`llama-server` and its arguments, for `subprocess`. Empty for colibri, which has `environment` alone."""
        return ENGINES[self.engine].command(self.settings)

    def environment(self, user_env: Mapping[str, str] | None = None, *, cuda: bool = True) -> dict[str, str]:
        """A new mapping of `user_env` and the plan's variables. One that the user has set always wins.

        `cuda=False` is for a colibri that was built without GPU support.
        """
        user = {} if user_env is None else user_env
        if not isinstance(user, Mapping) or not all(isinstance(text, str) for pair in user.items() for text in pair):
            raise InputError(f"user_env must be a mapping of text to text, such as os.environ, not {shown(user)}")
        ours = ENGINES[self.engine].variables(self.settings, user, cuda=parse_flag(cuda, "cuda"))
        return self._device_variables() | ours | dict(user)

    def export(self) -> str:
        """Text for `eval` in a POSIX shell: it sets what `environment` would, and then runs `command`, if any."""
        lines = [default_line(name, value) for name, value in self._device_variables().items()]
        return "\n".join([*lines, *ENGINES[self.engine].shell_lines(self.settings)]) + "\n"

    def _device_variables(self) -> dict[str, str]:
        return dict(self.machine.environment) if self.tiers.vram.weight_bytes else {}

    def __repr__(self) -> str:
        return f"<PlacementPlan {masked(self.checkpoint.name)} for {self.engine}: {self.speed}, {self.bottleneck}>"

    def __str__(self) -> str:
        return "\n\n".join(summary.sections(self))
