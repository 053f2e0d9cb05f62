"""The training frameworks that loadmaster plans for, each with its rules and defaults by version."""

import re

from loadmaster.errors import InputError
from loadmaster.training.frameworks import deepspeed, megatron, mindformers, nanotron, torchtitan, transformers
from loadmaster.training.frameworks.framework import Framework
from loadmaster.training.runtime import RuntimeConfig
from loadmaster.units import shown
from loadmaster.words import parse_choice

VERSIONS: dict[str, tuple[Framework, ...]] = {
    module.VERSIONS[0].name: module.VERSIONS
    for module in (megatron, torchtitan, deepspeed, transformers, mindformers, nanotron)
}
"""For each framework, the versions at which something changes, oldest first."""

_OTHER_NAMES = {"megatron-lm": "megatron", "megatron-core": "megatron", "accelerate": "transformers"}


def load_framework(text: object, what: str = "framework") -> Framework:
    """`megatron` is the newest version known; `megatron@0.17.1` is the newest known that is not above it."""
    written, at, version = text.partition("@") if isinstance(text, str) else (text, "", "")
    name = parse_choice(written, what, [*VERSIONS, *_OTHER_NAMES])
    versions = VERSIONS[_OTHER_NAMES.get(name, name)]
    if not at:
        return versions[-1]
    if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]{1,9}){1,3}", version):
        raise InputError(f"{what} {shown(text)} needs a version such as {versions[-1]}")
    known = [framework for framework in versions if _numbers(framework.version) <= _numbers(version)]
    return known[-1] if known else versions[0]


def refuse_missing(framework: Framework, runtime: RuntimeConfig) -> None:
    """Raises InputError, naming a framework that would do, if this one's export cannot fine-tune as asked."""
    if runtime.offload != "none" and runtime.optimizer != "adamw":
        raise InputError(f"optimizer is {runtime.optimizer}, but only adamw is offloaded: leave out one of the two")
    if runtime.offload == "parameters" and runtime.quantization != "none":
        raise InputError(
            f"quantization is {runtime.quantization}, whose weights stay on the GPU: leave out it or offload"
        )
    if not (missing := framework.lacks(runtime)):
        return
    name = framework.name
    if not (newest := VERSIONS[name][-1]).lacks(runtime):
        raise InputError(f"loadmaster cannot plan {missing} for {framework}: plan with {newest}")
    if able := [other for other, versions in reversed(VERSIONS.items()) if not versions[-1].lacks(runtime)]:
        raise InputError(f"loadmaster cannot plan {missing} for {name}: plan with framework {' or '.join(able)}")
    raise InputError(f"loadmaster cannot plan {missing} for {name}, nor all these options for any: leave it out")


def _numbers(version: str) -> list[int]:
    return [int(part) for part in version.split(".")]
