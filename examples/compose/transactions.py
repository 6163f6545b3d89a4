"""A task of several containers: four forks of one open transaction, with the unmodified E2B SDK.

The Compose project beside this file, a shop with PostgreSQL and a web application, becomes a template. In a
sandbox of it, psql begins a transaction. The sandbox is forked, and each fork finishes that in its own way.

    examples/compose/make-images /tmp/images
    examples/compose/serve-images /tmp/images 5000    # it keeps running: go on in another terminal
    export REGISTRY=10.0.2.2:5000                     # 127.0.0.1:5000 unless the node is emulated
    AENV_INSECURE_REGISTRIES=$REGISTRY aenv up && eval "$(aenv env)"
    python examples/compose/transactions.py

On an emulated node the first build takes many minutes.
"""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
from e2b import Sandbox

TEMPLATE = "shop"
PROJECT = Path(__file__).parent / "project"
WEB_PORT = 8080
ITEMS = ["apples", "butter", "cheese", "dates"]
LIFETIME_SECONDS = 1800
# An emulated node is slow enough to need more than the SDK's 60 seconds.
TIMEOUT_SECONDS = 600

# One session of psql, in the database's container. It reads from one pipe and answers on another.
CLIENT = """
docker compose exec -T db psql -U postgres --quiet --tuples-only --no-align <>/tmp/sql 1<>/tmp/answers 2>&1
"""
ASK = r"""printf '%s\n\\echo END\n' "$SQL" >/tmp/sql; sed -n '/^END$/q; p' /tmp/answers"""


@contextmanager
def step(name: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    print(f"{name:<48}{(time.perf_counter() - start) * 1000:>9,.0f} ms", flush=True)


def ask(sandbox: Sandbox, sql: str) -> list[str]:
    return sandbox.commands.run(ASK, envs={"SQL": sql}, timeout=TIMEOUT_SECONDS).stdout.splitlines()


def orders(sandbox: Sandbox) -> list[str]:
    """What the web application shows on its published port, through the node's proxy."""
    routing = {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": str(WEB_PORT)}
    response = httpx.get(f"{os.environ['E2B_SANDBOX_URL']}/orders", headers=routing, timeout=TIMEOUT_SECONDS)
    items: list[str] = response.raise_for_status().json()
    return items


def commit(sandbox: Sandbox, item: str) -> list[str]:
    """Adds an order to the open transaction, and commits it. Gives the transaction's ID."""
    return ask(sandbox, f"INSERT INTO orders (item) VALUES ('{item}'); SELECT txid_current(); COMMIT;")


def expect(what: str, found: list[str], expected: list[str]) -> None:
    if found != expected:
        sys.exit(f"{what}: found {found}, and expected {expected}")


def main() -> None:
    if not {"E2B_API_URL", "REGISTRY"} <= os.environ.keys():
        sys.exit(__doc__)

    with step("Build the template"):
        # Without --image, the node takes Debian from Docker Hub, and installs Docker on it.
        engine = f"{os.environ['REGISTRY']}/engine:13"
        build = ["aenv", "build", "--compose", str(PROJECT / "compose.yaml"), "--name", TEMPLATE]
        if subprocess.run([*build, "--image", engine], stdout=sys.stderr).returncode != 0:
            sys.exit(1)

    with ExitStack() as cleanup, ThreadPoolExecutor(len(ITEMS)) as pool:
        with step("Create a sandbox"):
            parent = Sandbox.create(TEMPLATE, timeout=LIFETIME_SECONDS, request_timeout=TIMEOUT_SECONDS)
        cleanup.callback(parent.kill)
        with step("Ask its web application"):
            expect("at the start", orders(parent), ["bread"])

        with step("Begin a transaction, and leave it open"):
            parent.commands.run("mkfifo /tmp/sql /tmp/answers")
            parent.commands.run(CLIENT, background=True, timeout=0).disconnect()
            opened = ask(parent, "BEGIN; INSERT INTO orders (item) VALUES ('milk'); SELECT txid_current();")
        expect("before any commit", orders(parent), ["bread"])

        with step(f"Fork {len(ITEMS)} ways"):
            forks = parent.fork(count=len(ITEMS), timeout=LIFETIME_SECONDS, request_timeout=TIMEOUT_SECONDS)
        children = [fork for fork in forks if isinstance(fork, Sandbox)]
        for child in children:
            cleanup.callback(child.kill)
        for fork in forks:
            if isinstance(fork, Exception):
                raise fork

        with step("Let each fork add an order, and commit"):
            committed = list(pool.map(commit, children, ITEMS))
        with step("Ask each fork's web application"):
            seen = list(pool.map(orders, children))

        print()
        for number, (item, transaction, found) in enumerate(zip(ITEMS, committed, seen, strict=True), 1):
            expect(f"the transaction of fork {number}", transaction, opened)
            expect(f"fork {number}", found, ["bread", "milk", item])
            print(f"Fork {number} committed transaction {transaction[0]}, and its shop shows {found}.")
        expect("the parent's transaction", ask(parent, "SELECT txid_current();"), opened)
        expect("the parent", found := orders(parent), ["bread"])
        print(f"The parent still has transaction {opened[0]} open, and its shop shows {found}.")


if __name__ == "__main__":
    main()
