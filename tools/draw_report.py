"""Draws docs/report.png: the answer and two charts of the page for the README's example.

It needs playwright, and Chromium on the PATH.
"""

import shutil
from pathlib import Path

from playwright.sync_api import sync_playwright

import loadmaster as lm

_LEFT_OUT = "aside, footer, details, p.note, section:not(:nth-of-type(3), :nth-of-type(4)) { display: none }"

if __name__ == "__main__":
    plan = lm.plan_training("llama-3.1-70b", "64xH100", seq_len=8192, global_batch=128)
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1040, "height": 400}, device_scale_factor=1.1, offline=True)
        page.set_content(lm.report(plan))
        page.add_style_tag(content=_LEFT_OUT)
        page.screenshot(path=Path(__file__).parents[1] / "docs" / "report.png", full_page=True)
