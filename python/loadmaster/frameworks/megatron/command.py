"""Finds Megatron's flags, and the number of GPUs, in a script or in a bare list of flags."""

import re
from collections.abc import Iterator
from difflib import get_close_matches
from itertools import islice

from loadmaster.frameworks.megatron.flags import CONNECTIONS, DEFAULTS, LISTS, ON, is_switch
from loadmaster.frameworks.megatron.found import Found
from loadmaster.frameworks.megatron.script import marks
from loadmaster.frameworks.megatron.script.tracing import Trace, trace
from loadmaster.frameworks.megatron.versions import DIALECTS
from loadmaster.frameworks.megatron.writing import MODEL_SCRIPT
from loadmaster.inputs.gpu_fields import MAX_GPUS
from loadmaster.records.errors import InputError
from loadmaster.records.units import shown

_OTHER_SPELLINGS = {"--disable-moe-grouped-gemm": "--no-moe-grouped-gemm", "--use-custom-fsdp": "--use-megatron-fsdp"}
_EXPORTED_FOR = re.compile(r" on ([0-9]+ x .*) with megatron@([0-9.]+), planned by loadmaster\.")
_HEADING_CHARACTERS = 2000
_MOST_NAMED = 4
_MOST_COMPARED = 1000
_PASSED_ON = re.compile(r"\$\{?[@*]")
_HOLDS_FLAGS = re.compile(r"ARG|OPT|FLAG", re.IGNORECASE)
_NODES = ("--nnodes", "--num-nodes", "--nodes", "-N")
_GPUS_A_NODE = ("--nproc-per-node", "--num-gpus", "--gpus-per-node", "--gres", "--ntasks-per-node")
# The flags that move the estimate most when a slip leaves them out.
_WEIGHTY = (
    *(f"--{kind}-parallel-size" for kind in ("tensor-model", "pipeline-model", "expert-model", "context")),
    *("--sequence-parallel", "--use-distributed-optimizer", "--recompute-granularity"),
)
# What a word processor or a web page makes of quotes and hyphens.
_TYPOGRAPHY = str.maketrans(
    {"\u2018": "'", "\u2019": "'", "\u201c": '"', "\u201d": '"', "\u2013": "--", "\u2014": "--"}
)


def read_script(text: str) -> Found:
    """The flags of the command that has most of them."""
    traced, caveats = trace(text.translate(_TYPOGRAPHY)), list[str]()
    words = _command(traced, caveats)
    flags, loose = _flags(words)
    if not flags:
        raise InputError("no command in it has Megatron's flags")
    if loose:
        caveats.append(f"{' and '.join(loose[:_MOST_NAMED])} cannot be resolved, and any flags there are left out")
    caveats += islice(_slips(words), _MOST_NAMED)
    if connections := marks.plain("".join(traced.variables.get(CONNECTIONS, []))):
        flags[CONNECTIONS] = connections
    entry = next((word for word in map(marks.plain, words) if word.endswith(".py")), "gpt")
    if "gpt" not in entry:
        caveats.append(f"it runs {shown(entry)}, which is priced as pretrain_gpt.py")
    found = Found(flags, _gpus(traced, words, text), caveats=caveats)
    heading = " ".join(text[:_HEADING_CHARACTERS].replace("#", " ").split())
    if export := _EXPORTED_FOR.search(heading):
        found.gpus = found.gpus or sum(map(int, re.findall(r"(?:^|\+ )([0-9]{1,7}) x ", export[1]))) or None
        found.version = export[2] if export[2] in DIALECTS else None
        found.has_own_model = marks.unknown(f"${MODEL_SCRIPT}") in words
    return found


def _spelt(word: str) -> str:
    """The flag that `word` is, if it is one."""
    flag = marks.plain(word).partition("=")[0].replace("_", "-")
    return _OTHER_SPELLINGS.get(flag, flag)


def _slips(words: list[str]) -> Iterator[str]:
    """Most unknown flags are Megatron's and do not matter, so only one that is nearly a weighty flag is reported."""
    unknown = (flag for flag in dict.fromkeys(map(_spelt, words)) if flag.startswith("-") and flag not in DEFAULTS)
    for flag in islice(unknown, _MOST_COMPARED):
        # Megatron has longer forms of several, as for an encoder.
        if not any(known[1:] in flag[1:] for known in _WEIGHTY):
            for meant in get_close_matches(flag[:100], _WEIGHTY, n=1, cutoff=0.86):
                yield f"{shown(flag)} is left out: did you mean {meant}?"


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
        hides_flags = any(map(_HOLDS_FLAGS.search, names))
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


def _gpus(traced: Trace, command: list[str], text: str) -> int | None:
    """By the launcher's options, or else by Slurm's."""
    slurm = [word for line in re.findall(r"^#SBATCH([^#\n]*)", text, re.MULTILINE) for word in line.split()]
    entry = next((at for at, word in enumerate(command) if _spelt(word) in DEFAULTS), len(command))
    sources = [command[:entry], *(words for words in traced.commands if words[0] == "srun"), slurm]
    nodes, each = (
        next(filter(None, (_option(words, names) for words in sources)), None) for names in (_NODES, _GPUS_A_NODE)
    )
    is_alone = not any(_spelt(word) in _NODES for word in command) and _option(command, _GPUS_A_NODE[:1])
    gpus = (each or 0) * (nodes or bool(is_alone))
    return gpus if 0 < gpus <= MAX_GPUS else None


def _option(words: list[str], names: tuple[str, ...]) -> int | None:
    for name in names:
        for word, following in zip(words, [*words[1:], ""], strict=False):
            value = word.partition("=")[2] or following
            count = re.fullmatch(r"(?:gpu:)?(?:[a-z][\w-]*:)?([0-9]{1,7})", marks.plain(value))
            if _spelt(word) == name and count and not marks.unknowns(value):
                return int(count[1])
    return None
