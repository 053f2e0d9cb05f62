"""What the commands of training share. Values stay text until the planner reads them, so it alone checks them."""

import argparse
from collections.abc import Collection, Mapping
from typing import Any, TypeAlias

from loadmaster.cli.options import given
from loadmaster.errors import InputError
from loadmaster.files.lengths import load_lengths
from loadmaster.models import Model
from loadmaster.training.frameworks import VERSIONS
from loadmaster.training.job import USUAL_GOODPUT
from loadmaster.training.layout import MATRICES
from loadmaster.training.planner import USUAL_FRAMEWORK
from loadmaster.training.runtime import CHOICES

Flags: TypeAlias = Mapping[str, tuple[str, str]]
"""For each argument of a planner, its flag's metavar and help."""

MEANT = {
    **dict.fromkeys(("--batch", "--batch-size", "--gbs", "--global-batch-size"), "--global-batch"),
    **dict.fromkeys(("--mbs", "--micro-batch-size"), "--micro-batch"),
    **dict.fromkeys(("--context", "--max-length", "--sequence-length"), "--seq-len"),
    "--dtype": "--precision",
    "--lora": "--lora-rank",
    "--price": "--price-per-gpu-hour",
}


def _one_of(name: str, meaning: str) -> tuple[str, str]:
    return "NAME", f"{meaning}: {', '.join(CHOICES[name])}"


_PINS: Flags = {
    "dp": ("N", "data parallelism"),
    "tp": ("N", "tensor parallelism"),
    "pp": ("N", "pipeline stages"),
    "vpp": ("N", "chunks on each stage"),
    "cp": ("N", "context parallelism"),
    "ep": ("N", "expert parallelism"),
    "expert_tp": ("N", "tensor parallelism inside each expert"),
    "micro_batch": ("N", "rows in a micro-batch"),
    "zero": ("N", "ZeRO stage, 0 to 3"),
    "dp_shard": ("N", "ranks in a shard group"),
    "sequence_parallel": ("yes|no", "split the work between tensor-parallel blocks by token"),
    "recompute": ("NAME", "none, selective, full (every layer) or some (as many as is best)"),
    "schedule": ("NAME", "1f1b, interleaved or gpipe"),
    "layer_counts": ("COUNTS", "layers on each stage, with / between chunks: 9,11,11,10/10,10,10,9"),
    "recompute_counts": ("COUNTS", "fully recomputed layers, in the same form"),
    "stage_gpus": ("NAMES", "on a mixed cluster, the type of each stage: A100,A100,H100"),
}
_GROUPS: Mapping[str, Flags] = {
    "settings (by default, the framework's)": {
        "framework": ("NAME[@VERSION]", f"{', '.join(VERSIONS)} (default {USUAL_FRAMEWORK})"),
        "precision": _one_of("precision", "the number format"),
        "attention": _one_of("attention", "the attention kernel"),
        "loss": _one_of("loss", "the loss kernel"),
        "grad_precision": _one_of("grad_precision", "the format of the gradients"),
        "dispatcher": _one_of("dispatcher", "how tokens reach their experts"),
        "overlap": ("yes|no", "whether traffic runs beside computation"),
        "expert_imbalance": ("RATIO", "tokens on the busiest expert rank over the mean"),
        "image_patches": ("N", "patches that the vision tower encodes for each row (default 0)"),
        "calibration": ("FILE", "what `loadmaster calibrate` fitted to your runs"),
    },
    "layout (one value pins a field; a list such as 4,8 limits it)": _PINS,
    "stages": {
        "placement": ("NAME", "how the layers are split: balanced (the default) or even"),
        "recompute_layers": ("N", "recompute so many first layers of every slot"),
        "headroom": ("SIZE", "memory that every GPU must have to spare, such as 4GiB; by default 8%%"),
        "effort": ("NAME", "default, or thorough to balance for seconds"),
    },
    "fine-tuning": {
        "lora_rank": ("N", "train only LoRA adapters of this rank"),
        "lora_targets": (
            "NAMES",
            "their modules as in PEFT (q_proj,v_proj), or all-linear; by default no experts",
        ),
        "quantization": _one_of("quantization", "how the weights under the adapters are stored"),
        "freeze": ("NAMES", "any of embeddings, head and vision, with commas between"),
        "freeze_layers": ("N", "freeze so many first layers"),
        "optimizer": ("NAME", ", ".join(CHOICES["optimizer"])),
        "offload": _one_of("offload", "what the host holds"),
        "host_link_bytes_per_s": (
            "RATE",
            "for --offload, a GPU's link to its host, such as 16GB/s (default: PCIe)",
        ),
    },
    "your own samples, packed and balanced": {
        "lengths": ("FILE", "the length of each sample, or a tokenized dataset"),
        "column": ("NAME", "its column or field, if that has no usual name"),
        "oversize": ("NAME", "for a sample longer than a row: error (the default), drop, truncate or split"),
    },
    "days, cost and energy": {
        "tokens": ("N", "tokens to train on, such as 15T"),
        "goodput": ("SHARE", f"the share of the run that makes progress (default {USUAL_GOODPUT})"),
        "price_per_gpu_hour": ("PRICE", "in place of the cluster file's"),
    },
}


def model_help() -> str:
    """What MODEL can be."""
    return f"a config.json, its folder, a Hub id, or one of {', '.join(Model.builtin_names())}"


def add_flags(parser: argparse._ActionsContainer, flags: Flags, *, required: bool = False) -> None:
    """Each under its argument's name, with hyphens."""
    for name, (metavar, text) in flags.items():
        parser.add_argument(f"--{name.replace('_', '-')}", required=required, metavar=metavar, help=text)


def add_planning_flags(parser: argparse.ArgumentParser, *, without: Collection[str] = ()) -> None:
    """Those for the options of `plan_training`."""
    for title, flags in _GROUPS.items():
        add_flags(parser.add_argument_group(title), {name: flags[name] for name in flags if name not in without})


def planning_arguments(options: argparse.Namespace) -> dict[str, Any]:
    """The arguments for those that were given, with lists split and the lengths read."""
    arguments = given(options, [name for flags in _GROUPS.values() for name in flags if name in options])
    for name in arguments.keys() & _PINS.keys():
        text = arguments[name]
        arguments[name] = [chunk.split(",") for chunk in text.split("/")] if name in MATRICES else text.split(",")
    column = arguments.pop("column", None)
    if "lengths" in arguments:
        arguments["lengths"] = load_lengths(arguments["lengths"], column=column)
    elif column is not None:
        raise InputError("--column goes with --lengths")
    return arguments
