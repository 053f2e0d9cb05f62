"""A launch as a script that runs Megatron-LM."""

import shlex
from collections.abc import Iterator
from itertools import chain, groupby

from msgspec.structs import replace

from loadmaster.training.frameworks.export import WIDTH, hybridep_variables, required, script, write_file
from loadmaster.training.frameworks.framework import (
    Export,
    Launch,
    has_biased_experts,
    has_experts,
    is_compressed,
    is_hybrid,
    is_indexed,
    selective_modules,
)
from loadmaster.training.frameworks.megatron import flags
from loadmaster.training.frameworks.megatron.model import left_out, model_flags
from loadmaster.training.frameworks.megatron.tuning import PROGRAM, tuning_flags
from loadmaster.training.runtime import LOW_PRECISIONS

_FSDP = {2: "optim_grads", 3: "optim_grads_params"}
"""Its strategy at each ZeRO stage that needs it."""
_OFFLOADED = ("attn_norm qkv_linear core_attn attn_proj mlp_norm", " expert_fc1 moe_act")
"""Every module whose input can wait on the host, and those that only experts have."""
_PACKAGES = {"deepep": "DeepEP", "hybridep": "DeepEP's HybridEP", "gated-delta": "fla-core", "mamba2": "mamba-ssm"}
_EVAL_INTERVAL = 1000
"""The default of 0.15. Version 0.16 has none, and divides by it."""
_WITHOUT_APEX = """\
# The output layer raises without this extension of Apex's, unless the fusion is off.
python -c 'import importlib.util, sys; sys.exit(not importlib.util.find_spec("fused_weight_gradient_mlp_cuda"))' ||
    set -- --no-gradient-accumulation-fusion "$@"\
"""


def write(launch: Launch, backend: str, *, has_multicast: bool) -> Export:
    """`backend` is that of attention."""
    departures, entry = list[str](), "pretrain_hybrid.py" if is_hybrid(launch.model) else "pretrain_gpt.py"
    launch = _as_it_starts(launch)
    groups = model_flags(launch, departures)
    if missing := " and ".join(left_out(launch, groups)):
        entry = required(flags.MODEL_SCRIPT, "a training script that builds the whole model")
        departures.append(
            f"the flags give {launch.model.name} without {missing}, so set {flags.MODEL_SCRIPT} to a "
            "script like pretrain_gpt.py that builds the rest"
        )
    groups += (flags.as_text(group, launch.framework.version) for group in _run_flags(launch, backend))
    sections = ["\n".join(_environment(launch, has_multicast=has_multicast)), _WITHOUT_APEX]
    if launch.runtime.has_frozen_weights:
        groups.append(flags.as_text(tuning_flags(launch, departures), launch.framework.version))
        sections.append(write_file(flags.TUNER, PROGRAM))
        entry = f"{flags.TUNER} {entry}"
    return script(launch, _usage(launch), departures, sections, [*chain(*map(_lines, groups)), '"$@"'], entry)


def _as_it_starts(launch: Launch) -> Launch:
    """Without the settings that this layout excludes."""
    runtime, ranks = launch.runtime, _expert_ranks(launch)
    # A group of one rank has no traffic to speed up, and DeepEP refuses it.
    is_alone = ranks == 1 and not (runtime.cuda_graphs == "full" and has_experts(launch.model))
    return replace(launch, runtime=replace(runtime, dispatcher="alltoall") if is_alone else runtime)


def _expert_ranks(launch: Launch) -> int:
    return (launch.layout.ep or 1) * (launch.layout.expert_tp or 1) if has_experts(launch.model) else 1


def _usage(launch: Launch) -> str:
    yours = ["the data (--data-path)", "the tokenizer (--tokenizer-type)", "the learning rate (--lr)"]
    if launch.runtime.has_frozen_weights:
        yours.append("the weights (--pretrained-checkpoint)")
    if launch.tokens is None:
        yours.append("the length (--train-iters)")
    if has_experts(launch.model):
        yours.append("the load balancing (--moe-aux-loss-coeff)")
    used = {launch.runtime.dispatcher, *(layer.recurrent.kind for layer in launch.model.layer_kinds if layer.recurrent)}
    needs = ["Transformer Engine", *(_PACKAGES[name] for name in _PACKAGES if name in used)]
    needs += ["Megatron-Bridge"] if launch.runtime.lora_rank else []
    return (
        f"Run it on every node, in the folder of Megatron-LM, with {', '.join(needs)} installed. Its arguments go on "
        f"to Megatron: give {', '.join(yours[:-1])} and {yours[-1]}."
    )


def _lines(group: dict[str, str]) -> list[str]:
    lines: list[str] = []
    for flag, value in group.items():
        text = shlex.join([flag, *([] if value == flags.ON else value.split() if flag in flags.LISTS else [value])])
        if lines and len(lines[-1]) + len(text) < WIDTH:
            lines[-1] += f" {text}"
        else:
            lines.append(text)
    return lines


def _environment(launch: Launch, *, has_multicast: bool) -> Iterator[str]:
    layout, runtime = launch.layout, launch.runtime
    if layout.zero in _FSDP:
        yield f"# FSDP needs several connections, and refuses to start with one.\nunset {flags.CONNECTIONS}"
    elif runtime.overlap_ep:
        yield f"# The experts' traffic needs connections of its own.\nexport {flags.CONNECTIONS}=32"
    elif (layout.tp, layout.cp) != (1, 1) and not launch.gpu.architecture.startswith("blackwell"):
        yield f"# One connection starts each collective before the product that hides it.\nexport {flags.CONNECTIONS}=1"
    if launch.runtime.overlap_tp and not has_multicast:
        yield "# Without CUDA multicast, the overlap of tensor-parallel traffic needs CUDA IPC."
        yield f"export {flags.SKIP_MULTICAST}=1"
    if launch.runtime.attention == "plain":
        yield "export NVTE_MASKED_SOFTMAX_FUSION=0"
    if runtime.dispatcher == "hybridep":
        yield hybridep_variables(launch, _expert_ranks(launch))
    if runtime.cuda_graphs != "none":
        yield "# Graphs and the allocator's expandable segments go together only so.\nexport NCCL_GRAPH_REGISTER=0"
    if runtime.cuda_graphs == "full" and has_experts(launch.model):
        yield "export NVTE_CUTEDSL_FUSED_GROUPED_MLP=1"
    if runtime.activation_offload:
        yield "# Otherwise Transformer Engine offloads the weights too.\nexport NVTE_CPU_OFFLOAD_V1=1"


def _run_flags(launch: Launch, backend: str) -> Iterator[flags.Wanted]:
    """Each group starts a line. Norms, rotary positions and the activation are fused unless a flag says otherwise."""
    layout, runtime, is_sparse = launch.layout, launch.runtime, has_experts(launch.model)
    is_fp8, is_fp4 = runtime.precision in ("fp8", "mxfp8"), runtime.precision == "nvfp4"
    is_sharded, offloads = layout.zero != 0, runtime.offload != "none"
    yield {
        "--seq-length": launch.seq_len,
        "--global-batch-size": launch.global_batch,
        "--micro-batch-size": layout.micro_batch,
        "--train-iters": launch.steps,
    }
    yield {
        # No kernel reads it, and every worker would build seq_len squared floats for each sequence.
        flags.NO_DENSE_MASK: True,
        "--dataloader-inter-document-masking": runtime.packs_samples,
        "--eval-interval": launch.framework.version == "0.16" and _EVAL_INTERVAL,
    }
    yield {
        "--tensor-model-parallel-size": layout.tp,
        "--sequence-parallel": layout.sequence_parallel,
        "--context-parallel-size": layout.cp,
        "--expert-model-parallel-size": is_sparse and layout.ep,
        "--expert-tensor-parallel-size": is_sparse and layout.expert_tp,
        "--pipeline-model-parallel-size": layout.pp,
        flags.LAYOUT: layout.pp != 1 and not is_hybrid(launch.model) and _layout_text(launch),
    }
    most = max(chain(*layout.recompute_counts or [[0]]))
    if layout.recompute == "selective":
        modules = selective_modules(launch.model, runtime)
        yield {"--recompute-granularity": "selective", "--recompute-modules": " ".join(modules)}
    elif layout.recompute == "full" and most:
        # `uniform` takes groups of layers, and has crashed on a virtual stage that the group's size does not divide.
        method, count = ("block", most) if layout.recomputes_some else ("uniform", 1)
        yield {"--recompute-granularity": "full", "--recompute-method": method, "--recompute-num-layers": count}
    yield {
        "--use-distributed-optimizer": is_sharded,
        "--num-distributed-optimizer-instances": is_sharded and launch.replicas > 1 and launch.replicas,
        "--use-megatron-fsdp": layout.zero in _FSDP,
        "--data-parallel-sharding-strategy": _FSDP.get(layout.zero or 0),
        "--ckpt-format": layout.zero in _FSDP and "fsdp_dtensor",
    }
    yield {
        "--optimizer": runtime.optimizer == "muon" and "muon",
        "--optimizer-cpu-offload": offloads,
        "--optimizer-offload-fraction": offloads and "1.0",
        "--use-precision-aware-optimizer": offloads or runtime.state_precision == "bf16",
        **dict.fromkeys(flags.MOMENTS, runtime.state_precision == "bf16" and "bf16"),
    }
    if runtime.activation_offload:
        yield {flags.OFFLOAD: True, "--offload-modules": "".join(_OFFLOADED[: 1 + is_sparse])}
    yield {
        "--bf16": runtime.precision in ("bf16", *LOW_PRECISIONS),
        "--fp16": runtime.precision == "fp16",
        # With a scale for each block, gradients need no wider range.
        "--fp8-format": is_fp8 and ("hybrid" if runtime.fp8_recipe in ("tensorwise", "delayed") else "e4m3"),
        "--fp8-recipe": is_fp8 and runtime.fp8_recipe,
        "--fp8-param-gather": is_fp8 and is_sharded,
        "--reuse-grad-buf-for-mxfp8-param-ag": is_fp8 and runtime.fp8_recipe == "mxfp8" and layout.zero == 1,
        "--fp4-format": is_fp4 and "e2m1",
        "--fp4-recipe": is_fp4 and "nvfp4",
        "--fp4-param-gather": is_fp4 and is_sharded,
        "--accumulate-allreduce-grads-in-fp32": runtime.grad_precision == "fp32" != runtime.precision,
        "--grad-reduce-in-bf16": runtime.grad_precision == "bf16",
        "--megatron-fsdp-main-grads-dtype": layout.zero in _FSDP and runtime.grad_precision,
    }
    yield {
        "--transformer-impl": "transformer_engine",
        "--attention-backend": backend,
        "--flash-attention-version": backend == "flash" and 2,
        "--no-masked-softmax-fusion": runtime.attention == "plain",
        "--no-bias-dropout-fusion": has_biased_experts(launch.model),
        "--cross-entropy-loss-fusion": runtime.loss == "fused",
        # Megatron 0.21 refuses Transformer Engine's own kernel before its version 2.19, as unstable.
        "--cross-entropy-fusion-impl": runtime.loss == "fused" and "native",
    }
    if is_indexed(launch.model):
        # As in Megatron-Bridge. The default kernel scores every key and then masks them.
        yield {
            "--dsa-kernel-backend": "cudnn",
            "--dsa-indexer-loss-coeff": 0.001,
            "--dsa-indexer-use-sparse-loss": True,
            "--no-rope-fusion": not is_compressed(launch.model),
        }
    if is_sparse:
        is_flex = runtime.dispatcher != "alltoall"
        yield {
            "--moe-token-dispatcher-type": "flex" if is_flex else "alltoall",
            flags.BACKEND: is_flex and runtime.dispatcher,
            "--moe-enable-deepep": is_flex,
            "--moe-grouped-gemm": runtime.grouped_experts,
            "--no-moe-grouped-gemm": not runtime.grouped_experts,
            "--moe-permute-fusion": True,
            "--moe-router-dtype": "fp32",
        }
    near = runtime.cp_all_to_all
    yield {
        "--overlap-grad-reduce": runtime.overlap_dp,
        "--overlap-param-gather": runtime.overlap_dp and is_sharded,
        "--tp-comm-overlap": runtime.overlap_tp,
        "--cp-comm-type": layout.cp != 1 and runtime.cp_comm_type,
        flags.CP_SIZES: layout.cp != 1 and runtime.cp_comm_type == "a2a+p2p" and f"{near} {(layout.cp or 1) // near}",
        "--no-overlap-p2p-communication": layout.vpp != 1 and not runtime.overlap_pp,
        flags.OVERLAP_EP: runtime.overlap_ep,
    }
    if runtime.cuda_graphs == "partial":
        graphed = " ".join(_graphed(launch))
        yield {flags.GRAPHS: "transformer_engine", flags.GRAPHED: graphed, "--cuda-graph-scope": graphed}
    elif runtime.cuda_graphs == "full":
        # The check would wait for the GPU, which a graph cannot.
        yield {flags.GRAPHS: "full_iteration", flags.NO_NAN_CHECK: True, **(flags.GRAPHED_EXPERTS if is_sparse else {})}


def _graphed(launch: Launch) -> Iterator[str]:
    yield "attn mamba" if is_hybrid(launch.model) else "attn"
    # The overlap's schedule cannot run a graphed MLP, and a hybrid with experts is taken to have none.
    is_excluded = launch.runtime.overlap_ep or (is_hybrid(launch.model) and has_experts(launch.model))
    if not is_excluded and any(layer.mlp_width and not layer.experts for layer in launch.model.layers):
        yield "mlp"
    if has_experts(launch.model):
        yield "moe_router moe_preprocess"


def _layout_text(launch: Launch) -> str:
    """Such as `Et*3|(t*4|)*6t*3mL`. Multi-token prediction goes beside the loss, where the estimate has it."""

    def repeated(letter: str, times: int) -> str:
        return f"{letter}*{times}" if times > 2 else letter * times

    first, *others, last = (repeated("t", count) for count in chain(*launch.layout.layer_counts or ()))
    runs = ((f"{stage}|", len(list(run))) for stage, run in groupby(others))
    middle = "".join(f"({stage})*{times}" if times > 2 else stage * times for stage, times in runs)
    return f"E{first}|{middle}{last}{repeated('m', launch.model.mtp_layers)}L"
