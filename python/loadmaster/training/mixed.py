"""The parts of a training plan on several types of GPU."""

from collections.abc import Sequence

from loadmaster.record import Record
from loadmaster.results.document import Bullets, Section, section
from loadmaster.training.estimate import TrainingEstimate, speeds_compared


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


def types_section(best: TrainingEstimate, mixed: MixedUse | None, order: Sequence[RankRun], detail: bool) -> Section:
    """The use of a mixed cluster, which is empty if there is nothing to say."""
    heading = "The types of GPU, together and alone"
    is_ordered = len(order) > 1 or (detail and mixed is not None)
    ranks = (
        section("Number the nodes in this order", Bullets([*map(str, order)]), lead="Rank order:")
        if is_ordered
        else None
    )
    if not mixed:
        return section(heading, ranks)
    named = {"together, layers by speed": mixed.together, "together, layers split evenly": mixed.evenly}
    named |= {f"{own.gpus:,} {own.gpu} alone": own.best for own in mixed.alone}
    used = {run.gpu: run.ranks for run in order}
    unused = " and ".join(own.gpu for own in mixed.alone if own.gpu not in used)
    idle = [f"{own.gpus - used[own.gpu]:,} {own.gpu}" for own in mixed.alone if used.get(own.gpu, own.gpus) < own.gpus]
    why = f": {mixed.why_apart}" if mixed.why_apart else ""
    return section(
        heading,
        speeds_compared({name: each.tokens_per_s if each else None for name, each in named.items()}, best, detail),
        None if mixed.together else f"The types cannot work together{why}.",
        f"It is better to leave the {unused} out." if mixed.together and unused else None,
        f"{' and '.join(idle)} are not used." if idle else None,
        "No layout of several types is faster, with any placement." if mixed.optimal else None,
        ranks,
    )
