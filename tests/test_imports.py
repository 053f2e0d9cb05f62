"""Each part of the package imports only those above it in the list of `docs/architecture.md`."""

import ast
from pathlib import Path

import loadmaster

PACKAGE = Path(loadmaster.__file__).parent
FOLDERS = (
    "files",
    "results",
    "hardware",
    "models",
    "batches",
    "training",
    "inference",
    "experts",
    "serving",
    "placement",
)
ORDER = (*FOLDERS, "sweeps", "reports", "cli", "__main__")
BETWEEN_PLANNERS = {("training", "batches"), ("experts", "batches"), ("inference", "batches"), ("serving", "inference")}


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and (node.module or "").partition(".")[0] == "loadmaster":
            yield from node.module.split(".")[1:2] or (alias.name for alias in node.names)


def test_imports_point_up_the_list_and_planners_stand_apart():
    def rank(part):
        return ORDER.index(part) if part in ORDER else -1  # The loose modules come first.

    planners = set(FOLDERS[FOLDERS.index("batches") :])
    arrows = {
        (path.relative_to(PACKAGE).parts[0].removesuffix(".py"), part)
        for path in PACKAGE.rglob("*.py")
        for part in imported_parts(path)
    }
    assert [(user, used) for user, used in arrows if rank(used) > rank(user)] == []
    assert {(user, used) for user, used in arrows if user != used and {user, used} <= planners} == BETWEEN_PLANNERS
