"""Finding the config that a path, a built-in name or a Hub id refers to."""

import functools
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from os.path import exists, expanduser, isdir, isfile
from pathlib import Path
from typing import Any, NamedTuple

from loadmaster.errors import InputError, named, require_extra
from loadmaster.files import file_label, read_builtin, read_json
from loadmaster.units import shown
from loadmaster.words import nearest, squeeze

# os.path answers where pathlib raises: for a name that is too long, or the home of an unknown user.
# ruff: noqa: PTH110, PTH111, PTH112, PTH113


CONFIG_FILE = "config.json"
_HUB_ID = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>\w[\w./-]*))?", re.ASCII)


class Source(NamedTuple):
    """A config that has been found and parsed, but not yet read."""

    config: object
    name: str
    """What to call the model."""
    origin: str
    """What to call the config in messages."""


def find_config(reference: str | os.PathLike[str]) -> Source:
    """Looks on disk, then among the built-in models, then on the Hub. A path object is only ever a path."""
    text = os.fsdecode(reference)
    if isinstance(reference, str) and text in _catalogue() and not exists(text):
        return Source(builtin_config(text), text, text)
    path = Path(expanduser(text))
    if not isinstance(reference, str) or (text and (isfile(path) or isfile(path / CONFIG_FILE))):
        return _from_path(path)
    text = text.strip()
    hub_id = _HUB_ID.fullmatch(text)
    if hub_id and not text.casefold().endswith(".json"):
        repository, revision = hub_id["repository"], hub_id["revision"]
        refuse_missing_subfolder(repository, revision)
        with asking_hub(repository, revision, CONFIG_FILE):
            from huggingface_hub import hf_hub_download

            return Source(read_json(Path(hf_hub_download(repository, CONFIG_FILE, revision=revision))), text, text)
    if re.search(r"[/\\]|^[.~]|\.json$", text, re.IGNORECASE):
        return _from_path(path)
    if name := find_builtin(text):
        return Source(builtin_config(name), name, name)
    if text and exists(path):
        return _from_path(path)
    advice = nearest(text, builtin_names())
    raise InputError(f"the model {shown(text)} is not a built-in name, a path or a Hub id such as org/name; {advice}")


def _find_files(reference: str | os.PathLike[str]) -> tuple[str, str | None] | None:
    """The folder or the Hub id that has a model's other files, and any revision. It looks as `find_config` does."""
    text = os.fsdecode(reference)
    path = Path(expanduser(text))
    builtin = isinstance(reference, str) and not isfile(path / CONFIG_FILE) and "/" not in text and find_builtin(text)
    if isfile(path):
        return str(path.parent), None
    if builtin:
        return _catalogue()[builtin]["source"].removeprefix("https://huggingface.co/"), None
    if text and isdir(path):
        return str(path), None
    if isinstance(reference, str) and (hub_id := _HUB_ID.fullmatch(text.strip())):
        return hub_id["repository"], hub_id["revision"]
    return None


def find_tokenizer(reference: str | os.PathLike[str]) -> tuple[str, str | None]:
    """The folder or the Hub id that has a model's tokenizer, and any revision."""
    if found := _find_files(reference):
        return found
    raise InputError(
        f"no tokenizer is known for {shown(os.fsdecode(reference))}: "
        f"give {named('tokenizer')} a folder, or a Hub id such as org/name"
    )


def find_checkpoint(reference: str | os.PathLike[str]) -> tuple[str | None, str | None]:
    """The same for its weights, if they are known. A config under another name says nothing of the files beside it."""
    is_loose = isfile(expanduser(reference)) and Path(reference).name != CONFIG_FILE
    place, revision = (not is_loose and _find_files(reference)) or (None, None)
    return (str(Path(place).resolve()) if place and isdir(place) else place), revision


def _from_path(path: Path) -> Source:
    if isdir(path):
        path = path / CONFIG_FILE
    config = read_json(path)
    return Source(
        config, folder_name(path.parent.resolve()) if path.name == CONFIG_FILE else path.stem, file_label(path)
    )


def folder_name(folder: Path) -> str:
    """What to call the model in a folder. In the Hub client's cache, that is `models--org--name/snapshots/commit`."""
    if folder.parent.name == "snapshots" and (cached := folder.parent.parent.name).startswith("models--"):
        return cached.removeprefix("models--").replace("--", "/")
    return folder.name


def refuse_missing_subfolder(repository: str, revision: str | None) -> None:
    """If `org` is a folder here, `org/name` without a revision was meant as a path."""
    folder = repository.partition("/")[0]
    if revision is None and isdir(folder):
        missing = f"has no {CONFIG_FILE}" if isdir(repository) else f"is not in the folder {folder!r}"
        raise InputError(f"{repository!r} {missing}; for the Hub model of that name, write '{repository}@main'")


def builtin_names() -> tuple[str, ...]:
    """The names of the built-in models."""
    return tuple(_catalogue())


def builtin_config(name: str) -> dict[str, Any]:
    """The shape fields of a built-in model, as a Hugging Face config."""
    config: dict[str, Any] = _catalogue()[name]["config"]
    return config


@functools.lru_cache(256)
def find_builtin(text: str) -> str | None:
    """The built-in model that has this name, here or on the Hub, whatever the case and punctuation."""
    wanted = squeeze(text)
    for name, entry in _catalogue().items():
        if wanted in (squeeze(name), squeeze(entry["source"].rpartition("/")[2])):
            return name
    return None


def _catalogue() -> dict[str, Any]:
    catalogue: dict[str, Any] = read_builtin("models.json")
    return catalogue


@contextmanager
def asking_hub(repository: str, revision: str | None, file: str) -> Iterator[None]:
    """Turns a missing Hub client, or its failure to fetch `file`, into an `InputError`."""
    try:
        require_extra("hub", "reading from the Hub")
    except InputError as error:
        raise _failure(repository, str(error)) from None
    from huggingface_hub import errors

    try:
        yield
    except InputError:
        raise
    except errors.GatedRepoError as error:
        raise _failure(repository, "it is gated: accept its terms on its Hub page and set HF_TOKEN") from error
    except errors.RepositoryNotFoundError as error:
        raise _failure(repository, "the Hub has no such model (for a private one, set HF_TOKEN)") from error
    except errors.RevisionNotFoundError as error:
        raise _failure(repository, f"it has no revision {revision!r}") from error
    except errors.LocalEntryNotFoundError as error:
        raise _failure(repository, "the Hub is out of reach or refused, and the config is not cached") from error
    except errors.EntryNotFoundError as error:
        raise _failure(repository, f"it has no {file}") from error
    # The client lets its HTTP library's errors through, and which library that is depends on its version.
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        raise _failure(repository, f"the download failed for {file} ({type(error).__name__}: {first_line})") from error


def _failure(repository: str, reason: str) -> InputError:
    message = f"{repository!r} is not a file or folder here, so it was taken as a Hub id, but {reason}"
    if name := find_builtin(repository.partition("/")[2]):
        message += f"; or use the built-in model {name!r}"
    return InputError(message)
