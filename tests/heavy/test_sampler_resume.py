"""The sampler in torch's and torchdata's loaders: what it takes as lengths, and where it resumes."""

import io
import itertools

import numpy as np
import pytest

import loadmaster as lm

datasets = pytest.importorskip("datasets")
torch = pytest.importorskip("torch")
stateful = pytest.importorskip("torchdata.stateful_dataloader")

pytestmark = pytest.mark.filterwarnings(
    "ignore:'set_vital' is deprecated",  # torchdata calls it.
    "ignore:This DataLoader will create",  # More workers than cores.
    "ignore:This process .* is multi-threaded",
)

LENGTHS = np.random.default_rng(0).integers(1, 30, 90).tolist()
WORKERS = pytest.mark.parametrize(
    "workers", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}], ids=["0", "2", "persistent"]
)


def make_sampler(lengths=LENGTHS, rank=1):
    return lm.PackedBatchSampler(lengths, 64, num_replicas=2, rank=rank)


def planned(epoch):
    sampler = make_sampler()
    sampler.set_epoch(epoch)
    return list(sampler)


def make_loader(workers, state=None, **options):
    sampler = make_sampler(**options)
    loader = stateful.StatefulDataLoader(range(len(LENGTHS)), batch_sampler=sampler, collate_fn=list, **workers)
    if state:
        loader.load_state_dict(torch.load(io.BytesIO(state)))
    return loader


def run(loader, epoch, batches=None):
    """So many batches, or with None the whole loop, to the end that the loader takes note of."""
    if epoch is not None:
        loader.batch_sampler.set_epoch(epoch)
    return list(itertools.islice(loader, batches))


def saved(loader):
    torch.save(loader.state_dict(), file := io.BytesIO())
    return file.getvalue()


@WORKERS
def test_each_resume_gives_the_batches_that_were_left(workers):
    state, seen = None, []
    for batches in (3, 0, 2, None):
        loader = make_loader(workers, state)
        seen += run(loader, 4, batches)
        state = saved(loader)
    assert seen == planned(4)
    assert run(loader, 5) == planned(5) != planned(4)


@WORKERS
def test_the_state_brings_its_epoch_and_serves_any_rank(workers):
    loader = make_loader(workers, rank=0)
    run(loader, 4, 3)
    resumed = make_loader(workers, saved(loader))
    assert run(resumed, None) == planned(4)[3:]
    assert run(resumed, None) == planned(4)


@WORKERS
@pytest.mark.parametrize("batches", [len(make_sampler()), None], ids=["at the last batch", "after the loop"])
@pytest.mark.parametrize("first_epoch", [4, 5])
def test_at_an_epochs_end_nothing_is_repeated_or_skipped(workers, batches, first_epoch):
    loader = make_loader(workers)
    run(loader, 4, batches)
    if first_epoch == 4:  # Stopped again with nothing trained.
        loader = make_loader(workers, saved(loader))
        assert run(loader, 4) == []
    resumed = make_loader(workers, saved(loader))
    assert [batch for epoch in range(first_epoch, 7) for batch in run(resumed, epoch)] == planned(5) + planned(6)


@WORKERS
@pytest.mark.parametrize(
    ("batches", "empty"), [(len(make_sampler()), 2), (None, 1)], ids=["at the last batch", "after the loop"]
)
def test_a_loop_that_stays_in_one_epoch_goes_on_after_its_end(workers, batches, empty):
    loader = make_loader(workers)
    run(loader, 4, batches)
    resumed = make_loader(workers, saved(loader))
    assert [run(resumed, 4), run(resumed, None), run(resumed, None)] == [[]] * empty + [planned(4)] * (3 - empty)


@WORKERS
@pytest.mark.parametrize(
    ("batches", "left"),
    [(3, planned(0)[3:]), (len(make_sampler()), []), (None, planned(0))],
    ids=["part-way", "at the last batch", "after the loop"],
)
@pytest.mark.parametrize("resumes", [1, 2])
def test_a_loop_that_never_sets_the_epoch_loses_no_pass(workers, batches, left, resumes):
    loader = make_loader(workers)
    for _ in range(resumes):
        run(loader, None, batches)
        loader = make_loader(workers, saved(loader))
        assert run(loader, None) == left
    assert run(loader, None) == planned(0)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("batches", [3, len(make_sampler())])
def test_a_plain_loader_resumes_from_the_samplers_own_state(workers, batches):
    first, second = make_sampler(), make_sampler()
    first.set_epoch(4)
    list(itertools.islice(first, batches))
    second.load_state_dict(first.state_dict())
    loader = torch.utils.data.DataLoader(range(90), batch_sampler=second, collate_fn=list, num_workers=workers)
    assert run(loader, 4) == planned(4)[batches:]
    assert run(loader, 4) == planned(4)


def test_a_state_saved_with_other_lengths_is_refused():
    loader = make_loader({})
    run(loader, 0, 2)
    with pytest.raises(lm.InputError, match="saved with other lengths"):
        run(make_loader({}, saved(loader), lengths=LENGTHS[::-1]), 0)


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda: torch.tensor(LENGTHS), id="tensor"),
        pytest.param(lambda: torch.tensor(LENGTHS, dtype=torch.int16).repeat_interleave(2)[::2], id="strided"),
        pytest.param(lambda: torch.tensor(LENGTHS, dtype=torch.bfloat16, requires_grad=True), id="bfloat16"),
        pytest.param(lambda: datasets.Dataset.from_dict({"n": LENGTHS})["n"], id="column"),
        pytest.param(lambda: datasets.Dataset.from_dict({"n": LENGTHS}).with_format("torch")["n"], id="of tensors"),
        pytest.param(
            lambda: datasets.Dataset.from_dict({"n": LENGTHS[::-1]}).select(range(89, -1, -1))["n"], id="view"
        ),
    ],
)
def test_tensors_and_columns_serve_as_lengths(make):
    assert list(make_sampler(make())) == planned(0)
    assert lm.pack(make(), 64).bins == lm.pack(LENGTHS, 64).bins


@pytest.mark.parametrize(
    "view",
    [
        pytest.param(lambda data: data.shuffle(0), id="shuffled"),
        pytest.param(lambda data: data.filter(lambda n: n % 2, input_columns="n"), id="filtered"),
        pytest.param(lambda data: data.select(range(10, 50)), id="sliced"),
        pytest.param(lambda data: data.select([5, 5, 1]).with_format("numpy"), id="repeated"),
        pytest.param(lambda data: data.select([]), id="empty"),
        pytest.param(lambda data: datasets.concatenate_datasets([data.shuffle(0), data]), id="joined"),
    ],
)
def test_a_column_is_read_as_its_dataset_shows_it_and_not_row_by_row(view, monkeypatch):
    data = view(datasets.Dataset.from_dict({"n": LENGTHS, "images": [[1] * (n % 3 > 0) for n in LENGTHS]}))
    lengths, images = list(data["n"]), [list(row) for row in data["images"]]
    for method in ("__getitem__", "__iter__"):
        monkeypatch.delattr(datasets.Column, method)
    assert lm.pack(data["n"], 64) == lm.pack(lengths, 64)
    for cost_model in (lm.CostModel(quadratic=1, block_mask=True), lambda n, images: n + len(images)):
        plan = lm.BatchPlanner(1, 64, cost_model=cost_model).plan
        assert plan(data["n"], features={"images": data["images"]}) == plan(lengths, features={"images": images})


def test_a_transformed_or_nested_column_gives_what_the_dataset_would():
    data = datasets.Dataset.from_dict({"n": LENGTHS, "meta": [{"n": n} for n in LENGTHS]}).select(range(89, -1, -1))
    doubled = data.with_transform(lambda rows: {"n": [2 * n for n in rows["n"]]})
    assert lm.CostModel()(doubled["n"]).tolist() == [2 * n for n in LENGTHS[::-1]]
    assert lm.CostModel()(data["meta"]["n"]).tolist() == LENGTHS[::-1]
