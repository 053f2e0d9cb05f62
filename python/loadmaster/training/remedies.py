"""The number of GPUs, and the changes of setting, with which a job would fit. Each is searched, not guessed."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import msgspec
from msgspec.structs import replace

from loadmaster import _core
from loadmaster.errors import COMMAND, InfeasibleError, LoadmasterError, as_given
from loadmaster.training.estimate import SAFE_MARGIN
from loadmaster.training.frameworks import TUNERS, load_framework
from loadmaster.training.job import Task
from loadmaster.training.search import rank, read_choices
from loadmaster.units import format_bytes

_LORA: dict[str, Any] = {"lora_rank": 16}
# Those that change least of what is trained come first.
_CHANGES: tuple[dict[str, Any], ...] = (
    {"attention": "flash2"},
    {"loss": "chunked"},
    {"loss": "fused"},
    {"precision": "bf16"},
    {"grad_precision": "bf16"},
    {"optimizer": "adamw"},
    {"vllm_mode": "sleep"},
    {"activation_offload": True},
    {"offload": "optimizer"},
    {"offload": "parameters"},
    {"optimizer": "adamw-8bit"},
    {"state_precision": "bf16"},
    {"quantization": "nf4"},
    {"quantization": "nf4", "offload": "parameters"},
    _LORA,
    _LORA | {"loss": "chunked"},
    _LORA | {"quantization": "nf4"},
    _LORA | {"quantization": "nf4", "loss": "chunked"},
    _LORA | {"quantization": "nf4", "loss": "chunked", "activation_offload": True},
)
_LEAN_BY_DEFAULT = {"attention", "precision"}
_SHORTEST = 256
_UNSHARDED = {"optimizer": ("adamw-8bit", "adafactor"), "quantization": ("int8",)}


@contextmanager
def remedies(task: Task, options: Mapping[str, Any]) -> Iterator[None]:
    """Adds to an `InfeasibleError` the changes that would fit, each with the memory of its fastest layout."""
    try:
        yield
    except InfeasibleError as error:
        # A mixed cluster's search can take seconds, and its remedy is more GPUs.
        if error.nearest and not task.is_mixed:
            error.args = (". ".join([str(error), *_why_unsharded(task, error), *_that_fit(task, options)]),)
        raise


def add_fewest_gpus(error: InfeasibleError, task: Task, options: Mapping[str, Any]) -> None:
    """For a job on one type of GPU. The batch and the pins stay."""
    job = task.on(task.types_of(error.nearest.layout), options)
    pins, choices = read_choices(job, options)
    choices["headroom_share"] = task.margins[-1]
    found = msgspec.json.decode(_core.fewest_gpus(job.for_core()[0], msgspec.json.encode(choices)))
    error.fewest_gpus, in_nodes = found["fewest_gpus"], found["fewest_in_whole_nodes"]
    if error.fewest_gpus is None:
        remedy = (
            f"no number of GPUs was found that would do with {as_given('global_batch', job.global_batch)}, so "
            f"{'free a pinned field, ' if pins else ''}raise the batch, shorten the sequences or change the framework"
        )
    elif found["skipped_counts"]:
        remedy = f"{error.fewest_gpus:,} GPUs would do, and perhaps a few less"
    else:
        rounded = f" ({in_nodes:,} in whole nodes)" if in_nodes not in (None, error.fewest_gpus) else ""
        remedy = f"the fewest GPUs that would do are {error.fewest_gpus:,}{rounded}"
    error.args = (f"{error}; {remedy}",)


def _why_unsharded(task: Task, error: InfeasibleError) -> Iterator[str]:
    job = task.on(task.types_of(error.nearest.layout), {})
    for name, values in _UNSHARDED.items():
        if (value := getattr(error.nearest.settings, name)) in values and task.cluster.gpus > 1:
            constraints = task.framework.constraints_for(
                job.gpu, task.model, replace(job.runtime, **{name: value}), task.seq_len
            )
            if constraints.zero == (0,):
                yield f"With {as_given(name, value)}, {task.framework.name} cannot shard the model"


def _that_fit(task: Task, options: Mapping[str, Any]) -> Iterator[str]:
    # Memory is that of full sequences. What would only just fit is no remedy.
    margins = tuple(margin for margin in task.margins if margin >= SAFE_MARGIN) or task.margins
    found = _fitting(replace(task, margins=margins), options, ({"packing": False},)) if task.samples else []
    task = replace(task, samples=None, margins=margins, needs_export=True)
    changes = tuple(
        change for change in _CHANGES if all(options.get(name) for name in change.keys() & _LEAN_BY_DEFAULT)
    )
    found += _fitting(task, options, changes)
    is_one_node = task.cluster.gpus <= task.cluster.groups[0].gpu.gpus_per_node
    if is_one_node and task.framework.name not in ("transformers", "deepspeed", *TUNERS):
        adapted = tuple({"framework": "transformers"} | change for change in _CHANGES if "lora_rank" in change)
        found += _fitting(replace(task, framework=load_framework("transformers")), options, adapted)
    # Under GRPO the completions set the length.
    shorter = [] if options.get("method") == "grpo" else [task.seq_len // part for part in (2, 4, 8)]
    for seq_len in (each for each in shorter if each >= _SHORTEST):
        short, length = replace(task, seq_len=seq_len), as_given("seq_len", seq_len)
        if need := _need(short, options):
            found.append(f"{length} ({need})")
            break
        if not found and is_one_node and (together := _fitting(short, options, changes)):
            found += [f"{length}{_joint()}{each}" for each in together]
            break
    if found:
        yield f"It fits here with {'; or with '.join(found)}"


def _fitting(task: Task, options: Mapping[str, Any], changes: tuple[dict[str, Any], ...]) -> list[str]:
    found: dict[str, dict[str, Any]] = {}
    defaults = task.framework.with_defaults(options, task.model, task.cluster.gpus, has_samples=bool(task.samples))
    for whole in changes:
        # The user's own rank stays.
        change = {
            name: value
            for name, value in whole.items()
            if defaults.get(name) != value and not (name == "lora_rank" and options.get(name))
        }
        if not change or any(change.items() >= lesser.items() for lesser in found.values()):
            continue
        if need := _need(task, {**options, **change}):
            found[f"{_joint().join(as_given(name, value) for name, value in change.items())} ({need})"] = change
    return list(found)


def _joint() -> str:
    """Between settings. Flags are left ready to paste."""
    return " " if COMMAND.get() else " and "


def _need(task: Task, options: Mapping[str, Any]) -> str | None:
    try:
        best = rank(task, {**options, "effort": "default"}, 1).candidates[0]
    except LoadmasterError:
        return None
    return format_bytes(best.peak_bytes)
