"""Runs inside a network namespace: starts a head and two worker nodes, sweeps on them, and notes what happened."""

import json
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil

SMALL = {"object_store_memory": 100_000_000, "node_ip_address": "127.0.0.1"}


def until(condition, what):
    deadline = time.monotonic() + 240
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(what)
        time.sleep(0.1)


def planners(node):
    """The processes of a node that are in the middle of a chunk, as Ray's titles show."""
    found = []
    for process in node.children(recursive=True):
        try:
            found += [process] * "".join(process.cmdline()[:1]).startswith("ray::_chunk")
        except psutil.NoSuchProcess:
            continue
    return found


def kill(node):
    for process in [*node.children(recursive=True), node]:
        try:
            process.kill()
        except psutil.NoSuchProcess:
            continue


def sweep(output, *flags):
    command = [sys.executable, "-m", "loadmaster", "sweep", "spec.json", "--executor", "ray", "-o", output, *flags]
    # Not the nodes' folder, so they could not read the spec's files if they tried.
    return subprocess.Popen(command, cwd="driver", stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)


def outcome(process):
    errors = process.communicate(timeout=400)[1]
    return {"status": process.returncode, "errors": errors}


def main():
    # Ray looks for cloud metadata services, whatever it is told.
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "Ray may be started only where there is no network"
    report = {"no cluster": outcome(sweep("none.csv"))}
    # `ray start --address` takes no worker node while clusters of several machines are off. This is for one machine.
    from ray.cluster_utils import Cluster

    cluster = Cluster(initialize_head=True, head_node_args=SMALL | {"num_cpus": 0, "include_dashboard": False})
    added = {name: cluster.add_node(num_cpus=1, **SMALL) for name in ("first", "second")}
    nodes = {name: psutil.Process(node.all_processes["raylet"][0].process.pid) for name, node in added.items()}

    whole, busy = sweep("whole.csv", "--address", cluster.address), set()

    def has_ended():
        busy.update(name for name, node in nodes.items() if planners(node))
        return whole.poll() is not None

    until(has_ended, "the sweep did not end")
    report["whole"] = outcome(whole) | {"busy": sorted(busy)}

    wounded = sweep("wounded.csv", "--address", cluster.address)
    until(lambda: wounded.poll() is not None or planners(nodes["second"]), "the second node got no chunk")
    was_running = wounded.poll() is None
    kill(nodes["second"])
    report["wounded"] = outcome(wounded) | {"was_running": was_running}
    Path("report.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main()
