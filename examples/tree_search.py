"""A best-first search over the steps of a software task, with a checkpoint after every command.

The task is that of `software_task.py`, with two bugs. Each try changes one line, and a clean sandbox runs the
project's tests on the checkpoint of that step. The search always goes on from the state in which the most
tests pass, by rewinding its one sandbox there. A fixed list of edits stands in for an agent's proposals.

    pip install ./orchestrator/python
    aenv up && eval "$(aenv env)" && python examples/tree_search.py
"""

import heapq
import os
import sys
from contextlib import ExitStack
from typing import NamedTuple

from aenv import Sandbox
from e2b import Template
from software_task import LIFETIME_SECONDS, TEMPLATE, TIMEOUT_SECONDS, build_template, grade


class Edit(NamedTuple):
    line: int
    text: str

    def command(self) -> str:
        return f"sed -i -E '{self.line}s/[^ ].*/{self.text}/' src/cachetools/__init__.py"


class State(NamedTuple):
    """States sort by their failures, so the best comes first."""

    failures: int
    step: int
    edits: tuple[Edit, ...]


BUGS = [Edit(78, "while self.__currsize > maxsize:"), Edit(235, "self.__order.move_to_end(key, last=False)")]
PROPOSALS = [
    Edit(78, "while self.__currsize >= maxsize:"),
    Edit(78, "while size > maxsize - self.__currsize:"),
    Edit(235, "self.__order.pop(key)"),
    Edit(235, "self.__order.move_to_end(key)"),
]


def run_step(sandbox: Sandbox, command: str, edits: tuple[Edit, ...]) -> State:
    """The node takes the checkpoint by itself."""
    sandbox.commands.run(command, timeout=TIMEOUT_SECONDS)
    latest = sandbox.checkpoints()[-1]
    passed, total = grade(latest)
    return State(total - passed, latest.step, edits)


def search(sandbox: Sandbox) -> State | None:
    sandbox.configure_checkpoints(after="command")
    frontier = [run_step(sandbox, " && ".join(bug.command() for bug in BUGS), ())]
    print(f"step {frontier[0].step:>2}: {frontier[0].failures} tests fail")
    while frontier and frontier[0].failures > 0:
        state = heapq.heappop(frontier)
        for edit in PROPOSALS:
            if edit.line not in {made.line for made in state.edits}:
                sandbox.rewind(state.step)
                child = run_step(sandbox, edit.command(), (*state.edits, edit))
                print(
                    f"step {child.step:>2}, from {state.step:>2}: {child.failures:>2} fail with {edit.text}"
                )
                heapq.heappush(frontier, child)
    return frontier[0] if frontier else None


def main() -> None:
    if "E2B_API_URL" not in os.environ:
        sys.exit('Point the SDK at a node first: eval "$(aenv env)"')

    with ExitStack() as cleanup:
        build_template()
        cleanup.callback(Template.delete, TEMPLATE)
        sandbox = Sandbox.create(TEMPLATE, timeout=LIFETIME_SECONDS, request_timeout=TIMEOUT_SECONDS)
        best = search(cleanup.enter_context(sandbox))

    if best is None:
        sys.exit("No proposal fixes it.")
    print(f"All tests pass at step {best.step}, after {len(best.edits)} edits.")


if __name__ == "__main__":
    main()
