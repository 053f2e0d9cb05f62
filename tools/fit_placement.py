"""Fits the constants of the placement planner's speed model, and prints the table of `docs/accuracy.md`.

Each published run is planned from end to end, from what a user would type about its machine. Each machine is also
predicted by constants that were fitted without it, and those errors give the likely range.
"""

import argparse
import bisect
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import mean, median
from typing import Any, NamedTuple

import numpy as np
from fitting import Constants, fit_constants, rows
from msgspec.structs import replace

import loadmaster
from loadmaster.files import read_builtin
from loadmaster.files.writing import write_json
from loadmaster.models.checkpoint import Checkpoint, CheckpointLayer, LayerCache
from loadmaster.placement.engine import Job, Placement
from loadmaster.placement.planner import likely_factor, make_job, solve

# Physical cores by the makers' specifications, for rows that leave them out.
CORES = {
    **{"Core Ultra 7 270K Plus": 24, "Apple M4 Pro": 14, "Ryzen AI 9 HX 370": 12, "Ryzen 9 9950X": 16},
    **{"Ryzen 7 9800X3D": 8, "Ryzen AI 365": 10, "EPYC 9355": 32, "Ryzen 9 7950X": 16, "Xeon Gold 6454S": 32},
}
# For each socket, by the number of channels that a row states: DDR5-4800, and the EPYC's DDR5-6400.
RAM_BYTES_PER_S = {"8": 8 * 38.4e9, "12": 12 * 51.2e9}
# The scatter of one measurement: of the logarithm of a speed, and of a hit rate.
SPEED_NOISE, HIT_NOISE = 0.3, 0.12
LIKELY_SHARE = 0.8


class Run(NamedTuple):
    machine: str
    job: Job
    tokens_per_s: float
    hit_rate: float | None = None
    is_plain: bool = False
    """Whether the run left its dense weights on the CPU, as our baseline does."""


class Outcome(NamedTuple):
    machine: str
    ratio: float
    """Measured over predicted."""
    disk_share: float
    """Of the predicted time."""

    @property
    def error(self) -> float:
        return abs(math.log(self.ratio))

    def is_within(self, factors: Constants) -> bool:
        return self.error <= math.log(likely_factor(self.disk_share, factors))


def made_up(layers: Sequence[CheckpointLayer], **fields: Any) -> Checkpoint:
    return Checkpoint(
        name="made up", source="made up", location="estimate", file_format="safetensors", layers=tuple(layers), **fields
    )


def glm(expert_bytes: int) -> Checkpoint:
    """GLM-5.2, from the figures that are published with its runs."""
    cache, table_bytes = LayerCache("mla", 576), 950 * 10**6
    dense_bytes = (9_900 * 10**6 - 2 * table_bytes) // 78
    layers = [CheckpointLayer(dense_bytes, cache=cache)] * 3
    layers += [CheckpointLayer(dense_bytes, 256, 256 * expert_bytes, expert_bytes, cache)] * 75
    tables = {"embedding_bytes": table_bytes, "head_bytes": table_bytes}
    return made_up(layers, family="glm_moe_dsa", top_k=8, expanded_kv_elements=64 * 448, **tables)


def processors(row: dict[str, str]) -> dict[str, Any]:
    sockets, name = re.fullmatch(r"(?:(\d) x )?(.*)", row["cpu"]).groups("1")  # type: ignore[union-attr]
    return {"cpu": name, "sockets": int(sockets), "cores": int(row.get("cores") or int(sockets) * CORES[name])}


def streamed(path: Path) -> Iterator[Run]:
    """Runs that drop experts change the output, and are left out."""
    for row in rows(path):
        if row["router_pruned"] == "yes":
            continue
        gpus = (
            row["gpu"] if re.fullmatch(r"(\d x )?RTX .*", row["gpu"]) else row["cpu"] if "Metal" in row["gpu"] else ""
        )
        described = processors(row) | {"ram": f"{row['ram_gb']}GiB", "gpus": gpus}
        described["disk_bytes_per_s"] = float(row["disk_gbps"]) * 1e9 if row["disk_gbps"] else None
        checkpoint = glm(20_100_000 if "grouped int4" in row["note"] else 18_900_000)
        ram_cap = int(float(row["ram_budget_gb"]) * 1e9) if row["ram_budget_gb"] else None
        job = make_job(checkpoint, described, "colibri", {"ram_cap": ram_cap})
        hit_rate = float(row["hit_rate"]) if row["hit_rate"] else None
        yield Run(row["cpu"], job, float(row["tok_s"]), hit_rate, "left on the CPU" in row["note"])


def resident(path: Path) -> Iterator[Run]:
    """llama.cpp, its fork and KTransformers all count as llama.cpp. The RAM held the whole model."""
    for row in rows(path):
        checkpoint = Checkpoint.load(row["model"], quantization="Q4_K_M")
        if row["model_gib"]:
            checkpoint = scaled(checkpoint, float(row["model_gib"]) * 2**30 / checkpoint.model_bytes)
        described: dict[str, Any] = processors(row) | {"ram": "1TB", "gpus": row["gpu"]}
        if row["ram"]:
            described["ram_bytes_per_s"] = described["sockets"] * RAM_BYTES_PER_S[row["ram"].split()[0]]
        run = Run(described["cpu"], make_job(checkpoint, described, "llama.cpp", {}), float(row["tok_s"]))
        yield run if row["expert_layers_on_cpu"] == "all" else as_published(run, int(row["expert_layers_on_cpu"]))


def as_published(run: Run, layers_on_cpu: int) -> Run:
    """The run with its VRAM capped, so that no fewer layers of experts stay on the CPU than it had there."""

    def capped(size: int) -> Run:
        return run._replace(job=run.job._replace(vram_cap_bytes=size))

    def holds_more(size: int) -> bool:
        return sum(in_ram > 0 for _, in_ram, _ in placed(capped(size), {}).layer_experts) < layers_on_cpu

    sizes = range(10**8, 10**11, 10**8)
    return capped(sizes[bisect.bisect_left(sizes, True, key=holds_more) - 1])


def as_bare(run: Run) -> Run:
    """The run from its hardware's names alone, with the planner's own choice of layers."""
    machine = run.job.machine
    if not any(gpu.unified for gpu in machine.gpus):
        machine = replace(machine, ram_bytes_per_s=None)
    return run._replace(job=run.job._replace(machine=machine, vram_cap_bytes=None))


def scaled(checkpoint: Checkpoint, factor: float) -> Checkpoint:
    def sizes(record: object, *names: str) -> dict[str, Any]:
        return {name: int(getattr(record, name) * factor) for name in names}

    layers = (
        replace(one, **sizes(one, "dense_bytes", "expert_bytes", "typical_expert_bytes")) for one in checkpoint.layers
    )
    return replace(checkpoint, layers=tuple(layers), **sizes(checkpoint, "embedding_bytes", "head_bytes"))


def profiled(path: Path) -> Iterator[Run]:
    """For each usage profile, the hit rate of a cache that holds a quarter of the experts, and one that holds half."""
    profiles: dict[tuple[str, str, int], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for row in rows(path):
        profiles[row["model"], row["workload"], int(row["top_k"])][row["layer"]].append(float(row["weight"]))
    for (model, _, top_k), layers in profiles.items():
        count = max(map(len, layers.values()))
        checkpoint = made_up([CheckpointLayer(0, count, count * 10**6, 10**6)] * len(layers), top_k=top_k)
        job = make_job(checkpoint, {"ram": "1TB"}, "colibri", {})
        runtime_bytes = placed(Run(model, job, 0), {}).tiers.ram.runtime_bytes
        usage = tuple((*weights, *[0.0] * (count - len(weights))) for weights in layers.values())
        for share in (4, 2):
            run = Run(model, job._replace(ram_cap_bytes=runtime_bytes + checkpoint.expert_bytes // share), 0)
            yield run._replace(hit_rate=placed(run._replace(job=run.job._replace(usage=usage)), {}).hit_rate)


def placed(run: Run, constants: Constants) -> Placement:
    answer = solve(run.job, constants)
    assert isinstance(answer, Placement)
    return answer


def speed_ratio(run: Run, answer: Placement) -> float:
    """Measured over predicted."""
    return run.tokens_per_s / ((run.is_plain and answer.baseline_tokens_per_s) or answer.speed.tokens_per_s)


def residuals(runs: Sequence[Run], constants: Constants) -> Iterator[float]:
    """The runs of one machine share its faults, so n of them count for the square root of n."""
    sizes = Counter(run.machine for run in runs)
    for run in runs:
        answer, weight = placed(run, constants), sizes[run.machine] ** -0.25
        if run.tokens_per_s:
            yield weight * softened(math.log(speed_ratio(run, answer)) / SPEED_NOISE)
        if run.hit_rate is not None:
            yield weight * softened((run.hit_rate - answer.likely_hit_rate) / HIT_NOISE)


def softened(error: float) -> float:
    """Its square grows only linearly for a large error, so that one outlier cannot steer the fit."""
    return math.copysign(math.sqrt(2 * (math.hypot(1, error) - 1)), error)


def fit(runs: Sequence[Run]) -> Constants:
    return fit_constants(read_builtin("placement.json")["constants"], lambda values: list(residuals(runs, values)))


def outcome(run: Run, constants: Constants) -> Outcome:
    answer = placed(run, constants)
    return Outcome(run.machine, speed_ratio(run, answer), answer.speed.disk_s * answer.speed.tokens_per_s)


def fit_range(outcomes: Sequence[Outcome]) -> Constants:
    """The factor that holds four resident runs in five, and then the one that does so for streamed runs."""

    def factor(needed: Sequence[tuple[str, float]]) -> float:
        # A machine's runs err together, and a new machine is one more than those seen: the fewer, the wider.
        machines, errors = zip(*needed, strict=True)
        share = min(LIKELY_SHARE * (1 + 1 / len(set(machines))), 1)
        return round(math.exp(np.quantile(errors, share)), 2)

    in_memory = factor([(one.machine, one.error) for one in outcomes if not one.disk_share])
    base = math.log(in_memory)
    needed = [(one.machine, base + (one.error - base) / one.disk_share) for one in outcomes if one.disk_share]
    return {"resident": in_memory, "streamed": max(factor(needed), in_memory)}


def summary(judged: Sequence[tuple[Outcome, Constants]]) -> str:
    inside = [one.is_within(factors) for one, factors in judged]
    return f"{sum(inside)} ({mean(inside):.0%}) | {math.exp(median(one.error for one, _ in judged)):.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--write", action="store_true", help="replace data/placement.json in the checkout")
    options = parser.parse_args()

    timed = [*streamed(options.folder / "streamed_decode.csv"), *resident(options.folder / "resident_decode.csv")]
    runs = [*timed, *profiled(options.folder / "expert_usage.csv")]
    whole = fit(runs)
    machines = dict.fromkeys(run.machine for run in timed)
    with ProcessPoolExecutor() as pool:
        others = ([run for run in runs if run.machine != machine] for machine in machines)
        without = dict(zip(machines, pool.map(fit, others), strict=True))
    left_out = [outcome(run, without[run.machine]) for run in timed]
    factors = fit_range(left_out)
    kinds = defaultdict(list)
    for run, unseen in zip(timed, left_out, strict=True):
        seen = outcome(run, whole)
        print(
            f"{run.machine:32} {run.tokens_per_s:6.2f} tokens/s, {seen.disk_share:4.0%} on disk: "
            f"{seen.ratio:.2f} times ours, {unseen.ratio:.2f} left out"
        )
        pair = (seen, factors), (unseen, fit_range([one for one in left_out if one.machine != run.machine]))
        kinds[f"{run.job.engine.name}, {'streamed' if seen.disk_share else 'resident'}"].append(pair)
    print("\n| Runs | Count | In range | Median factor | In range, left out | Median factor |\n|---|" + "--:|" * 5)
    for label, own in (kinds | {"All": [pair for kind in kinds.values() for pair in kind]}).items():
        print(f"| {label} | {len(own)} | {' | '.join(map(summary, zip(*own, strict=True)))} |")
    print("\nFrom names alone:", summary([(outcome(as_bare(run), whole), factors) for run in timed]))
    print(whole, factors)
    if options.write:
        old = read_builtin("placement.json")
        constants = {name: one | {"value": whole[name]} for name, one in old["constants"].items()}
        new = old | {"likely_factors": factors, "constants": constants}
        write_json(Path(loadmaster.__file__).with_name("data") / "placement.json", new)


if __name__ == "__main__":
    main()
