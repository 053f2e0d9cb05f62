"""examples/train_packed.py on two ranks: against plain training, and killed and resumed."""

import importlib.util
import json
import os
import signal
from pathlib import Path

import manual
import pytest

import loadmaster as lm

torch = pytest.importorskip("torch")
pytest.importorskip("torchdata")
pytest.importorskip("transformers")

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_packed.py"


def load_example():
    spec = importlib.util.spec_from_file_location("train_packed", EXAMPLE)
    spec.loader.exec_module(example := importlib.util.module_from_spec(spec))
    return example


def planned_steps():
    """For each step of each epoch: the epoch, the step, and the batches of each rank as lists of samples."""
    example = load_example()
    dataset, per_step = example.make_dataset(), example.BATCHES_PER_STEP
    lengths = [len(sample["input_ids"]) for sample in dataset]
    for epoch in range(example.EPOCHS):
        ranks = []
        for rank in range(2):
            sampler = lm.PackedBatchSampler(
                lengths, example.SEQ_LEN, num_replicas=2, rank=rank, batches_per_step=per_step
            )
            sampler.set_epoch(epoch)
            ranks.append([[dataset[index]["input_ids"].tolist() for index in batch] for batch in sampler])
        for step in range(len(sampler) // per_step):
            yield epoch, step, [batches[step * per_step : (step + 1) * per_step] for batches in ranks]


def train_until_killed(folder, steps):
    """On each rank: writes down the batches that reach the model, and is killed inside the step after `steps`."""
    example, dist = load_example(), torch.distributed
    model = example.make_model()
    seen = []

    def watch(module, args, kwargs):
        if not module.training:  # The collator is testing the model.
            return
        if len(seen) > steps * example.BATCHES_PER_STEP:
            Path(folder, f"seen-{dist.get_rank()}.json").write_text(json.dumps(seen[:-1]))
            dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)
        seen.append(kwargs["input_ids"][0].tolist())

    model.register_forward_pre_hook(watch, with_kwargs=True)
    example.make_model = lambda: model
    list(example.train(Path(folder, "run.pt"), workers=2))


def run_example(two_ranks, folder):
    """The manual's command. The ranks are started here, since torchrun would open a port to other machines."""
    (command,) = manual.left_to(__file__, "docs/batches/dataloader.md")
    script, flag, checkpoint = command.removeprefix("torchrun --nproc-per-node 2 ").split()
    options = [manual.ROOT / script, flag, folder / checkpoint, "--init-method"]
    printed, _ = two_ranks.launch(lambda rank, init_method: [*options, init_method])
    return printed.splitlines(), torch.load(folder / "run.pt")["model"]


@pytest.fixture(scope="module")
def whole_run(two_ranks, tmp_path_factory):
    return run_example(two_ranks, tmp_path_factory.mktemp("whole"))


def test_two_ranks_with_packing_learn_what_one_learns_without(whole_run):
    example = load_example()
    model = example.make_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    expected = []
    for _, _, ranks in planned_steps():
        samples = [torch.tensor(sample) for batches in ranks for batch in batches for sample in batch]
        logits = torch.cat([model(sample[None]).logits[0, :-1] for sample in samples])
        loss = torch.nn.functional.cross_entropy(logits, torch.cat([sample[1:] for sample in samples]))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        expected.append(loss.item())
    losses = [float(line.split()[-1]) for line in whole_run[0]]
    assert losses == pytest.approx(expected, abs=2e-4)
    assert losses[-1] < losses[0] - 1


def test_a_run_that_is_killed_twice_sees_exactly_the_remaining_batches(two_ranks, whole_run, tmp_path):
    planned = list(planned_steps())
    per_epoch = len(planned) // 2
    assert per_epoch > 3
    # The first kill leaves a checkpoint in mid-epoch, and the second leaves one at the epoch's very end.
    for start, stop in ((0, 2), (2, per_epoch)):
        two_ranks.call(train_until_killed, tmp_path, stop - start, status=-signal.SIGKILL)
        for rank in range(2):
            batches = [batch for _, _, ranks in planned[start:stop] for batch in ranks[rank]]
            expected = [[token for sample in batch for token in sample] for batch in batches]
            assert json.loads((tmp_path / f"seen-{rank}.json").read_text()) == expected
    printed, weights = run_example(two_ranks, tmp_path)
    assert printed == whole_run[0][per_epoch:]
    torch.testing.assert_close(weights, whole_run[1], rtol=0, atol=0)
