import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import loadmaster as lm

# The ranks meet through a file and talk on the loopback interface, so no port is open to other machines.
ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "MASTER_ADDR": "127.0.0.1",
    "WORLD_SIZE": "2",
    "LOCAL_WORLD_SIZE": "2",
    "OMP_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "HF_HUB_OFFLINE": "1",
}
CALL = f"""
import json, pathlib, runpy, sys, torch.distributed as dist
sys.path.append({str(Path(__file__).parents[1] / "support")!r})
file, name, arguments, result, init_method = sys.argv[1:]
dist.init_process_group("gloo", init_method=init_method)
pathlib.Path(result).write_text(json.dumps(runpy.run_path(file)[name](*json.loads(arguments))))
dist.barrier()
dist.destroy_process_group()
"""


class TwoRanks:
    """Runs two PyTorch processes."""

    def __init__(self, folders):
        self._folders = folders

    def launch(self, arguments, status=0):
        """Runs `python *arguments(rank, init_method)` on each rank, and returns what they print."""
        folder = self._folders.mktemp("ranks")
        ranks = []
        try:
            for rank in range(2):
                command = [sys.executable, *arguments(rank, f"file://{folder}/store?rank={rank}&world_size=2")]
                environment = os.environ | ENVIRONMENT | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
                with (folder / f"{rank}.out").open("w") as out, (folder / f"{rank}.err").open("w") as err:
                    ranks.append(
                        subprocess.Popen(command, env=environment, stdout=out, stderr=err, start_new_session=True)
                    )
            statuses = [process.wait(timeout=600) for process in ranks]
        finally:
            for process in ranks:  # With its loader's workers, which outlive a killed rank.
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        assert statuses == [status] * 2, "\n".join((folder / f"{rank}.err").read_text() for rank in range(2))
        return [(folder / f"{rank}.out").read_text() for rank in range(2)]

    def call(self, function, *arguments, status=0):
        """Calls a test module's function on each rank, and returns the results. Values travel as JSON."""
        results = [self._folders.mktemp("result") / "result.json" for _ in range(2)]
        where = (function.__code__.co_filename, function.__name__, json.dumps(arguments, default=str))
        self.launch(lambda rank, init_method: ["-c", CALL, *where, results[rank], init_method], status)
        return [json.loads(result.read_text()) for result in results if result.exists()]


@pytest.fixture(scope="session")
def two_ranks(tmp_path_factory):
    return TwoRanks(tmp_path_factory)


# vLLM and SGLang probe outside addresses. A new network namespace has nothing but loopback.
APART = ["unshare", "--map-root-user", "--net", "sh", "-euc", 'ip link set lo up; exec "$@"', "-"]
NO_TELEMETRY = dict.fromkeys(("VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "HF_HUB_DISABLE_TELEMETRY"), "1")
CALL_APART = """
import json, pathlib, runpy, socket, sys
assert [name for _, name in socket.if_nameindex()] == ["lo"]
file, name, arguments, result = sys.argv[1:]
pathlib.Path(result).write_text(json.dumps(runpy.run_path(file)[name](*json.loads(arguments))))
"""


@pytest.fixture(scope="session")
def offline(tmp_path_factory):
    """`offline(validator, function, *arguments)` calls a test module's function in a process with no network.

    The validator's folder is on that process's path. Values travel as JSON.
    """
    if not shutil.which("unshare") or subprocess.run([*APART, "true"], capture_output=True).returncode:
        pytest.skip("needs `ip`, and the right to `unshare --net`")

    def call(validator, function, *arguments):
        packages = Path(os.environ["LOADMASTER_VALIDATORS"]).expanduser() / validator
        assert packages.is_dir(), "`make test-all` installs the validators"
        folder, tests = tmp_path_factory.mktemp(validator), Path(__file__).parents[1]
        path = os.pathsep.join(map(str, [packages, Path(lm.__file__).parents[1], tests / "support"]))
        environment = os.environ | NO_TELEMETRY | {"PYTHONPATH": path, "HOME": str(folder)}
        environment |= {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
        where = (function.__code__.co_filename, function.__name__, json.dumps(arguments, default=str))
        command = [*APART, sys.executable, "-c", CALL_APART, *where, folder / "result.json"]
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stderr
        return json.loads((folder / "result.json").read_text())

    return call
