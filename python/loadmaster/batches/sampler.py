"""A batch sampler for PyTorch's DataLoader, which needs neither PyTorch nor any communication."""

import os
import sys
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from loadmaster import limits
from loadmaster.batches import samples as checks
from loadmaster.batches.array_plan import Int32s, Int64s
from loadmaster.batches.cut import CutDataset, warn_of_lost_tokens
from loadmaster.batches.epochs import BYTES_A_SAMPLE, LARGEST_SEED, USUAL_WINDOW, EpochPlan, Epochs, EpochSettings
from loadmaster.batches.options import BUDGETS, CAPACITY, MAX_SAMPLES, MULTIPLE, OVERSIZE, Oversize
from loadmaster.batches.packing import Packing, Rules, cut_length, pack_checked
from loadmaster.batches.sampler_state import digest, read_state, write_state
from loadmaster.batches.samples import Numbers
from loadmaster.batches.stored_packing import checked_packing
from loadmaster.errors import InputError, warn
from loadmaster.files import arrays
from loadmaster.options import checked
from loadmaster.record import Record
from loadmaster.results.wording import counted
from loadmaster.units import parse_count, shown

_WITH_ACCELERATE = (
    'give rank="all" for a loader that goes through accelerator.prepare, '
    "or rank=accelerator.process_index for one that does not"
)


class StepTotals(Record, frozen=True):
    """What one optimizer step holds, over all ranks and all of its batches."""

    loss_tokens: int
    samples: int


class PackedBatchSampler:
    """Yields each batch as a list of sample indices: packed into rows, and balanced against the other ranks.

    Every rank works out the same plan from the same arguments. All ranks have the same number of batches, in every
    epoch, and each sample is in one of them.

    Args:
        lengths: The tokens of each sample of the dataset.
        seq_len: The tokens in a row.
        num_replicas: The data-parallel ranks. By default, the world size of `torch.distributed`, or 1.
        rank: This one, by default from `torch.distributed`. "all" yields every rank's batches in turn, for a
            loader that shards them itself, as Accelerate's does. Under Accelerate there is no default.
        shuffle: Whether rows are mixed and shuffled anew for each `set_epoch`.
        seed: The same on all ranks.
        drop_last: Whether to leave out the rows that do not make a whole step, rather than split rows until they do.
        rows_per_batch: The rows in one batch, which lists them one after the other.
        batches_per_step: The batches over which a rank accumulates gradients.
        cost_model: What is balanced, if not tokens: a model, a `CostModel`, or a function of a sample's tokens.
        costs: Or that, as a number for each sample.
        window: The rounds among which rows of like cost are put together. With 1, every round is a random draw.
        loss_tokens: For `totals`: the labels of each sample that count, if not all of those after the first.
        packing: A packing of these lengths to start from, such as a thorough one that was made beforehand.
        max_samples, multiple, oversize, budgets, footprints: As for `pack`.
    """

    @checked()
    def __init__(
        self,
        lengths: Numbers,
        seq_len: Annotated[int, CAPACITY],
        *,
        num_replicas: int | None = None,
        rank: int | Literal["all"] | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        rows_per_batch: int = 1,
        batches_per_step: int = 1,
        cost_model: Any = None,
        costs: Numbers | None = None,
        window: int = USUAL_WINDOW,
        loss_tokens: Numbers | None = None,
        packing: Packing | None = None,
        max_samples: Annotated[int | None, MAX_SAMPLES] = None,
        multiple: Annotated[int, MULTIPLE] = 1,
        oversize: Annotated[Oversize, OVERSIZE] = "error",
        budgets: Annotated[Mapping[str, float] | None, BUDGETS] = None,
        footprints: Mapping[str, Numbers] | None = None,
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
        self._rules = Rules(seq_len, multiple, max_samples, oversize, tuple((budgets or {}).items()))
        lengths = checks.checked_lengths(lengths, BYTES_A_SAMPLE)
        limited = checks.checked_budgets(self._rules.budgets, footprints, len(lengths))
        if packing is None:
            packing = pack_checked(lengths, self._rules, limited, "default")
        else:
            packing = checked_packing(packing, lengths, self._rules, limited)
        self._epochs = Epochs(lengths, packing, limited, settings, cost_model=cost_model, costs=costs)
        self._loss_tokens = None if loss_tokens is None else _checked_loss_tokens(loss_tokens, lengths, packing)
        _warn_of_losses(self._epochs)

        self._awaits_cut = cut_length(packing) is not None
        self._epoch = 0
        self._plan: EpochPlan | None = None
        self._step_totals: Int64s | None = None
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
        if self._plan is None or self._plan.epoch != self._epoch:
            self._plan, self._step_totals = self._epochs.plan(self._epoch), None
        return self._plan

    @property
    def sampler(self) -> "PackedBatchSampler":
        """Itself. On several ranks, Accelerate looks for `set_epoch` only on a batch sampler's `sampler`."""
        return self

    def set_epoch(self, epoch: int) -> None:
        """Chooses the next pass's rows and their order. A position that was loaded for the same epoch is kept."""
        epoch = parse_count(epoch, "epoch", least=0, most=LARGEST_SEED)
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
                f"oversize={self._rules.oversize!r} shortens {counted(self.packing.oversized, 'sample')}, which "
                "indices alone cannot do: load from sampler.cut(dataset) in place of the dataset"
            )
        # Accelerate wraps a sampler without telling it, so only the caller shows that the batches are dealt out again.
        caller = sys._getframe(1).f_locals.get("self") if self._rank != "all" and self._ranks > 1 else None
        if arrays.is_instance(caller, "accelerate.data_loader", "BatchSamplerShard"):
            raise InputError(
                f"accelerator.prepare would deal out the batches of rank {self._rank} again: {_WITH_ACCELERATE}"
            )
        self._handed_out = self._resume_at
        return _Pass(self)

    def _batches(self) -> Iterator[list[int]]:
        start = self._resume_at
        self._resume_at = start if self._resume_twice else 0
        self._epoch_is_fresh = self._resume_twice = False
        batches = self.plan.batches
        own = range(len(batches)) if self._rank == "all" else range(self._rank, len(batches), self._ranks)
        for self._handed_out, batch in enumerate(own[start:], start + 1):
            yield batches[batch]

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
        plan = self.plan
        if self._step_totals is None:
            starts = plan.offsets[:: self._ranks * plan.settings.batches_per_step]
            labels = self._epochs.tokens - 1 if self._loss_tokens is None else self._loss_tokens
            loss_tokens = np.add.reduceat(labels[plan.order], starts[:-1], dtype=np.int64)
            self._step_totals = np.column_stack([loss_tokens, np.diff(starts)])
        return StepTotals(*self._step_totals[step].tolist())

    def cut(self, dataset: Any) -> CutDataset:
        """The view of `dataset` to load from when long samples are truncated or split."""
        view, self._awaits_cut = CutDataset(dataset, self.packing), False
        return view

    def state_dict(self) -> dict[str, Any]:
        """The epoch and the batches handed out in it, as a few plain values that are the same on every rank."""
        return write_state(self._epoch, self._handed_out, self._identity)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next pass yield just the batches that were left. Refuses a state saved for another plan."""
        epoch, position = read_state(state, self._identity, len(self))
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
        settings, samples = msgspec.structs.asdict(self._epochs.settings), self._epochs.samples
        return {
            "num_replicas": settings.pop("ranks"),
            "all_ranks": self._rank == "all",
            "seq_len": self._rules.capacity,
            "multiple": self._rules.multiple,
            "max_samples": self._rules.max_samples,
            "oversize": self._rules.oversize,
            **settings,
            "lengths": digest(self._epochs.tokens),
            "budgets": digest(*samples.budgets),
            "costs": digest(samples.costs),
            "packing": digest(samples.row_of),
        }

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


def _place(num_replicas: object, rank: object) -> tuple[int, int | Literal["all"]]:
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
    ranks = parse_count(1 if num_replicas is None else num_replicas, "num_replicas", most=limits.RANKS)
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
    packing = epochs.packing
    warn_of_lost_tokens(packing)
    kept = len(packing.bin_of) - (packing.oversized if packing.oversize == "drop" else 0)
    if epochs.rows > kept:
        warn(
            f"whole steps take {epochs.rows:,} rows and the dataset gives only {counted(kept, 'sample')}, so each "
            f"epoch has {counted(epochs.rows - kept, 'repeat')}: see sampler.plan.repeated, or pass drop_last=True"
        )
    if packing.num_bins and not epochs.steps:
        warn(
            f"the {counted(packing.num_bins, 'row')} cannot fill one step, so with drop_last the sampler yields nothing"
        )
