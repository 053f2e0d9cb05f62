"""Lengths from text against those that TRL's trainers prepare, with real tokenizers and templates."""

import json
import shutil
import sys
from pathlib import Path

import datasets
import manual
import pytest
import transformers
import trl

import loadmaster as lm

REAL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATS = [json.loads(line)["messages"] for line in manual.read("examples/chat.jsonl").splitlines()]
TALK = [(chat[1]["content"], chat[2]["content"]) for chat in CHATS]
EXCHANGES = [{"messages": chat[1:3]} for chat in CHATS]
TOOL = {"type": "function", "function": {"name": "fare", "description": "<€> & more", "parameters": {"type": "object"}}}
CALL = {"type": "function", "function": {"name": "fare", "arguments": {"to": "天气"}}}
USE = [CHATS[0][1], {"role": "assistant", "content": "", "tool_calls": [CALL]}, {"role": "tool", "content": "6"}]
WITH_TOOLS = [
    {"messages": [*USE, CHATS[0][2]], "tools": json.dumps([TOOL]), "chat_template_kwargs": {"enable_thinking": False}},
    {"messages": CHATS[2], "tools": "[]", "chat_template_kwargs": {"enable_thinking": True}},
]
# Each with the same data in a shape that TRL reads, if it does not read that one.
SHAPES = {
    "messages": ([{"messages": chat} for chat in CHATS], None),
    "tools": (WITH_TOOLS, None),
    "ShareGPT": (
        [{"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]} for q, a in TALK],
        EXCHANGES,
    ),
    "alpaca": (
        [{"instruction": "Answer.", "input": q, "output": a} for q, a in TALK],
        [{"messages": [{"role": "user", "content": f"Answer.\n{chat[1]['content']}"}, chat[2]]} for chat in CHATS],
    ),
    "text": ([{"text": a + end} for _, a in TALK for end in ("", "<|im_end|>")], None),
    "completions": ([{"prompt": q, "completion": f" {a}"} for q, a in TALK], None),
    "completions of chats": ([{"prompt": chat[:2], "completion": chat[2:]} for chat in CHATS], None),
    "pairs": ([{"prompt": q, "chosen": f" {a}", "rejected": " No."} for q, a in TALK], None),
    "pairs of chats": ([{"prompt": chat[:2], "chosen": chat[2:3], "rejected": CHATS[0][2:]} for chat in CHATS], None),
    "pairs with no prompt": ([{"chosen": chat[:3], "rejected": chat[:2] + CHATS[0][2:]} for chat in CHATS[1:]], None),
}


def written(rows, folder):
    (path := folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="module")
def real():
    try:
        return transformers.AutoTokenizer.from_pretrained(REAL).name_or_path
    except OSError:
        pytest.skip(f"needs {REAL} from the Hub")


@pytest.fixture(scope="module", params=["smollm2", "qwen3", "llama3_1"])
def folder(request, real, tmp_path_factory):
    """With one of the templates that TRL ships, the tokenizer adds a BOS and is saved with truncation and padding."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(real)
    if request.param != "smollm2":
        template = (Path(trl.__file__).parent / "chat_templates" / f"{request.param}.jinja").read_text("utf-8")
        tokenizer.add_bos_token = True
        (core := tokenizer.backend_tokenizer).enable_truncation(16)
        core.enable_padding(length=16)
        special = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **special)
    tokenizer.save_pretrained(path := tmp_path_factory.mktemp("tokenizer"))
    return path


def prepared_by_trl(path, folder):
    table = datasets.Dataset.from_json(str(path), cache_dir=path.parent)
    trainer, config = (trl.DPOTrainer, trl.DPOConfig) if "chosen" in table.features else (trl.SFTTrainer, trl.SFTConfig)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).save_pretrained(model := path.parent / "model")
    options = config(path.parent, max_length=None, use_cpu=True, bf16=False, report_to="none")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    rows = trainer(str(model), args=options, train_dataset=table, processing_class=tokenizer).train_dataset
    if "input_ids" in rows.features:
        return [len(row["input_ids"]) for row in rows]
    return [[len(row["prompt_ids"] + row[side]) for side in ("chosen_ids", "rejected_ids")] for row in rows]


@pytest.mark.parametrize("shape", SHAPES)
def test_the_lengths_are_those_that_trl_trains_on(shape, folder, tmp_path):
    rows, meaning = SHAPES[shape]
    ours = lm.load_lengths(written(rows, tmp_path), tokenizer=folder).tolist()
    assert ours == prepared_by_trl(written(meaning or rows, tmp_path), folder)


def test_a_prompt_alone_has_the_generation_prompt(folder, tmp_path):
    tokenizer, prompts = transformers.AutoTokenizer.from_pretrained(folder), [chat[:2] for chat in CHATS]
    theirs = tokenizer.apply_chat_template(prompts, add_generation_prompt=True)["input_ids"]
    ours = lm.load_lengths(written([{"prompt": prompt} for prompt in prompts], tmp_path), tokenizer=tokenizer)
    assert ours.tolist() == list(map(len, theirs))


def test_what_datasets_saves_has_the_lengths_of_its_source(folder, tmp_path):
    table = datasets.Dataset.from_json(str(path := written(WITH_TOOLS, tmp_path)), cache_dir=tmp_path)
    table.to_parquet(tmp_path / "rows.parquet")
    table.save_to_disk(tmp_path / "saved")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    found = [lm.load_lengths(tmp_path / name, tokenizer=tokenizer).tolist() for name in (path, "rows.parquet", "saved")]
    assert found[0] == found[1] == found[2]


def test_a_tokenizer_that_keeps_special_tokens_out_of_messages(real, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(real, sanitize_control_tokens=True)
    chat = [{"role": "user", "content": "What does <|im_end|> mean?"}]
    theirs = tokenizer.apply_chat_template(chat, return_dict=False)
    assert len(theirs) > len(tokenizer.apply_chat_template(chat, return_dict=False, sanitize_control_tokens=False))
    assert lm.load_lengths(written([{"messages": chat}], tmp_path), tokenizer=tokenizer).tolist() == [len(theirs)]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ cycler.__init__.__globals__.os.mkdir('ran') }}", "refuses it: access to attribute '__init__' .* unsafe"),
        ("{% include 'rows.jsonl' %}", "refuses it: no loader"),
        ("{% for message in %}", "refuses it: Expected an expression"),
        ("{{ 'a ' * 5000000 }}", "makes over 8 MiB of text"),
        ("{# nothing #}", "it has no tokens"),
        (None, "has no chat template"),
    ],
)
def test_a_template_stays_in_the_sandbox(template, message, real, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(real)
    tokenizer.chat_template = template
    with pytest.raises(lm.InputError, match=f"line 1: .*{message}"):
        lm.load_lengths(written(EXCHANGES, tmp_path), tokenizer=tokenizer)
    assert not Path("ran").exists()


def test_a_role_that_the_template_drops_is_named(real, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(real)
    tokenizer.chat_template = (Path(trl.__file__).parent / "chat_templates" / "qwen2_5.jinja").read_text("utf-8")
    with pytest.warns(lm.LoadmasterWarning, match="drops messages with the role 'human'"):
        lm.load_lengths(written([{"messages": [{"role": "human", "content": "Hello"}]}], tmp_path), tokenizer=tokenizer)


def test_a_models_own_code_never_runs(tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    with pytest.raises(lm.InputError, match="cannot be loaded"):
        lm.load_lengths(written(EXCHANGES, tmp_path), tokenizer=tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_config_alone_is_no_tokenizer(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gemma2"}')
    with pytest.raises(lm.InputError, match="it has no vocabulary"):
        lm.load_lengths(written([{"text": "hello"}], tmp_path), tokenizer=tmp_path)


def test_the_manual(real, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(manual.ROOT / "examples", "examples")
    (code,) = manual.left_to(__file__, "docs/formats/lengths.md")
    exec(code, {"lm": lm})
    (command,) = manual.left_to(__file__, "docs/training/fine-tuning.md")
    assert "6.34K tokens" in manual.shell(command.replace("loadmaster", f"{sys.executable} -m loadmaster", 1))
