"""Fills in half a form in a browser, forks the desktop three ways, and finishes the form differently in each.

One fork is then rewound to the half-filled form. The screenshots are saved side by side, in desktops.png.

    pip install e2b-desktop ./orchestrator/python
    aenv up && eval "$(aenv env)"
    aenv build resources/recipes/desktop --name desktop --memory 2G && python examples/desktop_form.py
"""

import io
import shlex
from contextlib import ExitStack

import aenv
from e2b_desktop import Sandbox
from PIL import Image

LIFETIME_SECONDS, TIMEOUT_SECONDS = 3600, 900
# The window's title follows the form, so a script can see from outside how far the page has come.
PAGE = """<!doctype html><title>Loading</title>
<body style="font: 32px sans-serif; margin: 2em"><h1>Lunch</h1>
<form oninput="document.title = `Order: ${table.value}, ${dish.value}`">
  <p><label>Table <input name="table" style="font: inherit" autofocus
    onfocus="document.title = 'Order'; this.onfocus = null"></label>
  <p><label>Dish <input name="dish" style="font: inherit"></label>
  <p><button style="font: inherit">Send</button>
</form>
<script>
  const sent = new URLSearchParams(location.search)
  if (sent.size) document.forms[0].textContent = document.title = `Sent: ${[...sent.values()].join(', ')}`
</script>"""


def wait_for_title(desktop: Sandbox, title: str) -> None:
    expected = shlex.quote(f"{title} - Chromium")
    has_title = f'[ "$(xdotool getactivewindow getwindowname)" = {expected} ]'
    desktop.commands.run(f"until {has_title}; do sleep 2; done", timeout=TIMEOUT_SECONDS)


def wait_until_idle(desktop: Sandbox) -> None:
    is_idle = "vmstat 3 2 | tail -1 | awk '{ exit $15 < 50 }'"
    desktop.commands.run(f"until {is_idle}; do :; done", timeout=TIMEOUT_SECONDS)


def screenshot(desktop: Sandbox, title: str) -> Image.Image:
    wait_for_title(desktop, title)
    # The page is drawn after its title. Also, each fork would repeat what the browser is still doing.
    wait_until_idle(desktop)
    print(f"{desktop.sandbox_id} shows {title!r}")
    return Image.open(io.BytesIO(desktop.screenshot()))


def main(sandboxes: ExitStack) -> None:
    desktop = sandboxes.enter_context(Sandbox.create(timeout=LIFETIME_SECONDS))
    desktop.files.write("site/index.html", PAGE)
    desktop.commands.run(
        "python3 -m http.server -b 127.0.0.1 -d site 8080", background=True, timeout=0
    ).disconnect()
    desktop.commands.run("until (: >/dev/tcp/127.0.0.1/8080) 2>/dev/null; do sleep 0.1; done")
    desktop.launch("chromium", "http://127.0.0.1:8080/")
    wait_for_title(desktop, "Order")
    desktop.write("window")
    desktop.press("tab")
    pictures = [screenshot(desktop, "Order: window,")]

    half_filled = aenv.Sandbox.connect(desktop.sandbox_id).checkpoint()
    outcomes = desktop.fork(count=3, timeout=LIFETIME_SECONDS)
    forks = [sandboxes.enter_context(fork) for fork in outcomes if not isinstance(fork, Exception)]
    if len(forks) < len(outcomes):
        raise RuntimeError(f"not all forks started: {outcomes}")
    for fork, dish in zip(forks, ["soup", "salad", "noodles"], strict=True):
        fork.write(dish)
        fork.press("enter")
        pictures.append(screenshot(fork, f"Sent: window, {dish}"))

    aenv.Sandbox.connect(fork.sandbox_id).rewind(half_filled)
    pictures.append(screenshot(fork, "Order: window,"))

    width, height = pictures[0].size
    strip = Image.new("RGB", (width * len(pictures), height))
    for place, picture in enumerate(pictures):
        strip.paste(picture, (place * width, 0))
    strip.save("desktops.png")
    print("Saved desktops.png.")


if __name__ == "__main__":
    with ExitStack() as stack:
        main(stack)
