"""Turns the results of pytest-benchmark into the manual's tables of performance, and prints them.

Each file is named for its part, and replaces what stands between that part's two marks on the page.
"""

import argparse
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import loadmaster
from loadmaster.files.writing import write_whole
from loadmaster.units import format_duration

OURS = "loadmaster"


def rows(benchmarks: list[dict[str, Any]]) -> Iterator[list[str]]:
    cases: dict[str, list[dict[str, Any]]] = {}
    for one in benchmarks:
        cases.setdefault(one["group"], []).append(one)
    for name, runs in cases.items():
        ours, *others = sorted(runs, key=lambda one: one["extra_info"]["runner"] != OURS)
        ours_s = ours["stats"]["min"]
        for one in (ours, *others):
            least_s, info = one["stats"]["min"], one["extra_info"]
            ratio = "" if one is ours else f"{float(f'{least_s / ours_s:.3g}'):,g}"
            yield [
                name * (one is ours),
                info["runner"],
                format_duration(least_s),
                ratio,
                "; ".join(info.get("notes", [])),
            ]


def table(results: dict[str, Any]) -> str:
    machine = results["machine_info"]
    lines = ["| Case | Run by | Time | Over ours | Result |", "|---|---|--:|--:|---|"]
    lines += (f"| {' | '.join(cells)} |" for cells in rows(results["benchmarks"]))
    hardware = f"{machine['cpu'].get('brand_raw', machine['machine'])}, {machine['cpu']['count']} cores"
    software = f"{machine['system']}, Python {machine['python_version']}, loadmaster {loadmaster.__version__}"
    stand_ins = "" if machine["real_data"] else " The published data was absent, so any lengths are log-normal."
    return "\n".join([*lines, "", f"{hardware}; {software}.{stand_ins}"])


def with_table(page: str, part: str, text: str) -> str:
    marks = re.search(rf"<!-- {part}: written by make bench -->\n(.*?)<!-- end -->", page, re.DOTALL)
    if not marks:
        raise SystemExit(f"the page has no marks for {part}")
    return f"{page[: marks.start(1)]}{text}\n{page[marks.end(1) :]}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="+")
    parser.add_argument("--page", type=Path, help="rewrite the tables of this page")
    options = parser.parse_args()
    for path in options.results:
        text = table(json.loads(path.read_text(encoding="utf-8")))
        print(f"{text}\n")
        if options.page:
            write_whole(options.page, with_table(options.page.read_text(encoding="utf-8"), path.stem, text).encode())


if __name__ == "__main__":
    main()
