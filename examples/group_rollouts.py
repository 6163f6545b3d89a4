"""Group rollouts as in GRPO: prepare once, fork a group, score each member, rewind them, and repeat.

The task is to mend a query, whose result goes to a file. That file is read from outside the sandbox. The
policy is scripted, not a model: it has one weight for each of a few edits, and moves them by each rollout's
advantage within its group. The same rollouts then run again with a fresh set-up for each, and must earn the
same rewards.

    pip install ./orchestrator/python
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

from aenv import Sandbox
from e2b import NotFoundException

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
REPORT = """
import sqlite3
print(*sqlite3.connect("orders.db").execute(open("revenue.sql").read()).fetchone())
"""
# No sandbox is told this.
REVENUE = sum(n % 97 for n in range(100_000) if n % 5)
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
    """The nearer its answer is to the right one, the higher the reward."""
    sandbox.commands.run(
        f'{edit}; python3 -c "$CODE" >answer; true', envs={"CODE": REPORT}, timeout=TIMEOUT_SECONDS
    )
    try:
        answer = int(sandbox.inspect().read("/home/user/answer"))
    except (ValueError, NotFoundException):
        return 0.0
    return 1 - min(abs(answer - REVENUE), REVENUE) / REVENUE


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
    with prepare() as parent, Sandbox.group(parent, size, timeout=LIFETIME_SECONDS) as members:

        def episode(member: Sandbox, edit: str) -> float:
            reward = roll_out(member, edit)
            member.rewind(members.start)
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
