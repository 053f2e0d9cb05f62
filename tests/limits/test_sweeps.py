"""Past each limit of a sweep, the refusal names it, under a cap on memory."""

from processes import assert_refused, linux_only

pytestmark = linux_only

SETUP = """
import itertools

def batches(points=None, **grid):
    return lm.sweep({"planner": "batches", "fixed": {"lengths": [1]}, "grid": grid, "points": points})

def serving(grid):
    return lm.sweep({"planner": "serving", "fixed": {"workflow": "chat", "fleet": "8xA100"}, "grid": grid})

fractions = {"from": 1, "to": 1.99999, "step": 0.00001}
"""
CASES = {
    "batches(capacity=range(1, 2**40))": "a sweep may have 1,000,000,000",
    "serving({f'settings.n{number}': fractions for number in range(64)})": "a sweep may have 1,000,000,000",
    "batches(capacity=itertools.count(1))": "at most 100,000 items",
    "batches(capacity=np.broadcast_to(1, 2**40))": "at most 100,000 items",
    "batches(capacity={'from': 0, 'to': 1, 'step': 1e-300})": "a range of fractions may have 100,000",
    "batches(capacity={'from': 1e-300, 'to': 1e18, 'times': 1.01})": "a range that multiplies may have 1,000",
    "serving({f'settings.n{number}': [1] for number in range(10**5)})": "at most 64 keys",
    "serving({'settings.duration_s': range(1, 10**9)})": "at most 10,000 different values of settings.duration_s",
    "serving({'settings.a': range(101), 'settings.b': range(100)})": "at most 10,000 different values",
    "batches('long.csv')": "at most 100,000 rows",
    "batches('wide.csv')": "at most 64 keys",
    "batches('sparse.csv')": "larger than 64 MiB",
    "lm.sweep('sparse.yaml')": "larger than",
    "lm.sweep({'planner': 'batches', 'grid': {'lengths': [[1]], 'capacity': [1]}}, workers=10**6)": "at most 65,536",
    "lm.Sweep.load('wide.csv')": "a sweep's table may have 256",
    "lm.Sweep.load('one_line.csv')": "a line longer than 1,048,576 bytes",
    "lm.Sweep.load('sparse.csv')": "binary",
    "lm.Sweep.load('sparse.json')": "larger than 64 MiB",
}


def test_each_refusal_names_its_limit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "long.csv").write_text("capacity\n" + "8\n" * 10**6)
    (tmp_path / "wide.csv").write_text(",".join(["capacity", *(f"c{number}" for number in range(10**4))]) + "\n8\n")
    (tmp_path / "one_line.csv").write_text("status," * 10**6)
    for name in ("sparse.csv", "sparse.yaml", "sparse.json"):
        with (tmp_path / name).open("wb") as file:
            file.truncate(2**34)
    assert_refused(CASES, setup=SETUP)
