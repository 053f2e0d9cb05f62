"""The user's choices of context, caps, GPUs and policy, checked."""

import itertools
from collections import Counter
from collections.abc import Mapping
from numbers import Number
from typing import Any, get_args

from loadmaster import limits
from loadmaster.errors import InputError
from loadmaster.hardware.machine import Machine, MachineGpu, MachineLike
from loadmaster.hardware.machine.fields import MAX_GPUS, MAX_INDEX
from loadmaster.models.checkpoint import Checkpoint
from loadmaster.options import Option, choice, count
from loadmaster.placement.engines import Engine, Job, parse_engine
from loadmaster.placement.parts import Policy
from loadmaster.units import parse_bytes, parse_count, parse_number, shown
from loadmaster.words import fold, nearest, parse_choice

USUAL_CONTEXT = 4096
# A smaller bare number was surely meant as gigabytes.
_LEAST_BARE_BYTES = 10**6


def checked_job(
    checkpoint: Checkpoint,
    machine: MachineLike | None,
    engine: Engine,
    *,
    context: int | None = None,
    kv_type: str | None = None,
    gpus: Any = None,
    ram_cap: Any = None,
    vram_cap: Any = None,
) -> Job:
    """The job for these arguments, as their options have read them, with the default policy."""
    if machine is None:
        host = Machine.detect(path=checkpoint.source if checkpoint.location == "local" else None)
    else:
        host = Machine.load(machine)
    chosen, left_out = _choose_gpus(host, engine, gpus)
    types = list(engine.kv_block_bytes)
    if context is None:
        context = min(USUAL_CONTEXT, checkpoint.max_context or USUAL_CONTEXT)
    return Job(
        checkpoint=checkpoint,
        machine=host,
        gpus=chosen,
        left_out=tuple(left_out),
        context=context,
        kv_type=types[0] if kv_type is None else parse_choice(kv_type, f"kv_type for {engine.name}", types),
        ram_cap_bytes=ram_cap,
        vram_cap_bytes=vram_cap,
    )


def _parse_policy(name: object, _: str) -> Policy:
    policies: dict[str, Policy] = {fold(policy): policy for policy in get_args(Policy)}
    if not isinstance(name, str) or fold(name) not in policies:
        raise InputError(f"unknown policy {shown(name)}: {nearest(name, get_args(Policy))}")
    return policies[fold(name)]


def _parse_cap(value: Any, what: str) -> int | None:
    """Bytes, from a size with its unit or a number of bytes. None for no cap, which 0 and `auto` also mean."""
    if value is None or (isinstance(value, str) and value.strip().casefold() in ("0", "auto")):
        return None
    if not isinstance(value, Number):
        return min(parse_bytes(value, what), limits.BYTES) or None
    size = parse_number(value, what, least=0, most=limits.BYTES)
    if 0 < size < _LEAST_BARE_BYTES:
        raise InputError(f"{what} is {size:g} bytes: give it with its unit, as in '{size:g}GB'")
    return int(size) or None


def _choose_gpus(
    machine: Machine, engine: Engine, indices: list[int] | None
) -> tuple[tuple[MachineGpu, ...], list[str]]:
    """The GPUs that a plan may use, in order, and a warning for each that was wanted and is left out."""
    present = {gpu.index: gpu for gpu in machine.gpus}
    has = f"The machine has {', '.join(map(str, machine.gpus)) or 'no GPU'}."
    absent = (index for index in indices or () if index not in present)
    warnings = [f"GPU {index} was not detected, so it is left out. {has}" for index in absent]
    chosen = [present[index] for index in sorted(present) if indices is None or index in indices]
    warnings += [
        f"{engine.name} has no plan for GPU {gpu}, so it is left out." for gpu in chosen if not engine.can_use(gpu)
    ]
    return tuple(filter(engine.can_use, chosen)), warnings


def by_maker(job: Job) -> list[Job]:
    """The job with each maker's GPUs in turn, since an engine is built for one. The most free memory comes first."""
    free: Counter[str] = Counter()
    for gpu in job.gpus:
        free[gpu.vendor] += gpu.free_bytes
    jobs = []
    for maker in (vendor for vendor, _ in free.most_common() if vendor != "other"):
        others = [gpu for gpu in job.gpus if gpu.vendor not in (maker, "other")]
        warnings = (f"GPU {gpu} is left out, since an engine uses one maker's GPUs at a time." for gpu in others)
        own = tuple(gpu for gpu in job.gpus if gpu not in others)
        jobs.append(job._replace(gpus=own, left_out=(*job.left_out, *warnings)))
    return jobs or [job]


def _indices(wanted: Any, what: str) -> list[int] | None:
    """None for all."""
    word = wanted.strip().casefold() if isinstance(wanted, str) else None
    if wanted is None or word in ("all", "auto"):
        return None
    if word in ("none", ""):
        return []
    items = wanted.replace(",", " ").split(maxsplit=MAX_GPUS) if isinstance(wanted, str) else wanted
    try:
        listed = [wanted] if isinstance(wanted, bytes | Mapping) else list(itertools.islice(items, MAX_GPUS + 1))
    except TypeError:
        listed = [wanted]
    if len(listed) > MAX_GPUS:
        raise InputError(f"{what} may list at most {MAX_GPUS} indices, not {shown(wanted)}")
    try:
        return list(dict.fromkeys(parse_count(index, "an index", least=0, most=MAX_INDEX) for index in listed))
    except InputError:
        raise InputError(
            f"{what} chooses among the machine's GPUs, so it must be 'all', 'none' or indices such as 0,1, "
            f"not {shown(wanted)}"
        ) from None


MACHINE = Option("as `loadmaster detect` writes, or by hand (default: this machine)", "FILE")
ENGINE = Option("llama.cpp (the default for GGUF) or colibri", read=parse_engine)
CONTEXT = count(
    f"the tokens that the KV cache holds (default {USUAL_CONTEXT}, or the model's if less)", most=limits.SEQ_LEN
)
POLICY = choice("colibri's", Policy, _parse_policy)
KV_TYPE = Option("such as f16 or q8_0 for llama.cpp, and f32 or fp8 for colibri", "TYPE")
GPUS = Option("indices such as 0,1, or none (default: all)", "LIST", _indices)
RAM_CAP = Option("such as 48GB (default: 88% of what is available)", "SIZE", _parse_cap)
VRAM_CAP = Option("for all GPUs together (default: what is free, less a reserve)", "SIZE", _parse_cap)
