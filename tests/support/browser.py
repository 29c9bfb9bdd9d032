"""The Chromium and the Firefox on PATH, driven by Playwright."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from tests.support.server import unavailable

# Without these, Chromium calls its makers as it starts.
_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@contextmanager
def chromium():
    if not (program := shutil.which("chromium")):
        unavailable("there is no chromium on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=[*_QUIET, "--disable-gpu"])
        yield browser
        browser.close()


@contextmanager
def firefox():
    """The channel drives an ordinary Firefox, by WebDriver BiDi. Its profile turns off the calls to its makers."""
    if not (program := shutil.which("firefox-esr")):
        unavailable("there is no firefox-esr on PATH")
    with sync_playwright() as playwright:
        browser = playwright.firefox.launch(channel="moz-firefox", executable_path=program)
        yield browser
        browser.close()
