"""A table of training runs: what was run and, where known, what was measured."""

import csv
import io
import math
import os
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from difflib import get_close_matches
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias, get_args

import msgspec
from msgspec.structs import replace

from loadmaster import _core, limits
from loadmaster.errors import InputError, naming, warn
from loadmaster.files import Row, Table, as_path, file_label
from loadmaster.files.tables import parse_table
from loadmaster.files.text import read_text
from loadmaster.hardware.gpu import MAX_GPUS, Gpu, changed_gpu, load_gpu
from loadmaster.models import Model
from loadmaster.models.layers import MAX_LAYERS, MAX_WIDTH, Attention, Experts, Latent, Layer
from loadmaster.models.sources import find_builtin
from loadmaster.options import Argument, Option, arguments_of, choice, count, is_list, switch
from loadmaster.record import Record
from loadmaster.training.frameworks.framework import Framework
from loadmaster.training.frameworks.logged import logged_framework, logged_runtime
from loadmaster.training.job import CoreJob, expert_groups
from loadmaster.training.layout import MATRICES, Layout
from loadmaster.training.options import GLOBAL_BATCH, SEQ_LEN, SettingOptions, TuningOptions
from loadmaster.training.runtime import RuntimeConfig
from loadmaster.training.settings import checked_tuning, with_frozen_kinds
from loadmaster.units import GIB, shown
from loadmaster.words import fold, parse_flag

PeakKind = Literal["allocated_max", "reserved_max", "reserved_rank0", "device_max"]
Packed = Literal["full", "documents", "ragged"]
Routing = Literal["balanced", "natural", "capacity"]
RunsLike: TypeAlias = str | os.PathLike[str] | Iterable[Mapping[str, object]]

_GUESSED = {"seq_len": "4,096", "global_batch": "one micro-batch for each stage"}
_DEFAULT_SEQ_LEN, _DEFAULT_HEAD_DIM, _GPT_POSITIONS = 4096, 128, 2048
# Vocabularies grew with the designs: GPT-3's, Llama 2's, and Llama 3's, which came with grouped attention.
_GPT_VOCAB, _LLAMA_VOCAB, _GROUPED_VOCAB = 51_200, 32_000, 128_256
_DOCUMENT_TOKENS = 1024
"""The length of the sample that a token of a fine-tuning set is typically in."""
_MESH = ("dp", "tp", "pp", "cp")
_RUNS_AT_ONCE = 500
"""Each run may carry its whole model, runtime config and constraints to the core."""


def _size(help: str) -> Option:
    return count(help, least=0, most=MAX_WIDTH)


def _oom(cell: str, what: str) -> bool | None:
    return None if cell.casefold() == "unknown" else cell.casefold() != "none" and parse_flag(cell, what)


class ShapeColumns(Record, frozen=True, kw_only=True):
    """The columns of a run's model. An empty one takes the named built-in model's value, or else a common one."""

    model: Annotated[str | None, Option("what `Model.load` takes; beside a shape, a built-in model or any label")] = (
        None
    )
    layers: Annotated[int | None, count("transformer layers", least=0, most=MAX_LAYERS)] = None
    hidden: Annotated[int | None, _size("the hidden size")] = None
    ffn: Annotated[int | None, _size("the dense MLP's width; 4 x hidden implies GPT-3's design")] = None
    heads: Annotated[int | None, _size("attention heads")] = None
    kv_heads: Annotated[int | None, _size("key and value heads")] = None
    head_dim: Annotated[int | None, _size("a head's width, without rope_dim; if heads is empty too, 128")] = None
    vocab: Annotated[int | None, _size("tokens in the vocabulary")] = None
    gated: Annotated[bool | None, switch("whether the MLP has three matrices")] = None
    tied: Annotated[bool | None, switch("whether the head shares the embedding's matrix")] = None
    experts: Annotated[int | None, _size("routed experts in a layer")] = None
    top_k: Annotated[int | None, _size("experts that a token visits; if empty, 2")] = None
    expert_ffn: Annotated[int | None, _size("an expert's width; if empty, ffn")] = None
    shared_expert_ffn: Annotated[int | None, _size("the shared experts' total width")] = None
    dense_layers: Annotated[int | None, _size("first layers without experts")] = None
    q_lora_rank: Annotated[int | None, _size("in latent attention, the queries' rank")] = None
    kv_lora_rank: Annotated[int | None, _size("in latent attention, the keys' and values' rank")] = None
    rope_dim: Annotated[int | None, _size("in latent attention, the rotated width of queries and keys")] = None


class RunColumns(Record, frozen=True, kw_only=True):
    """The columns of a run besides its model, the fields of `Layout`, the settings and the options of fine-tuning."""

    source: Annotated[str | None, Option("who measured it; errors are reported for each")] = None
    framework: Annotated[str | None, Option("any name, with @version if known")] = None
    gpu: Annotated[str | None, Option("a name from the catalogue")] = None
    gpus: Annotated[int | None, count("GPUs in the run; if empty, dp x tp x pp x cp", most=MAX_GPUS)] = None
    gpus_per_node: Annotated[int | None, count("in place of the catalogue's", most=MAX_GPUS)] = None
    nic_gbps: Annotated[float | None, Option("the network's Gb/s for each GPU, in place of the catalogue's")] = None
    seq_len: Annotated[int | None, SEQ_LEN] = None
    global_batch: Annotated[int | None, GLOBAL_BATCH] = None
    flash: Annotated[bool | None, switch("0 marks an older stack: a fused softmax, a plain loss, no overlap")] = None
    fused_norm: Annotated[bool | None, switch("0 for an RMSNorm written in PyTorch operations")] = None
    recompute_layers: Annotated[int | None, count("`full` applies to so many of a stage's", most=MAX_LAYERS)] = None
    cp_kind: Annotated[str | None, choice("another way to give cp_comm_type a2a", Literal["alltoall", "ring"])] = None
    packed: Annotated[Packed | None, choice("what attention spans; documents are taken as 1,024 tokens", Packed)] = None
    routing: Annotated[Routing | None, choice("how tokens found experts; if empty, balanced", Routing)] = None
    step_s: Annotated[float | None, Option("the measured seconds of one optimizer step")] = None
    peak_gib: Annotated[float | None, Option("one GPU's measured peak of memory")] = None
    peak_kind: Annotated[PeakKind | None, choice("which reading that is", PeakKind)] = None
    oom: Annotated[str | None, Option("whether it ran out of memory: yes, no or unknown", read=_oom)] = None


_GROUPS = (ShapeColumns, RunColumns, Layout, SettingOptions, TuningOptions)
"""Each of their fields is a column, so a new setting needs no word here."""
_NO_COLUMNS = (*MATRICES, "schedule", "stage_gpus")
_NOT_READ = ("group", "variant", "mfu", "flag", "note", "category", "finetune", "repo", "path", "commit", "licence")
_COLUMNS = (*(name for group in _GROUPS for name in arguments_of(group) if name not in _NO_COLUMNS), *_NOT_READ)


class LoggedRun(Record, frozen=True, kw_only=True):
    """One row, with what it leaves open filled in as far as that needs no estimate."""

    line: int
    source: str | None
    framework: Framework
    model: Model
    gpu: Gpu
    gpus: int
    seq_len: int
    global_batch: int
    layout: Layout
    flash: bool | None
    sample_tokens: int | None
    recompute_layers: int | None
    settings: dict[str, Any]
    peak_kind: PeakKind | None
    step_s: float | None
    peak_bytes: float | None
    ran: bool | None
    """False if it ran out of memory."""

    @property
    def is_measured(self) -> bool:
        """Whether anything can be compared with its estimate."""
        return bool(self.step_s or self.peak_bytes or self.ran is not None)

    @property
    def runtime(self) -> RuntimeConfig:
        """Its settings, with what its framework and GPU imply where the log is silent."""
        return logged_runtime(self.framework, self.gpu, self.model, self.settings, flash=self.flash)

    @property
    def _as_run(self) -> Layout:
        if self.framework.constraints.context_needs_zero and self.layout.zero == 0 and self.layout.cp != 1:
            # It shards over the cp ranks whatever is asked, and only replicates over the others.
            return replace(self.layout, zero=3, dp_shard=1)
        return self.layout

    def for_core(self, constants: dict[str, float]) -> dict[str, Any]:
        """The core's `Run`."""
        framework, layout, runtime = self.framework, self._as_run, self.runtime
        job = CoreJob(
            model=with_frozen_kinds(self.model, runtime),
            gpu=self.gpu,
            gpus=self.gpus,
            seq_len=self.seq_len,
            global_batch=self.global_batch,
            runtime=runtime,
            constraints=framework.constraints,
            constants=constants,
            sample_tokens=self.sample_tokens,
            expert_groups=expert_groups(self.model),
        )
        return {"job": job, "layout": layout, "peak_kind": self.peak_kind, "recompute_layers": self.recompute_layers}


def estimated(runs: Sequence[LoggedRun], constants: dict[str, float]) -> list[dict[str, Any]]:
    """The core's `Prediction` of each run."""
    predictions = []
    for first in range(0, len(runs), _RUNS_AT_ONCE):
        # Runs that differ only in their sizes and layouts share one description. Equal inputs are one object.
        places, described, sized = dict[object, int](), list[object](), []
        for run in runs[first : first + _RUNS_AT_ONCE]:
            alike = id(run.framework), id(run.model), id(run.gpu), *run.settings.items()
            at = places.setdefault(
                (alike, run.flash, run.sample_tokens, run.peak_kind, run.recompute_layers), len(places)
            )
            if at == len(described):
                described.append(run.for_core(constants))
            sized.append((at, run.gpus, run.seq_len, run.global_batch, run._as_run))
        predictions += msgspec.json.decode(_core.predict_runs(msgspec.json.encode((described, sized))))
    return predictions


def label_of(source: RunsLike) -> str:
    """What messages call the table."""
    return file_label(Path(source)) if isinstance(source, str | os.PathLike) else "runs"


def source_key(name: str) -> str:
    """The same for every way of typing one source's name."""
    return fold(unicodedata.normalize("NFKC", name)).rstrip(".")


def read_runs(source: RunsLike, *, to_fit: bool = False) -> list[LoggedRun]:
    """Every row, in order. `to_fit` refuses to guess a run's size, which would be fitted as the hardware's doing."""
    table, label = _table(source, ("gpu", *_GUESSED) if to_fit else ("gpu",)), label_of(source)
    hints = ((name, get_close_matches(name.casefold(), _COLUMNS, n=1, cutoff=0.75)) for name in table.other_columns)
    if others := [f"{name!r} (did you mean {close[0]!r}?)" if close else repr(name) for name, close in hints]:
        warn(f"{label}: these columns are not read: {', '.join(others)}")
    runs, sources, guessed = [], dict[str, str](), dict[str, int]()
    model_of, gpu_of, framework_of = cache(_model), cache(_gpu), cache(logged_framework)
    layout_of = cache(Layout)  # It checks its fields whenever it is made.
    readers = [_reader(table, group) for group in _GROUPS]
    for row in table.rows:
        with naming(row.where):
            shape, own, degrees, settings, tuning = [read(row) for read in readers]
            missing = [name for name in _GUESSED if name not in own]
            guessed = dict.fromkeys(missing, row.line) | guessed
            if to_fit and (missing := missing + ([] if "gpus" in own or "dp" in degrees else ["gpus"])):
                raise InputError(f"{missing[0]} is empty, and a run that is calibrated on must state it")
            cells = RunColumns(**own)
            gpu, model = gpu_of(cells.gpu, cells.gpus_per_node, cells.nic_gbps), model_of(ShapeColumns(**shape))
            gpus = _complete_mesh(degrees, cells.gpus, gpu.gpus_per_node)
            settings |= checked_tuning(tuning, gpu, model) if tuning else {}
            settings |= {} if cells.fused_norm is None else {"fused_norm": cells.fused_norm}
            settings = ({"cp_comm_type": "a2a"} if cells.cp_kind == "alltoall" else {}) | settings
            # Benchmarks force their routing to be even.
            settings = ({} if cells.routing == "natural" else {"expert_imbalance": 1.0}) | settings
            run = LoggedRun(
                line=row.line,
                source=cells.source and sources.setdefault(source_key(cells.source), cells.source),
                framework=framework_of(cells.framework, sharded=degrees.get("zero", 0) >= 2),
                model=model,
                gpu=gpu,
                gpus=gpus,
                seq_len=cells.seq_len or _DEFAULT_SEQ_LEN,
                global_batch=cells.global_batch or degrees["dp"] * degrees.get("micro_batch", 1) * degrees["pp"],
                layout=layout_of(**degrees),
                flash=cells.flash,
                settings=settings,
                sample_tokens=_DOCUMENT_TOKENS if cells.packed == "documents" else None,
                recompute_layers=cells.recompute_layers,
                peak_kind=cells.peak_kind,
                step_s=cells.step_s,
                peak_bytes=cells.peak_gib and cells.peak_gib * GIB,
                ran=None if cells.oom is None else not cells.oom,
            )
        runs.append(run)
    for name in filter(guessed.get, _GUESSED):
        warn(f"{label}: {name} is taken as {_GUESSED[name]} where it is empty, first on line {guessed[name]}")
    return runs


def _table(source: object, required: Collection[str]) -> Table:
    """Mappings go through the reader of files, so that their cells mean the same. The first is line 1."""
    if isinstance(source, str | os.PathLike):
        path = as_path(source, "runs")
        return parse_table(
            read_text(path), file_label(path), columns=_COLUMNS, required=required, most_rows=limits.RUNS
        )
    rows: list[Any] = list(islice(source, limits.RUNS + 1)) if is_list(source) else []
    if not rows or not all(isinstance(row, Mapping) for row in rows):
        raise InputError(f"runs must be the path of a CSV file, or a list of mappings, not {shown(source)}")
    text, names = io.StringIO(), list(dict.fromkeys(name for row in rows for name in row))
    lines: list[Iterable[object]] = [names, *(map(row.get, names) for row in rows)]
    csv.writer(text, lineterminator="\n").writerows(map(_as_cell, line) for line in lines)
    table = parse_table(text.getvalue(), "runs", columns=_COLUMNS, required=required, most_rows=limits.RUNS)
    for row in table.rows:
        row.line -= 1
    return table


def _as_cell(value: object) -> object:
    if isinstance(value, int):
        return shown(value) if value.bit_length() > 64 else value  # Python refuses to print thousands of digits.
    cell = " ".join(map(str, value)) if isinstance(value, (list, tuple)) else value
    if isinstance(cell, str) and "\0" in cell:  # As in a file. Python 3.10 cannot write one to a table.
        raise InputError(f"runs has a NUL character in {shown(cell)}")
    return cell


def _reader(table: Table, group: type) -> Callable[[Row], dict[str, Any]]:
    """It gives those of a group's fields that a row fills in. Most cells repeat, so it keeps what each has meant."""
    columns = [(name, field, dict[str, object]()) for name, field in arguments_of(group).items() if table.has(name)]

    def read(row: Row) -> dict[str, Any]:
        values = {}
        for name, field, known in columns:
            if text := row.text(name):
                if text not in known:
                    known[text] = _cell(row.without_place(), name, field, text)
                if (value := known[text]) is not None:
                    values[name] = value
        return values

    return read


def _cell(row: Row, name: str, field: Argument, text: str) -> object:
    """People write 0 where a size does not apply or nothing was measured, and "none" for anything."""
    kinds = get_args(field.type)
    if text.casefold() == "none" and field.type != str | None and not any("none" in get_args(kind) for kind in kinds):
        return None
    if int in kinds:
        size = row.count(name, least=0)
        try:
            return field.read(size, name)
        except InputError:
            if size:
                raise
            return None
    if float in kinds and str not in kinds:
        return field.read(row.number(name), name) if text.strip("0.,") else None
    return field.read(text, name)


def _gpu(name: str | None, gpus_per_node: int | None, nic_gbps: float | None) -> Gpu:
    if name is None:
        raise InputError("gpu is empty, and has no default")
    changes = {"gpus_per_node": gpus_per_node, "nic_bytes_per_s": nic_gbps and nic_gbps * 1e9 / 8}
    return changed_gpu(load_gpu(name), {field: value for field, value in changes.items() if value})


def _complete_mesh(degrees: dict[str, Any], stated_gpus: int | None, node: int) -> int:
    """Gives the GPUs that the stated degrees leave over to the empty ones, and returns the number of GPUs."""
    used = math.prod(degrees.get(name, 1) for name in _MESH)
    gpus = stated_gpus or used
    left = gpus // used if gpus % used == 0 else 1
    for name in (name for name in _MESH if name not in degrees):
        degrees[name] = math.gcd(left, node) if name == "tp" and "pp" not in degrees else left
        left //= degrees[name]
    if (product := math.prod(degrees[name] for name in _MESH)) != gpus:
        raise InputError(f"dp x tp x pp x cp is {product}, but gpus is {gpus}")
    if gpus > MAX_GPUS:
        raise InputError(f"dp x tp x pp x cp must be at most {MAX_GPUS:,}, not {gpus:,}")
    if degrees["dp"] % degrees.get("dp_shard", 1):
        raise InputError(f"dp_shard is {degrees['dp_shard']}, which does not divide dp={degrees['dp']}")
    return gpus


def _model(shape: ShapeColumns) -> Model:
    stated = {name: value for name, value in msgspec.structs.asdict(shape).items() if value is not None}
    if stated.keys() == {"model"}:
        return Model.load(stated["model"])
    if shape.model and find_builtin(shape.model):
        shape = replace(_shape_of(Model.load(shape.model)), **stated)
    if not (shape.layers and shape.hidden):
        missing = "hidden" if shape.layers else "layers"
        raise InputError(f"{missing} is empty: a run needs layers and hidden, or a model such as llama-3.1-8b")
    hidden, attention = shape.hidden, _attention(shape, shape.hidden)
    gated = shape.ffn != 4 * hidden if shape.gated is None else shape.gated
    ffn = shape.ffn or (8 * hidden // 3 if gated else 4 * hidden)
    layers = [Layer(attention, ffn, gated, vector_parameters=2 * hidden)] * shape.layers
    if shape.experts and shape.experts > 1:
        routed = Experts(shape.experts, shape.top_k or 2, shape.expert_ffn or ffn)
        sparse = replace(layers[0], mlp_width=shape.shared_expert_ffn or 0, experts=routed)
        layers = [dense if index < (shape.dense_layers or 0) else sparse for index, dense in enumerate(layers)]
    kinds = tuple(dict.fromkeys(layers))
    is_grouped = attention.kv_heads < attention.heads or attention.latent is not None
    return Model(
        name=shape.model or "model",
        family="logged",
        hidden=hidden,
        vocab=shape.vocab or (_GROUPED_VOCAB if is_grouped else _LLAMA_VOCAB if gated else _GPT_VOCAB),
        tied=not gated if shape.tied is None else shape.tied,
        layer_kinds=kinds,
        layer_order=tuple(map(kinds.index, layers)),
        # GPT-style models learn their positions, and so spend nothing on rotating queries and keys.
        learned_positions=0 if gated else _GPT_POSITIONS,
        other_parameters=hidden,
    )


def _attention(shape: ShapeColumns, hidden: int) -> Attention:
    group = shape.kv_heads or 1
    heads = shape.heads or max(hidden // (shape.head_dim or _DEFAULT_HEAD_DIM) // group, 1) * group
    head_dim = shape.head_dim or max(hidden // heads, 1)
    if shape.kv_lora_rank:
        latent = Latent(shape.q_lora_rank or 0, shape.kv_lora_rank, shape.rope_dim or head_dim // 2)
        return Attention(heads, heads, head_dim + latent.rope_dim, head_dim, latent=latent)
    if heads % group:
        raise InputError(f"kv_heads is {group}, which does not divide heads={heads}")
    return Attention(heads, shape.kv_heads or heads, head_dim, head_dim)


def _shape_of(model: Model) -> ShapeColumns:
    """The inverse of `_model`, as far as the columns can say."""
    last, dense = model.layers[-1], [layer for layer in model.layers if layer.experts is None]
    shape = ShapeColumns(layers=len(model.layers), hidden=model.hidden, vocab=model.vocab, tied=model.tied)
    shape = replace(shape, ffn=dense[0].mlp_width if dense else 0, gated=last.gated)
    if attention := last.attention:
        shape = replace(shape, heads=attention.heads, kv_heads=attention.kv_heads, head_dim=attention.value_dim)
    if experts := last.experts:
        shape = replace(shape, experts=experts.count, top_k=experts.top_k, expert_ffn=experts.width)
        shape = replace(shape, shared_expert_ffn=last.mlp_width, dense_layers=len(dense))
    if latent := attention and attention.latent:
        shape = replace(shape, q_lora_rank=latent.q_rank, kv_lora_rank=latent.kv_rank, rope_dim=latent.rope_dim)
    return shape
