"""The keys to edit so that one MindFormers file runs as another does."""

import json
import re

from loadmaster.training.frameworks.launch import Edits, Launch, StatedRun
from loadmaster.training.frameworks.mindformers import DTYPES
from loadmaster.training.frameworks.mindformers.export import without_model
from loadmaster.training.frameworks.mindformers.section import flattened

_MODEL = "model.model_config."
# An export is a whole config, of which only these keys place or price the run.
_MATTERS = re.compile(
    r"(parallel_config|parallel|recompute_config|runner_config)\..*|micro_batch_interleave_num|use_parallel"
    r"|model\.model_config\.(offset|pp_interleave_num|seq_length|compute_dtype|use_(flash|ring)_attention"
    r"|fused_norm|apply_rope_fusion|moe_token_dispatcher_type)"
)
_ONES = (
    *(f"parallel_config.{kind}_parallel" for kind in ("data", "model", "context", "expert")),
    *("parallel_config.pipeline_stage", "parallel_config.micro_batch_num", "micro_batch_interleave_num"),
    *("runner_config.batch_size", "runner_config.gradient_accumulation_steps", f"{_MODEL}pp_interleave_num"),
)
_UNSET = dict.fromkeys(_ONES, "1") | {
    "parallel_config.context_parallel_algo": "colossalai_cp",
    "parallel.pipeline_config.pipeline_scheduler": "1f1b",
    "recompute_config.mp_comm_recompute": "true",
    f"{_MODEL}offset": "0",
    f"{_MODEL}fused_norm": "true",
    f"{_MODEL}moe_token_dispatcher_type": "alltoall",
}
"""What a key means when it is left out. Any other switch is then off."""
_OTHER_NAMES = {f"{_MODEL}pp_interleave_num": f"{_MODEL}virtual_pipeline_model_parallel_size"}
_SAME = {**dict.fromkeys(("true", "yes", "on"), "true"), **dict.fromkeys(("false", "no", "off"), "false"), **DTYPES}
"""MindFormers reads YAML 1.1, which has more words for a switch."""
_STRATEGY, _ROW_LENGTH = "parallel.dataset_strategy", "train_dataset.data_loader.config.seq_length"


def needed(run: StatedRun, launch: Launch) -> Edits:
    """A key that is left out is listed only if its default will not do."""
    old, is_legacy = run.settings, f"{_MODEL}type" in run.settings
    new = flattened(without_model(launch, legacy=is_legacy))
    wanted = {key: value for key, value in new.items() if _MATTERS.fullmatch(key)}
    if _ROW_LENGTH in old:
        wanted[_ROW_LENGTH] = new[_ROW_LENGTH]
    # How the data is fed is the user's own, and need only follow data_parallel.
    del wanted["parallel.full_batch"], wanted[_STRATEGY]
    wanted |= _strategy(old.get(_STRATEGY, ""), int(new["parallel_config.data_parallel"]))
    if new["parallel_config.expert_parallel"] == new["parallel_config.context_parallel"] == "1":
        del wanted["parallel.enable_alltoall"]
    unset = _UNSET | {
        "parallel_config.vocab_emb_dp": json.dumps(is_legacy),
        f"{_MODEL}compute_dtype": DTYPES[run.runtime_fields["precision"]],
        f"{_MODEL}seq_length": str(run.seq_len),
        f"{_MODEL}use_flash_attention": json.dumps(run.runtime_fields["attention"] != "plain"),
    }
    changes = {}
    for key, value in wanted.items():
        name = other if (other := _OTHER_NAMES.get(key, key)) in old else key
        if _meaning(old.get(name, unset.get(key, "false"))) != _meaning(value):
            changes[name] = (old.get(name, ""), value)
    return changes


def _strategy(stated: str, dp: int) -> dict[str, str]:
    """It has a row for each column of the user's data, whose first entry splits the batch."""
    return {_STRATEGY: re.sub(r"\[[0-9]+", f"[{dp}", stated)} if stated.startswith("[[") else {}


def _meaning(value: str) -> str:
    """A list of zeros says what a bare one does."""
    return "0" if re.fullmatch(r"[][0, ]+", value) else _SAME.get(value.casefold(), value)
