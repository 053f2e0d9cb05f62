"""Balancing beside verl and plain LPT, in one run."""

import heapq

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from verl.utils import seqlen_balancing as verl

import loadmaster as lm

CAPS = {"azure_conv_2023": 16_384, "mooncake_conversation": 131_072}


def cost_of(lengths):
    """verl's own estimate, for a model of 7B."""
    return 24576 * lengths + lengths**2


def plain_lpt(costs, ranks):
    heap = [(0, rank, []) for rank in range(ranks)]
    for sample in sorted(range(len(costs)), key=costs.__getitem__, reverse=True):
        load, rank, samples = heap[0]
        samples.append(sample)
        heapq.heapreplace(heap, (load + costs[sample], rank, samples))
    return [samples for _, _, samples in heap]


def excess(costs, partitions):
    """Of the largest load over the mean, or over the largest cost."""
    assert sorted(sample for samples in partitions for sample in samples) == list(range(len(costs)))
    return max(costs[samples].sum() for samples in partitions) / max(costs.sum() / len(partitions), costs.max()) - 1


@pytest.mark.parametrize(
    ("ranks", "counts", "balancer"),
    [
        *[(64, "free", balancer) for balancer in ("loadmaster", "verl", "lpt")],
        *[(1024, "free", balancer) for balancer in ("loadmaster", "lpt")],  # verl would take gigabytes.
        *[(ranks, "equal", balancer) for ranks in (64, 1024) for balancer in ("loadmaster", "verl")],
    ],
)
def test_balance(benchmark, case, draw, note, ranks, counts, balancer):
    case(f"`balance`: {ranks:,} ranks, {counts} counts", "LPT on heapq" if balancer == "lpt" else balancer)
    costs = cost_of(draw("mooncake_conversation", 64 * ranks))
    as_list, equal = costs.tolist(), counts == "equal"
    balancers = {
        "loadmaster": lambda: lm.balance(costs, ranks, equal_counts=equal).indices,
        "verl": lambda: verl.get_seqlen_balanced_partitions(as_list, ranks, equal),
        "lpt": lambda: plain_lpt(as_list, ranks),
    }
    note(f"{1e6 * excess(costs, benchmark(balancers[balancer])):,.1f} ppm over the bound")


@pytest.mark.parametrize("name", CAPS)
def test_a_capped_step_for_64_ranks(benchmark, case, titles, draw, note, name):
    case(f"`BatchPlanner`: a step of {titles[name]} for 64 ranks")
    drawn, reference, room = draw(name, 8192), [[]], CAPS[name]
    for sample, length in enumerate(drawn):
        if length > room:
            if len(reference) == 64:
                break
            reference.append([])
            room = CAPS[name]
        reference[-1].append(sample)
        room -= length
    lengths, costs = drawn[:sample], cost_of(drawn[:sample])
    plan = benchmark(lm.BatchPlanner(64, CAPS[name]).plan, lengths, reference=reference, costs=costs)
    assert np.bincount(plan.rank_of, lengths).max() <= CAPS[name]
    note(f"{excess(costs, plan.bins):.3%} over the bound, from {excess(costs, reference):.1%}")


@pytest.mark.parametrize("splitter", ["loadmaster", "verl"])
@pytest.mark.parametrize("name", CAPS)
def test_micro_batches(benchmark, case, titles, draw, note, name, splitter):
    case(f"`micro_batches`: 512 of {titles[name]}", splitter)
    lengths = draw(name, 512)
    if splitter == "loadmaster":
        batches = benchmark(lambda: lm.micro_batches(lengths, CAPS[name], costs=cost_of(lengths)).indices)
    else:
        tokens = torch.nested.nested_tensor([torch.ones(n, dtype=torch.int8) for n in lengths], layout=torch.jagged)
        _, batches = benchmark(verl.rearrange_micro_batches, TensorDict({"input_ids": tokens}, [512]), CAPS[name])
    assert max(lengths[batch].sum() for batch in batches) <= CAPS[name]
    note(f"{len(batches)} micro-batches, {excess(cost_of(lengths), batches):.2%} over the bound")


@pytest.mark.parametrize(
    ("name", "samples", "seq_len", "ranks"),
    [
        ("wikipedia_bert_512", 10**7, 512, 8),
        ("azure_conv_2023", 10**6, 16_384, 64),
        ("mooncake_conversation", 200_000, 131_072, 64),
    ],
)
def test_an_epoch(benchmark, case, titles, draw, note, name, samples, seq_len, ranks):
    case(f"A sampler's epoch: {samples:,} of {titles[name]}, {ranks} ranks")
    lengths = draw(name, samples)
    options = {"num_replicas": ranks, "rank": 0, "costs": cost_of(lengths)}
    plan = benchmark.pedantic(lambda: lm.PackedBatchSampler(lengths, seq_len, **options).plan, rounds=2)
    assert plan.imbalance <= plan.baseline_imbalance
    note(f"{plan.efficiency:.2%} full, imbalance {plan.imbalance:.2%}, from {plan.baseline_imbalance:.2%}")


@pytest.mark.parametrize("runner", ["loadmaster", "a NumPy shuffle"])
def test_first_batch(benchmark, case, draw, runner):
    case("The first batch of ten million", runner)
    lengths = draw("wikipedia_bert_512", 10**7)
    if runner == "loadmaster":
        batch = benchmark(lambda: next(iter(lm.PackedBatchSampler(lengths, 512, num_replicas=8, rank=0))))
        assert 0 < lengths[batch].sum() <= 512
    else:
        benchmark.pedantic(lambda: lengths[np.random.default_rng(0).permutation(len(lengths))], rounds=2)


@pytest.mark.parametrize("runner", ["loadmaster", "transformers"])
def test_collating(benchmark, case, draw, runner):
    from transformers import DataCollatorWithFlattening

    case("`PackedCollator`: 32 lists", runner)
    samples = [{"input_ids": list(range(1000, 1000 + length))} for length in draw("wikipedia_bert_512", 32)]
    peer = DataCollatorWithFlattening(return_tensors="np", return_flash_attn_kwargs=True, return_seq_idx=True)
    batch = benchmark(lm.PackedCollator(return_tensors="np") if runner == "loadmaster" else peer, samples)
    assert all(np.array_equal(batch[key], values) for key, values in peer(samples).items())
