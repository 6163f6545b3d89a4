"""The web console, in headless Chromium."""

import os
import re
import time
from datetime import datetime

import pytest
from browser import console, picture
from e2b import BuildException, Template
from e2e import eventually, fork, run
from playwright.sync_api import expect

pytestmark = pytest.mark.full

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture
def page(node):
    with console(node.url, node.key) as page:
        yield page


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def follow(page, *names):
    for name in names:
        page.get_by_role("link", name=name, exact=len(name) < 20 and name[0].isupper()).click()


def time_left(node, sandbox_id):
    return datetime.fromisoformat(node.get(f"/sandboxes/{sandbox_id}")["endAt"]).timestamp() - time.time()


def test_a_sandbox_is_found_and_taken_through_its_life(node, page, create):
    sandbox = create(metadata={"task": "fix-parser", "env": "prod", "note": MARKUP})
    other = create(metadata={"env": "production"})
    other.create_snapshot(name="another")
    other.pause()
    expect(page.get_by_role("status")).to_have_text("2 of 2")
    searches = {"state=paused": [other], "template=base env=prod": [sandbox], "template=bas": []}
    for terms, found in (searches | {f'note="{MARKUP}"': [sandbox], "PARSER running": [sandbox]}).items():
        page.get_by_role("searchbox").fill(terms)
        expect(page.locator(".row > .mono")).to_have_text([one.sandbox_id for one in found])
    expect(page.locator(".row")).to_contain_text([MARKUP])
    follow(page, sandbox.sandbox_id)
    expect(summary := page.locator(".summary")).to_contain_text(
        re.compile(r"5\d min left until it is killed")
    )
    page.get_by_label("Time to add").select_option("1 day")
    press(page, "Extend by")
    expect(summary).to_contain_text("24 h left")

    sandbox.files.write("note", "kept")
    sandbox.create_snapshot(name="own")
    sandbox.files.remove("note")
    (targets := page.get_by_label("Snapshot to rewind to")).focus()
    expect(targets.locator("option")).to_contain_text(["Choose", "own:default, ", "another:default, "])
    press(page, "Rewind to")
    expect(page.locator("aside")).to_contain_text("Choose a snapshot first")
    targets.select_option(index=1)
    with page.expect_response("**/rewind"):
        press(page, "Rewind to")
    assert sandbox.files.exists("note")

    page.get_by_label("Children").fill("2")
    press(page, "Fork")
    expect(page.get_by_role("status")).to_have_text("3 of 4")
    expect(page.locator(".log")).to_contain_text("forked into ")
    press(page, "Pause")
    expect(summary).to_contain_text("24 h left once it is resumed")
    press(page, "Resume")
    expect(summary).to_contain_text("running")
    running = node.get("/v2/sandboxes", state="running")
    assert [time_left(node, one["sandboxID"]) > 86400 for one in running] == [True] * 3

    sandbox.kill()
    expect(summary).to_contain_text("it was killed")
    expect(page.get_by_role("button", name="Kill")).to_be_hidden()


def test_the_terminal_is_a_real_one_and_keeps_its_shell(node, page, create):
    sandbox = create(lifecycle={"on_timeout": "pause", "auto_resume": True})
    follow(page, sandbox.sandbox_id, "Terminal")
    expect(screen := page.locator(".xterm-rows")).to_contain_text("$")

    def enter(command, shown):
        screen.click(force=True)
        page.keyboard.type(command + "\n")
        expect(screen).to_contain_text(shown)

    enter(r"KEPT=$((6 * 7)); printf 'one\rtwo \033[31mé%s\033[0m \033(0lqk\033(B\n' $KEPT", "two é42 ┌─┐")
    # The cursor is asked for its column, after three wide characters.
    enter(r"printf '漢字😀\033[6n'; IFS=';' read -sdR _ column; echo column$column", "column7")
    enter("echo waits$KEPT; read -rsn3 key; echo key${key:1}", "waits42")
    page.keyboard.press("F1")
    expect(screen).to_contain_text("keyOP")
    enter("printf 'x%.0s' {1..70}; echo end$KEPT; sleep 999", "end42")
    for width in [900, 1400]:
        page.set_viewport_size({"width": width, "height": 640})
    eventually(lambda: run(sandbox, "pgrep sleep || true"))
    page.keyboard.press("Control+c")
    enter("echo status$?", "status130")
    expect(screen).to_contain_text("x" * 70 + "end42")
    picture(page, "terminal")

    follow(page, "Log", "Terminal")
    enter("echo tab$KEPT", "tab42")
    sandbox.pause()
    expect(page.locator("aside")).to_contain_text("The sandbox is paused. Resume it")
    # Looking at it has not resumed it.
    follow(page, "Files", "Screen", "Terminal")
    assert node.get(f"/sandboxes/{sandbox.sandbox_id}")["state"] == "paused"
    press(page, "Resume")
    enter("echo resumed$KEPT", "resumed42")
    page.reload()
    follow(page, "Terminal")
    enter("echo reloaded$KEPT; exit", "The shell has ended")
    expect(screen).to_contain_text("reloaded42")
    page.keyboard.press("Enter")
    enter("echo new${KEPT:-$((2 * 2))}", "new4")


def test_files_are_shown_as_they_are_now_and_never_replaced_unasked(node, page, sandbox):
    sandbox.files.write("note", MARKUP)
    sandbox.files.write("slow", "the slow one")
    step = node.post(f"/sandboxes/{sandbox.sandbox_id}/checkpoints", 201)["snapshotID"]
    sandbox.files.write("note", "later")
    follow(page, sandbox.sandbox_id, "Files")
    page.route("**/files?*slow", (held := []).append)
    follow(page, "slow")
    eventually(lambda: page.wait_for_timeout(50) or held)
    (place := page.get_by_label("Path")).fill("note")
    place.press("Enter")
    expect(text := page.locator("aside pre")).to_have_text("later")
    held[0].continue_()

    node.post(f"/sandboxes/{sandbox.sandbox_id}/rewind", 200, snapshotID=step)
    expect(text).to_have_text(MARKUP)
    with page.expect_download() as download:
        page.get_by_role("button", name="Download").click()
    assert download.value.path().read_text() == MARKUP and page.locator("img").count() == 0
    sandbox.files.remove("note")
    expect(page.locator("aside")).to_contain_text("Check the name, or choose another.")
    expect(text).to_be_hidden()

    press(page, "Up")
    expect(page.get_by_role("button", name="Upload")).to_be_visible()
    for agrees, sent, kept in [
        (False, "first", "first"),
        (False, "second", "first"),
        (True, "third", "third"),
    ]:
        page.agrees, files = agrees, [("a&b", sent), (sent, "")]
        chosen = [{"name": name, "mimeType": "text/plain", "buffer": text.encode()} for name, text in files]
        page.locator("input[type=file]").set_input_files(chosen)
        expect(page.get_by_role("link", name=sent)).to_be_visible()
        assert sandbox.files.read("a&b") == kept
    assert page.questions == ["Replace /home/user/a&b?"] * 2
    picture(page, "files")


def test_the_timeline_explains_a_run_and_goes_on_from_any_step(node, page, create):
    sandbox = create(metadata={"task": "fix-parser"}, allow_internet_access=False)
    follow(page, sandbox.sandbox_id, "Timeline")
    with page.expect_response(lambda response: response.request.method == "PATCH"):
        press(page, "Checkpoint after every command")
    commands = [
        "echo 'print(6 * 9)' >answer.py",
        "sed -i s/9/7/ answer.py",
        "rm answer.py; getent hosts answers.test",
    ]
    for command in commands:
        node.aenv("exec", sandbox.sandbox_id, "--", "/bin/bash", "-l", "-c", command, check=False)
    expect(steps := page.locator("aside .rows").first.locator(".row")).to_contain_text(commands)
    expect(steps).to_contain_text(["exit 0", "exit 0", "exit 2"])
    follow(page, commands[1], "modified /home/user/answer.py")
    expect(page.locator("pre .added").last).to_have_text("+print(6 * 7)")
    picture(page, "timeline")
    with page.expect_response("**/rewind"):
        press(page, "Rewind to here")
    assert run(sandbox, "python3 answer.py") == "42\n"
    expect(steps.nth(3)).to_contain_text("from step 2, current")

    follow(page, "Network")
    expect(page.locator("aside .row", has_text="answers.test").first).to_contain_text("denied")
    follow(page, "Screen")
    expect(page.locator("aside")).to_contain_text("This sandbox shows no desktop")
    follow(page, "Timeline", commands[0])
    expect(steps).to_have_count(4)
    press(page, "Fork from here")
    expect(page.locator(".summary")).not_to_contain_text(sandbox.sandbox_id)
    child = node.get(f"/sandboxes/{page.url.split('/')[-1]}")
    assert child["metadata"] == {"task": "fix-parser"} and child["allowInternetAccess"] is False
    assert time_left(node, child["sandboxID"]) > 1800
    assert run(type(sandbox).connect(child["sandboxID"]), "python3 answer.py") == "54\n"


def test_it_fits_a_phone_and_says_what_to_do_when_the_node_is_away(page, create):
    sandbox = create(metadata={"note": "long" * 100})
    page.set_viewport_size({"width": 360, "height": 740})
    cut_off = """[...document.querySelectorAll('a, button, input, select, figure, pre, .row > span')]
        .filter((part) => part.getBoundingClientRect().right > 360).map((part) => part.outerHTML)"""
    views = [("Tree", ".row"), ("Builds", ".row"), ("Charts", "figure"), ("Sandboxes", ".row")]
    views += [(sandbox.sandbox_id, ".log div"), ("Files", "aside .row"), ("Terminal", ".xterm-rows")]
    for name, shown in views:
        follow(page, name)
        expect(page.locator(shown).first).to_be_visible()
        assert page.evaluate(cut_off) == [] and page.evaluate("document.body.scrollWidth") == 360, name
        picture(page, f"phone-{name[:9]}")
    follow(page, "← Sandboxes")
    page.route("**/v2/sandboxes?*", lambda route: route.fulfill(json=[], headers={"X-Missing-Nodes": "n7"}))
    expect(page.get_by_role("alert")).to_have_text("This list lacks nodes that did not answer. Check n7.")
    page.route("**/v2/sandboxes?*", lambda route: route.abort())
    expect(page.get_by_role("alert")).to_contain_text("The node cannot be reached. Check that it runs")


def test_the_tree_the_charts_and_a_builds_log_are_drawn(node, page, create):
    parent = create(metadata={"task": "fix-parser"})
    run(parent, "git init -q project && echo 'print(6 * 7)' >project/answer.py")
    parent.create_snapshot(name="prepared")
    children = fork(parent, 3)
    children[0].pause()
    fork(children[1], 2)
    # The page was elsewhere during the work, and the interval of the last fork has ended.
    eventually(lambda: "fork" not in node.get("/metrics/history")[-1]["operations"])
    follow(page, "Charts")
    expect(page.locator("figure")).to_contain_text(["private", " ms", "running 5", "cached", "captures"])
    expect(page.locator("figcaption").nth(1)).not_to_contain_text("fork –")
    picture(page, "charts")

    page.get_by_role("link", name="Tree").click()
    expect(page.locator(".row")).to_contain_text(["base", "prepared", parent.sandbox_id])
    expect(page.locator(".row circle")).to_have_count(len(node.get("/lineage")))
    page.get_by_role("link", name=children[1].sandbox_id).click()
    page.get_by_role("link", name="Terminal").click()
    expect(page.locator(".xterm-rows")).to_contain_text("$")
    page.keyboard.type("cd project && ls -la && python3 answer.py\n")
    expect(page.locator(".xterm-rows").get_by_text("42", exact=True)).to_be_visible()
    picture(page, "tree")

    say = rf"printf '\033[2K\033[1;32m%s\033[0m\n' 'said {MARKUP}' | tr s S"
    with pytest.raises(BuildException):
        Template.build(Template().from_template("base").run_cmd(say).run_cmd("exit 7"), "console")
    follow(page, "Builds", "console")
    expect(page.locator(".marked")).to_contain_text("[2/2] RUN exit 7")
    expect(page.locator(".ansi-green.ansi-bold")).to_have_text("Said <img Src=x onerror=alert(1)>")
    assert "\x1b" not in page.locator(".log").inner_text()
    assert "console" not in [template["templateID"] for template in node.get("/v2/templates")]
    picture(page, "builds")


def test_ten_thousand_sandboxes_make_only_a_screenful_of_elements(page):
    """The node's answers are simulated here: the emulated one cannot hold so many."""
    common = {"state": "running", "startedAt": "2026-01-01T00:00:00Z", "memoryMB": 512, "templateID": "base"}
    common["endAt"] = common["startedAt"]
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
