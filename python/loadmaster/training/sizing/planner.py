"""Finds, for each type of GPU, the count that best meets a deadline or a budget."""

from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Annotated, Any, cast

from msgspec.structs import replace

from loadmaster.errors import InfeasibleError, InputError
from loadmaster.hardware.cluster import Cluster
from loadmaster.hardware.gpu_fields import MAX_GPUS
from loadmaster.models import Model, ModelLike
from loadmaster.options import Option, checked, choice, count, switch
from loadmaster.results.wording import days_text, money_text
from loadmaster.training.estimate import SAFE_MARGIN, TrainingEstimate
from loadmaster.training.job import Task, job_of
from loadmaster.training.layout import Layout
from loadmaster.training.options import FRAMEWORK, SEQ_LEN, TOKENS, TOP, USUAL_FRAMEWORK, SizingOptions
from loadmaster.training.plan import TrainingPlan
from loadmaster.training.planner import plan_of
from loadmaster.training.sizing.counts import BATCHES
from loadmaster.training.sizing.goals import rank_of, read_goal, shares_of, strain_of
from loadmaster.training.sizing.offers import Offer, OffersLike, read_offers
from loadmaster.training.sizing.parts import ClusterSize, GpuSizing, SizingGoal, SizingObjective, goal_text
from loadmaster.training.sizing.result import ClusterSizing
from loadmaster.training.sizing.search import CountSearch
from loadmaster.units import format_count, parse_duration, parse_money

if TYPE_CHECKING:
    from typing_extensions import Unpack

_OFFERS = Option("with their prices an hour, as H100=2.5,A100=1.4; or a cluster, whose counts are limits", "TYPES")
# Layouts are priced on a sample of the user's data, which differs a little from one to the next.
_BOUND_SLACK = 0.98


@checked(SizingOptions)
def size_cluster(
    model: ModelLike,
    gpus: Annotated[OffersLike, _OFFERS],
    *,
    seq_len: Annotated[int, SEQ_LEN],
    global_batch: Annotated[int | str | Iterable[int], BATCHES],
    tokens: Annotated[int | float | str, TOKENS],
    deadline: Annotated[str | timedelta | None, Option("such as '14 days' or 36h", "TIME", parse_duration)] = None,
    budget: Annotated[float | str | None, Option("in the prices' currency, as 500k", "AMOUNT", parse_money)] = None,
    objective: Annotated[
        SizingObjective | None, choice("by default fewest with a deadline, and else fastest", SizingObjective)
    ] = None,
    cautious: Annotated[bool, switch("the slow end of the likely range must do too")] = False,
    max_gpus: Annotated[
        int | None, count("the most of each type (by default, until more GPUs stop paying)", most=MAX_GPUS)
    ] = None,
    max_searches: Annotated[int, count("how many counts and batches of each type may be planned", most=10**6)] = 48,
    framework: Annotated[str, FRAMEWORK] = USUAL_FRAMEWORK,
    top: Annotated[int, TOP] = 1,
    **options: "Unpack[SizingOptions]",
) -> ClusterSizing:
    """How many GPUs of each type train on `tokens` within a deadline or a budget, and the time and cost frontier.

    Args:
        model: As for `plan_training`, like `seq_len`, `tokens`, `framework`, `top` and the options after it.
        gpus: Types with their prices for a GPU hour, as `{"H100": 2.5, "A100": 1.4}`, `"H100=2.5,A100=1.4"` or
            `"H100"`. Or a cluster, whose counts are then limits.
        global_batch: Rows in a step: one value, or a list or range ("384..512") from which each count takes its own.
        deadline: Such as "14 days".
        budget: In the currency of the prices.
        objective: The "fewest" GPUs (the default with a deadline), the "cheapest", or the "fastest" (the default
            with only a budget).
        cautious: Whether the slow end of the likely range must meet the deadline and the budget too.
        max_gpus: The most of each type. By default, counts are tried until more GPUs stop paying.
        max_searches: How many counts and batches of each type may be planned.

    Raises InputError if an input is wrong, and InfeasibleError if no type meets the goal.
    """
    offers = read_offers(gpus, options.pop("price_per_gpu_hour", None), max_gpus)
    goal, batches = read_goal(deadline, budget, objective, cautious, offers), cast(Sequence[int], global_batch)
    job: dict[str, Any] = {"model": Model.load(model), "seq_len": seq_len, "tokens": tokens, "framework": framework}
    job |= options

    # A size that only just fits is the answer only if no other meets the goal.
    outcomes = _search_each(offers, goal, batches, job, top, max_searches, SAFE_MARGIN)
    if "headroom" not in job and not any(sizing.size for sizing, _ in outcomes):
        outcomes = _search_each(offers, goal, batches, job, top, max_searches, 0.0)
    priced = all(offer.price for offer in offers)
    outcomes.sort(key=lambda outcome: _rank(outcome[0], goal, priced=priced))
    searched = [search for _, search in outcomes if search]
    plans = tuple(search.best_plan for search in searched if search.best_plan)
    if not plans:
        raise _nothing_meets(outcomes[0][0], searched, offers, goal, job["tokens"])
    rivals = [[size for search in searched for size in search.sizes]] if priced else [each.sizes for each in searched]
    frontier = tuple(size for sizes in rivals for size in _unbeaten(sizes))
    return ClusterSizing(goal=goal, types=tuple(sizing for sizing, _ in outcomes), frontier=frontier, plans=plans)


def _search_each(
    offers: Sequence[Offer],
    goal: SizingGoal,
    batches: Sequence[int],
    job: dict[str, Any],
    top: int,
    searches: int,
    least_margin: float,
) -> list[tuple[GpuSizing, CountSearch | None]]:
    """The types side by side, since planning releases the GIL."""
    from concurrent.futures import CancelledError, ThreadPoolExecutor  # Slow to import.

    abandoned = False

    def plan(cluster: Cluster, batch: int) -> TrainingPlan:
        if abandoned:
            raise CancelledError
        task = Task.read(job["model"], cluster, job["seq_len"], batch, job["framework"], job)
        margins = tuple(margin for margin in task.margins if margin >= least_margin)
        return plan_of(replace(task, margins=margins or task.margins), job, top)

    def search(offer: Offer) -> tuple[GpuSizing, CountSearch] | InputError:
        try:
            counts = CountSearch(offer, goal, batches, plan, _least_gpu_hours(offer, batches, job))
            return counts.run(searches), counts
        except InputError as error:
            return error

    with ThreadPoolExecutor() as pool:
        try:
            found = list(pool.map(search, offers) if len(offers) > 1 else map(search, offers))
        finally:
            abandoned = True  # Ctrl-C reaches only this thread.
    # A setting such as fp8 may suit only some of the types. A wrong input suits none.
    if len(errors := [each for each in found if isinstance(each, InputError)]) == len(offers):
        raise errors[0]
    return [
        (_refused(offer, str(each)), None) if isinstance(each, InputError) else each
        for offer, each in zip(offers, found, strict=True)
    ]


def _least_gpu_hours(offer: Offer, batches: Sequence[int], job: dict[str, Any]) -> float:
    """The computation alone, of whole steps on one GPU with no end of memory: matrices can be no larger."""
    # Offloading adds only traffic, and not every framework can do it on one GPU.
    job = {name: value for name, value in job.items() if name not in ("offload", "host_link_bytes_per_s")}

    def in_one_piece(batch: int) -> TrainingEstimate:
        task = Task.read(job["model"], offer.cluster(1), job["seq_len"], batch, job["framework"], job)
        whole, layout = job_of(task, Layout(micro_batch=batch, recompute="none"), job)
        return whole.estimate(layout)

    whole = in_one_piece(batches[-1])
    # Another batch may leave less of an epoch's last step empty, and a batch of one row leaves none.
    fullest = in_one_piece(1).fill if len(batches) > 1 else whole.fill
    return (whole.gpu_hours or 0) * whole.time.compute_s / whole.step_s * whole.fill / fullest * _BOUND_SLACK


def _refused(offer: Offer, reason: str) -> GpuSizing:
    return GpuSizing(
        gpu=offer.gpu.name,
        price_per_gpu_hour=offer.price,
        most_gpus=0,
        size=None,
        nearest=None,
        reason=reason,
        untried_counts=0,
        promising_counts=0,
        lower_bound=None,
    )


def _rank(sizing: GpuSizing, goal: SizingGoal, *, priced: bool) -> tuple[float, ...]:
    """Between types, fewer GPUs are no merit if they cost more."""
    if sizing.size is None:
        return (1, strain_of(goal, sizing.nearest)) if sizing.nearest else (2,)
    if priced and goal.objective != "fastest":
        return 0, sizing.size.cost or 0
    return 0, *rank_of(goal, sizing.size)


def _unbeaten(sizes: Sequence[ClusterSize]) -> list[ClusterSize]:
    """Slowest first."""

    def cost(size: ClusterSize) -> float:
        return size.cost or size.gpu_hours

    kept: list[ClusterSize] = []
    for size in sorted(sizes, key=lambda size: (size.days, cost(size))):
        if not kept or cost(size) < cost(kept[-1]):
            kept.append(size)
    return kept[::-1]


def _nothing_meets(
    closest: GpuSizing, searched: Sequence[CountSearch], offers: Sequence[Offer], goal: SizingGoal, tokens: int
) -> InfeasibleError | InputError:
    size = closest.nearest
    if size is None:
        refusals = [search.refusal for search in searched if search.refusal]
        return min(refusals, key=lambda refusal: isinstance(refusal, InputError))
    strain, shares = strain_of(goal, size), shares_of(goal, size.days, size.cost)
    # With a little over, so that the figures still do once they are rounded.
    slowdown = 1.005 * strain / max(shares)
    is_late, is_dear = (share * strain / max(shares) > 1 for share in shares)
    more = [days_text(size.days * slowdown)] * is_late + [
        f"a budget of {money_text((size.cost or 0) * slowdown)}"
    ] * is_dear
    changes = [f"allow {' and '.join(more)}", f"train on {format_count(tokens / strain / 1.005)} tokens"]
    if is_late:
        limit = next(offer.most for offer in offers if offer.gpu.name == size.gpu)
        is_limited = limit is not None and 2 * size.gpus > limit
        changes.append(f"allow more than {limit:,} GPUs" if is_limited else "raise global_batch to keep more GPUs busy")
    if closest.promising_counts:
        changes.append(f"raise max_searches to try {closest.promising_counts:,} less round counts")
    return InfeasibleError(
        f"no cluster was found that finishes within {goal_text(goal)}: {closest.reason}; {', or '.join(changes)}",
        nearest=size,
    )
