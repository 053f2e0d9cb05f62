"""Dynamic context parallelism: the groups of ranks in each micro-batch of a step, and their samples."""

import contextlib
import itertools
import json
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, ClassVar

import numpy as np

from loadmaster import _core, limits
from loadmaster.batches.array_plan import ArrayPlan, Floats, Int32s, gap_in_words, grouped, numbers_below
from loadmaster.batches.cost_model import CostModel, Costs, CostSource, read_cost_model, sample_costs
from loadmaster.batches.samples import Lengths, checked_lengths, refuse_oversize
from loadmaster.errors import InfeasibleError, InputError
from loadmaster.files import arrays
from loadmaster.options import checked, count, each, number
from loadmaster.results.document import MOST_ROWS, Document, Table, section
from loadmaster.results.wording import counted
from loadmaster.units import format_count

_USUAL_TRAFFIC, _USUAL_TOKENS = 0.025, 16_384
"""Unless traffic is given, each further rank adds this share to a sample of this length. It was not measured."""
_ROWS_PRINTED = 10


class ContextGroups(ArrayPlan, frozen=True, kw_only=True):
    """The groups of ranks in each micro-batch, and their samples. Times are in the units of the costs."""

    _KIND: ClassVar[str] = "context_groups"

    ranks: int
    seq_len: int
    traffic: float
    makespan: float
    """The time of the step: the sum of each micro-batch's slowest group."""
    lower_bound: float
    """No plan under the same rules takes less."""
    baseline_makespan: float
    """The time if every group had the size that the longest sample needs, and nobody waited."""
    version: str
    """The loadmaster that made it."""
    sizes: Int32s
    """The ranks of each group, in the order of the micro-batches and then of the ranks."""
    times: Floats
    """The time of each group."""
    group_of: Int32s
    """The group of each sample."""

    @property
    def count(self) -> int:
        """The number of micro-batches."""
        return int(self.sizes.sum()) // self.ranks

    @property
    def gap(self) -> float:
        """How far the makespan is above the bound, as a share of it."""
        return self._over(self.makespan)

    @property
    def indices(self) -> list[list[list[int]]]:
        """The samples of each micro-batch and rank, as Megatron's scheduler gives them. A group's lists are equal."""
        groups = zip(grouped(self.group_of, len(self.sizes)), self.sizes.tolist(), strict=True)
        ranks = [samples.copy() for samples, size in groups for _ in range(size)]
        return [ranks[first : first + self.ranks] for first in range(0, len(ranks), self.ranks)]

    def _over(self, time: float) -> float:
        return time / self.lower_bound - 1 if self.lower_bound else 0.0

    def _is_whole(self) -> bool:
        has_sizes = numbers_below(self.sizes, self.ranks + 1, least=1) and 0 < self.ranks <= self.sizes.sum() < 2**23
        is_full = has_sizes and (self.sizes.cumsum() % self.ranks == 0).sum() * self.ranks == self.sizes.sum()
        return bool(is_full) and self.times.shape == self.sizes.shape and numbers_below(self.group_of, len(self.sizes))

    def _heading(self) -> str:
        where = f"{counted(self.ranks, 'rank')} of {counted(self.seq_len, 'token')}"
        return f"{counted(len(self.group_of), 'sample')} on {where}"

    def __repr__(self) -> str:
        return f"<ContextGroups {self._heading()}, {self.gap:.2%} over the bound>"

    def _view(self, detail: bool) -> Document:
        answer = f"The step takes {counted(self.count, 'micro-batch')}, and is {self.gap:.2%} over the lower bound."
        baseline = f"Groups of one size would be {max(self._over(self.baseline_makespan), 0):.2%} over, at best."
        batch_of, shown = (self.sizes.cumsum() - 1) // self.ranks, MOST_ROWS if detail else _ROWS_PRINTED
        rows = []
        for batch in range(min(self.count, shown)):
            sizes, times = self.sizes[batch_of == batch], self.times[batch_of == batch]
            waiting = 1 - times @ sizes / self.ranks / times.max() if times.any() else 0
            groups = ", ".join(
                f"{len(list(alike))} of {counted(size, 'rank')}" for size, alike in itertools.groupby(sizes)
            )
            rows.append([str(batch), format_count(times.max()), f"{max(waiting, 0):.1%}", groups])
        table = Table(["micro-batch", "load", "waiting", "groups"], rows, left=(0, 3))
        traffic = f"A token costs {self.traffic:.4g} more for each further rank of its group."
        return Document(
            kind="Context groups",
            title=self._heading(),
            answer=f"{answer} {baseline}",
            figures={
                "Load of the step": (
                    format_count(self.makespan),
                    f"{format_count(self.baseline_makespan)} with one size",
                )
            },
            brief=[table],
            certainty=[gap_in_words(self.makespan <= self.lower_bound, self.gap)],
            sections=[
                section("Micro-batches", table, f"and {self.count - shown:,} more" if self.count > shown else None),
            ],
            assumptions=[traffic, "A micro-batch has no fixed cost."],
            version=self.version,
        )


_RANKS = count("the ranks of data and context parallelism together", most=limits.CONTEXT_RANKS)
_TRAFFIC = "a token's cost for each further rank of its group; by default 2.5% of its cost in a sample of 16,384"
_SIZES = _RANKS._replace(help="the sizes that a group may have, each dividing the next; by default powers of two")


@checked()
def context_groups(
    lengths: Lengths,
    ranks: Annotated[int, _RANKS],
    seq_len: Annotated[int, count("the most tokens on one rank", most=limits.SEQ_LEN)],
    *,
    cost_model: CostSource = None,
    costs: Costs = None,
    traffic: Annotated[float | None, number(_TRAFFIC, "COST", least=0, most=limits.COST)] = None,
    max_count: Annotated[
        int | None, count("the most micro-batches; by default one more than the tokens need", most=limits.BINS)
    ] = None,
    count_multiple: Annotated[int, count("their number is a multiple of this", most=limits.BINS)] = 1,
    group_sizes: Annotated[Sequence[int] | None, each(_SIZES, least=1, most=32)] = None,
) -> ContextGroups:
    """Puts a step's samples into micro-batches, in each of which the ranks form context-parallel groups.

    A group starts at a multiple of its size, and no rank is empty. With `costs` or with no `cost_model`, the default
    `traffic` is 2.5% of a token's mean cost.
    """
    arrays.check_size(lengths, "lengths", most=limits.CONTEXT_SAMPLES, bytes_each=0)
    tokens, sizes = checked_lengths(lengths), sorted(set(group_sizes or (2**n for n in range(ranks.bit_length()))))
    if not 0 < len(tokens) <= limits.CONTEXT_SAMPLES:
        raise InputError(f"lengths must have 1 to {limits.CONTEXT_SAMPLES:,} samples, not {len(tokens):,}")
    if sizes[-1] > ranks or any(whole % part for part, whole in [*itertools.pairwise(sizes), (sizes[0], ranks)]):
        raise InputError(f"group_sizes {sizes} cannot fill {ranks:,} ranks: each must fit them, and divide the next")
    largest = f"the largest group holds, {counted(sizes[-1], 'rank')} of {seq_len:,}"
    refuse_oversize(tokens, sizes[-1] * seq_len, largest, "raise seq_len or ranks")
    needed = max(-(-int(tokens.sum(dtype=np.int64)) // (ranks * seq_len)), count_multiple)
    if needed * ranks > limits.BINS:
        raise InputError(f"{needed:,} micro-batches of {ranks:,} ranks are more than {limits.BINS:,} in all")
    if max_count is not None and max_count < needed:
        raise InputError(f"max_count is {max_count:,}, but the tokens and count_multiple need {needed:,}")
    cost_model = None if cost_model is None else read_cost_model(cost_model)
    costs = sample_costs(tokens, cost_model, costs)["llm"]
    if traffic is None:
        usual = tokens if cost_model is None else np.array([_USUAL_TOKENS], np.int32)
        usual_costs = costs if cost_model is None else sample_costs(usual, cost_model)["llm"]
        traffic = _USUAL_TRAFFIC * float(usual_costs.sum() / usual.sum(dtype=np.int64))
    job: dict[str, Any] = {"ranks": ranks, "seq_len": seq_len, "traffic": traffic}
    counts = {"max_count": max_count and min(max_count, 2 * limits.BINS // ranks), "count_multiple": count_multiple}
    found = _core.context_groups(tokens, costs, json.dumps(job | counts | {"group_sizes": sizes}).encode())
    if found is None:
        raise InfeasibleError(
            f"found no way to fit {counted(len(tokens), 'sample')} into the micro-batches with one on every rank: "
            "raise max_count, lower count_multiple, or give more samples that are short"
        )
    return ContextGroups(**found, **job, version=_core.__version__)


class ContextGroupsMixin:
    """Put before Megatron's `DefaultDynamicCPScheduler` in a subclass, it schedules with `context_groups`.

    It also goes before the `BalancedCPScheduler` of megatron-core 0.16.
    """

    cost_model: ClassVar[Any] = CostModel(linear=24_576, quadratic=1)
    """As for `context_groups`. The default is a dense model of about 7B."""
    traffic: ClassVar[float | None] = None
    """As for `context_groups`."""

    def get_groups_and_subsamples(self: Any, sample_id_seqlens: Iterable[tuple[int, int]], config: Any = None) -> Any:
        """From pairs of an id and a length, to the ids of each micro-batch and rank."""
        length_of = dict(sample_id_seqlens)
        ids, lengths = list(length_of), checked_lengths(list(length_of.values()))
        options = {"cost_model": type(self).cost_model, "traffic": self.traffic}

        def named(plan: ContextGroups, names: list[int]) -> list[list[list[int]]]:
            return [[[names[sample] for sample in rank] for rank in batch] for batch in plan.indices]

        if hasattr(self, "total_hdp_gpus"):  # That scheduler returns the lengths too.
            plan = context_groups(lengths, self.total_hdp_gpus, self.max_seq_len_per_rank, **options)
            return named(plan, lengths.tolist()), named(plan, ids)
        ranks, seq_len = self.total_dpxcp_ranks, self.max_seqlen_per_dp_cp_rank
        sizes = [size for size in self.cp_group_sizes if size >= self.min_cp_size]
        options["count_multiple"] = self.microbatch_group_size_per_vp_stage or 1

        def schedule(allowed: list[int]) -> list[list[list[int]]]:
            multiple = 2 * allowed[-1] if self.pad_sequences else 1
            padded = lengths + -lengths % multiple
            return named(context_groups(padded, ranks, seq_len, group_sizes=allowed, **options), ids)

        # Megatron may pad a sample to twice its group's size, so allow only one size more than the longest needs.
        enough = sum(size * seq_len < lengths.max(initial=0) for size in sizes) + 2
        if self.pad_sequences:
            with contextlib.suppress(InfeasibleError):
                return schedule(sizes[:enough])
        return schedule(sizes)
