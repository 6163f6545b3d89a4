"""`aenv docker` on the shared node, and Debian's `docker` command pointed at it."""

import os
import shlex
import subprocess

from e2e import AENV

TOOLS = AENV.parents[1] / "docker-cli"


class Docker:
    def __init__(self, node, home):
        self.node, self.home = node, home
        self.start()

    def start(self):
        command = self.node.command("docker", "--dir", self.home / "aenv")
        self.server = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        self.host = shlex.split(self.server.stdout.readline())[1].removeprefix("DOCKER_HOST=")
        assert self.host.startswith(f"unix://{self.home}/")
        self.environment = {
            "DOCKER_HOST": self.host,
            "HOME": str(self.home),
            "PATH": f"{TOOLS}:{os.environ['PATH']}",
        }

    def stop(self):
        self.server.terminate()
        self.server.communicate()

    def __call__(self, *arguments, input="", code=0):
        command = [TOOLS / "docker", *arguments]
        ran = subprocess.run(command, input=input, capture_output=True, text=True, env=self.environment)
        assert ran.returncode == code, ran.stdout + ran.stderr
        return ran

    def text(self, *arguments, **options):
        return self(*arguments, **options).stdout.strip()
