"""The flags that loadmaster reads or writes, with the newest version's defaults, and typed access to their values."""

import re
from collections.abc import Collection, Mapping

from loadmaster.errors import InputError
from loadmaster.training.frameworks.bash import marks
from loadmaster.training.frameworks.megatron.versions import DIALECTS
from loadmaster.units import parse_count, parse_number
from loadmaster.words import parse_choice

ON, OFF, UNSET = "on", "off", ""
"""A switch is on or off. Any other flag has its value as text."""
CONNECTIONS = "CUDA_DEVICE_MAX_CONNECTIONS"
SKIP_MULTICAST = "UB_SKIPMC"
NO_DENSE_MASK = "--no-create-attention-mask-in-dataloader"
"""The one variable of the environment that Megatron checks against the layout. It is treated as a flag."""

SHAPE = {
    "--num-layers": UNSET,
    "--hidden-size": UNSET,
    "--ffn-hidden-size": UNSET,
    "--vocab-size": UNSET,
    "--padded-vocab-size": UNSET,
    "--make-vocab-size-divisible-by": "128",
    "--tokenizer-type": UNSET,
    "--merge-file": UNSET,
    "--untie-embeddings-and-output-weights": OFF,
    "--num-attention-heads": UNSET,
    "--group-query-attention": OFF,
    "--num-query-groups": "1",
    "--kv-channels": UNSET,
    "--qk-layernorm": OFF,
    "--multi-latent-attention": OFF,
    "--q-lora-rank": UNSET,
    "--kv-lora-rank": "32",
    "--qk-head-dim": "128",
    "--qk-pos-emb-head-dim": "64",
    "--v-head-dim": "128",
    "--window-size": UNSET,
    "--window-attn-skip-freq": UNSET,
    "--softmax-type": "vanilla",
    "--attention-output-gate": OFF,
    "--normalization": "LayerNorm",
    "--norm-epsilon": "1e-05",
    "--swiglu": OFF,
    "--quick-geglu": OFF,
    "--squared-relu": OFF,
    "--activation-func-clamp-value": UNSET,
    "--disable-bias-linear": OFF,
    "--add-qkv-bias": OFF,
    "--attention-dropout": "0.1",
    "--hidden-dropout": "0.1",
    "--max-position-embeddings": UNSET,
    "--position-embedding-type": "learned_absolute",
    "--use-rotary-position-embeddings": OFF,
    "--rotary-base": "10000",
    "--rotary-percent": "1.0",
    "--use-rope-scaling": OFF,
    "--rope-scaling-factor": "8.0",
    "--rotary-seq-len-interpolation-factor": UNSET,
    "--rope-type": UNSET,
    "--rotary-scaling-factor": "1.0",
    "--original-max-position-embeddings": "4096",
    "--yarn-original-max-position-embeddings": "4096",
    "--yarn-beta-fast": "32.0",
    "--yarn-beta-slow": "1.0",
    "--no-yarn-correction-range-round-to-int": OFF,
    "--mscale": "1.0",
    "--mscale-all-dim": "0.0",
    "--num-experts": UNSET,
    "--moe-layer-freq": "1",
    "--moe-ffn-hidden-size": UNSET,
    "--moe-shared-expert-intermediate-size": UNSET,
    "--moe-shared-expert-gate": OFF,
    "--moe-router-topk": "2",
    "--moe-router-score-function": "softmax",
    "--moe-router-pre-softmax": OFF,
    "--moe-router-topk-scaling-factor": UNSET,
    "--moe-router-num-groups": UNSET,
    "--moe-router-group-topk": UNSET,
    "--moe-router-enable-expert-bias": OFF,
    "--mtp-num-layers": UNSET,
    # Of older versions, and of the forks by DeepSpeed, BigScience, BigCode, Alibaba PAI and MindSpeed.
    "--no-position-embedding": OFF,
    "--geglu": OFF,
    "--glu-activation": UNSET,
    "--num-key-value-heads": UNSET,
    "--attention-head-type": UNSET,
    "--add-dense-bias": OFF,
    "--first-k-dense-replace": UNSET,
    "--n-shared-experts": UNSET,
    "--expert-interval": "2",
    "--topk": "1",
    "--mlp-type": UNSET,
}
"""What the model is."""

RUN = {
    "--seq-length": UNSET,
    "--global-batch-size": UNSET,
    "--micro-batch-size": UNSET,
    "--tensor-model-parallel-size": "1",
    "--sequence-parallel": OFF,
    "--context-parallel-size": "1",
    "--expert-model-parallel-size": "1",
    "--expert-tensor-parallel-size": UNSET,
    "--pipeline-model-parallel-size": "1",
    "--pipeline-model-parallel-layout": UNSET,
    "--num-layers-per-virtual-pipeline-stage": UNSET,
    "--num-virtual-stages-per-pipeline-rank": UNSET,
    "--decoder-first-pipeline-num-layers": UNSET,
    "--decoder-last-pipeline-num-layers": UNSET,
    "--account-for-embedding-in-pipeline-split": OFF,
    "--account-for-loss-in-pipeline-split": OFF,
    "--microbatch-group-size-per-virtual-pipeline-stage": UNSET,
    "--recompute-activations": OFF,
    "--recompute-granularity": UNSET,
    "--recompute-method": UNSET,
    "--recompute-num-layers": UNSET,
    "--recompute-modules": UNSET,
    "--moe-layer-recompute": OFF,
    "--distribute-saved-activations": OFF,
    "--use-distributed-optimizer": OFF,
    "--num-distributed-optimizer-instances": "1",
    "--use-megatron-fsdp": OFF,
    "--data-parallel-sharding-strategy": "optim_grads_params",
    "--use-torch-fsdp2": OFF,
    "--torch-fsdp2-no-reshard-after-forward": OFF,
    "--ckpt-format": "torch_dist",
    "--bf16": OFF,
    "--fp16": OFF,
    "--fp8-format": UNSET,
    "--fp8-recipe": "delayed",
    "--fp8-param-gather": OFF,
    "--accumulate-allreduce-grads-in-fp32": OFF,
    "--grad-reduce-in-bf16": OFF,
    "--megatron-fsdp-main-grads-dtype": "auto",
    "--transformer-impl": "transformer_engine",
    "--use-legacy-models": OFF,
    "--use-flash-attn": OFF,
    "--attention-backend": "auto",
    "--flash-attention-version": UNSET,
    "--no-masked-softmax-fusion": OFF,
    "--no-rope-fusion": OFF,
    "--no-bias-swiglu-fusion": OFF,
    "--cross-entropy-loss-fusion": OFF,
    "--cross-entropy-fusion-impl": "native",
    "--moe-token-dispatcher-type": "alltoall",
    "--moe-flex-dispatcher-backend": "deepep",
    "--moe-enable-deepep": OFF,
    "--moe-grouped-gemm": ON,
    "--no-moe-grouped-gemm": OFF,
    "--moe-permute-fusion": OFF,
    "--overlap-grad-reduce": OFF,
    "--overlap-param-gather": OFF,
    "--tp-comm-overlap": OFF,
    "--cp-comm-type": "p2p",
    "--no-overlap-p2p-communication": OFF,
    "--overlap-moe-expert-parallel-comm": OFF,
    CONNECTIONS: UNSET,
    # Of older versions and forks.
    "--checkpoint-activations": OFF,
    "--fp8-hybrid": OFF,
    "--fp8-e4m3": OFF,
    "--use-flash-attn-v1": OFF,
    "--deepspeed": OFF,
    "--zero-stage": UNSET,
    "--no-pipeline-parallel": OFF,
    "--pp-partition-method": UNSET,
    "--enable-expert-tensor-parallelism": OFF,
    "--moe-tp-extend-ep": OFF,
    "--context-parallel-algo": UNSET,
    "--num-layer-list": UNSET,
    "--noop-layers": UNSET,
}
"""How it is run: what a better plan may change."""

NOT_PRICED = {
    "--optimizer": "adam",
    "--use-precision-aware-optimizer": OFF,
    "--optimizer-cpu-offload": OFF,
    "--cpu-offloading-num-layers": "0",
    "--fine-grained-activation-offloading": OFF,
    "--cuda-graph-impl": "none",
    "--enable-cuda-graph": OFF,
    "--external-cuda-graph": OFF,
    "--fp4-format": UNSET,
    "--use-tp-pp-dp-mapping": OFF,
    "--moe-expert-capacity-factor": UNSET,
    "--moe-shared-expert-overlap": OFF,
    "--defer-embedding-wgrad-compute": OFF,
    "--tensor-parallel-num-weight-shards": UNSET,
    "--rampup-batch-size": UNSET,
    "--decoder-seq-length": UNSET,
    "--reset-attention-mask": OFF,
    "--spec": UNSET,
    "--main-grads-dtype": "fp32",
    "--main-params-dtype": "fp32",
    "--exp-avg-dtype": "fp32",
    "--exp-avg-sq-dtype": "fp32",
    "--deterministic-mode": OFF,
    "--fp32-residual-connection": OFF,
    "--delay-wgrad-compute": OFF,
    "--first-last-layers-bf16": OFF,
    "--cpu-optimizer": OFF,
    "--swap-optimizer": OFF,
    "--swap-attention": OFF,
    "--reuse-fp32-param": OFF,
    "--stage": "sft",
}
"""Any other value changes the cost in a way that the estimate cannot follow."""

OTHER_MODELS = {
    "--hybrid-layer-pattern": "a hybrid of layer types",
    "--hybrid-override-pattern": "a hybrid of layer types",
    "--experimental-attention-variant": "linear or sparse attention",
    "--heterogeneous-layers-config-path": "layers of different shapes",
    "--moe-latent-size": "experts in a latent space",
    "--decoder-num-layers": "an encoder and a decoder",
}

OTHER_NAMES = {
    "--padded-vocab-size": ("--pad-vocab-size-to",),
    "--geglu": ("--gelu-tanh",),
    "--norm-epsilon": ("--layernorm-epsilon",),
    "--rotary-base": ("--rope-theta",),
    "--use-rotary-position-embeddings": ("--use-llama2-rotary-position-embeddings",),
    "--multi-latent-attention": ("--multi-head-latent-attention",),
    "--qk-head-dim": ("--qk-nope-head-dim",),
    "--qk-pos-emb-head-dim": ("--qk-rope-head-dim",),
    "--moe-ffn-hidden-size": ("--moe-intermediate-size",),
    "--moe-shared-expert-intermediate-size": ("--shared-moe-ffn-hidden-size",),
    "--moe-shared-expert-gate": ("--shared-expert-gate",),
    "--tensor-model-parallel-size": ("--model-parallel-size",),
    "--context-parallel-size": ("--ds-sequence-parallel-size",),
    "--expert-model-parallel-size": ("--moe-expert-parallel-size",),
    "--recompute-granularity": ("--checkpoint-granularity",),
    "--recompute-method": ("--activations-checkpoint-method", "--checkpoint-method"),
    "--recompute-num-layers": ("--activations-checkpoint-num-layers", "--checkpoint-num-layers"),
    "--distribute-saved-activations": ("--distribute-checkpointed-activations", "--partition-activations"),
    "--use-flash-attn": ("--use-flash-attn-v2", "--use-flash-attn-triton", "--use-flash-attn-builder"),
    "--moe-permute-fusion": ("--use-fused-moe-token-permute-and-unpermute",),
}
"""What older versions and forks call a flag. Such a name holds over the newest one."""

SHAPE, RUN = (
    flags | {other: OFF if flags[flag] == OFF else UNSET for flag in flags for other in OTHER_NAMES.get(flag, ())}
    for flags in (SHAPE, RUN)
)
FORK_SIGNS = {
    "--data-impl": UNSET,
    "--tokenizer-name-or-path": UNSET,
    "--use-fused-swiglu": OFF,
    "--use-fused-rmsnorm": OFF,
    "--use-fused-rotary-pos-emb": OFF,
}
"""Flags of the versions before Megatron Core, and of forks that have attention kernels of their own."""
LORA = "--lora-target-modules"
"""What shows in a log that adapters are trained."""
DEEPSPEED_CONFIG = "--deepspeed-config"

DEFAULTS = SHAPE | RUN | NOT_PRICED | FORK_SIGNS | dict.fromkeys((*OTHER_MODELS, LORA, DEEPSPEED_CONFIG), UNSET)
DEFAULTS |= {SKIP_MULTICAST: UNSET, NO_DENSE_MASK: OFF}
LISTS = frozenset({"--recompute-modules", "--cp-comm-type", "--rampup-batch-size", "--spec", "--num-experts"})
"""The flags that take several words."""

_LARGEST = 2**32


def is_switch(flag: str) -> bool:
    """Whether a known flag takes no value."""
    return DEFAULTS[flag] in (ON, OFF)


def unresolved(names: list[str]) -> str:
    """The end of a message about what a script leaves open."""
    is_argument = any(re.fullmatch(r"\$[0-9@*#]+", name) for name in names)
    kind, way = (
        ("arguments", "--script-args (script_args=") if is_argument else ("variables", "--script-var (script_vars=")
    )
    return (
        f"{' and '.join(names)}, which the file does not resolve: "
        f"give the script's {kind} with {way} in Python), or give the run's log"
    )


class Flags:
    """The flags of one run. A value that is unresolved or wrong is an error only when it is asked for."""

    def __init__(self, given: Mapping[str, str], version: str) -> None:
        self._given = given
        self._defaults = DEFAULTS | dict(DIALECTS[version].defaults)
        self.assumed: set[str] = set()
        """The variables whose defaults went into the values that were asked for."""

    def name(self, flag: str) -> str:
        """What the file calls a flag."""
        return next((other for other in OTHER_NAMES.get(flag, ()) if self._given.get(other, OFF) != OFF), flag)

    def text(self, flag: str) -> str:
        """The value, or its default."""
        flag = self.name(flag)
        value = self._given.get(flag, self._defaults[flag])
        if value.isprintable() and (value or flag not in self._given):  # No marks, as for nearly every flag.
            return value
        if names := marks.unknowns(value):
            raise InputError(f"{flag} depends on {unresolved(names)}")
        if flag in self._given and not marks.plain(value):
            raise InputError(f"{flag} has no value")
        self.assumed.update(marks.defaults(value))
        return marks.plain(value)

    def has(self, flag: str) -> bool:
        """Whether the flag is there, whatever its value."""
        return flag in self._given

    def on(self, flag: str) -> bool:
        """Whether a switch is on, or another flag has a value."""
        return self.text(flag) not in (OFF, UNSET)

    def count(self, flag: str, *, least: int = 1, most: int = _LARGEST) -> int:
        """A whole number that must be there."""
        if not self.on(flag):
            raise InputError(f"{flag} is missing")
        return parse_count(self.text(flag), self.name(flag), least=least, most=most)

    def optional(self, flag: str, *, least: int = 1, most: int = _LARGEST) -> int | None:
        """A whole number, if there is one."""
        return self.count(flag, least=least, most=most) if self.on(flag) else None

    def number(self, flag: str) -> float | None:
        """A real number, if there is one."""
        return parse_number(self.text(flag), flag, least=0, most=1e15) if self.on(flag) else None

    def numbers(self, flag: str) -> list[int]:
        """Whole numbers from 0, with commas between."""
        items = self.text(flag).strip("'\"").split(",") if self.on(flag) else []
        return [parse_count(item, flag, least=0, most=_LARGEST) for item in items]

    def choice(self, flag: str, choices: Collection[str]) -> str:
        """One of `choices`, or `UNSET`."""
        return parse_choice(self.text(flag), flag, choices) if self.on(flag) else UNSET
