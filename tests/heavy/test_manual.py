"""The examples of the manual that need torch."""

import manual
import pytest

for package in ("accelerate", "datasets", "torchdata", "transformers"):
    pytest.importorskip(package)

pytestmark = pytest.mark.filterwarnings(
    "ignore:'set_vital' is deprecated",  # torchdata calls it.
    "ignore:'pin_memory' argument is set as true but no accelerator",
)


@pytest.mark.parametrize("page", [page for page in manual.PAGES if manual.needs_torch(page)])
def test_every_block_runs_and_prints_what_is_shown(page, request):
    manual.run_page(page, request)
