"""Serves the protocol of E2B's code interpreter, with a process of kernel.py for each context."""

import codecs
import json
import os
import select
import signal
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import closing
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

PORT, DAEMON_PORT = 49999, 49983
LANGUAGES = ["python", "bash"]
Json = dict[str, Any]


class Refusal(Exception):
    """An HTTP status, and why."""


class Context:
    def __init__(self, language: str, cwd: str) -> None:
        if language not in LANGUAGES or not os.path.isdir(cwd):
            raise Refusal(400, f"a context needs a directory that exists, and one of {LANGUAGES}")
        self.about = {"id": str(uuid.uuid4()), "language": language, "cwd": cwd}
        self.turn = threading.Lock()
        self.start()

    def start(self) -> None:
        ours, theirs = os.pipe()
        command = [sys.executable, "-u", str(Path(__file__).with_name("kernel.py")), str(theirs)]
        pipe = subprocess.PIPE
        self.kernel = subprocess.Popen(
            command,
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            cwd=self.about["cwd"],
            pass_fds=[theirs],
            start_new_session=True,
        )
        os.close(theirs)
        self.events = open(ours, "rb", buffering=0)
        self.events.readline()

    def send_signal(self, number: int) -> None:
        if self.kernel.poll() is None:
            os.killpg(self.kernel.pid, number)

    def stop(self) -> None:
        self.send_signal(signal.SIGKILL)
        self.kernel.wait()

    def run(self, cell: Json, client: int) -> Iterator[bytes]:
        """The cell's events. It is interrupted if the client leaves."""
        if self.kernel.poll() is not None:
            self.start()
        assert self.kernel.stdin and self.kernel.stdout and self.kernel.stderr
        names = {self.kernel.stdout.fileno(): "stdout", self.kernel.stderr.fileno(): "stderr"}
        decoders = {stream: codecs.getincrementaldecoder("utf-8")("replace") for stream in names}
        with open(self.kernel.stdin.fileno(), "w", closefd=False) as cells:
            print(json.dumps(cell | {"language": self.about["language"]}), file=cells)
        watched, received = [*names, self.events.fileno(), client], b""
        while True:
            # What was printed before an event is ready when that is, and is read first.
            for stream in select.select(watched, [], [])[0]:
                if stream == client:
                    self.send_signal(signal.SIGINT)
                    watched.remove(client)
                elif not (data := os.read(stream, 1 << 20)):
                    watched.remove(stream)
                elif stream in names:
                    text = decoders[stream].decode(data)
                    yield json.dumps(
                        {"type": names[stream], "text": text, "timestamp": time.time_ns()}
                    ).encode()
                else:
                    *lines, received = (received + data).split(b"\n")
                    yield from (line for line in lines if line != b"{}")
                    if b"{}" in lines:
                        return
            if self.events.fileno() not in watched:
                self.stop()
                why = f"the interpreter ended with code {self.kernel.returncode}, and its variables are lost"
                yield json.dumps(
                    {"type": "error", "name": "KernelDied", "value": why, "traceback": ""}
                ).encode()
                return


contexts: dict[str, Context] = {}
defaults: dict[str, str] = {}


def add_context(language: str | None, cwd: str | None) -> Context:
    context = Context((language or "python").lower(), cwd or os.getcwd())
    contexts[context.about["id"]] = context
    return context


def find_context(name: str | None, language: str | None = None) -> Context:
    if name is None:
        language = (language or "python").lower()
        if defaults.get(language) not in contexts:
            defaults[language] = add_context(language, None).about["id"]
        name = defaults[language]
    if name not in contexts:
        raise Refusal(404, f"context {name} does not exist")
    return contexts[name]


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def body(self) -> Json:
        data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        while "chunked" in self.headers.get("Transfer-Encoding", ""):
            size = int(self.rfile.readline(), 16)
            data += self.rfile.read(size + 2)[:size]
            if size == 0:
                break
        return dict(json.loads(data or "{}"))

    def sandbox_env(self) -> Any:
        """Each fork has its own. Asking also checks the client's token."""
        with closing(HTTPConnection("127.0.0.1", DAEMON_PORT)) as daemon:
            daemon.request("GET", "/envs", headers={"X-Access-Token": self.headers.get("X-Access-Token", "")})
            answer = daemon.getresponse()
            if answer.status != 200:
                raise Refusal(401, "X-Access-Token is not the sandbox's")
            return json.load(answer)

    def execute(self, request: Json) -> None:
        cell = {
            "code": request.get("code", ""),
            "env": request.get("env_vars") or {},
            "sandbox_env": self.sandbox_env(),
        }
        context = find_context(request.get("context_id"), request.get("language"))
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        with context.turn:
            for event in context.run(cell, self.connection.fileno()):
                self.send_chunk(event + b"\n")
        self.send_chunk(b"")

    def send_chunk(self, data: bytes) -> None:
        try:
            self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))
        except ConnectionError:
            # The cell's events must still be read to their end.
            self.close_connection = True

    def serve(self) -> None:
        status, answer = 200, object()
        try:
            request = self.body()
            match [self.command, *self.path.strip("/").split("/")]:
                case ["POST", "execute"]:
                    return self.execute(request)
                case ["GET", "health"]:
                    answer = "OK"
                case ["GET", "contexts"]:
                    answer = [context.about for context in list(contexts.values())]
                case ["POST", "contexts"]:
                    answer = add_context(request.get("language"), request.get("cwd")).about
                case ["POST", "contexts", name, "restart"]:
                    find_context(name).stop()
                    answer = None
                case ["DELETE", "contexts", name]:
                    find_context(name).stop()
                    answer = contexts.pop(name).about
                case _:
                    raise Refusal(404, f"there is no route {self.command} {self.path}")
        except Refusal as refusal:
            status, answer = refusal.args
        except (TypeError, ValueError) as error:
            status, answer = 400, f"the body is not a JSON object: {error}"
        data = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST = do_DELETE = serve


find_context(None)
ThreadingHTTPServer(("127.0.0.1", PORT), Handler).serve_forever()
