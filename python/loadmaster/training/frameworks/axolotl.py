"""The command `axolotl train`."""

from collections.abc import Iterator
from typing import Any, ClassVar

from msgspec.structs import replace

from loadmaster.errors import InputError
from loadmaster.hardware.gpu import Gpu
from loadmaster.models import Model
from loadmaster.training.frameworks.framework import Constraints, Launch, has_experts
from loadmaster.training.frameworks.trl import GRPO_DEFAULTS, grpo_departures, grpo_keys, grpo_stated, learning_rate
from loadmaster.training.frameworks.tuner import RUNTIME, Config, Keys, Names, Tuner, peft_targets, sign
from loadmaster.training.layout import Layout
from loadmaster.training.runtime import RuntimeConfig
from loadmaster.units import shown

_LIGER, _FUSED_LOSS = "axolotl.integrations.liger.LigerPlugin", "liger_fused_linear_cross_entropy"
_KERNELS = {
    "flash_attention": "flash",
    "flex_attention": "flex",
    "xformers_attention": "flash",
    "sdp_attention": "sdpa",
    "eager_attention": "eager",
}
_SHAREGPT = {"message_property_mappings": {"role": "from", "content": "value"}}
_NO_LIGER = ("use_dft", "use_eaft", "tiled_mlp", "tensor_parallel_size")
_SHARE = "vllm.gpu_memory_utilization"


class Axolotl(Tuner, frozen=True):
    """Its chunked loss is Liger Kernel's."""

    ACCEPTS: ClassVar = {**Tuner.ACCEPTS, "state_precision": ("mixed", "bf16")}
    FILE_SIGN: ClassVar = sign("base_model")
    NAMES: ClassVar = Names(
        "base_model", "revision_of_model", "sequence_len", "micro_batch_size", "num_epochs", "optimizer"
    )
    DEFAULTS: ClassVar = {"sequence_len": 512, "micro_batch_size": 1, "num_epochs": 1, "bf16": "auto", _SHARE: 0.9}
    DEFAULTS |= {f"trl.{key}": value for key, value in GRPO_DEFAULTS.items()}
    REPLACES: ClassVar = {
        "attn_implementation": tuple(_KERNELS),
        "gradient_checkpointing": ("fsdp_config.activation_checkpointing", "selective_checkpointing"),
        "liger_glu_activation": ("liger_swiglu",),
        "gradient_accumulation_steps": ("batch_size",),
        "sample_packing": ("batch_flattening",),
        _FUSED_LOSS: ("liger_cross_entropy",),
    }
    UNPRICED: ClassVar = (
        *("peft_use_dora", "lora_modules_to_save", "lora_target_parameters", "unfrozen_parameters", "gptq", "fp8"),
        *("tensor_parallel_size", "context_parallel_size", "dp_replicate_size", "tiled_mlp", "batch_flattening"),
        *("torch_compile", "pretraining_dataset", "quantize_moe_experts", "batch_size"),
        *("val_set_size", "expert_parallel_size", "selective_checkpointing"),
    )
    OVERSIZE: ClassVar = ("drop", "truncate")

    def constraints_for(self, gpu: Gpu, model: Model, runtime: RuntimeConfig, seq_len: int) -> Constraints:
        """It refuses FSDP2 for DPO over a quantized base, and offloads only the activations that checkpoints keep."""
        constraints = super().constraints_for(gpu, model, runtime, seq_len)
        if runtime.activation_offload and self.only_advisable:
            constraints = replace(constraints, recompute=("full",))
        is_refused = runtime.method == "dpo" and runtime.quantization != "none" and not runtime.deepspeed
        return replace(constraints, zero=(0,)) if is_refused and self.only_advisable else constraints

    def lacks(self, runtime: RuntimeConfig) -> str | None:
        is_lacking = runtime.method != "sft" and runtime.loss == "chunked"
        return f"{runtime.method.upper()} with a chunked loss" if is_lacking else super().lacks(runtime)

    def fsdp_keys(self, *, offloads: bool) -> Keys:
        return {"fsdp_version": 2, "fsdp_config.offload_params": offloads}

    def own_keys(self, runtime: RuntimeConfig, layout: Layout, model: Model, kernel: str) -> Keys:
        keys: Keys = {
            "attn_implementation": kernel,
            "gradient_checkpointing": layout.recompute == "full",
            "activation_offloading": runtime.activation_offload or None,
            "sample_packing": runtime.packing,
            "pad_to_sequence_len": runtime.packing or runtime.pad_multiple > self.runtime.pad_multiple or None,
            "rl": None if runtime.method == "sft" else runtime.method,
            "precompute_ref_log_probs": (runtime.method == "dpo" and not runtime.reference) or None,
        }
        if runtime.loss == "chunked":
            kernels = (_FUSED_LOSS, "liger_rms_norm", "liger_glu_activation", "liger_rope")
            keys |= {"plugins": [_LIGER], **dict.fromkeys(kernels, True)}
        if runtime.lora_rank:
            targets = peft_targets(runtime, model)
            is_all = targets == "all-linear" and not has_experts(model)  # Its own switch finds only linear modules.
            keys |= {
                "adapter": "qlora" if runtime.quantization == "nf4" else "lora",
                "load_in_4bit": runtime.quantization == "nf4",
                "load_in_8bit": runtime.quantization == "int8",
                "lora_r": runtime.lora_rank,
                "lora_target_linear": is_all,
                "lora_target_modules": None if is_all else targets,
            }
        return keys | (grpo_keys(runtime, "trl.", _SHARE) if runtime.method == "grpo" else {})

    def start(self, launch: Launch) -> tuple[Keys, list[str], list[str]]:
        from loadmaster.training.frameworks.export import blank, data_of

        runtime, fields, departures = launch.runtime, dict(launch.sources.fields), grpo_departures(launch)
        turns = next((name for name in ("prompt", "conversations", "messages", "instruction") if name in fields), "")
        chat = {"field_messages": fields.get(turns, "messages"), **(_SHAREGPT if turns == "conversations" else {})}
        entry: Keys
        if runtime.method == "dpo":
            pair = {f"field_{name}": fields.get(name, name) for name in ("chosen", "rejected")}
            entry = (
                {"type": "chat_template.default", **chat, **pair} if turns else {"type": "chat_template.argilla_chat"}
            )
        elif runtime.method == "grpo":
            entry = {}
        elif "text" in fields:
            entry = {"type": "completion", "field": fields["text"]}
        elif turns == "instruction":
            entry = {"type": "alpaca"}
            departures.append("axolotl puts alpaca's own prompt around each row, and not the chat template")
        elif turns == "prompt":
            if launch.sources.is_chat:
                raise InputError("axolotl reads a chat from one field: join prompt and completion, or plan for trl")
            formats = dict.fromkeys(("format", "no_input_format"), "{instruction}")
            entry = {"type": {"field_instruction": fields["prompt"], "field_output": fields["completion"], **formats}}
        else:
            entry = {"type": "chat_template", **chat}
        keys: Keys = {
            "datasets": [{"path": data_of(launch.sources), **entry}],
            "excess_length_strategy": {"error": "raise"}.get(launch.oversize or "", launch.oversize),
            "output_dir": "outputs",
            "learning_rate": learning_rate(runtime),
            "lora_alpha": runtime.lora_rank or None,
            "trl.reward_funcs": [blank("").value] if runtime.method == "grpo" else None,
        }
        return keys, ["Run: axolotl train FILE"], departures

    def stated(self, config: Config, method: str | None) -> dict[str, Any]:
        plugins = str(config.get("plugins"))
        has_liger = "liger" in plugins and config.flag(_FUSED_LOSS)
        is_cut = "cut_cross_entropy" in plugins and config.flag("cut_cross_entropy", default=True)
        scorer = next(filter(config.flag, ("reward_model", "process_reward_model")), None)
        method = method or config.word("rl") or scorer or "sft"
        method = {"ipo": "dpo", "gdpo": "grpo"}.get(method, method)
        is_chunked = method == "sft" and (has_liger or is_cut or config.flag("chunked_cross_entropy"))
        older = next((kernel for key, kernel in _KERNELS.items() if config.flag(key)), None)
        stated: dict[str, Any] = {
            "method": method,
            "state_precision": "bf16",
            "kernel": config.word("attn_implementation") or older,
            "recompute": config.is_on("gradient_checkpointing"),
            "activation_offload": config.is_on("activation_offloading")
            or "offload" in str(config.get("gradient_checkpointing")),
            "packing": config.flag("sample_packing"),
            "loss": "chunked" if is_chunked else "plain",
            "reference": not config.flag("precompute_ref_log_probs"),
            "keeps": {"loss": any(map(config.matters, _NO_LIGER)), "packing": config.has("processor_type")},
            "oversize": {"raise": "error"}.get(word := config.word("excess_length_strategy") or "drop", word),
        }
        if (adapter := config.word("adapter") or "") not in ("", "lora", "qlora"):
            raise InputError(f"its adapter is {shown(adapter)}, and only lora and qlora are estimated")
        if adapter:
            targets = "all" if config.flag("lora_target_linear") else config.get("lora_target_modules")
            stated |= {"lora_rank": config.count("lora_r"), "lora_targets": targets}
        if not (config.is_on("bf16") or config.is_on("fp16")):  # These load 16 bits without autocast.
            stated["precision"] = "bf16" if config.flag("bfloat16") else "fp16" if config.flag("float16") else "fp32"
        return stated | (grpo_stated(config, "trl.", _SHARE) if method == "grpo" else {})

    def data_files(self, config: Config) -> Iterator[tuple[object, object]]:
        for each in config.entries("datasets"):
            files = each.get("data_files") or each.get("path")
            field = None if config.has("rl") else each.get("field_messages") or each.get("field")
            field = None if field in ("messages", "conversations", "text") else field
            yield from ((path, field) for path in (files if isinstance(files, list) else [files]))


VERSIONS = (
    Axolotl(
        name="axolotl",
        version="0.21",
        runtime=replace(RUNTIME, fuses_linear_loss=True, packing_window=100_000, pad_multiple=64),
    ),
)
