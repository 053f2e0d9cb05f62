"""The flags that loadmaster does not read. Megatron and its forks have thousands, so they are told apart by form."""

import re
from collections.abc import Collection, Iterator
from difflib import get_close_matches

from loadmaster.errors import InputError

# Whatever is not known to leave the time and the memory of a step alone is named in a caveat.
_HARMLESS = re.compile(
    "|".join(
        (
            # Files, data and tokenizers.
            r"(path|dir|file|folder|prefix)[0-9s]?$|(^|-)(data|dataset|dataloader|tokenizer|tiktoken|fim|mmap)(-|$)",
            r"^(split|handler-name|num-workers|valid-num-workers|eod-mask-loss|reset-position-ids|no-shuffle)$",
            r"^(prompt-type|enable-thinking|trust-remote-code|no-shared-storage|(extra-vocab-size|vocab-extra-ids))$",
            # Checkpoints, logs and evaluation.
            r"(^|-)(save|load|ckpt|convert|finetune|log|logging|tensorboard|wandb|logger|eval|profile|exit)(-|$)",
            r"^(use-checkpoint|(pretrained|universal)-checkpoint|model-type-hf|reset-(iteration|progress)|app-tag)",
            # The length of the run, and the numbers that steer training.
            r"^train-(iters|samples|tokens)$|(^|-)(lr|seed|adam|decay|init|warmup|eps|coeff|hysteresis)(-|$)",
            r"^(clip-grad|override-|sgd-|muon-|seq-aux|norm-topk-prob|norm-target-loss|calculate-per-token-loss)",
            r"loss-scal|^moe-router-(load-balancing-type|dtype|bias)|^fp8-(amax|margin|interval)|in-fp32$",
            r"^(rope|rotary|beta|mup)-|-freq-factor$|query-key-layer-scaling|^apply-layernorm-1p|-multiplier-scale$",
            # The launcher, and what is priced with or without the flag.
            r"^(nnodes|nproc|node-rank|local-rank|master-|rdzv-|max-restarts|tee$|distributed-(backend|timeout))",
            r"^(manual-gc|use-mcore-models|enable-experimental|deepspeed-(activation|mpi)|abort-on-|disable-gloo|no-check-for-nan)",
            r"^(no-bias-(dropout|gelu)-fusion|no-create-attention-mask|optimizer-offload-fraction|embed-layernorm)",
            r"^(openai-gelu|glu-linear-offset|add-rmsnorm-offset|input-embeds-norm|query-pre-attn-scalar)$",
        )
    )
)
_EXCEPT = re.compile(r"varlen|inter-document|data-parallel-(size|shard)|load-in-|pack")
_ADAPTERS = re.compile(r"(?<!q-)(?<!kv-)(?<!o-)(?<!projection-)\b(q?lora|peft)\b")
_OTHER_LAYERS = {
    r"^--(mamba-|is-hybrid-model|hybrid-(attention|mlp)-ratio)": "state-space layers",
    r"^--(linear-(attention|key|value|num)-|full-attention-interval)": "linear attention",
    r"^--(enable-dsa-indexer|kv-compress)": "sparse attention",
    r"^--num-zero-experts": "experts that compute nothing",
}
# The flags that move the estimate most when a slip leaves them out.
_WEIGHTY = (
    *(f"--{kind}-parallel-size" for kind in ("tensor-model", "pipeline-model", "expert-model", "context")),
    *("--sequence-parallel", "--use-distributed-optimizer", "--recompute-granularity"),
)
_MOST_NAMED = 100


def refuse_other_runs(flags: Collection[str]) -> None:
    """Raises InputError for a flag with which any price would be that of another run."""
    if adapters := sorted(filter(_ADAPTERS.search, flags), key=len)[:8]:
        raise InputError(f"it trains LoRA adapters ({', '.join(adapters)}), which loadmaster cannot price for megatron")
    for flag in flags:
        for pattern, what in _OTHER_LAYERS.items():
            if re.match(pattern, flag):
                raise InputError(f"{flag} gives the model {what}, which loadmaster cannot price")


def other_caveats(flags: Collection[str]) -> Iterator[str]:
    """Names those that may change the cost, and never their values."""
    doubtful, others = [flag for flag in flags if _EXCEPT.search(flag) or not _HARMLESS.search(flag.lstrip("-"))], []
    for flag in doubtful[:_MOST_NAMED]:
        # Megatron has longer forms of several, as for an encoder.
        is_longer = any(known[1:] in flag[1:] for known in _WEIGHTY)
        if not is_longer and (meant := get_close_matches(flag, _WEIGHTY, n=1, cutoff=0.86)):
            yield f"{flag!r} is left out: did you mean {meant[0]}?"
        elif flag.startswith("--"):
            others.append(flag)
    if others:
        more = f" and {len(doubtful) - _MOST_NAMED:,} more" if doubtful[_MOST_NAMED:] else ""
        yield f"these flags may change the cost, and are not priced: {', '.join(others)}{more}"
