"""A launch as a script that writes torchtitan's config module and runs it."""

import re
from collections.abc import Iterator
from itertools import chain, count, islice

from loadmaster.errors import InputError
from loadmaster.training.frameworks import shell
from loadmaster.training.frameworks.degrees import degrees
from loadmaster.training.frameworks.launch import Export, Launch
from loadmaster.training.frameworks.python_code import Code, call, indented
from loadmaster.training.frameworks.torchtitan import LOSS_CHUNKS, design
from loadmaster.training.frameworks.torchtitan.matching import Match, match
from loadmaster.training.frameworks.torchtitan.model_spec import model_spec, uses_deepep
from loadmaster.training.layout import SlotCounts

_MODULE = "loadmaster_titan"
_USAGE = "Run it on every node. Its arguments go to torchtitan, such as --checkpoint.enable."
_NEEDS = {
    "HF_ASSETS": "the folder with the tokenizer",
    "DATASET": "the name of a dataset that torchtitan knows",
    "LEARNING_RATE": "the peak learning rate",
}
_SCHEDULES = {"1f1b": "1F1B", "interleaved": "Interleaved1F1B", "gpipe": "GPipe"}
_CHECKPOINTS = {"none": "None", "selective": "SelectiveAC.Config()", "full": "FullAC.Config()"}
_IMPORTS = {
    "dataclasses": ("replace",),
    "torchtitan.components.loss": ("ChunkedLossWrapper", "CrossEntropyLoss"),
    "torchtitan.components.optimizer": ("default_adamw",),
    "torchtitan.components.quantization": ("Float8GroupedExpertsConverter", "Float8LinearConverter"),
    "torchtitan.config": ("CompileConfig", "ParallelismConfig", "TrainingConfig"),
    "torchtitan.distributed.activation_checkpoint": ("FullAC", "SelectiveAC"),
    "torchtitan.hf_datasets.text_datasets": ("HuggingFaceTextDataLoader",),
    "torchtitan.models": ("deepseek_v3", "gpt_oss", "llama3", "qwen3"),
    "torchtitan.models.common": ("RMSNorm", "RoPE"),
    "torchtitan.models.common.moe": ("TokenChoiceTopKRouter",),
    "torchtitan.trainer": ("Trainer",),
}


def write(launch: Launch) -> Export:
    """Raises InputError for a model or a setting that torchtitan does not have."""
    found = match(launch.model)
    _check(launch)
    config = "def plan():\n" + indented(f"return {_config(launch)}")
    functions = f"{model_spec(launch, found)}\n\n\n{config}"
    run = f'-m torchtitan.train --module {_MODULE} --config plan "$@"'
    return shell.script(
        launch,
        _USAGE,
        list(_departures(launch, found)),
        shell.needs(_NEEDS),
        shell.write_file(f"{_MODULE}.py", f"{_imports(functions)}\n\n\n{functions}"),
        shell.command([*shell.torchrun(launch), run]),
    )


def module_names(layer_counts: SlotCounts) -> list[list[str]]:
    """The modules of each slot, in the model's order."""
    layers = (f"layers.{index}" for index in count())
    slots = [list(islice(layers, size)) for size in chain.from_iterable(layer_counts)]
    slots[0].insert(0, "tok_embeddings")
    slots[-1] += ["norm", "lm_head"]
    return slots


def _check(launch: Launch) -> None:
    runtime, cp = launch.runtime, degrees(launch).cp
    if runtime.precision == "fp16":
        instead = "precision bf16" if launch.gpu.has_bf16 else "precision fp32, or for another framework"
        raise InputError(f"torchtitan has no precision fp16: plan with {instead}")
    if runtime.grad_precision != "fp32":
        raise InputError(f"torchtitan has no grad_precision {runtime.grad_precision}: plan with grad_precision fp32")
    if runtime.loss == "fused":
        raise InputError("torchtitan has no fused loss: plan with loss chunked or plain")
    if runtime.loss == "chunked" and launch.seq_len % (cp * LOSS_CHUNKS):
        raise InputError(
            f"seq_len is {launch.seq_len}, which torchtitan's chunked loss cannot cut into {LOSS_CHUNKS} equal "
            f"pieces at cp={cp}: plan with a multiple of {cp * LOSS_CHUNKS}, or with loss plain"
        )


def _departures(launch: Launch, found: Match) -> Iterator[str]:
    model, runtime, sizes = launch.model, launch.runtime, degrees(launch)
    yield from design.departures(model, found)
    if runtime.attention not in ("flash2", "flash3"):
        yield f"torchtitan has no {runtime.attention} attention, and runs FlexAttention"
    if not runtime.overlap_dp:
        yield "torchtitan always overlaps its traffic with computation"
    if uses_deepep(launch) and sizes.pp > 1:
        yield f"torchtitan sizes DeepEP's buffer for all {sizes.micro_batches} micro-batches of a pipeline"


def _config(launch: Launch) -> Code:
    sizes = degrees(launch)
    # A pipeline splits the local batch. Without one, the trainer accumulates local batches up to the global one.
    local_batch = sizes.micro_batch * (sizes.micro_batches if sizes.pp > 1 else 1)
    training = call(
        "TrainingConfig",
        seq_len=launch.seq_len,
        global_batch_size=launch.global_batch,
        local_batch_size=local_batch,
        **({"steps": sizes.steps} if sizes.steps else {}),
        dtype="float32",
        mixed_precision_param="float32" if launch.runtime.precision == "fp32" else "bfloat16",
        mixed_precision_reduce="float32",
        enable_cpu_offload=launch.runtime.offload != "none",
        disable_cuda_graphs=True,
    )
    return call(
        "Trainer.Config",
        model_spec=Code("model_spec()"),
        hf_assets_path=Code('os.environ["HF_ASSETS"]'),
        dataloader=call("HuggingFaceTextDataLoader.Config", dataset=Code('os.environ["DATASET"]')),
        optimizer=call("default_adamw", lr=Code('float(os.environ["LEARNING_RATE"])')),
        training=training,
        parallelism=_parallelism(launch),
        activation_checkpoint=Code(_CHECKPOINTS[launch.layout.recompute or "none"]),
        compile=call("CompileConfig", enable=True, components=["model", "loss"], enable_async_tensor_parallel=False),
        loss=_loss(launch),
    )


def _parallelism(launch: Launch) -> Code:
    layout, sizes = launch.layout, degrees(launch)
    pipeline: dict[str, object] = {}
    if sizes.pp > 1 and layout.layer_counts:
        pipeline = {
            "pipeline_parallel_schedule": _SCHEDULES[layout.schedule or "1f1b"],
            "pipeline_parallel_microbatch_size": sizes.micro_batch,
            "module_fqns_per_model_part": module_names(layout.layer_counts),
        }
    return call(
        "ParallelismConfig",
        data_parallel_replicate_degree=sizes.replicas,
        data_parallel_shard_degree=sizes.dp_shard,
        # "always" would free the head as well, and a pipeline's stages, which the estimate keeps gathered.
        fsdp_reshard_after_forward="default" if sizes.zero == 3 and sizes.pp == 1 else "never",
        tensor_parallel_degree=sizes.tp,
        enable_sequence_parallel=bool(layout.sequence_parallel),
        context_parallel_degree=sizes.cp,
        context_parallel_load_balancer="headtail",
        expert_parallel_degree=sizes.ep,
        pipeline_parallel_degree=sizes.pp,
        **pipeline,
    )


def _loss(launch: Launch) -> Code:
    kind = "deepseek_v3.MTPLoss" if launch.model.mtp_layers else "CrossEntropyLoss"
    plain = call(f"{kind}.Config", global_vocab_size=launch.model.vocab)
    if launch.runtime.loss == "chunked":
        return call("ChunkedLossWrapper.Config", num_chunks=LOSS_CHUNKS, loss_fn=plain)
    return plain


def _imports(source: str) -> str:
    used = set(re.findall(r"\w+", source))
    by_module = {module: [name for name in names if name in used] for module, names in _IMPORTS.items()}
    lines = (f"from {module} import {', '.join(names)}" for module, names in by_module.items() if names)
    return "\n".join(["import os", *lines])
