"""Lengths from chats beside `datasets.map`, with the same tokenizer and all cores."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import datasets
import msgspec
import numpy as np
import pytest
import transformers

import loadmaster as lm

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DOCS = Path(__file__).parents[2] / "docs"
PLAN = f"""
import re, sys, time, transformers, loadmaster as lm
def kib(field): return int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
tokenizer = transformers.AutoTokenizer.from_pretrained({MODEL!r})
before = kib("VmRSS")
print(flush=True)
job = dict(seq_len=4096, global_batch=16, framework="transformers", oversize="split")
plan = lm.plan_training({MODEL!r}, "1xH100", lengths=input(), tokenizer=tokenizer, **job)
print(plan.data.tokens, 1024 * (kib("VmHWM") - before), flush=True)
"""


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(MODEL)


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    """Log-normal pieces of the manual, with a character in each that is not ASCII."""
    text = re.sub(" +", " ", "".join(page.read_text("utf-8") for page in sorted(DOCS.rglob("*.md"))))
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("chats") / "chats.jsonl"

    def turn(role):
        start = rng.integers(len(text))
        return {"role": role, "content": text[start : start + int(rng.lognormal(6.5, 0.8))] + "\N{HORIZONTAL ELLIPSIS}"}

    rows = ({"messages": [turn("user"), turn("assistant")]} for _ in range(10_000))
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), "utf-8")
    return path


@pytest.mark.parametrize("way", ["loadmaster", "row by row", "batched", "a process a core"])
def test_every_row(benchmark, case, note, chats, tokenizer, tmp_path, way):
    case("`load_lengths`: 10,000 chats", way if way == "loadmaster" else "datasets")
    table, is_batched = datasets.Dataset.from_json(str(chats), cache_dir=tmp_path), way != "row by row"
    processes = os.cpu_count() if way == "a process a core" else None

    def count(rows):
        ids = tokenizer.apply_chat_template(rows["messages"], return_dict=False)
        return {"length": list(map(len, ids)) if is_batched else len(ids)}

    def lengths():
        if way == "loadmaster":
            return lm.load_lengths(chats, tokenizer=tokenizer)
        return table.map(count, batched=is_batched, num_proc=processes, load_from_cache_file=False)["length"][:]

    note(f"{np.sum(benchmark.pedantic(lengths, rounds=2)):,} tokens" + f", `map` {way}" * (way != "loadmaster"))


def test_a_plan_from_a_gigabyte(benchmark, case, note, chats, tokenizer):
    case("`plan_training`: 1 GB of chats")
    text, large = chats.read_bytes(), chats.with_name("large.jsonl")
    copies = -(-(10**9) // len(text))
    with large.open("wb") as file:
        file.writelines([text] * copies)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", PLAN], **pipes) as child:

        def plan():
            print(large, file=child.stdin, flush=True)
            return map(int, child.stdout.readline().split())

        child.stdout.readline()  # It has loaded the tokenizer.
        tokens, extra_bytes = benchmark.pedantic(plan, rounds=1)
    large.unlink()
    true = copies * int(lm.load_lengths(chats, tokenizer=tokenizer).sum())
    note(f"sampled: tokens within {abs(tokens / true - 1):.2%}, {extra_bytes / 1e6:.0f} MB beyond the tokenizer")


@pytest.mark.parametrize("runner", ["loadmaster", "msgspec"])
def test_lengths_from_json_lines(benchmark, case, draw, tmp_path, runner):
    case("`load_lengths`: 300,000 JSON lines", runner)
    lengths, path = draw("wikipedia_bert_512", 300_000), tmp_path / "lengths.jsonl"
    path.write_text("".join(f'{{"id": {index}, "length": {length}}}\n' for index, length in enumerate(lengths)))

    def by_line(path):
        return [msgspec.json.decode(line)["length"] for line in path.read_bytes().splitlines()]

    assert list(benchmark(lm.load_lengths if runner == "loadmaster" else by_line, path)) == list(lengths)
