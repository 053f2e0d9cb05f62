"""The scheduler of context groups, inside Megatron's own classes."""

import itertools
from types import SimpleNamespace

import engines
import manual
import numpy as np
import torch

import loadmaster as lm

SEQ_LEN = 4096
LENGTHS = np.random.default_rng(0).lognormal(7.3, 1.1, 120).clip(1, 8 * SEQ_LEN).astype(int).tolist()
PAIRS = [(1000 - at, length) for at, length in enumerate(LENGTHS)]


def step_time(batches):
    """Of the lengths of each micro-batch and rank, beside the size of that rank's group."""
    return sum(
        max(sum(n * (24_576 + n + 1024 * (size - 1)) for n in lengths) / size for lengths, size in batch)
        for batch in batches
    )


def in_megatron(setup, cases):
    """What each rank would train on, as Megatron's own code packs it, with our scheduler and with its own."""
    engines.prepare_for_megatron()
    from megatron.core.datasets import data_schedule, data_schedule_utils

    exec(setup, {})
    ours = data_schedule.scheduler_map[data_schedule.PackingSchedulerEnum.DEFAULT_DYNAMIC_CP]
    samples = {
        number: {"tokens": torch.zeros(n), "original_seq_len": torch.tensor([n]), "padded_seq_len": torch.tensor([n])}
        for number, n in PAIRS
    }

    def packed(kind, ranks, multiple, options):
        groups = kind(SEQ_LEN, 2, ranks // 2, multiple, **options).get_groups_and_subsamples(PAIRS)
        assert {number for batch in groups for rank in batch for number in rank} == samples.keys()
        by_rank = [
            data_schedule_utils.build_packed_microbatches(samples, groups, at, "cpu", True) for at in range(ranks)
        ]
        return [
            [(rank["cu_seqlens_padded"].diff().tolist(), int(rank["local_cp_size"])) for rank in batch]
            for batch in zip(*by_rank, strict=True)
        ]

    return [[packed(kind, *case) for kind in (ours, data_schedule.DefaultDynamicCPScheduler)] for case in cases]


def test_the_scheduler_of_the_manual_keeps_megatron_s_rules_and_is_faster(offline):
    cases = [(16, None, {}), (16, 4, {"min_cp_size": 2}), (24, None, {}), (16, None, {"pad_sequences": True})]
    (setup,) = manual.left_to(__file__, "docs/experts.md")
    results = offline("megatron-0.21", in_megatron, setup, cases)
    for (ranks, multiple, options), (ours, theirs) in zip(cases, results, strict=True):
        assert len(ours) % (multiple or 1) == 0
        for batch in ours:
            for rank, (lengths, size) in enumerate(batch):
                assert (ranks % size, size >= options.get("min_cp_size", 1)) == (0, True)
                assert batch[rank] == batch[rank - rank % size]
                padding = 2 * size if options.get("pad_sequences") else 1
                assert sum(n + -n % padding for n in lengths) <= size * SEQ_LEN
        assert step_time(ours) < step_time(theirs)


def in_the_earlier_megatron():
    engines.prepare_for_megatron()
    from megatron.core.pipeline_parallel.hybrid_cp_schedule import BalancedCPScheduler

    class Scheduler(lm.ContextGroupsMixin, BalancedCPScheduler):
        pass

    group = SimpleNamespace(size=lambda: 16)
    return [kind(SEQ_LEN, group).get_groups_and_subsamples(PAIRS, None) for kind in (Scheduler, BalancedCPScheduler)]


def test_the_earlier_scheduler_gets_lengths_and_ids_in_its_own_shape(offline):
    for lengths, ids in offline("megatron-0.16", in_the_earlier_megatron):
        assert {len(batch) for batch in ids} == {16}
        assert lengths == [[[dict(PAIRS)[number] for number in rank] for rank in batch] for batch in ids]
        assert set(itertools.chain.from_iterable(itertools.chain(*ids))) == dict(PAIRS).keys()
