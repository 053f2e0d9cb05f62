"""loadmaster inside someone else's process: light, quiet, and safe with threads, forks and signals."""

import itertools
import os
import struct
import subprocess
import sys
from pathlib import Path

import jobs
import pytest
from processes import HEARING_CTRL_C, posix_only, run

IMPORT_JOBS = f"import sys; sys.path.insert(0, {str(Path(jobs.__file__).parent)!r}); import jobs"
# Highly composite in every size, so that the grid is as large as grids get.
HUGE = "'glm-4.5-air', '92160xH100', seq_len=92160, global_batch=737280"
# A child that hangs must not outlive the test.
FORK = """
    import os, signal, warnings
    warnings.simplefilter("ignore", DeprecationWarning)
    if not os.fork():
        signal.alarm(200)
        print(jobs.digest(), flush=True)
        os._exit(0)
    os.wait()
"""


@pytest.fixture(scope="module")
def digest():
    return jobs.digest()


def test_importing_loads_no_planner_and_prints_nothing():
    heavy = {"argparse", "loadmaster.models", "numpy", "socket"}
    assert run(f"import sys, loadmaster; print({heavy} & set(sys.modules))") == "set()"


def test_training_loads_no_other_planner_and_no_numpy():
    code = """
        import contextlib, io, sys
        from loadmaster.cli import main
        with contextlib.redirect_stdout(io.StringIO()):
            status = main("train gpt2 --cluster 1xH100 --seq-len 512 --global-batch 8".split())
        others = {f"loadmaster.{part}" for part in ("batches", "inference", "serving", "placement", "sweeps")}
        print(status, {"numpy", *others} & set(sys.modules))
    """
    assert run(code) == "0 set()"


def test_planning_does_not_even_look_for_a_heavy_package():
    heavy = {"accelerate", "argparse", "datasets", "huggingface_hub", "psutil", "pyarrow", "pynvml", "ray", "torch"}
    watching = """
        import sys
        sought = set()
        class Finder:
            def find_spec(name, *_):
                sought.add(name)
        sys.meta_path.insert(0, Finder)
    """
    code = f"from loadmaster import *; jobs.digest(); print(sought & {heavy | {'socket', 'transformers'}})"
    assert run(watching, IMPORT_JOBS, code) == "set()"


def test_eight_threads_that_start_at_once_get_the_same_plans(digest):
    code = """
        from concurrent.futures import ThreadPoolExecutor
        sys.setswitchinterval(1e-5)
        with ThreadPoolExecutor(8) as pool:
            print(*set(pool.map(lambda thread: jobs.digest(first=thread % len(jobs.JOBS)), range(8))))
    """
    assert run(IMPORT_JOBS, code) == digest


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs a way to keep to one core")
def test_one_core_gives_the_same_plans(digest):
    code = "import os; os.sched_setaffinity(0, {min(os.sched_getaffinity(0))}); print(jobs.digest())"
    assert run(IMPORT_JOBS, code) == digest


@posix_only
@pytest.mark.parametrize(
    ("search", "sign"),
    [
        ("serving_frontier('podcast', effort='thorough')", b"/25 ["),
        (f"plan_training({HUGE}, top=1000)", b"Searching: 00:0"),
    ],
    ids=["counted", "timed"],
)
def test_long_work_shows_progress_on_a_terminal(search, sign):
    import fcntl
    import termios

    ours, theirs = os.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    with subprocess.Popen([sys.executable, "-c", f"from loadmaster import *; {search}"], stderr=theirs) as process:
        os.close(theirs)
        try:
            assert any(sign in shown for shown in itertools.accumulate(iter(lambda: os.read(ours, 1024), b"")))
        finally:
            process.kill()
            os.close(ours)


def test_a_sweep_is_the_same_on_one_thread_and_on_many():
    assert jobs.sweep(workers=1) == jobs.sweep(workers=16)


@posix_only
def test_a_fork_can_plan_after_its_parent_has(digest):
    assert run(IMPORT_JOBS, "jobs.digest()", FORK) == digest


@posix_only
@pytest.mark.parametrize(
    "search",
    [
        f"plan_training({HUGE}, top=1000)",
        "pack(lengths, 100_000, effort='thorough')",
        "plan_inference('qwen3-30b-a3b', 'GB200', input_tokens=lengths // 9, output_tokens=99, request_rate=9999, "
        "limits={'ttft_p99_s': 9}, max_batch_tokens=range(1024, 1824), disaggregate=True, top=1000)",
        "plan_serving(podcast, '1024xA100+1024xH100', effort='thorough')",
        "serving_frontier(podcast, '1024xA100+1024xH100', effort='thorough')",
    ],
    ids=lambda search: search.partition("(")[0],
)
def test_ctrl_c_stops_a_search_from_inside_the_core(search):
    code = f"""
        import os, signal, sys, threading, time, traceback, numpy as np
        from loadmaster import *
        lengths, podcast = np.random.default_rng(0).integers(20_000, 50_000, 3000), Workflow.load("podcast")
        main, sent, places = threading.get_ident(), [], []
        def interrupt():
            while len(places) < 5 or len(set(places[-5:])) > 1:  # Python stands still once it is in the core.
                time.sleep(0.02)
                frame = sys._current_frames()[main]
                places.append((frame, frame.f_lasti))
            sent.append(time.process_time())
            os.kill(os.getpid(), signal.SIGINT)
        threading.Thread(target=interrupt, daemon=True).start()
        try:
            {search}
        except KeyboardInterrupt as stop:
            # A search that ran to its end would raise on the same line, but only after seconds of work.
            is_prompt = time.process_time() - sent[0] < 0.5
            print([*traceback.walk_tb(stop.__traceback__)][-1][0] is places[-1][0], is_prompt)
    """
    assert run(HEARING_CTRL_C, code) == "True True"


@posix_only
def test_the_largest_searches_need_little_memory():
    code = f"""
        import resource, sys
        from loadmaster import plan_training
        peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        before = peak()
        plan_training({HUGE})
        plan_training("deepseek-v3", "100000xH100", seq_len=4000, global_batch=100000, framework="torchtitan")
        print(peak() - before)
    """
    assert int(run(code)) < 100e6
