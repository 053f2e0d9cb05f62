"""`loadmaster pack`."""

import argparse
import os
import re
from pathlib import Path

from msgspec.structs import replace

from loadmaster.batches.cost_model import CostModel
from loadmaster.batches.epochs import EpochPlan, Epochs, EpochSettings, as_columns
from loadmaster.batches.packing import Packing, pack
from loadmaster.batches.samples import NO_BUDGETS, load_lengths
from loadmaster.cli.command import Command, Outcome, add_flags, given, with_flags
from loadmaster.errors import InputError, naming, warn
from loadmaster.files import file_label, writing
from loadmaster.options import read_arguments

_PLAN = writing.saved_json("a packing plan", "packing", "epoch")
_COLUMNS = re.compile("sample (start )?length row( step rank)?")
_TABLE = writing.Kind(
    "a table of packed rows", lambda path: bool(_COLUMNS.fullmatch(" ".join(writing.column_names(path))))
)


def _pack_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s FILE --capacity N [options]"
    parser.add_argument(
        "file",
        metavar="FILE",
        type=lambda name: "/dev/stdin" if name == "-" else name,
        help="lengths, token ids, chats or a length,count histogram: text, CSV, JSON or JSON Lines, compressed or not; "
        ".npy, .npz, Parquet, Arrow or Megatron's .idx; or a folder of shards. - reads standard input",
    )
    add_flags(parser, load_lengths, without=["sample"])  # Rows that are packed by estimates would overflow.
    parser.add_argument(
        "-o",
        "--output",
        metavar="FILE",
        help=f"also save the plan (.json), or each sample's row as a table ({', '.join(writing.TABLE_SUFFIXES)})",
    )
    add_flags(parser.add_argument_group("packing"), pack, without=["lengths", "budgets", "footprints"])
    steps = parser.add_argument_group("balancing")
    steps.add_argument(
        "--ranks", metavar="N", help="also balance the rows of an epoch over this many data-parallel ranks"
    )
    steps.add_argument(
        "--cost-model",
        metavar="MODEL",
        help="balance this model's FLOPs, not tokens: a built-in name, a config.json, its folder or a Hub id",
    )
    steps.add_argument("--seed", metavar="N", help="the seed of the shuffle (default 0)")


def _pack(options: argparse.Namespace) -> Outcome:
    packed = with_flags(pack, options)
    settings = EpochSettings(**read_arguments(EpochSettings, {"ranks": 1} | given(options, ("ranks", "seed"))))
    output = None if options.output is None else _checked_output(Path(options.output), options.file)
    with naming("--cost-model"):
        cost_model = None if options.cost_model is None else CostModel.for_model(options.cost_model)

    lengths = with_flags(load_lengths, options)(options.file)
    with naming(file_label(Path(options.file))):
        packing = packed(lengths)
    plan: Packing | EpochPlan = packing
    if options.ranks is not None:
        plan = Epochs(lengths, packing, NO_BUDGETS, settings, cost_model=cost_model).plan(0)
    elif cost_model or settings.seed:
        warn("--cost-model and --seed change the plan only when --ranks is given")

    if output and output.suffix.lower() == ".json":
        plan.save(output)
    elif output:
        writing.write_columns(output, as_columns(plan, lengths))
    if options.json:
        return Outcome(plan, b"".join(plan._json()).decode())
    if options.ranks is None:
        return Outcome(plan)
    work = "the model's FLOPs" if cost_model else "tokens; --cost-model counts attention too"
    view = plan._view(detail=False)
    return Outcome(plan, view=replace(view, answer=f"{view.answer} Work is counted in {work}."))


def _checked_output(path: Path, source: str) -> Path:
    writing.check_writable(path)
    if not (is_plan := path.suffix.lower() == ".json"):
        with naming("-o saves a table, or the plan if its name ends in .json"):
            writing.check_columns_path(path)
    # A file there would be read as a shard the next time. Shards in the Hub's cache are links.
    folders = (Path(os.path.realpath(path.expanduser())).parent, path.expanduser().parent)
    if any(folder.is_dir() and writing.is_same(folder, source) for folder in folders):
        raise InputError(f"cannot write {file_label(path)}: it is in the folder of shards that is read: give another")
    writing.check_output(path, _PLAN if is_plan else _TABLE, [source])
    return path


PACK = Command(
    _pack_arguments,
    _pack,
    meant={
        **dict.fromkeys(("--seq-len", "--seq-length", "--max-length", "--max-seq-len", "--max-tokens"), "--capacity"),
        **dict.fromkeys(("--dp", "--gpus", "--num-replicas", "--world-size"), "--ranks"),
        "--model": "--cost-model",
        "--thorough": "--effort thorough",
    },
)
