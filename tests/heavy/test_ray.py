"""Sweeps on a real Ray cluster of a head and two worker nodes, in a network namespace with nothing but loopback."""

import contextlib
import json
import os
import secrets
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import manual
import pytest

import loadmaster as lm

SPEC = {
    "planner": "training",
    "fixed": {"model": "model.json", "tokens": "1T", "price": 2},
    "grid": {
        "cluster": ["1xA100", "64xA100", "64xH100", "256xH100", "8xNoSuchGpu"],
        "seq_len": [4096, 8192],
        "global_batch": {"from": 128, "to": 5120, "step": 128},
    },
}
QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_memory_monitor_refresh_ms": "0"}
SMALL_HEAD = (
    "--node-ip-address 127.0.0.1 --include-dashboard false --disable-usage-stats "
    "--num-cpus 1 --object-store-memory 100000000"
)
# The namespace's first process checks where it is, and stays to reap what Ray leaves behind.
FIRST = """
[ $$ = 1 ]
python -c 'import socket; assert [name for _, name in socket.if_nameindex()] == ["lo"]'
"$@"
exit
"""


def ip(*arguments):
    return subprocess.run(["ip", *arguments], capture_output=True, text=True, check=True).stdout


@contextlib.contextmanager
def namespace():
    """Whatever is in it at the end was started from here, and is killed."""
    name = f"loadmaster-{os.getpid()}"
    try:
        ip("netns", "add", name)
    except (OSError, subprocess.CalledProcessError) as error:
        pytest.skip(f"needs a network namespace, and `ip netns add` failed: {getattr(error, 'stderr', error)}")
    try:
        ip("-n", name, "link", "set", "lo", "up")
        yield name
    finally:
        while pids := ip("netns", "pids", name).split():
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(int(pid), signal.SIGKILL)
            time.sleep(0.1)
        ip("netns", "delete", name)


def run_apart(folder, *command, **variables):
    """With no network, and with no other processes in sight, since `ray stop` ends processes by their names."""
    python = os.environ.get("LOADMASTER_RAY_PYTHON")
    if not python:
        pytest.skip("needs LOADMASTER_RAY_PYTHON, the interpreter of an environment with Ray")
    programs = Path(python).expanduser().absolute().parent
    # The path of a socket must be short, which pytest's are not.
    with tempfile.TemporaryDirectory(prefix="ray") as short, namespace() as name, (folder / "log").open("w") as log:
        environment = {key: value for key, value in os.environ.items() if not key.startswith("RAY_")}
        environment |= QUIET | {"PYTHONPATH": str(Path(lm.__file__).parents[1]), "RAY_TMPDIR": short, "HOME": short}
        environment |= variables | {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"}
        apart = ["ip", "netns", "exec", name, "unshare", "--pid", "--mount-proc", "--kill-child", "bash", "-euc", FIRST]
        done = subprocess.run([*apart, "-", *command], cwd=folder, env=environment, stdout=log, stderr=log, timeout=900)
    assert done.returncode == 0, (folder / "log").read_text()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ray")
    driver = folder / "driver"
    driver.mkdir()
    (driver / "spec.json").write_text(json.dumps(SPEC))
    (driver / "model.json").write_text(json.dumps(lm.Model.load("llama-3.1-70b").to_dict()))
    script = shutil.copy(Path(__file__).with_name("ray_cluster.py"), folder)
    run_apart(folder, "python", script, RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    local = lm.sweep(driver / "spec.json", output=driver / "local.csv")
    return SimpleNamespace(folder=driver, local=local, report=json.loads((folder / "report.json").read_text()))


def test_the_commands_of_the_manual_start_a_cluster_sweep_on_it_and_stop_it(tmp_path):
    (block,) = manual.left_to(__file__, "docs/sweeps.md")
    lines = block.replace("head.example", "127.0.0.1").replace("--head", f"--head {SMALL_HEAD}").splitlines()
    # Ray refuses this one line while clusters of several machines are off. The other tests have worker nodes.
    (joining,) = [line for line in lines if line.startswith("ray start --address")]
    script = ['loadmaster() { python -m loadmaster "$@"; }', *(line for line in lines if line != joining)]
    shutil.copytree(manual.ROOT / "examples", tmp_path / "examples")
    run_apart(tmp_path, "bash", "-euc", "\n".join(script))
    assert lm.Sweep.load(tmp_path / "results.csv") == lm.sweep(tmp_path / "examples/sweep.yaml")
    assert "Stopped all" in (tmp_path / "log").read_text()


def test_the_table_equals_the_local_one(cluster):
    whole = cluster.report["whole"]
    assert whole["status"] == 0, whole["errors"]
    assert whole["busy"] == ["first", "second"]
    assert all(cluster.local.counts.values())
    assert (cluster.folder / "whole.csv").read_bytes() == (cluster.folder / "local.csv").read_bytes()


def test_it_still_does_when_a_node_is_killed_in_the_middle_of_a_chunk(cluster):
    wounded = cluster.report["wounded"]
    assert wounded["was_running"]
    assert wounded["status"] == 0, wounded["errors"]
    assert (cluster.folder / "wounded.csv").read_bytes() == (cluster.folder / "local.csv").read_bytes()


def test_with_no_cluster_it_says_how_to_start_one(cluster):
    assert cluster.report["no cluster"]["status"] == 2
    assert "ray start --head" in cluster.report["no cluster"]["errors"]
    assert not list(cluster.folder.glob("none.*"))
