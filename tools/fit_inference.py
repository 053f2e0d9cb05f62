"""Fits the constants of the inference planner, and prints the table of `docs/accuracy.md`.

Each source is also predicted by constants that were fitted without it, and those errors give the likely ranges.
"""

import argparse
import functools
import math
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import mean, median
from typing import Any, NamedTuple

import msgspec
import numpy as np
from fitting import Constants, fit_constants, rows

import loadmaster
from loadmaster import _core
from loadmaster.files import read_builtin
from loadmaster.files.writing import write_json
from loadmaster.inference.estimate import core_request
from loadmaster.inference.job import load_job, load_offers

FIGURES = {"output_tokens_per_s": "Throughput", "tpot_s": "TPOT", "ttft_s": "TTFT"}
ENGINES = {"sglang": "sglang", "trtllm": "trtllm", "nim": "trtllm"}
# The scatter of the logarithm of one measurement. TTFT depends most on how a benchmark's clients start.
NOISE = {"output_tokens_per_s": 0.1, "tpot_s": 0.1, "ttft_s": 0.25}
FEWEST_JUDGED = 8
LIKELY_SHARE = 0.8


class Run(NamedTuple):
    source: str
    group: str
    """Its model, GPU, engine and precision."""
    request: dict[str, Any]
    measured: dict[str, float]


def load_of(row: dict[str, str]) -> dict[str, float]:
    """Where a source does not say, a benchmark sends ten requests a client, or 3,000 at once."""
    clients, requests = int(row["concurrency"] or 0), int(row["requests"] or 0)
    if row["load"] == "rate":
        return {"request_rate": float(row["request_rate"])}
    if row["load"] in ("static", "offline"):
        return {"requests": clients if row["load"] == "static" else requests or 3000}
    if row["load"] == "decode" or row["statistic"] == "median":  # A median misses the opening burst.
        return {"concurrency": clients}
    return {"concurrency": clients, "requests": requests or 10 * clients}


def runs_in(folder: Path) -> Iterator[Run]:
    """Engines of 2023 and 2024 decode far slower than today's, and are left out."""
    load_model = functools.cache(loadmaster.Model.load)
    for row in rows(folder / "measured_serving.csv"):
        if "dated" in row["flag"]:
            continue
        model, offers = load_model(folder / "models" / f"{row['model']}.json"), load_offers(row["gpu"])
        options: Any = {"engine": ENGINES.get(row["engine"]), "weights": row["weights"], "kv_dtype": row["kv_dtype"]}
        options["cached_share"] = 0.9 * ("prefix_cached" in row["flag"])
        job = load_job(model, float(row["input_tokens"]), float(row["output_tokens"]), options)
        widths = {name: int(row[name]) for name in ("tp", "pp", "dp", "ep")}
        replica = loadmaster.Replica(**widths, role="decode" if row["load"] == "decode" else "both")
        measured = {name: float(row[name]) for name in FIGURES if row[name]}
        if row["load"] == "rate":
            del measured["output_tokens_per_s"]  # It is the load.
        yield Run(row["source"], row["group"], core_request(job, offers[0], replica, load_of(row)), measured)


def ratios(run: Run, constants: Constants) -> dict[str, float]:
    """Measured over predicted."""
    run.request["job"]["constants"] = constants
    found = msgspec.json.decode(_core.estimate_inference(msgspec.json.encode(run.request)))
    return {name: value / (found[name] or 1e3) for name, value in run.measured.items()}


def cauchy(ratio: float, noise: float) -> float:
    """The root of Cauchy's loss. Some runs are several times slow, for settings that their source does not state."""
    return math.copysign(math.sqrt(math.log1p((math.log(ratio) / noise) ** 2)), ratio - 1)


def fit(runs: Sequence[Run]) -> Constants:
    """The runs of a group share its faults, and so do the groups of a source, so each of many counts for less."""
    sizes = Counter((run.source, run.group) for run in runs)
    groups = Counter(source for source, _ in sizes)

    def residuals(constants: Constants) -> list[float]:
        return [
            1.7 * sizes[run.source, run.group] ** -0.35 * groups[run.source] ** -0.25 * cauchy(ratio, NOISE[name])
            for run in runs
            for name, ratio in ratios(run, constants).items()
        ]

    return fit_constants(read_builtin("inference.json")["constants"], residuals, steps=10)


def by_source(runs: Sequence[Run], constants: dict[str, Constants]) -> dict[str, dict[str, list[float]]]:
    found: dict[str, dict[str, list[float]]] = {name: defaultdict(list) for name in FIGURES}
    for run in runs:
        for name, ratio in ratios(run, constants[run.source]).items():
            found[name][run.source].append(ratio)
    return {
        name: {source: own for source, own in all_of.items() if len(own) >= FEWEST_JUDGED}
        for name, all_of in found.items()
    }


def error(own: Sequence[float]) -> float:
    return median(abs(1 / ratio - 1) for ratio in own)


def likely_range(sources: dict[str, list[float]]) -> list[float]:
    """Each source counts the same."""
    weights = [1 / len(own) for own in sources.values() for _ in own]
    ends = [(1 - LIKELY_SHARE) / 2, (1 + LIKELY_SHARE) / 2]
    found = np.quantile(np.concatenate([*sources.values()]), ends, weights=weights, method="inverted_cdf")
    return [round(float(end), 2) for end in found]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--write", action="store_true", help="replace data/inference.json in the checkout")
    options = parser.parse_args()

    warnings.simplefilter("ignore", loadmaster.LoadmasterWarning)
    runs = list(runs_in(options.folder))
    sizes = Counter(run.source for run in runs)
    with ProcessPoolExecutor() as pool:
        whole, *without = pool.map(fit, ([run for run in runs if run.source != source] for source in ("", *sizes)))
    seen, unseen = by_source(runs, dict.fromkeys(sizes, whole)), by_source(runs, dict(zip(sizes, without, strict=True)))
    print(f"| Source | Runs | {' | '.join(FIGURES.values())} |\n|---|" + "--:|" * 4)
    for source, size in sizes.items():
        cells = [
            " / ".join(f"{error(one[name][source]):.0%}" for one in (seen, unseen) if source in one[name])
            for name in FIGURES
        ]
        print(f"| {source} | {size} | {' | '.join(cells)} |")
    cells = [" / ".join(f"{mean(map(error, one[name].values())):.1%}" for one in (seen, unseen)) for name in FIGURES]
    print(f"| Mean | {len(runs):,} | {' | '.join(cells)} |")
    ranges = {name: likely_range(unseen[name]) for name in FIGURES}
    print(whole, ranges)
    if options.write:
        old = read_builtin("inference.json")
        constants = {name: one | {"value": whole[name]} for name, one in old["constants"].items()}
        new = old | {"likely_ranges": ranges, "constants": constants}
        write_json(Path(loadmaster.__file__).with_name("data") / "inference.json", new)


if __name__ == "__main__":
    main()
