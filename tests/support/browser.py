"""The Chromium and the Firefox on PATH, driven by Playwright."""

import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import sync_playwright

from tests.support.server import unavailable, wait_for

# Without these, a browser calls its makers as it starts.
_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
_NO_LOOKUPS = {"network.dns.disabled": True}


def chromium():
    return _launched("chromium", "chromium", args=[*_QUIET, "--disable-gpu"])


def firefox():
    """The channel drives an ordinary Firefox, by WebDriver BiDi."""
    return _launched("firefox", "firefox-esr", channel="moz-firefox", firefox_user_prefs=_NO_LOOKUPS)


@contextmanager
def _launched(kind, command, **options):
    if not (program := shutil.which(command)):
        unavailable(f"there is no {command} on PATH")
    with sync_playwright() as playwright, tempfile.TemporaryDirectory() as downloads:
        browser = playwright[kind].launch(executable_path=program, downloads_path=downloads, **options)
        browser.downloads = Path(downloads)
        yield browser
        browser.close()


def download(page, button):
    """The bytes of the file that a button saves. Playwright hears nothing from Firefox of such a download."""
    folder = page.context.browser.downloads
    before = set(folder.iterdir())
    page.get_by_role("button", name=button).click()

    def finished():
        new = [file for file in set(folder.iterdir()) - before if not file.name.startswith(".")]
        return len(new) == 1 and new[0].suffix not in (".part", ".crdownload") and new[0].read_bytes()

    return wait_for(finished)
