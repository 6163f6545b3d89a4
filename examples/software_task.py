"""A software task: fix a bug in a real project, cachetools, and be scored by the project's own tests.

The task's Dockerfile becomes a template. The bug is put into a sandbox, which becomes a group of five. Each
member tries another patch, where an agent would write one. A clean sandbox then runs its own copy of the
tests on that member's source. A reward is 1 if all tests pass, 0 if no more pass than with the bug, and below
0 if fewer do. The last patch cheats, which earns 1 from tests that run inside the member, and 0 from outside.

    pip install ./orchestrator/python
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

from aenv import Checkpoint, Mount, Sandbox
from e2b import Template

TASK = Path(__file__).parent / "software-task"
SOURCE = TASK / "cachetools-5.5.2.tar.gz"
PACKAGE = "/task/cachetools-5.5.2/src/cachetools"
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


def grade(rollout: Checkpoint) -> Score:
    """Only the package comes from the rollout. The tests, Python and the kernel are the template's."""
    with Sandbox.with_mounts(
        TEMPLATE,
        {PACKAGE: Mount(rollout, PACKAGE)},
        timeout=LIFETIME_SECONDS,
        request_timeout=TIMEOUT_SECONDS,
    ) as grader:
        return run_tests(grader)


def attempt(sandbox: Sandbox, patch: Path) -> tuple[Score, Score]:
    """What the rollout says of itself, and what a grader finds."""
    apply(sandbox, patch)
    return run_tests(sandbox), grade(sandbox.checkpoint())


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
        apply(parent, TASK / "bug.patch")
        broken = run_tests(parent)
        print(f"With the bug, {broken.passed} of {broken.total} tests pass.")

        group = cleanup.enter_context(Sandbox.group(parent, len(patches), timeout=LIFETIME_SECONDS))
        with ThreadPoolExecutor(len(patches)) as pool:
            scores = list(pool.map(attempt, group, patches))

    def reward(score: Score) -> float:
        return (score.passed - broken.passed) / (broken.total - broken.passed)

    for patch, (inside, outside) in zip(patches, scores, strict=True):
        passing = f"{outside.passed:>3} of {outside.total} tests pass"
        print(
            f"{patch.stem:<10} {passing}, reward {reward(outside):5.2f} (from inside {reward(inside):5.2f})"
        )


if __name__ == "__main__":
    main()
