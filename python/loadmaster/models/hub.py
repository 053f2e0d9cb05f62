"""Fetching a model's config from the Hugging Face Hub, and the words for a request that fails."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from loadmaster.errors import InputError
from loadmaster.extras import require_extra
from loadmaster.models.builtin import find_builtin


def download_config(repository: str, revision: str | None) -> Path:
    """The `config.json` of a repository, in the Hub client's cache. Nothing else is downloaded."""
    with asking_hub(repository, revision, "config.json"):
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(repository, "config.json", revision=revision))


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
