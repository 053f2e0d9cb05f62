"""What exports are written in: POSIX shell, Python and YAML."""

import json
import os
import re
import shlex
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate, groupby
from math import gcd
from pathlib import Path
from typing import Any, NamedTuple

from loadmaster.files.writing import whole_file
from loadmaster.training.frameworks.framework import Export, Launch, Sources

WIDTH = 110
DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
HYBRIDEP_VARIABLES = ("NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN", "NVLINK_DOMAIN_SIZE", "USE_MNNVL")

_OWN_LOADER = (
    " The framework's loader keeps samples apart, and runs at the plan's speed for rows that are only packed. "
    "plan.sampler balances the ranks too."
)
_PLAIN_YAML = re.compile(r"(?!(y|n|yes|no|on|off|true|false|null)$)[a-z]\w*", re.IGNORECASE | re.ASCII)


def companion(data: str, name: str, lines: Iterable[str] | None = None) -> Path:
    """The path of a file that a trainer needs beside its data, which is written if its `lines` are given.

    Its folder is next to the data, or here if that place cannot be written.
    """
    path = Path(data) if Path(data).name not in ("", "..") else Path(data).resolve()
    folder = (path.parent if os.access(path.parent, os.W_OK) else Path()) / f"{path.name}.loadmaster"
    if lines is not None:
        with suppress(OSError):  # Writing the file then says why.
            folder.mkdir(exist_ok=True)
        with whole_file(folder / name) as file:
            file.writelines(f"{line}\n".encode() for line in lines)
    return folder / name


def known(values: Mapping[str, Any]) -> dict[str, Any]:
    """The entries that are not None."""
    return {name: value for name, value in values.items() if value is not None}


def _comments(texts: Iterable[str]) -> str:
    """No character can end them, so they may hold a user's names."""
    printable = ("".join(each if each.isprintable() else " " for each in text) for text in texts)
    wrapper = textwrap.TextWrapper(WIDTH, break_long_words=False, break_on_hyphens=False)
    return "\n".join(f"# {line}" for text in printable for line in wrapper.wrap(text))


def _heading(launch: Launch) -> Iterator[str]:
    gpus = " + ".join(f"{run.ranks} x {run.gpu}" for run in launch.mixed) or f"{launch.gpus} x {launch.gpu}"
    yield f"{launch.model.name} on {gpus} with {launch.framework}, planned by loadmaster."
    yield f"{launch.layout}; {launch.global_batch} {launch.runtime._batch_of} {launch.seq_len} tokens a step."
    if launch.mixed:
        yield f"{launch.framework.name} cannot state which type of GPU a stage has, so number the nodes in this order:"
        yield from (f"- {run}" for run in launch.mixed)


def _differences(departures: Iterable[str]) -> list[str]:
    return [f"Differs from the plan: {departure}." for departure in departures]


def script(
    launch: Launch, usage: str, departures: Sequence[str], sections: Iterable[str], run: Iterable[str], entry: str = ""
) -> Export:
    """It stops at the first error, and ends with torchrun, its `entry` and the lines of `run`, which are quoted."""
    if launch.oversize and launch.framework.packing == "own-loader":
        usage += _OWN_LOADER
    head = f"#!/bin/sh\n{_comments([*_heading(launch), usage])}\nset -eu"
    parts = [head, _comments(_differences(departures)), *sections, " \\\n    ".join([*_torchrun(launch, entry), *run])]
    return Export("\n\n".join(filter(None, parts)) + "\n", departures)


def required(name: str, meaning: str) -> str:
    """A word with the value of a variable that only the user can set. Without it the script stops and says why."""
    return f'"${{{name}:?set it to {meaning}}}"'


def needs(**meanings: str) -> str:
    """Lines that pass such variables on to the program."""
    return "\n".join(f"export {name}={required(name, meaning)}" for name, meaning in meanings.items())


def hybridep_variables(launch: Launch, ranks: int) -> str:
    """Lines that tell HybridEP how its `ranks` lie in NVLink domains, as Megatron-Bridge's recipes do."""
    domain = launch.gpu.scale_up_domain
    near, is_rack = ranks if ranks <= domain else gcd(ranks, domain), domain > launch.gpu.gpus_per_node
    values = zip(HYBRIDEP_VARIABLES, (near, domain, int(is_rack)), strict=True)
    return "\n".join(f"export {name}={value}" for name, value in values)


def write_file(name: str, text: str) -> str:
    """Lines that write `text`, unexpanded. Every node may run them in one folder, so the file is put in place whole."""
    draft = f'{shlex.quote(name)}."$(uname -n)".$$'
    return f"cat > {draft} <<'EOF'\n{text.rstrip()}\nEOF\nmv {draft} {shlex.quote(name)}"


def _torchrun(launch: Launch, entry: str) -> list[str]:
    """Ranks fill the nodes in order, as the estimate assumes."""
    node = launch.gpu.gpus_per_node
    on_nodes = [ranks for run in launch.mixed for ranks in run.node_ranks]
    on_nodes = on_nodes or [min(node, launch.gpus - first) for first in range(0, launch.gpus, node)]
    *runs, (_, last) = [(len(list(run)), ranks) for ranks, run in groupby(on_nodes)]
    ends = accumulate(count for count, _ in runs)
    tests = [f'[ "${{NODE_RANK:-0}}" -lt {end} ]; then echo {run[1]}' for end, run in zip(ends, runs, strict=True)]
    processes = f'"$(if {"; elif ".join(tests)}; else echo {last}; fi)"' if tests else last
    start = f"torchrun --nnodes {len(on_nodes)} --nproc-per-node {processes}"
    end = f'--master-port "${{MASTER_PORT:-29500}}" {entry}'.rstrip()  # PyTorch's own default.
    if len(on_nodes) == 1:
        return [f"{start} {end}"]
    rank = required("NODE_RANK", "the number of this node, from 0")
    return [start, f"--node-rank {rank}", f"--master-addr {required('MASTER_ADDR', 'the address of node 0')} {end}"]


class Code(str):
    """A Python expression, which is written as it is and not as a string."""


def call(function: str, /, **arguments: object) -> Code:
    """A call with one keyword argument on each line, unless it is short. An argument that is None is left out."""
    parts = [f"{name}={_python(value)}" for name, value in known(arguments).items()]
    line = f"{function}({', '.join(parts)})"
    return Code(line if len(line) <= 80 and "\n" not in line else _spread(f"{function}(", parts, ")"))


def block(head: str, statements: Iterable[str]) -> str:
    """The statements, one level further in than `head`."""
    return f"{head}\n" + textwrap.indent("\n".join(statements), "    ")


def _python(value: object) -> str:
    if isinstance(value, Code):
        return value
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_python(key)}: {_python(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        items = list(map(_python, value))
        return _spread("[", items, "]") if isinstance(value[0], list) else f"[{', '.join(items)}]"
    return json.dumps(value) if isinstance(value, str) else repr(value)


def _spread(opening: str, parts: list[str], closing: str) -> str:
    return block(opening, (f"{part}," for part in parts)) + f"\n{closing}"


class Noted(NamedTuple):
    """A YAML value with a comment beside it."""

    value: object
    note: str


def blank(meaning: str) -> Noted:
    """Stands for a value that only the user knows. It is text, so a number left like this stops the launch."""
    return Noted("FILL_IN", meaning)


def data_of(sources: Sources) -> object:
    """The path of the data, or a blank for it."""
    return sources.data or blank("the file of chats or text")


def yaml_file(launch: Launch, notes: Sequence[str], departures: Sequence[str], values: Mapping[str, object]) -> Export:
    """The values, under a heading."""
    comments = _comments([*_heading(launch), *notes, *_differences(departures)])
    return Export("\n".join([comments, *_yaml_lines(values, "")]) + "\n", departures)


def _yaml_lines(values: Mapping[str, object], indent: str) -> Iterator[str]:
    for key, item in values.items():
        value, note = (item.value, f"  # {item.note}") if isinstance(item, Noted) else (item, "")
        if isinstance(value, Mapping):
            yield f"{indent}{key}:{note}"
            yield from _yaml_lines(value, indent + "  ")
        elif isinstance(value, list) and value and isinstance(value[0], Mapping):
            yield f"{indent}{key}:{note}"
            yield from (f"{indent}  - " + "\n".join(_yaml_lines(entry, indent + "    ")).lstrip() for entry in value)
        else:
            yield f"{indent}{key}: {_yaml(value)}{note}"


def _yaml(value: object) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_yaml, value))}]"
    if isinstance(value, float):
        # The frameworks read YAML 1.1, in which 1e-08 is text.
        return re.sub(r"^(\d+)e", r"\1.0e", repr(value))
    return value if isinstance(value, str) and _PLAIN_YAML.fullmatch(value) else json.dumps(value)
