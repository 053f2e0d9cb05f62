"""llama.cpp, which places whole tensors, and is set up by the flags of `llama-server` (checked on build 9222)."""

from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar

from loadmaster.frameworks.engines.engine import Engine, Job
from loadmaster.frameworks.shell import quote
from loadmaster.inputs.checkpoint import Checkpoint
from loadmaster.inputs.reading import read_builtin
from loadmaster.records.errors import warn
from loadmaster.records.placement import Placement, Setting

_UNKNOWN_FILE = "MODEL.gguf"
_USUAL_PROMPT_CACHE_MIB = 8192
# A flag beats its twin, but these add to the flags, or have none in the command.
_MOVES_WEIGHTS = (
    *("LLAMA_ARG_N_CPU_MOE", "LLAMA_ARG_CPU_MOE", "LLAMA_ARG_OVERRIDE_TENSOR", "LLAMA_ARG_DEVICE"),
    *("LLAMA_ARG_SWA_FULL", "LLAMA_ARG_KV_OFFLOAD", "LLAMA_ARG_NO_KV_OFFLOAD", "LLAMA_ARG_NO_MMAP", "LLAMA_ARG_MLOCK"),
)


class LlamaCpp(Engine):
    """Runs of layers on each GPU, with the experts of the first layers on the host."""

    name, core_name = "llama.cpp", "llama_cpp"
    # A weight lies in one socket's memory, and every thread reads it from there.
    places_layers, spans_sockets = True, False
    setting_names = (
        *("-m", "-hf", "-hff", "-c", "-np", "-t", "-ctk", "-ctv", "-fa", "-ub", "-fit"),
        *("-ngl", "-dev", "-ncmoe", "-sm", "-mg", "-ts", "-cram", "--no-repack"),
    )
    switches = ("--no-repack",)
    kv_block_bytes: ClassVar[Mapping[str, int]] = {
        **{"f16": 64, "bf16": 64, "f32": 128, "q8_0": 34},
        **{"q5_1": 24, "q5_0": 22, "q4_1": 20, "q4_0": 18, "iq4_nl": 18},
    }
    baseline = "with whole layers on the GPUs (-ngl alone)"

    def doubts(self, checkpoint: Checkpoint) -> list[str]:
        if checkpoint.file_format != "gguf":
            return ["llama.cpp reads GGUF only: convert the checkpoint, and plan again, since its sizes will change."]
        known = read_builtin("llama_cpp.json")
        if checkpoint.location == "estimate" or checkpoint.family in known["architectures"]:
            return []
        family = checkpoint.family or "a model that names no architecture"
        return [f"llama.cpp cannot run {family} as of its build {known['build']}, though a later one may."]

    def settings(self, job: Job, placed: Placement) -> list[Setting]:
        return [*_model(job.checkpoint), *_basics(job), *_offload(job, placed), *_host(placed)]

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

    def shell_lines(self, settings: Sequence[Setting]) -> list[str]:
        return [quote(*self.command(settings))]


def _model(checkpoint: Checkpoint) -> Iterator[Setting]:
    if checkpoint.file_format != "gguf" or checkpoint.location == "estimate":
        yield Setting("-m", _UNKNOWN_FILE, "put the path of the GGUF here")
    elif checkpoint.location == "hub":
        yield Setting("-hf", checkpoint.source.partition("@")[0].partition(":")[0], "downloads it from the Hub")
        yield Setting("-hff", checkpoint.hub_file, "the file that was planned for")
    else:
        yield Setting(
            "-m", checkpoint.source, "the first part finds the others" if checkpoint.file_count > 1 else "the model"
        )


def _basics(job: Job) -> Iterator[Setting]:
    yield Setting("-c", str(job.context), "the context that the KV cache was sized for")
    yield Setting("-np", "1", "one sequence has all of it")
    yield Setting("-t", str(job.machine.cores), "one thread for each physical core")
    yield Setting("-ctk", job.kv_type, "the type of the cached keys")
    yield Setting("-ctv", job.kv_type, "and of the values")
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
    on_host = [layer for layer, (_, *others) in enumerate(placed.layer_experts) if any(others)]
    if on_host:
        yield Setting("-ncmoe", str(on_host[-1] + 1), "the experts of this many layers stay on the host")
    if len(counts) == 1:
        yield Setting("-sm", "none", "one GPU is used")
        yield Setting("-mg", str(min(counts)), "and this is it")
    else:
        split = ",".join(str(counts.get(index, 0)) for index in range(max(counts) + 1))
        yield Setting("-sm", "layer", "each GPU takes a run of layers")
        uneven = ", and those with no experts on the GPU are small" * bool(on_host)
        yield Setting("-ts", split, f"it counts layers, not bytes{uneven}")


def _host(placed: Placement) -> Iterator[Setting]:
    spare_mib = (
        0 if placed.tiers.disk.expert_count else (placed.expert_cache_bytes - placed.tiers.ram.expert_bytes) >> 20
    )
    if spare_mib < _USUAL_PROMPT_CACHE_MIB:
        yield Setting("-cram", str(spare_mib), "the MiB of RAM that are left for caching prompts")
    if placed.tiers.disk.expert_count:
        yield Setting("--no-repack", None, "repacked experts are copies, which cannot be read back from the file")
