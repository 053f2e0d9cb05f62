import bz2
import contextlib
import csv
import gzip
import io
import json
import lzma
import os
import random
import struct
import sys
import threading
import warnings
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from loadmaster import InputError, LoadmasterWarning, load_lengths, pack, sweep

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

PACKERS = {".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress, ".zst": zstd.compress}
LENGTHS = [3, 1024, 1024, 2000, 7]
TOKENS = [[9] * length for length in LENGTHS]
HISTOGRAM = "length,count\n3,1\n1024,2\n5,0\n2000,1\n7,1\n"
COLUMNS = {"length": [3, 1024, 5, 2000, 7], "count": [1, 2, 0, 1, 1]}


def lines(pattern, values=LENGTHS, head=""):
    return head + "".join(pattern.format(value, index=index) + "\n" for index, value in enumerate(values))


def npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def npy_claiming(shape):
    np.lib.format.write_array_header_1_0(
        buffer := io.BytesIO(), {"descr": "<i4", "fortran_order": False, "shape": shape}
    )
    return buffer.getvalue() + bytes(8)


def npz(*arrays, **named):
    np.savez_compressed(buffer := io.BytesIO(), *arrays, **named)
    return buffer.getvalue()


def zipped(name, content):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr(name, content)
    return buffer.getvalue()


def idx(lengths, version=1):
    count = len(lengths)
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", version, 4, count, count + 1)
    return header + np.array(lengths, "<i4").tobytes() + bytes(8 * count) + np.arange(count + 1, dtype="<i8").tobytes()


def parquet(**columns):
    pq.write_table(pa.table(columns), buffer := io.BytesIO(), row_group_size=2)
    return buffer.getvalue()


def arrow(writer=pa.ipc.new_stream, **columns):
    table = pa.table(columns)
    with writer(buffer := io.BytesIO(), table.schema) as stream:
        stream.write_table(table, max_chunksize=2)
    return buffer.getvalue()


def save(path, content):
    """A mapping is a folder."""
    if isinstance(content, dict):
        path.mkdir()
        for name, part in content.items():
            save(path / name, part)
    else:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def load(folder, name, content, column=None):
    return load_lengths(save(folder / name, content), column=column)


def as_table(rows, cell=str):
    writer = csv.writer(buffer := io.StringIO())
    writer.writerows([rows[0], *([cell(each) for each in row.values()] for row in rows)])
    return buffer.getvalue()


def as_columns(rows):
    return {name: [row[name] for row in rows] for name in rows[0]}


def by_index(values, step=1):
    return {str(step * index): value for index, value in enumerate(values)}


WRITERS = {
    "orient columns.json": lambda rows: json.dumps(
        {name: by_index(each, 3) for name, each in as_columns(rows).items()}
    ),
    "orient index.json": lambda rows: json.dumps(by_index(rows, 3)),
    "orient split.json": lambda rows: json.dumps({"columns": [*rows[0]], "data": [[*row.values()] for row in rows]}),
    "orient table.json": lambda rows: json.dumps({"schema": {}, "data": [{"index": 0} | row for row in rows]}),
    "a.csv.xz": lambda rows: lzma.compress(as_table(rows).encode()),
    "csv shards": lambda rows: {
        f"{n}.csv": as_table([dict(reversed(row.items())) if n % 2 else row]) for n, row in enumerate(rows)
    },
    "json shards": lambda rows: {
        f"{n}.jsonl.gz": gzip.compress(json.dumps(row).encode()) for n, row in enumerate(rows)
    },
    "a.jsonl": lambda rows: "\n".join(map(json.dumps, rows)),
    "not-a-number.jsonl": lambda rows: "\n".join(json.dumps(row | {"loss": float("nan")}) for row in rows),
    "records.json": lambda rows: json.dumps(rows, indent=1),
    "columns.json": lambda rows: json.dumps(as_columns(rows)),
    "a.csv": as_table,
    "numpy.csv": lambda rows: as_table(rows, lambda value: str(np.array(value))),
    "a.parquet": lambda rows: parquet(**as_columns(rows)),
    "a.arrow": lambda rows: arrow(**as_columns(rows)),
    "shards": lambda rows: {"0.parquet": parquet(**as_columns(rows[:1])), "1.parquet": parquet(**as_columns(rows[1:]))},
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("kind", [int, bool, float])
@pytest.mark.parametrize("side", [1, -1])
def test_padding_is_not_counted(name, kind, side, tmp_path):
    real = [40, 5, 17, 40, 5]
    rows = [{"input_ids": [7] * 40, "attention_mask": [kind(at < n) for at in range(40)][::side]} for n in real]
    for number, (more, column) in enumerate(
        [
            (lambda _: {}, None),
            (lambda _: {"length": 40}, None),
            (lambda n: {"length": n}, None),
            (lambda _: {"labels": [1] * 40}, "labels"),
            (lambda n: {"labels": [1] * (n + 1), "attention_mask": [0] * 99}, "labels"),
        ]
    ):
        (tmp_path / str(number)).mkdir()
        content = WRITERS[name]([row | more(n) for row, n in zip(rows, real, strict=True)])
        assert load(tmp_path / str(number), name, content, column).tolist() == [n + (number == 4) for n in real]


@pytest.mark.parametrize("kind", [np.uint8, bool, float])
def test_padding_and_counts_among_arrays(tmp_path, kind):
    mask = (np.arange(400) < np.array([[400], [5], [300]])).astype(kind)
    padded = {"input_ids": np.ones((3, 400), int), "attention_mask": mask[:, ::-1]}
    assert load(tmp_path, "a.npz", npz(**padded)).tolist() == [400, 5, 300]
    assert load(tmp_path, "a.npz", npz(**padded, length=[400] * 3, count=[1, 2, 0])).tolist() == [400, 5, 5]
    assert load(tmp_path, "a.npz", npz(length=[8, 2], n=[3, 1], seed=7)).tolist() == [8, 8, 8, 2]
    with pytest.raises(InputError, match="'weight' could say how many samples"):
        load(tmp_path, "a.npz", npz(length=[8, 2], weight=[3, 1]))


def test_a_mask_that_only_some_samples_have_or_that_does_not_fit(tmp_path):
    text = '{"input_ids": [1, 2]}\n{"input_ids": [1, 2, 0], "attention_mask": [1, 0, 0]}'
    assert load(tmp_path, "a.jsonl", text).tolist() == [2, 1]
    with pytest.raises(InputError, match="line 2: attention_mask has 2 entries and input_ids has 3"):
        load(tmp_path, "b.jsonl", text.replace("1, 0, 0", "1, 0"))


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize(
    ("other", "lengths", "expected"),
    [
        ("Num Samples", [8, 2, 5], [8, 8, 8, 2, 5, 5]),
        ("n", [8, 2, 5], [8, 8, 8, 2, 5, 5]),
        ("n", [8, 2, 8], [8, 2, 8]),
        ("label", [8, 2, 5], [8, 2, 5]),
        ("weight", [8, 2, 8], [8, 2, 8]),
        ("weight", [8, 2, 5], None),
    ],
)
def test_counts_under_another_name(name, other, lengths, expected, tmp_path):
    rows = [{"length": length, "note": "a", other: count} for length, count in zip(lengths, [3, 1, 2], strict=True)]
    path = save(tmp_path / name, WRITERS[name](rows))
    if expected is None:
        with pytest.raises(InputError, match="'weight' could say how many samples"):
            load_lengths(path)
    assert load_lengths(path, column=None if expected else "length").tolist() == (expected or lengths)


@pytest.mark.parametrize(
    ("others", "samples"),
    [
        ("length_count LenCount seq_len_count length_freq token_length_count samples_with_length n_per_length", 4),
        ("num_tokens_count class_count split_count num_valid valid silent docs_in_class length_pct length_n", None),
        ("word_count num_chars nwords n_prompt_tokens promptLen len_a label_1 source_country docid uid sampleID", 2),
    ],
)
def test_whether_a_name_counts_samples_or_describes_one(tmp_path, others, samples):
    for other in others.split():
        with contextlib.nullcontext() if samples else pytest.raises(InputError, match=f"'{other}' could say how many"):
            assert len(load(tmp_path, "a.csv", f"length,{other}\n8,3\n2,1\n")) == samples, other


@pytest.mark.parametrize("name", WRITERS)
def test_a_mask_under_another_name(tmp_path, name):
    def saved(mask, last=0):
        rows = [{"input_ids": [7] * 4, mask: [1, 1, 1, end]} for end in (1, last)]
        return save(tmp_path / f"{mask}{last}{name}", WRITERS[name](rows))

    for mask in "attention_masks", "attn_mask":
        assert load_lengths(saved(mask)).tolist() == [4, 3]
    assert load_lengths(saved("loss_mask")).tolist() == [4, 4]
    for mask in "mask", "padding_mask":
        with pytest.raises(InputError, match=f"zeros of {mask} could be padding"):
            load_lengths(path := saved(mask))
        assert load_lengths(path, column="input_ids").tolist() == load_lengths(saved(mask, 1)).tolist() == [4, 4]


def test_megatron_data_by_its_prefix_or_its_tokens(tmp_path):
    folder = save(tmp_path / "data", {"v1.5_text.idx": idx(LENGTHS), "v1.5_text.bin": bytes(8)})
    for name in "v1.5_text", "v1.5_text.bin":
        assert load_lengths(folder / name).tolist() == LENGTHS


def test_megatrons_partitions_count_once_with_or_without_the_file_that_joins_them(tmp_path):
    parts = {"web_0_text_document.idx": idx([3, 4]), "web_1_text_document.idx": idx([5])}
    assert load_lengths(save(tmp_path / "parts", parts)).tolist() == [3, 4, 5]
    joined = parts | {"web_text_document.idx": idx([3, 4, 5])}
    assert load_lengths(save(tmp_path / "joined", joined)).tolist() == [3, 4, 5]


def test_what_looks_like_counts_and_is_not_quite(tmp_path):
    assert len(load(tmp_path, "a.csv", "length;n\n8;9.000\n2;1.700\n5;60\n")) == 10_760
    assert load(tmp_path, "b.csv", "number,length\n1,8\n2,2\n3,5\n").tolist() == [8, 2, 5]
    assert load(tmp_path, "c.csv", "length,n\n8,3\n2,1\n", "length").tolist() == [8, 2]
    assert load(tmp_path, "d.csv", "bucket,n\n8,3\n2,1\n", "bucket").tolist() == [8, 8, 8, 2]
    for text in "length,n\n8,3\n2,n/a\n", "length,proportion\n8,0.75\n2,0.25\n":
        with pytest.raises(InputError, match="could say how many samples"):
            load(tmp_path, "e.csv", text)


FILES = {
    "a number a line.txt": lines("{}"),
    "no last newline.txt": lines("{}").strip(),
    "spaces.txt": "3 1024  1024 2000 7",
    "commas.txt": "3,1024,1024,2000,7\n",
    "commas and spaces under a comment.txt": "# lengths\n3, 1024, 1024, 2000, 7,\n\n",
    "printed list.txt": str(LENGTHS),
    "savetxt.txt": lines("{:.18e}", head="# length\n"),
    "savetxt histogram.txt": "# " + HISTOGRAM.replace(",", " "),
    "aligned histogram.txt": "length  count\n     3      1\n  1024      2\n  2000      1\n     7      1\n",
    "right aligned.txt": lines("{:>14}"),
    "titles.txt": lines("{}", head="Tokens per sample, 2024\n\n"),
    "title and header.txt": lines("{}", head="Lengths\n\nlength\n"),
    "fenced.txt": f"```text\n{lines('{}')}```\n",
    "thousands.txt": lines("{:,}"),
    "thousands under a header.csv": lines("{:,}", head="length\n"),
    "points for thousands.csv": lines("{:,}", head="length\n").replace(",", "."),
    "three decimals.csv": lines("{:.3f}", head="length\n"),
    "single column with a total.csv": lines("{},,", head="Length,,\n") + "Total: 4058\n",
    "the only column.csv": lines("{}", head="size\n"),
    "histogram.csv": HISTOGRAM,
    "histogram reversed.tsv": "Frequency\tSeq Len\n1\t3\n2\t1024\n1\t2000\n1\t7\n",
    "bincount.csv": HISTOGRAM.replace("\n3,", "\n0,0\n3,"),
    "excel.csv": ("\ufeffsep=;\n" + HISTOGRAM.replace(",", ";")).replace("\n", "\r\n"),
    "utf-16.csv": HISTOGRAM.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "old mac.csv": HISTOGRAM.replace("\n", "\r"),
    "windows-1252.csv": lines("caf\xe9,{}", head="name,len\n").encode("windows-1252"),
    "spellings.csv": 'numTokens,count\n3.0,1\n"1,024", 2\n2e3,"1"\n\uff17,1\n',
    "semicolons and thousands.csv": "length;count\n3;1\n1.024;2\n2.000;1\n7,0;1\n",
    "report.csv": "Lengths,,\n\n" + HISTOGRAM.replace("\n", ",\n,,\n") + "Total,5\nAverage,1\n,,\n",
    "total that looks like a row.csv": lines("sum,{}", LENGTHS[:4], "name,length\n") + "e,7\nTotal,4058\n",
    "joined.csv": HISTOGRAM.replace("5,0", "# 5,5\n\ufefflength,count"),
    "pandas index.csv": lines("{index},{}", head=",n_tokens\n"),
    "pandas unnamed.csv": lines("{index},{}", head=",0\n"),
    "text.csv": lines('"a, ""b""\n9,9",{}', head="text,length\n"),
    "stray quotes.tsv": lines('a 5" disk\t{}', head="text\ttokens\n"),
    "python lists.csv": lines('{index},"{}"', TOKENS, "id,input_ids\n"),
    "only lists.csv": lines('"{}"', TOKENS, "input_ids\n"),
    "numpy lists.csv": lines('"{}",x', [str(ids).replace(",", "\n") for ids in TOKENS], "tokens,text\n"),
    "numbers.jsonl": lines("{}"),
    "lists.jsonl": lines("{}", TOKENS),
    "lengths.jsonl": lines('{{"text": "a", "seq_len": {}}}\n'),
    "ids.jsonl": lines('{{"input_ids": {}, "labels": [1]}}', TOKENS).encode("utf-16"),
    "agreeing.jsonl": lines("{}", [json.dumps({"input_ids": ids, "length": len(ids)}) for ids in TOKENS]),
    "quoted numbers and NaN.jsonl": lines('{{"loss": NaN, "length": "{:,}"}}'),
    "histogram.jsonl": lines('{{"length": {0[0]}, "count": {0[1]}}}', zip(*COLUMNS.values(), strict=True)),
    "lines.json": lines('{{"length": {}.0}}'),
    "list.json": json.dumps(LENGTHS, indent=1),
    "lists.json": json.dumps(TOKENS),
    "objects.json": json.dumps([{"len": length, "loss": float("nan")} for length in LENGTHS], indent=1),
    "one column.json": json.dumps({"lengths": LENGTHS, "seed": 1}),
    "columns.json": json.dumps(COLUMNS),
    "tokenizer output.json": json.dumps({"input_ids": TOKENS, "attention_mask": TOKENS}),
    "frame.json": json.dumps({"length": by_index(LENGTHS)}),
    "unnamed frame.json": json.dumps({"0": by_index(LENGTHS)}),
    "frame of one column by index.json": json.dumps(by_index({"size": length} for length in LENGTHS)),
    "frame's values.json": json.dumps([[length] for length in LENGTHS]),
    "frame's values of ids.json": json.dumps([[ids] for ids in TOKENS]),
    "series.json": json.dumps(by_index(LENGTHS)),
    "series of ids.json": json.dumps(by_index(TOKENS, 2)),
    "split series.json": json.dumps({"name": None, "index": [0, 1, 2, 3, 4], "data": LENGTHS}),
    "lists in text.jsonl": lines("{}", [json.dumps({"text": f"é[{ids}] [1]", "input_ids": ids}) for ids in TOKENS]),
    "words.jsonl": lines("{}", [json.dumps({"tokens": ["a,]"] * length}) for length in LENGTHS]),
    "quotes after spaces.csv": lines('1, "a, 5\nb" , {}', head="id, text, length\n"),
    **{f"histogram.csv{suffix}": compress(HISTOGRAM.encode("utf-16")) for suffix, compress in PACKERS.items()},
    **{f"joined{suffix}": compress(b"3\n1024\n10") + compress(b"24\n2000\n7") for suffix, compress in PACKERS.items()},
    "unnamed.npz": npz(LENGTHS),
    "lengths.npz": npz(labels=np.ones((5, 3)), lengths=LENGTHS),
    "histogram.npz": npz(**COLUMNS),
    "text_document.idx": idx(LENGTHS),
    "multimodal.idx": idx(LENGTHS) + bytes(5),
    "indices": {"a_10.idx": idx(LENGTHS[2:]), "a_2.idx": idx(LENGTHS[:2]), "a_2.bin": b"", "log.csv": "a"},
    "text shards": {
        "part-10.txt.bz2": bz2.compress(lines("{}", LENGTHS[3:]).encode()),
        "part-9.txt": lines("{}", LENGTHS[:3]),
        "part-11.txt": "",
        "README.txt": "5",
        "_SUCCESS": "",
    },
    "shards in capitals, with sidecars": {
        "PART-10.JSONL.GZ": gzip.compress(lines("{}", LENGTHS[3:]).encode()),
        "PART-9.JSONL": lines("{}", LENGTHS[:3]),
        "PART-9.JSONL.md5": "5",
        "PART-9.meta.json": "5",
        "PART-10.meta.json": "5",
    },
    "notes of the shards' kind": {"0.txt": lines("{}"), "README_zh.txt": "5", "sha256sums.txt": "5"},
    "shards and notes": {"data.jsonl": lines("{}"), "summary.json": '{"length": 5}'},
    "one split": {"dataset_dict.json": '{"splits": ["train"]}', "train": {"data.arrow": arrow(length=LENGTHS)}},
    "int64.npy": npy(np.array(LENGTHS)),
    "big-endian column.npy": npy(np.array(LENGTHS, ">u2")[:, None]),
    "floats.npy": npy(np.array(LENGTHS, np.float16)),
    "fields.npy": npy(np.rec.fromarrays(list(COLUMNS.values()), names=list(COLUMNS))),
    "lengths.parquet": parquet(text=list("abcde"), num_tokens=LENGTHS),
    "histogram.parquet": parquet(**COLUMNS),
    "ids.parquet": parquet(input_ids=TOKENS, length=LENGTHS),
    "large lists with no suffix": parquet(tokens=pa.array(TOKENS, pa.large_list(pa.int32()))),
    "categories.arrow": arrow(length=pa.array(LENGTHS).dictionary_encode()),
    "ids.feather": arrow(pa.ipc.new_file, input_ids=TOKENS),
    "shards": {
        "part-10.parquet": parquet(input_ids=TOKENS[3:]),
        "part-9.parquet": parquet(input_ids=TOKENS[:3]),
        "._part-9.parquet": b"",
    },
    "save_to_disk": {
        "cache-1.arrow": arrow(input_ids=TOKENS),
        "data-00000-of-00001.arrow": arrow(input_ids=TOKENS),
        "state.json": json.dumps({"_data_files": [{"filename": "data-00000-of-00001.arrow"}]}),
    },
}


@pytest.mark.parametrize("name", FILES)
def test_every_form_gives_the_same_lengths(tmp_path, name):
    lengths = load(tmp_path, name, FILES[name])
    assert (lengths.tolist(), lengths.dtype, lengths.flags.writeable) == (LENGTHS, np.int32, True)


@pytest.mark.parametrize(
    ("name", "content", "column", "expected"),
    [
        ("a.csv", "length,tokens\n1,2\n3,4\n", "tokens", [2, 4]),
        ("a.csv", "prompt,Answer Size\n1,2\n3,4\n", "answer_size", [2, 4]),
        ("a.csv", "size,count\n1,2\n3,1\n", "size", [1, 1, 3]),
        ("a.csv", "size,count\n1,2\n3,1\n", "count", [2, 1]),
        ("a.txt", " 1  2\n30  4\n", "2", [2, 4]),
        ("a.csv", "1,2\n3,4\n", "1", [1, 3]),
        ("a.npy", npy(np.array([[1, 2], [3, 4]])), "2", [2, 4]),
        ("a.jsonl", '{"input_ids": [1], "a\\"b": [1, 2]}', 'a"b', [2]),
        ("a.json", '{"input_ids": [5, 6, 7]}', None, [3]),
        ("a.parquet", parquet(input_ids=[[1]], labels=[[1, 2]]), "labels", [2]),
        ("a.json", "[[1, 2], [3, 4]]", "2", [2, 4]),
        ("a.json", "[[1], [3, 4]]", None, [1, 2]),
        ("a.txt", "1,024", None, [1024]),
        ("a.txt", "128,256,512", None, [128, 256, 512]),
        ("a.txt", "2.147483647e+09\n1.5e+03\n1.0e+00\n5.10e+01\n", None, [2**31 - 1, 1500, 1, 51]),
        ("a.txt", "2147483647", None, [2**31 - 1]),
        ("a.npy", npy(np.array([[1, 2], [2, 0], [3, 1]], order="F")), None, [1, 1, 3]),
        ("a.csv", f'input_ids,text\n"{[1] * 50_000}",a\n', None, [50_000]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_choosing_and_edge_cases(tmp_path, name, content, column, expected):
    assert load(tmp_path, name, content, column).tolist() == expected


WRONG = [
    ("a.txt", "5\n\n0\n", "line 3: the length is 0.*filter empty samples out"),
    ("a.txt", "5\n-1\n", "line 2: length must be a whole number from 1 to 2,147,483,647, not -1"),
    ("a.txt", "5\n2147483648\n", "line 2: .*not 2147483648"),
    ("a.txt", "5\n" + "9" * 30, "line 2: length must be at most 2,147,483,647"),
    ("a.txt", "5\n1.5\n", "line 2: length must be a whole number, not '1.5'"),
    ("a.txt", "12.345\n3.142\n", "line 1: length must be a whole number"),
    ("a.txt", "5l2\n7\n", "line 1: .*'5l2'"),
    ("a.txt", "NaN\n7\n", "line 1: .*'NaN'"),
    ("a.txt", "5\n#DIV/0!\n6\n", "line 2: .*'#DIV/0!'"),
    ("a.txt", "5.0e+00\n5.125000e+02\n", "line 2: length must be a whole number"),
    ("a.csv", "id\n1\n2\n", "no column named length.*'id'"),
    ("a.txt", "5\n8k\n", "line 2: .*8000 or 8192"),
    ("a.txt", "5 6 0 7", "item 3: the length is 0"),
    ("a.txt", "1,500 2,300", "thousands or separate numbers"),
    ("a.txt", "512,1,024", "thousands or separate numbers"),
    ("a.txt", "words\nalone\n", "no numbers"),
    ("a.txt", " \n", "is empty"),
    ("a.txt", b"5\n\x00\x01\x02\x03 and more\n", "binary"),
    ("a.txt", b"\x1f\x8b\x08", "cut short or damaged"),
    ("a.csv", "128,512\n256,300\n", "line 1: .*2 columns and no header.*length,count.*column option"),
    ("a.csv", "a,b\n1,2\n", "no column named length.*'a', 'b' with the column option"),
    ("a.csv", ",count\n512,2\n", "'count' but no lengths"),
    ("a.csv", "length,tokens\n1,1\n2,3\n", "line 3: 'length' gives a length of 2 and 'tokens' of 3.*column option"),
    ("a.csv", "length,length\n1,1\n", "twice.*'length', 'length'"),
    ("a.csv", "length,count,freq\n1,1,1\n", "several columns of counts"),
    ("a.csv", "length,count\n1,024,5\n", "line 2: 3 cells under a header of 2"),
    ("a.csv", "length,count\n5,1\n6\n", "line 3: count must be a whole number, not empty"),
    ("a.csv", "length,count\n5,-1\n", "line 2: count must be a whole number from 0"),
    ("a.csv", "length,count\n5,2000000000\n6,2000000000\n", "more than 2,147,483,647 samples"),
    ("a.csv", "length,count\n5,0\n", "holds no samples"),
    ("a.csv", "length,count\n", "holds no samples"),
    ("a.csv", "length;count\n8.000;1\n", "line 2: .*thousands or decimals"),
    ("a.csv", 'length\n5\n""\n6\n', "line 3: length must be a whole number, not empty"),
    ("a.csv", 'text,length\n"a\nb",1\n"c,2\nd,3\n', "line 4: a quote is opened and never closed"),
    ("a.tsv", 'text\tlength\n"a\t1\n"b\t2\n', "line 2: a quote is opened and never closed"),
    ("a.csv", "text,length\n# Intro,5\n", "line 2: '# Intro' could start a comment or a sample"),
    ("a.csv", 'text,length\n"# Intro",x\n', "line 2: length must be a whole number"),
    ("a.csv", "id,input_ids\n0,[1 2 ... 8 9]\n", "line 2: input_ids must be .*cut short"),
    ("a.csv", 'id,input_ids\n0,"[[1, 2]]"\n', "line 2: input_ids must be a flat list"),
    ("a.csv", "id,input_ids\n0,101\n", "line 2: input_ids must be a flat list"),
    ("a.csv", "id,input_ids\n0,[]\n", "line 2: the length is 0"),
    ("a.jsonl", '{"length": 1}\n\n{"length": 0}\n', "line 3: the length is 0"),
    ("a.jsonl", '{"length": 1}\n{"length": true}\n', "line 2: length must be a whole number, not True"),
    ("a.jsonl", '{"length": 1}\n{"id": 07, "length": 2}\n', "line 2: not JSON"),
    ("a.jsonl", '{"length": 1}\n{"length": 2,}\n', "line 2: not JSON"),
    ("a.jsonl", '{"length": 1}\n{"text": "a"}\n', "line 2: length is missing"),
    ("a.jsonl", '{"length": 1}\n{"length": 2, "count": 5}\n', "line 2: .*has a count and the first has none"),
    ("a.jsonl", '{"length": 1}\n{"length": 2} {"length": 3}\n', "line 2: not JSON"),
    ("a.jsonl", '{"input_ids": [1]}\n{"input_ids": [1,', "line 2: not JSON"),
    ("a.jsonl", '{"input_ids": [[1, 2]]}\n' * 2, "line 1: input_ids must be a flat list"),
    ("a.jsonl", '{"seq_lengths": [4, 5]}\n' * 2, "line 1: seq_lengths must be a whole number"),
    ("a.jsonl", '{"title": "a", "url": "b"}\n' * 2, "no column named length"),
    ("a.jsonl", '{"text": "a", "url": "b"}\n' * 2, "holds text: to count its tokens, give a model as tokenizer"),
    ("a.jsonl", "[512, 3]\n", "lengths or the tokens of one sample"),
    ("a.json", "[[512, 3], [256, 1]]", "may not be token ids"),
    ("a.json", "[5, 1.5]", "index 1: .*not 1.5"),
    ("a.json", "[5, null]", "index 1: .*not None"),
    ("a.json", "[5, NaN]", "index 1: length must be a whole number, not 'NaN'"),
    ("a.json", "[5,\n6,]", "line 2.*a comma may not follow the last item"),
    ("a.json", "[" * 5000 + "]" * 5000, "nested"),
    ("a.json", "[]", "holds no samples"),
    ("a.json", '{"length": [1, 2], "count": [1]}', "equally long"),
    ("a.npy", npy(np.array([5, 0])), "index 1: the length is 0"),
    ("a.npy", npy(np.array([5, np.nan])), "index 1: .*not nan"),
    ("a.npy", npy(np.array([2**63], np.uint64)), "index 0: .*not 9223372036854775808"),
    ("a.npy", npy(np.array([True])), "must hold numbers, not bool"),
    ("a.npy", npy(np.array([[1], 2], object)), "pickled"),
    ("a.npy", npy(np.ones((2, 3))), r"shape \(2, 3\)"),
    ("a.npy", npy(np.array([[0, 9], [1, 5], [2, 7]])), "do not show whether it is a histogram"),
    ("a.npy", npy(np.array([[8, 9], [4, 5], [6, 7]])), "do not show whether it is a histogram"),
    ("a.npy", npy_claiming((10**15,)), "cut short"),
    ("a.npy", npy_claiming((-1, -2)), "damaged"),
    ("a.npy", npy(np.ones(2)) * 2, "several arrays"),
    ("a.parquet", parquet(length=[1, 2, 3, None]), "row 3: length is null"),
    ("a.parquet", parquet(input_ids=[[1], [2], []]), "row 2: the length is 0"),
    ("a.parquet", parquet(input_ids=[[[1, 2]]]), "must be a flat list"),
    ("a.parquet", parquet(title=["a"]), "not string: tokenize"),
    ("a.parquet", parquet(text=["a"]), "holds text"),
    ("a.parquet", parquet(length=[1])[:-5], "cannot be read as Parquet"),
    ("a.parquet", "version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
    ("a.parquet", "5\n", "is text, not a .parquet"),
    ("a.json", '{"length": {"0": 5, "1": 6}, "count": {"1": 2, "0": 1}}', "count must have the keys of length"),
    ("a.json", '{"512": 3, "128": 7}', "could be the lengths of a histogram"),
    ("a.json", '{"lengths": {"0": 1, "512": 3}, "about": {"seed": 1}}', "could be the lengths of a histogram"),
    ("a.json", '{"count": {"0": 3, "1": 7}}', "'count' but no lengths"),
    ("a.json", '{"512": {"count": 3}, "128": {"count": 7}}', "'count' but no lengths"),
    ("a.json", '{"name": "count", "index": [512], "data": [3]}', "'count' but no lengths"),
    ("a.json", '{"columns": ["a", "length"], "data": [[1, 2], [3]]}', "index 1: length is missing"),
    *((f"a{suffix}", compress(b"5\n" * 99)[:-6], "cut short or damaged") for suffix, compress in PACKERS.items()),
    ("a.gz", gzip.compress(b""), "is empty"),
    ("a.xlsx", zipped("xl/workbook.xml", ""), "workbook"),
    ("a.npz", npz(length=[1])[:-5], "cut short"),
    ("a.npz", npz(input_ids=np.array([[1], [2, 3]], object)), "input_ids has shape"),
    ("a.npz", npz(np.array([[1], [2, 3]], object)), "pickled"),
    ("a.npz", npz(length=[1, 2], count=[1]), "equally long"),
    ("a.npz", zipped("length.npy", npy_claiming((2**31,))), "more than 2,147,483,647 samples"),
    ("a.idx", idx([5, 0]), "index 1: the length is 0"),
    ("a.idx", idx([5, 6])[:-1], "cut short"),
    ("a.idx", idx([5], version=2), "no Megatron index of version 1"),
    (
        "a",
        {"dataset_dict.json": '{"splits": ["train", "test"]}', "train": {}, "test": {}},
        "splits.*'train', 'test'.*name the folder of one",
    ),
    ("a", {"dataset_dict.json": '{"splits": [".."]}'}, "lacks '..'"),
    ("a", {"0.csv": "5", "1.jsonl": "5"}, "mixes .csv and .jsonl"),
    ("a", {"0.csv": "5", "0.csv.gz": gzip.compress(b"5")}, "'0.csv' both compressed and not"),
    ("a", {"0.csv": "length\n5", "1.csv": HISTOGRAM}, "1.csv, line 2: this file has 'length, count'"),
    ("a", {"0.txt": "5", "1.txt": "5\n0"}, "1.txt, line 2: the length is 0"),
    ("a", {"p-0.jsonl": "5", "p-1.json": "5"}, "'p-1.json', which is named like a shard"),
    ("a", {"p-0.jsonl": "5", "p-1.jsonl.tmp": "5"}, "'p-1.jsonl.tmp', which is named like a shard"),
    ("a", {"c4.0.json": "5", "c4.1.json": "5", "summary.csv": "5"}, "'c4.0.json', which is named like a shard"),
    ("a", {"p_0.idx": idx([5]), "p_0.bin": b"", "p_1.bin": b""}, "'p_1.bin', which is named like a shard"),
    ("a.csv", "tokens,tokens_count\n8,3\n2,1\n", "'tokens_count' could say how many"),
    ("a.jsonl", "[1, 2, 3]\n[1 2 3]\n", "line 2: not JSON"),
    ("a.jsonl", '{"input_ids": [1]}\n{"input_ids": [' + "1 " * 200 + "]}", "line 2: not JSON"),
    ("a", {"train.jsonl": "5", "test.jsonl": "5"}, "mixes the splits"),
    ("a", {"train": {}}, "no Parquet, Arrow, text or .idx files.*'train'"),
    ("a", {"train-0.parquet": b"", "test-0.parquet": b""}, "mixes the splits test, train"),
    ("a", {"train-00000-of-00002.parquet": b""}, "has 1 of the 2 files"),
    ("a", {"0.parquet": parquet(length=[1]), "1.parquet": parquet(size=[1])}, "1.parquet, row 0: .*'size'"),
    ("a", {"state.json": '{"_data_files": [{"filename": "../b.arrow"}]}'}, "lacks '../b.arrow'"),
]


@pytest.mark.parametrize(("name", "content", "message"), WRONG, ids=[f"{name} {text}" for name, _, text in WRONG])
def test_wrong_files(tmp_path, name, content, message):
    with pytest.raises(InputError, match=rf"\A.*{name}.*{message}.*\Z"):
        load(tmp_path, name, content)


@pytest.mark.parametrize(
    ("path", "column", "message"),
    [
        ("gone.csv", None, "does not exist"),
        ("~nobody-at-all/a.csv", None, "not a usable path"),
        ("a\0", None, "not a usable path"),
        ("", None, "must be the name of a file"),
        ([1, 2], None, "must be the name of a file"),
        ("a.csv", 1, "column must be text"),
        ("a.csv", "lenght", "did you mean 'length'"),
        ("a.txt", "labels", "no named columns"),
    ],
)
def test_wrong_arguments(tmp_path, monkeypatch, path, column, message):
    monkeypatch.chdir(save(tmp_path / "here", {"a.csv": HISTOGRAM, "a.txt": "5\n"}))
    with pytest.raises(InputError, match=message):
        load_lengths(path, column=column)


def test_a_guess_is_told(tmp_path):
    with pytest.warns(LoadmasterWarning, match="read as a histogram"):
        assert load(tmp_path, "a.npy", npy(np.array([[5, 2], [9, 1]]))).tolist() == [5, 5, 9]


def test_parquet_needs_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(InputError, match=r'pip install "pyarrow>='):
        load(tmp_path, "a.parquet", FILES["ids.parquet"])


def test_too_little_memory(tmp_path, monkeypatch):
    def fail(*_):
        raise MemoryError

    monkeypatch.setattr(np, "repeat", fail)
    with pytest.raises(InputError, match="memory"):
        load(tmp_path, "a.csv", HISTOGRAM)


@pytest.mark.skipif(os.name != "posix", reason="needs a named pipe")
def test_a_pipe(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    threading.Thread(target=path.write_text, args=(HISTOGRAM,), daemon=True).start()
    assert load_lengths(path).tolist() == LENGTHS


@pytest.mark.parametrize("seed", range(40))
def test_agrees_with_the_csv_module_wherever_blocks_end(tmp_path, seed):
    rng = random.Random(seed)
    rows = [
        ("".join(rng.choices('ab ,;"\n\xe9', k=rng.randrange(12))), rng.randrange(1, 10 ** rng.randint(1, 9)))
        for _ in range(60)
    ]
    # Files are read 256 KiB at a time, so long cells bring the ends of blocks to every kind of place.
    rows = [(words * rng.choice([1, 9000]), length) for words, length in rows]
    quoting = rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])
    writer = csv.writer(text := io.StringIO(), delimiter=rng.choice(",;\t"), quoting=quoting)
    spelling = rng.choice(["{}", "{:,}", "{}.0", " {} ", "{:.18e}"])
    writer.writerows([("text", "length"), *((f"x{words}", spelling.format(length)) for words, length in rows)])
    encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16"])
    assert load(tmp_path, "a.csv", text.getvalue().encode(encoding)).tolist() == [length for _, length in rows]
    last_line = text.getvalue().count("\n") + 1
    writer.writerow(("x", 0))
    with pytest.raises(InputError, match=f"line {last_line}: the length is 0"):
        load(tmp_path, "a.csv", text.getvalue().encode(encoding))


@pytest.mark.parametrize(
    ("name", "pattern", "place"),
    [
        ("a.txt", "{}\r\n", "line"),
        ("a.txt", "{}\r", "line"),
        ("a.txt", "{}, ", "item"),
        ("a.jsonl", '{{"length": {}}}\n', "line"),
    ],
)
def test_files_of_many_blocks(tmp_path, name, pattern, place):
    text = "".join(map(pattern.format, range(1, 200_000)))
    assert load(tmp_path, name, text).tolist() == list(range(1, 200_000))
    with pytest.raises(InputError, match=f"{place} 200000: the length is 0"):
        load(tmp_path, name, text + pattern.format(0))


def test_a_first_accent_far_into_a_file(tmp_path):
    text = "length,name\n" + "5,a\n" * 200_000 + "1\xa0024,caf\xe9\n"
    for encoding in "utf-8", "windows-1252":
        assert load(tmp_path, "a.csv", text.encode(encoding)).tolist() == [5] * 200_000 + [1024]


@pytest.mark.parametrize("encodings", [("utf-8", "windows-1252"), ("windows-1252", "utf-8")])
def test_rows_added_in_another_encoding(tmp_path, encodings):
    first, last = ("1\xa0024\n".encode(encoding) for encoding in encodings)
    assert load(tmp_path, "a.txt", first + b"5\n" * 400_000 + last).tolist() == [1024, *[5] * 400_000, 1024]


def test_a_first_accent_that_the_end_of_a_block_cuts(tmp_path):
    text = "name,length\n".ljust(2**18 - 1, "a") + "\xe9,5\n" + "a,1\xa0024\n" * 50_000
    assert load(tmp_path, "a.csv", text).tolist() == [5] + [1024] * 50_000


@pytest.mark.parametrize("name", [name for name, content in FILES.items() if not isinstance(content, dict)])
def test_a_damaged_file_gives_lengths_or_one_line(tmp_path, name):
    rng, whole = random.Random(name), save(tmp_path / name, FILES[name]).read_bytes()
    for _ in range(20):
        at = rng.randrange(len(whole) if rng.random() < 0.5 else min(len(whole), 150))
        noise = bytes([rng.choice([rng.randrange(256), *b'\n",[]{}0-. '])])
        damaged = whole[:at] + rng.choice([b"", whole[at + 1 :], noise + whole[at:], noise + whole[at + 1 :]])
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", LoadmasterWarning)
            try:
                is_sound = load(tmp_path, name, damaged).min() >= 1
            except InputError as error:
                is_sound = len(str(error).splitlines()) == 1 and name in str(error)
        assert is_sound, damaged


def test_published_lengths(shared):
    paths = [path for path in (shared / "batches").glob("*.csv") if path.read_text().startswith("length")]
    assert paths
    for path in paths:
        with path.open(newline="") as file:
            rows = [(int(row["length"]), int(row.get("count", 1))) for row in csv.DictReader(file)]
        assert np.array_equal(load_lengths(path), np.repeat(*np.array(rows, np.int32).T))


def test_a_saved_plan_is_not_taken_for_lengths(tmp_path):
    pack([3, 4], 8).save(tmp_path / "plan.json")
    with pytest.raises(InputError, match="is a plan that loadmaster saved"):
        load_lengths(tmp_path / "plan.json")


def test_a_sweep_writes_no_table_among_the_text_shards_that_it_reads(tmp_path):
    for name, shard in ("text", {"0.csv": HISTOGRAM}), ("parquet", {"0.parquet": parquet(**COLUMNS)}):
        folder = save(tmp_path / name, shard)
        spec = {"planner": "batches", "fixed": {"lengths": str(folder)}, "grid": {"capacity": [4096]}}
        with pytest.raises(InputError, match="read as a shard") if name == "text" else contextlib.nullcontext():
            sweep(spec, output=folder / "table.csv")
        assert load_lengths(folder).tolist() == LENGTHS
