"""The manual's launches, with a `torchrun` that only prints the arguments that it gets."""

import os
import shlex
import sys

import manual
import pytest
from processes import posix_only

LAUNCHES = [
    *manual.left_to(__file__, "docs/training/exports.md"),
    *manual.left_to(__file__, "docs/training/megatron.md"),
]
ON_EIGHT_NODES = "--nnodes 8 --nproc-per-node 8 --node-rank 0 --master-addr node0 --master-port 29500"
STARTED = [
    (ON_EIGHT_NODES, "-m torchtitan.train --module loadmaster_titan --config plan --checkpoint.enable"),
    ("--nnodes 1 --nproc-per-node 8", "loadmaster_train.py --learning_rate 1e-5 --output_dir out"),
    (
        f"{ON_EIGHT_NODES} pretrain_gpt.py --num-layers 80",
        "--tokenizer-model TOKENIZER --lr 1.5e-4 --train-iters 100000",
    ),
]


@posix_only
@pytest.mark.parametrize(("block", "ends"), list(zip(LAUNCHES, STARTED, strict=True)), ids=range(len(STARTED)))
def test_each_starts_torchrun_with_the_users_arguments(block, ends, tmp_path, with_torchrun):
    command = f'loadmaster() {{ {shlex.quote(sys.executable)} -m loadmaster "$@"; }}\n'
    printed = manual.shell(command + block, cwd=tmp_path, env=os.environ | {"PATH": with_torchrun})
    arguments = " ".join(printed.splitlines())
    assert arguments.startswith(ends[0])
    assert arguments.endswith(ends[1])
