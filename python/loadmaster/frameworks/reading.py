"""Tells which framework a user's file is for, and hands it to that framework's reader."""

import os
import re
from collections.abc import Collection, Iterator
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from loadmaster.frameworks.framework import Framework
from loadmaster.frameworks.launch import Launch, StatedRun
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

_LAYERS = ("--num-layers", "model.model_config.num_layers", "model.model_config.num_hidden_layers")
_HIDDEN = ("--hidden-size", "model.model_config.hidden_size")


class UserFile(NamedTuple):
    """A file, and the run that it states."""

    run: StatedRun
    settings: dict[str, str]
    """Each flag or dotted key that it sets."""


def read(
    path: object, *, model: Model | None = None, framework: Framework | None = None, replaced: Collection[str] = ()
) -> UserFile:
    """`model` and `framework`, which picks a version, take the place of what the file says.

    `replaced` names those of `seq_len` and `global_batch` that the caller has, and that the file need not resolve.
    """
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"the run must be the path of a script, a log or a YAML file, not {shown(path)}")
    file = Path(os.fsdecode(path))
    text, label = read_file(file), file_label(file)
    if re.match(r'\s*\{\s*"format"\s*:\s*"loadmaster\.', text):
        raise InputError(f"{label} is a plan that loadmaster saved: give the script, log or YAML file of the run")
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
        version = framework.version if framework else None
        run = megatron.read_text(text, file, model=model, version=version, replaced=replaced)
        settings = megatron.stated(text)
    else:
        reader = import_module(f"loadmaster.frameworks.{name}.reading")
        run, settings = reader.read(file, model=model), reader.stated_with_bases(file)
    if model:
        run = replace(run, caveats=(*_other_sizes(settings, model), *run.caveats))
    return UserFile(run, settings)


def _other_sizes(settings: dict[str, str], model: Model) -> Iterator[str]:
    """Naming the wrong model is an easy slip, and changes every figure."""
    for keys, size in ((_LAYERS, len(model.layer_order)), (_HIDDEN, model.hidden)):
        for key in keys:
            if (value := settings.get(key, "")).isdecimal() and value != str(size):
                yield f"{key} is {value}, but it is priced with the {size} of {model.name}"


def changes(file: UserFile, launch: Launch) -> dict[str, tuple[str, str]]:
    """The old and the new value of each flag or key that must change for the file to run as `launch`.

    An empty value is one that is not set.
    """
    reader = import_module(f"loadmaster.frameworks.{file.run.framework.name}.reading")
    return dict(reader.needed_changes(file.settings, file.run, launch))
