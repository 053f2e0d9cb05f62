"""A batch sampler for PyTorch's DataLoader, which needs neither PyTorch nor any communication."""

import operator
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from loadmaster import limits
from loadmaster.batches import epochs
from loadmaster.batches import samples as arguments
from loadmaster.batches.array_plan import Int32s, digest
from loadmaster.batches.collator import array_size, unpadded
from loadmaster.batches.cost_model import CostModel, Costs, CostSource, read_cost_model
from loadmaster.batches.epochs import EpochPlan, Epochs, EpochSettings, ShardedEpoch
from loadmaster.batches.packing import (
    Packing,
    Rules,
    checked_packing,
    cut_length,
    longest_fitting,
    pack_checked,
    warn_of_lost_tokens,
)
from loadmaster.batches.samples import Numbers
from loadmaster.errors import InputError, naming, warn
from loadmaster.files import arrays, check_format, known_fields
from loadmaster.options import Option, checked, count
from loadmaster.record import Record
from loadmaster.results.wording import counted
from loadmaster.units import parse_count, shown

ALGORITHMS = (1, 2)
"""The ways in which batches follow from the arguments: in one shard, or in several. Each that was released stays."""
_WITH_ACCELERATE = (
    'give rank="all" for a loader that goes through accelerator.prepare, '
    "or rank=accelerator.process_index for one that does not"
)
_EPOCH = count("the epoch's number", least=0, most=2**64 - 1)
_REPLICAS = count("data-parallel ranks; by default the world size of `torch.distributed`, or 1", most=limits.RANKS)
_RANK = Option(
    'this rank, by default from `torch.distributed`, though not under Accelerate; "all" yields every rank\'s batches '
    "in turn, for a loader that shards them itself"
)
_LOSS_TOKENS = Option("for `totals`: the labels of each sample that count, if not all of those after the first")
_PACKING = Option("a packing of these lengths to start from, such as a thorough one that was made beforehand")


class StepTotals(Record, frozen=True):
    """What one optimizer step holds, over all ranks and all of its batches."""

    loss_tokens: int
    """The labels that count in its loss."""
    samples: int


class CutDataset:
    """A map-style view whose item `i` is the piece that index `i` stands for in `packing`.

    A sample is a sequence of tokens, or a mapping with `input_ids`. In a mapping every list, array or tensor as long
    as `input_ids` is cut with it, and each piece gets the other columns whole. Padding is taken out first.
    """

    def __init__(self, dataset: Any, packing: Packing) -> None:
        if (size := arrays.size_of(dataset)) is None or not hasattr(dataset, "__getitem__"):
            raise InputError(f"dataset must have a length and take an index, not be a {type(dataset).__name__}")
        self._dataset = dataset
        # Not the packing itself, which would be copied to every worker that is not forked.
        self._pieces = packing.pieces
        self._longest = longest_fitting(packing) if packing.oversize in ("truncate", "split") else limits.SAMPLE_TOKENS
        self._samples = packing.samples
        if size != self._samples:
            raise InputError(f"the dataset has {counted(size, 'sample')}, but the packing has {self._samples:,}")

    def __len__(self) -> int:
        return self._samples + len(self._pieces)

    def __getitem__(self, index: int) -> Any:
        sample, start, stop = self._piece(index)
        return _cut(self._dataset[sample], sample, start, stop)

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        """A DataLoader's way to ask for a whole batch, which a `datasets.Dataset` reads faster."""
        if not hasattr(self._dataset, "__getitems__"):
            return [self[index] for index in indices]
        pieces = [self._piece(index) for index in indices]
        items = self._dataset.__getitems__([sample for sample, _, _ in pieces])
        return [_cut(item, *piece) for item, piece in zip(items, pieces, strict=True)]

    def _piece(self, index: int) -> tuple[int, int, int]:
        if not -len(self) <= (index := operator.index(index)) < len(self):
            raise IndexError(f"index {index:,} is out of range for {counted(len(self), 'piece')}")
        if (index := index % len(self)) < self._samples:
            return index, 0, self._longest
        sample, start, stop = self._pieces[index - self._samples].tolist()
        return sample, start, stop


def _cut(item: Any, sample: int, start: int, stop: int) -> Any:
    item = unpadded(item, f"dataset[{sample}]") if isinstance(item, Mapping) else item
    tokens: Any = item.get("input_ids") if isinstance(item, Mapping) else item
    if array_size(tokens) is None:
        found = list(item) if isinstance(item, Mapping) else item
        raise InputError(f"dataset[{sample}] must be tokens, or a mapping with input_ids, not {shown(found)}")
    if start and len(tokens) < stop:
        raise InputError(f"dataset[{sample}] has {len(tokens):,} tokens, but its length was given as {stop:,} or more")
    if not start and len(tokens) <= stop:
        return item
    if not isinstance(item, Mapping):
        return item[start:stop]
    if "seq_lengths" in item:
        raise InputError(f"dataset[{sample}] has seq_lengths, so it is a packed row and cannot be cut")
    return {name: value[start:stop] if array_size(value) == len(tokens) else value for name, value in item.items()}


class PackedBatchSampler:
    """Yields each batch as a list of sample indices: packed into rows, and balanced against the other ranks.

    Every rank works out the same plan from the same arguments. All ranks have the same number of batches, in every
    epoch, and each sample is in one of them.
    """

    @checked()
    def __init__(
        self,
        lengths: arguments.Lengths,
        seq_len: arguments.Capacity,
        *,
        num_replicas: Annotated[int | None, _REPLICAS] = None,
        rank: Annotated[int | Literal["all"] | None, _RANK] = None,
        shuffle: epochs.Shuffle = True,
        seed: epochs.Seed = 0,
        drop_last: epochs.DropLast = False,
        rows_per_batch: epochs.RowsPerBatch = 1,
        batches_per_step: epochs.BatchesPerStep = 1,
        cost_model: CostSource = None,
        costs: Costs = None,
        window: epochs.MatchingWindow = 64,
        loss_tokens: Annotated[Numbers | None, _LOSS_TOKENS] = None,
        packing: Annotated[Packing | None, _PACKING] = None,
        max_samples: arguments.MaxSamples = None,
        multiple: arguments.Multiple = 1,
        oversize: arguments.OversizeRule = "error",
        budgets: arguments.BudgetCaps = None,
        footprints: arguments.Footprints = None,
    ) -> None:
        self._ranks, self._rank = _place(num_replicas, rank)
        settings = EpochSettings(
            ranks=self._ranks,
            rows_per_batch=rows_per_batch,
            batches_per_step=batches_per_step,
            window=window,
            shuffle=shuffle,
            seed=seed,
            drop_last=drop_last,
        )
        rules = Rules(seq_len, multiple, max_samples, oversize)
        lengths = arguments.checked_lengths(lengths, epochs.BYTES_A_SAMPLE)
        limited = arguments.checked_budgets(budgets, footprints, len(lengths))
        if packing is None:
            packing = pack_checked(lengths, rules, limited, "default")
        else:
            packing = checked_packing(packing, lengths, rules, limited)
        cost_model = None if cost_model is None else read_cost_model(cost_model)
        self._earlier_cost_model = cost_model.earlier if isinstance(cost_model, CostModel) else None
        self._epochs = Epochs(lengths, packing, limited, settings, cost_model=cost_model, costs=costs)
        self._loss_tokens = None if loss_tokens is None else _checked_loss_tokens(loss_tokens, lengths, packing)
        _warn_of_losses(self._epochs)

        self._awaits_cut = cut_length(packing) is not None
        self._epoch = 0
        self._sharded: ShardedEpoch | None = None
        self._handed_out = 0
        self._resume_at = 0
        """Where the next pass starts. It holds until that pass is drawn from, since loaders open passes in vain."""
        self._epoch_is_fresh = False
        """Whether `set_epoch` has been called, and nothing drawn since."""
        self._resume_twice = False
        """Whether `_resume_at` holds for one more pass that is drawn from."""

    @property
    def num_replicas(self) -> int:
        """The data-parallel ranks."""
        return self._ranks

    @property
    def rank(self) -> int | Literal["all"]:
        """The rank whose batches it yields."""
        return self._rank

    @property
    def epoch(self) -> int:
        """The epoch that `set_epoch` or `load_state_dict` chose."""
        return self._epoch

    @property
    def packing(self) -> Packing:
        """The packing that every epoch starts from, with its bound and the tokens lost."""
        return self._epochs.packing

    @property
    def plan(self) -> EpochPlan:
        """This epoch on all ranks: its batches, its imbalance, and any samples dropped or repeated."""
        return self._current().plan

    def _current(self) -> ShardedEpoch:
        if self._sharded is None or self._sharded._epoch != self._epoch:
            self._sharded = ShardedEpoch(self._epochs, self._epoch)
        return self._sharded

    @property
    def sampler(self) -> "PackedBatchSampler":
        """Itself. On several ranks, Accelerate looks for `set_epoch` only on a batch sampler's `sampler`."""
        return self

    @checked()
    def set_epoch(self, epoch: Annotated[int, _EPOCH]) -> None:
        """Chooses the next pass's rows and their order. A position that was loaded for the same epoch is kept."""
        if epoch != self._epoch:
            self._epoch, self._resume_at, self._resume_twice = epoch, 0, False
        self._handed_out, self._epoch_is_fresh = self._resume_at, True

    def __len__(self) -> int:
        """The batches of a whole epoch, also when it is resumed part-way."""
        return self._epochs.steps * self._batches_per_step()

    def _batches_per_step(self) -> int:
        return self._epochs.settings.batches_per_step * (self._ranks if self._rank == "all" else 1)

    def __iter__(self) -> Iterator[list[int]]:
        if self._awaits_cut:
            raise InputError(
                f"oversize={self.packing.oversize!r} shortens {counted(self.packing.oversized, 'sample')}, which "
                "indices alone cannot do: load from sampler.cut(dataset) in place of the dataset"
            )
        # Accelerate wraps a sampler without telling it, so only the caller shows that the batches are sharded again.
        caller = sys._getframe(1).f_locals.get("self") if self._rank != "all" and self._ranks > 1 else None
        if arrays.is_instance(caller, "accelerate.data_loader", "BatchSamplerShard"):
            raise InputError(
                f"accelerator.prepare would shard the batches of rank {self._rank} again: {_WITH_ACCELERATE}"
            )
        self._handed_out = self._resume_at
        return _Pass(self)

    def _batches(self) -> Iterator[list[int]]:
        start = self._resume_at
        self._resume_at = start if self._resume_twice else 0
        self._epoch_is_fresh = self._resume_twice = False
        rank, ranks = (0, 1) if self._rank == "all" else (self._rank, self._ranks)
        batches = self._current().batches(rank + start * ranks, ranks)
        for self._handed_out, batch in enumerate(batches, start + 1):
            yield batch

    def _skip_finished_pass(self) -> None:
        """Forgets a loaded position at an epoch's end, unless `set_epoch` has asked for the rest of that epoch."""
        self._resume_twice = False  # Only a loader without workers saves a finished pass, and it draws from just one.
        if self._resume_at == len(self) and not self._epoch_is_fresh:
            self._resume_at = self._handed_out = 0

    def totals(self, batch: int) -> StepTotals:
        """The totals of the step that this epoch's batch number `batch` is part of, by which to divide its loss."""
        if not len(self):
            raise InputError("the sampler has no batches, and so no totals")
        step = parse_count(batch, "batch", least=0, most=len(self) - 1) // self._batches_per_step()
        return StepTotals(*self._current().totals(step, self._loss_tokens))

    def cut(self, dataset: Any) -> CutDataset:
        """The view of `dataset` to load from when long samples are truncated or split."""
        view, self._awaits_cut = CutDataset(dataset, self.packing), False
        return view

    def state_dict(self) -> dict[str, Any]:
        """The epoch and the batches handed out in it, as a few plain values that are the same on every rank."""
        position = {"epoch": self._epoch, "position": self._handed_out}
        algorithm = ALGORITHMS[self._epochs.shards > 1]
        return {"format": "loadmaster.sampler/1", "algorithm": algorithm, **position, **self._identity}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next pass yield just the batches that were left. Refuses a state saved for another plan.

        After a state saved at an epoch's end, a loop that only counts passes gets a whole pass. One that sets the saved
        epoch and stays in it gets one empty pass first, or two if the state was saved inside the loop.
        """
        with naming("the sampler's state"):
            epoch, position = self._read_state(state)
        # StatefulDataLoader loads only when it is iterated, and so after the loop has moved on to the next epoch.
        if position == len(self) and self._epoch_is_fresh and self._epoch > epoch:
            epoch, position = self._epoch, 0
        # If it had finished, its workers draw from one pass and it then opens another, which would repeat the epoch.
        # A loop that stopped at the last batch and now makes two passes calls the sampler in the very same way.
        self._resume_twice = position == len(self) and self._epoch_is_fresh and self._epoch == epoch
        self._epoch, self._resume_at, self._handed_out = epoch, position, position
        self._awaits_cut = False  # A run that is under way goes on as it began.

    @cached_property
    def _identity(self) -> dict[str, Any]:
        """All that the batches depend on, but for the epoch and the rank."""
        packing, settings = self.packing, msgspec.structs.asdict(self._epochs.settings)
        return {
            "num_replicas": settings.pop("ranks"),
            "all_ranks": self._rank == "all",
            "seq_len": packing.capacity,
            "multiple": packing.multiple,
            "max_samples": packing.max_samples,
            "oversize": packing.oversize,
            **settings,
            "lengths": digest([self._epochs.tokens]),
            "budgets": digest([self._epochs.budgets.caps, self._epochs.budgets.footprints]),
            "costs": digest(self._epochs.costs(self._epochs.formula)),
            "packing": digest([packing.bin_of]),
        }

    def _read_state(self, state: object) -> tuple[int, int]:
        """The epoch and the position of a state that was saved with the same `_identity`."""
        if not isinstance(state, Mapping):
            raise InputError(f"it must be what state_dict gave, not {shown(state)}")
        check_format(state.get("format"), "sampler")
        fields = known_fields(state, keys := self.state_dict(), "it")
        if missing := [key for key in keys if key not in fields]:
            raise InputError(f"it has no {missing[0]!r}")
        identity, formula = self._identity, self._epochs.formula
        if self._earlier_cost_model and str(fields["costs"]) != identity["costs"]:
            formula = msgspec.json.encode(self._earlier_cost_model)
            identity = identity | {"costs": digest(self._epochs.costs(formula))}
        algorithm = ALGORITHMS[str(fields["algorithm"]) != "1"]
        for name, ours in {"algorithm": algorithm, **identity}.items():
            if getattr(theirs := fields[name], "ndim", 0) or theirs != ours:  # An array is compared entry by entry.
                is_digest = name in ("lengths", "budgets", "costs", "packing")
                found = f"other {name}" if is_digest else f"{name}={shown(theirs)}, not {ours!r}"
                advice = ": upgrade loadmaster" if name == "algorithm" else ""
                raise InputError(f"it was saved with {found}, so the batches that it had left are not these{advice}")
        position = parse_count(fields["position"], "position", least=0, most=len(self))
        epoch = _EPOCH.read(fields["epoch"], "epoch")
        # The run keeps the costs and the algorithm that it began with.
        began_with = formula, 1 if algorithm == 1 else self._epochs.usual_shards
        if began_with != (self._epochs.formula, self._epochs.shards):
            (self._epochs.formula, self._epochs.shards), self._identity, self._sharded = began_with, identity, None
        return epoch, position

    def __repr__(self) -> str:
        return (
            f"<PackedBatchSampler rank {self._rank} of {self._ranks}: {counted(len(self), 'batch')} an epoch, "
            f"from {counted(self.packing.samples, 'sample')} in rows of {self.packing.capacity:,}>"
        )


class _Pass(Iterator[list[int]]):
    """One pass over a sampler, whose state StatefulDataLoader saves and loads beside the sampler's own.

    The loader replaces a pass that had run out with a new one, and without workers it never draws from the old one.
    The new one would then be the empty rest of the epoch, and a loop that only counts passes would lose one.
    """

    def __init__(self, sampler: PackedBatchSampler) -> None:
        self._sampler, self._batches, self._finished = sampler, sampler._batches(), False

    def __next__(self) -> list[int]:
        batch = next(self._batches, None)
        if batch is None:
            self._finished = True
            raise StopIteration
        return batch

    def state_dict(self) -> dict[str, bool]:
        return {"finished": self._finished}

    def load_state_dict(self, state: Mapping[str, bool]) -> None:
        if not isinstance(state, Mapping) or not isinstance(state.get("finished"), bool):
            raise InputError(f"the state of a pass over the sampler must be what state_dict gave, not {shown(state)}")
        if state["finished"]:
            self._sampler._skip_finished_pass()


def _place(num_replicas: int | None, rank: object) -> tuple[int, int | Literal["all"]]:
    """A guess here would have every rank train on the same samples, so a doubt is an error."""
    distributed = sys.modules.get("torch.distributed")  # Nothing that was not imported can have been set up.
    if distributed and distributed.is_available() and distributed.is_initialized():
        num_replicas = distributed.get_world_size() if num_replicas is None else num_replicas
        state = getattr(sys.modules.get("accelerate.state"), "PartialState", None)
        if rank is None and state and state._shared_state.get("num_processes", 1) > 1:
            raise InputError(f"rank is needed, since Accelerate runs several processes: {_WITH_ACCELERATE}")
        rank = distributed.get_rank() if rank is None else rank
    if num_replicas is None and os.environ.get("WORLD_SIZE", "1") != "1":
        raise InputError("WORLD_SIZE is set, but torch.distributed is not initialized: give num_replicas and rank")
    ranks = num_replicas or 1
    if isinstance(rank, str) and rank == "all":
        return ranks, "all"
    if rank is None and ranks > 1:
        raise InputError(f"rank is needed with {ranks:,} replicas: give this process's, or 'all'")
    return ranks, parse_count(0 if rank is None else rank, "rank", least=0, most=ranks - 1)


def _checked_loss_tokens(loss_tokens: Numbers, lengths: Int32s, packing: Packing) -> Int32s:
    counts = arrays.counts(loss_tokens, "loss_tokens", least=0).astype(np.int32)
    arrays.one_each(counts, "loss_tokens", len(lengths))
    if (wrong := counts > lengths).any():
        index = wrong.argmax()
        raise InputError(f"loss_tokens[{index}] is {counts[index]:,}, but the sample has {lengths[index]:,} tokens")
    if cut_length(packing):
        raise InputError("loss_tokens cannot tell how many are in each piece of a cut sample: cut the dataset first")
    return counts


def _warn_of_losses(epochs: Epochs) -> None:
    packing, rows = epochs.packing, epochs.steps * epochs.settings._rows_per_step
    warn_of_lost_tokens(packing)
    kept = len(packing.bin_of) - (packing.oversized if packing.oversize == "drop" else 0)
    if rows > kept:
        warn(
            f"whole steps take {rows:,} rows and the dataset gives only {counted(kept, 'sample')}, so each "
            f"epoch has {counted(rows - kept, 'repeat')}: see sampler.plan.repeated, or pass drop_last=True"
        )
    if packing.num_bins and not epochs.steps:
        warn(
            f"the {counted(packing.num_bins, 'row')} cannot fill one step, so with drop_last the sampler yields nothing"
        )
