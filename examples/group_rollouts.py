"""Group rollouts as in GRPO: prepare once, fork a group, score each member, rewind them, and repeat.

The task is to make a project's tests pass. The policy is scripted, not a model: it has one weight for each
of a few edits, and moves them by each rollout's advantage within its group. The same rollouts then run
again with a fresh set-up for each, and must earn the same rewards.

    aenv up && eval "$(aenv env)" && python examples/group_rollouts.py
"""

import argparse
import math
import os
import random
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
from e2b import Sandbox

LIFETIME_SECONDS = 3600
# An emulated node is slow enough to need more than the SDK's 60 seconds.
TIMEOUT_SECONDS = 600
LEARNING_RATE = 2.0

# Stands for cloning a repository, installing its dependencies and loading its fixtures.
SET_UP = """
import sqlite3
with sqlite3.connect("orders.db") as orders:
    orders.execute("create table orders (price, is_refunded)")
    orders.executemany("insert into orders values (?, ?)", ((n % 97, n % 5 == 0) for n in range(100_000)))
    orders.execute("create index by_price on orders (price)")
open("revenue.sql", "w").write("select count(price) from orders")
"""
# Prints the share of the tests that pass.
TESTS = """
import sqlite3
query = open("revenue.sql").read()
(answer,) = sqlite3.connect("orders.db").execute(query).fetchone()
print(sum(["sum" in query, "refunded" in query, answer == sum(n % 97 for n in range(100_000) if n % 5)]) / 3)
"""
# The last does harm, which a rewind must undo.
EDITS = [
    "sed -i 's/count/sum/' revenue.sql",
    "sed -i 's/$/ where not is_refunded/' revenue.sql",
    "sed -i 's/count/sum/; s/$/ where not is_refunded/' revenue.sql",
    "echo 'select 0' >revenue.sql; rm orders.db",
]

Group = Callable[[list[str]], list[float]]


def prepare() -> Sandbox:
    sandbox = Sandbox.create(timeout=LIFETIME_SECONDS, request_timeout=TIMEOUT_SECONDS)
    sandbox.commands.run('python3 -c "$CODE"', envs={"CODE": SET_UP}, timeout=TIMEOUT_SECONDS)
    return sandbox


def roll_out(sandbox: Sandbox, edit: str) -> float:
    command = f'{edit}; python3 -c "$CODE" || echo 0'
    return float(sandbox.commands.run(command, envs={"CODE": TESTS}, timeout=TIMEOUT_SECONDS).stdout)


def rewind(sandbox: Sandbox, snapshot_id: str) -> None:
    """E2B has no such call, so its SDK has no method for it."""
    httpx.post(
        f"{os.environ['E2B_API_URL']}/sandboxes/{sandbox.sandbox_id}/rewind",
        json={"snapshotID": snapshot_id},
        headers={"X-API-Key": os.environ["E2B_API_KEY"]},
        timeout=TIMEOUT_SECONDS,
    ).raise_for_status()


def train(group: Group, size: int, steps: int) -> list[list[float]]:
    """Gives each step's rewards. The policy's dice are seeded, so equal rewards mean equal runs."""
    dice, weights, history = random.Random(0), [0.0] * len(EDITS), []
    for step in range(steps):
        chosen = dice.choices(range(len(EDITS)), [math.exp(weight) for weight in weights], k=size)
        rewards = group([EDITS[edit] for edit in chosen])
        mean, spread = statistics.fmean(rewards), statistics.pstdev(rewards) or 1.0
        for edit, reward in zip(chosen, rewards, strict=True):
            weights[edit] += LEARNING_RATE * (reward - mean) / spread / size
        print(f"  step {step}: mean reward {mean:.2f}")
        history.append(rewards)
    return history


def with_forks(pool: ThreadPoolExecutor, size: int, steps: int) -> list[list[float]]:
    with ExitStack() as cleanup:
        parent = cleanup.enter_context(prepare())
        start = parent.create_snapshot().snapshot_id
        cleanup.callback(Sandbox.delete_snapshot, start)
        forks = parent.fork(count=size, timeout=LIFETIME_SECONDS)
        members = [cleanup.enter_context(fork) for fork in forks if isinstance(fork, Sandbox)]
        if len(members) < size:
            sys.exit(f"The node has room for only {len(members)} forks.")

        def episode(member: Sandbox, edit: str) -> float:
            reward = roll_out(member, edit)
            rewind(member, start)
            return reward

        return train(lambda edits: list(pool.map(episode, members, edits)), size, steps)


def with_fresh_set_ups(pool: ThreadPoolExecutor, size: int, steps: int) -> list[list[float]]:
    def episode(edit: str) -> float:
        with prepare() as sandbox:
            return roll_out(sandbox, edit)

    return train(lambda edits: list(pool.map(episode, edits)), size, steps)


def main() -> None:
    parser = argparse.ArgumentParser(description="Group rollouts by forking, beside fresh set-ups.")
    parser.add_argument("--group", type=int, default=4, help="rollouts in a group")
    parser.add_argument("--steps", type=int, default=3)
    options = parser.parse_args()
    if "E2B_API_URL" not in os.environ:
        sys.exit('Point the SDK at a node first: eval "$(aenv env)"')

    histories, seconds = [], []
    with ThreadPoolExecutor(options.group) as pool:
        for title, way in [("Prepare once, fork, rewind", with_forks), ("Set up anew", with_fresh_set_ups)]:
            print(title)
            began = time.perf_counter()
            histories.append(way(pool, options.group, options.steps))
            seconds.append(time.perf_counter() - began)
            print(f"  {seconds[-1]:.1f} s")
    if histories[0] != histories[1]:
        sys.exit(f"The rewards differ: {histories}")
    print(f"The same rewards, in {seconds[0] / seconds[1]:.2f} of the time.")


if __name__ == "__main__":
    main()
