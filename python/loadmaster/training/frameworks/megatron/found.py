"""What is found in a file before any flag is given a meaning."""

from dataclasses import dataclass, field

from loadmaster.training.frameworks.bash import marks


@dataclass
class Found:
    """The flags of a script or a log."""

    flags: dict[str, str]
    """Those that loadmaster knows. A value may carry the marks of `script.marks`."""
    gpus: int | None = None
    version: str | None = None
    """Of Megatron, if the file gives it away."""
    caveats: list[str] = field(default_factory=list)
    others: list[str] = field(default_factory=list)
    """The flags that loadmaster does not know, without their values."""
    is_text_only: bool = False
    """Whether it starts Megatron's GPT, which has no vision tower."""
    has_own_model: bool = False
    """Whether the flags are known to give only a part of the model."""

    @property
    def settings(self) -> dict[str, str]:
        """The flags without their marks. A switch has the value `on`."""
        return {flag: marks.readable(value) for flag, value in self.flags.items()}
