"""Headless Chromium, and the console in it. With SCREENSHOTS=DIR, tests leave pictures there."""

import contextlib
import os
import shutil

from e2e import TIMEOUT
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=TIMEOUT * 1000 // 5)
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-sync"]


@contextlib.contextmanager
def chromium():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        page = browser.new_context(viewport={"width": 1400, "height": 640}).new_page()
        page.set_default_timeout(TIMEOUT * 1000 // 5)
        yield page


@contextlib.contextmanager
def console(url, key):
    """The console, signed in. It must throw nothing, break no policy, and load nothing from elsewhere.

    Its questions are kept in `page.questions`, and answered as `page.agrees` says.
    """
    with chromium() as page:
        errors, requests, page.questions, page.agrees = [], [], [], True

        def answer(dialog):
            (page.questions if dialog.type == "confirm" else errors).append(dialog.message)
            dialog.accept() if page.agrees else dialog.dismiss()

        def is_violation(message):
            return page.url.startswith(f"{url}/console") and "Content Security Policy" in message.text

        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: is_violation(message) and errors.append(message.text))
        page.on("request", lambda request: requests.append(request.url))
        page.on("dialog", answer)
        page.goto(url)
        page.get_by_label("API key").fill("wrong")
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("not a key of this")
        page.get_by_label("API key").fill(key + " ")
        page.keyboard.press("Enter")
        expect(page.get_by_role("status")).to_be_visible()
        yield page
        assert not errors and all(asked.startswith((url, "blob:")) for asked in requests)


def picture(page, name):
    if directory := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=f"{directory}/{name}.png")
