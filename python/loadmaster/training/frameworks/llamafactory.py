"""The command `llamafactory-cli train`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

from msgspec.structs import replace

from loadmaster.errors import InputError
from loadmaster.files import read_json
from loadmaster.models import Model
from loadmaster.models.modules import linear_modules
from loadmaster.training.frameworks.framework import Launch, Sources
from loadmaster.training.frameworks.trl import learning_rate
from loadmaster.training.frameworks.tuner import RUNTIME, Config, Keys, Names, Tuner, module_names, reached, sign
from loadmaster.training.layout import Layout
from loadmaster.training.runtime import RuntimeConfig
from loadmaster.units import shown

_INDEX = "dataset_info.json"
_KERNELS = {"eager": "disabled", "sdpa": "sdpa", "flash_attention_2": "fa2"}
_BITS = {"nf4": 4, "int8": 8}
_COLUMNS = {"conversations": "messages", "instruction": "prompt", "input": "query", "output": "response"}
_COLUMNS["completion"] = "response"
_ROLES = {"role_tag": "role", "content_tag": "content", "user_tag": "user", "assistant_tag": "assistant"}


class LlamaFactory(Tuner, frozen=True):
    """Its chunked loss is Liger Kernel's, and it has templates of its own."""

    ACCEPTS: ClassVar = {
        **Tuner.ACCEPTS,
        "state_precision": ("mixed", "bf16"),
        "activation_offload": (False,),
        "attention": ("plain", "fused-softmax", "flash1", "flash2"),
    }
    METHODS: ClassVar = ("sft", "dpo")
    FILE_SIGN: ClassVar = sign(r"stage(?=\W+[a-z]+\b)|finetuning_type|cutoff_len|lora_target|dataset_dir|template")
    NAMES: ClassVar = Names(seq_len="cutoff_len")
    DEFAULTS: ClassVar = {"cutoff_len": 2048, "per_device_train_batch_size": 8, "num_train_epochs": 3, "lora_rank": 8}
    REPLACES: ClassVar = {
        "neat_packing": ("packing",),
        "disable_gradient_checkpointing": ("fsdp_config.activation_checkpointing",),
    }
    UNPRICED: ClassVar = (
        *("use_dora", "additional_target", "use_unsloth", "use_unsloth_gc", "use_galore", "use_apollo", "use_badam"),
        *("val_size", "max_samples", "ref_model", "pref_loss", "torch_compile", "fp8", "use_muon"),
    )
    UPCASTS: ClassVar = True

    def lacks(self, runtime: RuntimeConfig) -> str | None:
        if runtime.method == "dpo" and (runtime.loss == "chunked" or not runtime.reference):
            return "DPO with a chunked loss" if runtime.reference else "DPO with a precomputed reference"
        return super().lacks(runtime)

    def states_all_linear(self, targets: set[str], model: Model) -> bool:
        return False

    def own_keys(self, runtime: RuntimeConfig, layout: Layout, model: Model, kernel: str) -> Keys:
        keys: Keys = {
            "stage": runtime.method,
            "finetuning_type": "lora" if runtime.lora_rank else "full",
            "pure_bf16": runtime.state_precision == "bf16",
            "flash_attn": _KERNELS.get(kernel, "auto"),
            "disable_gradient_checkpointing": layout.recompute != "full",
            "enable_liger_kernel": runtime.loss == "chunked",
            "neat_packing": runtime.packing,
            "quantization_bit": _BITS.get(runtime.quantization),
        }
        if not runtime.lora_rank:
            return keys | (
                {"freeze_vision_tower": False, "freeze_multi_modal_projector": False} if model.vision else {}
            )
        is_all = set(runtime.lora_targets) == reached(linear_modules(model), model)
        return keys | {
            "lora_rank": runtime.lora_rank,
            "lora_target": "all" if is_all else ",".join(module_names(runtime)),
        }

    def start(self, launch: Launch) -> tuple[Keys, list[str], list[str]]:
        from loadmaster.training.frameworks.export import blank, companion

        runtime, sources, departures = launch.runtime, launch.sources, []
        keys: Keys = {"do_train": True, "dataset": blank(f"its name in {_INDEX}"), "output_dir": "outputs"}
        keys |= {"learning_rate": learning_rate(runtime), "lora_alpha": runtime.lora_rank or None}
        notes = [f"Run: {'FORCE_TORCHRUN=1 ' if runtime.deepspeed else ''}llamafactory-cli train FILE"]
        if sources.data:
            entry = {"file_name": str(Path(sources.data).absolute()), **_entry(sources)}
            index = companion(sources.data, _INDEX, [json.dumps({"planned": entry}, indent=2)])
            keys |= {"dataset": "planned", "dataset_dir": str(index.parent)}
            notes.append(f"It finds its data through {index}, which was written with it.")
            if sources.is_chat and "prompt" in dict(sources.fields):
                departures.append("LLaMA-Factory reads an answer as one turn and not a list, so convert the rows")
        return keys, notes, departures

    def stated(self, config: Config, method: str | None) -> dict[str, Any]:
        stage = method or config.word("stage") or "sft"
        bits = {str(bits): name for name, bits in _BITS.items()}
        stated: dict[str, Any] = {
            "method": "sft" if stage == "pt" else stage,
            "state_precision": "bf16" if config.flag("pure_bf16") else "mixed",
            "kernel": {"disabled": "eager", "fa2": "flash", "fa3": "flash"}.get(config.word("flash_attn") or ""),
            "recompute": not config.flag("disable_gradient_checkpointing"),
            "packing": config.flag("neat_packing") or config.flag("packing", default=stage == "pt"),
            "loss": "chunked" if config.flag("enable_liger_kernel") and stage in ("sft", "pt") else "plain",
            "reference": True,
            "keeps": {"loss": config.flag("use_dft_loss") or config.flag("use_eaft_loss"), "packing": stage == "pt"},
            "quantization": bits.get(given := str(config.get("quantization_bit") or "none"), given),
        }
        if (kind := config.word("finetuning_type") or "lora") not in ("lora", "full"):
            raise InputError(f"its finetuning_type is {shown(kind)}, and only lora and full are estimated")
        if kind == "lora":
            targets = config.get("lora_target") or "all"
            stated |= {"lora_rank": config.count("lora_rank"), "lora_targets": targets}
        return stated | ({"precision": "bf16"} if config.flag("pure_bf16") else {})

    def data_files(self, config: Config) -> Iterator[tuple[object, object]]:
        folder, names = Path(str(config.get("dataset_dir") or "data")), config.get("dataset") or ""
        index = config.find(folder / _INDEX)
        entries = read_json(index) if index else {}
        for name in map(str.strip, map(str, names if isinstance(names, list) else str(names).split(","))):
            entry = entries.get(name) if isinstance(entries, dict) else None
            yield folder / str(entry["file_name"]) if isinstance(entry, dict) and "file_name" in entry else name, None


def _entry(sources: Sources) -> dict[str, object]:
    """How `dataset_info.json` describes rows with these fields."""
    if "text" in (fields := dict(sources.fields)):
        raise InputError("LLaMA-Factory fine-tunes on exchanges and not on plain text: plan for trl or axolotl")
    columns = {_COLUMNS.get(name, name): key for name, key in fields.items()}
    if sources.is_chat and "prompt" in fields:
        columns["messages"] = columns.pop("prompt")
    entry: dict[str, object] = {"formatting": "sharegpt" if "messages" in columns else "alpaca", "columns": columns}
    entry |= {"tags": _ROLES} if "messages" in columns and "conversations" not in fields else {}
    return entry | ({"ranking": True} if "chosen" in columns else {})


VERSIONS = (
    LlamaFactory(
        name="llamafactory",
        version="0.9.5",
        runtime=replace(RUNTIME, fuses_linear_loss=True, packing_window=1000, pad_multiple=8),
    ),
)
