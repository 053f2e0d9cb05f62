"""llama.cpp, which places whole tensors, and is set up by the flags of `llama-server` (builds 9222 to 12651)."""

from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar, NamedTuple

from loadmaster.errors import InputError, named, warn
from loadmaster.files import read_builtin
from loadmaster.files.writing import quote
from loadmaster.models.checkpoint import Checkpoint
from loadmaster.placement.engine import Device, Engine, Job, Placement, Setting, Tier
from loadmaster.units import format_bytes

_UNKNOWN_FILE = "MODEL.gguf"
_DEFAULT_PROMPT_CACHE_MIB, _DEFAULT_CONTEXT_CHECKPOINTS = 8192, 32
# A flag beats its twin, but these add to the flags, or have none in the command.
_MOVES_WEIGHTS = (
    *("LLAMA_ARG_N_CPU_MOE", "LLAMA_ARG_CPU_MOE", "LLAMA_ARG_OVERRIDE_TENSOR", "LLAMA_ARG_DEVICE"),
    *("LLAMA_ARG_SWA_FULL", "LLAMA_ARG_KV_OFFLOAD", "LLAMA_ARG_NO_KV_OFFLOAD", "LLAMA_ARG_NO_MMAP", "LLAMA_ARG_MLOCK"),
    *("LLAMA_ARG_N_CPU_FFN", "LLAMA_ARG_MOE_CACHE_MIB", "LLAMA_ARG_LOAD_MODE", "LLAMA_ARG_LAZY_MODE", "LLAMA_ARG_MMAP"),
    *("LLAMA_ARG_RPC", "LLAMA_ARG_MMPROJ", "LLAMA_ARG_MMPROJ_URL"),
    *("LLAMA_ARG_SPEC_DRAFT_MODEL", "LLAMA_ARG_SPEC_DRAFT_HF_REPO", "LLAMA_ARG_SPEC_TYPE"),
)
_FLOAT_CACHES = ("f16", "bf16", "f32", "f8_e4m3")
_QUANTIZED_BLOCK = 32
# From src/llama-context.cpp. Latent attention has no fp8 cache either.
_WITHOUT_FP8_CACHE = ("dflash", "minimax-m3", "qwen4exp")


class _Kernels(NamedTuple):
    """What a backend's flash attention runs. The engine leaves the rest to the CPU, at a fraction of the speed."""

    backend: str
    head_sizes: set[tuple[int, int]]
    missing_types: tuple[str, ...]


# From ggml-cuda/fattn.cu, which HIP shares, and ggml-metal/ggml-metal-device.m.
_SHARED_SIZES = {(size, size) for size in (40, 64, 72, 80, 96, 112, 128, 256, 512)}
_SHARED_SIZES |= {(192, 128), (320, 256), (576, 512)}
_METAL_SIZES = {(size, size) for size in (32, 48, 192, 320, 576)} | {(96, 64), (128, 96)}
_KERNELS = {
    "nvidia": _Kernels("CUDA", _SHARED_SIZES, ("iq4_nl",)),
    "amd": _Kernels("HIP", _SHARED_SIZES, ("iq4_nl",)),
    "apple": _Kernels("Metal", _SHARED_SIZES | _METAL_SIZES, ("iq4_nl", "f8_e4m3")),
}


class LlamaCpp(Engine):
    """Runs of layers on each GPU, with the experts of the first layers on the host."""

    name, core_name = "llama.cpp", "llama_cpp"
    # A weight lies in one socket's memory, and every thread reads it from there.
    places_layers, spans_sockets, has_policies = True, False, False
    only_format = "gguf"
    setting_names = (
        *("-m", "-hf", "-hff", "-c", "-np", "-t", "-ctk", "-ctv", "-fa", "-ub", "-fit"),
        *("-ngl", "-dev", "-ncmoe", "-sm", "-mg", "-ts", "-ctxcp", "-cram", "--no-repack", "--no-mmproj"),
    )
    switches = ("--no-repack", "--no-mmproj")
    kv_block_bytes: ClassVar[Mapping[str, int]] = {
        **{"f16": 64, "bf16": 64, "f32": 128, "q8_0": 34, "f8_e4m3": 32},
        **{"q5_1": 24, "q5_0": 22, "q4_1": 20, "q4_0": 18, "iq4_nl": 18},
    }
    baseline = "with whole layers on the GPUs (-ngl alone)"

    def check(self, job: Job) -> None:
        if reason := _impossible_cache(job):
            raise InputError(f"{named('kv_type')} is {job.kv_type}, but {reason}: use f16")

    def score_bytes(self, job: Job) -> int:
        # The mask in two precisions, an indexer's scores and masks, and without flash attention each head's scores.
        has_indexer = any(layer.cache.extra_elements for layer in job.checkpoint.layers)
        has_bias = job.checkpoint.family.startswith("inkling2")  # A bias for each head and distance, and its copy.
        heads = job.checkpoint.heads
        return 6 + 12 * has_indexer + 8 * heads * has_bias + (4 * heads + 2) * bool(_without_flash(job))

    def warnings(self, checkpoint: Checkpoint) -> list[str]:
        if checkpoint.file_format != "gguf":
            return ["llama.cpp reads GGUF only: convert the checkpoint, and plan again, since its sizes will change."]
        known = read_builtin("llama_cpp.json")
        if checkpoint.location == "estimate" or checkpoint.family in known["architectures"]:
            return []
        family = checkpoint.family or "a model that names no architecture"
        return [f"llama.cpp cannot run {family} as of its build {known['build']}, though a later one may."]

    def vram_reason(self, job: Job, vram: Tier, devices: Sequence[Device], *, is_baseline: bool) -> str:
        layers, offloaded = len(job.checkpoint.layers), sum(device.layer_count for device in devices) - 1
        if not offloaded:
            return "It holds the head alone."
        if offloaded < layers:
            last = f"the head and the last {offloaded} of {layers} layers"
            if is_baseline and job.checkpoint.expert_count:
                return f"It holds {last}, whole, which here is faster than every layer's dense weights."
            lack = " but not their experts" if job.checkpoint.expert_count else ""
            return f"It holds {last}, with their KV cache{lack}."
        if vram.expert_count < job.checkpoint.expert_count:
            then = f", and then {job.experts_in(vram)}, by whole layers" if vram.expert_count else ""
            return f"Each layer's dense weights and KV cache come first, since every token reads them{then}."
        if all(device.layer_count for device in devices):
            return "It holds every layer."
        return "It holds every layer. The GPUs that are left would add only hops, or are slower."

    def settings(self, job: Job, placed: Placement) -> list[Setting]:
        return [*_model(job.checkpoint), *_basics(job), *_offload(job, placed), *_host(job, placed)]

    def hints(self, job: Job, placed: Placement) -> list[str]:
        works_on_host = placed.tiers.ram.kv_bytes or placed.tiers.ram.expert_count
        if job.machine.sockets == 1 or job.machine.os != "linux" or not works_on_host:
            return []
        return ["Try `--numa distribute`, after dropping the page cache, to use the memory of every socket."]

    def variables(self, settings: Sequence[Setting], user: Mapping[str, str], *, cuda: bool) -> dict[str, str]:
        if clashing := [name for name in _MOVES_WEIGHTS if name in user]:
            warn(f"llama.cpp applies {' and '.join(clashing)} beside these flags: unset that to get this plan")
        return {}

    def command(self, settings: Sequence[Setting]) -> tuple[str, ...]:
        words = (word for setting in settings for word in (setting.name, setting.value))
        return "llama-server", *(word for word in words if word is not None)

    def export(self, settings: Sequence[Setting]) -> list[str]:
        return [quote(*self.command(settings))]


def _kernels(job: Job) -> _Kernels | None:
    return next((_KERNELS[gpu.vendor] for gpu in job.gpus if gpu.vendor in _KERNELS), None)


def _without_flash(job: Job) -> str:
    """Why flash attention must be off; empty if it need not."""
    if job.checkpoint.family == "grok":
        return "grok has no flash attention"
    if (kernels := _kernels(job)) and (odd := sorted(set(job.checkpoint.head_sizes) - kernels.head_sizes)):
        sizes = " and ".join(map(str, dict.fromkeys(odd[0])))
        return f"{kernels.backend} has no flash attention for heads of {sizes}"
    return ""


def _impossible_cache(job: Job) -> str:
    """Why the model cannot have this type of cache here; empty if it can."""
    checkpoint, kernels = job.checkpoint, _kernels(job)
    if kernels and job.kv_type in kernels.missing_types:
        return f"{kernels.backend} has no attention kernel for it"
    is_latent = any(layer.cache.kind == "mla" for layer in checkpoint.layers)
    if job.kv_type == "f8_e4m3" and (is_latent or checkpoint.family in _WITHOUT_FP8_CACHE):
        return "llama.cpp has no such cache for latent or sparse attention"
    if job.kv_type in _FLOAT_CACHES:
        return ""
    if odd := [size for pair in checkpoint.head_sizes for size in pair if size % _QUANTIZED_BLOCK]:
        return f"its blocks of {_QUANTIZED_BLOCK} do not divide the model's head size of {odd[0]}"
    return (reason := _without_flash(job)) and f"{reason}, which a quantized cache needs"


def _model(checkpoint: Checkpoint) -> Iterator[Setting]:
    repository, _, revision = checkpoint.source.partition("@")
    if checkpoint.file_format != "gguf" or checkpoint.location == "estimate":
        yield Setting("-m", _UNKNOWN_FILE, "put the path of the GGUF here")
    elif checkpoint.location == "hub" and revision not in ("", "main"):
        reason = "download that revision and put its path here: -hf takes only the main branch"
        yield Setting("-m", _UNKNOWN_FILE, reason)
    elif checkpoint.location == "hub":
        yield Setting("-hf", repository.partition(":")[0], "downloads it from the Hub")
        yield Setting("-hff", checkpoint.hub_file, "the file that was planned for")
        yield Setting("--no-mmproj", None, "a projector for images would be loaded too, and is not counted")
    else:
        reason = "the first part finds the others" if checkpoint.file_count > 1 else "the model"
        yield Setting("-m", checkpoint.source, reason)


def _basics(job: Job) -> Iterator[Setting]:
    yield Setting("-c", str(job.context), "the context that the KV cache was sized for")
    yield Setting("-np", "1", "one sequence has all of it")
    yield Setting("-t", str(job.machine.cores), "one thread for each physical core")
    yield Setting("-ctk", job.kv_type, "the type of the cached keys")
    yield Setting("-ctv", job.kv_type, "and of the values")
    if lacking := _without_flash(job):
        yield Setting("-fa", "off", lacking)
    else:
        yield Setting("-fa", "on", "without flash attention, the buffers outgrow the reserve")
    yield Setting("-ub", "512", "the micro-batch that the reserve and sliding windows were sized for")
    yield Setting("-fit", "off", "the engine's own fitting would move what is planned here")


def _offload(job: Job, placed: Placement) -> Iterator[Setting]:
    counts = {job.engine_index(device.index): device.layer_count for device in placed.devices if device.layer_count}
    if not counts:
        yield Setting("-ngl", "0", "no layer goes on a GPU")
        yield Setting("-dev", "none", "nor do buffers for reading prompts")
        return
    layers, offloaded = len(job.checkpoint.layers), sum(counts.values())
    # The engine also numbers the layers that it does not load, which stand just before the head.
    counts[max(counts)] += job.checkpoint.unused_layer_count
    which = "every layer" if offloaded > layers else f"the last {offloaded - 1} of {layers} layers"
    yield Setting("-ngl", str(sum(counts.values())), f"{which} and the head" if offloaded > 1 else "the head alone")
    on_host = [layer for layer, (_, ram, disk) in enumerate(placed.layer_experts) if ram or disk]
    if on_host:
        yield Setting("-ncmoe", str(on_host[-1] + 1), "the experts of this many layers stay on the host")
    if len(counts) == 1:
        yield Setting("-sm", "none", "one GPU is used")
        yield Setting("-mg", str(min(counts)), "and this is it")
    else:
        split = ",".join(str(counts.get(index, 0)) for index in range(max(counts) + 1))
        yield Setting("-sm", "layer", "each GPU takes a run of layers")
        uneven = ", and those with no experts on the GPU are small" if on_host else ""
        yield Setting("-ts", split, f"it counts layers, not bytes{uneven}")


def _context_checkpoint_bytes(job: Job) -> int:
    """One copy of the windows and states, which the server saves since they cannot be rolled back."""
    caches = [layer.cache for layer in job.checkpoint.layers]
    windows = ((one.window, one.key_elements + one.value_elements) for one in caches if one.window)
    elements = sum(min(window, job.context) * each for window, each in windows)
    return elements * LlamaCpp.kv_block_bytes[job.kv_type] // _QUANTIZED_BLOCK + sum(one.state_bytes for one in caches)


def _host(job: Job, placed: Placement) -> Iterator[Setting]:
    spare_bytes = 0 if placed.tiers.disk.expert_count else placed.expert_cache_bytes - placed.tiers.ram.expert_bytes
    # These come first: without one, each turn of a chat may read the whole prompt again.
    if each_bytes := _context_checkpoint_bytes(job):
        count = min(spare_bytes // each_bytes, _DEFAULT_CONTEXT_CHECKPOINTS)
        spare_bytes -= count * each_bytes
        reason = f"the context checkpoints of {format_bytes(each_bytes)} that RAM is left for"
        yield Setting("-ctxcp", str(count), reason)
    if spare_bytes >> 20 < _DEFAULT_PROMPT_CACHE_MIB:
        yield Setting("-cram", str(spare_bytes >> 20), "the MiB of RAM that are left for caching prompts")
    if placed.tiers.disk.expert_count:
        yield Setting("--no-repack", None, "repacked experts are copies, which cannot be read back from the file")
