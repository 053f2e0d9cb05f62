"""The variables that Slurm sets for a script, as far as its `#SBATCH` lines decide them."""

import re

_SHORT = {"-N": "--nodes", "-n": "--ntasks", "-G": "--gpus", "-c": "--cpus-per-task"}
_OPTION = re.compile(r"(?<!\S)(--[a-z-]+(?=[= ])|-[NnGc])[= ]*[\"']?([\w:,.-]+)")
_COUNT = re.compile(r"(?:[\w.-]+:)*([0-9]{1,7})")


def slurm_variables(text: str) -> dict[str, str]:
    """By the output variables in the manual of `sbatch`."""
    lines = re.findall(r"^#SBATCH([^#\n]*)", text, re.MULTILINE)
    options = {_SHORT.get(name, name): value for line in lines for name, value in _OPTION.findall(line)}
    options["--gres"] = next((each for each in options.get("--gres", "").split(",") if each.startswith("gpu:")), "")

    def count(name: str) -> int:
        match = _COUNT.fullmatch(options.get(name, ""))
        return int(match[1]) if match else 0

    nodes, tasks_a_node = count("--nodes"), count("--ntasks-per-node") or count("--tasks-per-node")
    tasks = count("--ntasks") or nodes * tasks_a_node
    gpus = count("--gpus") or tasks * count("--gpus-per-task")
    found = {
        "SLURM_NNODES": nodes,
        "SLURM_JOB_NUM_NODES": nodes,
        "SLURM_NTASKS": tasks,
        "SLURM_NPROCS": tasks,
        "SLURM_NTASKS_PER_NODE": tasks_a_node,
        "SLURM_CPUS_PER_TASK": count("--cpus-per-task"),
        "SLURM_GPUS": count("--gpus"),
        "SLURM_GPUS_PER_NODE": count("--gpus-per-node"),
        "SLURM_GPUS_PER_TASK": count("--gpus-per-task"),
        "SLURM_GPUS_ON_NODE": count("--gpus-per-node") or count("--gres") or (nodes and gpus // nodes),
    }
    return {name: str(value) for name, value in found.items() if value}
