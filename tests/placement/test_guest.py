"""The placement planner inside someone else's process: light, quiet, and safe with threads and forks."""

import subprocess
import sys
import textwrap

import pytest

PLANS = """
import sys, loadmaster as lm

def plans():
    machine = {"ram": "16GB", "gpus": "2x RTX 3060"}
    placed = [lm.plan_placement(path, machine) for path in sys.argv[1:]]
    return placed, [plan.export() for plan in placed], lm.compare_quantizations("gpt-oss-20b", machine)
"""


@pytest.fixture
def run(gguf, moe):
    def printed(code):
        command = [sys.executable, "-c", PLANS + textwrap.dedent(code), gguf, moe]
        done = subprocess.run(command, capture_output=True, text=True, timeout=300)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout.strip()

    return printed


def test_planning_for_a_described_machine_loads_nothing_heavy_and_prints_nothing(run):
    heavy = {"argparse", "gguf", "huggingface_hub", "psutil", "pynvml", "ruamel", "socket", "torch"}
    assert run(f"plans(); print({heavy} & set(sys.modules))") == "set()"


def test_threads_get_the_same_plans(run):
    code = """
        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor(8) as pool:
            print(list(pool.map(lambda _: plans(), range(8))).count(plans()))
    """
    assert run(code) == "8"


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX processes")
def test_a_fork_can_detect_and_plan_after_its_parent_has(run):
    code = """
        import os, signal, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        first = plans(), lm.Machine.detect().ram_bytes
        if not os.fork():
            signal.alarm(200)  # A child that hangs must not outlive the test.
            os._exit(0 if (plans(), lm.Machine.detect().ram_bytes) == first else 1)
        print(os.wait()[1])
    """
    assert run(code) == "0"
