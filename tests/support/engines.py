"""Imports vLLM, SGLang and Megatron on a machine with no GPU. Only for a process that has no network."""

import argparse
import sys
import typing
import warnings
from unittest.mock import MagicMock


def vllm_parser():
    import vllm.platforms
    from vllm.platforms.cpu import CpuPlatform

    vllm.platforms._current_platform = CpuPlatform()
    from vllm.engine.arg_utils import EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    return EngineArgs.add_cli_args(FlexibleArgumentParser())


def sglang_parser():
    import transformers  # noqa: F401  It must first see that torchvision is missing.

    for part in ("", ".io", ".transforms", ".transforms.functional", ".transforms.v2"):
        sys.modules[f"torchvision{part}"] = MagicMock()
    from sglang.srt.server_args import ServerArgs

    ServerArgs.add_cli_args(parser := argparse.ArgumentParser())
    return parser


def prepare_for_megatron():
    import torch
    import typing_extensions

    # Version 0.21 is written for Python 3.12, which has `override` and a further argument of `warn`.
    typing.override = typing_extensions.override
    warnings.warn = lambda *_, **__: None
    if not hasattr(torch.jit, "script"):  # The older versions name it, and then use torch.compile.
        torch.jit.script = lambda function: function
