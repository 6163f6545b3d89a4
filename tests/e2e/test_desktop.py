"""The recipe `desktop`, through the e2b-desktop package, Playwright and the console."""

import io
import os
import shutil
import subprocess
import sys
from urllib.parse import urlsplit

import pytest
from browser import chromium, console, picture
from e2b_desktop import Sandbox
from e2e import ROOT, TIMEOUT, eventually, routing, run
from PIL import Image
from playwright.sync_api import expect, sync_playwright

pytestmark = [pytest.mark.full, pytest.mark.profile("online"), pytest.mark.timeout(3600)]


def the_mouse_the_keys_and_windows_work(desktop):
    assert desktop.get_screen_size() == Image.open(io.BytesIO(desktop.screenshot())).size == (800, 600)
    desktop.move_mouse(30, 400)
    assert desktop.get_cursor_position() == (30, 400)
    desktop.launch("xfce4-terminal")
    eventually(lambda: "Terminal" in run(desktop, "xdotool getactivewindow getwindowname || true"))
    assert desktop.get_application_windows("xfce4-terminal") == [window := desktop.get_current_window_id()]
    assert "Terminal" in desktop.get_window_title(window)
    desktop.write("echo $((6 * ")
    # As when the guest stands still in the middle of a keystroke.
    run(desktop, "xdotool keydown 7 sleep 2 keyup 7")
    desktop.write(")) >typed")
    desktop.press("enter")
    assert eventually(lambda: run(desktop, "cat typed || true")) == "42\n"


def the_stream_needs_its_password(node, desktop):
    # The package waits only ten seconds for noVNC, in which an emulator cannot read it from the disk.
    run(desktop, "websockify --help")
    desktop.stream.start(require_auth=True)
    with chromium() as page:
        for key, outcome in [
            ("wrong", "password check failed"),
            (desktop.stream.get_auth_key(), "Connected"),
        ]:
            url = urlsplit(desktop.stream.get_url(auth_key=key))
            page.goto(
                f"http://6080-{desktop.sandbox_id}.localhost:{urlsplit(node.url).port}{url.path}?{url.query}"
            )
            expect(page.locator("#noVNC_status")).to_contain_text(outcome)
    desktop.stream.stop()


def the_console_shows_the_screen(node, desktop):
    with console(node.url, node.key) as page:
        page.get_by_role("link", name=desktop.sandbox_id).click()
        page.get_by_role("link", name="Screen").click()
        expect(screen := page.get_by_role("img", name="Screen")).to_have_attribute("width", "800")
        before = screen.screenshot()
        desktop.write("echo live\n")
        eventually(lambda: screen.screenshot() != before)
        picture(page, "screen")


def playwright_drives_the_browser(node, desktop):
    desktop.commands.run(
        "chromium --remote-debugging-port=9222 about:blank", background=True, timeout=0
    ).disconnect()
    headers = routing(desktop, 9222)
    eventually(lambda: node.anonymous.get("/json/version", headers=headers).is_success)
    with sync_playwright() as playwright:
        browser = playwright.chromium.connect_over_cdp(node.url, headers=headers, timeout=TIMEOUT * 1000)
        page = browser.contexts[0].pages[0]
        page.goto("file:///home/user/typed", timeout=TIMEOUT * 1000)
        assert page.inner_text("body").strip() == "42"


def test_the_package_works_on_it_and_the_example_forks_a_form(node, recipe, tmp_path):
    recipe("desktop", "desktop", "--memory", "2G")
    with Sandbox.create(resolution=(800, 600), timeout=3600, request_timeout=TIMEOUT) as desktop:
        the_mouse_the_keys_and_windows_work(desktop)
        the_stream_needs_its_password(node, desktop)
        the_console_shows_the_screen(node, desktop)
        playwright_drives_the_browser(node, desktop)

    example = [sys.executable, ROOT / "examples/desktop_form.py"]
    printed = subprocess.check_output(example, cwd=tmp_path, text=True)
    titles = [
        "Order: window,",
        "Sent: window, soup",
        "Sent: window, salad",
        "Sent: window, noodles",
        "Order: window,",
    ]
    assert [line.split("'")[1] for line in printed.splitlines() if " shows " in line] == titles
    assert Image.open(tmp_path / "desktops.png").size == (5 * 1024, 768) and node.get("/v2/sandboxes") == []
    if directory := os.environ.get("SCREENSHOTS"):
        shutil.copy(tmp_path / "desktops.png", directory)
