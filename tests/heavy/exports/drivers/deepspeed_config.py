"""Has DeepSpeed read an exported JSON file as it is, on a cluster of any size."""

import json
import os
from pathlib import Path

os.environ["DS_ACCELERATOR"] = "cpu"

import deepspeed.comm
import forks
from deepspeed.runtime.config import DeepSpeedConfig


class Watched(dict):
    """DeepSpeed ignores keys that it does not know, so this notes those that it asks for."""

    asked = set()  # noqa: RUF012 (copies share it)

    def __getitem__(self, key):
        self.asked.add(key)
        return super().__getitem__(key)

    def get(self, key, default=None):
        self.asked.add(key)
        return super().get(key, default)


def check(case):
    deepspeed.comm.get_rank, deepspeed.comm.get_world_size = lambda: 0, lambda: case["world"]
    stated = json.loads(Path("loadmaster_deepspeed.json").read_text())
    config = DeepSpeedConfig(Watched(stated, data_types=Watched(stated["data_types"])))
    return {
        "ignored": sorted({*stated, *stated["data_types"]} - Watched.asked),
        "batch": [config.train_batch_size, config.train_micro_batch_size_per_gpu],
        "stage": int(config.zero_optimization_stage),
        "overlap": config.zero_config.overlap_comm,
        "bf16": config.bfloat16_config.enabled,
        "gradients": [config.grad_accum_dtype, config.communication_data_type],
    }


forks.run_all(check)
