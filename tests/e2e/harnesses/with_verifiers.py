"""A rollout of verifiers' own `bash` harness, which runs inside the sandbox. Prints its reward."""

import asyncio
import json
import os
import socket
import sys

import verifiers.v1 as vf
from verifiers.v1.interception.server import InterceptionServer, InterceptionServerConfig
from verifiers.v1.interception.tunnel import CustomTunnelConfig
from verifiers.v1.runtimes.e2b import E2BConfig


class Answer(vf.Task):
    @vf.reward
    async def is_written(self, runtime: vf.Runtime) -> float:
        return float(await runtime.read("/app/answer") == b"42\n")


async def main(index):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    # The default is a tunnel through its makers' service.
    tunnel = CustomTunnelConfig(url=f"http://10.0.2.2:{port}", port=port)
    packages = {"PIP_INDEX_URL": index, "PIP_TRUSTED_HOST": "10.0.2.2", "UV_DEFAULT_INDEX": index}
    config = vf.AgentConfig(
        harness={"id": "bash", "env": packages | {"UV_HTTP_TIMEOUT": "600"}},
        runtime=E2BConfig(image="e2bdev/base", cpu=1),
        model="scripted",
        client=vf.EvalClientConfig(base_url=os.environ["OPENAI_BASE_URL"], api_key_var="OPENAI_API_KEY"),
    )
    async with (
        InterceptionServer(InterceptionServerConfig(tunnel=tunnel), requires_tunnel=True) as server,
        vf.Agent(config, interception=server) as agent,
    ):
        trace = await agent.run(Answer(vf.TaskData(idx=0, prompt="Write 6 times 7 to /app/answer.")))
    assert trace.ok, trace.errors
    print(json.dumps(trace.reward))


asyncio.run(main(sys.argv[1]))
