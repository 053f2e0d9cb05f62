"""A launch as `TrainingArguments`, with Accelerate's FSDP2 config or the model's own tensor parallelism."""

from typing import Any

from loadmaster.errors import InputError
from loadmaster.training.frameworks import shell
from loadmaster.training.frameworks.degrees import degrees
from loadmaster.training.frameworks.launch import Export, Launch
from loadmaster.training.frameworks.python_code import call
from loadmaster.training.frameworks.transformers.program import Sharding, checkpointing, dtype, script
from loadmaster.training.frameworks.transformers.tuning import under_autocast

_SCATTER_EACH: dict[str, object] = {"accelerator_config": {"gradient_accumulation_kwargs": {"sync_each_batch": True}}}
"""Left to itself, the `Trainer` accumulates whole gradients on every GPU."""
_SUM_ONCE = [
    "# The replicas sum their gradients after the last micro-batch only.",
    "model.set_requires_all_reduce(self.accelerator.sync_gradients)",
]


def write(launch: Launch) -> Export:
    """Raises InputError for a layout or a setting that transformers does not have."""
    sizes = degrees(launch)
    if launch.runtime.grad_precision != "fp32":
        raise InputError(
            f"transformers has no grad_precision {launch.runtime.grad_precision}, since its weights are kept in fp32: "
            "plan with grad_precision fp32"
        )
    spread = _by_tensor if sizes.tp > 1 else _sharded if sizes.dp_shard * sizes.cp > 1 else _replicated
    sharding = spread(launch)
    if not launch.runtime.overlap_dp and launch.gpus > 1:
        sharding.departures.append("PyTorch always overlaps data-parallel traffic with computation")
    return script(launch, sharding)


def _formats(launch: Launch) -> dict[str, Any]:
    """Weights are trained in fp32. Frozen ones stay in the working format."""
    frozen = launch.runtime.has_frozen_weights
    return {"loading": {"dtype": dtype(launch.runtime.precision if frozen else "fp32")}, "upcasts": frozen}


def _replicated(launch: Launch) -> Sharding:
    """DistributedDataParallel, or one GPU. Accelerate refuses FSDP without a dimension to shard over."""
    return Sharding(
        # A vision tower gets no gradient from a row without an image.
        arguments=checkpointing(launch) | {"ddp_find_unused_parameters": launch.model.vision is not None},
        **_formats(launch),
        after_loading=under_autocast(launch.runtime, dtype(launch.runtime.precision)),
        imports=["import torch"],
        setup=["self.accelerator.ddp_handler.gradient_as_bucket_view = True"],
    )


def _sharded(launch: Launch) -> Sharding:
    """Accelerate's FSDP2, over the data and context ranks."""
    sizes, precision = degrees(launch), launch.runtime.precision
    fsdp = call(
        "dict",
        version=2,
        reshard_after_forward=sizes.zero == 3,
        auto_wrap_policy="TRANSFORMER_BASED_WRAP",
        activation_checkpointing=launch.layout.recompute == "full",
        cpu_offload=launch.runtime.offload != "none",
        cpu_ram_efficient_loading=launch.runtime.quantization == "none",
        state_dict_type="SHARDED_STATE_DICT",
    )
    # "alltoall" is the ring; the default gathers all keys and values first.
    ring = {"cp_handler": call("TorchContextParallelConfig", cp_comm_strategy="alltoall")} if sizes.cp > 1 else {}
    mesh = call(
        "ParallelismConfig", dp_replicate_size=sizes.replicas, dp_shard_size=sizes.dp_shard, cp_size=sizes.cp, **ring
    )
    policy = call("MixedPrecisionPolicy", param_dtype=dtype(precision), reduce_dtype=dtype("fp32"))
    return Sharding(
        arguments={"fsdp": True, "fsdp_config": fsdp, "parallelism_config": mesh, **_SCATTER_EACH},
        **_formats(launch),
        imports=[
            "import torch",
            "from accelerate import ParallelismConfig",
            *(["from accelerate.utils import TorchContextParallelConfig"] if ring else []),
            "from torch.distributed.fsdp import MixedPrecisionPolicy",
        ],
        setup=[
            "# Accelerate would reduce the gradients in the working format.",
            f"policy = {policy}",
            "self.accelerator.state.fsdp_plugin.mixed_precision_policy = policy",
        ],
        before_pass=_SUM_ONCE if sizes.replicas > 1 else [],
        # With it, only the first rank reads the weights into its host's memory.
        prelude=shell.exports({"ACCELERATE_USE_FSDP": "true"}),
        before_saving=[
            "# Checkpoints are in shards, and the Trainer saves no model from those.",
            'trainer.accelerator.state.fsdp_plugin.set_state_dict_type("FULL_STATE_DICT")',
        ],
    )


def _by_tensor(launch: Launch) -> Sharding:
    """The model splits and shards itself as it loads, and Accelerate leaves it alone."""
    sizes = degrees(launch)
    mesh = call(
        "DistributedConfig",
        tp_size=sizes.tp,
        # Its own plan leaves an embedding whole unless it is tied.
        tp_plan={"model.embed_tokens": "embedding_rowwise"},
        fsdp_size=sizes.dp_shard,
        dp_replicate_size=sizes.replicas,
        fsdp_mixed_precision=launch.runtime.precision == "bf16",
        **({"fsdp_plan": {"model.layers.*": "keep_full_weight"}} if sizes.zero == 2 and sizes.dp > 1 else {}),
    )
    return Sharding(
        arguments=checkpointing(launch) | _SCATTER_EACH,
        loading={"dtype": dtype("fp32"), "distributed_config": mesh},
        imports=["import torch", "from transformers.distributed import DistributedConfig"],
        before_pass=_SUM_ONCE if sizes.replicas > 1 else [],
    )
