"""The best count of one type of GPU.

Time does not fall steadily with the count: one node more may have only poor layouts, or none. So no count is
passed over unless a bound shows that it cannot be the answer. The bound is that GPUs cannot share out the work for
less than it takes in one piece, with no traffic, waiting or recomputation. Work is limited, so a forecast picks
the counts to try first, and the outcome says how many were left.
"""

from collections.abc import Callable, Sequence
from math import inf

from loadmaster.errors import InfeasibleError, InputError, NoLegalLayoutError
from loadmaster.hardware.cluster import Cluster
from loadmaster.training.plan import TrainingPlan
from loadmaster.training.sizing.counts import batches_for, ladders
from loadmaster.training.sizing.goals import rank_of, shares_of, strain_of
from loadmaster.training.sizing.offers import Offer
from loadmaster.training.sizing.parts import ClusterSize, GpuSizing, SizingGoal

_MOST_UNLIMITED_GPUS = 2**17
# More GPUs have stopped paying once they take this many times the fewest GPU hours, or once two doublings in a row
# each leave more than this share of the time.
_WASTEFUL, _STALLED = 1.5, 0.9
# What it costs to find that no layout is legal, or that none fits, as a share of a search that ranks them.
_ILLEGAL_WORK, _UNFIT_WORK = 1 / 32, 3
# Work goes first to counts that could win if they took this share of the GPU hours of any count from half as many up.
_HOPED_SHARE = 0.97
# Most odd counts have no legal layout, so a proof can get through this many for each search that is left.
_PROOF_COUNTS = 8


class CountSearch:
    """Plans counts of one type, and keeps every size that it finds."""

    def __init__(
        self,
        offer: Offer,
        goal: SizingGoal,
        batches: Sequence[int],
        plan: Callable[[Cluster, int], TrainingPlan],
        least_gpu_hours: float,
    ) -> None:
        self._offer, self._goal, self._batches, self._plan = offer, goal, batches, plan
        self._least_gpu_hours = least_gpu_hours
        self._most = offer.most or _MOST_UNLIMITED_GPUS
        self._work = 0.0
        self._tried: set[int] = set()
        self._fewest_that_fit: dict[int, float] = {}
        self._best: ClusterSize | None = None
        self.sizes: list[ClusterSize] = []
        self.best_plan: TrainingPlan | None = None
        self.refusal: InfeasibleError | InputError | None = None
        """Why a count had no plan: the last that was too small, or else the first with no legal layout."""

    def run(self, most_searches: int) -> GpuSizing:
        """Searches until no count could be better, or the work is spent."""
        runs = ladders(self._offer.gpu.gpus_per_node, self._most, self._batches)
        for ladder in runs:
            self._climb(ladder)
            if self.sizes or self._work >= most_searches:
                break
        if self._offer.most:
            self._try(max(ladder[-1] for ladder in runs))
        counts = [count for ladder in runs for count in ladder if count <= self._most]
        for count in counts:
            if self._work < most_searches and self._is_promising(count):
                self._try(count)
        left = list(filter(self._may_be_better, counts))
        for count in left if len(left) <= _PROOF_COUNTS * (most_searches - self._work) else ():
            if self._work < most_searches and self._may_be_better(count):
                self._try(count)
        return self._outcome(list(filter(self._may_be_better, left)))

    def _climb(self, ladder: Sequence[int]) -> None:
        """Tries each doubling, for the frontier. With no limit from the user, it also finds where to stop."""
        stalls, last_days = 0, inf
        for count in ladder:
            size = self._try(count)
            if self._offer.most or not self.sizes:
                continue
            stalls = 0 if size and size.days < _STALLED * last_days else stalls + 1
            last_days = min(last_days, size.days if size else inf)
            if stalls == 2 or (size and self._is_past_use(size)):
                self._most = count
                return

    def _is_past_use(self, size: ClusterSize) -> bool:
        """Whether it is wasteful, and the goal gives no reason to go on."""
        if size.gpu_hours <= _WASTEFUL * min(each.gpu_hours for each in self.sizes):
            return False
        if shares_of(self._goal, size.days, size.cost)[1] > 1:
            return True
        return self._best is not None and self._goal.objective != "fastest"

    def _is_promising(self, count: int) -> bool:
        if not self._may_be_better(count):
            return False
        half = min(count / 2, max((size.gpus for size in self.sizes), default=0))
        seen = min((size.gpu_hours for size in self.sizes if size.gpus >= half), default=0)
        return self._may_be_better(count, _HOPED_SHARE * seen)

    def _least(self, count: int, hoped_gpu_hours: float = 0) -> dict[str, float]:
        """Each objective's bound on so many GPUs, or with a hope its forecast."""
        gpu_hours = max(self._least_gpu_hours, hoped_gpu_hours)
        return {"fewest": count, "cheapest": gpu_hours, "fastest": gpu_hours / count / 24}

    def _may_be_better(self, count: int, hoped_gpu_hours: float = 0) -> bool:
        least, price = self._least(count, hoped_gpu_hours), self._offer.price
        shares = shares_of(self._goal, least["fastest"], price and price * least["cheapest"])
        if count in self._tried or max(shares) > 1:
            return False
        if self._best and least[self._goal.objective] > rank_of(self._goal, self._best)[0]:
            return False
        return any(count >= self._fewest_that_fit.get(batch, 0) for batch in self._batches)

    def _try(self, count: int) -> ClusterSize | None:
        """The fastest size of this count, over its batches. None also if it was tried before."""
        if count in self._tried:
            return None
        self._tried.add(count)
        batches = batches_for(count, self._offer.gpu.gpus_per_node, self._batches)
        plans = [plan for batch in batches if (plan := self._planned(count, batch))]
        if not plans:
            return None
        plan = min(plans, key=lambda plan: plan.best.days or 0)
        size, goal = _size_of(plan), self._goal
        self.sizes.append(size)
        if strain_of(goal, size) <= 1 and (self._best is None or rank_of(goal, size) < rank_of(goal, self._best)):
            self._best, self.best_plan = size, plan
        return size

    def _planned(self, count: int, batch: int) -> TrainingPlan | None:
        if count < self._fewest_that_fit.get(batch, 0):
            return None
        try:
            plan = self._plan(self._offer.cluster(count), batch)
        except InfeasibleError as error:
            self._fewest_that_fit[batch], self.refusal = error.fewest_gpus or inf, error
            self._work += _UNFIT_WORK
            return None
        except NoLegalLayoutError as error:
            self.refusal = self.refusal or error
            self._work += _ILLEGAL_WORK
            return None
        self._work += 1
        return plan

    def _outcome(self, untried: Sequence[int]) -> GpuSizing:
        goal, best = self._goal, self._best
        nearest = None if best else min(self.sizes, key=lambda size: strain_of(goal, size), default=None)
        bounds = [self._least(count)[goal.objective] for count in untried]
        return GpuSizing(
            gpu=self._offer.gpu.name,
            price_per_gpu_hour=self._offer.price,
            most_gpus=self._most,
            size=best,
            nearest=nearest,
            reason=None if best else _misses(goal, nearest) if nearest else str(self.refusal),
            untried_counts=len(untried),
            promising_counts=sum(map(self._is_promising, untried)),
            lower_bound=min([rank_of(goal, best)[0], *bounds]) if best else None,
        )


def _misses(goal: SizingGoal, size: ClusterSize) -> str:
    shares = shares_of(goal, size.days, size.cost)
    slowdown = strain_of(goal, size) / max(shares)
    over = [
        f"{share * slowdown:,.2f} times the {name}"
        for name, share in zip(("deadline", "budget"), shares, strict=True)
        if share * slowdown > 1
    ]
    return f"the nearest, {size}, {'may take' if goal.cautious else 'takes'} {' and '.join(over)}"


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
