"""A repository on the Hugging Face Hub, of whose weights only the headers are fetched."""

import re
from collections.abc import Iterator, KeysView, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from loadmaster.errors import InputError
from loadmaster.files.text import MAX_FILE_BYTES, clean_text
from loadmaster.models.checkpoint.stores import Piece
from loadmaster.models.hub import asking_hub
from loadmaster.units import masked

_REQUESTS_AT_ONCE = 8
_TIMEOUT_S = 30
_CHUNK_BYTES = 2**16
_PARTIAL, _PAST_THE_END = 206, 416


class Repository:
    """One commit of a repository, so that an upload meanwhile cannot mix two versions."""

    def __init__(self, repository: str, revision: str | None) -> None:
        self.name = repository
        self._revision = revision
        self._id = f"{repository}@{revision}" if revision else repository
        with asking_hub(repository, revision, "its list of files"):
            from huggingface_hub import HfApi

            client = HfApi()
            info = client.model_info(repository, revision=revision, timeout=_TIMEOUT_S)
            self._endpoint, self._commit = client.endpoint, info.sha or revision
            self._names = dict.fromkeys(sorted(file.rfilename for file in info.siblings or ()))

    def names(self) -> KeysView[str]:
        return self._names.keys()

    def label(self, name: str = "") -> str:
        return f"{masked(name)} of {self._id}" if name else self._id

    def text(self, name: str) -> str:
        return clean_text(self.read(name, 0, MAX_FILE_BYTES + 1).data, self.label(name))

    def read(self, name: str, start: int, end: int) -> Piece:
        with asking_hub(self.name, self._revision, masked(name)):
            from huggingface_hub import hf_hub_url
            from huggingface_hub.utils import hf_raise_for_status  # type: ignore[attr-defined]

            url = hf_hub_url(self.name, name, revision=self._commit, endpoint=self._endpoint)
            with _streamed(url, f"bytes={start}-{end - 1}") as (response, chunks):
                if response.status_code == _PAST_THE_END:
                    return Piece(b"", start)
                hf_raise_for_status(response)
                # A mirror may ignore the range and send the whole file, which is then dropped after `end`.
                first = start if response.status_code == _PARTIAL else 0
                data = bytearray()
                for chunk in chunks:
                    data += chunk
                    if len(data) > end - first:
                        break
                stated = response.headers.get("Content-Range" if response.status_code == _PARTIAL else "Content-Length")
        size = re.search(r"(?:^|/)(\d{1,18})$", stated or "", re.ASCII)
        if size is None and first + len(data) >= end:
            raise InputError(f"the server did not give the size of {self.label(name)}: download the file instead")
        return Piece(bytes(data[start - first : end - first]), int(size[1]) if size else first + len(data))

    def starts(self, names: Sequence[str], end: int) -> Iterator[Piece]:
        # In rounds, so that a bad file stops the reading soon and no thread outlives a round.
        for first in range(0, len(names), _REQUESTS_AT_ONCE):
            with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
                pieces = list(pool.map(lambda name: self.read(name, 0, end), names[first : first + _REQUESTS_AT_ONCE]))
            yield from pieces

    def whereabouts(self, first_part: str | None) -> dict[str, Any]:
        return {"location": "hub", "source": self._id, "hub_file": first_part}


@contextmanager
def _streamed(url: str, byte_range: str) -> Iterator[tuple[Any, Iterator[bytes]]]:
    """A response and its body, through the client's session, which has the user's proxies and offline switch."""
    from huggingface_hub.utils import build_hf_headers, get_session  # type: ignore[attr-defined]

    session: Any = get_session()
    headers = build_hf_headers() | {"Range": byte_range, "Accept-Encoding": "identity"}
    if callable(session.stream):
        with session.stream("GET", url, headers=headers, timeout=_TIMEOUT_S, follow_redirects=True) as response:
            yield response, response.iter_bytes(_CHUNK_BYTES)
    else:  # Before version 1, the client was built on requests.
        with session.get(url, headers=headers, timeout=_TIMEOUT_S, stream=True) as response:
            yield response, response.iter_content(_CHUNK_BYTES)
