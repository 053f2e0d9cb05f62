"""The tool that writes the manual's tables of ratios."""

import json
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_it_rewrites_one_part_with_ratios_to_ours(tmp_path):
    def timed(runner, least_s, *notes):
        return {"group": "a case", "stats": {"min": least_s}, "extra_info": {"runner": runner, "notes": notes}}

    machine = {"cpu": {"count": 2}, "machine": "arm64", "system": "Linux", "python_version": "3.12", "real_data": True}
    results = {"machine_info": machine, "benchmarks": [timed("peer 1.0", 2.5), timed("loadmaster", 0.002, "a", "b")]}
    (tmp_path / "one.json").write_text(json.dumps(results))
    page, part = tmp_path / "page.md", "<!-- {}: written by make bench -->\nold\n<!-- end -->\n"
    page.write_text(part.format("one") + part.format("two"))
    subprocess.run([sys.executable, ROOT / "tools/bench_tables.py", tmp_path / "one.json", "--page", page], check=True)
    first, second = page.read_text().split("<!-- two")
    assert "| a case | loadmaster | 2 ms |  | a; b |\n|  | peer 1.0 | 2.5 s | 1,250 |  |" in first
    assert ("arm64, 2 cores; Linux, Python 3.12" in first, "old" in first, "old" in second) == (True, False, True)


def test_the_page_has_a_table_for_every_part():
    paths = (ROOT / "docs/performance.md", *ROOT.glob("docs/performance/*.md"))
    pages = "".join(path.read_text("utf-8") for path in paths)
    marked = re.findall(r"<!-- (\w+): written by make bench -->\n\| Case", pages)
    assert sorted(marked) == sorted({file.parent.name for file in ROOT.glob("benches/*/test_*.py")})
