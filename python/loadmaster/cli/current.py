"""`loadmaster train --from`."""

import argparse
from collections.abc import Mapping
from typing import Any

from loadmaster.inputs.writing import json_text
from loadmaster.training.improving import improve_training


def run_from(options: argparse.Namespace, given: Mapping[str, Any]) -> str:
    """What to print. `given` holds the keyword arguments that the user gave, as for `plan_training`.

    Of `options` it reads `source`, `model`, `cluster`, `output`, `json` and `export`, which is None or the index of a
    candidate.
    """
    result = improve_training(options.source, options.cluster, model=options.model, **given)
    # Before saving, so that a refused export leaves no file.
    export = None if options.export is None else result.export(options.export).removesuffix("\n")
    if options.output is not None:
        result.save(options.output)
    return export or (json_text(result.to_dict()) if options.json else str(result))
