"""What planning from samples gains over planning for full rows."""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from loadmaster.errors import InfeasibleError
from loadmaster.training.data import DataUse, Samples
from loadmaster.training.job import Task, job_of
from loadmaster.training.ranking import Ranking, led_by, rank


def beside_full_rows(
    task: Task, samples: Samples, options: Mapping[str, Any], ranking: Ranking, top: int
) -> tuple[Ranking, DataUse]:
    """The ranking, which the best layout for full rows does not beat, and the comparison with that."""
    task, blind, padded_tokens_per_s = replace(task, margins=ranking.job.margins), None, None
    try:
        full = rank(replace(task, samples=None, needs_export=False), options, 1).candidates[0]
    except InfeasibleError:  # It fits so narrowly that only one of the two searches found a placement.
        pass
    else:
        job, layout = job_of(task, full.layout, options)
        blind = job.estimate(layout)
        padded_tokens_per_s = full.tokens_per_s * samples.tokens / (sum(samples.counts) * task.seq_len)
        # Balancing is not exhaustive, so the other search may have hit on a better placement.
        if blind.tokens_per_s > ranking.candidates[0].tokens_per_s:
            ranking = led_by(blind, ranking, task, options, top)
    best, (steps, unbalanced) = ranking.candidates[0], ranking.epoch or (0, 0.0)
    return ranking, DataUse(
        samples=len(() if samples.held.array is None else samples.held.array),
        tokens=samples.tokens,
        oversize=samples.oversize,
        tokens_lost=samples.tokens_lost,
        epoch_steps=steps,
        unbalanced_tokens_per_s=best.tokens_per_s * (1 + best.imbalance) / (1 + max(unbalanced, best.imbalance)),
        padded_tokens_per_s=padded_tokens_per_s,
        best_for_full_rows=blind,
        lengths=samples.lengths,
        counts=samples.counts,
    )
