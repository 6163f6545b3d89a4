"""Sixteen rollouts from one live state, with the unmodified E2B SDK.

A Python process in a sandbox holds a game in memory. The sandbox is forked, each child plays on in its
own way, and one of them is paused and resumed.

    aenv up && eval "$(aenv env)" && python examples/fork_rollouts.py
"""

import json
import os
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from e2b import Sandbox

ROLLOUTS = 16
LIFETIME_SECONDS = 900
# An emulated node is slow enough to need more than the SDK's 60 seconds.
TIMEOUT_SECONDS = 600

# It takes a move from one pipe, and answers on another with every move so far. They are in no file.
GAME = """
import json
moves = []
while True:
    with open("move") as request:
        moves += request.read().split()
    with open("moves", "w") as answer:
        json.dump(moves, answer)
"""


@contextmanager
def step(name: str) -> Iterator[None]:
    print(f"{name:<48}", end="", flush=True)
    start = time.perf_counter()
    yield
    print(f"{(time.perf_counter() - start) * 1000:>9,.0f} ms")


def play(sandbox: Sandbox, move: str) -> list[str]:
    result = sandbox.commands.run(
        'echo "$MOVE" >move; echo "$MOVE" >>log.txt; cat moves', envs={"MOVE": move}, timeout=TIMEOUT_SECONDS
    )
    moves: list[str] = json.loads(result.stdout)
    return moves


def expect(sandbox: Sandbox, in_memory: list[str], expected: list[str]) -> None:
    on_disk = sandbox.files.read("log.txt").split()
    if not in_memory == on_disk == expected:
        sys.exit(f"\n{sandbox.sandbox_id} has {in_memory} in memory and {on_disk} on disk, not {expected}")


def main() -> None:
    if "E2B_API_URL" not in os.environ:
        sys.exit('Point the SDK at a node first: eval "$(aenv env)"')

    with ExitStack() as cleanup, ThreadPoolExecutor(ROLLOUTS) as pool:
        with step("Create a sandbox"):
            parent = Sandbox.create(timeout=LIFETIME_SECONDS, request_timeout=TIMEOUT_SECONDS)
        cleanup.callback(parent.kill)

        with step("Write files"):
            parent.files.write("game.py", GAME)
            parent.files.write("log.txt", "")

        with step("Start a Python process, and give it state"):
            parent.commands.run("mkfifo move moves")
            parent.commands.run("python3 game.py", background=True, timeout=0).disconnect()
            opening = play(parent, "opening")

        with step(f"Fork {ROLLOUTS} ways"):
            forks = parent.fork(count=ROLLOUTS, timeout=LIFETIME_SECONDS)
        children = [fork for fork in forks if isinstance(fork, Sandbox)]
        for child in children:
            cleanup.callback(child.kill)
        for fork in forks:
            if isinstance(fork, Exception):
                raise fork

        moves = [f"reply-{number}" for number in range(ROLLOUTS)]
        with step("Let each child make a different move"):
            games = list(pool.map(play, children, moves))
        for child, game, move in zip(children, games, moves, strict=True):
            expect(child, game, [*opening, move])
        expect(parent, play(parent, "own-way"), [*opening, "own-way"])

        with step("Pause one child"):
            children[0].pause()
        with step("Resume it"):
            children[0].connect(timeout=LIFETIME_SECONDS)
        with step("Play on where it was"):
            game = play(children[0], "endgame")
        expect(children[0], game, [*opening, moves[0], "endgame"])

        with step(f"Kill all {ROLLOUTS + 1}"):
            cleanup.close()

    print(f"\nThe resumed child's process remembers {game}; its last sibling's, {games[-1]}.")


if __name__ == "__main__":
    main()
