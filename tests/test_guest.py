"""loadmaster inside someone else's process: light, quiet, and safe with threads, forks, signals and odd values."""

import math
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import loadmaster as lm

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX processes")
# Highly composite in every size, so that the grid is as large as grids get.
HUGE = "'glm-4.5-air', '92160xH100', seq_len=92160, global_batch=737280"


def run(code):
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(code)], capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.strip()


def test_importing_loads_nothing_heavy_and_prints_nothing():
    heavy = {"argparse", "huggingface_hub", "ruamel", "socket", "torch"}
    assert run(f"import sys, loadmaster; print({heavy} & set(sys.modules))") == "set()"


def test_threads_get_the_same_plan():
    with ThreadPoolExecutor(8) as pool:
        plans = list(
            pool.map(lambda _: lm.plan_training("qwen3-32b", "48xH100", seq_len=4096, global_batch=96), range(8))
        )
    assert all(plan == plans[0] for plan in plans)


@posix_only
def test_a_fork_can_plan_after_its_parent_has():
    code = """
        import os, warnings, loadmaster as lm
        warnings.simplefilter("ignore", DeprecationWarning)
        plan = lambda: lm.plan_training("gpt2", "8xA100", seq_len=1024, global_batch=64)
        first = plan()
        if not os.fork():
            os._exit(0 if plan() == first else 1)
        print(os.wait()[1])
    """
    assert run(code) == "0"


@posix_only
def test_ctrl_c_stops_a_search_from_inside_the_core():
    code = f"""
        import os, signal, threading, traceback, loadmaster as lm
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            lm.plan_training({HUGE}, framework="torchtitan", top=1000)
        except KeyboardInterrupt as stop:
            print("_core.plan_training" in traceback.extract_tb(stop.__traceback__)[-1].line)
    """
    assert run(code) == "True"


@posix_only
def test_the_largest_searches_need_little_memory():
    code = f"""
        import resource, sys, loadmaster as lm
        peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        before = peak()
        lm.plan_training({HUGE})
        lm.plan_training("deepseek-v3", "100000xH100", seq_len=4000, global_batch=100000, framework="torchtitan")
        print(peak() - before)
    """
    assert int(run(code)) < 100e6


BATCH_PLANS = """
import numpy as np, loadmaster as lm

def batch_plans():
    lengths = np.random.default_rng(0).integers(1, 500, 3000)
    sampler = lm.PackedBatchSampler(lengths, 512, num_replicas=4, rank=1)
    batch = lm.PackedCollator(return_tensors="np")([{"input_ids": [1] * lengths[i]} for i in next(iter(sampler))])
    return (
        lm.pack(np.tile(lengths, 400), 512),
        lm.pack(lengths[:100], 512, effort="thorough"),
        lm.balance(lengths**2, 64),
        lm.split_work(100, [1, 2.5]),
        lm.BatchPlanner(8, 4096, cost_model="gpt2").plan(lengths[:500]),
        lm.micro_batches(lengths[:100], 2048),
        sampler.plan,
        sampler.state_dict(),
        batch["position_ids"].tolist(),
    )
"""


def after_batch_plans(code):
    return run(BATCH_PLANS + textwrap.dedent(code))


def test_batch_planning_does_not_even_look_for_a_heavy_package():
    code = """
        import sys
        sought = set(sys.modules)
        class Finder:
            def find_spec(name, *_):
                sought.add(name)
        sys.meta_path.insert(0, Finder)
        batch_plans()
        print(sought & {"accelerate", "datasets", "pyarrow", "torch", "transformers"})
    """
    assert after_batch_plans(code) == "set()"


def test_threads_get_the_same_batch_plans():
    code = """
        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor(8) as pool:
            print(list(pool.map(lambda _: batch_plans(), range(8))).count(batch_plans()))
    """
    assert after_batch_plans(code) == "8"


FORK = """
import os, signal, warnings
warnings.simplefilter("ignore", DeprecationWarning)
first = {plans}()
if not os.fork():
    signal.alarm(200)  # A child that hangs must not outlive the test.
    os._exit(0 if {plans}() == first else 1)
print(os.wait()[1])
"""


@posix_only
def test_a_fork_can_plan_batches_after_its_parent_has():
    assert after_batch_plans(FORK.format(plans="batch_plans")) == "0"


@posix_only
def test_ctrl_c_stops_a_thorough_packing_from_inside_the_core():
    code = """
        import os, signal, threading, time, traceback, numpy as np, loadmaster as lm
        lengths, sent = np.random.default_rng(0).integers(20_000, 50_000, 3000), []
        def interrupt():
            sent.append(time.process_time())
            os.kill(os.getpid(), signal.SIGINT)
        threading.Timer(0.2, interrupt).start()
        try:
            lm.pack(lengths, 100_000, effort="thorough")
        except KeyboardInterrupt as stop:
            # A search that ran to its end would raise on the same line, but only after seconds of work.
            is_prompt = time.process_time() - sent[0] < 0.5
            print("_core.pack" in traceback.extract_tb(stop.__traceback__)[-1].line, is_prompt)
    """
    assert run(code) == "True True"


SERVING_PLANS = """
import loadmaster as lm

def serving_plans():
    plan = lm.plan_serving("podcast", "12xA100+4xH100")
    many = lm.evaluate_serving_many("podcast", plan.allocation, [[one.replicas for one in plan.allocation]] * 100)
    return plan, plan.scale(5), lm.serving_frontier("chat", "8xA100", points=3), many["cost"].tolist()
"""


def test_threads_get_the_same_serving_plans():
    code = """
        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor(4) as pool:
            print(list(pool.map(lambda _: serving_plans(), range(4))).count(serving_plans()))
    """
    assert run(SERVING_PLANS + textwrap.dedent(code)) == "4"


@posix_only
def test_a_fork_can_plan_serving_after_its_parent_has():
    assert run(SERVING_PLANS + FORK.format(plans="serving_plans")) == "0"


@posix_only
@pytest.mark.parametrize("search", ["plan_serving", "serving_frontier"])
def test_ctrl_c_stops_a_serving_search_from_inside_the_core(search):
    code = f"""
        import os, signal, threading, time, traceback, loadmaster as lm
        podcast, sent = lm.Workflow.load("podcast"), []
        def interrupt():
            sent.append(time.process_time())
            os.kill(os.getpid(), signal.SIGINT)
        threading.Timer(0.3, interrupt).start()
        try:
            lm.{search}(podcast, "1024xA100+1024xH100", effort="thorough")
        except KeyboardInterrupt as stop:
            is_prompt = time.process_time() - sent[0] < 0.5
            print("_core.{search}" in traceback.extract_tb(stop.__traceback__)[-1].line, is_prompt)
    """
    assert run(code) == "True True"


odd = st.sampled_from([0, -1, 1.5, 2**63, 10**400, math.nan, math.inf, "", "x", b"8", True, [], [[]], {}, object()])
sizes = st.sampled_from([1, 2, 3, 8, 64, 512, 4096, 2**20, 2**26])
fields = st.sampled_from([*lm.Layout.__struct_fields__, "tokens", "goodput", "overlap", "precision", "image_patches"])


@pytest.mark.filterwarnings("ignore::loadmaster.LoadmasterWarning")
@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(
    model=st.sampled_from(["gpt2", "gemma-3-4b", "gpt-oss-20b"]),
    cluster=st.sampled_from(["1xV100", "6xMI300X", "64xGB200", "1000000xL4"]),
    framework=st.sampled_from(["megatron", "torchtitan", "nanotron", "transformers"]),
    batch=st.tuples(sizes, sizes) | st.tuples(sizes | odd, sizes | odd),
    options=st.dictionaries(fields, sizes | odd | st.lists(sizes, max_size=3), max_size=2),
    search=st.booleans(),
)
def test_any_values_give_finite_figures_or_one_line(model, cluster, framework, batch, options, search):
    job = {"seq_len": batch[0], "global_batch": batch[1], "framework": framework}
    layout = {name: value for name, value in options.items() if name in lm.Layout.__struct_fields__}
    others = {name: value for name, value in options.items() if name not in layout}
    message = None
    try:
        if search:
            result = lm.plan_training(model, cluster, **job, **options).best
        else:
            result = lm.estimate_training(model, cluster, lm.Layout(**layout), **job, **others)
    except lm.LoadmasterError as error:
        message = str(error)
    if message is None:
        assert 0 < result.step_s < math.inf
        assert 0 < result.mfu < 1
        assert "nan" not in str(result)
    else:
        assert len(message.splitlines()) == 1
