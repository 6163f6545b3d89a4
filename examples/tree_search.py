"""A best-first search over the steps of a software task, with a checkpoint after every command.

The task is that of `software_task.py`, with two bugs. Each try changes one line and runs the project's
tests. The search always goes on from the state in which the most tests pass, by rewinding its one sandbox to
that checkpoint. A fixed list of edits stands in for what an agent would propose.

    pip install e2b
    aenv up && eval "$(aenv env)" && python examples/tree_search.py
"""

import heapq
import os
import sys
from contextlib import ExitStack
from typing import NamedTuple

import httpx
from e2b import Sandbox, Template
from software_task import LIFETIME_SECONDS, TEMPLATE, TIMEOUT_SECONDS, build_template, run_tests


class Edit(NamedTuple):
    line: int
    text: str

    def command(self) -> str:
        return f"sed -i -E '{self.line}s/[^ ].*/{self.text}/' src/cachetools/__init__.py"


class State(NamedTuple):
    """States sort by their failures, so the best comes first."""

    failures: int
    step: int
    checkpoint: str
    edits: tuple[Edit, ...]


BUGS = [Edit(78, "while self.__currsize > maxsize:"), Edit(235, "self.__order.move_to_end(key, last=False)")]
PROPOSALS = [
    Edit(78, "while self.__currsize >= maxsize:"),
    Edit(78, "while size > maxsize - self.__currsize:"),
    Edit(235, "self.__order.pop(key)"),
    Edit(235, "self.__order.move_to_end(key)"),
]


class Search:
    def __init__(self, sandbox: Sandbox, api: httpx.Client) -> None:
        self.sandbox, self.api, self.path = sandbox, api, f"/sandboxes/{sandbox.sandbox_id}"

    def score(self, edits: tuple[Edit, ...]) -> State:
        """Runs the tests. The node takes the checkpoint by itself."""
        passed, total = run_tests(self.sandbox)
        latest = self.api.get(f"{self.path}/checkpoints").raise_for_status().json()[-1]
        return State(total - passed, latest["step"], latest["snapshotID"], edits)

    def try_from(self, state: State, edit: Edit) -> State:
        self.api.post(f"{self.path}/rewind", json={"snapshotID": state.checkpoint}).raise_for_status()
        self.sandbox.commands.run(edit.command(), timeout=TIMEOUT_SECONDS)
        child = self.score((*state.edits, edit))
        print(f"step {child.step:>2}, from {state.step:>2}: {child.failures:>2} fail with {edit.text}")
        return child

    def run(self) -> State | None:
        self.api.patch(f"{self.path}/checkpoints", json={"after": "command"}).raise_for_status()
        frontier = [self.score(())]
        print(f"step {frontier[0].step:>2}: {frontier[0].failures} tests fail")
        while frontier and frontier[0].failures > 0:
            state = heapq.heappop(frontier)
            for edit in PROPOSALS:
                if edit.line not in {made.line for made in state.edits}:
                    heapq.heappush(frontier, self.try_from(state, edit))
        return frontier[0] if frontier else None


def main() -> None:
    if "E2B_API_URL" not in os.environ:
        sys.exit('Point the SDK at a node first: eval "$(aenv env)"')
    headers = {"X-API-Key": os.environ["E2B_API_KEY"]}

    with ExitStack() as cleanup:
        build_template()
        cleanup.callback(Template.delete, TEMPLATE)
        api = httpx.Client(base_url=os.environ["E2B_API_URL"], headers=headers, timeout=TIMEOUT_SECONDS)
        sandbox = Sandbox.create(TEMPLATE, timeout=LIFETIME_SECONDS, request_timeout=TIMEOUT_SECONDS)
        cleanup.callback(sandbox.kill)
        sandbox.commands.run(" && ".join(bug.command() for bug in BUGS), timeout=TIMEOUT_SECONDS)
        best = Search(sandbox, cleanup.enter_context(api)).run()

    if best is None:
        sys.exit("No proposal fixes it.")
    print(f"All tests pass at step {best.step}, after {len(best.edits)} edits.")


if __name__ == "__main__":
    main()
