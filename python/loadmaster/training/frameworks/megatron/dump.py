"""The arguments that Megatron prints when it starts, as the flags that would give them."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import TypeAlias

from loadmaster.hardware.gpu_fields import MAX_GPUS
from loadmaster.training.frameworks.megatron.flags import DEEPSPEED_CONFIG, DEFAULTS, LISTS, OFF, ON, is_switch
from loadmaster.training.frameworks.megatron.found import Found
from loadmaster.training.frameworks.megatron.versions import DIALECTS
from loadmaster.units import parse_count

Dump: TypeAlias = dict[str, str]
"""The arguments that matter, as they were printed."""

_START, _END, _VOCABULARY = "-- arguments --", "-- end of arguments --", "padded vocab (size: "
# Launchers put a rank, a host or a time before each line.
_ENTRY = re.compile(r"(?<![a-z0-9_])([a-z][a-z0-9_]{0,63})\s+\.{2,}\s*(.*)")
_COLOUR_OR_CONTROL = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|[\x00-\x08]")
_LONGEST_LINE = 2**16

_RENAMED = {
    "fp8": "--fp8-format",
    "fp4": "--fp4-format",
    "layernorm_epsilon": "--norm-epsilon",
    "microbatch_group_size_per_vp_stage": "--microbatch-group-size-per-virtual-pipeline-stage",
    "use_custom_fsdp": "--use-megatron-fsdp",
}
_TURNED_OFF_BY = {
    "add_bias_linear": "--disable-bias-linear",
    "apply_rope_fusion": "--no-rope-fusion",
    "bias_swiglu_fusion": "--no-bias-swiglu-fusion",
    "create_attention_mask_in_dataloader": "--no-create-attention-mask-in-dataloader",
    "masked_softmax_fusion": "--no-masked-softmax-fusion",
    "overlap_p2p_comm": "--no-overlap-p2p-communication",
    "torch_fsdp2_reshard_after_forward": "--torch-fsdp2-no-reshard-after-forward",
    "yarn_correction_range_round_to_int": "--no-yarn-correction-range-round-to-int",
}
_FLAG_OF = {flag[2:].replace("-", "_"): flag for flag in DEFAULTS if flag.startswith("--")} | _RENAMED
_KEPT = {*_FLAG_OF, *_TURNED_OFF_BY, "world_size", "virtual_pipeline_model_parallel_size"}
_KEPT |= {dialect.dumps for dialect in DIALECTS.values() if dialect.dumps}
_IN_EVERY_DUMP = {"tensor_model_parallel_size", "micro_batch_size", "world_size"}


def find_dump(pieces: Iterable[str]) -> Dump | None:
    """A log's last whole dump, if it has one. The log is never held whole."""
    whole, current, is_open = dict[str, str](), dict[str, str](), True
    for line in _lines(pieces):
        if _START in line:
            current, is_open = {}, True
        elif _END in line:
            whole, is_open = current if current.keys() >= _IN_EVERY_DUMP else whole, False
        elif size := re.match("[0-9]+", line.partition(_VOCABULARY)[2]):
            current["vocab_size"] = size[0]  # The tokenizer is built after the dump.
        elif is_open and (entry := _ENTRY.search(line)) and entry[1] in _KEPT:
            current[entry[1]] = entry[2].strip()
    # A dump without its last line is whole if it reaches `world_size`, which is nearly the last in the alphabet.
    return current if current.keys() >= _IN_EVERY_DUMP else whole or None


def _lines(pieces: Iterable[str]) -> Iterator[str]:
    """The lines of those pieces that may hold part of a dump."""
    rest = ""
    for piece in chain(pieces, "\n"):
        text, _, rest = (rest + piece).rpartition("\n")
        rest = rest[-_LONGEST_LINE:]
        if _may_matter(text):
            for line in filter(_may_matter, text.splitlines()):
                yield _COLOUR_OR_CONTROL.sub("", line[:_LONGEST_LINE])


def _may_matter(text: str) -> bool:
    return ".." in text or " arguments -" in text or _VOCABULARY in text


def read_dump(dump: Dump) -> Found:
    """The flags behind what `find_dump` returned."""
    entries = {name: value for name, value in dump.items() if value not in ("", "[]")}
    flags = {
        flag: _value(flag, entries[name]) for name, flag in _FLAG_OF.items() if entries.get(name, "None") != "None"
    }
    flags |= {flag: ON for name, flag in _TURNED_OFF_BY.items() if entries.get(name) == "False"}
    # Megatron overwrites these before it prints them.
    if entries.get("virtual_pipeline_model_parallel_size", "None") == "None":
        flags.pop("--no-overlap-p2p-communication", None)
    if flags.get("--position-embedding-type") != "rope":
        flags.pop("--no-rope-fusion", None)
    if flags.get("--expert-tensor-parallel-size") == flags.get("--tensor-model-parallel-size"):
        flags.pop("--expert-tensor-parallel-size", None)
    if flags.get("--tensor-parallel-num-weight-shards") == flags.get("--tensor-model-parallel-size"):
        flags.pop("--tensor-parallel-num-weight-shards", None)
    if flags.get("--bf16") == ON and flags.pop("--accumulate-allreduce-grads-in-fp32", ON) == OFF:
        flags["--grad-reduce-in-bf16"] = ON
    if flags.get("--deepspeed") != ON:  # Its fork prints a stage either way.
        flags.pop("--zero-stage", None)
    flags.pop(DEEPSPEED_CONFIG, None)
    if entries.get("use_megatron_fsdp") == "True":
        flags["--use-megatron-fsdp"] = ON
    version = [version for version, dialect in DIALECTS.items() if dialect.dumps in (None, *entries)][-1]
    return Found(flags, parse_count(entries.get("world_size"), "world_size", most=MAX_GPUS), version)


def _value(flag: str, printed: str) -> str:
    """From Python's way of printing a value to the command line's."""
    if is_switch(flag):
        return ON if printed == "True" else OFF
    if flag in LISTS:
        return " ".join(re.findall(r"[^\s\[\]',]+", printed))
    dtypes = {"torch.float32": "fp32", "torch.bfloat16": "bf16", "torch.float16": "fp16"}
    return dtypes.get(printed, re.sub(r"^(AttnBackend|PositionEmbeddingType)\.", "", printed))
