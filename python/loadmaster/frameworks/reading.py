"""Tells which framework a user's file is for, and hands it to that framework's reader."""

import os
import re
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from loadmaster.frameworks.framework import Framework
from loadmaster.frameworks.launch import StatedRun
from loadmaster.frameworks.megatron import reading as megatron
from loadmaster.frameworks.megatron.files import read_file
from loadmaster.inputs.model import Model
from loadmaster.inputs.reading import file_label
from loadmaster.records.errors import InputError
from loadmaster.records.units import shown

# The first that is found decides. A MindFormers script may hold flags, but no Megatron script holds these keys.
_SIGNS = {
    "mindformers": r"""^[ \t]*["']?(parallel_config|runner_config|recompute_config|base_config)["']?[ \t]*:""",
    "megatron": r"^micro_batch_size \.\.\. |[-\u2013\u2014](micro.batch.size|\w+.model.parallel.size|num.layers)\b",
}

# An export is a whole config, of which only these keys place or price the run.
_KEYS_THAT_MATTER = {
    "mindformers": r"(parallel_config|parallel|recompute_config|runner_config)\..*|micro_batch_interleave_num"
    r"|use_parallel|model\.model_config\.(offset|pp_interleave_num|seq_length|compute_dtype|use_(flash|ring)_attention"
    r"|fused_norm|apply_rope_fusion|moe_token_dispatcher_type)",
}


class UserFile(NamedTuple):
    """A file, and the run that it states."""

    run: StatedRun
    text: str


def read(path: object, *, model: Model | None = None, framework: Framework | None = None) -> UserFile:
    """`model` and `framework`, which picks a version, take the place of what the file says."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"the run must be the path of a script, a log or a YAML file, not {shown(path)}")
    file = Path(os.fsdecode(path))
    text, label = read_file(file), file_label(file)
    name = next((name for name, sign in _SIGNS.items() if re.search(sign, text, re.MULTILINE)), None)
    if name is None:
        raise InputError(
            f"{label} has no Megatron flags (such as --micro-batch-size), no whole dump of Megatron's arguments "
            "and no MindFormers parallel_config"
        )
    if framework and framework.name != name:
        raise InputError(
            f"{label} is for {name}, but framework is {framework}: leave it out, or give a version of {name}"
        )
    if name == "megatron":
        return UserFile(
            megatron.read_text(text, file, model=model, version=framework.version if framework else None), text
        )
    return UserFile(import_module(f"loadmaster.frameworks.{name}.reading").read(file), text)


def changes(file: UserFile, export: str) -> dict[str, tuple[str, str]]:
    """The old and the new value of each flag or key that must change for the file to run as `export` does.

    An empty value is one that is not set.
    """
    reader = import_module(f"loadmaster.frameworks.{file.run.framework.name}.reading")
    old, new = reader.stated(file.text), reader.stated(export)
    if hasattr(reader, "needed_changes"):
        return dict(reader.needed_changes(old, new, file.run))
    matters = re.compile(_KEYS_THAT_MATTER.get(file.run.framework.name, ".*")).fullmatch
    # A switch that the file does not mention is off already.
    differing = (key for key, value in new.items() if matters(key) and old.get(key, "false") != value)
    return {key: (old.get(key, ""), new[key]) for key in differing}
