"""Switches the Hub's client off and on, in every version that the `hub` extra allows."""

import contextlib
from unittest import mock


@contextlib.contextmanager
def offline(is_offline=True):
    from huggingface_hub import constants, utils

    # Before version 1, the client reads the switch only when it first connects.
    reconnect = getattr(utils, "reset_sessions", lambda: None)
    try:
        with mock.patch.object(constants, "HF_HUB_OFFLINE", is_offline):
            reconnect()
            yield
    finally:
        reconnect()
