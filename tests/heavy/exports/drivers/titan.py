"""Takes torchtitan through the first steps of its trainer, on the meta device, as one rank of the cluster.

A `real` case runs a step of its pipeline on the CPU.
"""

import sys
import zlib
from types import SimpleNamespace
from unittest.mock import MagicMock

import forks
import torch
import torch._dynamo
import torchtitan.components.quantization.float8 as float8
import torchtitan.components.quantization.mx as mx
import torchtitan.components.quantization.nvfp4 as nvfp4
import torchtitan.distributed.parallel_dims as parallel_dims
import torchtitan.models.deepseek_v3
import torchtitan.models.gpt_oss
import torchtitan.models.llama3
import torchtitan.models.qwen3
import torchtitan.tools.utils
import torchtitan.trainer
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointWrapper
from torchtitan.config import ConfigManager
from torchtitan.distributed.utils import get_spmd_context, set_spmd_backend
from torchtitan.models.common.attention import VarlenAttention
from torchtitan.models.common.token_dispatcher import DeepEPTokenDispatcher, HybridEPTokenDispatcher

# It asks the GPU what it is, and DeepEP and the delta rule's kernels run only on one.
parallel_dims.device_type = "cpu"
float8.has_cuda_capability = torchtitan.tools.utils.has_cuda_capability = lambda *version: version <= (9, 0)
mx.has_cuda_capability = nvfp4.has_cuda_capability = lambda *version: True
torchtitan.tools.utils.get_cuda_flash_attention_impl = lambda: None
sys.modules["deep_ep"] = MagicMock()
FLA = ("", ".modules.conv.triton.ops", ".ops.gated_delta_rule", ".ops.gated_delta_rule.chunk")
sys.modules |= {f"fla{name}": MagicMock() for name in (*FLA, ".ops.gated_delta_rule.fused_recurrent")}
DeepEPTokenDispatcher.init_buffer = HybridEPTokenDispatcher.init_buffer = lambda self: None


def check(case):
    assert case["argv"][:2] == ["-m", "torchtitan.train"]
    config = ConfigManager().parse_args(case["argv"][2:])
    dims = parallel_dims.ParallelDims.from_config(config.parallelism, case["world"])
    set_spmd_backend(config.parallelism.spmd_backend)
    spec = config.model_spec
    spec.model.update_from_config(config=config)
    with torch.device("meta"):
        model = spec.model.build()
    model.verify_module_protocol()
    sizes = {name: parameter.numel() for name, parameter in model.named_parameters()}
    last = spec.model.layers[-1]
    report = {
        "flavour": spec.flavor,
        "parameters": sum(size for name, size in sizes.items() if not name.startswith("mtp_layers")),
        "mtp_layers": len(getattr(spec.model, "mtp_layers", ())),
        "modules": [name for name, _ in model.named_modules() if name.count(".") <= 1],
        "kinds": sorted({type(module).__name__ for module in model.modules()}),
        "dispatcher": last.moe and type(last.moe.routed_experts.token_dispatcher).__qualname__,
        "config": {name: config.to_dict()[name] for name in ("training", "parallelism", "compile", "loss")},
        "design": {
            "theta": last.attention.rope.theta,
            "scaling": last.attention.rope.scaling,
            "eps": sorted({module.eps for module in model.modules() if isinstance(module, torch.nn.RMSNorm)}),
            "routing": last.moe and [last.moe.router.route_scale, last.moe.router.num_expert_groups],
        },
        "recompute": type(config.activation_checkpoint).__qualname__,
    }
    return report | (spread(model, config, dims, steps=case.get("real")) if case.get("spread") else {})


def spread(model, config, dims, *, steps):
    """Splits, wraps and shards the model, and builds the schedule and the optimizers."""
    spec, loss = config.model_spec, config.loss.build(compile_config=config.compile)
    settings = {
        "parallel_dims": dims,
        "training": config.training,
        "parallelism": config.parallelism,
        "compile_config": config.compile,
        "ac_config": config.activation_checkpoint,
        "dump_folder": config.dump_folder,
    }
    if dims.pp_enabled:
        pipeline = {"model_config": spec.model, "parallelize_fn": spec.parallelize_fn, "loss_fn": loss}
        schedule, parts, *ends = spec.pipelining_fn(model, device=torch.device("cpu"), **pipeline, **settings)
    else:
        schedule, parts = SimpleNamespace(_n_microbatches=1), [spec.parallelize_fn(model, **settings)]
    if steps:
        return stepped(schedule, parts, ends, loss, dims)
    config.optimizer.build(model_parts=parts)
    layers = [layer for part in parts for layer in part.layers.values()]
    dispatchers = [
        each.token_dispatcher for part in parts for each in part.modules() if hasattr(each, "token_dispatcher")
    ]
    return {
        "buffered_tokens": sorted({getattr(each, "num_max_tokens_per_rank", 0) for each in dispatchers}),
        "schedule": type(schedule).__name__,
        "pipelined_micro_batches": schedule._n_microbatches,
        "own_layers": [[int(index) for index in part.layers] for part in parts],
        "recomputed": sorted({isinstance(layer, CheckpointWrapper) for layer in layers}),
        "reshards": sorted(
            {group._reshard_after_forward for layer in layers for group in layer._get_fsdp_state()._fsdp_param_groups}
        ),
    }


def causal_attention(self, q_BLNH, k_BLNH, v_BLNH, **options):
    by_head = (each.transpose(1, 2) for each in (q_BLNH, k_BLNH, v_BLNH))
    return torch.nn.functional.scaled_dot_product_attention(*by_head, is_causal=True, enable_gqa=True).transpose(1, 2)


def stepped(schedule, parts, ends, loss, dims):
    """The size of every parameter's gradient, after a step from weights that depend only on their names."""
    (has_first, has_last), tokens = ends, [torch.arange(start, start + 32)[None] for start in range(4)]
    for part in parts:
        part.to_empty(device="cpu")
        with torch.no_grad():
            part.init_weights(buffer_device=None)
            for name, weight in part.named_parameters():
                weight.to_local().normal_(0, 0.1, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
    if has_last and hasattr(loss, "set_lm_head"):
        loss.set_lm_head(parts[-1].lm_head)
        parts[-1]._skip_lm_head = True
    with get_spmd_context(parallel_dims=dims, spmd_typechecking=False)():
        schedule.step(
            arg_mbs=[(each,) for each in tokens] if has_first else None,
            kwarg_mbs=[{"positions": tokens[0]}] * 4,
            target_mbs=tokens if has_last else None,
            loss_kwargs={"global_valid_tokens": torch.tensor(128.0)},
            return_outputs=False,
        )
    weights = [each for part in parts for each in part.named_parameters()]
    sizes = {name: 0 if weight.grad is None else float(weight.grad.to_local().norm()) for name, weight in weights}
    torch.distributed.all_gather_object(of_ranks := [None, None], sizes)
    return {"gradients": of_ranks[0] | of_ranks[1]}


VarlenAttention.forward = causal_attention  # Its own kernel needs a GPU.
forks.run_all(check)
