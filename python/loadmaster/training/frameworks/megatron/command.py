"""Finds Megatron's flags, and the number of GPUs, in a script or in a bare list of flags."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from loadmaster.errors import InputError
from loadmaster.hardware.gpu_fields import MAX_GPUS
from loadmaster.training.frameworks.bash import marks
from loadmaster.training.frameworks.bash.budget import Budget
from loadmaster.training.frameworks.bash.sources import Source, find_file, read_sourced
from loadmaster.training.frameworks.bash.streams import FILE_OF_FLAGS, SOME_FILE
from loadmaster.training.frameworks.bash.tracing import Trace, trace
from loadmaster.training.frameworks.megatron.export import MODEL_SCRIPT
from loadmaster.training.frameworks.megatron.flags import (
    CONNECTIONS,
    DEEPSPEED_CONFIG,
    DEFAULTS,
    LISTS,
    ON,
    SKIP_MULTICAST,
    is_switch,
    unresolved,
)
from loadmaster.training.frameworks.megatron.found import Found
from loadmaster.training.frameworks.megatron.versions import DIALECTS

_OTHER_SPELLINGS = {"--disable-moe-grouped-gemm": "--no-moe-grouped-gemm", "--use-custom-fsdp": "--use-megatron-fsdp"}
_EXPORTED_FOR = re.compile(r" on ([0-9]+ x .*) with megatron@([0-9.]+), planned by loadmaster\.")
_HEADING_CHARACTERS = 2000
_MOST_NAMED = 4
_PASSED_ON = re.compile(r"\$\{?[@*]")
_HOLDS_FLAGS = re.compile(r"ARG|OPT|FLAG", re.IGNORECASE)
_NODES = ("--nnodes", "--num-nodes", "--nodes", "-N")
_GPUS_A_NODE = ("--nproc-per-node", "--num-gpus", "--gpus-per-node", "--gres", "--ntasks-per-node")
_PROCESSES = ("--worker-num", "-np", "--ntasks", "-n")
_LAUNCHER = re.compile(r"(^|/)(torchrun|deepspeed|accelerate|msrun)$|^torch\.distributed\.")
_TAKES_TEXT = re.compile(r"path|dir|file|name|addr|port|rank|point|(save|load|model|id|iters|samples|seed|lr|nodes?)$")
_OF_THE_LAYOUT = re.compile(r"parallel|pipeline|batch-size|recompute|zero-stage")
_ENVIRONMENT = (CONNECTIONS, SKIP_MULTICAST)
_FLAG = re.compile(r"--?[A-Za-z][A-Za-z0-9-]{2,80}")
_ENTRY = re.compile(r"([\w.-]{1,60}\.py)$")
_OFFLOAD = re.compile(r"""\b(offload_optimizer|offload_param|cpu_offload)\W+(?:device\W+)?(?:cpu|nvme|true)\b""")
_ZERO_STAGE = re.compile(r"""["']stage\\?["']\s*:\s*(?:([0-3])\b|\$\{?(\w+))""")


def read_script(
    text: str, path: Path = Path("export"), arguments: Sequence[str] | None = None, variables: Mapping[str, str] = {}
) -> Found:
    """The flags of the command that has most of them. `path` finds the files that the script sources."""
    script = Source(text, path.expanduser().absolute())
    traced, caveats = trace(script, arguments, variables), list[str]()
    words = _command(traced, caveats)
    if "--micro-batch-size" not in map(_spelt, words):  # Its name before Megatron accumulated gradients.
        words = [re.sub(r"^--batch[-_]size(?![\w-])", "--micro-batch-size", word) for word in words]
    flags, loose = _flags(words)
    unread = " and ".join([*traced.unread_files][:_MOST_NAMED])
    unread = unread and f"the file that is sourced on {unread} is missing or cannot be read"
    if hidden := _unread_flags(words):
        raise InputError(
            f"{hidden} is missing, or only running the script would give it, and its flags may set the layout: "
            "put it beside the script and read it with `cat`, or give the run's log"
        )
    if not flags:
        raise InputError("; ".join(filter(None, ("no command in it has Megatron's flags", unread))))
    # By custom, a variable for extra flags is the caller's to set, and is most often empty.
    needed = [name for name in loose if marks.is_variable(name) and "extra" not in name.lower()]
    if not all(traced.unread_files.values()):
        defaults = marks.defaults("".join(value for flag, value in flags.items() if _OF_THE_LAYOUT.search(flag)))
        needed += [name for name in defaults if name[1:].isidentifier() and name[1:] not in traced.variables]
    if unread and needed:
        raise InputError(f"{unread}, and its flags depend on {unresolved(needed[:_MOST_NAMED])}")
    if unread:
        caveats.append(f"{unread}, and is taken to change no flag")
    if loose:
        caveats.append(f"{' and '.join(loose[:_MOST_NAMED])} cannot be resolved, and any flags there are left out")
    if unused := [f"${name}" for name in traced.unread_variables if name not in _ENVIRONMENT and "SLURM_" not in name]:
        caveats.append(f"the value given for {', '.join(unused)} has no effect: the script sets or never reads it")
    flags |= {name: value for name in _ENVIRONMENT if (value := marks.plain("".join(traced.variables.get(name, []))))}
    if config := flags.pop(DEEPSPEED_CONFIG, ""):
        flags = _deepspeed_flags(script, config, traced, caveats) | flags
    start = next(at for at, word in enumerate(words) if _spelt(word) in DEFAULTS or _ENTRY.search(marks.plain(word)))
    entry = match[1] if (match := _ENTRY.search(marks.plain(words[start]))) else ""
    if entry and "gpt" not in entry:
        caveats.append(f"it runs {entry!r}, which is priced as pretrain_gpt.py")
    others = dict.fromkeys(map(_spelt, words[start if entry else _after_launcher(words) :]))
    found = Found(flags, _gpus(traced, words), caveats=caveats, is_text_only="gpt" in entry)
    found.others = [flag for flag in others if flag not in DEFAULTS and _FLAG.fullmatch(flag)]
    heading = " ".join(text[:_HEADING_CHARACTERS].replace("#", " ").split())
    if export := _EXPORTED_FOR.search(heading):
        found.gpus = found.gpus or sum(map(int, re.findall(r"(?:^|\+ )([0-9]{1,7}) x ", export[1]))) or None
        found.version = export[2] if export[2] in DIALECTS else None
        found.has_own_model = marks.unknown(f"${MODEL_SCRIPT}") in words or MODEL_SCRIPT in variables
        # It adds this one only where a kernel is missing.
        found.others = [flag for flag in found.others if flag != "--no-gradient-accumulation-fusion"]
    return found


def _spelt(word: str) -> str:
    """The flag that `word` is, if it is one."""
    flag = marks.plain(word).partition("=")[0].replace("_", "-")
    return _OTHER_SPELLINGS.get(flag, flag)


def _after_launcher(words: list[str]) -> int:
    """Where the flags start: before them, a word that follows no flag or is unknown may be the program."""
    first = next(at for at, word in enumerate(words) if _spelt(word) in DEFAULTS)
    return next(
        (at for at in range(first, 0, -1) if not any(each.startswith("-") for each in words[at - 1 : at + 1])), 0
    )


def _deepspeed_flags(script: Source, config: str, traced: Trace, caveats: list[str]) -> dict[str, str]:
    """From DeepSpeed's config, which the script writes or names."""
    text = re.sub(r"(?m)^[ \t]*#.*", "", script.text)
    if not _ZERO_STAGE.search(text) and (path := find_file(marks.as_path(config) or "", [script.path.parent])):
        text = read_sourced(path, Budget()).text
    if offloads := dict.fromkeys(_OFFLOAD.findall(text)):
        caveats.append(f"the estimate has no term for {' and '.join(offloads)} in DeepSpeed's config")
    if not (stated := _ZERO_STAGE.search(text)):
        return {}
    stage = stated[1] or "".join(traced.variables.get(stated[2], [marks.unknown(f"${stated[2]}")]))
    return {"--zero-stage": stage} if stage else {}


def _score(words: list[str]) -> int:
    return len({flag for word in words if (flag := _spelt(word)) in DEFAULTS})


def _command(traced: Trace, caveats: list[str]) -> list[str]:
    commands: list[list[str]] = []
    for words in traced.commands:
        if commands and words[0].startswith("--"):
            commands[-1] += words
        else:
            commands.append(list(words))
    if not any(map(_score, commands)):
        # A file that only defines the flags, for another to use. A variable that another includes is in both.
        values = [" ".join(value).split() for value in traced.variables.values()]
        return [word for words in values if _score(words) for word in words]
    best = max(reversed(commands), key=_score)
    if best not in traced.commands and not best[0].startswith("--") and len(traced.commands) > 1:
        caveats.append("a line of flags is not joined to its command by a backslash, and is read as if it were")
    score, flags = _score(best), _flags(best)[0]
    if any(2 * _score(words) > score and _flags(words)[0] != flags for words in commands):
        caveats.append("it launches several different runs, of which the last with the most flags is priced")
    return best


def _flags(words: list[str]) -> tuple[dict[str, str], list[str]]:
    """The known flags with their values, and the unresolved words that may hide more."""
    flags, loose, owner, values = dict[str, str](), list[str](), "", 0
    for word in words:
        bare = marks.plain(word)
        if bare.startswith("--"):
            owner, values = _spelt(word), int("=" in bare)
            if owner in DEFAULTS:
                # A flag of one branch stays unresolved, even where the other branch repeats it.
                flags[owner] = (ON if is_switch(owner) else bare.partition("=")[2]) + marks.of(word)
            continue
        names = [] if bare else [name for name in marks.unknowns(word) if not _PASSED_ON.match(name)]
        is_passed_on = not bare and not names and bool(marks.unknowns(word))
        hides_flags = any(_may_hold_flags(name, owner) for name in names)
        if owner in DEFAULTS and not is_switch(owner) and not is_passed_on:
            if not values or (owner in LISTS and not hides_flags):
                flags[owner] += " " * bool(values) + word
                values += 1
                continue
            if not bare:
                loose += names
        elif owner in DEFAULTS or hides_flags:
            loose += names
    return flags, list(dict.fromkeys(loose))


def _unread_flags(words: list[str]) -> str | None:
    """The first text that could not be read and stands where flags do. After a flag, it may be only a value."""
    has_started, may_be_value, owner = False, False, ""
    for word in words:
        bare = marks.plain(word)
        for name in marks.unknowns(word) if has_started and not bare else ():
            if name.startswith(FILE_OF_FLAGS) or (name.startswith(SOME_FILE) and not may_be_value):
                return name
        has_started |= _spelt(word) in DEFAULTS or bool(_ENTRY.search(bare))
        if bare.startswith("-"):
            owner = _spelt(word)
            may_be_value = "=" not in bare and not (owner in DEFAULTS and is_switch(owner))
        else:
            may_be_value = has_started and (owner in LISTS or owner.endswith("data-path"))
    return None


def _may_hold_flags(name: str, owner: str) -> bool:
    """For an unknown word that follows the flag `owner`, and so may be only its value."""
    return bool(_HOLDS_FLAGS.search(name) if marks.is_variable(name) else owner and not _TAKES_TEXT.search(owner))


def _gpus(traced: Trace, command: list[str]) -> int | None:
    """By the launcher's options, or else by Slurm's."""
    said = {"--nnodes": "NNODES", "--gpus-per-node": "GPUS_ON_NODE", "--ntasks-per-node": "NTASKS_PER_NODE"}
    said["--ntasks"] = "NTASKS"
    slurm = [f"{flag}={''.join(traced.variables.get(f'SLURM_{name}', []))}" for flag, name in said.items()]
    entry = next((at for at, word in enumerate(command) if _spelt(word) in DEFAULTS), len(command))
    sources = [command[:entry], *(words for words in traced.commands if words[0] == "srun"), slurm]
    # A task that runs a launcher stands for all the GPUs of its node.
    has_launcher = any(_spelt(word) in _GPUS_A_NODE[:2] or _LAUNCHER.search(word) for word in command[:entry])
    is_direct = not has_launcher and any("python" in word for word in command[:entry])
    kinds = _NODES, _GPUS_A_NODE[: -1 if has_launcher else None], _PROCESSES[: None if is_direct else 1]
    nodes, each, total = (next(filter(None, (_option(words, names) for words in sources)), None) for names in kinds)
    is_alone = not any(_spelt(word) in _NODES for word in command) and _option(command, _GPUS_A_NODE[:1])
    gpus = (each or 0) * (nodes or bool(is_alone)) or total or 0
    return gpus if 0 < gpus <= MAX_GPUS else None


def _option(words: list[str], names: tuple[str, ...]) -> int | None:
    for name in names:
        for word, following in zip(words, [*words[1:], ""], strict=False):
            value = word.partition("=")[2] or following
            count = re.fullmatch(r"(?:gpu:)?(?:[a-z][\w-]*:)?([0-9]{1,7})", marks.plain(value))
            if _spelt(word) == name and count and not marks.unknowns(value):
                return int(count[1])
    return None
