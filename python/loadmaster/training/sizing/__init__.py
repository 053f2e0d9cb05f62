"""Finds, for each type of GPU, the count that best meets a deadline or a budget."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import copy_context
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, TypeAlias

import msgspec
from msgspec.structs import replace

from loadmaster import _core, limits
from loadmaster.errors import InfeasibleError, InputError, NoLegalLayoutError, named, naming
from loadmaster.hardware.cluster import Cluster, ClusterLike, GpuGroup, check_group_count, names_a_file
from loadmaster.hardware.gpu import MAX_GPUS, Gpu, load_gpu
from loadmaster.models import Model, ModelLike
from loadmaster.options import Option, checked, choice, count, switch
from loadmaster.results.text import progress
from loadmaster.results.wording import days_text, money_text
from loadmaster.training.estimate import SAFE_MARGIN, TrainingEstimate
from loadmaster.training.job import Task, job_of
from loadmaster.training.layout import Layout
from loadmaster.training.options import BATCHES, DEFAULT_FRAMEWORK, FRAMEWORK, SEQ_LEN, TOKENS, TOP, SizingOptions
from loadmaster.training.plan import TrainingPlan
from loadmaster.training.planner import plan_of
from loadmaster.training.samples import held_lengths
from loadmaster.training.sizing.result import ClusterSize, ClusterSizing, GpuSizing, SizingGoal, SizingObjective
from loadmaster.units import format_count, parse_duration, parse_money, shown

if TYPE_CHECKING:
    from concurrent.futures import Executor, Future

    from typing_extensions import Unpack

OffersLike: TypeAlias = ClusterLike | Mapping[str, float | None] | Sequence[str]

_OFFERS = Option(
    "types with their prices an hour, as H100=2.5,A100=1.4; or a cluster, whose counts are limits", "TYPES"
)
_OBJECTIVE = choice("by default the fewest GPUs with a deadline, and else the fastest", SizingObjective)
_MAX_GPUS = count("the most of each type (by default, until more GPUs stop paying)", most=MAX_GPUS)
_COUNTED = re.compile(r"-?[0-9][0-9_.]*k? ?[x\u00d7*]", re.IGNORECASE)
# A comma between digits is a price's, as in 2,50, unless a count follows it.
_SEPARATOR = re.compile(r"[+;]|,(?![0-9]{1,2}\s*(?:[,+;]|$))")
# Layouts are estimated on a sample of the user's data, which differs a little from one to the next.
_BOUND_SLACK = 0.98


class Offer(NamedTuple):
    """One type of GPU. None is no price, or no limit."""

    gpu: Gpu
    price: float | None
    most: int | None

    def cluster(self, count: int) -> Cluster:
        """So many of them."""
        return Cluster((GpuGroup(self.gpu, count, self.price),))


class _Searched(NamedTuple):
    """The outcome for one type, with all that was planned for it."""

    sizing: GpuSizing
    sizes: Sequence[ClusterSize] = ()
    plan: TrainingPlan | None = None
    refusal: InfeasibleError | InputError | None = None
    """Why a count had no plan: the last that was too small, or else the first with no legal layout."""


@checked(SizingOptions)
def size_cluster(
    model: ModelLike,
    gpus: Annotated[OffersLike, _OFFERS],
    *,
    seq_len: Annotated[int, SEQ_LEN],
    global_batch: Annotated[int | str | Iterable[int], BATCHES],
    tokens: Annotated[int | float | str | None, TOKENS] = None,
    deadline: Annotated[str | timedelta | None, Option("such as '14 days' or 36h", "TIME", parse_duration)] = None,
    budget: Annotated[float | str | None, Option("in the prices' currency, as 500k", "AMOUNT", parse_money)] = None,
    objective: Annotated[SizingObjective | None, _OBJECTIVE] = None,
    cautious: Annotated[bool, switch("the slow end of the likely range must meet the goal too")] = False,
    max_gpus: Annotated[int | None, _MAX_GPUS] = None,
    max_searches: Annotated[int, count("how many counts and batches of each type may be planned", most=10**6)] = 48,
    framework: Annotated[str, FRAMEWORK] = DEFAULT_FRAMEWORK,
    top: Annotated[int, TOP] = 1,
    **options: "Unpack[SizingOptions]",
) -> ClusterSizing:
    """How many GPUs of each type train on `tokens` within a deadline or a budget, and the time and cost frontier.

    With `lengths`, `epochs` can take the place of `tokens`.

    `gpus` can be `{"H100": 2.5, "A100": 1.4}`, `"H100=2.5,A100=1.4"`, `"H100"` or a cluster. Each count takes its own
    `global_batch` from a list or a range. Raises InfeasibleError if no type meets the goal.
    """
    from concurrent.futures import CancelledError, ThreadPoolExecutor  # Slow to import.

    if tokens is None and "epochs" not in options:
        raise InputError(f"give the run's {named('tokens')}, or its {named('epochs')} over {named('lengths')}")
    offers = _read_offers(gpus, options.pop("price_per_gpu_hour", None), max_gpus)
    goal, loaded = _goal(deadline, budget, objective, cautious, offers), Model.load(model)
    given: dict[str, Any] = {"tokens": tokens, **options}
    if held := held_lengths(model, options):  # Once, for all sizes.
        given["lengths"] = held
    is_abandoned = False

    def task(cluster: Cluster, batch: int) -> Task:
        if is_abandoned:
            raise CancelledError
        return Task.read(loaded, cluster, seq_len, batch, framework, given)

    # A size that only just fits is the answer only if no other meets the goal.
    for least_margin in (0.0,) if "headroom" in given else (SAFE_MARGIN, 0.0):
        with (
            progress(None, "search", is_shown=None, after_s=1) as advance,
            # Planning releases the GIL. Each type has a thread that asks for plans, and each core one that makes them.
            ThreadPoolExecutor(_core.threads(), initializer=_core.limit_threads, initargs=(1,)) as planners,
            ThreadPoolExecutor() as pool,
        ):
            sizer = _Sizer(task, given, global_batch, goal, least_margin, max_searches, top, planners, advance)
            try:
                found = list((pool.map if len(offers) > 1 else map)(sizer.search, offers))
            except BaseException:
                is_abandoned = True  # Ctrl-C reaches only this thread.
                raise
        # A setting such as fp8 may suit only some of the types. A wrong input suits none.
        if found[0].refusal and not any(each.sizing.most_gpus for each in found):
            raise found[0].refusal
        if any(each.plan for each in found):
            break
    is_priced = all(offer.price for offer in offers)
    found.sort(key=lambda each: _rank(each.sizing, goal, is_priced))
    if not found[0].plan:
        raise _nothing_meets(found, offers, goal, given)
    rivals = [[size for each in found for size in each.sizes]] if is_priced else [each.sizes for each in found]
    return ClusterSizing(
        goal=goal,
        types=tuple(each.sizing for each in found),
        frontier=tuple(size for sizes in rivals for size in _unbeaten(sizes)),
        plans=tuple(each.plan for each in found if each.plan),
    )


def _goal(deadline_s: Any, budget: Any, objective: Any, cautious: bool, offers: Sequence[Offer]) -> SizingGoal:
    if deadline_s is None and budget is None:
        raise InputError(f"give a {named('deadline')}, such as 14 days, or a {named('budget')}, or both")
    if budget is not None and (free := [offer.gpu.name for offer in offers if not offer.price]):
        raise InputError(f"a budget needs a price for a GPU hour, and {free[0]} has none: write {free[0]}=2.50")
    objective = objective or ("fastest" if deadline_s is None else "fewest")
    days = deadline_s and deadline_s / 86_400
    return SizingGoal(deadline_days=days, budget=budget, objective=objective, cautious=cautious)


class _Sizer(NamedTuple):
    """Plans the counts that the core's search asks for."""

    task: Callable[[Cluster, int], Task]
    options: dict[str, Any]
    batches: Any
    goal: SizingGoal
    least_margin: float
    most_searches: int
    top: int
    planners: "Executor"
    advance: Callable[[int], None]

    def _plan(self, offer: Offer, gpus: int, batch: int) -> TrainingPlan:
        task = self.task(offer.cluster(gpus), batch)
        task = replace(task, margins=tuple(margin for margin in task.margins if margin >= self.least_margin))
        return plan_of(task, self.options, self.top)

    def search(self, offer: Offer) -> _Searched:
        goal, plans = self.goal, dict[tuple[int, int], TrainingPlan]()
        refusal: InfeasibleError | InputError | None = None

        begun, ahead = dict[tuple[int, int], "Future[TrainingPlan]"](), 2 * _core.threads() - 1

        def plan(trials: list[tuple[int, int]]) -> bytes:
            nonlocal refusal
            for stale in [trial for trial in begun if trial not in trials and begun[trial].cancel()]:
                del begun[stale]
            for trial in (trial for trial in trials[:ahead] if trial not in begun):
                begun[trial] = self.planners.submit(copy_context().run, partial(self._plan, offer, *trial))
            self.advance(1)
            try:
                plans[trials[0]] = begun.pop(trials[0]).result()
            except InfeasibleError as error:
                refusal = error
                return msgspec.json.encode({"too_few": error.fewest_gpus})
            except NoLegalLayoutError as error:
                refusal = refusal or error
                return b'"illegal"'
            size = _size_of(plans[trials[0]])
            return msgspec.json.encode({"planned": msgspec.structs.asdict(size) | {"strain": goal._strain(size)}})

        named_type: dict[str, Any] = {"gpu": offer.gpu.name, "price_per_gpu_hour": offer.price}
        try:
            request = {
                "gpus_per_node": offer.gpu.gpus_per_node,
                "most_gpus": offer.most,
                "batches": self.batches,
                "objective": goal.objective,
                "most_days": goal.deadline_days,
                "most_gpu_hours": goal.budget and goal.budget / (offer.price or 1),
                "least_gpu_hours": self._least_gpu_hours(offer),
                "most_searches": self.most_searches,
            }
            found = msgspec.json.decode(_core.size_cluster(msgspec.json.encode(request), plan))
        except InputError as error:
            return _Searched(GpuSizing(**named_type, reason=str(error)), refusal=error)
        finally:
            for future in begun.values():
                future.cancel()
        sizes = [_size_of(plans[run["gpus"], run["global_batch"]]) for run in found.pop("runs")]
        if run := found.pop("best"):
            best = plans[run["gpus"], run["global_batch"]]
            return _Searched(GpuSizing(**named_type, **found, size=_size_of(best)), sizes, best)
        nearest = min(sizes, key=goal._strain, default=None)
        reason = _misses(goal, nearest) if nearest else str(refusal)
        return _Searched(GpuSizing(**named_type, **found, nearest=nearest, reason=reason), sizes, None, refusal)

    def _least_gpu_hours(self, offer: Offer) -> float:
        """The computation alone, of whole steps on one GPU with no end of memory: matrices can be no larger."""
        # Offloading adds only traffic, and not every framework can do it on one GPU.
        unused = ("offload", "host_link_bytes_per_s", "state_precision")
        options = {key: value for key, value in self.options.items() if key not in unused}

        def in_one_piece(batch: int) -> TrainingEstimate:
            layout = Layout(micro_batch=batch, recompute="none")
            task = replace(self.task(offer.cluster(1), batch), epochs=None)  # Another batch rounds its steps otherwise.
            return job_of(task, layout, options)[0].estimate(layout)

        whole = in_one_piece(self.batches[-1])
        if whole.settings.packing is False:  # A smaller micro-batch pads less, which attention pays for twice.
            return (whole.gpu_hours or 0) * whole.time.compute_s / whole.step_s * whole.fill**2 * _BOUND_SLACK
        # Another batch may leave less of an epoch's last step empty, and a batch of one sequence leaves none.
        fullest = in_one_piece(1).fill if len(self.batches) > 1 else whole.fill
        return (whole.gpu_hours or 0) * whole.time.compute_s / whole.step_s * whole.fill / fullest * _BOUND_SLACK


def _size_of(plan: TrainingPlan) -> ClusterSize:
    best = plan.best
    days, (low, high) = best.days or 0, best.step_range_s
    return ClusterSize(
        gpu=plan.cluster.groups[0].gpu.name,
        gpus=plan.cluster.gpus,
        global_batch=plan.global_batch,
        layout=best.layout,
        days=days,
        days_range=(days * low / best.step_s, days * high / best.step_s),
        gpu_hours=best.gpu_hours or 0,
        cost=best.cost,
        mfu=best.mfu,
    )


def _rank(sizing: GpuSizing, goal: SizingGoal, is_priced: bool) -> tuple[float, ...]:
    """Between types, fewer GPUs are no merit if they cost more."""
    if (size := sizing.size) is None:
        return (1, goal._strain(sizing.nearest)) if sizing.nearest else (2,)
    if is_priced and goal.objective != "fastest":
        return 0, size.cost or 0
    first = {"fewest": size.gpus, "cheapest": size.gpu_hours, "fastest": size.days}[goal.objective]
    return 0, first, size.days, size.gpus, size.global_batch


def _unbeaten(sizes: Sequence[ClusterSize]) -> list[ClusterSize]:
    """Slowest first."""
    kept: list[ClusterSize] = []
    for size in sorted(sizes, key=lambda size: (size.days, size.cost or size.gpu_hours)):
        if not kept or (size.cost or size.gpu_hours) < (kept[-1].cost or kept[-1].gpu_hours):
            kept.append(size)
    return kept[::-1]


def _misses(goal: SizingGoal, size: ClusterSize) -> str:
    shares = zip(("deadline", "budget"), goal._shares(size), strict=True)
    over = " and ".join(f"{share:,.2f} times the {name}" for name, share in shares if share > 1)
    return f"the nearest, {size}, {'may take' if goal.cautious else 'takes'} {over}"


def _nothing_meets(
    found: Sequence[_Searched], offers: Sequence[Offer], goal: SizingGoal, options: Mapping[str, Any]
) -> Exception:
    closest = found[0].sizing
    if (size := closest.nearest) is None:
        refusals = [each.refusal for each in found if each.refusal and each.sizing.most_gpus]
        return min(refusals, key=lambda refusal: isinstance(refusal, InputError))
    # With a little over, so that the figures still do once they are rounded.
    of_deadline, of_budget = (1.005 * share if share > 1 else 0 for share in goal._shares(size))
    more = [days_text(of_deadline * goal.deadline_days)] if of_deadline and goal.deadline_days else []
    more += [f"a budget of {money_text(of_budget * goal.budget)}"] if of_budget and goal.budget else []
    over, tokens = max(of_deadline, of_budget), options["tokens"]
    less = f"on {format_count(tokens / over)} tokens" if tokens else f"for {options['epochs'] / over:.3g} epochs"
    changes = [f"allow {' and '.join(more)}", f"train {less}"]
    if of_deadline:
        limit = next(offer.most for offer in offers if offer.gpu.name == size.gpu)
        is_limited = limit is not None and 2 * size.gpus > limit
        busier = f"raise {named('global_batch')} to keep more GPUs busy"
        changes.append(f"allow more than {limit:,} GPUs" if is_limited else busier)
    if closest.promising_counts:
        changes.append(f"raise {named('max_searches')} to try {closest.promising_counts:,} less round counts")
    return InfeasibleError(
        f"no cluster was found that finishes within {goal}: {closest.reason}; {', or '.join(changes)}", nearest=size
    )


def _read_offers(source: OffersLike, price: float | None, max_gpus: int | None) -> list[Offer]:
    """`price` takes the place of each type's own, and `max_gpus` limits each."""
    offers: dict[str, Offer] = {}
    for offer in _offers(source):
        if same := offers.get(offer.gpu.name):
            if same[:2] != offer[:2] or not (same.most and offer.most):
                raise InputError(
                    f"{named('gpus')} has {offer.gpu} twice: list it once, or give each its own name in a file"
                )
            offer = offer._replace(most=same.most + offer.most)
        offers[offer.gpu.name] = offer
        if len(offers) > limits.SIZED_TYPES:
            raise InputError(f"{named('gpus')} has more than {limits.SIZED_TYPES} types: size them in parts")
    if not offers:
        raise InputError(f"{named('gpus')} is empty: name at least one type, such as H100")
    return [
        Offer(gpu, own if price is None else _price(gpu, price), min(filter(None, (most, max_gpus)), default=None))
        for gpu, own, most in offers.values()
    ]


def _offers(source: object) -> Iterator[Offer]:
    if isinstance(source, str) and not names_a_file(source):
        source = _SEPARATOR.split(source)
    if isinstance(source, list | tuple):
        check_group_count(len(source))
    if isinstance(source, Mapping) and not {str(key).lower() for key in source} & {"groups", "gpu", "format"}:
        yield from (_offer(name, price) for name, price in source.items())
    elif isinstance(source, Cluster | Mapping | str | os.PathLike):
        yield from (Offer(group.gpu, group.price_per_gpu_hour, group.count) for group in Cluster.load(source).groups)
    elif isinstance(source, Sequence) and all(isinstance(term, str) for term in source):
        yield from (_offer(*re.split("[=@]", term, maxsplit=1)) for term in source)
    else:
        raise InputError(
            f"{named('gpus')} must be names such as 'H100=2.5,A100=1.4', a mapping or a cluster, not {shown(source)}"
        )


def _offer(name: str, price: object = None) -> Offer:
    if isinstance(name, str) and _COUNTED.match(name.strip()):
        group = Cluster.load(name.strip()).groups[0]
        return Offer(group.gpu, _price(group.gpu, price), group.count)
    gpu = load_gpu(name)
    return Offer(gpu, _price(gpu, price), None)


def _price(gpu: Gpu, written: object) -> float | None:
    with naming(gpu.name):
        return GpuGroup(gpu, 1, written).price_per_gpu_hour  # type: ignore[arg-type]
