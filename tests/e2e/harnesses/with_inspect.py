"""An Inspect task on the Compose file that is given. Prints its score."""

import json
import sys

from e2b.sandbox_async.commands.command import Commands
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash

# Inspect gives a `docker` command 10 s, and has no setting for an emulated node, which takes longer.
run = Commands.run
Commands.run = lambda *arguments, **options: run(*arguments, **options | {"timeout": 1200})

sample = Sample("Find the total.", target="total 62", files={"given": "data:text/plain;base64,MjA="})
task = Task([sample], solver=[use_tools(bash()), generate()], scorer=includes(), sandbox=("e2b", sys.argv[1]))
(log,) = eval(task, model="openai-api/openai/scripted", display="plain")
assert log.status == "success", log.error.traceback
print(log.samples[0].output.completion, file=sys.stderr)
print(json.dumps(log.results.scores[0].metrics["accuracy"].value))
