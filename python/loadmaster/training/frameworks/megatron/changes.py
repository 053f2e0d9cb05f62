"""The fewest edits that turn one run's flags into another's."""

import re

from loadmaster.errors import InputError
from loadmaster.training.frameworks.launch import Edits, Launch, StatedRun
from loadmaster.training.frameworks.megatron.command import read_script
from loadmaster.training.frameworks.megatron.export import write
from loadmaster.training.frameworks.megatron.flags import (
    CONNECTIONS,
    NO_DENSE_MASK,
    OFF,
    ON,
    RUN,
    SKIP_MULTICAST,
    UNSET,
    Flags,
    is_switch,
)
from loadmaster.training.frameworks.megatron.parse_run import Outline, outline_of, run_of
from loadmaster.training.frameworks.megatron.pipeline import IDLE

_UNPRICED = ("--optimizer", "--optimizer-cpu-offload", "--use-precision-aware-optimizer", SKIP_MULTICAST)
"""A file's are not priced, so they change only where the plan needs them."""
_PLACES = re.compile("pipeline|partition-method|layer-list|noop")


def needed(run: StatedRun, launch: Launch) -> Edits:
    """A change is dropped if the run is the same, and still legal, without it."""
    old, new = run.settings, read_script(write(launch).text).settings
    model, version = outline_of(launch.model), run.framework.version
    edited = {flag: value for flag, value in old.items() if flag not in RUN} | {f: new[f] for f in RUN if f in new}
    wanted = _meaning(edited, model, version)
    differing = [flag for flag in RUN if _value(old, flag) != _value(new, flag)]
    # Some changes can only be dropped after another, as a rival way to place the layers can.
    for _ in range(2):
        for flag in list(differing):
            trial = {name: value for name, value in edited.items() if name != flag}
            trial |= {flag: old[flag]} if flag in old else {}
            if wanted is not None and _meaning(trial, model, version) == wanted:
                edited = trial
                differing.remove(flag)
    # The layers may already lie as wanted, by flags that the layout string excludes.
    placing = [flag for flag in differing if _PLACES.search(flag) and flag != "--pipeline-model-parallel-size"]
    trial = {flag: value for flag, value in edited.items() if flag not in placing}
    if wanted is not None and _meaning(trial | {f: old[f] for f in placing if f in old}, model, version) == wanted:
        differing = [flag for flag in differing if flag not in placing]
    # A log does not show the environment, and Megatron does not start without the value that its layout needs.
    if CONNECTIONS in differing and CONNECTIONS not in old and _is_split(old):
        differing.remove(CONNECTIONS)
    differing += [flag for flag in _UNPRICED if flag in new and _value(old, flag) != _value(new, flag)]
    # The loader's mask grows with the square of a row's length, so a run that has lived with it may not any more.
    if "--seq-length" in differing and old.get(NO_DENSE_MASK) != ON:
        differing.append(NO_DENSE_MASK)
    edits = {flag: (_value(old, flag), _value(new, flag)) for flag in differing}
    return edits | ({"--num-layers": (old.get("--num-layers", UNSET), new["--num-layers"])} if IDLE in edits else {})


def _value(flags: dict[str, str], flag: str) -> str:
    return flags.get(flag, OFF if is_switch(flag) else UNSET)


def _is_split(flags: dict[str, str]) -> bool:
    is_sharded = ON in (flags.get("--use-megatron-fsdp"), flags.get("--use-torch-fsdp2"))
    sizes = (flags.get(f"--{kind}-parallel-size", "1") for kind in ("tensor-model", "context"))
    return not is_sharded and any(size != "1" for size in sizes)


def _meaning(given: dict[str, str], model: Outline, version: str) -> object:
    """What runs, or None if Megatron refuses the flags or one of them has lost its meaning."""
    try:
        return _legal_meaning(Flags(given, version), model, version)
    except InputError:
        return None


def _legal_meaning(flags: Flags, model: Outline, version: str) -> object:
    run = run_of(flags, model)
    layout, fsdp = run.layout, flags.on("--use-megatron-fsdp") or flags.on("--use-torch-fsdp2")
    is_split, one_connection = (layout.tp, layout.cp) != (1, 1), flags.text(CONNECTIONS) == "1"
    is_flex = flags.text("--moe-token-dispatcher-type") == "flex"
    refused = (
        flags.on("--tp-comm-overlap") and not layout.sequence_parallel,
        flags.on("--overlap-param-gather") and not (layout.zero and flags.on("--overlap-grad-reduce")),
        flags.on("--fp8-param-gather") and not (layout.zero and flags.on("--fp8-format")),
        flags.on("--distribute-saved-activations") and (layout.tp == 1 or layout.sequence_parallel),
        flags.on("--distribute-saved-activations") and layout.recompute != "full",
        flags.on("--moe-enable-deepep") and not is_flex,
        layout.recompute != "full" and (flags.on("--recompute-method") or flags.on("--recompute-num-layers")),
        flags.text("--recompute-granularity") == "full" and not flags.on("--recompute-num-layers"),
        not layout.zero and flags.text("--num-distributed-optimizer-instances") != "1",
        flags.on("--use-megatron-fsdp") != (flags.text("--ckpt-format") == "fsdp_dtensor"),
        flags.on("--use-torch-fsdp2") and (flags.on("--use-megatron-fsdp") or flags.on("--use-distributed-optimizer")),
        flags.text("--ckpt-format") == "torch_dcp" and not flags.on("--use-torch-fsdp2"),
        fsdp and one_connection,
    )
    if any(refused):
        return None
    has_delay = flags.on("--fp8-format") and flags.text("--fp8-recipe") == "delayed"
    # What the estimate takes for granted, or has no field for.
    unread = (
        flags.text("--seq-length"),
        flags.text("--global-batch-size"),
        flags.text("--transformer-impl"),
        flags.on("--use-legacy-models"),
        flags.on("--fp8-param-gather"),
        is_split and one_connection,
        has_delay and layout.recompute == "selective",
        is_flex and version == "0.15" and flags.on("--moe-enable-deepep"),
        fsdp and run.runtime_fields["grad_precision"] == "fp32" and flags.text("--megatron-fsdp-main-grads-dtype"),
    )
    return run, unread
