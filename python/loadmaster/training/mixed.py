"""The parts of a training plan on several types of GPU."""

from loadmaster.record import Record
from loadmaster.training.estimate import TrainingEstimate


class RankRun(Record, frozen=True, kw_only=True):
    """The ranks that one type of GPU takes. Each type starts on a node of its own."""

    gpu: str
    first_stage: int
    stages: int
    first_rank: int
    ranks: int
    first_node: int
    node_ranks: tuple[int, ...]
    """How many run on each of its nodes."""

    def __str__(self) -> str:
        def span(word: str, first: int, count: int) -> str:
            return f"{word} {first}" if count == 1 else f"{word}s {first}-{first + count - 1}"

        ranks, nodes = span("rank", self.first_rank, self.ranks), span("node", self.first_node, len(self.node_ranks))
        return f"{span('stage', self.first_stage, self.stages)} on {self.gpu}: {ranks}, {nodes}"


class TypeAlone(Record, frozen=True, kw_only=True):
    """The best use of all the GPUs of one type, and of no others."""

    gpu: str
    gpus: int
    best: TrainingEstimate | None
    why_none: str | None = None


class MixedUse(Record, frozen=True, kw_only=True):
    """What several types of GPU do together, beside the plain ways to use them."""

    together: TrainingEstimate | None
    """The fastest layout with stages of more than one type, if any fits."""
    evenly: TrainingEstimate | None
    """The fastest such layout on nearly all the GPUs whose layers are split evenly, whatever the speed of a stage."""
    alone: tuple[TypeAlone, ...]
    optimal: bool
    """Whether it is proved that no layout of more than one type, with any placement, is faster than `together`."""
    why_apart: str | None = None
    """Why there is no `together`."""
