"""A launch as the YAML file that nanotron's `run_train.py` takes."""

from collections.abc import Iterator
from typing import Any

from loadmaster.errors import InputError
from loadmaster.models.design import Design, Rotary
from loadmaster.training.frameworks.degrees import degrees
from loadmaster.training.frameworks.features import filled_window, has_experts
from loadmaster.training.frameworks.launch import Export, Launch
from loadmaster.training.frameworks.nanotron import biases, has_qkv_biases, needs_qwen2
from loadmaster.training.frameworks.yaml_config import Noted, blank, document

_DTYPES = {"bf16": "bfloat16", "fp16": "float16"}


def write(launch: Launch) -> Export:
    """Raises InputError for a model or a setting that nanotron does not have."""
    if lack := next(_lacks(launch), None):
        raise InputError(f"nanotron cannot build {launch.model.name}, because of {lack}: plan it for transformers")
    layout, runtime, sizes, shape = launch.layout, launch.runtime, degrees(launch), _model_config(launch)
    if refusal := next(_refusals(launch), None):
        raise InputError(f"nanotron {refusal}")
    split = ", ".join(map(str, (layout.layer_counts or ((),))[0]))
    values = {
        "general": {"project": launch.model.name},
        "parallelism": {
            "dp": sizes.dp,
            "tp": sizes.tp,
            "pp": Noted(sizes.pp, f"nanotron places {split} layers") if sizes.pp > 1 else 1,
            "context_parallel_size": sizes.cp,
            "expert_parallel_size": sizes.ep,
            "pp_engine": "afab" if layout.schedule == "gpipe" else "1f1b",
            "tp_mode": "REDUCE_SCATTER" if layout.sequence_parallel or sizes.tp == 1 else "ALL_REDUCE",
            "tp_linear_async_communication": runtime.overlap_tp,
            "tp_recompute_allgather": not runtime.holds_gathered_inputs,
            "recompute_layer": layout.recompute == "full",
        },
        "tokens": {
            "sequence_length": launch.seq_len,
            "micro_batch_size": sizes.micro_batch,
            "batch_accumulation_per_replica": sizes.micro_batches,
            "train_steps": sizes.steps or blank("the length of the run"),
        },
        "model": {
            "dtype": _DTYPES[runtime.precision],
            "init_method": {"std": blank("of the first weights; or replace std by the path of a checkpoint")},
            "model_config": shape,
        },
        "optimizer": {"zero_stage": sizes.zero, "accumulate_grad_in_fp32": runtime.grad_precision == "fp32", **_ADAM},
        "tokenizer": {"tokenizer_name_or_path": blank("the one that made the data")},
        "data_stages": [{"name": "training", "start_training_step": 1, "data": _DATA}],
        "checkpoints": {"checkpoints_path": blank("a folder"), "checkpoint_interval": blank("in steps")},
        "logging": {"iteration_step_info_interval": 1},
    }
    notes = [
        f"Replace each FILL_IN, and start `run_train.py --config-file FILE` on {launch.gpus} GPUs with torchrun and "
        "CUDA_DEVICE_MAX_CONNECTIONS=1.",
    ]
    return document(launch, notes, list(_departures(launch)), values)


# nanotron has no defaults for these, so they are those of PyTorch's AdamW.
_ADAM = {
    "optimizer_factory": {
        "name": "adamW",
        "torch_adam_is_fused": True,
        "adam_beta1": 0.9,
        "adam_beta2": 0.999,
        "adam_eps": 1e-8,
    },
    "weight_decay": 0.01,
    "clip_grad": blank("the largest norm, or null"),
    "learning_rate_scheduler": {
        "learning_rate": blank("the peak"),
        "lr_warmup_style": "linear",
        "lr_decay_style": "linear",
    },
}
_DATA = {"dataset": {"dataset_folder": blank("tokenized as a Nanoset")}, "seed": None}


def _lacks(launch: Launch) -> Iterator[str]:
    """Its Llama and its Qwen2 differ only in a window and in biases on queries, keys and values."""
    model, layer = launch.model, launch.model.layers[0]
    attention = layer.attention
    has = {
        "its vision tower": model.vision,
        "its experts, which nanotron neither splits nor spreads": has_experts(model),
        "its latent attention": attention.latent,
        "its learned positions": model.learned_positions,
        "its MLP without a gate": not layer.gated,
        "its query and key norms": attention.qk_norm,
        "the width of its heads": {attention.head_dim, attention.value_dim} != {model.hidden // attention.heads},
        "its mix of layers": len({(filled_window(kind, launch.seq_len), kind.mlp_width) for kind in model.layers}) > 1,
        "its norms or biases": (biases(model) and not has_qkv_biases(model))
        or (layer.norms, model.other_parameters) != (2, model.hidden),
    }
    return (lack for lack, holds in has.items() if holds)


def _model_config(launch: Launch) -> dict[str, Any]:
    model, layer = launch.model, launch.model.layers[0]
    window = filled_window(layer, launch.seq_len)
    design = model.design or Design()
    rotary = design.rotary or Rotary()
    known = {"hidden_act": design.activation, "rms_norm_eps": design.norm_eps, "rope_theta": rotary.base}
    qwen2 = {"is_qwen2_config": True, "attention_bias": has_qkv_biases(model), "sliding_window_size": window}
    return {
        **(qwen2 | {"log_attn_probs": False} if needs_qwen2(model, launch.seq_len) else {"is_llama_config": True}),
        "num_hidden_layers": len(model.layer_order),
        "hidden_size": model.hidden,
        "intermediate_size": layer.mlp_width,
        "num_attention_heads": layer.attention.heads,
        "num_key_value_heads": layer.attention.kv_heads,
        "vocab_size": model.vocab,
        "tie_word_embeddings": model.tied,
        "max_position_embeddings": launch.seq_len,
        **{key: value for key, value in known.items() if value is not None},
        "_attn_implementation": "flash_attention_2",
    }


def _refusals(launch: Launch) -> Iterator[str]:
    runtime = launch.runtime
    if runtime.precision not in _DTYPES:
        yield f"does not train in precision {runtime.precision}: plan with bf16"
    if not runtime.attention.startswith("flash"):
        yield f"has only flash attention, not {runtime.attention}: plan with flash2"
    if runtime.loss != "plain":
        yield f"has no {runtime.loss} loss: plan with loss=plain"


def _departures(launch: Launch) -> Iterator[str]:
    runtime = launch.runtime
    if runtime.attention != "flash2":
        yield f"nanotron runs flash2 in place of {runtime.attention}"
    if runtime.precision == "fp16":
        yield "nanotron does not scale the loss, so fp16 gradients may vanish"
    if runtime.grad_precision != "fp32":
        yield f"nanotron has {runtime.grad_precision} gradients only without an fp32 copy of the weights"
    if not runtime.overlap_dp and launch.layout.dp != 1:
        yield "nanotron always reduces gradients beside the backward pass"
    if launch.model.dropout:
        yield "nanotron has no dropout"
    if (design := launch.model.design) is None:
        yield "the model is known only by its shape, so its activation, norms and positions are nanotron's defaults"
    elif design.rotary and design.rotary.scaling:
        yield f"nanotron runs without the model's {design.rotary.scaling} scaling of rotary positions"
    if design and design.rotary and design.rotary.share != 1:
        yield f"nanotron rotates the whole of each head, and the model only {design.rotary.share:g} of it"
