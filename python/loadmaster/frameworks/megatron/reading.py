"""What a Megatron script, list of flags or log says about its run."""

import os
from collections.abc import Collection
from pathlib import Path

from msgspec.structs import replace

from loadmaster.frameworks import load_framework
from loadmaster.frameworks.features import has_experts, is_latent
from loadmaster.frameworks.launch import Launch, StatedRun
from loadmaster.frameworks.megatron import changes
from loadmaster.frameworks.megatron.command import read_script
from loadmaster.frameworks.megatron.dump import find_dump, read_dump
from loadmaster.frameworks.megatron.files import read_file
from loadmaster.frameworks.megatron.flags import OTHER_MODELS, Flags
from loadmaster.frameworks.megatron.model_reading import missing_shape, read_model
from loadmaster.frameworks.megatron.run_reading import Outline, not_priced, read_run
from loadmaster.frameworks.megatron.script import marks
from loadmaster.frameworks.megatron.source import Source
from loadmaster.frameworks.megatron.versions import DIALECTS
from loadmaster.frameworks.megatron.writing import write
from loadmaster.inputs.model import Model
from loadmaster.inputs.reading import file_label
from loadmaster.records import limits
from loadmaster.records.errors import InputError, naming
from loadmaster.records.units import masked

_NEWEST = [*DIALECTS][-1]
_SIZES = {"seq_len": "--seq-length", "global_batch": "--global-batch-size"}


def read(path: str | os.PathLike[str]) -> StatedRun:
    """The file is parsed, never run. Raises InputError, naming the flag, for one that matters and has no value."""
    return read_text(read_file(Path(path)), Path(path))


def read_text(
    text: str, path: Path, *, model: Model | None = None, version: str | None = None, replaced: Collection[str] = ()
) -> StatedRun:
    """`read`, for what `read_file` returned. `model` and `version` take the place of the file's.

    The sizes that `replaced` names are not read.
    """
    with naming(file_label(path)):
        source = _source(text)
        for name in replaced:
            source.flags.pop(_SIZES[name], None)
        try:
            return _stated_run(source, path, model, version or source.version or _NEWEST)
        except InputError as error:
            # A missing flag may well be in a variable that could not be resolved.
            raise InputError("; ".join([str(error), *source.caveats])) from None


def stated(text: str) -> dict[str, str]:
    """The known flags that the text gives, and the variable of the environment. A switch has the value `on`."""
    return {flag: marks.readable(value) for flag, value in _source(text).flags.items()}


def needed_changes(old: dict[str, str], run: StatedRun, launch: Launch) -> dict[str, tuple[str, str]]:
    """The edits to a result of `stated` without which its `run` does not become `launch`."""
    return changes.needed(old, stated(write(launch).text), _outline(launch.model), run.framework.version)


def _source(text: str) -> Source:
    dump = find_dump([text])
    return read_dump(dump) if dump else read_script(text)


def _outline(model: Model | None) -> Outline | None:
    if model is None:
        return None
    return Outline(len(model.layers), model.mtp_layers, has_experts(model), is_latent(model))


def _stated_run(source: Source, path: Path, model: Model | None, version: str) -> StatedRun:
    flags, caveats = Flags(source.flags, version), list(source.caveats)
    for flag, what in OTHER_MODELS.items():
        if flag in source.flags:
            raise InputError(f"{flag} gives the model {what}, which loadmaster cannot price")
    gap = "" if model else missing_shape(flags)
    shape = model or (None if gap else read_model(flags, masked(path.name), caveats))
    if source.has_own_model and model is None:
        gap = "its flags give only a part of it"
    run = read_run(flags, _outline(shape))
    layout, gpus = run.layout, source.gpus
    dp, rest = divmod(gpus or 0, (layout.tp or 1) * (layout.cp or 1) * (layout.pp or 1))
    if dp and not rest and dp % run.shard_groups == 0:
        layout = replace(layout, dp=dp, dp_shard=dp // run.shard_groups if layout.zero else 1)
    seq_len = flags.optional("--seq-length", most=limits.SEQ_LEN)
    global_batch = flags.optional("--global-batch-size", most=limits.GLOBAL_BATCH)
    caveats += run.caveats
    if unpriced := not_priced(flags):
        caveats.append(f"the estimate has no term for {', '.join(unpriced)}")
    if flags.assumed:
        caveats.append(f"the script's defaults were taken for {', '.join(sorted(flags.assumed))}")
    return StatedRun(
        framework=load_framework(f"megatron@{version}"),
        model=None if gap else shape,
        gpus=gpus,
        seq_len=seq_len,
        global_batch=global_batch,
        layout=layout,
        habits=run.habits,
        caveats=tuple(caveats),
        shard_groups=run.shard_groups,
        why_no_model="; ".join([gap, *source.caveats]) if gap else "",
    )
