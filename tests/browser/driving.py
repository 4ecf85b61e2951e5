"""Launching Chromium, and the dashboard actions that tests and benchmarks share."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

CHROMIUM_PATH = shutil.which("chromium") or shutil.which("chromium-browser")


@contextmanager
def launch_chromium():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM_PATH, args=["--disable-gpu"])


def type_spec(page, text):
    page.locator("#full-spec summary").click()
    page.locator("[name=spec]").fill(text)


def click_button(page, name):
    page.get_by_role("button", name=name, exact=True).click()
