"""The training frameworks that loadmaster plans for."""

import re
from importlib import import_module

from loadmaster.errors import InputError, named, warn
from loadmaster.training.frameworks.framework import Framework, Launch
from loadmaster.training.runtime import RuntimeConfig
from loadmaster.units import shown
from loadmaster.words import parse_choice

TUNERS = ("trl", "axolotl", "llamafactory")
NAMES = ("megatron", "torchtitan", "deepspeed", *TUNERS, "transformers", "mindformers", "nanotron")
"""Each is a module here with a tuple `VERSIONS`, and is imported when it is asked for."""

_OTHER_NAMES = {"megatron-lm": "megatron", "megatron-core": "megatron", "accelerate": "transformers"}


def versions_of(name: str) -> tuple[Framework, ...]:
    """Of one of `NAMES`, oldest first."""
    versions: tuple[Framework, ...] = import_module(f"{__name__}.{name}").VERSIONS
    return versions


def load_framework(text: object, what: str = "framework") -> Framework:
    """`megatron` is the newest version known; `megatron@0.17.1` is the newest known that is not above it."""
    written, at, version = text.partition("@") if isinstance(text, str) else (text, "", "")
    name = parse_choice(written, what, [*NAMES, *_OTHER_NAMES])
    versions = versions_of(_OTHER_NAMES.get(name, name))
    if not at:
        return versions[-1]
    if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]{1,9}){1,3}", version):
        raise InputError(f"{what} {shown(text)} needs a version such as {versions[-1]}")
    known = [framework for framework in versions if _numbers(framework.version) <= _numbers(version)]
    return known[-1] if known else versions[0]


def refuse_missing(framework: Framework, runtime: RuntimeConfig) -> None:
    """Raises InputError, naming a framework that would do, if this one cannot fine-tune as asked."""
    if runtime.offload != "none" and runtime.optimizer != "adamw":
        raise InputError(
            f"{named('optimizer')} is {runtime.optimizer}, but only adamw is offloaded: leave out one of the two"
        )
    if runtime.offload == "parameters" and runtime.quantization != "none" and not _offloads_quantized(runtime):
        raise InputError(
            f"{named('quantization')} is {runtime.quantization}, whose weights stay on the GPU here: "
            f"leave out it or {named('offload')}"
        )
    if not (missing := framework.lacks(runtime)):
        return
    if not (newest := load_framework(framework.name)).lacks(runtime):
        raise InputError(f"loadmaster cannot plan {missing} for {framework}: plan with {newest}")
    cannot = f"loadmaster cannot plan {missing} for {framework.name}"
    if able := [name for name in reversed(NAMES) if not load_framework(name).lacks(runtime)]:
        able.sort(key=lambda name: TUNERS.index(name) if name in TUNERS else -1)
        raise InputError(f"{cannot}: plan with {named('framework')} {' or '.join(able)}")
    raise InputError(f"{cannot}, nor all these options for any: leave it out")


def _offloads_quantized(runtime: RuntimeConfig) -> bool:
    """FSDP takes four bits that are stored as floats for any other weights."""
    return runtime.quantization == "nf4" and runtime.cast_on_gather


def exported(launch: Launch) -> str:
    """The text that the framework takes. Warns of each way in which the run will differ from its plan."""
    framework = launch.framework
    if launch.oversize and framework.packing == "none":
        able = [str(each) for each in map(load_framework, NAMES) if each.packing != "none"]
        raise InputError(
            f"the plan is for samples of the given lengths, and an export for {framework} would attend over "
            f"whole rows: plan for {' or '.join(able)}, or give plan.sampler to a loader of your own"
        )
    framework.check(launch.gpu, launch.model, launch.runtime, launch.seq_len)  # A saved plan may have been edited.
    text, departures = framework.export(launch)
    for departure in departures:
        warn(f"the export for {framework} differs from the plan: {departure}")
    return text


def _numbers(version: str) -> list[int]:
    return [int(part) for part in version.split(".")]
