"""Headless Chromium, for the tests of pages. With SKIFF_SCREENSHOTS=FOLDER, pictures of them are left there."""

import contextlib
import os
import shutil
from pathlib import Path

import pytest

from serving import PATIENCE

CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
if not CHROMIUM:
    pytest.skip("Chromium is not installed", allow_module_level=True)
playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=1000 * PATIENCE)


@contextlib.contextmanager
def launch(*flags):
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM, args=flags, timeout=1000 * PATIENCE)


@contextlib.contextmanager
def watched_page(browser, picture=None):
    """Fails if a script throws an error that nothing catches."""
    with browser.new_page(viewport={"width": 900, "height": 860}) as page:
        faults = []
        page.on("pageerror", lambda error: faults.append(error))
        page.set_default_timeout(1000 * PATIENCE)
        yield page
        if picture and (folder := os.environ.get("SKIFF_SCREENSHOTS")):
            page.screenshot(path=Path(folder) / f"{picture}.png")
        assert faults == []


def say(page, text):
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")
