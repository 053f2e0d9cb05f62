"""`pack_dataset` on Hugging Face datasets, and its rows in TRL."""

import pickle

import numpy as np
import pytest

import loadmaster as lm
from loadmaster.batches import packed_table

datasets = pytest.importorskip("datasets")
torch = pytest.importorskip("torch")

LENGTHS = np.random.default_rng(0).integers(1, 30, 200).tolist()


def make_dataset(lengths=LENGTHS):
    tokens = [list(range(100 * number, 100 * number + length)) for number, length in enumerate(lengths)]
    columns = {
        "input_ids": tokens,
        "completion_mask": [[token % 2 for token in sample] for sample in tokens],
        "topic": [number % 2 for number in range(len(tokens))],
    }
    features = {
        "input_ids": datasets.List(datasets.Value("int32")),
        "completion_mask": datasets.LargeList(datasets.Value("int8")),
        "topic": datasets.ClassLabel(names=["law", "maths"]),
    }
    return datasets.Dataset.from_dict(columns, features=datasets.Features(features), split="train")


@pytest.fixture
def on_disk(tmp_path):
    make_dataset().save_to_disk(tmp_path / "data", num_shards=3)
    return datasets.load_from_disk(tmp_path / "data")


def samples_of(packed):
    found = []
    for row in packed.with_format(None):
        ends = np.cumsum(row["seq_lengths"])
        for topic, start, end in zip(row["topic"], [0, *ends], ends, strict=False):
            tokens = {name: row[name][start:end] for name in ("input_ids", "completion_mask")}
            found.append({**tokens, "topic": topic})
    return in_order(found)


def in_order(samples):
    return sorted(samples, key=lambda sample: sample["input_ids"])


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize(
    "view",
    [
        pytest.param(lambda data: data, id="whole"),
        pytest.param(lambda data: data.shuffle(seed=0), id="shuffled"),
        pytest.param(lambda data: data.select(range(50, 120)), id="sliced"),
        pytest.param(lambda data: data.select([7, 3, 7, 199]), id="repeated"),
        pytest.param(lambda data: data.filter(lambda sample: sample["topic"]), id="filtered"),
        pytest.param(lambda data: datasets.concatenate_datasets([data, data.shuffle(seed=1)]), id="joined"),
    ],
)
def test_the_samples_that_a_dataset_shows_are_packed(view, stored, on_disk, monkeypatch):
    monkeypatch.setattr(packed_table, "BLOCK_BYTES", (2000, 2000))
    dataset = view(on_disk if stored else make_dataset())
    packed = lm.pack_dataset(dataset, 64)
    assert samples_of(packed) == in_order(dataset)
    assert len(packed) == lm.pack([len(tokens) for tokens in dataset["input_ids"]], 64).num_bins
    assert bool(packed.cache_files) == stored
    assert packed.split == dataset.split
    assert packed.features == {
        **dataset.features,
        "topic": datasets.List(dataset.features["topic"]),
        "labels": dataset.features["input_ids"],
        "position_ids": datasets.List(datasets.Value("int16")),
        "seq_lengths": datasets.List(datasets.Value("int32")),
    }


def test_samples_that_were_filtered_out_are_not_checked():
    dataset = datasets.Dataset.from_dict({"input_ids": [None, [1] * 9, [1, 2, 3]], "labels": [[1], [1], [4, 5, 6]]})
    packed = lm.pack_dataset(dataset.select([2, 2]), 2, oversize="split")
    assert sorted(packed["labels"]) == [[-100, -100], [-100, 5], [-100, 5]]


def test_a_cache_file_is_reused_only_for_the_same_packing(on_disk, monkeypatch):
    first = lm.pack_dataset(on_disk, 64)
    others = [lm.pack_dataset(on_disk, 65), lm.pack_dataset(on_disk.map(lambda _: {"topic": 0}), 64)]
    assert all(other.cache_files != first.cache_files for other in others)
    assert not lm.pack_dataset(on_disk, 64, keep_in_memory=True).cache_files
    monkeypatch.delattr(packed_table.PackedTable, "block")
    again = lm.pack_dataset(on_disk, 64)
    assert (again.cache_files, again._fingerprint) == (first.cache_files, first._fingerprint)
    assert pickle.loads(pickle.dumps(again)).to_dict() == first.to_dict()


@pytest.mark.parametrize("stored", [False, True])
def test_the_format_is_kept(stored, on_disk):
    dataset = on_disk if stored else make_dataset()
    assert lm.pack_dataset(dataset, 64).format["type"] is None
    row = lm.pack_dataset(dataset.with_format("torch", columns=["input_ids"]), 64)[0]
    assert {name: type(value) for name, value in row.items()} == dict.fromkeys(
        ["input_ids", "labels", "position_ids", "seq_lengths"], torch.Tensor
    )
    assert dataset.format["type"] is None


@pytest.mark.parametrize("form", [None, "numpy", "torch"])
def test_the_collator_reads_packed_rows_in_any_format(form):
    dataset = make_dataset()
    rows = lm.pack_dataset(dataset.with_format(form), 64).__getitems__([0, 1])
    samples = dataset.with_format(form).__getitems__(
        [index for row in (0, 1) for index in lm.pack(LENGTHS, 64).bins[row]]
    )
    for collator in (lm.PackedCollator(), lm.PackedCollator(keep=["topic"], seq_len=64, rows=2)):
        torch.testing.assert_close(collator(rows), collator(samples))


def test_each_split_is_packed_and_named_in_errors():
    splits = datasets.DatasetDict(train=make_dataset([3, 5]), test=make_dataset([2, 9]))
    packed = lm.pack_dataset(splits, 9)
    assert isinstance(packed, datasets.DatasetDict)
    assert {name: split["seq_lengths"][:] for name, split in packed.items()} == {"train": [[3, 5]], "test": [[9], [2]]}
    with pytest.raises(lm.InputError, match=r"^split 'test': "):
        lm.pack_dataset(splits, 8)


def test_nothing_to_pack_gives_no_rows_and_every_column(on_disk):
    empty = [make_dataset([]), on_disk.select([]), datasets.Dataset.from_dict({"input_ids": []})]
    packed = [lm.pack_dataset(dataset, 8) for dataset in empty]
    with pytest.warns(lm.LoadmasterWarning, match="lost"):
        packed.append(lm.pack_dataset(on_disk.filter(lambda each: len(each["input_ids"]) > 8), 8, oversize="drop"))
    assert [(len(each), each.column_names[-1]) for each in packed] == [(0, "seq_lengths")] * 4


@pytest.mark.parametrize("stored", [False, True])
def test_a_tokenizers_padded_tensors_give_the_rows_of_plain_samples(stored, on_disk):
    def as_tokenized(sample):
        padding = [0] * (30 - len(sample["input_ids"]))
        lists = sample | {"attention_mask": [1] * len(sample["input_ids"])}
        return {name: np.array([padding + lists[name]]) for name in lists.keys() - {"topic"}}

    dataset = on_disk if stored else make_dataset()
    padded = dataset.map(as_tokenized, remove_columns=["input_ids", "completion_mask"]).shuffle(seed=0)
    assert lm.pack_dataset(padded, 64).to_dict() == lm.pack_dataset(dataset.shuffle(seed=0), 64).to_dict()


def test_a_stream_is_refused():
    with pytest.raises(lm.InputError, match="IterableDataset"):
        lm.pack_dataset(make_dataset().to_iterable_dataset(), 64)


def test_the_rows_are_what_trl_makes_and_reads():
    trl = pytest.importorskip("trl")
    from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

    dataset = make_dataset().remove_columns(["topic", "completion_mask"])
    dataset = dataset.map(lambda sample: {"labels": [token if token % 3 else -100 for token in sample["input_ids"]]})
    ours, theirs = lm.pack_dataset(dataset, 64), trl.pack_dataset(dataset, 64)
    assert ours.remove_columns("position_ids").features == theirs.features
    assert len(ours) <= len(theirs)
    rows = ours.__getitems__([0, 5, 9])
    batch = DataCollatorForLanguageModeling(pad_token_id=0, padding_free=True)(rows)
    for name in ("input_ids", "labels", "position_ids", "seq_idx"):
        torch.testing.assert_close(lm.PackedCollator()(rows)[name], batch[name])


@pytest.mark.parametrize("prompt", [0, 2])
@pytest.mark.parametrize(
    ("trainer", "collator", "options"),
    [
        ("Trainer", "ours", {}),
        ("Trainer", "trl", {"remove_unused_columns": False}),
        ("SFTTrainer", "ours", {}),
        ("SFTTrainer", None, {}),
        ("SFTTrainer", None, {"padding_free": True, "max_length": None}),
    ],
)
def test_each_way_in_the_manual_has_the_loss_of_samples_alone(
    trainer, collator, options, prompt, tmp_path, monkeypatch
):
    trl = pytest.importorskip("trl")
    import tokenizers
    import transformers

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**sizes, num_attention_heads=2, initializer_range=0.3)
    )
    samples = [[3 + (5 * row + at**2) % 50 for at in range(size)] for row, size in enumerate([5, 9, 7, 11, 4, 8, 6])]
    logits = torch.cat([model(torch.tensor([ids])).logits[0, max(prompt - 1, 0) : -1] for ids in samples])
    labels = torch.tensor([token for ids in samples for token in ids[max(prompt, 1) :]])
    masks = {"completion_mask": [[at >= prompt for at in range(len(ids))] for ids in samples]} if prompt else {}

    given = {"train_dataset": lm.pack_dataset(datasets.Dataset.from_dict({"input_ids": samples, **masks}), 20)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(token): token for token in range(64)}, "0"))
    given["processing_class"] = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="0", eos_token="1"
    )
    if collator == "ours":
        given["data_collator"] = lm.PackedCollator(model=model)
    elif collator == "trl":
        given["data_collator"] = trl.trainer.sft_trainer.DataCollatorForLanguageModeling(pad_token_id=0)
    options = options | {"max_steps": 1, "use_cpu": True, "bf16": False, "save_strategy": "no", "disable_tqdm": True}
    if trainer == "Trainer":
        made = transformers.Trainer(model, transformers.TrainingArguments(str(tmp_path), **options), **given)
    else:
        arguments = trl.SFTConfig(str(tmp_path), dataset_kwargs={"skip_prepare_dataset": True}, **options)
        made = trl.SFTTrainer(model, arguments, **given)
    expected = torch.nn.functional.cross_entropy(logits, labels).item()
    assert made.train().training_loss == pytest.approx(expected, abs=1e-5)
