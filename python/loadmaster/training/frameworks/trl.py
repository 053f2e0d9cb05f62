"""The commands `trl sft`, `trl dpo` and `trl grpo`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

from msgspec.structs import replace

from loadmaster.errors import naming
from loadmaster.files.documents import edited_yaml
from loadmaster.hardware.gpu import Gpu
from loadmaster.models import Model
from loadmaster.training.frameworks.framework import Edits, Launch, Sources, StatedRun, has_recurrent
from loadmaster.training.frameworks.tuner import RUNTIME, Config, Keys, Tuner, peft_targets, sign
from loadmaster.training.layout import Layout
from loadmaster.training.runtime import RuntimeConfig

GRPO_DEFAULTS = {"num_generations": 8, "max_completion_length": 512, "num_iterations": 1}
_SIGNS = {
    "grpo": (*GRPO_DEFAULTS, "reward_funcs", "reward_model_name_or_path", "use_vllm", "vllm_mode"),
    "dpo": ("beta", "precompute_ref_log_probs", "f_divergence_type", "label_smoothing", "sync_ref_model"),
    "sft": ("packing", "assistant_only_loss", "completion_only_loss", "dataset_text_field", "eos_token"),
}
"""Its files do not state the method."""


class Trl(Tuner, frozen=True):
    """It always takes the loss in tiles."""

    ACCEPTS: ClassVar = {**Tuner.ACCEPTS, "loss": ("chunked",)}
    FILE_SIGN: ClassVar = sign("model_name_or_path")
    DEFAULTS: ClassVar = {"max_length": 1024, "per_device_train_batch_size": 8, "num_train_epochs": 3, "bf16": True}
    DEFAULTS |= {"lora_r": 16, "vllm_gpu_memory_utilization": 0.3, **GRPO_DEFAULTS}
    REPLACES: ClassVar = {
        "activation_checkpointing": ("gradient_checkpointing", "fsdp_config.activation_checkpointing"),
        "dtype": ("model_init_kwargs.dtype",),
        "attn_implementation": ("model_init_kwargs.attn_implementation",),
    }
    UNPRICED: ClassVar = (
        *("use_dora", "lora_modules_to_save", "lora_target_parameters", "padding_free", "use_liger_kernel"),
        *("torch_compile", "parallelism_config", "accelerate_config", "chat_template_path", "torch_dtype"),
        *("reward_model_name_or_path", "steps_per_generation", "generation_batch_size"),
        *("vllm_tensor_parallel_size", "max_seq_length", "auto_find_batch_size"),
    )

    def runtime_for(self, gpu: Gpu, model: Model, *, packs_samples: bool) -> RuntimeConfig:
        """Where `sdpa` is cuDNN's, it pads to few lengths. A recurrent mixer takes its packed sequences as one."""
        multiple = 128 if gpu.architecture.startswith(("hopper", "blackwell")) else 1
        runtime = super().runtime_for(gpu, model, packs_samples=packs_samples)
        return replace(runtime, pad_multiple=multiple, packed_padding="none" if has_recurrent(model) else "longest")

    def misreads(self, sources: Sources) -> bool:
        fields = {name: key for name, key in sources.fields if name != "text"}
        is_foreign = any(name != key or name in ("conversations", "instruction") for name, key in fields.items())
        return is_foreign or sources.is_sharegpt

    def keys(self, launch: Launch, kernel: str) -> Keys:
        """GRPO has no limit on a sequence."""
        return super().keys(launch, kernel) | ({"max_length": None} if launch.runtime.method == "grpo" else {})

    def own_keys(self, runtime: RuntimeConfig, layout: Layout, model: Model, kernel: str) -> Keys:
        is_wide = runtime.state_precision == "fp32" or (runtime.precision == "fp16" and not runtime.lora_rank)
        dtype = {"bf16": "bfloat16", "fp16": "float16"}.get("fp32" if is_wide else runtime.precision, "float32")
        keys: Keys = {
            "dtype": dtype,
            "attn_implementation": kernel,
            "activation_checkpointing": layout.recompute == "full",
            "activation_offloading": runtime.activation_offload or None,
            "use_peft": runtime.lora_rank > 0,
        }
        if runtime.lora_rank:
            keys |= {"lora_r": runtime.lora_rank, "lora_target_modules": peft_targets(runtime, model)}
        if runtime.quantization != "none":
            keys |= {"load_in_4bit": runtime.quantization == "nf4", "load_in_8bit": runtime.quantization == "int8"}
        if runtime.quantization == "nf4":  # FSDP shards only what is stored as floats.
            keys |= {"use_bnb_nested_quant": True, "bnb_4bit_quant_storage": dtype if layout.zero else None}
        if runtime.method == "grpo":
            return keys | grpo_keys(runtime, "", "vllm_gpu_memory_utilization")
        is_sft = runtime.method == "sft"
        return keys | ({"packing": runtime.packing} if is_sft else {"precompute_ref_log_probs": not runtime.reference})

    def lacks(self, runtime: RuntimeConfig) -> str | None:
        is_lacking = runtime.method == "grpo" and runtime.activation_offload
        return "GRPO with offloaded activations" if is_lacking else super().lacks(runtime)

    def start(self, launch: Launch) -> tuple[Keys, list[str], list[str]]:
        from loadmaster.training.frameworks.export import blank, data_of

        runtime, sources, notes = launch.runtime, launch.sources, []
        if sources.data and self.misreads(sources):
            notes.append(
                f"TRL would misread {sources.data}, so its data is a converted copy, which was written with it."
            )
            sources = Sources(data=_converted(sources))
        text = dict(sources.fields).get("text")
        path = Path(sources.data or "data.json")
        builder = next((kind for kind in ("parquet", "arrow") if f".{kind}" in path.suffixes), "json")
        dataset = {"path": builder, "data_files": data_of(sources)} if path.suffix else {"path": sources.data}
        keys: Keys = {"datasets": [dataset], "dataset_text_field": text, "output_dir": "outputs"}
        if runtime.lora_rank:
            keys |= {"lora_alpha": runtime.lora_rank, "lora_dropout": 0.0, "learning_rate": learning_rate(runtime)}
        if runtime.method == "grpo":
            keys["reward_funcs"] = blank("a list of names or import paths, such as [accuracy_reward]")
        processes = f" --nproc_per_node {min(launch.gpus, launch.gpu.gpus_per_node)}"
        return keys, [f"Run: trl {runtime.method} --config FILE{processes}", *notes], grpo_departures(launch)

    def stated(self, config: Config, method: str | None) -> dict[str, Any]:
        method = method or next((name for name, keys in _SIGNS.items() if any(map(config.has, keys))), None)
        dtype = config.word("model_init_kwargs.dtype") or config.word("dtype") or "float32"
        checkpointing = "gradient_checkpointing" if config.has("gradient_checkpointing") else "activation_checkpointing"
        stated: dict[str, Any] = {
            "method": method,
            "state_precision": "fp32" if dtype == "float32" else "bf16",
            "kernel": config.word("model_init_kwargs.attn_implementation") or config.word("attn_implementation"),
            "recompute": config.flag(checkpointing, default=True),
            "activation_offload": config.flag("activation_offloading"),
            "packing": config.flag("packing"),
            "loss": "chunked",
            "keeps": {"packing": config.is_null("max_length")},
            "reference": not config.flag("precompute_ref_log_probs"),
        }
        if config.flag("use_peft"):
            stated |= {"lora_rank": config.count("lora_r"), "lora_targets": config.get("lora_target_modules")}
        return stated | (grpo_stated(config, "", "vllm_gpu_memory_utilization") if method == "grpo" else {})

    def edits(self, run: StatedRun, launch: Launch) -> Edits:
        if not (own := self._misread_in(run)):
            return super().edits(run, launch)
        return super().edits(run, launch) | {"datasets": (str(own.data), _converted(own, writes=False))}

    def edited(self, run: StatedRun, launch: Launch) -> str:
        text = super().edited(run, launch)
        if not (own := self._misread_in(run)):
            return text
        return edited_yaml(text, {"datasets": [{"path": "json", "data_files": _converted(own)}], "dataset_name": None})

    def _misread_in(self, run: StatedRun) -> Sources | None:
        """The file's one dataset, if it has to be converted."""
        own = (held := run.options.get("lengths")) and held.sources
        return own if own and own.data and self.misreads(own) else None

    def data_files(self, config: Config) -> Iterator[tuple[object, object]]:
        for each in config.entries("datasets") or [{"path": config.get("dataset_name")}]:
            files = each.get("data_files") or each.get("path")
            files = files.get("train") if isinstance(files, dict) else files
            yield from (
                (path, config.get("dataset_text_field")) for path in (files if isinstance(files, list) else [files])
            )


def _converted(sources: Sources, *, writes: bool = True) -> str:
    """The path of the same rows as TRL reads them. Its own file can rename nothing."""
    from loadmaster.files.lengths import read_rows
    from loadmaster.files.lengths.texts import Texts, Wanted
    from loadmaster.training.frameworks.export import companion

    def lines() -> Iterator[str]:
        parts = read_rows(Path(str(sources.data)), Wanted(dict(sources.fields).get("messages"), has_tokenizer=True))
        for part in (part for part in parts if isinstance(part, Texts)):
            for at in range(len(part.sizes[part.shape.needed[0]])):
                with naming(part.where(at)):
                    row = part.shape.for_trl(part.record(at))
                yield json.dumps(row, default=str)

    return str(companion(str(sources.data), "train.jsonl", lines() if writes else None))


def learning_rate(runtime: RuntimeConfig) -> float:
    """TRL's default, and ten times that for adapters, as its manual advises."""
    full, adapted = (2e-5, 2e-4) if runtime.method == "sft" else (1e-6, 1e-5)
    return adapted if runtime.lora_rank else full


def grpo_keys(runtime: RuntimeConfig, within: str, share: str) -> Keys:
    """GRPO's keys, each after `within`. `share` is that of vLLM's memory."""
    keys: Keys = {
        "num_generations": runtime.generations,
        "max_completion_length": runtime.completion_len,
        "num_iterations": runtime.iterations,
        "beta": 0.001 if runtime.reference else 0.0,  # DeepSeek-R1's.
        "use_vllm": runtime.vllm_share != 0,
    }
    is_colocated = keys["use_vllm"] and runtime.vllm_mode != "server"
    if keys["use_vllm"]:
        keys["vllm_mode"] = "colocate" if is_colocated else "server"
        keys["vllm_enable_sleep_mode"] = runtime.vllm_mode == "sleep"
    return {within + key: value for key, value in keys.items()} | {share: runtime.vllm_share if is_colocated else None}


def grpo_stated(config: Config, within: str, share: str) -> dict[str, Any]:
    """The options that those keys come to."""
    mode = config.word(f"{within}vllm_mode") or "colocate"
    sleeps = mode == "colocate" and config.flag(f"{within}vllm_enable_sleep_mode")
    return {
        "generations": config.count(f"{within}num_generations"),
        "completion_len": config.count(f"{within}max_completion_length"),
        "iterations": config.count(f"{within}num_iterations"),
        "reference": config.number(f"{within}beta") > 0,
        "vllm_share": config.get(share) if config.flag(f"{within}use_vllm") else 0,
        "vllm_mode": "sleep" if sleeps else mode,
    }


def grpo_departures(launch: Launch) -> list[str]:
    """How a run of GRPO may differ from its plan."""
    is_cut = launch.runtime.method == "grpo" and launch.oversize == "truncate"
    return ["GRPO cuts no prompt, so shorten any that is too long in the data"] if is_cut else []


VERSIONS = (
    Trl(name="trl", version="1.20", runtime=replace(RUNTIME, loss="chunked", tiles_loss=True, packing_window=1000)),
)
