"""What is found in a file before any flag is given a meaning."""

from dataclasses import dataclass, field


@dataclass
class Source:
    """The flags of a script or a log."""

    flags: dict[str, str]
    """Those that loadmaster knows. A value may carry the marks of `script.marks`."""
    gpus: int | None = None
    version: str | None = None
    """Of Megatron, if the file gives it away."""
    caveats: list[str] = field(default_factory=list)
    has_own_model: bool = False
    """Whether the flags are known to give only a part of the model."""
