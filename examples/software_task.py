"""A software task: fix a bug in a real project, cachetools, and be scored by the project's own tests.

The task's Dockerfile becomes a template. The bug is put into a sandbox, which is snapshotted and forked four
ways. Each fork tries another patch, where an agent would write one, and runs the tests. A reward is 1 if all
tests pass, 0 if no more pass than with the bug, and below 0 if fewer do.

    pip install e2b
    aenv up && eval "$(aenv env)" && python examples/software_task.py

The first run downloads the project's source distribution with pip. The sandboxes need no network.
"""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from e2b import Sandbox, Template

TASK = Path(__file__).parent / "software-task"
SOURCE = TASK / "cachetools-5.5.2.tar.gz"
TEMPLATE = "software-task-example"
LIFETIME_SECONDS = 3600
# An emulated node is slow enough to need more than the SDK's 60 seconds.
TIMEOUT_SECONDS = 600


class Score(NamedTuple):
    passed: int
    total: int


def build_template() -> None:
    if not SOURCE.exists():
        download = ["download", "--quiet", "--requirement", "requirements.txt"]
        subprocess.run([sys.executable, "-m", "pip", *download], cwd=TASK, check=True)
    subprocess.run(["aenv", "build", TASK, "--name", TEMPLATE], check=True)


def apply(sandbox: Sandbox, patch: Path) -> None:
    sandbox.files.write("/tmp/change.patch", patch.read_text())
    sandbox.commands.run("git apply --unidiff-zero /tmp/change.patch", timeout=TIMEOUT_SECONDS)


def run_tests(sandbox: Sandbox) -> Score:
    # Failing tests are a result here, and not an error.
    report = sandbox.commands.run("python3 -m unittest || true", timeout=TIMEOUT_SECONDS).stderr
    summary = re.search(r"^Ran (\d+) tests in .*\n\n(OK|FAILED.*)$", report, re.MULTILINE)
    if summary is None:
        sys.exit(f"The tests did not run:\n{report}")
    failed = sum(map(int, re.findall(r"(?:failures|errors)=(\d+)", summary[2])))
    return Score(passed=int(summary[1]) - failed, total=int(summary[1]))


def attempt(sandbox: Sandbox, patch: Path) -> Score:
    apply(sandbox, patch)
    return run_tests(sandbox)


def main() -> None:
    if "E2B_API_URL" not in os.environ:
        sys.exit('Point the SDK at a node first: eval "$(aenv env)"')
    patches = sorted((TASK / "patches").glob("*.patch"))

    with ExitStack() as cleanup:
        build_template()
        cleanup.callback(Template.delete, TEMPLATE)
        parent = cleanup.enter_context(
            Sandbox.create(TEMPLATE, timeout=LIFETIME_SECONDS, request_timeout=TIMEOUT_SECONDS)
        )
        broken = attempt(parent, TASK / "bug.patch")
        print(f"With the bug, {broken.passed} of {broken.total} tests pass.")

        # The task as it is set. More attempts could start from this at any later time, on any node.
        snapshot = parent.create_snapshot().snapshot_id
        cleanup.callback(Sandbox.delete_snapshot, snapshot)

        forks = parent.fork(count=len(patches), timeout=LIFETIME_SECONDS)
        children = [cleanup.enter_context(fork) for fork in forks if isinstance(fork, Sandbox)]
        if len(children) < len(patches):
            sys.exit(f"The node has room for only {len(children)} forks.")
        with ThreadPoolExecutor(len(patches)) as pool:
            scores = list(pool.map(attempt, children, patches))

    for patch, score in zip(patches, scores, strict=True):
        reward = (score.passed - broken.passed) / (broken.total - broken.passed)
        print(f"{patch.stem:<10} {score.passed:>3} of {score.total} tests pass, reward {reward:5.2f}")


if __name__ == "__main__":
    main()
