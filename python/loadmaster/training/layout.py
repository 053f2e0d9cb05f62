"""A parallel layout, its matrices with an entry for each virtual stage, and the order of its ranks."""

import re
from collections.abc import Mapping, Set
from copy import copy
from functools import partial
from itertools import groupby
from shlex import quote
from typing import Annotated, Any, Literal, TypeAlias

from msgspec.structs import asdict, force_setattr

from loadmaster import limits
from loadmaster.errors import InputError, named
from loadmaster.hardware.cluster import GpuGroup
from loadmaster.options import Checked, Option, Reader, as_list, choice, count, is_list, switch
from loadmaster.record import Record
from loadmaster.results.wording import counted
from loadmaster.units import parse_count, shown

Recompute = Literal["none", "selective", "full"]
Schedule = Literal["1f1b", "interleaved", "gpipe", "zbv", "dualpipev"]
V_SCHEDULES: tuple[Schedule, ...] = ("zbv", "dualpipev")
"""The model runs down the stages in the first of two chunks, and back up in the second."""
StageCounts: TypeAlias = tuple[tuple[int, ...], ...]
"""As `[chunk][stage]`."""

MATRICES = ("layer_counts", "recompute_counts")
_PIPELINE_LIMITS = (
    f"a pipeline has at most {limits.STAGES} stages, {limits.STAGES} chunks "
    f"and {limits.VIRTUAL_STAGES:,} virtual stages"
)


def read_matrix(value: Any, what: str, read: Reader) -> tuple[tuple[Any, ...], ...]:
    """`[chunk][stage]`, also as typed: `[[1,0],[0,-1]]` or `1,0/0,-1`. A flat list is one chunk."""
    if isinstance(value, str):
        if len(value) > 16 * limits.VIRTUAL_STAGES:
            raise InputError(f"{what} has too many entries: {_PIPELINE_LIMITS}")
        text = value.replace("\u2212", "-").replace("(", "[").replace(")", "]")
        if text.count("[") == text.count("]"):
            lines = (line.lstrip("[ \t\r\n").rstrip("], \t\r\n") for line in re.split(r"/|\]\s*(?:,\s*)?\[", text))
            value = [re.split(r"\s*,\s*|\s+", line) for line in lines]
    rows: list[Any] = as_list(value) if is_list(value) and not isinstance(value, Set) else []
    rows = rows if any(map(is_list, rows[:1])) else [rows]
    if len(rows) <= limits.STAGES:
        rows = [as_list(row) if is_list(row) and not isinstance(row, Set) else [] for row in rows]
    if len(rows) > limits.STAGES or len(rows[0]) > limits.STAGES or len(rows) * len(rows[0]) > limits.VIRTUAL_STAGES:
        raise InputError(f"{what} has too many entries: {_PIPELINE_LIMITS}")
    if not rows[0] or any(len(row) != len(rows[0]) for row in rows):
        forms = "a list with an entry for each stage, or equal rows of them for each chunk, as in 1,0/0,1"
        raise InputError(f"{what} must be {forms}, not {shown(value)}")
    return tuple(
        tuple([read(entry, entry_name(what, rows, chunk, stage)) for stage, entry in enumerate(row)])
        for chunk, row in enumerate(rows)
    )


def entry_name(what: str, rows: list[Any] | StageCounts, chunk: int, stage: int) -> str:
    """How a message names an entry of a matrix."""
    return f"{what}[{chunk}][{stage}]" if len(rows) > 1 else f"{what}[{stage}]"


def matrix_text(counts: StageCounts | None) -> str:
    """As the command line takes it: `9,11/10,10`."""
    return "/".join(",".join(map(str, row)) for row in counts or ())


def check_virtual_stages(pp: int, vpp: int) -> None:
    """Each of the two is already within its own limit."""
    if pp * vpp > limits.VIRTUAL_STAGES:
        raise InputError(f"{named('pp')} x {named('vpp')} must be at most {limits.VIRTUAL_STAGES:,}, not {pp} x {vpp}")


def _stage_gpus(value: object, what: str) -> tuple[str, ...]:
    """Names, or their text with commas, where `A100*3` is three stages."""
    names: list[str] = []
    for item in value.split(",") if isinstance(value, str) else as_list(value) or [None]:
        name, star, stages = item.partition("*") if isinstance(item, str) else ("", "", "")
        if not name.strip():
            raise InputError(f"{what} must name each stage's GPU, as in ['A100', 'H100'], not {shown(value)}")
        names += [name.strip()] * parse_count(stages if star else 1, f"a count in {what}", most=limits.STAGES)
        if len(names) > limits.STAGES:
            raise InputError(f"{what} names too many stages: {_PIPELINE_LIMITS}")
    return tuple(names)


read_counts = partial(read_matrix, read=partial(parse_count, least=0, most=limits.VIRTUAL_STAGES))
PP = count("pipeline stages, each with some of the layers", most=limits.STAGES)
VPP = count("chunks of layers (virtual stages) on each stage", most=limits.STAGES)
SCHEDULE = choice("the order of the pipeline's passes", Schedule)
LAYER_COUNTS = Option("layers on each stage, with / between chunks: 9,11,11,10/10,10,10,9", "COUNTS", read_counts)
RECOMPUTE_COUNTS = Option("how many of those layers are fully recomputed, in the same form", "COUNTS", read_counts)
STAGE_GPUS = Option("on a mixed cluster, the type of each stage: A100,A100,H100", "NAMES", _stage_gpus)
_ZERO = count("what is sharded: 0 nothing, 1 optimizer state, 2 gradients too, 3 weights too", least=0, most=3)


class Layout(Checked, frozen=True, kw_only=True):
    """How a training run is spread over its GPUs. A field left out takes what the framework would do."""

    dp: Annotated[int | None, count("data parallelism: replicas, each with its own sequences", most=limits.DEGREE)] = (
        None
    )
    tp: Annotated[int | None, count("tensor parallelism: GPUs that split each matrix", most=limits.DEGREE)] = None
    pp: Annotated[int | None, PP] = None
    vpp: Annotated[int | None, VPP] = None
    cp: Annotated[int | None, count("context parallelism: GPUs that split each sequence", most=limits.DEGREE)] = None
    ep: Annotated[int | None, count("expert parallelism: GPUs that share out the experts", most=limits.DEGREE)] = None
    expert_tp: Annotated[int | None, count("GPUs that split each routed expert", most=limits.DEGREE)] = None
    micro_batch: Annotated[int | None, count("sequences in one forward pass", most=limits.GLOBAL_BATCH)] = None
    zero: Annotated[int | None, _ZERO] = None
    dp_shard: Annotated[int | None, count("replicas that share one copy of what is sharded", most=limits.DEGREE)] = None
    sequence_parallel: Annotated[bool | None, switch("whether tp also splits norms' activations", "yes|no")] = None
    recompute: Annotated[Recompute | None, choice("activation checkpointing", Recompute)] = None
    schedule: Annotated[Schedule | None, SCHEDULE] = None
    layer_counts: Annotated[StageCounts | None, LAYER_COUNTS] = None
    recompute_counts: Annotated[StageCounts | None, RECOMPUTE_COUNTS] = None
    stage_gpus: Annotated[tuple[str, ...] | None, STAGE_GPUS] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_virtual_stages(self.pp or 1, self.vpp or 1)

    @staticmethod
    def _of_core(fields: dict[str, Any], stage_gpus: tuple[str, ...] | None = None) -> "Layout":
        """One that the core gave. Checking it again would take as long as estimating it did."""
        layout = copy(_OPEN)
        matrices = {name: tuple(map(tuple, fields[name])) for name in MATRICES if fields[name]}
        for name, value in (fields | matrices | {"stage_gpus": stage_gpus}).items():
            if name != "devices":
                force_setattr(layout, name, value)
        return layout

    @property
    def recomputes_some(self) -> bool:
        """Whether full recomputation applies to some layers and not to all."""
        return self.recompute == "full" and self.recompute_counts not in (None, self.layer_counts)

    def __repr__(self) -> str:
        return f"Layout({', '.join(f'{name}={value!r}' for name, value in asdict(self).items() if value is not None)})"

    def __str__(self) -> str:
        return " ".join(f"{name}={value}" for name, value in self._notable().items())

    def _flags(self) -> str:
        """The flags of `loadmaster train` that pin every field."""
        fields = asdict(self) | {name: matrix_text(getattr(self, name)) for name in MATRICES}
        fields |= {"sequence_parallel": "yes" if self.sequence_parallel else "no"}
        fields |= {"stage_gpus": ",".join(self.stage_gpus or ())}
        fields |= {"recompute": ""} if self.recomputes_some else {"recompute_counts": ""}
        return " ".join(
            f"--{name.replace('_', '-')} {quote(str(value))}" for name, value in fields.items() if value != ""
        )

    def _notable(self) -> dict[str, object]:
        """Without the matrices, and without what is at its plainest."""
        plainest = {"vpp": 1, "cp": 1, "ep": 1, "expert_tp": 1, "sequence_parallel": False, "recompute": "none"} | {
            "dp_shard": self.dp if self.zero else 1,
            "schedule": "interleaved" if (self.vpp or 1) > 1 else "1f1b",
        }
        if (self.dp, self.tp, self.pp, self.cp) == (1, 1, 1, 1):  # One GPU has no parallelism to speak of.
            plainest |= {"dp": 1, "tp": 1, "pp": 1, "zero": 0}
        fields = {name: value for name, value in asdict(self).items() if name not in MATRICES}
        if self.stage_gpus:
            fields["stage_gpus"] = ",".join(f"{name}*{len(list(run))}" for name, run in groupby(self.stage_gpus))
        if self.recomputes_some:
            fields["recompute"] = counted(sum(map(sum, self.recompute_counts or ())), "layer").replace(" ", "-")
        return {name: value for name, value in fields.items() if value not in (None, plainest.get(name))}


_OPEN = Layout()


class RankRun(Record, frozen=True, kw_only=True):
    """The ranks that one type of GPU takes. Each type starts on a node of its own."""

    gpu: str
    first_stage: int
    stages: int
    first_rank: int
    ranks: int
    first_node: int
    node_ranks: tuple[int, ...]
    """How many run on each of its nodes."""

    def __str__(self) -> str:
        def span(word: str, first: int, count: int) -> str:
            return f"{word} {first}" if count == 1 else f"{word}s {first}-{first + count - 1}"

        ranks, nodes = span("rank", self.first_rank, self.ranks), span("node", self.first_node, len(self.node_ranks))
        return f"{span('stage', self.first_stage, self.stages)} on {self.gpu}: {ranks}, {nodes}"


def rank_order(layout: Layout, groups: Mapping[str, GpuGroup]) -> tuple[RankRun, ...]:
    """The ranks of each type under a layout with every field filled in. Stages are the outermost part of a rank."""
    pp = layout.pp or 1
    stage_ranks = (layout.tp or 1) * (layout.cp or 1) * (layout.dp or 1)
    runs, stage, node = [], 0, 0
    for name, run in groupby(layout.stage_gpus or [next(iter(groups))] * pp):
        stages = len(list(run))
        whole, rest = divmod(stages * stage_ranks, groups[name].gpu.gpus_per_node)
        node_ranks = (groups[name].gpu.gpus_per_node,) * whole + ((rest,) if rest else ())
        first = {"first_stage": stage, "first_rank": stage * stage_ranks, "first_node": node}
        runs.append(RankRun(gpu=name, stages=stages, ranks=stages * stage_ranks, node_ranks=node_ranks, **first))
        stage, node = stage + stages, node + len(node_ranks)
    return tuple(runs)
