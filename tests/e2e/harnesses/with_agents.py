"""An agent of OpenAI's SDK works in a sandbox, which is then paused and resumed. Prints what it finds."""

import asyncio
import json

from agents import OpenAIChatCompletionsModel, RunConfig, Runner
from agents.extensions.sandbox import E2BSandboxClient, E2BSandboxClientOptions
from agents.sandbox import Manifest, SandboxAgent, SandboxRunConfig
from agents.sandbox.capabilities import Shell
from agents.sandbox.entries import File
from openai import AsyncOpenAI

# Its own are for real hardware.
TIMEOUTS = dict.fromkeys(["keepalive_s", "cleanup_s", "fast_op_s", "file_upload_s", "snapshot_tar_s"], 600)


async def main():
    client, model = E2BSandboxClient(), OpenAIChatCompletionsModel("scripted", AsyncOpenAI())
    options = E2BSandboxClientOptions("e2b", timeout=3600, timeouts=TIMEOUTS, pause_on_exit=True)
    manifest = Manifest(entries={"numbers": File(content=b"20\n22\n")})
    session = await client.create(manifest=manifest, options=options)
    async with session:
        agent = SandboxAgent(name="adder", model=model, capabilities=[Shell()])
        config = RunConfig(sandbox=SandboxRunConfig(session=session), tracing_disabled=True)
        result = await Runner.run(agent, "Add the numbers.", run_config=config)
    async with await client.resume(session.state) as resumed:
        kept = await resumed.exec("cat", "sum")
    print(json.dumps({"answer": result.final_output, "kept": kept.stdout.decode()}))


asyncio.run(main())
