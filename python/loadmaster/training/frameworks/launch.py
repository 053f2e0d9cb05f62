"""A training run as a framework's own configuration states it: what an export writes, and what `--from` reads."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from loadmaster.hardware.gpu import Gpu
from loadmaster.models import Model
from loadmaster.record import Record
from loadmaster.training.data import Cutting
from loadmaster.training.frameworks.framework import Framework
from loadmaster.training.layout import Layout
from loadmaster.training.mixed import RankRun
from loadmaster.training.runtime import RuntimeConfig

Edits: TypeAlias = dict[str, tuple[str, str]]
"""The old and the new value of each flag or dotted key. An empty value is one that is not set."""


class Launch(Record, frozen=True, kw_only=True):
    """One layout with all that its estimate assumed. The framework accepts it."""

    framework: Framework
    model: Model
    """Without the multi-token prediction that this layout does not train."""
    gpu: Gpu
    gpus: int
    seq_len: int
    global_batch: int
    layout: Layout
    """With every field filled in."""
    runtime: RuntimeConfig
    """As it comes to in this layout."""
    oversize: Cutting | None = None
    """With packed samples, what becomes of one that is longer than a row."""
    tokens: int | None
    """The budget of the whole run, if there is one."""
    mixed: tuple[RankRun, ...] = ()
    """With several types of GPU, the ranks of each. `gpu` is then the slowest."""


class Export(NamedTuple):
    """What a framework's writer makes of a launch."""

    text: str
    departures: Sequence[str]
    """The ways in which the run will differ from its plan. The text has them as comments."""


class StatedRun(Record, frozen=True, kw_only=True):
    """What a user's own configuration says. None is what it leaves open."""

    framework: Framework
    settings: dict[str, str]
    """Each flag or dotted key that it sets, spelt in one way, so that two files can be compared."""
    model: Model | None
    gpus: int | None
    seq_len: int | None
    global_batch: int | None
    layout: Layout
    runtime_fields: dict[str, Any]
    """The fields of `RuntimeConfig`, as the file sets them or as the framework does when the file is silent."""
    caveats: tuple[str, ...] = ()
    """Settings in the file that change the cost, and that the estimate cannot follow."""
    shard_groups: int = 1
    """How many copies there are of what is sharded. It gives `dp_shard` on any number of GPUs."""
    why_no_model: str = ""
    """What the file lacks, when `model` is None."""
