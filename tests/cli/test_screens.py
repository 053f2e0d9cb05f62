"""Every job answers on one screen, and a page says which command made it."""

import html
import re
import shlex
import shutil
from pathlib import Path

import pytest
from msgspec.structs import replace
from printed import in_full

import loadmaster as lm
from loadmaster.cli import main

TRAIN = "train llama-3.1-8b --cluster 16xH100 --seq-len 4096 --global-batch 64"
JOBS = {
    f"{TRAIN} --tokens 1T --price-per-gpu-hour 2.5": "The fastest layout",
    f"{TRAIN} --lengths lengths.txt": "The fastest layout",
    f"{TRAIN} --lora-rank 16 --framework trl --cluster 1xRTX-4090": "It fits on one GPU",
    f"{TRAIN} --cluster 8xH100+8xA100 --top 2": "The fastest layout",
    "train qwen3-30b-a3b --cluster 32xH100 --seq-len 4096 --global-batch 64 --ep 8 --top 30": "The fastest layout",
    "train --from megatron.sh --cluster H100": "With ",
    "size gpt2 --gpus H100=2.5,A100=1.4 --seq-len 1024 --global-batch 512 --tokens 300B --deadline 2d": "The smallest",
    "predict logged_runs.csv": "By the estimate",
    "calibrate logged_runs.csv": "Calibrating",
    "pack lengths.txt --capacity 512 --oversize truncate": "The samples fit",
    "pack lengths.txt --capacity 2048 --ranks 4": "The samples fit",
    "infer qwen3-8b --gpu H100 --request-rate 20 --input-tokens 1000 --output-tokens 200": "Run ",
    "infer qwen3-8b --gpu H100 --concurrency 8 --input-tokens 1000 --output-tokens 200": "It writes",
    "serve podcast --fleet 64xA100+16xH100 --solver greedy": "On ",
    "serve podcast --fleet 64xA100+16xH100 --solver greedy --requests-per-minute 2": "Rent ",
    "serve workflow/workflow.yaml --fleet 32xA100+16xH100 --frontier": r"\d+ plans",
    "experts expert_loads.csv --gpus 8 --slots 40 --nodes 2 --groups 4 --export start.npz": "The busiest GPU",
    "place deepseek-v3:Q4_K_M --machine machine.yaml": "It runs under",
    "place qwen3-235b-a22b --machine machine.yaml": "Q4_K_M is the largest",
    "sweep sweep.yaml --workers 1 --minimize days,cost": "The Pareto frontier has 2",
}
INFER = "infer qwen3-8b --gpu H100 --request-rate 20 --input-tokens 1000 --output-tokens 200"
MORE_JOBS = [
    *(f"{TRAIN} --framework {name}" for name in ("torchtitan", "deepspeed", "axolotl", "mindformers", "nanotron")),
    *(f"{INFER} {flags}" for flags in ("--engine sglang", "--engine trtllm", "--disaggregate")),
    "serve rag.yaml --fleet 16xH100",
    "serve podcast --fleet 16xH100 --rules streamwise --solver greedy",
    "experts expert_loads.csv --gpus 8 --slots 40",
    "place kimi-k2 --machine machine.yaml",
]


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parents[2] / "examples", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    Path("lengths.txt").write_text("\n".join(map(str, range(1, 1000))))

    def printed(line):
        assert main(shlex.split(line)) == 0
        return capsys.readouterr().out

    return printed


def command_on(page):
    return html.unescape(re.sub("</?span>", "", re.search("<code>(.*)</code>", page)[1]))


@pytest.mark.parametrize("line", [*JOBS, *MORE_JOBS])
def test_the_next_command_runs_as_it_is_printed(run, line):
    before = set(Path().iterdir())
    printed = run(line)
    assert {path.name for path in set(Path().iterdir()) - before} == {*re.findall(r"start\.npz", line)}
    assert "Next, for" in printed
    while pasted := printed.partition("Next, for")[2].partition(":\n  loadmaster ")[2]:
        assert pasted != line
        line, printed = pasted, run(pasted.replace("\\\n", ""))
        if "--calibration" in line:  # From here it would offer to fit again.
            break


def test_the_next_command_repeats_no_private_value_and_names_no_file_that_is_in_use(run):
    printed = run("train --from megatron.sh --cluster H100 --script-var KEY=hush")
    assert printed.endswith("Next, for the launch, add --export\n")
    run("sweep sweep.yaml --workers 1 -o results.csv")
    assert run("sweep results.csv").endswith("loadmaster sweep results.csv --report page.html\n")


def test_stages_say_what_they_do(run):
    assert re.search("^ft .* syncs the lips$", run("serve podcast --fleet 16xH100 --solver greedy"), re.MULTILINE)
    for flags in ("", "--frontier --points 2", "--requests-per-minute 5"):
        run(f"serve rag.yaml --fleet 16xH100 {flags} --report page.html")
        assert "llama-3.1-70b, 3,900 tokens in, 400 out" in Path("page.html").read_text()
    assert "frame" not in run("serve rag.yaml --fleet 16xH100")


def test_uneven_stages_are_a_table():
    layout = lm.Layout(pp=4, vpp=2, layer_counts="3,4,4,4/5,4,4,4", recompute_counts="2,1,1,0/0,0,0,0")
    job = {"seq_len": 1024, "global_batch": 8, "framework": "mindformers"}
    lines = str(lm.estimate_training("llama-3.1-8b", "4xH100", layout, **job)).splitlines()
    assert lines[1].endswith("recompute=4-layers")
    assert [re.split("  +", line.strip()) for line in lines[2:6]] == [
        ["stage", "layers in each chunk", "of which recomputed"],
        ["0", "3 + 5", "2 + 0"],
        ["1-2", "4 + 4", "1 + 0"],
        ["3", "4 + 4", "0 + 0"],
    ]


@pytest.mark.parametrize("line", JOBS)
def test_the_answer_comes_first_on_one_screen_and_the_page_states_the_command(run, line):
    before = set(Path().iterdir())
    lines = run(f"{line} --report page.html").splitlines()
    assert len(lines) <= 25
    assert max(map(len, lines)) <= 80
    assert re.match(JOBS[line], lines[lines.index("") + 1])
    assert command_on(Path("page.html").read_text()) == f"loadmaster {line} --report page.html"
    assert {path.name for path in set(Path().iterdir()) - before} == {"page.html", *re.findall(r"start\.npz", line)}


def test_verbose_has_the_rest_and_is_what_python_gives(run):
    plan = lm.plan_training("llama-3.1-8b", "16xH100", seq_len=4096, global_batch=64)
    assert run(f"{TRAIN} --verbose") == f"{plan.details()}\n"
    for words in (*plan.assumptions, *(each.reason for each in plan.rejected)):
        assert words in in_full(plan)
        assert words not in str(plan)


def test_a_wider_terminal_gets_more_columns(run, monkeypatch):
    narrow = run(TRAIN)
    monkeypatch.setenv("COLUMNS", "140")
    assert ("tokens/s" in narrow, "tokens/s" in run(TRAIN)) == (False, True)


@pytest.mark.parametrize(("count", "kept"), [(8, 8), (100, 8)])
def test_tables_give_way_to_warnings(run, count, kept):
    result = lm.improve_training("megatron.sh", "H100", top=1)
    lines = str(replace(result, caveats=tuple(f"caveat {at}" for at in range(count)))).splitlines()
    shown = [line for line in lines if line.startswith("Warning: caveat")]
    assert (len(lines), len(shown) >= kept) == (25, True)
    assert (f"Further warnings: {count - len(shown)}." in lines) == (len(shown) < count)


def test_a_plan_that_only_just_fits_says_so_at_once():
    job = {"seq_len": 1024, "global_batch": 1, "framework": "deepspeed", "zero": 1, "recompute": "full"}
    need = lm.plan_training("llama-3.2-1b", "1xA100", **job).best.peak_bytes
    cluster = {"gpu": {"base": "A100", "visible_memory": f"{int(need * 1.01)}B"}, "count": 1}
    assert "Warning: the job only just fits" in str(lm.plan_training("llama-3.2-1b", cluster, **job))


def test_a_page_repeats_no_value_that_may_be_a_token_and_keeps_the_command_as_text(run):
    shutil.copy("megatron.sh", "<b>.sh")
    run("train --from '<b>.sh' --cluster H100 --script-var KEY=hush --script_args '--key hush' --report page.html")
    page = Path("page.html").read_text()
    typed = "loadmaster train --from '<b>.sh' --cluster H100 --script-var ... --script-args ... --report page.html"
    assert command_on(page) == typed
    assert "hush" not in page
    assert "<b>" not in page
    assert "by report() in Python" in lm.report(lm.pack([1], 1))


def test_on_a_terminal_nothing_fits_is_wrapped_and_its_remedy_can_be_pasted(run, capsys, monkeypatch):
    line = "train llama-3.1-405b --cluster 8xH100 --seq-len 8192 --global-batch 128"
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    assert main(line.split()) == 1
    lines = capsys.readouterr().err.splitlines()
    assert max(map(len, lines)) <= 80
    assert "The fastest layout" in run(f"{line} {re.search(r'fits here with (--.*?) [(]', ' '.join(lines))[1]}")
