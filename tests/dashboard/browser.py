"""Headless Chromium, kept off every network but the page's own."""

from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.servers import require_program

QUIET = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]

expect.set_options(timeout=30_000)


@contextmanager
def chromium():
    """Playwright itself turns off Chromium's background networking, updates and sync."""
    program = require_program("chromium")
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=program, args=QUIET) as b,
    ):
        yield b
