"""A launch as the YAML file that `run_mindformer.py` takes in graph mode."""

from collections.abc import Iterator
from typing import Any

from loadmaster.errors import InputError
from loadmaster.training.frameworks.degrees import degrees
from loadmaster.training.frameworks.features import has_experts
from loadmaster.training.frameworks.launch import Export, Launch
from loadmaster.training.frameworks.mindformers import DTYPES
from loadmaster.training.frameworks.mindformers.export_design import design_departures
from loadmaster.training.frameworks.mindformers.export_model import class_of, model_config
from loadmaster.training.frameworks.yaml_config import Noted, blank, document
from loadmaster.training.pipeline import PipelinePlacement
from loadmaster.units import GIB

_COLUMNS = ("input_ids", "labels", "loss_mask", "position_ids")
_LOSS_SCALE = {"type": "DynamicLossScaleUpdateCell", "loss_scale_value": 65536, "scale_factor": 2, "scale_window": 1000}
"""MindFormers' own default, which only fp16 needs."""


def write(launch: Launch) -> Export:
    """Raises InputError for a model or a setting that MindFormers does not have."""
    shape = model_config(launch.model, launch.seq_len)
    values, legacy = _values(launch, shape), "type" in shape
    notes = [
        f"Replace each FILL_IN, and start `run_mindformer.py --config FILE` on {launch.gpus} devices with msrun.",
        "The optimizer's settings, auxiliary losses and checkpoints keep MindFormers' defaults.",
    ]
    if class_of(shape) == "telechat3":
        notes.append("telechat3 is the class that builds a Llama-like model of any shape.")
    return document(
        launch, notes, [*_departures(launch, legacy=legacy), *design_departures(launch.model, class_of(shape))], values
    )


def without_model(launch: Launch, *, legacy: bool) -> dict[str, Any]:
    """The rest of the file's values, for a user who has a model class of their own."""
    return _values(launch, {"type": "theirs"} if legacy else {})


def _values(launch: Launch, shape: dict[str, Any]) -> dict[str, Any]:
    legacy, sizes, runtime = "type" in shape, degrees(launch), launch.runtime
    if refusal := next(_refusals(launch, shape), None):
        raise InputError(f"MindFormers {refusal}")
    placement = PipelinePlacement.from_counts(launch.layout.layer_counts, launch.layout.recompute_counts)
    recompute = placement.recompute if launch.layout.recomputes_some else launch.layout.recompute == "full"
    config = shape | {"offset": placement.offset, "pp_interleave_num": placement.vpp} | _kernels(launch, legacy=legacy)
    return {
        "run_mode": "train",
        "use_legacy": legacy,
        "use_parallel": True,
        "trainer": {"type": "CausalLanguageModelingTrainer", "model_name": launch.model.name},
        "runner_config": {
            "batch_size": sizes.micro_batch,
            "gradient_accumulation_steps": sizes.micro_batches if sizes.pp == 1 else 1,
        },
        "micro_batch_interleave_num": 1,
        **_parallelism(launch),
        "recompute_config": {"recompute": recompute, "select_recompute": False, "mp_comm_recompute": True},
        "model": {"model_config": config, **({"arch": {"type": "LlamaForCausalLM"}} if legacy else {})},
        "context": {
            "mode": 0,
            "max_device_memory": Noted(f"{launch.gpu.memory_bytes // GIB - 1}GB", "the device's, less its context"),
        },
        "runner_wrapper": {
            "type": "MFTrainOneStepCell",
            "scale_sense": _LOSS_SCALE if runtime.precision == "fp16" else 1.0,
            "use_clip_grad": True,
        },
        "optimizer": {"type": "AdamW"},
        "lr_schedule": {"type": "CosineWithWarmUpLR", "learning_rate": blank("the peak"), "total_steps": -1},
        "train_dataset": _dataset(launch),
        "train_dataset_task": {"type": "CausalLanguageModelDataset"},
    }


def _refusals(launch: Launch, shape: dict[str, Any]) -> Iterator[str]:
    runtime = launch.runtime
    if runtime.precision == "fp8":
        yield "does not train in precision fp8: plan with bf16"
    if runtime.loss != "plain":
        yield f"has no {runtime.loss} loss in graph mode: plan with loss=plain"
    if runtime.dispatcher != "alltoall" and has_experts(launch.model):
        yield f"has no dispatcher {runtime.dispatcher}: plan with alltoall"
    if not runtime.attention.startswith("flash") and "window_size" in shape:
        yield f"needs flash attention for sliding windows, not {runtime.attention}: plan with flash2"


def _departures(launch: Launch, *, legacy: bool) -> Iterator[str]:
    runtime = launch.runtime
    if runtime.attention not in ("flash2", "plain"):
        kernel = "its one flash kernel" if runtime.attention.startswith("flash") else "plain attention"
        yield f"MindFormers runs {kernel} in place of {runtime.attention}"
    if runtime.grad_precision != "fp32":
        yield f"MindFormers has {runtime.grad_precision} gradients only without an fp32 copy of the weights"
    if not runtime.settings.overlap and launch.gpus > 1:
        yield "MindSpore's compiler overlaps traffic with computation, which cannot be turned off here"
    if legacy and runtime.fused_pointwise:
        yield "LlamaConfig does not fuse its rotary embedding or its activation"


def _parallelism(launch: Launch) -> dict[str, Any]:
    sizes = degrees(launch)
    interleaving = {"pipeline_interleave": launch.layout.vpp != 1, "pipeline_scheduler": "1f1b"}
    return {
        "parallel_config": {
            "data_parallel": sizes.dp,
            "model_parallel": sizes.tp,
            "context_parallel": sizes.cp,
            "pipeline_stage": sizes.pp,
            "expert_parallel": sizes.ep,
            "micro_batch_num": sizes.micro_batches if sizes.pp > 1 else 1,
            "use_seq_parallel": bool(launch.layout.sequence_parallel),
            "vocab_emb_dp": False,
            **({"context_parallel_algo": "colossalai_cp"} if sizes.cp > 1 else {}),
        },
        "parallel": {
            "parallel_mode": 1,
            "full_batch": False,
            "dataset_strategy": [[sizes.dp, 1]] * len(_COLUMNS),
            "enable_alltoall": True,
            "enable_parallel_optimizer": sizes.zero == 1,
            "parallel_optimizer_config": {"gradient_accumulation_shard": False},
            **({"pipeline_config": interleaving} if sizes.pp > 1 else {}),
        },
    }


def _kernels(launch: Launch, *, legacy: bool) -> dict[str, Any]:
    runtime, ring = launch.runtime, launch.layout.cp != 1
    flash = runtime.attention.startswith("flash")
    config = {
        "seq_length": launch.seq_len,
        "input_sliced_sig": True,
        "compute_dtype": DTYPES[runtime.precision],
        "param_init_type" if legacy else "params_dtype": DTYPES[runtime.grad_precision],
        "use_flash_attention": flash,
        # Otherwise the causal mask is a square tensor, which the estimate has no room for.
        "use_attn_mask_compression": flash and not ring,
        "use_ring_attention": ring,
        "fused_rms_norm" if legacy else "fused_norm": runtime.fused_norm,
    }
    if not legacy:
        fused = runtime.fused_pointwise
        config["max_position_embeddings"] = launch.seq_len
        config |= {"hidden_act": "fusedswiglu" if fused else "silu", "apply_rope_fusion": fused}
    if has_experts(launch.model):
        config |= {"moe_grouped_gemm": True, "moe_token_dispatcher_type": "alltoall"}
    return config


def _dataset(launch: Launch) -> dict[str, Any]:
    steps = degrees(launch).steps
    return {
        "data_loader": {
            "type": "BlendedMegatronDatasetDataLoader",
            "datasets_type": "GPTDataset",
            "sizes": [steps * launch.global_batch, 0, 0] if steps else Noted(["FILL_IN", 0, 0], "rows to train on"),
            "config": {
                "seq_length": launch.seq_len,
                "data_path": Noted(["1", "FILL_IN"], "a weight, and the prefix of a Megatron .bin and .idx"),
                "split": "1, 0, 0",
                "eod_mask_loss": False,
                "reset_position_ids": False,
                "reset_attention_mask": False,
                "create_attention_mask": False,
            },
        },
        "input_columns": _COLUMNS,
        "construct_args_key": _COLUMNS,
        "drop_remainder": True,
    }
