"""The web console, in headless Chromium. With SCREENSHOTS=DIR, each test leaves pictures there."""

import contextlib
import os
import shutil

import pytest
from e2b import Template
from e2e import TIMEOUT, eventually, fork, run
from playwright.sync_api import expect, sync_playwright

pytestmark = pytest.mark.full
expect.set_options(timeout=TIMEOUT * 1000 // 5)

MARKUP = "<img src=x onerror=alert(1)>"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-sync"]


@pytest.fixture
def page(node):
    with console(node.url, node.key) as page:
        yield page


@contextlib.contextmanager
def console(url, key):
    """The console, signed in. It must throw nothing, and load nothing from elsewhere."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        page = browser.new_context(viewport={"width": 1400, "height": 640}).new_page()
        page.set_default_timeout(TIMEOUT * 1000 // 5)
        errors, requests = [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: requests.append(request.url))
        page.on(
            "dialog", lambda dialog: dialog.accept() if dialog.type == "confirm" else errors.append(dialog)
        )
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


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def test_a_sandbox_is_found_worked_in_and_taken_through_its_life(node, page, create):
    sandbox, _ = create(metadata={"task": "fix-parser", "note": MARKUP}), create(metadata={"task": "other"})
    expect(page.get_by_role("status")).to_have_text("2 of 2")
    page.get_by_role("searchbox").fill("PARSER running")
    expect(page.locator(".row")).to_contain_text([MARKUP])
    page.get_by_role("link", name=sandbox.sandbox_id).click()

    page.get_by_role("link", name="Terminal").click()
    page.keyboard.type(
        f"printf 'one\\rtwo \\033[31mé%s\\033[0m\\n' $((6 * 7)); echo '{MARKUP}' >note; sleep 999\n"
    )
    expect(page.locator(".terminal")).to_contain_text("two é42")
    eventually(lambda: run(sandbox, "pgrep sleep || true"))
    page.keyboard.press("Control+c")
    page.keyboard.type("echo $? $(stty size)\n")
    expect(page.locator(".terminal")).to_contain_text("130 ")
    picture(page, "terminal")

    page.get_by_role("link", name="Files").click()
    page.locator("aside").get_by_role("link", name="note").click()
    expect(page.locator("aside pre")).to_have_text(MARKUP)
    with page.expect_download() as download:
        page.get_by_role("button", name="Download").click()
    assert download.value.path().read_text() == MARKUP + "\n"
    press(page, "Up")
    expect(page.get_by_label("Path")).to_have_value("/home/user")
    page.locator("input[type=file]").set_input_files(
        {"name": "a&b", "mimeType": "text/plain", "buffer": b"sent"}
    )
    expect(page.get_by_role("link", name="a&b")).to_be_visible()
    assert sandbox.files.read("a&b") == "sent" and page.locator("img").count() == 0
    picture(page, "files")

    page.get_by_role("link", name="Log", exact=True).click()
    press(page, "Snapshot")
    expect(page.get_by_role("button", name="Rewind to")).to_be_visible()
    sandbox.files.remove("note")
    with page.expect_response("**/rewind"):
        press(page, "Rewind to")
    assert sandbox.files.exists("note")
    page.get_by_label("Children").fill("2")
    press(page, "Fork")
    expect(page.get_by_role("status")).to_have_text("3 of 4")
    press(page, "Pause")
    expect(page.get_by_role("status")).to_have_text("2 of 4")
    press(page, "Resume")
    expect(page.get_by_role("status")).to_have_text("3 of 4")
    press(page, "Kill")
    expect(page.locator("aside")).to_contain_text("it was killed")


def test_the_tree_the_charts_and_a_builds_log_are_drawn(node, page, create):
    page.get_by_role("link", name="Charts").click()
    expect(page.locator("figure")).to_contain_text(["private", "create –", "running 0", "cached", "captures"])
    parent = create(metadata={"task": "fix-parser"})
    run(parent, "git init -q project && echo 'print(6 * 7)' >project/answer.py")
    parent.create_snapshot(name="prepared")
    children = fork(parent, 3)
    children[0].pause()
    fork(children[1], 2)
    expect(page.locator("figure")).to_contain_text(["private", " ms", "running 5", "cached", "captures"])
    picture(page, "charts")

    page.get_by_role("link", name="Tree").click()
    expect(page.locator(".row")).to_contain_text(["base", "prepared", parent.sandbox_id])
    expect(page.locator(".row circle")).to_have_count(len(node.get("/lineage")))
    page.get_by_role("link", name=children[1].sandbox_id).click()
    page.get_by_role("link", name="Terminal").click()
    expect(page.locator(".terminal")).to_contain_text("$")
    page.keyboard.type("cd project && ls -la && python3 answer.py\n")
    expect(page.locator(".terminal div").get_by_text("42", exact=True)).to_be_visible()
    picture(page, "tree")

    Template.build(Template().from_template("base").run_cmd(f"echo 'said {MARKUP}' | tr s S"), "console")
    page.get_by_role("link", name="Builds").click()
    page.get_by_role("link", name="console").click()
    expect(page.locator("aside pre")).to_contain_text("Said <img Src=x")
    picture(page, "builds")
    node.api.delete("/templates/console").raise_for_status()


def test_ten_thousand_sandboxes_make_only_a_screenful_of_elements(page):
    """The node's answers are simulated here: the emulated one cannot hold so many."""
    common = {"state": "running", "startedAt": "2026-01-01T00:00:00Z", "memoryMB": 512, "templateID": "base"}
    listed = [common | {"sandboxID": f"s{n}", "metadata": {"episode": str(n)}} for n in range(10_000)]
    item = {"kind": "sandbox", "createdAt": common["startedAt"], "ownBytes": 0, "sharedBytes": 0}
    chain = [item | {"id": f"s{n}", "parentID": f"s{n - 1}"} for n in range(10_000)]
    page.route("**/v2/sandboxes?*", lambda route: route.fulfill(json=listed))
    page.route("**/lineage", lambda route: route.fulfill(json=chain))
    expect(page.get_by_role("status")).to_have_text("10,000 of 10,000")
    assert page.locator(".row").count() < 100
    page.get_by_role("searchbox").fill("episode=9999")
    expect(page.locator(".row")).to_contain_text(["s9999"])
    page.get_by_role("link", name="Tree").click()
    expect(page.locator(".row circle").first).to_be_visible()
    page.locator(".rows").evaluate("list => list.scrollTop = list.scrollHeight")
    expect(page.locator(".row").last).to_contain_text("s9999")
    assert page.locator(".row").count() < 100


def test_a_page_from_a_sandbox_never_runs_as_the_console(node, page, sandbox):
    sandbox.files.write("page.html", "<title>inert</title><script>document.title = 'ran'</script>")

    def as_a_replaced_daemon_would_send_it(route):
        response = route.fetch()
        route.fulfill(response=response, headers=response.headers | {"content-type": "text/html"})

    page.route("**/files?*", as_a_replaced_daemon_would_send_it)
    response = page.goto(sandbox.download_url("page.html").replace(os.environ["E2B_SANDBOX_URL"], node.url))
    assert response.ok and page.evaluate("origin") == "null" and page.title() == "inert"
