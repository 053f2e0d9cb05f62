import gzip
import json
import math

import pytest

from loadmaster.errors import InputError
from loadmaster.files import check_format, known_fields, read_document, read_json, text

JSON = '{\n\t"name": "Café",\n\t"size": 1e9\n}\n'
BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(50))


def saved(folder, name, content):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize("name", ["a.json", "a.yaml"])
@pytest.mark.parametrize(
    "content",
    [
        *(JSON.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")),
        JSON.encode("windows-1252"),
        JSON.replace("\n", "\r\n"),
        JSON.replace("\n", "\r"),
        JSON + "\x1a",
        '{"name":"Café","size":1e9}\x1a'.encode("windows-1252"),
        f"```json\n{JSON}```\n",
    ],
)
def test_however_it_was_saved(tmp_path, name, content):
    assert read_document(saved(tmp_path, name, content)) == {"name": "Café", "size": 1e9}


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("a: no\nb: 010\nc: 1e9", {"a": "no", "b": 10, "c": 1e9}),
        ("a: &base {x: 1}\nb: {<<: *base, y: 2}", {"a": {"x": 1}, "b": {"x": 1, "y": 2}}),
        ("---\na: 1\n---\n", {"a": 1}),
        ("a:\n\u00a0\u00a0b: 1", {"a": {"b": 1}}),
    ],
)
def test_yaml(tmp_path, content, expected):
    assert read_document(saved(tmp_path, "a.yaml", content)) == expected


def test_json_as_model_configs_have_it(tmp_path):
    assert read_json(saved(tmp_path, "config", '{"a": 1, "a": 1, "limit": Infinity}')) == {"a": 1, "limit": math.inf}


BROKEN = [
    ("a.json", " \n", "is empty"),
    ("a.json", bytes(range(32)) + b"binary", "is binary"),
    ("a.json", b"\xff\xfe{", "binary or damaged"),
    ("a.json", gzip.compress(b"{}"), "gzip"),
    ("a.json", b"PK\x03\x04", "workbook"),
    ("a.json", "version https://git-lfs.github.com/spec/v1\n", "LFS pointer"),
    ("a.json", "<!doctype html>", "web page"),
    ("a.json", '{"a": 1,\n"b" 2}', "line 2, column 5: not JSON"),
    ("a.json", '{"a": 1,}', "comma may not follow"),
    ("a.json", '{"a": 1 // one\n}', "comments"),
    ("a.json", "{'a': 1}", "double quotes"),
    ("a.json", '{"a": [1,', "ends too soon"),
    ("a.json", '{"a": 1, "a": 2}', "duplicate key 'a'"),
    ("a.json", "[" * 100 + "]" * 100, "nested more than 64"),
    ("a.json", "[" * 100_000, "nested more than 64"),
    ("a.json", "9" * 5000, "too many digits"),
    ("a.yaml", "# nothing\n", "is empty"),
    ("a.yaml", "a: 1\na: 2", 'line 2, column 1: not YAML: found duplicate key "a"'),
    ("a.yaml", "a:\n\tb: 1", "line 2.*use spaces"),
    ("a.yaml", "a: [1", "line 1.*not YAML"),
    ("a.yaml", "a: 1\n---\nb: 2", "2 YAML documents"),
    ("a.yaml", "a: !!python/name:os.getcwd", "not YAML"),
    ("a.yaml", "a: !!bool maybe", "not YAML"),
    ("a.yaml", 'a: "\\U99999999"', "not YAML"),
    ("a.yaml", "a: 2024-13-01", "not YAML"),
    ("a.yaml", "a: &a [*a]", "alias refers to what contains it"),
    ("a.yaml", BOMB, "more than 20,000 values"),
    ("a.yaml", "[" * 100, "nested more than 64"),
    ("a.yaml", "#" * 300_000, "larger than 256 KiB"),
]


def test_brackets_in_text_are_no_nesting(tmp_path):
    document = ["\\", "[" * 100, '"', "{" * 100, '\\"[', "", [[]] * 100]
    assert read_document(saved(tmp_path, "a.json", json.dumps(document))) == document


@pytest.mark.parametrize(("name", "content", "cause"), BROKEN, ids=[f"{name} {cause}" for name, _, cause in BROKEN])
def test_broken_files(tmp_path, name, content, cause):
    with pytest.raises(InputError, match=rf"\A.*{name}.*{cause}.*\Z"):
        read_document(saved(tmp_path, name, content))


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("gone.json", "does not exist"),
        ("", "is a folder"),
        ("a\0b", "not a usable path"),
        ("x" * 999, "cannot be read"),
    ],
    ids=["missing", "folder", "null", "long"],
)
def test_paths_that_are_not_files(tmp_path, name, cause):
    with pytest.raises(InputError, match=cause):
        read_json(tmp_path / name)


def test_size_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "MAX_FILE_BYTES", 2**20)
    with pytest.raises(InputError, match="larger than 1 MiB"):
        read_json(saved(tmp_path, "a.json", b" " * (2**20 + 1)))


def test_keys_in_any_spelling():
    assert known_fields({"Seq Len": 1, "top-k": 2}, ["seq_len", "top_k"], "job") == {"seq_len": 1, "top_k": 2}


@pytest.mark.parametrize(
    ("mapping", "message"),
    [
        ({"seq_lne": 1}, "job has an unknown key 'seq_lne': did you mean 'seq_len'"),
        ({3: 1}, "unknown key 3"),
        ({"seq_len": 1, "Seq-Len": 2}, "'seq_len' twice"),
        ([1], "must be a mapping"),
    ],
)
def test_bad_keys(mapping, message):
    with pytest.raises(InputError, match=message):
        known_fields(mapping, ["seq_len"], "job")


@pytest.mark.parametrize(
    ("value", "message"),
    [("loadmaster.plan/3", "'loadmaster.plan/3' is newer"), ("loadmaster.cluster/1", "must be"), (1, "must be")],
)
def test_other_formats(value, message):
    with pytest.raises(InputError, match=message):
        check_format(value, "plan", 2)
