"""A table of training runs: what was run and, where known, what was measured."""

import os
import warnings
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Literal, get_args

from loadmaster.inputs.gpu import Gpu
from loadmaster.inputs.gpu_fields import MAX_GPUS
from loadmaster.inputs.model import Model
from loadmaster.inputs.reading import Row, file_label, read_table
from loadmaster.inputs.run_shapes import SHAPE_COLUMNS, read_model
from loadmaster.records import limits
from loadmaster.records.errors import InputError, LoadmasterWarning
from loadmaster.records.layout import Layout, Recompute
from loadmaster.records.recipe import CHOICES
from loadmaster.records.record import Record
from loadmaster.records.units import GIB, parse_number

PeakKind = Literal["allocated_max", "reserved_max", "reserved_rank0", "device_max"]

_USUAL_SEQ_LEN = 4096
_DEGREES = ("dp", "tp", "pp", "vpp", "cp", "ep", "expert_tp", "dp_shard", "micro_batch")
_UNUSED = ("group", "variant", "mfu", "flag", "note")
_COLUMNS = (
    *("source", "framework", "model", *SHAPE_COLUMNS, "gpu", "gpus", "gpus_per_node", "nic_gbps"),
    *("seq_len", "global_batch", *_DEGREES, "zero", "recompute", "sequence_parallel"),
    *(*CHOICES, "flash", "fused_norm", "overlap", "expert_imbalance"),
    *("step_s", "peak_gib", "peak_kind", "oom", *_UNUSED),
)


class LoggedRun(Record, frozen=True, kw_only=True):
    """One row. What it leaves empty is None, or absent from `settings`."""

    line: int
    source: str | None
    framework: str | None
    model: Model
    gpu: Gpu
    gpus: int
    seq_len: int
    global_batch: int
    layout: Layout
    flash: bool | None
    settings: dict[str, Any]
    peak_kind: PeakKind | None
    step_s: float | None
    peak_bytes: float | None
    ran: bool | None
    """False if it ran out of memory."""


def read_runs(path: str | os.PathLike[str]) -> list[LoggedRun]:
    """Every row of the table, in order."""
    table = read_table(Path(path), columns=_COLUMNS, required=("gpu",))
    for other in table.other_columns:
        # People keep columns of their own in such tables, so only a likely slip is worth a word.
        for close in get_close_matches(other.casefold(), _COLUMNS, n=1, cutoff=0.75):
            message = f"{file_label(Path(path))}: the column {other!r} is not read; did you mean {close!r}?"
            warnings.warn(message, LoadmasterWarning, stacklevel=2)
    gpus: dict[object, Gpu] = {}
    models: dict[object, Model] = {}
    runs = []
    for row in table.rows:
        try:
            runs.append(_read_run(row, gpus, models))
        except InputError as error:
            raise error if str(error).startswith(row.where) else InputError(f"{row.where}: {error}") from None
    return runs


def _read_run(row: Row, gpus: dict[object, Gpu], models: dict[object, Model]) -> LoggedRun:
    gpu_key = tuple(map(row.text, ("gpu", "gpus_per_node", "nic_gbps")))
    if gpu_key not in gpus:
        gpus[gpu_key] = _read_gpu(row)
    model_key = tuple(map(row.text, ("model", *SHAPE_COLUMNS)))
    if model_key not in models:
        models[model_key] = read_model(row)

    degrees: dict[str, Any] = {name: row.count(name, most=limits.LAYOUT[name]) for name in _DEGREES}
    degrees["dp"], count = _read_mesh(row, degrees)
    layout = Layout(
        **degrees,
        zero=row.count("zero", least=0, most=3),
        recompute=row.choice("recompute", get_args(Recompute)),
        sequence_parallel=row.flag("sequence_parallel"),
    )
    peak_gib = row.number("peak_gib")
    return LoggedRun(
        line=row.line,
        source=row.text("source"),
        framework=row.text("framework"),
        model=models[model_key],
        gpu=gpus[gpu_key],
        gpus=count,
        seq_len=row.count("seq_len", most=limits.SEQ_LEN) or _USUAL_SEQ_LEN,
        global_batch=row.count("global_batch", most=limits.GLOBAL_BATCH)
        or degrees["dp"] * (layout.micro_batch or 1) * (layout.pp or 1),
        layout=layout,
        flash=row.flag("flash"),
        settings=_read_settings(row),
        peak_kind=row.choice("peak_kind", get_args(PeakKind)),
        step_s=row.number("step_s"),
        peak_bytes=peak_gib and peak_gib * GIB,
        ran=None if (row.text("oom") or "unknown").casefold() == "unknown" else not row.flag("oom"),
    )


def _read_gpu(row: Row) -> Gpu:
    name, node, nic_gbps = row.text("gpu"), row.count("gpus_per_node"), row.number("nic_gbps")
    if name is None:
        raise InputError("gpu is empty, and has no usual value")
    changes = {"gpus_per_node": node, "nic_bytes_s": nic_gbps and nic_gbps * 1e9 / 8}
    return Gpu.load(name).changed(**{field: value for field, value in changes.items() if value})


def _read_mesh(row: Row, degrees: dict[str, Any]) -> tuple[int, int]:
    """`dp` and the number of GPUs, either of which gives the other."""
    replica = (degrees["tp"] or 1) * (degrees["pp"] or 1) * (degrees["cp"] or 1)
    gpus = row.count("gpus", most=MAX_GPUS) or replica * (degrees["dp"] or 1)
    dp = degrees["dp"] or max(gpus // replica, 1)
    if dp * replica != gpus:
        raise InputError(f"dp x tp x pp x cp is {dp * replica}, but gpus is {gpus}")
    if gpus > MAX_GPUS:
        raise InputError(f"dp x tp x pp x cp must be at most {MAX_GPUS:,}, not {gpus:,}")
    if dp % (degrees["dp_shard"] or 1):
        raise InputError(f"dp_shard is {degrees['dp_shard']}, which does not divide dp={dp}")
    return dp, gpus


def _read_settings(row: Row) -> dict[str, Any]:
    settings: dict[str, Any] = {name: row.choice(name, choices) for name, choices in CHOICES.items()}
    settings |= {name: row.flag(name) for name in ("fused_norm", "overlap")}
    if imbalance := row.number("expert_imbalance"):
        settings["expert_imbalance"] = parse_number(
            imbalance, "expert_imbalance", least=1, most=limits.EXPERT_IMBALANCE
        )
    return {name: value for name, value in settings.items() if value is not None}
