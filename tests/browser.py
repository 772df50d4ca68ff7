"""A page as a real browser builds it."""

import os
import shutil
import subprocess

import pytest
from bs4 import BeautifulSoup

MARKUP = "</td><script>document.title = 'ran'</script><img src=x> [red]&amp; {{ 6 * 7 }}"

needs_chromium = pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")


def in_browser(path):
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --dump-dom"
    flags += " --no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = ["chromium", *flags.split(), f"--user-data-dir={path.parent / 'profile'}", path.as_uri()]
    return BeautifulSoup(subprocess.run(command, capture_output=True, check=True, timeout=120).stdout, "html.parser")


def table(page, selector):
    """The text of each cell of a table's body."""
    rows = page.select_one(selector).select("tbody > tr")
    return [[" ".join(cell.text.split()) for cell in row.select("th, td")] for row in rows]
