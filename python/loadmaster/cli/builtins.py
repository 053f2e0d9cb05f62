"""`loadmaster list` and `examples`: what comes with the package."""

import argparse
import os
from collections.abc import Iterator
from pathlib import Path

from loadmaster.cli.command import Command, Outcome
from loadmaster.errors import InputError
from loadmaster.files import as_path, file_label
from loadmaster.files.writing import json_text, write_whole
from loadmaster.results.document import Table
from loadmaster.results.text import paragraphs
from loadmaster.units import format_bytes, format_count, format_rate
from loadmaster.words import parse_choice

_DATA = Path(__file__).parents[1] / "data"
Row = dict[str, str]


def _models() -> Iterator[Row]:
    from loadmaster.models import Model

    for model in map(Model.load, Model.builtin_names()):
        layers = model.layer_kinds
        parts = {"experts": any(one.experts for one in layers), "hybrid": any(one.recurrent for one in layers)}
        yield {
            "name": model.name,
            "kind": ", ".join(name for name, has in (parts | {"vision": bool(model.vision)}).items() if has) or "dense",
            "parameters": format_count(model.parameters),
            "active": format_count(model.active_parameters),
        }


def _gpus() -> Iterator[Row]:
    from loadmaster.hardware.catalogue import entries
    from loadmaster.hardware.gpu import load_gpu

    for gpu in (load_gpu(entry["figures"]["name"]) for entry in entries(for_clusters=True)):
        yield {
            "name": gpu.name,
            "architecture": gpu.architecture,
            "memory": format_bytes(gpu.memory_bytes),
            "bandwidth": format_rate(gpu.memory_bytes_per_s),
            "TFLOP/s": f"{gpu.peak_flops / 1e12:,.0f}",
        }


def _frameworks() -> Iterator[Row]:
    from loadmaster.inference.engines import ENGINES as SERVERS
    from loadmaster.placement.plan import ENGINES
    from loadmaster.training.frameworks import NAMES, versions_of

    for name in NAMES:
        older = ", ".join(map(str, versions_of(name)[:-1]))
        yield {"name": name, "for": "train --framework", "older versions": older}
    for flag, names in {"infer --engine": [*SERVERS], "place --engine": [*ENGINES]}.items():
        yield from ({"name": name, "for": flag, "older versions": ""} for name in names)


def _workflows() -> Iterator[Row]:
    for path in sorted((_DATA / "workflows").glob("*.yaml")):
        yield {"name": path.stem, "makes": path.read_text("utf-8").removeprefix("# ").partition(".")[0]}


_LISTS = {"models": _models, "gpus": _gpus, "frameworks": _frameworks, "workflows": _workflows}


def _list_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kind", metavar="|".join(_LISTS), help="the kind of name")


def _list(options: argparse.Namespace) -> Outcome:
    rows = [*_LISTS[parse_choice(options.kind, "the kind of name", _LISTS)]()]
    table = Table([*rows[0]], [[*row.values()] for row in rows], left=(0, 1))
    return Outcome(None, json_text(rows) if options.json else paragraphs(table))


LIST = Command(_list_arguments, _list, has_report=False)


def _examples_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="FOLDER", nargs="?", default="examples", help="by default, examples")


def _examples(options: argparse.Namespace) -> Outcome:
    folder, source = as_path(options.folder, "the folder"), _DATA / "examples"
    folder = Path(os.path.expanduser(folder))  # noqa: PTH111 (It never raises.)
    paths = (path for path in sorted(source.rglob("*.*")) if "__pycache__" not in path.parts)
    files = {folder / path.relative_to(source): path.read_bytes() for path in paths}
    try:
        if edited := [path for path, data in files.items() if path.exists() and path.read_bytes() != data]:
            raise InputError(f"cannot write {file_label(edited[0])}: another file has that name, so give a new folder")
        for path, data in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            write_whole(path, data)
    except OSError as error:
        raise InputError(f"cannot write into {file_label(folder)}: {error.strerror}") from None
    return Outcome(None, f"Wrote {len(files)} files into {file_label(folder)}.")


EXAMPLES = Command(_examples_arguments, _examples, has_json=False, has_report=False)
