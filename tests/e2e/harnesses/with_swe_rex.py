"""A shell session of SWE-ReX in the image that is given. Prints what its last command does."""

import asyncio
import json
import sys

from swerex.deployment.docker import DockerDeployment
from swerex.runtime.abstract import BashAction, CreateBashSessionRequest


async def main(image):
    deployment = DockerDeployment(image=image, startup_timeout=900)
    # It gives each request 0.15 s, which an emulated node cannot meet.
    deployment._runtime_timeout = 60
    await deployment.start()
    try:
        await deployment.runtime.create_session(CreateBashSessionRequest(startup_timeout=120))
        for command in ["cd /etc; WORD=kept", 'echo "$WORD in $PWD"']:
            observed = await deployment.runtime.run_in_session(BashAction(command=command, timeout=120))
    finally:
        await deployment.stop()
    print(json.dumps(observed.output.strip()))


asyncio.run(main(sys.argv[1]))
