"""Imports vLLM and SGLang on a machine with no GPU. Only for functions that the `offline` fixture calls."""

import argparse
import sys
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
