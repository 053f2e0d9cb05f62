"""Tells which framework a user's file is for, and hands it to that framework's reader."""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from loadmaster.errors import InputError
from loadmaster.files import file_label
from loadmaster.models import Model
from loadmaster.training.frameworks.files import read_run_file
from loadmaster.training.frameworks.framework import Framework
from loadmaster.training.frameworks.launch import Edits, Launch, StatedRun
from loadmaster.training.frameworks.megatron import changes as megatron_changes
from loadmaster.training.frameworks.megatron import parse as megatron
from loadmaster.training.frameworks.mindformers import changes as mindformers_changes
from loadmaster.training.frameworks.mindformers import parse as mindformers

# The first that is found decides. A MindFormers file may hold flags, but no Megatron script holds these keys.
_SIGNS = {
    "mindformers": r"""(^|[{,])[^\S\n]*["']?(parallel|runner|recompute|base)_config["']?[^\S\n]*:""",
    "megatron": r"[-\u2013\u2014](micro.batch.size|\w+.model.parallel.size|num.layers)\b|^[^\S\n]*(source|\.) ",
}


def read_run(
    path: Path,
    *,
    model: Model | None = None,
    framework: Framework | None = None,
    replaced: Collection[str] = (),
    arguments: Sequence[str] | None = None,
    variables: Mapping[str, str] = {},
) -> StatedRun:
    """`model` and `framework`, which picks a version, take the place of what the file says.

    `replaced` names those of `seq_len` and `global_batch` that the caller has, and that the file need not resolve.
    `arguments` and `variables` are what a script is started with.
    """
    content, label = read_run_file(path), file_label(path)
    name = _framework_of(content, label) if isinstance(content, str) else "megatron"
    if framework and framework.name != name:
        raise InputError(
            f"{label} is for {name}, but framework is {framework}: leave it out, or give a version of {name}"
        )
    if (arguments is not None or variables) and not (name == "megatron" and isinstance(content, str)):
        raise InputError(f"{label} is no shell script, so it takes no arguments or variables: leave them out")
    if name == "mindformers" and isinstance(content, str):
        return mindformers.stated_run(content, path, model=model)
    version = framework.version if framework else None
    return megatron.stated_run(
        content, path, model=model, version=version, replaced=replaced, arguments=arguments, variables=variables
    )


def needed_edits(run: StatedRun, launch: Launch) -> Edits:
    """What must change in the file for it to run as `launch`. Raises InputError if that has no export."""
    needed = megatron_changes.needed if run.framework.name == "megatron" else mindformers_changes.needed
    return needed(run, launch)


def _framework_of(text: str, label: str) -> str:
    for name, sign in _SIGNS.items():
        if re.search(sign, text, re.MULTILINE):
            return name
    raise InputError(
        f"{label} is no Megatron script or log, and no MindFormers YAML, which are the runs that can be read: it has "
        "no --micro-batch-size, no whole dump of Megatron's arguments and no parallel_config"
    )
