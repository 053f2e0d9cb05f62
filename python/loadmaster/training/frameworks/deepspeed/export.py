"""A launch as DeepSpeed's JSON, and the `Trainer` program that states what the JSON cannot."""

import json

from loadmaster.training.frameworks import shell
from loadmaster.training.frameworks.degrees import degrees
from loadmaster.training.frameworks.launch import Export, Launch
from loadmaster.training.frameworks.python_code import Code
from loadmaster.training.frameworks.transformers.program import Sharding, checkpointing, dtype, script

_FILE = "loadmaster_deepspeed.json"
_LARGEST_BUCKET = 500_000_000
"""DeepSpeed's default, in elements."""
_ADAPTERS_BUCKET = 5_000_000


def write(launch: Launch) -> Export:
    """Raises InputError for a setting that DeepSpeed or the `Trainer` does not have."""
    runtime = launch.runtime
    # "auto" takes --max_grad_norm. It stays out of the file, so that `deepspeed.initialize` takes that as it is.
    config = Code(f'json.loads(Path(__file__).with_name("{_FILE}").read_text()) | {{"gradient_clipping": "auto"}}')
    sharding = Sharding(
        arguments=checkpointing(launch) | {"deepspeed": config},
        loading={"dtype": dtype(runtime.precision)},
        imports=["import json", "import torch", "from pathlib import Path"],
        prelude=shell.write_file(_FILE, json.dumps(_config(launch), indent=2)),
    )
    if runtime.offload != "none":
        # DeepSpeed refuses the Trainer's optimizer, and builds its own for the host from the same arguments.
        adam = {"type": "AdamW", "params": dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")}
        sharding.arguments["deepspeed"] = Code(f"{config} | {json.dumps({'optimizer': adam})}")
    return script(launch, sharding)


def _config(launch: Launch) -> dict[str, object]:
    runtime, sizes = launch.runtime, degrees(launch)
    return {
        "train_batch_size": launch.global_batch,
        "train_micro_batch_size_per_gpu": sizes.micro_batch,
        "gradient_accumulation_steps": sizes.micro_batches,
        "bf16": {"enabled": runtime.precision == "bf16"},
        "fp16": {"enabled": runtime.precision == "fp16"},
        "data_types": {"grad_accum_dtype": runtime.grad_precision},
        "communication_data_type": runtime.grad_precision,
        "zero_optimization": {"stage": sizes.zero, **(_buffers(launch) if sizes.zero else {}), **_offload(launch)},
    }


def _offload(launch: Launch) -> dict[str, object]:
    keys = {"none": (), "optimizer": ("offload_optimizer",), "parameters": ("offload_optimizer", "offload_param")}
    return {key: {"device": "cpu", "pin_memory": True} for key in keys[launch.runtime.offload]}


def _buffers(launch: Launch) -> dict[str, object]:
    """The estimate allows for one layer's gradients on their way, and for two layers' weights gathered."""
    model = launch.model
    embeddings = model.vocab * model.hidden * (1 if model.tied else 2)
    layer = (model.parameters - model.vision_parameters - embeddings) // len(model.layer_order)
    # Adapters are so small that a bucket of a layer's size would stay nearly empty.
    bucket = min(-(-layer // 2), _ADAPTERS_BUCKET if launch.runtime.lora_rank else _LARGEST_BUCKET)
    buffers: dict[str, object] = {
        "overlap_comm": launch.runtime.overlap_dp,
        "reduce_scatter": True,
        "contiguous_gradients": True,
        # One bucket fills while the other is sent.
        "reduce_bucket_size": bucket,
    }
    if launch.layout.zero == 3:
        buffers |= {
            "stage3_prefetch_bucket_size": layer if launch.runtime.overlap_dp else 0,
            "stage3_max_live_parameters": 2 * layer,
            "stage3_max_reuse_distance": 2 * layer,
            "stage3_gather_16bit_weights_on_model_save": True,
        }
    return buffers
