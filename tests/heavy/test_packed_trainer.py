"""The sampler under Accelerate and in `transformers.Trainer`."""

import re
from pathlib import Path

import numpy as np
import pytest

import loadmaster as lm

accelerate = pytest.importorskip("accelerate")
datasets = pytest.importorskip("datasets")
torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

SEQ_LEN = 32
LENGTHS = np.random.default_rng(0).integers(4, 24, 72).tolist()
RATE = 0.1


class PackedTrainer(lm.PackedTrainerMixin, transformers.Trainer):
    """Writes down the samples of each batch that it trains on."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.seen = []

    def training_step(self, model, inputs, *args, **kwargs):
        self.seen.append(inputs["input_ids"][inputs["position_ids"] == 0].tolist())
        return super().training_step(model, inputs, *args, **kwargs)


def make_samples(lengths=LENGTHS):
    """Each starts with its own index, and has a prompt that is masked."""
    random = np.random.default_rng(1)
    return [
        {
            "input_ids": [index, *random.integers(0, 80, length - 1).tolist()],
            "completion_mask": (np.arange(length) >= random.integers(1, length)).astype(int).tolist(),
            "offsets": [0, 1],
        }
        for index, length in enumerate(lengths)
    ]


def make_model():
    torch.manual_seed(0)
    shape = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=80, initializer_range=0.2, **shape))


def make_arguments(folder, **changes):
    # Plain SGD without clipping, under which a loss scaled wrongly gives other weights.
    arguments = {
        "optim": "sgd",
        "learning_rate": RATE,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0,
        "num_train_epochs": 3,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "save_steps": 1,
        "data_seed": 5,
        "use_cpu": True,
        "disable_tqdm": True,
    }
    return transformers.TrainingArguments(str(folder), **arguments | changes)


def make_trainer(folder, arguments=(), **options):
    options = {"train_dataset": datasets.Dataset.from_list(make_samples()), "seq_len": SEQ_LEN} | options
    return PackedTrainer(make_model(), make_arguments(folder, **dict(arguments)), **options)


def weights(model):
    return torch.cat([each.detach().flatten() for each in model.parameters()]).tolist()


def planned(replicas, rank):
    sampler = lm.PackedBatchSampler(
        LENGTHS, SEQ_LEN, num_replicas=replicas, rank=rank, seed=5, rows_per_batch=2, batches_per_step=2
    )
    return [sampler.set_epoch(epoch) or list(sampler) for epoch in range(3)]


def mean_loss(model, samples):
    losses = []
    for sample in samples:
        tokens = torch.tensor(sample["input_ids"])
        each = torch.nn.functional.cross_entropy(model(tokens[None]).logits[0, :-1], tokens[1:], reduction="none")
        losses.append(each[torch.tensor(sample["completion_mask"][1:]) == 1])
    return torch.cat(losses).mean()


def trained_without_packing(ranks):
    """The weights after plain steps on the samples that `ranks` saw, two batches from each at a time."""
    model, samples = make_model(), make_samples()
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    for start in range(0, len(ranks[0]), 2):
        step = [samples[index] for seen in ranks for batch in seen[start : start + 2] for index in batch]
        mean_loss(model, step).backward()
        optimizer.step()
        optimizer.zero_grad()
    return weights(model)


def whole_and_resumed_runs(folder):
    """On each rank: a whole run, and runs resumed inside the first epoch, at its end and inside the second."""
    whole = make_trainer(Path(folder, "whole"), {"dataloader_num_workers": 1})
    whole.train()
    whole.accelerator.wait_for_everyone()
    runs, per_epoch = {0: (whole.seen, weights(whole.model))}, whole.state.global_step // 3
    for step in (1, per_epoch, per_epoch + 2):
        resumed = make_trainer(Path(folder, "resumed"), {"save_strategy": "no"})
        resumed.train(resume_from_checkpoint=f"{folder}/whole/checkpoint-{step}")
        runs[step] = (resumed.seen, weights(resumed.model))
    return list(runs.items())


@pytest.mark.parametrize("replicas", [1, 2])
def test_trainer_follows_the_plan_scales_the_loss_and_resumes(replicas, two_ranks, tmp_path):
    ranks = two_ranks.call(whole_and_resumed_runs, tmp_path) if replicas == 2 else [whole_and_resumed_runs(tmp_path)]
    ranks = [dict(runs) for runs in ranks]
    for rank, runs in enumerate(ranks):
        epochs = planned(replicas, rank)
        assert epochs[0] != epochs[1]
        assert len(epochs[0]) > 4
        for step, (seen, final) in runs.items():
            assert seen == [batch for epoch in epochs for batch in epoch][2 * step :]
            assert final == ranks[0][0][1]
    assert ranks[0][0][1] == pytest.approx(trained_without_packing([runs[0][0] for runs in ranks]), abs=1e-4)


def prepared_epochs():
    """On each rank: what Accelerate makes of the all-ranks order, and of one rank's."""
    accelerator = accelerate.Accelerator(cpu=True)

    def refusal(rank):
        with pytest.raises(lm.InputError) as error:
            list(prepared(rank))
        return str(error.value)

    def prepared(rank):
        sampler = lm.PackedBatchSampler(LENGTHS, SEQ_LEN, rank=rank, seed=5, rows_per_batch=2, batches_per_step=2)
        return accelerator.prepare(torch.utils.data.DataLoader(range(72), batch_sampler=sampler, collate_fn=list))

    loader, fresh = prepared("all"), prepared("all")
    fresh.set_epoch(2)
    return {
        "length": len(loader),
        "epochs": [list(loader) for _ in range(3)],
        "resumed": list(accelerator.skip_first_batches(fresh, 3)),
        "refusals": [refusal(None), refusal(accelerator.process_index)],
        "unprepared": list(
            lm.PackedBatchSampler(
                LENGTHS, SEQ_LEN, rank=accelerator.process_index, seed=5, rows_per_batch=2, batches_per_step=2
            )
        ),
    }


def test_accelerate_deals_the_all_ranks_order_back_to_the_ranks(two_ranks):
    ranks = two_ranks.call(prepared_epochs)
    for rank, found in enumerate(ranks):
        epochs = planned(2, rank)
        assert (found["length"], found["epochs"], found["resumed"]) == (len(epochs[0]), epochs, epochs[2][3:])
        assert found["unprepared"] == epochs[0]
        assert all(re.search('rank="all" .* rank=accelerator.process_index', each) for each in found["refusals"])
    assert sorted(index for found in ranks for batch in found["epochs"][0] for index in batch) == list(range(72))


@pytest.mark.parametrize("restore", [False, True])
def test_a_checkpoint_from_another_plan_is_refused(restore, tmp_path):
    arguments = {"max_steps": 3, "restore_callback_states_from_checkpoint": restore}
    make_trainer(tmp_path, arguments | {"max_steps": 1}).train()
    make_trainer(tmp_path, arguments | {"max_steps": 2}).train(resume_from_checkpoint=True)
    with pytest.raises(lm.InputError, match="cannot resume at the same batch"):
        make_trainer(tmp_path, arguments, seq_len=40).train(resume_from_checkpoint=True)
    afresh = make_trainer(tmp_path, arguments | {"ignore_data_skip": True}, seq_len=40)
    assert afresh.train(resume_from_checkpoint=True).global_step == 3


def test_a_checkpoint_trained_without_packing_is_refused(tmp_path):
    plain = {"train_dataset": make_samples(), "data_collator": transformers.DataCollatorWithFlattening()}
    transformers.Trainer(make_model(), make_arguments(tmp_path, max_steps=1), **plain).train()
    with pytest.raises(lm.InputError, match="not trained on packed batches"):
        make_trainer(tmp_path).train(resume_from_checkpoint=True)


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda samples: samples, id="list"),
        pytest.param(lambda samples: datasets.Dataset.from_list(samples).shuffle(seed=0), id="shuffled"),
        pytest.param(lambda samples: datasets.Dataset.from_list(samples).with_format("torch"), id="tensors"),
    ],
)
def test_long_samples_are_split_and_masks_survive_column_removal(make, tmp_path):
    samples = make_samples([100, 5, 33, 32, 20, 7])
    options = {"oversize": "split", "multiple": 4}
    batches = list(make_trainer(tmp_path, train_dataset=make(samples), sampler_options=options).get_train_dataloader())
    assert all(batch["labels"].numel() <= 2 * SEQ_LEN and not (batch["cu_seq_lens_q"] % 4).any() for batch in batches)
    labels = torch.cat([batch["labels"][0] for batch in batches])
    assert sorted(labels[labels != -100].tolist()) == sorted(
        token
        for sample in samples
        for place, token in enumerate(sample["input_ids"])
        if sample["completion_mask"][place] and place % SEQ_LEN
    )


@pytest.mark.parametrize("make", [list, datasets.Dataset.from_list])
def test_padded_samples_give_the_batches_of_plain_ones(make, tmp_path):
    def padded(sample):
        lists = sample | {"attention_mask": [1] * len(sample["input_ids"])}
        return {name: [0] * (64 - len(lists[name])) + lists[name] for name in lists.keys() - {"offsets"}}

    samples = make_samples([50, 5, 33, 32, 20, 7])
    plain, stripped = (
        list(
            make_trainer(
                tmp_path, train_dataset=make(each), sampler_options={"oversize": "split"}
            ).get_train_dataloader()
        )
        for each in (samples, list(map(padded, samples)))
    )
    torch.testing.assert_close(stripped, plain)


@pytest.mark.parametrize("collator", [lm.PackedCollator(), transformers.default_data_collator])
def test_a_plain_trainer_keeps_the_boundaries_and_masks_of_stored_rows(collator, tmp_path):
    samples = [sample | {"attention_mask": [1] * len(sample["input_ids"])} for sample in make_samples()[:8]]
    rows = lm.pack_dataset(datasets.Dataset.from_list(samples).remove_columns("offsets"), 256)
    trainer = transformers.Trainer(make_model(), make_arguments(tmp_path), collator, eval_dataset=rows)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(mean_loss(trainer.model, samples).item(), abs=1e-5)


def test_evaluation_keeps_the_masks(tmp_path):
    samples = make_samples()[:8]
    trainer = make_trainer(tmp_path, eval_dataset=datasets.Dataset.from_list(samples))
    assert trainer.evaluate()["eval_loss"] == pytest.approx(mean_loss(trainer.model, samples).item(), abs=1e-5)


def test_a_collator_and_lengths_of_ones_own(tmp_path):
    collator = lm.PackedCollator(seq_len=SEQ_LEN, rows=2, keep=["weight"])
    samples = [sample | {"weight": 2.0} for sample in make_samples()]
    trainer = PackedTrainer(
        make_model(), make_arguments(tmp_path), collator, samples, seq_len=SEQ_LEN, lengths=torch.tensor(LENGTHS)
    )
    assert {batch["weight"].shape for batch in trainer.get_train_dataloader()} == {(1, 2 * SEQ_LEN)}


def test_a_model_that_cannot_scale_its_loss_is_warned_of(tmp_path):
    trainer = make_trainer(tmp_path)
    trainer.model_accepts_loss_kwargs = False
    with pytest.warns(lm.LoadmasterWarning, match="does not take num_items_in_batch"):
        trainer.get_train_dataloader()


def test_lost_tokens_are_counted(tmp_path):
    trainer = make_trainer(tmp_path, train_dataset=make_samples([40] * 4), sampler_options={"oversize": "truncate"})
    with pytest.warns(lm.LoadmasterWarning, match="lost 32 of 160 tokens"):
        trainer.get_train_dataloader()


@pytest.mark.parametrize(
    ("owner", "name", "value", "message"),
    [
        (transformers.TrainingArguments, "n_gpu", 2, "DataParallel cannot divide"),
        (transformers.Trainer, "get_cp_size", lambda _: 2, "context or sequence parallelism"),
        (transformers.Trainer, "get_total_train_batch_size", lambda *_: 8, "Trainer counts 2 data-parallel ranks"),
    ],
)
def test_layouts_that_would_break_up_or_lose_batches_are_refused(owner, name, value, message, tmp_path, monkeypatch):
    trainer = make_trainer(tmp_path)
    monkeypatch.setattr(owner, name, value)
    with pytest.raises(lm.InputError, match=message):
        trainer.get_train_dataloader()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seq_len": 0}, "seq_len must be"),
        ({"lengths": [3, 4]}, "lengths must have one entry for each of the 72 samples, not 2"),
        ({"sampler_options": "split"}, "sampler_options must be a mapping"),
        ({"sampler_options": {"seed": 1}}, "cannot hold 'seed', which is set by data_seed"),
        ({"sampler_options": {"oversized": "drop"}}, "did you mean 'oversize'?"),
        ({"train_dataset": None}, "train_dataset must have a length"),
        ({"train_dataset": [{"text": "a"}]}, "train_dataset[0] has no list of input_ids"),
        ({"arguments": {"accelerator_config": {"dispatch_batches": True}}}, "a packed batch cannot be divided"),
    ],
)
def test_bad_input(options, message, tmp_path):
    with pytest.raises(lm.InputError, match=re.escape(message)):
        make_trainer(tmp_path, **options).get_train_dataloader()
