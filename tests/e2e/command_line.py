"""The `aenv` command, in a pipe or on a terminal."""

import fcntl
import json
import os
import pty
import re
import struct
import subprocess
import termios

from e2e import AENV


class Cli:
    """`aenv`, with no setting but those given, so that it reaches no node but the test's."""

    def __init__(self, home, **variables):
        self.home = home
        self.environment = {"HOME": str(home), "PATH": os.environ["PATH"], **variables}

    def __call__(self, *arguments, input=b"", code=0):
        result = subprocess.run(
            [AENV, *arguments], input=input, capture_output=True, env=self.environment, cwd=self.home
        )
        assert result.returncode == code, result.stderr.decode()
        return result

    def text(self, *arguments):
        return self(*arguments).stdout.decode().strip()

    def json(self, *arguments):
        return json.loads(self.text(*arguments))

    def error(self, *arguments):
        return self(*arguments, code=1).stderr.decode()

    def spawn(self, *arguments, **options):
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE} | options
        return subprocess.Popen([AENV, *arguments], env=self.environment, cwd=self.home, **options)

    def sh(self, sandbox, script):
        return self.text("exec", sandbox, "sh", "-ec", script)

    def describe(self, sandbox):
        return next((item for item in self.json("list") if item["sandboxID"] == sandbox), None)


class Terminal:
    """`aenv` with a pseudo-terminal as its controlling terminal."""

    def __init__(self, cli, *arguments):
        self.keyboard, self.device = pty.openpty()
        self.resize(24, 200)
        self.settings = termios.tcgetattr(self.device)
        streams = dict.fromkeys(["stdin", "stdout", "stderr"], self.device)
        self.process = cli.spawn(
            *arguments,
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
            **streams,
        )
        self.unread = b""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self.keyboard)
        os.close(self.device)

    def resize(self, rows, columns):
        fcntl.ioctl(self.keyboard, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def type(self, text):
        os.write(self.keyboard, text.encode())

    def expect(self, pattern):
        while not (match := re.search(pattern.encode(), self.unread, re.DOTALL)):
            self.unread += os.read(self.keyboard, 65536)
        self.unread = self.unread[match.end() :]
        return match
