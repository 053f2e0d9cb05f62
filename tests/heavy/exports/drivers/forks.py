"""Runs each case in processes of its own, forked after the slow imports."""

import json
import multiprocessing
import os
import sys
import traceback
from multiprocessing.connection import wait
from pathlib import Path

import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

CASES_AT_ONCE = 2
TIMEOUT_S = 300


def run_all(check):
    """Saves `check(case)` of each case in the file that the command line names."""
    running = []
    for case in json.loads(Path(sys.argv[1]).read_text()):
        ranks = range(case["world"]) if case.get("real") else [case.get("rank", 0)]
        for rank in ranks:
            process = multiprocessing.get_context("fork").Process(target=_rank, args=(check, case, rank), daemon=True)
            process.start()
            running.append(process)
        running = _wait(running, until=CASES_AT_ONCE - 1)
    _wait(running, until=0)


def _wait(running, until):
    while len(running) > until:
        assert wait([process.sentinel for process in running], TIMEOUT_S), "a rank hangs"
        running = [process for process in running if process.is_alive()]
    return running


def _rank(check, case, rank):
    world = case["world"]
    os.chdir(case["folder"])
    sys.path.insert(0, case["folder"])
    os.environ.update(case["environment"], RANK=str(rank), WORLD_SIZE=str(world))
    os.environ.update(LOCAL_RANK=str(rank % 8), LOCAL_WORLD_SIZE=str(min(world, 8)))
    if case.get("real"):
        dist.init_process_group("gloo", init_method=Path("store").absolute().as_uri(), rank=rank, world_size=world)
    else:  # One rank of a cluster of any size, whose collectives do nothing.
        dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world)
    try:
        report = check(case)
    except (Exception, SystemExit):
        report = {"error": traceback.format_exc()}
    if rank == 0 or not case.get("real"):
        Path("report.json").write_text(json.dumps(report, default=str))
