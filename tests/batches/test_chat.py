"""Lengths from text, with a tokenizer of words. tests/heavy/test_chat_lengths.py compares real ones with TRL."""

import gzip
import json
import re
import sys
import types
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from printed import in_full
from word_tokenizer import WordTokenizer

import loadmaster as lm
from loadmaster.cli import main

ASKED, ANSWERED = [{"role": "user", "content": "a b"}], [{"role": "assistant", "content": "c d é"}]
CHAT = {"messages": ASKED + ANSWERED}
SHAREGPT = [{"from": "human", "value": "a b"}, {"from": "gpt", "value": "c d e"}]
JOB = {"seq_len": 1024, "global_batch": 2, "framework": "transformers"}
SHAPES = [
    (CHAT, 9),
    ({"Messages": ASKED + ANSWERED, "id": 7}, 9),
    ({"messages": json.dumps(ASKED + ANSWERED)}, 9),
    (CHAT | {"tools": [{"name": "a"}, {"name": "b"}]}, 11),
    (CHAT | {"tools": '[{"name": "a"}]', "chat_template_kwargs": {"thinking": True}}, 11),
    (CHAT | {"prompt": "a b", "text": "x", "length": 500}, 9),
    (CHAT | {"input_ids": [1, 2, 3]}, 3),
    ({"conversations": SHAREGPT}, 9),
    ({"instruction": "a", "input": "b", "output": "c d e"}, 9),
    ({"instruction": "a b", "input": None, "output": "c d e"}, 9),
    ({"instruction": "a", "output": "c", "text": "a b"}, 4),
    ({"text": "a b </s>"}, 4),
    ({"text": "12"}, 3),
    ({"prompt": "a b", "completion": "c d"}, 5),
    ({"prompt": ASKED, "completion": ANSWERED}, 9),
    ({"prompt": "a b", "answer": "4"}, 3),
    ({"prompt": ASKED}, 5),
    ({"prompt": "a ", "chosen": "b c", "rejected": "d"}, [5, 4]),
    ({"chosen": "a b c", "rejected": "a d"}, [5, 4]),
    ({"prompt": ASKED, "chosen": ANSWERED, "rejected": ANSWERED * 2}, [9, 14]),
    ({"prompt": "a b", "chosen": ANSWERED, "rejected": ANSWERED * 2}, [9, 14]),
    ({"prompt": "a b", "chosen": ASKED + ANSWERED, "rejected": ASKED + ANSWERED * 2}, [9, 14]),
    ({"conversations": SHAREGPT[:1], "chosen": SHAREGPT[1], "rejected": {"from": "gpt", "value": "c"}}, [9, 7]),
    ({"instruction": "a", "input": "b", "chosen": "c d e", "rejected": "c"}, [9, 7]),
]
WRONG = [
    ('{"messages": [', "not JSON"),
    ('{"text": "a"}', "'messages' is missing"),
    ('{"messages": null}', "'messages' is missing"),
    ("[1]", "'messages' is missing"),
    ('{"messages": []}', "expected text or a list of messages"),
    ('{"messages": "hello"}', "messages is text that is not JSON"),
    ('{"messages": [{"role": "user", "text": "a"}]}', "a message needs a role and content"),
    ('{"messages": [{"role": "user", "content": null}]}', "a message needs a role and content"),
    ('{"messages": [{"from": "narrator", "value": "a"}]}', "a turn is from 'narrator'"),
    ('{"messages": [{"role": "bot", "content": "a"}]}', "the chat template refuses it: no role is called bot"),
    ('{"messages": [{"role": "user", "content": "\\ud83d"}]}', "its text has half of a surrogate pair"),
]


def lines(rows, **options):
    return "".join(json.dumps(row, **options) + "\n" for row in rows)


def written(rows, name="a.jsonl"):
    Path(name).write_text(lines(rows))
    return name


def counted(path, **options):
    return lm.load_lengths(path, tokenizer=WordTokenizer(), **options).tolist()


def varied(count, size=40):
    """Chats that grow along the file, with words of unequal sizes, and their lengths."""
    draw = np.random.default_rng(0)
    words = (draw.lognormal(0, 0.7, count) * np.linspace(size / 2, size, count)).astype(int) + 1
    texts = [" ".join("w" * letters for letters in draw.integers(1, 9, each)) for each in words]
    return [{"messages": [{"role": "user", "content": text}]} for text in texts], words + 2


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def asked_for(monkeypatch):
    """The tokenizers that a stand-in for transformers has been asked to load."""

    class Loaded(WordTokenizer):
        get_added_vocab = dict

        def __len__(self):
            return 100

    def from_pretrained(location, *, revision, trust_remote_code):
        calls.append((location, revision, trust_remote_code))
        return Loaded()

    calls, auto = [], types.SimpleNamespace(from_pretrained=from_pretrained)
    monkeypatch.setitem(sys.modules, "transformers", types.SimpleNamespace(AutoTokenizer=auto))
    return calls


@pytest.mark.parametrize(("row", "length"), SHAPES)
def test_each_shape_in_each_format(row, length):
    Path("a.json").write_text(json.dumps([row] * 2, indent=2))
    pq.write_table(pa.Table.from_pylist([row] * 2), "a.parquet")
    for name in written([row] * 2), "a.json", "a.parquet":
        assert counted(name) == counted(name, sample=10) == [length] * 2, name


def test_files_as_people_save_them():
    text = lines([CHAT] * 3, ensure_ascii=False)
    saved = [text.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "cp1252")]
    saved += [text.replace("\n", "\r\n\r\n").encode(), text.strip().encode(), gzip.compress(text.encode())]
    for content in [*saved, text.replace('{"messages"', '{"score": NaN, "messages"').encode()]:
        Path("a.jsonl").write_bytes(content)
        assert counted("a.jsonl") == [9] * 3


def test_text_in_a_table_is_told_where_to_go():
    Path("a.csv").write_text("prompt,completion\nHello,Hi there\n")
    with pytest.raises(lm.InputError, match="to tokenize its text, save it as JSON Lines"):
        counted("a.csv")


def test_a_folder_has_shards_of_one_shape():
    Path("data").mkdir()
    written([CHAT], "data/part-10.jsonl"), written([{"messages": ASKED}], "data/part-2.jsonl")
    assert counted("data") == [4, 9]
    written([{"length": 3}], "data/part-11.jsonl")
    with pytest.raises(lm.InputError, match="has files of lengths and files of messages"):
        counted("data")


def test_a_column_chooses_text_or_lengths():
    path = written([{"body": "a b", "dialog": ASKED + ANSWERED, "text": "a", "n": 70}] * 2)
    assert [counted(path, column=name)[0] for name in ("body", "dialog", "n", None)] == [4, 9, 70, 3]


def test_without_a_tokenizer_a_column_of_lengths_comes_first():
    plan = lm.plan_training("gpt2", "1xH100", lengths=written([CHAT | {"num_tokens": 500}] * 4), **JOB)
    assert plan.data.tokens == 2000


def test_what_is_left_out_is_named():
    with pytest.warns(lm.LoadmasterWarning, match="count instruction and output, and leave out 'system, images'"):
        assert counted(written([{"instruction": "a", "output": "b", "system": "c", "images": ["d.png"]}])) == [6]


@pytest.mark.parametrize("sample", [None, 10])
@pytest.mark.parametrize(("row", "message"), WRONG)
def test_a_bad_row_is_named_by_its_line(row, message, sample):
    Path("a.jsonl").write_text(f"{lines([CHAT])}\n{row}\n{lines([CHAT])}")
    with pytest.raises(lm.InputError, match=rf"\Aa.jsonl, line 3: {re.escape(message)}.*\Z"):
        counted("a.jsonl", sample=sample)


def test_a_first_row_with_a_gap_does_not_change_the_shape():
    Path("a.jsonl").write_text(lines([{"input": "a", "output": "b"}, {"instruction": "a", "output": "b"}]))
    with pytest.raises(lm.InputError, match="line 1: 'instruction' is missing"):
        counted("a.jsonl")
    whole = {"prompt": "a", "completion": "b"}
    with pytest.raises(lm.InputError, match="line 1: 'completion' is missing"):
        counted(written([whole | {"completion": None}, whole]))
    with pytest.raises(lm.InputError, match="line 2: this row has a completion and the first has none"):
        counted(written([{"prompt": "a"}, whole]))


@pytest.mark.parametrize(("row", "message"), WRONG[:4])
def test_a_damaged_row_is_found_outside_the_sample(row, message):
    Path("a.jsonl").write_text(f"{lines([CHAT] * 9000)}{row}\n")
    with pytest.raises(lm.InputError, match=f"line 9001: {message}"):
        counted("a.jsonl", sample=10)


def test_a_sample_gives_every_row_a_length_and_keeps_the_total_and_the_longest():
    rows, true = varied(12_000)
    path = written(rows)
    assert counted(path) == true.tolist()
    guessed = lm.load_lengths(path, tokenizer=(tokenizer := WordTokenizer()), sample=300)
    assert 280 < len(tokenizer.seen) <= 300
    assert (guessed.dtype, guessed.max()) == ("int32", true.max())
    assert guessed.sum() == pytest.approx(true.sum(), rel=0.01)
    assert np.abs(guessed - true).mean() < 0.08 * true.mean()
    # Another field's bytes, and the way the file was written, change nothing.
    Path(path).write_text(lines([row | {"note": "x" * (at % 500)} for at, row in enumerate(rows)]), newline="\r\n")
    assert counted(path, sample=300) == guessed.tolist()


def test_each_side_of_a_pair_is_scaled_by_its_own_bytes():
    sizes = [(1 + at % 7, 5 + at % 50, 2 + at % 11) for at in range(500)]
    rows = [{"prompt": "a " * p, "chosen": "b " * c, "rejected": "c " * r} for p, c, r in sizes]
    assert counted(written(rows), sample=50) == [[p + c + 2, p + r + 2] for p, c, r in sizes]


def test_a_plan_samples_only_a_large_file_and_says_so():
    rows, true = varied(1000, size=100)
    job = JOB | {"tokenizer": WordTokenizer(), "oversize": "split"}
    small = lm.plan_training("gpt2", "1xH100", lengths=written(rows), **job)
    assert small.candidates == lm.plan_training("gpt2", "1xH100", lengths=true, oversize="split", **JOB).candidates
    assert "lengths are by the tokenizer of 'words'" in small.assumptions
    assert len(small.sampler(0))

    large = lm.plan_training("gpt2", "1xH100", lengths=written(rows * 20), **job)
    assert (large.data.samples, large.data.tokens) == (20_000, pytest.approx(20 * true.sum(), rel=0.005))
    assert "scaled by their bytes" in in_full(large)
    with pytest.raises(lm.InputError, match="the plan estimated most: plan with sample='all'"):
        large.sampler(0)
    assert lm.plan_training("gpt2", "1xH100", lengths="a.jsonl", sample="all", **job).data.tokens == 20 * true.sum()


def test_the_tokenizer_is_the_models_and_no_remote_code_may_run(asked_for):
    Path("own").mkdir()
    Path("own/config.json").write_text(
        '{"model_type": "gpt2", "n_layer": 2, "n_embd": 64, "n_head": 2, "vocab_size": 64}'
    )
    job = JOB | {"lengths": written([CHAT] * 4)}
    lm.plan_training("gpt2", "1xH100", **job)
    lm.estimate_training(Path("own/config.json"), "1xH100", lm.Layout(), **job)
    lm.size_cluster("own", "H100,A100", tokens=10**6, deadline="1h", **job)
    lm.plan_training(lm.Model.load("qwen3-0.6b"), "1xH100", **job)
    lm.plan_training("gpt2", "1xH100", tokenizer="some/model@v2", **job)
    expected = ["openai-community/gpt2", "own", "own", "Qwen/Qwen3-0.6B"]
    assert asked_for == [*((name, None, False) for name in expected), ("some/model", "v2", False)]


def test_the_commands_and_a_sweep(asked_for, capsys):
    written([CHAT] * 40)
    train = "train gpt2 --cluster 1xH100 --seq-len 64 --global-batch 2 --lengths a.jsonl --sample 10"
    assert main([*train.split(), "--verbose"]) == 0
    assert "40 samples, 360 tokens" in capsys.readouterr().out
    assert main(["pack", "a.jsonl", "--capacity", "18", "--tokenizer", "gpt2", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["num_bins"] == 20
    assert main(["pack", "a.jsonl", "--capacity", "18"]) == 2
    assert "give a model as --tokenizer" in capsys.readouterr().err
    fixed = {"lengths": "a.jsonl", "tokenizer": "gpt2"}
    table = lm.sweep({"planner": "batches", "fixed": fixed, "grid": {"capacity": [9, 18]}})
    assert [row["num_bins"] for row in table.rows] == [40, 20]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tokenizer": "gpt2"}, "tokenizer goes with lengths"),
        ({"lengths": [3], "sample": 10}, "sample goes with lengths, when that is a file"),
        ({"lengths": "a.jsonl", "tokenizer": "./missing"}, "no tokenizer is known for './missing'"),
        ({"lengths": "a.jsonl"}, 'needs the chat extra: run pip install "transformers>=5"'),
        ({"lengths": "a.jsonl", "tokenizer": WordTokenizer()}, "holds preference pairs"),
    ],
)
def test_what_a_plan_refuses(options, message, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    written([{"chosen": "a", "rejected": "b"}])
    with pytest.raises(lm.InputError, match=message):
        lm.plan_training("gpt2", "1xH100", **JOB, **options)


def test_long_work_shows_its_progress(monkeypatch, capsys):
    path = written([CHAT] * 3)
    assert counted(path)
    assert not capsys.readouterr().err
    clock = iter(range(0, 10**9, 6))
    monkeypatch.setattr("time.monotonic", lambda: next(clock))
    counted(path)
    assert re.search(rf"\d+ of {Path(path).stat().st_size} bytes, .* left", capsys.readouterr().err)
