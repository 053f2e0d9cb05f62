"""The ranked ways to serve a rate of requests."""

from collections import Counter
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

import msgspec

from loadmaster.inference.estimate import (
    CERTAINTY,
    InferenceEstimate,
    assumed,
    breakdowns,
    doubts,
    likely_words,
    served,
)
from loadmaster.inference.job import Offer
from loadmaster.inference.replica import Replica
from loadmaster.models import Model
from loadmaster.record import Record
from loadmaster.results.document import (
    MOST_SERIES,
    Document,
    Point,
    Scatter,
    Section,
    Table,
    export_step,
    launch_of,
    section,
)
from loadmaster.results.result import SavedResult
from loadmaster.results.wording import counted
from loadmaster.units import format_duration, format_money

Limit = Literal["ttft_s", "ttft_p99_s", "tpot_s", "kv_cache", "max_sequences", "max_batch_tokens"]
LIMIT_WORDS = {
    "ttft_s": "TTFT",
    "ttft_p99_s": "p99 TTFT",
    "tpot_s": "TPOT",
    "kv_cache": "KV cache",
    "max_sequences": "batch size",
    "max_batch_tokens": "compute",
    "memory": "memory",
    "gpus": "too few GPUs",
}


class Pool(Record, frozen=True, kw_only=True):
    """Equal replicas, which share the requests equally."""

    replicas: int
    limited_by: Limit
    """What one replica fewer would run into: a limit on latency, or one on the batch."""
    estimate: InferenceEstimate
    """Of one replica, at its share of `request_rate`."""

    @property
    def replica(self) -> Replica:
        """The layout of each."""
        return self.estimate.replica

    @property
    def gpu(self) -> str:
        """Its name."""
        return self.estimate.gpu


class InferenceCandidate(Pool, frozen=True, kw_only=True):
    """A way to serve the rate. If it has `prefill` workers, its own replicas only decode."""

    prefill: Pool | None
    gpus: int
    """Of both pools, like the costs and the latencies."""
    cost_per_hour: float | None
    cost_per_million_tokens: float | None
    """Of output."""

    @property
    def ttft_s(self) -> float:
        """The mean time to the first token."""
        return self.estimate.ttft_s + (self.prefill.estimate.ttft_s if self.prefill else 0)

    @property
    def tpot_s(self) -> float:
        """The mean time for each later one."""
        return self.estimate.tpot_s

    def export(self) -> str:
        """The command that starts one replica; or two, for a prefill and a decode worker."""
        if not self.prefill:
            return f"# Start {counted(self.replicas, 'replica')}.\n{self.estimate.export()}"
        pools = (
            f"# Start {counted(pool.replicas, f'{pool.replica.role} worker')}.\n{pool.estimate.export()}"
            for pool in (self.prefill, self)
        )
        return "# A router must send each request to a prefill worker, and then to a decode worker.\n" + "\n".join(
            pools
        )

    def __str__(self) -> str:
        pools = (self.prefill, self) if self.prefill else (self,)
        return (
            " and ".join(f"{counted(pool.replicas, 'replica')} of {pool.replica}" for pool in pools) + f" on {self.gpu}"
        )


class FrontierPoint(Record, frozen=True, kw_only=True):
    """A fleet that no cheaper one beats on the time of a whole request, whatever the limits."""

    gpu: str
    replica: Replica
    replicas: int
    gpus: int
    cost_per_hour: float | None
    ttft_s: float
    tpot_s: float
    latency_s: float


class RejectedReplica(Record, frozen=True, kw_only=True):
    """A layout that is no candidate."""

    gpu: str
    replica: Replica
    reason: Literal["memory", "gpus", "ttft_s", "ttft_p99_s", "tpot_s"]
    """It does not fit, takes more GPUs than the cluster has, or breaks that limit even with a lone request."""


class InferencePlan(SavedResult, frozen=True, kw_only=True):
    """The cheapest replicas that serve a rate within its limits."""

    _KIND: ClassVar[str] = "inference"
    _DESCRIPTIONS: ClassVar[Mapping[str, Any]] = {"model": Model.from_dict}

    candidates: Annotated[tuple[InferenceCandidate, ...], msgspec.Meta(min_length=1)]
    """The best batch limits for each layout and type of GPU, cheapest first."""
    baseline: InferenceCandidate | None
    """The usual choice on the best one's GPU: the least `tp` that fits, with default flags. None if that fails."""
    baseline_tp: int | None
    frontier: tuple[FrontierPoint, ...]
    """From the cheapest to the fastest."""
    searched: int
    """Layouts, on all types of GPU."""
    rejected: tuple[RejectedReplica, ...]
    """The nearest first."""
    request_rate: float
    utilization: float
    limits: dict[str, float]
    offers: tuple[Offer, ...]
    version: str
    model: Any

    @property
    def best(self) -> InferenceCandidate:
        """The cheapest, or without prices the one with fewest GPUs."""
        return self.candidates[0]

    def export(self) -> str:
        """The shell command that starts a replica of the best candidate."""
        return self.best.export()

    def __repr__(self) -> str:
        return f"<InferencePlan {self.model.name}: {self.best}>"

    def _view(self, detail: bool) -> Document:
        best, estimate = self.best, self.best.estimate
        hourly, million = best.cost_per_hour, best.cost_per_million_tokens
        first = best.prefill.estimate if best.prefill else estimate
        ttft = format_duration(best.ttft_s), likely_words(first, "ttft_s", best.ttft_s - first.ttft_s)
        tpot = format_duration(best.tpot_s), likely_words(estimate, "tpot_s")
        costs = hourly and million and (format_money(hourly), format_money(million))
        within = ", ".join(f"{LIMIT_WORDS[name]} {format_duration(most)}" for name, most in self.limits.items())
        answer = f"Run {best}: {counted(best.gpus, 'GPU')}."
        table, baseline = self._table(), self._baseline_words()
        peak = f"{self.request_rate / self.utilization:,.3g} requests a second"
        return Document(
            kind="Inference plan",
            title=served(estimate.deployment),
            subtitle=f"{self.request_rate:,g} requests a second" + f" within {within}" * bool(within),
            answer=answer,
            figures={
                "GPUs": (f"{best.gpus:,}", best.gpu) if detail else None,
                "Cost an hour": (costs[0], f"{costs[1]} for a million output tokens") if costs else None,
                "First token (TTFT)": ttft,
                "Each later token (TPOT)": tpot,
            },
            certainty=[CERTAINTY, f"Of {counted(self.searched, 'layout')}, none is estimated to be cheaper."],
            brief=[table, baseline],
            warnings=[*doubts(estimate)],
            sections=[section("Ranked layouts", table, baseline), *self._evidence(detail)],
            assumptions=[
                f"the limits hold up to {peak}" if within else f"it keeps up to {peak}, with no limit on latency",
                *assumed(estimate),
            ],
            launch=launch_of(self.export, f"For {best}.") if detail else None,
            next_step=export_step(self.export),
            version=self.version,
        )

    def _table(self) -> Table:
        rows = []
        for rank, one in enumerate(self.candidates, start=1):
            cost = format_money(one.cost_per_hour) if one.cost_per_hour else ""
            totals = [f"{one.gpus:,}", cost, format_duration(one.ttft_s), format_duration(one.tpot_s)]
            for pool in (one, one.prefill) if one.prefill else (one,):
                batch = [f"{pool.replica.max_sequences:,}", f"{pool.replica.max_batch_tokens:,}"]
                first, own = ([str(rank), one.gpu], totals) if pool is one else (["", ""], [""] * 4)
                rows.append([*first, f"{pool.replicas:,} x {pool.replica}", *batch, *own, LIMIT_WORDS[pool.limited_by]])
        header = ["GPU", "replicas", "max sequences", "batch tokens", "GPUs", "cost/h", "TTFT", "TPOT", "limited by"]
        return Table(["", *header], rows, (1, 2, 9), 0, optional=["batch tokens", "max sequences", "limited by"])

    def _baseline_words(self) -> str | None:
        baseline = f"The baseline (tp={self.baseline_tp}, the least that fits, with default flags)"
        if self.baseline:
            return f"{baseline} takes {counted(self.baseline.gpus, 'GPU')}."
        return f"{baseline} cannot meet the limits." if self.baseline_tp else None

    def _evidence(self, detail: bool) -> list[Section | None]:
        series: dict[str, list[Point]] = {}
        places = [(point.cost_per_hour or point.gpus, point.latency_s) for point in self.frontier]
        for point, (cost, latency_s) in zip(self.frontier, places, strict=True):
            name = point.gpu if point.gpu in series or len(series) < MOST_SERIES - 2 else "other GPUs"
            times = f"TTFT {format_duration(point.ttft_s)}, TPOT {format_duration(point.tpot_s)}"
            words = f"{point.replicas:,} x {point.replica} on {point.gpu}: {times}"
            series.setdefault(name, []).append(Point(cost, latency_s, words, f"{point.replicas:,} x {point.replica}"))
        best = self.best
        latency_s = best.ttft_s + (best.estimate.deployment.output_tokens - 1) * best.tpot_s
        series["this plan"] = [Point(best.cost_per_hour or best.gpus, latency_s, str(best), chosen=True)]
        chart = Scatter(series, "Cost an hour" if best.cost_per_hour else "GPUs", "Seconds for a request", [places])
        reasons = Counter(LIMIT_WORDS[one.reason] for one in self.rejected)
        rejected = Table(["ruled out by", "layouts"], [[reason, f"{count:,}"] for reason, count in reasons.items()])
        return [
            section("Latency against cost", chart),
            *breakdowns(best.estimate, detail),
            section("Layouts that cannot serve it", rejected) if reasons else None,
        ]
