"""Each way of installing, into a clean environment outside the checkout, gives the plans of the checkout."""

import os
import re
import shlex
import sys
from pathlib import Path

import jobs
import manual
import pytest

MAIN_JOB = next(block.text for block in manual.blocks("README.md") if block.language == "console")

pytestmark = pytest.mark.skipif(not (manual.ROOT / ".git").exists(), reason="needs a git checkout")


@pytest.fixture(scope="module")
def shell(tmp_path_factory):
    """Sees nothing of the checkout. The packaging is on trial and not the speed, so its builds are barely optimized."""
    quick = {"OPT_LEVEL": "1", "LTO": "off", "CODEGEN_UNITS": "16"}
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "MAKEFLAGS")}
    environment |= {f"CARGO_PROFILE_RELEASE_{name}": value for name, value in quick.items()}
    environment |= {"CARGO_TARGET_DIR": str(tmp_path_factory.mktemp("target")), "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
    return lambda commands, folder: manual.shell(commands, cwd=folder, env=environment)


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    """The wheel as it is released, and the sdist."""
    folder = tmp_path_factory.mktemp("dist")
    manual.shell(f"make dist DIST={shlex.quote(str(folder))}", cwd=manual.ROOT)
    return folder


def installed(shell, folder, install):
    """Runs commands where `install` has been run, in an environment that had nothing."""
    shell(f"{shlex.quote(sys.executable)} -m venv clean; . clean/bin/activate; {install}", folder)
    return lambda commands: shell(f". clean/bin/activate; {commands}", folder)


def assert_plans_as_the_checkout_does(run):
    command, shown = MAIN_JOB.removeprefix("$ ").split("\n", 1)
    manual.assert_shows(shown, run(command))
    assert run(f"python {shlex.quote(jobs.__file__)}").strip() == jobs.digest()


def first_commands(page):
    """The page's first block that needs no extra, after the files that it shows before it."""
    for language, marks, text in manual.blocks(page):
        if "title" in marks:
            yield f"printf %s {shlex.quote(text)} > {marks['title']}" * (not marks["title"].startswith("examples/"))
        elif not marks and language in ("sh", "console", "python"):
            typed = "\n".join(re.findall(r"^\$ (.*)", text, re.MULTILINE)) if language == "console" else text
            yield f"python -c {shlex.quote(text)}" if language == "python" else typed
            return


def assert_each_guide_starts(run):
    run("loadmaster examples")
    for page in manual.PAGES:
        if not manual.needs_torch(page):
            run("\n".join(first_commands(page)))


@pytest.fixture(scope="module")
def from_wheel(shell, dist, tmp_path_factory):
    return installed(shell, tmp_path_factory.mktemp("wheel"), f"pip install {shlex.quote(str(dist))}/*.whl")


def test_the_wheel(from_wheel):
    assert_plans_as_the_checkout_does(from_wheel)
    assert_each_guide_starts(from_wheel)
    package = Path(from_wheel("python -c 'import loadmaster; print(*loadmaster.__path__)'").strip())
    assert all((package / name).exists() for name in ("py.typed", "__init__.pyi", "_core.pyi"))


@pytest.mark.parametrize(
    ("command", "package"),
    [
        ("pack lengths.txt --capacity 8 -o rows.parquet", "pyarrow"),
        (f"pack {shlex.quote(str(manual.ROOT / 'examples/chat.jsonl'))} --capacity 8 --tokenizer gpt2", "transformers"),
        ("train some/model --cluster 8xH100 --seq-len 8 --global-batch 8", "huggingface_hub"),
        (f"sweep {shlex.quote(str(manual.ROOT / 'examples/sweep.yaml'))} --executor ray", "ray"),
    ],
)
def test_a_missing_extra_gives_the_command_that_installs_it(from_wheel, command, package):
    *_, message, status = from_wheel(f"seq 8 > lengths.txt; loadmaster {command} 2>&1 || echo $?").splitlines()
    requirement = message.partition("run pip install ")[2].split(";")[0]
    assert status == "2"
    assert requirement.startswith(f'"{package}')
    assert f"{requirement}]" in manual.read("pyproject.toml")


def test_the_sdist(shell, dist, tmp_path):
    assert_plans_as_the_checkout_does(installed(shell, tmp_path, f"pip install {shlex.quote(str(dist))}/*.tar.gz"))


def test_the_repository(shell, tmp_path):
    run = installed(shell, tmp_path, f"pip install git+{manual.ROOT.as_uri()}")
    assert_plans_as_the_checkout_does(run)
    assert_each_guide_starts(run)


def test_the_commands_of_the_readme(shell, tmp_path):
    (commands,) = manual.left_to(__file__, "README.md")
    command, shown = MAIN_JOB.removeprefix("$ ").split("\n", 1)
    clone = f"git clone -q {shlex.quote(str(manual.ROOT))} clone; cd clone"
    manual.assert_shows(shown, shell(f"{clone}; {{\n{commands}}} > made.txt; {command}", tmp_path))
    assert shown.splitlines()[0] in (tmp_path / "clone/made.txt").read_text()
